"""Beyond RAM

The episodes are repeated to 1.5 times the RAM. Compressed, Atari then fits in RAM, and Noise does
not. "Warm" is sustained, with the page cache full of the data. "Cold" is the first 20 single calls
after the files have left the page cache. "Private MB" is the whole process's, with torch.

The two contenders run one after the other. In turns they would push each other out of the page
cache, and the disk would have to hold both.
"""

import math
import os
import shutil
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDict
from torchrl.data import TensorStorage

import trajstore
from benchmarks import data, peers
from benchmarks.data import Columns
from benchmarks.measure import in_new_process, megabytes, milliseconds, size_on_disk, table
from trajstore.torch import SliceDataset, SliceLoader

CACHE_BYTES = 32 << 20
COLD_BATCHES = 20
WORK = {"Atari": (data.atari, [(16, 64), (256, 5)]), "Noise": (data.noise, [(256, 32), (256, 4)])}


def run(folder: Path) -> None:
    wanted = 1.5 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (free := shutil.disk_usage(folder).free) < (needed := 1.1 * wanted):
        raise SystemExit(f"It needs {needed / 1e9:.0f} GB of disk, and {free / 1e9:.0f} are free.")
    for name, (load, shapes) in WORK.items():
        episodes = load()
        once = sum(rows.nbytes for episode in episodes for rows in episode.values())
        repeats = math.ceil(1.02 * wanted / once)  # The narrow columns shrink.
        results, sizes = [], []
        for fill, batches in ((fill_store, store_batches), (fill_memmap, memmap_batches)):
            fill(folder / name, episodes, repeats)
            os.sync()
            sizes.append(size_on_disk(folder / name) / 1e9)
            warm = [in_new_process(measure_warm, batches, folder / name, *x) for x in shapes]
            cold = [in_new_process(measure_cold, batches, folder / name, *x) for x in shapes]
            results.append([(*first, second) for first, second in zip(warm, cold, strict=True)])
            shutil.rmtree(folder / name)
        rows = []
        for (size, length), ours, theirs in zip(shapes, *results, strict=True):
            row = [f"{size}x{length}"]
            for at in (0, 2):
                row += [milliseconds(ours[at]), milliseconds(theirs[at])]
                row.append(f"{theirs[at] / ours[at]:.2f}x")
            rows.append([*row, f"{ours[1]:,.0f}"])
        title = f"{name}: {repeats * once / 1e9:.1f} GB raw, {sizes[0]:.2f} GB stored"
        header = ["", "warm, ms", "TorchRL", "ratio", "cold, ms", "TorchRL", "ratio", "private MB"]
        table(title, header, rows)


def fill_store(path: Path, episodes: list[Columns], repeats: int) -> None:
    trajstore.open(path, "x").extend(episode for _ in range(repeats) for episode in episodes)


def fill_memmap(path: Path, episodes: list[Columns], repeats: int) -> None:
    owner = np.repeat(np.arange(len(episodes)), data.lengths(episodes))
    columns = data.joined(episodes) | {"episode": owner}
    step = peers.tensordict(columns)[0]
    step.expand(repeats * len(owner)).memmap_like(str(path))
    for name, rows in columns.items():  # Writing through the map would fault on every page.
        with (path / f"{name}.memmap").open("r+b") as file:
            for repeat in range(repeats):
                file.write((rows + repeat * len(episodes) if name == "episode" else rows).data)


def store_batches(path: Path, size: int, length: int, ahead: bool) -> Iterator[Any]:
    loader = SliceLoader(SliceDataset(trajstore.open(path, cache_bytes=CACHE_BYTES), length), size)
    for _ in range(30):  # It learns where the chunks lie, as TorchRL learns where episodes do.
        loader.sample(256)
    return iter(loader) if ahead else iter(loader.sample, None)


def memmap_batches(path: Path, size: int, length: int, ahead: bool) -> Iterator[Any]:
    steps = TensorDict.load_memmap(path)
    return peers.torchrl_batches(TensorStorage(steps), size, length, 2 if ahead else None)


def measure_warm(batches: Any, path: Path, size: int, length: int) -> tuple[float, float]:
    """Seconds a batch, reading ahead or not, whichever is faster; and the process's own MB.

    The page cache is full of the data, as it is once that has been written or trained on.
    """
    seconds, private = [], 0.0
    for ahead in (False, True):
        iterator = batches(path, size, length, ahead)
        for duration in (2, 5):  # The first only warms up.
            count, began = 0, time.perf_counter()
            while time.perf_counter() < began + duration:
                next(iterator)
                count += 1
        seconds.append((time.perf_counter() - began) / count)
        private = max(private, megabytes("RssAnon"))
    return min(seconds), private


def measure_cold(batches: Any, path: Path, size: int, length: int) -> float:
    """Seconds for each of the first single calls after the files leave the page cache."""
    iterator = batches(path, size, length, False)
    next(iterator)
    for file in filter(Path.is_file, path.rglob("*")):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    began = time.perf_counter()
    for _ in islice(iterator, COLD_BATCHES):
        pass
    return (time.perf_counter() - began) / COLD_BATCHES
