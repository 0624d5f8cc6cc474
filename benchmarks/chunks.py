"""Statistics of chunks

`dataset.stats` of relative chunks of actions, timed from opening the store. The joints walk at
random, so the true deviation is known.
"""

import time
from pathlib import Path

import numpy as np

import trajstore
from benchmarks.measure import table
from trajstore.numpy import SliceDataset

EPISODES, STEPS, JOINTS, CHUNK = 10_000, 1_000, 14, 50
SPEED = 0.01


def write(path: Path) -> None:
    """Joints that walk at random. Each action is the next state."""
    generator = np.random.default_rng(0)
    moves = (generator.standard_normal((STEPS + 1, JOINTS), np.float32) for _ in range(EPISODES))
    walks = (SPEED * x.cumsum(axis=0) for x in moves)
    trajstore.open(path, "x").extend({"state": x[:-1], "action": x[1:]} for x in walks)


def measure(path: Path) -> None:
    rows, true_std = [], SPEED * np.sqrt(np.arange(1, CHUNK + 1))[:, None]
    for per_step in (False, True):
        began = time.perf_counter()
        relative = trajstore.Relative("action", to="state")
        dataset = SliceDataset(trajstore.open(path), CHUNK, relative=relative)
        stats = dataset.stats("action", per_step=per_step)["action"]
        seconds = time.perf_counter() - began
        expected = true_std if per_step else np.sqrt(np.mean(true_std**2))
        off = abs(stats["std"] / expected - 1).max()
        errors = f"{stats['rank_error']:.2%}", f"{off:.2%}"
        rows.append([f"`per_step={per_step}`", f"{seconds:.1f}", f"{stats['sampled']:,}", *errors])
    title = f"Statistics of {len(dataset):,} relative chunks of {CHUNK} steps"
    table(title, ["", "seconds", "`sampled`", "`rank_error`", "worst error of `std`"], rows)


def run(folder: Path) -> None:
    write(folder / "walks")
    measure(folder / "walks")
