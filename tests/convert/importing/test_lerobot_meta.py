"""What an import makes of a LeRobot dataset's tasks, of its other layouts, and of added files."""

import pytest

import trajstore
from tests.convert.importing import sources
from tests.convert.importing.sources import edit_json, edit_rows


@pytest.fixture
def toy(tmp_path):
    return sources.toy_lerobot(tmp_path / "toy", "v2.1", [2, 3])


def test_the_task_is_a_column_and_no_attribute(toy, imported):
    edit_rows(toy, "meta/episodes.jsonl", lambda row: row | {"task": "stale"})
    store = imported(toy)
    assert [x["task"] for x in store] == [["tâche 0"] * 2, ["tâche 1"] * 3]
    assert not any(x.attrs.keys() & {"task", "tasks"} for x in store)
    assert "lists 'stale', which is no step's task" in trajstore.plan_import(toy).decisions[0]


def test_without_a_list_of_tasks_the_episodes_give_them(toy, imported):
    (toy / "meta/tasks.jsonl").unlink()
    assert [x["task"] for x in imported(toy)] == [["tâche 0"] * 2, ["tâche 1"] * 3]


def test_tasks_that_no_step_can_be_given_stay_an_attribute(toy, imported):
    (toy / "meta/tasks.jsonl").unlink()
    edit_rows(toy, "meta/episodes.jsonl", lambda row: row | {"tasks": ["reach", "lift"]})
    store = imported(toy)
    assert "task" not in store.schema
    assert store[0].attrs["tasks"] == ["reach", "lift"]


@pytest.mark.parametrize(
    ("layout", "words"),
    [("lance", "'storage_format' is 'lance'"), ("new", "is 'new'"), ("trajstore", "that store")],
)
def test_another_layout_is_named(toy, imported, layout, words):
    edit_json(toy / "meta/info.json", storage_format=layout, data_path=None)
    with pytest.raises(trajstore.UnsupportedError, match=words):
        imported(toy)


def test_tools_are_kept_and_scores_are_named(toy, imported):
    tools = [{"type": "function", "function": {"name": "wave"}}]
    edit_json(toy / "meta/info.json", tools=tools, storage_format="lerobot")
    sources.write_table(toy / "scores/progress.parquet", [{"episode_index": 0, "frame_index": 0}])
    assert imported(toy).metadata["tools"] == tools
    assert "scores/progress.parquet" in trajstore.plan_import(toy).left_out
