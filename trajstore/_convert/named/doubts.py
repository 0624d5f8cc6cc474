"""Checks the episodes that were found against the data, and says which keyword settles a doubt."""

import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints, run_lengths, run_starts
from trajstore._convert.named import motion, ordering, spellings
from trajstore._convert.named.boundaries import Cuts, ends_at
from trajstore._convert.named.steps import RunSteps, is_label
from trajstore._display import keyword, python_or_shell
from trajstore.errors import ArgumentError

_MANY = 10
_JUMP = 5  # Times the usual change from one observation to the next.
_LEAST_JUMPS = 3
_MAX_ENVIRONMENTS = 64
_PROBED_ROWS = 1024
_OF_AN_END = re.compile("done|over|finish|termin|trunc|reset|mask|(^|_)(end|last)", re.I)

logger = logging.getLogger("trajstore")


class Doubt(NamedTuple):
    evidence: str
    advice: str
    is_confirmed: bool = True
    """False where a single column speaks, and neither its name nor the observations agree."""

    @property
    def message(self) -> str:
        return f"{self.evidence}. Pass {self.advice}"


def check(steps: RunSteps, cuts: Cuts, is_whole_source: bool) -> None:
    """For cuts that the user did not ask for. It raises where the data speaks against them."""
    _check_order(steps, cuts)
    _check_labels(steps, cuts)
    if doubt := _of_repeated_steps(steps, cuts):
        raise ArgumentError(doubt.message)
    if steps.pair is None and cuts.order is None and cuts.are_at_flags:
        _check_alternation(steps)
        _check_side(steps, cuts)
    _check_short(steps, cuts)
    if not is_whole_source:
        return
    is_said_to_be_one = cuts.labels or steps.any_set(steps.flags("done"))[-1]
    if len(cuts.stops) == 1 and not is_said_to_be_one:
        if doubt := of_one_episode(steps, _signs_of_more(steps), "if it is one"):
            raise ArgumentError(doubt.message)
    elif (declared := _declared_count(steps)) not in (None, len(cuts.stops)):
        found = len(cuts.stops)
        logger.warning("%s counts %d episodes, but its data has %d.", steps.source, declared, found)
    shows_time_limits = steps.pair or steps.flags("truncated", "done")
    if cuts.are_at_flags and not shows_time_limits:
        logger.warning(
            "%s has no timeouts, so episodes end at terminals alone. %s also cuts at a step limit.",
            steps.source,
            _with_limit(steps, 1000),
        )


def of_one_episode(steps: RunSteps, signs: Iterable[Doubt], otherwise: str) -> Doubt | None:
    """The strongest of the signs that a run holds several episodes, put into a sentence."""
    sign = max(signs, key=lambda sign: sign.is_confirmed, default=None)
    if sign is None:
        return None
    return Doubt(
        f"{steps.source} would be one episode of {steps.count:,} steps, but {sign.evidence}",
        f"{sign.advice}; or {python_or_shell('ends=[]', '--ends none')} {otherwise}",
        sign.is_confirmed,
    )


def _rename(name: str, new: str) -> str:
    return python_or_shell(f"rename={{{name!r}: {new!r}}}", f"--rename {name}={new}")


def _alternating(count: int) -> str:
    return python_or_shell(f"episode_by={count}", f"--episode-by {count}")


def _with_limit(steps: RunSteps, limit: int | str) -> str:
    ends = [*steps.flags(*spellings.END_FLAGS), limit]
    python = ", ".join([*map(repr, ends[:-1]), str(limit)])
    return python_or_shell(f"ends=[{python}]", f"--ends {' '.join(map(str, ends))}")


def _check_order(steps: RunSteps, cuts: Cuts) -> None:
    """A sample from a replay buffer has flags and next observations, but no episodes."""
    if steps.pair is None or steps.count < _MANY or cuts.order is not None or cuts.labels:
        return
    if (cuts.lengths == 1).all() or ordering.period(steps.pair, None) is not None:
        return
    now, later = (np.asarray(rows.read(0, _MANY), np.float64) for rows in steps.pair)
    if not np.allclose(now[1:], later[:-1], rtol=1e-2, atol=1e-3):
        raise ArgumentError(
            f"the rows of {steps.source} seem to be shuffled: their next observations are not "
            f"those of the following rows. Pass {python_or_shell('ends=1', '--ends 1')} to take "
            f"each as an episode, or {_at_flags(steps)} if they are in order"
        )


def _check_labels(steps: RunSteps, cuts: Cuts) -> None:
    """Logs that were joined repeat their labels, and so do episodes that were logged in parts."""
    if cuts.labels is None or cuts.order is None or steps.counter or steps.pair:
        return
    stretches = len(run_starts(ordering.numbered(steps.values(cuts.labels))))
    is_told = steps.flags("first", *spellings.END_FLAGS) or steps.label_column("environment")
    if not is_told and len(cuts.stops) < stretches <= steps.count / 2:
        raise ArgumentError(
            f"the values of {cuts.labels!r} in {steps.source} come again after others. Pass "
            f"{keyword('ends', cuts.labels)} if each stretch of rows is an episode, or "
            f"{keyword('episode_by', cuts.labels)} if those with one value belong together"
        )


def _of_repeated_steps(steps: RunSteps, cuts: Cuts) -> Doubt | None:
    """A log of several agents has a row for each of them at each step."""
    if steps.counter is None:
        return None
    rows = cuts.rows
    episodes = np.arange(len(cuts.stops)).repeat(cuts.lengths)
    moments = run_starts(episodes, steps.values(steps.counter)[rows])
    if len(moments) == len(cuts.stops) or len(moments) > 0.75 * steps.count:
        return None
    sizes = run_lengths(moments, steps.count)
    evidence = f"{steps.source} has up to {sizes.max():,} rows for one {steps.counter!r}"
    as_they_lie = keyword("episode_by", cuts.labels) if cuts.labels else _alternating(1)
    otherwise = f"or {as_they_lie} if they are steps that follow each other"
    moment_of_row = np.arange(len(moments)).repeat(sizes)
    for name in _plain_labels(steps):
        labels = ordering.numbered(steps.values(name)[rows])
        is_once_a_step = ordering.paired(moment_of_row, labels).max() + 1 == steps.count
        if is_once_a_step and labels.max() < 2 * sizes.max():
            return Doubt(evidence, f"{_rename(name, 'agent')} if that names an agent, {otherwise}")
    advice = f"{_alternating(int(sizes[0]))} if the rows of {sizes[0]} agents alternate"
    if (sizes != sizes[0]).any():
        advice = "a source with a column 'agent' if they are those of several agents"
    return Doubt(evidence, f"{advice}, {otherwise}", is_confirmed=cuts.labels is not None)


def _check_alternation(steps: RunSteps) -> None:
    observations = motion.observations(steps.columns)
    if observations is None:
        return
    first_rows = observations[:_PROBED_ROWS]
    usual = np.median(motion.changes(first_rows))
    for envs in range(2, min(_MAX_ENVIRONMENTS, len(first_rows) // _MANY) + 1):
        change = np.median(motion.changes(first_rows, envs))
        # In a gait the change falls little by little towards the period, and not at once.
        before = np.median(motion.changes(first_rows, envs - 1))
        if 0 < _JUMP * change < min(usual, before) and not motion.drifts(first_rows, envs):
            asked = _alternating(envs)
            raise ArgumentError(
                f"the observations of {steps.source} are far more like those {envs} rows on than "
                f"the next. Pass {asked} if the rows of {envs} environments alternate, or "
                f"{_at_flags(steps)} if they are in order"
            )


def _check_side(steps: RunSteps, cuts: Cuts) -> None:
    """CleanRL's `dones` is set beside the observation after a reset."""
    names, flagged = steps.flags(*spellings.END_FLAGS), cuts.stops[:-1] - 1
    flagged = flagged[flagged > 0]
    if len(flagged) < 2 or len(names) > 1:
        return
    observations = motion.observations(steps.columns)
    if observations is None:
        return
    changes = motion.changes(observations)
    usual = motion.usual(changes)
    before, after = np.median(changes[flagged - 1]), np.median(changes[flagged])
    if before > _JUMP * max(usual, after) > 0:
        rename = _rename(names[0], "is_first")
        raise ArgumentError(
            f"the observations of {steps.source} jump before each {names[0]!r}, and not after it. "
            f"Pass {rename} if it marks first steps, or {_at_flags(steps)} if it marks last ones"
        )


def _at_flags(steps: RunSteps) -> str:
    return ends_at(steps.flags(*spellings.END_FLAGS))


def _check_short(steps: RunSteps, cuts: Cuts) -> None:
    """A flag that is set on one row after another may mean success, or several environments."""
    is_short = (cuts.lengths == 1) & cuts.complete
    if not cuts.are_at_flags or not is_short[1:].any():
        return
    order = np.arange(steps.count) if cuts.order is None else cuts.order
    seams = cuts.stops[:-1][is_short[1:]] - 1
    goes_on = None
    if steps.pair is not None:
        goes_on = ordering.follows(steps.pair, order)[seams].mean() > 0.5
    elif steps.counter is not None:
        advances = np.diff(steps.values(steps.counter)[order])
        if advances.min() < 0:
            goes_on = (advances[seams] == 1).mean() > 0.5
    if goes_on is not None and not goes_on:
        return
    doubt = (
        f"{steps.source} sets a flag on consecutive rows, which makes {is_short.sum():,} of "
        f"{len(is_short):,} episodes one step long. Pass {_other_ends(steps)}"
    )
    if is_short.mean() > 0.5 and (goes_on or (len(is_short) >= _MANY and not is_short.all())):
        raise ArgumentError(f"{doubt}; or {_at_flags(steps)} if the episodes are that short")
    if not is_short.all():
        logger.warning("%s.", doubt)


def _other_ends(steps: RunSteps) -> str:
    names = steps.flags(*spellings.END_FLAGS)
    is_set = steps.any_set(names)
    starts = run_starts(is_set)
    blocks = run_lengths(starts, steps.count)[is_set[starts]]
    envs = int(blocks[0])
    if len(blocks) > 1 and (blocks == envs).all() and not (starts % envs).any():
        return f"{_alternating(envs)} if the rows of {envs} environments alternate"
    for name in names:
        flag = steps.any_set([name])
        if flag.any() and not (flag[1:] & flag[:-1]).any():
            return f"{keyword('ends', name)} if the environment was not reset at the others"
    return f"the step limit as {keyword('ends')} if the environment was not reset there"


def _declared_count(steps: RunSteps) -> int | None:
    names = spellings.all_named("count", steps.run.attrs)
    count = steps.run.attrs[names[0]] if names else None
    return int(count) if isinstance(count, int | np.integer | np.ndarray) else None


def _signs_of_more(steps: RunSteps) -> Iterator[Doubt]:
    """Each is what speaks for several episodes, and the keyword that would find them."""
    columns = steps.run.columns
    yield from signs_in_columns(steps)
    for name, rows in columns.items():
        if len(rows) > 1 and steps.listed_stops(name, "lengths") is not None:
            yield Doubt(f"the numbers in {name!r} add up to that", keyword("ends", name))
    if limit := _regular_jumps(steps):
        yield Doubt(f"its observations jump every {limit:,} steps", _with_limit(steps, limit))
    for name in spellings.all_named("lengths", columns):
        if name not in steps.columns and columns[name].is_scalar:
            total = steps.values(name).sum()
            if total != steps.count:
                yield Doubt(f"{name!r} adds up to {total:,}", "a source in which that is corrected")
    counts = {len(rows) for name, rows in columns.items() if name.startswith("episode")}
    counts.add(_declared_count(steps) or 0)
    for count in counts - {0, 1, steps.count, steps.count + 1}:
        length = "N" if steps.count % count else steps.count // count
        advice = f"{_with_limit(steps, length)} if each has {length} steps"
        yield Doubt(f"it describes {count:,} episodes", advice)


def signs_in_columns(steps: RunSteps) -> list[Doubt]:
    """The columns that look like a flag, a label or a counter, though no cut came of them."""
    signs = []
    for name in _plain_labels(steps):
        signs += [_as_flag(steps, name), _as_label(steps, name), _as_counter(steps, name)]
    for name in spellings.all_of(spellings.END_FLAGS, steps.run.columns):
        signs.append(_as_longer_flag(steps, name))
    return [sign for sign in signs if sign is not None]


def _plain_labels(steps: RunSteps) -> list[str]:
    """The columns with one number or text a step, but for observations, actions and rewards."""
    skipped = spellings.all_of(("observation", "action", "reward"), steps.columns)
    names = [name for name in steps.columns if name not in skipped and "/" not in name]
    return [name for name in names if is_label(steps.columns[name])]


def _is_confirmed(steps: RunSteps, name: str, starts: Ints) -> bool:
    return bool(spellings.LIKE_AN_EPISODE.fullmatch(name)) or motion.jumps_before(
        steps.columns, starts
    )


def _as_flag(steps: RunSteps, name: str) -> Doubt | None:
    if not steps.is_flag(name):
        return None
    is_set = steps.any_set([name])
    is_sparse = is_set.mean() < 0.4 and not (is_set[1:] & is_set[:-1]).any()
    marks_an_edge = is_set.sum() > 1 and is_set[0] != is_set[-1]
    is_named_so = bool(_OF_AN_END.search(name) and is_set[1:-1].any())
    if not is_sparse or not (marks_an_edge or is_named_so):
        return None
    starts = np.flatnonzero(is_set) + (0 if is_set[0] else 1)
    is_confirmed = is_named_so or _is_confirmed(steps, name, starts)
    return Doubt(f"{name!r} looks like a flag that divides it", keyword("ends", name), is_confirmed)


def _as_label(steps: RunSteps, name: str) -> Doubt | None:
    values = steps.values(name)
    if values.dtype.kind == "b" or (values.dtype.kind == "f" and not (values % 1 == 0).all()):
        return None
    starts = run_starts(values)
    # A 0 that turns to 1 for good is rather a success.
    least = 3 if steps.is_flag(name) and not spellings.LIKE_AN_EPISODE.fullmatch(name) else 2
    if not least <= len(starts) <= steps.count / 2 or len(np.unique(values)) < len(starts):
        return None
    evidence = f"{name!r} looks like the label of {len(starts):,}"
    return Doubt(evidence, keyword("episode_by", name), _is_confirmed(steps, name, starts))


def _as_counter(steps: RunSteps, name: str) -> Doubt | None:
    values = steps.values(name)
    if values.dtype.kind not in "iu" or name == steps.counter or values.max() <= 1:
        return None
    restarts, advances = values[1:] == values[0], np.diff(values) == 1
    if not restarts.any() or not (restarts | advances).all() or restarts.sum() > advances.sum():
        return None
    is_confirmed = _is_confirmed(steps, name, np.flatnonzero(restarts) + 1)
    return Doubt(f"{name!r} counts steps, and begins again", _rename(name, "step"), is_confirmed)


def _as_longer_flag(steps: RunSteps, name: str) -> Doubt | None:
    rows = steps.run.columns[name]
    if len(rows) != steps.count + 1 or not rows.is_scalar:
        return None
    is_set = rows.flags(name)
    if not (is_set[1:-2] & ~is_set[2:-1]).any():
        return None
    advice = (
        f"{_rename(name, 'is_first')} if its first row comes before the steps, or "
        f"{keyword('ends', name)} if its last row comes after them"
    )
    return Doubt(f"{name!r} is set within it, and has one row too many", advice)


def _regular_jumps(steps: RunSteps) -> int | None:
    """The step limit, if the observations show resets at its multiples and hardly elsewhere."""
    observations = motion.observations(steps.columns)
    if observations is None:
        return None
    changes = motion.changes(observations)
    jumps = np.flatnonzero(changes > _JUMP * motion.usual(changes)) + 1
    if len(jumps) < _LEAST_JUMPS:
        return None
    limit = int(np.bincount(np.diff(jumps, prepend=0)).argmax())
    regular = (jumps % limit == 0).sum()
    is_regular = regular >= 0.8 * len(jumps) and 2 * regular >= steps.count // limit
    return limit if is_regular and limit > 1 else None
