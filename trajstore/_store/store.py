"""Opening a store, and the calls that change one."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Self

from trajstore._arrays import integers
from trajstore._errors import (
    ArgumentError,
    ArgumentTypeError,
    NotAllowedError,
    StoreExistsError,
    StoreNotFoundError,
    integer,
    storage_errors,
)
from trajstore._reading.episode import Episode
from trajstore._reading.selection import Selection
from trajstore._reading.source import CACHE_BYTES, Options, Source
from trajstore._reading.verify import Problem, verify
from trajstore._storage import storage_at
from trajstore._storage.disk_cache import DiskCache
from trajstore._storage.place import PathLike
from trajstore._store.view import View
from trajstore._writing import compaction, copying, maintenance
from trajstore._writing.append import Appender
from trajstore._writing.encodings import Encodings
from trajstore._writing.opening import opened
from trajstore._writing.writer import Writer


class Store(View):
    """Episodes on disk, from `trajstore.open`.

    A store sees its own commits at once, and those of other handles after `refresh()`. It is
    picklable, thread-safe and fork-safe, and holds no data file open, so it need not be closed.
    """

    def __init__(self, source: Source, encodings: Encodings | None) -> None:
        state = source.log.state
        super().__init__(Selection(source, state, state.index.episodes))
        self._source = source
        self._encodings = encodings  # None if the store is read-only.
        self._upkeep = maintenance.Upkeep(source)
        self._writers: list[weakref.ref[Writer]] = []

    @property
    def _selection(self) -> Selection:
        held, committed = self._held, self._source.log.committed
        if committed.number > held.state.number:
            held = self._held = held.at(committed)
        return held

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": self._selection, "_writers": []}

    @property
    def path(self) -> str:
        return self._source.storage.url

    @property
    def capacity(self) -> int | None:
        """The most steps that the store keeps, if it has a limit."""
        return self._selection.state.capacity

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
        return Appender(self._source, self._writable(), self._upkeep).append(episode)

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        """Add many episodes, each a mapping or an `Episode`, in bounded memory. Returns their ids.

        A list is checked whole before any of it is written. An iterator cannot be read twice, so
        if it raises or yields a bad episode, the episodes before that are kept.
        """
        ids = Appender(self._source, self._writable(), self._upkeep).extend(episodes)
        maintenance.settle(self._source, len(ids))
        return ids

    def writer(
        self, num_envs: int | Sequence[int] | None = None, flush_seconds: float | None = 5
    ) -> Writer:
        """A writer that takes steps as they come.

        Args:
            num_envs: The leading axes of each step: None for none, an int, or a shape.
            flush_seconds: How long a step may wait before its commit begins. With None, it waits
                for `flush()` or for a segment's worth.
        """
        writer = Writer(self._source, self._writable(), self._upkeep, num_envs, flush_seconds)
        self._writers = [*(ref for ref in self._writers if ref()), weakref.ref(writer)]
        return writer

    def delete(self, ids: int | Iterable[int]) -> None:
        """Remove episodes for good. If one is running, its later steps are dropped too."""
        self._writable()
        wanted = integers("ids", ids)
        self._selection.positions(wanted)
        maintenance.delete(self._source, wanted)
        self._held = self._selection.at(self._source.log.state)  # Another may have been first.
        self._upkeep()

    def compact(self) -> None:
        """Join episodes' pieces, merge small files and drop deleted rows, all of them and now."""
        self._writable()
        compaction.compact(self._source)

    def vacuum(self) -> None:
        """Delete every file that the store no longer needs, without waiting for older snapshots."""
        self._writable()
        maintenance.vacuum(self._source)

    def copy(self, dest: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> "Store":
        """Copy the store's files as of one moment, and open the copy to read. It keeps the ids."""
        storage = storage_at(dest, storage_options)
        return Store(copying.copy(self._source, self._selection.state, storage), None)

    def verify(self) -> list[Problem]:
        """Read and check every file. Returns what is wrong: nothing, for a sound store."""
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

    def _writable(self) -> Encodings:
        if self._encodings is None:
            raise NotAllowedError(
                f"{self.path} is read-only or closed: open it with trajstore.open(path, 'a')"
            )
        return self._encodings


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
    disk_cache_bytes: int = 10 << 30,
) -> Store:
    """Open the store in a folder, or at a URL.

    Args:
        path: The folder; or s3:// or gs://; or, to read, any other URL that fsspec knows.
        mode: "r" to read; "a" to append, creating the store if need be; "x" to create a new one.
        encodings: By column or path: `Jpeg()`, `Png()`, a numcodecs codec, or None for no
            compression; these are kept with the store. Or "list", "json" or "object", to say what
            kind a new column is.
        capacity: The most steps to keep; the oldest episodes are evicted. It is kept with the
            store, and None leaves it as it is.
        cache_bytes: The most memory that columns kept decoded for sampling may take.
        trusted: Allow pickled objects and unusual codecs, which can run code when read.
        storage_options: For fsspec: credentials, an endpoint and the like.
        disk_cache: A folder in which to keep what is fetched from a URL.
        disk_cache_bytes: The most that the cache in that folder may take.
    """
    if mode not in ("r", "a", "x"):
        raise ArgumentError(f"the mode must be 'r', 'a' (append) or 'x' (create), not {mode!r}")
    limit = _count("disk_cache_bytes", disk_cache_bytes, least=DiskCache.MIN_BYTES)
    cache = None if disk_cache is None else DiskCache.at(disk_cache, limit)
    storage = storage_at(path, storage_options, writes=mode != "r", cache=cache)
    parsed = Encodings.parse(encodings)
    if capacity is not None:
        capacity = _count("capacity", capacity, least=1)
        if mode == "r":
            raise ArgumentError("capacity= changes the store, so it needs the mode 'a' or 'x'")
    options = Options(_count("cache_bytes", cache_bytes, least=0), bool(trusted), parsed.ids)
    source, is_new = opened(storage, options, mode)
    if mode == "x" and not is_new:
        raise StoreExistsError(f"there is a store at {storage.url} already: open it with 'a'")
    if "unfinished" in source.log.state.settings:
        raise StoreNotFoundError(
            f"{storage.url} is unfinished: run the call that was making it again, and it goes on "
            "from where it stopped. Or delete it with trajstore.remove()"
        )
    if source.log.state.schema:
        parsed.resolve(source.log.state.schema)
    if capacity is not None:
        maintenance.set_capacity(source, capacity)
    return Store(source, None if mode == "r" else parsed)


def _count(name: str, value: Any, least: int) -> int:
    """Large counts are often written as floats, such as 1e6."""
    return integer(
        name, int(value) if isinstance(value, float) and value.is_integer() else value, least
    )
