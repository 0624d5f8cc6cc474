"""LeRobot's own tools at work on exports. `make test-lerobot` runs these."""

import numpy as np
import pytest

import trajstore
from tests.convert.exporting.lerobot_items import assert_read, columns
from tests.convert.exporting.robots import CAMERA, KEY, frames, joined, robot, steps

pytest.importorskip("lerobot.datasets.storage")

from lerobot.configs import RGBEncoderConfig
from lerobot.datasets import LeRobotDataset, dataset_tools

NAMES = [CAMERA, "observation/depth", "observation/state", "action", "reward", "task"]


def more_columns(episode):
    action = episode["action"]
    depth = np.full((len(action), 16, 24), 1234, np.uint16) + action[:, :1, None].astype(np.uint16)
    flags = np.arange(len(action)) == len(action) - 1
    return {"observation/depth": depth, "terminated": flags, "count": flags * 7}


@pytest.fixture(params=[trajstore.Video(), trajstore.Jpeg()], ids=["video", "jpeg"])
def store(request, path, tmp_path):
    """A store that has been exported to `tmp_path / "out"`."""
    store = robot(path, request.param)
    store.add_columns(more_columns, encodings={"observation/depth": trajstore.Png()})
    store.set_attrs({tag: {"success": tag < 2, "scene": {"n": tag}} for tag in range(3)})
    store.set_metadata({"depth": {"observation/depth": {"depth_unit": "mm"}}})
    store.to_lerobot(tmp_path / "out")
    return store


def assert_holds(dataset, episodes):
    assert_read(columns(dataset), episodes, NAMES)
    actions = joined(episodes, "action").astype(float)
    for label in ("min", "max", "mean", "std"):
        expected = getattr(actions, label)(0)
        np.testing.assert_allclose(dataset.meta.stats["action"][label], expected, 1e-5)
    assert dataset.meta.stats.keys() == dataset.features.keys()


def record(dataset, episode):
    for step in range(len(episode["task"])):
        frame = {name.replace("/", "."): rows[step] for name, rows in episode.items()}
        for old, new in (("reward", "next.reward"), ("terminated", "next.done"), ("count",) * 2):
            if old in frame:
                frame[new] = np.atleast_1d(frame.pop(old))
        if "observation.depth" in frame:
            frame["observation.depth"] = frame["observation.depth"][..., None]
        dataset.add_frame(frame)
    dataset.save_episode()
    dataset.finalize()


def test_split(lerobot, store, tmp_path):
    splits = {"train": [0, 2], "val": [1]}
    parts = dataset_tools.split_dataset(lerobot(tmp_path / "out"), splits, tmp_path / "parts")
    for name, ids in splits.items():
        assert_holds(parts[name], store.filter(ids=ids))


def test_delete(lerobot, store, tmp_path):
    rest = dataset_tools.delete_episodes(lerobot(tmp_path / "out"), [0], tmp_path / "rest")
    assert_holds(rest, store.filter(ids=[1, 2]))


def test_merge(lerobot, store, tmp_path):
    store.filter(ids=[1]).to_lerobot(tmp_path / "other")
    both = [lerobot(tmp_path / "other"), lerobot(tmp_path / "out")]
    merged = dataset_tools.merge_datasets(both, "test/merged", tmp_path / "merged")
    assert_holds(merged, [store[1], *store])


def test_merge_with_a_recording_of_its_own(lerobot, path, tmp_path):
    store = robot(path, trajstore.Video())
    store.to_lerobot(tmp_path / "out")
    ours = lerobot(tmp_path / "out")
    features = {key: x.copy() for key, x in ours.features.items()}
    del features[KEY]["info"]
    keywords = {"robot_type": "arm", "rgb_encoder": RGBEncoderConfig("h264")}
    record(LeRobotDataset.create("a/b", 30, features, tmp_path / "own", **keywords), steps(3, 9))
    own = lerobot(tmp_path / "own")
    merged = dataset_tools.merge_datasets([own, ours], "test/merged", tmp_path / "merged")
    expected = np.concatenate([columns(own)[KEY], joined(store, CAMERA)])
    np.testing.assert_array_equal(columns(merged)[KEY], expected)


def test_resume(lerobot, store, tmp_path):
    new = steps(3, 9)
    new |= more_columns(new)
    record(LeRobotDataset.resume("test/export", root=tmp_path / "out"), new)

    longer = lerobot(tmp_path / "out")
    recorded = columns(longer)[KEY][-9:]
    assert np.abs(recorded - frames(3, 9).astype(int)).mean() < 5  # Its video is lossy.
    episodes = [*store, new | {CAMERA: recorded}]
    assert_holds(longer, episodes)
    assert list(longer.meta.episodes["success"]) == [True, True, False, None]
    assert_holds(
        dataset_tools.delete_episodes(longer, [1], tmp_path / "rest"), episodes[:1] + episodes[2:]
    )
    back = trajstore.import_dataset(tmp_path / "out", tmp_path / "back.traj")
    np.testing.assert_array_equal(joined(back, "action"), joined(episodes, "action"))


def test_resume_with_a_column_of_two_axes(lerobot, path, tmp_path):
    grids = np.arange(36, dtype=np.float32).reshape(2, 3, 2, 3)
    episodes = [{"grid": grid, "task": ["look"] * 3} for grid in grids]
    store = trajstore.open(path, "x")
    store.append(episodes[0])
    store.to_lerobot(tmp_path / "out", 30)
    record(LeRobotDataset.resume("test/export", root=tmp_path / "out"), episodes[1])
    longer = lerobot(tmp_path / "out")
    assert_read(columns(longer), episodes, ["grid"])
    np.testing.assert_allclose(longer.meta.stats["grid"]["mean"], grids.mean((0, 1, 2)))


def test_visualise(lerobot, store, tmp_path):
    pytest.importorskip("rerun")
    from lerobot.scripts.lerobot_dataset_viz import visualize_dataset

    dataset = lerobot(tmp_path / "out", episodes=[1])
    file = visualize_dataset(dataset, 1, save=True, output_dir=tmp_path / "rerun")
    assert file.stat().st_size > 1000
