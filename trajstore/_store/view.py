"""A snapshot of some of a store's episodes and columns."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from trajstore._arrays import Ints, find, integers
from trajstore._errors import ArgumentError, ArgumentTypeError, integer
from trajstore._reading import display, exports, tabular
from trajstore._reading.episode import Episode, StoredEpisode
from trajstore._reading.filters import ById, ByPredicate, BySplit
from trajstore._reading.selection import Selection
from trajstore._reading.stats import stats
from trajstore._segment.schema import Column, expand, listing
from trajstore._storage.place import PathLike
from trajstore._writing import job
from trajstore._writing.mapping import Mapped

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from trajstore._store.store import Store

logger = logging.getLogger("trajstore")


class View:
    """Some episodes and columns of a store, as they were when the view was made.

    A view copies nothing and reads as a store does. It is picklable, and safe to read from many
    threads. Get one from `select`, `drop`, `filter` or `split`.
    """

    def __init__(self, selection: Selection) -> None:
        self._held = selection

    @property
    def _selection(self) -> Selection:
        return self._held

    @property
    def schema(self) -> Mapping[str, Column]:
        """The columns by name. Empty until the store has had data."""
        return MappingProxyType(self._selection.schema)

    @property
    def episode_ids(self) -> Ints:
        """The ids, rising."""
        ids = self._selection.episodes.id.view()
        ids.flags.writeable = False
        return ids

    @property
    def num_steps(self) -> int:
        return self._selection.num_steps

    def __len__(self) -> int:
        return len(self._selection.episodes)

    def __contains__(self, episode_id: object) -> bool:
        is_id = isinstance(episode_id, int | np.integer) and 0 <= episode_id < 2**63
        return bool(is_id and find(self.episode_ids, np.array([episode_id]))[1][0])

    def __getitem__(self, episode_id: int) -> Episode:
        """The episode with that id. Its columns are read when they are asked for."""
        selection, episode_id = self._selection, integer("an episode id", episode_id)
        selection.positions(np.array([episode_id]))
        return StoredEpisode(selection.source, selection.state, selection.schema, episode_id)

    def __iter__(self) -> Iterator[Episode]:
        return self._episodes(self._selection, 1)

    def __reversed__(self) -> Iterator[Episode]:
        return self._episodes(self._selection, -1)

    @staticmethod
    def _episodes(selection: Selection, direction: int) -> Iterator[Episode]:
        for episode_id in selection.episodes.id[::direction]:
            yield StoredEpisode(
                selection.source, selection.state, selection.schema, int(episode_id)
            )

    def __repr__(self) -> str:
        url, width = self._selection.source.storage.url, max(map(len, self.schema), default=0)
        head = f"<{type(self).__name__} {url!r}: {len(self):,} episodes, {self.num_steps:,} steps"
        columns = [
            f"  {name:{width}}  {column}{', final' * column.final}"
            for name, column in self.schema.items()
        ]
        return "\n".join([head, *columns]) + ">"

    def _repr_html_(self) -> str:
        title = f"{type(self).__name__} {self._selection.source.storage.url}"
        summary = f"{len(self):,} episodes, {self.num_steps:,} steps"
        return display.page(title, summary, display.columns(self.schema))

    def refresh(self) -> Self:
        """Catch up with the store, applying the same filters again. Returns itself."""
        self._held = self._selection.at(self._selection.source.log.refresh())
        return self

    def select(self, *columns: str) -> "View":
        """A view of these columns alone. A path selects everything under it."""
        return self._projected(True, columns)

    def drop(self, *columns: str) -> "View":
        """A view without these columns."""
        return self._projected(False, columns)

    def encoded(self, *columns: str) -> "View":
        """A view that gives these image columns, by default all, as JPEG or PNG files in bytes."""
        selection = self._selection
        images = [name for name, column in selection.schema.items() if column.kind == "image"]
        for path in columns:
            if set(expand(path, selection.schema)).isdisjoint(images):
                raise ArgumentError(f"{path!r} is no image column; those are {listing(images)}")
        names = expand(columns, images) if columns else images
        if swapped := [name for name in names if selection.schema[name].bgr]:
            logger.warning("The files of %s have red and blue swapped.", listing(swapped))
        return View(replace(selection, undecoded=selection.undecoded.union(names)))

    def _projected(self, keep: bool, paths: tuple[str, ...]) -> "View":
        old = self._selection
        new = replace(old, projections=(*old.projections, (keep, paths)))
        if not new.schema and (old.schema or not paths) and (keep or paths):
            raise ArgumentError("that would leave no column")
        return View(new)

    def filter(
        self,
        predicate: "Callable[[pd.DataFrame], Any] | None" = None,
        *,
        ids: Iterable[int] | None = None,
    ) -> "View":
        """A view of the episodes with these `ids`, or for which `predicate(episodes())` is true."""
        if (predicate is None) == (ids is None) or not (predicate is None or callable(predicate)):
            raise ArgumentTypeError("filter takes either a function of episodes(), or ids=")
        selection = self._selection
        if ids is None:
            return View(selection.filtered(ByPredicate(predicate)))
        wanted = np.unique(integers("ids", ids))
        selection.positions(wanted)
        return View(selection.filtered(ById(wanted)))

    def split(self, fraction: float, seed: int = 0) -> tuple["View", "View"]:
        """Two views: a random `fraction` of the episodes, and the rest.

        After `refresh()`, each new episode is in exactly one of them, and no old one has moved.
        """
        if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
            raise ArgumentError(f"the fraction must be from 0 to 1, not {fraction!r}")
        selection = self._selection
        first, second = BySplit.pair(
            selection.episodes.id, selection.state.next_episode, fraction, integer("seed", seed)
        )
        return View(selection.filtered(first)), View(selection.filtered(second))

    def episodes(self) -> "pd.DataFrame":
        """A row an episode, by id: `length`, `complete`, `total_reward`, and each attribute."""
        return self._selection.table()

    def stats(
        self,
        columns: str | Iterable[str] | None = None,
        quantiles: Iterable[float] = (0.01, 0.5, 0.99),
    ) -> dict[str, dict[str, Any]]:
        """For each numeric column: `mean`, `std`, `min`, `max`, `q01` and so on, by element.

        They are float64, over all steps, and leave out the NaNs, which `nans` counts. A quantile's
        rank is off by at most `rank_error` of the values. Images count only if named, by channel.
        """
        return stats(self._selection, columns, quantiles)

    def to_pandas(self, columns: str | Iterable[str] | None = None) -> "pd.DataFrame":
        """A row a step, indexed by (episode, step). Images are left out unless named."""
        from trajstore._reading.dataframes import step_table

        return step_table(self._selection, columns)

    def to_arrow(self, columns: str | Iterable[str] | None = None) -> "pa.RecordBatchReader":
        """The table of `to_pandas` as a stream, which needs little memory whatever its size."""
        return tabular.step_stream(self._selection, columns)

    def to_parquet(self, dest: PathLike) -> None:
        """Write the table of `to_arrow`, with every column, to a new file. Images stay encoded."""
        exports.to_parquet(self._selection, dest)

    def to_zarr(self, dest: PathLike) -> None:
        """Write a new Zarr group of `data/<column>` and `meta/episode_ends`."""
        exports.to_zarr(self._selection, dest)

    def to_ray(self) -> Any:
        """A lazy `ray.data.Dataset` with a row a step: `episode`, `step` and every column."""
        return exports.to_ray(self._selection)

    def map(
        self,
        fn: Callable[[Episode], Any],
        dest: PathLike,
        *,
        max_steps: int | None = None,
        encodings: Mapping[str, Any] | None = None,
        workers: int | Literal["ray"] = 1,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Store":
        """Make a new store of what `fn` returns for each episode, in order, and open it to read.

        If it stops, `dest` does not open, and the same call goes on from where it stopped.

        Args:
            fn: Returns a mapping, which keeps the attributes; an `Episode`, which has its own and
                its final values; a list or generator of those; or None.
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            max_steps: Take whole episodes until they have this many steps.
            encodings: As for `open`.
            workers: The number of processes, or "ray" for the cluster that Ray is connected to.
            storage_options: For fsspec, if `dest` is a URL.
        """
        from trajstore._store.store import Store  # It is a kind of view.

        if not callable(fn):
            raise ArgumentTypeError(f"map takes a function of an episode, not {fn!r}")
        selection = self._selection
        count = len(selection.episodes)
        if max_steps is not None:
            count = min(
                count, int(selection.ends.searchsorted(integer("max_steps", max_steps, 1))) + 1
            )
        target = job.Target.of(dest, storage_options, encodings, workers)
        return Store(
            job.run(Mapped((selection,), fn, count), target, selection.source.options.trusted), None
        )

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Make a new store of these episodes and columns, numbered from 0, and open it to read."""
        whole = View(replace(self._selection, undecoded=frozenset()))
        return whole.map(lambda episode: episode, dest, storage_options=storage_options)
