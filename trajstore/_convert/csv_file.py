"""Reads CSV files as programs and spreadsheets save them, for imports and for `set-attrs`.

Arrow splits a file into cells of text. This module finds the header and decides what each column
holds. It accepts `,`, `;`, tab or `|` between cells, decimal commas, a byte-order mark, a title and
empty rows. A cell such as `[0.1, 0.2]` is a vector, and a code such as `007` or a date stays text.
A file is refused if `1,234` could be either of two numbers, or if a text lies among numbers.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trajstore._display import format_names, keyword
from trajstore.errors import ArgumentError

MISSING_WORDS = ("", "na", "n/a", "#n/a", "<na>", "null", "none")
"""What stands for a missing number, in lower case. Among other texts, these are texts."""

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 100
_HEAD_BYTES = 1 << 16
_MAX_NUMBER_LENGTH = 100
_MAX_PADDED_CELLS = 1 << 29
_PROBED_CELLS = 64
# A spreadsheet saves flags in its user's language.
_TRUE = ("true", "wahr", "vrai", "vero", "verdadero", "verdadeiro", "waar")
_FALSE = ("false", "falsch", "faux", "falso", "onwaar")
_FLAGS = dict.fromkeys(_TRUE, True) | dict.fromkeys(_FALSE, False)
_QUOTED = rb'"(?:[^"]++|"")*+"'
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?[0-9])(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{group}\s'][0-9]{{3}})+)?"
        rf"([{mark}][0-9]+)?([eE][-+]?[0-9]+)?"
    )
    for mark, group in (".,", ",.")
}
"""The pattern of a number, for each decimal mark. The other mark may separate thousands."""


class Sheet:
    """The cells of a CSV file as text, without title, empty rows or spaces around cells.

    Args:
        name: What error messages call the file.
        key: A label that the header must have, in any case. Without one, a first column that has
            no label is taken for pandas' index, and left out.
        has_options: Whether errors may advise the options `encoding`, `decimal` and `text`.
    """

    def __init__(
        self,
        name: str,
        data: bytes,
        key: str | None = None,
        encoding: str | None = None,
        has_options: bool = False,
    ) -> None:
        self.name, self._key, self._has_options = name, key, has_options
        data = self._as_utf8(data, encoding)
        self.delimiter, self._header_line = _find_header(name, data, key)
        data = data.split(b"\n", self._header_line - 1)[-1]
        data = _unpad_quotes(data, self.delimiter)
        self._check_quotes(data)
        width = len(_split(data[: data.find(b"\n") + 1] or data, self.delimiter))
        self._raw = _split(data, self.delimiter, width)
        columns = [pc.utf8_trim_whitespace(cells) for cells in self._raw]

        is_filled = np.zeros(len(columns[0]), bool)
        for cells in columns:
            is_filled |= pc.not_equal(cells, "").to_numpy(zero_copy_only=False)
        self._rows = np.flatnonzero(is_filled)[1:]
        """The position of each row in `_raw`, where the header comes first."""
        self.cells: dict[str, Any] = {}
        """Each column as an Arrow array of text, by its label."""
        if key is None:
            self._check_header([cells[:2].to_pylist() for cells in columns])
        for position, cells in enumerate(columns):
            label = cells[0].as_py()
            body = cells[1:] if is_filled.all() else cells.take(self._rows)
            self._add_column(label.lower() if label.lower() == key else label, position, body)

    def __len__(self) -> int:
        return len(self._rows)

    def line(self, row: int) -> int:
        """The line of the file on which a row begins."""
        return self._header_line + _count_lines(self._raw, int(self._rows[row]))

    def cell_error(self, label: str, row: int, cause: str) -> ArgumentError:
        where = f"{self.name}, line {self.line(row)}, column {label!r}"
        return ArgumentError(f"{where}: {self.cells[label][row].as_py()[:100]!r} {cause}")

    def values(self, labels: Collection[str], decimal: str | None) -> dict[str, list[Any]]:
        """Some columns, each as flags, numbers or text, with None for an empty cell.

        Args:
            decimal: The decimal mark, "." or ",". If None, the numbers must show which it is.
        """
        marks = decimal or ".,"
        texts = {label: self.cells[label].to_pylist() for label in labels}
        numbers = {label: _numbers_by_mark(cells, marks) for label, cells in texts.items()}
        evident = {mark for by_mark in numbers.values() if len(by_mark) == 1 for mark in by_mark}
        columns = {}
        for label, cells in texts.items():
            if numbers[label]:
                columns[label] = self._choose_numbers(label, numbers[label], evident)
            else:
                columns[label] = self._flags_or_text(label, cells, marks)
        return columns

    def _as_utf8(self, data: bytes, encoding: str | None) -> bytes:
        """The file in UTF-8, with a plain newline at the end of each line."""
        advice = "save it as CSV in UTF-8"
        if self._has_options:
            advice += f", or name its encoding with {keyword('encoding')}"
        try:
            data = data.decode(encoding or "utf-8").removeprefix("\ufeff").encode()
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            cause = f"line {line}: {error}"
            raise ArgumentError(f"{self.name} is not readable text ({cause}): {advice}") from None
        except LookupError:
            raise ArgumentError(f"there is no encoding {encoding!r}") from None
        if b"\0" in data:
            line = data.count(b"\n", 0, data.index(0)) + 1
            cause = f"line {line} has NUL bytes"
            raise ArgumentError(f"{self.name} is not readable text ({cause}): {advice}")
        return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in data else data

    def _check_quotes(self, data: bytes) -> None:
        """Refuse a quote that opens a cell and does not close it. Arrow would swallow rows."""
        if b'"' not in data:
            return
        within_cell = rb"[^%b\n]" % self.delimiter.encode()
        quoted_cell = rb"%b *+(?!%b)" % (_QUOTED, within_cell)
        valid = re.match(rb'(?:[^"]++|(?<=%b)"|%b)*+' % (within_cell, quoted_cell), data)
        if valid and valid.end() < len(data):
            line = self._header_line + data.count(b"\n", 0, valid.end())
            raise ArgumentError(
                f"{self.name}, line {line}: check the quotes. A cell that begins with one must "
                "end with one, and those within it must be doubled"
            )

    def _check_header(self, heads: list[list[str]]) -> None:
        """Refuse a first row that holds values. `heads` has each column's first two cells."""
        numbers = [x for x, *_ in heads if any(_parse_number(x, mark) is not None for mark in ".,")]
        words = [head for head in heads if head[0] not in numbers]
        # pandas labels the columns of an array 0, 1, 2.
        are_positions = numbers == [str(position) for position in range(len(numbers))]
        is_like_next_row = any(len({re.sub("[0-9]+", "0", x) for x in y}) == 1 for y in words)
        if numbers and (not are_positions or not words or is_like_next_row):
            raise ArgumentError(
                f"{self.name} has no header, since line {self._header_line} has the number "
                f"{numbers[0]}: add a first row that names its columns"
            )

    def _add_column(self, label: str, position: int, cells: Any) -> None:
        if label in self.cells:
            raise ArgumentError(f"{self.name}, line {self._header_line}: two columns are {label!r}")
        if label:
            self.cells[label] = cells
        elif (row := pc.index(pc.not_equal(cells, ""), True).as_py()) >= 0:
            if position == 0 and self._key is None:
                return
            raise ArgumentError(
                f"{self.name}, line {self.line(row)}: {cells[row].as_py()!r} stands in column "
                f"{position + 1}, which has no label. Label it, or put quotes around a cell that "
                f"holds {self.delimiter!r}"
            )

    def _choose_numbers(
        self, label: str, by_mark: dict[str, list[Any]], evident: set[str]
    ) -> list[Any]:
        """Pick a column's decimal mark. `evident` has those of the columns that allow only one."""
        if len(by_mark) == 1 or by_mark["."] == by_mark[","]:
            return next(iter(by_mark.values()))
        if len(evident) == 1:
            return by_mark[next(iter(evident))]
        if self.delimiter == "," and not evident and not _has(self.cells[label], ","):
            return by_mark["."]
        row = next(row for row, value in enumerate(by_mark["."]) if value != by_mark[","][row])
        either = f"{by_mark['.'][row]:g} or {by_mark[','][row]:g}"
        advice = "save it with decimal points and without thousands marks"
        if self._has_options:
            advice = f"give the mark with {keyword('decimal')}"
        raise self.cell_error(label, row, f"may be {either}: {advice}")

    def _flags_or_text(self, label: str, cells: list[str], marks: str) -> list[Any]:
        counts = Counter(cell for cell in cells if cell.lower() not in MISSING_WORDS)
        not_flags = [cell for cell in counts if cell.lower() not in _FLAGS]
        if counts and not not_flags:
            return [_FLAGS.get(cell.lower()) for cell in cells]
        if counts and not any(re.fullmatch("0[0-9]+", cell) for cell in counts):
            # As text, one stray cell would take the meaning from all the others.
            strays = [("flag", not_flags)]
            for mark in marks:
                strays.append(("number", [x for x in counts if _parse_number(x, mark) is None]))
            kind, odd = min(strays, key=lambda pair: sum(counts[cell] for cell in pair[1]))
            if 2 * sum(counts[cell] for cell in odd) <= counts.total():
                cause = f"is no {kind} like the others. Correct or empty it"
                if odd[0] == label:
                    cause = "repeats the header. Delete that line"
                elif self._has_options:
                    cause += f", or name the column in {keyword('text')}"
                raise self.cell_error(label, cells.index(odd[0]), cause)
        return [cell or None for cell in cells]


def read_table(name: str, data: bytes) -> Any:
    """A CSV file as an Arrow table of numbers, flags, vectors and text."""
    sheet = Sheet(name, data.removeprefix(b"# "))  # `numpy.savetxt` makes its header a comment.
    columns = {label: _cast(cells) for label, cells in sheet.cells.items()}
    decimal = _decimal_mark(sheet, [label for label in columns if columns[label] is None])
    if decimal is None:
        columns = dict.fromkeys(columns)
    elif decimal == ",":
        for label, cells in sheet.cells.items():
            if _has(cells, "."):
                columns[label] = None  # The points may separate thousands.
            elif columns[label] is None:
                columns[label] = _cast(pc.replace_substring(cells, ",", "."))
    others = [label for label in columns if columns[label] is None]
    for label, values in sheet.values(others, decimal).items():
        columns[label] = _to_arrow(values)
    return pa.table(columns)


def _split(data: bytes, delimiter: str, width: int = 1) -> list[Any]:
    """The columns of CSV text whose rows mostly have `width` cells. Short rows are padded."""
    import pyarrow.csv

    uneven = defaultdict(list)

    def set_aside(row: Any) -> str:
        uneven[row.actual_columns].append(row)
        return "skip"

    data = data if data.endswith(b"\n") else data + b"\n"
    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if uneven:  # Arrow takes rows of one width only, so each other width is read by itself.
        count = len(table) + sum(map(len, uneven.values()))
        if count * max(uneven) > _MAX_PADDED_CELLS:
            raise ArgumentError(
                f"a CSV file has a row of {max(uneven):,} cells: check its line ends"
            )
        tables = [table]
        for own_width, rows in uneven.items():
            text = "".join(f"{row.text}\n" for row in rows)
            columns = _split(text.encode(), delimiter, own_width)
            tables.append(pa.table({str(at): cells for at, cells in enumerate(columns)}))
        table = pa.concat_tables(tables, promote_options="default")
        moved = [row.number - 1 for rows in uneven.values() for row in rows]
        positions = np.append(np.delete(np.arange(count), moved), moved)
        table = table.take(positions.argsort())
    return [cells.chunk(0).fill_null("") for cells in table.combine_chunks().columns]


def _unpad_quotes(data: bytes, delimiter: str) -> bytes:
    """Remove the spaces before quoted cells, which would make Arrow take the quotes for text."""
    if b'"' not in data or b' "' not in data:
        return data
    return re.sub(rb"(?<![^%b\n]) *+(%b)" % (delimiter.encode(), _QUOTED), rb"\1", data)


def _count_lines(columns: list[Any], rows: int) -> int:
    """The number of lines that the first `rows` rows take. A quoted cell may span several."""
    breaks = (pc.sum(pc.count_substring(cells[:rows], "\n")).as_py() for cells in columns)
    return rows + sum(filter(None, breaks))


def _find_header(name: str, data: bytes, key: str | None) -> tuple[str, int]:
    """The delimiter that gives the most labels, and the line on which those stand."""
    end = data.find(b"\n", _HEAD_BYTES)
    lines = (data if end < 0 else data[:end]).split(b"\n", _MAX_TITLE_ROWS)
    head = b"\n".join(lines[:_MAX_TITLE_ROWS])
    ranks: dict[str, tuple[bool, int]] = {}
    header_lines = {}
    for delimiter in _DELIMITERS:
        if delimiter.encode() not in head:
            continue
        columns = _split(_unpad_quotes(head, delimiter), delimiter)
        for row, cells in enumerate(zip(*(x.to_pylist() for x in columns), strict=True)):
            labels = [cell.strip().lower() for cell in cells]
            has_numbers = any(_parse_number(label, ".") is not None for label in labels)
            if delimiter in ranks and (key or has_numbers):
                break
            has_index = key is None and not labels[0] and all(labels[1:])  # As pandas saves it.
            count = sum(map(bool, labels)) + has_index
            # A title may hold a delimiter too, so a wider row of labels below it is preferred.
            is_wider = count > ranks.get(delimiter, (False, 1))[1]
            if is_wider and (key is None or key in labels):
                # Under the wrong delimiter, a row of decimal commas is wide too, so words win.
                ranks[delimiter] = not has_numbers, count
                header_lines[delimiter] = 1 + _count_lines(columns, row)
    if not ranks:
        wanted = f"a column {key!r} and at least one more" if key else "at least two columns"
        raise ArgumentError(f"{name} has no header row that labels {wanted}")
    best = [delimiter for delimiter in ranks if ranks[delimiter] == max(ranks.values())]
    if len(best) > 1 and ranks[best[0]][0]:  # A row of numbers is refused for being no header.
        raise ArgumentError(
            f"{name} may be divided by any of {format_names(best)}: quote its labels"
        )
    return best[0], header_lines[best[0]]


def _numbers_by_mark(cells: list[str], marks: str) -> dict[str, list[Any]]:
    """The cells as numbers, for each decimal mark with which all of them are numbers."""
    by_mark = {}
    for mark in marks:
        numbers = []
        for cell in cells:
            numbers.append(_parse_number(cell, mark))
            if numbers[-1] is None and cell.lower() not in MISSING_WORDS:
                break
        else:
            if any(cells) and all(number is None for number in numbers):
                continue
            if any(isinstance(number, float) for number in numbers):  # 1.0 is saved as 1.
                numbers = [x if x is None or float(x) != x else float(x) for x in numbers]
            by_mark[mark] = numbers
    return by_mark


def _parse_number(cell: str, mark: str) -> int | float | None:
    signed = cell.replace("\N{MINUS SIGN}", "-")
    if len(signed) > _MAX_NUMBER_LENGTH or not _NUMBERS[mark].fullmatch(signed):
        return None
    plain = re.sub(f"[^-+0-9eE{mark}]", "", signed).replace(mark, ".")
    if plain.lstrip("-+").isdigit():
        return int(plain)
    return float(plain) if math.isfinite(float(plain)) else None


def _has(cells: Any, mark: str) -> bool:
    """Whether any cell holds a character. Searching all the text at once is much faster."""
    _, offsets, text = cells.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[cells.offset, cells.offset + len(cells)]]
    return mark.encode() in text[start:stop].to_pybytes()


def _decimal_mark(sheet: Sheet, labels: list[str]) -> str | None:
    """The decimal mark that some columns show. None if each comma may also mark thousands."""
    mark: str | None = "."
    for label in labels:
        cells = sheet.cells[label]
        if not _has(cells, ","):
            continue
        has_comma = pc.match_substring_regex(cells, r"^[-+]?[0-9]*,[0-9]+([eE][-+]?[0-9]+)?$")
        if len(numbers := cells.filter(has_comma)):
            thousands = "^[-+]?[1-9][0-9]?[0-9]?,[0-9]{3}$"
            if (
                sheet.delimiter == ";"
                or not pc.all(pc.match_substring_regex(numbers, thousands)).as_py()
            ):
                return ","
            mark = None
    return mark


def _cast(cells: Any) -> Any:
    """A column of numbers or flags as programs write them, converted at Arrow's speed; or None."""
    has_leading_zero = pc.and_(pc.greater_equal(cells, "00"), pc.less(cells, "0:"))
    if pc.any(has_leading_zero).as_py():  # A code such as 007 is text.
        return None
    dtypes = [pa.int64(), pa.uint64(), pa.float64()]
    is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_WORDS))
    if pc.all(is_missing).as_py():
        return None if any(cells.unique().to_pylist()) else pa.nulls(len(cells), pa.float64())
    if pc.any(is_missing).as_py():
        nulls = pa.nulls(len(cells), cells.type)  # With one None, pyarrow 20 garbles a slice.
        cells = pc.if_else(is_missing, nulls, cells)
    for dtype in dtypes:
        with suppress(pa.ArrowInvalid):
            cells[:_PROBED_CELLS].cast(dtype)  # A cast that fails still goes through every cell.
            return cells.cast(dtype)
    if _are_flags(cells[:1]) and _are_flags(cells):
        return cells.cast(pa.bool_())
    return None


def _are_flags(cells: Any) -> bool:
    return set(pc.utf8_lower(cells).unique()[:4].to_pylist()) <= {"true", "false", None}


def _to_arrow(values: list[Any]) -> Any:
    """A column's values as an Arrow array. Cells such as `[1, 2]` become vectors."""
    stated = [x for x in values if not isinstance(x, str | None) or not _is_missing(x)]
    if stated and all(isinstance(x, str) and x.startswith(("[", "(")) for x in stated):
        for rewrite in (str, _vector_as_json):
            with suppress(ValueError, pa.ArrowException):
                return pa.array(
                    [None if _is_missing(x) else json.loads(rewrite(x)) for x in values]
                )
    is_text = all(isinstance(value, str | None) for value in values)
    return pa.array([x or None for x in values], pa.string()) if is_text else pa.array(values)


def _is_missing(cell: str | None) -> bool:
    return (cell or "").lower() in MISSING_WORDS


def _vector_as_json(cell: str) -> str:
    """Rewrite a tuple, `(1, 2)`, or a printed array, `[1.  2.5]`. pandas saves both."""
    text = cell.translate(str.maketrans("()", "[]"))
    text = re.sub(r"(?<=[0-9])\.(?![0-9])", ".0", text)
    text = text.replace("nan", "NaN").replace("inf", "Infinity").replace("None", "null")
    return re.sub(r"(?<=[0-9\]Ny])\s+(?=[-0-9\[NI])", ",", text)
