"""Attributes and metadata."""

import numpy as np
import pandas as pd
import pytest

import trajstore
from tests.episodes import contents, episode, filled, inventory, stream
from tests.write.editing.stores import added, data_files, everything
from trajstore._format import state

NAMES = {"obs/state": ["x", "y", "z"]}


def attrs_of(view):
    return {stored.id: stored.attrs for stored in view}


def test_attributes_are_merged_and_dropped(store, path):
    store.set_attrs({1: {"success": True, "note": "é"}, np.int64(3): {"score": np.float32(0.5)}})
    store.set_attrs({1: {"note": [1, None]}})
    store.set_attrs({3: {}}, drop="tag")
    expected = {0: {"tag": 0}, 1: {"tag": 1, "success": True, "note": [1, None]}}
    expected |= {2: {"tag": 2}, 3: {"score": 0.5}}
    assert attrs_of(store) == attrs_of(trajstore.open(path)) == expected
    store.set_attrs(drop=["tag", "note", "score"])
    assert attrs_of(trajstore.open(path)) == {0: {}, 1: {"success": True}, 2: {}, 3: {}}


def test_the_table_of_episodes_can_come_back_with_more_columns(store):
    table = store.episodes()
    table["grade"] = pd.array([2**60 + 1, None, 3, None], "Int64")
    store.set_attrs(table)
    assert [x.attrs.get("grade", "none") for x in store] == [2**60 + 1, "none", 3, "none"]
    assert set(store[0].attrs) == {"tag", "grade"}
    pd.testing.assert_frame_equal(store.episodes(), table)


@pytest.mark.parametrize(
    ("attrs", "error", "cause"),
    [
        ({0: {"a": 1}, 9: {"a": 1}}, trajstore.MissingEpisodeError, "no episode 9"),
        ({0: {"a": 1}, 1: {"a": object()}}, trajstore.SchemaError, "episode 1"),
        ({0: True}, trajstore.SchemaError, "mapping"),
        ({"0": {}}, trajstore.Error, "ids"),
        ([{"a": 1}], TypeError, "not list"),
        (pd.DataFrame({"a": [1, 2]}, index=[1, 1]), ValueError, "twice"),
        (pd.DataFrame({"episode": [3], "a": [1]}), ValueError, "set_index"),
        (pd.DataFrame({"length": [99]}), ValueError, "computed"),
    ],
)
def test_bad_attributes_change_nothing(store, path, attrs, error, cause):
    before = contents(path)
    with pytest.raises(error, match=cause):
        store.set_attrs(attrs)
    assert contents(path) == before


def test_a_filter_sees_new_attributes_only_after_a_refresh(store):
    store.set_attrs({key: {"good": key == 0} for key in range(4)})
    view = store.filter(lambda episodes: episodes.good)
    store.set_attrs({0: {"good": False}, 2: {"good": True}})
    assert attrs_of(view) == {0: {"tag": 0, "good": True}}
    assert view.refresh().episode_ids.tolist() == [2]


def test_a_running_episode_keeps_the_attributes_that_it_was_given(path):
    store = trajstore.open(path, "x")
    with store.writer() as writer:
        stream(writer, 0, 0, 2)
        writer.flush()
        store.set_attrs({0: {"success": True}})
        stream(writer, 0, 2, 4, done=True)
    store.compact()
    assert attrs_of(trajstore.open(path)) == {0: {"tag": 0, "success": True}}


def test_attributes_outlive_checkpoints_compaction_and_copies(store, path, tmp_path, monkeypatch):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 3)
    for round_ in range(22):
        store.set_attrs({round_ % 4: {"round": round_}})
    store.compact()
    copies = [store.copy(tmp_path / "a"), store.drop().copy(tmp_path / "b")]
    for view in (trajstore.open(path), *copies):
        assert view.episodes()["round"].tolist() == [20, 21, 18, 19]


EDITS = {
    "set_attrs": lambda store: store.set_attrs({1: {"a": 1}, 2: {"a": 2}}),
    "set_metadata": lambda store: store.set_metadata({"fps": 30}),
    "trim": lambda store: store.trim({1: (2, 7), 2: (1, 11)}),
    "drop_columns": lambda store: store.drop_columns("obs/image", "note"),
    "rename_columns": lambda store: store.rename_columns({"obs": "observation"}),
    "tag": lambda store: store.tag("paper"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_one_commit_and_touches_no_data(store, path, ranges_read, edit):
    files, commits = data_files(path), len(store.history())
    EDITS[edit](trajstore.open(path, "a"))
    assert data_files(path) == files
    assert sum(size for _, _, size in ranges_read) == 0 or edit == "trim"  # It sums rewards.
    history = store.history()
    assert (len(history), history.action.iloc[-1].split()[0]) == (commits + 1, edit)
    assert store.refresh().episode_ids.tolist() == [0, 1, 2, 3]


def test_a_store_that_is_open_to_read_refuses_every_edit(store, path):
    store.tag("old")
    more = [lambda x: x.add_columns(added()), lambda x: x.untag("old"), lambda x: x.restore("old")]
    for reader in (trajstore.open(path), trajstore.open(path, at="old")):
        for edit in [*EDITS.values(), *more]:
            with pytest.raises(PermissionError, match="read-only"):
                edit(reader)


def test_metadata_is_merged_at_every_level(store, path):
    view = store.drop()
    store.set_metadata({"fps": 30, "robot": {"name": "arm", "joints": 6}, "old": 1})
    store.set_metadata({"robot": {"joints": 7}, "old": None})
    store.append(episode(4, 2))
    expected = {"fps": 30, "robot": {"name": "arm", "joints": 7}}
    assert store.metadata == trajstore.open(path).metadata == expected
    assert (view.metadata, view.refresh().metadata) == ({}, expected)


def test_metadata_can_precede_the_first_episode(path):
    trajstore.open(path, "x").set_metadata({"names": NAMES})
    store = filled(path, [2], capacity=10, encodings={"action": None})
    assert (store.metadata, inventory(store)) == ({"names": NAMES}, [(0, 0, 2, True)])


@pytest.mark.parametrize(
    "patch",
    [
        {"names": {"obs/state": ["x", "y"]}},
        {"names": {"obs/state": ["x", "x", "y"]}},
        {"names": {"absent": ["x"]}},
        {"names": ["x"]},
        {"fps": object()},
        "fps",
    ],
)
def test_bad_metadata_changes_nothing(store, path, patch):
    before = everything(store)
    with pytest.raises(trajstore.Error):
        store.set_metadata(patch)
    assert everything(trajstore.open(path)) == before


def test_the_names_of_elements_follow_their_column(store):
    store.set_metadata({"names": NAMES, "fps": 30})
    store.rename_columns({"obs/state": "pose"})
    assert store.metadata == {"fps": 30, "names": {"pose": ["x", "y", "z"]}}
    store.drop_columns("pose")
    store.add_columns(lambda stored: {"pose": np.zeros((stored.length, 3))})
    assert store.metadata == {"fps": 30}


def test_metadata_follows_copies_maps_and_merges(store, tmp_path):
    store.set_metadata(metadata := {"names": NAMES, "fps": 30})
    made = [store.copy(tmp_path / "a"), store.drop("note").copy(tmp_path / "b")]
    made += [store.map(lambda x: x, tmp_path / "c"), trajstore.merge([store] * 2, tmp_path / "d")]
    assert [view.metadata for view in made] == [metadata] * 4
    assert store.select("action").copy(tmp_path / "e").metadata == {"fps": 30}
    other = trajstore.open(tmp_path / "a", "a")
    other.set_metadata({"fps": 50})
    assert trajstore.merge([store, other], tmp_path / "f").metadata == {"names": NAMES}
