"""Batches of episodes of like length, and of so many steps."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.episodes import assert_same, code
from trajstore.numpy import EpisodeDataset, SliceDataset, SliceLoader

LENGTHS = np.random.default_rng(0).integers(10, 2001, 600)


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    store = trajstore.open(tmp_path_factory.mktemp("varied"), "x")
    store.extend({"x": code(tag, range(length))} for tag, length in enumerate(LENGTHS))
    return store


def ids_of(loader):
    return [batch["_episode"].tolist() for batch in loader]


@pytest.mark.parametrize("limit", [{"batch_size": 16}, {"batch_steps": 16_000}])
def test_groups_have_little_padding_and_change_with_the_epoch(varied, limit):
    loader = SliceLoader(EpisodeDataset(varied), order="shuffled", group_by_length=True, **limit)
    count, first, second = len(loader), list(loader), ids_of(loader)
    masks = [batch["_mask"] for batch in first]
    assert sum(mask.sum() for mask in masks) > 0.9 * sum(mask.size for mask in masks)
    assert len(first) == len(second) == count
    repeated = set(map(frozenset, ids_of(first))) & set(map(frozenset, second))
    assert len(repeated) < count / 4
    longest = [mask.shape[1] for mask in masks]
    assert abs(np.corrcoef(longest, range(count))[0, 1]) < 0.5


@given(
    count=st.integers(1, 40),
    ranks=st.integers(1, 5),
    size=st.none() | st.integers(1, 9),
    steps=st.integers(2000, 9000),
    order=st.sampled_from(["shuffled", "sequential"]),
    grouped=st.booleans(),
    packed=st.booleans(),
)
def test_ranks_share_an_epoch_evenly_within_the_limits(
    varied, count, ranks, size, steps, order, grouped, packed
):
    dataset = EpisodeDataset(varied.filter(ids=range(count)), packed=packed)
    options = {"order": order, "batch_steps": steps, "group_by_length": grouped}
    loaders = [
        SliceLoader(dataset, size, rank=n, world_size=ranks, **options) for n in range(ranks)
    ]
    [length] = {len(loader) for loader in loaders}
    shares = [list(loader) for loader in loaders]
    assert [len(share) for share in shares] == [length] * ranks
    seen = []
    for batch in (batch for share in shares for batch in share):
        assert 0 < batch["x"].size <= steps
        assert len(batch["_episode"]) <= (size or count)
        seen += batch["_episode"].tolist()
    assert set(seen) == set(range(count))
    assert len(seen) == max(count, length * ranks)  # Repeats only fill batches that would be empty.
    assert len(seen) - count < ranks


def test_a_batch_stays_less_than_full_where_few_episodes_are_alike(store):
    store.extend({"x": np.zeros(length)} for length in (200, 10, 11, 190, 12))
    options = {"order": "sequential", "batch_steps": 1000, "group_by_length": True}
    assert ids_of(SliceLoader(EpisodeDataset(store), **options)) == [[1, 2, 4], [3, 0]]


def test_a_batch_takes_episodes_while_they_fit(store):
    store.extend({"x": np.zeros(length)} for length in (2, 4, 3, 1, 9, 1))
    for packed, expected in [(True, [[0, 1, 2, 3], [4, 5]]), (False, [[0, 1], [2, 3], [4], [5]])]:
        loader = SliceLoader(
            EpisodeDataset(store, packed=packed), order="sequential", batch_steps=10
        )
        assert ids_of(loader) == expected


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("stop", [3, 20])
def test_a_resumed_run_is_the_unbroken_one(varied, grouped, stop):
    def loader(seed=4, steps=6000):
        dataset = EpisodeDataset(varied.filter(ids=range(50)))
        options = {"order": "shuffled", "num_batches": 30, "group_by_length": grouped}
        return SliceLoader(dataset, batch_steps=steps, seed=seed, **options)

    unbroken, broken, resumed = loader(), loader(), loader(seed=0)
    for _ in zip(range(stop), broken, strict=False):
        pass
    resumed.load_state_dict(broken.state_dict())
    assert_same([*resumed, *resumed], [*unbroken, *unbroken][stop:])
    with pytest.raises(trajstore.Error, match="from another order"):
        loader(steps=7000).load_state_dict(broken.state_dict())


def test_following_brings_new_episodes_and_stand_ins_fit(path):
    store = trajstore.open(path, "x", cache_bytes=0)
    store.extend({"x": code(tag, range(2))} for tag in range(80))
    dataset = EpisodeDataset(store, packed=True)
    batches = iter(loader := SliceLoader(dataset, order="shuffled", batch_steps=8, follow=True))
    next(batches)
    store.extend({"x": code(80 + tag, range(2 if tag == 0 else 8))} for tag in range(9))
    store.delete(range(80))
    store.vacuum()
    rest = list(batches)
    assert rest[-1]["_episode"].tolist() == [80] * 4
    assert {batch["x"].size for batch in rest} == {8}
    assert sorted(np.concatenate(ids_of(loader))) == list(range(80, 89))


def test_limits_that_cannot_hold_are_refused(varied):
    dataset, longest = EpisodeDataset(varied), LENGTHS.argmax()
    for options, message in [
        ({"batch_steps": 1500, "order": "shuffled"}, f"episode {longest} gives .*max_length"),
        ({"batch_steps": 0, "order": "shuffled"}, "batch_steps must be at least 1"),
        ({"batch_steps": 9000}, "needs order='shuffled'"),
        ({"group_by_length": True}, "needs a batch_size"),
    ]:
        with pytest.raises(trajstore.Error, match=message):
            SliceLoader(dataset, **options)
    with pytest.raises(trajstore.Error, match="is for an EpisodeDataset"):
        SliceLoader(SliceDataset(varied, 2), 4, order="shuffled", group_by_length=True)
    loader = SliceLoader(EpisodeDataset(varied, 5), batch_steps=10, order="shuffled")
    assert loader.sample(3)["x"].shape == (3, 5)
    with pytest.raises(trajstore.Error, match="give sample"):
        loader.sample()
