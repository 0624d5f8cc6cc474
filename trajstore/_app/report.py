"""What a command found, as text for people or as JSON for scripts."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from wcwidth import wcswidth

from trajstore._display import truncate

_MAX_CELL = 48
_MAX_FIRST_CELL = 200


class Report(NamedTuple):
    data: Any
    text: Callable[[], str]
    is_sound: bool = True

    def json(self) -> str:
        return json.dumps(_strict(self.data), allow_nan=False)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(header: Sequence[str], rows: Sequence[Sequence[Any]], right: Sequence[str] = ()) -> str:
    """Numbers, and the columns named in `right`, are set flush right. The first is never cut."""
    columns = []
    for position, (label, *cells) in enumerate(zip(header, *rows, strict=True)):
        most = _MAX_CELL if position else _MAX_FIRST_CELL
        texts = [truncate(_cell(cell), most) for cell in (label, *cells)]
        is_right = label in right or all(isinstance(cell, Number | None) for cell in cells)
        columns.append(_aligned(texts, is_right))
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def _aligned(texts: list[str], is_right: bool) -> list[str]:
    """By cells of the terminal: a wide character takes two, and a combining one takes none."""
    widths = list(map(wcswidth, texts))
    widest = max(widths)
    gaps = [" " * (widest - width) for width in widths]
    return [gap + text if is_right else text + gap for text, gap in zip(texts, gaps, strict=True)]


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)
