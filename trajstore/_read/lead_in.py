"""Keeps a video's deleted frames out of new files.

An episode that begins between two keyframes needs a *lead-in*: the packets from the earlier
keyframe up to its first frame. Those are frames that were trimmed, evicted, or another episode's.
So when such an episode is written again, its frames before the next keyframe become PNG files.
"""

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns import images
from trajstore._columns.kinds import kind_of
from trajstore._columns.video import MAX_GROUP, Frame, VideoCodec, mark_as_video
from trajstore._format.header import TRIM_FEATURE, VALUES_FEATURE
from trajstore._format.state import State
from trajstore._read.selection import rows_per_block
from trajstore._read.source import Source, allocate


def without_lead_in(
    source: Source, state: State, name: str, cells: Array, ids: Ints, steps: Ints
) -> Array:
    """A column's `cells`, which are the `steps` of the episodes `ids`, freed of any lead-in."""
    if not _may_be_video(state, name):
        return cells
    column, positions = state.schema[name], np.flatnonzero(_needs_lead_in(state, cells, ids, steps))
    result, size = cells.copy(), rows_per_block(column._row_bytes)
    for first in range(0, len(positions), size):
        block = positions[first : first + size]
        frames = allocate({name: column}, block.shape)
        source.gather(state, ids[block], [steps[block, None]], [frames])
        files = images.encode(column, None, images.pixel_cells(column, frames[name]))
        result[block] = np.fromiter(map(mark_as_video, files), object, len(files))
    return result


def segments_with_lead_in(source: Source, state: State) -> set[int]:
    """The ids of the segments whose lead-ins may hold deleted frames."""
    names = [name for name in state.schema if _may_be_video(state, name)]
    found = set()
    for segment in state.segments if names else ():
        pieces = state.index.pieces_in([segment])
        pieces = pieces.where(_steps_since_cut(state, pieces.episode, pieces.step) < MAX_GROUP)
        for name in names:
            firsts = source.read_rows(state, name, pieces.segment, pieces.row)
            if _needs_lead_in(state, firsts, pieces.episode, pieces.step).any():
                found.add(segment)
    return found


def _may_be_video(state: State, name: str) -> bool:
    return VideoCodec.feature in state.features and kind_of(state.schema[name]).has_files


def _needs_lead_in(state: State, cells: Array, ids: Ints, steps: Ints) -> Bools:
    """Which `cells` are frames of a group that begins before their episode does."""
    pairs = zip(cells, _steps_since_cut(state, ids, steps).tolist(), strict=True)
    groups = {
        cell.group for cell, since in pairs if isinstance(cell, Frame) and cell.number > since
    }
    return np.array([isinstance(cell, Frame) and cell.group in groups for cell in cells], bool)


def _steps_since_cut(state: State, ids: Ints, steps: Ints) -> Ints:
    """How far each step is from its episode's first. `MAX_GROUP` if nothing before that is gone."""
    episodes = state.index.episodes_of(np.unique(ids))
    starts = episodes.start[episodes.id.searchsorted(ids)]
    # An import may begin an episode in the middle of another's group, which may since have gone.
    was_edited = TRIM_FEATURE in state.features or VALUES_FEATURE in state.features
    has_lost_steps = was_edited or state.index.num_episodes < state.next_episode
    return np.where((starts > 0) | has_lost_steps, steps - starts, MAX_GROUP)
