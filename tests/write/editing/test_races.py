"""Edits that others overtake, and writers that edits overtake."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import trajstore
from tests.episodes import episode, inventory, stream
from tests.write.editing.stores import added, assert_added, before_commit, everything, pieced
from trajstore._format import header


def plus_one(stored):
    return {"action": stored["action"] + 1}


def drop_and_tidy(store):
    store.delete(0)
    store.compact()
    store.vacuum()


ACTS = {
    "append": lambda store: store.append(episode(4, 3)),
    "compact": trajstore.Store.compact,
    "vacuum": trajstore.Store.vacuum,
    "delete": lambda store: store.delete(2),
    "set_attrs": lambda store: store.set_attrs({2: {"a": 1}}),
    "set_metadata": lambda store: store.set_metadata({"fps": 30}),
    "trim": lambda store: store.trim({2: (2, 9)}),
    "set_values": lambda store: store.set_values({2: {"note": "new", "reward": 2}}),
    "set others": lambda store: store.set_values({1: {"note": "other"}, 2: {"obs/state": [1] * 3}}),
    "add_columns": lambda store: store.add_columns(lambda x: {"twice": 2 * x["action"]}),
    "replace": lambda store: store.add_columns(plus_one, replace=True),
    "drop_columns": lambda store: store.drop_columns("note"),
    "rename_columns": lambda store: store.rename_columns({"note": "text"}),
    "tag": lambda store: store.tag("new"),
    "untag": lambda store: store.untag("old"),
    "restore": lambda store: store.restore("old"),
}

HEAVY = ("append", "compact", "trim", "set_values", "add_columns", "replace", "restore")
"""These prepare files or pieces before they commit, so anything may come in between."""


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    """Its tag has a longer episode, one more, and other actions."""
    store = pieced(tmp_path_factory.mktemp("races") / "template")
    store.tag("old")
    store.add_columns(lambda stored: {"action": -stored["action"]}, replace=True)
    store.trim({1: (1, 7)})
    store.delete(0)
    return store.path


def outcome(path):
    store = trajstore.open(path)
    return everything(store), set(store.tags)


def in_turn(template, path, names):
    """The outcome of one act after the other. The second may be refused."""
    store = trajstore.open(shutil.copytree(template, path), "a")
    ACTS[names[0]](store)
    try:
        ACTS[names[1]](store)
    except (trajstore.SchemaError, ValueError, KeyError):
        return outcome(path), True
    return outcome(path), False


@pytest.mark.parametrize("slow", ACTS)
def test_an_act_that_is_overtaken_ends_as_if_it_came_second(template, tmp_path, slow):
    for fast in ACTS if slow in HEAVY else dict.fromkeys([slow, "delete", "restore", "vacuum"]):
        path = shutil.copytree(template, tmp_path / fast)
        store, other, is_refused = trajstore.open(path, "a"), trajstore.open(path, "a"), False
        with pytest.MonkeyPatch.context() as patch:
            before_commit(patch, path, lambda: ACTS[fast](other))  # noqa: B023
            try:
                ACTS[slow](store)
            except (trajstore.SchemaError, RuntimeError, ValueError, KeyError):
                is_refused = True
        expected, may_be_refused = in_turn(template, tmp_path / f"{fast} first", [fast, slow])
        if (slow, fast) == ("add_columns", "replace"):  # Its function had seen the old values.
            expected, _ = in_turn(template, tmp_path / f"{fast} second", [slow, fast])
        assert outcome(path) == expected, fast
        assert may_be_refused or not is_refused, fast
        assert "tag" not in (slow, fast) or len(trajstore.open(path, at="new")[1]["action"]), fast


def test_edits_of_one_episode_and_of_the_metadata_are_merged(store, path, monkeypatch):
    other = trajstore.open(path, "a")
    before_commit(monkeypatch, path, lambda: other.set_attrs({1: {"a": 1}}))
    store.set_attrs({1: {"b": 2}})
    before_commit(monkeypatch, path, lambda: other.set_metadata({"a": 1}))
    store.set_metadata({"b": 2})
    assert (store[1].attrs, store.metadata) == ({"tag": 1, "a": 1, "b": 2}, {"a": 1, "b": 2})


def test_a_tag_that_loses_its_files_names_the_newer_version(store, path, monkeypatch):
    before_commit(monkeypatch, path, lambda: drop_and_tidy(trajstore.open(path, "a")))
    store.tag("late")
    assert everything(trajstore.open(path, at="late")) == everything(store)
    assert len(list((path / "tags").iterdir())) == 1


def test_a_commit_whose_files_go_is_not_restored(store, path, monkeypatch):
    number = store.history().number.max()
    store.delete(0)
    before_commit(monkeypatch, path, trajstore.open(path, "a").vacuum)
    with pytest.raises(RuntimeError, match="just been deleted"):
        store.restore(number)
    assert len(inventory(trajstore.open(path))) == 3


def test_a_vacuum_that_a_restore_overtakes_spares_its_files(store, path, monkeypatch):
    before, number = everything(store), store.history().number.max()
    store.delete(0)
    before_commit(monkeypatch, path, lambda: trajstore.open(path, "a").restore(number))
    store.vacuum()
    assert everything(trajstore.open(path)) == before


@pytest.mark.parametrize("capacity", [None, 33])
def test_add_columns_catches_up_with_appends_or_says_why_not(path, monkeypatch, capacity):
    store = pieced(path, capacity=capacity)
    other = trajstore.open(path, "a")
    with monkeypatch.context() as patch:
        before_commit(patch, path, lambda: other.append(episode(7, 2)), times=99)
        with pytest.raises(RuntimeError, match="keep appending"):
            store.add_columns(added())
    assert "value" not in trajstore.open(path).schema
    before_commit(monkeypatch, path, lambda: other.append(episode(8, 2)), times=3)
    store.add_columns(added())
    assert [stored.attrs["tag"] for stored in store][-4:] == [7, 8, 8, 8]
    assert_added(store)


def test_an_episode_never_mixes_the_rows_of_two_runs_of_the_function(store, path, monkeypatch):
    runs = str(path.parent / "runs")

    def counted(stored):
        with open(runs, "a") as file:
            file.write(".")
            return {"run": [file.tell()] * stored.length, "copy": stored["action"]}

    def meanwhile():
        other = trajstore.open(path, "a")
        other.set_attrs({0: {"new": True}})
        other.append(episode(4, 2))

    before_commit(monkeypatch, path, meanwhile)
    store.add_columns(counted)
    assert [stored["run"][0] for stored in store] == [5, 6, 7, 8, 9]


def test_threads_with_their_own_handles_all_get_their_way(store, path):
    def work(number):
        handle = trajstore.open(path, "a")
        for round_ in range(3):
            handle.set_attrs({2: {f"{number} {round_}": True}})
            handle.tag(f"{number} {round_}")
            handle.compact()
            handle.vacuum()
        handle.trim({number: (1, 4)})
        handle.add_columns(added(f"value{number}", number))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    assert (len(store.refresh()[2].attrs), len(store.tags), store.verify()) == (10, 9, [])
    assert [stored.length for stored in store] == [3, 3, 3, 5]
    for number in range(3):
        assert_added(store, f"value{number}", number)


@pytest.mark.parametrize("name", ["add_columns", "replace", "drop_columns", "rename_columns"])
@pytest.mark.parametrize("begins_late", [False, True])
def test_columns_do_not_change_while_episodes_are_recorded(
    store, path, monkeypatch, name, begins_late
):
    with trajstore.open(path, "a").writer() as writer:
        stream(writer, 4, 0, 2)
        if begins_late:
            before_commit(monkeypatch, path, writer.flush)
        else:
            writer.flush()
        with pytest.raises(RuntimeError, match="episodes 4 are being recorded"):
            ACTS[name](store)
        stream(writer, 4, 2, 3, done=True)
    assert inventory(trajstore.open(path))[-1] == (4, 0, 3, True)
    ACTS[name](store)


@pytest.mark.parametrize("name", ["add_columns", "drop_columns", "rename_columns"])
def test_a_writer_with_the_old_columns_is_told_and_keeps_its_steps(store, path, name):
    store.tag("old")
    with trajstore.open(path, "a").writer(flush_seconds=None) as writer:
        stream(writer, 4, 0, 3, done=True)
        ACTS[name](store)
        with pytest.raises(trajstore.SchemaError, match="differ in .*'(twice|note)'") as refusal:
            writer.flush()
        assert "keeps the steps" in refusal.value.__notes__[0]
        assert len(store.refresh()) == 4
        store.restore("old")
    assert inventory(trajstore.open(path))[-1] == (4, 0, 3, True)


def test_a_handle_that_has_not_refreshed_can_append_the_new_columns(store, path):
    stale = trajstore.open(path, "a")
    store.add_columns(added())
    stale.append(store[0])
    assert_added(stale)


@pytest.mark.parametrize("cut", ["trim", "restore"])
def test_a_writer_that_seemed_gone_goes_on_in_a_new_episode(path, monkeypatch, cut):
    store = trajstore.open(path, "x")
    with store.writer() as writer:
        stream(writer, 0, 0, 2)
        writer.flush()
        store.tag("short")
        stream(writer, 0, 2, 4)
        writer.flush()
        monkeypatch.setattr(header, "SILENT_SECONDS", -1)
        store.trim({0: (0, 2)}) if cut == "trim" else store.restore("short")
        stream(writer, 0, 4, 6, done=True)
    assert inventory(store) == [(0, 0, 2, False), (0, 4, 6, True)]


def test_an_append_takes_the_dtype_that_another_handle_has_given_a_column(tmp_path):
    store = trajstore.open(tmp_path / "two", "x")
    store.append({"x": np.float32([1])})
    other = trajstore.open(store.path, "a")
    other.add_columns(lambda _: {"x": np.float64([2])}, replace=True)
    store.append({"x": np.float64([3])})
    assert [stored["x"][0] for stored in store] == [2, 3]
