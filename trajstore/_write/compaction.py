"""Rewrites segments into fewer, fuller ones, joining each episode's pieces and dropping dead rows.

Steps keep their (episode id, step), so readers and samplers never notice.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from trajstore._arrays import Array, Floats, Ints, find, ranges, run_lengths, run_starts
from trajstore._columns.codec_table import LEARNING_FEATURES, prefers_large_segments
from trajstore._format import manifest
from trajstore._format.entry import Entry
from trajstore._format.header import COLUMNS_FEATURE, TRIM_FEATURE, VALUES_FEATURE, Header
from trajstore._format.manifest import Segment
from trajstore._format.pieces import from_steps, until_steps
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.lead_in import segments_with_lead_in, without_lead_in
from trajstore._read.source import Source
from trajstore._write.packing import SegmentRows
from trajstore._write.transaction import FileColumns, Transaction, reset_codecs

FAN_IN = 16
"""Segments are merged when this many are of a like size, so a row is rewritten a few times only."""

_SMALL = 1 / 4  # Of a full segment. Larger ones are not merged.
_TINY = 1 / 64  # The same limit for a segment of one piece.
_RECENT = 256  # Small segments are among the newest, so a commit looks at only this many.
_MAX_WASTE = 1.5  # Stored rows for each live one.
_SEGMENTS_AT_CAPACITY = 8  # So that eviction frees whole files.
_GROUP = 16  # `compact` rewrites at most this many full segments' worth in one commit.


def segments_due(state: State, avoid: Collection[int]) -> list[Segment]:
    """The segments to rewrite now, except the ids in `avoid`. Together they fill at most one."""
    tiers: dict[int, list[Segment]] = defaultdict(list)
    wants_large = prefers_large_segments(state.settings.encodings)
    for segment in islice(reversed(state.segments.values()), _RECENT):
        # A segment of one piece has no pieces to join. It only matters once files pile up.
        is_alone = segment.pieces == 1 and len(state.segments) < _RECENT and not wants_large
        fullness = _fullness(state, segment)
        if fullness < (_TINY if is_alone else _SMALL) and segment.id not in avoid:
            tiers[int(math.log(_SMALL / fullness, FAN_IN))].append(segment)
    for tier in tiers.values():
        if len(tier) >= FAN_IN:
            return next(_groups(state, tier[::-1], 1))
    if state.stored_rows > _MAX_WASTE * state.index.num_steps:
        live = _live_rows(state, state.segments)
        allowed = [segment for segment in state.segments.values() if segment.id not in avoid]
        sparse = [segment for segment in allowed if segment.rows > _MAX_WASTE * live[segment.id]]
        sparse.sort(key=lambda segment: live[segment.id] / segment.rows)
        return next(_groups(state, sparse, 1), [])
    return []


def compact(source: Source) -> None:
    """Rewrite every segment that is small or in parts, or has dead data or short pieces."""
    state = source.log.refresh()
    live, pieces = _live_rows(state, state.segments), state.index.pieces
    continues = np.flatnonzero(pieces.episode[1:] == pieces.episode[:-1])
    split = np.union1d(continues, continues + 1)
    ids, counts = np.unique(pieces.segment[split], return_counts=True)
    fragmented = set(ids[counts > 2].tolist())  # A partial piece at each end is normal.
    outdated = source.retrying(partial(_with_old_columns, source), state)
    outdated |= source.retrying(partial(segments_with_lead_in, source), state)
    if _codecs_may_know_deleted_steps(state):
        reset_codecs(source, state)
        outdated = set(state.segments)
    untidy = [
        segment
        for segment in state.segments.values()
        if _fullness(state, segment) < 1 / 2
        or live[segment.id] < segment.rows
        or segment.id in fragmented
        or segment.id in outdated
    ]
    for group in _groups(state, untidy, _GROUP):
        rewrite(source, group, only_for_gain=outdated.isdisjoint(segment.id for segment in group))


def with_dead_data(source: Source, state: State) -> set[int]:
    """The ids of the segments that may hold something of deleted steps or former values."""
    if _codecs_may_know_deleted_steps(state):
        return set(state.segments)
    live = _live_rows(state, state.segments)
    sparse = {key for key, segment in state.segments.items() if live[key] < segment.rows}
    return sparse | _with_old_columns(source, state) | segments_with_lead_in(source, state)


def _codecs_may_know_deleted_steps(state: State) -> bool:
    """Whether some codec keeps excerpts of earlier steps, and any step was removed or changed."""
    episodes = state.index.episodes
    has_lost_steps = len(episodes) < state.next_episode or episodes.start.any()
    was_edited = TRIM_FEATURE in state.features or VALUES_FEATURE in state.features
    return bool(state.features & LEARNING_FEATURES and (has_lost_steps or was_edited))


def _with_old_columns(source: Source, state: State) -> set[int]:
    """The segments that have several files, or that hold a column which was dropped."""
    if COLUMNS_FEATURE not in state.features:
        return set()
    single = [key for key, segment in state.segments.items() if not segment.joined]
    files = source.reader(state).fetcher(*next(iter(state.stored.items())), state.segments)
    tidy = set()
    for first in range(0, len(single), _RECENT):
        for key, members in files.read_manifests(single[first : first + _RECENT]).items():
            if all(manifest.column_key(array) in state.in_files for array, _ in members):
                tidy.add(key)
    return state.segments.keys() - tidy


def rewrite(source: Source, segments: list[Segment], *, only_for_gain: bool = False) -> None:
    """Move the live pieces of `segments` into new ones, unless another process gets there first."""

    def attempt(state: State) -> None:
        old = {segment.id: segment for segment in segments if segment.id in state.segments}
        pieces = state.index.pieces_in(old)
        outputs = list(_plan_segments(state, pieces))
        is_gain = (
            len(outputs) < len(old)
            or pieces.length.sum() < sum(segment.rows for segment in old.values())
            or sum(len(_run_firsts(some)) for some in outputs) < 0.9 * len(pieces)
        )
        if old and (is_gain or not only_for_gain):
            _move(source, state, old, outputs)

    source.retrying(attempt, source.log.state)


def split_segment(source: Source, segment: Segment, most_rows: int) -> None:
    """Move the live rows of a segment into new ones of about `most_rows` rows."""

    def attempt(state: State) -> None:
        if segment.id not in state.segments:
            return
        pieces = state.index.pieces_in([segment.id])
        counts = -(-pieces.length // most_rows)
        pieces = pieces.rows(np.arange(len(pieces)).repeat(counts))
        firsts = pieces.step + most_rows * ranges(np.zeros_like(counts), counts)
        pieces = until_steps(from_steps(pieces, firsts), firsts + most_rows)
        pieces = pieces.replace(reward=np.full(len(pieces), np.nan))
        bounds = run_starts((pieces.length.cumsum() - pieces.length) // most_rows).tolist()
        outputs = list(map(pieces.window, bounds, [*bounds[1:], len(pieces)]))
        _move(source, state, {segment.id: state.segments[segment.id]}, outputs)

    source.retrying(attempt, source.log.state)


def _move(source: Source, state: State, old: dict[int, Segment], outputs: list[Table]) -> None:
    """Commit a new segment for each of `outputs`, which are the live pieces of the `old` ones."""
    transaction = Transaction(source)

    def propose(now: State) -> Entry | None:
        if now.last_edit > state.number:
            return None
        moved, live = _surviving(now, transaction.written.pieces), _live_rows(now, old)
        if not live or moved.length.sum() != sum(live.values()):  # Another compaction was first.
            return None
        # Readers find moved steps in their new place, so only dead rows need the grace period.
        # Where columns have changed, a snapshot may still need one that did not move.
        emptied = [old[key].name for key, rows in live.items() if rows == old[key].rows]
        has_grace = COLUMNS_FEATURE in now.features
        released = tuple(name for name in emptied if not has_grace and name not in now.tags.pins)
        header = Header(retired=tuple(old[key].name for key in live), released=released)
        return Entry(header, None, tuple(transaction.written.segments), moved)

    transaction.commit(propose, lambda: write_pieces(transaction, source, state, outputs))


def write_pieces(
    transaction: Transaction, source: Source, state: State, outputs: list[Table]
) -> None:
    """Write a segment for each of `outputs`, with the rows that those pieces have in `source`."""
    columns = FileColumns(state.schema, state.keys, state.settings.encodings, exact=True)
    transaction.write_segments((_read_rows(source, state, pieces) for pieces in outputs), columns)


def _surviving(state: State, pieces: Table) -> Table:
    """What is left of `pieces` after the deletions and evictions up to `state`."""
    episodes = state.index.episodes_of(np.unique(pieces.episode))
    at, found = find(episodes.id, pieces.episode)
    return from_steps(pieces.rows(found), episodes.start[at[found]])


def _run_firsts(pieces: Table) -> Ints:
    """Where each run of pieces begins that follow one another in an episode."""
    return run_starts(pieces.episode, pieces.step - (pieces.length.cumsum() - pieces.length))


def _read_rows(source: Source, state: State, pieces: Table) -> SegmentRows:
    """The rows of `pieces`, in which each run of neighbouring pieces has become one."""
    firsts = _run_firsts(pieces)
    lasts = firsts + run_lengths(firsts, len(pieces)) - 1
    step_rows = pieces.segment.repeat(pieces.length), ranges(pieces.row, pieces.length)
    final_rows = pieces.segment[lasts], ~pieces.slot[lasts]
    steps = pieces.episode.repeat(pieces.length), ranges(pieces.step, pieces.length)
    final_steps = pieces.episode[lasts], (pieces.step + pieces.length)[lasts]
    with_finals = [name for name, column in state.schema.items() if column.final]
    with np.errstate(all="ignore"):
        rewards = np.add.reduceat(pieces.reward, firsts)

    def read(name: str, rows: tuple[Ints, Ints], steps: tuple[Ints, Ints]) -> list[Array]:
        return [without_lead_in(source, state, name, source.read_rows(state, name, *rows), *steps)]

    return SegmentRows(
        steps={name: read(name, step_rows, steps) for name in state.schema},
        finals={name: read(name, final_rows, final_steps) for name in with_finals},
        episode=pieces.episode[firsts],
        step=pieces.step[firsts],
        length=np.add.reduceat(pieces.length, firsts),
        done=pieces.done[lasts],
        attrs=(),
        reward=rewards,
        begins=pieces.begins[firsts],
    )


def _plan_segments(state: State, pieces: Table) -> Iterator[Table]:
    """The pieces of each new segment. A segment ends between two episodes where it can."""
    keys, which = np.unique(pieces.segment, return_inverse=True)
    owners = [state.segments[key] for key in keys.tolist()]
    row_fullness: Floats = np.array([_fullness(state, one) / one.rows for one in owners])
    filled = np.append(0, (row_fullness[which] * pieces.length).cumsum())
    bounds = np.append(_run_firsts(pieces), len(pieces))
    start = 0
    while start < len(pieces):
        fitting = max(start + 1, int(filled.searchsorted(filled[start] + 1, "right")) - 1)
        whole = int(bounds[bounds.searchsorted(fitting, "right") - 1])
        stop = whole if whole > start else fitting
        yield pieces.window(start, stop)
        start = stop


def _groups(state: State, segments: list[Segment], size: float) -> Iterator[list[Segment]]:
    """Runs of `segments` that together fill at most `size` segments, or are just one."""
    group: list[Segment] = []
    filled = 0.0
    for segment in segments:
        filled += _fullness(state, segment)
        if group and filled > size:
            yield group
            group, filled = [], _fullness(state, segment)
        group.append(segment)
    if group:
        yield group


def _fullness(state: State, segment: Segment) -> float:
    """The segment's size as a share of the size at which writers begin a new one."""
    rows = min(manifest.MAX_ROWS - 1, (state.settings.capacity or math.inf) / _SEGMENTS_AT_CAPACITY)
    raw_bytes = sum(part.raw_bytes for part in segment.parts)
    return max(raw_bytes / manifest.TARGET_BYTES, segment.rows / rows)


def _live_rows(state: State, segments: Iterable[int]) -> dict[int, int]:
    """The number of live rows, by id, of each of `segments` that has any."""
    usage = state.index.usage
    return {key: usage[key].rows for key in segments if key in usage}
