"""Reads TFDS's shards of `tf.train.Example`s, TFRecord or ArrayRecord, without TensorFlow."""

import shutil
import struct
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

from trajstore._checksums import crc32c
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError, needs_extra

MAX_RECORD_BYTES = 2 << 30  # Protobuf's own limit.

_HEADER = struct.Struct("<QI")

_ONE_AT_A_TIME = "readahead_buffer_size:0,max_parallelism:0"  # No threads, so a fork is safe.


class TfRecordFile:
    """An open TFRecord file. The format has no index, so offsets are noted as they are found."""

    def __init__(self, location: Location) -> None:
        self._place, self._file, self._offsets = location, location.open(), [0]
        self._size = self._file.seek(0, 2)

    def close(self) -> None:
        self._file.close()

    def record(self, number: int) -> bytes:
        while len(self._offsets) <= number + 1:
            self._index_record(len(self._offsets) - 1)
        start, stop = self._offsets[number] + _HEADER.size, self._offsets[number + 1] - 4
        self._file.seek(start)
        payload, checksum = self._file.read(stop - start), self._file.read(4)
        if _masked_crc(payload) != int.from_bytes(checksum, "little"):
            raise ValueError(f"the checksum of record {number} does not match")
        return payload

    def count(self) -> int:
        while self._offsets[-1] < self._size:
            self._index_record(len(self._offsets) - 1)
        return len(self._offsets) - 1

    def _index_record(self, number: int) -> None:
        offset = self._file.seek(self._offsets[number])
        if len(header := self._file.read(_HEADER.size)) < _HEADER.size:
            raise ValueError(f"it is cut short before record {number}")
        size, checksum = _HEADER.unpack(header)
        if _masked_crc(header[:8]) != checksum:
            raise ValueError(f"the checksum of the length of record {number} does not match")
        if size > MAX_RECORD_BYTES:
            raise UnsupportedError(
                f"{self._place} declares a record of {size:,} bytes; the limit is 2 GiB"
            )
        if (end := offset + _HEADER.size + size + 4) > self._size:
            raise ValueError(f"it is cut short in record {number}")
        self._offsets.append(end)


def _masked_crc(data: bytes) -> int:
    crc = crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def parse_example(payload: bytes) -> Mapping[str, Any]:
    """An example's features by key. Each has `strings`, `floats` and `integers`, with `values`."""
    return {
        entry.key: entry.value for entry in _example_class().FromString(payload).features.entries
    }


@cache
def _example_class() -> Any:
    """The protobuf class of an example. Floats are declared as bytes, for NumPy to view."""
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


class ArrayRecordFile:
    """An open ArrayRecord file. Its library takes only paths, so a remote file is copied first."""

    def __init__(self, location: Location) -> None:
        with needs_extra("arrayrecord"):
            from array_record.python.array_record_module import ArrayRecordReader
        with ExitStack() as stack, location.open() as file:
            path = location.path
            if not location.is_local:
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="trajstore-"))
                shutil.copyfileobj(file, copy, 8 << 20)
                copy.flush()
                path = copy.name
            self._reader = ArrayRecordReader(path, _ONE_AT_A_TIME)
            if not self._reader.ok():
                self._reader.close()  # `close` raises the cause, if the library knows it.
                raise ValueError("it has no index of records")
            self._closing = stack.pop_all()

    def close(self) -> None:
        self._closing.close()
        del self._reader  # The reader's `close` would raise a reported error again.

    def count(self) -> int:
        return int(self._reader.num_records())

    def record(self, number: int) -> bytes:
        if number >= self.count():
            raise ValueError(f"it ends before record {number}")
        return bytes(self._reader.read([number])[0])
