"""Sustained batches of random slices, all columns, and the size on disk."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import trajstore
from benchmarks import data, peers
from benchmarks.measure import at_least, in_turns, size_on_disk, sustained, table
from trajstore.torch import SliceDataset, SliceLoader

# For each data set: the cache, zarr's chunk, and (slices, steps, target against TorchRL).
WORK = {
    "Ant": (data.ant, 1 << 30, 1024, [(256, 32, 1.5), (256, 4, 1.5)]),
    "Atari": (data.atari, 32 << 20, 32, [(16, 64, 2), (256, 5, 1.2)]),
}


def run(folder: Path) -> None:
    speeds, sizes = [], []
    for name, (load, cache_bytes, chunk_rows, shapes) in WORK.items():
        episodes = load()
        columns, lengths = data.joined(episodes), data.lengths(episodes)
        store = trajstore.open(folder / f"{name}.traj", "x", cache_bytes=cache_bytes)
        store.extend(episodes)
        storage = peers.torchrl_storage(episodes, folder / f"{name}.memmap")
        arrays = peers.zarr_group(columns, folder / f"{name}.zarr", chunk_rows)
        for key, array in arrays.items():
            array.append(columns[key])

        for size, length, target in shapes:
            loader = SliceLoader(SliceDataset(store, length), size)
            drawn = [checked_rows(loader, columns, lengths) for _ in range(20)]
            torchrl = partial(peers.torchrl_batches, storage, size, length)
            seconds = in_turns(
                {
                    "trajstore": sustained(loader.__iter__),
                    "TorchRL": sustained(partial(torchrl, None)),
                    "prefetch": sustained(partial(torchrl, 2)),
                    "zarr": sustained(partial(zarr_batches, arrays, drawn)),
                }
            )
            ours, best = seconds["trajstore"], min(seconds["TorchRL"], seconds["prefetch"])
            rates = [f"{1 / value:,.0f}" for value in seconds.values()]
            ratios = [at_least(best / ours, target), f"{seconds['zarr'] / ours:.0f}x"]
            speeds.append([f"{name} {size}x{length}", *rates, *ratios])

        raw = sum(rows.nbytes for rows in columns.values())
        stored = [size_on_disk(folder / f"{name}.{kind}") for kind in ("traj", "memmap", "zarr")]
        megabytes = [f"{size / 1e6:.1f}" for size in (raw, *stored)]
        sizes.append([f"{name}, {lengths.sum():,} steps", *megabytes, f"{raw / stored[0]:.1f}x"])

    contenders = ["trajstore", "TorchRL", "TorchRL, prefetch", "zarr-python"]
    table("Batches a second", ["slices x steps", *contenders, "vs TorchRL", "vs zarr"], speeds)
    header = ["data", "raw", "trajstore", "TorchRL", "zarr-python", "raw / trajstore"]
    table("Megabytes on disk", header, sizes)


def checked_rows(loader: SliceLoader, columns: data.Columns, lengths: Any) -> Any:
    """The rows of `columns` that the loader's next batch stands for, and must equal."""
    batch = next(iter(loader))
    starts = (lengths.cumsum() - lengths)[batch["_episode"]] + batch["_start"].numpy()
    rows = starts[:, None] + np.arange(batch["_mask"].shape[1])
    for name, values in columns.items():
        np.testing.assert_array_equal(batch[name], values[rows])
    return rows


def zarr_batches(arrays: Any, drawn: list[Any]) -> Iterator[data.Columns]:
    while True:
        for rows in drawn:
            yield peers.zarr_read(arrays, rows)
