"""Relative actions and a dataset's statistics, against plain NumPy."""

import pickle

import numpy as np
import pytest

import trajstore
from trajstore import ArgumentError, Relative, Seconds
from trajstore.numpy import EpisodeDataset, Mixture, Normalize, SliceDataset, SliceLoader

NAMES = {"action": ["a", "b", "grip"], "state": ["speed", "b", "spare", "a"]}
BY_NAMES = Relative("action", to="state", absolute=["grip"])


def robot(path, lengths=(9, 14, 6), names=NAMES, gaps=(), width=3):
    """A store, and its episodes with NaN for the absent steps of the columns `gaps`."""
    generator, episodes = np.random.default_rng(len(lengths)), []
    store = trajstore.open(path, "x", optional=list(gaps))
    for length in lengths:
        columns = {"action": generator.normal(size=(length, width)).astype(np.float32)}
        columns["state"] = generator.normal(size=(length, 4)).astype(np.float32)
        for name in gaps:
            columns[name][1 + np.flatnonzero(generator.random(length - 1) < 0.3)] = np.nan
        episodes.append(columns)
        masked = {name: np.ma.masked_invalid(columns[name]) for name in gaps}
        store.append(columns | masked | {"time": np.arange(length) / 8})
    store.set_metadata({"names": names})
    return store, episodes


def chunk(episode, start, offsets):
    """A relative chunk, with NaN in absent steps, and which steps are inside the episode."""
    last, steps = len(episode["state"]) - 1, start + np.array(offsets)
    state = episode["state"][np.clip(start, 0, last)]
    values = episode["action"][steps.clip(0, last)] - state[[3, 1, 0]] * np.float32([1, 1, 0])
    return values, (steps >= 0) & (steps <= last)


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
@pytest.mark.parametrize("gaps", [(), ("state",), ("action",), ("state", "action")])
@pytest.mark.parametrize("state", ["plain", "dropped", "earlier", "timed"])
def test_batches_and_statistics_match_numpy(path, state, gaps, order):
    store, episodes = robot(path, gaps=gaps)
    steps = [0, 1, 2, 3] if state == "plain" else [-1, 2, 5]
    offsets = {} if state == "plain" else {"action": steps}
    offsets |= {"earlier": {"state": [-4, -3]}, "timed": {"state": Seconds([-0.25])}}.get(state, {})
    view = store.drop("state") if state == "dropped" else store
    dataset = SliceDataset(view, 4, offsets=offsets, pad=(1, 2), relative=BY_NAMES)
    dataset, chunks, absent = pickle.loads(pickle.dumps(dataset)), [], 0
    for batch in SliceLoader(dataset, 1, order=order, num_batches=len(dataset)):
        values, inside = chunk(episodes[batch["_episode"][0]], batch["_start"][0], steps)
        present = ~np.isnan(values[:, 0])
        np.testing.assert_array_equal(batch["action"][0], np.nan_to_num(values))
        assert ("state" in batch) == (state != "dropped")
        assert not gaps or (batch["_present"]["action"][0] == present).all()
        chunks.append(np.where(inside[:, None], values, np.nan).astype(np.float64))
        absent += (inside & ~present).sum()
    for per_step, axis in ((False, (0, 1)), (True, 0)):
        [found] = dataset.stats("action", per_step=per_step).values()
        for key in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(found[key], getattr(np, f"nan{key}")(chunks, axis))
        np.testing.assert_allclose(found["q99"], np.nanquantile(chunks, 0.99, axis))
        assert (found["nans"].max(), found["rank_error"], found.get("absent", 0)) == (0, 0, absent)
        assert found["names"] == NAMES["action"]


@pytest.mark.parametrize("per_step", [False, True])
def test_the_robot_gets_its_actions_back_without_a_store(path, tmp_path, per_step):
    torch = pytest.importorskip("torch")
    store, episodes = robot(path)
    dataset = SliceDataset(store, 4, relative=BY_NAMES)
    normalize = Normalize(dataset.stats(["action", "state"], per_step=per_step))
    normalize.save(tmp_path / "normalize.json")
    dataset.relative["action"].save(tmp_path / "relative.json")
    predicted = normalize(dataset.read([1, 1], [2, 5]))["action"]

    relative = Relative.load(tmp_path / "relative.json")
    values = Normalize.load(tmp_path / "normalize.json").inverse("action", predicted)
    states, actions = episodes[1]["state"][[2, 5]], episodes[1]["action"]
    expected = np.stack([actions[2:6], actions[5:9]])
    for given, state, wanted in (
        (values, states, expected),
        (values, states[:, None], expected),
        (values[0], states[0], expected[0]),
        (values[0, 1], states[0], expected[0, 1]),
        (torch.from_numpy(values), torch.from_numpy(states), expected),
    ):
        np.testing.assert_allclose(np.asarray(relative.inverse(given, state)), wanted, atol=1e-5)
    with pytest.raises(ArgumentError, match="one state"):
        relative.inverse(values[0], episodes[1]["state"][2:6])
    with pytest.raises(ArgumentError, match=r"dataset\.relative"):
        BY_NAMES.inverse(values, states)
    with pytest.raises(ArgumentError, match=r"not what Relative\.save writes"):
        Relative.load(tmp_path / "normalize.json")


def test_elements_are_paired_by_position_or_as_told(path):
    store, episodes = robot(path, names={}, width=4)
    both = [
        Relative("action", "state", -1),
        Relative("state", "action", [0], pairs=[0, None, -1, 0]),
    ]
    dataset = SliceDataset(store, 2, relative=both)
    assert [x.pairs for x in dataset.relative.values()] == [(0, 1, 2, None), (None, None, 3, 0)]
    batch, (action, state) = dataset.read([0], [3]), episodes[0].values()
    np.testing.assert_array_equal(batch["action"][0, :, :3], action[3:5, :3] - state[3, :3])
    np.testing.assert_array_equal(batch["state"][0, :, 2:], state[3:5, 2:] - action[3, [3, 0]])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        ({}, {}, "3 elements and 'state' has 4"),
        ({}, {"absolute": "grip"}, "no names for 'action'"),
        (NAMES, {}, "has 'grip', but 'state' has only"),
        (NAMES, {"absolute": "gripper"}, "no elements named 'gripper'"),
        (NAMES, {"absolute": [3]}, "none at 3"),
        (NAMES, {"absolute": [False, False, True]}, "not a mask"),
        (NAMES, {"pairs": [0, 1]}, "pairs has 2 items"),
        (NAMES, {"to": "time"}, "needs vectors"),
        (NAMES, {"to": "joints"}, "no column 'joints'"),
    ],
)
def test_what_cannot_be_paired_is_refused(path, names, options, message):
    store, _ = robot(path, names=names)
    with pytest.raises(trajstore.Error, match=message):
        SliceDataset(store, 2, relative=Relative("action", **{"to": "state"} | options))


def test_a_sample_repeats_and_stays_within_its_stated_error(path):
    store, episodes = robot(path, [3000] * 4)
    dataset = SliceDataset(store, 1)
    found, again = (dataset.stats("action", max_slices=2000)["action"] for _ in range(2))
    actions = np.concatenate([episode["action"] for episode in episodes])
    assert found["sampled"] == 2000
    assert (found["mean"] == again["mean"]).all()
    assert 0 < abs((actions < found["q50"]).mean(axis=0) - 0.5).max() < found["rank_error"] < 0.04
    assert "sampled" not in dataset.stats(max_slices=None)["action"]


@pytest.mark.parametrize("packed", [False, True])
def test_whole_episodes_have_their_views_statistics(path, packed):
    store, _ = robot(path, gaps=["state"])
    found, expected = EpisodeDataset(store, packed=packed).stats(), store.stats()
    assert found.keys() == expected.keys()
    for name, column in expected.items():
        assert found[name].keys() == column.keys()
        for key in column.keys() - {"names"}:
            np.testing.assert_allclose(found[name][key], column[key])


@pytest.mark.parametrize("per_step", [False, True])
def test_a_mixtures_statistics_follow_its_weights_and_skip_lacking_elements(tmp_path, per_step):
    narrow, [first] = robot(tmp_path / "narrow", [10], {}, width=2)
    wide, [second] = robot(tmp_path / "wide", [10], {})
    members = [
        SliceDataset(x, 1, transform=lambda batch: {"state": batch["state"]})
        for x in (narrow.drop("time"), wide)
    ]
    found = Mixture(members, [3, 1]).stats(["action", "time"], per_step=per_step)
    shared = 0.75 * first["action"].mean(axis=0) + 0.25 * second["action"].mean(axis=0)[:2]
    expected = [*shared, second["action"][:, 2].mean()]
    np.testing.assert_allclose(found["action"]["mean"].ravel(), expected, atol=1e-6)
    assert not found["action"]["nans"].any()
    assert found["time"]["max"] == 9 / 8


def test_statistics_take_frames_by_channel(path):
    frames = np.random.default_rng(0).integers(0, 256, (5, 32, 32, 3), np.uint8)
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Png()})
    store.append({"camera": frames, "action": np.ones(5)})
    dataset = SliceDataset(store, 1)
    assert list(dataset.stats()) == ["action"]
    np.testing.assert_allclose(dataset.stats("camera")["camera"]["mean"], frames.mean((0, 1, 2)))


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
@pytest.mark.parametrize("to", ["joints/now", "state"])
def test_statistics_follow_where_every_and_new_names(path, order, to):
    store, episodes = robot(path, [20, 31])
    store.add_columns(lambda episode: {"is_chosen": np.arange(episode.length) % 5 > 2})
    view = store.renamed({"action": "target", "state": "joints/now"}).select("target")
    if to == "state":  # It is left out before it could be renamed.
        view = store.drop("state").renamed({"action": "a"}).renamed({"a": "target"})
    relative = Relative("target", to=to, absolute="grip")
    offsets = {"target": [1, 2, 4]}
    dataset = SliceDataset(view, 1, every=3, where="is_chosen", offsets=offsets, relative=relative)
    [batch] = SliceLoader(dataset, len(dataset), order=order, num_batches=1)
    addresses = zip(batch["_episode"], batch["_start"], strict=True)
    chunks = [chunk(episodes[id], start, [3, 6, 12]) for id, start in addresses]
    assert (batch["_start"] % 5 > 2).all()
    np.testing.assert_array_equal(batch["target"], [values for values, _ in chunks])
    expected = np.concatenate([values[inside] for values, inside in chunks]).std(0, np.float64)
    np.testing.assert_allclose(dataset.stats()["target"]["std"], expected)


def test_a_mapping_or_a_mask_of_integers_is_not_read_as_positions(tmp_path):
    with pytest.raises(trajstore.ArgumentTypeError, match="pairs takes a list, not a dict"):
        trajstore.Relative("action", "state", pairs={"x": "z", "z": "x"})
    store = trajstore.open(tmp_path, "a")
    store.append({"action": np.ones((2, 3)), "state": np.ones((2, 3))})
    with pytest.raises(trajstore.ArgumentError, match="not a mask"):
        SliceDataset(store, 1, relative=trajstore.Relative("action", "state", [0, 0, 1]))
