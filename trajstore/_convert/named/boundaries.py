"""Cuts a run of steps into episodes, by what the user says or else by what its columns do."""

from dataclasses import dataclass, field

import numpy as np

from trajstore._arrays import Bools, Ints, run_starts
from trajstore._convert import flat
from trajstore._convert.named import motion, ordering, series, spellings
from trajstore._convert.named.steps import RunSteps, is_label, named_column
from trajstore._convert.reader import Choices
from trajstore._display import keyword, python_or_shell
from trajstore.errors import ArgumentError


@dataclass
class Cuts:
    stops: Ints
    complete: Bools
    order: Ints | None
    """The rows, if they are not to be taken as they lie. `stops` count through these."""
    reason: str
    """What was taken for the ends. It follows the words "they end"."""
    spent: list[str] = field(default_factory=list)
    """The columns that say nothing more than the cuts do."""
    labels: str | None = None
    """The column that names each step's episode."""
    ignored: list[str] = field(default_factory=list)
    """The flags that are named as ends, but were taken for something else."""
    final_rows: Ints | None = None
    """If resets have rows of their own: that after each episode, or -1."""
    are_at_flags: bool = False
    """Whether an end flag is the first thing that was taken for the ends."""

    @property
    def rows(self) -> Ints:
        return np.arange(self.lengths.sum()) if self.order is None else self.order

    def rows_of(self, episode: int) -> Ints:
        start = self.stops[episode - 1] if episode else 0
        rows = np.arange(start, self.stops[episode])
        return rows if self.order is None else self.order[rows]

    @property
    def lengths(self) -> Ints:
        return np.diff(self.stops, prepend=0)


def cut(steps: RunSteps, choices: Choices) -> Cuts:
    order, is_break, labels = series.ordered(steps, choices)
    how = f"where {labels!r} changes" if labels else "at the end of each environment's rows"
    if choices.ends is not None:
        has_breaks = labels or is_break[:-1].any()
        cuts = _as_asked(steps, choices.ends, order, is_break, how if has_breaks else "")
    else:
        cuts = _as_declared(steps, order, is_break, labels) or _as_flagged(steps, order, is_break)
    cuts.labels = labels
    if cuts.order is not None and (np.diff(cuts.order) == 1).all():
        cuts.order = None
    if cuts.order is not None:
        cuts.reason += ", once the rows are put in order"
    return cuts


def marks_beginnings(name: str, is_set: Bools) -> bool:
    """By its name or, if we do not know that, by being set on the first row and not the last."""
    if spellings.all_of(spellings.END_FLAGS, [name]):
        return False
    return bool(spellings.all_named("first", [name]) or (is_set[0] and not is_set[-1]))


def _as_asked(
    steps: RunSteps, ends: tuple[str | int, ...], order: Ints, is_break: Bools, how: str
) -> Cuts:
    is_end = np.zeros(steps.count, bool)
    reasons = [how] if how else []
    spent = []
    are_at_flags = False
    for name in (named_column(steps, "ends", end) for end in ends if isinstance(end, str)):
        steps.admit(name)
        if name in spellings.all_of(("counter", "clock"), steps.columns):
            is_end |= _restarts(steps, order)
            is_end[-1] |= len(ends) == 1
            reasons.append(f"where {name!r} begins again")
            continue
        if name in steps.columns and _is_label_of_runs(steps, name):
            labels = steps.values(name)[order]
            is_end |= np.append(labels[1:] != labels[:-1], True)
            reasons.append(f"where {name!r} changes")
            continue
        if name in steps.columns:
            is_set = steps.any_set([name])[order]
            is_first = marks_beginnings(name, is_set)
            is_end |= np.append(is_set[1:], True) if is_first else is_set
            are_at_flags |= not reasons and not is_first
            reasons.append(f"{'before' if is_first else 'at'} each {name!r}")
            continue
        listed = [steps.listed_stops(name, role) for role in ("lengths", "splits")]
        stops = next((found for found in listed if found is not None), None)
        if stops is None:
            raise ArgumentError(
                f"{keyword('ends')} names {name!r}, which is neither a flag for each of the "
                f"{steps.count:,} steps, nor lengths or split points that fit them"
            )
        is_end[stops - 1] = True
        reasons.append(f"where {name!r} says")
        spent.append(name)
    limits = [end for end in ends if isinstance(end, int)]
    stops, _ = flat.episode_stops(is_end | is_break, limits)
    is_at_limit = np.isin(np.diff(stops, prepend=0), limits)
    complete = is_end[stops - 1] | is_at_limit | (not ends)
    if limits:
        reasons.append(f"after {min(limits):,} steps")
    return Cuts(stops, complete, order, " or ".join(reasons), spent, are_at_flags=are_at_flags)


def _is_label_of_runs(steps: RunSteps, name: str) -> bool:
    """A flag may have other values than 1, but then it is 0 on most rows."""
    if not is_label(steps.columns[name]):
        return False
    if spellings.all_named("episode", [name]):
        return True
    return not steps.is_flag(name) and (steps.values(name) == 0).mean() < 0.5


def _as_declared(steps: RunSteps, order: Ints, is_break: Bools, labels: str | None) -> Cuts | None:
    """By what can only mean episodes. Flags then say no more than whether each ended."""
    for role in ("lengths", "splits"):
        for name in spellings.all_named(role, steps.run.columns):
            if (stops := steps.listed_stops(name, role)) is not None:
                rows = np.arange(steps.count)
                return Cuts(stops, _ended(steps, rows, stops), None, f"where {name!r} says", [name])
    for name in spellings.all_named("first", steps.run.columns):
        if (stops := _stops_among_finals(steps, name)) is not None:
            rows = np.arange(steps.count)
            return Cuts(stops, _ended(steps, rows, stops), None, f"before each {name!r}")
    firsts = steps.flags("first")
    precedes_first = np.append(steps.any_set(firsts)[order][1:], True)
    is_end = is_break | _restarts(steps, order) | precedes_first
    if labels and is_break[:-1].any():
        # Numbers that come again may be those of each environment's own episodes.
        stretches = run_starts(ordering.numbered(steps.values(labels)))
        come_again = len(stretches) > is_break.sum()
        if come_again and steps.counter is None:
            is_end |= steps.any_set(steps.flags(*spellings.END_FLAGS))[order]
        reason = f"where {labels!r} changes"
    elif steps.any_set(firsts).any():
        reason = f"before each {firsts[0]!r}"
    elif labels and not steps.any_set(steps.flags(*spellings.END_FLAGS))[:-1].any():
        reason = f"where {labels!r} changes"
    else:
        return None
    stops = np.flatnonzero(is_end) + 1
    return Cuts(stops, _ended(steps, order, stops), order, reason)


def _stops_among_finals(steps: RunSteps, name: str) -> Ints | None:
    """From a start flag that has a row for each observation, the final ones too."""
    rows = steps.run.columns[name]
    if len(rows) <= steps.count + 1 or not rows.is_scalar:
        return None
    starts = np.flatnonzero(rows.flags(name))
    lengths = np.diff(starts, append=len(rows)) - 1
    fits = lengths.sum() == steps.count and (lengths > 0).all() and starts[0] == 0
    return lengths.cumsum() if fits else None


def _ended(steps: RunSteps, order: Ints, stops: Ints) -> Bools:
    """Only flags that are set at a time limit too can tell that an episode was cut off."""
    names = steps.flags(*spellings.END_FLAGS)
    is_set = steps.any_set(names)[order][stops - 1]
    has_both = steps.flags("terminated") and steps.flags("truncated")
    cover_all = has_both or steps.flags("done")
    return is_set if cover_all and is_set.mean() >= 0.5 else np.ones(len(stops), bool)


def _restarts(steps: RunSteps, order: Ints) -> Bools:
    """After which rows the step counter begins again."""
    if steps.counter is not None:
        numbers = steps.values(steps.counter)[order]
        falls = np.append(numbers[1:] <= numbers[:-1], False)
        if (numbers[1:] > numbers[:-1]).sum() >= falls.sum():
            return falls
    for name in spellings.all_named("clock", steps.columns):
        if steps.columns[name].is_scalar:
            times = steps.values(name)[order]
            rises, is_back = times[1:] > times[:-1], times[1:] == times[0]
            if (rises | is_back).all() and rises.sum() > is_back.sum():
                return np.append(is_back, False)
    return np.zeros(steps.count, bool)


def _flags_of_no_end(steps: RunSteps) -> list[str]:
    """Beside D4RL's own flags, a further one such as `dones` may mark something else."""
    own = [name for name in steps.flags(*spellings.END_FLAGS) if name in spellings.D4RL_FLAGS]
    further = [name for name in steps.flags("done", "going_on") if name != "episode_terminals"]
    is_end, is_marked = steps.any_set(own), steps.any_set(further)
    disputed = np.flatnonzero((is_marked & ~is_end)[:-1])
    if not is_end.any() or not len(disputed):
        return []
    adds_the_other_kind = len(own) == 1 and (own == ["timeouts"] or is_marked[is_end].all())
    if adds_the_other_kind or motion.jumps_before(steps.columns, disputed + 1):
        return []
    return further


def _tells_of_success(steps: RunSteps, order: Ints, is_set: Bools) -> bool:
    """Whether a flag stays set to the end, with no reset that the next observations show."""
    first = int(is_set.argmax())
    if not first or not is_set[first:].all():
        return False
    return steps.pair is None or bool(ordering.follows(steps.pair, order[first:]).all())


def ends_at(names: list[str]) -> str:
    """The keyword that cuts at these columns."""
    return python_or_shell(f"ends={names}", f"--ends {' '.join(names) or 'none'}")


def _as_flagged(steps: RunSteps, order: Ints, is_break: Bools) -> Cuts:
    ignored = _flags_of_no_end(steps)
    names = [name for name in steps.flags(*spellings.END_FLAGS) if name not in ignored]
    is_set, restarts = steps.any_set(names)[order], _restarts(steps, order)
    if _tells_of_success(steps, order, is_set):
        is_set[:-1] = False
    used = [name for name in names if steps.any_set([name]).any()]
    reasons = [f"at each {name!r}" for name in used]
    is_cut = is_set | is_break | restarts
    if (restarts & ~is_set & ~is_break).any():
        reasons.append(f"where {steps.counter or 'time'!r} begins again")
    if steps.pair is not None and not (is_cut & ~is_break).any():
        breaks = np.append(~ordering.follows(steps.pair, order), False) & ~is_break
        if 0 < breaks.sum() <= steps.count / 2:
            is_cut |= breaks
            reasons.append("where the next observation does not follow")
    stops = np.flatnonzero(is_cut) + 1
    # Where only a counter tells, it tells of ends. Beside flags, it tells of resets without one.
    complete = is_set[stops - 1] if names else np.ones(len(stops), bool)
    return Cuts(
        stops, complete, order, " or ".join(reasons), ignored=ignored, are_at_flags=bool(used)
    )
