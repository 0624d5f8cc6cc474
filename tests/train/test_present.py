"""`_present` in batches: an absent value is always marked, whichever way the batch is made."""

import numpy as np
import pytest
from torch.utils.data import DataLoader, default_collate

import trajstore
from tests.episodes import assert_same
from trajstore import numpy as tn
from trajstore import torch as tt

LENGTHS = [5, 9, 7, 6]


def is_there(episode, step):
    """Episode 0 lacks the columns, episode 1 has all their values, and the others have gaps."""
    return (episode == 1) | ((episode > 1) & (step % 3 != 1))


def values(episode, step):
    return np.where(is_there(episode, step), 100 * episode + step, 0)


def step_of(episode, step):
    if not is_there(episode, step):
        return {"arm/x": None, "wrist": None, "note": None}
    value = 100 * episode + step
    frame = np.full((8, 8, 3), value % 256, np.uint8)
    return {"arm/x": np.float32(value), "wrist": frame, "note": str(value)}


def append(store, episode):
    steps = [step_of(episode, step) for step in range(LENGTHS[episode])]
    columns = {name: [step[name] for step in steps] for name in steps[0]}
    final = step_of(episode, len(steps)) | {"n": len(steps)}
    store.append(columns | {"n": np.arange(len(steps))}, final)


def new_store(path, episodes=4, **options):
    encodings = {"wrist": trajstore.Png()}
    store = trajstore.open(
        path, "a", optional=["arm", "wrist", "note"], encodings=encodings, **options
    )
    for episode in range(episodes):
        append(store, episode)
    return store


@pytest.fixture(params=[0, 1 << 26])
def store(tmp_path, request):
    return new_store(tmp_path, cache_bytes=request.param)


def check(batch, present, episodes):
    steps, episodes = np.asarray(batch["n"]), np.asarray(episodes)
    expected = values(episodes, steps)
    assert np.array_equal(batch["arm"]["x"], expected)
    assert np.array_equal(batch["wrist"][..., 1, 1, 0], expected % 256)
    assert np.array_equal(batch["note"], np.where(expected, expected.astype(str), ""))
    for leaf in (present["arm"]["x"], present["wrist"], present["note"]):
        assert np.array_equal(leaf, is_there(episodes, steps))


ALL = ["arm", "wrist", "note", "n"]


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
@pytest.mark.parametrize("offsets", [None, dict.fromkeys(ALL, (-2, 0, 5))])
def test_slices_mark_absent_values_with_next_offsets_and_padding(store, order, offsets):
    view = store.resized({"wrist": (4, 4)})
    dataset = tn.SliceDataset(view, 3, next=ALL, offsets=offsets, pad=(1, 2))
    for _ in range(2):
        for batch in tn.SliceLoader(dataset, 8, order=order):
            check(batch, batch["_present"], batch["_episode"][:, None])
            check(batch["next"], batch["_present"]["next"], batch["_episode"][:, None])
            assert "_present" not in batch.get("_masks", {})


@pytest.mark.parametrize("packed", [False, True])
def test_episodes_mark_absent_values_also_when_they_are_collated(store, packed):
    dataset = tt.EpisodeDataset(store, packed=packed)
    batch = dataset.read(range(4))
    episodes = np.repeat(range(4), LENGTHS) if packed else np.arange(4)[:, None]
    check(batch, batch["_present"], episodes)
    assert_same(default_collate([dataset[n] for n in range(4)])["_present"], batch["_present"])


def test_workers_mark_absent_values(store):
    dataset = tt.SliceDataset(store, 2)
    sampler = tt.SliceSampler(dataset, 8, order="blocks")
    for batch in DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1):
        check(batch, batch["_present"], batch["_episode"][:, None])


def test_a_follower_gains_the_column_with_its_marks(tmp_path):
    store = new_store(tmp_path, episodes=1)
    dataset = tn.SliceDataset(trajstore.open(tmp_path), 2)
    assert "_present" not in dataset.read([0], [0])
    append(store, 1)
    batch = dataset.refresh().read([0, 1], [0, 0])
    check(batch, batch["_present"], [[0], [1]])


@pytest.mark.parametrize("packed", [False, True])
def test_a_mixture_marks_a_column_that_only_one_member_may_lack(store, tmp_path_factory, packed):
    whole = trajstore.open(tmp_path_factory.mktemp("whole"), "a")
    whole.append({"arm/x": np.ones(3, np.float32)})
    mixture = tn.Mixture(
        [tn.EpisodeDataset(x.select("arm"), packed=packed) for x in (whole, store)]
    )
    for sources in ([0, 1], [0, 0]):
        batch = mixture.read([0, 2 * sources[1]], [0, 0], sources)
        assert np.array_equal(batch["_present"]["arm"]["x"], batch["arm"]["x"] != 0)


@pytest.mark.parametrize("module", [tn, tt])
def test_normalize_leaves_absent_values_zero(store, module):
    stats = {"arm/x": {"mean": 50.0, "std": 2.0}, "wrist": {"mean": [0.5] * 3, "std": [2.0] * 3}}
    normalize = module.Normalize(stats)
    batch = module.SliceDataset(store, 4, next="arm", transform=normalize).read([2], [0])
    assert batch["arm"]["x"].tolist() == [[75, 0, 76, 76.5]]
    assert batch["next"]["arm"]["x"].tolist() == [[0, 76, 76.5, 0]]
    assert batch["wrist"][0, :2, 0, 0, 0].tolist() == [99.75, 0]
    assert normalize(store[2])["arm"]["x"][:4].tolist() == [75, 0, 76, 76.5]
    with pytest.raises(trajstore.ArgumentError, match="reshape both"):
        normalize(batch | {"wrist": batch["wrist"][0]})


@pytest.mark.parametrize("module", [tn, tt])
def test_a_stream_keeps_a_column_that_some_of_its_buffers_lack(tmp_path, module):
    for episode in range(4):
        lacked = (
            {"x": np.full(3, episode + 0.5), "note": np.array(["a"] * 3)} if episode == 1 else {}
        )
        np.savez(tmp_path / f"episode_{episode}.npz", action=np.arange(3.0), **lacked)
    episodes = trajstore.stream(tmp_path, optional=["x", "note"])
    batches = list(module.SliceStream(episodes, 1, 4, buffer_bytes=0))
    assert (
        np.concatenate([x["_episode"] for x in batches]).tolist() == np.repeat(range(4), 3).tolist()
    )
    for batch in batches:
        is_there = np.asarray(batch["_episode"])[:, None] == 1
        assert np.array_equal(batch["_present"]["x"], is_there)
        assert np.array_equal(batch["x"], 1.5 * is_there)
        assert batch["note"] == np.where(is_there, "a", "").tolist()
