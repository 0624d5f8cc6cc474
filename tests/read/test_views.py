import pickle

import numpy as np
import pytest

import trajstore
from tests.episodes import assert_same, code, columns, episode, filled, inventory
from trajstore._format import state
from trajstore._read import episode_table
from trajstore.torch import SliceDataset


def test_an_episode_is_a_nested_mapping_read_on_demand(path, ranges_read):
    stored = filled(path, [5])[0]
    assert (list(stored), list(stored["obs"])) == (list(columns(0, [])), ["state", "image"])
    assert ("obs/state" in stored, "ob" in stored, ranges_read) == (True, False, [])
    assert_same(stored, columns(0, range(5)))
    assert repr(stored).startswith("<Episode 0: 5 steps, obs/state: float64[3], ")


def test_a_range_of_a_long_episode_reads_little(path, ranges_read):
    stored = filled(path, [20_000])[0]
    assert_same(stored.read(100, 200, ["action"]), {"action": np.arange(100, 200)})
    assert sum(size for *_, size in ranges_read) < 5000
    assert_same(stored.read(7, 7), columns(0, []))


def test_wrong_addresses_say_what_there_is(path):
    store = filled(path, [5, 5])
    for missing in (2, -1):
        with pytest.raises(trajstore.MissingEpisodeError, match="from 0 to 1"):
            store[missing]
    with pytest.raises(TypeError, match="integer"):
        store["action"]
    with pytest.raises(KeyError, match=r"no column 'act'.*'action'"):
        store[0]["act"]
    with pytest.raises(IndexError, match="has steps 0 to 5"):
        store[0].read(3, 6)
    assert (1 in store, 2 in store, "x" in store) == (True, False, False)


def test_a_path_selects_or_drops_all_under_it(path):
    store = filled(path, [5])
    assert list(store.select("action", "obs").schema) == ["action", "obs/state", "obs/image"]
    view = store.drop("obs/image", "note")
    assert (list(view[0].final["obs"]), list(view[0])) == (["state"], ["obs", "action", "reward"])
    with pytest.raises(KeyError, match="no column 'note'"):
        view.select("note")
    with pytest.raises(ValueError, match="no column"):
        view.drop("obs", "action", "reward")


def test_filters_compose_and_keep_ids(path):
    view = filled(path, [5, 1, 7, 9]).select("action")
    view = view.filter(lambda episodes: (episodes.length > 2) & (episodes.total_reward > 0))
    view = view.filter(ids={3, 0})
    assert (list(view.episode_ids), view.num_steps, view[3].length) == ([0, 3], 14, 9)
    with pytest.raises(KeyError, match="no episode 2"):
        view.filter(ids=[2])
    with pytest.raises(ValueError, match="one bool for each"):
        view.filter(lambda episodes: episodes.length)


def test_a_view_is_a_snapshot_until_refreshed(store):
    view = store.select("action").filter(lambda episodes: episodes.tag % 2 == 0)
    store.extend(episode(tag, 2) for tag in range(5))
    assert len(view) == 0
    assert (list(view.refresh().episode_ids), list(view.schema)) == ([0, 2, 4], ["action"])


def test_a_split_is_exact_and_no_episode_ever_changes_side(store):
    store.extend({"x": [tag]} for tag in range(20))
    train, val = store.split(0.9, seed=1)
    before = set(val.episode_ids)
    assert (len(train), len(val)) == (18, 2)
    assert set(store.split(0.9, seed=1)[1].episode_ids) == before
    assert set(store.split(0.9, seed=2)[1].episode_ids) != before
    store.extend({"x": [tag]} for tag in range(1000))
    after = set(val.refresh().episode_ids)
    assert {i for i in after if i < 20} == before
    assert sorted([*after, *train.refresh().episode_ids]) == list(range(1020))
    assert 70 < len(after) < 130


def test_a_view_pickles_even_with_a_lambda(path):
    view = filled(path, [5, 1]).filter(lambda episodes: episodes.length > 2)
    copy = pickle.loads(pickle.dumps(view))
    assert_same(copy[0], view[0].read())
    trajstore.open(path, "a").append(episode(2, 9))
    with pytest.raises(ValueError, match="module level"):
        copy.refresh()


def test_a_stable_split_never_moves_an_episode(store):
    sides = {}
    for _ in range(5):
        store.extend([{"x": [0]}] * 200)
        for side, view in enumerate(store.split(0.7, seed=3)):
            assert all(sides.setdefault(key, side) == side for key in view.episode_ids.tolist())
    assert len(sides) == 1000
    assert 250 < sum(sides.values()) < 350


def test_a_refreshed_filter_parses_only_new_attributes_and_sees_all(store, monkeypatch):
    def above_median(episodes):
        return episodes.score > episodes.score.median()

    def scored(scores):
        return [trajstore.Episode({"x": [0]}, None, {"score": score}) for score in scores]

    store.extend(scored(range(100)))
    view, parsed, parse = store.filter(above_median), [], episode_table.parse_attrs
    monkeypatch.setattr(
        episode_table, "parse_attrs", lambda key, text: parsed.append(key) or parse(key, text)
    )
    store.extend(scored([-1.5] * 10))
    store.delete([99])
    assert view.refresh().episode_ids.tolist() == list(range(45, 99))
    assert parsed == list(range(100, 110))


@pytest.mark.parametrize("pruned", [False, True])
def test_a_view_reads_what_was_moved_and_then_deleted(path, monkeypatch, pruned):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 5 if pruned else 64)
    store = filled(path, [3, 4, 5], capacity=1000)
    view = trajstore.open(path).drop()
    for tag in range(3, 22):
        store.append(episode(tag, 1))
    for deleted in (1, 0):
        store.compact()
        store.delete([deleted])
    assert (path / "log" / f"{5:020}.arrow").exists() != pruned
    batch = SliceDataset(view, 3, next="obs/state").read([0, 1, 2], [0, 1, 2])
    assert batch["next"]["obs"]["state"][:, -1, 0].tolist() == code([0, 1, 2], [3, 4, 5]).tolist()
    assert inventory(view) == [(tag, 0, tag + 3, True) for tag in range(3)]
    store.compact()
    store.vacuum()
    with pytest.raises(trajstore.MissingEpisodeError):
        view[1].read()


@pytest.mark.parametrize("stable", [False, True])
def test_a_side_of_a_split_splits_again_as_it_grows(store, stable):
    store.extend([{"x": [0]}] * 10)
    views = store.split(0.5, stable=stable)[0].split(0.5, stable=stable)
    store.extend([{"x": [0]}] * 1000)
    assert all(200 < len(view.refresh()) < 300 for view in views)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.8, 0.99])
def test_a_split_of_a_small_store_is_close_to_its_shares_and_has_no_empty_side(store, fraction):
    store.extend([{"x": [0]}] * 100)
    chosen = set()
    for seed in range(30):
        is_first = np.isin(np.arange(100), store.split(fraction, seed)[0].episode_ids)
        counts, sizes = is_first.cumsum()[1:], np.arange(2, 101)
        assert ((counts > 0) & (counts < sizes)).all()
        assert abs(counts - fraction * sizes).max() < 3
        chosen.add(is_first.tobytes())
    assert len(chosen) >= (25 if fraction < 0.9 else 2)


@pytest.mark.parametrize("tasks", [2, 3, 5, 10])
def test_a_split_shares_out_tasks_that_take_turns(store, tasks):
    store.extend([{"x": [0]}] * 1000)
    counts = np.bincount(store.split(0.8)[1].episode_ids % tasks)
    assert abs(counts * tasks / 1000 - 0.2).max() < 0.05
