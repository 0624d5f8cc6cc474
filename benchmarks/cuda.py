"""CUDA

Atari batches go onto a GPU that is busy with a convolution.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import trajstore
from benchmarks import data
from benchmarks.measure import in_turns, sustained, table
from trajstore.torch import SliceDataset, SliceLoader


def run(folder: Path) -> None:
    if not torch.cuda.is_available():
        print("\nThe CUDA benchmark is skipped: there is no GPU.")
        return
    from benchmarks import peers

    episodes = data.atari()
    store = trajstore.open(folder / "atari", "x", cache_bytes=32 << 20)
    store.extend(episodes)
    storage = peers.torchrl_storage(episodes, folder / "memmap")
    dataset, network = SliceDataset(store, 64), torch.nn.Conv2d(1, 32, 8, 4).cuda()

    def used(batches: Iterable[Any]) -> Iterator[float]:
        for batch in batches:
            yield network(batch["observation"].cuda().reshape(-1, 1, 84, 84) / 255).sum().item()

    contenders = {
        'SliceLoader(device="cuda")': partial(used, SliceLoader(dataset, 16, device="cuda")),
        "SliceLoader, then .cuda()": partial(used, SliceLoader(dataset, 16)),
        "TorchRL, prefetch, then .cuda()": lambda: used(peers.torchrl_batches(storage, 16, 64, 2)),
    }
    seconds = in_turns({name: sustained(batches) for name, batches in contenders.items()})
    rows = [[name, f"{1 / value:,.0f}"] for name, value in seconds.items()]
    table(f"Atari 16x64 on {torch.cuda.get_device_name()}", ["loader", "batches a second"], rows)
