"""Which episodes an address asks for, and in what order."""

import operator
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from trajstore._display import format_names
from trajstore.errors import ArgumentError

_MAX_SEARCH_LENGTH = 1000
_COMPUTED = ["length", "complete", "total_reward"]
_TERM = re.compile(
    r"""
    (?: ("[^"]+" | [^\s<>=!"]+) \s* (<=|>=|!=|==|<|>|=) \s* )?  # Perhaps a label and a sign,
    (?: "([^"]*)"? | (\S+) )                                    # then quoted text or a word.
    """,
    re.VERBOSE,
)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Query:
    search: str = ""
    flag: str = ""
    sort: str | None = None
    """A column's label. None sorts by id."""
    order: str = "rising"
    page: int = 1

    @classmethod
    def parse(cls, args: Any) -> Self:
        return cls(
            search=args.get("search", "")[:_MAX_SEARCH_LENGTH],
            flag=args.get("flag", ""),
            sort=args.get("sort"),
            order=args.get("order", "rising"),
            page=max(1, args.get("page", 1, type=int)),
        )

    def args(self, **changes: Any) -> dict[str, Any]:
        """For an address. Defaults are left out."""
        values, defaults = asdict(replace(self, **changes)), asdict(Query())
        return {name: value for name, value in values.items() if value != defaults[name]}


class Searcher:
    def __init__(self, table: pd.DataFrame) -> None:
        """`table` has a row an episode, by id."""
        self.table = table

    def chosen(self, query: Query, flags: pd.DataFrame) -> pd.DataFrame:
        is_kept = np.ones(len(self.table), bool)
        if query.flag in flags:
            is_kept &= flags[query.flag].to_numpy(bool)
        for label, sign, quoted, word in _TERM.findall(query.search):
            text = (quoted or word).lower()
            if label:
                matches = self._compared(label.strip('"'), sign, text)
            else:
                matches = self._texts.str.contains(text, regex=False)
            is_kept &= matches.to_numpy(bool)
        table, is_rising = self.table[is_kept], query.order == "rising"
        if query.sort in table:
            return table.sort_values(query.sort, ascending=is_rising, kind="stable", key=_sortable)
        return table if is_rising else table[::-1]

    @cached_property
    def _texts(self) -> pd.Series:
        """Each episode's id and attributes, in lower case."""
        texts = self.table.index.to_series().astype(str)
        for label in self.table.columns.difference(_COMPUTED):
            texts += "\n" + _lower(self.table[label])
        return texts

    def _compared(self, label: str, sign: str, text: str) -> pd.Series:
        if label in self.table:
            column = self.table[label]
        elif label in ("episode", "id"):
            column = self.table.index.to_series()
        elif label == "verdict" or not text:  # No episode has it yet.
            column = pd.Series(None, self.table.index, dtype=object)
        else:
            raise ArgumentError(
                f"There is no {label!r}. There are {format_names(['id', *self.table])}."
            )
        number = pd.to_numeric(text, errors="coerce")
        if sign in _ORDERINGS:
            if pd.isna(number):
                raise ArgumentError(f"{sign} needs a number, not {text!r}.")
            numbers = pd.to_numeric(column, errors="coerce")
            return _ORDERINGS[sign](numbers, number).fillna(False)
        is_equal = _lower(column) == text
        if column.dtype.kind in "iuf":
            is_equal |= (column == number).fillna(False)
        return ~is_equal if sign == "!=" else is_equal


def _lower(column: pd.Series) -> pd.Series:
    """A gap becomes empty text."""
    texts = [str(value).lower() for value in column.tolist()]
    return pd.Series(texts, column.index, dtype=str).where(column.notna(), "")


def _sortable(column: pd.Series) -> pd.Series:
    """Values of mixed types go by their text."""
    return _lower(column).where(column.notna()) if column.dtype.kind == "O" else column
