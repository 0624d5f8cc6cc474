"""TFRecord files of `tf.train.Example`s, read without TensorFlow."""

import struct
from collections.abc import Mapping
from functools import cache
from typing import Any

from google_crc32c import value as crc32c

from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError, needs_extra

MAX_RECORD_BYTES = 2 << 30  # Protobuf's own limit.

_HEADER = struct.Struct("<QI")


class Shard:
    """An open file of records. It has no index, so it remembers where those seen so far begin."""

    def __init__(self, place: Location) -> None:
        self._place, self._file, self._offsets = place, place.open(), [0]
        self._size = self._file.seek(0, 2)

    def close(self) -> None:
        self._file.close()

    def record(self, number: int) -> bytes:
        while len(self._offsets) <= number + 1:
            self._pass_header(len(self._offsets) - 1)
        start, stop = self._offsets[number] + _HEADER.size, self._offsets[number + 1] - 4
        self._file.seek(start)
        payload, checksum = self._file.read(stop - start), self._file.read(4)
        if _masked(payload) != int.from_bytes(checksum, "little"):
            raise ValueError(f"the checksum of record {number} does not match")
        return payload

    def count(self) -> int:
        while self._offsets[-1] < self._size:
            self._pass_header(len(self._offsets) - 1)
        return len(self._offsets) - 1

    def _pass_header(self, number: int) -> None:
        offset = self._file.seek(self._offsets[number])
        if len(header := self._file.read(_HEADER.size)) < _HEADER.size:
            raise ValueError(f"it is cut short before record {number}")
        size, checksum = _HEADER.unpack(header)
        if _masked(header[:8]) != checksum:
            raise ValueError(f"the checksum of the length of record {number} does not match")
        if size > MAX_RECORD_BYTES:
            raise UnsupportedError(
                f"{self._place} declares a record of {size:,} bytes; the limit is 2 GiB"
            )
        if (end := offset + _HEADER.size + size + 4) > self._size:
            raise ValueError(f"it is cut short in record {number}")
        self._offsets.append(end)


def _masked(data: bytes) -> int:
    crc: int = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def features(payload: bytes) -> Mapping[str, Any]:
    """An example's features by key. Each has `strings`, `floats` and `integers`, with `values`."""
    return {entry.key: entry.value for entry in _example().FromString(payload).features.entries}


@cache
def _example() -> Any:
    """The message class. Packed floats are declared as bytes, which NumPy takes without a loop."""
    with needs_extra("openx"):
        from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
    field = descriptor_pb2.FieldDescriptorProto
    messages = {
        "Example": {"features": "Features"},
        "Features": {"entries": "Entry"},
        "Entry": {"key": field.TYPE_STRING, "value": "Feature"},
        "Feature": {"strings": "Strings", "floats": "Strings", "integers": "Integers"},
        "Strings": {"values": field.TYPE_BYTES},
        "Integers": {"values": field.TYPE_INT64},
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message, fields in messages.items():
        added = file.message_type.add(name=message)
        for number, (name, kind) in enumerate(fields.items(), 1):
            label = field.LABEL_REPEATED if name in ("entries", "values") else field.LABEL_OPTIONAL
            typed = {"type_name": kind} if isinstance(kind, str) else {"type": kind}
            added.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
