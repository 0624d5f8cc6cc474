"""Turns the definition of a ROS message into a tree of its fields. No code is made of it."""

import re
from functools import cache
from typing import Any, NamedTuple

from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import MAX_COLUMNS, MAX_DEPTH
from trajstore._convert.bags.containers import Channel
from trajstore._convert.bags.messages import AXES, join
from trajstore.errors import needs_extra

VARIES = -1
"""The length of an array whose messages each state their own."""

_NUMBERS = {"bool", "float32", "float64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_TIMES = {"builtin_interfaces/Time": "time", "builtin_interfaces/Duration": "duration"}
_PLACEHOLDER = "structure_needs_at_least_one_member"
_SEPARATOR = re.compile(r"^={3,}\s*\n(?:MSG|IDL): *(\S+)\s*$", re.MULTILINE)
_CONSTANT = re.compile(r"\S+\s+\w+\s*=")
_FIELD = re.compile(r"([\w/]+)(?:<=\d+)?(?:\[(<=)?(\d*)\])?\s+(\w+)(?:\s|$)")

_Fields = list[tuple[str, str, int | None]]  # The name, the type and the length of each.


class Node(NamedTuple):
    """A field of a message."""

    path: str
    type: str
    """A NumPy dtype's name, or "string", "time", "duration" or "message"."""
    length: int | None
    """None unless it is an array."""
    width: int = 0
    """For a vector, its number of `AXES`."""
    children: tuple["Node", ...] = ()


def tree_of(channel: Channel) -> Node:
    """Raises a `MalformedError` that says why, if the channel has no usable definition."""
    name, text = _plain(channel.type), channel.definition.decode(errors="replace")
    if channel.language == "ros2idl":
        types = _parse_idl(text)
    elif channel.language in ("ros1msg", "ros2msg") and (text or name not in _standard_types()):
        sections = [name, *_SEPARATOR.split(text)]
        names = map(_plain, sections[::2])
        types = {x: _parse_msg(body) for x, body in zip(names, sections[1::2], strict=True)}
    else:
        types = _standard_types()
    return _Builder(types, is_ros1=channel.encoding == "ros1").node("", name, None, "")


def _plain(name: str) -> str:
    """`std_msgs/Header` for `std_msgs/msg/Header`."""
    return name.replace("/msg/", "/")


def _parse_msg(text: str) -> _Fields:
    fields: _Fields = []
    for line in text.splitlines():
        line = line.partition("#")[0].strip()
        if not line or line.startswith("@") or _CONSTANT.match(line):
            continue
        if not (match := _FIELD.match(line)):
            raise MalformedError(f"its definition has the line {line!r}, which is no field")
        kind, is_bound, size, name = match.groups()
        length = None if size is None else VARIES if is_bound or not size else int(size)
        fields.append((name, _plain(kind), length))
    return fields


def _parse_idl(text: str) -> dict[str, _Fields]:
    with needs_extra("bags"):
        from rosbags.typesys import TypesysError, get_types_from_idl
    types: dict[str, _Fields] = {}
    try:
        for section in filter(str.strip, _SEPARATOR.split(text)[::2]):
            types |= _from_rosbags(get_types_from_idl(section))
    except TypesysError:
        raise MalformedError("its definition is not valid IDL") from None
    return types


@cache
def _standard_types() -> dict[str, _Fields]:
    """ROS 2 Humble's own types. It was the last release whose bags may lack definitions."""
    with needs_extra("bags"):
        from rosbags.typesys import Stores, get_typestore
    return _from_rosbags(get_typestore(Stores.ROS2_HUMBLE).fielddefs)


def _from_rosbags(definitions: Any) -> dict[str, _Fields]:
    types: dict[str, _Fields] = {}
    for type_name, (_, described) in definitions.items():
        fields = types[_plain(type_name)] = []
        for name, (kind, about) in described:
            length = None
            if kind.name in ("ARRAY", "SEQUENCE"):
                length = about[1] if kind.name == "ARRAY" else VARIES
                kind, about = about[0]
            fields.append((name, _plain(about) if kind.name == "NAME" else about[0], length))
    return types


class _Builder:
    def __init__(self, types: dict[str, _Fields], *, is_ros1: bool) -> None:
        self._types, self._count = types, 0
        self._aliases = {"byte": "int8" if is_ros1 else "uint8", "char": "uint8", "octet": "uint8"}

    def node(self, path: str, kind: str, length: int | None, package: str) -> Node:
        self._count += 1
        if self._count > MAX_COLUMNS or path.count("/") >= MAX_DEPTH:
            raise MalformedError("its definition has too many fields, or refers to itself")
        kind = self._aliases.get(kind, _TIMES.get(kind, kind))
        if kind in _NUMBERS or kind in ("string", "time", "duration"):
            return Node(path, kind, length)
        kind = self._resolve(kind, package)
        fields = [field for field in self._types[kind] if field[0] != _PLACEHOLDER]
        package = kind.partition("/")[0]
        children = tuple(self.node(join(path, name), x, size, package) for name, x, size in fields)
        is_vector = tuple(field[0] for field in fields) in (AXES[:3], AXES)
        if is_vector and {x[1:] for x in fields} in ({("float32", None)}, {("float64", None)}):
            return Node(path, fields[0][1], length, width=len(fields))
        return Node(path, "message", length, children=children)

    def _resolve(self, kind: str, package: str) -> str:
        """A type's full name. `Header` is `std_msgs/Header`, or `roslib/Header` in old bags."""
        elsewhere = (name for name in self._types if name.endswith(f"/{kind}"))
        for name in (kind, f"{package}/{kind}", *elsewhere):
            if name in self._types:
                return name
        if kind in ("wstring", "wchar"):
            raise MalformedError(f"it has a {kind}, whose size depends on the middleware")
        raise MalformedError(f"the recording has no definition of {kind}")
