"""Adding, dropping and renaming columns."""

import os
import zipfile
from unittest import mock

import numcodecs
import numpy as np
import pytest

import trajstore
from tests.episodes import assert_same, code, columns, contents, episode, inventory, segment_files
from tests.write.editing.stores import (
    added,
    assert_added,
    assert_totals,
    data_bytes,
    data_files,
    everything,
    steps_of,
)
from trajstore._format import manifest


def noisy(path, **options):
    store, chance = trajstore.open(path, "x", **options), np.random.default_rng(0)
    for tag in range(3):
        steps = {"wide": chance.random((200, 300)), "action": code(tag, range(200))}
        store.append(steps, attrs={"tag": tag})
    return store


def test_a_column_is_added_in_one_commit_and_no_file_changes(store, path):
    before, files, commits = everything(store), data_files(path), len(store.history())
    store.add_columns(added())
    assert files.items() <= data_files(path).items()
    assert store.history().action.tolist()[commits:] == ["add_columns 'value'"]
    assert list(path.glob("scratch/*")) == []
    for step in (store.refresh, store.compact, store.vacuum):
        step()
        assert_added(trajstore.open(path))
        assert everything(trajstore.open(path).drop("value")) == before
        assert store.verify() == []
    assert len(data_files(path)) == 1


def test_new_columns_can_be_of_every_kind(store):
    def compute(stored):
        steps = steps_of(stored).tolist()
        return {
            "obs": {"empty": stored["obs/state"][:, :0]},
            "text": [f"{stored.id} {step}" for step in steps],
            "info": [{"step": step} for step in steps],
            "items": [[1.0] * (step % 3) for step in steps],
            "photo": np.full((len(steps), 4, 4, 3), stored.id, np.uint8),
        }

    store.trim({2: (3, 9), 0: (1, 2)})
    store.add_columns(compute, {"photo": trajstore.Png(), "items": "list"})
    assert store.schema["photo"].kind == "image"
    for step in (store.refresh, store.compact):
        step()
        for stored in store:
            expected = compute(stored)
            assert [list(row) for row in stored["items"]] == expected.pop("items")
            assert_same(stored.read(columns=["obs/empty", "text", "info", "photo"]), expected)


@pytest.mark.parametrize("trims_first", [False, True])
def test_added_columns_have_final_values_at_trimmed_ends(store, trims_first):
    steps = [lambda: store.trim({0: (1, 3), 2: (2, 8)}), lambda: store.add_columns(added())]
    store.delete(1)
    for step in [*steps[:: 1 if trims_first else -1], lambda: store.trim({2: (3, 4)})]:
        step()
    assert_added(store)
    store.compact()
    assert_added(store)


def test_only_what_the_function_asks_for_is_read_and_only_the_column_is_stored(path, ranges_read):
    before = data_bytes(path) if noisy(path) else 0
    old = {f"segments/{name}" for name in data_files(path)}

    def embed(stored):
        return {"embedding": np.random.default_rng(stored["action"][0]).random((200, 64))}

    trajstore.open(path, "a").add_columns(embed)
    assert 0 < sum(size for file, _, size in ranges_read if file in old) < before / 100
    assert data_bytes(path) - before < 1.2 * 600 * 64 * 8


def test_workers_give_the_same_column(store):
    store.add_columns(added(), workers=2)
    assert_added(store)


def test_an_encoding_is_kept_for_later_episodes_and_follows_a_new_name(path):
    store = noisy(path, encodings={"wide": numcodecs.Zlib(1)})
    store.add_columns(lambda x: {"zeros": np.zeros((x.length, 1000))}, {"zeros": None})
    store.rename_columns({"zeros": "blank", "wide": "broad"})
    for handle in (store, trajstore.open(path, "a")):
        handle.append(handle[0])
        assert segment_files(path)[-1].stat().st_size > 200 * 8000
        assert b"zlib" in zipfile.ZipFile(segment_files(path)[-1]).read("zarr.json")


def test_a_replaced_column_keeps_its_place_and_its_files_do_not_pile_up(store, path):
    names, count = list(store.schema), len(data_files(path))
    for times in (1, 2, 3):
        store.add_columns(added("action", times), replace=True)
        assert_added(store, "action", times)
    store.vacuum()
    assert (list(store.schema), len(data_files(path))) == (names, 2 * count)


def test_totals_follow_whichever_column_is_the_reward(store, path):
    store.add_columns(lambda stored: {"reward": np.ones(stored.length)}, replace=True)
    assert store.episodes().total_reward.tolist() == [6, 9, 12, 5]
    store.rename_columns({"reward": "ones"})
    assert "total_reward" not in store.episodes()
    store.add_columns(lambda x: {"again": columns(x.attrs["tag"], steps_of(x))["reward"]})
    store.append(store[1])
    store.rename_columns({"again": "reward"})
    for step in (store.refresh, lambda: store.trim({2: (1, 11)}), store.compact):
        step()
        assert_totals(trajstore.open(path))


@pytest.mark.parametrize(
    ("compute", "error", "cause"),
    [
        (lambda x: {"new": np.zeros(x.length + 1)}, trajstore.SchemaError, "6 steps.*7 rows"),
        (lambda x: {"action": np.zeros(x.length)}, trajstore.SchemaError, "'action' already"),
        (lambda x: {"obs": np.zeros(x.length)}, trajstore.SchemaError, "obs"),
        (lambda x: {"action/x": np.zeros(x.length)}, trajstore.SchemaError, "action"),
        (lambda x: None, TypeError, "one mapping"),
        (lambda x: [{"new": np.zeros(x.length)}] * 2, TypeError, "one mapping"),
        (lambda x: x["absent"], KeyError, "absent"),
        ({"new": 1}, TypeError, "function"),
    ],
)
def test_a_bad_function_leaves_no_trace(store, path, compute, error, cause):
    before = contents(path)
    with pytest.raises(error, match=cause):
        store.add_columns(compute)
    assert contents(path) == before


def test_a_wrong_length_in_a_later_episode_commits_nothing(store, path):
    before = everything(store)
    with pytest.raises(trajstore.SchemaError, match="episode 1 .* has 9 steps"):
        store.add_columns(lambda stored: {"new": np.zeros(6)})
    assert everything(trajstore.open(path)) == before


@pytest.fixture
def flaky(tmp_path):
    """A function that fails once at episode 2, and one that tells which episodes it has seen."""
    diary, compute = str(tmp_path / "diary"), added()

    def logged(stored):
        with open(diary, "a") as file:
            file.write(str(stored.id))
        if stored.id == 2 and not os.path.exists(f"{diary}.failed"):
            os.mkdir(f"{diary}.failed")
            raise RuntimeError("out of memory")
        return compute(stored)

    return logged, (tmp_path / "diary").read_text


MEANWHILE = {
    "nothing": (lambda store: None, "23"),
    "an append": (lambda store: store.append(episode(4, 2)), "234"),
    "upkeep": (lambda store: (store.compact(), store.vacuum()), "23"),
    "a trim": (lambda store: store.trim({0: (1, 3)}), "0123"),
    "a deletion": (lambda store: store.delete(0), "123"),
    "new attributes": (lambda store: store.set_attrs({0: {"tag": 7}}), "0123"),
    "a replaced column": (lambda store: store.add_columns(added("action"), replace=True), "0123"),
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
def test_a_resumed_call_goes_on_unless_its_episodes_have_changed(store, path, flaky, meanwhile):
    (compute, seen), (act, rest) = flaky, MEANWHILE[meanwhile]
    with pytest.raises(RuntimeError, match="episode 2"):
        store.add_columns(compute)
    assert "value" not in trajstore.open(path).schema
    act(store)
    trajstore.open(path, "a").add_columns(compute, resume=True)
    assert seen() == f"012{rest}"
    assert_added(store.refresh())


def test_saved_work_that_has_lost_a_file_is_done_again(store, path, flaky):
    with pytest.raises(RuntimeError):
        store.add_columns(flaky[0])
    next(path.glob("scratch/*/segments/*")).unlink()
    store.add_columns(flaky[0], resume=True)
    assert_added(store)


def test_without_resume_the_work_of_a_stopped_call_is_deleted_and_done_again(store, path, flaky):
    compute, seen = flaky
    with pytest.raises(RuntimeError):
        store.add_columns(compute)
    store.add_columns(compute)
    assert (seen(), list(path.glob("scratch/*"))) == ("0120123", [])
    assert_added(store)


def test_a_call_that_is_at_work_is_neither_resumed_nor_deleted_by_another(store, path):
    def outer(stored):
        if stored.id == 2 and "inner" not in store.refresh().schema:
            other = trajstore.open(path, "a")
            other.vacuum()
            other.add_columns(lambda x: {"inner": np.full(x.length, x.id)}, resume=True)
        return {"outer": np.full(stored.length, -stored.id)}

    with mock.patch("trajstore._write.jobs.SAVE_SECONDS", -1):
        store.add_columns(outer)
    assert [(x["inner"][0], x["outer"][0]) for x in store] == [(i, -i) for i in range(4)]


def test_abandoned_work_goes_with_a_vacuum_or_with_the_store(store, path, flaky, monkeypatch):
    with pytest.raises(RuntimeError):
        store.add_columns(flaky[0])
    with monkeypatch.context() as patch:
        patch.setattr("trajstore._format.header.SILENT_SECONDS", -1)
        store.vacuum()
    assert list(path.glob("scratch/*")) == []
    with pytest.raises(trajstore.SchemaError):
        store.add_columns(lambda stored: {"new": np.zeros(6)})
    store.tag("old")
    trajstore.remove(path)
    assert not path.exists()


def test_a_segment_is_divided_if_the_new_rows_would_not_fit_in_memory(store, path, monkeypatch):
    store.trim({1: (2, 8)})
    store.compact()
    store.tag("narrow")
    before = everything(store)
    monkeypatch.setattr(manifest, "TARGET_BYTES", 40_000)

    def wide(stored):
        rows = added()(stored)
        noise = np.random.default_rng(0).random((stored.length, 1000))
        return rows | {"noise": noise}

    store.add_columns(wide)
    assert max(map(len, data_files(path).values())) < 2 * 40_000
    assert_added(store)
    assert everything(store.drop("value", "noise")) == before
    assert everything(trajstore.open(path, at="narrow")) == before
    assert store.verify() == []


def test_paths_are_renamed_whole_and_names_can_be_swapped(store, path):
    store.rename_columns({"obs": "seen", "obs/image": "image", "action": "note", "note": "action"})
    store.append(store[1])
    rows = columns(1, range(9))
    expected = {"seen": {"state": rows["obs"]["state"]}, "image": rows["obs"]["image"]}
    expected |= {"note": rows["action"], "action": rows["note"], "reward": rows["reward"]}
    for step in (store.refresh, store.compact):
        step()
        for key in (1, 4):
            assert_same(trajstore.open(path)[key].read(), expected)
    store.rename_columns({"seen": "obs", "image": "obs/image", "action": "note", "note": "action"})
    assert len(inventory(store)) == 5


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda store: store.rename_columns({"action": "reward"}), "'reward' is taken"),
        (lambda store: store.rename_columns({"action": "a", "note": "a"}), "'a' is taken"),
        (lambda store: store.rename_columns({"action": "obs"}), "obs"),
        (lambda store: store.rename_columns({"action": "_start"}), "_start"),
        (lambda store: store.rename_columns({"absent": "a"}), "absent"),
        (lambda store: store.rename_columns(["action"]), "old name"),
        (lambda store: store.drop_columns("action", "absent"), "absent"),
        (lambda store: store.drop_columns(*store.schema), "at least one"),
    ],
)
def test_a_bad_name_changes_nothing(store, path, edit, cause):
    before = contents(path)
    with pytest.raises(trajstore.Error, match=cause):
        edit(store)
    assert contents(path) == before


def test_compaction_frees_a_dropped_column_even_of_a_tidy_store(path):
    store = noisy(path)
    store.compact()
    before = data_bytes(path)
    store.drop_columns("wide")
    store.compact()
    store.vacuum()
    assert data_bytes(path) < before / 100
    files = data_files(path)
    store.compact()
    assert data_files(path) == files


@pytest.mark.parametrize("freed_by", ["drop", "rename"])
def test_a_name_can_be_used_again(store, path, freed_by):
    if freed_by == "drop":
        store.drop_columns("note")
    else:
        store.rename_columns({"note": "old"})
    store.add_columns(added("note"))
    store.append(store[2])
    for step in (store.refresh, store.compact):
        step()
        assert_added(trajstore.open(path), "note")
    assert freed_by == "drop" or store[4]["old"] == columns(2, range(12))["note"]


def test_tables_and_statistics_read_edited_columns(store):
    store.add_columns(added())
    store.rename_columns({"action": "act"})
    store.trim({2: (5, 9)})
    table = store.to_pandas(["act", "value"])
    assert (table.value - table.act == 10**9).all()
    assert table.loc[2].index.tolist() == [5, 6, 7, 8]
    assert store.to_arrow("value").read_all()["value"].to_pylist() == table.value.tolist()
    assert store.stats("value")["value"]["max"] == table.value.max()


def test_verify_names_a_damaged_file_of_an_added_column(store, path):
    old = data_files(path)
    store.add_columns(added())
    file = next(x for x in segment_files(path) if x.name not in old)
    file.unlink()
    [problem] = trajstore.open(path).verify()
    assert (problem.file, len(problem.episodes)) == (f"segments/{file.name}", 1)
    assert len(inventory(trajstore.open(path).drop("value"))) == 4
