"""Writes the parts of `meta/` in which v2.1 differs from v3.0, and what GR00T needs besides."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trajstore._arrays import Array
from trajstore._convert.lerobot.statistics import as_lists


def write_episodes(
    root: Path, rows: list[dict[str, Any]], statistics: list[dict[str, dict[str, Array]]]
) -> None:
    """Write the list of episodes, and that of their statistics."""
    _write_lines(root / "meta/episodes.jsonl", rows)
    lines = (
        {"episode_index": number, "stats": as_lists(_readable(found))}
        for number, found in enumerate(statistics)
    )
    _write_lines(root / "meta/episodes_stats.jsonl", lines)


def _readable(statistics: dict[str, dict[str, Array]]) -> dict[str, dict[str, Array]]:
    """LeRobot opens nothing unless each key with "image" in it has statistics of three channels."""
    found = {}
    for key, results in statistics.items():
        shape = results["mean"].shape
        if "image" not in key or shape == (3, 1, 1):
            found[key] = results
        elif shape == (1, 1, 1):
            found[key] = {x: y if x == "count" else y.repeat(3, 0) for x, y in results.items()}
    return found


def write_texts(root: Path, noun: str, texts: list[Any]) -> None:
    """Write the tasks or subtasks."""
    lines = ({f"{noun}_index": index, noun: text} for index, text in enumerate(texts))
    _write_lines(root / f"meta/{noun}s.jsonl", lines)


def _write_lines(file: Path, rows: Iterable[dict[str, Any]]) -> None:
    file.parent.mkdir(exist_ok=True)
    with file.open("w") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)


def modality(features: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The contents of GR00T's `meta/modality.json`. Each vector is one group of joints."""
    found: dict[str, Any] = {"state": {}, "action": {}, "video": {}}
    for key, feature in features.items():
        is_vector = len(feature["shape"]) == 1 and feature["dtype"].startswith("float")
        kind = {"observation": "state", "action": "action"}.get(key.split(".")[0])
        name = key.removeprefix("observation.").removeprefix("images.")
        if feature["dtype"] == "video":
            found["video"][name] = {"original_key": key}
        elif is_vector and kind:
            name = name.removeprefix(f"{kind}.").replace(".", "_")
            found[kind][name] = {"start": 0, "end": feature["shape"][0], "original_key": key}
    return found | {"annotation": {"human.task_description": {"original_key": "task_index"}}}
