"""Finds the time axis of `[episodes, steps, ...]` or `[steps, environments, ...]` arrays.

One index along the other axis is a *lane*. Time is the axis along which next observations follow,
a counter rises, an id or mask holds, or observations have one row more; or that each flag ends.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.values import StoredValues
from trajstore._convert import flat
from trajstore._convert.named import ordering, readings, spellings
from trajstore._convert.named.bundle import KEPT_BYTES, Bundle, LazyRows
from trajstore._convert.named.evidence import has_small_rows, step_column, with_nan
from trajstore._convert.named.readings import Reading, Unclear
from trajstore._convert.reader import Choices
from trajstore._display import keyword
from trajstore.errors import ArgumentError

_PROBED_ROWS = 16
_CHANNELS = (1, 3, 4)
_OF_AN_EPISODE = re.compile("episode.*|seed|task|returns?|score|success|instruction", re.I)
_LISTS_OF_STEPS = ("steps", "trajectory", "messages", "conversation", "conversations", "turns")
_STEP_ROLES = ("action", "reward", "observation", "counter", *spellings.END_FLAGS)


def list_of_steps(bundle: Bundle) -> str | None:
    """A table's column that lists each row's steps as records."""
    if spellings.first_under("action", bundle.columns):
        return None
    for name, rows in bundle.columns.items():
        if rows.inner is None or rows.dtype != object or not len(rows):
            continue
        paths = [path.removeprefix(f"{name}/") for path in rows.inner(0) if path != name]
        is_observed = spellings.first_under("observation", [name])
        has_roles = any(spellings.first_under(role, paths) for role in _STEP_ROLES)
        if paths and not is_observed and (has_roles or name in _LISTS_OF_STEPS):
            return name
    return None


def main_column(bundle: Bundle) -> LazyRows:
    name = list_of_steps(bundle)
    return bundle.columns[name] if name else step_column(bundle)


def lane_axis(
    bundle: Bundle, choices: Choices, source: object, files: int
) -> tuple[int | None, str]:
    """The axis along which the lanes lie, and the evidence. None if a row is a step."""
    main, asked = main_column(bundle), choices.episode_by
    if asked in readings.AXES:
        if len(main.shape) < 2:
            raise ArgumentError(f"{keyword('episode_by', str(asked))} needs arrays of two axes")
        return readings.AXES[str(asked)], f"{keyword('episode_by')} says so"
    if name := list_of_steps(bundle):
        return 0, f"{name!r} lists the steps of each row"
    if files == 1 and asked is None and choices.ends != () and _has_one_environment(bundle):
        return 1, "every array has an axis of one there"
    is_block = files == 1 and _is_lone_block(bundle)
    if not is_block and not has_two_axes(bundle):
        return None, ""
    if main.is_ragged:
        return 0, "the rows hold lists of different lengths"
    if choices.ends == () or (asked is not None and main.inner is None):
        return None, ""
    shown = dict(_time_axes(bundle))
    # In each of many files, an axis of environments that all end at once may be one of agents.
    if len(shown) == 1 and not (files > 1 and 0 in shown and not _begins_again(bundle)):
        [(time, why)] = shown.items()
        return 1 - time, why
    options = [
        Reading({"episode_by": "axis1"}, "they are [steps, environments]"),
        Reading({"episode_by": "axis0"}, "they are [episodes, steps]"),
    ]
    if main.shape[0] < main.shape[1]:
        options.reverse()
    options.append(readings.ends_at([], "the first axis is that of one episode's steps"))
    if names := spellings.all_of(spellings.END_FLAGS, bundle.columns):
        options.append(Reading({"episode_by": 1, "ends": tuple(names)}, "they are [steps, agents]"))
    raise Unclear(f"the arrays of {source} do not show what their first two axes are", options)


def _has_one_environment(bundle: Bundle) -> bool:
    """Whether every array is `[steps, 1, ...]`, as in a buffer of Stable-Baselines3 or CleanRL."""
    columns = bundle.columns.values()
    have_axis = all(rows.shape[1:2] == (1,) and rows.inner is None for rows in columns)
    has_rewards = bool(spellings.all_named("reward", bundle.columns))
    return have_axis and has_rewards and any(len(rows.shape) > 2 for rows in columns)


def _is_lone_block(bundle: Bundle) -> bool:
    """Whether all it has is one array of three or more axes, which are not those of a video."""
    rows = step_column(bundle)
    if len(bundle.columns) > 1 or len(rows.shape) < 3:
        return False
    return not (rows.dtype == np.uint8 and len(rows.shape) == 4 and rows.shape[3] in _CHANNELS)


def has_two_axes(bundle: Bundle) -> bool:
    """Whether it takes two axes to name a step."""
    columns, main = bundle.columns, step_column(bundle)
    if len(main.shape) < 2:
        return False
    observation = spellings.first_under("observation", columns)
    observed = columns[observation].shape if observation else ()
    if len(observed) > 2 and observed[:2] == (len(main), main.shape[1] + 1) and main.inner:
        return True
    if not main.is_ragged and _divides_rows(bundle):
        return False
    for name in spellings.all_of(("reward", *spellings.END_FLAGS), columns):
        rows = columns[name]
        if len(rows) == len(main) and (len(rows.shape) > 1 or not main.is_ragged):
            return rows.is_ragged or (len(rows.shape) > 1 and 1 < rows.shape[1] == main.shape[1])
    # Without a reward or a flag, only the shapes of the other columns can tell.
    wide = [rows for rows in columns.values() if len(rows.shape) > 1]
    alike = [rows for rows in wide if rows.shape[1] - main.shape[1] in (0, 1)]
    if main.is_ragged:
        counters = [columns[name] for name in spellings.all_named("counter", columns)]
        are_ragged = sum(rows.is_ragged for rows in alike) > 1
        return are_ragged and not any(rows.is_scalar for rows in counters)
    is_discrete = len(observed) > 2 and main.dtype.kind in "iu" and len(wide) == len(columns)
    steps = [columns[name] for name in spellings.all_of(("counter", "first"), columns)]
    has_steps = any(rows.is_scalar for rows in steps)
    return len(alike) == len(wide) > 1 and (len(main.shape) > 2 or is_discrete) and not has_steps


def _divides_rows(bundle: Bundle) -> bool:
    """Whether some column tells of episodes along the first axis, so that its rows are steps."""
    count = len(step_column(bundle))
    narrow = {name: rows for name, rows in bundle.columns.items() if rows.is_scalar}
    if any(len(narrow[name]) < count for name in spellings.all_of(("splits", "lengths"), narrow)):
        return True
    narrow = {name: rows for name, rows in narrow.items() if len(rows) == count}
    for name in spellings.all_named("episode", narrow):
        return len(np.unique(narrow[name].whole())) < count
    flags = spellings.all_of(("first", *spellings.END_FLAGS), narrow)
    return any(0 < narrow[name].flags(name).mean() <= 1 / 2 for name in flags)


def _grids(bundle: Bundle, *roles: str) -> Iterator[tuple[str, Array]]:
    """The columns with these roles that have one number for each place on the two axes."""
    shape = step_column(bundle).shape[:2]
    for name in spellings.all_of(roles, bundle.columns):
        rows = bundle.columns[name]
        if rows.shape in (shape, (*shape, 1)) and rows.dtype.kind in "biuf":
            yield name, with_nan(rows).whole().reshape(shape)


def _flags(bundle: Bundle, *roles: str) -> Array:
    is_set = np.zeros(step_column(bundle).shape[:2], bool)
    for name, values in _grids(bundle, *roles):
        is_set |= (np.nan_to_num(values) != 0) != spellings.is_inverted(name)
    return is_set


def _begins_again(bundle: Bundle) -> bool:
    is_end = _flags(bundle, *spellings.END_FLAGS)
    return bool((is_end[:-1] & ~is_end[1:]).any() or _flags(bundle, "first")[1:].any())


def _time_axes(bundle: Bundle) -> Iterator[tuple[int, str]]:
    """Each statement of which axis is time, with its evidence."""
    columns, main = bundle.columns, step_column(bundle)
    count, width = main.shape[:2]
    for name, rows in columns.items():
        if rows.shape[:2] in ((count + 1, width), (count, width + 1)):
            yield int(len(rows) == count), f"{name!r} has a value more for each"
        elif rows.shape == (count,):
            is_label = spellings.all_of(("lengths", "episode"), [name])
            if is_label or _OF_AN_EPISODE.fullmatch(name):
                yield 1, f"{name!r} has one value for each"
    tests: dict[str, Array] = {}  # For [lanes, steps] the test holds, and otherwise it does not.
    ends, starts = _flags(bundle, *spellings.END_FLAGS), _flags(bundle, "first")
    for time in (0, 1):
        is_end, is_first = (np.moveaxis(x, time, 1) for x in (ends, starts))
        first_ends = is_end.copy()
        first_ends[:, 1:] &= ~is_end[:, :-1]
        ends_once = (first_ends.sum(axis=1) == 1).all() and not is_end[:, 0].any()
        held = {"each has an end flag": ends_once or (is_end[:, -1].all() and not is_end.all())}
        held["each has a start flag"] = is_first[:, 0].all() and not is_first.all()
        for name, values in _grids(bundle, "counter", "clock"):
            steps = np.diff(np.moveaxis(values, time, 1).astype(float))
            held[f"{name!r} counts their steps"] = steps.size > 0 and (steps > 0).mean() > 0.75
        for name, values in _grids(bundle, "episode"):
            stays = np.diff(np.moveaxis(values, time, 1)) == 0
            held[f"{name!r} labels them"] = stays.size > 0 and stays.mean() > 0.5
        for name, values in _grids(bundle, "mask"):
            is_real = np.moveaxis(values, time, 1) != 0
            changes = np.diff(is_real).sum(axis=1)
            is_edge = is_real[:, 0].all() or is_real[:, -1].all()
            held[f"{name!r} marks their steps"] = is_edge and changes.max() == 1
        for name, values in _grids(bundle, "reward"):
            is_empty = np.moveaxis(values != values, time, 1)
            held[f"the first {name!r} of each is NaN"] = is_empty[:, 0].all()
        held["the next observations follow"] = _follow_along(columns, time)
        for why, holds in held.items():
            tests.setdefault(why, np.zeros(2, bool))[time] = holds
    yield from ((int(holds[1]), why) for why, holds in tests.items() if holds.sum() == 1)


def _follow_along(columns: dict[str, LazyRows], time: int) -> bool:
    if not (pair := ordering.observation_pair(columns)):
        return False
    size = _PROBED_ROWS if has_small_rows(pair[0]) else 3
    now, later = (np.moveaxis(with_nan(x).read(0, min(len(x), size)), time, 0) for x in pair)
    following = now[1:].reshape(-1, *now.shape[2:])
    same = ordering.same_rows(following, later[:-1].reshape(following.shape))
    return bool(len(same)) and bool(same.mean() > 0.5)


def lane(bundle: Bundle, axis: int, number: int) -> Bundle:
    """One lane. A column that has a single value for it becomes an attribute."""
    run = Bundle(attrs=dict(bundle.attrs), names=bundle.names)
    steps = list_of_steps(bundle)
    count = (bundle.columns[steps] if steps else step_column(bundle)).shape[axis]
    for name, rows in bundle.columns.items():
        is_listed = not steps or name == steps or spellings.all_of(_STEP_ROLES, [name])
        has_lanes = len(rows.shape) > 1 and rows.shape[axis] == count
        if rows.inner is not None and not axis and is_listed:
            items = rows.inner(number).items()
            run.columns |= {path.removeprefix(f"{steps}/"): column for path, column in items}
        elif has_lanes and not steps and (not rows.is_scalar or axis == count == 1):
            shape = (rows.shape[1 - axis], *rows.shape[2:])
            between = partial(_of_lane, rows, axis, number)
            run.columns[name] = replace(
                rows, shape=shape, between=between, inner=None, gaps=lambda: None, _whole=None
            )
        elif len(rows) == count and not rows.is_pickle:
            values = rows.read(number, number + 1)
            run.attrs[name] = (values.load(name) if type(values) is StoredValues else values)[0]
        else:
            run.columns[name] = rows
    return run


def _of_lane(rows: LazyRows, axis: int, number: int, start: int, stop: int) -> Any:
    if axis == 0:
        return rows.read(number, number + 1)[0][start:stop]
    if rows.nbytes <= KEPT_BYTES:
        return rows.whole()[start:stop, number]
    size = flat.rows_in_block(rows.nbytes / len(rows))
    return flat.read_in_blocks(lambda a, b: rows.read(a, b)[:, number], start, stop, size)
