"""A selection, which is some episodes and columns of one state, and reading it in blocks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints, find, integers
from trajstore._checksums import crc32c
from trajstore._columns import tensor_frames
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import (
    PRESENT,
    Column,
    Schema,
    expand,
    flatten,
    is_under,
    presence_columns,
    wants_cells,
)
from trajstore._columns.video import MAX_SIDE
from trajstore._display import format_names
from trajstore._format.metadata import element_names
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.episode_table import AttributeColumns, episode_table
from trajstore._read.filters import Filter
from trajstore._read.gaps import Gaps, frame_cells
from trajstore._read.renaming import HIDDEN, READ_BY_NAME, names_after_renaming, renamed_state
from trajstore._read.source import Source, allocate
from trajstore._system import THREADS
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError

if TYPE_CHECKING:
    import pandas as pd

BLOCK_BYTES = 16 << 20
"""About how much a pass over all steps reads at a time."""
_ADDRESS_BYTES = 64  # What a gather needs for each row, beside the values.


class Renaming(NamedTuple):
    """A call of `renamed`: the selection before it, and the new name of each path."""

    before: "Selection"
    moves: Mapping[str, str]

    @property
    def names(self) -> dict[str, str]:
        """The new name of each column."""
        return names_after_renaming(self.moves, self.before.schema) if self.before.schema else {}

    @property
    def state(self) -> State:
        return renamed_state(self.before.state, self.before.schema, self.moves)


@dataclass(frozen=True, eq=False)
class Selection:
    """The immutable value behind a view: a state, and the choices that were made from it."""

    source: Source
    state: State
    kept: Table | None = None
    """The rows of the index's table of episodes that the filters have kept."""
    filters: tuple[Filter, ...] = ()
    projections: tuple[tuple[bool, tuple[str, ...]], ...] = ()
    """Each call of `select` (True) or `drop` (False), to apply once the store has a schema."""
    undecoded: frozenset[str] = frozenset()
    """The image columns that are read as their files."""
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    """The height and width of the image columns that are read at another size."""
    filled: Mapping[str, Gaps] = field(default_factory=dict)
    """For an export: the optional columns that `gather` reads as if no step lacked them."""
    renaming: Renaming | None = None
    """The last one. All the other fields use its names, and `projections` are those after it."""

    @property
    def episodes(self) -> Table:
        return self.state.index.episodes if self.kept is None else self.kept

    @property
    def num_episodes(self) -> int:
        return self.state.index.num_episodes if self.kept is None else len(self.kept)

    @cached_property
    def schema(self) -> Schema:
        """The selected columns, in the form in which they are read."""
        names = list(self.state.schema)
        if self.renaming:
            left_out = set(READ_BY_NAME) - set(self.renaming.names.values())
            names = [x for x in names if not x.startswith(HIDDEN) and x not in left_out]
        for keep, paths in self.projections if names else ():
            if not keep and self.state.last_edit >= 0:  # An edit may have dropped them already.
                paths = tuple(path for path in paths if any(is_under(x, path) for x in names))
            named = expand(paths, names)
            names = named if keep else [name for name in names if name not in named]
        return {name: self._column_as_read(name) for name in names}

    def _column_as_read(self, name: str) -> Column:
        column = self.state.schema[name]
        if name in self.filled:
            column = column._required
        if name in self.sizes:
            return replace(column, shape=tensor_frames.shape_at(column, self.sizes[name]))
        return column._as_files if name in self.undecoded else column

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """The names that the metadata gives to the elements of some columns."""
        return element_names(self.state.settings.metadata, self.schema)

    def find_column(self, name: str) -> tuple[str, list[str] | None]:
        """For a column that need not be selected: its name in `state`, and its elements' names."""
        if self.renaming and name not in self.state.schema:
            earlier, labels = self.renaming.before.find_column(name)
            if HIDDEN + earlier in self.state.schema:
                return HIDDEN + earlier, labels
        return name, element_names(self.state.settings.metadata, self.state.schema).get(name)

    @cached_property
    def ends(self) -> Ints:
        """Where each episode ends, if all are laid end to end."""
        return np.cumsum(self.episodes.stop - self.episodes.start)

    @property
    def num_steps(self) -> int:
        if not self.filters:
            return self.state.index.num_steps
        return int(self.ends[-1]) if len(self.ends) else 0

    def at(self, state: State) -> "Selection":
        """The same filters and columns, applied to another state of the store."""
        if state is self.state:
            return self
        selection = replace(self, state=state, kept=None, filters=())
        if self.renaming:
            before = self.renaming.before.at(state)
            renaming = Renaming(before, self.renaming.moves)
            selection = replace(
                self,
                state=renaming.state,
                kept=before.kept,
                filters=before.filters,
                renaming=renaming,
            )
        for episode_filter in self.filters[len(selection.filters) :]:
            selection = selection.filtered(episode_filter)
        return selection

    def refreshed(self) -> "Selection":
        """The same filters and columns, applied to the newest state of the store."""
        return self.at(self.source.log.refresh())

    def with_own_names(self, state: State) -> State:
        """Another state of the store, with the columns named as here. No filter runs."""
        if not self.renaming:
            return state
        before, moves = self.renaming
        return Renaming(replace(before, state=before.with_own_names(state)), moves).state

    @property
    def _selected_by_name(self) -> set[str]:
        """The paths that `select` was given."""
        paths = {path for keep, some in self.projections if keep for path in some}
        if self.renaming:
            earlier = self.renaming.before._selected_by_name
            paths |= {new for name, new in self.renaming.names.items() if name in earlier}
        return paths

    @property
    def _has_stored_reward(self) -> bool:
        """Whether `reward` is the store's column of that name, whose sums the log has."""
        if not self.renaming:
            return True
        before = self.renaming.before
        if "reward" not in before.state.schema or not before._has_stored_reward:
            return False
        return before.state.key_of("reward") == self.state.key_of("reward")

    def filtered(self, episode_filter: Filter) -> "Selection":
        episodes = self.episodes.where(episode_filter(self.episodes, self.table))
        return replace(self, kept=episodes, filters=(*self.filters, episode_filter))

    def columns_for(self, paths: str | Iterable[str] | None) -> Schema:
        """The columns that `paths` name. By default all, except images not named in `select`."""
        if paths is not None:
            names = expand(paths, self.schema) if self.schema else []
            return {name: self.schema[name] for name in names}
        selected = self._selected_by_name
        return {
            name: column
            for name, column in self.schema.items()
            if name in selected or not kind_of(self.state.schema[name]).is_image
        }

    def with_presence(self, schema: Schema) -> Schema:
        """`schema`, and a column under `PRESENT` for each of its columns that may have gaps."""
        unfilled = {name: self.state.schema[name] for name in schema if name not in self.filled}
        return {**schema, **presence_columns(unfilled)}

    def gather(
        self,
        ids: Ints,
        steps: Ints,
        outs: dict[str, Array],
        *,
        cache: bool = False,
        threads: int = THREADS,
    ) -> None:
        """`Source.gather` of `steps` `[B, T]`, with the gaps of the `filled` columns filled."""

        def read(steps: Ints, outs: dict[str, Array]) -> None:
            self.source.gather(self.state, ids, [steps], [outs], cache=cache, threads=threads)

        direct = dict(outs)
        for name in outs.keys() & self.filled.keys():
            gaps, column, out = self.filled[name], self.state.schema[name], outs[name]
            if wants_cells(out):
                cells = allocate({name: column._as_stored}, out.shape)
                read(gaps.steps_to_read(ids, steps), cells)
                direct.pop(name)[...] = frame_cells(column, cells[name])
            elif gaps.num_steps:
                read(gaps.steps_to_read(ids, steps), {name: direct.pop(name)})
        if direct:
            read(steps, direct)

    def table(self, attributes: AttributeColumns | None = None) -> "pd.DataFrame":
        """The episodes as a DataFrame."""
        attributes = attributes or AttributeColumns()
        return episode_table(
            self.source, self.state, self.episodes, attributes, self._has_stored_reward
        )

    def positions(self, ids: Ints) -> Ints:
        """The rows of `episodes` that have these ids. Raises if any is missing."""
        at, found = find(self.episodes.id, ids)
        if not found.all():
            known = self.episodes.id
            span = f"run from {known[0]} to {known[-1]}" if len(known) else "are none"
            raise MissingEpisodeError(
                f"no episode {format_names(ids[~found].tolist())} here: the ids {span}, and "
                "`episode_ids` lists them"
            )
        return at


def digest_of(episodes: Table) -> int:
    """A checksum of the episodes' ids and ranges of steps."""
    return crc32c(np.stack([episodes.id, episodes.start, episodes.stop]).tobytes())


def renamed(selection: Selection, moves: Any) -> Selection:
    """The selection with other names for the paths in `moves`."""
    renaming = Renaming(selection, dict(moves) if isinstance(moves, Mapping) else moves)
    state, names = renaming.state, renaming.names
    return replace(
        selection,
        state=state,
        projections=(),
        undecoded=frozenset(names[name] for name in selection.undecoded if name in names),
        sizes={names[name]: size for name, size in selection.sizes.items() if name in names},
        renaming=renaming,
    )


def encoded(selection: Selection, paths: Sequence[str]) -> Selection:
    """The selection with the image columns under `paths` given as their files."""
    images = [name for name, column in selection.schema.items() if kind_of(column).has_files]
    names = _under(selection, paths, images, "as Jpeg(), Png() and Video() make")
    if already_resized := [name for name in names if name in selection.sizes]:
        raise ArgumentError(
            f"{format_names(already_resized)} is resized, so it has no files to give"
        )
    return replace(selection, undecoded=selection.undecoded.union(names))


def resized(selection: Selection, requested: Any) -> Selection:
    """The selection with image columns read at the `requested` {path: (height, width)}."""
    if not isinstance(requested, Mapping):
        raise ArgumentTypeError(f"resized takes {{column: (height, width)}}, not {requested!r}")
    by_path, sizes = flatten(requested), dict(selection.sizes)
    stored, frames = selection.state.schema, frame_columns(selection)
    for path in sorted(by_path, key=len):  # The most specific path wins.
        size = integers(f"the size of {path!r}", by_path[path]).tolist()
        if len(size) != 2 or not all(0 < side <= MAX_SIDE for side in size):
            raise ArgumentError(
                f"the size of {path!r} must be (height, width), each from 1 to {MAX_SIDE:,}; "
                f"not {by_path[path]!r}"
            )
        names = _under(selection, [path], frames, "nor a tensor of frames")
        sizes |= dict.fromkeys(names, (size[0], size[1]))
    changed = {
        name: size
        for name, size in sizes.items()
        if name in stored and tensor_frames.shape_at(stored[name], size) != stored[name].shape
    }
    return replace(selection, sizes=changed)


def frame_columns(selection: Selection) -> list[str]:
    """The columns that can be resized."""
    decoded = (name for name in selection.schema if name not in selection.undecoded)
    return [x for x in decoded if tensor_frames.height_axis(selection.state.schema[x]) is not None]


def _under(selection: Selection, paths: Sequence[str], images: list[str], hint: str) -> list[str]:
    """The `images` under `paths`, or all of them if there are no paths."""
    for path in paths:
        named = set(expand(path, selection.schema))
        if named.isdisjoint(images) and not named.isdisjoint(selection.undecoded):
            raise ArgumentError(f"{path!r} is given as files already, so it has no frames")
        if named.isdisjoint(images):
            raise ArgumentError(
                f"{path!r} is no image column, {hint}; those are {format_names(images)}"
            )
    return expand(paths, images) if paths else images


class StepBlock(NamedTuple):
    """Some rows of a selection, with the episode's id and the step of each."""

    episode: Ints
    step: Ints
    columns: dict[str, Array]

    def present(self, name: str) -> Bools | None:
        """Which rows have a column that was read `with_presence`. None if it is required."""
        return self.columns.get(PRESENT + name)

    def where_present(self, name: str) -> "StepBlock":
        """The rows that have a column that was read `with_presence`, with that column alone."""
        present = self.present(name)
        rows = slice(None) if present is None else present
        return StepBlock(self.episode[rows], self.step[rows], {name: self.columns[name][rows]})


def rows_per_block(row_bytes: int) -> int:
    """How many rows of that size fill a block."""
    return max(1, BLOCK_BYTES // (_ADDRESS_BYTES + row_bytes))


def read_block(selection: Selection, schema: Schema, first: int, size: int) -> StepBlock:
    """Read up to `size` rows from row `first` on, with all episodes laid end to end."""
    return read_rows(selection, schema, np.arange(first, min(first + size, selection.num_steps)))


def read_rows(selection: Selection, schema: Schema, rows: Ints) -> StepBlock:
    """Read some rows, with all episodes laid end to end."""
    episodes = selection.episodes
    at = selection.ends.searchsorted(rows, "right")
    ids, steps = episodes.id[at], rows + episodes.stop[at] - selection.ends[at]
    return read_steps(selection, schema, ids, steps)


def read_steps(selection: Selection, schema: Schema, ids: Ints, steps: Ints) -> StepBlock:
    """Read step `steps[i]` of each episode `ids[i]`."""
    columns = allocate(schema, steps.shape)
    if schema and len(steps):
        selection.gather(ids, steps[:, None], columns)
    return StepBlock(ids, steps, columns)


def read_blocks(selection: Selection, schema: Schema, size: int) -> Iterator[StepBlock]:
    """Read all steps in order, `size` at a time."""
    for first in range(0, selection.num_steps, size):
        yield read_block(selection, schema, first, size)
