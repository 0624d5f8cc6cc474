"""The frame cache: it keeps the frames of image columns decoded, at the size that is asked for.

Frames go into the disk cache if there is one, and into memory if that has no room. Each is a
`Ring`. A frame's key names its file, which never changes, so no edit can leave a stale frame.
An optional column is addressed by its samples, so a frame that several steps show is kept once.
"""

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns import images
from trajstore._columns.video import VideoCodec
from trajstore._format import compiled
from trajstore._format.manifest import MAX_ROWS, file_key
from trajstore._format.plan import end_to_end
from trajstore._format.state import State
from trajstore._read.arena import take_rows
from trajstore._read.memory_file import FileAddress, MemoryFile
from trajstore._storage import Storage, ring
from trajstore._storage.disk_cache import DiskCache
from trajstore._storage.ring import Ring, make_keys
from trajstore._system import Lock, on_threads

Addresses = list[tuple[Ints, Ints]]
ReadFiles = Callable[[Collection[str], Addresses, list[dict[str, Array]], int], None]
"""Decodes (columns, addresses, outs, threads) from the store's files."""

_THREAD_BYTES = 2 << 20  # A thread is worth starting to read this much.
_USED_SHARE = 15 / 16  # The rest of a budget lets the store grow, or pays for the ring's index.
_SHARE_STEPS = 64  # A share of the frames is chosen by their keys, in steps of one in so many.


class MemoryCache:
    """A ring in memory. On Linux, processes that fork from this one or get its pickle share it."""

    def __init__(self, limit: int, address: FileAddress | None = None) -> None:
        self.limit = limit
        self._shared = (address and MemoryFile.attach(address)) or MemoryFile.create(0)
        self._private, self._lock = io.BytesIO(), Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryCache, (self.limit, self._shared and self._shared.address)

    @contextmanager
    def open(self) -> Iterator[Ring]:
        if self._shared is None:
            with self._lock:
                yield Ring(self._private, self.limit)
        else:
            with io.FileIO(self._shared.path, "r+") as file:
                yield Ring(file, self.limit)


class _StoreFacts(NamedTuple):
    """What is worked out once for each state."""

    state: State
    stored_bytes: int
    identity: int
    """The id of an old, large segment. When that is gone the store counts as new data, which may
    replace what the cache holds."""


class FrameCache:
    """Thread-safe. `spare_bytes` gives the memory that the narrow columns of a state leave."""

    def __init__(
        self, storage: Storage, disk: DiskCache | None, spare_bytes: Callable[[State], int]
    ) -> None:
        self._storage, self._disk, self._spare_bytes = storage, disk, spare_bytes
        self.memory: MemoryCache | None = None
        self._facts: _StoreFacts | None = None
        self._frame_bytes: dict[str, int] = {}
        """By column: the size at which it was last read."""
        self._lock = Lock()

    def keeps(self, state: State, key: str, out: Array) -> bool:
        """Whether `out` takes frames, and there is somewhere to keep them."""
        if state.stored[key].kind != "image" or out.dtype == object or not out.size:
            return False
        self.prepare(state)
        return bool(self._places())

    def prepare(self, state: State) -> _StoreFacts:
        """Set up the memory, or start again with another amount if the narrow columns changed."""
        with self._lock:
            if self._facts is None or self._facts.state is not state:
                has_frames = any(column.kind == "image" for column in state.stored.values())
                spare = self._spare_bytes(state) if has_frames else 0
                if self.memory is None or not spare // 2 <= self.memory.limit <= spare:
                    limit = int(spare * _USED_SHARE)
                    self.memory = MemoryCache(limit) if limit >= ring.MIN_BYTES else None
                segments = state.segments.values() if has_frames else ()
                _, identity = min(((x.id / x.rows, x.id) for x in segments), default=(0, 0))
                stored_bytes = sum(part.size for x in segments for part in x.parts)
                self._facts = _StoreFacts(state, stored_bytes, identity)
            return self._facts

    def gather(
        self,
        state: State,
        key: str,
        addresses: Addresses,
        outs: list[dict[str, Array]],
        threads: int,
        read_files: ReadFiles,
    ) -> None:
        """Fill the column `key` of `outs` from the cache, and decode and keep what that lacks."""
        shape = outs[0][key].shape[-len(state.stored[key].shape) :]
        frames = [out[key].reshape(-1, *shape) for out in outs]
        segment, row = end_to_end(addresses)
        keys = self._keys_of(state, key, shape, segment, row)

        pairs = zip(keys.reshape(len(outs), -1, 2), frames, strict=True)
        lacking = [self._read(some, out, threads) for some, out in pairs]
        if not any(map(len, lacking)):
            return
        missed = np.concatenate([rows + k * len(frames[0]) for k, rows in enumerate(lacking)])
        _, firsts, which = np.unique(keys[missed].view("V16").ravel(), True, True)
        is_whole_output = len(outs) == 1 and len(firsts) == len(row)
        new = missed if is_whole_output else missed[firsts]
        decoded = frames[0] if is_whole_output else np.empty((len(new), *shape), frames[0].dtype)
        read_files([key], [(segment[None, new], row[None, new])], [{key: decoded}], threads)
        self._write(state, key, keys[new], decoded)
        if not is_whole_output:
            sources = np.split(which, np.cumsum([len(rows) for rows in lacking])[:-1])
            for source, rows, out in zip(sources, lacking, frames, strict=True):
                take_rows(source[:, None], [(decoded, out[:, None])], threads, rows)

    def _places(self) -> list[DiskCache | MemoryCache]:
        return [cache for cache in (self._disk, self.memory) if cache is not None]

    def _keys_of(
        self, state: State, key: str, shape: tuple[int, ...], segment: Ints, row: Ints
    ) -> Array:
        """The keys `[N, 2]` of the frames at some addresses `[N]`."""
        column = state.stored[key]
        form = repr((self._storage.url, file_key(key), column.dtype, column.bgr, shape))
        ids, which = np.unique(segment, return_inverse=True)
        names = []
        for part in (state.segments[x].part_with(key) for x in ids.tolist()):
            has_video = VideoCodec.feature in part.features
            decoders = images.decoder_versions(has_video) if self._disk else ""
            names.append(f"{part.name} {part.crc32c} {form} {decoders}")
        return make_keys(names, which, row + MAX_ROWS)  # A final value's row is negative.

    def _read(self, keys: Array, frames: Array, threads: int) -> Ints:
        """Read the frames that are kept. Returns the rows of the others."""
        lacking = np.arange(len(keys))
        for cache in self._places():
            if len(lacking):
                with suppress(OSError), cache.open() as opened:
                    found = _read_rows(opened, keys[lacking], frames, lacking, threads)
                    lacking = lacking[~found]
        return lacking

    def _write(self, state: State, key: str, keys: Array, frames: Array) -> None:
        """Keep what there is room for. Errors are ignored, so training goes on on a full disk."""
        facts, values = self.prepare(state), _as_bytes(frames)
        self._frame_bytes[key] = values.shape[1]
        owner = self._storage.url, facts.identity, key, frames.shape[1:]
        is_kept = np.zeros(len(keys), bool)
        for cache in self._places():
            rows = np.flatnonzero(~is_kept)
            if isinstance(cache, DiskCache) and self._storage.is_remote:
                share = self._share_beside_files(facts, cache)
                rows = rows[keys[rows, 1] % _SHARE_STEPS < share * _SHARE_STEPS]
            if len(rows):
                with suppress(OSError), cache.open() as opened:
                    count = opened.write(keys[rows], [values[row] for row in rows], owner)
                    is_kept[rows[:count]] = True

    def _share_beside_files(self, facts: _StoreFacts, disk: DiskCache) -> float:
        """The share of frames that fits beside a remote store's files, which are dearer to get."""
        step_bytes = sum(self._frame_bytes.copy().values())
        room = disk.limit * _USED_SHARE - facts.stored_bytes
        return room / (step_bytes * max(facts.state.segment_rows, 1))


def _read_rows(opened: Ring, keys: Array, frames: Array, rows: Ints, threads: int) -> Bools:
    """Read the value of each key into its row of `frames`. Returns which were found."""
    out, found = _as_bytes(frames), np.zeros(len(keys), bool)
    if not compiled.IN_USE or isinstance(opened.file, io.BytesIO):
        for number, row in enumerate(rows.tolist()):
            [value] = opened.read(keys[number : number + 1])
            if value is not None:
                out[row], found[number] = np.frombuffer(value, np.uint8), True
        return found

    layout, row_bytes = opened.layout, out.shape[1]
    place = opened.file.fileno(), layout.ring_at, layout.capacity, opened.head
    sets_at = layout.sets_at(keys)

    def read(part: slice) -> None:
        wanted = keys[part], sets_at[part], rows[part]
        compiled._native.read_ring(*place, *wanted, out, row_bytes, found[part])

    count = -(-_THREAD_BYTES // row_bytes) if threads > 1 else len(rows)
    parts = [slice(first, first + count) for first in range(0, len(rows), count)]
    on_threads(read, parts, min(threads, len(parts)))
    return found


def _as_bytes(frames: Array) -> Array:
    return frames.reshape(len(frames), -1).view(np.uint8)
