"""Atari of one and a half times this machine's RAM, raw."""

import math
import os
import shutil
import statistics
from functools import partial
from pathlib import Path

import numpy as np
from torchrl.data import LazyMemmapStorage, ReplayBuffer

import trajstore
from benchmarks import data, peers
from benchmarks.measure import (
    at_least,
    in_new_process,
    in_turns,
    megabytes,
    milliseconds,
    size_on_disk,
    sustained,
    table,
    timed,
)
from trajstore.torch import SliceDataset, SliceLoader

SHAPES = ((16, 64), (256, 5))
CACHE_BYTES = 1 << 30


def run(folder: Path) -> None:
    episodes = data.atari()
    columns, lengths = data.joined(episodes), data.lengths(episodes)
    wanted = 1.5 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    repeats = math.ceil(wanted / (once := sum(rows.nbytes for rows in columns.values())))
    if (free := shutil.disk_usage(folder).free) < (needed := 1.05 * repeats * once + 2e9):
        raise SystemExit(
            f"The large run needs {needed / 1e9:.0f} GB of disk, and {free / 1e9:.0f} are free."
        )

    store = trajstore.open(folder / "store", "x", cache_bytes=CACHE_BYTES)
    storage = LazyMemmapStorage(repeats * int(lengths.sum()), scratch_dir=str(folder / "memmap"))
    buffer, owner = ReplayBuffer(storage=storage), np.repeat(np.arange(len(episodes)), lengths)
    for repeat in range(repeats):
        buffer.extend(peers.tensordict(columns | {"episode": owner + repeat * len(episodes)}))
    store.extend(episodes * repeats)
    os.sync()

    rows = []
    for size, length in SHAPES:
        loader = SliceLoader(SliceDataset(store, length), size)
        loader.sample(20_000 // length)
        torchrl = {n: peers.torchrl_batches(storage, size, length, n) for n in (None, 2)}
        contenders = {f"TorchRL {n}": sustained(x.__iter__, 2) for n, x in torchrl.items()}
        contenders |= {
            "cold": partial(cold, loader, folder / "store"),
            "warm": partial(warm, loader, folder / "store"),
        }
        plain, prefetch, a, b = in_turns(contenders, 5).values()
        best = min(plain, prefetch)
        private = in_new_process(private_megabytes, store.path, size, length)
        times = map(milliseconds, (b, a, plain, prefetch))
        rows.append(
            [
                f"{size}x{length}",
                *times,
                at_least(best / b, 10),
                at_least(best / a, 5),
                f"{private:,.0f}",
            ]
        )
    raw, stored = repeats * once / 1e9, size_on_disk(folder / "store") / 1e9
    title = f"Beyond RAM: {raw:.1f} GB raw, {stored:.2f} GB stored"
    header = ["ms a batch", "trajstore", "trajstore, cold", "TorchRL", "TorchRL, prefetch"]
    table(title, [*header, "vs TorchRL", "cold vs TorchRL", "private MB"], rows)


def warm(loader: SliceLoader, path: Path) -> float:
    """The store fits the page cache, once the other contenders have stopped pushing it out."""
    for file in (path / "segments").iterdir():
        file.read_bytes()
    return sustained(loader.__iter__, 1)()


def cold(loader: SliceLoader, path: Path) -> float:
    """One batch at a time, with the store's files dropped from the page cache before each."""
    seconds = []
    for _ in range(20):
        for file in (path / "segments").iterdir():
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        seconds.append(timed(loader.sample))
    return statistics.median(seconds)


def private_megabytes(path: str, size: int, length: int) -> float:
    """All that a process holds after some seconds of reading: Python, torch and the cache."""
    loader = SliceLoader(SliceDataset(trajstore.open(path, cache_bytes=CACHE_BYTES), length), size)
    sustained(loader.__iter__, 5)()
    return megabytes("RssAnon")
