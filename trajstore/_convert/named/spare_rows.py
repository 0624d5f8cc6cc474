"""Finds the rows of a source that are not steps, so that the import can drop them.

- Padding is shown by a mask, a length, rows of NaN, or a value that repeats after an end flag.
  Rows of zeros are dropped only with `ends="zeros"`.
- Gymnasium's vector environments spend the row after each end on the reset. See `Resets`.
- An episode's first or last row may have no action. Actions and rewards then move to the
  observation where they were taken, and the last observation becomes the final one.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._convert import flat
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import LazyRows
from trajstore._convert.named.cuts import Cuts
from trajstore._convert.named.evidence import Steps, has_small_rows, with_nan
from trajstore._convert.named.hints import Hints
from trajstore._convert.reader import Leaf

BUT_FIRST, BUT_LAST = (1, None), (None, -1)

Shifts = dict[str, tuple[int | None, int | None]]
"""For the action and the reward, the slice of an episode's rows that are its steps."""


def stated_window(steps: Steps, trusts_flags: bool) -> tuple[int, int, str] | None:
    """The rows of a padded episode, and the evidence: a mask, a length, an end or NaN."""
    full, is_end = steps.count, steps.is_flagged
    for name in spellings.all_named("mask", steps.columns):
        kept = np.flatnonzero(steps.values(name) if steps.columns[name].is_scalar else 0)
        if len(kept) not in (0, full) and kept[-1] - kept[0] < len(kept):
            start, stop = int(kept[0]), int(kept[-1]) + 1
            # Some call `1 - terminated` a mask, and that is 0 on a step which is real.
            ends_outside = is_end[stop : stop + 1].any() and not is_end[:stop].any()
            if not ends_outside and not is_end[:start].any():
                return start, stop, f"as {name!r} marks it"
    for name in spellings.all_named("lengths", steps.run.attrs):
        length = int(np.ravel(steps.run.attrs[name])[0])
        if not 0 <= length <= full:
            raise ValueError(f"{name!r} says {length:,} steps, but there is room for {full:,}")
        start = full - length if blank_rows(steps, _is_zero) == (full - length, 0) else 0
        return start, start + length, f"as {name!r} counts the steps"
    after_end = int(is_end.argmax()) + 1
    if trusts_flags and is_end[:-1].any() and _is_filling(steps, after_end):
        return 0, after_end, "where one value, or the last row, is repeated after an end flag"
    before, after = blank_rows(steps, np.isnan, "f")
    return (before, full - after, "where rows have only NaN") if before or after else None


def _numbers(steps: Steps, kinds: str) -> list[LazyRows]:
    """The columns of steps that padding would fill, the smallest first."""
    flags = spellings.all_of(spellings.END_FLAGS, steps.run.columns)
    columns = [x for name, x in steps.run.columns.items() if name not in flags]
    found = [x for x in columns if x.dtype.kind in kinds and len(x) - steps.count in (0, 1)]
    return [with_nan(rows) for rows in sorted(found, key=lambda rows: rows.nbytes)]


def _is_filling(steps: Steps, start: int) -> bool:
    """Whether each column has one number from that row on, or repeats its last row."""
    columns = _numbers(steps, "biuf")
    # One row of single numbers always has one number in each column.
    if start == steps.count - 1 and all(rows.is_scalar for rows in columns):
        return blank_rows(steps, _is_zero)[1] > 0
    for rows in columns:
        values = np.nan_to_num(rows.read(start + len(rows) - steps.count - 1, len(rows)))
        if not (values[1:] == values[1].flat[0]).all() and not (values == values[0]).all():
            return False
    return True


def _is_zero(values: Array) -> Bools:
    return np.asarray(np.nan_to_num(values) == 0)


def zero_rows(steps: Steps) -> tuple[int, int]:
    """How many rows at the start and at the end have only zeros. A flagged end is a step."""
    before, after = blank_rows(steps, _is_zero)
    flagged = np.flatnonzero(steps.is_flagged[steps.count - after :])
    return before, after - int(flagged[0] + 1 if len(flagged) else 0)


def blank_rows(
    steps: Steps, is_blank: Callable[[Array], Any], kinds: str = "biuf"
) -> tuple[int, int]:
    """How many rows at the start and at the end are blank in every column."""
    columns, count = _numbers(steps, kinds), steps.count

    def at_edge(is_end: bool) -> int:
        done, size = 0, 1
        while done < count:
            size = min(size, count - done)
            are_blank = np.ones(size, bool)
            for rows in columns:
                start = len(rows) - done - size if is_end else done
                are_blank &= ~flat.any_in_row(~is_blank(rows.read(start, start + size)))
                if not are_blank[-1 if is_end else 0]:
                    return done
            if not are_blank.all():
                return done + int(are_blank[:: -1 if is_end else 1].argmin())
            done, size = done + size, min(2 * size, 1024)
        return 0

    return (at_edge(False), at_edge(True)) if columns else (0, 0)


class Resets(NamedTuple):
    """The rows of a run that follow an end flag.

    After an end, Gymnasium's vector environments ignore the next action and answer it with a
    reward of 0. A loop that logs every call thus has a row that holds only the final observation.
    """

    positions: Ints
    are_possible: bool
    are_shown: bool = False
    are_hinted: bool = False


def resets_in(steps: Steps, cuts: Cuts) -> Resets:
    rows = cuts.rows_at(np.arange(cuts.stops[-1]))
    at = cuts.stops[:-1]
    at = at[steps.is_flagged[rows[at - 1]] & (rows[at] > rows[at - 1])]
    reward = spellings.first_under("reward", steps.columns)
    if not len(at) or reward is None or not steps.columns[reward].is_scalar:
        return Resets(at, not len(at))
    is_unrewarded = steps.values(reward)[rows] == 0
    if not is_unrewarded[at].all() or steps.is_flagged[rows[at]].any():
        return Resets(at, False)
    name = spellings.first_under("observation", steps.columns)
    is_shown = is_unrewarded.sum() == len(at)  # No other reward is 0, not even the first.
    if name is None or not has_small_rows(steps.columns[name]):
        return Resets(at, True, is_shown)
    seen = with_nan(steps.columns[name]).cells(rows)
    if steps.obs_and_next is not None:
        later = steps.obs_and_next[1].cells(rows[at - 1])
        if not np.array_equal(steps.obs_and_next[0].cells(rows[at]), later):
            return Resets(at, False)
    is_start = ~flat.any_in_row(seen != seen[0])
    inner = at[at + 1 < len(rows)]
    is_shown |= len(inner) > 1 and is_start[inner + 1].all() and not is_start[at].all()
    in_order = replace(steps.run, columns={name: LazyRows.of(name, seen)})
    hints, is_reset = Hints(Steps(in_order, steps.source)), np.isin(np.arange(len(rows)), at)
    if hints.jumps_after(np.roll(is_reset, -1)):  # A final observation would follow smoothly.
        return Resets(at, is_shown, False, is_shown)
    return Resets(at, True, is_shown, hints.jumps_after(is_reset))


def without_resets(cuts: Cuts, positions: Ints) -> Cuts:
    rows = cuts.rows_at(np.arange(cuts.stops[-1]))
    final_rows = np.full(len(cuts.stops), -1)
    final_rows[cuts.stops.searchsorted(positions)] = rows[positions]
    stops = cuts.stops - positions.searchsorted(cuts.stops)
    kept = np.diff(stops, prepend=0) > 0
    order = np.delete(rows, positions)
    complete, final_rows = cuts.complete[kept], final_rows[kept]
    return replace(cuts, stops=stops[kept], complete=complete, order=order, final_rows=final_rows)


def blank_edges(steps: Steps, cuts: Cuts) -> dict[str, Bools]:
    """For each episode, whether its first, second or last action or reward is NaN or 0.

    The keys are such as "first action nan".
    """
    starts = cuts.stops - cuts.lengths
    edges = {
        "first": starts,
        "second": np.minimum(starts + 1, cuts.stops - 1),
        "last": cuts.stops - 1,
    }
    blanks = {}
    for role in ("action", "reward"):
        for name in spellings.all_named(role, steps.columns)[:1]:
            for edge, positions in edges.items() if has_small_rows(steps.columns[name]) else ():
                values = with_nan(steps.columns[name]).cells(cuts.rows_at(positions))
                blanks[f"{edge} {role} nan"] = ~flat.any_in_row(values == values)
                blanks[f"{edge} {role} zero"] = ~flat.any_in_row(~_is_zero(values))
    return blanks


def shifts(blanks: Mapping[str, Bools], has_step_type: bool) -> Shifts:
    """Which rows are steps, if every episode states that it has a row without an action."""

    def always(key: str) -> bool:
        return key in blanks and bool(blanks[key].all())

    has_reward = "first reward nan" in blanks
    if always("first action nan") != always("last action nan"):
        action = BUT_FIRST if always("first action nan") else BUT_LAST
    elif has_step_type and always("first action zero") and always("first reward zero"):
        action = BUT_FIRST  # dm_env's rule: the first time step has no action and no reward.
    else:
        return {}
    if not has_reward:
        return {"action": action}
    for kind in ("nan", "zero"):
        edges = ((BUT_FIRST, "first"), (BUT_LAST, "last"))
        if fitting := [rows for rows, edge in edges if always(f"{edge} reward {kind}")]:
            return {"action": action, "reward": action if action in fitting else fitting[0]}
    return {}


def shifted(leaves: Mapping[str, Leaf], found: Shifts) -> dict[str, Leaf]:
    """The last row of every column but the actions and outcomes becomes its final value."""
    rows = found | {"discount": found.get("reward", found["action"])}
    flags = spellings.all_of(spellings.END_FLAGS, leaves)
    result = {}
    for name, leaf in leaves.items():
        if (root := name.partition("/")[0]) in rows:
            result[name] = Leaf(partial(_part, leaf.load, slice(*rows[root])))
        elif name in flags:
            result[name] = Leaf(partial(_on_last_step, leaf.load, found["action"] == BUT_LAST))
        else:
            result[name] = Leaf(leaf.load, has_final=True)
    return result


def _part(load: Callable[[], Any], rows: slice) -> Any:
    return load()[rows]


def _on_last_step(load: Callable[[], Any], lacks_last_action: bool) -> Any:
    """Where the last row has no action, a flag may lie on it or on the row before."""
    flags = load()
    return flags[:-1] if lacks_last_action and np.any(flags[-2] == 1) else flags[1:]
