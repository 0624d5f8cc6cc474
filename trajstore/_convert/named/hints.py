"""Heuristics about episode ends, such as a jump in the observations or a column named like an id.

A heuristic never cuts. It only makes the import refuse, or suggests keywords for the refusal.
`ends_by` is exact: it cuts by a start flag, or by a column that the user names in `ends`.
"""

import re
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from trajstore._arrays import Array, Bools, Ints, run_lengths, run_starts
from trajstore._convert.named import ordering, readings, spellings
from trajstore._convert.named.bundle import KEPT_BYTES
from trajstore._convert.named.evidence import Steps, has_small_rows, is_label, with_nan
from trajstore._convert.named.readings import Reading, Unclear, ends_at
from trajstore._display import keyword
from trajstore.errors import ArgumentError

_JUMP = 5  # Times the usual change from one observation to the next.
_EXPECTED_JUMP = 3  # The same, at rows that something else has singled out.
_LEAST_ROWS = 8
_MAX_ENVIRONMENTS = 64
_PROBED_ROWS = 1024
_OF_AN_END = re.compile("done|over$|finish|termin|trunc|reset|mask|(^|_)(end|last)($|_)", re.I)
_OF_A_LIMIT = re.compile("trunc|timed?.?(out|limit)", re.I)
_OF_A_LABEL = re.compile(r"(^|[_/ ])(label|id|idx|index|number|seed)s?$", re.I)
_OF_AN_ID = re.compile(r"(?i:(^|[-_/. ])(id|uu?id|guid|seed)s?|#)$|[a-z]I[dD]$")


def form_of(steps: Steps, name: str) -> str | None:
    """Whether a column is a "flag", "label" or "counter": by its name, or else by its values."""
    if name in (*steps.named("counter"), *steps.named("clock")):
        return "counter"
    if spellings.all_of(("first", "mask", *spellings.END_FLAGS), [name.rpartition("/")[2]]):
        return "flag"
    if not is_label(steps.columns[name]):
        return None
    if name in steps.named("episode") or spellings.LIKE_AN_EPISODE.fullmatch(name):
        return "label"
    if steps.is_flag(name):
        return "label" if _OF_A_LABEL.search(name) else "flag"
    values = steps.values(name)
    is_counter = values.dtype.kind in "iuf" and 2 * (values[1:] > values[:-1]).sum() > len(values)
    return "counter" if is_counter else "label"


def ends_by(steps: Steps, name: str, order: Ints) -> tuple[Bools, str]:
    """After which rows an episode ends if that column tells, and the words for that."""
    form = form_of(steps, name)
    if form == "flag":
        if steps.columns[name].dtype.kind not in "biuf" and not steps.is_flag(name):
            raise ArgumentError(
                f"{keyword('ends')} names the flag {name!r}, but in {steps.source} it holds other "
                "words than true and false, or yes and no"
            )
        is_set = steps.any_set([name])[order]
        is_known = spellings.all_of(spellings.END_FLAGS, [name.rpartition("/")[2]])
        if name in steps.named("first") or (is_set[0] and not is_set[-1] and not is_known):
            return np.append(is_set[1:], True), f"before each {name!r}"
        return is_set, f"at each {name!r}"
    if form is None:
        rows = np.asarray(steps.columns[name].whole()).reshape(steps.count, -1)[order]
        is_start = (rows == rows[0]).all(axis=1)
        return np.append(is_start[1:] & ~is_start[:-1], True), f"where {name!r} is as at first"
    values = steps.values_without_gaps(name)[order]
    if form == "counter":
        return np.append(values[1:] <= values[:-1], True), f"where {name!r} begins again"
    return np.append(values[1:] != values[:-1], True), f"where {name!r} changes"


class Hints:
    """What the observations' jumps and the columns of unknown names suggest of one run."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._rows = np.arange(steps.count)

    def unclear(self, cause: str, *likeliest: Reading) -> Unclear:
        """A question about the ends, with every reading that the run's columns allow."""
        return Unclear(f"{self._steps.source} {cause}", [*likeliest, *self._readings()])

    def _readings(self) -> Iterator[Reading]:
        steps, flags = self._steps, self._steps.end_flags
        for name, is_end, words in self._dividing():
            yield ends_at([name], f"episodes end {words}")
            if form_of(steps, name) == "label" and len(set(steps.values(name))) < is_end.sum():
                yield Reading({"episode_by": name}, "rows with one value belong together")
        for name in (name for name, rows in steps.run.columns.items() if len(rows) > 1):
            if any(steps.listed_stops(name, role) is not None for role in ("lengths", "splits")):
                yield ends_at([name], "that lists the episodes' lengths or ends")
        for limit in filter(None, [self.step_limit, *self._equal_lengths()]):
            yield ends_at([*flags, limit], f"the step limit is {limit:,}")
        if steps.is_flagged[:-1].any():
            yield ends_at(flags, "every flag ends an episode")
        observation = spellings.first_under("observation", steps.columns)
        is_vector = (
            observation and self._observations is not None and not form_of(steps, observation)
        )
        if is_vector and ends_by(steps, str(observation), self._rows)[0][:-1].any():
            yield ends_at([str(observation)], "each episode begins with the same observation")
        yield ends_at([], "nothing in it ends an episode")

    def _dividing(self) -> Iterator[tuple[str, Bools, str]]:
        """The columns that would divide the run into episodes, mostly of several steps."""
        steps = self._steps
        for name in sorted(steps.columns, key=lambda x: not spellings.LIKE_AN_EPISODE.fullmatch(x)):
            if not self._may_divide(name):
                continue
            is_end, words = ends_by(steps, name, self._rows)
            if 0 < is_end[:-1].sum() < steps.count / 2:
                yield name, is_end, words

    def _may_divide(self, name: str) -> bool:
        """Whether a column has a text, a whole number or a time in every row."""
        steps, root = self._steps, name.partition("/")[0]
        if spellings.all_of(("observation", "action", "reward"), [root]):
            return False
        if not is_label(steps.columns[name]) or (values := steps.values(name)).dtype == object:
            return False
        if values.dtype.kind == "U":
            is_flag = form_of(steps, name) == "flag"
            return steps.is_flag(name) if is_flag else bool((values != "").all())
        is_fraction = values.dtype.kind == "f" and not (values % 1 == 0).all()
        return (not is_fraction or name in steps.named("clock")) and bool((values == values).all())

    def _equal_lengths(self) -> list[int]:
        """The length of each episode, if they are equal and as many as the source describes."""
        count = self._steps.count
        return [count // episodes for episodes in self.described_counts if not count % episodes]

    @cached_property
    def described_counts(self) -> set[int]:
        """How many episodes the metadata, and arrays such as `episode_returns`, tell of."""
        run, count = self._steps.run, self._steps.count
        names = [*spellings.all_named("lengths", run.columns)]
        names += [name for name in run.columns if re.match("episode_(re|len|suc)", name)]
        found = {len(run.columns[name]) for name in names} - {count, count + 1}
        stated = [np.asarray(run.attrs[x]) for x in spellings.all_named("count", run.attrs)]
        return (found | {int(x) for x in stated if x.dtype.kind in "iu" and not x.ndim}) - {0}

    def likely_divider(self) -> str | None:
        """A column that would divide the run, where its name or the observations agree."""
        for name, is_end, _ in self._dividing():
            form, values = form_of(self._steps, name), self._steps.values(name)
            if spellings.LIKE_AN_EPISODE.fullmatch(name):
                return name
            if form == "flag" and (
                name in self._steps.end_flags or (is_end[1:] & is_end[:-1]).any()
            ):
                continue  # It stays set, as a success or a closed gripper does.
            if form == "label" and len(np.unique(values)) < is_end.sum():
                continue
            if (form == "flag" and _OF_AN_END.search(name)) or self.jumps_after(is_end):
                return name
        return None

    def unused_label(self, order: Ints, is_end: Bools, by_values: bool) -> str | None:
        """A column that keeps each value for one long stretch, and changes within episodes.

        It is named as an id is. Or, if `by_values`, it has a new value after every end too.
        In what would be one episode, the rows of several ids may also be mixed.
        """
        steps, episodes = self._steps, np.append(0, is_end[:-1].cumsum())
        known = steps.named("environment", "agent", "counter", "clock")
        for name in steps.columns:
            is_id = _OF_AN_ID.search(name) or spellings.LIKE_AN_EPISODE.fullmatch(name)
            if name in known or not (is_id or by_values) or not self._may_divide(name):
                continue
            values = steps.values(name)[order]
            changes = np.append(values[1:] != values[:-1], True)
            stretches = (changes | is_end).sum()
            may_be_mixed = is_id and by_values and is_end.sum() == 1
            if stretches == is_end.sum() or (stretches > steps.count / 2 and not may_be_mixed):
                continue
            labels = ordering.numbered(values)
            if form_of(steps, name) != "label" or labels.max() >= steps.count // 2:
                continue
            if may_be_mixed:
                return name
            if (ordering.paired(episodes, labels) if is_id else labels).max() + 1 == stretches:
                return name
        return None

    def unused_flag(self, order: Ints, is_end: Bools) -> tuple[str, list[Reading]] | None:
        """A flag of an unknown name that may mark time limits, or ends that nothing else does."""
        steps = self._steps
        known = steps.named(*spellings.END_FLAGS, "first", "mask", "discount")
        for name, rows in steps.columns.items():
            is_limit = _OF_A_LIMIT.search(name) and not steps.named("truncated")
            if name in known or "/" in name or not (is_limit or _OF_AN_END.search(name)):
                continue
            if not rows.is_scalar or not steps.is_flag(name):
                continue
            is_set = steps.any_set([name])[order]
            is_start = np.append(True, is_end[:-1])
            if not is_set.any() or (is_set[1:] & is_set[:-1]).any():
                continue  # It stays set, as a success or a closed gripper does.
            if is_limit:
                return name, [Reading({"rename": {name: "truncated"}}, "it marks time limits")]
            if (is_set & ~is_end & ~is_start).any():
                return name, []
        return None

    @cached_property
    def _observations(self) -> Array | None:
        """As `[steps, values]`, if they are vectors."""
        name = spellings.first_under("observation", self._steps.columns)
        rows = self._steps.columns[name] if name else None
        if rows is None or not has_small_rows(rows) or rows.nbytes > KEPT_BYTES:
            return None
        return np.asarray(with_nan(rows).whole()).reshape(len(rows), -1)

    @cached_property
    def jumps(self) -> Array:
        """For each row, the change to the next one as a multiple of the usual change."""
        values = self._observations
        if values is None or values.dtype.kind != "f" or len(values) < _LEAST_ROWS:
            return np.zeros(self._steps.count)
        changes = _changes(values, 1).sum(axis=1)
        return np.append(changes / (np.quantile(changes, 0.75) or np.inf), 0)

    def jumps_after(self, is_end: Bools) -> bool:
        return bool(is_end[:-1].any() and np.median(self.jumps[:-1][is_end[:-1]]) > _EXPECTED_JUMP)

    @cached_property
    def unflagged_resets(self) -> Bools:
        """The unflagged rows after which the observations jump as they do after a flag."""
        is_flagged = self._steps.is_flagged
        at_flags = self.jumps[:-1][is_flagged[:-1]]
        least = max(_JUMP, np.median(at_flags) / 2 if len(at_flags) else 0)
        return np.asarray((self.jumps > least) & ~is_flagged)

    @cached_property
    def step_limit(self) -> int | None:
        """The limit that would explain nearly all of the `unflagged_resets`."""
        is_reset = self.unflagged_resets
        last_rows = np.flatnonzero(is_reset | self._steps.is_flagged)
        lengths = np.diff(last_rows, prepend=-1)[is_reset[last_rows]]
        if not len(lengths):
            return None
        limit = int(np.bincount(lengths).argmax())
        is_regular = limit > 1 and (lengths % limit == 0).mean() >= 0.8
        return limit if is_regular and (len(lengths) > 1 or self._steps.end_flags) else None

    def environments(self) -> int | None:
        """A number of rows after which observations are far more alike than after one."""
        values = self._observations
        if values is None or values.dtype.kind != "f":
            return None
        most = min(_MAX_ENVIRONMENTS, len(values) // _LEAST_ROWS)
        medians = [
            np.median(_changes(values[:_PROBED_ROWS], n), axis=0) for n in range(1, most + 1)
        ]
        for count, change in enumerate(medians[1:], 2):
            # In a gait the change falls little by little towards the period, and not at once.
            nearer = min(medians[0].sum(), medians[count - 2].sum())
            if 0 < _JUMP * change.sum() < nearer and (change <= medians[0]).all():
                return count
        return None

    def alternating(self) -> list[Reading]:
        """For environments whose rows may alternate, as observations or blocks of flags suggest."""
        starts = run_starts(is_set := self._steps.is_flagged)
        blocks = set(run_lengths(starts, len(is_set))[is_set[starts]].tolist())
        are_aligned = len(blocks) == 1 and not (starts % max(blocks)).any()
        counts = [self.environments(), *(blocks if are_aligned else ())]
        return [alternation(count) for count in counts if count and count > 1]

    def marks_starts(self) -> list[Reading]:
        """CleanRL's `dones` is set beside the observation after a reset."""
        names = self._steps.end_flags[:1]
        return [Reading({"rename": {x: "is_first"}}, "it marks first steps") for x in names]


def alternation(count: int) -> Reading:
    return Reading({"episode_by": count}, f"the rows of {count} environments or agents alternate")


def reset_rows() -> Reading:
    return ends_at([readings.AUTORESET], "the row after each end is a reset, as in Gymnasium")


def _changes(values: Array, distance: int) -> Array:
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    return np.asarray(np.abs(finite[distance:] - finite[:-distance]))
