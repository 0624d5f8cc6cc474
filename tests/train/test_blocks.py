"""The order "blocks"."""

import gc
import os
import threading
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from tests.columns.frames import drawn
from tests.episodes import assert_same, code, episode, filled, segment_files, wait_until
from trajstore._read.source import Source
from trajstore.torch import EpisodeDataset, Mixture, SliceDataset, SliceLoader, SliceSampler

LENGTHS = [40, 3, 1, 120, 17, 64, 9, 200, 2, 33]
SMALL = {"order": "blocks", "window_bytes": 60_000}


@pytest.fixture(scope="module")
def shared_store(tmp_path_factory):
    store = filled(tmp_path_factory.mktemp("blocks") / "a.traj", LENGTHS, cache_bytes=0)
    store.trim({3: (5, 110)})
    store.append(episode(len(LENGTHS), 25, complete=False))
    return store


@pytest.fixture
def long_store(path):
    store = trajstore.open(path, "x", cache_bytes=0)
    store.extend({"x": code(tag, range(500))[:, None].repeat(16, 1)} for tag in range(100))
    return store


@pytest.fixture
def steps_read(monkeypatch, tmp_path):
    """Counts the steps that this process and its forked workers gather from the files."""
    file, gather = tmp_path / "steps", Source.gather
    file.touch()

    def spy(self, state, ids, steps, outs, **options):
        with file.open("a") as log:
            print(sum(some.size for some in steps), file=log)
        gather(self, state, ids, steps, outs, **options)

    monkeypatch.setattr(Source, "gather", spy)
    return lambda: sum(map(int, file.read_text().split()))


def addresses(batches):
    keys = ("_episode", "_start")
    return [pair for x in batches for pair in zip(*(x[key].tolist() for key in keys), strict=True)]


def all_addresses(dataset):
    return addresses(SliceLoader(dataset, 512, order="sequential"))


@settings(max_examples=25)
@given(data=st.data())
def test_ranks_share_each_slice_once_and_with_the_right_values(shared_store, data):
    length = data.draw(st.integers(1, 6))
    offsets = st.lists(st.integers(-30, 30), min_size=1, max_size=4)
    dataset = SliceDataset(
        shared_store,
        length,
        pad=data.draw(st.tuples(*[st.integers(0, length - 1)] * 2)),
        stride=data.draw(st.sampled_from([1, 1, 2, 7])),
        next=data.draw(st.sampled_from([(), ["obs"], ["obs/state"]])),
        offsets=data.draw(
            st.dictionaries(st.sampled_from(["obs/state", "action", "note"]), offsets)
        ),
        attrs=["tag"],
    )
    size, ranks = data.draw(st.sampled_from([3, 16, 100])), data.draw(st.integers(1, 3))
    options = {"order": "blocks", "window_bytes": data.draw(st.sampled_from([1, 4e4, 2e5, 1e9]))}
    seen, counts = Counter(), set()
    for rank in range(ranks):
        loader = SliceLoader(dataset, size, **options, rank=rank, world_size=ranks)
        batches = list(loader)
        counts |= {len(batches), len(loader)}
        for batch in batches:
            assert_same(batch, dataset.read(batch["_episode"], batch["_start"]))
        seen.update(addresses(batches))
    assert len(counts) == 1
    assert sorted(seen) == all_addresses(dataset)
    assert seen.total() - len(seen) < ranks


def test_the_order_follows_from_the_seed_and_the_epoch(shared_store, monkeypatch):
    dataset = SliceDataset(shared_store, 3)
    loader = SliceLoader(dataset, 8, **SMALL)
    first, second = addresses(loader), addresses(loader)
    assert first != second != addresses(SliceLoader(dataset, 8, **SMALL, seed=1))
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)
    assert addresses(SliceLoader(dataset, 8, **SMALL)) == first
    laps = addresses(SliceLoader(dataset, 8, **SMALL, num_batches=2 * len(loader)))
    assert laps[: len(first)] == first != laps[len(first) :]
    assert sorted(laps[len(first) :]) == sorted(first)


@pytest.mark.parametrize("done", [1, 9, 30, 57])
def test_a_run_resumes_exactly(shared_store, done):
    dataset = SliceDataset(shared_store, 3)
    whole, broken, resumed = (SliceLoader(dataset, 8, **SMALL) for _ in range(3))
    before = addresses(islice(broken, done))
    resumed.load_state_dict(broken.state_dict())
    assert before + addresses(resumed) + addresses(resumed) == addresses(whole) + addresses(whole)


def test_a_state_is_refused_where_the_blocks_would_differ(shared_store):
    state = SliceLoader(SliceDataset(shared_store, 3), 8, **SMALL).state_dict()
    with pytest.raises(trajstore.ArgumentError, match="window_bytes=60000"):
        SliceLoader(SliceDataset(shared_store, 3), 8, order="blocks").load_state_dict(state)
    with pytest.raises(trajstore.ArgumentError, match="another order"):
        SliceLoader(SliceDataset(shared_store.drop("obs"), 3), 8, **SMALL).load_state_dict(state)
    with pytest.raises(trajstore.ArgumentError, match="is for order='blocks'"):
        SliceLoader(SliceDataset(shared_store, 3), 8, window_bytes=1 << 20)


def test_a_mixture_keeps_its_shares(shared_store, tmp_path):
    other = filled(tmp_path / "other.traj", [30, 11])
    mixture = Mixture([SliceDataset(shared_store, 4), SliceDataset(other, 4)], [0.7, 0.3])

    def triples(batches):
        sources = [source for batch in batches for source in batch["_source"].tolist()]
        return Counter(zip(sources, addresses(batches), strict=True))

    batches = list(SliceLoader(mixture, 16, **SMALL))
    assert triples(batches) == triples(list(SliceLoader(mixture, 16, order="shuffled")))
    for batch in batches:
        assert_same(batch, mixture.read(batch["_episode"], batch["_start"], batch["_source"]))


def test_whole_episodes_are_shuffled(shared_store):
    dataset = EpisodeDataset(shared_store)
    blocks, shuffled = (SliceLoader(dataset, 4, order=order) for order in ("blocks", "shuffled"))
    assert addresses(blocks) == addresses(shuffled)


def test_resized_video_has_the_same_pixels(path):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video()}, cache_bytes=0)
    store.extend({"camera": drawn(tag, range(45))} for tag in range(3))
    dataset = SliceDataset(store.resized({"camera": (10, 20)}), 1, offsets={"camera": [-9, 0]})
    for batch in SliceLoader(dataset, 4, **SMALL):
        assert_same(batch, dataset.read(batch["_episode"], batch["_start"]))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_step_is_decoded_about_once(long_store, steps_read, workers):
    dataset = SliceDataset(long_store, 8)
    sampler = SliceSampler(dataset, 64, order="blocks", window_bytes=4 << 20)
    start = {"multiprocessing_context": "fork"} if workers else {}
    for batch in DataLoader(
        dataset, sampler=sampler, batch_size=None, num_workers=workers, **start
    ):
        steps = batch["_start"][:, None].numpy() + np.arange(8)
        assert (batch["x"][..., -1].numpy() == code(batch["_episode"][:, None], steps)).all()
    assert long_store.num_steps <= steps_read() < 1.3 * long_store.num_steps


def test_sparse_offsets_read_no_more_than_a_shuffle(long_store, steps_read):
    dataset = SliceDataset(long_store, 1, offsets={"x": [-300, 0, 150]}, stride=20)
    assert len(addresses(SliceLoader(dataset, 16, **SMALL))) == len(dataset)
    assert steps_read() <= 3 * len(dataset)


def test_batches_mix_many_episodes(long_store):
    dataset = SliceDataset(long_store, 8)

    def distinct(**options):
        return np.mean([len(x["_episode"].unique()) for x in SliceLoader(dataset, 16, **options)])

    assert distinct(order="blocks", window_bytes=1 << 20) > 0.85 * distinct(order="shuffled")


def test_a_server_gets_few_requests(web, long_store, path):
    dataset = SliceDataset(trajstore.open(f"{web.url}/{path.name}", cache_bytes=0), 8)
    batches = sum(1 for _ in SliceLoader(dataset, 64, order="blocks", window_bytes=4 << 20))
    assert len(web.sent) < 2 * batches


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_loaders_batches(shared_store, start):
    dataset = SliceDataset(shared_store, 3, next=["obs"], pad=(1, 2))
    sampler, loader = SliceSampler(dataset, 8, **SMALL), SliceLoader(dataset, 8, **SMALL)
    options = {"num_workers": 2, "multiprocessing_context": start, "persistent_workers": True}
    workers = DataLoader(dataset, sampler=sampler, batch_size=None, **options)
    for _ in range(2):
        assert_same(list(workers), list(loader))


def test_no_thread_or_file_outlives_a_loop(long_store):
    dataset = SliceDataset(long_store, 8)
    threads, files = threading.active_count(), len(os.listdir("/proc/self/fd"))
    for _ in zip(range(40), SliceLoader(dataset, 64, **SMALL), strict=False):
        pass
    assert threading.active_count() == threads
    assert len(os.listdir("/proc/self/fd")) == files


@pytest.mark.parametrize("options", [SMALL, {}])
def test_an_epoch_can_be_collected_while_a_thread_starts(long_store, monkeypatch, options):
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)
    monkeypatch.setattr("trajstore._system._THREAD_END_SECONDS", 0.2)
    threads = threading.active_count()
    cycle = [iter(SliceLoader(SliceDataset(long_store, 8), 64, **options))]
    cycle.append(cycle)
    assert len(list(zip(range(10), cycle[0], strict=False))) == 10
    # Before Python 3.13, a thread that starts holds this lock, and `join` takes it.
    with getattr(threading, "_shutdown_locks_lock", threading.Lock()):
        del cycle
        gc.collect()
    wait_until(lambda: threading.active_count() <= threads)


def test_damage_is_named_by_the_batch_that_meets_it(path):
    store = filled(path, [50, 50, 50], cache_bytes=0)
    Path(segment_files(path)[1]).write_bytes(b"")
    with pytest.raises(trajstore.CorruptionError, match="episode 1"):
        list(SliceLoader(SliceDataset(store, 2), 4, **SMALL))


def test_a_loader_that_follows_replaces_deleted_slices(path):
    store = filled(path, [150] * 6, cache_bytes=0)
    dataset = SliceDataset(store.select("action", "obs"), 2)
    for number, batch in enumerate(SliceLoader(dataset, 8, **SMALL, follow=True)):
        if number == 5:
            store.delete([1, 4])
            store.compact()
            store.vacuum()
        assert (batch["action"][:, 0].numpy() == code(batch["_episode"], batch["_start"])).all()
    assert number == -(-6 * 149 // 8) - 1


@pytest.mark.parametrize("members", [1, 2])
def test_a_rank_decodes_about_its_own_share(long_store, steps_read, members):
    dataset = Mixture([SliceDataset(long_store, 8)] * members)
    loader = SliceLoader(dataset, 16, order="blocks", window_bytes=1 << 20, rank=1, world_size=4)
    most = 1.3 if members == 1 else 1.5  # In a mixture, the runs are shorter.
    assert len(addresses(loader)) < steps_read() < most * members * long_store.num_steps / 4
