"""Depth keeps its distances on the way to LeRobot and back."""

import numpy as np
import pytest

import trajstore
from tests.convert.exporting.lerobot_items import columns
from tests.convert.exporting.robots import joined

NAME, KEY = "observation/depth", "observation.depth"
SCALE = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


def depth_store(path, frames, settings=None):
    store = trajstore.open(path, "x", encodings={NAME: trajstore.Png()})
    store.append({NAME: frames}, attrs={"task": "look", "fps": 30})
    store.set_metadata({"depth": {NAME: settings} if settings else None})
    return store


def exported(view, folder):
    view.to_lerobot(folder / "out")
    return trajstore.import_dataset(folder / "out", folder / "back.traj")


def test_codes_become_millimetres_even_after_a_rename(path, tmp_path):
    codes = np.array([0, 910, 4095], np.uint16).reshape(1, 1, 3, 1)
    store = depth_store(path, codes, SCALE)
    store.rename_columns({NAME: "observation/far"})
    back = exported(store, tmp_path)
    assert back[0]["observation/far"].ravel().tolist() == [10, 1235, 10_000]
    assert back.metadata["depth"] == {"observation/far": {"depth_unit": "mm"}}


@pytest.mark.parametrize("farthest", [0.5, 100])
def test_codes_that_uint16_millimetres_would_spoil_become_floats(path, tmp_path, farthest):
    codes = np.arange(4096, dtype=np.uint16).reshape(1, 64, 64)
    settings = {"depth_min": 0, "depth_max": farthest, "use_log": False}
    back = exported(depth_store(path, codes, settings), tmp_path)
    np.testing.assert_allclose(back[0][NAME].ravel(), codes.ravel() / 4095 * farthest * 1000, 1e-6)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (SCALE, "has 5,000"),
        (SCALE | {"depth_max": None}, "needs a range"),
        (SCALE | {"shift": -1}, "needs a range"),
    ],
)
def test_settings_that_cannot_be_true_are_refused(path, tmp_path, settings, words):
    store = depth_store(path, np.full((2, 4, 4), 5000, np.uint16), settings)
    with pytest.raises(trajstore.SchemaError, match=words):
        store.to_lerobot(tmp_path / "out")


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_lerobot_reads_the_distances_of_a_store(lerobot, path, tmp_path, dtype):
    frames = np.array([0, 1234, 65535], dtype).repeat(8).reshape(1, 4, 6, 1)
    back = exported(depth_store(path, frames), tmp_path)
    np.testing.assert_array_equal(joined(back, NAME).ravel(), frames.ravel(), strict=True)
    dataset = lerobot(tmp_path / "out", image_transforms=lambda frame: frame * 0)
    np.testing.assert_array_equal(columns(dataset)[KEY], frames)


@pytest.mark.parametrize("form", ["image", "video"])
@pytest.mark.parametrize("scale", [np.uint16(1), np.float32(0.001)], ids=["mm", "m"])
def test_lerobots_own_depth_comes_back(lerobot, tmp_path, form, scale):
    from lerobot.datasets import LeRobotDataset

    feature = {"dtype": form, "shape": (64, 64, 1), "names": ["height", "width", "channels"]}
    features = {KEY: feature | {"info": {"is_depth_map": True}}}
    recording = LeRobotDataset.create("test/depth", 30, features, tmp_path / "own")
    ramp = np.arange(4096, dtype=np.uint16).reshape(64, 64, 1)
    for step in range(3):
        recording.add_frame({KEY: (ramp * step + 1234) * scale, "task": "look"})
    recording.save_episode()
    recording.finalize()
    trajstore.import_dataset(tmp_path / "own", tmp_path / "own.traj").to_lerobot(tmp_path / "out")

    own, out = lerobot(tmp_path / "own"), lerobot(tmp_path / "out")
    before, after = np.array(columns(own)[KEY]), np.array(columns(out)[KEY])
    # A video's codes are 1.6 mm apart there, so LeRobot's own reads as 1,233.
    np.testing.assert_allclose(after[0], 1233 if form == "video" else 1234, 1e-6)
    # LeRobot works out a video's distances in float32, which rounds a few of them the other way.
    assert np.abs(after - before).max() <= (form == "video")
    assert (after != before).mean() < 0.01
    np.testing.assert_allclose(out.meta.stats[KEY]["mean"].item(), after.mean(), 1e-5)
