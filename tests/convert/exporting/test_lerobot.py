"""Exports to LeRobot, as trajstore imports them again."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.convert.exporting.robots import (
    CAMERA,
    KEY,
    edited,
    features,
    frames,
    joined,
    of_codec,
    packets,
    robot,
    steps,
)
from trajstore._app.cli import main
from trajstore._convert.lerobot import features as layout
from trajstore._convert.lerobot import video_export
from trajstore._read import selection


def round_trip(view, folder, **options):
    view.to_lerobot(folder / "out", **options)
    back = trajstore.import_dataset(folder / "out", folder / "back.traj")
    assert [episode.length for episode in back] == [episode.length for episode in view]
    return back


def assert_columns(back, view, names=None):
    for name in names or view.schema:
        np.testing.assert_array_equal(joined(back, name), joined(view, name), name, strict=True)


@pytest.mark.parametrize("is_small", [False, True])
def test_an_edited_store_comes_back_whole(path, tmp_path, monkeypatch, is_small):
    store = edited(path)
    if is_small:  # Blocks end inside groups, and each episode gets its own files and chunk.
        monkeypatch.setattr(selection, "BLOCK_BYTES", 8000)
        for limit in ("DATA_FILE_BYTES", "VIDEO_FILE_BYTES", "FILES_A_CHUNK"):
            monkeypatch.setattr(layout, limit, 1)
    back = round_trip(store, tmp_path)
    assert_columns(back, store)
    for ours, theirs in zip(store, back, strict=True):
        assert ours.attrs.items() <= theirs.attrs.items()
    assert features(tmp_path / "out")[KEY]["dtype"] == "video"
    assert features(tmp_path / "out")["action"]["names"] == ["x", "y", "grip"]
    assert len(packets(tmp_path / "out")) == store.num_steps + 3 + 1 + 5
    assert len(list((tmp_path / "out").rglob("*.mp4"))) == (4 if is_small else 2)


@pytest.mark.parametrize(
    ("encoder", "colours"),
    [("mpeg4", {"colorspace": 1, "color_range": 2}), ("libx265", {}), ("libvpx-vp9", {})],
)
def test_other_programs_packets_are_copied(tmp_path, encoder, colours):
    store = of_codec(tmp_path, encoder, **colours)
    assert_columns(round_trip(store, tmp_path, fps=30), store, [CAMERA])
    assert packets(tmp_path / "out")[:15] == packets(tmp_path / "source")[:15]


def test_a_file_ends_before_its_times_grow_too_coarse(path, tmp_path):
    store = robot(path, trajstore.Video())
    assert_columns(round_trip(store, tmp_path, fps=0.03), store, [CAMERA])
    rows = pq.read_table(tmp_path / "out" / layout.EPISODES_PATH).to_pydict()
    assert rows[f"videos/{KEY}/file_index"] == [0, 1, 1]
    assert max(rows[f"videos/{KEY}/to_timestamp"]) <= video_export.MAX_SECONDS


@pytest.mark.parametrize("cause", ["padded", "grey", "resized", "skips", "only some"])
def test_video_that_cannot_be_copied_keeps_its_pixels(path, tmp_path, caplog, cause):
    cameras = {"padded": lambda *x: frames(*x, 63, 95), "grey": lambda *x: frames(*x)[..., 0]}
    view = robot(path, trajstore.Video(), camera=cameras.get(cause, frames))
    if cause == "resized":
        view = view.resized({CAMERA: (32, 48)})
    if cause == "skips":
        view = view.map(lambda episode: {CAMERA: episode[CAMERA][::2]}, tmp_path / "half.traj")
    if cause == "only some":
        trajstore.open(path, "a", encodings={CAMERA: trajstore.Jpeg()}).append(steps(3, 4))
    assert_columns(round_trip(view.refresh(), tmp_path, fps=30), view)
    assert any("PNG" in text and cause in text for text in caplog.messages)
    assert not list((tmp_path / "out").rglob("*.mp4"))


@pytest.mark.parametrize("encoding", [trajstore.Jpeg(), trajstore.Png()])
def test_files_are_not_encoded_again(path, tmp_path, caplog, encoding):
    store = robot(path, encoding)
    store.encoded().to_lerobot(tmp_path / "out")
    assert not caplog.messages
    cells = pq.read_table(tmp_path / "out/data/chunk-000/file-000.parquet")[KEY].to_pylist()
    assert [x["bytes"] for x in cells] == [
        x for episode in store.encoded() for x in episode[CAMERA]
    ]


def test_depth_subtasks_and_flags_come_back(path, tmp_path):
    store = trajstore.open(path, "x", encodings={"observation/depth": trajstore.Png()})
    depth = frames(0, 3)[..., :1].astype(np.uint16) * 250
    store.append(
        {"observation/depth": depth, "subtask_index": [1, 0, 1], "terminated": [False, False, True]}
    )
    parameters = {"observation/depth": {"depth_unit": "mm"}}
    store.set_metadata({"fps": 5, "depth": parameters, "subtasks": ["reach", "grasp"]})
    back = round_trip(store, tmp_path)
    assert_columns(back, store)
    assert back.metadata == store.metadata | {"import": back.metadata["import"]}
    assert "next.done" in features(tmp_path / "out")


def test_what_is_lost_is_named(store, tmp_path, caplog):
    columns = {"x": np.arange(3.0), "one": np.ones((3, 1)), "timestamp": np.array([5, 5.2, 5.3])}
    store.append(trajstore.Episode(columns, {"x": 3.0}, {"mixed": 1, "length": 9}, complete=False))
    store.append(trajstore.Episode(columns, {"x": 3.0}, {"mixed": "a", "task": "lift"}))
    store.set_metadata({"licence": "MIT"})
    back = round_trip(store, tmp_path, fps=10)
    for words in ["final values of: 'x'", "incomplete the episodes: 0", "'mixed'", "'length'"]:
        assert words in caplog.text
    for words in ["'licence'", "empty in the episodes: 0", "'source_timestamp'", "LeRobot: 'one'"]:
        assert words in caplog.text
    assert back[0]["source_timestamp"].tolist() == [5, 5.2, 5.3]
    assert joined(back, "task").tolist() == [""] * 3 + ["lift"] * 3


@pytest.mark.parametrize("fps", [None, 0, float("nan"), "30", True])
def test_the_rate_is_never_guessed(store, tmp_path, fps):
    store.append({"x": np.arange(3)})
    with pytest.raises(ValueError, match="fps"):
        store.to_lerobot(tmp_path / "out", fps)


def test_columns_that_would_share_a_name_are_refused(store, tmp_path):
    store.append({"a": {"b": [1]}, "a.b": [2]})
    with pytest.raises(trajstore.SchemaError, match="one name"):
        store.to_lerobot(tmp_path / "out", 10)


def test_the_command_takes_a_rate(path, tmp_path):
    robot(path)
    assert not main(["export", str(path), str(tmp_path / "out"), "--format=lerobot", "--fps=15"])
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 15


@pytest.mark.parametrize("name", ["v21_unitree_g1", "v30_rebot"])
def test_a_real_dataset_is_edited_and_comes_back(samples, path, tmp_path, name):
    trajstore.import_dataset(samples / "lerobot" / name, path, missing="skip")
    store = trajstore.open(path, "a")
    store.trim({episode.id: (21, 60) for episode in store})
    store.set_attrs({episode.id: {"good": True} for episode in store})
    store.add_columns(lambda episode: {"twice": 2 * episode["action"]})
    back = round_trip(store, tmp_path)
    assert set(back.schema) == set(store.schema)
    counters = {"timestamp", "frame_index", "episode_index", "index", "task_index"}
    assert_columns(back, store, store.schema.keys() - counters)
    assert back.metadata == store.metadata | {"import": back.metadata["import"]}
    assert all(episode.attrs["good"] for episode in back)
    assert set(packets(tmp_path / "out")) <= set(packets(samples / "lerobot" / name))


def test_a_task_that_an_attribute_contradicts_is_named(store, tmp_path, caplog):
    for attrs in ({"tasks": "lift"}, {"task": "drop"}, {"success": True}, {"success": "no"}):
        store.append({"action": [0.0, 1.0], "task": ["lift"] * 2}, attrs=attrs)
    back = round_trip(store, tmp_path, fps=10)
    assert back[1]["task"] == ["lift"] * 2
    assert back[1].attrs["source_task"] == "drop"
    assert "'task' is not the steps' task" in caplog.text
    assert "not of one type: 'success'" in caplog.text
    assert "'tasks'" not in caplog.text
