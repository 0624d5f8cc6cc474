"""Finds the runs in a bundle that has a row for each episode or environment, and not each step."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trajstore._arrays import Bools
from trajstore._convert.named import padding, spellings
from trajstore._convert.named.bundle import KEPT_BYTES, Bundle, LazyRows
from trajstore._convert.named.ordering import observation_pair, same_rows
from trajstore._display import keyword, python_or_shell
from trajstore.errors import ArgumentError

AXES = {"axis0": 0, "axis1": 1}
"""The values of `episode_by` that say along which axis the episodes or environments lie."""

_SMOOTHER = 2
_PROBED = 16
_FEW_STEPS = 10
_CHANNELS = (1, 3, 4)


def anchor(bundle: Bundle) -> LazyRows:
    """A column that has just one row for each step, or else the first of the usual length."""
    for role in ("action", "reward"):
        if name := spellings.first_under(role, bundle.columns):
            return bundle.columns[name]
    if "steps" in bundle.columns:
        return bundle.columns["steps"]
    counts = Counter(map(len, bundle.columns.values()))
    usual = max(counts, key=lambda length: (counts[length], length))
    return next(rows for rows in bundle.columns.values() if len(rows) in (usual - 1, usual))


def lane_axis(bundle: Bundle, source: object) -> int | None:
    """The axis along which its runs lie. None if it has a row for each step."""
    if _is_lone_block(bundle):
        raise _question(source)
    if not _has_two_axes(bundle):
        return None
    if anchor(bundle).inner is not None:
        return 0
    time = _time_axis(bundle)
    if time is not None:
        return 1 - time
    smooth = _smoother_axis(bundle)
    if smooth == 1 or (smooth is None and _may_be_episodes(bundle)):
        return 0
    raise _question(source)


def _question(source: object) -> ArgumentError:
    return ArgumentError(
        f"the arrays of {source} do not show which of their axes is time. Pass "
        f"{keyword('episode_by', 'axis1')} if they are [steps, environments], "
        f"{keyword('episode_by', 'axis0')} if they are [episodes, steps], or "
        f"{python_or_shell('ends=[]', '--ends none')} if they are one episode"
    )


def sure_lane_axis(bundle: Bundle) -> int | None:
    """For one of many files, each of which may also be an episode of several agents."""
    if not _has_two_axes(bundle):
        return None
    time = _time_axis(bundle)
    if time == 1 or (time is None and _smoother_axis(bundle) == 1):
        return 0
    return 1 if _begins_again(bundle) else None


def _begins_again(bundle: Bundle) -> bool:
    """Whether the flags show more than one episode along the first axis."""
    is_end = _flags(bundle, spellings.END_FLAGS)
    return bool((is_end[:-1] & ~is_end[1:]).any() or _flags(bundle, ("first",))[1:].any())


def _is_lone_block(bundle: Bundle) -> bool:
    """Whether all it has is one array of three or more axes, which are not those of a video."""
    rows = anchor(bundle)
    if len(bundle.columns) > 1 or len(rows.shape) < 3 or rows.inner is not None:
        return False
    return not (rows.dtype == np.uint8 and len(rows.shape) == 4 and rows.shape[3] in _CHANNELS)


def _flags(bundle: Bundle, roles: tuple[str, ...]) -> Bools:
    """Over both axes, whether any flag with one of these roles is set."""
    shape = anchor(bundle).shape[:2]
    is_set = np.zeros(shape, bool)
    for name in spellings.all_of(roles, bundle.columns):
        rows = bundle.columns[name]
        if rows.shape[:2] == shape and rows.dtype.kind in "biuf":
            values = np.nan_to_num(rows.whole()).reshape(*shape, -1)
            is_set |= values.any(axis=2) != spellings.is_inverted(name)
    return is_set


def _may_be_episodes(bundle: Bundle) -> bool:
    """Episodes end once each, and are seldom both many and only a few steps long."""
    count, length = anchor(bundle).shape[:2]
    is_end = _flags(bundle, spellings.END_FLAGS)
    if is_end.any():
        return bool(is_end.any(axis=1).mean() > 0.5 or count < length)
    return length >= _FEW_STEPS or count < 2 * length


def _has_two_axes(bundle: Bundle) -> bool:
    columns, main = bundle.columns, anchor(bundle)
    if "steps" in columns and columns["steps"].inner:  # A list of records, as RLDS has it.
        return True
    if len(main.shape) < 2:
        return False
    observation = spellings.first_under("observation", columns)
    observed_shape = columns[observation].shape if observation else ()
    has_finals = observed_shape[1:2] == (main.shape[1] + 1,)
    is_deep = len(observed_shape) > 2
    if main.inner and has_finals and is_deep:
        return True
    if not main.is_ragged and _divides_rows(bundle):
        return False
    for name in spellings.all_of(("reward", *spellings.END_FLAGS), columns):
        rows = columns[name]
        if len(rows) == len(main):
            if len(rows.shape) == 1:
                return False
            return rows.is_ragged or 1 < rows.shape[1] == main.shape[1]
    # Without a reward or a flag, only the shapes of the other columns can tell.
    wide = [rows for rows in columns.values() if len(rows.shape) > 1]
    are_alike = all(rows.shape[1] - main.shape[1] in (0, 1) for rows in wide)
    is_discrete = is_deep and main.dtype.kind in "iu" and len(wide) == len(columns)
    has_steps = main.is_ragged or len(main.shape) > 2 or is_discrete
    has_step_columns = spellings.all_of(("counter", "first"), columns)
    return len(wide) > 1 and are_alike and has_steps and not has_step_columns


def _divides_rows(bundle: Bundle) -> bool:
    """Whether some column tells of episodes along the first axis, so that its rows are steps."""
    count = len(anchor(bundle))
    narrow = {name: rows for name, rows in bundle.columns.items() if rows.is_scalar}
    listed = spellings.all_of(("splits", "lengths"), narrow)
    if any(len(narrow[name]) < count for name in listed):
        return True
    narrow = {name: rows for name, rows in narrow.items() if len(rows) == count}
    for name in spellings.all_named("episode", narrow):
        return len(np.unique(narrow[name].whole())) < count
    flags = spellings.all_of(("first", *spellings.END_FLAGS), narrow)
    return any(0 < narrow[name].flags(name).mean() < 1 / 3 for name in flags)


def _time_axis(bundle: Bundle) -> int | None:
    """What the data shows for certain, if it does."""
    columns, main = bundle.columns, anchor(bundle)
    if pair := observation_pair(columns):
        now, later = (np.asarray(rows.read(0, min(len(rows), _PROBED))) for rows in pair)
        shares = []
        for axis in (0, 1):
            following = np.moveaxis(now, axis, 0)[1:].reshape(-1, *now.shape[2:])
            copies = np.moveaxis(later, axis, 0)[:-1].reshape(following.shape)
            shares.append(same_rows(following, copies).mean() if len(copies) else 0)
        if abs(shares[0] - shares[1]) > 0.25:
            return int(shares[1] > shares[0])
    for name, rows in columns.items():
        if rows.shape[:2] == (len(main) + 1, main.shape[1]):
            return 0
        if rows.shape[:2] == (len(main), main.shape[1] + 1):
            return 1
        is_of_episodes = name.startswith("episode") or spellings.all_named("lengths", [name])
        if rows.shape == (len(main),) and is_of_episodes:
            return 1
    for roles, edge in ((spellings.END_FLAGS, -1), (("first",), 0)):
        is_set = _flags(bundle, roles)
        if is_set[edge].all() != is_set[:, edge].all():
            return int(is_set[:, edge].all())
    return None


def _smoother_axis(bundle: Bundle) -> int | None:
    """That along which the observations change far less than along the other."""
    name = spellings.first_under("observation", bundle.columns)
    rows = bundle.columns[name] if name else anchor(bundle)
    if rows.dtype.kind not in "iuf" or len(rows.shape) < 2 or min(rows.shape[:2]) < 2:
        return None
    values = np.nan_to_num(np.asarray(rows.read(0, min(len(rows), _PROBED)), np.float64))
    changes = [np.abs(np.diff(values, axis=axis)).mean() for axis in (0, 1)]
    if not changes[1]:  # Agents may all see the same.
        return None
    return int(np.argmin(changes)) if _SMOOTHER * min(changes) < max(changes) else None


def lane(bundle: Bundle, axis: int, number: int) -> Bundle:
    """One run. A column that has a single value for it becomes an attribute."""
    run = Bundle(attrs=dict(bundle.attrs), names=bundle.names)
    count = anchor(bundle).shape[axis]
    for name, rows in bundle.columns.items():
        if rows.inner is not None:
            items = rows.inner(number).items()
            run.columns |= {path.removeprefix("steps/"): column for path, column in items}
        elif len(rows) == count and rows.is_scalar and spellings.all_named("lengths", [name]):
            run.attrs[name] = np.ravel(rows.whole())[number]
        elif len(rows.shape) > 1 and rows.shape[axis] == count:
            shape = (rows.shape[1 - axis], *rows.shape[2:])
            between = partial(_of_lane, rows, axis, number)
            run.columns[name] = replace(rows, shape=shape, between=between, _whole=None)
        elif len(rows) == count and not rows.is_pickle:
            values = rows.read(number, number + 1)
            decoded = values.load(name) if hasattr(values, "load") else values
            run.attrs[name] = decoded[0]
        else:
            run.columns[name] = rows
    return run if anchor(bundle).is_ragged else padding.removed(run, len(anchor(run)))


def _of_lane(rows: LazyRows, axis: int, number: int, start: int, stop: int) -> Any:
    if axis == 0:
        return rows.read(number, number + 1)[0][start:stop]
    steps = rows.whole()[start:stop] if rows.nbytes <= KEPT_BYTES else rows.read(start, stop)
    return steps[:, number]
