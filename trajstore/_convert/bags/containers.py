"""The three kinds of file that hold recorded messages: MCAP, ROS 1's bag and ROS 2's SQLite.

Each is read from front to back without its index, which a recorder that was killed never wrote.
"""

import bz2
import io
import os
import shutil
import sqlite3
import struct
import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, NamedTuple

import zstandard

from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError, needs_extra

BLOCK_BYTES = 8 << 20
MAX_CHUNK_BYTES = 2 << 30

_MESSAGE_BYTES = 100  # The memory of a message's Python objects.
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_READ_BYTES = 1 << 20


class Channel(NamedTuple):
    """A topic, and how its messages are encoded."""

    topic: str
    type: str
    encoding: str
    """As MCAP names them: "ros1", "cdr", "protobuf", "json" and so on."""
    language: str
    """That of the `definition`, such as "ros2msg". Empty if the file has no definition."""
    definition: bytes


class Block:
    """Some megabytes of consecutive messages."""

    def __init__(self, position: int) -> None:
        self.position = position
        """Where in its file the block begins."""
        self.size = 0
        self.messages: dict[int, list[tuple[int, int, bytes]]] = defaultdict(list)
        """By the id of their channel: where each is in the block, its time, and its bytes."""

    def add(self, channel: int, time: int, data: bytes) -> None:
        self.messages[channel].append((self.size, time, data))
        self.size += len(data) + _MESSAGE_BYTES


class Container(ABC):
    """One file. Its attributes are known once all its blocks have been read."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.channels: dict[int, Channel] = {}
        self.is_complete = True
        self.attrs: dict[str, Any] = {}
        self.has_attachments = False

    @contextmanager
    def open(self) -> Iterator[Any]:
        """What `blocks` reads from."""
        with ExitStack() as stack:
            if self.location.name.endswith(".zstd"):
                yield stack.enter_context(self._local_copy(stack).open("rb"))
            else:
                yield stack.enter_context(self.location.open())

    @abstractmethod
    def blocks(self, opened: Any, position: int = 0) -> Generator[Block]:
        """The blocks from the start of the file, or from the `position` of one."""

    def _local_copy(self, stack: ExitStack) -> Path:
        """A temporary copy, which is decompressed if the recorder compressed the whole file."""
        copy = Path(stack.enter_context(TemporaryDirectory(prefix="trajstore-"))) / "bag"
        with self.location.open() as source, copy.open("wb") as dest:
            if self.location.name.endswith(".zstd"):
                zstandard.ZstdDecompressor().copy_stream(source, dest)
            else:
                shutil.copyfileobj(source, dest)
        return copy


def _decompress(compression: str, data: bytes) -> bytes:
    """The contents of a chunk. Of one that is cut short, as much as is there."""
    if compression in ("", "none"):
        return data
    if compression == "zstd":
        result = bytearray()
        with zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True) as reader:
            while len(result) < MAX_CHUNK_BYTES and (more := reader.read(_READ_BYTES)):
                result += more
        contents = bytes(result)
    elif compression == "bz2":
        contents = bz2.BZ2Decompressor().decompress(data, MAX_CHUNK_BYTES)
    elif compression == "lz4":
        with needs_extra("bags"):
            import lz4.frame
        decompressor = lz4.frame.LZ4FrameDecompressor()
        pieces = [decompressor.decompress(data, _READ_BYTES)]
        while pieces[-1] and not decompressor.eof and len(pieces) * _READ_BYTES < MAX_CHUNK_BYTES:
            pieces.append(decompressor.decompress(b"", _READ_BYTES))
        contents = b"".join(pieces)
    else:
        raise UnsupportedError(f"a chunk of messages has the unknown compression {compression!r}")
    _check_chunk_size(len(contents))
    return contents


def _check_chunk_size(size: int) -> None:
    if size >= MAX_CHUNK_BYTES:
        raise UnsupportedError(f"a chunk of messages takes {MAX_CHUNK_BYTES >> 30} GiB or more")


def _read_at_most(file: IO[bytes], size: int, end: int) -> bytes:
    size = min(size, end - file.tell())
    _check_chunk_size(size)
    return file.read(max(size, 0))


def _sized(data: bytes, at: int) -> tuple[bytes, int]:
    """The bytes that follow a 32-bit size at `at`, and where they end."""
    end = at + 4 + int.from_bytes(data[at : at + 4], "little")
    return data[at + 4 : end], end


class McapFile(Container):
    """See https://mcap.dev/spec."""

    _MAGIC = b"\x89MCAP0\r\n"
    _FOOTER, _SCHEMA, _CHANNEL, _MESSAGE, _CHUNK = 2, 3, 4, 5, 6
    _ATTACHMENT, _METADATA = 9, 12
    _RECORD = struct.Struct("<BQ")  # The opcode and the size.
    _MESSAGE_HEAD = struct.Struct("<H4xQ8x")  # The channel and the time in the log.

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._was_checked = False
        self._schemas: dict[int, tuple[str, str, bytes]] = {0: ("", "", b"")}

    def blocks(self, opened: IO[bytes], position: int = 0) -> Generator[Block]:
        end = opened.seek(0, io.SEEK_END)
        if not position:
            position = self._check_ends(opened, end)
        block = Block(opened.seek(position))
        while len(head := opened.read(self._RECORD.size)) == self._RECORD.size:
            opcode, size = self._RECORD.unpack(head)
            following = opened.tell() + size
            is_cut = following > end
            if self.is_complete and (is_cut or not opcode):
                raise ValueError(f"it has no valid record at byte {opened.tell() - len(head):,}")
            if opcode in (0, self._FOOTER):  # A power cut can leave zeros.
                break
            self.has_attachments |= opcode == self._ATTACHMENT
            if opcode == self._CHUNK:
                is_last = not self.is_complete and self._is_last(opened, following, end)
                self._add_chunk(block, _read_at_most(opened, size, end), is_cut, is_last)
            elif not is_cut and opcode in (*range(self._SCHEMA, self._CHUNK), self._METADATA):
                self._add_records(block, head + _read_at_most(opened, size, end))
            opened.seek(min(following, end))
            if block.size >= BLOCK_BYTES:
                yield block
                block = Block(opened.tell())
        # In a file that was cut off, only its checksum tells whether the last chunk is whole.
        self._was_checked = self.is_complete
        yield block

    def _check_ends(self, file: IO[bytes], end: int) -> int:
        """Look for the magic bytes at both ends. Returns where the records begin."""
        file.seek(max(end - len(self._MAGIC), 0))
        self.is_complete = end > len(self._MAGIC) and file.read() == self._MAGIC
        file.seek(0)
        if not self._MAGIC.startswith(file.read(len(self._MAGIC))):
            raise ValueError("it does not begin as an MCAP file does")
        return len(self._MAGIC)

    @staticmethod
    def _is_last(file: IO[bytes], following: int, end: int) -> bool:
        """Whether no record begins at `following`."""
        here = file.tell()
        file.seek(min(following, end))
        opcode = file.read(1)
        file.seek(here)
        return opcode in (b"", b"\0")

    def _add_chunk(self, block: Block, record: bytes, is_cut: bool, is_last: bool) -> None:
        compression, at = _sized(record, 28)
        if is_cut and len(record) < at + 8:
            return
        size, checksum = struct.unpack_from("<QI", record, 16)
        (stored_size,) = struct.unpack_from("<Q", record, at)
        try:
            records = _decompress(compression.decode(), record[at + 8 : at + 8 + stored_size])
            matches = not checksum or self._was_checked or checksum == zlib.crc32(records)
            is_sound = len(records) == size and matches
            if not is_cut and not is_sound:
                raise ValueError("a chunk of messages does not match its size or its checksum")
        except (ValueError, RuntimeError, zstandard.ZstdError):
            if is_last:  # The recorder was stopped while it wrote this chunk.
                return
            raise
        if self._add_records(block, records) < len(records) and not is_cut:
            raise ValueError("a chunk of messages ends within a record")

    def _add_records(self, block: Block, data: bytes) -> int:
        """Take the whole records of `data`. Returns where they end."""
        at, end = 0, len(data)
        unpack_record, unpack_message = self._RECORD.unpack_from, self._MESSAGE_HEAD.unpack_from
        while at + 9 <= end:
            opcode, size = unpack_record(data, at)
            if (following := at + 9 + size) > end:
                break
            if opcode == self._MESSAGE:
                channel, time = unpack_message(data, at + 9)
                block.add(channel, time, data[at + 31 : following])
            else:
                self._add_description(opcode, data[at + 9 : following])
            at = following
        return at

    def _add_description(self, opcode: int, record: bytes) -> None:
        number = int.from_bytes(record[:2], "little")
        if opcode == self._SCHEMA:
            name, at = _sized(record, 2)
            language, at = _sized(record, at)
            self._schemas[number] = name.decode(), language.decode(), _sized(record, at)[0]
        elif opcode == self._CHANNEL:
            kind, language_name, definition = self._schemas[int.from_bytes(record[2:4], "little")]
            topic, at = _sized(record, 4)
            encoding = _sized(record, at)[0].decode()
            channel = Channel(topic.decode(), kind, encoding, language_name, definition)
            self.channels[number] = channel
        elif opcode == self._METADATA:
            name, at = _sized(record, 0)
            pairs, at, texts = _sized(record, at)[0], 0, []
            while at < len(pairs):
                text, at = _sized(pairs, at)
                texts.append(text.decode(errors="backslashreplace"))
            if name != b"rosbag2":  # That one repeats the list of topics.
                self.attrs[name.decode()] = dict(zip(texts[::2], texts[1::2], strict=True))


class Ros1File(Container):
    """See http://wiki.ros.org/Bags/Format/2.0."""

    _MAGIC = b"#ROSBAG V2.0\n"
    _MESSAGE, _BAG_HEADER, _CHUNK, _CONNECTION = b"\x02", b"\x03", b"\x05", b"\x07"

    def blocks(self, opened: IO[bytes], position: int = 0) -> Generator[Block]:
        end = opened.seek(0, io.SEEK_END)
        if not position:
            opened.seek(0)
            self._check_start(opened.read(len(self._MAGIC)))
            position, self.is_complete = len(self._MAGIC), False
        block = Block(opened.seek(position))
        while header := self._read_header(opened, end):
            fields, size = header
            is_cut = opened.tell() + size > end
            if fields[b"op"] == self._CHUNK:
                # A chunk's size is filled in once the chunk is full.
                is_cut |= not size and not self.is_complete
                if is_cut and self.is_complete:
                    raise ValueError("a chunk of messages runs past the end of the file")
                data = _read_at_most(opened, end if is_cut else size, end)
                self._add_chunk(block, fields, data, is_cut)
            elif fields[b"op"] == self._BAG_HEADER:
                if fields.get(b"encryptor"):
                    raise UnsupportedError(f"{self.location} is encrypted: run `rosbag decrypt`")
                self._index_position = int.from_bytes(fields[b"index_pos"], "little")
                self.is_complete = 0 < self._index_position <= end
                opened.seek(size, io.SEEK_CUR)
            elif is_cut:
                break
            else:
                self._add_record(block, fields, _read_at_most(opened, size, end))
            if block.size >= BLOCK_BYTES:
                yield block
                block = Block(opened.tell())
        if self.is_complete and opened.tell() < self._index_position:
            raise ValueError(f"it has no valid record near byte {opened.tell():,}")
        yield block

    def _check_start(self, start: bytes) -> None:
        if start.startswith(b"#ROSRECORD"):
            raise UnsupportedError(f"{self.location} is a bag of version 1: run `rosbag fix`")
        if not self._MAGIC.startswith(start):
            raise ValueError("it does not begin as a ROS 1 bag does")

    def _read_header(self, file: IO[bytes], end: int) -> tuple[dict[bytes, bytes], int] | None:
        """The fields of the next record, and the size of its data. None if there is no record."""
        start = file.tell()
        size = int.from_bytes(file.read(4), "little")
        if not size or start + size + 8 > end:
            file.seek(start)
            return None
        return self._fields(_read_at_most(file, size, end)), int.from_bytes(file.read(4), "little")

    @staticmethod
    def _fields(header: bytes) -> dict[bytes, bytes]:
        fields, at = {}, 0
        while at < len(header):
            field, at = _sized(header, at)
            name, _, fields[name] = field.partition(b"=")
        return fields

    def _add_chunk(
        self, block: Block, fields: dict[bytes, bytes], stored: bytes, is_cut: bool
    ) -> None:
        data, at = _decompress(fields[b"compression"].decode(), stored), 0
        while at < len(data):
            header, middle = _sized(data, at)
            record, following = _sized(data, middle)
            if following > len(data) or not header:
                break
            self._add_record(block, self._fields(header), record)
            at = following
        if not is_cut and at != int.from_bytes(fields[b"size"], "little"):
            raise ValueError("a chunk of messages ends within a record")

    def _add_record(self, block: Block, fields: dict[bytes, bytes], data: bytes) -> None:
        if fields[b"op"] == self._MESSAGE:
            number, seconds, nanoseconds = struct.unpack("<3I", fields[b"conn"] + fields[b"time"])
            block.add(number, seconds * 10**9 + nanoseconds, data)
        elif fields[b"op"] == self._CONNECTION:
            about = self._fields(data)
            topic, name = fields[b"topic"].decode(), about[b"type"].decode()
            channel = Channel(topic, name, "ros1", "ros1msg", about[b"message_definition"])
            self.channels[int.from_bytes(fields[b"conn"], "little")] = channel


class SqliteFile(Container):
    """The tables of rosbag2's storage plugin for SQLite. Nothing is written beside the file."""

    _is_cut = False

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        location = self.location
        journals = [location.parent / (location.name + end) for end in ("-wal", "-journal")]
        journals = [file for file in journals if file.exists() and file.read_start(1)]
        with ExitStack() as stack:
            path = Path(location.path)
            is_packed = location.name.endswith(".zstd")
            if journals or is_packed or not location.is_local or self._whole_pages_if_cut(path):
                path = self._local_copy(stack)
            for journal in journals:  # SQLite applies it, and for that it must write.
                name = journal.name.replace(location.name, path.name)
                with journal.open() as source, path.with_name(name).open("wb") as dest:
                    shutil.copyfileobj(source, dest)
            if size := not journals and self._whole_pages_if_cut(path):
                os.truncate(path, size)  # SQLite would read the rest of a page as zeros.
            self._is_cut = bool(size)
            self.is_complete = not journals and not self._is_cut
            address = path.as_uri() + ("" if journals else "?immutable=1")
            database = stack.enter_context(closing(sqlite3.connect(address, uri=True)))
            database.execute("PRAGMA trusted_schema = OFF")
            if self._is_cut:  # Otherwise SQLite refuses a file that is shorter than it declares.
                database.execute("PRAGMA writable_schema = ON")
            yield database

    @staticmethod
    def _whole_pages_if_cut(path: Path) -> int:
        """The bytes of a file's whole pages, if it has fewer than it declares. Otherwise 0."""
        with path.open("rb") as file:
            header, size = file.read(32), file.seek(0, io.SEEK_END)
        page, pages = int.from_bytes(header[16:18]), int.from_bytes(header[28:32])
        page = 65536 if page == 1 else page
        is_cut = header.startswith(b"SQLite format 3\0") and size < pages * page
        return size - size % page if is_cut else 0

    def blocks(self, opened: sqlite3.Connection, position: int = 0) -> Generator[Block]:
        if not position:
            self._read_topics(opened)
        block = Block(position)
        query = "SELECT id, topic_id, timestamp, data FROM messages WHERE id >= ? ORDER BY id"
        with suppress(*[sqlite3.DatabaseError] * self._is_cut):
            for number, channel, time, data in opened.execute(query, [position]):
                if (type(time), type(data)) != (int, bytes):
                    raise ValueError(f"its message {number} lacks a time or data")
                block.add(channel, time, data)
                if block.size >= BLOCK_BYTES:
                    yield block
                    block = Block(number + 1)
        yield block

    def _read_topics(self, database: sqlite3.Connection) -> None:
        tables = dict(database.execute("SELECT name, type FROM sqlite_master"))
        if not tables.get("messages") == tables.get("topics") == "table":
            raise ValueError("it lacks the tables of a ROS 2 bag")
        definitions = {}
        if tables.get("message_definitions") == "table":
            query = "SELECT topic_type, encoding, encoded_message_definition"
            for name, language, text in database.execute(f"{query} FROM message_definitions"):
                if language != "unknown":
                    definitions[name] = language, text.encode()
        query = "SELECT id, name, type, serialization_format FROM topics"
        for number, topic, name, encoding in database.execute(query):
            self.channels[number] = Channel(
                topic, name, encoding, *definitions.get(name, ("", b""))
            )


def unpacked(message: bytes) -> bytes:
    """A CDR message as it was sent. rosbag2 can compress each one by itself."""
    return _decompress("zstd", message) if message.startswith(_ZSTD_MAGIC) else message


KINDS: dict[str, type[Container]] = {
    ".mcap": McapFile,
    ".mcap.zstd": McapFile,
    ".bag": Ros1File,
    ".bag.active": Ros1File,
    ".db3": SqliteFile,
    ".db3.zstd": SqliteFile,
}
"""By the ending of a file's name."""


def container_at(location: Location) -> Container:
    name = location.name.lower()
    return next(kind for suffix, kind in KINDS.items() if name.endswith(suffix))(location)
