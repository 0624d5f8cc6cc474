"""`n_step` and `across_episodes`, beyond the values that `test_reference` compares."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from trajstore import NStep, Seconds
from trajstore import numpy as tn
from trajstore import torch as tt

OPTIONS = {"next": ["state"], "n_step": NStep(2, 0.5), "across_episodes": True}


def append(store, *lengths):
    for length in lengths:
        code = 100.0 * len(store) + np.arange(length + 1)
        steps = {
            "state": code[:-1],
            "time": np.arange(length) / 4,
            "reward": np.ones((length, 1), np.int8),
            "terminated": np.float32(np.arange(length) == length - 1),
            "is_even": np.arange(length) % 2 == 0,
            "note": [str(x) for x in code[:-1]],
        }
        store.append(steps, final={"state": code[-1], "time": length / 4})


@pytest.fixture
def store(tmp_path):
    store = trajstore.open(tmp_path / "s", "x")
    append(store, 5, 1, 1, 3)
    return store


def test_a_slice_crosses_several_episodes_of_a_view(store):
    view = store.filter(ids=[0, 2, 3]).select("state", "note")
    batch = tn.SliceDataset(view, 4, **OPTIONS).read([0], [3])
    assert batch["note"] == [["3.0", "4.0", "200.0", "300.0"]]
    assert batch["next"]["state"].tolist() == [[5, 5, 201, 302]]
    assert batch["_return"].tolist() == [[1.5, 1, 1, 1.5]]
    assert batch["_discount"].tolist() == [[0, 0, 0, 0.25]]
    assert batch["_is_first"].tolist() == [[False, False, True, True]]
    assert tn.SliceDataset(view, 4, **OPTIONS).read([], [])["_return"].shape == (0, 4)


def test_next_by_seconds_moves_as_far_as_the_return(store):
    options = {"next": ["state"], "offsets": {"state": Seconds([-0.25, 0])}}
    batch = tn.SliceDataset(store, 1, n_step=NStep(3, 1), **options).read([0, 0], [1, 3])
    assert batch["next"]["state"].tolist() == [[3, 4], [4, 5]]


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
def test_workers_give_the_loaders_batches(store, order):
    dataset = tt.SliceDataset(store.select("state"), 3, **OPTIONS)
    sampler = tt.SliceSampler(dataset, 4, order=order)
    from_workers = DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1)
    for theirs, ours in zip(from_workers, tt.SliceLoader(dataset, 4, order=order), strict=True):
        for key in ("state", "_return", "_discount", "_is_first"):
            assert theirs[key].equal(ours[key])
    batch = next(iter(DataLoader(dataset, batch_size=2)))
    assert batch["_is_first"].tolist() == [[True, False, False], [False] * 3]


@pytest.mark.parametrize("where", [None, "is_even"])
def test_new_episodes_give_the_last_steps_their_slices(store, where):
    dataset = tn.SliceDataset(store, 3, across_episodes=True, where=where)
    sampler = tn.PrioritizedSampler(dataset, 400, follow=True)
    loader = tn.SliceLoader(dataset, sampler=sampler)
    for lengths in [(1,), (1,), (4, 2), (1,)]:
        append(store, *lengths)
        steps = [(x.id, step) for x in store for step in range(x.length)][:-2]
        batch = loader.sample()
        drawn = set(zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True))
        assert drawn == {x for x in steps if not where or x[1] % 2 == 0}
        assert len(dataset) == len(drawn)


@pytest.mark.parametrize("change", [{"n_step": NStep(2, 0.9)}, {"across_episodes": False}])
def test_a_state_resumes_only_with_the_same_keywords(store, change):
    def make(**change):
        return tn.SliceLoader(tn.SliceDataset(store, 2, **OPTIONS | change), 8)

    loader, resumed = make(), make()
    loader.sample()
    state = loader.state_dict()
    resumed.load_state_dict(state)
    assert resumed.sample()["state"].tolist() == loader.sample()["state"].tolist()
    with pytest.raises(trajstore.ArgumentError, match="another dataset"):
        make(**change).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_step": 3}, "like NStep"),
        ({"n_step": NStep(3, 1, terminated="done")}, "'done'.*or None"),
        ({"n_step": NStep(3, 1, reward="note")}, "reward='note' must have one"),
        ({"n_step": NStep(10**6, 1), "every": 2}, "n . every"),
        ({"across_episodes": True, "pad": (0, 1)}, "pad=.*across_episodes"),
        ({"across_episodes": True, "offsets": {"state": [0]}}, "offsets=.*across_episodes"),
        ({"across_episodes": True, "every": 10}, "together have 10 steps"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(store, options, message):
    with pytest.raises(trajstore.Error, match=message):
        tn.SliceDataset(store, 2, **options)


@pytest.mark.parametrize("arguments", [(0, 0.9), (2.0, 0.9), (3, 1.1), (3, np.nan), (3, "0.9")])
def test_bad_n_steps_are_refused(arguments):
    with pytest.raises(trajstore.Error, match="must be"):
        NStep(*arguments)


@pytest.mark.parametrize(("episode", "start"), [(3, 2), (0, -1), (0, 5)])
def test_a_slice_across_episodes_is_never_padded(store, episode, start):
    with pytest.raises(trajstore.OutOfRangeError):
        tn.SliceDataset(store, 2, across_episodes=True).read([episode], [start])


def test_a_slice_that_runs_into_a_deleted_episode_is_drawn_again(store):
    dataset = tt.SliceDataset(store.select("state"), 3, across_episodes=True)
    request = next(iter(tt.SliceSampler(dataset, 64, follow=True)))
    store.delete([1])
    store.compact()
    store.vacuum()
    states = dataset[request]["state"]
    assert len(states) == 64
    assert not (states == 100).any()


def test_statistics_count_a_step_once_for_each_slice_across_episodes(store):
    dataset = tn.SliceDataset(store.select("state"), 3, **OPTIONS)
    [batch] = tn.SliceLoader(dataset, 64, order="sequential")
    assert dataset.stats()["state"]["mean"] == pytest.approx(batch["state"].mean())
