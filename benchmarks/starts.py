"""Chosen starts

The cost of `where` and `every`, on 10,000 episodes of 1,000 steps with a warm cache. `late` is true
in one stretch of each episode, and `often` in 50. Each refresh follows an append.
"""

import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import trajstore
from benchmarks.measure import table
from trajstore.numpy import SliceDataset, SliceLoader

EPISODES, STEPS, JOINTS = 10_000, 1_000, 7
BATCH, LENGTH, BATCHES = 256, 16, 300
ROUNDS = 10  # The first half fills the cache.
CASES = [{}, {"where": "late"}, {"where": "often"}, {"every": 3}]


def write(path: Path) -> None:
    """`late` is true in one stretch of each episode, and `often` in 50."""
    generator, steps = np.random.default_rng(0), np.arange(STEPS)
    flags = {"late": steps >= 100, "often": steps % 20 < 10}
    actions = (generator.random((STEPS, JOINTS), np.float32) for _ in range(EPISODES))
    trajstore.open(path, "x").extend({"action": x, **flags} for x in actions)


def batch_seconds(dataset: SliceDataset) -> float:
    began = time.perf_counter()
    for _ in SliceLoader(dataset, BATCH, num_batches=BATCHES):
        pass
    return (time.perf_counter() - began) / BATCHES


def refresh_seconds(store: trajstore.Store, dataset: SliceDataset) -> float:
    store.append(store[0])
    began = time.perf_counter()
    dataset.refresh()
    return time.perf_counter() - began


def measure(path: Path) -> None:
    store, rows, datasets = trajstore.open(path, "a"), [], []
    view = store.select("action")
    for options in CASES:
        began = time.perf_counter()
        SliceDataset(view, LENGTH, **options)
        seconds = time.perf_counter() - began
        tracemalloc.start()
        datasets.append(SliceDataset(view, LENGTH, **options))
        kept, peak = (f"{size / 1e6:.1f}" for size in tracemalloc.get_traced_memory())
        tracemalloc.stop()
        name = ", ".join(f"`{key}={value!r}`" for key, value in options.items()) or "Neither"
        rows.append([name, f"{len(datasets[-1]):,}", f"{seconds:.3f}", kept, peak])
    for work in (batch_seconds, partial(refresh_seconds, store)):
        rounds = [[work(dataset) for dataset in datasets] for _ in range(ROUNDS)]
        for row, seconds in zip(rows, np.median(rounds[-ROUNDS // 2 :], axis=0), strict=True):
            row.append(f"{seconds * 1e3:.2f}")
    header = ["", "slices", "seconds to make", "MB kept", "peak MB", "ms a batch", "ms a refresh"]
    table(f"Batches of {BATCH}x{LENGTH} from {EPISODES * STEPS:,} steps", header, rows)


def run(folder: Path) -> None:
    write(folder / "starts")
    measure(folder / "starts")
