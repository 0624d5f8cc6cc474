"""Reads the JSON that describes a dataset, with errors that name the file and the field."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from trajstore._convert.reader import check_not_pointer, read_errors
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError

Value = TypeVar("Value")

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Fields:
    """A JSON object with typed getters. Null counts as absent, and a number may be text."""

    where: str
    values: Mapping[str, Any]
    prefix: str = ""
    """The path from the top of the document to this object, for messages."""

    @classmethod
    def read(cls, file: Location) -> "Fields":
        with read_errors(file):
            return cls.parse(str(file), _read_text(file))

    @classmethod
    def read_lines(cls, file: Location) -> list["Fields"]:
        """The objects of a JSON Lines file."""
        with read_errors(file):
            lines = enumerate(re.split("\r\n|\r|\n", _read_text(file)), 1)
            return [cls.parse(f"line {n} of {file}", line) for n, line in lines if line.strip()]

    @classmethod
    def parse(cls, where: str, text: str) -> "Fields":
        try:
            values = json.loads(text)
        except json.JSONDecodeError as error:
            line = f"line {error.lineno}, " if "\n" in text else ""
            raise CorruptionError(
                f"{where} is not valid JSON: {error.msg} ({line}column {error.colno})"
            ) from None
        if not isinstance(values, dict):
            raise CorruptionError(f"{where} must hold a JSON object, not {reprlib.repr(values)}")
        return cls(where, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def error(self, key: str, expected: str) -> CorruptionError:
        """The error for a field that does not hold what is `expected`."""
        found = reprlib.repr(self.values.get(key))
        return CorruptionError(
            f"{self.prefix + key!r} in {self.where} must be {expected}, not {found}"
        )

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return self._get(key, default, "text", lambda value: _require(value, str))

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return self._get(key, default, "a number", _number)

    def integer(self, key: str, default: int = _REQUIRED) -> int:
        return self._get(key, default, "a whole number", _integer)

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """A whole number that is not negative."""
        number = self.integer(key, default)
        if key in self and number < 0:
            raise self.error(key, "at least 0")
        return number

    def flag(self, key: str) -> bool:
        return self._get(key, False, "true or false", _flag)

    def integers(self, key: str, default: list[int] = _REQUIRED) -> list[int]:
        def each(value: Any) -> list[int]:
            return [_integer(item) for item in _require(value, list)]

        return self._get(key, default, "a list of whole numbers", each)

    def items(self, key: str, default: list[Any] = _REQUIRED) -> list[Any]:
        return self._get(key, default, "a list", lambda value: _require(value, list))

    def object(self, key: str, default: dict[str, Any] = _REQUIRED) -> "Fields":
        values = self._get(key, default, "a JSON object", lambda value: _require(value, dict))
        return Fields(self.where, values, f"{self.prefix}{key}/")

    def members(self) -> dict[str, "Fields"]:
        """This object's values, which must be objects too, by key."""
        return {key: self.object(key) for key in self.values}

    def objects(self, key: str) -> list["Fields"]:
        """A list of objects."""
        numbered = {str(number): item for number, item in enumerate(self.items(key))}
        return list(Fields(self.where, numbered, f"{self.prefix}{key}/").members().values())

    def _get(
        self, key: str, default: Value, expected: str, convert: Callable[[Any], Value]
    ) -> Value:
        if key not in self:
            if default is _REQUIRED:
                raise CorruptionError(f"{self.where} has no {self.prefix + key!r}")
            return default
        try:
            return convert(self.values[key])
        except (TypeError, ValueError, OverflowError):
            raise self.error(key, expected) from None


def _read_text(file: Location) -> str:
    data = file.read()
    check_not_pointer(file, data)
    return decode_text(file, data)


def decode_text(file: object, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise CorruptionError(f"{file} is not UTF-8 text (line {line}): save it as UTF-8") from None


def _require(value: Any, kind: type[Value]) -> Value:
    if not isinstance(value, kind):
        raise TypeError
    return value


def _number(value: Any) -> float:
    number: float = json.loads(value) if isinstance(value, str) else value
    if isinstance(number, bool) or not math.isfinite(number):
        raise ValueError
    return number


def _integer(value: Any) -> int:
    number = int(value) if isinstance(value, str) and value.isdecimal() else _number(value)
    if number != int(number):
        raise ValueError
    return int(number)


def _flag(value: Any) -> bool:
    return bool(["false", "true", "0", "1"].index(str(value).lower()) % 2)
