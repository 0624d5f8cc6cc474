"""The functions that open, make and remove stores."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from trajstore._arrays import whole_number
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._convert.import_plan import ImportPlan
from trajstore._convert.import_source import ImportSource
from trajstore._convert.survey import make_plan
from trajstore._display import format_names, keyword
from trajstore._format import metadata, versions
from trajstore._format.header import Settings
from trajstore._read.source import CACHE_BYTES, DISK_CACHE_BYTES, Options, Source
from trajstore._storage import storage_at
from trajstore._storage.disk_cache import DiskCache
from trajstore._storage.location import PathLike
from trajstore._write import edits, folder, jobs, task_numbers
from trajstore._write.folder import open_source
from trajstore._write.mapping import MergeWork
from trajstore._write.packing import pickled_columns
from trajstore._write.transaction import Transaction
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    SchemaError,
    StoreExistsError,
    StoreNotFoundError,
)
from trajstore.store import Store, View, store_from_job

logger = logging.getLogger("trajstore")


def open(
    path: PathLike,
    mode: Literal["r", "a", "x"] = "r",
    *,
    encodings: Mapping[str, Any] | None = None,
    capacity: int | None = None,
    cache_bytes: int = CACHE_BYTES,
    trusted: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    disk_cache: PathLike | None = None,
    disk_cache_bytes: int = DISK_CACHE_BYTES,
    at: str | int | None = None,
) -> Store:
    """Open the store in a folder, or at a URL.

    Args:
        path: The folder; or s3:// or gs://; or, to read, any other URL that fsspec knows.
        mode: "r" to read; "a" to append, creating the store if need be; "x" to create a new one.
        encodings: By column or path: `Jpeg()`, `Png()`, `Video()`, `ZstdDictionary()`, a numcodecs
            codec, or None for no compression; these are kept with the store. Or "list", "text",
            "bytes", "json" or "object", to say what kind a new column is.
        capacity: The most steps to keep; the oldest episodes are evicted. It is kept with the
            store, and None leaves it as it is. One that the store exceeds is refused: only
            `Store.set_capacity` evicts at once.
        cache_bytes: The most memory that columns and frames kept decoded for sampling may take.
        trusted: Allow pickled objects and unusual codecs, which can run code when read.
        storage_options: For fsspec: credentials, an endpoint and the like.
        disk_cache: A folder in which to keep decoded frames, and what is fetched from a URL.
            Without one, files from the Hugging Face Hub are kept in its client's cache.
        disk_cache_bytes: The most that the cache in that folder may take.
        at: Read an earlier version: a tag; or a commit's number, while its files are there.
    """
    if mode not in ("r", "a", "x"):
        raise ArgumentError(f"the mode must be 'r', 'a' (append) or 'x' (create), not {mode!r}")
    if at is not None and mode != "r":
        raise ArgumentError("a version can only be read: restore() makes it the newest")
    limit = whole_number("disk_cache_bytes", disk_cache_bytes, least=DiskCache.MIN_BYTES)
    storage = storage_at(
        path, storage_options, writes=mode != "r", cache_folder=disk_cache, cache_bytes=limit
    )
    parsed = Encodings.parse(encodings)
    if capacity is not None:
        capacity = whole_number("capacity", capacity, least=1)
        if mode == "r":
            raise ArgumentError("capacity= changes the store, so it needs the mode 'a' or 'x'")
    options = Options(
        cache_bytes=whole_number("cache_bytes", cache_bytes, least=0),
        trusted=bool(trusted),
        codecs=parsed.ids,
        disk_cache=None if disk_cache is None else DiskCache.at(disk_cache, limit).folder,
        disk_cache_bytes=limit,
    )
    source, is_new = open_source(
        storage, options, mode, Settings(pending_encodings=parsed.record())
    )
    if mode == "x" and not is_new:
        is_unfinished = source.log.state.settings.unfinished
        advice = (
            "it is unfinished, and remove() deletes it" if is_unfinished else "open it with 'a'"
        )
        raise StoreExistsError(f"there is a store at {storage.url} already: {advice}")
    if source.log.state.settings.unfinished:
        raise StoreNotFoundError(
            f"{storage.url} is unfinished: run the call that was making it again (a map with "
            "resume=True), and it goes on from where it stopped. Or delete it with "
            "trajstore.remove()"
        )
    if at is not None:
        version = versions.load_version(source.log.files, source.log.state, at)
        source = Source(storage, replace(options, is_frozen=True), version)
    if source.log.state.schema:
        parsed.resolve(source.log.state.schema)
    if capacity is not None:
        edits.set_capacity(Transaction(source), capacity, may_evict=False)
    if mode != "r" and parsed.record():
        edits.set_encodings(Transaction(source), parsed)
    return Store(source, None if mode == "r" else parsed)


def merge(
    sources: Iterable[View | PathLike],
    dest: PathLike,
    *,
    encodings: Mapping[str, Any] | None = None,
    workers: int | Literal["ray"] = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """A new store with the episodes of each store, view or path in turn, numbered from 0.

    They must have the same columns. `task_index` and `subtask_index` are renumbered where the
    sources disagree, so that each number stands for one text.

    Args:
        sources: Stores, views, or the paths of stores.
        dest: The folder or URL of the new store. Nothing is ever overwritten.
        encodings, workers: As for `View.map`.
        storage_options: For fsspec, for the paths that are URLs.
    """
    if isinstance(sources, View | str) or not isinstance(sources, Iterable):
        raise ArgumentTypeError("merge takes a list of stores, views or paths")
    views = [
        source if isinstance(source, View) else open(source, storage_options=storage_options)
        for source in sources
    ]
    selections = tuple(view._selection for view in views if len(view))
    for other in selections[1:]:
        if names := _differences(selections[0].schema, other.schema):
            raise SchemaError(
                f"{selections[0].source.storage.url} and {other.source.storage.url} disagree on "
                f"the columns {format_names(names)}: make them alike with select, drop or map"
            )
    for selection in selections:
        # In the new store, nobody could tell a stranger's pickles from the caller's own.
        selection.source.check_readable(selection.state, pickled_columns(selection.schema))
    target = jobs.Target.of(dest, storage_options, encodings, workers)
    renumbering = task_numbers.Renumbering.of(selections)
    count = sum(len(selection.episodes) for selection in selections)
    work = MergeWork(selections, None, count, renumbering)
    common, disputed = metadata.common_metadata(
        [{**metadata.without_plan(view.metadata), **renumbering.metadata} for view in views]
    )
    if "fps" in common and not all("fps" in view.metadata for view in views if len(view)):
        del common["fps"]  # Nothing says that the other sources have the same rate.
        disputed.append("fps")
    if disputed:
        logger.warning(
            "The merged store lacks the metadata %s, which differ.", format_names(disputed)
        )
    target = target._replace(metadata=common)
    trusted = [selection.source.options.trusted for selection in selections]
    trust = Options(trusted=bool(trusted) and all(trusted))
    return store_from_job(target.storage, lambda: jobs.run(work, target, trust))


def _differences(first: Schema, second: Schema) -> list[str]:
    return sorted({name for name, *_ in _column_traits(first) ^ _column_traits(second)})


def _column_traits(schema: Schema) -> set[tuple[Any, ...]]:
    """What merged columns must share. Frames may be images in one store and tensors in another."""
    return {
        (
            name,
            "array" if column._is_array else column.kind,
            column.dtype,
            column.shape,
            column.final,
        )
        for name, column in schema.items()
    }


def remove(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Delete a store, finished or not. Anything else is refused, and other files in it stay.

    Args:
        path: The store's folder or URL.
        storage_options: For fsspec, if that is a URL.
    """
    folder.remove(storage_at(path, storage_options))


if TYPE_CHECKING:
    import pandas as pd


def import_dataset(
    source: "PathLike | pd.DataFrame",
    dest: PathLike,
    *,
    format: str | None = None,
    split: str | None = None,
    columns: str | Iterable[str] | None = None,
    max_episodes: int | None = None,
    missing: Literal["error", "skip", "fill"] = "error",
    ends: str | int | Iterable[str | int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    encodings: Mapping[str, Any] | None = None,
    workers: int | Literal["ray"] = 1,
    exclude: str | Iterable[str] = (),
    episode_by: str | int | None = None,
    rename: Mapping[str, str] | None = None,
) -> Store:
    """Make a store of a dataset in another format, and return it, open for reading.

    It first makes the plan that `plan_import` gives, and logs it. The store's metadata keeps the
    plan under "import".

    If the import stops, `dest` does not open, and the same call goes on from where it stopped. It
    refuses to if a file that it has read has changed since.

    Args:
        source: A path, an fsspec URL, or "openx:name" for a dataset of Open X-Embodiment; or a
            DataFrame or an Arrow table.
        dest: The folder or URL of the new store. Nothing is ever overwritten.
        format: By default it is detected.
        split: An RLDS or LeRobot split, or a robomimic mask. RLDS takes "train" by default.
        columns: The columns or paths to take, by their names in the store. No other is decoded.
        max_episodes: Take only the first so many.
        missing: "skip" leaves out, and logs, the episodes whose files are missing or damaged, or
            whose columns do not fit the others'. "fill" reads chunks of Zarr and HDF5 that were
            never written as their fill value.
        ends: For named arrays, tables and memmaps, what ends an episode: the name of a flag, of
            lengths or of split points; a number of steps; or a list of those. `[]` cuts nowhere.
        storage_options: For fsspec: one mapping for both URLs, or one under each protocol.
        encodings: As for `open`. By default, videos keep their packets where they can.
        workers: The number of processes, or "ray" for the cluster that Ray is connected to.
        exclude: Columns or paths to leave out, by their names in the source or in the store.
        episode_by: For named arrays and tables, what tells episodes apart: a column's name; the
            number of environments whose rows alternate; "axis0" or "axis1", for arrays that have
            an axis of episodes or environments; or "group", if numbered arrays are episodes.
        rename: New names for some of the source's columns or paths. A column that is renamed to a
            known name, such as "observation" or "done", also gets that meaning.
    """
    target = jobs.Target.of(dest, storage_options, encodings, workers)
    dataset = ImportSource(
        source,
        format=format,
        split=split,
        columns=columns,
        max_episodes=max_episodes,
        missing=missing,
        ends=ends,
        storage_options=storage_options,
        exclude=exclude,
        episode_by=episode_by,
        rename=rename,
        encodings=target.encodings,
    )
    plan = make_plan(dataset)
    logger.warning("Importing %s", plan)
    target = target._replace(metadata=dataset.metadata | {metadata.PLAN: plan._for_metadata()})
    try:
        return store_from_job(target.storage, lambda: jobs.run(dataset, target))
    except SchemaError as error:
        error.add_note(
            f"{keyword('missing', 'skip')} leaves out the episodes that do not fit the others. To "
            "make them alike, loop over trajstore.stream() and extend a store."
        )
        raise


def plan_import(
    source: "PathLike | pd.DataFrame",
    *,
    format: str | None = None,
    split: str | None = None,
    columns: str | Iterable[str] | None = None,
    max_episodes: int | None = None,
    missing: Literal["error", "skip", "fill"] = "error",
    ends: str | int | Iterable[str | int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    encodings: Mapping[str, Any] | None = None,
    exclude: str | Iterable[str] = (),
    episode_by: str | int | None = None,
    rename: Mapping[str, str] | None = None,
) -> ImportPlan:
    """What `import_dataset` would do with the same arguments. Nothing is written.

    It refuses what the import would refuse before its first write.

    Args:
        source, format, split, columns, exclude, rename, encodings: As for `import_dataset`.
        max_episodes, missing, ends, episode_by, storage_options: As for `import_dataset`.
    """
    dataset = ImportSource(
        source,
        format=format,
        split=split,
        columns=columns,
        max_episodes=max_episodes,
        missing=missing,
        ends=ends,
        storage_options=storage_options,
        exclude=exclude,
        episode_by=episode_by,
        rename=rename,
        encodings=Encodings.parse(encodings),
    )
    return make_plan(dataset)
