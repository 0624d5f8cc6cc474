"""Chooses the decoder for a channel, and decodes Protobuf and JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import MAX_DEPTH
from trajstore._convert.bags.containers import Channel
from trajstore._convert.bags.messages import AXES, Alike, Decoded, boxed, join
from trajstore._convert.bags.ros_decoder import RosDecoder
from trajstore.errors import needs_extra

_PROTOBUF_DTYPES = {1: "i4", 2: "i8", 3: "u4", 4: "u8", 5: "f8", 6: "f4", 7: "?", 8: "i4"}
"""By `FieldDescriptor.cpp_type`. The last is an enum."""
_PROTOBUF_TIMES = ("google.protobuf.Timestamp", "google.protobuf.Duration")
_JSON_TIMES = ({"sec", "nsec"}, {"sec", "nanosec"}, {"secs", "nsecs"})


@lru_cache(maxsize=1024)
def decoder_for(channel: Channel) -> Callable[[Sequence[bytes]], Decoded]:
    """Raises a `MalformedError` that says why, if the channel's messages cannot be decoded."""
    if channel.encoding in ("ros1", "cdr") and channel.language != "omgidl":
        return RosDecoder(channel)
    if channel.encoding == "protobuf":
        return partial(_decode_each, partial(_parse_protobuf, _protobuf_class(channel)))
    if channel.encoding == "json":
        return partial(_decode_each, json.loads)
    raise MalformedError(f"its encoding, {channel.language or channel.encoding!r}, is not read")


def _decode_each(parse: Callable[[bytes], Any], messages: Sequence[bytes]) -> Decoded:
    """Decode messages one by one. `parse` gives nested dicts and lists."""
    decoded = Decoded(len(messages))
    by_layout = defaultdict(list)
    for row, message in enumerate(messages):
        try:
            fields = _flatten(parse(message), "", decoded.vectors)
        except (ValueError, RecursionError, OverflowError):
            decoded.unusable[row] = "they are not valid in their encoding"
            continue
        by_layout[tuple((path, x.shape, x.dtype) for path, x in fields.items())].append(
            (row, fields)
        )
    for alike in by_layout.values():
        rows, each = zip(*alike, strict=True)
        stacked = {path: np.stack([fields[path] for fields in each]) for path in each[0]}
        decoded.groups.append(Alike(np.array(rows), stacked))
    return decoded


def _flatten(value: Any, path: str, vectors: set[str]) -> dict[str, Array]:
    """The fields of one message by path, as `Alike.fields` has them, but without the first axis."""
    if path.count("/") >= MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        if set(value) in _JSON_TIMES and all(type(x) is int for x in value.values()):
            seconds, nanoseconds = (value[key] for key in sorted(value, key=len))
            return {path: np.array(seconds * 10**9 + nanoseconds, np.int64)}
        if set(value) in (set(AXES[:3]), set(AXES)):
            vector = _array([value[axis] for axis in AXES[: len(value)]])
            if vector.ndim == 1 and vector.dtype != object:
                vectors.add(path)
                return {path: vector}
        fields: dict[str, Array] = {}
        for name, item in value.items():
            fields |= _flatten(item, join(path, name), vectors)
        return fields
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        each = [_flatten(item, path, vectors) for item in value]
        names = dict.fromkeys(name for fields in each for name in fields)
        return {name: _array([fields.get(name) for fields in each]) for name in names}
    return {} if value is None else {path: _array(value)}


def _array(value: Any) -> Array:
    """Numbers or texts as an array. Anything uneven or mixed is one object, of nested lists."""
    if isinstance(value, str):
        return np.array(value, object)
    if not isinstance(value, list):
        return np.asarray(value)
    items = [_array(item) for item in value]
    kinds = {(item.shape, item.dtype.kind in "iuf" or item.dtype.kind) for item in items}
    if len(kinds) <= 1:
        return np.stack(items) if items else np.empty(0)
    return boxed([[item.tolist() for item in items]]).reshape(())


def _protobuf_class(channel: Channel) -> Any:
    with needs_extra("bags"):
        from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory
    pool = descriptor_pool.DescriptorPool()

    def add(name: str) -> None:
        if (file := files.pop(name, None)) is not None:
            for dependency in file.dependency:
                add(dependency)
            pool.Add(file)

    try:
        listed = descriptor_pb2.FileDescriptorSet.FromString(channel.definition).file
        files = {file.name: file for file in listed}
        for name in list(files):
            add(name)
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(channel.type))
    except (message.DecodeError, KeyError, TypeError):
        raise MalformedError(f"the recording has no valid definition of {channel.type}") from None


def _parse_protobuf(message_class: Any, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _from_protobuf(message_class.FromString(data))
    except DecodeError as error:
        raise ValueError from error


def _from_protobuf(message: Any) -> Any:
    """A message as nested dicts. A field that can be unset, and is, is left out."""
    if message.DESCRIPTOR.full_name in _PROTOBUF_TIMES:
        return np.int64(message.seconds * 10**9 + message.nanos)
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        if field.has_presence and not message.HasField(field.name):
            continue
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            fields[field.name] = {str(key): _protobuf_value(inner, value[key]) for key in value}
        else:
            fields[field.name] = _protobuf_value(field, value)
    return fields


def _protobuf_value(field: Any, value: Any) -> Any:
    if field.cpp_type in _PROTOBUF_DTYPES:
        return np.array(value, _PROTOBUF_DTYPES[field.cpp_type])
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    if isinstance(value, str):
        return value
    if hasattr(value, "DESCRIPTOR"):
        return _from_protobuf(value)
    return [_protobuf_value(field, item) for item in value]
