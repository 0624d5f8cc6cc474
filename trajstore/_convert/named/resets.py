"""Logs that have a row for each observation, and so one row an episode without an action."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from trajstore._convert import flat
from trajstore._convert.named import spellings
from trajstore._convert.reader import Leaf
from trajstore.errors import UnsupportedError

_BUT_FIRST, _BUT_LAST = slice(1, None), slice(None, -1)
_DREAMER_NAMES = {"step_type", "discount", "is_first"}

Shifts = dict[str, slice]
"""For the action and the reward, the rows that are steps."""


def shifts(leaves: Mapping[str, Leaf]) -> Shifts:
    """What one episode shows. It is empty unless a dummy action is sure to be one."""
    if "action" not in leaves or any(x.has_final or x.load_next for x in leaves.values()):
        return {}
    loaded = {name: leaves[name].load() for name in ("action", "reward") if name in leaves}
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "iuf" for x in loaded.values()):
        return {}
    if len(loaded["action"]) < 2:
        return {}
    found = {name: _without_nan(rows) for name, rows in loaded.items()}
    if found["action"] is None:
        begins_blank = not any(rows[0].any() for rows in loaded.values())
        moves = loaded["action"].dtype.kind == "f" and loaded["action"][1].any()
        is_sure = "step_type" in leaves or (moves and leaves.keys() & _DREAMER_NAMES)
        return dict.fromkeys(loaded, _BUT_FIRST) if begins_blank and is_sure else {}
    if "reward" in found and found["reward"] is None:
        found["reward"] = _without_zero(loaded["reward"], found["action"])
    kept = {name: rows for name, rows in found.items() if rows is not None}
    return kept if len(kept) == len(found) else {}


def _without_nan(rows: Any) -> slice | None:
    is_there = flat.any_in_row(~np.isnan(rows))
    for kept in (_BUT_FIRST, _BUT_LAST):
        if is_there[kept].all() and not is_there.all():
            return kept
    return None


def _without_zero(rewards: Any, likely: slice) -> slice | None:
    first, last = rewards[0].any(), rewards[-1].any()
    if first == last:
        return None if first else likely
    return _BUT_LAST if first else _BUT_FIRST


def aligned(leaves: Mapping[str, Leaf], found: Shifts) -> dict[str, Leaf]:
    """The last row of every other column becomes its final value."""
    result = {name: Leaf(leaf.load, has_final=True) for name, leaf in leaves.items()}
    for name, rows in found.items():
        result[name] = Leaf(partial(_part, leaves[name].load, rows))
    result["action"] = Leaf(partial(_real_actions, leaves["action"].load, found["action"]))
    if "discount" in leaves:
        rows = found.get("reward", found["action"])
        result["discount"] = Leaf(partial(_part, leaves["discount"].load, rows))
    for name in spellings.all_of(spellings.END_FLAGS, leaves):
        result[name] = Leaf(partial(_on_last_step, leaves[name].load, found["action"]))
    return result


def _part(load: Callable[[], Any], rows: slice) -> Any:
    return load()[rows]


def _real_actions(load: Callable[[], Any], rows: slice) -> Any:
    actions = load()
    dummy = actions[0 if rows == _BUT_FIRST else -1]
    if np.nan_to_num(dummy).any():
        raise UnsupportedError("this episode has an action on every row, unlike the first ones")
    return actions[rows]


def _on_last_step(load: Callable[[], Any], actions: slice) -> Any:
    """Where the last row has no action, a flag may lie on it or on the row before."""
    flags = load()
    is_beside_action = actions == _BUT_LAST and np.any(flags[-2] == 1)
    return flags[_BUT_LAST if is_beside_action else _BUT_FIRST]
