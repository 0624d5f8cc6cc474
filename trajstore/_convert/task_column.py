"""Gives an import the text column `task`, wherever its source states the task."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._columns.kinds import kind_of
from trajstore._columns.values import StoredValues
from trajstore._convert import convention
from trajstore._convert.reader import Leaf

TASK = "task"

_NAMES = (
    "language_instruction",
    "natural_language_instruction",
    "episode_language_instruction",
    "instruction",
    "task_description",
    "mission",
    TASK,
)
"""What sources call the task. Of several, the first is the likeliest to be a sentence."""


def from_columns(leaves: Mapping[str, Leaf]) -> tuple[str, Leaf] | None:
    """A text column of `leaves` that has a usual name, and the task of each step from it."""
    for wanted in _NAMES:
        paths = [name for name in leaves if name.rpartition("/")[2] == wanted]
        for name in sorted(paths, key=lambda path: path.count("/")):
            if (texts := _texts(name, leaves[name].load())) is not None:
                return name, Leaf((texts[:-1] if leaves[name].has_final else texts).copy)
    return None


def _texts(name: str, rows: Any) -> list[str] | None:
    """The text of each of a column's `rows`, or None if it holds something else."""
    if isinstance(rows, StoredValues):
        if not kind_of(rows.column).is_text:
            return None
        rows = rows.load(name)
    if not isinstance(rows, list | np.ndarray):
        return None
    if name == "observation/instruction" and _is_language_table(rows):
        rows = [bytes(codes).rstrip(b"\0") for codes in np.asarray(rows, np.uint8)]
    texts = [_text(cell) for cell in rows]
    return None if None in texts else [text or "" for text in texts]


def _is_language_table(rows: Any) -> bool:
    """Whether `rows` are as Language Table has its instructions: UTF-8 in 512 int32, padded."""
    if not isinstance(rows, np.ndarray) or (rows.dtype, rows.shape[1:]) != (np.int32, (512,)):
        return False
    return bool(((rows >= 0) & (rows < 256)).all())


def _text(value: Any) -> str | None:
    """`value` if it is one text, perhaps as UTF-8 or alone in a list. Otherwise None."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    elif isinstance(value, list | tuple) and len(value) == 1:
        [value] = value
    if isinstance(value, str | bytes) and isinstance(text := convention.to_json(value), str):
        return text
    return None


def stated_in(attrs: Mapping[str, Any]) -> dict[str, str]:
    """The attributes that state the task, the likeliest first."""
    return {key: text for key in _NAMES if (text := _text(attrs.get(key))) is not None}


def without_task(attrs: Mapping[str, Any], task: Leaf) -> dict[str, Any]:
    """`attrs`, less those that the column `task` now holds.

    One that says something else is kept, under a name that cannot be taken for the task.
    """
    if not (stated := stated_in(attrs)):
        return dict(attrs)
    rows = task.load()
    texts = [rows] if isinstance(rows, str) else _texts(TASK, rows)
    if texts is None:  # The column is no text, but an id or the like.
        return dict(attrs)
    kept = {key: value for key, value in attrs.items() if key not in stated}
    for key, text in stated.items():
        if text and text not in texts:
            while key in attrs or key in kept:
                key = f"source_{key}"
            kept[key] = text
    return kept
