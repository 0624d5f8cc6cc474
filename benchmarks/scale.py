"""A hundred million steps in a million episodes, beside a hundredth of that."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import trajstore
from benchmarks.measure import at_most, compared, in_turns, milliseconds, table, timed
from trajstore.torch import SliceDataset, SliceLoader

LENGTH = 100


def run(folder: Path) -> None:
    states = np.random.default_rng(0).normal(size=(1000, LENGTH, 4)).astype(np.float32)
    paths = [folder / "large", folder / "small"]
    for path, episodes in zip(paths, (1_000_000, 10_000), strict=True):
        store = trajstore.open(path, "x")
        store.extend({"state": states[i % 1000]} for i in range(episodes))
    rows = []
    for label, cache_bytes in (("cached", 4 << 30), ("no cache", 0)):
        stores = [trajstore.open(path, cache_bytes=cache_bytes) for path in paths]
        loaders = {one.path: SliceLoader(SliceDataset(one, 32), 256) for one in stores}
        for loader in loaders.values():
            loader.sample(4096)
        a, b = compared({name: loader.__iter__ for name, loader in loaders.items()})
        rows.append(
            [
                f"256x32 of 100 million steps, {label}",
                milliseconds(a),
                "Of 1 million",
                milliseconds(b),
                at_most(a / b, 2),
            ]
        )

    checkpoint = max((paths[0] / "log").glob("*.checkpoint.arrow"))
    contenders = {
        "ours": lambda: trajstore.open(paths[0]).num_steps,
        "arrow": lambda: pa.ipc.open_file(pa.OSFile(str(checkpoint))).read_all(),
    }
    a, b = in_turns({name: partial(timed, work) for name, work in contenders.items()}).values()
    rows.append(
        [
            "Opening a million episodes",
            milliseconds(a),
            "pyarrow reading the checkpoint",
            milliseconds(b),
            at_most(a / b, 2),
        ]
    )
    table("Scale, in milliseconds", ["work", "trajstore", "compared with", "", "ratio"], rows)
