"""Some episodes and columns of one state of a store."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import Array, Ints, find, integers
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, expand, flatten, is_under
from trajstore._columns.video import MAX_SIDE
from trajstore._display import format_names
from trajstore._format.metadata import element_names
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.episode_table import AttributeColumns
from trajstore._read.filters import Filter
from trajstore._read.source import Source, allocate
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingEpisodeError

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Selection:
    """What a view is at one moment."""

    source: Source
    state: State
    kept: Table | None = None
    """The rows of the index's table of episodes that the filters have kept."""
    filters: tuple[Filter, ...] = ()
    projections: tuple[tuple[bool, tuple[str, ...]], ...] = ()
    """Each call of `select` (True) or `drop`. They wait for the schema, if there is none yet."""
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
        names = list(self.state.schema)
        for keep, paths in self.projections if names else ():
            if not keep and self.state.edited >= 0:  # The store may have dropped them too.
                paths = tuple(path for path in paths if any(is_under(x, path) for x in names))
            named = expand(paths, names)
            names = named if keep else [name for name in names if name not in named]
        return {name: self._as_read(name) for name in names}

    def _as_read(self, name: str) -> Column:
        column = self.state.schema[name]
        if name in self.sizes and column.kind == "image":
            return replace(column, shape=(*self.sizes[name], *column.shape[2:]))
        return column._undecoded if name in self.undecoded else column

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
        """The same choice from another state."""
        if state is self.state:
            return self
        selection = replace(self, state=state, kept=None, filters=())
        for keeps in self.filters:
            selection = selection.filtered(keeps)
        return selection

    def filtered(self, keeps: Filter) -> "Selection":
        episodes = self.episodes.where(keeps(self.episodes, self.table))
        return replace(self, kept=episodes, filters=(*self.filters, keeps))

    def chosen(
        self, paths: str | Iterable[str] | None, is_image: Callable[[Column], bool]
    ) -> Schema:
        """The columns that `paths` name. Without any, all but the images that `select` did not."""
        if paths is not None:
            names = expand(paths, self.schema) if self.schema else []
        else:
            named = {path for keep, some in self.projections if keep for path in some}
            names = [x for x in self.schema if x in named or not is_image(self.state.schema[x])]
        return {name: self.schema[name] for name in names}

    def table(self, attributes: AttributeColumns | None = None) -> "pd.DataFrame":
        from trajstore._read.episode_table import episode_table  # pandas is slow to import.

        return episode_table(
            self.source, self.state, self.episodes, attributes or AttributeColumns()
        )

    def positions(self, ids: Ints) -> Ints:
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
    """A number that changes with the episodes and their steps."""
    return int(crc32c(np.stack([episodes.id, episodes.start, episodes.stop]).tobytes()))


logger = logging.getLogger("trajstore")


def encoded(selection: Selection, paths: Sequence[str]) -> Selection:
    names = _image_columns(selection, paths)
    if scaled := [name for name in names if name in selection.sizes]:
        raise ArgumentError(f"{format_names(scaled)} is resized, so it has no files to give")
    if swapped := [name for name in names if selection.schema[name].bgr]:
        logger.warning("The files of %s have red and blue swapped.", format_names(swapped))
    return replace(selection, undecoded=selection.undecoded.union(names))


def resized(selection: Selection, asked: Any) -> Selection:
    if not isinstance(asked, Mapping):
        raise ArgumentTypeError(f"resized takes {{column: (height, width)}}, not {asked!r}")
    by_path, sizes = flatten(asked), dict(selection.sizes)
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
    """The image columns under `paths`, or all."""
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


BLOCK_BYTES = 16 << 20
_ADDRESS_BYTES = 64


class StepBlock(NamedTuple):
    episode: Ints
    step: Ints
    columns: dict[str, Array]


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // (_ADDRESS_BYTES + row_bytes))


def block(selection: Selection, schema: Schema, first: int, size: int) -> StepBlock:
    """`size` steps from the `first` on, or as many as there are."""
    rows, episodes = np.arange(first, min(first + size, selection.num_steps)), selection.episodes
    at = selection.ends.searchsorted(rows, "right")
    ids, steps = episodes.id[at], rows + episodes.stop[at] - selection.ends[at]
    columns = allocate(schema, rows.shape)
    if schema and len(rows):
        selection.source.gather(selection.state, ids, [steps[:, None]], [columns])
    return StepBlock(ids, steps, columns)


def blocks(selection: Selection, schema: Schema, size: int) -> Iterator[StepBlock]:
    for first in range(0, selection.num_steps, size):
        yield block(selection, schema, first, size)
