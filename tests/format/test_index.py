"""What a commit costs in a store of many episodes, and what their attributes take."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import trajstore
from trajstore._format import attributes, state

pytestmark = pytest.mark.usefixtures("no_sync")


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("capacity", [None, 40_000])
def test_commits_to_running_episodes_and_their_replay_copy_no_index(path, monkeypatch, capacity):
    """One column of the index would be 320 kB, and it has fifteen."""
    store = trajstore.open(path, "x", capacity=capacity)
    with store.writer(4) as early, store.writer() as bulk:

        def flush(times):
            for step in range(times):
                early.add({"x": np.arange(4)}, done=np.arange(4) == step % 7 + 1)
                early.flush()

        flush(1)
        bulk.extend({"x": np.arange(40_000)}, done=np.ones(40_000, bool))
        bulk.flush()
        monkeypatch.setattr(state, "CHECKPOINT_EVERY", 1000)
        flush(20)  # The index makes room to grow, once.
        log = trajstore.open(path)._source.log
        flush(20)
        log.refresh()
        assert peak_bytes(lambda: flush(40)) < 1_000_000
        assert peak_bytes(log.refresh) < 1_000_000
    assert trajstore.open(path).to_pandas().equals(store.to_pandas())
    assert store.num_steps == (capacity or 40_000 + 4 * 81)


def test_attributes_are_not_copied_as_a_store_opens(path, monkeypatch):
    monkeypatch.setattr(attributes, "_RUN_BYTES", 50_000)
    store = trajstore.open(path, "x")
    for _ in range(2):
        for _ in range(8):
            store.extend([trajstore.Episode({"x": [0]}, None, {"text": "a" * 10_000})] * 10)
        before = pa.total_allocated_bytes()
        opened = trajstore.open(path)
        assert pa.total_allocated_bytes() - before < 50_000
        assert opened.episodes().text.str.len().eq(10_000).all()
        store._source.log.write_checkpoint(store._source.log.state)


def test_evicted_episodes_take_their_attributes_along(path, monkeypatch):
    monkeypatch.setattr(attributes, "_RUN_BYTES", 5_000)
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 7)
    store = trajstore.open(path, "x", capacity=20)
    for number in range(150):
        store.append({"x": [0]}, attrs={"text": f"{number:1000}"} if number % 3 else None)
    for handle in (store, trajstore.open(path)):
        runs = handle._source.log.state.attrs.runs
        assert sum(run.texts.nbytes for run in runs) < 30_000
        expected = [number if number % 3 else -1 for number in range(130, 150)]
        assert [int(stored.attrs.get("text", -1)) for stored in handle] == expected
