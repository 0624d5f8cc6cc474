"""Exports of v2.1, as trajstore imports them and as a LeRobot release of that time reads them."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest

import trajstore
from tests.convert.exporting import lerobot_items
from tests.convert.exporting.lerobot_items import assert_read
from tests.convert.exporting.robots import CAMERA, KEY, edited, frames, joined, packets, robot
from trajstore._app.cli import main
from trajstore._convert.lerobot import features as layout


@pytest.fixture
def old_lerobot(tmp_path):
    """Reads datasets with the LeRobot of another environment."""
    if not (python := os.environ.get("TRAJSTORE_LEROBOT_V21_PYTHON")):
        pytest.skip("TRAJSTORE_LEROBOT_V21_PYTHON names no Python with LeRobot 0.3")

    def read(*roots):
        out = tmp_path / "read.pickle"
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "PYTHONPATH": ""}
        command = [python, lerobot_items.__file__, out, *roots]
        subprocess.run(command, env=os.environ | offline, check=True)
        return pickle.loads(out.read_bytes())

    return read


def test_each_episode_has_its_own_files(path, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "FILES_A_CHUNK", 2)
    store, out = robot(path, trajstore.Video()), tmp_path / "out"
    store.set_attrs({1: {"success": True}})
    store.set_metadata({"subtasks": ["reach", "lift"]})
    assert not main(["export", str(path), str(out), "--format=lerobot", "--version=2.1"])
    store.to_lerobot(tmp_path / "new")

    assert (out / "data/chunk-001/episode_000002.parquet").exists()
    assert (out / f"videos/chunk-001/{KEY}/episode_000002.mp4").exists()
    assert packets(out) == packets(tmp_path / "new")
    back = trajstore.import_dataset(out, tmp_path / "back.traj")
    for name in store.schema:
        np.testing.assert_array_equal(joined(back, name), joined(store, name), strict=True)
    assert [episode.attrs.get("success") for episode in back] == [None, True, None]
    assert back.metadata == store.metadata | {"import": back.metadata["import"]}


def test_it_has_what_gr00t_reads(path, tmp_path, caplog):
    store = robot(path, trajstore.Video())
    store.add_columns(lambda episode: {"annotation.human.validity": [7] * episode.length})
    store.to_lerobot(tmp_path / "out", version="2.1")
    assert "in place of: 'annotation.human.validity'" in caplog.text
    assert json.loads((tmp_path / "out/meta/modality.json").read_text()) == {
        "state": {"state": {"start": 0, "end": 2, "original_key": "observation.state"}},
        "action": {"action": {"start": 0, "end": 3, "original_key": "action"}},
        "video": {"top": {"original_key": KEY}},
        "annotation": {"human.task_description": {"original_key": "task_index"}},
    }
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())
    assert stats["action"].keys() >= {"mean", "std", "min", "max", "q01", "q99"}


def test_a_video_that_begins_between_keyframes_becomes_pictures(path, tmp_path, caplog):
    store = robot(path, trajstore.Video())
    store.trim({2: (3, 17)})
    store.to_lerobot(tmp_path / "out", version="2.1")
    back = trajstore.import_dataset(tmp_path / "out", tmp_path / "back.traj")
    np.testing.assert_array_equal(joined(back, CAMERA), joined(store, CAMERA))
    assert "between keyframes" in caplog.text
    assert not packets(tmp_path / "out")


@pytest.mark.parametrize("version", ["2.0", 2.1, None])
def test_other_versions_are_refused(path, tmp_path, version):
    with pytest.raises(ValueError, match="'3.0', '2.1'"):
        robot(path).to_lerobot(tmp_path / "out", version=version)


def test_lerobot_reads_it(old_lerobot, tmp_path):
    views = {
        "video": robot(tmp_path / "video.traj", trajstore.Video()),
        "av1": robot(tmp_path / "av1.traj", trajstore.Video("av1")),
        "edited": edited(tmp_path / "edited.traj"),
        "jpeg": robot(tmp_path / "jpeg.traj", trajstore.Jpeg()),
        "depth": robot(
            tmp_path / "depth.traj",
            trajstore.Png(),
            camera=lambda *x: frames(*x)[..., 0].astype(np.uint16) * 250,
        ),
    }
    views["jpeg"].add_columns(lambda episode: {"image_time": episode["reward"]})
    for name, view in views.items():
        view.to_lerobot(tmp_path / name, version="2.1")
    reads = old_lerobot(*(tmp_path / name for name in views))
    for read, view in zip(reads, views.values(), strict=True):
        assert_read(read["columns"], view, view.schema)
        assert read["padded"] == [False, False, True]
        actions = joined(view, "action").astype(float)
        np.testing.assert_allclose(read["stats"]["action"]["std"], actions.std(0))
    assert [row["success"] for row in reads[2]["episodes"].values()] == [True, False, True, False]


def test_lerobot_reads_a_real_dataset(old_lerobot, samples, path, tmp_path):
    trajstore.import_dataset(samples / "lerobot/v21_unitree_g1", path, missing="skip")
    store = trajstore.open(path, "a")
    store.trim({episode.id: (0, 20) for episode in store})
    store.to_lerobot(tmp_path / "out", version="2.1")
    [read] = old_lerobot(tmp_path / "out")
    observed = [name for name in store.schema if name.startswith("observation")]
    assert_read(read["columns"], store, [*observed, "action", "task"])
