"""LeRobot's language annotations: lists of structs there, and columns of JSON in a store."""

import json
import reprlib
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._columns.schema import Column
from trajstore._convert import convention
from trajstore._read.selection import Selection, read_rows
from trajstore.errors import SchemaError

_TEXT = pa.string()
_EVENT = {"role": _TEXT, "content": _TEXT, "style": _TEXT}
_DETAILS = {"camera": _TEXT, "tool_calls": pa.list_(_TEXT)}  # Each call is JSON text.

FIELDS = {
    "language_persistent": _EVENT | {"timestamp": pa.float32()} | _DETAILS,
    "language_events": _EVENT | _DETAILS,
}
"""The fields of an annotation in each column. LeRobot knows the columns by these names alone."""


def from_arrow(key: str, array: Any) -> Any:
    """A column of annotations as JSON. LeRobot writes tool calls as structs or as JSON text."""
    steps = convention.to_json(array.to_pylist())
    for annotation in (x for step in steps for x in step or () if isinstance(x, dict)):
        if isinstance(calls := annotation.get("tool_calls"), list):
            annotation["tool_calls"] = [json.loads(x) if isinstance(x, str) else x for x in calls]
    return convention.as_column(key, Column("json"), steps)


def clock_starts(selection: Selection, fps: float) -> list[int]:
    """For each episode, the store's time at its first step, counted in steps.

    An export's time begins at 0 there, so the times of its annotations are earlier by that much.
    """
    clock = selection.schema.get("timestamp")
    if clock is None or clock.dtype not in ("float32", "float64") or clock.shape not in ((), (1,)):
        return list(selection.episodes.start.tolist())
    firsts = np.append(0, selection.ends[:-1])
    times = read_rows(selection, {"timestamp": clock}, firsts).columns["timestamp"]
    return [round(time * fps) for time in np.nan_to_num(times).ravel().tolist()]


def to_arrow(key: str, texts: list[str], clock_start: int, fps: float) -> Any:
    """Steps of one episode, in JSON text, as annotations whose times follow the export's clock."""
    try:
        steps = [_as_structs(key, json.loads(text), clock_start, fps) for text in texts]
        return pa.array(steps, pa.list_(pa.struct(FIELDS[key])))
    except (TypeError, ValueError, OverflowError) as error:
        raise SchemaError(
            f"LeRobot keeps the name {key!r} for lists of annotations with the keys "
            f"{', '.join(FIELDS[key])}. Rename the column, or correct it: {error}"
        ) from None


def _as_structs(key: str, annotations: Any, clock_start: int, fps: float) -> Any:
    if annotations is None:
        return None
    if not isinstance(annotations, list) or not all(
        isinstance(x, dict) and x.keys() <= FIELDS[key].keys() for x in annotations
    ):
        raise ValueError(f"a step holds {reprlib.repr(annotations)}")
    for annotation in annotations:
        if (calls := annotation.get("tool_calls")) is not None:
            if not isinstance(calls, list):
                raise ValueError(f"'tool_calls' is {reprlib.repr(calls)}, not a list")
            annotation["tool_calls"] = [x if isinstance(x, str) else json.dumps(x) for x in calls]
        if clock_start and annotation.get("timestamp") is not None:
            annotation["timestamp"] = _earlier(annotation["timestamp"], clock_start, fps)
    return annotations


def _earlier(time: float, steps: int, fps: float) -> float:
    """`time`, less some steps. LeRobot compares times exactly, so a step's time must stay exact."""
    step = round(time * fps)
    is_on_step = np.float32(step / fps) == np.float32(time)
    return (step - steps) / fps if is_on_step else time - steps / fps
