"""Priorities, and a store that is being written

cpprb also gathers one float a slice. The still store's batch also follows an append, to another
store, so that both find the CPU's caches cold.
"""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path

import cpprb
import numpy as np

import trajstore
from benchmarks import data
from benchmarks.measure import as_much, in_turns, sustained, table, timed
from trajstore.torch import PrioritizedSampler, SliceDataset, SliceLoader

SLICES, BATCH = 1_000_000, 256


def run(folder: Path) -> None:
    rows = [priorities(folder)]
    ant, atari = ("Ant", data.ant(), 1 << 30), ("Atari", data.atari(), 32 << 20)
    work = [(*ant, 256, 32), (*ant, 256, 4), (*atari, 16, 64)]
    for name, episodes, cache_bytes, size, length in work:
        for by_other in (False, True):
            path = folder / f"{name}-{length}-{by_other}"
            a, b = after_a_commit(path, episodes, cache_bytes, size, length, by_other)
            label = f"{name} {size}x{length} after {'an outside' if by_other else 'its own'} commit"
            rows.append(
                [label, f"{1e6 * a:,.0f}", "A still store", f"{1e6 * b:,.0f}", as_much(a / b)]
            )
    table("Sampling, in microseconds", ["work", "trajstore", "compared with", "", "ratio"], rows)


def priorities(folder: Path) -> list[str]:
    store = trajstore.open(folder / "priorities", "x")
    store.extend([{"x": np.zeros(1000, np.float32)}] * (SLICES // 1000))
    sampler = PrioritizedSampler(SliceDataset(store, 1), BATCH)
    buffer = cpprb.PrioritizedReplayBuffer(SLICES, {"x": {}}, alpha=0.6)
    buffer.add(x=np.zeros(SLICES, np.float32))
    errors = itertools.cycle(np.random.default_rng(0).exponential(size=(100, BATCH)))

    def ours() -> Iterator[None]:
        for request in sampler:
            [draw] = request.draws.values()
            yield sampler.update(draw.episodes, draw.starts, next(errors))

    def theirs() -> Iterator[None]:
        while True:
            yield buffer.update_priorities(buffer.sample(BATCH, 0.4)["indexes"], next(errors))

    a, b = in_turns({"ours": sustained(ours), "cpprb": sustained(theirs)}).values()
    label = "Draw and update 256 of a million"
    return [label, f"{1e6 * a:.0f}", "cpprb", f"{1e6 * b:.0f}", as_much(a / b)]


def after_a_commit(
    path: Path,
    episodes: list[data.Columns],
    cache_bytes: int,
    size: int,
    length: int,
    by_other: bool,
) -> tuple[float, float]:
    """The median seconds of a batch from a store that has just had a commit, and a still one."""
    live, still = (
        trajstore.open(path / x, "x", cache_bytes=cache_bytes) for x in ("live", "still")
    )
    for store in (live, still):
        store.extend(episodes)
    writer = trajstore.open(live.path, "a") if by_other else live
    elsewhere = trajstore.open(path / "elsewhere", "x")
    loaders = [SliceLoader(SliceDataset(one, length), size, follow=True) for one in (live, still)]
    seconds: list[list[float]] = [[], []]
    for episode in episodes[:120]:
        # The still store's batch also comes after an append, which leaves the CPU's caches cold.
        for written, loader, times in zip((writer, elsewhere), loaders, seconds, strict=True):
            written.append(episode)
            times.append(timed(loader.sample))
    return statistics.median(seconds[0]), statistics.median(seconds[1])
