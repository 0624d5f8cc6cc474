"""What the reader of a format provides, and what it is given."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np

from trajstore._display import format_names
from trajstore._storage.location import Location
from trajstore.errors import (
    ArgumentError,
    CorruptionError,
    Error,
    MissingFileError,
    NotAllowedError,
    UnsupportedError,
)

Opened = TypeVar("Opened")

MAX_BYTES = 8 << 30
"""For one record, and for one column of one episode: each is held in memory whole."""
_LFS = b"version https://git-lfs"


@dataclass(frozen=True)
class Choices:
    split: str | None = None
    ends: tuple[str | int, ...] | None = None
    episode_by: str | int | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    fills: bool = False
    """Whether a chunk that was never written may be read as the array's fill value."""


@dataclass(frozen=True)
class Leaf:
    """One column of a record. Nothing is read or decoded until `load` is called."""

    load: Callable[[], Any]
    has_final: bool = False
    """Whether `load` gives one row more than there are steps."""
    load_next: Callable[[], Any] | None = None
    """The source's second copy of the column, one step on."""


@dataclass
class Record:
    """One episode of a source: row t has an observation, the action there, and its reward."""

    leaves: dict[str, Leaf]
    attrs: dict[str, Any] = field(default_factory=dict)
    complete: bool = True
    origins: Mapping[str, str] = field(default_factory=dict)
    """The source's own names for the leaves that the reader has renamed."""
    left_out: Collection[str] = ()
    """Those of the source's columns that are no leaf. It is no mistake to exclude them."""


class EmptyEpisodeError(CorruptionError):
    """A record has no steps. A store has no place for it, and loses no step without it."""


class Files:
    """What one pass over a source has open: for each slot, the thing that was last asked for."""

    def __init__(self) -> None:
        self._held: dict[Hashable, tuple[Hashable, Any]] = {}

    def held(self, slot: Hashable, key: Hashable, make: Callable[[], Opened]) -> Opened:
        if slot not in self._held or self._held[slot][0] != key:
            self._release(slot)
            self._held[slot] = key, make()
        opened: Opened = self._held[slot][1]
        return opened

    def close(self) -> None:
        for slot in list(self._held):
            self._release(slot)

    def _release(self, slot: Hashable) -> None:
        if close := getattr(self._held.pop(slot, (None, None))[1], "close", None):
            close()


class Reader(ABC):
    """Numbers the episodes of a source. It holds nothing open, so it forks and pickles."""

    takes: ClassVar[Collection[str]] = ()
    """Which of `split`, `ends` and `episode_by` mean something in this format."""
    renames_itself: ClassVar[bool] = False
    """Whether its records have the names that `rename` gives."""
    has_files: ClassVar[bool] = True

    ends = "where the format says"
    """What it took for the ends of episodes. It follows the words "they end"."""
    metadata: Mapping[str, Any] = {}
    """What describes the whole source, as `Store.set_metadata` takes it."""

    count: int
    videos: dict[str, bool]
    """The columns that are decoded from videos, and whether each is a depth map."""

    def __init__(self, place: Location, choices: Choices) -> None:
        self.place, self.choices = place, choices
        self.videos = {}

    @abstractmethod
    def record(self, number: int, files: Files) -> Record: ...

    def file(self, number: int) -> Location:
        """The file that holds an episode, or the most of it."""
        return self.place

    def other_files(self, number: int) -> dict[str, Location]:
        """The files that only one column of an episode needs, by column."""
        return {}

    def parts(self) -> Sequence[int]:
        """The first of each run of episodes that is much cheaper to read in order."""
        return range(self.count)

    def chosen_split(self, known: Collection[str]) -> str:
        if self.choices.split not in known:
            raise ArgumentError(
                f"{self.place} has no split {self.choices.split!r}; it has {format_names(known)}"
            )
        return str(self.choices.split)


@contextmanager
def reading(file: Location) -> Iterator[None]:
    """Whatever goes wrong while a source is interpreted, the file being read is at fault."""
    try:
        yield
    except (ArgumentError, UnsupportedError):
        _check_downloaded(file)
        raise
    except (Error, MemoryError):
        raise
    except FileNotFoundError as error:
        raise MissingFileError(f"{error.filename or file} is missing") from None
    except PermissionError as error:
        raise NotAllowedError(f"access to {error.filename or file} was refused") from None
    except RecursionError:
        raise UnsupportedError(f"{file} is nested too deeply to be read") from None
    except Exception as error:
        _check_downloaded(file)
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise CorruptionError(f"{file} is damaged, or not of this format ({cause})") from error


def _check_downloaded(file: Location) -> None:
    start = b""
    with suppress(OSError):
        start = file.read_start(len(_LFS))
    check_not_pointer(file, start)


def check_not_pointer(file: Location, data: bytes) -> None:
    if data.startswith(_LFS):
        raise MissingFileError(
            f"{file} is a Git LFS pointer, and not the data: run `git lfs pull` there"
        ) from None


def check_size(what: object, shape: Sequence[int], dtype: Any) -> None:
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) > MAX_BYTES:
        raise UnsupportedError(
            f"{what} declares {size:,} bytes for one episode; the limit is {MAX_BYTES >> 30} GiB"
        )


def naturally(name: str) -> list[Any]:
    """A sort key by which "demo_2" comes before "demo_10"."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", name))]


def files_in(place: Location, *suffixes: str) -> list[Location]:
    """`place` itself if it ends in one of `suffixes`, or else those of its files that do."""
    if place.name.lower().endswith(suffixes) and not place.is_folder():
        return [place]
    names = [name for name in visible(place) if name.lower().endswith(suffixes)]
    return [place / name for name in names]


def visible(folder: Location) -> list[str]:
    """The names in a folder, in natural order, without what macOS and tools leave beside them."""
    names = (name for name in folder.names() if not name.startswith((".", "__MACOSX")))
    return sorted(names, key=naturally)
