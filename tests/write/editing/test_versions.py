"""Tags, history, earlier versions and restoring them."""

import pickle

import fsspec
import numpy as np
import pytest

import trajstore
from tests.episodes import contents, episode, filled, inventory, segment_files, stream
from tests.write.editing.stores import added, assert_added, data_files, everything, pieced
from trajstore._format import log, state
from trajstore._write import transaction
from trajstore.torch import SliceDataset, SliceLoader


def change_everything(store):
    store.set_attrs({0: {"success": True}})
    store.set_metadata({"fps": 30})
    store.append(episode(4, 3))
    store.trim({2: (5, 7)})
    store.add_columns(added())
    store.add_columns(added("action", 2), replace=True)
    store.rename_columns({"obs": "observation"})
    store.drop_columns("note")
    store.delete(1)
    store.compact()
    store.vacuum()


def test_a_tagged_version_outlives_every_edit(store, path):
    store.tag("first")
    first = everything(store)
    change_everything(store)
    store.tag("second")
    second = everything(store)
    assert_added(store)
    assert everything(trajstore.open(path, at="first")) == first
    store.restore("first")
    assert store.history().action.tolist().count("restore") == 1
    store.untag("first")
    store.vacuum()
    assert everything(trajstore.open(path)) == first
    assert everything(trajstore.open(path, at="second")) == second
    assert store.verify() == []


def test_a_store_in_a_bucket_is_edited_tagged_and_restored(bucket):
    url, options = bucket
    store = trajstore.open(url, "x", **options)
    store.append({"action": np.arange(5), "other": np.zeros(5)}, attrs={"tag": 0})
    store.tag("first")
    first = everything(store)
    store.set_attrs({0: {"success": True}})
    store.set_metadata({"fps": 30})
    store.trim({0: (1, 3)})
    store.add_columns(added("other"), replace=True)
    store.drop_columns("action")
    store.rename_columns({"other": "value"})
    store.compact()
    store.vacuum()
    assert_added(trajstore.open(url, **options))
    assert everything(trajstore.open(url, at="first", **options)) == first
    store.restore("first")
    store.untag("first")
    assert (everything(store), store.verify()) == (first, [])
    trajstore.remove(url, **options)
    left = fsspec.filesystem("s3", **options["storage_options"]).find(url, detail=True)
    assert [name for name, entry in left.items() if entry["type"] == "file"] == []
    assert trajstore.open(url, "x", **options).append({"new": [1]}) == 0


def test_a_tagged_version_is_read_from_a_web_server(store, web):
    store.tag("first")
    first = everything(store)
    change_everything(store)
    assert everything(trajstore.open(f"{web.url}/test.traj", at="first")) == first
    assert everything(trajstore.open(f"{web.url}/test.traj")) == everything(store)


@pytest.mark.parametrize("capacity", [None, 40])
def test_a_tag_outlives_eviction_and_the_pruning_of_the_log(path, monkeypatch, capacity):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 3)
    monkeypatch.setattr(log, "HISTORY", 2)
    monkeypatch.setattr(transaction, "GRACE_SECONDS", 0)
    store = pieced(path, capacity=capacity)
    store.tag("first")
    first, number = everything(store), store.tags["first"]
    for tag in range(4, 30):
        store.append(episode(tag, 7))
    store = trajstore.open(path, "a")
    store.compact()
    store.vacuum()
    assert not (path / "log" / f"{number:020}.arrow").exists()
    assert store.num_steps == (35 if capacity else 214)
    for at in ("first", number):
        assert everything(trajstore.open(path, at=at)) == first
    oldest = store.history().iloc[0]
    assert (oldest.number, oldest.steps, oldest.tags) == (number, 32, ["first"])
    with pytest.raises(ValueError, match="no longer has"):
        trajstore.open(path, at=number + 1)
    store.restore("first")
    assert (everything(store), store.capacity, store.verify()) == (first, capacity, [])


def test_a_version_stays_as_it_is_when_refreshed_pickled_or_sampled(store, path, tmp_path):
    store.tag("first")
    first, version = everything(store), trajstore.open(path, at="first")
    loader = SliceLoader(SliceDataset(version, 2), 50, follow=True)
    change_everything(store)
    batch = loader.sample(200)
    assert set(batch["_episode"].tolist()) == {0, 1, 2, 3}
    assert (batch["action"] == batch["obs"]["state"][..., 0]).all()
    for view in (version.refresh(), pickle.loads(pickle.dumps(version)).refresh()):
        assert everything(view) == first
    assert everything(version.copy(tmp_path / "copy")) == first
    assert version.verify() == []


def test_untag_frees_the_files_that_no_other_tag_needs(path):
    store, files = filled(path, []), {}
    for tag, name in enumerate("abc"):
        known = set(data_files(path)) if tag else set()
        store.append(episode(tag, 3))
        [files[tag]] = set(data_files(path)) - known
        store.tag(name)
        if tag:
            store.delete(tag - 1)
    store.delete(2)
    store.vacuum()
    for name, left in (("b", [0, 1, 2]), ("a", [1, 2]), ("c", [])):
        store.untag(name)
        assert set(data_files(path)) == {files[tag] for tag in left}
        assert store.verify() == []
    assert (store.tags, list((path / "tags").iterdir())) == ({}, [])


def test_a_tag_holds_no_file_that_was_away_when_it_was_made(path, monkeypatch):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    store = filled(path, [3])
    store.tag("with")
    store.delete(0)
    store.tag("without")
    store.restore("with")
    store.tag("again")
    store.delete(0)
    store.untag("again")
    store.vacuum()
    assert len(inventory(trajstore.open(path, at="with"))) == 1
    trajstore.open(path, "a").untag("with")
    assert data_files(path) == {}


def test_a_restored_version_is_a_new_commit_and_no_id_is_used_again(store, path):
    store.tag("first")
    first = everything(store)
    change_everything(store)
    changed, files, number = everything(store), data_files(path), store.history().number.max()
    store.restore("first")
    assert (everything(store), data_files(path)) == (first, files)
    assert store.history().number.max() == number + 1
    assert store.append(episode(5, 2)) == 5
    store.restore(number)
    assert everything(trajstore.open(path)) == changed
    assert list(store.tags) == ["first"]


def test_a_commit_can_be_read_by_its_number_while_its_files_are_there(store, path):
    before, number = everything(store), store.history().number.max()
    store.delete(0)
    assert everything(trajstore.open(path, at=number)) == before
    assert len(trajstore.open(path, at=0)) == 0
    store.vacuum()
    for attempt in (lambda: trajstore.open(path, at=number), lambda: store.restore(number)):
        with pytest.raises(ValueError, match="Only a tag keeps"):
            attempt()


def test_a_version_whose_files_go_while_it_is_open_is_not_called_damaged(store, path):
    store.tag("first")
    version = trajstore.open(path, at="first")
    store.delete(0)
    store.untag("first")
    with pytest.raises(FileNotFoundError, match="no longer has the files of commit"):
        version[0].read()


def test_a_version_from_before_the_first_episode_can_be_restored_and_copied(path, tmp_path):
    trajstore.open(path, "x").tag("empty")
    store = filled(path, [3])
    assert inventory(store.copy(tmp_path / "copy")) == [(0, 0, 3, True)]
    assert len(trajstore.open(tmp_path / "copy", at="empty")) == 0
    store.restore("empty")
    assert (len(store), store.append(episode(1, 2))) == (0, 1)


def test_history_tells_what_each_commit_did(path):
    store = filled(path, [6, 4])
    store.tag("raw")
    store.trim({0: (1, 5)})
    store.drop_columns("note")
    store.delete(1)
    store.restore("raw")
    store.compact()
    history = store.history()
    assert history.drop(columns="time").to_numpy().tolist() == [
        [0, "create", 0, 0, []],
        [1, "append", 1, 6, []],
        [2, "append", 2, 10, ["raw"]],
        [3, "tag 'raw'", 2, 10, []],
        [4, "trim", 2, 8, []],
        [5, "drop_columns 'note'", 2, 8, []],
        [6, "delete", 1, 4, []],
        [7, "restore", 2, 10, []],
        [8, "compact", 2, 10, []],
    ]
    assert (history.time.is_monotonic_increasing, store.tags) == (True, {"raw": 2})


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda store: store.tag("taken"), "already"),
        (lambda store: store.tag(""), "printable"),
        (lambda store: store.tag(3), "str"),
        (lambda store: store.untag("absent"), "the tags are 'taken'"),
        (lambda store: store.restore("absent"), "the tags are 'taken'"),
        (lambda store: store.restore(99), "at most"),
        (lambda store: trajstore.open(store.path, at=-1), "at least"),
        (lambda store: trajstore.open(store.path, "a", at="taken"), "restore"),
    ],
)
def test_a_bad_version_changes_nothing(store, path, attempt, cause):
    store.tag("taken")
    before = contents(path)
    with pytest.raises(trajstore.Error, match=cause):
        attempt(store)
    assert contents(path) == before


def test_a_tags_name_is_only_text(store, path):
    names = ["../up", "a/b", "3", "Ünï code", "x" * 256]
    for name in names:
        store.tag(name)
    assert list(trajstore.open(path).tags) == names
    assert [len(trajstore.open(path, at=name)) for name in names] == [4] * 5


def test_a_version_larger_than_the_capacity_is_not_restored(store, path):
    store.tag("large")
    store = trajstore.open(path, "a")
    store.set_capacity(10)
    with pytest.raises(ValueError, match="capacity"):
        store.restore("large")
    assert trajstore.open(path, at="large").num_steps == 32


def test_a_running_episode_can_be_tagged_but_not_restored_over(path):
    store = trajstore.open(path, "x")
    with store.writer() as writer:
        stream(writer, 0, 0, 2)
        writer.flush()
        store.tag("early")
        with pytest.raises(RuntimeError, match="being recorded"):
            store.restore("early")
        stream(writer, 0, 2, 5, done=True)
    store.compact()
    assert inventory(trajstore.open(path, at="early")) == [(0, 0, 2, False)]


def test_a_copy_keeps_the_tags(store, path, tmp_path):
    store.tag("first")
    first = everything(store)
    change_everything(store)
    store.tag("second")
    second = everything(store)
    store.delete(4)
    copy, last = store.copy(tmp_path / "copy"), everything(store)
    trajstore.remove(path)
    assert (everything(copy), list(copy.tags), copy.verify()) == (last, ["first", "second"], [])
    for name, expected in (("first", first), ("second", second)):
        assert everything(trajstore.open(copy.path, at=name)) == expected
    copy = trajstore.open(copy.path, "a")
    assert copy.append(copy[0]) == 5


def test_a_copy_leaves_out_a_tag_that_another_has_removed(store, path, tmp_path):
    store.tag("first")
    store.delete(0)
    trajstore.open(path, "a").untag("first")
    copy = store.copy(tmp_path / "copy")
    assert (copy.tags, everything(copy)) == ({}, everything(store))


def test_verify_checks_what_only_tags_need(path):
    store = filled(path, [3])
    store.tag("paper")
    store.delete(0)
    for file in (*segment_files(path), *(path / "tags").iterdir()):
        file.write_bytes(file.read_bytes()[:-40])
        [problem] = store.verify()
        assert (path / problem.file, "tag 'paper'" in problem.message) == (file, True)
