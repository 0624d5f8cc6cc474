"""What a command found, as text for people or as JSON for scripts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate  # type: ignore[import-untyped]

from trajstore._display import truncate

_MAX_CELL = 48
_MAX_FIRST_CELL = 200


class Report(NamedTuple):
    """A command's result. `data` is printed with --json, and else what `text` returns."""

    data: Any
    text: Callable[[], str]
    is_sound: bool = True
    """False if the command found damage, which sets the exit code."""

    def json(self) -> str:
        return json.dumps(_to_json_types(self.data), allow_nan=False)


def _to_json_types(value: Any) -> Any:
    """`value` with NumPy's types as Python's, and None for NaN and infinity, which JSON lacks."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: _to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_types, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], right: Sequence[str] = ()) -> str:
    """A table for a terminal. Numbers, and the columns named in `right`, are aligned right."""
    alignments = []
    for label, *cells in zip(header, *rows, strict=True):
        is_right = label in right or all(isinstance(cell, Number | None) for cell in cells)
        alignments.append("right" if is_right else "left")
    text: str = tabulate(
        map(_format_row, [header, *rows]),  # As `headers=`, it would widen every column.
        tablefmt="plain",
        colalign=alignments,
        disable_numparse=True,  # Text such as "007" or "1e5" must stay as it is.
        preserve_whitespace=True,
    )
    return text


def _format_row(row: Sequence[Any]) -> list[str]:
    """Each cell as one short line. The first may be longer, since it names the row."""
    first, *others = map(_format_cell, row)
    return [truncate(first, _MAX_FIRST_CELL), *(truncate(text, _MAX_CELL) for text in others)]


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
