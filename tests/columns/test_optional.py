"""Columns that an episode or a step may lack."""

import numpy as np
import pandas as pd
import pytest
import torch

import trajstore
from tests.episodes import assert_same

GAPS = [True, False, False, True, True]


def with_gaps(values):
    return [value if is_there else None for value, is_there in zip(values, GAPS, strict=True)]


def frames(count, first=1):
    return np.arange(first, first + count, dtype=np.uint8)[:, None, None, None] * np.ones(
        (8, 8, 3), np.uint8
    )


@pytest.mark.parametrize(
    ("values", "blank", "encoding"),
    [
        (np.arange(1, 11, dtype=np.float32).reshape(5, 2), np.zeros(2, np.float32), None),
        (frames(5), np.zeros((8, 8, 3), np.uint8), trajstore.Png()),
        (list("abcde"), "", "text"),
        ([b"a", b"", b"c", b"", b"e"], b"", "bytes"),
        ([{"a": n} for n in range(5)], None, "json"),
        ([np.arange(n + 1) for n in range(5)], np.arange(0), "list"),
    ],
)
def test_each_kind_reads_as_zeros_or_blank_where_it_is_absent(tmp_path, values, blank, encoding):
    store = trajstore.open(tmp_path, "a", optional="x", encodings={"x": encoding})
    store.append({"n": range(5)})
    store.append({"n": range(5), "x": with_gaps(values)})
    store.append({"n": range(5), "x": values})
    store.append({"n": range(5), "x": None})
    for _ in range(2):
        for episode, present in zip(
            store, [[False] * 5, GAPS, [True] * 5, [False] * 5], strict=True
        ):
            assert episode.present("x").tolist() == present
            for step, is_there in enumerate(present):
                assert_same(episode["x"][step], values[step] if is_there else blank)
        assert not store.verify()
        store.compact()


@pytest.mark.parametrize(
    "given",
    [
        np.ma.masked_array([1, 2, 3, 4, 5], np.logical_not(GAPS)),
        pd.Series(with_gaps([1, 2, 3, 4, 5]), dtype="Int64"),
        pd.Series(with_gaps([1.0, 2.0, 3.0, 4.0, 5.0])),
        with_gaps(torch.arange(1, 6)),
    ],
)
def test_other_libraries_gaps_are_absent_steps(tmp_path, given):
    store = trajstore.open(tmp_path, "a", optional=["x"])
    store.append({"n": range(5), "x": given})
    assert store[0]["x"].tolist() == [1, 0, 0, 4, 5]
    assert store[0].present("x").tolist() == GAPS


def test_a_step_is_not_absent_in_part(tmp_path):
    store = trajstore.open(tmp_path, "a", optional=["x"])
    with pytest.raises(trajstore.SchemaError, match="'x' is masked in a part"):
        store.append({"x": np.ma.masked_array([[1, 2]], [[True, False]])})


def test_a_store_gains_a_column_and_writes_nothing_for_old_episodes(tmp_path):
    trajstore.open(tmp_path, "a").append({"n": range(3)})
    old = {file: file.read_bytes() for file in (tmp_path / "segments").iterdir()}
    with pytest.raises(trajstore.SchemaError, match=r"unexpected 'cams/wrist'.*optional="):
        trajstore.open(tmp_path, "a").append({"n": range(3), "cams": {"wrist": frames(3)}})

    trajstore.open(tmp_path, "a", optional=["cams"], encodings={"cams/wrist": trajstore.Png()})
    trajstore.open(tmp_path, "a").append({"n": range(3), "cams": None})
    store = trajstore.open(tmp_path, "a")
    store.append({"n": range(3), "cams": {"wrist": frames(3)}})

    assert str(store.schema["cams/wrist"]) == "optional uint8[8, 8, 3] image"
    assert [episode.present("cams/wrist").any() for episode in store] == [False, False, True]
    assert all(file.read_bytes() == data for file, data in old.items())


def test_a_required_column_becomes_optional(tmp_path):
    before = trajstore.open(tmp_path, "a")
    before.append({"n": range(2), "x": [1, 2]})
    store = trajstore.open(tmp_path, "a", optional=["x"])
    store.append({"n": range(2)})
    before.append({"n": range(2), "x": [3, 4]})
    store.refresh()
    assert [episode["x"].tolist() for episode in store] == [[1, 2], [0, 0], [3, 4]]
    assert [episode.present("x").all() for episode in store] == [True, False, True]


def test_two_handles_gain_columns_without_knowing_of_each_other(tmp_path):
    first = trajstore.open(tmp_path, "a", optional=["a", "b"])
    first.append({"n": [0]})

    def episodes():
        yield {"n": [1], "a": [1.5]}
        trajstore.open(tmp_path, "a").append({"n": [2], "b": ["two"]})

    first.extend(episodes())
    assert [(e["a"][0], e["b"][0]) for e in first] == [(0, ""), (0, "two"), (1.5, "")]


def test_a_name_that_was_dropped_does_not_find_its_old_values(tmp_path):
    store = trajstore.open(tmp_path, "a", optional=["x"])
    store.append({"n": [0], "x": [7]})
    store.drop_columns("x")
    store = trajstore.open(tmp_path, "a", optional="x")
    store.append({"n": [1], "x": ["new"]})
    assert [episode["x"] for episode in store] == [[""], ["new"]]
    assert not store[0].present("x").any()


def test_an_absent_value_takes_no_room(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(2, 100_000), dtype=np.uint8)
    store = trajstore.open(tmp_path, "a", optional=["x"], encodings={"x": None})
    store.append({"n": np.zeros(1000, bool), "x": [*noise, *[None] * 998]})
    assert sum(file.stat().st_size for file in (tmp_path / "segments").iterdir()) < 210_000


def test_final_values_and_rewards_may_be_absent(tmp_path):
    store = trajstore.open(tmp_path, "a", optional=["x", "reward"])
    store.append({"n": [0, 1], "x": [1, 2], "reward": [None, 2.5]}, {"x": 3})
    store.append({"n": [0, 1], "x": [1, 2]})
    assert [episode.final["x"] for episode in store] == [3, None]
    assert store.episodes()["total_reward"].tolist() == [2.5, 0]


def test_an_episode_keeps_its_gaps_in_another_store(tmp_path):
    store = trajstore.open(tmp_path / "a", "a", optional=["x"])
    store.append({"n": range(5), "x": with_gaps([1, 2, 3, 4, 5])})
    other = trajstore.open(tmp_path / "b", "a")
    episode = store[0]
    episode["x"][0] = 9
    other.append(episode[:4])
    assert other[0]["x"].tolist() == [9, 0, 0, 4]
    assert other[0].present("x").tolist() == GAPS[:4]

    required = trajstore.open(tmp_path / "c", "a")
    required.append({"n": [0], "x": [1]})
    required.append(store[0][3:])
    with pytest.raises(trajstore.SchemaError, match="'x' needs one value at each step"):
        required.append(store[0])


def test_steps_that_are_recorded_again_one_by_one_keep_their_gaps(tmp_path):
    store = trajstore.open(tmp_path, "a", optional=["x"])
    store.append({"n": range(5), "x": with_gaps([0, 2, 3, 4, 5])})
    episode = store[0]
    with store.writer() as writer:
        for step in range(5):
            writer.add({"n": step, "x": episode["x"][step]}, done=step == 4)
    assert store[1].present("x").tolist() == GAPS


def test_merge_refuses_joints_in_another_order(tmp_path):
    stores = [trajstore.open(tmp_path / name, "a") for name in "ab"]
    for store, joints in zip(stores, (["hip", "knee"], ["knee", "hip"]), strict=True):
        store.append({"angle": [[1.0, 2.0]]})
        store.set_metadata({"names": {"angle": joints}})
    with pytest.raises(trajstore.SchemaError, match=r"'knee' at angle\[0\], and .*a at angle\[1\]"):
        trajstore.merge(stores, tmp_path / "both")
