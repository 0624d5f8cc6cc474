"""A selection, which is some episodes and columns of one state, and reading it in blocks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Ints, find, integers
from trajstore._checksums import crc32c
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, expand, flatten, is_under
from trajstore._columns.video import MAX_SIDE
from trajstore._display import format_names
from trajstore._format.metadata import element_names
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.episode_table import AttributeColumns, episode_table
from trajstore._read.filters import Filter
from trajstore._read.source import Source, allocate
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError

if TYPE_CHECKING:
    import pandas as pd

BLOCK_BYTES = 16 << 20
"""About how much a pass over all steps reads at a time."""
_ADDRESS_BYTES = 64  # What a gather needs for each row, beside the values.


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
        for keep, paths in self.projections if names else ():
            if not keep and self.state.last_edit >= 0:  # An edit may have dropped them already.
                paths = tuple(path for path in paths if any(is_under(x, path) for x in names))
            named = expand(paths, names)
            names = named if keep else [name for name in names if name not in named]
        return {name: self._column_as_read(name) for name in names}

    def _column_as_read(self, name: str) -> Column:
        column = self.state.schema[name]
        if name in self.sizes and kind_of(column).has_files:
            return replace(column, shape=(*self.sizes[name], *column.shape[2:]))
        return column._as_files if name in self.undecoded else column

    @cached_property
    def names(self) -> dict[str, list[str]]:
        """The names that the metadata gives to the elements of some columns."""
        return element_names(self.state.settings.metadata, self.schema)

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
        """The same filters and columns, applied to another state."""
        if state is self.state:
            return self
        selection = replace(self, state=state, kept=None, filters=())
        for episode_filter in self.filters:
            selection = selection.filtered(episode_filter)
        return selection

    def filtered(self, episode_filter: Filter) -> "Selection":
        episodes = self.episodes.where(episode_filter(self.episodes, self.table))
        return replace(self, kept=episodes, filters=(*self.filters, episode_filter))

    def columns_for(self, paths: str | Iterable[str] | None) -> Schema:
        """The columns that `paths` name. By default all, except images not named in `select`."""
        if paths is not None:
            names = expand(paths, self.schema) if self.schema else []
            return {name: self.schema[name] for name in names}
        selected = {path for keep, some in self.projections if keep for path in some}
        return {
            name: column
            for name, column in self.schema.items()
            if name in selected or not kind_of(self.state.schema[name]).is_image
        }

    def table(self, attributes: AttributeColumns | None = None) -> "pd.DataFrame":
        """The episodes as a DataFrame."""
        return episode_table(
            self.source, self.state, self.episodes, attributes or AttributeColumns()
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


def encoded(selection: Selection, paths: Sequence[str]) -> Selection:
    """The selection with the image columns under `paths` given as their files."""
    names = _image_columns(selection, paths)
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
    for path in sorted(by_path, key=len):  # The most specific path wins.
        size = integers(f"the size of {path!r}", by_path[path]).tolist()
        if len(size) != 2 or not all(0 < side <= MAX_SIDE for side in size):
            raise ArgumentError(
                f"the size of {path!r} must be (height, width), each from 1 to {MAX_SIDE:,}; "
                f"not {by_path[path]!r}"
            )
        sizes |= dict.fromkeys(_image_columns(selection, [path]), (size[0], size[1]))
    stored = selection.state.schema
    changed = {n: size for n, size in sizes.items() if n in stored and size != stored[n].shape[:2]}
    return replace(selection, sizes=changed)


def _image_columns(selection: Selection, paths: Sequence[str]) -> list[str]:
    """The image columns under `paths`, or all of them if there are no paths."""
    images = [name for name, column in selection.schema.items() if kind_of(column).has_files]
    for path in paths:
        named = set(expand(path, selection.schema))
        if named.isdisjoint(images) and not named.isdisjoint(selection.undecoded):
            raise ArgumentError(f"{path!r} is given as files already, so it has no frames")
        if named.isdisjoint(images):
            raise ArgumentError(
                f"{path!r} is no image column, as Jpeg(), Png() and Video() make; those are "
                f"{format_names(images)}"
            )
    return expand(paths, images) if paths else images


class StepBlock(NamedTuple):
    """Some rows of a selection, with the episode's id and the step of each."""

    episode: Ints
    step: Ints
    columns: dict[str, Array]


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
    columns = allocate(schema, rows.shape)
    if schema and len(rows):
        selection.source.gather(selection.state, ids, [steps[:, None]], [columns])
    return StepBlock(ids, steps, columns)


def read_blocks(selection: Selection, schema: Schema, size: int) -> Iterator[StepBlock]:
    """Read all steps in order, `size` at a time."""
    for first in range(0, selection.num_steps, size):
        yield read_block(selection, schema, first, size)
