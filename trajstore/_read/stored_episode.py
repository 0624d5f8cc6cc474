"""An episode in a store, which reads its columns when they are asked for."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns import values
from trajstore._columns.kinds import kind_of
from trajstore._columns.numeric import as_numbers
from trajstore._columns.schema import Schema
from trajstore._columns.values import StoredValues
from trajstore._format.attributes import parse_attrs
from trajstore._format.table import Table
from trajstore._read.selection import Selection
from trajstore.episode import Episode
from trajstore.errors import Error

BLOCK_BYTES = 4 << 20
_MOST_EPISODES = 4096


class ReadAhead:
    """What the episodes of one loop share. It holds only the block that the loop is in."""

    def __init__(self) -> None:
        self._block: _EpisodeBlock | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, ()

    def visit(self, selection: Selection, direction: int) -> Iterator[tuple[int, int, int, bool]]:
        """The id, start, stop and `complete` of each episode, forwards (1) or backwards (-1)."""
        names = {name for name, column in selection.schema.items() if kind_of(column).is_chunked}
        row_bytes = sum(selection.schema[name]._row_bytes for name in names)
        try:
            for episodes in _blocks(selection, BLOCK_BYTES // max(row_bytes, 1), direction):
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
    def __init__(self, selection: Selection, episodes: Table, names: set[str]) -> None:
        self._selection, self._episodes, self._names = selection, episodes, set(names)
        self._positions = {key: position for position, key in enumerate(episodes.id.tolist())}
        self._bounds = [0, *(episodes.stop - episodes.start).cumsum().tolist()]
        self._last_asked: dict[str, int] = {}
        self._columns: dict[str, Array] = {}

    def rows(self, name: str, episode_id: int) -> Array | None:
        position = self._positions.get(episode_id)
        if position is None:
            return None
        if name in self._names:
            # A loop that has skipped an episode may well skip most.
            if abs(position - self._last_asked.get(name, position)) == 1:
                self._read(name)
            self._last_asked[name] = position
        column = self._columns.get(name)
        if column is None:
            return None
        return column[self._bounds[position] : self._bounds[position + 1]].copy()

    def _read(self, name: str) -> None:
        self._names.discard(name)
        selection, episodes = self._selection, self._episodes
        schema = {name: selection.schema[name]}
        with suppress(Error):  # It may be another episode that is damaged or gone.
            self._columns |= selection.source.read_spans(
                selection.state, schema, episodes.id, episodes.start, episodes.stop
            )


def _blocks(selection: Selection, most_steps: int, direction: int) -> Iterator[Table]:
    """Runs of episodes that have at most `most_steps` steps, or are just one."""
    episodes, done = selection.episodes, 0
    starts, stops = episodes.start[::direction], episodes.stop[::direction]
    while done < len(episodes):
        coming = slice(done, done + _MOST_EPISODES)
        steps = (stops[coming] - starts[coming]).cumsum()
        count = max(1, int(steps.searchsorted(most_steps, "right")))
        first = done if direction > 0 else len(episodes) - done - count
        yield episodes.window(first, first + count)
        done += count


class _Handout(NamedTuple):
    owner: weakref.ref[Any]
    """What owns the memory. Once that is gone, the address means nothing."""
    address: int
    frames: int
    frame_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    name: str
    first_step: int


class Handouts:
    """It keeps no frames alive."""

    def __init__(self) -> None:
        self._handouts: list[_Handout] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Handouts, ()

    def __bool__(self) -> bool:
        return bool(self._handouts)

    def add(self, name: str, first_step: int, frames: Array) -> None:
        """`frames` are contiguous, `[N, ...]`."""
        owner = weakref.ref(frames if frames.base is None else frames.base)
        handout = _Handout(
            owner, frames.ctypes.data, len(frames), frames.shape[1:], frames.dtype, name, first_step
        )
        self._handouts = [*(old for old in self._handouts if old.owner() is not None), handout]

    def origin_of(self, frames: Array) -> tuple[str, Ints] | None:
        """The column and the steps of which `frames`, `[N, ...]`, are a view."""
        if frames.ndim < 2 or not frames.size or not frames[0].flags.c_contiguous:
            return None
        addresses = frames.ctypes.data + frames.strides[0] * np.arange(len(frames))
        for handout in self._handouts:
            is_alike = (frames.shape[1:], frames.dtype) == (handout.frame_shape, handout.dtype)
            if not is_alike or handout.owner() is None:
                continue
            rows, remainders = np.divmod(addresses - handout.address, frames[0].nbytes)
            if rows.min() >= 0 and rows.max() < handout.frames and not remainders.any():
                return handout.name, handout.first_step + rows
        return None


class StoredEpisode(Episode):
    """An episode as one state of a store has it."""

    def __init__(
        self, selection: Selection, extent: tuple[int, int, int, bool], ahead: ReadAhead
    ) -> None:
        self._source, self._state = selection.source, selection.state
        self._selected, self._ahead = selection.schema, ahead
        self._sizes = selection.sizes
        self._id, self._start, self._stop, self._complete = extent
        self._handouts = Handouts()
        self._loaded: dict[str, Any] = {}

    @classmethod
    def at(cls, selection: Selection, position: int) -> Self:
        episodes = selection.episodes
        columns = episodes.id, episodes.start, episodes.stop, episodes.complete
        episode_id, start, stop, complete = (column[position].item() for column in columns)
        return cls(selection, (episode_id, start, stop, complete), ReadAhead())

    @classmethod
    def each(cls, selection: Selection, direction: int) -> Iterator[Self]:
        """Forwards (1) or backwards (-1)."""
        ahead = ReadAhead()
        for extent in ahead.visit(selection, direction):
            yield cls(selection, extent, ahead)

    @property
    def id(self) -> int:
        return self._id

    @property
    def start(self) -> int:
        return self._start

    @property
    def length(self) -> int:
        return self._stop - self._start

    @cached_property
    def _finals(self) -> dict[str, Any]:
        names = [name for name, column in self._schema.items() if column.final]
        following = self._stored(names, self._stop, self._stop + 1)
        return {name: stored[0] for name, stored in following.items()}

    @cached_property
    def attrs(self) -> dict[str, Any]:
        return parse_attrs(self._id, self._state.attrs.text(self._id))

    @property
    def _schema(self) -> Schema:
        return self._selected

    @property
    def _names(self) -> Schema:
        return self._selected

    def _leaf(self, name: str) -> Any:
        if name not in self._loaded:
            self._loaded |= self._read([name], self._start, self._stop)
        return self._loaded[name]

    def _read(self, names: list[str], start: int, stop: int) -> dict[str, Any]:
        schema = {name: self._schema[name] for name in names}
        self._source.check_readable(self._state, names)
        columns = {}
        for name, rows in self._rows(schema, start, stop).items():
            if kind_of(schema[name]).has_files:
                self._handouts.add(name, start, rows)
            trusted = self._source.options.trusted
            columns[name] = values.load(name, schema[name], rows, trusted=trusted)
        return columns

    def _final_value(self, name: str) -> Any:
        value = super()._final_value(name)
        if kind_of(self._schema[name]).has_files:
            self._handouts.add(name, self._stop, value[None])
        return value

    def _result_to_store(self, result: Mapping[str, Any]) -> Episode:
        """What a function made of this episode. What it passed on keeps its kind and files."""
        if result is self:
            return self
        if not isinstance(result, Episode):
            result = Episode(result, None, self.attrs, complete=self.complete)
        steps = {name: self._steps_as_stored(value) for name, value in result._items_to_store()}
        finals = result._finals_to_store()
        finals = {name: self._frames_as_stored(value, 0) for name, value in finals.items()}
        return Episode(steps, finals, result.attrs, complete=result.complete)

    def _steps_as_stored(self, value: Any) -> Any:
        if not isinstance(value, list):
            return self._frames_as_stored(value, 1)
        for name, loaded in self._loaded.items():
            if value is loaded:
                return self._columns_to_store([name])[name]
        return value

    def _frames_as_stored(self, value: Any, axes: int) -> Any:
        """Frames that were handed out, or a view of them along time, as their image column."""
        numbers = as_numbers(value) if self._handouts and hasattr(value, "shape") else None
        if numbers is None:
            return value
        frames = numbers.array if axes else numbers.array[None]
        origin = self._handouts.origin_of(frames)
        if origin is None:
            return value
        name, steps = origin
        first = int(steps.min())
        files = self._stored([name], first, int(steps.max()) + 1)[name]
        stored = files[steps - first].edited(name, frames, 1)
        return stored if axes else stored[0]

    def _between(self, first: int, last: int) -> dict[str, Any]:
        unread = [name for name in self._names if name not in self._loaded]
        columns: dict[str, Any] = self._stored(unread, self._start + first, self._start + last)
        columns |= {
            name: rows[first:last]
            for name, rows in self._columns_to_store(list(self._loaded)).items()
        }
        return {name: columns[name] for name in self._names}

    def _unread(self, names: list[str]) -> dict[str, Any]:
        return self._stored(names, self._start, self._stop)

    def _stored(self, names: list[str], start: int, stop: int) -> dict[str, StoredValues]:
        schema = {name: self._schema[name] for name in names}
        scaled = [name for name in names if name in self._sizes]
        read_as = {n: column if n in scaled else column._as_stored for n, column in schema.items()}
        rows = self._rows(read_as, start, stop)
        for name in scaled:
            rows[name] = kind_of(schema[name]).store(rows[name], 1)
        trusted = self._source.options.trusted
        return {name: StoredValues(schema[name], rows[name], trusted) for name in names}

    def _rows(self, schema: Schema, start: int, stop: int) -> dict[str, Array]:
        is_whole = (start, stop) == (self._start, self._stop)
        rows = {name: self._ahead.rows(name, self._id) if is_whole else None for name in schema}
        unread = {name: schema[name] for name, found in rows.items() if found is None}
        if unread:
            span = np.array([[self._id], [start], [stop]])
            rows |= self._source.read_spans(self._state, unread, *span)
        return cast(dict[str, Array], rows)
