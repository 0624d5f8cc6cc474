import errno
import os
import tracemalloc

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import trajstore
from tests.episodes import assert_holds, assert_same, contents, episode, filled, segment_files
from trajstore._format import manifest

GOOD = {"x": np.zeros((3, 2), np.float32), "n": np.arange(3, dtype=np.uint8)}
FINAL = {"x": np.zeros(2, np.float32)}
LOOP = {}
LOOP["again"] = LOOP


@pytest.mark.parametrize(
    ("columns", "final", "message"),
    [
        (GOOD | {"x": np.zeros((4, 2), "f4")}, FINAL, r"'x' has 4 rows.*'n' has 3.*final="),
        (GOOD | {"x": np.zeros((9, 2), "f4")}, FINAL, r"'n' has 3 rows, but 'x' has 9$"),
        ({"x": GOOD["x"]}, FINAL, "missing 'n'"),
        (GOOD | {"y": {"z": [1, 2, 3]}}, FINAL, "unexpected 'y/z'"),
        (GOOD | {"x": np.zeros((3, 5), "f4")}, FINAL, r"'x' has the shape \(2,\).*\(5,\)"),
        (GOOD | {"x": np.full((3, 2), 0.1)}, FINAL, "'x' holds float32.*change.*0.1"),
        (GOOD | {"x": np.full((3, 2), 2**24 + 1)}, FINAL, "'x' holds float32.*change"),
        (GOOD | {"x": np.zeros((3, 2), complex)}, FINAL, "'x' holds float32.*complex"),
        (GOOD | {"n": [0.0, 1.0, 2.0]}, FINAL, "'n' holds uint8, but was given float64"),
        (GOOD | {"n": [0, 1, 256]}, FINAL, "'n' holds uint8.*256"),
        (GOOD | {"n": np.array([0, 1, -1], "i1")}, FINAL, "'n' holds uint8.*-1"),
        (GOOD | {"n": ["a", "b", "c"]}, FINAL, "'n' holds uint8"),
        (GOOD | {"n": 3}, FINAL, "'n' needs one value for each step"),
        ({name: rows[:0] for name, rows in GOOD.items()}, FINAL, "empty"),
        (GOOD, None, "final=.*missing 'x'"),
        (GOOD, FINAL | {"n": 1}, "final=.*unexpected 'n'"),
        (GOOD, {"x": np.zeros((1, 2), "f4")}, "in final=, column 'x' has the shape"),
    ],
)
def test_an_episode_that_does_not_fit_is_refused_by_name(store, path, columns, final, message):
    store.append(GOOD, FINAL)
    before = contents(path)
    with pytest.raises(trajstore.SchemaError, match=message):
        store.append(columns, final)
    assert contents(path) == before
    assert store.append(GOOD, FINAL) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([{}], "1 to 10,000 columns"),
        ([{"x": []}], "empty"),
        ([{"_mask": [1]}], "reserved"),
        ([{"a": {"_b": [1]}}], "reserved"),
        ([{"a//b": [1]}], "empty"),
        ([{1: [1]}], "not a str"),
        ([{"a": [1], "a/b": [1]}], "both"),
        ([{"a": {"b": [1]}, "a/b": [1]}], "twice"),
        ([LOOP], "nested more than 32"),
        ([{"x": [LOOP]}], "nested more than 100"),
        ([{"x": [1], "task": "lift"}], "'task'.*attrs="),
        ([{"x": [object()]}], "trusted=True"),
        ([{"x": [{1: 2}]}], "keys of a JSON value"),
        ([{"x": ["\ud800"]}], "Unicode"),
        ([{"x": [np.zeros((2, 2)), np.zeros((3, 3))]}], "unlike shapes"),
        ([{"x": np.zeros(2, "datetime64[ps]")}], "datetime64"),
        ([{"x": np.ma.array([1, 2], mask=[0, 1])}], "masked"),
        ([{"x": torch.eye(2).to_sparse()}], "sparse"),
        ([{"x": np.broadcast_to(np.uint8(0), (1, 2**31))}], "1 GiB"),
        ([{"x": [1]}, {"y": 1}], "'y', which is not a column"),
        ([{"x": [1]}, None, {"when": object()}], "attrs has a value of type object"),
        ([{"x": [1]}, None, {"file": "a\udcff"}], "attrs.*Unicode"),
        ([TensorDict({"x": torch.zeros(2, 5)}, [2, 5])], "one batch axis"),
        ([lazy_stack([TensorDict(x=1), TensorDict(x=2, success=True)])], "same keys"),
        ([lazy_stack([TensorDict(x=torch.ones(n)) for n in (1, 2)])], "do not stack"),
        ([[1, 2]], "mapping of columns"),
    ],
)
def test_a_bad_first_episode_fixes_no_schema(store, path, arguments, message):
    before = contents(path)
    with pytest.raises(trajstore.Error, match=message):
        store.append(*arguments)
    assert contents(path) == before
    assert store.append({"other": [1.5]}) == 0


def test_a_cast_that_keeps_every_value_is_made(store):
    store.append(GOOD)
    store.append({"x": [[0.5, float("inf")], [3, float("nan")]], "n": [True, 255]})
    np.testing.assert_array_equal(store[1]["x"], [[0.5, np.inf], [3, np.nan]])
    assert_same(store[1]["n"], np.array([1, 255], np.uint8))


def test_a_slash_in_a_key_nests(store):
    store.append({"a/b": [1], "a": {"c": [2]}})
    store.append({"a": {"c": [4], "b": [3]}})
    assert (store[1]["a/b"], store[1]["a"]["c"], list(store[1])) == ([3], [4], ["a"])


def test_a_tensordict_is_a_mapping_of_columns(store):
    steps = TensorDict({"obs": {"x": torch.ones(2, 3, requires_grad=True)}, "task": "lift"}, [2])
    store.append(steps, final=steps[1].select("obs"))
    assert_same(store[0].read(), {"obs": {"x": np.ones((2, 3), "f4")}, "task": ["lift", "lift"]})


def test_a_tensordict_of_episodes_extends(store):
    assert store.extend(TensorDict({"x": torch.arange(6).view(2, 3)}, [2, 3])) == [0, 1]
    assert list(store[1]["x"]) == [3, 4, 5]


def test_extend_gives_ids_in_order_and_packs_one_segment(store, path):
    assert store.extend(episode(tag, 5) for tag in range(40)) == list(range(40))
    assert len(segment_files(path)) == 1
    assert_holds(store[39], 39, 5)


def test_extend_checks_a_list_before_it_writes(store):
    with pytest.raises(trajstore.SchemaError, match="episode 1 of those given"):
        store.extend([GOOD, {"x": GOOD["x"]}])
    assert (len(store), dict(store.schema)) == (0, {})


def test_extend_keeps_what_an_iterator_gave_before_it_raised(store, path):
    def play():
        yield from (episode(tag, 4) for tag in range(3))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt, match="first 3 episodes were appended"):
        store.extend(play())
    assert [stored.attrs["tag"] for stored in trajstore.open(path)] == [0, 1, 2]


def test_extend_is_not_fooled_by_a_reused_buffer(store):
    def play(buffer):
        for value in range(3):
            buffer[:] = value
            yield {"x": buffer}

    store.extend(play(np.zeros(2)))
    assert [stored["x"][0] for stored in store] == [0, 1, 2]


def test_extend_holds_bounded_memory(store, monkeypatch):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 20)
    tracemalloc.start()
    store.extend({"x": np.full((100, 1000), tag % 256, np.uint8)} for tag in range(300))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20 < store.num_steps * 1000


def test_an_episode_larger_than_a_segment_is_one_episode(path, monkeypatch):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 20_000)
    store = filled(path, [100])
    assert len(segment_files(path)) == 10
    assert_holds(store[0], 0, 100)
    assert store.episodes().total_reward[0] == store[0]["reward"].sum()


def test_stored_episodes_copy_into_another_store(store, tmp_path):
    store.extend([episode(0, 3), episode(1, 2, complete=False)])
    copy = trajstore.open(tmp_path / "copy", "x")
    copy.extend(store)
    assert copy.schema == store.schema
    assert copy.episodes().equals(store.episodes())
    assert_holds(copy[1], 1, 2)


@pytest.mark.parametrize("survivors", [0, 2])
def test_a_full_disk_is_named_and_changes_nothing(path, monkeypatch, survivors):
    store = filled(path, [3])
    before, calls, fsync = contents(path), [], os.fsync

    def full(descriptor):
        calls.append(descriptor)
        if len(calls) > survivors:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(trajstore.Error, match="No space left") as caught:
            store.append(episode(1, 3))
    assert caught.value.errno == errno.ENOSPC
    assert contents(path) == before
    assert store.append(episode(1, 3)) == 1


def test_a_disk_without_hard_links_works(path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    first, second = filled(path, [2]), trajstore.open(path, "a")
    assert (second.append(episode(1, 2)), first.append(episode(2, 2))) == (1, 2)
    assert first.verify() == []
