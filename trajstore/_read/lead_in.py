"""Keeps a video's deleted frames out of new files.

An episode that begins between two keyframes needs a *lead-in*: the packets from the earlier
keyframe up to its first frame. Those are frames that were trimmed, evicted, or another episode's.
So when such an episode is written again, its frames before the next keyframe become PNG files.
"""

import numpy as np

from trajstore._arrays import Array, Bools, Ints, ranges, run_starts
from trajstore._columns import images, sparse
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column, presence_columns
from trajstore._columns.sparse import SampleRun
from trajstore._columns.video import MAX_GROUP, Frame, VideoCodec, mark_as_video
from trajstore._format.header import TRIM_FEATURE, VALUES_FEATURE
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.selection import rows_per_block
from trajstore._read.source import Source, allocate


def without_lead_in(
    source: Source, state: State, name: str, cells: Array, ids: Ints, steps: Ints
) -> Array:
    """A column's `cells`, which are the `steps` of the episodes `ids`, freed of any lead-in."""
    if not _may_be_video(state, name):
        return cells
    column = state.schema[name]
    if column.optional:
        samples, index, since_cut = _samples_of(state, cells, ids, steps)
        if samples is None:
            return cells
        for block in _blocks_with_lead_in(column, samples.values, since_cut):
            frames = kind_of(column).load_stored(samples.values[block])
            samples.values[block] = _as_files(column, frames)
        return sparse.unpack(samples, index)
    result = cells.copy()
    for block in _blocks_with_lead_in(column, cells, _steps_since_cut(state, ids, steps)):
        out = allocate({name: column}, block.shape)
        source.gather(state, ids[block], [steps[block, None]], [out])
        result[block] = _as_files(column, out[name])
    return result


def _blocks_with_lead_in(column: Column, cells: Array, since_cut: Ints) -> list[Ints]:
    """The positions of the `cells` that need a lead-in, as many at a time as fit in memory."""
    positions = np.flatnonzero(_needs_lead_in(cells, since_cut))
    size = rows_per_block(column._row_bytes)
    return [positions[first : first + size] for first in range(0, len(positions), size)]


def _as_files(column: Column, frames: Array) -> Array:
    files = images.encode(column, None, images.pixel_cells(column, frames))
    return np.fromiter(map(mark_as_video, files), object, len(files))


def _samples_of(
    state: State, cells: Array, ids: Ints, steps: Ints
) -> tuple[SampleRun | None, Ints, Ints]:
    """`sparse.pack` of an optional column's `cells`, and how far each sample is from a cut.

    Steps do not say how many samples came before them, so any run of steps may begin at a cut.
    """
    firsts = run_starts(ids, steps - np.arange(len(steps)))
    samples, index = sparse.pack(cells, firsts)
    first_samples = np.append(0, index[:, 2])[firsts]
    positions = np.arange(0 if samples is None else len(samples.values))
    run = first_samples.searchsorted(positions, "right") - 1
    may_be_cut = _starts_of(state, ids[firsts])[1]
    return samples, index, np.where(may_be_cut[run], positions - first_samples[run], MAX_GROUP)


def segments_with_lead_in(source: Source, state: State) -> set[int]:
    """The ids of the segments whose lead-ins may hold deleted frames."""
    names = [name for name in state.schema if _may_be_video(state, name)]
    found = set()
    for segment in state.segments if names else ():
        pieces = state.index.pieces_in([segment])
        pieces = pieces.where(_starts_of(state, pieces.episode)[1])
        if len(pieces) and any(_has_lead_in(source, state, name, pieces) for name in names):
            found.add(segment)
    return found


def _has_lead_in(source: Source, state: State, name: str, pieces: Table) -> bool:
    """Whether any of the `pieces` begins with a frame that needs a lead-in."""
    column = state.schema[name]
    if not column.optional:
        pieces = pieces.where(_steps_since_cut(state, pieces.episode, pieces.step) < MAX_GROUP)
        firsts = source.read_rows(state, name, pieces.segment, pieces.row)
        since_cut = _steps_since_cut(state, pieces.episode, pieces.step)
        return bool(_needs_lead_in(firsts, since_cut).any())
    # A piece's first frame is at or before the first step that reads one.
    spans = pieces.episode, pieces.step, pieces.step + pieces.length
    present = source.read_spans(state, presence_columns({name: column}), *spans)[PRESENT + name]
    by_piece = np.split(present, pieces.length.cumsum()[:-1])
    counts = np.array([some.argmax() + 1 if some.any() else len(some) for some in by_piece])
    cells = source.read_rows(state, name, pieces.segment.repeat(counts), ranges(pieces.row, counts))
    steps = pieces.episode.repeat(counts), ranges(pieces.step, counts)
    samples, _, since_cut = _samples_of(state, cells, *steps)
    return samples is not None and bool(_needs_lead_in(samples.values, since_cut).any())


def _may_be_video(state: State, name: str) -> bool:
    return VideoCodec.feature in state.features and kind_of(state.schema[name]).has_files


def _needs_lead_in(cells: Array, since_cut: Ints) -> Bools:
    """Which `cells` are frames of a group that begins before their episode does."""
    pairs = zip(cells, since_cut.tolist(), strict=True)
    groups = {
        cell.group for cell, since in pairs if isinstance(cell, Frame) and cell.number > since
    }
    return np.array([isinstance(cell, Frame) and cell.group in groups for cell in cells], bool)


def _steps_since_cut(state: State, ids: Ints, steps: Ints) -> Ints:
    """How far each step is from its episode's first. `MAX_GROUP` if nothing before that is gone."""
    starts, may_be_cut = _starts_of(state, ids)
    return np.where(may_be_cut, steps - starts, MAX_GROUP)


def _starts_of(state: State, ids: Ints) -> tuple[Ints, Bools]:
    """The first step of each episode, and whether the frames before that may be gone."""
    episodes = state.index.episodes_of(np.unique(ids))
    starts = episodes.start[episodes.id.searchsorted(ids)]
    # An import may begin an episode in the middle of another's group, which may since have gone.
    was_edited = TRIM_FEATURE in state.features or VALUES_FEATURE in state.features
    has_lost_steps = was_edited or state.index.num_episodes < state.next_episode
    return starts, (starts > 0) | has_lost_steps
