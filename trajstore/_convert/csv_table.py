"""A CSV file as an Arrow table."""

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajstore._convert.csv_text import Header, Sheet, decoded
from trajstore.errors import ArgumentError

_DECIMAL_COMMA = r"^[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$"
_CODE = r"^0[0-9]"  # As a number it would lose its zeros.
_FRACTION = re.compile(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]+)?")
_PROBED_CELLS = 64


def table(name: str, data: bytes) -> Any:
    try:
        return _table(name, data)
    except ArgumentError as error:
        # A sheet's advice names keywords that an import does not have.
        cause = re.sub(r",? or name (the column in|its encoding with) \S+$", "", str(error))
        cause = re.sub(r"give the mark with \S+$", "save it without thousands marks", cause)
        raise ArgumentError(cause) from None


def _table(name: str, data: bytes) -> Any:
    # pandas saves its index as a first column without a label.
    if start := re.match(rb"(\xef\xbb\xbf)?(?=[,;\t][^,;\t\r\n])", data):
        data = b"__index_level_0__" + data[start.end() :]
    data = data.removeprefix(b"# ")  # `numpy.savetxt` writes its header as a comment.
    text = decoded(name, data, None)
    header = Header.of(name, text, None)
    if any(map(_FRACTION.fullmatch, header.labels)):
        raise ArgumentError(f"{name} begins with numbers: add a first row that names its columns")
    lines, texts = _regular_cells(text.encode(), header) or _irregular_cells(name, data)
    has_commas = any(_any_match(cells, _DECIMAL_COMMA) for cells in texts.values())
    columns = {label: _plain(cells, has_commas) for label, cells in texts.items()}
    others = {}
    for label in texts:
        if columns[label] is None:
            others[label] = texts[label].fill_null("").to_pylist()
    sheet = Sheet(name, header.delimiter, lines, others)
    for label, cells in sheet.values(decimal="," if has_commas else ".").items():
        columns[label] = _lists(cells)
    return pa.table(columns)


def _regular_cells(data: bytes, header: Header) -> tuple[list[int], dict[str, Any]] | None:
    """The line of each row, and each column as text, with null for an empty cell.

    None if rows are uneven, or cells keep a quote or a line break. Arrow's reader would then take
    a stray quote for the start of a cell, and swallow rows without a word.
    """
    import pyarrow.csv

    if not all(header.labels) or data.count(b'"') % 2:
        return None
    try:
        rows = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(data) + 1,
                skip_rows=header.line,
                column_names=header.labels,
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(header.labels, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if b'"' in data and any(_any_match(cells, '["\r\n]') for cells in rows.columns):
        return None
    texts, is_filled = {}, np.zeros(len(rows), bool)
    for label in header.labels:
        cells = pc.utf8_trim_whitespace(rows[label].combine_chunks())
        has_text = pc.not_equal(cells, "")
        texts[label] = pc.if_else(has_text, cells, None)
        is_filled |= has_text.to_numpy(zero_copy_only=False)
    lines = np.flatnonzero(is_filled) + header.line + 1
    return lines.tolist(), {label: cells.filter(is_filled) for label, cells in texts.items()}


def _irregular_cells(name: str, data: bytes) -> tuple[list[int], dict[str, Any]]:
    sheet = Sheet.parse(name, data, None)
    texts = {}
    for label, cells in sheet.cells.items():
        texts[label] = pa.array([cell or None for cell in cells], pa.string())
    return sheet.lines, texts


def _any_match(cells: Any, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _plain(cells: Any, has_commas: bool) -> Any:
    """The numbers or flags, if all are written as a program writes them. An empty cell is NaN."""
    if _any_match(cells, _CODE) or (has_commas and _any_match(cells, r"\.")):
        return None
    numbers = pc.replace_substring(cells, ",", ".") if has_commas else cells
    for dtype in (pa.float64(),) if cells.null_count else (pa.int64(), pa.uint64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            numbers[:_PROBED_CELLS].cast(dtype)  # A cast that fails still goes through every cell.
            return numbers.cast(dtype)
    if set(pc.utf8_lower(cells).unique()[:3].to_pylist()) <= {"true", "false"}:
        return cells.cast(pa.bool_())
    return None


def _as_json(cell: str) -> str:
    """pandas saves a tuple as `(1, 2)`, and an array as NumPy prints it: `[1.  2.5]`."""
    text = cell.translate(str.maketrans("()", "[]"))
    text = re.sub(r"(?<=[0-9])\.(?![0-9])", ".0", text)
    return re.sub(r"(?<=[0-9\]])\s+(?=[-0-9\[])", ",", text)


def _lists(cells: list[Any]) -> Any:
    if all(isinstance(cell, str) and cell.startswith(("[", "(")) for cell in cells):
        for spelling in (str, _as_json):
            with suppress(ValueError, pa.ArrowException):
                return pa.array([json.loads(spelling(cell)) for cell in cells])
    is_text = all(isinstance(cell, str | None) for cell in cells)
    return pa.array([cell or "" for cell in cells] if is_text else cells)
