"""Random slices of all columns, beside every peer and the floors; and filling and iterating."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import chart, data, floors, peers
from benchmarks.data import Columns
from benchmarks.measure import (
    at_least,
    at_most,
    in_new_process,
    in_turns,
    milliseconds,
    peak_rise,
    size_on_disk,
    sustained,
    table,
    timed,
)
from benchmarks.readers import READERS, Reader, Rows
from trajstore.torch import SliceDataset, SliceLoader

GIB, SMALL_CACHE = 1 << 30, 32 << 20
COMPRESSED = ("tensorstore", "zarr-python", "h5py", "npz")
DRAWS = 200

Seconds = dict[str, float]


class Work(NamedTuple):
    size: int
    length: int
    cache_bytes: int
    targets: dict[str, float]
    """The least speed-up over a peer, or the most slow-down from a floor."""


STATE = {"TorchRL": 3, "np.take": 1.5}
DECODED = {"the best peer": 1, "bare decoding": 1.3}
DATA: dict[str, tuple[Callable[[], list[Columns]], int, list[Work]]] = {
    # For each: the episodes, the peers' rows in a chunk, and the work.
    "Ant": (
        data.ant,
        64,
        [
            Work(256, 32, GIB, STATE),
            Work(256, 4, GIB, STATE),
            Work(256, 32, 0, {"the best compressed peer": 3}),
        ],
    ),
    "Atari": (
        data.atari,
        16,
        [
            Work(16, 64, SMALL_CACHE, {"TorchRL": 5} | DECODED),
            Work(256, 5, SMALL_CACHE, {"TorchRL": 2.5} | DECODED),
            Work(16, 64, GIB, {"np.take": 1.5}),
        ],
    ),
    "Rendered": (data.rendered, 8, [Work(16, 16, SMALL_CACHE, {})]),
    "Camera": (data.camera, 1, [Work(16, 2, SMALL_CACHE, {})]),
}


def run(folder: Path) -> None:
    speeds: dict[str, Seconds] = {}
    targets, costs = [], {}
    for name, (load, chunk_rows, works) in DATA.items():
        if load is data.camera and not data.camera_dataset():
            continue
        episodes = load()
        columns, lengths = data.joined(episodes), data.lengths(episodes)
        shapes = {key: rows.shape[1:] for key, rows in columns.items()}
        readers = {
            peer: kind(folder / f"{name} {peer}", lengths, works[0].cache_bytes, chunk_rows, shapes)
            for peer, kind in READERS.items()
        }
        filling = {peer: timed(partial(reader.fill, episodes)) for peer, reader in readers.items()}
        storage = peers.torchrl_storage(episodes, folder / f"{name} buffer")
        for work in works:
            cache = {GIB: "", 0: ", no cache"}.get(work.cache_bytes, ", decoded")
            label = f"{name} {work.size}x{work.length}{cache}"
            chosen = {n: replace(x, cache_bytes=work.cache_bytes) for n, x in readers.items()}
            draws = drawn(chosen["trajstore"], work)
            batches = contenders(chosen, storage, columns, work, draws)
            speeds[label] = in_turns({n: sustained(x) for n, x in batches.items()}, 5, hasty=True)
            targets += [[label, *verdict(speeds[label], *x)] for x in work.targets.items()]
            if work is works[0]:
                raw = sum(rows.nbytes for rows in columns.values()) / 1e6
                title = f"{label}: {lengths.sum():,} steps, {raw:,.0f} MB raw"
                costs[title] = [
                    [n, f"{filling[n]:.2f}", *cost(x, batches[n], draws)] for n, x in chosen.items()
                ]

    names = dict.fromkeys(name for seconds in speeds.values() for name in seconds)
    rows = [[n, *(milliseconds(x[n]) if n in x else "" for x in speeds.values())] for n in names]
    table("Milliseconds a batch, sustained", ["", *speeds], rows)
    table("Reading targets", ["work", "against", "ratio"], targets)
    header = [
        "",
        "fill, s",
        "MB on disk",
        "iterate, s",
        "one batch, ms",
        "CPU a batch, ms",
        "peak MB",
    ]
    for title, rows in costs.items():
        table(title, header, rows)
    chart.draw(speeds, data.FOLDER / "reading.png")


def loader_for(reader: Any, work: Work) -> SliceLoader:
    return SliceLoader(SliceDataset(reader.store(), work.length), work.size)


def drawn(reader: Reader, work: Work) -> list[Rows]:
    """The slices that trajstore's loader begins with. The others go round these."""
    firsts = reader.lengths.cumsum() - reader.lengths
    batches = islice(loader_for(reader, work), DRAWS)
    starts = [firsts[batch["_episode"]] + batch["_start"].numpy() for batch in batches]
    return [some[:, None] + np.arange(work.length) for some in starts]


def contenders(
    readers: dict[str, Reader], storage: Any, columns: Columns, work: Work, draws: list[Rows]
) -> dict[str, Callable[[], Iterable[Any]]]:
    reads = {name: reader.open() for name, reader in readers.items()}
    loader = loader_for(readers["trajstore"], work)
    for batch in (next(iter(loader)), *(read(draws[0]) for read in reads.values())):
        for name, values in columns.items():
            assert np.array_equal(batch[name], values[draws[0]])

    def ours() -> Iterable[Any]:
        loader.set_epoch(0)
        return loader

    torchrl = partial(peers.torchrl_batches, storage, work.size, work.length)
    batches = {"trajstore": ours, "TorchRL": partial(torchrl, None)}
    batches["TorchRL, prefetch"] = partial(torchrl, 2)
    batches |= {n: partial(map, x, cycle(draws)) for n, x in reads.items() if n not in batches}
    batches["np.take"] = partial(floors.take, columns, draws)
    if work.cache_bytes == SMALL_CACHE:
        batches |= floors.decoding(reads["trajstore"], draws[:20], columns["observation"][draws[0]])
    return batches


def verdict(seconds: Seconds, against: str, target: float) -> list[str]:
    if against in ("np.take", "bare decoding"):
        return [f"{against}: time", at_most(seconds["trajstore"] / seconds[against], target)]
    groups = {"TorchRL": ["TorchRL", "TorchRL, prefetch"], "the best compressed peer": COMPRESSED}
    best = min(
        groups.get(against, [*list(READERS)[1:], "TorchRL, prefetch"]), key=seconds.__getitem__
    )
    label = best if against == "TorchRL" else f"{against} ({best})"
    return [f"{label}: speed", at_least(seconds[best] / seconds["trajstore"], target)]


def cost(reader: Reader, batches: Callable[[], Iterable[Any]], draws: list[Rows]) -> list[str]:
    read, ends = reader.open(), reader.lengths.cumsum()

    def iterate() -> None:
        for end, length in zip(ends, reader.lengths, strict=True):
            read(np.arange(end - length, end)[None])

    whole = timed(iterate)
    waiting = iter(draws)
    [latency] = in_turns({"": lambda: timed(partial(read, next(waiting)))}, 15, hasty=True).values()
    cpu = sustained(batches, clock=time.process_time)()
    peak = in_new_process(peak_megabytes, reader, draws)
    size = size_on_disk(reader.folder) / 1e6
    return [
        f"{size:,.1f}",
        f"{whole:.2f}",
        milliseconds(latency),
        milliseconds(cpu),
        f"{peak:,.0f}",
    ]


def peak_megabytes(reader: Reader, draws: list[Rows]) -> float:
    return peak_rise(sustained(partial(map, reader.open(), cycle(draws)), 1))
