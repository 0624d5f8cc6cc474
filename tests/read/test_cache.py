"""How the decoded cache fills, and what it lets go of."""

import os
import sys
import tracemalloc

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import code, segment_files
from trajstore._read import cache
from trajstore.torch import SliceDataset, SliceLoader


def test_no_batch_waits_for_the_cache_and_it_still_fills(path, monkeypatch, ranges_read):
    monkeypatch.setattr(cache, "FILL_BYTES", 200_000)
    store = trajstore.open(path, "x", encodings={"frame": None})
    for tag in range(3):
        frames = code(tag, range(101))[:, None].repeat(5_000, axis=1)  # 40 kB a step.
        store.append({"frame": frames[:-1]}, {"frame": frames[-1]})
    loader, sizes = SliceLoader(SliceDataset(store, 1, next="frame"), 2), []
    for _ in range(150):
        ranges_read.clear()
        batch = loader.sample()
        sizes.append(sum(size for _, _, size in ranges_read))
        expected = code(batch["_episode"], batch["_start"] + 1)
        assert (batch["next"]["frame"].numpy() == expected[:, None, None]).all()
    assert max(sizes) < 2_000_000  # A file has 4 MB.
    assert sizes[-20:] == [0] * 20


def test_what_was_read_of_evicted_files_is_forgotten(path, no_sync):
    store = trajstore.open(path, "x", capacity=40)
    store.append({"note": ["a"] * 10})
    loader = SliceLoader(SliceDataset(trajstore.open(path), 1), 64, follow=True)
    tracemalloc.start()
    try:
        for number in range(100):
            store.append({"note": [f"{number} {step:20000}" for step in range(10)]})
            assert len(np.unique(loader.sample()["_episode"])) <= 4
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 5_000_000  # All that was read would be 20 MB.


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares the cache")
@pytest.mark.parametrize("lacking", ["os.memfd_create", "fcntl.F_OFD_SETLKW"])
def test_workers_share_the_cache_in_a_python_built_for_old_systems(path, monkeypatch, lacking):
    monkeypatch.delattr(lacking, raising=False)
    store = trajstore.open(path, "x")
    store.append({"x": np.arange(40)})
    loader = DataLoader(SliceDataset(store, 1), 40, num_workers=1, multiprocessing_context="fork")
    [first] = loader
    os.remove(*segment_files(path))  # The next worker has only what the first one decoded.
    [second] = loader
    assert first["x"].flatten().tolist() == second["x"].flatten().tolist() == [*range(40)]
