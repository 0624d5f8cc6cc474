"""Turns end flags into bools, and decides whether `terminals` means `terminated` or `done`.

`terminal` or `terminals` is stored as `done` if it is also set at every time limit, if `masks` or
`discounts` marks other rows as terminal, or if it ends every episode at the same step (OGBench).
D4RL's `terminals` and `timeouts` are kept as they are, even where both are set.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._columns.values import StoredValues
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.named.evidence import Steps

_LIMIT_IN_TEXT = re.compile(r"TimeLimit\.truncated.: *(np\.)?[Tt]rue")


def as_bools(run: Bundle, source: object) -> dict[str, LazyRows]:
    """Columns of bools for the end flags in words, and for a time limit in a group as `info`."""
    if not run.columns:
        return {}
    steps = Steps(run, source)
    written = spellings.all_of(("terminated", "truncated", "done"), steps.columns)
    sources = {x: x for x in written if steps.columns[x].dtype == object and steps.is_flag(x)}
    if (limits := steps.flags("truncated")) and "/" in limits[0]:
        sources["truncated"] = limits[0]
    found = {
        name: LazyRows.of(steps.columns[old].label, steps.any_set([old]))
        for name, old in sources.items()
    }
    return found if limits else found | _limits_in_text(steps.columns)


def _limits_in_text(columns: Mapping[str, LazyRows]) -> dict[str, LazyRows]:
    """`truncated`, if a CSV file's `info` has each step's dict as text, and some name a limit."""
    for name in ("info", "infos"):
        rows = columns.get(name)
        if rows is None or rows.dtype != object or rows.is_pickle or rows.inner:
            continue
        cells = rows.whole()
        texts = cells.rows if isinstance(cells, StoredValues) else cells
        is_limit = np.array([isinstance(x, str) and bool(_LIMIT_IN_TEXT.search(x)) for x in texts])
        if is_limit.any():
            return {"truncated": LazyRows.of(rows.label, is_limit)}
    return {}


class Terminals(NamedTuple):
    """What one run shows of a flag named `terminal` or `terminals`, which may mark any end."""

    name: str
    has_limit_flag: bool
    at_limits: set[bool]
    """Its values on the rows that have a flag of a time limit."""
    is_unlike_mask: bool
    """Whether it is set on a row that a mask of terminal states does not mark."""


def terminals_in(steps: Steps) -> Terminals | None:
    names = [name for name in steps.flags("terminated") if name.lower() in spellings.ANY_END]
    if not names or steps.named("done") or len(steps.named("terminated")) > 1:
        return None
    is_set, limits = steps.any_set(names), steps.flags("truncated")
    is_d4rl = names + limits == ["terminals", "timeouts"]  # There, both may hold at once.
    at_limits = set() if is_d4rl else set(is_set[steps.any_set(limits)].tolist())
    masks = [x for x in steps.named("discount") if steps.columns[x].is_scalar]
    goes_on = [steps.values(name) != 0 for name in masks]
    is_unlike_mask = any(x[is_set].any() and not x.all() for x in goes_on)
    return Terminals(names[0], bool(limits), at_limits, is_unlike_mask)


def why_not_terminal(runs: Sequence[Terminals], flagged_lengths: Ints | None) -> str | None:
    """The evidence that the flag marks other ends too.

    `flagged_lengths` are those of the episodes, if a flag ends each of them.
    """
    if set().union(*(run.at_limits for run in runs)) == {True}:
        return "it is set at every time limit too"
    if any(run.is_unlike_mask for run in runs):
        return "a mask marks other rows as terminal"
    if flagged_lengths is None or len(flagged_lengths) < 2 or runs[0].has_limit_flag:
        return None
    return "it ends every episode at the same step" if not np.ptp(flagged_lengths) else None
