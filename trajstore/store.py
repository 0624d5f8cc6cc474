"""`View` and `Store`. They check arguments, and hand the work to the packages below."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from trajstore import _display
from trajstore._arrays import Ints, find, integer, integers, whole_number
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Column, Schema, expand
from trajstore._columns.values import Validator
from trajstore._convert import arrow_tables, minari, zarr_buffer
from trajstore._convert.lerobot import exporter
from trajstore._read import selection, step_table
from trajstore._read.filters import ByExactSplit, ById, ByPredicate, ByStableSplit
from trajstore._read.selection import Selection
from trajstore._read.source import Source
from trajstore._read.stats import stats
from trajstore._read.stored_episode import StoredEpisode
from trajstore._read.verify import Problem, verify
from trajstore._storage import Storage, storage_at
from trajstore._storage.location import PathLike
from trajstore._write import (
    appending,
    column_edits,
    compaction,
    copying,
    edits,
    jobs,
    mapping,
    upkeep,
    value_edits,
)
from trajstore._write.mapping import MapWork
from trajstore._write.reset_rows import Autoreset
from trajstore._write.transaction import Transaction
from trajstore._write.writer import Writer
from trajstore.episode import Episode, html_columns, read_only
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    MissingEpisodeError,
    NotAllowedError,
    run_with_note,
    storage_errors,
)

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

_MAX_CHARACTERS = 200


_EDIT_NOTES = {True: "The change was made.", None: "The change may or may not have been made."}
_DELETE_NOTES = {
    True: "The episodes were deleted.",
    None: "The episodes may or may not have been deleted.",
}


class View:
    """Some episodes and columns of a store, as they were when the view was made.

    A view copies nothing and reads as a store does. It is picklable, and safe to read from many
    threads. Get one from `select`, `drop`, `filter` or `split`.
    """

    def __init__(self, selection: Selection) -> None:
        self._snapshot = selection

    @property
    def _selection(self) -> Selection:
        """The episodes and columns to read now. `Store` adds its own commits."""
        return self._snapshot

    @property
    def schema(self) -> Mapping[str, Column]:
        """The columns by name. Empty until the store has had data."""
        return MappingProxyType(self._selection.schema)

    @property
    def metadata(self) -> dict[str, Any]:
        """What describes the whole store. It is read-only: `Store.set_metadata` changes it."""
        return read_only(self._selection.state.settings.metadata, "call store.set_metadata")

    @property
    def episode_ids(self) -> Ints:
        """The ids, rising."""
        ids = self._selection.episodes.id.view()
        ids.flags.writeable = False
        return ids

    @property
    def num_steps(self) -> int:
        """The steps of all its episodes."""
        return self._selection.num_steps

    def __len__(self) -> int:
        return self._selection.num_episodes

    def __contains__(self, episode_id: object) -> bool:
        is_id = isinstance(episode_id, int | np.integer) and 0 <= episode_id < 2**63
        return bool(is_id and find(self.episode_ids, np.array([episode_id]))[1][0])

    def __getitem__(self, episode_id: int) -> Episode:
        """The episode with that id. Its columns are read when they are asked for."""
        selection, episode_id = self._selection, integer("an episode id", episode_id)
        try:
            [position] = selection.positions(np.array([episode_id]))
        except MissingEpisodeError as error:
            if not 0 <= episode_id < len(self):
                raise
            raise MissingEpisodeError(
                f"{error}. A view is indexed by id, not by position: for a DataLoader, wrap it in "
                "trajstore.torch.EpisodeDataset(view)"
            ) from None
        return StoredEpisode.at(selection, position)

    def __iter__(self) -> Iterator[Episode]:
        return StoredEpisode.each(self._selection, 1)

    def __reversed__(self) -> Iterator[Episode]:
        return StoredEpisode.each(self._selection, -1)

    def __repr__(self) -> str:
        url = self._selection.source.storage.url
        counts = f"{len(self):,} episodes, {self.num_steps:,} steps"
        lines = [f"<{type(self).__name__} {url!r}: {counts}"]
        names = [_display.truncate(name, _MAX_CHARACTERS) for name in self.schema]
        width = max(map(len, names), default=0)
        for name, column in zip(names, self.schema.values(), strict=True):
            holds = _display.truncate(column, _MAX_CHARACTERS)
            lines.append(f"  {name:{width}}  {holds}{', final' if column.final else ''}")
        return "\n".join(lines) + ">"

    def _repr_html_(self) -> str:
        title = f"{type(self).__name__} {self._selection.source.storage.url}"
        summary = f"{len(self):,} episodes, {self.num_steps:,} steps"
        return _display.html_page(title, summary, html_columns(self.schema))

    def refresh(self) -> Self:
        """Catch up with the store, applying the same filters again. Returns itself."""
        self._snapshot = self._selection.at(self._selection.source.log.refresh())
        return self

    # Narrower views.

    def select(self, *columns: str) -> "View":
        """A view of these columns alone. A path selects everything under it.

        Args:
            columns: Names or paths, in the order that the view should have.
        """
        return self._with_columns(True, columns)

    def drop(self, *columns: str) -> "View":
        """A view without these columns.

        Args:
            columns: Names, or paths with all that is under them.
        """
        return self._with_columns(False, columns)

    def encoded(self, *columns: str) -> "View":
        """A view that gives these image columns, by default all, as JPEG or PNG files in bytes.

        Frames of a video, and files that have red and blue swapped, are given as new PNG files.

        Args:
            columns: Names, or paths with all that is under them.
        """
        return View(selection.encoded(self._selection, columns))

    def resized(self, sizes: Mapping[str, tuple[int, int]]) -> "View":
        """A view whose frames are scaled as they are decoded.

        Colours are blended, with antialiasing. Depth, which is any image that is not uint8, takes
        the nearest pixel.

        Args:
            sizes: The (height, width) for some image columns, or for all under a path.
        """
        return View(selection.resized(self._selection, sizes))

    def _with_columns(self, keep: bool, paths: tuple[str, ...]) -> "View":
        old = self._selection
        if old.schema:
            expand(paths, old.schema)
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

    def split(self, fraction: float, seed: int = 0, stable: bool = True) -> tuple["View", "View"]:
        """Two views: a random `fraction` of the episodes, and the rest.

        An episode's side follows from the seed and its id alone. So it stays there when the store
        has grown or shrunk, and is split again.

        Args:
            seed: The same seed gives the same sides.
            stable: With False, the shares are exact, but a new split after the episodes have
                changed moves some of them to the other side.
        """
        if not isinstance(fraction, Real) or not 0 <= float(fraction) <= 1:
            raise ArgumentError(f"the fraction must be from 0 to 1, not {fraction!r}")
        selection, seed = self._selection, integer("seed", seed)
        first: ByStableSplit | ByExactSplit
        if stable:
            earlier = [one for one in selection.filters if isinstance(one, ByStableSplit)]
            first = ByStableSplit(float(fraction), seed, earlier[-1] if earlier else None)
        else:
            depth = sum(isinstance(one, ByExactSplit) for one in selection.filters)
            ids, next_id = selection.episodes.id, selection.state.next_episode
            first = ByExactSplit.of(ids, next_id, fraction, seed, depth)
        second = replace(first, side=False)
        return View(selection.filtered(first)), View(selection.filtered(second))

    # Tables and statistics.

    def episodes(self) -> "pd.DataFrame":
        """A row an episode, by id: `length`, `complete`, `start`, `total_reward`, attributes."""
        return self._selection.table()

    def stats(
        self,
        columns: str | Iterable[str] | None = None,
        quantiles: Iterable[float] = (0.01, 0.5, 0.99),
    ) -> dict[str, dict[str, Any]]:
        """For each numeric column: `mean`, `std`, `min`, `max`, `q01` and so on, by element.

        They are float64, over all steps, and leave out the NaNs, which `nans` counts. A quantile's
        rank is off by at most `rank_error` of the values. Images count only if named, by channel.
        `normalize` and `eps` tell `Normalize` whether to take the column, and its precision.

        Args:
            columns: Names, or paths with all that is under them. By default, all numbers but
                images.
            quantiles: Fractions from 0 to 1.
        """
        return stats(self._selection, columns, quantiles)

    def quality(self) -> "pd.DataFrame":
        """A row an episode, by id: measures of its movement, and flags for what deserves a look.

        It reads every column of numbers, and 16 frames of each episode from each camera.
        """
        from trajstore._read.quality import quality

        return quality(self._selection)

    def to_pandas(self, columns: str | Iterable[str] | None = None) -> "pd.DataFrame":
        """A row a step, indexed by (episode, step). Images are left out unless named.

        Args:
            columns: Names, or paths with all that is under them.
        """
        from trajstore._read.step_table import step_table

        return step_table(self._selection, columns)

    def to_arrow(self, columns: str | Iterable[str] | None = None) -> "pa.RecordBatchReader":
        """The table of `to_pandas` as a stream, which needs little memory whatever its size.

        Args:
            columns: Names, or paths with all that is under them.
        """
        return step_table.step_stream(self._selection, columns)

    # New stores, and exports.

    def map(
        self,
        fn: Callable[[Episode], Any],
        dest: PathLike,
        *,
        max_steps: int | None = None,
        encodings: Mapping[str, Any] | None = None,
        workers: int | Literal["ray"] = 1,
        storage_options: Mapping[str, Any] | None = None,
        resume: bool = False,
    ) -> "Store":
        """Make a new store of what `fn` returns for each episode, in order, and open it to read.

        If it stops, `dest` does not open. The next call begins anew, unless it has `resume=True`.

        Args:
            fn: Returns a mapping, which keeps the attributes, and the final values of the columns
                that it passes on unchanged; an `Episode`, which has its own; a list or generator
                of those; or None.
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            max_steps: Take whole episodes until they have this many steps.
            encodings: As for `open`.
            workers: The number of processes, or "ray" for the cluster that Ray is connected to.
            storage_options: For fsspec, if `dest` is a URL.
            resume: Keep the episodes of an unfinished `dest`, and map only the rest. Pass this
                only if `fn` would give those episodes again.
        """
        if not callable(fn):
            raise ArgumentTypeError(f"map takes a function of an episode, not {fn!r}")
        selection = self._selection
        count = len(selection.episodes)
        if max_steps is not None:
            last = selection.ends.searchsorted(integer("max_steps", max_steps, 1))
            count = min(count, int(last) + 1)
        work = MapWork((selection,), fn, count)
        target = jobs.Target.of(dest, storage_options, encodings, workers)
        target = target._replace(metadata=selection.state.settings.metadata)
        job = partial(mapping.map_episodes, work, target, bool(resume))
        return store_from_job(target.storage, job, "run the call again with resume=True")

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Make a new store of these episodes and columns, numbered from 0, and open it to read.

        Args:
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            storage_options: For fsspec, if `dest` is a URL.
        """
        selection = replace(self._selection, undecoded=frozenset())
        work = MapWork((selection,), None, len(selection.episodes))
        target = jobs.Target.of(dest, storage_options, None, 1)
        settings = selection.state.settings
        target = target._replace(copied_configs=settings.encodings, metadata=settings.metadata)
        return store_from_job(
            target.storage, lambda: jobs.run(work, target, selection.source.options)
        )

    def to_parquet(self, dest: PathLike) -> None:
        """Write the table of `to_arrow`, with every column, to a new file.

        Images are written as their JPEG or PNG files, and a video's frames as PNG. A column with
        final values gets its next values too, as `next/<column>`. What is left out is logged.

        Args:
            dest: A path on a disk, where nothing is yet.
        """
        arrow_tables.to_parquet(self._selection, dest)

    def to_zarr(self, dest: PathLike) -> None:
        """Write a new Zarr group of `data/<column>`, `final/<column>` and `meta/episode_ends`.

        What the format cannot hold is logged, or refused.

        Args:
            dest: A path on a disk, where nothing is yet.
        """
        zarr_buffer.to_zarr(self._selection, dest)

    def to_lerobot(self, dest: PathLike, fps: float | None = None, version: str = "3.0") -> None:
        """Write a new LeRobot dataset. Video is copied, and no frame loses detail.

        What the format cannot hold is logged, or refused.

        Args:
            dest: A folder on a disk, where nothing is yet.
            fps: The steps in a second. By default, the `fps` of the store's metadata. It must agree
                with a column `timestamp` or `time`.
            version: That of the format: "3.0", or "2.1" for openpi and GR00T.
        """
        exporter.to_lerobot(self._selection, dest, fps, version)

    def to_minari(self, dest: PathLike) -> None:
        """Write a new Minari dataset, in a folder such as `~/.minari/datasets/name-v0`.

        It needs `observation` with final values, `action` and `reward`. Other columns become
        `infos`. What the format cannot hold is logged, or refused.

        Args:
            dest: A folder on a disk, where nothing is yet.
        """
        minari.to_minari(self._selection, dest)

    def to_ray(self) -> Any:
        """A lazy `ray.data.Dataset` with a row a step: `episode`, `step` and every column.

        A column that has final values gets its next values too, as `next/<column>`.
        """
        return arrow_tables.to_ray(self._selection)


class Store(View):
    """Episodes on disk, from `trajstore.open`.

    A store sees its own commits at once, and those of other handles after `refresh()`. It is
    picklable, thread-safe and fork-safe, and holds no data file open, so it need not be closed.
    """

    def __init__(self, source: Source, encodings: Encodings | None) -> None:
        super().__init__(Selection(source, source.log.state))
        self._source = source
        self._encodings = encodings
        """None if the store is read-only or closed."""
        self._upkeep = upkeep.Upkeep(source)
        self._writers: list[weakref.ref[Writer]] = []

    @property
    def _selection(self) -> Selection:
        snapshot, committed = self._snapshot, self._source.log.committed
        if committed.number > snapshot.state.number:
            snapshot = self._snapshot = snapshot.at(committed)
        return snapshot

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": self._selection, "_writers": []}

    @property
    def path(self) -> str:
        """Its absolute path, or its URL."""
        return self._source.storage.url

    @property
    def capacity(self) -> int | None:
        """The most steps that the store keeps, if it has a limit."""
        return self._selection.state.settings.capacity

    # Adding episodes.

    def append(
        self,
        columns: Mapping[str, Any],
        final: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> int:
        """Add one episode and return its id. It is durable when this returns.

        Args:
            columns: Nested mappings or a TensorDict, with one row a step; or an `Episode`.
            final: For some columns, usually the observation, the value after the last step.
            attrs: JSON values that describe the whole episode.
        """
        if not isinstance(columns, Episode):
            episode = Episode(columns, final, attrs)
        elif final is None and attrs is None:
            episode = columns
        else:
            raise ArgumentTypeError("an Episode brings its own final and attrs")
        return appending.append(self._begin_append(), episode, self._upkeep)

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        """Add many episodes, each a mapping or an `Episode`, in bounded memory. Returns their ids.

        A list is checked whole before any of it is written. An iterator cannot be read twice, so
        if it raises or yields a bad episode, the episodes before that are kept.

        Args:
            episodes: Any iterable, such as a generator, a view or a stream.
        """
        return appending.extend(self._begin_append(), episodes, self._upkeep)

    def writer(
        self,
        num_envs: int | Sequence[int] | None = None,
        flush_seconds: float | None = 5,
        *,
        autoreset: Autoreset = None,
    ) -> Writer:
        """A writer that takes steps as they come.

        Args:
            num_envs: The leading axes of each step: None for none, an int, or a shape.
            flush_seconds: How long a step may wait before its commit begins. With None, it waits
                for `flush()` or for a segment's worth.
            autoreset: "next_step" leaves out the row after each `done`, which Gymnasium's vector
                environments spend on a reset. With "same_step" or "disabled", every row is a step.
                By default every row is a step too, but rows that look like resets are refused.
        """
        return self._writer(num_envs, flush_seconds, autoreset)

    def _writer(self, *arguments: Any) -> Writer:
        writer = Writer(self._source, self._encodings_for_new_rows(), self._upkeep, *arguments)
        self._writers = [*(ref for ref in self._writers if ref()), weakref.ref(writer)]
        return writer

    # Edits. Each is one commit: all of it happens, or nothing.

    def delete(self, ids: int | Iterable[int]) -> None:
        """Remove episodes for good. If one is running, its later steps are dropped too.

        Args:
            ids: One id or several. If any is unknown, none is deleted.
        """
        self._check_writable()
        wanted = integers("ids", ids)
        self._selection.positions(wanted)

        def delete(transaction: Transaction) -> None:
            edits.delete(transaction, wanted)
            self._upkeep()

        self._edit(delete, _DELETE_NOTES)

    def set_attrs(
        self,
        attrs: "Mapping[int, Mapping[str, Any]] | pd.DataFrame | None" = None,
        drop: str | Iterable[str] = (),
    ) -> None:
        """Set or remove attributes of episodes. Those that are not named stay.

        Args:
            attrs: JSON values by episode id and key; or a DataFrame that is indexed by id, where a
                gap sets nothing.
            drop: Keys to remove from the episodes in `attrs` or, without that, from all.
        """
        self._edit(lambda transaction: edits.set_attrs(transaction, self._selection, attrs, drop))

    def set_values(self, values: Mapping[int, Mapping[str, Any]]) -> None:
        """Correct columns of some episodes. Only those columns, of their files, are written.

        Args:
            values: By episode id, the new values of some columns. One value fills the episode,
                and is its final value too; an array has a row for each step. Rows of a column with
                final values go in an `Episode`, with those.
        """
        self._edit(lambda transaction: value_edits.set_values(transaction, values))

    def set_capacity(self, capacity: int | None) -> None:
        """Change the most steps that the store keeps, and evict the oldest of any more, for good.

        Args:
            capacity: A number of steps, or None for no limit.
        """
        steps = None if capacity is None else whole_number("capacity", capacity, least=1)
        self._edit(lambda transaction: edits.set_capacity(transaction, steps, may_evict=True))

    def set_metadata(self, metadata: Mapping[str, Any]) -> None:
        """Describe the whole store.

        Args:
            metadata: JSON values. They are merged with the old at every level, and None removes a
                key. `names` maps columns to the names of their elements.
        """
        self._edit(lambda transaction: edits.set_metadata(transaction, metadata))

    def trim(self, spans: Mapping[int, tuple[int | None, int | None]]) -> None:
        """Cut off the beginnings and ends of episodes. The steps that stay keep their numbers.

        Args:
            spans: By episode id, the (start, stop) of the steps to keep. None leaves that end.
        """
        self._edit(lambda transaction: edits.trim(transaction, spans))

    def add_columns(
        self,
        fn: Callable[[Episode], Any],
        encodings: Mapping[str, Any] | None = None,
        replace: bool = False,
        workers: int | Literal["ray"] = 1,
        *,
        resume: bool = False,
    ) -> None:
        """Add what `fn` computes to each episode. If it stops, the store is unchanged.

        Args:
            fn: Gets an episode, and returns the new columns, with a row for each step: a mapping,
                or an `Episode` if they have final values.
            encodings: As for `open`, for the new columns.
            replace: Let a new column take the place of one of the same name.
            workers: The number of processes, or "ray" for the cluster that Ray is connected to.
            resume: Keep the results of the last call that stopped, and compute only the rest. Pass
                this only if `fn` would give those results again.
        """
        adder = column_edits.ColumnAdder(self._source, fn, encodings, replace, workers, resume)
        schema = self._selection.schema
        self._edit(adder.run)
        kept = {name: name for name in schema if name not in adder.added}
        self._encodings = self._check_writable().rename(schema, kept)

    def drop_columns(self, *columns: str) -> None:
        """Remove columns. `compact()` and `vacuum()` then free their bytes.

        Args:
            columns: Names, or paths with all that is under them.
        """
        self._change_columns(partial(column_edits.names_after_dropping, columns))

    def rename_columns(self, names: Mapping[str, str]) -> None:
        """Give columns other names.

        Args:
            names: The new name for each old one. A path takes along all that is under it.
        """
        self._change_columns(partial(column_edits.names_after_renaming, names))

    # Versions.

    @property
    def tags(self) -> dict[str, int]:
        """The number of the commit that each tag names."""
        numbers = {name: tag.number for name, tag in self._selection.state.tags.by_name.items()}
        return read_only(numbers, "call store.tag or store.untag")

    def tag(self, name: str) -> None:
        """Keep the store as it is now, whatever happens to it later, for `open(path, at=name)`.

        Args:
            name: One that no tag has yet.
        """
        self._edit(lambda transaction: edits.tag(transaction, name))

    def untag(self, name: str) -> None:
        """Remove a tag, and delete the files that only it needed.

        Args:
            name: One of `tags`.
        """
        self._edit(lambda transaction: edits.untag(transaction, name))

    def restore(self, at: str | int) -> None:
        """Bring back a version's episodes, columns and metadata, as a new commit.

        Args:
            at: A tag; or a commit's number, while its files are there.
        """
        self._edit(lambda transaction: edits.restore(transaction, at))
        self._encodings = Encodings({}, {})  # The version's own encodings apply from now on.

    def history(self) -> "pd.DataFrame":
        """A row a commit: `number`, `time`, `action`, `episodes`, `steps` and `tags`."""
        from trajstore._read.history import history

        return history(self._source.storage)

    # Upkeep.

    def compact(self) -> None:
        """Join episodes' pieces, merge small files and drop deleted rows, all of them and now."""
        self._check_writable()
        compaction.compact(self._source)

    def vacuum(self) -> None:
        """Delete every file that the store no longer needs, without waiting for older snapshots.

        If the log still holds deleted attributes or metadata, the history so far goes too.
        """
        self._check_writable()
        upkeep.vacuum(self._source)
        upkeep.forget_deleted(self._source)

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Copy the store as of one moment, and open the copy to read. It keeps ids and tags.

        What was deleted, trimmed or dropped is left out, unless a tag holds it.

        Args:
            dest: The folder or URL of the new store. Nothing is ever overwritten.
            storage_options: For fsspec, if `dest` is a URL.
        """
        storage = storage_at(dest, storage_options)
        return store_from_job(
            storage, lambda: copying.copy_store(self._source, self._selection.state, storage)
        )

    def verify(self) -> list[Problem]:
        """Check every file and decode every value. Returns what is wrong: nothing, if all is sound.

        If a column needs an extra that is absent, or a trusted store, this raises as a read does.
        """
        with storage_errors(f"verify {self.path}"):
            return verify(self._source)

    def close(self) -> None:
        """Close its writers, free the caches, and refuse further writes."""
        for writer in filter(None, (ref() for ref in self._writers)):
            writer.close()
        self._encodings = None
        self._source.drop_caches()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_writable(self) -> Encodings:
        """Returns the encodings with which this handle writes."""
        if self._encodings is None:
            raise NotAllowedError(
                f"{self.path} is read-only or closed: open it with trajstore.open(path, 'a')"
            )
        return self._encodings

    def _encodings_for_new_rows(self) -> Encodings:
        """This handle's encodings. The first data also gets those that other handles have given."""
        encodings, log = self._check_writable(), self._source.log
        # Another handle may have changed the columns. At a URL, asking would cost a round trip.
        is_known = log.state.schema and self._source.storage.is_remote
        state = log.state if is_known else log.refresh()
        return encodings if state.schema else encodings.over(state.settings.pending_encodings)

    def _begin_append(self) -> Transaction:
        source, encodings = self._source, self._encodings_for_new_rows()
        validator = Validator(source.log.state.schema, encodings, source.options.trusted)
        return Transaction(source, validator)

    def _edit(
        self, edit: Callable[[Transaction], None], notes: Mapping[Any, str] = _EDIT_NOTES
    ) -> None:
        self._check_writable()
        transaction = Transaction(self._source)

        def run() -> None:
            edit(transaction)
            # If another handle has made the same change first, this one commits nothing.
            self._snapshot = self._selection.at(self._source.log.state)

        run_with_note(run, lambda: notes.get(transaction.token.is_committed))

    def _change_columns(self, new_names: Callable[[Schema], dict[str, str]]) -> None:
        encodings = self._check_writable()
        schema = self._source.log.refresh().schema
        names = new_names(schema)
        self._edit(lambda transaction: column_edits.change_columns(transaction, new_names))
        self._encodings = encodings.rename(schema, names)


def store_from_job(
    storage: Storage, job: Callable[[], Source], how_to_resume: str = "run the same call again"
) -> Store:
    """Run a job that makes a store in `storage`, and open that to read."""
    note = partial(jobs.describe_progress, storage, how_to_resume)
    return run_with_note(lambda: Store(job(), None), note, errors_too=False)
