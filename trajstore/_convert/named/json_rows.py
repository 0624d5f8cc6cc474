"""Reads JSON Lines, or a JSON list of rows, as an Arrow table."""

import json
import re
import reprlib
from collections import Counter
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Ints
from trajstore._convert.csv_file import MISSING_WORDS
from trajstore._convert.json_fields import decode_text
from trajstore._convert.named import spellings
from trajstore.errors import ArgumentError

ROWS = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*\{|\{\s*".*\}\s*\n\s*\{)')
"""How a file of rows begins, unlike one that describes a dataset."""

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_NUMBER = re.compile(
    r"-?((0|[1-9][0-9]{0,17})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?|inf(inity)?)|nan", re.I
)
_KINDS = {
    bool: "a flag",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}
_EXACT_IN_FLOAT = 1 << 53
_NULL = type(None)


def read_table(name: str, data: bytes) -> Any:
    rows, lines = _parse(name, decode_text(name, data))
    return pa.table(_JsonColumns(name, rows).members("", rows, np.array(lines)))


def _parse(name: str, text: str) -> tuple[list[dict[str, Any]], list[int]]:
    """The rows, and the line on which each begins. Commas between the rows are allowed."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip()
    is_list = bool(re.match(r"\s*\[", text)) and text.endswith("]")
    if is_list:
        text = text[:-1].replace("[", " ", 1)
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    rows, lines = [], []
    line, start, end = 1, 0, 0
    while (gap := _BETWEEN_ROWS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            row, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ArgumentError(
                f"{name}, line {line}: the row is not valid JSON. {error.msg}: line "
                f"{error.lineno}, column {error.colno}. Correct or remove it"
            ) from None
        except ValueError as error:
            raise ArgumentError(f"{name}, line {line}: {error}") from None
        if not isinstance(row, dict):
            raise ArgumentError(
                f"{name}, line {line}: a row must be an object that names its columns, such as "
                f'{{"action": 1}}, and not {reprlib.repr(row)}'
            )
        rows.append(row)
        lines.append(line)
    return rows, lines


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return members


class _JsonColumns:
    """Converts a file's values to Arrow arrays. `lines` always has the line of each value."""

    def __init__(self, name: str, rows: list[dict[str, Any]]) -> None:
        self._name = name
        self._quotes_all = not any(map(_has_bare_number, rows))

    def members(self, prefix: str, rows: list[Any], lines: Ints) -> dict[str, Any]:
        keys = dict.fromkeys(chain.from_iterable(filter(None, rows)))
        return {
            key: self._array(prefix + key, [row.get(key) if row else None for row in rows], lines)
            for key in keys
        }

    def _array(self, path: str, values: list[Any], lines: Ints) -> Any:
        types = set(map(type, values))
        if str in types:
            values = self._unquoted(path, values, types)
            types = set(map(type, values))
        types.discard(_NULL)
        if types == {bool, int} and set(values) <= {0, 1, None}:
            return pa.array([None if value is None else bool(value) for value in values])
        if len({_KINDS[kind] for kind in types}) > 1:
            raise self._mixed_error(path, values, lines)
        if types in ({dict}, {list}):
            is_null = pa.array([value is None for value in values])
            if types == {list}:
                lengths = [len(value or ()) for value in values]
                flat = list(chain.from_iterable(filter(None, values)))
                items = self._array(path, flat, lines.repeat(lengths))
                return pa.ListArray.from_arrays(np.cumsum([0, *lengths]), items, mask=is_null)
            if members := self.members(f"{path}/", values, lines):
                return pa.StructArray.from_arrays(members.values(), list(members), mask=is_null)
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            return self._large_numbers(path, values, lines)

    def _large_numbers(self, path: str, values: list[Any], lines: Ints) -> Any:
        """Whole numbers beyond int64, or beyond what the floats beside them can hold."""
        if all(x is None or (type(x) is int and 0 <= x < 1 << 64) for x in values):
            return pa.array(values, pa.uint64())
        at = next(at for at, x in enumerate(values) if type(x) is int and abs(x) > _EXACT_IN_FLOAT)
        raise ArgumentError(
            f"{self._name}, line {lines[at]}, column {path!r}: {reprlib.repr(values[at])} has "
            "too many digits to be kept among the other numbers. Write the column as text"
        )

    def _unquoted(self, path: str, values: list[Any], types: set[type]) -> list[Any]:
        """The values with numbers, flags and None for their texts, unless those may be text."""
        texts = {value for value in values if type(value) is str}
        meanings: dict[str, Any] = {}
        for text in texts:
            word = text.strip().lower()
            if _NUMBER.fullmatch(word):
                meanings[text] = int(word) if word.lstrip("-").isdigit() else float(word)
            elif word in ("true", "false"):
                meanings[text] = word == "true"
            elif word in MISSING_WORDS:
                meanings[text] = None
            elif types <= {str, _NULL}:
                return values
        if types <= {str, _NULL} and not self._are_no_texts(path, meanings):
            return values
        return [meanings.get(value, value) if type(value) is str else value for value in values]

    def _are_no_texts(self, path: str, meanings: dict[str, Any]) -> bool:
        """Whether something shows that a column which is all in quotes holds numbers or flags."""
        stated = {text: value for text, value in meanings.items() if value is not None}
        if len({_KINDS[type(value)] for value in stated.values()}) != 1:
            return False
        roles = ("reward", "counter", "clock", *spellings.END_FLAGS)
        if self._quotes_all or spellings.all_of(roles, [path.rpartition("/")[2]]):
            return True
        # Whole numbers in quotes may be ids, and "1.10" may be a version.
        has_fraction = any(type(value) is float for value in stated.values())
        return has_fraction and all(repr(value) == text for text, value in stated.items())

    def _mixed_error(self, path: str, values: list[Any], lines: Ints) -> ArgumentError:
        kinds = [_KINDS.get(type(value)) for value in values]
        [(usual, _)] = Counter(filter(None, kinds)).most_common(1)
        at = next(at for at, kind in enumerate(kinds) if kind not in (usual, None))
        return ArgumentError(
            f"{self._name}, line {lines[at]}, column {path!r}: {reprlib.repr(values[at])} is "
            f"{kinds[at]}, but line {lines[kinds.index(usual)]} has {usual} there. Correct it, or "
            "make it null"
        )


def _has_bare_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_bare_number, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float)
