"""The viewer's search: its syntax, and how it filters and sorts the table of episodes."""

import json
import math
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from trajstore._display import format_float, format_names
from trajstore._read import quality
from trajstore._read.episode_table import COMPUTED_COLUMNS
from trajstore.errors import ArgumentError, CorruptionError

_MAX_SEARCH_LENGTH = 1000
_TERM = re.compile(
    r"""
    (?: (?P<label> "[^"]+" | [^\s<>=≤≥≠!:"(]+ ) \s* (?P<sign> <=|>=|!=|==|[<>=≤≥≠:] ) \s* )?
    (?: "(?P<quoted> [^"]* )" | (?! ['\u2018\u201c] ) (?P<word> [^\s<>=≤≥≠!"()&|]+ ) )
    (?: \s+ | $ )
    """,
    re.VERBOSE,
)
_PATH = re.compile(
    r"""
    ([~.]*|\w+:) [/\\]                       # It begins at a root,
    | (?=.*[/\\]) .* \.[a-z]\w{0,7} $        # or has a folder and a suffix,
    | (?=.*[\d_]) ([^\s/\\]+[/\\]){2} \S* $  # or has two folders, and a digit or an underscore.
    """,
    re.VERBOSE,
)
_SIGNS = {"≤": "<=", "≥": ">=", "≠": "!="}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True)
class Query:
    """The search, flag filter, order and page that a URL's query string asks for."""

    search: str = ""
    flag: str = ""
    sort: str | None = None
    """A column's label. None sorts by id."""
    order: str = "rising"
    page: int = 1

    @classmethod
    def parse(cls, args: Any) -> Self:
        return cls(
            search=args.get("search", ""),
            flag=args.get("flag", ""),
            sort=args.get("sort"),
            order=args.get("order", "rising"),
            page=max(1, args.get("page", 1, type=int)),
        )

    def args(self, **changes: Any) -> dict[str, Any]:
        """The URL parameters of this query with `changes` applied. Defaults are left out."""
        values, defaults = asdict(replace(self, **changes)), asdict(Query())
        return {name: value for name, value in values.items() if value != defaults[name]}


class _Term(NamedTuple):
    label: str | None
    sign: str | None
    text: str


def _parse_terms(search: str) -> Iterator[_Term]:
    if len(search) > _MAX_SEARCH_LENGTH:
        raise ArgumentError(f"A search has at most {_MAX_SEARCH_LENGTH:,} characters.")
    rest = search.strip()
    while rest:
        match = _TERM.match(rest)
        if match is None:
            raise ArgumentError(
                f"The search cannot be read from {rest!r} on. A term is a word, "
                '"text in double quotes", name:word, or a comparison such as length>100.'
            )
        rest = rest[match.end() :]
        label, text = match["label"], (match["word"] or match["quoted"]).lower()
        is_bare = not label and match["word"]
        if is_bare and text in ("or", "not"):
            raise ArgumentError(
                f"A search has no {text!r}: all terms must match. To find the word, quote it."
            )
        if is_bare and text.startswith("-"):
            raise ArgumentError(
                f"A minus sign excludes nothing: use name!=value. To find {text!r}, quote it."
            )
        if not (is_bare and text == "and"):
            yield _Term(label and label.strip('"'), _SIGNS.get(match["sign"], match["sign"]), text)


class Searcher:
    """Filters and sorts a table that has a row for each episode, indexed by id.

    `read_tasks` gives the column `task` with all of each episode's tasks. It is slow, so it is
    called only for a search that looks at tasks.
    """

    def __init__(self, table: pd.DataFrame, read_tasks: Callable[[], pd.Series] | None) -> None:
        self.table, self._read_tasks = table, read_tasks

    def search(self, query: Query, flags: pd.DataFrame) -> pd.DataFrame:
        """The matching rows, with the measures that `flags` has. Raises if `query` is wrong."""
        terms = list(_parse_terms(query.search))
        needs_tasks = any(not term.label or term.label.lower() == "task" for term in terms)
        table = self._with_all_tasks if needs_tasks else self.table
        table = table.assign(**{name: flags[name] for name in quality.NAMES})
        is_kept = np.ones(len(table), bool)
        if query.flag:
            if query.flag not in flags.select_dtypes(bool):
                raise ArgumentError(f"There is no flag {query.flag!r}.")
            is_kept &= flags[query.flag].to_numpy(bool)
        for term, following in pairwise(terms):
            _check_is_whole(table, term, following)
        for label, sign, text in terms:
            if label and sign:
                matches = _compare(_column(table, label), sign, text)
            else:
                matches = self._texts.str.contains(text, regex=False)
                matches |= table.index.astype(str) == text
            is_kept &= matches.to_numpy(bool)
        table, is_rising = table[is_kept], query.order == "rising"
        if query.sort in table:
            return table.sort_values(query.sort, ascending=is_rising, kind="stable", key=_sort_key)
        return table if is_rising else table[::-1]

    @cached_property
    def _with_all_tasks(self) -> pd.DataFrame:
        if self._read_tasks:
            with suppress(CorruptionError):  # The episode's page names the damage.
                return self.table.assign(task=self._read_tasks())
        return self.table

    @cached_property
    def _texts(self) -> pd.Series:
        """Each episode's tasks and attributes, in lower case.

        Paths are left out, since a folder is often named after a scene or another task.
        """
        texts = pd.Series("", self.table.index, dtype=str)
        for label in self.table.columns.difference(list(COMPUTED_COLUMNS)):
            values = _lower(self._with_all_tasks[label])
            if label != "task" and self.table[label].dtype.kind == "O":
                paths = [value for value in values.unique() if _PATH.match(value)]
                values = values.mask(values.isin(paths), "")
            texts += "\n" + values
        return texts


def _check_is_whole(table: pd.DataFrame, term: _Term, following: _Term) -> None:
    """Raise if the word after a comparison looks like more of its value, as in task=pick up."""
    if term.label and term.sign in ("=", "==", "!=") and not following.label:
        beginning = f"{term.text} {following.text}"
        if _lower(_column(table, term.label)).str.startswith(beginning).any():
            raise ArgumentError(
                f'Put a value of several words in quotes: {term.label}{term.sign}"{beginning} …"'
            )


def _column(table: pd.DataFrame, label: str) -> pd.Series:
    if label in table:
        return table[label]
    label = label.lower()
    if label != "episode" and (alike := [name for name in table if name.lower() == label]):
        return table[alike[0]]
    if label in ("episode", "id"):
        return table.index.to_series()
    if label == "verdict":  # The viewer's own attribute, which no episode has at first.
        return pd.Series(None, table.index, dtype=object, name=label)
    raise ArgumentError(f"There is no {label!r}. There are {format_names(['episode', *table])}.")


def _compare(column: pd.Series, sign: str, text: str) -> pd.Series:
    if sign == ":":
        return _lower(column).str.contains(text, regex=False)
    number = pd.to_numeric(text, errors="coerce")
    is_numeric = column.dtype.kind in "iuf"
    if pd.isna(number) and (sign in _ORDERINGS or (is_numeric and text)):
        raise ArgumentError(f"{column.name}{sign} needs a number, not {text!r}.")
    if sign in _ORDERINGS:
        numbers = pd.to_numeric(column, errors="coerce")
        if column.notna().any() and numbers.isna().all():
            raise ArgumentError(f"{sign} compares numbers, and {column.name!r} has none.")
        if numbers.dtype.kind == "f":
            numbers = numbers.mask(_equals_number(numbers, number), number)
        return _ORDERINGS[sign](numbers, number).fillna(False)
    if column.dtype.kind == "b" and text not in ("true", "false", ""):
        raise ArgumentError(f"{column.name}{sign} needs true or false, not {text!r}.")
    is_equal = _lower(column) == text
    if is_numeric:
        is_equal |= _equals_number(column, number)
    elif column.dtype == object:  # A list matches by any of its items.
        items = column.explode()
        is_number = _equals_number(items, {"true": 1, "false": 0}.get(text, number))
        is_equal |= ((_lower(items) == text) | is_number).groupby(level=0).any()
    return ~is_equal if sign == "!=" else is_equal


def _equals_number(column: pd.Series, number: float) -> pd.Series:
    """Which values equal `number`, or are floats that the table shows as it. True equals 1."""

    def equals(value: Any) -> bool:
        if isinstance(value, float) and math.isclose(value, number, rel_tol=1e-5):
            return number in (value, float(format_float(value)))
        return isinstance(value, int) and value == number

    return pd.Series(list(map(equals, column.tolist())), column.index, bool)


def _lower(column: pd.Series) -> pd.Series:
    """Each value as text in lower case. A missing value becomes empty text."""
    texts = [_plain_text(value).lower() for value in column.tolist()]
    return pd.Series(texts, column.index, dtype=str).where(column.notna().to_numpy(), "")


def _plain_text(value: Any) -> str:
    if isinstance(value, list):
        return "; ".join(map(_plain_text, value))
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def _sort_key(column: pd.Series) -> pd.Series:
    """The sort key of a column. Values of mixed types are sorted by their text."""
    return _lower(column).where(column.notna()) if column.dtype.kind == "O" else column
