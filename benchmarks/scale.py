"""Scale

The first rows have episodes of 100 steps of four floats. No file is kept open, so a batch pays for
opening each file that it touches. pyarrow only copies the log's checkpoint, where opening a store
also checks it and builds the index.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

import trajstore
from benchmarks import data
from benchmarks.measure import as_much, compared, in_turns, milliseconds, one_by_one, table, timed
from trajstore._format import manifest
from trajstore._write import compaction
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
            for _ in range(1500 if cache_bytes else 10):  # To fill the cache.
                loader.sample()
        a, b = compared({name: loader.__iter__ for name, loader in loaders.items()})
        rows.append(
            [
                f"256x32 of 100 million steps, {label}",
                milliseconds(a),
                "Of 1 million",
                milliseconds(b),
                as_much(a / b),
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
            as_much(a / b),
        ]
    )
    rows += [*many_segments(folder), running(paths[0]), following(folder)]
    table("Scale, in milliseconds", ["work", "trajstore", "compared with", "", "ratio"], rows)


def many_segments(folder: Path) -> Iterator[list[str]]:
    """The same Atari frames and Ant states, in 2,000 files and in 20."""
    for name, load, size, length in (("Atari", data.atari, 16, 64), ("Ant", data.ant, 256, 32)):
        columns = data.joined(load())
        steps = 200 if name == "Atari" else 100
        starts = np.arange(2000) * steps % (len(columns["reward"]) - steps)
        episodes = [{key: rows[at : at + steps] for key, rows in columns.items()} for at in starts]
        loaders = {}
        for files in (2000, 20):
            store = trajstore.open(folder / f"{name} {files}", "x", cache_bytes=32 << 20)
            with (
                mock.patch.object(compaction, "segments_due", return_value=[]),
                mock.patch.object(manifest, "TARGET_BYTES", 1 << 30),
            ):
                for first in range(0, 2000, 2000 // files):
                    store.extend(episodes[first : first + 2000 // files])
            loaders[str(files)] = loader = SliceLoader(SliceDataset(store, length), size)
            for _ in range(1500):
                loader.sample()
        sustained = compared({files: loader.__iter__ for files, loader in loaders.items()})
        single = in_turns({files: one_by_one(x.sample) for files, x in loaders.items()}).values()
        for way, (many, few) in (("sustained", sustained), ("one call", single)):
            label = f"{name} {size}x{length} of 2,000 segments, {way}"
            yield [label, milliseconds(many), "Of 20", milliseconds(few), as_much(many / few)]


def running(path: Path) -> list[str]:
    """Opening replays the commits since the last checkpoint."""
    copy = trajstore.open(path).copy(path.with_name("running")).path
    with trajstore.open(copy, "a") as store, store.writer(4) as writer:
        store._source.log.write_checkpoint(store._source.log.state)
        for _ in range(30):
            writer.add({"state": np.zeros((4, 4), np.float32)}, done=np.zeros(4, bool))
            writer.flush()
    loads = {str(x): partial(timed, partial(trajstore.open, x)) for x in (copy, path)}
    after, before = in_turns(loads).values()
    label = "Opening after 30 commits to running episodes"
    return [label, milliseconds(after), "Before", milliseconds(before), as_much(after / before)]


def following(folder: Path) -> list[str]:
    def episodes(count: int) -> list[trajstore.Episode]:
        attrs = ({"seed": seed, "task": f"task {seed % 7}"} for seed in range(count))
        return [trajstore.Episode({"state": [0.0]}, None, some) for some in attrs]

    def filtered() -> trajstore.View:
        return store.filter(lambda table: table.task == "task 1")

    def after_commit() -> float:
        store.extend(episodes(1))
        return timed(view.refresh)

    store = trajstore.open(folder / "attributes", "x")
    store.extend(episodes(100_000))
    view = filtered()
    again, first = in_turns({"again": after_commit, "first": partial(timed, filtered)}).values()
    label = "Refreshing a filter of 100,000 episodes"
    return [
        label,
        milliseconds(again),
        "Filtering anew",
        milliseconds(first),
        as_much(again / first),
    ]
