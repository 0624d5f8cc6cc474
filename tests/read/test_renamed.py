"""`View.renamed`, and `View.resized` of frames that are stored as tensors."""

import pickle

import numpy as np
import pytest

import trajstore
from trajstore.numpy import SliceDataset

STEPS = np.arange(6)


def episode(number):
    values = (10 * number + STEPS).astype("float32")
    return {
        "time": STEPS / 10,
        "arm": {"a": np.stack([values, -values], 1), "b": values + 0.5},
        "reward": values,
        "cost": -values,
        "touch": [1.0, None, 3.0, None, 5.0, 6.0],
        "force": trajstore.Signal(STEPS / 10, values),
    }


@pytest.fixture
def store(tmp_path):
    store = trajstore.open(tmp_path / "store", "x", optional=["touch"], signals={"force": 1.0})
    store.extend([episode(0), episode(1)])
    store.set_metadata({"fps": 10, "names": {"arm/a": ["x", "y"]}})
    return store


def test_paths_and_swaps_reach_episodes_tables_and_copies(store, tmp_path):
    view = store.renamed({"arm": "hand", "reward": "cost", "cost": "reward", "touch": "skin"})
    copies = view.copy(tmp_path / "copy"), view.map(lambda e: e, tmp_path / "map")
    for one in (view, pickle.loads(pickle.dumps(view)), *copies):
        assert set(one.schema) == {"time", "hand/a", "hand/b", "cost", "reward", "skin", "force"}
        assert one[1]["reward"].tolist() == (-10 - STEPS).tolist()
        assert one[1].present("skin").tolist() == [True, False, True, False, True, True]
        assert one.episodes().total_reward.tolist() == [-15, -75]
        assert one.metadata["names"] == {"hand/a": ["x", "y"]}
        assert one.stats()["hand/a"]["names"] == ["x", "y"]
        assert one.to_pandas()["cost"].max() == 15
    assert "arm/a" in store.schema


def test_a_name_that_was_left_out_is_free_and_chains_follow_the_store(store):
    view = store.filter(lambda e: e.total_reward > 20).select("cost", "arm/b")
    view = view.renamed({"cost": "reward", "arm/b": "touch"}).filter(lambda e: e.total_reward < 0)
    view = view.drop("reward").renamed({"touch": "arm/a"})
    store.append(episode(2))
    store.add_columns(lambda e: {"extra": e["cost"]})
    assert view.refresh().episode_ids.tolist() == [1, 2]
    assert list(view.schema) == ["arm/a"]
    assert view[2]["arm/a"].tolist() == (20.5 + STEPS).tolist()


def test_datasets_read_renamed_signals_by_their_clock(store):
    view = store.select("force", "touch").renamed({"force": "touch", "touch": "force"})
    dataset = SliceDataset(view, 2, offsets={"touch": trajstore.Seconds([0.0, 0.15])})
    batch = pickle.loads(pickle.dumps(dataset)).read([1], [0])
    assert batch["touch"].tolist() == [[10, 11]]
    assert batch["_present"]["force"].tolist() == [[True, False]]
    assert view[1].signal("touch").values.tolist() == (10 + STEPS).tolist()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"cost": "reward"}, "is taken"),
        ({"nothing": "x"}, "no column 'nothing'"),
        ({"cost": "_x"}, "reserved"),
        ({"cost": "arm"}, "cannot both"),
        ({"time": "t"}, "clock of the signals"),
        (["cost"], "old name"),
    ],
)
def test_bad_names_are_refused(store, names, message):
    with pytest.raises(trajstore.Error, match=message):
        store.renamed(names)


def test_tensor_frames_are_scaled_as_images_are(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (6, 24, 32, 3), np.uint8)
    store = trajstore.open(
        tmp_path / "store",
        "x",
        encodings={"cam/png": trajstore.Png()},
        optional=["cam/some"],
        signals={"cam/timed": 1.0},
    )
    cameras = {"png": frames, "last": frames, "first": frames.transpose(0, 3, 1, 2)}
    cameras |= {"some": [None, *frames[1:]], "timed": trajstore.Signal(STEPS / 10, frames)}
    store.append({"cam": cameras, "time": STEPS / 10})
    view = store.resized({"cam": (12, 20)}).renamed({"cam": "eye"})
    expected = view[0]["eye/png"]
    assert expected.shape == (6, 12, 20, 3)
    dataset = SliceDataset(view, 6, offsets={"eye/timed": trajstore.Seconds(STEPS / 10 + 0.01)})
    batch = {name: rows[0] for name, rows in dataset.read([0], [0])["eye"].items()}
    for eye in (view[0]["eye"], view.copy(tmp_path / "copy")[0]["eye"], batch):
        assert np.array_equal(eye["last"], expected)
        assert np.array_equal(eye["first"], expected.transpose(0, 3, 1, 2))
        assert np.array_equal(eye["timed"][:5], expected[:5])
        assert np.array_equal(eye["some"][1:], expected[1:])
        assert not eye["some"][0].any()


def test_exports_have_the_new_names(store, tmp_path):
    view = store.drop("force").renamed({"arm/a": "action", "touch": "skin"})
    view.to_lerobot(tmp_path / "export", fill={"skin": "previous"})
    back = trajstore.import_dataset(tmp_path / "export", tmp_path / "back")
    assert back[1]["action"][:, 0].tolist() == (10 + STEPS).tolist()
    assert back[1]["skin"].tolist() == [1, 1, 3, 3, 5, 6]
    assert back.metadata["names"]["action"] == ["x", "y"]


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
def test_workers_follow_a_renamed_view_through_edits(order, store):
    torch = pytest.importorskip("torch")
    import trajstore.torch

    dataset = trajstore.torch.SliceDataset(store.select("cost").renamed({"cost": "reward"}), 2)
    sampler = trajstore.torch.SliceSampler(dataset, 5, order=order)
    loader = torch.utils.data.DataLoader(
        dataset, batch_size=None, sampler=sampler, num_workers=1, persistent_workers=True
    )
    for lowest in (-15, -25):
        batches = list(loader)
        assert not any({"cost", "time", "extra"} & set(batch.keys()) for batch in batches)
        assert min(batch["reward"].min() for batch in batches) == lowest
        if lowest == -15:
            store.append(episode(2))
            store.add_columns(lambda e: {"extra": e["cost"]})
            dataset.refresh()
