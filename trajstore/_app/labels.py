"""Reads a spreadsheet's rows as episodes' attributes, by what the store has of them already."""

import json
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from trajstore._convert.csv_text import Sheet
from trajstore._display import format_names
from trajstore.errors import ArgumentError

if TYPE_CHECKING:
    import pandas as pd

ID = "episode"

_COMPUTED = ("length", "complete", "total_reward")
_KINDS = {bool: "flags", int: "numbers", float: "numbers", str: "text"}


def as_attributes(
    sheet: Sheet, episodes: "pd.DataFrame", texts: Collection[str], decimal: str | None
) -> "pd.DataFrame":
    """The table for `set_attrs`. `episodes` is the store's."""
    import pandas as pd

    if unknown := [label for label in texts if label not in sheet.cells]:
        raise ArgumentError(f"{sheet.name} has no column {format_names(unknown)}")
    if not sheet.lines:
        raise ArgumentError(f"{sheet.name} has a header, but no rows")
    ids = _ids(sheet, set(episodes.index))
    known = {label: episodes[label] for label in sheet.cells if label in episodes}
    kinds = {label: _kinds(column) for label, column in known.items()}
    are_text = {label for label in known if kinds[label] == {"text"}}
    are_json = {label for label in known if "JSON" in kinds[label] and label not in texts}
    columns = sheet.values({ID, *texts, *are_text, *are_json}, decimal)
    del columns[ID]
    for label in are_json - {ID}:
        columns[label] = _from_json(sheet, label, known[label].loc[ids].tolist())
    return pd.DataFrame(columns, pd.Index(ids, name=ID), dtype=object)


def described(table: "pd.DataFrame") -> list[list[Any]]:
    """For each attribute: its name, what it holds, and for how many episodes."""
    return [
        [label, ", ".join(sorted(_kinds(column))), int(column.count())]
        for label, column in table.items()
        if label not in _COMPUTED and column.count()
    ]


def _kinds(column: "pd.Series") -> set[str]:
    return {_KINDS.get(type(value), "JSON") for value in column.dropna().tolist()}


def _ids(sheet: Sheet, present: set[int]) -> list[int]:
    lines: dict[int, int] = {}
    for row, cell in enumerate(sheet.cells[ID]):
        digits = cell.removesuffix(".0")  # As pandas writes integers beside a gap.
        if not digits.isdecimal() or len(digits) > 20 or int(digits) not in present:
            raise sheet.refusal(ID, row, "is not the id of an episode of the store")
        if int(digits) in lines:
            raise sheet.refusal(ID, row, f"is on line {lines[int(digits)]} already")
        lines[int(digits)] = sheet.lines[row]
    return list(lines)


def _from_json(sheet: Sheet, label: str, stored: list[Any]) -> list[Any]:
    """A list that went out through `episodes().to_csv()` must not come back as its own text."""
    values = []
    for row, (cell, old) in enumerate(zip(sheet.cells[label], stored, strict=True)):
        try:
            values.append(None if cell in ("", str(old)) else json.loads(cell))
        except (ValueError, RecursionError):
            cause = "is not JSON, and the attribute holds lists or mappings. --text makes it text"
            raise sheet.refusal(label, row, cause) from None
    return values
