"""How each column is encoded, and what it takes on disk."""

from typing import NamedTuple

from trajstore._columns.schema import Column
from trajstore._format.segment import SegmentReader, layout_of
from trajstore._read.selection import Selection

_SEGMENTS_AT_ONCE = 64  # Few enough for their manifests to stay cached from one column to the next.


class Size(NamedTuple):
    encodings: list[str]
    raw_bytes: int | None
    """The size when decoded, or None unless the column holds arrays."""
    stored_bytes: int
    """The size on disk, with final values and with deleted steps that await compaction."""


def sizes(selection: Selection) -> dict[str, Size]:
    """The encodings and sizes of each column, from the segments' manifests."""
    return selection.source.retrying(lambda state: _measure(selection.at(state)), selection.state)


def _measure(selection: Selection) -> dict[str, Size]:
    source, state = selection.source, selection.state
    reader = SegmentReader(source.storage, source.options.trusts, table_bytes=0)
    stored = dict.fromkeys(selection.schema, 0)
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
            files = reader.fetcher(state.key_of(name), column, state.segments)
            members = files.members(step_arrays)
            encodings[name] |= layout_of(column).encoding_names(files, members)
            if column.final:
                members += files.members([array + 1 for array in step_arrays])
            stored[name] += sum(member.size for member in members)
    return {
        name: Size(sorted(encodings[name]), _raw_bytes(selection, column), stored[name])
        for name, column in selection.schema.items()
    }


def _raw_bytes(selection: Selection, column: Column) -> int | None:
    rows = selection.num_steps + len(selection.episodes) * column.final
    return rows * column._row_bytes if column._is_array else None
