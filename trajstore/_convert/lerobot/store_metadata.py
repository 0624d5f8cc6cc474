"""What describes a whole dataset, as a store's metadata."""

import json
import logging
import math
from collections.abc import Mapping
from typing import Any

from trajstore._convert.lerobot import lists
from trajstore._convert.lerobot.info import Info
from trajstore._format.metadata import MAX_BYTES

_DEPTH_NUMBERS = ("depth_min", "depth_max", "shift")

logger = logging.getLogger("trajstore")


def described(info: Info, columns: Mapping[str, str]) -> dict[str, Any]:
    """`columns` gives the store's name for each feature."""
    found = {
        "fps": info.fps,
        "robot_type": info.fields.values.get("robot_type"),
        "names": {columns[key]: x for key in info.features if (x := _element_names(info, key))},
        "depth": {columns[key]: _depth(info, key) for key in info.features if info.is_depth(key)},
        "subtasks": _subtasks(info),
    }
    return {key: value for key, value in found.items() if value}


def _element_names(info: Info, key: str) -> list[str]:
    """`names` may also name a feature's axes, which their number then shows."""
    feature, shape = info.features[key], info.shapes[key]
    given = feature.values.get("names")
    names = _flat(given)
    is_image = feature.text("dtype") in ("video", "image")
    if is_image or not names or (shape and len(names) != math.prod(shape)):
        return []
    if len(set(names)) < len(names) and isinstance(given, dict):  # As for two arms.
        names = [f"{group}.{name}" for group, each in given.items() for name in _flat(each)]
    if len(set(names)) < len(names):
        logger.warning("The names of %r in %s repeat, so each gets its position.", key, info.file)
        names = [f"{name}.{position}" for position, name in enumerate(names)]
    return names


def _flat(names: Any) -> list[str]:
    """Of a list, of lists within one, of `{"motors": [...]}`, or of `{name: position}`."""
    if isinstance(names, dict):
        if all(type(position) is int for position in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    if isinstance(names, list):
        return [name for item in names for name in _flat(item)]
    return [] if names is None else [str(names)]


def _depth(info: Info, key: str) -> dict[str, Any]:
    details = info.details(key)
    found: dict[str, Any] = {x: details.number(x) for x in _DEPTH_NUMBERS if x in details}
    if "use_log" in details:
        found["use_log"] = details.flag("use_log")
    if "depth_unit" in details:
        found["depth_unit"] = details.text("depth_unit")
    return found


def _subtasks(info: Info) -> list[Any]:
    """The text of each `subtask_index`."""
    file, texts = lists.texts(info, "subtask")
    count = max(texts, default=-1) + 1
    listed = [texts.get(number) for number in range(min(count, MAX_BYTES))]
    if len(json.dumps(listed)) > MAX_BYTES // 2:
        logger.warning("Leaving out %s, which is too large for a store's metadata.", file)
        return []
    return listed
