"""TorchRL and zarr-python as writers and samplers, at the best settings that we found."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zarr
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

from benchmarks.data import Columns, joined, lengths

logging.getLogger("torchrl").setLevel(logging.WARNING)


def tensordict(columns: Columns, batch_axes: int = 1) -> TensorDict:
    tensors = {name: torch.from_numpy(rows) for name, rows in columns.items()}
    return TensorDict(tensors, next(iter(columns.values())).shape[:batch_axes])


def torchrl_storage(episodes: list[Columns], folder: Path) -> LazyMemmapStorage:
    owner = np.repeat(np.arange(len(episodes)), lengths(episodes))
    storage = LazyMemmapStorage(len(owner), scratch_dir=str(folder))
    ReplayBuffer(storage=storage).extend(tensordict(joined(episodes) | {"episode": owner}))
    return storage


def torchrl_batches(
    storage: LazyMemmapStorage, size: int, length: int, prefetch: int | None
) -> Iterator[Any]:
    # A plain ReplayBuffer and no truncated_key spare it the bookkeeping that it adds to a batch.
    sampler = SliceSampler(
        slice_len=length, traj_key="episode", cache_values=True, truncated_key=None
    )
    buffer = ReplayBuffer(
        storage=storage, sampler=sampler, batch_size=size * length, prefetch=prefetch
    )
    while True:
        yield buffer.sample()


def zarr_group(first: Columns, folder: Path, chunk_rows: int) -> dict[str, zarr.Array[Any]]:
    """Empty zstd arrays for the columns of `first`. Scalars get long chunks."""
    return {
        name: zarr.create_array(
            folder / name,
            shape=(0, *rows.shape[1:]),
            dtype=rows.dtype,
            chunks=(chunk_rows if name == "observation" else 65536, *rows.shape[1:]),
            compressors=zarr.codecs.ZstdCodec(level=3),
        )
        for name, rows in first.items()
    }


def torchrl_buffer(folder: Path, size: int, ndim: int = 1) -> ReplayBuffer:
    return ReplayBuffer(storage=LazyMemmapStorage(size, scratch_dir=str(folder), ndim=ndim))
