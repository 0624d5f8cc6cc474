"""Decides what a source's second copy of a column, such as `next_obs`, stands for.

The evidence is exact, and comes from every step: a next value either equals the following row or
does not. Where one differs among many that are equal, the environment was reset.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._columns.values import StoredValues
from trajstore._convert.convention import find_resets, with_presence
from trajstore._convert.reader import Leaf
from trajstore._display import format_names, keyword, python_or_shell
from trajstore.errors import ArgumentError


class NextValues:
    """The result of comparing each next value of a source with the following row.

    Args:
        may_cut: False if the user has said that nothing ends an episode.
    """

    def __init__(self, may_cut: bool) -> None:
        self._may_cut = may_cut
        self._sources: dict[str, str] = {}
        self._compared: Counter[str] = Counter()
        self._differing: defaultdict[str, dict[int, list[int]]] = defaultdict(dict)
        """By column and episode, the steps whose next value is not the following row."""
        self.kept_apart: set[str] = set()
        """The columns whose next values are something else, and so are stored under `next/`."""
        self._has_last: set[str] = set()
        self.without_final: set[str] = set()
        """The columns whose next value is absent at the end of every episode."""
        self.cuts: dict[int, int] = {}
        """How many times each episode that holds a reset is cut."""
        self.decisions: list[str] = []

    def add(self, number: int, leaves: Mapping[str, Leaf]) -> None:
        """Compare the next values of an episode with its rows."""
        for name, leaf in leaves.items():
            if leaf.load_next is None:
                continue
            following = leaf.load_next()
            differs = find_resets(leaf.load(), following)
            self._sources[name] = leaf.next_name
            self._compared[name] += len(differs)
            if differs.any():
                self._differing[name][number] = np.flatnonzero(differs).tolist()
            if not _is_absent(name, following[-1:]):
                self._has_last.add(name)

    def decide(self) -> None:
        """Fill in the results, once every episode has been added."""
        resets: defaultdict[int, set[int]] = defaultdict(set)
        for name, by_episode in self._differing.items():
            count = sum(map(len, by_episode.values()))
            if count == self._compared[name] or not self._may_cut:
                self.kept_apart.add(name)
                continue
            # Resets lie apart, since few episodes have only one step.
            in_a_row = sum(int((np.diff(steps) == 1).sum()) for steps in by_episode.values())
            if 2 * in_a_row >= count or 2 * count > self._compared[name]:
                raise self._unclear(name, count)
            for number, steps in by_episode.items():
                resets[number].update(steps)
        self.cuts = {number: len(resets[number]) for number in sorted(resets)}
        self.without_final = self._sources.keys() - self._has_last - self._differing.keys()
        if self.without_final and not resets:
            self.decisions.append(
                f"Each last next value of {format_names(sorted(self.without_final), 5)} is null or "
                "NaN, so there are no final values."
            )
        else:
            self.without_final = set()
        if self.kept_apart:
            self.decisions.append(
                f"The next values of {format_names(sorted(self.kept_apart), 5)} are not the "
                "following rows, so they are kept under 'next/'."
            )
        if resets:
            cutting = [name for name in self._differing if name not in self.kept_apart]
            first = min(resets)
            self.decisions.append(
                f"The next values of {format_names(cutting, 5)} are the following rows, except at "
                f"{sum(self.cuts.values()):,} steps. Those are resets, so the source's episodes "
                f"{format_names(self.cuts, 5)} are cut there, first after step "
                f"{min(resets[first])}. A part that ends at a cut is incomplete."
            )

    def _unclear(self, name: str, count: int) -> ArgumentError:
        source = self._sources[name]
        advice = f"{keyword('exclude', source or f'next/{name}')} leaves them out"
        if source:
            rename = python_or_shell(
                f"rename={{{source!r}: 'after'}}", keyword("rename", f"{source}=after")
            )
            advice += f", and {rename} keeps them as a column"
        return ArgumentError(
            f"the next values of {name!r} differ from the following row at {count:,} of "
            f"{self._compared[name]:,} steps, which is too many or too close together for resets. "
            f"{advice}"
        )


def _is_absent(name: str, row: Any) -> bool:
    """Whether one row is null, or has only NaN, which is how a null among numbers is read."""
    if not with_presence(row)[1].all():
        return True
    if isinstance(row, StoredValues):
        return row.column.kind == "json" and row.load(name) == [None]
    if isinstance(row, np.ndarray):
        return row.dtype.kind == "f" and row.size > 0 and bool(np.isnan(row).all())
    return all(cell is None for cell in row)
