"""Random slices

Every batch has all five columns, and each reader's result is checked against the arrays. The page
cache is warm. trajstore checks every checksum. Its `cache_bytes` is 32 MiB, so observations come
from the files; "cached" is the default of 1 GiB. TorchRL is a `LazyMemmapStorage` with
`SliceSampler(cache_values=True)`.

"Sustained" is a loop over a loader: trajstore reads ahead, and TorchRL prefetches if that is
faster. "One call" is the median `sample()`, with nothing done ahead of it.

The other stores are handed trajstore's slices, and tensorstore and h5py get the same cache. Lance
holds a step as one binary value, granular as a raw record, and ArrayRecord a few steps as one zstd
record. Two rows are floors: `np.take` copies from RAM on one core, and "bare decoding" only
decompresses the batch's chunks on all cores.

"Iterate" reads every episode in order. "Peak MB" is the rise of resident memory in half a second
of reading, mapped files and caches included. Filling is timed once.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import chart, data, floors, peers
from benchmarks.data import Columns
from benchmarks.measure import (
    in_new_process,
    in_turns,
    milliseconds,
    one_by_one,
    peak_rise,
    size_on_disk,
    sustained,
    table,
    timed,
)
from benchmarks.readers import READERS, Reader, Rows
from trajstore.torch import SliceDataset, SliceLoader

GIB, SMALL_CACHE = 1 << 30, 32 << 20
OURS = ("trajstore", "trajstore, dictionary")
TORCHRL = ("TorchRL", "TorchRL, prefetch")
DRAWS = 200

Seconds = dict[str, float]


class Work(NamedTuple):
    size: int
    length: int
    cache_bytes: int = SMALL_CACHE


# For each: the episodes, the peers' rows in a chunk, and the work.
DATA: dict[str, tuple[Callable[[], list[Columns]], int, list[Work]]] = {
    "Ant": (data.ant, 32, [Work(256, 32), Work(256, 4), Work(256, 32, GIB), Work(256, 4, GIB)]),
    "Noise": (data.noise, 32, [Work(256, 32), Work(256, 4)]),
    "Atari": (data.atari, 16, [Work(16, 64), Work(256, 5)]),
    "Rendered": (data.rendered, 8, [Work(16, 16)]),
}


def run(folder: Path) -> None:
    speeds: dict[str, Seconds] = {}
    ratios, costs = [], {}
    for name, (load, chunk_rows, works) in DATA.items():
        episodes = load()
        columns, lengths = data.joined(episodes), data.lengths(episodes)
        shapes = {key: rows.shape[1:] for key, rows in columns.items()}
        dtypes = {key: rows.dtype for key, rows in columns.items()}
        readers = {
            peer: kind(folder / f"{name} {peer}", lengths, SMALL_CACHE, chunk_rows, shapes, dtypes)
            for peer, kind in READERS.items()
            if peer != OURS[1] or len(shapes["observation"]) > 1  # A dictionary is for frames.
            if peer in (*OURS, *TORCHRL) or name != "Noise"
        }
        filling = {peer: timed(partial(reader.fill, episodes)) for peer, reader in readers.items()}
        storage = peers.torchrl_storage(episodes, folder / f"{name} buffer")
        os.sync()
        for work in works:
            label = f"{name} {work.size}x{work.length}" + (
                ", cached" if work.cache_bytes == GIB else ""
            )
            chosen = {n: replace(x, cache_bytes=work.cache_bytes) for n, x in readers.items()}
            if work.cache_bytes == GIB:
                chosen = {n: x for n, x in chosen.items() if n in (*OURS, *TORCHRL, "tensorstore")}
            draws = drawn(chosen["trajstore"], work)
            loaders = {n: warm_loader(chosen[n], work) for n in OURS if n in chosen}
            batches = contenders(chosen, loaders, storage, columns, work, draws)
            measures = {n: sustained(x, 0.3) for n, x in batches.items()}
            speeds[label] = in_turns(measures, 5, hasty=True)
            ratios += against_torchrl(label, speeds[label], loaders, batches["TorchRL"])
            if work is works[0] and name != "Noise":
                raw = sum(rows.nbytes for rows in columns.values())
                title = f"{label}: {lengths.sum():,} steps, {raw / 1e6:,.0f} MB raw"
                costs[title] = list(cost_rows(chosen, filling, raw, batches, draws))

    header = ["", "sustained, ms", "TorchRL", "ratio", "one call, ms", "TorchRL", "ratio"]
    table("Against TorchRL", header, ratios)
    names = [*READERS, TORCHRL[1], "np.take", "bare decoding"]
    rows = [[n, *(milliseconds(x[n]) if n in x else "" for x in speeds.values())] for n in names]
    table("Milliseconds a batch, sustained", ["", *speeds], rows)
    header = ["", "fill, s", "MB on disk", "smaller", "iterate, s", "CPU a batch, ms", "peak MB"]
    for title, rows in costs.items():
        table(title, header, rows)
    chart.draw(speeds, data.FOLDER / "reading.png")


def warm_loader(reader: Any, work: Work) -> SliceLoader:
    """Its cache has what fits."""
    loader = SliceLoader(SliceDataset(reader.store(), work.length), work.size)
    for _ in range(100):
        loader.sample()
    return loader


def drawn(reader: Reader, work: Work) -> list[Rows]:
    """The slices that trajstore's loader begins with. The others go round these."""
    firsts = reader.lengths.cumsum() - reader.lengths
    batches = islice(warm_loader(reader, work), DRAWS)
    starts = [firsts[batch["_episode"]] + batch["_start"].numpy() for batch in batches]
    return [some[:, None] + np.arange(work.length) for some in starts]


def contenders(
    readers: dict[str, Reader],
    loaders: dict[str, SliceLoader],
    storage: Any,
    columns: Columns,
    work: Work,
    draws: list[Rows],
) -> dict[str, Callable[[], Iterable[Any]]]:
    reads = {name: reader.open() for name, reader in readers.items()}
    firsts = [next(iter(loader)) for loader in loaders.values()]
    for batch in (*firsts, *(read(draws[0]) for read in reads.values())):
        for name, values in columns.items():
            assert np.array_equal(batch[name], values[draws[0]])

    batches: dict[str, Callable[[], Iterable[Any]]] = {n: x.__iter__ for n, x in loaders.items()}
    torchrl = partial(peers.torchrl_batches, storage, work.size, work.length)
    batches |= {TORCHRL[0]: partial(torchrl, None), TORCHRL[1]: partial(torchrl, 2)}
    batches |= {n: partial(map, x, cycle(draws)) for n, x in reads.items() if n not in batches}
    batches["np.take"] = partial(floors.take, columns, draws)
    if work.cache_bytes == SMALL_CACHE:
        batches |= floors.decoding(reads["trajstore"], draws[:20])
    return batches


def against_torchrl(
    label: str, seconds: Seconds, loaders: dict[str, SliceLoader], torchrl: Callable[[], Any]
) -> Iterator[list[str]]:
    """TorchRL is sustained with or without its prefetching, whichever is faster."""
    calls = {name: loader.sample for name, loader in loaders.items()}
    calls["TorchRL"] = torchrl().__next__
    single = in_turns({name: one_by_one(call) for name, call in calls.items()})
    best = min(seconds[name] for name in TORCHRL)
    for name in loaders:
        row = [label + name.removeprefix("trajstore")]
        for ours, theirs in ((seconds[name], best), (single[name], single["TorchRL"])):
            row += [milliseconds(ours), milliseconds(theirs), f"{theirs / ours:.2f}x"]
        yield row


def cost_rows(
    readers: dict[str, Reader],
    filling: Seconds,
    raw_bytes: int,
    batches: dict[str, Callable[[], Iterable[Any]]],
    draws: list[Rows],
) -> Iterator[list[str]]:
    loops = {name: partial(timed, reader.iterator()) for name, reader in readers.items()}
    iterating = in_turns(loops, 5, hasty=True)
    for name, reader in readers.items():
        cpu = sustained(batches[name], clock=time.process_time)()
        peak = in_new_process(peak_megabytes, reader, draws)
        size = size_on_disk(reader.folder)
        sizes = f"{size / 1e6:,.1f}", f"{raw_bytes / size:.1f}x"
        times = f"{iterating[name]:.2f}", milliseconds(cpu)
        yield [name, f"{filling[name]:.2f}", *sizes, *times, f"{peak:,.0f}"]


def peak_megabytes(reader: Reader, draws: list[Rows]) -> float:
    return peak_rise(sustained(partial(map, reader.open(), cycle(draws)), 0.5))
