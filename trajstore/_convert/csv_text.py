"""A CSV file as a spreadsheet saves it: its cells as text, and the values that they spell."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from trajstore._display import format_names, keyword
from trajstore.errors import ArgumentError

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 100
_MAX_NUMBER_LENGTH = 100
_HEAD_LENGTH = 1 << 20
# A spreadsheet saves flags in its user's language.
_TRUE = ("true", "wahr", "vrai", "vero", "verdadero", "verdadeiro", "waar")
_FALSE = ("false", "falsch", "faux", "falso", "onwaar")
_FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_CODE = re.compile("0[0-9]+")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{group}\s'][0-9]{{3}})+)?"
        rf"([{mark}][0-9]+)?([eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}
"""By the decimal mark. The other one may stand between thousands."""

Row = tuple[int, list[str]]
"""The number of a line, and the cells that begin on it."""


class Header(NamedTuple):
    delimiter: str
    line: int
    labels: list[str]

    @classmethod
    def of(cls, name: str, text: str, key: str | None) -> Self:
        """The first row of several labels; with a `key`, the first that has it."""
        end_of_head = text.find("\n", _HEAD_LENGTH)
        head = text if end_of_head < 0 else text[:end_of_head]
        delimiter = _delimiter(name, head, key)
        line, cells = next(row for row in _rows(name, head, delimiter) if _is_header(row[1], key))
        labels = [key if label.lower() == key else label for label in cells]
        if twice := [label for label, count in Counter(labels).items() if label and count > 1]:
            raise ArgumentError(f"{name}, line {line}: two columns are {format_names(twice)}")
        return cls(delimiter, line, labels)


@dataclass(frozen=True)
class Sheet:
    name: str
    delimiter: str
    lines: list[int]
    """The line on which each row begins."""
    cells: dict[str, list[str]]
    """By the columns' labels, without the spaces around them."""

    @classmethod
    def parse(cls, name: str, data: bytes, key: str | None, encoding: str | None = None) -> Self:
        """The header is the first row of several labels; with a `key`, the first that has it."""
        text = decoded(name, data, encoding)
        delimiter, header_line, labels = Header.of(name, text, key)
        rows = (row for row in _rows(name, text, delimiter) if row[0] > header_line)
        lines: list[int] = []
        cells: dict[str, list[str]] = {label: [] for label in labels if label}
        for line, row in rows:
            padded = row + [""] * (len(labels) - len(row))
            for position, cell in enumerate(padded):
                if position < len(labels) and labels[position]:
                    cells[labels[position]].append(cell)
                elif cell:
                    raise ArgumentError(
                        f"{name}, line {line}: {cell!r} stands in column {position + 1}, which has "
                        f"no label. Label it, or put quotes around a cell that holds {delimiter!r}"
                    )
            lines.append(line)
        return cls(name, delimiter, lines, cells)

    def values(
        self, texts: Collection[str] = (), decimal: str | None = None
    ) -> dict[str, list[Any]]:
        """Each column as flags, as numbers or as text, with None for an empty cell.

        Args:
            texts: The labels of columns that are text, whatever they look like.
            decimal: The decimal mark, "." or ",". By default the file's numbers must show it.
        """
        marks = decimal or ".,"
        readings = {
            label: _readings(cells, marks)
            for label, cells in self.cells.items()
            if label not in texts
        }
        shown = {mark for by_mark in readings.values() if len(by_mark) == 1 for mark in by_mark}
        columns = {}
        for label, cells in self.cells.items():
            if label in texts:
                columns[label] = [cell or None for cell in cells]
            elif readings[label]:
                columns[label] = self._numbers(label, readings[label], shown)
            else:
                columns[label] = self._flags_or_text(label, marks)
        return columns

    def refusal(self, label: str, row: int, cause: str) -> ArgumentError:
        place = f"{self.name}, line {self.lines[row]}, column {label!r}"
        return ArgumentError(f"{place}: {self.cells[label][row][:100]!r} {cause}")

    def _numbers(self, label: str, by_mark: dict[str, list[Any]], shown: set[str]) -> list[Any]:
        """`shown` are the decimal marks of the columns that can be read in one way only."""
        if len(by_mark) == 1 or by_mark["."] == by_mark[","]:
            return next(iter(by_mark.values()))
        if len(shown) == 1:
            return by_mark[next(iter(shown))]
        if self.delimiter == "," and not shown and "," not in "".join(self.cells[label]):
            return by_mark["."]
        row = next(row for row, value in enumerate(by_mark["."]) if value != by_mark[","][row])
        either = f"{by_mark['.'][row]:g} or {by_mark[','][row]:g}"
        raise self.refusal(label, row, f"may be {either}: give the mark with {keyword('decimal')}")

    def _flags_or_text(self, label: str, marks: str) -> list[Any]:
        cells = self.cells[label]
        counts = Counter(filter(None, cells))
        if not any(map(_CODE.fullmatch, counts)):
            odd_cells = {"flag": [cell for cell in counts if cell.lower() not in _FLAGS]}
            if not odd_cells["flag"]:
                return [_FLAGS.get(cell.lower()) for cell in cells]
            by_mark = [[cell for cell in counts if _number(cell, mark) is None] for mark in marks]
            odd_cells["number"] = min(by_mark, key=lambda odd: sum(map(counts.__getitem__, odd)))
            # As text, one stray cell would take the meaning from all the others.
            for kind, odd in odd_cells.items():
                if 2 * sum(counts[cell] for cell in odd) <= counts.total():
                    advice = f"Correct or empty it, or name the column in {keyword('text')}"
                    cause = f"is no {kind} like the others. {advice}"
                    raise self.refusal(label, cells.index(odd[0]), cause)
        return [cell or None for cell in cells]


def decoded(name: str, data: bytes, encoding: str | None) -> str:
    advice = f"save it as CSV in UTF-8, or name its encoding with {keyword('encoding')}"
    try:
        return data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeError as error:
        raise ArgumentError(f"{name} is not readable text ({error}): {advice}") from None
    except LookupError:
        raise ArgumentError(f"there is no encoding {encoding!r}") from None


def _delimiter(name: str, text: str, key: str | None) -> str:
    """The one that makes the widest header."""
    widths = {}
    for delimiter in _DELIMITERS:
        with suppress(ArgumentError):  # Quotes look misplaced under the wrong delimiter.
            for _, cells in islice(_rows(name, text, delimiter), _MAX_TITLE_ROWS):
                if _is_header(cells, key):
                    widths[delimiter] = len(cells)
                    break
    widest = [delimiter for delimiter in widths if widths[delimiter] == max(widths.values())]
    if not widest:
        wanted = f"a column {key!r} and at least one more" if key else "at least two columns"
        raise ArgumentError(f"{name} has no header row that labels {wanted}")
    if len(widest) > 1:
        raise ArgumentError(
            f"{name} may be divided by any of {format_names(widest)}: quote its labels"
        )
    return widest[0]


def _is_header(cells: list[str], key: str | None) -> bool:
    labels = [cell.lower() for cell in cells if cell]
    return len(labels) > 1 and (key is None or key in labels)


def _rows(name: str, text: str, delimiter: str) -> Iterator[Row]:
    """Those that are not empty."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ArgumentError(f"{name}, line {line}: check the quotes ({error})") from None


def _readings(cells: list[str], marks: str) -> dict[str, list[Any]]:
    """By each decimal mark with which all the cells are numbers, those numbers."""
    readings = {}
    for mark in marks:
        numbers = []
        for cell in cells:
            numbers.append(_number(cell, mark))
            if cell and numbers[-1] is None:
                break
        else:
            if any(isinstance(number, float) for number in numbers):  # 1.0 is saved as 1.
                numbers = [x if x is None or float(x) != x else float(x) for x in numbers]
            readings[mark] = numbers
    return readings


def _number(cell: str, mark: str) -> int | float | None:
    signed = cell.replace("\N{MINUS SIGN}", "-")
    if len(signed) > _MAX_NUMBER_LENGTH or not _NUMBERS[mark].fullmatch(signed):
        return None
    plain = re.sub(f"[^-+0-9eE{mark}]", "", signed).replace(mark, ".")
    if plain.lstrip("-+").isdigit():
        return int(plain)
    return float(plain) if math.isfinite(float(plain)) else None
