"""Whole episodes

The episodes have 10 to 2,000 steps of 72 bytes. Their lengths are uniform ("even"), or uniform in
their logarithm ("mostly short"). In the second table the loader's columns are cached, and the loop
reads `view[id]` for each row and joins the results.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import trajstore
from benchmarks.measure import compared, faster, milliseconds, table
from trajstore.numpy import EpisodeDataset, SliceDataset, SliceLoader

SHORTEST, LONGEST = 10, 2000
BATCH, BATCH_STEPS = 32, 16_384
SLICES, LENGTH = 256, 16


def run(folder: Path) -> None:
    generator = np.random.default_rng(0)
    log_range = np.log(SHORTEST), np.log(LONGEST)
    lengths = {
        "even": generator.integers(SHORTEST, LONGEST + 1, 4000),
        "mostly short": np.exp(generator.uniform(*log_range, 4000)).round().astype(int),
    }
    stores = {name: trajstore.open(folder / name, "x") for name in lengths}
    for name, store in stores.items():
        store.extend(
            {"state": generator.random((length, 16), np.float32), "action": np.arange(length)}
            for length in lengths[name]
        )
    padding(stores)
    speed(stores["mostly short"])


def padding(stores: dict[str, trajstore.Store]) -> None:
    views = {
        f"{count:,} {name}": store.filter(ids=range(count)).select("action")
        for name, store in stores.items()
        for count in (4000, 400)
    }
    ways: dict[str, dict[str, Any]] = {
        f"{BATCH} at random": {"batch_size": BATCH},
        f"{BATCH} of like length": {"batch_size": BATCH, "group_by_length": True},
        f"{BATCH_STEPS:,} steps of like length": {
            "batch_steps": BATCH_STEPS,
            "group_by_length": True,
        },
    }
    rows = [
        [way, *(f"{padded_share(view, options):.1%}" for view in views.values())]
        for way, options in ways.items()
    ]
    table("Padding in an epoch", ["a batch is", *views], rows)


def padded_share(view: trajstore.View, options: dict[str, Any]) -> float:
    batches = list(SliceLoader(EpisodeDataset(view), order="shuffled", **options))
    seen = np.concatenate([batch["_episode"] for batch in batches])
    assert np.array_equal(np.sort(seen), view.episode_ids)
    return 1 - view.num_steps / sum(batch["_mask"].size for batch in batches)


def speed(store: trajstore.Store) -> None:
    generator = np.random.default_rng(1)
    long_enough = store.filter(lambda episodes: episodes.length >= LENGTH).episode_ids

    def own_slices() -> Iterator[Any]:
        while True:
            episodes = [store[number] for number in generator.choice(long_enough, SLICES)]
            starts = [generator.integers(one.length - LENGTH + 1) for one in episodes]
            parts = [one.read(at, at + LENGTH) for one, at in zip(episodes, starts, strict=True)]
            yield {name: np.stack([part[name] for part in parts]) for name in store.schema}

    def own_episodes(packed: bool) -> Iterator[Any]:
        join = np.concatenate if packed else zero_padded
        while True:
            parts = [store[number].read() for number in generator.choice(len(store), BATCH)]
            yield {name: join([part[name] for part in parts]) for name in store.schema}

    work = {
        f"Slices, {SLICES}x{LENGTH}": (SliceDataset(store, LENGTH), SLICES, own_slices),
        f"{BATCH} episodes, padded": (EpisodeDataset(store), BATCH, lambda: own_episodes(False)),
        f"{BATCH} episodes, packed": (
            EpisodeDataset(store, packed=True),
            BATCH,
            lambda: own_episodes(True),
        ),
    }
    rows = []
    for label, (dataset, size, own) in work.items():
        ours, theirs = compared({"loader": SliceLoader(dataset, size).__iter__, "loop": own})
        rows.append([label, milliseconds(ours), milliseconds(theirs), faster(theirs / ours)])
    table("NumPy batches, in ms", ["batch", "`SliceLoader`", "a loop over episodes", "ratio"], rows)


def zero_padded(arrays: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch
