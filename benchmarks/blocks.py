"""Blocks

**These tables compare the order "blocks" with TorchRL's full shuffle**, at the better of its
settings. The episodes are repeated to 550 MB of Ant and 730 MB of Atari, on a local disk.
`cache_bytes` is 32 MiB and `window_bytes` 256 MiB. Blocks are timed on whole epochs, so that all
their decoding counts.

The stores of ten times the data are timed on as many batches, so they also decode a window that
they do not use up. "Peak MB" is the rise of resident memory.

In the last table a small network learns another's actions on Ant's states, from batches of 128
steps, with three seeds. Each episode has a goal of its own, so that a poor order shows.
"""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

import trajstore
from benchmarks import data, peers
from benchmarks.measure import (
    as_much,
    in_new_process,
    in_turns,
    milliseconds,
    peak_rise,
    sustained,
    table,
)
from trajstore.torch import SliceDataset, SliceLoader

CACHE_BYTES, WINDOW_BYTES = 32 << 20, 256 << 20
WORKS = {"Ant": (data.ant, 6, [(256, 32)]), "Atari": (data.atari, 2, [(16, 64), (256, 5)])}
"""For each: the episodes, how often they are repeated, and the (batch size, length) to read."""
UPDATES, CHECKS, SEEDS = 1500, (100, 300, 700, 1500), 3


def run(folder: Path) -> None:
    speed(folder)
    losses(folder)


def loader_for(
    path: Path, size: int, length: int, order: str = "blocks", batches: int | None = None
) -> SliceLoader:
    dataset = SliceDataset(trajstore.open(path, cache_bytes=CACHE_BYTES), length)
    window = WINDOW_BYTES if order == "blocks" else None
    return SliceLoader(dataset, size, order=order, window_bytes=window, num_batches=batches)


def whole_epoch(loader: SliceLoader, clock: Callable[[], float] = time.perf_counter) -> float:
    """A batch's share of an epoch, so that the decoding of every block counts."""
    began = clock()
    deque(loader, maxlen=0)
    return (clock() - began) / len(loader)


def epoch_megabytes(path: Path, size: int, length: int, batches: int) -> float:
    return peak_rise(partial(whole_epoch, loader_for(path, size, length, batches=batches)))


def speed(folder: Path) -> None:
    against, growing, mixing = [], [], []
    for name, (load, repeats, works) in WORKS.items():
        episodes, small, large = load() * repeats, folder / name, folder / f"{name} x10"
        trajstore.open(small, "x").extend(episodes)
        trajstore.open(large, "x").extend(episodes * 10)
        storage = peers.torchrl_storage(episodes, folder / f"{name} buffer")
        for size, length in works:
            label = f"{name} {size}x{length}"
            blocks, shuffled = (loader_for(small, size, length, x) for x in ("blocks", "shuffled"))
            torchrl = {
                n: partial(peers.torchrl_batches, storage, size, length, n) for n in (None, 2)
            }
            contenders = {str(n): sustained(batches, 0.3) for n, batches in torchrl.items()}
            contenders["shuffled"] = sustained(partial(endless, shuffled), 0.3)
            contenders["blocks"] = partial(whole_epoch, blocks)
            seconds = in_turns(contenders, 3)
            best = min(torchrl, key=lambda n: seconds[str(n)])
            ours, theirs = seconds["blocks"], seconds[str(best)]
            cpu = whole_epoch(blocks, time.process_time)
            their_cpu = sustained(torchrl[best], 0.3, time.process_time)()
            times = map(milliseconds, (ours, cpu, seconds["shuffled"], theirs, their_cpu))
            against.append([label, *times, f"{theirs / ours:.1f}x"])

            more = whole_epoch(loader_for(large, size, length, batches=len(blocks)))
            peaks = (
                f"{in_new_process(epoch_megabytes, x, size, length, len(blocks)):,.0f}"
                for x in (small, large)
            )
            growing.append(
                [label, milliseconds(ours), milliseconds(more), as_much(more / ours), *peaks]
            )
            orders = (loader_for(large, size, length, order) for order in ("blocks", "shuffled"))
            mixing.append([label, *(f"{distinct_episodes(loader):.1f}" for loader in orders)])

    header = [
        "",
        "blocks, ms",
        "CPU",
        "shuffled, ms",
        "TorchRL, ms",
        "CPU",
        "blocks against TorchRL",
    ]
    table("Blocks against TorchRL's full shuffle", header, against)
    header = ["", "ms a batch", "with ten times the data", "ratio", "peak MB", "with ten times"]
    table("Blocks of ten times the data", header, growing)
    table("Distinct episodes in a batch", ["", "blocks", "shuffled"], mixing)


def endless(loader: SliceLoader) -> Iterator[Any]:
    while True:
        yield from loader


def distinct_episodes(loader: SliceLoader) -> float:
    return statistics.fmean(len(batch["_episode"].unique()) for batch in islice(loader, 500))


def network(inputs: int, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    layers = torch.nn.Linear(inputs, 128), torch.nn.Tanh(), torch.nn.Linear(128, 8)
    return torch.nn.Sequential(*layers)


def demonstrations(path: Path) -> trajstore.Store:
    """A fixed network's actions on Ant's states. Each episode's steps share a goal."""
    episodes, generator = data.ant(), np.random.default_rng(0)
    states = data.joined(episodes)["observation"][:, :27]
    mean, deviation, teacher = states.mean(0), states.std(0), network(27 + 16, seed=100)
    store, labelled = trajstore.open(path, "x"), []
    for episode in episodes:
        state = (episode["observation"][:, :27] - mean) / deviation
        goal = np.tile(2 * generator.standard_normal(16, np.float32), (len(state), 1))
        inputs = np.concatenate([state, goal], axis=1)
        action = 4 * teacher(2 * torch.from_numpy(inputs)).detach().numpy()
        labelled.append({"observation": inputs, "action": action})
    store.extend(labelled)
    return store


def losses(folder: Path) -> None:
    train, held_out = demonstrations(folder / "demonstrations").split(0.9)
    test = SliceLoader(SliceDataset(held_out, 1), 8192).sample()
    dataset = SliceDataset(train, 1)
    raw = train.num_steps * sum(4 * np.prod(column.shape) for column in train.schema.values())
    orders = {
        "shuffled": {"order": "shuffled"},
        "blocks, a window of a tenth of the data": {
            "order": "blocks",
            "window_bytes": int(raw // 10),
        },
        "sequential": {"order": "sequential"},
    }
    rows = []
    for title, options in orders.items():
        loaders = [
            SliceLoader(dataset, 128, **options, seed=seed, num_batches=UPDATES)
            for seed in range(SEEDS)
        ]
        curves = np.array([learn(loader, test, seed) for seed, loader in enumerate(loaders)])
        rows.append([title, *(f"{x.mean():.3f} ± {x.std():.3f}" for x in curves.T)])
    header = ["order", *(f"after {updates:,} updates" for updates in CHECKS)]
    table("A small policy's loss on held-out episodes", header, rows)


def learn(loader: SliceLoader, test: dict[str, Any], seed: int) -> list[float]:
    policy = network(test["observation"].shape[-1], seed)
    optimizer, curve = torch.optim.Adam(policy.parameters(), 3e-3), []

    def loss_on(batch: dict[str, Any]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(policy(batch["observation"]), batch["action"])

    for updates, batch in enumerate(loader, 1):
        optimizer.zero_grad()
        loss_on(batch).backward()
        optimizer.step()
        if updates in CHECKS:
            curve.append(loss_on(test).item())
    return curve
