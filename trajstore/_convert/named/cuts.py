"""Finds the episode boundaries within one run, which is a file, a group or one environment's rows.

`ends=` and `episode_by=` decide if they are given. Otherwise the run's columns do, in this order:
lengths or split points, episode ids, start flags, a counter or clock that restarts, and end flags.
A next observation that differs from the following row is a reset, and cuts too. If these disagree,
or nothing shows that the run is one episode, `Cutter` raises `Unclear`.

An end flag that stays set until a stated end marks a success, and cuts nothing. Neither does a flag
inside a labelled episode or a group such as `traj_3`, if a counter or the observations confirm it.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Bools, Ints, run_lengths, run_starts
from trajstore._convert import flat
from trajstore._convert.named import hints, ordering, readings, spellings
from trajstore._convert.named.evidence import Steps, is_label
from trajstore._convert.named.hints import Hints
from trajstore._convert.named.readings import Reading, ends_at
from trajstore._convert.reader import Choices
from trajstore._display import format_count, format_names, keyword
from trajstore.errors import ArgumentError

_PROBED_ROWS = 10


@dataclass
class Cuts:
    """The episodes of one run. `stops` and `complete` have a value for each."""

    stops: Ints
    complete: Bools
    order: Ints | None
    """The row numbers in the order of the steps, if that differs. `stops` index this array."""
    reason: str
    """The evidence for the ends. It follows the words "they end"."""
    columns: list[str]
    """The columns that state the ends."""
    is_by_flags: bool
    """Whether `columns` has an end flag."""
    labels: str | None
    """The column that names each step's episode."""
    redundant: list[str] = field(default_factory=list)
    """The columns that say nothing more than the cuts do."""
    decisions: list[str] = field(default_factory=list)
    final_rows: Ints | None = None
    """If resets have rows of their own: the row with each episode's final observation, or -1."""

    @property
    def lengths(self) -> Ints:
        return np.diff(self.stops, prepend=0)

    def rows_at(self, positions: Ints) -> Ints:
        return positions if self.order is None else self.order[positions]

    def rows_of(self, episode: int) -> Ints:
        return self.rows_at(
            np.arange(self.stops[episode - 1] if episode else 0, self.stops[episode])
        )


class _Ends(NamedTuple):
    """One account of where episodes end. Its arrays follow the order of the steps."""

    is_end: Bools
    reason: str
    columns: list[str]
    is_complete: Bools | None = None
    """Whether an episode that stops there is complete. None leaves that to the end flags."""


class Cutter:
    """Cuts one run.

    Args:
        is_alone: Whether the run is the whole source.
        is_named: Whether its name, such as `traj_3`, says that it is one episode.
    """

    def __init__(self, steps: Steps, choices: Choices, is_alone: bool, is_named: bool) -> None:
        self._steps, self._hints = steps, Hints(steps)
        self._is_alone, self._is_named = is_alone, is_named
        self._redundant: list[str] = []
        self._decisions: list[str] = []
        ends, asked = choices.ends, choices.episode_by
        if ends:  # "zeros" and "autoreset" only drop rows, and leave the ends to the evidence.
            ends = tuple(x for x in ends if x not in (readings.ZEROS, readings.AUTORESET)) or None
        self._ends = ends
        self._labels = steps.label("episode") if ends is None else None
        is_layout = asked in (*readings.AXES, readings.GROUPS) and asked not in steps.columns
        self._is_label_asked = isinstance(asked, str) and not is_layout
        if self._is_label_asked:
            self._labels = name = steps.asked_for("episode_by", str(asked))
            if name not in steps.columns or not is_label(steps.columns[name]):
                raise ArgumentError(
                    f"{keyword('episode_by')} needs one number or text a step; {name!r} has not"
                )
        self._order, self._ends_series = self._in_series(asked if isinstance(asked, int) else None)
        self._is_flagged = steps.is_flagged[self._order]
        self._next_differs = steps.next_differs(self._order, self._ends_series | self._is_flagged)
        self._is_in_order = bool((np.diff(self._order) == 1).all())

    def cuts(self) -> Cuts:
        ends = self._ends_from_source() if self._ends is None else self._ends_from_user(self._ends)
        is_end, reason = ends.is_end | self._ends_series, ends.reason
        is_complete = self._ended(is_end) if ends.is_complete is None else ends.is_complete
        may_cut = self._ends != ()
        if (
            may_cut
            and self._next_differs is not None
            and (resets := self._next_differs & ~is_end).any()
        ):
            if reason or self._steps.end_flags:  # The source states its ends, and this is none.
                is_complete = is_complete & ~resets
            reason = " or ".join(
                filter(None, [reason, "where the next observation does not follow"])
            )
            is_end |= resets
        stops = np.flatnonzero(is_end) + 1
        if self._ends is None and not self._is_label_asked:
            self._check_whole(len(stops))
            self._check_unused_columns(ends._replace(is_end=is_end))
        if self._steps.is_compact and np.array_equal(is_end, self._is_flagged):
            self._decisions.append("'terminals' and 'valids' mark only the ends, and are not kept.")
            self._redundant += ["terminals", "valids"]
        order = None if self._is_in_order else self._order
        return Cuts(
            stops,
            is_complete[stops - 1],
            order,
            reason,
            ends.columns,
            not set(ends.columns).isdisjoint(self._steps.end_flags),
            self._labels,
            self._redundant,
            self._decisions,
        )

    def _in_series(self, period: int | None) -> tuple[Ints, Bools]:
        """The rows by episode, environment, agent and step; and after which a series ends."""
        steps, rows = self._steps, np.arange(self._steps.count)
        counter = steps.values(steps.counter) if steps.counter else None
        series = np.zeros(steps.count, np.int64)
        if self._labels:
            series = self._labelled(self._labels)
        if period:
            series = ordering.paired(series, rows % period)
        elif self._ends != ():
            series = self._by_agent(self._by_environment(series))
            if not series.any() and (envs := ordering.period(steps.obs_and_next, counter) or 1) > 1:
                evidence = (
                    "the next observations show"
                    if steps.obs_and_next
                    else f"{steps.counter!r} shows"
                )
                self._decisions.append(f"{envs} environments alternate, as {evidence}.")
                series = rows % envs
        order = series.argsort(kind="stable")
        if self._labels and counter is not None:
            by_step = np.lexsort((counter, series))
            if len(run_starts(series[by_step], counter[by_step])) == steps.count:
                order = by_step
        if self._labels and (np.diff(order) != 1).any():
            self._decisions.append(f"The rows are put in order by {self._labels!r}.")
        return order, np.append(np.diff(series[order]) != 0, True)

    def _labelled(self, name: str) -> Ints:
        """Numbers the rows' episodes. A label that comes again after its end is a new episode's."""
        steps = self._steps
        series = ordering.numbered(steps.values_without_gaps(name))
        starts = run_starts(series)
        if len(starts) == series.max() + 1:
            return series
        order = series.argsort(kind="stable")
        is_new = np.append(True, np.diff(series[order]) != 0)
        is_over = steps.is_flagged[order] | np.append(
            steps.any_set(steps.flags("first"))[order][1:], True
        )
        if steps.counter:
            numbers = steps.values(steps.counter)[order]
            is_repeated = ordering.paired(
                series[order], ordering.numbered(numbers)
            ).max() + 1 < len(order)
            if not is_repeated:
                return series  # The counter puts each label's rows in order, however they lie.
            is_over = np.append(numbers[1:] < numbers[:-1], True)
        has_evidence = (
            steps.counter
            or steps.obs_and_next
            or steps.named("first", "environment", *spellings.END_FLAGS)
        )
        if not has_evidence and not self._is_label_asked and len(starts) <= steps.count / 2:
            raise self._hints.unclear(f"has values of {name!r} that come again after others")
        is_new[1:] |= is_over[:-1] & (np.diff(order) > 1)
        series[order] = is_new.cumsum()
        return ordering.numbered(series)

    def _by_environment(self, series: Ints) -> Ints:
        if (name := self._steps.label("environment")) is None:
            return series
        environments = ordering.numbered(self._steps.values_without_gaps(name))
        if not series.any() and self._steps.is_flagged[run_starts(environments)[1:] - 1].all():
            return series  # They take turns only after an end.
        self._decisions.append(f"Environments are pulled apart by {name!r}.")
        return ordering.paired(series, environments)

    def _by_agent(self, series: Ints) -> Ints:
        """Agents that act at the same step have a series each. Those that take turns share one."""
        steps = self._steps
        name, clock = steps.label("agent"), steps.counter or steps.label("clock")
        if name is None or clock is None:
            return series
        agents, times = ordering.numbered(steps.values_without_gaps(name)), steps.values(clock)
        order = np.lexsort((times, series)) if series.any() else np.arange(steps.count)
        moments = run_starts(series[order], times[order])
        if len(run_starts(series[order], times[order], agents[order])) == len(moments):
            return series
        self._decisions.append(f"Rows that share a step are an episode for each {name!r}.")
        return ordering.paired(series, agents)

    def _ends_from_user(self, ends: tuple[str | int, ...]) -> _Ends:
        steps, is_end = self._steps, np.zeros(self._steps.count, bool)
        reasons = [f"where {self._labels!r} changes"] if self._labels else []
        names = [steps.asked_for("ends", end) for end in ends if isinstance(end, str)]
        for name in names:
            steps.trim_extra_row(name)
            if name in steps.columns:
                marked, reason = hints.ends_by(steps, name, self._order)
            elif listed := self._listed(name, "lengths") or self._listed(name, "splits"):
                marked, reason = listed.is_end, listed.reason
            else:
                raise ArgumentError(
                    f"{keyword('ends')} names {name!r}, which is neither a flag for each of the "
                    f"{steps.count:,} steps, nor lengths or split points that fit them"
                )
            is_end |= marked
            reasons.append(reason)
        if limits := [end for end in ends if isinstance(end, int)]:
            stops, _ = flat.episode_stops(is_end | self._ends_series, limits)
            is_end[stops[np.diff(stops, prepend=0) == min(limits)] - 1] = True
            reasons.append(f"after {min(limits):,} steps")
        return _Ends(is_end, " or ".join(reasons), names, is_end | (not ends))

    def _listed(self, name: str, role: str) -> _Ends | None:
        steps = self._steps
        stops = (
            steps.stops_among_finals(name) if role == "first" else steps.listed_stops(name, role)
        )
        if stops is None:
            return None
        self._redundant.append(name)
        is_end = np.zeros(steps.count, bool)
        is_end[stops - 1] = True
        return _Ends(is_end[self._order], f"where {name!r} says", [name])

    def _statements(self) -> list[_Ends]:
        """The ends that lengths, ids, start flags and counters state, the most reliable first."""
        steps, found = self._steps, []
        for role in ("lengths", "splits", "first"):
            found += [self._listed(x, role) for x in spellings.all_named(role, steps.run.columns)]
        if self._labels:
            found.append(
                _Ends(self._ends_series, f"where {self._labels!r} changes", [self._labels])
            )
        for name in steps.flags("first"):
            if steps.any_set([name]).any():
                found.append(_Ends(*hints.ends_by(steps, name, self._order), [name]))
        for name, restarts in list(steps.restarts(self._order).items())[:1]:
            if (restarts & ~self._ends_series).any():
                found.append(_Ends(restarts, f"where {name!r} begins again", [name]))
        return [ends for ends in found if ends is not None]

    def _ends_from_source(self) -> _Ends:
        if self._is_label_asked:
            return _Ends(self._ends_series, f"where {self._labels!r} changes", [str(self._labels)])
        self._check_repeated_steps()
        statements = self._statements()
        is_stated = statements[0].is_end | self._ends_series if statements else self._ends_series
        for other in statements[1:]:
            if (other.is_end & ~is_stated).any():
                raise self._conflict(statements[0].reason, other.reason)
        # A flag that stays set until the stated end tells of a success.
        is_inner = self._is_flagged & (_next(~self._is_flagged) <= _next(is_stated))
        if self._is_flagged.all() and not statements and not self._is_named:
            is_inner = ~is_stated
        if statements:  # Where the last row has no action, a flag may lie on the row before.
            is_inner[:-1] &= ~is_stated[1:]
        reason, columns = (statements[0].reason, statements[0].columns) if statements else ("", [])
        if not is_inner.any():
            is_by_flags = not statements and self._is_alone and self._steps.end_flags
            return _Ends(is_stated, reason, columns, self._is_flagged if is_by_flags else None)
        flags = f"at each {format_names(self._steps.end_flags)}"
        is_confirmed = self._next_differs is not None and bool(self._next_differs[is_inner].all())
        if not statements and (is_confirmed or not self._is_named):
            return self._ends_from_flags(is_confirmed)
        if evidence := self._confirmation_of(is_stated, columns):
            self._decisions.append(f"Flags within an episode cut nothing, since {evidence}.")
            return _Ends(is_stated, reason, columns)
        raise self._conflict(reason or "with it, as its name says", flags)

    def _conflict(self, first: str, second: str) -> readings.Unclear:
        is_on_starts = self._is_flagged[1:].any() and not self._is_flagged[-1]
        renamed = (
            self._hints.marks_starts() if is_on_starts and len(self._steps.end_flags) == 1 else []
        )
        unclear = self._hints.unclear(f"states that episodes end {first}, but also {second}")
        unclear.readings += renamed
        return unclear

    def _confirmation_of(self, is_stated: Bools, columns: list[str]) -> str | None:
        """Further evidence for just the stated ends, which outweighs flags within the episodes."""
        if self._is_alone and not self._is_named and not is_stated[:-1].any():
            return None
        if self._steps.extra_observations == is_stated.sum():
            return "the observations have one row more for each"
        if self._next_differs is not None and np.array_equal(self._next_differs, is_stated):
            return "the next observations follow"
        for name, restarts in self._steps.restarts(self._order).items():
            if np.array_equal(restarts, is_stated) and name not in columns:
                return f"{name!r} runs on"
        return None

    def _ends_from_flags(self, is_confirmed: bool) -> _Ends:
        steps = self._steps
        used = [name for name in steps.end_flags if steps.any_set([name]).any()]
        if not is_confirmed and steps.end_flags not in (["episode_terminals"], ["valids"]):
            self._check_flags(used)
            if self._next_differs is None and self._is_in_order:
                self._check_observations()
        reason = " or ".join(f"at each {name!r}" for name in used)
        return _Ends(self._is_flagged, reason, used, self._is_flagged)

    def _ended(self, is_end: Bools) -> Bools:
        """Whether an episode that stops at each row is complete. Only flags of every end tell."""
        steps = self._steps
        cover_all = (steps.flags("terminated") and steps.flags("truncated")) or steps.flags("done")
        are_used = cover_all and self._is_flagged[is_end].mean() >= 0.5
        return self._is_flagged if are_used else np.ones(steps.count, bool)

    def _check_repeated_steps(self) -> None:
        """A log of several agents has a row for each of them at each step."""
        steps = self._steps
        if steps.counter is None:
            return
        series = np.append(0, (self._ends_series | self._is_flagged)[:-1].cumsum())
        moments = run_starts(series, steps.values(steps.counter)[self._order])
        if len(moments) == series[-1] + 1 or len(moments) > 0.75 * steps.count:
            return
        sizes = run_lengths(moments, steps.count)
        moment = np.arange(len(moments)).repeat(sizes)
        options = []
        for name, rows in steps.columns.items():
            if is_label(rows) and rows.dtype.kind != "f" and steps.values(name).dtype != object:
                labels = ordering.numbered(steps.values(name)[self._order])
                is_once_a_step = ordering.paired(moment, labels).max() + 1 == steps.count
                if is_once_a_step and labels.max() < 2 * sizes.max():
                    options.append(Reading({"rename": {name: "agent"}}, "that names an agent"))
        if (sizes == sizes[0]).all():
            options.append(hints.alternation(int(sizes[0])))
        raise self._hints.unclear(f"has several rows for one {steps.counter!r}", *options)

    def _check_flags(self, used: list[str]) -> None:
        steps, is_set = self._steps, self._is_flagged
        specific, limits = steps.flags("terminated", "truncated"), steps.flags("truncated")
        is_specific, is_done = (
            steps.any_set(specific),
            steps.any_set(steps.flags("done", "going_on")),
        )
        # `done` may add the kind of end that has no flag of its own, and nothing else.
        adds_limits = not limits and is_done[is_specific].all()
        if (
            is_specific.any()
            and (is_done & ~is_specific)[:-1].any()
            and specific != limits
            and not adds_limits
        ):
            cause = f"has ends that {format_names(specific)} lack"
            raise self._hints.unclear(cause, ends_at(specific, "only those end episodes"))
        if used == ["dones"] and steps.columns.keys() >= {"logprobs", "values"}:
            cause = "has the columns of CleanRL, whose 'dones' is set on the step after an end"
            raise self._hints.unclear(cause, *self._hints.marks_starts())
        repeats = int((is_set[1:] & is_set[:-1] & ~self._ends_series[:-1]).sum())
        has_limits = len(used) > 1 and steps.any_set(limits).any()
        is_common = 4 * repeats > is_set.sum() or (
            repeats and has_limits and len(is_set) < 100 * repeats
        )
        if is_common and not is_set.all():
            cause = "sets a flag on consecutive rows, so it may mark a goal and no reset"
            alone = [
                ends_at([name], "only that flag ends episodes") for name in limits if has_limits
            ]
            raise self._hints.unclear(cause, *alone, *self._hints.alternating())

    def _check_observations(self) -> None:
        """Where flags alone cut, the observations may speak against them."""
        steps, guesses, is_set = self._steps, self._hints, self._is_flagged
        jumps_at_flags = guesses.jumps_after(is_set)
        if count := guesses.environments():
            cause = f"has observations that are far more like those {count} rows on than the next"
            raise guesses.unclear(cause, hints.alternation(count))
        if not jumps_at_flags and guesses.jumps_after(np.append(is_set[1:], False)):
            cause = "has observations that jump before each end flag, and not after it"
            raise guesses.unclear(cause, *guesses.marks_starts())
        has_limits = steps.any_set(steps.flags("truncated")).any()
        if (
            not has_limits
            and guesses.unflagged_resets.any()
            and (jumps_at_flags or guesses.step_limit)
        ):
            cause = "has no flag of time limits, and its observations jump between the flags"
            raise guesses.unclear(cause, *self._at_limit())

    def _at_limit(self) -> list[Reading]:
        limit, flags = self._hints.step_limit, self._steps.end_flags
        return [ends_at([*flags, limit], f"the step limit is {limit:,}")] if limit else []

    def _check_whole(self, episodes: int) -> None:
        """Raises if the source counts other episodes, or nothing shows that the run is one."""
        steps, guesses = self._steps, self._hints
        if self._is_alone and (counts := guesses.described_counts - {episodes}):
            raise guesses.unclear(
                f"describes {format_count(min(counts), 'episode')}, but its steps show {episodes:,}"
            )
        is_stated = self._labels or self._redundant or steps.counter or self._is_named
        if (
            steps.obs_and_next
            and self._next_differs is None
            and steps.count >= _PROBED_ROWS
            and not is_stated
        ):
            now, later = (
                np.asarray(rows.read(0, _PROBED_ROWS), float) for rows in steps.obs_and_next
            )
            if not np.allclose(now[1:], later[:-1], rtol=1e-2, atol=1e-3):
                cause = "seems shuffled: its next observations are not those of the following rows"
                raise guesses.unclear(cause, ends_at([1], "each row is an episode"))
        has_steps = any(spellings.first_under(x, steps.columns) for x in ("observation", "action"))
        if not has_steps and steps.columns.keys() >= {"r", "l", "t"}:
            raise readings.Unclear(
                f"{steps.source} has a row for each episode and no steps, as a Monitor writes it",
                [ends_at([1], "each row is to be an episode")],
            )
        if episodes > 1 or self._is_named or self._labels or self._redundant:
            return
        for name in spellings.all_of(spellings.END_FLAGS, steps.run.columns):
            rows = steps.run.columns[name]
            if len(rows) == steps.count + 1 and rows.is_scalar and rows.flags(name)[1:-2].any():
                raise guesses.unclear(
                    f"has one row too many in {name!r}",
                    Reading({"rename": {name: "is_first"}}, "its first row comes before the steps"),
                    ends_at([name], "its last row comes after them"),
                )
        if divider := guesses.likely_divider():
            raise guesses.unclear(f"would be one episode, but {divider!r} seems to divide it")
        if not self._is_alone:
            return
        if self._next_differs is None and guesses.step_limit and guesses.unflagged_resets.sum() > 2:
            raise guesses.unclear(
                "would be one episode, but its observations jump", *self._at_limit()
            )
        if not (evidence := self._evidence_of_one()):
            raise guesses.unclear("does not state where its episodes end")
        self._decisions.append(f"All the steps are one episode, since {evidence}.")

    def _check_unused_columns(self, ends: _Ends) -> None:
        """Raises if a column that has cut nothing seems to, and no evidence rules that out."""
        steps, is_end = self._steps, ends.is_end
        if self._is_named:
            return
        kept = ends_at(ends.columns, "that column ends no episode")
        if self._labels:
            kept = Reading({"episode_by": self._labels}, kept.meaning)
        has_several = bool(is_end[:-1].any())
        restarts = steps.restarts(self._order).values()
        is_confirmed = (
            self._next_differs is not None
            or steps.extra_observations == is_end.sum()
            or (has_several and any(np.array_equal(x, is_end) for x in restarts))
            or not set(ends.columns).isdisjoint(self._redundant)
        )
        name, likeliest = self._hints.unused_flag(self._order, is_end) or (None, [])
        if name is None and not is_confirmed:
            by_values = self._is_alone and not self._is_flagged.any()
            name = self._hints.unused_label(self._order, is_end, by_values)
        if name is None or (is_confirmed and not likeliest):
            return
        likeliest.append(ends_at([*ends.columns, name], f"{name!r} ends episodes"))
        is_mixed = len(np.unique(steps.values(name))) < len(run_starts(steps.values(name)))
        if is_mixed and not has_several and hints.form_of(steps, name) == "label":
            likeliest.insert(0, Reading({"episode_by": name}, "it names each row's episode"))
        if ends.columns or self._next_differs is None:
            likeliest.append(kept)
        raise readings.Unclear(f"{name!r} in {steps.source} may tell where episodes end", likeliest)

    def _evidence_of_one(self) -> str | None:
        steps = self._steps
        found = {f"{name!r} runs through": True for name in steps.restarts(self._order)}
        found["only its end is flagged"] = self._is_flagged[-1]
        found["only its start is flagged"] = steps.any_set(steps.flags("first"))[0]
        found["the observations have one row more"] = steps.extra_observations == 1
        found["each next observation follows"] = self._next_differs is not None
        found["the source counts one"] = self._hints.described_counts == {1}
        found["there is one row"] = steps.count == 1
        return next((words for words, holds in found.items() if holds), None)


def _next(is_set: Bools) -> Ints:
    """For each position, the first at or after it that is set, or else the length."""
    positions = np.where(is_set, np.arange(len(is_set)), len(is_set))
    return np.minimum.accumulate(positions[::-1])[::-1]
