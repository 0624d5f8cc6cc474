"""The interface that the reader of each format implements, and the tools that readers share."""

import errno
import gc
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from trajstore._columns.schema import Column
from trajstore._display import format_names
from trajstore._storage.location import Location
from trajstore._system import Lock
from trajstore.errors import (
    ArgumentError,
    CorruptionError,
    Error,
    MissingFileError,
    NotAllowedError,
    StorageError,
    UnsupportedError,
)

Resource = TypeVar("Resource")

MAX_BYTES = 8 << 30
"""The limit for one column of one episode, which is held in memory whole."""
HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")

_LFS = b"version https://git-lfs"
_NOT_DAMAGE = (TypeError, AttributeError, NameError, ImportError, MemoryError, SystemError, Warning)
"""These come from a library's wrong version, a bug or the machine, and say nothing of a file."""
_MACHINE_ERRNOS = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.ESTALE)


@dataclass(frozen=True)
class Choices:
    """The options of an import that decide how a reader divides and names the data."""

    split: str | None = None
    ends: tuple[str | int, ...] | None = None
    episode_by: str | int | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    clock: str | float | None = None
    signals: Mapping[str, float | None] | None = None
    optional: tuple[str, ...] = ()
    max_episodes: int | None = None
    """The import applies it. A reader that scans its files up front may stop after so many."""
    fills: bool = False
    """Whether a chunk that was never written may be read as the array's fill value."""
    skips: bool = False
    """Whether episodes that are missing or damaged are left out."""
    columns: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    """The import applies `columns` and `exclude`. A reader may skip checks of unwanted columns."""
    root: Location | None = None
    """The path that the user gave. It may be above the files of the steps, and hold cameras."""


@dataclass(frozen=True)
class Leaf:
    """One column of one episode of a source. Nothing is read or decoded until `load` is called."""

    load: Callable[[], Any]
    has_final: bool = False
    """Whether `load` gives one row more than there are steps."""
    load_next: Callable[[], Any] | None = None
    """Loads the column's next values, such as `next_obs`, if the source stores those too."""
    load_final: Callable[[], Any] | None = None
    """Loads the column's final value as one row, if the source stores that apart."""
    next_name: str = ""
    """The source's name for what `load_next` loads."""
    check: Callable[[], object] | None = None
    """Raises if a quick look, such as at a header, shows that the column cannot be taken."""
    row_shape: tuple[int, ...] | None = None
    """The shape of one row, if the source tells it without `load`."""
    key: str = ""
    """In a record that has `parts`, the reader's name for the column."""


@dataclass
class SourceRecord:
    """One episode of a source: row t has an observation, the action there, and its reward."""

    leaves: dict[str, Leaf]
    attrs: dict[str, Any] = field(default_factory=dict)
    complete: bool = True
    origins: Mapping[str, str] = field(default_factory=dict)
    """The source's own names for the leaves that the reader has renamed."""
    left_out: Collection[str] = ()
    """The source's columns that the reader has dropped. `exclude` may still name them."""
    parts: "ReadParts | None" = None
    """Reads an episode that may be too large for the memory. Its leaves then load no values."""


class WantedColumn(NamedTuple):
    """What an import asks of a column that is read in parts."""

    key: str
    """The `Leaf.key`."""
    column: Column
    """Its type in the store."""
    needs_codec: bool
    """Whether it will be stored with no encoding of the user's, so that the reader may choose."""


ReadParts = Callable[[Mapping[str, WantedColumn], float], Iterator[dict[str, Any]]]
"""Gives the columns, by their names in the store, in parts of about so many bytes."""


class EmptyEpisodeError(CorruptionError):
    """An episode of a source has no steps, so the import leaves it out."""


class OpenFiles:
    """The files that one pass over a source has open. Each slot holds one at a time."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Hashable, Any]] = {}

    def get(self, slot: Hashable, key: Hashable, make: Callable[[], Resource]) -> Resource:
        """The object in `slot`. If it was made for another `key`, it is closed and made anew."""
        if slot not in self._held or self._held[slot][0] != key:
            self._release(slot)
            self._held[slot] = key, make()
        opened: Resource = self._held[slot][1]
        return opened

    def close(self) -> None:
        for slot in list(self._held):
            self._release(slot)

    def _release(self, slot: Hashable) -> None:
        if close := getattr(self._held.pop(slot, (None, None))[1], "close", None):
            close()


class Reader(ABC):
    """Lists and reads the episodes of a source. It holds nothing open, so it can be pickled."""

    options: ClassVar[Collection[str]] = ()
    """Which of `split`, `ends`, `episode_by` and `clock` mean something in this format."""
    renames_itself: ClassVar[bool] = False
    """Whether the reader applies `rename` itself."""
    has_files: ClassVar[bool] = True
    """False for a source that is in memory."""
    has_checksums: ClassVar[bool] = False
    """Whether checksums always cover the source's pictures, so that they need not be decoded."""
    has_topics: ClassVar[bool] = False
    """Whether columns come from topics, which users may name with a leading slash."""
    has_odd_episodes = False
    """Whether each episode has its own columns or files, so that an import checks all first."""

    ends = "where the format says"
    """How the ends of episodes were found, in words that complete "They end ..."."""
    metadata: Mapping[str, Any] = {}
    """What describes the whole source, as `Store.set_metadata` takes it."""

    count: int
    videos: dict[str, bool]
    """The columns that are decoded from videos, and whether each is a depth map."""
    decisions: list[str]
    """For the plan: a sentence on each thing that is done to the rows, with its evidence."""
    left_out: dict[str, str]
    """For the plan: each array, file or run of episodes that is not taken, and why."""
    topics: dict[str, dict[str, Any]]
    """For the plan: see `ImportPlan.topics`."""

    def __init__(self, location: Location, choices: Choices) -> None:
        self.location, self.choices = location, choices
        self.videos, self.decisions, self.left_out, self.topics = {}, [], {}, {}

    @abstractmethod
    def record(self, number: int, files: OpenFiles) -> SourceRecord: ...

    def file(self, number: int) -> Location:
        """The main file of an episode."""
        return self.location

    def other_files(self, number: int) -> dict[str, Location]:
        """By column, the files that an episode needs for that column alone, such as videos."""
        return {}

    def files_of(self, number: int) -> list[Location]:
        """All the files or folders from which an episode is read, besides the `shared_files`."""
        return [self.file(number), *self.other_files(number).values()]

    def shared_files(self) -> list[Location]:
        """The files or folders that bear on every episode, such as the dataset's description."""
        return []

    @property
    def count_read(self) -> int:
        """How many of the episodes can be asked for, given `Choices.max_episodes`."""
        return self.count

    def layout(self) -> Any:
        """What all the episodes decided together, as JSON. A resumed import must keep it."""
        return None

    def parts(self) -> Sequence[int]:
        """The first episode of each shard. A shard's episodes are much cheaper to read in order."""
        return range(self.count)

    def require_split(self, known: Collection[str]) -> str:
        """The split that the user asked for. Raises unless it is among the `known` ones."""
        if self.choices.split not in known:
            raise ArgumentError(
                f"{self.location} has no split {self.choices.split!r}; it has {format_names(known)}"
            )
        return str(self.choices.split)


@contextmanager
def read_errors(file: Location) -> Iterator[None]:
    """Surrounds all reading of a source, and turns a failure into an error that names `file`."""
    is_remote_hdf5 = not file.is_local and file.name.lower().endswith(HDF5_SUFFIXES)
    try:
        with _collector_pause if is_remote_hdf5 else nullcontext():
            yield
    except (ArgumentError, UnsupportedError):
        _check_downloaded(file)
        raise
    except (Error, *_NOT_DAMAGE):
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or file} is missing") from None
    except PermissionError as error:
        raise NotAllowedError(f"access to {error.filename or file} was refused") from None
    except RecursionError:
        raise UnsupportedError(f"{file} is nested too deeply to be read") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _MACHINE_ERRNOS:
            raise StorageError(error.errno, f"could not read {file}: {error.strerror}") from error
        _check_downloaded(file)
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CorruptionError(f"{file} is damaged, or not of this format ({cause})") from error


class _CollectorPause:
    """Keeps Python's garbage collector off while h5py reads a URL. Threads may share it.

    h5py holds its global lock while it waits for fsspec's I/O thread. A collection on that thread
    would need the same lock to free any h5py object, and both would wait for ever.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._depth, self._was_enabled = 0, False

    def __enter__(self) -> None:
        import asyncio

        from fsspec import asyn

        with self._lock:
            if not self._depth:
                self._was_enabled = gc.isenabled()
                gc.disable()
                try:  # Wait for the I/O thread, on which a collection may have just begun.
                    asyn.sync(asyn.get_loop(), asyncio.sleep, 0)
                except BaseException:
                    self._resume()
                    raise
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            self._resume()

    def _resume(self) -> None:
        if not self._depth and self._was_enabled:
            gc.enable()


_collector_pause = _CollectorPause()


def _check_downloaded(file: Location) -> None:
    start = b""
    with suppress(OSError):
        start = file.read_start(len(_LFS))
    check_not_pointer(file, start)


def check_not_pointer(file: Location, data: bytes) -> None:
    """Raise if `data`, the start of `file`, is a Git LFS pointer in place of the real file."""
    if data.startswith(_LFS):
        raise MissingFileError(
            f"{file} is a Git LFS pointer, and not the data: run `git lfs pull` there"
        ) from None


def check_size(what: object, shape: Sequence[int], dtype: Any) -> None:
    """Raise if an array of this shape is too large to hold in memory."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MAX_BYTES:
        raise UnsupportedError(
            f"{what} declares {size:,} bytes for one episode; the limit is {MAX_BYTES >> 30} GiB"
        )


def natural_key(name: str) -> list[Any]:
    """A sort key by which "demo_2" comes before "demo_10"."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", name))]


def files_in(location: Location, *suffixes: str) -> list[Location]:
    """`location` itself if it ends in one of `suffixes`, or else those of its files that do."""
    if location.name.lower().endswith(suffixes) and not location.is_folder():
        return [location]
    names = [name for name in list_names(location) if name.lower().endswith(suffixes)]
    return [location / name for name in names]


def list_names(folder: Location) -> list[str]:
    """The names in a folder, in natural order, without hidden files."""
    names = (name for name in folder.names() if not name.startswith((".", "__MACOSX")))
    return sorted(names, key=natural_key)
