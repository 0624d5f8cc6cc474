"""How each column is encoded, and what it takes on disk."""

from typing import NamedTuple

from trajstore._format.fetching import Fetcher
from trajstore._format.manifest import INDEX, TIMES, Member
from trajstore._format.segment import SegmentReader, layout_of
from trajstore._read.selection import Selection

_SEGMENTS_AT_ONCE = 64  # Few enough for their manifests to stay cached from one column to the next.
_TIME_BYTES = 8


class Size(NamedTuple):
    encodings: list[str]
    raw_bytes: int | None
    """The size when decoded, or None unless the column holds arrays.

    For an optional column or a signal it is that of the samples on disk, with their times."""
    stored_bytes: int
    """The size on disk, with final values and with deleted steps that await compaction."""


def sizes(selection: Selection) -> dict[str, Size]:
    """The encodings and sizes of each column, from the segments' manifests."""
    return selection.source.retrying(lambda state: _measure(selection.at(state)), selection.state)


def _measure(selection: Selection) -> dict[str, Size]:
    source, state = selection.source, selection.state
    reader = SegmentReader(source.storage, source.options.trusts, table_bytes=0)
    stored = dict.fromkeys(selection.schema, 0)
    sample_bytes = dict.fromkeys(selection.schema, 0)
    encodings: dict[str, set[str]] = {name: set() for name in selection.schema}
    segment_ids = list(state.segments)
    for first in range(0, len(segment_ids), _SEGMENTS_AT_ONCE):
        # In a segment, the array of steps has the number 2 * id, and that of final values the next.
        step_arrays = [
            2 * segment_id for segment_id in segment_ids[first : first + _SEGMENTS_AT_ONCE]
        ]
        for name, column in selection.schema.items():
            if not column._row_bytes:
                continue
            files = reader.fetcher(state.key_of(name), column._required, state.segments)
            arrays = step_arrays + [array + 1 for array in step_arrays if column.final]
            members = _found(files, "", arrays) if column.optional else files.members(arrays)
            of_steps = [member for member in members if member.array % 2 == 0]
            if of_steps:
                encodings[name] |= layout_of(column._required).encoding_names(files, of_steps)
            if column.optional:
                row_bytes = column._row_bytes + (_TIME_BYTES if column.clock else 0)
                sample_bytes[name] += row_bytes * sum(member.rows for member in members)
                members += _found(files, INDEX, arrays) + _found(files, TIMES, arrays)
            stored[name] += sum(member.size for member in members)
    found = {}
    for name, column in selection.schema.items():
        rows = selection.num_steps + len(selection.episodes) * column.final
        raw = sample_bytes[name] if column.optional else rows * column._row_bytes
        found[name] = Size(sorted(encodings[name]), raw if column._is_array else None, stored[name])
    return found


def _found(files: Fetcher, prefix: str, arrays: list[int]) -> list[Member]:
    """An optional column's samples, index or times, in those of the `arrays` that have them."""
    manifests = files.read_manifests({array // 2 for array in arrays})
    members = (manifests[array // 2].get((prefix + files.file_key, array)) for array in arrays)
    return [member for member in members if member]
