"""LeRobot's language annotations survive an export and an import."""

import json

import numpy as np
import pytest

import trajstore
from tests.convert.exporting.lerobot_items import columns
from tests.convert.exporting.robots import features
from tests.convert.importing.sources import edit_rows

CALL = {"type": "function", "function": {"name": "say", "arguments": {"text": "voilà"}}}
TOOLS = [{"type": "function", "function": {"name": "say"}}]
EMPTY = dict.fromkeys(("content", "style", "camera", "tool_calls"))
EVENTS = [[]] * 5 + [[EMPTY | {"role": "assistant", "tool_calls": [CALL]}]] + [[]] * 2


def subtasks(first):
    """Annotations that begin at the steps 0 and 4, on a clock that starts at the step `first`."""
    subtask = EMPTY | {"role": "assistant", "style": "subtask"}
    return [
        subtask | {"content": text, "timestamp": float(np.float32((step - first) / 30))}
        for step, text in ((0, "reach"), (4, "lift"))
    ]


@pytest.fixture
def annotated(store, path, tmp_path):
    """An import of a dataset whose annotations are typed as LeRobot's annotator types them."""
    store.extend({"action": np.full((8, 2), tag, "f4"), "task": ["pick"] * 8} for tag in range(2))
    store.set_metadata({"fps": 30, "tools": TOOLS})
    store.to_lerobot(tmp_path / "plain")
    added = [{"language_persistent": subtasks(0), "language_events": x} for x in EVENTS]
    edit_rows(tmp_path / "plain", "data/*/*", lambda row: row | added[row["frame_index"]])
    trajstore.import_dataset(tmp_path / "plain", tmp_path / "annotated.traj")
    return trajstore.open(tmp_path / "annotated.traj", "a")


@pytest.mark.parametrize("cut", ["trim", "map"])
def test_annotations_come_back_on_the_clock_of_the_export(annotated, tmp_path, caplog, cut):
    view = annotated
    if cut == "trim":
        view.trim({0: (3, 8), 1: (3, 8)})
    else:
        view = view.map(lambda episode: episode[3:], tmp_path / "cut.traj")
    view.to_lerobot(tmp_path / "out")
    back = trajstore.import_dataset(tmp_path / "out", tmp_path / "back.traj")
    assert list(back[1]["language_persistent"]) == [subtasks(3)] * 5
    assert list(back[1]["language_events"]) == EVENTS[3:]
    assert back.metadata["tools"] == TOOLS
    assert "written as text" not in caplog.text


def test_lerobot_reads_and_edits_annotations(lerobot, annotated, tmp_path):
    from lerobot.datasets import dataset_tools
    from lerobot.datasets.language_render import active_at

    annotated.trim({0: (3, 8)})
    annotated.to_lerobot(tmp_path / "out")
    dataset = lerobot(tmp_path / "out")
    read = columns(dataset)
    assert read["language_events"] == EVENTS[3:] + EVENTS
    pairs = zip(read["timestamp"][:5], read["language_persistent"], strict=False)
    active = [active_at(float(time), persistent=rows, style="subtask") for time, rows in pairs]
    assert [row["content"] for row in active] == ["reach"] + ["lift"] * 4
    assert dataset.meta.tools == TOOLS

    rest = dataset_tools.delete_episodes(dataset, [0], tmp_path / "rest")
    assert columns(rest)["language_events"] == EVENTS
    merged = dataset_tools.merge_datasets([dataset, dataset], "test/merged", tmp_path / "merged")
    assert columns(merged)["language_events"] == 2 * read["language_events"]


def test_version_2_1_has_annotations_as_text(annotated, tmp_path, caplog):
    annotated.to_lerobot(tmp_path / "out", version="2.1")
    back = trajstore.import_dataset(tmp_path / "out", tmp_path / "back.traj")
    assert list(map(json.loads, back[0]["language_events"])) == EVENTS
    assert "written as text" in caplog.text


def test_text_under_such_a_name_is_given_another(store, tmp_path):
    store.append({"language_events": ["stop", "go"]})
    store.to_lerobot(tmp_path / "out", 30)
    assert features(tmp_path / "out")["source_language_events"]["dtype"] == "string"


@pytest.mark.parametrize("odd", [{"speaker": "user"}, {"role": 3}, {"tool_calls": "say"}])
def test_other_json_under_such_a_name_is_refused(annotated, tmp_path, odd):
    edit_rows(tmp_path / "plain", "data/*/*", lambda row: row | {"language_events": [odd]})
    store = trajstore.import_dataset(tmp_path / "plain", tmp_path / "odd.traj")
    with pytest.raises(trajstore.SchemaError, match="keeps the name 'language_events'"):
        store.to_lerobot(tmp_path / "out")
