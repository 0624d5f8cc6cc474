"""What a format cannot hold is refused before the work, or told after it."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace

from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._display import format_names, python_or_shell
from trajstore._read.selection import Selection
from trajstore.errors import ArgumentError, UnsupportedError

logger = logging.getLogger("trajstore")


class Notices:
    def __init__(self) -> None:
        self._texts: list[str] = []

    def add(self, text: str) -> None:
        self._texts.append(text)

    def about(self, names: Collection[object], text: str) -> None:
        """`text` and then the `names`, if there are any."""
        if names:
            self.add(f"{text}: {format_names(names)}.")

    def tell(self) -> None:
        for text in self._texts:
            logger.warning("%s", text)


def exportable(selection: Selection, format: str, holds: Callable[[Column], bool]) -> Selection:
    """The selection with its images as frames. Raises unless the format `holds` every column."""
    if not selection.num_steps:
        raise ArgumentError(f"there are no steps to export, and {format} opens no empty dataset")
    selection = replace(selection, undecoded=frozenset())
    if odd := {name: column for name, column in selection.schema.items() if not holds(column)}:
        described = format_names(odd) + f" ({', '.join(dict.fromkeys(map(str, odd.values())))})"
        leave_out = python_or_shell(f"drop({format_names(odd)})", "--columns")
        raise UnsupportedError(f"{format} cannot hold {described}: leave out with {leave_out}")
    selection.source.check_readable(selection.state, selection.schema)
    return selection


def is_plain(column: Column) -> bool:
    """Whether it is real numbers of one shape, or can be written as text."""
    if column._is_array:
        return kind_of(column).is_real and column._row_bytes > 0
    return column.kind in ("text", "json")


def note_conversions(schema: Schema, notices: Notices) -> None:
    widened = [name for name, column in schema.items() if column.dtype == "bfloat16"]
    notices.about(widened, "Columns of bfloat16 were written as float32")
    texts = [name for name, column in schema.items() if column.kind == "json"]
    notices.about(texts, "Columns of JSON were written as text")
