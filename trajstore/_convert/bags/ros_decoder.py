"""Decodes the messages of ROS 1, and ROS 2's CDR, many at a time.

Messages whose strings and arrays have the same lengths have each field at the same offset. So one
of them is walked through, and then each field of all of them is a slice of one matrix of bytes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.malformed import MalformedError
from trajstore._convert.bags.containers import Channel, unpacked
from trajstore._convert.bags.messages import Alike, Decoded, boxed
from trajstore._convert.bags.ros_definitions import VARIES, Node, tree_of

_MISMATCH = "they do not match their definition"
_CDR_HEADER = 4
_CDR_KINDS = {b"\0\0": (">", 8), b"\0\1": ("<", 8), b"\0\6": (">", 4), b"\0\7": ("<", 4)}
"""By a message's first bytes: its byte order and its greatest alignment."""
_SIZES = {"bool": 1, "float32": 4, "float64": 8, "time": 4, "duration": 4} | {
    f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)
}


class RosDecoder:
    def __init__(self, channel: Channel) -> None:
        self._tree, self._is_cdr = tree_of(channel), channel.encoding == "cdr"
        self._leaves = list(_leaves(self._tree, ()))

    def __call__(self, messages: Sequence[bytes]) -> Decoded:
        decoded = Decoded(len(messages), vectors={x.path for x, _ in self._leaves if x.width})
        if self._is_cdr and messages[0][:1] != b"\0":
            messages = [unpacked(message) for message in messages]
        by_size = defaultdict(list)
        for row, size in enumerate(map(len, messages)):
            by_size[size].append(row)
        for size, listed in by_size.items():
            joined = b"".join([messages[row] for row in listed])
            rows, matrix = np.array(listed), np.frombuffer(joined, np.uint8).reshape(-1, size or 1)
            matrix = matrix if size else np.empty((len(rows), 0), np.uint8)
            while len(rows):
                layout = _Offsets(messages[rows[0]], self._is_cdr)
                fits = layout.walk_through(self._tree)
                is_alike = layout.matches(matrix)
                if fits:
                    alike = matrix if is_alike.all() else matrix[is_alike]
                    fields = {x.path: layout.values(alike, x, axes) for x, axes in self._leaves}
                    decoded.groups.append(Alike(rows[is_alike], fields))
                else:
                    decoded.unusable |= dict.fromkeys(rows[is_alike].tolist(), _MISMATCH)
                rows, matrix = rows[~is_alike], matrix[~is_alike]
        return decoded


def _leaves(node: Node, arrays: tuple[str, ...]) -> Iterator[tuple[Node, tuple[str, ...]]]:
    """Each field that is no message, with the paths of the arrays that give it an axis."""
    if node.length is not None:
        arrays = (*arrays, node.path)
    if node.type != "message":
        yield node, arrays
    for child in node.children:
        yield from _leaves(child, arrays)


class _Offsets:
    """Where one message has its fields."""

    def __init__(self, message: bytes, is_cdr: bool) -> None:
        self._message, self._is_cdr = message, is_cdr
        self._order, self._alignment, self._at = "<", 1, 0
        self._deciding: list[int] = []  # The offsets of the bytes that the layout depends on.
        self._spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._lengths: dict[str, list[int]] = defaultdict(list)

    def walk_through(self, tree: Node) -> bool:
        """Find the fields. Returns whether the message fits the definition."""
        if self._is_cdr:
            self._deciding += range(min(2, len(self._message)))
            if self._message[:2] not in _CDR_KINDS:
                return False
            self._order, self._alignment = _CDR_KINDS[self._message[:2]]
            self._at = _CDR_HEADER
        try:
            self._walk(tree)
        except MalformedError:
            return False
        padding = 3 if self._is_cdr else 0
        return len(self._message) - self._at <= padding

    def matches(self, matrix: Array) -> Array:
        """Which messages have the layout of the first, which is the one walked through."""
        if len(matrix) == 1:
            return np.ones(1, bool)
        deciding = matrix[:, self._deciding]
        return np.asarray((deciding == deciding[0]).all(axis=1))

    def _walk(self, node: Node) -> None:
        count = 1
        if node.length is not None:
            count = self._read_length() if node.length == VARIES else node.length
            if count > len(self._message):
                raise MalformedError(_MISMATCH)
            self._lengths[node.path].append(count)
        if node.type == "message":
            for _ in range(count):
                for child in node.children:
                    self._walk(child)
                if self._is_cdr and not node.children:
                    self._advance(1, 1)
        elif node.type == "string":
            for _ in range(count):
                size = self._read_length()
                terminator = self._is_cdr and size > 0
                self._spans[node.path].append((self._advance(size, 1), size - terminator))
        elif count:
            item = _SIZES[node.type]
            size = count * item * (2 if node.type in ("time", "duration") else node.width or 1)
            self._spans[node.path].append((self._advance(size, item), size))

    def _advance(self, size: int, item: int) -> int:
        """Pass over `size` bytes that are aligned for an `item`. Returns where they begin."""
        start = self._at + (_CDR_HEADER - self._at) % min(item, self._alignment)
        self._at = start + size
        if self._at > len(self._message):
            raise MalformedError(_MISMATCH)
        return start

    def _read_length(self) -> int:
        start = self._advance(4, 4)
        self._deciding += range(start, start + 4)
        data = self._message[start : start + 4]
        return int.from_bytes(data, "little" if self._order == "<" else "big")

    def values(self, matrix: Array, node: Node, arrays: tuple[str, ...]) -> Array:
        """A field of all the messages of `matrix`, as `Alike.fields` has it."""
        spans = self._spans[node.path]
        flat = _texts(matrix, spans) if node.type == "string" else self._numbers(matrix, node)
        if not arrays:
            return flat[:, 0]
        lengths = [self._lengths[path] or [0] for path in arrays]
        if all(len(set(each)) == 1 for each in lengths):
            return flat.reshape(len(matrix), *(each[0] for each in lengths), *flat.shape[2:])
        return boxed([_nested(items, lengths) for items in flat.tolist()])

    def _numbers(self, matrix: Array, node: Node) -> Array:
        """`[messages, items]`, and a further axis for a vector."""
        spans = self._spans[node.path] or [(0, 0)]
        if len(spans) == 1:
            data = matrix[:, spans[0][0] : sum(spans[0])]
        else:
            starts, sizes = np.array(spans).T
            offsets = np.repeat(starts - sizes.cumsum() + sizes, sizes) + np.arange(sizes.sum())
            data = matrix.take(offsets, axis=1)
        if node.type in ("time", "duration"):
            is_unsigned = node.type == "time" and not self._is_cdr
            pairs = data.view(self._order + ("u4" if is_unsigned else "i4")).astype(np.int64)
            return pairs[:, ::2] * 10**9 + pairs[:, 1::2]
        if node.type == "bool":
            return np.asarray(data != 0)
        numbers = data.view(self._order + np.dtype(node.type).str[1:])
        numbers = numbers.astype(node.type, copy=False)
        items = math.prod(numbers.shape[1:]) // (node.width or 1)
        return np.asarray(numbers.reshape(len(matrix), items, *[node.width] * bool(node.width)))


def _texts(matrix: Array, spans: list[tuple[int, int]]) -> Array:
    texts = np.empty((len(matrix), len(spans)), object)
    for column, (start, size) in enumerate(spans):
        data = matrix[:, start : start + size]
        distinct = data[:1] if len(data) == 1 or (data == data[0]).all() else data
        texts[:, column] = boxed([x.tobytes().decode(errors="backslashreplace") for x in distinct])
    return texts


def _nested(items: list[Any], lengths: list[list[int]]) -> Any:
    """Nested lists of `items`. `lengths` has those of the lists at each level, outermost first."""
    for level in reversed(lengths):
        remaining = iter(items)
        items = [list(islice(remaining, length)) for length in level]
    return items[0]
