"""The features that TFDS describes in `features.json`, and their values in an example."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.schema import MAX_DEPTH, Column
from trajstore._columns.values import StoredValues
from trajstore._convert import convention
from trajstore._convert.documents import Fields
from trajstore._convert.reader import MAX_BYTES, check_size
from trajstore.errors import CorruptionError, UnsupportedError

Example = Mapping[str, Any]

_AS_TENSORS: dict[str, dict[str, Any]] = {
    "text": {"dtype": "string"},
    "classLabel": {"dtype": "int64"},
    "boundingBox": {"dtype": "float32", "shape": {"dimensions": ["4"]}},
}


@dataclass(frozen=True)
class Feature:
    """A leaf of the tree. Its values are stored flat, however many sequences it lies in."""

    path: tuple[str, ...]
    kind: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where a size is unknown."""
    encoding: str
    lengths: tuple[int, ...]
    """Of the sequences around it, outermost first. -1 if free."""

    @cached_property
    def key(self) -> str:
        return "/".join(self.path)

    def rows(self, example: Example) -> Any:
        """Those of a feature of the steps."""
        items, inner = self._items(example), self.lengths[1:]
        shape = (*inner, *self.shape)
        if self.dtype == "string" and not shape:
            return convention.texts(items)
        if self.kind == "image" and not inner:
            return items
        rows = self._nested(example, items.load(self.key) if type(items) is StoredValues else items)
        if self.dtype == "string" or (-1 in inner and shape.count(-1) > 1):
            return convention.declared(self.key, Column("json"), convention.plain(rows))
        if -1 not in shape:
            return np.asarray(rows).reshape(len(rows), *shape)
        if -1 in shape[1:]:
            return rows  # Arrays that may well be of one shape.
        lists = [np.asarray(row, self.dtype) for row in rows]
        return convention.declared(self.key, Column("list", self.dtype, shape[1:]), lists)

    def value(self, example: Example) -> Any:
        """That of a feature of the whole episode: None if it is optional and absent."""
        if self.key not in example and not any(x.startswith(f"{self.key}/") for x in example):
            return None
        items = self._items(example)
        items = self._nested(example, items.rows if type(items) is StoredValues else items)
        return items if self.lengths else items[0] if len(items) else []

    def _nested(self, example: Example, items: Any) -> Any:
        for level in reversed(range(len(self.lengths) - 1)):
            lengths = list(example[f"{self.key}/ragged_row_lengths_{level}"].integers.values)
            if sum(lengths) != len(items) or min(lengths, default=0) < 0:
                raise ValueError(f"the lengths of {self.key!r} do not add up")
            items = [items[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]
        return items

    def _items(self, example: Example) -> Any:
        """All its values, one after another."""
        if self.kind not in ("tensor", "image"):
            raise UnsupportedError(f"{self.key!r} is a {self.kind}, which cannot be imported")
        suffix = "/ragged_flat_values" * (len(self.lengths) > 1)
        if not any(self.key + end + suffix in example for end in ("", "/value")):
            raise CorruptionError(f"features.json declares {self.key!r}, which the record lacks")
        if self.kind == "image":
            files, column = list(example[self.key + suffix].strings.values), None
            if -1 not in self.shape:
                column = Column._checked("image", self.dtype, self.shape, False)
            return convention.frames(self.key, files, column)
        if self.encoding != "none" and self.shape.count(-1) > 1:
            sizes = list(example[f"{self.key}/shape{suffix}"].integers.values)
            shapes = np.reshape(sizes, (-1, len(self.shape))).tolist()
            cells = example[f"{self.key}/value{suffix}"].strings.values
            return list(self._unpacked(cells, shapes))
        stored = example[self.key + suffix]
        if self.encoding != "none":
            cells = stored.strings.values
            if -1 in self.shape:
                return list(self._unpacked(cells, [self.shape] * len(cells)))
            check_size(repr(self.key), (len(cells), *self.shape), self.dtype)
            arrays = list(self._unpacked(cells, [self.shape] * len(cells)))
            return np.array(arrays, self.dtype).reshape(len(cells), *self.shape)
        if self.dtype == "string" and not self.shape:
            return list(stored.strings.values)
        flat = self._flat(stored)
        if -1 in self.shape and self.lengths:
            raise UnsupportedError(f"{self.key!r} does not say how long each of its values is")
        return flat.reshape(1, *self.shape) if -1 in self.shape else flat.reshape(-1, *self.shape)

    def _flat(self, stored: Any) -> Array:
        if self.dtype == "string":
            return np.fromiter(stored.strings.values, object)
        if "float" in self.dtype:
            dtype = "float32" if self.dtype == "bfloat16" else self.dtype
            return np.frombuffer(b"".join(stored.floats.values), "<f4").astype(dtype)
        integers = np.fromiter(stored.integers.values, np.int64, len(stored.integers.values))
        cast = integers.astype(self.dtype)
        if (cast.astype(np.int64) != integers).any():
            raise ValueError(f"{self.key!r} has a value that is no {self.dtype}")
        return cast

    def _unpacked(self, cells: Any, shapes: list[Any]) -> Iterator[Array]:
        room = MAX_BYTES
        for cell, shape in zip(cells, shapes, strict=True):
            if self.encoding == "zlib":
                size = math.prod(shape) * np.dtype(self.dtype).itemsize
                inflater = zlib.decompressobj()
                cell = inflater.decompress(cell, (room if size < 0 else min(size, room)) + 1)
                check_size(repr(self.key), [MAX_BYTES - (room := room - len(cell))], "u1")
                if not inflater.eof:
                    raise ValueError(f"a value of {self.key!r} is not of its declared size")
            yield np.frombuffer(cell, self.dtype).reshape(shape)


def leaves(
    node: Fields, path: tuple[str, ...] = (), lengths: tuple[int, ...] = ()
) -> Iterator[Feature]:
    if len(path) + len(lengths) > MAX_DEPTH:
        raise RecursionError
    if "featuresDict" in node:
        for name, child in node.object("featuresDict").object("features", {}).members().items():
            yield from leaves(child, (*path, name), lengths)
    elif "sequence" in node:
        sequence = node.object("sequence")
        length = sequence.integer("length", -1)
        yield from leaves(sequence.object("feature"), path, (*lengths, length))
    elif "video" in node:
        length, *frame = node.object("video").object("shape").integers("dimensions")
        yield Feature(path, "image", "uint8", tuple(frame), "none", (*lengths, length))
    else:
        yield _leaf(node, path, lengths)


def _leaf(node: Fields, path: tuple[str, ...], lengths: tuple[int, ...]) -> Feature:
    kinds = [key for key, value in node.values.items() if isinstance(value, dict)]
    if not kinds:
        raise CorruptionError(f"{node.where} does not say what kind of feature {node.prefix!r} is")
    kind = next((key for key in ("tensor", "image", *_AS_TENSORS) if key in kinds), kinds[0])
    spec = node.object(kind)
    if kind in _AS_TENSORS:
        kind, spec = "tensor", Fields(node.where, _AS_TENSORS[kind])
    shape = tuple(spec.object("shape", {}).integers("dimensions", []))
    dtype = spec.text("dtype") if kind == "tensor" else spec.text("dtype", "uint8")
    return Feature(path, kind, dtype, shape, spec.text("encoding", "none").lower(), lengths)
