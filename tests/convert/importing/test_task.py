"""Every importer gives the task as the text column `task`, and as no attribute."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import trajstore

TASKS = ["fold it", "épluche"]
EXPECTED = [[task] * 3 for task in TASKS]


def demos(folder, attrs=lambda task: {}, arrays=lambda task: {}, group="data/demo_{}"):
    with h5py.File(folder / "demos.hdf5", "w") as root:
        for number, task in enumerate(TASKS):
            demo = root.create_group(group.format(number))
            demo.attrs.update(attrs(task))
            for name, rows in {
                "actions": np.arange(3.0),
                "obs/x": np.ones(3),
                **arrays(task),
            }.items():
                demo[name] = rows
    return folder / "demos.hdf5"


def language_table(task):
    codes = np.frombuffer(task.encode().ljust(512, b"\0"), np.uint8)
    return {"obs/instruction": np.tile(codes.astype(np.int32), (3, 1))}


def archives(folder):
    (folder / "episodes").mkdir()
    for number, task in enumerate(TASKS):
        arrays = {"obs": np.ones((3, 2)), "action": np.ones(3), "instruction": np.array(task)}
        np.savez(folder / "episodes" / f"episode_{number}.npz", **arrays)
    return folder / "episodes"


def replay_buffer(folder):
    root = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=2)
    root["data/action"], root["meta/episode_ends"] = np.arange(6.0), np.array([3, 6])
    root.create_array("meta/task", shape=(2,), dtype=str)[:] = TASKS
    return folder / "replay.zarr"


def minari(folder):
    store = trajstore.open(folder / "recorded.traj", "x")
    for task in TASKS:
        steps = {"observation": {"mission": [task] * 3}, "action": [0] * 3, "reward": [0.0] * 3}
        flags = {"terminated": [False, False, True], "truncated": [False] * 3}
        store.append(steps | flags, {"observation": {"mission": task}})
    store.to_minari(folder / "missions-v0")
    return folder / "missions-v0"


def table(_):
    steps = {"episode": [0] * 3 + [1] * 3, "action": np.arange(6.0)}
    return pd.DataFrame(steps | {"language_instruction": np.repeat(TASKS, 3)})


SOURCES = {
    "attribute": lambda x: demos(x, lambda task: {"task": task}),
    "RoboCasa": lambda x: demos(x, lambda task: {"ep_meta": json.dumps({"lang": task})}),
    "bytes": lambda x: demos(x, arrays=lambda task: {"obs/instruction": [task.encode()] * 3}),
    "Language Table": lambda x: demos(x, arrays=language_table),
    "groups": lambda x: demos(x, lambda task: {"task_description": task}, group="traj_{}"),
    "both": lambda x: demos(x, lambda t: {"task": t}, lambda t: {"task": [t.encode()] * 3}),
    "npz": archives,
    "Zarr": replay_buffer,
    "Minari": minari,
    "table": table,
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_stated_task_becomes_the_column(tmp_path, imported, source):
    dataset = SOURCES[source](tmp_path)
    store = imported(dataset)
    assert store.schema["task"] == trajstore.Column("text")
    for episodes in (store, list(trajstore.stream(dataset))):
        assert [list(x["task"]) for x in episodes] == EXPECTED
        assert not any(value in TASKS for x in episodes for value in x.attrs.values())
    shuffled = trajstore.stream(dataset, shuffle=True, seed=3, columns=["action", "task"])
    assert sorted(list(x["task"]) for x in shuffled) == EXPECTED


def test_an_attribute_that_says_something_else_is_kept_under_another_name(tmp_path, imported):
    store = imported(demos(tmp_path, lambda task: {"task": "Fold-v1", "instruction": task}))
    assert [x["task"] for x in store] == EXPECTED
    assert store[0].attrs == {"demo": "demo_0", "source_task": "Fold-v1"}


def test_a_later_episode_may_state_no_task(tmp_path, imported):
    store = imported(demos(tmp_path, lambda task: {"task": task} if task == TASKS[0] else {}))
    assert [x["task"] for x in store] == [EXPECTED[0], [""] * 3]


def test_a_task_that_is_not_taken_stays_an_attribute(tmp_path, imported):
    file = SOURCES["attribute"](tmp_path)
    for store in (imported(file, exclude="task"), imported(file, columns="action")):
        assert ("task" in store.schema, store[1].attrs["task"]) == (False, TASKS[1])
    with pytest.raises(ValueError, match="take another column too"):
        imported(file, columns="task")


def test_numbers_are_no_task(tmp_path, imported):
    store = imported(demos(tmp_path, lambda _: {"task": 4}, lambda _: {"instruction": [1, 2, 3]}))
    assert ("task" in store.schema, store[0].attrs["task"]) == (False, 4)


def test_a_column_can_be_renamed_to_be_the_task(tmp_path, imported):
    store = imported(table(tmp_path), rename={"language_instruction": "task"})
    assert [x["task"] for x in store] == EXPECTED
    assert "language_instruction" not in store.schema


def test_bridge_has_its_instructions_as_tasks(samples, imported):
    store = imported(samples / "rlds/octo_bridge_debug", max_episodes=3)
    assert store[0]["task"][0] == "put cup from counter or drying rack into sink"
    assert all(x["task"] == x["language_instruction"] for x in store)
