"""Classifies each column by its number of rows, and checks that all runs have the same columns.

A column's `Share` is what one episode gets of it: a row for each step, those rows and a final
value, or an attribute.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from trajstore._columns.schema import is_under
from trajstore._convert import convention
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import MAX_ATTRIBUTE_SIZE, LazyRows
from trajstore._convert.named.cuts import Cuts
from trajstore._convert.named.evidence import Steps
from trajstore._convert.reader import Choices
from trajstore._display import keyword
from trajstore.errors import CorruptionError


class Share(Enum):
    STEPS = auto()
    WITH_FINAL = auto()
    """A row more for each episode."""
    ATTRIBUTE = auto()
    UNFIT = auto()


class ColumnForm(NamedTuple):
    share: Share
    row_shape: tuple[int, ...] | None
    """None for a table's lists, which may vary."""
    dtype: np.dtype[Any]
    size: str
    """Its rows beside the run's steps, in words."""


def forms_of(steps: Steps, cuts: Cuts, choices: Choices) -> dict[str, ColumnForm]:
    forms, may_lack = {}, set().union(*optional_among(steps.run.columns, choices))
    for name, rows in steps.run.columns.items():
        gaps = rows.gaps() if name in may_lack else None
        if (cells := gaps.present if gaps else rows) is None:
            continue  # A column without a value is one that the run lacks.
        share = (
            Share.ATTRIBUTE if name in cuts.redundant else share_of(name, rows, steps.count, cuts)
        )
        size = f"{len(rows):,} rows, but there are {steps.count:,} steps"
        forms[name] = ColumnForm(share, None if cells.inner else cells.shape[1:], cells.dtype, size)
    return forms


def optional_among(names: Collection[str], choices: Choices) -> tuple[set[str], set[str]]:
    """The columns that `optional` names, and the columns of their next values."""
    if not choices.optional:
        return set(), set()
    spelled = store_names(list(names))
    standard = convention.standard_names(spelled.values())
    optional = {x for x in names if _is_among([standard[spelled[x]]], choices.optional)}
    twins = spellings.next_paths(list(names)).items()
    return optional, {
        twin + x.removeprefix(path) for x in optional for path, twin in twins if x.startswith(path)
    }


def share_of(name: str, rows: LazyRows, count: int, cuts: Cuts) -> Share:
    """Classify a column of a run that has `count` steps."""
    extra, episodes = len(rows) - count, len(cuts.stops)
    is_start_flag = spellings.all_named("first", [name])
    if extra == episodes and cuts.order is None and not is_start_flag:
        return Share.WITH_FINAL
    # With one row more in all, that after an end is a reset, and no final value.
    is_in_order = cuts.order is None or cuts.final_rows is not None
    if extra == 0 or (extra == 1 and (is_in_order or is_start_flag)) or rows.is_pickle:
        return Share.STEPS
    size = math.prod(rows.shape[1:] if len(rows) == episodes else rows.shape)
    has_lost_rows = len(rows) not in (0, 1, episodes) and 2 * len(rows) >= count and not rows.inner
    is_main = any(spellings.first_under(role, [name]) for role in ("observation", "action"))
    return Share.UNFIT if has_lost_rows or is_main or size > MAX_ATTRIBUTE_SIZE else Share.ATTRIBUTE


def store_names(names: list[str]) -> dict[str, str]:
    """The store's name for each column."""
    roots = {name.partition("/")[0] for name in names}
    renamed = {}
    for role in spellings.RENAMED:
        if role not in roots and (found := spellings.all_named(role, roots)):
            renamed[found[0]] = role
    return convention.apply_renames(names, renamed, None)


class Columns:
    """The columns that most of a source's runs have. A run may lack only optional ones."""

    def __init__(self, all_forms: list[dict[str, ColumnForm]], choices: Choices) -> None:
        self._choices = choices
        seen: dict[str, Counter[Any]] = {}
        for forms in all_forms:
            for name, form in forms.items():
                seen.setdefault(name, Counter())[_kind(form)] += 1
        spelled = store_names(list(seen))
        standard = convention.standard_names(spelled.values())
        self._stored = {name: standard[spelled[name]] for name in seen}
        self._may_lack = set().union(*optional_among(seen, choices))
        usual = {name for name, x in seen.items() if 2 * x.total() >= len(all_forms)}
        common = {name: x for name, x in seen.items() if name in usual or name in self._may_lack}
        self._kinds = {name: kinds.most_common(1)[0][0] for name, kinds in common.items()}
        # A list of one length in every run, such as a goal, may be as long as some by chance.
        self.attributes = {
            name
            for name, kinds in seen.items()
            if not spellings.all_of(("reward", *spellings.END_FLAGS), [name]) or len(kinds) == 1
            if self._is_attribute(name, kinds, all_forms)
        }
        self.names = self._kinds.keys() - self.attributes
        self.dtypes: dict[str, np.dtype[Any]] = {}
        """For each column of steps, a dtype that holds the numbers of all runs."""
        self._is_wanted = {name: self._wants(name, self._stored[name]) for name in seen}
        shares = [self._kinds[name][0] for name in self.names]
        self.has_finals = Share.WITH_FINAL in shares or bool(spellings.next_paths(self.names))

    @staticmethod
    def _is_attribute(
        name: str, kinds: Counter[Any], all_forms: list[dict[str, ColumnForm]]
    ) -> bool:
        described = sum(count for kind, count in kinds.items() if kind[0] is Share.ATTRIBUTE)
        if 2 * described > kinds.total():
            return True
        if len(kinds) == 1:
            return False
        rows = {forms[name].size.partition(" ")[0] for forms in all_forms if name in forms}
        return len(rows) == 1 and not spellings.first_under("observation", [name])

    def _wants(self, *names: str) -> bool:
        is_chosen = not self._choices.columns or _is_among(names, self._choices.columns)
        return is_chosen and not _is_among(names, self._choices.exclude)

    def admit(self, forms: dict[str, ColumnForm], run: object) -> None:
        """Raises unless a run has the usual columns, among those that the import takes."""
        own = {name for name, form in forms.items() if form.share is not Share.ATTRIBUTE}
        for name in sorted((own | self.names) - self.attributes):
            form, usual = forms.get(name), self._kinds.get(name)
            if not self._is_wanted[name] or (form is None and name in self._may_lack):
                continue
            advice = f"{keyword('exclude', name)} leaves it out"
            if form is None or usual is None:
                fault = "is missing" if form is None else "is there, unlike in the other episodes"
                advice += f", and {keyword('optional', self._stored[name])} keeps it where it is"
            elif {form.share, usual[0]} == {Share.STEPS, Share.WITH_FINAL}:
                has = "has a" if form.share is Share.WITH_FINAL else "lacks the"
                fault = f"{has} row for the final value, unlike in the other episodes"
            elif form.share is Share.UNFIT or form.share is not usual[0]:
                fault = f"has {form.size}"
            elif _kind(form) != usual:
                fault = "holds values of another shape or kind than in the other episodes"
            else:
                continue
            raise CorruptionError(f"{name!r} in {run} {fault}. {advice}")
        for name in own & self.names:
            dtype = forms[name].dtype
            known = self.dtypes.setdefault(name, dtype)
            if known != dtype and {known.kind, dtype.kind} <= set("biuf"):
                self.dtypes[name] = np.result_type(known, dtype)


def _is_among(names: Sequence[str], paths: tuple[str, ...]) -> bool:
    spelled = [form for path in paths for form in (path, path.replace(".", "/"))]
    return any(is_under(name, path) for name in names for path in spelled)


def _kind(form: ColumnForm) -> tuple[Share, tuple[int, ...] | None, bool]:
    """What the runs must agree in."""
    return form.share, form.row_shape, form.dtype.kind in "biuf" and form.row_shape is not None
