"""Absurd numbers get the right result or a refusal by name, and allocate nothing on the way."""

import sys
import tracemalloc
from contextlib import contextmanager
from itertools import count, islice

import numpy as np
import pytest
from torchrl.data import SamplerWithoutReplacement

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same, filled
from trajstore.torch import (
    Mixture,
    PrioritizedSampler,
    ReplayBuffer,
    SliceDataset,
    SliceLoader,
    SliceSampler,
    SliceStream,
)
from trajstore.torchrl import replay_buffer

HUGE = [10**12, 2**63 - 1, np.uint64(2**64 - 1), 10**30]


@contextmanager
def refused(message, most_bytes=1 << 20):
    tracemalloc.start()
    try:
        with pytest.raises(trajstore.Error, match=message):
            yield
        assert tracemalloc.get_traced_memory()[1] < most_bytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def two(path):
    return filled(path, [6, 9])


@pytest.fixture
def episodes(tmp_path):
    sources.toy_rlds(tmp_path / "toy")
    return trajstore.stream(tmp_path / "toy")


@pytest.mark.parametrize("huge", HUGE)
def test_a_huge_length_pad_or_world_size_is_refused(two, huge):
    with refused("length must be at most 10,000,000"):
        SliceDataset(two, huge)
    with refused("pad must"):
        SliceDataset(two, 3, pad=(0, huge))
    with refused("pad may have at most 2 values"):
        SliceDataset(two, 3, pad=range(huge))
    with refused("world_size must be at most"):
        SliceSampler(SliceDataset(two, 3), 2, rank=0, world_size=huge)


@pytest.mark.parametrize("length", [10**6, 10**7])
def test_huge_padding_is_refused_by_every_class(two, episodes, length):
    def stream(_, length, **options):
        return SliceStream(episodes, length, 2, **options)

    for make in (SliceDataset, trajstore.numpy.SliceDataset, ReplayBuffer, stream):
        for pad in ((0, length - 1), (length // 2, length // 2)):
            with refused("pad must be at most 100,000"):
                make(two, length, pad=pad)
        with refused("offsets of 'action' may have at most"):
            make(two, 2, offsets={"action": range(length)})


def test_a_length_that_no_episode_has_allocates_nothing(two):
    with refused("no slices of length 10000000"):
        SliceDataset(two, 10_000_000)


@pytest.mark.parametrize("offset", [2**48 + 1, 2**63 - 1, -(2**63), 2**64 - 1, -(10**30)])
def test_an_offset_beyond_any_episode_is_refused(two, offset):
    with refused("the offsets of 'action' must"):
        SliceDataset(two, 3, offsets={"action": [0, offset]})


def test_the_farthest_offsets_give_the_ends(two):
    batch = SliceDataset(two, 3, offsets={"obs": [-(2**48), 2**48]}, next="obs").read([0], [2])
    assert batch["next"]["obs"]["state"][0, :, 0].tolist() == [0, 6]
    assert not batch["_masks"]["obs"]["state"].any()


@pytest.mark.parametrize("offsets", [range(10**12), range(10**30), count()])
def test_too_many_offsets_are_refused(two, offsets):
    with refused("offsets of 'action' may have at most 100,003", most_bytes=50 << 20):
        SliceDataset(two, 3, offsets={"action": offsets})


@pytest.mark.parametrize("stride", HUGE)
def test_a_huge_stride_gives_each_episodes_first_slice(two, stride):
    [batch] = SliceLoader(SliceDataset(two, 3, stride=stride, pad=(1, 0)), 9, order="sequential")
    assert batch["_start"].tolist() == [-1, -1]


def test_a_huge_stride_finds_no_slice_where_the_first_steps_are_gone(tmp_path):
    store = trajstore.open(tmp_path / "ring", "x", capacity=4)
    with store.writer() as writer:
        writer.extend({"x": np.arange(10)}, done=np.zeros(10, bool))
    assert store.refresh()[0].start
    assert len(SliceDataset(store, 50, stride=sys.maxsize)) == 0


@pytest.mark.parametrize("number", [2**63 - 1, -(2**63), 2**64 - 1, np.uint64(2**64 - 1), 10**30])
def test_addresses_at_and_beyond_the_ends_of_int64_do_not_wrap(two, number):
    dataset = SliceDataset(two, 3)
    with refused(f"starts must fit|a slice at {number} misses"):
        dataset.read([0, 0], [1, number])
    with refused(f"starts must fit|a slice at {number} misses"):
        dataset.read([0], np.array([number]) if abs(int(number)) < 2**64 else number)
    with refused(f"episode_ids must fit|no episode {number}"):
        dataset.read([number], [0])
    with pytest.raises(IndexError, match=f"indices must fit|no slice {number}"):
        dataset[number]


def test_integers_of_mixed_types_keep_their_values(two):
    dataset = SliceDataset(two, 3)
    assert_same(dataset.read(np.uint64([1, 0]), [np.uint64(4), -1]), dataset.read([1, 0], [4, -1]))
    with refused("ids may have at most"):
        two.filter(ids=range(10**12))


@pytest.mark.parametrize("size", HUGE)
def test_a_huge_batch_is_refused_or_is_the_whole_epoch(two, size):
    dataset = SliceDataset(two, 3)
    for whole in (dataset, Mixture([dataset, dataset])):
        for make in (SliceLoader, SliceSampler, PrioritizedSampler):
            with refused("do not fit.*batch_size"):
                make(whole, size)
        with refused("do not fit.*batch_size"):
            SliceLoader(whole, 2).sample(size)
        first, second = SliceLoader(whole, size, order="shuffled", num_batches=2, follow=True)
        assert len(first["action"]) == len(second["action"]) == len(whole)


def test_what_cannot_fit_in_memory_is_refused_before_it_is_allocated(store, monkeypatch):
    monkeypatch.setattr("trajstore._train.batch.memory_limit", lambda: 100 << 20)
    store.append({"frame": np.zeros((3, 1000, 1000), np.uint8)})
    dataset = SliceDataset(store, 2)
    assert len(SliceLoader(dataset, 40).sample()["frame"]) == 40
    with refused("60 slices .* do not fit"):
        dataset.read([0] * 60, [0] * 60)
    with refused("60 slices .* do not fit"):
        dataset.__getitems__([0] * 60)
    with refused("do not fit"):
        SliceDataset(store, 500, pad=(0, 499))[0]
    store.extend({"frame": np.zeros((1, 1000, 1000), np.uint8)} for _ in range(30))
    padded = SliceDataset(store, 10**5, pad=(10**5 - 1,) * 2, offsets={"frame": [0]})
    with refused("For priorities"):
        PrioritizedSampler(padded, 1)


@pytest.mark.parametrize("number", HUGE)
def test_a_huge_num_batches_just_goes_on(two, episodes, number):
    loader = SliceLoader(SliceDataset(two, 3), 2, order="shuffled", num_batches=number)
    for batches in (loader, SliceStream(episodes, 2, 2, num_batches=number)):
        assert len(list(islice(batches, 20))) == 20
    if int(number) > sys.maxsize:
        with refused("num_batches must be at most"):
            len(loader)
    else:
        assert len(loader) == number


def test_a_stream_takes_huge_batches_and_worlds(episodes):
    [whole] = SliceStream(episodes, 2, 10**30)
    assert len(whole["_start"]) == sum(episode.length - 1 for episode in episodes)
    with refused("do not fit.*batch_size"):
        SliceStream(episodes, 2, 10**12, num_batches=1)
    [batch] = SliceStream(episodes, 2, 10**6, rank=1, world_size=2**31)
    assert set(batch["_episode"].tolist()) == {1}


def test_a_stream_takes_iterators_of_offsets(episodes):
    batch = next(iter(SliceStream(episodes, 1, 4, offsets={"action": iter([0, 1, 2])})))
    assert batch["action"].shape[:2] == (4, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchrl_buffer_refuses_a_huge_batch(two):
    buffer = replay_buffer(two)
    for size in HUGE:
        with refused("do not fit.*batch_size"):
            buffer.sample(size)
    with refused("do not fit.*batch_size"):
        next(iter(replay_buffer(two, batch_size=10**12)))
    assert len(replay_buffer(two, sampler=SamplerWithoutReplacement()).sample(10**12)) == 15
