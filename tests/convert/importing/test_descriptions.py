"""What the files that describe a dataset give a store, and what is said when they are at fault."""

import io
import json

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from PIL import Image

import trajstore
from tests.convert.importing import sources
from tests.convert.importing.sources import edit_json, edit_rows
from tests.episodes import assert_same


@pytest.fixture
def toy(tmp_path):
    return sources.toy_lerobot(tmp_path / "toy", "v2.1", [2, 3])


def declare(source, features):
    file = source / "meta/info.json"
    edit_json(file, features=json.loads(file.read_text())["features"] | features)


@pytest.mark.parametrize(
    ("given", "names"),
    [
        (["hip", "knee"], ["hip", "knee"]),
        ([["hip", "knee"]], ["hip", "knee"]),
        ({"motors": ["hip", "knee"]}, ["hip", "knee"]),
        ({"knee": 1, "hip": 0}, ["hip", "knee"]),
        ({"left": ["grip"], "right": ["grip"]}, ["left.grip", "right.grip"]),
        (["grip", "grip"], ["grip.0", "grip.1"]),
        (["state"], None),
        (None, None),
    ],
)
def test_joint_names_are_kept_in_each_spelling(toy, imported, given, names):
    declare(toy, {"observation.state": {"dtype": "float64", "shape": [2], "names": given}})
    expected = {"names": {"observation/state": names}} if names else {}
    metadata = imported(toy).metadata
    assert metadata == {"fps": 30, "robot_type": "toy", "import": metadata["import"], **expected}


def test_names_follow_their_column(toy, imported):
    edit_rows(toy, "data/*/*", lambda row: {"actions": [row.pop("action"), 0], **row})
    declare(toy, {"actions": {"dtype": "int64", "shape": [2], "names": ["x", "y"]}})
    assert imported(toy).metadata["names"] == {"action": ["x", "y"]}
    assert imported(toy, rename={"actions": "move"}).metadata["names"] == {"move": ["x", "y"]}
    assert "names" not in imported(toy, exclude="action").metadata


def test_real_joint_names_are_kept(samples, imported):
    store = imported(samples / "lerobot/v21_unitree_g1", missing="skip", columns="action")
    assert store.metadata["names"]["action"][3] == "kLeftElbow"


def test_subtasks_and_depth_parameters_are_kept(tmp_path, imported):
    source = sources.toy_lerobot(tmp_path / "toy", "v3.0", [2, 3])
    subtasks = pd.DataFrame({"subtask_index": [1, 0]}, index=["lift", "reach"])
    subtasks.to_parquet(source / "meta/subtasks.parquet")
    depth = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    info = {f"video.{key}": x for key, x in depth.items()}
    info |= {"is_depth_map": True, "depth_unit": "mm", "video.codec": "hevc"}
    declare(source, {"observation.images.top": {"dtype": "video", "info": info}})
    metadata = imported(source).metadata
    assert metadata["subtasks"] == ["reach", "lift"]
    assert metadata["depth"] == {"observation/images/top": depth | {"depth_unit": "mm"}}


def test_language_annotations_are_kept_whether_or_not_an_episode_has_any(toy, imported):
    said = [{"role": "user", "content": "stop", "style": None}]
    edit_rows(toy, "data/*/*", lambda row: row | {"language_events": said * (row["action"] == 101)})
    assert [list(x["language_events"]) for x in imported(toy)] == [[[], []], [[], said, []]]


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_tiff_depth_is_kept_bit_for_bit(toy, imported, dtype):
    def depth(code):
        return (np.arange(48).reshape(6, 8) * 1000.37 + code).astype(dtype)

    def with_depth(row):
        Image.fromarray(depth(row["action"])).save(file := io.BytesIO(), "TIFF", compression="raw")
        return row | {"observation.depth": {"bytes": file.getvalue(), "path": "frame-000000.tiff"}}

    edit_rows(toy, "data/*/*", with_depth)
    store = imported(toy)
    assert store.schema["observation/depth"].kind == "image"
    assert_same(
        store[1]["observation/depth"], np.stack([depth(100 + t) for t in range(3)])[..., None]
    )


def test_numbers_written_as_text_read_the_same(toy):
    def described():
        return [(x.length, x.attrs, list(x["task"])) for x in trajstore.stream(toy)]

    expected = described()
    edit_json(toy / "meta/info.json", fps="30", chunks_size="2", total_episodes="2.0")
    declare(toy, {"observation.state": {"dtype": "float64", "shape": ["2"]}})
    edit_rows(
        toy,
        "meta/*.jsonl",
        lambda row: {k: str(x) if type(x) is int else x for k, x in row.items()},
    )
    assert described() == expected


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("info.json", '"fps"', '"rate"', "info.json has no 'fps'"),
        (
            "info.json",
            '"fps": 30',
            '"fps": "30 Hz"',
            "'fps' in .*json must be a number, not '30 Hz'",
        ),
        ("info.json", '"fps": 30', '"fps": 0', "'fps' in .*info.json must be above 0"),
        ("info.json", '"dtype"', '"type"', "has no 'features/observation.images.top/dtype'"),
        ("info.json", '"video_path"', '"videos"', "info.json has no 'video_path'"),
        ("info.json", "{video_key}", "{camera}", "'video_path' in .* unknown field {camera}"),
        ("info.json", '"fps": 30', '"fps": 30,', r"info.json is not valid JSON.*\(line 3, col"),
        ("info.json", "v2.1", "v4.0", "'codebase_version' in .*info.json is 'v4.0'"),
        ("episodes.jsonl", 'index": 1', 'id": 1', "line 2 of .*jsonl has no 'episode_index'"),
        ("episodes.jsonl", "3}", "3", "line 2 of .*episodes.jsonl is not valid JSON"),
        ("episodes.jsonl", "3}", "3.5}", "'length' in line 2 of .* must be a whole number"),
        ("tasks.jsonl", '"task":', '"text":', "line 1 of .*tasks.jsonl has no 'task'"),
    ],
)
def test_an_error_names_the_file_and_the_field(toy, name, old, new, message):
    file = toy / "meta" / name
    file.write_text(file.read_text("utf-8").replace(old, new), "utf-8")
    with pytest.raises(trajstore.Error, match=message):
        trajstore.stream(toy)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("dataset_info.json", '"splits"', '"parts"', "dataset_info.json has no 'splits'"),
        ("dataset_info.json", '"3"]', '"many"]', "'splits/0/shardLengths' in .* whole numbers"),
        ("features.json", '"dtype": "int64", ', "", "features.json has no .*action/tensor/dtype"),
    ],
)
def test_an_error_names_the_field_of_rlds(tmp_path, name, old, new, message):
    file = sources.toy_rlds(tmp_path / "toy") / name
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(trajstore.CorruptionError, match=message):
        trajstore.stream(file.parent)


def toy_zarr(folder):
    root = zarr.open_group(folder, mode="w", zarr_format=2)
    root["data/action"], root["meta/episode_ends"] = np.arange(1, 6), np.array([2, 5])
    return folder


def toy_robomimic(folder):
    folder.mkdir()
    with h5py.File(folder / "demo.hdf5", "w") as root:
        for e in range(2):
            root.create_group(f"data/demo_{e}").update(actions=[e, e, e], dones=[0, 1, 1])
    return folder


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: sources.toy_lerobot(folder, "v2.1", [2, 3]),
        lambda folder: sources.toy_lerobot(folder, "v3.0", [2, 3], per_file=1),
        sources.toy_rlds,
        toy_zarr,
        toy_robomimic,
    ],
)
def test_a_pointer_in_place_of_any_file_is_named(tmp_path, make):
    source = make(tmp_path / "toy")
    unread = (".zgroup", ".zattrs")
    for file in [x for x in source.rglob("*") if x.is_file() and x.name not in unread]:
        data = file.read_bytes()
        file.write_bytes(sources.LFS_POINTER)
        with pytest.raises(FileNotFoundError, match=f"{file} is a Git LFS pointer"):
            list(trajstore.stream(source))
        file.write_bytes(data)


def test_robomimics_dones_is_no_terminal_state_unless_renamed(tmp_path, imported):
    store = imported(source := toy_robomimic(tmp_path / "toy"))
    assert (list(store.schema), store[1]["done"].tolist()) == (["action", "done"], [0, 1, 1])
    assert "terminated" in imported(source, rename={"dones": "terminated"}).schema
