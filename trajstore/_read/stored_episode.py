"""An episode in a store, which reads its columns when they are asked for."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._columns import absence, images, sparse, tensor_frames, values
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column, Schema, flatten, is_under, presence_columns
from trajstore._columns.signals import CLOCK_COLUMN, Signal
from trajstore._columns.values import StoredValues
from trajstore._format.attributes import parse_attrs
from trajstore._format.metadata import with_stride
from trajstore._format.table import Table
from trajstore._read.frames import FrameOrigin, TracedFrames, trace
from trajstore._read.lead_in import without_lead_in
from trajstore._read.selection import Selection
from trajstore.episode import ColumnGroup, Episode, read_only
from trajstore.errors import Error, SchemaError

BLOCK_BYTES = 4 << 20
"""The most that a loop over episodes reads ahead."""
_MAX_BLOCK_EPISODES = 4096

Extent = tuple[int, int, int, bool]
"""An episode's `id`, `start`, `stop` and `complete`."""


class StoredEpisode(Episode):
    """An episode as one state of a store has it."""

    _has_consecutive_steps = True

    def __init__(
        self, selection: Selection, extent: Extent, ahead: "ReadAhead", traces_frames: bool
    ) -> None:
        self._source, self._state = selection.source, selection.state
        self._selected_schema, self._read_ahead = selection.schema, ahead
        self._sizes, self._element_names = selection.sizes, selection.names
        self._id, self._start, self._stop, self._complete = extent
        self._frame_owner = object() if traces_frames else None
        """Identifies the frames of this episode. Using `self` would make a reference cycle."""
        self._loaded: dict[str, Any] = {}
        self._reads: Counter[str] = Counter()
        """How often each column was asked for."""
        self._presence_seen: set[str] = set()

    @classmethod
    def at(cls, selection: Selection, position: int, *, traces_frames: bool = False) -> Self:
        """The episode at a position of the selection.

        `_result_to_store` recognises its frames only with `traces_frames`.
        """
        episodes = selection.episodes
        columns = episodes.id, episodes.start, episodes.stop, episodes.complete
        episode_id, start, stop, complete = (column[position].item() for column in columns)
        return cls(selection, (episode_id, start, stop, complete), ReadAhead(), traces_frames)

    @classmethod
    def each(cls, selection: Selection, direction: int) -> Iterator[Self]:
        """Every episode of the selection, forwards (1) or backwards (-1)."""
        ahead = ReadAhead()
        for extent in ahead.visit(selection, direction):
            yield cls(selection, extent, ahead, traces_frames=False)

    @property
    def id(self) -> int:
        return self._id

    @property
    def start(self) -> int:
        return self._start

    @property
    def length(self) -> int:
        return self._stop - self._start

    def present(self, column: str) -> Bools:
        declared = Encodings({}, {}).over(self._state.settings.pending_encodings)
        is_awaited = isinstance(column, str) and declared.may_gain_under(column)
        if is_awaited and not any(is_under(name, column) for name in self._state.schema):
            return np.zeros(self.length, bool)  # It was declared, and has had no value yet.
        return super().present(column)

    def _present(self, column: str) -> Bools:
        self._presence_seen.add(column)
        schema = presence_columns({column: self._schema[column]})
        rows = self._read_rows(schema, self._start, self._stop)
        return rows.get(PRESENT + column, np.ones(self.length, bool))

    @cached_property
    def _finals(self) -> dict[str, Any]:
        names = [name for name, column in self._schema.items() if column.final]
        following = self._read_stored(names, self._stop, self._stop + 1)
        return {name: stored[0] for name, stored in following.items()}

    @cached_property
    def _attrs(self) -> dict[str, Any]:  # type: ignore[override]
        attrs = parse_attrs(self._id, self._state.attrs.text(self._id))
        return read_only(attrs, "call store.set_attrs or, in map, return an Episode with new attrs")

    @property
    def _schema(self) -> Schema:
        return self._selected_schema

    @property
    def _names(self) -> Schema:
        return self._selected_schema

    def _column(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded |= self._read([name], self._start, self._stop)
        else:
            self._reads[name] += 1
        return self._loaded[name]

    def _read(self, names: list[str], start: int, stop: int) -> dict[str, Any]:
        schema = {name: self._schema[name] for name in names}
        self._source.check_readable(self._state, names)
        trusted = self._source.options.trusted
        columns = {}
        for name, rows in self._read_rows(schema, start, stop).items():
            columns[name] = values.load(name, schema[name], rows, trusted=trusted)
            if self._is_traced(name):
                origin = FrameOrigin(self._frame_owner, name, np.arange(start, stop))
                columns[name] = trace(columns[name], origin)
            elif schema[name].optional and start < stop:
                columns[name] = absence.with_origin(columns[name], self._origin(name, start, stop))
        self._reads.update(names)
        return columns

    def _origin(self, name: str, start: int, stop: int) -> absence.Origin:
        reader = copy(self)  # Without the columns that it has loaded, which would make a cycle.
        reader._loaded = {}
        return absence.Origin(
            name, range(start, stop), lambda *steps: reader._read_stored([name], *steps)[name]
        )

    def _final_value(self, name: str) -> Any:
        value = super()._final_value(name)
        if self._is_traced(name):
            return trace(value, FrameOrigin(self._frame_owner, name, np.array(self._stop)))
        return value

    def _is_traced(self, name: str) -> bool:
        column = self._schema[name]
        return self._frame_owner is not None and kind_of(column).has_files and not column.optional

    def _result_to_store(self, result: Mapping[str, Any]) -> Episode:
        """The `result` of a user's function on this episode, as an episode to store.

        Columns that the function passed on keep their kind and final values, and frames keep their
        files. An attribute `fps` follows the rate of the result's steps.
        """
        if result is self and not self._stale_finals():
            return self
        if isinstance(result, Episode):
            episode, finals = result, result._current_finals()
        else:
            episode, finals = Episode(result, None, self.attrs, complete=self.complete), None
        columns = dict(episode._items_to_store())
        self._check_absence_was_seen(episode, columns)
        stride = self._stride_of(episode, columns)
        steps = {name: self._steps_as_stored(value) for name, value in columns.items()}
        if finals is None:
            finals = self._finals_passed_on(result)
        finals = {name: self._frames_as_stored(value, 0) for name, value in finals.items()}
        attrs = episode.attrs
        if stride != 1 and "fps" in attrs and attrs["fps"] == self.attrs.get("fps"):
            attrs = with_stride(attrs, stride)
        stored = Episode(steps, finals, attrs, complete=episode.complete)
        stored._stride = stride
        stored._has_own_finals = (
            episode is result and result is not self and episode._has_own_finals
        )
        return stored

    def _check_absence_was_seen(self, result: Episode, columns: Mapping[str, Any]) -> None:
        """Refuse new columns from a function that has read absent steps, and not asked which.

        Arrays forget their origin in other libraries, so the new columns may be made of zeros.
        """
        unseen = [x for x in self._reads.keys() - self._presence_seen if self._schema[x].optional]
        new = [name for name, value in columns.items() if unseen and self._is_new(value)]
        if not new or result is self:
            return
        origins = map(absence.origin_of, flatten(result._columns).values())
        passed_through = Counter(origin.name for origin in origins if origin)
        for name in sorted(unseen):
            if self._reads[name] > passed_through[name] and not self._present(name).all():
                raise SchemaError(
                    f"column {new[0]!r} may be computed from {name!r}, which the function read, "
                    f"and whose absent steps read as zeros. {absence.how_to_keep_absence(name)}"
                )

    def _is_new(self, value: Any) -> bool:
        """Whether a result's column is not one of this episode's, and marks no step as absent."""
        if value is None or isinstance(value, StoredValues | Signal | np.ma.MaskedArray):
            return False
        if any(value is loaded for loaded in self._loaded.values()):
            return False
        if isinstance(value, np.ndarray):
            arrays = (x for x in self._loaded.values() if type(x) in (np.ndarray, TracedFrames))
            return not any(np.may_share_memory(value, array) for array in arrays)
        return not isinstance(value, list) or all(cell is not None for cell in value)

    def _finals_passed_on(self, result: Mapping[str, Any]) -> dict[str, Any]:
        """By their new names, the final values of the columns that `result` has unchanged."""
        given = {id(value): name for name, value in self._loaded.items()}
        origins = {}

        def search(group: Mapping[str, Any], prefix: str) -> None:
            for key, value in group.items():
                if isinstance(value, ColumnGroup) and value._episode is self:
                    for name in self._names:
                        if name.startswith(value._prefix):
                            origins[f"{prefix}{key}/{name.removeprefix(value._prefix)}"] = name
                elif id(value) in given:
                    origins[prefix + key] = given[id(value)]
                elif isinstance(value, dict):
                    search(value, f"{prefix}{key}/")

        if isinstance(result, dict):
            search(result, "")
        origins = {new: name for new, name in origins.items() if self._schema[name].final}
        finals = self._current_finals() if origins else {}
        return {new: finals[name] for new, name in origins.items() if name in finals}

    def _stride_of(self, result: Episode, columns: Mapping[str, Any]) -> int:
        """How many of this episode's steps one step of `result` spans, or 0 if unknown."""
        lengths = {len(value) for value in columns.values() if getattr(value, "ndim", 0)}
        keeps_length = self.length > 1 and self.length in lengths  # Any stride keeps one step.
        if result._has_consecutive_steps or keeps_length:
            return 1
        strides = set()
        for value in columns.values():
            for whole in self._loaded.values():
                are_arrays = isinstance(value, np.ndarray) and isinstance(whole, np.ndarray)
                if are_arrays and value.ndim and np.may_share_memory(value, whole):
                    strides.add(abs(value.strides[0]) / whole.strides[0])
        if len(strides) == 1 and (stride := strides.pop()).is_integer():
            return int(stride)
        sized = (value for value in columns.values() if isinstance(value, list | StoredValues))
        return int(self.length in lengths or any(len(value) == self.length for value in sized))

    def _steps_as_stored(self, value: Any) -> Any:
        """A column of a result, in its stored form if it is one that this episode gave."""
        if not isinstance(value, list):
            return self._frames_as_stored(value, 1)
        for name, loaded in self._loaded.items():
            if value is loaded:
                return self._columns_to_store([name])[name]
        return value

    def _frames_as_stored(self, value: Any, axes: int) -> Any:
        """`value` as its image column, if it is frames of this episode. Otherwise it is unchanged.

        `axes` is 1 for steps, and 0 for a final value.
        """
        origin = value.origin if isinstance(value, TracedFrames) else None
        if origin is None or origin.episode is not self._frame_owner:
            return value
        _, name, steps = origin
        if steps.ndim != axes or not steps.size:
            return value
        first = int(steps.min())
        files = self._read_stored([name], first, int(steps.max()) + 1)[name]
        return files[steps - first].with_edits(name, np.asarray(value), axes)

    def _rows_to_store(self, first: int, last: int) -> dict[str, Any]:
        unread = [name for name in self._names if name not in self._loaded]
        columns: dict[str, Any] = self._read_stored(unread, self._start + first, self._start + last)
        columns |= {
            name: rows[first:last]
            for name, rows in self._columns_to_store(list(self._loaded)).items()
        }
        return {name: columns[name] for name in self._names}

    def _original_columns(self, names: list[str]) -> dict[str, Any]:
        return self._read_stored(names, self._start, self._stop)

    def _read_stored(self, names: list[str], start: int, stop: int) -> dict[str, StoredValues]:
        """Steps of some columns in the stored form, in which frames are still their files."""
        schema = {name: self._schema[name] for name in names}
        resized = [name for name in names if name in self._sizes and not schema[name].optional]
        read_as = {n: column if n in resized else column._as_stored for n, column in schema.items()}
        rows = self._read_rows(read_as, start, stop)
        for name, column in schema.items():
            if name in resized:
                rows[name] = kind_of(column).store(rows[name], 1)
            elif column.optional and column != self._state.schema[name]:
                rows[name] = _frames_as(column, self._state.schema[name], rows[name])
            elif kind_of(column).has_files:
                steps = np.full(stop - start, self._id), np.arange(start, stop)
                rows[name] = without_lead_in(self._source, self._state, name, rows[name], *steps)
        trusted = self._source.options.trusted
        stored = {name: StoredValues(schema[name], rows[name], trusted) for name in names}
        if signals := [name for name in names if schema[name].clock]:
            clock = {CLOCK_COLUMN: self._state.schema[CLOCK_COLUMN]}
            times = self._read_rows(clock, start, stop)[CLOCK_COLUMN]
            stored |= {name: replace(stored[name], step_times=times) for name in signals}
        return stored

    def _read_rows(self, schema: Schema, start: int, stop: int) -> dict[str, Array]:
        """Steps of some columns, from the block that was read ahead or else from the store."""
        is_whole = (start, stop) == (self._start, self._stop)
        rows = {
            name: self._read_ahead.rows(name, self._id) if is_whole and x._is_array else None
            for name, x in schema.items()
        }
        unread = {name: schema[name] for name, found in rows.items() if found is None}
        if unread:
            span = np.array([[self._id], [start], [stop]])
            rows |= self._source.read_spans(self._state, unread, *span)
        return cast(dict[str, Array], rows)


def _frames_as(wanted: Column, stored: Column, cells: Array) -> Array:
    """An optional image column's `cells`, with the frames of a view that is resized or encoded."""
    samples, index = sparse.pack(cells)
    if samples is None:
        return cells
    frames = samples.values
    if not kind_of(stored).has_files:
        scaled = np.empty((len(frames), *wanted.shape), frames.dtype)
        tensor_frames.scale(stored, frames, scaled)
        return sparse.unpack(sparse.SampleRun(scaled, samples.times), index)
    for task in images.decode_tasks(stored, frames, range(len(frames))):
        some = list(frames[task])
        if kind_of(wanted).has_files:
            pixels = np.empty((len(task), *wanted.shape), wanted._array_dtype)
            images.decode(stored, some, list(pixels))
            frames[task] = images.pixel_cells(wanted, pixels)
        elif stored.bgr or not isinstance(some[0], bytes):
            frames[task] = np.fromiter(images.as_plain_files(stored, some), object)
        else:
            frames[task] = np.fromiter(map(bytes, some), object)
    return sparse.unpack(samples, index)


class ReadAhead:
    """Reads many short episodes at once for one loop. It holds only the loop's current block."""

    def __init__(self) -> None:
        self._block: _EpisodeBlock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

    def visit(self, selection: Selection, direction: int) -> Iterator[Extent]:
        """Go through the episodes, forwards (1) or backwards (-1), moving the block along."""
        names = {name for name, column in selection.schema.items() if kind_of(column).is_chunked}
        row_bytes = sum(selection.schema[name]._row_bytes for name in names)
        try:
            for episodes in _split_into_blocks(
                selection, BLOCK_BYTES // max(row_bytes, 1), direction
            ):
                self._block = (
                    _EpisodeBlock(selection, episodes, names) if len(episodes) > 1 else None
                )
                columns = episodes.id, episodes.start, episodes.stop, episodes.complete
                yield from zip(*(column[::direction].tolist() for column in columns), strict=True)
        finally:
            self._block = None

    def rows(self, name: str, episode_id: int) -> Array | None:
        """A column of a whole episode, or None if that is better read alone."""
        block = self._block
        return None if block is None else block.rows(name, episode_id)


class _EpisodeBlock:
    """Neighbouring episodes, of which each column in `names` can be read in one gather."""

    def __init__(self, selection: Selection, episodes: Table, names: set[str]) -> None:
        self._selection, self._episodes = selection, episodes
        self._unread = set(names)
        self._positions = {key: position for position, key in enumerate(episodes.id.tolist())}
        self._bounds = [0, *(episodes.stop - episodes.start).cumsum().tolist()]
        self._last_position: dict[str, int] = {}
        self._columns: dict[str, Array] = {}

    def rows(self, name: str, episode_id: int) -> Array | None:
        """A copy of one episode's rows, or None if the block has not read them."""
        position = self._positions.get(episode_id)
        if position is None:
            return None
        if name in self._unread:
            # Wait for two neighbours in a row: a loop that skips one episode may skip most.
            if abs(position - self._last_position.get(name, position)) == 1:
                self._read(name)
            self._last_position[name] = position
        column = self._columns.get(name)
        if column is None:
            return None
        return column[self._bounds[position] : self._bounds[position + 1]].copy()

    def _read(self, name: str) -> None:
        self._unread.discard(name)
        selection, episodes = self._selection, self._episodes
        schema = {name: selection.schema[name]}
        with suppress(Error):  # The damaged or deleted episode may not be the one asked for.
            self._columns |= selection.source.read_spans(
                selection.state, schema, episodes.id, episodes.start, episodes.stop
            )


def _split_into_blocks(selection: Selection, most_steps: int, direction: int) -> Iterator[Table]:
    """Runs of episodes with at most `most_steps` steps. A longer episode is a run by itself."""
    episodes, done = selection.episodes, 0
    starts, stops = episodes.start[::direction], episodes.stop[::direction]
    while done < len(episodes):
        coming = slice(done, done + _MAX_BLOCK_EPISODES)
        steps = (stops[coming] - starts[coming]).cumsum()
        count = max(1, int(steps.searchsorted(most_steps, "right")))
        first = done if direction > 0 else len(episodes) - done - count
        yield episodes.window(first, first + count)
        done += count
