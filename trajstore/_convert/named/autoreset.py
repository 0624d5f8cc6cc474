"""Finds the rows that Gymnasium's vector environments spend on a reset.

After an end they ignore the next action, and answer it with a reward of 0 and the first observation
of the new episode. A loop that logs every call thus has a row that is no step. Its observation is
the final one of the episode before.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Bools, Ints
from trajstore._convert.named import motion, ordering, spellings
from trajstore._convert.named.boundaries import Cuts
from trajstore._convert.named.steps import RunSteps

_PROBED_ROWS = 16
_JUMP = 3  # Times the usual change from one observation to the next.

logger = logging.getLogger("trajstore")


class Suspects(NamedTuple):
    """The rows of a run that follow an end flag."""

    positions: Ints
    """Where they lie among `Cuts.rows`."""
    are_shown: Bools
    """For the first few, whether the data shows a reset there."""


def suspects(steps: RunSteps, cuts: Cuts) -> Suspects | None:
    """None if one of them is surely a step."""
    rows = cuts.rows
    is_end = steps.any_set(steps.flags(*spellings.END_FLAGS))[rows]
    positions = cuts.stops[:-1]
    is_same_environment = rows[positions] > rows[positions - 1]
    positions = positions[is_end[positions - 1] & is_same_environment]
    if not len(positions):
        return Suspects(positions, np.zeros(0, bool))
    if is_end[positions].any():
        return None

    probed = positions[:_PROBED_ROWS]
    if steps.pair is not None:
        if not all(_follows(steps.pair, rows, at) for at in probed):
            return None
        leads_on = [_follows(steps.pair, rows, at + 1) for at in probed if at + 1 < len(rows)]
        if leads_on and not any(leads_on):
            return Suspects(positions, np.ones(len(probed), bool))

    reward = spellings.first_under("reward", steps.columns)
    if reward is None or not steps.columns[reward].is_scalar:
        return None
    is_unrewarded = steps.values(reward)[rows] == 0
    if not is_unrewarded[positions].all():
        return None
    if motion.jumps_before(steps.columns, rows[positions]):
        return Suspects(positions, np.zeros(len(probed), bool))
    are_only_zeros = is_unrewarded.sum() == len(positions) > 1
    return Suspects(positions, _precede_a_start(steps, rows, probed) | are_only_zeros)


def _follows(pair: ordering.Pair, rows: Ints, position: int) -> bool:
    """Whether the observation at that position is what the row before says came next."""
    row, before = int(rows[position]), int(rows[position - 1])
    return bool(ordering.same_rows(pair[0].read(row, row + 1), pair[1].read(before, before + 1))[0])


def _precede_a_start(steps: RunSteps, rows: Ints, positions: Ints) -> Bools:
    """For each position, whether the observations show that an episode starts a row later."""
    values = motion.observations(steps.columns, "fiu")
    if values is None:
        return np.zeros(len(positions), bool)
    following = np.minimum(positions + 1, len(rows) - 1)
    first = values[rows[0]]
    is_first = (values[rows[positions]] == first).all(axis=1)
    returns_to_first = ~is_first & (values[rows[following]] == first).all(axis=1)
    if values.dtype.kind != "f":
        # By chance, a single episode may well reach the first one's start in its second step.
        return np.asarray(returns_to_first & returns_to_first[:-1].all() & (len(positions) > 2))
    changes = np.append(motion.changes(values[rows]), 0)
    # Where things settle after a reset, the very first step is a jump too.
    ordinary = np.maximum(changes[positions - 1], max(motion.usual(changes), changes[0]))
    return np.asarray(returns_to_first | (changes[positions] > _JUMP * ordinary))


def without_reset_rows(
    all_cuts: list[Cuts], all_suspects: list[Suspects | None], source: object
) -> list[Cuts]:
    """The runs of one source were logged alike, so they are judged together."""
    found = [of_run for of_run in all_suspects if of_run is not None]
    if len(found) < len(all_cuts):
        return all_cuts
    are_shown = np.concatenate([of_run.are_shown for of_run in found])
    if 2 * are_shown.sum() <= len(are_shown):
        return all_cuts
    results = list(map(_without, all_cuts, found))
    # In a store, either all episodes have final values or none has.
    have_finals = all(np.all(np.asarray(cuts.final_rows) >= 0) for cuts in results)
    logger.warning(
        "In %s the row after each end is a reset, as Gymnasium's vector environments make it. "
        "Those rows are no steps, and are left out.%s",
        source,
        "" if have_finals else " Only a column of next observations can give the final ones.",
    )
    if have_finals:
        return results
    return [replace(cuts, final_rows=np.full(len(cuts.stops), -1)) for cuts in results]


def _without(cuts: Cuts, resets: Suspects) -> Cuts:
    rows, positions = cuts.rows, resets.positions
    final_rows = np.full(len(cuts.stops), -1)
    final_rows[cuts.stops.searchsorted(positions)] = rows[positions]
    stops = cuts.stops - positions.searchsorted(cuts.stops)
    has_steps = np.diff(stops, prepend=0) > 0
    return replace(
        cuts,
        stops=stops[has_steps],
        complete=cuts.complete[has_steps],
        order=np.delete(rows, positions),
        final_rows=final_rows[has_steps],
    )
