"""Loading

Threads, a plain `DataLoader`, and the memory of the cache that its workers share.
"""

import multiprocessing
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any
from unittest import mock

from torch.utils.data import DataLoader, RandomSampler

import trajstore
from benchmarks import data
from benchmarks.measure import (
    as_much,
    compared,
    faster,
    megabytes,
    milliseconds,
    table,
)
from trajstore._train import loader as loader_module
from trajstore.torch import SliceDataset, SliceLoader


def run(folder: Path) -> None:
    store = trajstore.open(folder / "atari", "x", cache_bytes=32 << 20)
    store.extend(data.atari())
    rows = []
    for size, length in ((16, 64), (256, 5)):
        loader = SliceLoader(SliceDataset(store, length), size)
        a, b = compared({str(n): partial(on_threads, loader, n) for n in (2, 1)})
        label = f"Two threads, Atari {size}x{length}"
        rows.append([label, f"{milliseconds(a)} ms", "One", f"{milliseconds(b)} ms", faster(b / a)])

    dataset = SliceDataset(store, 64)
    plain = DataLoader(dataset, 16, shuffle=True)
    a, b = compared(
        {
            "plain": lambda: chain.from_iterable(repeat(plain)),
            "ours": SliceLoader(dataset, 16).__iter__,
        }
    )
    label = "`DataLoader(shuffle=True)`, Atari 16x64"
    rows.append(
        [
            label,
            f"{milliseconds(a)} ms",
            "`SliceLoader`",
            f"{milliseconds(b)} ms",
            as_much(a / b),
        ]
    )

    decoded = store.num_steps * 84 * 84 / 2**20
    for start in ("fork", "spawn"):
        held = workers_megabytes(store.path, start, 1 << 30) - workers_megabytes(
            store.path, start, 0
        )
        label = f"The cache of two workers, by {start}"
        rows.append(
            [label, f"{held:.0f} MB", "One copy", f"{decoded:.0f} MB", as_much(held / decoded)]
        )
    table("Loading", ["work", "trajstore", "compared with", "", "ratio"], rows)


def on_threads(loader: SliceLoader, threads: int) -> Iterator[Any]:
    with mock.patch.object(loader_module, "THREADS", threads):
        yield from loader


def workers_megabytes(path: str, start: str, cache_bytes: int) -> float:
    """Their proportional set size, in which a shared page counts once."""
    dataset = SliceDataset(trajstore.open(path, cache_bytes=cache_bytes), 4)
    options = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    loader = DataLoader(dataset, 32, sampler=RandomSampler(dataset, num_samples=6400), **options)
    for _ in loader:
        pass
    workers = multiprocessing.active_children()
    return sum(megabytes("Pss", f"/proc/{worker.pid}/smaps_rollup") for worker in workers)
