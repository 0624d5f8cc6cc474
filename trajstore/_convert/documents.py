"""The JSON that describes a dataset, read so that an error names the file and the field."""

import json
import math
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from trajstore._convert.reader import check_not_pointer, reading
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError

Value = TypeVar("Value")

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Fields:
    """A JSON object. Null counts as absent, and a number may be written as text."""

    where: str
    values: Mapping[str, Any]
    prefix: str = ""
    """The path to it from the top of its document."""

    @classmethod
    def of(cls, file: Location) -> "Fields":
        with reading(file):
            return cls.parsed(str(file), _text_of(file))

    @classmethod
    def lines(cls, file: Location) -> list["Fields"]:
        with reading(file):
            lines = enumerate(re.split("\r\n|\r|\n", _text_of(file)), 1)
            return [cls.parsed(f"line {n} of {file}", line) for n, line in lines if line.strip()]

    @classmethod
    def parsed(cls, where: str, text: str) -> "Fields":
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

    def wrong(self, key: str, expected: str) -> CorruptionError:
        found = reprlib.repr(self.values.get(key))
        return CorruptionError(
            f"{self.prefix + key!r} in {self.where} must be {expected}, not {found}"
        )

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return self._read(key, default, "text", lambda value: _checked(value, str))

    def number(self, key: str, default: float = _REQUIRED) -> float:
        return self._read(key, default, "a number", _number)

    def integer(self, key: str, default: int = _REQUIRED) -> int:
        return self._read(key, default, "a whole number", _integer)

    def count(self, key: str, default: int = _REQUIRED) -> int:
        number = self.integer(key, default)
        if key in self and number < 0:
            raise self.wrong(key, "at least 0")
        return number

    def flag(self, key: str) -> bool:
        return self._read(key, False, "true or false", _flag)

    def integers(self, key: str, default: list[int] = _REQUIRED) -> list[int]:
        def each(value: Any) -> list[int]:
            return [_integer(item) for item in _checked(value, list)]

        return self._read(key, default, "a list of whole numbers", each)

    def items(self, key: str, default: list[Any] = _REQUIRED) -> list[Any]:
        return self._read(key, default, "a list", lambda value: _checked(value, list))

    def object(self, key: str, default: dict[str, Any] = _REQUIRED) -> "Fields":
        values = self._read(key, default, "a JSON object", lambda value: _checked(value, dict))
        return Fields(self.where, values, f"{self.prefix}{key}/")

    def members(self) -> dict[str, "Fields"]:
        """The objects that it holds, by their keys."""
        return {key: self.object(key) for key in self.values}

    def objects(self, key: str) -> list["Fields"]:
        numbered = {str(number): item for number, item in enumerate(self.items(key))}
        return list(Fields(self.where, numbered, f"{self.prefix}{key}/").members().values())

    def _read(
        self, key: str, default: Value, expected: str, convert: Callable[[Any], Value]
    ) -> Value:
        if key not in self:
            if default is _REQUIRED:
                raise CorruptionError(f"{self.where} has no {self.prefix + key!r}")
            return default
        try:
            return convert(self.values[key])
        except (TypeError, ValueError, OverflowError):
            raise self.wrong(key, expected) from None


def _text_of(file: Location) -> str:
    data = file.read()
    check_not_pointer(file, data)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CorruptionError(
            f"{file} is not UTF-8 text (byte {error.start:,}): save it as UTF-8"
        ) from None


def _checked(value: Any, kind: type[Value]) -> Value:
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
