import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import assert_same
from trajstore.torch import Mixture, PrioritizedSampler, SliceDataset, SliceLoader, SliceSampler


def rename(batch):
    batch["x"] = batch.pop("state").long()
    return batch


@pytest.fixture
def members(tmp_path):
    """10 slices of values under 100, and 90 from 1,000 on."""
    small, large = (trajstore.open(tmp_path / name, "x") for name in "ab")
    small.append({"x": np.arange(11), "task": ["a"] * 11})
    large.extend({"state": 1000.0 * n + np.arange(31), "task": ["b"] * 31} for n in (1, 2, 3))
    return [SliceDataset(small, 2), SliceDataset(large, 2, transform=rename)]


def check(batch):
    source = batch["_source"]
    assert torch.equal(batch["x"][:, 0], source * 1000 * (batch["_episode"] + 1) + batch["_start"])
    assert batch["task"] == [["ab"[index]] * 2 for index in source]
    return source.float().mean()


@pytest.mark.parametrize(
    ("weights", "order", "share"),
    [
        (None, "random", 0.9),
        (None, "random_episode", 0.75),
        ([7, 3], "random", 0.3),
        ([0, 1], "random", 1),
    ],
)
def test_members_are_drawn_by_weight(members, weights, order, share):
    batch = SliceLoader(Mixture(members, weights), 1, order=order).sample(10_000)
    assert check(batch) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("weights", "size", "share"), [(None, 100, 0.9), ([0.6, 0.4], 225, 0.4)])
def test_an_epoch_holds_every_slice_and_keeps_the_shares(members, weights, size, share):
    mixture = Mixture(members, weights)
    for [batch] in (
        DataLoader(mixture, 999, shuffle=True),
        SliceLoader(mixture, 999, order="shuffled"),
    ):
        assert (len(batch["x"]), len(batch["x"][:, 0].unique())) == (size, 100)
        assert check(batch) == pytest.approx(share)
    assert (mixture[0]["_source"], mixture[-1]["_source"], len(mixture)) == (0, 1, size)


def test_workers_and_read_give_the_same_batches(members):
    mixture = Mixture(members, [1, 1])
    workers = {"num_workers": 1, "multiprocessing_context": "forkserver"}
    sampler = SliceSampler(mixture, 3, num_batches=8)
    batches = list(DataLoader(mixture, sampler=sampler, batch_size=None, **workers))
    assert_same(batches, list(SliceLoader(mixture, 3, num_batches=8)))
    for batch in batches:
        assert_same(mixture.read(batch["_episode"], batch["_start"], batch["_source"]), batch)


def test_a_mixture_follows_its_stores(members, tmp_path):
    loader = SliceLoader(Mixture(members, [1, 1]), 200, follow=True)
    trajstore.open(tmp_path / "a", "a").append({"x": [0, 1], "task": ["a"] * 2})
    batch = loader.sample()
    assert set(batch["_episode"][batch["_source"] == 0].tolist()) == {0, 1}


def test_priorities_act_within_the_members_shares(members):
    mixture = Mixture(members, [1, 1])
    sampler = PrioritizedSampler(mixture, 4000, alpha=1, beta=1)
    with pytest.raises(ValueError, match="sources="):
        sampler.update([0], [3], [11])
    sampler.update([0], [3], [11], sources=[0])
    batch = SliceLoader(mixture, sampler=sampler).sample()
    is_favoured = batch["x"][:, 0] == 3
    assert check(batch) == pytest.approx(0.5, abs=0.03)
    assert is_favoured.float().mean() == pytest.approx(0.5 * 11 / 20, abs=0.03)
    weight = batch["_weight"] / batch["_weight"].sum()
    assert weight[is_favoured].sum() == pytest.approx(0.5 / 10, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 2}, "'x'.*missing in member 1"),
        (
            {"length": 3, "transform": rename},
            r"'x'.*int64\[2\] in member 0; int64\[3\] in member 1",
        ),
        ({"length": 2, "transform": lambda b: {**b, "x": b["state"]}}, "'x'.*float64"),
    ],
)
def test_members_that_disagree_are_refused_by_column(members, tmp_path, options, message):
    with pytest.raises(trajstore.SchemaError, match=message):
        Mixture([members[0], SliceDataset(trajstore.open(tmp_path / "b"), **options)])


@pytest.mark.parametrize("weights", [[1], [1, 2, 3], [1, -1], [0, 0], [1, np.nan], "ab"])
def test_weights_that_do_not_match_are_refused(members, weights):
    with pytest.raises(ValueError, match="weights must be"):
        Mixture(members, weights)


def test_an_empty_member_is_named(members, store):
    with pytest.raises(ValueError, match="member 1 of the mixture has no slices"):
        SliceLoader(Mixture([members[0], SliceDataset(store, 2)], [1, 1]), 1).sample()
