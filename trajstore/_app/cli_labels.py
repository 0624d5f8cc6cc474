"""Turns the rows of a CSV file into episodes' attributes, keeping the types that the store has."""

import json
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from trajstore._convert.csv_file import Sheet
from trajstore._display import format_names
from trajstore._read.episode_table import COMPUTED_COLUMNS
from trajstore.errors import ArgumentError

if TYPE_CHECKING:
    import pandas as pd

ID = "episode"

_KINDS = {bool: "flags", int: "numbers", float: "numbers", str: "text"}


def as_attributes(
    sheet: Sheet, episodes: "pd.DataFrame", texts: Collection[str], decimal: str | None
) -> "pd.DataFrame":
    """The table to pass to `Store.set_attrs`.

    Args:
        episodes: The store's table of episodes, which shows what each attribute holds so far.
        texts: The labels of columns that are text, whatever they look like.
        decimal: The decimal mark, if the user gave one.
    """
    import pandas as pd

    if unknown := [label for label in texts if label not in sheet.cells]:
        raise ArgumentError(f"{sheet.name} has no column {format_names(unknown)}")
    if not len(sheet):
        raise ArgumentError(f"{sheet.name} has a header, but no rows")
    ids = _read_ids(sheet, set(episodes.index))
    labels = [label for label in sheet.cells if label != ID]
    columns = {}
    for label in labels:
        kinds = _kinds(episodes[label]) if label in episodes else set()
        stored = episodes[label].loc[ids].tolist() if kinds else [None] * len(ids)
        if label in texts or kinds == {"text"}:
            columns[label] = list(map(_read_text, sheet.cells[label].to_pylist(), stored))
        elif "JSON" in kinds:
            columns[label] = _read_json(sheet, label, stored)
    columns |= sheet.values([label for label in labels if label not in columns], decimal)
    return pd.DataFrame(columns, pd.Index(ids, name=ID), labels, dtype=object)


def summarize(table: "pd.DataFrame") -> list[list[Any]]:
    """A row for each attribute: its name, what it holds, and how many episodes have it."""
    return [
        [label, ", ".join(sorted(_kinds(column))), int(column.count())]
        for label, column in table.items()
        if label not in COMPUTED_COLUMNS and column.count()
    ]


def _kinds(column: "pd.Series") -> set[str]:
    return {_KINDS.get(type(value), "JSON") for value in column.dropna().tolist()}


def _read_ids(sheet: Sheet, present: set[int]) -> list[int]:
    rows: dict[int, int] = {}
    for row, cell in enumerate(sheet.cells[ID].to_pylist()):
        digits = cell.removesuffix(".0")  # pandas writes integers so in a column with a gap.
        if not digits.isdecimal() or len(digits) > 20 or int(digits) not in present:
            raise sheet.cell_error(ID, row, "is not the id of an episode of the store")
        if int(digits) in rows:
            raise sheet.cell_error(ID, row, f"is on line {sheet.line(rows[int(digits)])} already")
        rows[int(digits)] = row
    return list(rows)


def _read_text(cell: str, stored: Any) -> str | None:
    """The cell; or the stored text, if they differ only in outer spaces and in line ends."""
    if cell and isinstance(stored, str) and re.sub("\r\n?", "\n", stored).strip() == cell:
        return stored
    return cell or None


def _read_json(sheet: Sheet, label: str, stored: list[Any]) -> list[Any]:
    """Parse a column as JSON. A value as `episodes().to_csv()` wrote it counts as unchanged."""
    values = []
    for row, (cell, old) in enumerate(zip(sheet.cells[label].to_pylist(), stored, strict=True)):
        try:
            values.append(None if cell in ("", str(old)) else json.loads(cell))
        except (ValueError, RecursionError):
            cause = "is not JSON, and the attribute holds lists or mappings. --text makes it text"
            raise sheet.cell_error(label, row, cause) from None
    return values
