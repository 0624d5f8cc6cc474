"""Tells whether one of a folder's many files holds a single episode."""

import numpy as np

from trajstore._convert.named import boundaries, doubts, motion, spellings
from trajstore._convert.named.boundaries import Cuts
from trajstore._convert.named.doubts import Doubt
from trajstore._convert.named.steps import RunSteps
from trajstore._convert.reader import Choices
from trajstore._display import keyword


def is_divided(cuts: Cuts) -> bool:
    """A flag that stays set to the end tells only of success."""
    return bool((cuts.lengths > 1).sum() > 1)


def is_confirmed(steps: RunSteps, cuts: Cuts) -> bool:
    """Whether more speaks for the cuts than a flag, which may also mark a success."""
    if not cuts.are_at_flags or cuts.order is not None:
        return True
    if _is_held(cuts):
        return False
    return bool(cuts.complete[-1]) or motion.jumps_before(steps.columns, cuts.stops[:-1])


def doubt(steps: RunSteps, choices: Choices) -> Doubt | None:
    """What speaks against taking the file for one episode."""
    # Next observations may be large, and the import compares them anyway where it reads them.
    steps.pair = None
    cuts = boundaries.cut(steps, choices)
    if not is_divided(cuts):
        is_said_to_be_one = cuts.labels or steps.any_set(steps.flags("done"))[-1]
        signs = [] if is_said_to_be_one else doubts.signs_in_columns(steps)
    elif cuts.are_at_flags and _is_held(cuts):
        return None
    else:
        evidence = f"it has {len(cuts.stops):,} if they end {cuts.reason}"
        signs = [Doubt(evidence, _keyword_for(steps, cuts), is_confirmed(steps, cuts))]
    return doubts.of_one_episode(steps, signs, "if each file is one")


def _is_held(cuts: Cuts) -> bool:
    """Whether a flag stays set for several rows."""
    return bool(np.any(cuts.lengths[1:-1] == 1))


def _keyword_for(steps: RunSteps, cuts: Cuts) -> str:
    """The one that cuts every file as this one was cut."""
    if cuts.labels and len(np.unique(steps.values(cuts.labels))) > 1:
        return keyword("episode_by", cuts.labels)
    if cuts.spent:
        return keyword("ends", cuts.spent[0])
    counters = spellings.all_of(("counter", "clock"), steps.columns)
    return boundaries.ends_at([*steps.flags("first", *spellings.END_FLAGS), *counters[:1]])
