import json
import struct
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same, code
from trajstore._columns import stills
from trajstore._columns.schema import flatten
from trajstore._convert import convention

TFDS = Path(__file__).parent / "tfds"
LENGTHS = [5, 3, 4, 6, 7, 2]


def tags(episodes):
    found = []
    for episode in episodes:
        found.append(tag := episode.attrs["tag"])
        assert_same(episode["action"], code(tag, range(LENGTHS[tag])))
        assert episode["image"][:, 0, 0].tolist() == [[tag, t, 0] for t in range(LENGTHS[tag])]
    return found


@pytest.fixture
def toy(tmp_path):
    return sources.toy_rlds(tmp_path / "toy" / "0.10.0")


def test_rare_features_read_as_tfds_reads_them(imported):
    expected, store = json.loads((TFDS / "expected.json").read_text()), imported(TFDS)
    for episodes in (store, trajstore.stream(TFDS)):
        for episode, theirs in zip(episodes, expected, strict=True):
            assert episode.attrs == {**theirs["episode_metadata"], "success": theirs["success"]}
            steps = list(map(flatten, theirs["steps"]))
            for name in steps[0]:
                ours = episode[name.replace("is_terminal", "terminated")]
                assert convention.to_json(ours) == [step[name] for step in steps], name
            assert episode["truncated"].tolist() == [x["is_last"] > x["is_terminal"] for x in steps]
    kinds = {name.partition("/")[2]: str(column) for name, column in store.schema.items()}
    assert kinds["depth"] == "uint16[6, 8, 1] image"
    assert (kinds["ragged"], kinds["varying"]) == ("float32[*, 2]", "int32[*, 2]")
    assert (kinds["base/pose"], kinds["large"]) == ("float16[2]", "uint64")


def test_every_schema_of_open_x_is_read(samples, tmp_path, imported):
    files = sorted(samples.glob("rlds/oxe_schemas_only/*/*/features.json"))
    assert len(files) == 61
    for number, file in enumerate(files):
        leaves = list(sources.filled_in(features := json.loads(file.read_text())))
        example = {key + end: x for key, stored, _ in leaves for end, x in stored.items()}
        [episode] = imported(sources.write_rlds(tmp_path / str(number), features, [[example]]))
        attrs = flatten(episode.attrs)
        has_instruction = any(key.endswith("language_instruction") for key, _, _ in leaves)
        assert "task" in episode or not has_instruction, file
        for key, _, values in leaves:
            if key.startswith("steps/"):
                assert_same(episode[key[6:].replace("is_terminal", "terminated")], values)
            elif not key.endswith("episode_language_instruction"):
                assert attrs[key.removeprefix("episode_metadata/")] == convention.to_json(values)


def test_real_frames_pass_through_and_splits_are_announced(samples, imported, caplog):
    store = imported(source := samples / "rlds/octo_bridge_debug")
    assert (len(store), store.num_steps, "'val'" in caplog.text) == (25, 250, True)
    shard = next(source.rglob("*train.tfrecord*")).read_bytes()
    assert all(file in shard for file in store.encoded()[7]["observation/image_0"])
    both = imported(source, split="all", columns="action").episodes()
    assert both.split.value_counts().to_dict() == {"train": 25, "val": 25}


def test_what_is_left_out_is_not_decoded(toy, imported, monkeypatch):
    monkeypatch.setattr(stills, "decode", None)
    assert len(imported(toy)) == 6
    monkeypatch.setattr(stills, "check_file", None)
    assert list(imported(toy, columns=["action"]).schema) == ["action"]
    with pytest.raises(KeyError, match="'action', 'image', 'note'"):
        imported(toy, columns=["camera"])


@pytest.mark.parametrize("is_web", [False, True])
def test_open_x_names_are_found_in_a_mirror(toy, tmp_path, web, imported, monkeypatch, is_web):
    sources.toy_rlds(tmp_path / "toy" / "0.9.0", [[5]])
    monkeypatch.setenv("TRAJSTORE_OPENX_ROOT", web.url if is_web else str(tmp_path))
    assert tags(imported("openx:toy")) == tags(trajstore.stream("openx:toy")) == list(range(6))
    assert tags(trajstore.stream("openx:toy:0.9.0")) == [0]
    with pytest.raises(FileNotFoundError, match="no dataset 'toys'. Did you mean 'toy'"):
        trajstore.stream("openx:toys")
    with pytest.raises(FileNotFoundError, match="only '0.9.0', '0.10.0'"):
        trajstore.stream("openx:toy:1.0.0")


@pytest.mark.parametrize("honours_ranges", [False, True])
def test_an_unreliable_server_without_listings_gives_the_same(toy, web, honours_ranges):
    web.honours_ranges, web.lists = honours_ranges, False
    web.faults = cycle([503, "cut", None, "short", None])
    assert tags(trajstore.stream(f"{web.url}/toy/0.10.0")) == list(range(6))


@pytest.mark.parametrize(
    ("damage", "message", "left"),
    [
        (lambda data: data[:-5], "cut short in record 2", [0, 1, 2, 3, 4]),
        (lambda data: data[:40] + b"?" + data[41:], "checksum of record 0", [0, 1, 2, 4, 5]),
        (lambda data: b"?" + data[1:], "checksum of the length", [0, 1, 2]),
        (lambda data: b"", "cut short before record 0", [0, 1, 2]),
    ],
)
def test_a_damaged_shard_is_named_and_can_be_skipped(toy, path, caplog, damage, message, left):
    shard = toy / "toy-train.tfrecord-00002-of-00003"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(trajstore.CorruptionError, match=f"{shard.name}.*{message}.*missing='skip'"):
        trajstore.import_dataset(toy, path)
    assert tags(trajstore.import_dataset(toy, path, missing="skip")) == left
    assert shard.name in caplog.text


def test_a_partial_download_is_refused_before_any_work(toy, path):
    (toy / "toy-train.tfrecord-00000-of-00003").unlink()
    with pytest.raises(FileNotFoundError, match="00000-of-00003 is missing.*2 of 6.*'skip'"):
        trajstore.import_dataset(toy, path)
    assert not path.exists()
    assert tags(trajstore.stream(toy, missing="skip", max_episodes=2)) == [2, 3]


def test_sizes_and_nesting_past_the_limits_are_refused(toy):
    length = struct.pack("<Q", 1 << 50)
    (toy / "toy-train.tfrecord-00000-of-00003").write_bytes(length + sources.masked(length))
    with pytest.raises(ValueError, match="the limit is 2 GiB"):
        list(trajstore.stream(toy))
    (toy / "features.json").write_text('{"sequence":{"feature":' * 99 + "{}" + "}}" * 99)
    with pytest.raises(ValueError, match="features.json is nested too deeply"):
        trajstore.stream(toy)


def test_records_that_the_metadata_does_not_count_are_not_dropped(toy):
    file = toy / "dataset_info.json"
    file.write_text(file.read_text().replace('"3"]', '"2"]'))
    with pytest.raises(ValueError, match="goes on after the 2 episodes.*make that 3"):
        list(trajstore.stream(toy))
    file.write_text(file.read_text().replace('"2"]', "3]"))
    assert tags(trajstore.stream(toy)) == list(range(6))


def as_array_record(folder):
    """With the names and the options that TFDS gives its shards."""
    module = pytest.importorskip("array_record.python.array_record_module")
    for shard in list(folder.glob("*.tfrecord-*")):
        name, data = shard.name.replace("tfrecord", "array_record"), shard.read_bytes()
        writer = module.ArrayRecordWriter(str(folder / name), "group_size:1")
        while data:
            size = int.from_bytes(data[:8], "little")
            writer.write(data[12 : 12 + size])
            data = data[16 + size :]
        writer.close()
        shard.unlink()
    file = folder / "dataset_info.json"
    file.write_text(file.read_text().replace("tfrecord", "array_record"))


def test_array_record_shards_read_the_same(toy, web, imported):
    as_array_record(toy)
    assert tags(imported(toy)) == tags(imported(toy, workers=2)) == list(range(6))
    assert tags(trajstore.stream(f"{web.url}/toy/0.10.0")) == list(range(6))


@pytest.mark.parametrize(
    ("damage", "message", "left"),
    [
        (lambda data: data[:200], "damaged", [0, 1, 2]),
        (lambda data: data[:150] + b"???" + data[153:], "damaged", [0, 1, 2, 4, 5]),
        (lambda data: sources.LFS_POINTER, "Git LFS pointer", [0, 1, 2]),
    ],
)
def test_a_damaged_array_record_is_named_and_can_be_skipped(toy, damage, message, left):
    as_array_record(toy)
    shard = toy / "toy-train.array_record-00002-of-00003"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(trajstore.Error, match=f"{shard.name}.*{message}.*missing='skip'"):
        list(trajstore.stream(toy))
    assert tags(trajstore.stream(toy, missing="skip")) == left


def test_the_shards_that_are_there_count_before_the_declared_format_and_name(toy):
    sources.edit_json(file := toy / "dataset_info.json", name="renamed")
    file.write_text(file.read_text().replace("tfrecord", "array_record"))
    assert tags(trajstore.stream(toy)) == list(range(6))
    assert "is 'renamed', but its shards are named 'toy'" in trajstore.plan_import(toy).decisions[0]


def test_an_episode_without_steps_is_left_out(tmp_path, imported, caplog):
    store = imported(sources.toy_rlds(tmp_path / "toy", [[0, 3], [4, 0]]))
    assert tags(store) == [1, 2]
    assert "00000-of-00002 has no steps" in caplog.text


def test_a_feature_that_the_records_lack_is_named_and_can_be_excluded(toy):
    file = toy / "features.json"
    file.write_text(file.read_text().replace('"note"', '"remark"'))
    with pytest.raises(trajstore.CorruptionError, match="'steps/remark'.*exclude='remark'"):
        list(trajstore.stream(toy))
    assert tags(trajstore.stream(toy, exclude="remark")) == list(range(6))


def test_a_template_cannot_leave_the_folder(toy):
    file = toy / "dataset_info.json"
    file.write_text(file.read_text().replace('"train"', '"train", "filepathTemplate": "../x"'))
    with pytest.raises(PermissionError, match="outside"):
        trajstore.stream(toy)


def test_integers_that_do_not_fit_their_declared_type_are_refused(tmp_path):
    step = {"featuresDict": {"features": {"x": {"tensor": {"dtype": "uint8", "shape": {}}}}}}
    features = {"featuresDict": {"features": {"steps": {"sequence": {"feature": step}}}}}
    source = sources.write_rlds(tmp_path / "x", features, [[{"steps/x": np.array([300])}]])
    with pytest.raises(trajstore.CorruptionError, match="no uint8"):
        list(trajstore.stream(source))
