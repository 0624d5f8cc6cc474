"""A mixture's exact shares, and global batches that are the same on any number of ranks."""

from collections import Counter
from copy import deepcopy
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajstore
from tests.episodes import code
from trajstore.numpy import EpisodeDataset, Mixture, PrioritizedSampler, SliceDataset, SliceLoader

FINITE = ["shuffled", "sequential", "blocks"]
ORDERS = ["random", "random_episode", *FINITE]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """With 150, 61 and 7 steps, in two episodes each."""
    stores = [trajstore.open(tmp_path_factory.mktemp("shares") / "a", "x") for _ in range(3)]
    for store, lengths in zip(stores, [(100, 50), (1, 60), (3, 4)], strict=True):
        store.extend({"x": code(tag, range(length))} for tag, length in enumerate(lengths))
    return stores


def rows(batch):
    assert (batch["x"][:, 0] == code(batch["_episode"], batch["_start"])).all()
    sources = batch.get("_source", 0 * batch["_start"])
    return list(zip(sources.tolist(), batch["x"][:, 0].tolist(), strict=True))


def loaders(dataset, lanes, ranks, **options):
    return [
        SliceLoader(dataset, lanes // ranks, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]


def together(ranks):
    """Each global batch."""
    return [sorted(row for part in step for row in rows(part)) for step in zip(*ranks, strict=True)]


def assert_exact(sources, shares):
    counts = np.bincount(sources, minlength=len(shares))
    assert (abs(counts - len(sources) * np.array(shares) / sum(shares)) < 1 - 1e-9).all()


@settings(max_examples=80)
@given(
    order=st.sampled_from(ORDERS),
    weights=st.sampled_from([None, [1, 1, 0], [0.7, 0.2, 0.1], [5, 3, 0.3], [97, 2, 1]]),
    size=st.sampled_from([3, 10, 17, 400]),
    ranks=st.integers(1, 3),
    window=st.sampled_from([1, 10_000, 40_000, 10**9]),
)
def test_every_batch_has_exact_shares(stores, order, weights, size, ranks, window):
    mixture = Mixture([SliceDataset(store, 1) for store in stores], weights)
    options = {"window_bytes": window} if order == "blocks" else {}
    options |= {"order": order, "num_batches": None if order in FINITE else 30}
    batches = [list(loader) for loader in loaders(mixture, size * ranks, ranks, **options)]
    shares = weights or ([2, 2, 2] if order == "random_episode" else [150, 61, 7])
    full = len(mixture) // (size * ranks) if order in FINITE else 30
    drawn = np.zeros(3)
    for step in islice(zip(*batches, strict=True), full):
        sources = np.concatenate([batch["_source"] for batch in step])
        for part in (sources, *(batch["_source"] for batch in step)):
            assert_exact(part, shares)
        drawn += np.bincount(sources, minlength=3)
    assert (abs(drawn - drawn.sum() * np.array(shares) / sum(shares)) < 4).all()
    if order in FINITE:
        seen = Counter(row for step in together(batches) for row in step)
        epoch = Counter(rows(next(iter(SliceLoader(mixture, len(mixture), order="sequential")))))
        assert len(epoch) == (211 if weights == [1, 1, 0] else 218)
        assert not epoch - seen
        assert (seen - epoch).total() < ranks


def test_samples_and_priorities_have_exact_shares(stores):
    mixture = Mixture([SliceDataset(store, 1) for store in stores], [5, 3, 2])
    sampler = PrioritizedSampler(mixture, 25, num_batches=20, rank=1, world_size=2)
    for batch in SliceLoader(mixture, sampler=sampler):
        assert_exact(batch["_source"], [5, 3, 2])
        sampler.update(batch["_episode"], batch["_start"], batch["x"][:, 0], batch["_source"])
    loader = SliceLoader(mixture, 1, order="shuffled")
    assert_exact(loader.sample(99)["_source"], [5, 3, 2])
    singles = np.bincount([loader.sample()["_source"][0] for _ in range(100)])
    assert abs(singles - [50, 30, 20]).max() <= 2


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (4, 2), (2, 1)])
def test_a_run_resumes_on_another_number_of_ranks(stores, order, is_mixed, before, after):
    members = [SliceDataset(store, 1) for store in stores]
    dataset = Mixture(members, [5, 3, 1]) if is_mixed else members[0]
    options = {"order": order, "seed": 4, "num_batches": 30}
    options |= {"window_bytes": 8000} if order == "blocks" else {}
    unbroken, broken = (loaders(dataset, 12, before, **options) for _ in range(2))
    run = together(islice(loader, 5) for loader in broken)
    resumed = loaders(dataset, 12, after, **options)
    for loader in resumed:
        loader.load_state_dict(broken[0].state_dict())
    assert run + together(resumed) + together(resumed) == together(unbroken) + together(unbroken)
    assert together([x.sample()] for x in resumed) == together([x.sample()] for x in unbroken)


def test_batches_that_depend_on_the_ranks_refuse_another_number(stores):
    slices, episodes = SliceDataset(stores[0], 1), EpisodeDataset(stores[0])
    two = {"rank": 0, "world_size": 2}
    state = PrioritizedSampler(slices, 2, **two).state_dict()
    with pytest.raises(trajstore.ArgumentError, match="depend on the number of ranks"):
        PrioritizedSampler(slices, 4).load_state_dict(state)
    state = SliceLoader(episodes, order="shuffled", batch_steps=100, **two).state_dict()
    with pytest.raises(trajstore.ArgumentError, match=r"world_size: 2, not 1.*batch_steps"):
        SliceLoader(episodes, order="shuffled", batch_steps=100).load_state_dict(state)
    with pytest.raises(trajstore.ArgumentError, match=r"Keep world_size \* batch_size"):
        SliceLoader(slices, 3).load_state_dict(SliceLoader(slices, 2, **two).state_dict())


@pytest.mark.parametrize(
    ("members", "order", "ranks", "is_same"),
    [
        (1, "random", 1, True),
        (1, "shuffled", 2, True),
        (1, "random", 2, False),
        (2, "shuffled", 1, False),
    ],
)
def test_an_older_state_loads_only_where_its_batches_are_the_same(
    stores, members, order, ranks, is_same
):
    mixture = Mixture([SliceDataset(store, 1) for store in stores[:members]])
    loader = SliceLoader(mixture, 2, order=order, rank=0, world_size=ranks)
    state = {
        k: v
        for k, v in loader.state_dict().items()
        if k not in ("version", "first_world_size", "slice_options")
    }
    if not is_same:
        with pytest.raises(trajstore.ArgumentError, match=r"trajstore 0\.2.*'version': 2"):
            loader.load_state_dict(state)
        state |= {"version": 2}
    loader.load_state_dict(state | {"epoch": 3})
    assert loader.state_dict()["epoch"] == 3


@pytest.mark.parametrize("window_bytes", [2000, 1 << 30])
def test_in_blocks_each_rank_gets_its_share(stores, window_bytes):
    mixture = Mixture([SliceDataset(store, 1) for store in stores[:2]], [0.9, 0.1])
    for loader in loaders(mixture, 32, 8, order="blocks", window_bytes=window_bytes):
        sources = np.concatenate([batch["_source"] for batch in loader])
        assert 0.05 < sources.mean() < 0.15


@pytest.mark.parametrize(
    "options",
    [
        {"offsets": {"x": [0, 2]}},
        {"offsets": {"x": trajstore.Seconds([0.0])}},
        {"next": "x"},
        {"relative": trajstore.Relative("x", to="x")},
    ],
)
def test_a_state_is_refused_for_slices_that_are_read_otherwise(tmp_path, options):
    store = trajstore.open(tmp_path / "a", "x")
    store.append({"x": np.ones((9, 2)), "time": np.arange(9.0)}, final={"x": np.ones(2)})
    state = SliceLoader(SliceDataset(store, 2, **options), 2).state_dict()
    SliceLoader(SliceDataset(store, 2, **deepcopy(options)), 2).load_state_dict(state)
    other = SliceLoader(SliceDataset(store, 2), 2)
    with pytest.raises(trajstore.ArgumentError, match=f"its {min(options)}="):
        other.load_state_dict(state)
    del state["slice_options"]  # As 0.2 saved it.
    other.load_state_dict(state)
