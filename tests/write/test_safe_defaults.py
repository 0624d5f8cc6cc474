"""Nothing is destroyed, leaked or left stale unless the user asks for it."""

import base64
import copy
import json
import pickle
import re

import numcodecs
import numpy as np
import pytest
import zstandard

import trajstore
from tests.episodes import contents, episode, filled, inventory, segment_files

pytestmark = pytest.mark.usefixtures("no_sync")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.traj"


def holds(folder, secret):
    return any(secret in data for data in contents(folder).values())


def test_only_set_capacity_evicts_at_once(path):
    store = filled(path, [4] * 5)
    with pytest.raises(trajstore.ArgumentError, match=r"20 steps.*set_capacity\(9\)"):
        trajstore.open(path, "a", capacity=9)
    assert (store.refresh().num_steps, store.capacity) == (20, None)
    assert trajstore.open(path, "a", capacity=20).capacity == 20
    store.set_capacity(9)
    assert list(store.episode_ids) == [3, 4]
    store.set_capacity(None)
    store.append(episode(5, 30))
    assert (trajstore.open(path).num_steps, trajstore.open(path).capacity) == (38, None)


def test_a_store_is_sound_after_its_capacity_is_lifted(path):
    store = trajstore.open(path, "x", capacity=10)
    for number in range(140):
        store.append({"x": [number]})
    store.set_capacity(None)
    assert store.verify() == []


@pytest.mark.parametrize("is_deleted", [False, True])
@pytest.mark.parametrize("harm", [lambda data: None, lambda data: data[: len(data) // 2]])
def test_a_version_with_a_lost_or_cut_file_is_not_restored(path, harm, is_deleted):
    store = filled(path, [3])
    store.tag("first")
    [file] = segment_files(path)
    store.append(episode(1, 4))
    store.delete([0] if is_deleted else [])
    data = harm(file.read_bytes())
    file.unlink() if data is None else file.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match="nothing was changed") as caught:
        store.restore("first")
    store.vacuum()
    assert caught.value.file == str(file)
    assert inventory(trajstore.open(path).filter(ids=[1])) == [(1, 0, 4, True)]


def test_a_version_with_one_flipped_bit_is_not_restored(path):
    store = filled(path, [300])
    store.tag("first")
    [file] = segment_files(path)
    store.delete([0])
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match="damaged"):
        store.restore("first")


@pytest.mark.parametrize("by_writer", [False, True])
def test_encodings_wait_for_the_first_data_of_any_handle(path, by_writer):
    trajstore.open(path, "x", encodings={"cameras": trajstore.Png(), "contacts": "list"})
    trajstore.open(path, "a", encodings={"note": "json"})
    store = trajstore.open(path, "a")
    step = {"cameras": {"top": np.zeros((1, 8, 8), np.uint8)}, "contacts": [[1.0]], "note": ["a"]}
    if by_writer:
        with store.writer() as writer:
            writer.extend(step, done=[True])
    else:
        store.append(step)
    assert [column.kind for column in store.schema.values()] == ["image", "list", "json"]


def test_a_misspelt_encoding_of_an_earlier_run_is_named_and_blocks_nothing(path, caplog):
    frames = {"camera": np.zeros((1, 8, 8), np.uint8)}
    with pytest.raises(trajstore.SchemaError, match="camra"):
        trajstore.open(path, "x", encodings={"camra": trajstore.Png()}).append(frames)
    store = trajstore.open(path, "a", encodings={"camera": trajstore.Png()})
    store.append(frames)
    assert store.schema["camera"].kind == "image"
    assert "'camra', which is no column" in caplog.text


def test_a_codec_that_another_handle_gave_is_not_trusted(path):
    trajstore.open(path, "x", encodings={"x": numcodecs.Pickle()})
    with pytest.raises(trajstore.NotAllowedError, match="pickle"):
        trajstore.open(path, "a").append({"x": [1, 2]})


def test_a_new_codec_is_kept_though_its_handle_appends_nothing(store, path):
    store.append({"x": np.zeros(5000)})
    trajstore.open(path, "a", encodings={"x": None})
    trajstore.open(path, "a").append({"x": np.zeros(5000)})
    assert max(file.stat().st_size for file in segment_files(path)) > 40_000


SECRET = np.frombuffer(b"face of a bystander!", np.uint8)
REMOVALS = {
    "delete": lambda store: store.delete([1]),
    "trim the start": lambda store: store.trim({1: (3, None)}),
    "trim the end": lambda store: store.trim({1: (None, 1)}),
    "drop": lambda store: store.drop_columns("camera"),
    "replace": lambda store: store.add_columns(lambda x: {"camera": x["camera"] * 0}, replace=True),
    "evict": lambda store: store.set_capacity(5),
}


def with_secret(path):
    store = trajstore.open(path, "x", encodings={"camera": None})
    frames = np.zeros((3, 5, len(SECRET)), np.uint8)
    frames[1, 2] = SECRET
    store.extend({"camera": rows, "step": 10 * i + np.arange(5)} for i, rows in enumerate(frames))
    assert holds(path, SECRET.tobytes())
    return store


@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("is_tagged", [False, True])
def test_a_copy_has_nothing_that_was_removed(path, out, removal, is_tagged):
    store = with_secret(path)
    REMOVALS[removal](store)
    for name in ("one", "two") if is_tagged else ():
        store.tag(name)
    copied = store.copy(out)
    assert not holds(out, SECRET.tobytes())
    assert copied.to_pandas().equals(store.to_pandas())
    assert copied.episodes().equals(store.episodes())
    assert (copied.verify(), len(segment_files(out))) == ([], 1)


def dictionaries(folder):
    for file in segment_files(folder):
        for text in re.findall(rb'"dictionary":"([^"]+)"', file.read_bytes()):
            yield zstandard.decompress(base64.b64decode(text))


@pytest.mark.parametrize("is_copied", [False, True])
@pytest.mark.parametrize("is_corrected", [False, True], ids=["deleted", "corrected"])
def test_a_dictionary_forgets_frames_that_are_gone(path, out, is_copied, is_corrected):
    scene = np.random.default_rng(0).integers(0, 255, 4000, np.uint8)
    frames = np.tile(scene, (2, 600, 1))
    frames[0, :, 100:120] = SECRET
    store = trajstore.open(path, "x", encodings={"camera": trajstore.ZstdDictionary()})
    for rows in frames:
        store.append({"camera": rows})
    if is_corrected:
        store.set_values({0: {"camera": scene}})
    else:
        store.delete([0])
    store.vacuum()
    assert any(SECRET.tobytes() in one for one in dictionaries(path))
    if is_copied:
        store = store.copy(out)
    else:
        store.compact()
        store.vacuum()
    assert {SECRET.tobytes() in one for one in dictionaries(out if is_copied else path)} == {False}
    assert np.array_equal(store[1]["camera"], frames[1])


def test_a_copy_keeps_what_a_tag_holds(path, out):
    store = with_secret(path)
    store.tag("raw")
    store.delete([1])
    assert list(store.copy(out).episode_ids) == [0, 2]
    assert trajstore.open(out, at="raw")[1]["camera"][2].tobytes() == SECRET.tobytes()


FORGETTINGS = {
    "delete": lambda store: store.delete([1]),
    "drop": lambda store: store.set_attrs(drop="who"),
    "overwrite": lambda store: store.set_attrs({1: {"who": "anonymous"}}),
}


@pytest.mark.parametrize("forget", FORGETTINGS)
@pytest.mark.parametrize("commits", [0, 70])
def test_a_vacuum_leaves_no_removed_attribute(store, path, forget, commits):
    store.extend(trajstore.Episode({"x": [i]}, None, {"who": f"badge-{i}"}) for i in range(3))
    reader = trajstore.open(path)
    for number in range(commits):
        store.append({"x": [number]})
    FORGETTINGS[forget](store)
    table = store.episodes()
    store.vacuum()
    assert not holds(path, b"badge-1")
    assert trajstore.open(path).episodes().equals(table)
    assert reader.refresh().episodes().equals(table)
    assert store.verify() == []


def test_a_vacuum_leaves_no_removed_metadata(store, path):
    store.set_metadata({"site": {"address": "12 Hidden Lane", "floor": 2}})
    store.set_metadata({"site": {"address": None}})
    store.vacuum()
    assert not holds(path, b"Hidden")
    assert trajstore.open(path).metadata == {"site": {"floor": 2}}


def test_a_vacuum_keeps_the_history_if_nothing_was_removed(path):
    store = filled(path, [2, 2])
    store.set_attrs({0: {"success": True}})
    store.vacuum()
    assert store.history().number.tolist() == [0, 1, 2, 3]


def test_an_episode_that_lost_its_beginning_shows_its_start(path):
    store = filled(path, [6, 6])
    store.trim({1: (4, None)})
    assert store.episodes().start.tolist() == [0, 4]


def test_attributes_metadata_and_tags_refuse_changes_that_would_not_be_stored(store):
    attrs = {"seed": 1, "labels": ["a"], "config": {"rate": 2}}
    store.append({"x": [0, 1]}, attrs=attrs)
    store.set_metadata(attrs)
    for values in (store[0].attrs, store[0][:1].attrs, store.metadata):
        for change in (
            lambda x: x.__setitem__("seed", 2),
            lambda x: x.update(seed=2),
            lambda x: x.pop("seed"),
            lambda x: x["labels"].append("b"),
            lambda x: x["config"].clear(),
        ):
            with pytest.raises(TypeError, match="set_attrs|set_metadata"):
                change(values)
            change(copy.deepcopy(values))
        assert (
            values == json.loads(json.dumps(values)) == pickle.loads(pickle.dumps(values)) == attrs
        )
        assert (values | {"seed": 2})["seed"] == 2
    with pytest.raises(AttributeError):
        store[0].attrs = {}
    with pytest.raises(TypeError, match="untag"):
        store.tags["raw"] = 0


def test_the_table_of_episodes_sets_no_attribute_that_it_leaves_alone(store):
    given = [{"gain": 1, "ok": True}, {"gain": 0.5, "ok": 1}, {"gain": 2, "count": 2**60}, {}]
    store.extend(trajstore.Episode({"x": [0]}, None, attrs) for attrs in given)
    table = store.episodes()
    table.loc[2, "gain"] = 2.5
    store.set_attrs(table)
    given[2]["gain"] = 2.5
    assert json.dumps([stored.attrs for stored in store]) == json.dumps(given)


@pytest.fixture
def walks(store):
    """Two episodes of nine steps at 30 Hz, whose position is the number of the step."""
    for _ in range(2):
        columns = {"obs": {"position": np.arange(9.0)}, "action": np.ones(9)}
        store.append(columns, {"obs": {"position": 9.0}}, {"fps": 30})
    store.set_metadata({"fps": 30})
    return store


def shift_in_place(stored):
    stored["obs/position"][:] += 100
    return stored


@pytest.mark.parametrize(
    "passes_on",
    [lambda x: {"new": {"position": x["obs/position"]}}, lambda x: {"new": x["obs"]}],
)
def test_a_column_that_a_mapping_passes_on_keeps_its_final_value(walks, out, passes_on):
    assert walks.map(passes_on, out)[1].final["new/position"] == 9


@pytest.mark.parametrize(
    "shift",
    [
        shift_in_place,
        lambda x: dict(shift_in_place(x)),
        lambda x: shift_in_place(x)[2:],
        lambda x: shift_in_place(x[2:]),
        lambda x: shift_in_place(x | {"more": np.ones(9)}),
        lambda x: shift_in_place(x) | {"more": np.ones(9)},
        lambda x: x | {"obs/position": x["obs/position"] + 100},
    ],
)
def test_a_changed_column_never_keeps_its_old_final_value(walks, out, caplog, shift):
    mapped = walks.map(shift, out)
    assert mapped[0]["obs/position"][-1] == 108
    assert not mapped.schema["obs/position"].final
    assert "no final values of 'obs/position'" in caplog.text


def test_an_episode_that_was_changed_in_place_is_not_appended_with_its_old_final(walks):
    with pytest.raises(trajstore.SchemaError, match="changed in place"):
        walks.append(shift_in_place(walks[0]))


def test_replacing_a_column_loses_its_final_values_only_when_asked(walks):
    def doubled(stored):
        return {"obs/position": stored["obs/position"] * 2}

    with pytest.raises(trajstore.SchemaError, match="would lose its final values"):
        walks.add_columns(doubled, replace=True)
    assert walks.refresh()[0].final["obs/position"] == 9
    walks.add_columns(lambda stored: trajstore.Episode(doubled(stored)), replace=True)
    assert not walks.schema["obs/position"].final


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(
    ("resample", "fps"),
    [
        (lambda x: {"action": x["action"] * 2}, 30),
        (lambda x: {"action": x["action"][2:]}, 30),
        (lambda x: x[1:5] | {"more": np.ones(4)}, 30),
        (lambda x: {"action": x["action"][::3]}, 10),
        (lambda x: {"action": x["action"][::4]}, 7.5),
        (lambda x: {"action": x["action"][:: 1 + x.id]}, None),
        (lambda x: {"action": x["action"].repeat(2)}, None),
        (lambda x: {"action": x["action"][[0, 3, 6]]}, None),
    ],
)
def test_the_rate_follows_the_steps_or_goes(walks, out, resample, fps, workers):
    mapped = walks.map(resample, out, workers=workers)
    assert mapped.metadata.get("fps") == fps
    assert mapped[1].attrs.get("fps") in ([fps] if fps else [None, 15])


def test_a_merge_gives_no_rate_to_a_source_that_has_none(walks, out, tmp_path):
    other = walks.copy(tmp_path / "other")
    trajstore.open(other.path, "a").set_metadata({"fps": None})
    assert "fps" not in trajstore.merge([walks, other.refresh()], out).metadata


def test_a_next_whose_json_keys_come_in_another_order_cuts_nothing(path):
    store = trajstore.open(path, "x", encodings={"goal": "json"})
    with store.writer() as writer:
        for t in range(3):
            writer.add({"goal": {"x": t, "y": 1}}, done=t == 2, next={"goal": {"y": 1, "x": t + 1}})
    assert store.episodes().length.tolist() == [3]


def test_an_export_names_the_trimmed_frames_that_its_video_needs(path, tmp_path, caplog):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video(keyframe_interval=10)})
    store.append({"camera": np.zeros((20, 32, 32, 3), np.uint8), "action": np.ones((20, 2))})
    store.trim({0: (4, None)})
    store.to_lerobot(tmp_path / "export", fps=10)
    assert "also hold 4 frames from before" in caplog.text
