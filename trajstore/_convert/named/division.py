"""Cuts all the runs of a source into episodes, and numbers those."""

import logging
import re

import numpy as np

from trajstore._convert.named import autoreset, boundaries, doubts, folders, groups, runs, spellings
from trajstore._convert.named.boundaries import Cuts
from trajstore._convert.named.layout import RunLocation, SourceLayout
from trajstore._convert.named.steps import RunSteps
from trajstore._convert.reader import OpenFiles, read_errors
from trajstore._display import format_names
from trajstore.errors import ArgumentError, CorruptionError, MissingFileError

_PROBED_RUNS = 32
_NO_CUTS = Cuts(np.zeros(0, np.int64), np.zeros(0, bool), None, "")

logger = logging.getLogger("trajstore")


class Division:
    def __init__(self, layout: SourceLayout, files: OpenFiles) -> None:
        self._layout = layout
        self._cuts: list[Cuts] | None = None
        """For each run. None if each is one episode."""
        self._checks_each = False
        """Whether a run is only presumed to be one episode, until it is read."""
        self._has_warned = False
        self.ends = f"with each {layout.runs[0].unit}"

        choices = layout.choices
        is_only_layout = choices.episode_by in (None, groups.AS_EPISODES, *runs.AXES)
        is_asked = choices.ends is not None or not is_only_layout
        if is_asked or not self._is_each_an_episode(files):
            self._cut_all(files, is_asked)
        counts = [1] * len(layout.runs)
        if self._cuts is not None:
            counts = [len(cuts.stops) for cuts in self._cuts]
        self.firsts = np.cumsum([0, *counts])
        """The number of each run's first episode, and last the number of episodes."""

    def run_of(self, episode: int) -> int:
        return int(self.firsts.searchsorted(episode, "right")) - 1

    def cuts_of(self, at: int, files: OpenFiles) -> Cuts:
        if self._cuts is not None:
            return self._cuts[at]
        steps = self._layout.steps(self._layout.runs[at], files)
        if self._checks_each and at >= _PROBED_RUNS:
            self._report(folders.doubt(steps, self._layout.choices), is_first=False)
        return Cuts(np.array([steps.count]), np.ones(1, bool), None, "")

    def _report(self, doubt: doubts.Doubt | None, is_first: bool) -> None:
        """In some of many files a column looks like a label by chance, but hardly in the first."""
        if doubt is None:
            return
        if doubt.is_confirmed or is_first:
            raise ArgumentError(doubt.message)
        if not self._has_warned:
            logger.warning("%s.", doubt.message)
            self._has_warned = True

    def _is_each_an_episode(self, files: OpenFiles) -> bool:
        layout, first = self._layout, self._layout.runs[0]
        if layout.is_file_an_episode:
            return True
        if first.lane:
            return runs.anchor(layout.bundle(RunLocation(first.location), files)).inner is not None
        if first.group and re.search("[0-9]", first.group):
            return True
        if len(layout.runs) == 1 and not first.group:
            return False
        self._checks_each = not self._some_hold_several(files)
        return self._checks_each

    def _some_hold_several(self, files: OpenFiles) -> bool:
        """Reading each of many files twice would take long, so this asks only the first ones."""
        probed = self._layout.runs[:_PROBED_RUNS]
        divided, found_doubts = 0, []
        for run in probed:
            try:
                with read_errors(run.location):
                    steps = self._layout.steps(run, files)
                    cuts = self._cut(steps)
                    if folders.is_divided(cuts) and folders.is_confirmed(steps, cuts):
                        return True
                    divided += folders.is_divided(cuts)
                    if steps.count:
                        found_doubts.append(folders.doubt(steps, self._layout.choices))
            except (CorruptionError, MissingFileError):
                continue  # It is reported in its turn.
        if 2 * divided >= len(probed):
            return True
        for at, doubt in enumerate(found_doubts):
            self._report(doubt, is_first=at == 0)
        return False

    def _cut(self, steps: RunSteps) -> Cuts:
        return boundaries.cut(steps, self._layout.choices) if steps.count else _NO_CUTS

    def _cut_all(self, files: OpenFiles, is_asked: bool) -> None:
        layout = self._layout
        is_alone = len(layout.runs) == 1
        all_cuts, suspects = [], []
        for run in layout.runs:
            with read_errors(run.location):
                steps = layout.steps(run, files)
                cuts = self._cut(steps)
                if not is_asked and steps.count:
                    doubts.check(steps, cuts, is_alone)
                if cuts.ignored and not self._has_warned:
                    self._has_warned = True
                    _tell_of_ignored(steps, cuts)
                if is_alone and cuts.labels and _counts_steps(steps, cuts):
                    cuts.spent.append(str(steps.counter))
                all_cuts.append(cuts)
                suspects.append(autoreset.suspects(steps, cuts))
        self._cuts = autoreset.without_reset_rows(all_cuts, suspects, layout.location)

        reasons = [cuts.reason for cuts in all_cuts if cuts.reason]
        if reasons:
            self.ends = reasons[0] if is_alone else f"{reasons[0]} or {self.ends}"
        is_uncut = not reasons and all(len(cuts.stops) <= 1 for cuts in all_cuts)
        if is_uncut and (layout.runs[0].lane or (is_alone and not layout.is_hdf5)):
            for cuts in self._cuts:
                cuts.complete[:] = True


def _tell_of_ignored(steps: RunSteps, cuts: Cuts) -> None:
    logger.warning(
        "In %s, %s cuts nothing, since no other flag and no jump of the observations agrees with "
        "it. Pass %s if it marks ends too.",
        steps.source,
        format_names(cuts.ignored),
        boundaries.ends_at(steps.flags(*spellings.END_FLAGS)),
    )


def _counts_steps(steps: RunSteps, cuts: Cuts) -> bool:
    """Whether the counter only gives each step's position, as in our own tables."""
    if steps.counter not in ("step", "_step"):
        return False
    numbers = steps.values(steps.counter)[cuts.rows]
    starts = cuts.stops - cuts.lengths
    return np.array_equal(numbers, np.arange(steps.count) - starts.repeat(cuts.lengths))
