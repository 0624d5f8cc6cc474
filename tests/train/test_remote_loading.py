"""`SliceLoader` on a store at a server, where it fetches many batches ahead."""

import threading
import time
from itertools import islice, repeat

import numpy as np
import pytest

import trajstore
from tests.episodes import assert_same
from trajstore._columns import images
from trajstore._storage.remote import RemoteStorage
from trajstore._system import THREADS
from trajstore.numpy import EpisodeDataset, Mixture, SliceDataset, SliceLoader


@pytest.fixture
def local(path):
    frames = np.random.default_rng(0).integers(256, size=(40, 6, 8, 8, 3), dtype=np.uint8)
    store = trajstore.open(path, "x", encodings={"frame": trajstore.Png()})
    store.extend({"frame": x, "step": 6 * tag + np.arange(6)} for tag, x in enumerate(frames))
    return trajstore.open(path, cache_bytes=0)


@pytest.fixture
def remote(local, path, web, monkeypatch):
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)
    return trajstore.open(f"{web.url}/{path.name}", cache_bytes=0)


def loader_threads():
    return [x for x in threading.enumerate() if x.name.startswith("trajstore-loader")]


def test_batches_are_those_of_a_disk_and_resume_exactly(local, remote):
    expected = list(SliceLoader(SliceDataset(local, 2), 4, order="shuffled"))
    loader, resumed = (SliceLoader(SliceDataset(remote, 2), 4, order="shuffled") for _ in range(2))
    batches = list(islice(loader, 20))
    assert not loader_threads()
    resumed.load_state_dict(loader.state_dict())
    for batch, wanted in zip([*batches, *resumed], expected, strict=True):
        assert_same(batch, wanted)


def test_sixteen_batches_wait_for_replies_at_once(remote, monkeypatch):
    batches = iter(SliceLoader(SliceDataset(remote.select("step"), 2), 4, num_batches=17))
    next(batches)
    all_wait, read_ranges = threading.Barrier(16, timeout=20), RemoteStorage.read_ranges

    def read_together(storage, ranges):
        all_wait.wait()
        return read_ranges(storage, ranges)

    monkeypatch.setattr(RemoteStorage, "read_ranges", read_together)
    assert len(list(batches)) == 16


@pytest.mark.parametrize("is_mixed", [False, True])
def test_no_more_threads_decode_than_there_are_cores(local, remote, monkeypatch, is_mixed):
    decoding, counts, decode = set(), [], images.decode

    def slow_decode(*arguments):
        decoding.add(threading.get_ident())
        counts.append(len(decoding))
        time.sleep(0.002)
        decode(*arguments)
        decoding.remove(threading.get_ident())

    monkeypatch.setattr(images, "decode", slow_decode)
    dataset = SliceDataset(remote, 2)
    dataset = Mixture([dataset, SliceDataset(local, 2)]) if is_mixed else dataset
    assert len(list(SliceLoader(dataset, 4, num_batches=40))) == 40
    assert 1 <= max(counts) <= THREADS


@pytest.mark.parametrize("make", [lambda store: SliceDataset(store, 6), EpisodeDataset])
def test_large_batches_are_fetched_fewer_ahead(remote, monkeypatch, make):
    batch_bytes = 4 * 6 * 8 * 8 * 3
    monkeypatch.setattr("trajstore._train.loader._MAX_BYTES_AHEAD", 4 * batch_bytes)
    dataset, gathered = make(remote), []
    gather = dataset._gather_batches
    monkeypatch.setattr(dataset, "_gather_batches", lambda *x: gathered.append(x) or gather(*x))
    for delivered, _ in enumerate(SliceLoader(dataset, 4, order="random", num_batches=30), 1):
        assert len(gathered) - delivered <= max(4, THREADS + 1)


def test_a_failing_server_ends_the_loop_and_loses_no_batch(local, remote, web):
    expected = list(SliceLoader(SliceDataset(local, 2), 4, order="shuffled"))
    loader, batches = SliceLoader(SliceDataset(remote, 2), 4, order="shuffled"), []
    iterator = iter(loader)
    batches += islice(iterator, 5)
    web.faults = repeat(500)
    with pytest.raises(OSError, match="could not reach"):
        batches.extend(iterator)
    assert not loader_threads()
    web.faults = iter(())
    loader.load_state_dict(loader.state_dict())
    for batch, wanted in zip([*batches, *loader], expected, strict=True):
        assert_same(batch, wanted)
