"""The sentence that LeRobot wants for every step."""

from pathlib import Path
from typing import Any

import numpy as np

from trajstore._arrays import Ints
from trajstore._convert.episode_blocks import Run, attributes
from trajstore._convert.losses import Notices
from trajstore._read.selection import Selection

_NAMES = ("task", "language_instruction", "observation/natural_language_instruction")


class Tasks:
    """From the first text column with one of the usual names, or else from such an attribute."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        texts = [name for name, column in selection.schema.items() if column.kind == "text"]
        self.column = next((name for name in _NAMES if name in texts), None)
        self.indices: dict[str, int] = {}
        """In the order of their first use."""
        self.of_episodes: list[dict[str, None]] = []
        self._without: dict[int, None] = {}

    def add(self, run: Run) -> Ints:
        """The `task_index` of each step."""
        if self.column:
            texts = run.columns[self.column].tolist()
        else:
            texts = [self._attribute(run.episode)] * (run.stop - run.first)
        if not run.first:
            self.of_episodes.append({})
        self.of_episodes[-1] |= dict.fromkeys(texts)
        return np.array([self.indices.setdefault(x, len(self.indices)) for x in texts], np.int64)

    def _attribute(self, position: int) -> str:
        attrs = attributes(self._selection, position)
        listed = attrs.get("tasks")
        only = listed if isinstance(listed, list) and len(listed) == 1 else []
        for value in [*map(attrs.get, _NAMES), *only]:
            if isinstance(value, str):
                return value
        self._without[int(self._selection.episodes.id[position])] = None
        return ""

    def write(self, root: Path, notices: Notices) -> None:
        _write_texts(root, "task", list(self.indices))
        if subtasks := subtasks_of(self._selection):
            _write_texts(root, "subtask", subtasks)
        notices.about(
            self._without,
            "No text column or attribute is named 'task', so the task is empty in the episodes",
        )
        notices.about(
            self._overruled(),
            f"The tasks are those of the column {self.column!r}, which add_columns(replace=True) "
            "can change. An attribute names another task in the episodes",
        )

    def _overruled(self) -> list[int]:
        """The episodes with an attribute that names none of the tasks of their steps."""
        found = []
        for position, tasks in enumerate(self.of_episodes if self.column else ()):
            attrs = attributes(self._selection, position)
            named = [as_list(attrs[key]) for key in (*_NAMES, "tasks") if attrs.get(key)]
            if any(not any(task in texts for task in tasks) for texts in named):
                found.append(int(self._selection.episodes.id[position]))
        return found


def as_list(tasks: Any) -> list[Any]:
    """Some datasets give an episode's only task as text, and not in a list."""
    return tasks if isinstance(tasks, list) else [tasks]


def subtasks_of(selection: Selection) -> list[str | None]:
    """The text of each `subtask_index`, as an import keeps them in the metadata."""
    listed = selection.state.settings.metadata.get("subtasks")
    if isinstance(listed, list) and all(isinstance(text, str | None) for text in listed):
        return listed
    return []


def _write_texts(root: Path, noun: str, texts: list[Any]) -> None:
    """LeRobot finds a row by its position, and takes the text from pandas' index."""
    import pandas as pd

    table = pd.DataFrame({f"{noun}_index": np.arange(len(texts))}, pd.Index(texts, dtype=object))
    table.to_parquet(root / f"meta/{noun}s.parquet")
