"""`set_values`, and the numbers of tasks."""

import pickle
import zipfile

import numpy as np
import pytest

import trajstore
from tests.columns.frames import drawn, number, read
from tests.episodes import assert_same, columns, episode, inventory, stream
from tests.write.editing.stores import before_commit, data_files, everything
from trajstore.numpy import SliceDataset, SliceLoader


def test_one_value_fills_an_episode_and_nothing_else_changes(store):
    before = everything(store)[2]
    store.set_values({2: {"note": "fold it", "obs": {"state": [1, 2, 3]}}})
    assert store[2]["note"] == ["fold it"] * 12
    assert store[2]["obs/state"].tolist() == [[1, 2, 3]] * 12
    assert store[2].final["obs"]["state"].tolist() == [1, 2, 3]
    assert_same(store[2]["action"], columns(2, range(12))["action"])
    assert everything(store)[2] | {2: None} == before | {2: None}
    assert store.history().action.iloc[-1] == "set_values 'obs/state', 'note'"
    assert store.verify() == []


def test_the_shape_tells_one_value_from_rows_even_if_the_lengths_agree(path):
    store = trajstore.open(path, "x", encodings={"points": "list"})
    store.append({"action": np.zeros((3, 3)), "reward": np.zeros(3), "points": [[0]] * 3})
    store.set_values({0: {"action": [1, 2, 3], "reward": [1, 2, 3], "points": [1, 2, 3]}})
    assert store[0]["action"].tolist() == [[1, 2, 3]] * 3
    assert store[0]["reward"].tolist() == [1, 2, 3]
    assert [x.tolist() for x in store[0]["points"]] == [[1, 2, 3]] * 3
    store.set_values({0: {"points": [[1], [], [2, 3]]}})
    assert [x.tolist() for x in store[0]["points"]] == [[1], [], [2, 3]]


def test_a_list_for_json_is_refused_unless_it_is_in_an_episode(path):
    store = trajstore.open(path, "x", encodings={"info": "json"})
    store.append({"info": [None, None]})
    with pytest.raises(trajstore.SchemaError, match="one value or a row for each"):
        store.set_values({0: {"info": [1, 2]}})
    store.set_values({0: trajstore.Episode({"info": [1, 2]})})
    assert store[0]["info"] == [1, 2]
    store.set_values({0: {"info": {"a": [1, 2]}}})
    assert store[0]["info"] == [{"a": [1, 2]}] * 2


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({9: {"note": "a"}}, "no episode 9"),
        ({0: {"nope": 1}}, "no column 'nope'"),
        ({0: {"obs": 1}}, "not one column"),
        ({0: {"action": 0.5}}, "episode 0: column 'action'"),
        ({0: {"action": [1, 2]}}, "6 steps, but column 'action' was given 2 rows"),
        ({0: {"note": 3}}, "holds text"),
        ({0: {"note": ["a"] * 5 + [3]}}, "of type int"),
        ({0: {"obs/state": 0}}, r"shape \(3,\)"),
        ({0: {"obs/state": np.zeros((6, 3))}}, "would leave stale"),
        ({0: trajstore.Episode({"action": [1] * 6}, {"action": 1})}, "takes no final value"),
        ({0: "fold it"}, "mapping of columns"),
    ],
)
def test_bad_values_change_nothing(store, path, values, message):
    before = everything(store), data_files(path)
    with pytest.raises(trajstore.Error, match=message):
        store.set_values({1: {"note": "fine"}} | values)
    assert (everything(trajstore.open(path)), data_files(path)) == before


def test_final_values_and_totals_follow_through_trims(store):
    store.trim({2: (1, 10)})
    new = columns(7, range(1, 11))
    state, reward = new["obs"]["state"], new["reward"][:-1]
    rows = {"obs/state": state[:-1], "reward": reward}
    store.set_values({2: trajstore.Episode(rows, {"obs/state": state[-1]})})
    for stop in (10, 8, 6):  # A trimmed end, the end of a piece, and the middle of one.
        store.trim({2: (None, stop)})
        assert_same(store[2].final["obs"]["state"], state[stop - 1])
        assert store.episodes().total_reward[2] == reward[: stop - 1].sum()


def test_only_the_changed_columns_of_those_episodes_files_are_written(path):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video()})
    for tag in range(3):
        store.append({"camera": drawn(tag, range(8)), "task": ["lift"] * 8})
    before = data_files(path)
    for task in ("push", "pull", "fold"):
        store.set_values({1: {"task": task}})
    store.vacuum()
    [new] = data_files(path).keys() - before.keys()
    assert before.items() <= data_files(path).items()
    with zipfile.ZipFile(path / "segments" / new) as file:
        assert {name.partition("/")[0] for name in file.namelist()} == {"task", "zarr.json"}


@pytest.mark.parametrize("codec", [trajstore.Video, trajstore.Png])
def test_new_frames_leave_those_of_neighbours_as_they_are(path, codec):
    store = trajstore.open(path, "x", encodings={"camera": codec()})
    frames = [drawn(tag, range(9)) for tag in range(4)]
    episodes = [trajstore.Episode({"camera": x[:-1]}, {"camera": x[-1]}) for x in frames]
    store.extend(episodes[:3])
    before = everything(store)[2][0]
    store.set_values({1: episodes[3], 2: {"camera": frames[3][0]}})
    for _ in range(2):
        assert everything(store)[2][0] == before
        assert_same(read(store[1]["camera"]), number(3, range(8)))
        assert_same(read(store[1].final["camera"][None]), number(3, [8]))
        assert_same(read(store[2]["camera"]), number(3, [0] * 8))
        store.compact()


def test_older_versions_keep_the_old_values_and_no_cache_is_stale(store, path):
    def sampled(dataset):
        batch = next(iter(SliceLoader(dataset, 1, order="sequential")))
        return int(batch["action"][0, 0]), batch["note"][0][0]

    store.tag("old")
    old, view, other = everything(store), store.drop(), trajstore.open(path)
    dataset, commit = SliceDataset(store, 1), store.history().number.max()
    assert sampled(dataset) == (0, "é0")
    for value in (5, 6):
        store.set_values({0: {"action": value, "note": str(value)}})
        assert sampled(SliceDataset(store, 1)) == (value, str(value))
        assert sampled(dataset) == (0, "é0")
    for older in (view, pickle.loads(pickle.dumps(view)), other, trajstore.open(path, at=commit)):
        assert everything(older) == old
    assert sampled(dataset.refresh()) == sampled(SliceDataset(other.refresh(), 1)) == (6, "6")
    store.compact()
    store.vacuum()
    assert everything(trajstore.open(path, at="old")) == old
    store.restore("old")
    assert everything(store) == old
    assert sampled(dataset.refresh()) == (0, "é0")


def test_a_writer_goes_on_beside_it_but_its_own_episode_is_refused(store, path):
    with trajstore.open(path, "a").writer(flush_seconds=None) as writer:
        stream(writer, 4, 0, 3)
        writer.flush()
        stream(writer, 4, 3, 5)
        with pytest.raises(trajstore.ConflictError, match="being recorded"):
            store.set_values({4: {"note": "early"}})
        store.set_values({0: {"note": "new"}})
        stream(writer, 4, 5, 7, done=True)
    assert_same(store.refresh()[4].read(), episode(4, 7).read())


def test_an_episode_that_is_evicted_meanwhile_is_not_brought_back(store, path, monkeypatch):
    store.set_capacity(33)
    before_commit(monkeypatch, path, lambda: trajstore.open(path, "a").append(episode(4, 3)))
    with pytest.raises(trajstore.MissingEpisodeError):
        store.set_values({0: {"reward": 1}})
    assert [tag for tag, *_ in inventory(store.refresh())] == [1, 2, 3, 4]


def test_the_old_value_is_in_no_copy_and_goes_with_compact_and_vacuum(path, tmp_path):
    def holds(folder, secret):
        return any(secret in x.read_bytes() for x in folder.rglob("*") if x.is_file())

    secrets = [b"the first secret", b"a second secret!"]
    first, second = (np.frombuffer(secret, np.uint8) for secret in secrets)
    store = trajstore.open(path, "x", encodings={"code": None})
    store.extend([{"code": first[None], "step": [0]}, {"code": 0 * first[None], "step": [0]}])
    store.set_values({0: {"code": second, "step": 1}})
    store.set_values({0: {"code": 0 * first}})
    assert all(holds(path, secret) for secret in secrets)
    assert everything(store.copy(tmp_path / "copy")) == everything(store)
    store.compact()
    store.vacuum()
    assert not any(holds(tmp_path, secret) for secret in secrets)


def with_tasks(path, tasks, subtasks=None):
    """An episode of three steps for each task, with the subtasks 0, 1 and none."""
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video()})
    for index, task in enumerate(tasks):
        frames = drawn(index, range(4))
        steps = {"task": [task] * 3, "task_index": [index] * 3, "subtask_index": [0, 1, -1]}
        store.append(steps | {"camera": frames[:3]}, {"camera": frames[3]}, {"seed": index})
    store.set_metadata({"subtasks": subtasks})
    return store


def test_task_index_follows_the_task(path):
    store = with_tasks(path, ["lift", "push", "pull"])
    store.set_values({0: {"task": ["pull", "fold", "lift"]}, 1: {"task": "fold"}})
    assert [x["task_index"].tolist() for x in store] == [[2, 3, 0], [3] * 3, [2] * 3]
    with pytest.raises(trajstore.SchemaError, match="numbers the texts of 'task'"):
        store.set_values({0: {"task_index": 1}})


@pytest.mark.parametrize("workers", [1, 2])
def test_merge_renumbers_tasks_and_subtasks_and_keeps_their_texts(tmp_path, workers):
    sources = [
        with_tasks(tmp_path / "a", ["lift", "push"], ["reach", "grasp"]),
        with_tasks(tmp_path / "b", ["fold", "lift"], ["grasp", "drop"]),
        with_tasks(tmp_path / "c", ["push"]),
    ]
    sources[1].trim({0: (1, None)})
    merged = trajstore.merge(sources, tmp_path / "merged", workers=workers)
    assert [x["task_index"][0] for x in merged] == [0, 1, 2, 0, 1]
    assert merged.metadata["subtasks"] == ["reach", "grasp", "drop"]
    subtasks = [[0, 1, -1], [0, 1, -1], [2, -1], [1, 2, -1], [3, 4, -1]]
    assert [x["subtask_index"].tolist() for x in merged] == subtasks
    others = [view.drop("task_index", "subtask_index") for view in (merged, *sources)]
    new, *old = (list(everything(view)[2].values()) for view in others)
    plain = trajstore.merge(others[1:], tmp_path / "plain")
    assert new == list(everything(plain)[2].values())
    assert [x["steps"] for x in new] == [x["steps"] for some in old for x in some]


def test_merge_keeps_the_numbers_on_which_its_sources_agree(path, tmp_path):
    store = with_tasks(path, ["lift", "push", "pull"], ["reach", "grasp"])
    store.delete(1)
    merged = trajstore.merge([store, store], tmp_path / "merged")
    assert [x["task_index"][0] for x in merged] == [0, 2, 0, 2]
    assert merged.metadata == store.metadata
