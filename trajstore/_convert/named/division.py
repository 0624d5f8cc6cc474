"""Builds the list of a source's episodes from all its files, before any is imported.

`Division` has cuts.py cut each run. It then decides what must be the same for the whole source:
which rows are padding or resets, whether actions lie a row late, and what the end flags mean.
An episode goes on in a later run if its id, step counter or next observation does.

It reads only small columns, and each run once.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._convert import flat
from trajstore._convert.named import flags, hints, ordering, readings, shares, spare_rows, spellings
from trajstore._convert.named.cuts import Cuts, Cutter
from trajstore._convert.named.evidence import Steps
from trajstore._convert.named.readings import Reading, Unclear, ends_at
from trajstore._convert.named.runs import Run, Runs
from trajstore._convert.reader import OpenFiles, read_errors
from trajstore._display import format_count, keyword
from trajstore.errors import ArgumentError, CorruptionError, MissingFileError

_PROBED_ENDS = 16


@dataclass
class CutRun:
    run: Run
    cuts: Cuts


@dataclass
class _RunSummary(CutRun):
    """What is known of a run once its file is closed. The arrays have a value for each episode."""

    forms: dict[str, shares.ColumnForm]
    is_flagged: Bools
    end_flags: list[str]
    zero_rows: tuple[int, int]
    resets: spare_rows.Resets
    blank_edges: dict[str, Bools]
    """Whether its first or last action or reward is NaN or 0. See `spare_rows.blank_edges`."""
    keys: list[tuple[Any, ...]]
    """The labels of episode, environment and agent, if an episode may go on in another run."""
    counters: tuple[Array, Array] | None
    """On the first and on the last row."""
    edges: tuple[bytes, bytes] | None
    """The run's first observation, and its last next one."""
    lacks_final: Bools
    """Whether the last next observation is null."""
    ends_in_resets: set[bool]
    """Whether the next observations at its end flags are the first of the next episodes."""
    terminals: flags.Terminals | None


class Division:
    """The episodes of a source. Each is a chain of pieces, and most often just one piece.

    With `is_file_an_episode`, the user has said that each file is exactly one episode.
    """

    def __init__(self, runs: Runs, is_file_an_episode: bool) -> None:
        self._runs, self._choices = runs, runs.choices
        self._is_file_an_episode = is_file_an_episode
        self.left_out, self._decisions = runs.left_out, runs.decisions
        with closing(OpenFiles()) as files:
            found = list(self._summaries(files))
        if not found:
            reasons = [f": {why}" for why in self.left_out.values()]
            raise ArgumentError(f"{runs.location} has no steps{''.join(reasons[:1])}")
        self.columns = shares.Columns([x.forms for x in found], self._choices)
        found = [x for x in found if self._fits(x, len(found))]
        self._are_ends_given = self._choices.ends is not None or is_file_an_episode
        if not self._are_ends_given:
            self._ask_about_zeros(found)
        blank_edges = self._remove_resets(found)
        self.runs = [CutRun(x.run, x.cuts) for x in found]
        self.first_pieces = np.cumsum([0, *(len(x.cuts.stops) for x in found)])
        """The number of each run's first piece."""
        self.following = np.full(self.first_pieces[-1], -1)
        """For each piece, the next piece of its episode, or -1."""
        self._link(found)
        self.heads = np.setdiff1d(np.arange(self.first_pieces[-1]), self.following)
        """The first piece of each episode."""
        self.lengths = np.concatenate([x.cuts.lengths for x in found])
        self._tails = np.arange(self.first_pieces[-1])
        for piece in np.flatnonzero(self.following >= 0)[::-1]:
            self.lengths[piece] += self.lengths[self.following[piece]]
            self._tails[piece] = self._tails[self.following[piece]]
        self.lengths = self.lengths[self.heads]
        self.shifts = self._shifts(found, blank_edges)
        self.lacks_final = np.concatenate([x.lacks_final for x in found])
        self.ends_in_resets = set().union(*(x.ends_in_resets for x in found)) == {True}
        self.done_flag = self._done_flag(found)
        """A column that is named as if it marked terminal states, but marks every end."""
        self.ends = self._settle_ends(found)

    @property
    def decisions(self) -> list[str]:
        return list(self._decisions)

    def pieces_of(self, episode: int) -> list[tuple[CutRun, int]]:
        """An episode's pieces, each as a run and a position among that run's cuts."""
        pieces, piece = [], int(self.heads[episode])
        while piece >= 0:
            at = int(self.first_pieces.searchsorted(piece, "right")) - 1
            pieces.append((self.runs[at], piece - int(self.first_pieces[at])))
            piece = int(self.following[piece])
        return pieces

    def _summaries(self, files: OpenFiles) -> Iterator[_RunSummary]:
        locations = self._runs.locations
        for location in locations:
            runs = []
            with self._or_skipped(Run(location), len(locations) == 1):
                runs = self._runs.runs_in(location, files, self._is_file_an_episode)
            is_alone = len(locations) == len(runs) == 1
            for run in runs:
                with self._or_skipped(run, is_alone):
                    if summary := self._examine(run, files, is_alone):
                        yield summary
                    else:
                        self.left_out[str(run)] = "it has no steps"

    @contextmanager
    def _or_skipped(self, run: Run, is_alone: bool) -> Iterator[None]:
        try:
            with read_errors(run.location):
                yield
        except (CorruptionError, MissingFileError) as error:
            if is_alone:
                raise
            if not self._choices.skips:
                advice = f"Pass {keyword('missing', 'skip')} to take the episodes that are whole"
                raise type(error)(f"{error}. {advice}") from None
            self.left_out[str(run)] = str(error)

    def _examine(self, run: Run, files: OpenFiles, is_alone: bool) -> _RunSummary | None:
        choices = replace(self._choices, ends=()) if self._is_file_an_episode else self._choices
        if not (bundle := self._runs.bundle(run, files)).columns:
            return None
        if not (steps := Steps(bundle, run)).count:
            return None
        is_row = run.axis == 0
        is_padded = is_row and not self._runs.has_lists(run, files)
        window = spare_rows.stated_window(steps, choices.ends != ()) if is_padded else None
        zeros = (0, 0)
        if window is None and (is_padded or is_alone or readings.ZEROS in (choices.ends or ())):
            zeros = spare_rows.zero_rows(steps)
            if readings.ZEROS in (choices.ends or ()):
                window = zeros[0] * is_padded, steps.count - zeros[1], "where rows have only zeros"
            elif is_alone and not is_padded and zeros[1] > 1 and choices.ends is None:
                raise hints.Hints(steps).unclear("ends in rows of zeros", _PADDING)
        if window and window[1] - window[0] < steps.count:
            self._decisions[f"Padding is left out, {window[2]}."] = None
            run = run._replace(window=window[:2])
            if not (steps := Steps(self._runs.bundle(run, files), run)).count:
                return None
        is_named = run.is_named_an_episode and (run.group is not None or not is_alone)
        cuts = Cutter(steps, choices, is_alone and not is_row, is_named).cuts()
        self._decisions |= dict.fromkeys(cuts.decisions)
        first_rows, last_rows = (
            cuts.rows_at(cuts.stops - cuts.lengths),
            cuts.rows_at(cuts.stops - 1),
        )
        labels = [cuts.labels, steps.label("environment"), steps.label("agent")]
        keys = [steps.values(name)[first_rows].tolist() for name in labels if name and cuts.labels]
        counter = steps.values(steps.counter) if steps.counter else None
        if is_alone and cuts.labels and steps.counter in ("step", "_step"):
            positions = np.arange(steps.count) - (cuts.stops - cuts.lengths).repeat(cuts.lengths)
            if np.array_equal(
                steps.values(steps.counter)[cuts.rows_at(np.arange(steps.count))], positions
            ):
                cuts.redundant.append(steps.counter)  # As in our own tables.
        edges, lacks_final = None, np.zeros(len(last_rows), bool)
        if steps.obs_and_next:
            first, later = (
                steps.obs_and_next[0].cells(first_rows[:1]),
                steps.obs_and_next[1].cells(last_rows),
            )
            edges = first.tobytes(), later[-1:].tobytes()
            lacks_final = ~flat.any_in_row(later == later)
        resets = spare_rows.resets_in(steps, cuts)
        return _RunSummary(
            run,
            cuts,
            shares.forms_of(steps, cuts, self._choices),
            steps.is_flagged[last_rows],
            steps.end_flags,
            zeros if is_padded else (0, 0),
            resets,
            spare_rows.blank_edges(steps, cuts),
            [] if is_alone else list(zip(*keys, strict=True)),
            None if counter is None else (counter[first_rows], counter[last_rows]),
            edges,
            lacks_final,
            _ends_in_resets(steps, cuts, resets.positions[:_PROBED_ENDS]),
            flags.terminals_in(steps),
        )

    def _fits(self, summary: _RunSummary, runs: int) -> bool:
        with self._or_skipped(summary.run, runs == 1):
            self.columns.admit(summary.forms, summary.run)
            return True
        return False

    def _ask_about_zeros(self, found: list[_RunSummary]) -> None:
        before, after = np.array([x.zero_rows for x in found]).T
        if after.any() or before.max() > max(before.min(), 1):
            kept = ends_at(found[0].end_flags, "they are steps")
            raise Unclear(f"{self._runs.location} has rows of only zeros", [_PADDING, kept])

    def _remove_resets(self, found: list[_RunSummary]) -> dict[str, Bools]:
        """Drops autoreset rows from all runs or none. If none, returns their `blank_edges`."""
        resets = [x.resets for x in found if len(x.resets.positions)]
        are_possible = bool(resets) and all(x.are_possible for x in resets)
        is_shown = are_possible and sum(len(x.positions) for x in resets if x.are_shown) > 1
        is_shown = is_shown and all(x.are_shown or len(x.positions) < 3 for x in resets)
        if not is_shown and readings.AUTORESET not in (self._choices.ends or ()):
            if (
                are_possible
                and any(x.are_hinted or x.are_shown for x in resets)
                and not self._are_ends_given
            ):
                raise Unclear(
                    f"the rows after the ends in {self._runs.location} may be resets and no steps",
                    [hints.reset_rows(), ends_at(found[0].end_flags, "they are steps")],
                )
            names = set.intersection(*(set(x.blank_edges) for x in found))
            return {name: np.concatenate([x.blank_edges[name] for x in found]) for name in names}
        for x in found:
            x.cuts = spare_rows.without_resets(x.cuts, x.resets.positions)
            x.keys, x.edges, x.is_flagged = [], None, x.cuts.complete
            x.ends_in_resets = set()
        # In a store, either all episodes have final values or none has.
        if any(np.min(np.asarray(x.cuts.final_rows)) < 0 for x in found):
            for x in found:
                x.cuts.final_rows = np.full(len(x.cuts.stops), -1)
        why = "Gymnasium's vector environments spend it on the reset"
        self._decisions[f"The row after each end is no step: {why}."] = None
        return {}

    def _link(self, found: list[_RunSummary]) -> None:
        """Joins the pieces of an episode that was logged in several files, groups or lines."""
        if self._are_ends_given or found[0].run.axis == 1:
            return
        unfinished: dict[tuple[Any, ...], tuple[int, Any]] = {}
        for first, x in zip(self.first_pieces, found, strict=False):
            if x.counters is None:
                continue
            for position, key in enumerate(x.keys):
                piece, last = unfinished.pop(key, (-1, None))
                if 0 <= piece < first and x.counters[0][position] == last + 1:
                    self.following[piece] = first + position
                if not x.is_flagged[position]:
                    unfinished[key] = first + position, x.counters[1][position]
        for first, (x, y) in zip(self.first_pieces[1:], pairwise(found), strict=False):
            if x.is_flagged[-1] or (x.counters and x.keys) or x.keys[-1:] != y.keys[:1]:
                continue
            hold_several = len(x.cuts.stops) + len(y.cuts.stops) > 2
            if x.edges and y.edges:
                goes_on = x.edges[1] == y.edges[0] and (hold_several or bool(x.keys))
            else:
                goes_on = bool(x.keys) and (hold_several or bool(x.end_flags and y.is_flagged[0]))
            if goes_on and (x.keys or (x.cuts.order is None and y.cuts.order is None)):
                self.following[first - 1] = first
        if (self.following >= 0).any():
            self._decisions[f"An episode may go on in a later {found[0].run.unit}."] = None

    def _shifts(self, found: list[_RunSummary], blank_edges: dict[str, Bools]) -> spare_rows.Shifts:
        """Finds a row without an action in each episode, and takes it off the `lengths`."""
        names, has_steps = self.columns.names, self.lengths > 1
        blank_edges = {
            name: marked[(self._tails[self.heads] if "last" in name else self.heads)[has_steps]]
            for name, marked in blank_edges.items()
        }
        shifts: spare_rows.Shifts
        if readings.LATE_ACTION in self._choices.rename.values():
            shifts = dict.fromkeys(("action", "reward"), spare_rows.BUT_FIRST)
        elif self.columns.has_finals or not has_steps.any():
            return {}
        elif spellings.all_named("action", shares.optional_among(names, self._choices)[0]):
            return {}  # The user has said that a step may lack its action.
        elif not (shifts := spare_rows.shifts(blank_edges, "step_type" in names)):
            if not self._are_ends_given and self._may_be_late(blank_edges):
                [action, *_] = spellings.all_named("action", names)
                late = {"rename": {action: readings.LATE_ACTION}}
                raise Unclear(
                    f"the first action of the episodes in {self._runs.location} may be a dummy",
                    [
                        Reading(late, "each action and reward led to the observation beside it"),
                        ends_at(found[0].cuts.columns, "each action was taken there"),
                    ],
                )
            return {}
        edge = "first" if shifts["action"] == spare_rows.BUT_FIRST else "last"
        moved = [role for role, rows in shifts.items() if rows == spare_rows.BUT_FIRST]
        note = f" Each {' and '.join(moved)} moves back a row." if moved else ""
        note += " The last observation becomes the final one."
        self._decisions[f"The {edge} row of each episode has no action.{note}"] = None
        if lone := int((~has_steps).sum()):
            self.left_out[format_count(lone, "episode")] = "they have an observation, but no step"
        self.heads, self.lengths = self.heads[has_steps], self.lengths[has_steps] - 1
        return shifts

    def _may_be_late(self, blank_edges: dict[str, Bools]) -> bool:
        if "first action zero" not in blank_edges:
            return False
        is_blank = blank_edges["first action zero"] & blank_edges.get("first reward zero", True)
        if blank_edges["first action nan"].mean() > 0.5:
            return True
        [action, *_] = spellings.all_named("action", self.columns.names)
        is_float = self.columns.dtypes[action].kind == "f"
        is_like_dreamer = bool(self.columns.names & {"discount", "is_first", "step_type"})
        moves_at_once = (
            is_float
            and "first reward zero" in blank_edges
            and not blank_edges["second action zero"].any()
        )
        if is_float and is_like_dreamer:
            return bool(is_blank.mean() > 0.5)
        return bool(is_blank.all()) and (is_like_dreamer or moves_at_once)

    def _done_flag(self, found: list[_RunSummary]) -> str | None:
        if not (runs := [x.terminals for x in found if x.terminals]):
            return None
        are_flagged = np.concatenate([x.is_flagged for x in found])[self._tails[self.heads]].all()
        if not (why := flags.why_not_terminal(runs, self.lengths if are_flagged else None)):
            return None
        self._decisions[f"{runs[0].name!r} is stored as 'done', since {why}."] = None
        return runs[0].name

    def _settle_ends(self, found: list[_RunSummary]) -> str:
        """Returns the plan's `ends`. If flags cut some runs, marks unflagged ones incomplete."""
        used = {x.cuts.reason: set(x.cuts.columns) for x in found if x.cuts.reason}
        reasons = [why for why in used if not any(used[why] < x for x in used.values())][:3]
        if not self._are_ends_given and any(x.cuts.is_by_flags for x in found):
            for x in found:
                x.cuts.complete = x.cuts.complete if x.cuts.reason else x.is_flagged
        if len(found) > 1 or found[0].run.group:
            reasons.append(f"with each {found[0].run.unit}")
        return " or ".join(reasons) or "with the source"


_PADDING = ends_at([readings.ZEROS], "the rows of zeros are padding")


def _ends_in_resets(steps: Steps, cuts: Cuts, starts: Ints) -> set[bool]:
    """Whether each episode that starts there does so with the next observation of the last."""
    if not len(starts) or not (
        pair := steps.obs_and_next or ordering.observation_pair(steps.columns)
    ):
        return set()
    first_rows, last_rows = cuts.rows_at(starts).tolist(), cuts.rows_at(starts - 1).tolist()
    return {
        np.array_equal(pair[0].read(first, first + 1), pair[1].read(last, last + 1))
        for first, last in zip(first_rows, last_rows, strict=True)
    }
