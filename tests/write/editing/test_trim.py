"""Trimming stored episodes, and slicing one in memory."""

import numpy as np
import pytest

import trajstore
from tests.episodes import assert_same, code, columns, contents, episode, filled, inventory, stream
from tests.write.editing.stores import assert_totals, data_bytes, everything
from trajstore.torch import SliceDataset


def all_slices(dataset):
    return dataset.__getitems__(range(len(dataset))).batch


@pytest.mark.parametrize("span", [(0, 1), (0, 4), (3, 5), (4, 8), (5, 7), (1, 11), (11, 12)])
def test_a_trim_keeps_numbers_and_gives_the_right_finals_and_totals(store, path, tmp_path, span):
    store.trim({2: span, 1: (None, 5), 3: (2, 4), 0: (3, None)})
    expected = [(0, 3, 6, True), (1, 0, 5, True), (2, *span, True), (3, 2, 4, False)]
    for step in (store.refresh, store.compact, store.vacuum):
        step()
        assert inventory(trajstore.open(path)) == expected
        assert_totals(trajstore.open(path))
    assert store.num_steps == 10 + span[1] - span[0]
    assert store.verify() == []
    assert everything(store.drop().copy(tmp_path / "copy")) == everything(store)


def test_a_trim_rewrites_no_flag(path):
    store = trajstore.open(path, "x")
    store.append({"terminated": np.arange(5) == 4})
    store.trim({0: (0, 3)})
    assert (store[0]["terminated"].tolist(), store[0].complete) == ([False] * 3, True)


@pytest.mark.parametrize("is_copied", [False, True])
def test_slices_pad_at_the_new_ends(path, tmp_path, is_copied):
    store = filled(path, [10])
    store.trim({0: (3, 6)})
    store.compact()
    view = store.drop().copy(tmp_path / "copy") if is_copied else store
    batch = all_slices(SliceDataset(view, 2, pad=(1, 1), next="obs/state"))
    assert batch["action"].tolist() == [[3, 3], [3, 4], [4, 5], [5, 5]]
    assert batch["next"]["obs"]["state"][..., 0].tolist() == [[3, 4], [4, 5], [5, 6], [6, 6]]
    assert batch["_mask"].tolist() == [[False, True], [True, True], [True, True], [True, False]]


def test_strides_count_from_the_new_beginning(path):
    store = filled(path, [16])
    dataset = SliceDataset(store, 2, stride=4)
    store.trim({0: (3, 14)})
    assert all_slices(dataset)["_start"].tolist() == [0, 4, 8, 12]
    assert all_slices(dataset.refresh())["action"].tolist() == [[3, 4], [7, 8], [11, 12]]


def test_a_trim_gives_an_evicted_episode_a_beginning_again(path):
    filled(path, [14])
    store = trajstore.open(path, "a")
    store.set_capacity(10)
    dataset = SliceDataset(store, 2, pad=(1, 0))
    store.trim({0: (None, 13)})
    assert all_slices(dataset.refresh())["action"][0].tolist() == [4, 5]
    assert_totals(store)
    store.trim({0: (6, None)})
    assert all_slices(dataset.refresh())["action"][0].tolist() == [6, 6]
    assert_totals(store)


@pytest.mark.parametrize(
    ("spans", "error"),
    [
        ({9: (0, 1)}, trajstore.MissingEpisodeError),
        ({1: (0, 10)}, IndexError),
        ({1: (3, 3)}, IndexError),
        ({1: (0, -1)}, ValueError),
        ({1: (0.5, 3)}, TypeError),
        ({1: 3}, TypeError),
    ],
)
def test_one_bad_span_changes_nothing(store, path, spans, error):
    before = contents(path)
    with pytest.raises(error, match=f"episode {next(iter(spans))}"):
        store.trim({0: (1, 2)} | spans)
    assert contents(path) == before


def test_a_second_trim_counts_the_same_steps_and_cannot_widen(store):
    store.trim({1: (2, 8)})
    store.trim({1: (3, 6)})
    assert inventory(store)[1] == (1, 3, 6, True)
    with pytest.raises(IndexError, match="has steps 3 to 6"):
        store.trim({1: (2, 6)})


def test_only_the_running_episode_cannot_be_trimmed(store):
    with store.writer() as writer:
        stream(writer, 4, 0, 3)
        writer.flush()
        with pytest.raises(RuntimeError, match="episodes 4 are being recorded"):
            store.trim({4: (1, 2)})
        store.trim({0: (1, 2)})
        stream(writer, 4, 3, 5, done=True)
    assert inventory(store)[::4] == [(0, 1, 2, True), (4, 0, 5, True)]


def test_compaction_frees_trimmed_steps(path):
    store = trajstore.open(path, "x")
    store.append({"noise": np.random.default_rng(0).random((100, 500))})
    before = data_bytes(path)
    store.trim({0: (40, 50)})
    store.compact()
    store.vacuum()
    assert data_bytes(path) < before / 8


@pytest.mark.parametrize(
    ("rows", "start", "stop"),
    [(slice(2, 5), 3, 6), (slice(None, 1), 1, 2), (slice(-2, None), 7, 9), (slice(6, 99), 7, 9)],
)
def test_a_slice_of_an_episode_counts_rows_and_has_its_own_finals(store, rows, start, stop):
    store.trim({1: (1, None)})
    was_read = store[1]
    assert was_read["action"][0] == was_read["obs/state"][0, 0]
    for whole in (store[1], was_read, episode(1, 9)[1:]):
        part = whole[rows]
        for one in (part, store[store.append(part)]):
            assert (one.start, one.length, one.attrs) == (0, stop - start, {"tag": 1})
            assert_same(one.read(), columns(1, range(start, stop)))
            assert_same(one.final, episode(1, stop).final)


def test_slices_of_episodes_can_be_mapped(store, tmp_path):
    halves = store.map(lambda stored: [stored[:2], stored[2:]], tmp_path / "halves")
    assert halves[7]["action"].tolist() == code(3, range(2, 5)).tolist()
    assert (halves[6].final["obs/state"][0], halves[7].complete) == (code(3, 2), False)


@pytest.mark.parametrize("rows", [slice(3, 3), slice(0, 4, 2), slice(None, None, -1), slice(7, 9)])
def test_a_slice_is_a_run_of_steps(store, rows):
    with pytest.raises(IndexError, match="6 rows"):
        store[0][rows]
