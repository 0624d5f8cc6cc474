"""The functions that open, make and remove stores."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from trajstore._arrays import whole_number
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Column
from trajstore._convert.import_plan import ImportPlan
from trajstore._convert.import_source import ImportSource
from trajstore._convert.survey import make_plan
from trajstore._display import format_names, keyword
from trajstore._format import metadata, versions
from trajstore._format.header import Settings
from trajstore._read.selection import Selection
from trajstore._read.source import CACHE_BYTES, DISK_CACHE_BYTES, Options, Source
from trajstore._storage import storage_at
from trajstore._storage.disk_cache import DiskCache
from trajstore._storage.location import PathLike
from trajstore._write import edits, folder, jobs, mapping, task_numbers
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
    optional: str | Iterable[str] | None = None,
    signals: Mapping[str, float | None] | None = None,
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
            "bytes", "json" or "object", to say what kind a new column is. A codec applies to later
            appends, from any process. A numcodecs filter, such as `Delta`, is followed by zstd. If
            a codec that is meant to be lossless would change a value, that file gets the default.
        optional: Columns, or paths above them, that an episode or a step may lack. The store gains
            each with its first value, and an existing column may be named too. This is kept with
            the store.
        signals: Columns, or paths above them, that are given as a `Signal`. Each has the seconds
            for which a step may read a sample, or None to hold it for good. This is kept too.
        capacity: The most steps to keep; the oldest episodes are evicted. It is kept with the
            store, and None leaves it as it is. One that the store exceeds is refused: only
            `Store.set_capacity` evicts at once.
        cache_bytes: The most memory that columns and frames kept decoded for sampling may take.
        trusted: Allow pickled objects and unusual codecs, which can run code when read. Zstd,
            Blosc, LZ4, GZip, Zlib, BZ2, LZMA and the codecs in `encodings` are always allowed.
            `append`, writers and `merge` refuse the pickles of an untrusted store. `copy` and `map`
            pass them on unopened, and their result is trusted only if the source is.
        storage_options: For fsspec: credentials, an endpoint and the like.
        disk_cache: A folder in which to keep decoded frames, and what is fetched from a URL.
            Without one, files from the Hugging Face Hub are kept in its client's cache. Only your
            user can read the cache. Reading an episode, `map` and exports always decode anew.
        disk_cache_bytes: The most that the cache in that folder may take: 10 GiB by default, and
            at least 2 MiB. Opening with another limit empties the cache.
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
    parsed = Encodings.parse(encodings, optional, signals)
    if mode == "r" and (parsed.optional or parsed.signals):
        raise ArgumentError("optional= and signals= change the store, so they need 'a' or 'x'")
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
        storage, options, mode, Settings(pending_encodings=parsed.record({}))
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
        state = source.log.state
        parsed.over(state.settings.pending_encodings).resolve(state.schema, state.schema)
    if capacity is not None:
        edits.set_capacity(Transaction(source), capacity, may_evict=False)
    if mode != "r" and parsed.record({}):
        edits.set_encodings(Transaction(source), parsed)
    return Store(source, None if mode == "r" else parsed)


def merge(
    sources: Iterable[View | PathLike],
    dest: PathLike,
    *,
    encodings: Mapping[str, Any] | None = None,
    optional: str | Iterable[str] | None = None,
    workers: int | Literal["ray"] = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """A new store with the episodes of each store, view or path in turn, numbered from 0.

    They must have the same columns, but for optional ones. `task_index` and `subtask_index` are
    renumbered where the sources disagree, so that each number stands for one text. Steps keep
    their numbers. The new store gets the metadata on which the sources agree, and is trusted only
    if all of them are.

    Args:
        sources: Stores, views, or the paths of stores.
        dest: The folder or URL of the new store. Nothing is ever overwritten.
        encodings, workers: As for `View.map`.
        optional: Columns, or paths above them, that some sources may lack. What is optional in any
            source is so in the new store.
        storage_options: For fsspec, for the paths that are URLs.
    """
    if isinstance(sources, View | str) or not isinstance(sources, Iterable):
        raise ArgumentTypeError("merge takes a list of stores, views or paths")
    views = [
        source if isinstance(source, View) else open(source, storage_options=storage_options)
        for source in sources
    ]
    selections = tuple(view._selection for view in views if len(view))
    target = jobs.Target.of(dest, storage_options, encodings, workers)
    # A signal stays one, even if `optional` names it.
    target = mapping.with_declarations(target, selections)
    declared = Encodings.parse(None, optional).optional
    target = target._replace(encodings=target.encodings.over({"optional": declared}))
    _check_mergeable(selections, target.encodings)
    metadata.check_element_order(
        [(selection.source.storage.url, selection.names) for selection in selections],
        "reorder it with map, and set its names. Bags that are imported in one call get one order",
    )
    for selection in selections:
        # In the new store, nobody could tell a stranger's pickles from the caller's own.
        selection.source.check_readable(selection.state, pickled_columns(selection.schema))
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


def _check_mergeable(selections: Sequence[Selection], declared: Encodings) -> None:
    first_with = {name: one for one in reversed(selections) for name in one.schema}

    def refuse(selection: Selection, names: list[str], advice: str) -> NoReturn:
        urls = first_with[names[0]].source.storage.url, selection.source.storage.url
        raise SchemaError(
            f"{' and '.join(urls)} disagree on the columns {format_names(names)}: {advice}"
        )

    advice = "make them alike with select, drop or map"
    for selection in selections:
        schema = selection.schema
        if unlike := [x for x in schema if _traits(schema[x]) != _traits(first_with[x].schema[x])]:
            ours, theirs = schema[min(unlike)], first_with[min(unlike)].schema[min(unlike)]
            if ours.max_age != theirs.max_age:
                ages = f"a sample is read for {theirs.max_age} and {ours.max_age} seconds"
                advice = f"{ages}. Give both the same signals=, in map or in their imports"
            refuse(selection, sorted(unlike), advice)
    for selection in selections:
        lacking = sorted(first_with.keys() - selection.schema.keys())
        if lacking := [name for name in lacking if not declared.is_optional(name)]:
            refuse(selection, lacking, f"name them in optional=[...], or {advice}")


def _traits(column: Column) -> tuple[Any, ...]:
    """What merged columns must share. Frames may be images in one store and tensors in another."""
    kind = "array" if column._is_array else column.kind
    return kind, column.dtype, column.shape, column.final, column.clock, column.max_age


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
    clock: str | float | None = None,
    signals: Mapping[str, float | None] | None = None,
    optional: str | Iterable[str] | None = None,
) -> Store:
    """Make a store of a dataset in another format, and return it, open for reading.

    The import first makes the plan that `plan_import` gives, and logs it. The store keeps the plan
    as `metadata["import"]`, with at most 64 entries in each list, and without credentials or the
    folders above the source. `copy` and `map` carry the plan over; `merge` and exports do not.

    If the import stops, `dest` does not open, and the same call resumes from the last commit.
    `missing` and `max_episodes` may differ then. It refuses to resume if a file that it has read
    has changed in size or time. A bag's recording is committed whole, so an unfinished one is read
    again from its start.

    The text column `task` comes from the source's `task`, or else from a column or attribute named
    `language_instruction`, `natural_language_instruction`, `episode_language_instruction`,
    `instruction`, `task_description` or `mission`. Such a column stays too. An attribute counts
    only if the first episode has one, and an episode without it gets an empty text. An attribute
    `task` that disagrees with the column is kept as `source_task`. An episode whose first steps are
    missing from the source gets the attribute `lacks_beginning`.

    In arrays and tables, a single value, or an array with one value for each episode, becomes an
    attribute. So do the JSON files in an episode's folder. Columns such as `pose[0]` and `pose[1]`
    become one. Rows that share a step become an episode for each `agent`. In a folder, `.json`
    files are read as tables only if there are no other tables or arrays. A time with a zone is
    stored in UTC, and the zone becomes the attribute `<column>_time_zone`.

    Args:
        source: A path or an fsspec URL; "openx:name" for a dataset of Open X-Embodiment; or a
            DataFrame or an Arrow table. The path may be a folder above a single dataset.
        dest: The folder or URL of the new store. Nothing is ever overwritten.
        format: "lerobot", "rlds", "minari", "robomimic", "libero", "aloha", "zarr", "memmap",
            "bag", "arrays", "d4rl" or "npz". By default it is detected. "npz-dreamer" and
            "npz-plain" take each file as one episode, whose actions do or do not lie a row late.
        split: An RLDS or LeRobot split, or a robomimic mask. RLDS takes "train" by default, and
            also knows "all". The other formats take everything by default.
        columns: The columns or paths to take, by their names in the store. No other column is
            decoded, and no other camera's video is needed.
        max_episodes: Take only the first so many.
        missing: "skip" leaves out, and logs, the episodes whose files are missing or damaged, or
            whose columns do not fit those of most episodes. "fill" reads chunks of Zarr and HDF5
            that were never written as their fill value.
        ends: For arrays, tables and memmaps: what ends an episode. Give a column's name, a step
            limit, or a list of those. The column may be an end flag, a start flag, a step counter,
            lengths, split points, a label that changes, or a vector that returns to its first
            value. "zeros" drops rows of zeros around the episodes as padding, and "autoreset"
            drops the row after each end; neither cuts. `[]` cuts nowhere.
        storage_options: For fsspec: one mapping for both URLs, or one under each protocol.
        encodings: As for `open`. By default, videos keep their packets where they can.
        workers: The number of processes, or "ray" for the cluster that Ray is connected to.
        exclude: Columns or paths to leave out, by their names in the source or in the store.
        episode_by: For arrays and tables, what tells episodes apart: a column's name; the number
            of environments whose rows alternate; "axis0" or "axis1", for arrays that have an axis
            of episodes or environments; or "group", if arrays such as `actions_0` are episodes and
            not agents. For bags, "file" never joins numbered files into one recording.
        rename: New names for some of the source's columns or paths. A column that is renamed to a
            known name, such as "observation", "done" or "task", also gets that meaning. In arrays
            and tables, "is_first" names a flag on first steps, such as CleanRL's `dones`. An action
            renamed to "previous_action" moves back a row, and so does the reward.
        clock: For bags, what gives the steps: a topic, even an excluded one, or a rate in Hz. By
            default it is the camera with the most frames, or else the busiest topic. A rate may
            give a recording at most 20 million steps. A steady rate becomes the metadata `fps`.
        signals: For bags, by topic: the seconds for which a step reads its latest sample, or None
            to hold that for good. The plan shows the defaults.
        optional: Columns, or paths above them, that some episodes lack, by their names in the
            store. In a table, a missing cell of such a column is an absent step, and the other
            cells keep their type. A copy under `next/` is optional with its column. A bag's topics
            are always optional.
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
        clock=clock,
        signals=signals,
        optional=optional,
        encodings=target.encodings,
    )
    plan = make_plan(dataset)
    logger.warning("Importing %s", plan)
    described = dataset.metadata | {metadata.PLAN: plan._for_metadata()}
    target = target._replace(encodings=dataset.encodings, metadata=described)
    try:
        return store_from_job(target.storage, lambda: jobs.run(dataset, target))
    except SchemaError as error:
        error.add_note(
            f"{keyword('optional')} names the columns that some episodes lack. "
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
    clock: str | float | None = None,
    signals: Mapping[str, float | None] | None = None,
    optional: str | Iterable[str] | None = None,
) -> ImportPlan:
    """What `import_dataset` would do with the same arguments. Nothing is written.

    It refuses what the import would refuse before its first write. It reads the source's
    description, flags and labels, any next values such as `next_obs`, and up to five episodes. In a
    local source whose episodes have their own arrays or files, it also reads each one's headers.
    With `missing="skip"` it reads every episode of a local source, or the first 16 at a URL. Damage
    elsewhere is found only by the import.

    Args:
        source, format, split, columns, exclude, rename, encodings: As for `import_dataset`.
        max_episodes, missing, ends, episode_by, storage_options: As for `import_dataset`.
        clock, signals, optional: As for `import_dataset`.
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
        clock=clock,
        signals=signals,
        optional=optional,
        encodings=Encodings.parse(encodings),
    )
    return make_plan(dataset)
