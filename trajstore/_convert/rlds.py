"""Imports RLDS as TFDS writes it, the format of Open X-Embodiment. A record is an episode."""

import math
import re
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.schema import DTYPES, MAX_DEPTH, Column
from trajstore._columns.values import StoredValues
from trajstore._convert import convention, record_files
from trajstore._convert.json_fields import Fields
from trajstore._convert.reader import (
    MAX_BYTES,
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    check_size,
    list_names,
    read_errors,
)
from trajstore._display import format_names, keyword
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, UnsupportedError

MAX_EPISODES = 1 << 32

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_CONTAINERS: dict[str, Any] = {
    "tfrecord": record_files.TfRecordFile,
    "array_record": record_files.ArrayRecordFile,
}

Example = Mapping[str, Any]

_AS_TENSORS: dict[str, dict[str, Any]] = {
    "text": {"dtype": "string"},
    "classLabel": {"dtype": "int64"},
    "boundingBox": {"dtype": "float32", "shape": {"dimensions": ["4"]}},
}


class _RldsShard(NamedTuple):
    file: Location
    split: str
    episodes: int


class Rlds(Reader):
    options = ("split",)
    has_checksums = True
    ends = "where their records do"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        info = Fields.read(file := location / "dataset_info.json")
        # Listing a remote folder is slow, and plain TFRecord shards do not need it.
        is_ordinary = info.text("fileFormat", "tfrecord") == "tfrecord" and not location.is_local
        names = [] if is_ordinary and "alternativeFileFormats" not in info else list_names(location)
        self._container = _container(info, names)
        self._name = _dataset_name(info, names)
        if self._name != (declared := info.text("name")):
            self.decisions.append(
                f"'name' in {info.where} is {declared!r}, but its shards are named {self._name!r}, "
                "and are taken."
            )
        self._shards = [x for split in self._splits(info) for x in self._shards_of(split)]
        self._firsts = list(accumulate((shard.episodes for shard in self._shards), initial=0))
        self.count = self._firsts[-1]
        if self.count > MAX_EPISODES:
            raise UnsupportedError(f"{file} declares {self.count:,} episodes; the limit is 2**32")
        with read_errors(file := location / "features.json"):
            features = list(_features(Fields.read(file)))
        self._steps = [one for one in features if one.path[:1] == ("steps",) and one.lengths]
        if not self._steps:
            raise UnsupportedError(f"{file} has no sequence of 'steps', so this is not RLDS")
        others = [one for one in features if one not in self._steps]
        self._metadata = [one for one in others if one.kind in ("tensor", "image")]
        for one in others:
            if one not in self._metadata:
                self.left_out[one.key] = f"metadata of the unknown kind {one.kind!r}"

    def _splits(self, info: Fields) -> list[Fields]:
        splits = {split.text("name"): split for split in info.objects("splits")}
        if self.choices.split == "all" or (self.choices.split is None and len(splits) == 1):
            return list(splits.values())
        if self.choices.split is not None or "train" not in splits:
            return [splits[self.require_split([*splits, "all"])]]
        for name in splits:
            if name != "train":
                self.left_out[f"the split {name!r}"] = (
                    f"'train' is the default; {keyword('split', 'all')} takes every split"
                )
        return [splits["train"]]

    def _shards_of(self, split: Fields) -> list[_RldsShard]:
        lengths, shards = split.integers("shardLengths", []), []
        if not lengths and split.count("numBytes", 0):
            raise split.error("shardLengths", "the number of episodes in each shard")
        digits = max(5, len(str(len(lengths))))
        for number, length in enumerate(lengths):
            index, total = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
            fields = {"DATASET": self._name, "SPLIT": split.text("name")}
            fields |= {"FILEFORMAT": self._container, "SHARD_X_OF_Y": f"{index}-of-{total}"}
            name = split.text("filepathTemplate", "") or _TEMPLATE
            for field, text in (fields | {"SHARD_INDEX": index, "NUM_SHARDS": total}).items():
                name = name.replace(f"{{{field}}}", text)
            if length > 0:
                shards.append(_RldsShard(self.location / name, split.text("name"), length))
        return shards

    def parts(self) -> list[int]:
        return self._firsts[:-1]

    def file(self, number: int) -> Location:
        return self._shards[bisect_right(self._firsts, number) - 1].file

    def shared_files(self) -> list[Location]:
        return [self.location / "dataset_info.json", self.location / "features.json"]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        at = bisect_right(self._firsts, number) - 1
        shard, position = self._shards[at], number - self._firsts[at]
        records = files.get("shard", at, partial(_CONTAINERS[self._container], shard.file))
        example = record_files.parse_example(records.record(position))
        if position == shard.episodes - 1 and (count := records.count()) > shard.episodes:
            raise UnsupportedError(
                f"{shard.file} goes on after the {shard.episodes} episodes that dataset_info.json "
                f"gives it: make that {count} in its 'shardLengths' there"
            )
        stored = [x for key, x in example.items() if key.startswith("steps/")]
        if not any(x.strings.values or any(x.floats.values) or x.integers.values for x in stored):
            raise EmptyEpisodeError(f"record {position} of {shard.file} has no steps")
        leaves = {"/".join(x.path[1:]): Leaf(partial(x.rows, example)) for x in self._steps}
        if "is_last" in leaves and "is_terminal" in leaves and "truncated" not in leaves:
            last, terminal = leaves["is_last"].load, leaves["is_terminal"].load
            leaves["truncated"] = Leaf(lambda: (last() != 0) & (terminal() == 0))

        attrs: dict[str, Any] = {}
        for feature in self._metadata:
            branch = attrs
            for key in feature.path[:-1]:
                branch = branch.setdefault(key, {})
            branch[feature.path[-1]] = feature.value(example)
        if isinstance(own := attrs.get("episode_metadata"), dict) and own.keys().isdisjoint(attrs):
            attrs = attrs.pop("episode_metadata") | attrs
        return SourceRecord(
            leaves, {"split": shard.split} | attrs if self.choices.split == "all" else attrs
        )


def _container(info: Fields, names: list[str]) -> str:
    """Whether to read "tfrecord" or "array_record" shards, given the `names` of the files.

    A dataset may declare both, and be downloaded in only one.
    """
    declared = [info.text("fileFormat", "tfrecord"), *info.items("alternativeFileFormats", [])]
    present = [kind for kind in _CONTAINERS if any(f".{kind}-" in name for name in names)]
    known = [kind for kind in _CONTAINERS if kind in declared]
    if chosen := [kind for kind in known if kind in present] or present or known:
        return chosen[0]
    raise UnsupportedError(
        f"'fileFormat' in {info.where} is {declared[0]!r}, and only {format_names(_CONTAINERS)} "
        "are read"
    )


def _dataset_name(info: Fields, names: list[str]) -> str:
    """The name with which the shards' names begin. It may differ from the declared one."""
    declared = info.text("name")
    splits = "|".join(re.escape(split.text("name")) for split in info.objects("splits"))
    matches = (re.fullmatch(rf"(.+)-(?:{splits})\.\w+-[0-9]+(?:-of-[0-9]+)?", x) for x in names)
    found = {match[1] for match in matches if match}
    return found.pop() if len(found) == 1 else declared


@dataclass(frozen=True)
class Feature:
    """A leaf of `features.json`. An example stores its values flat, even inside sequences."""

    path: tuple[str, ...]
    kind: str
    dtype: str
    shape: tuple[int, ...]
    """-1 where a size is unknown."""
    encoding: str
    lengths: tuple[int, ...]
    """The lengths of the sequences around the feature, outermost first; -1 if they vary."""

    @cached_property
    def key(self) -> str:
        return "/".join(self.path)

    def rows(self, example: Example) -> Any:
        """The rows of a feature that has a value for each step."""
        items, inner = self._items(example), self.lengths[1:]
        shape = (*inner, *self.shape)
        if self.dtype == "string" and not shape:
            return convention.decode_texts(items)
        if self.kind == "image" and not inner:
            return items
        rows = self._nest(example, items.load(self.key) if type(items) is StoredValues else items)
        if self.dtype == "string" or (-1 in inner and shape.count(-1) > 1):
            return convention.as_column(self.key, Column("json"), convention.to_json(rows))
        if -1 not in shape:
            return np.asarray(rows).reshape(len(rows), *shape)
        if -1 in shape[1:]:
            return rows  # The arrays may still all have one shape.
        lists = [np.asarray(row, self.dtype) for row in rows]
        return convention.as_column(self.key, Column("list", self.dtype, shape[1:]), lists)

    def value(self, example: Example) -> Any:
        """The value of a feature of the whole episode. None if it is optional and absent."""
        if self.key not in example and not any(x.startswith(f"{self.key}/") for x in example):
            return None
        items = self._items(example)
        items = self._nest(example, items.rows if type(items) is StoredValues else items)
        return items if self.lengths else items[0] if len(items) else []

    def _nest(self, example: Example, items: Any) -> Any:
        """Restore the nested sequences of a ragged feature from its flat items."""
        for level in reversed(range(len(self.lengths) - 1)):
            lengths = list(example[f"{self.key}/ragged_row_lengths_{level}"].integers.values)
            if sum(lengths) != len(items) or min(lengths, default=0) < 0:
                raise ValueError(f"the lengths of {self.key!r} do not add up")
            items = [items[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]
        return items

    def _items(self, example: Example) -> Any:
        """All the feature's values in an example, one after another."""
        if self.kind not in ("tensor", "image"):
            raise UnsupportedError(f"{self.key!r} is a {self.kind}, which cannot be imported")
        suffix = "/ragged_flat_values" * (len(self.lengths) > 1)
        if not any(self.key + end + suffix in example for end in ("", "/value")):
            raise CorruptionError(f"features.json declares {self.key!r}, which the record lacks")
        if self.kind == "image":
            files, column = list(example[self.key + suffix].strings.values), None
            if -1 not in self.shape:
                column = Column._validated("image", self.dtype, self.shape, False)
            return convention.frames(self.key, files, column)
        if self.encoding != "none" and self.shape.count(-1) > 1:
            sizes = list(example[f"{self.key}/shape{suffix}"].integers.values)
            shapes = np.reshape(sizes, (-1, len(self.shape))).tolist()
            cells = example[f"{self.key}/value{suffix}"].strings.values
            return list(self._unpack(cells, shapes))
        stored = example[self.key + suffix]
        if self.encoding != "none":
            cells = stored.strings.values
            if -1 in self.shape:
                return list(self._unpack(cells, [self.shape] * len(cells)))
            check_size(repr(self.key), (len(cells), *self.shape), self.dtype)
            arrays = list(self._unpack(cells, [self.shape] * len(cells)))
            return np.array(arrays, self.dtype).reshape(len(cells), *self.shape)
        if self.dtype == "string" and not self.shape:
            return list(stored.strings.values)
        flat = self._flat_values(stored)
        if -1 in self.shape and self.lengths:
            raise UnsupportedError(f"{self.key!r} does not say how long each of its values is")
        return flat.reshape(1, *self.shape) if -1 in self.shape else flat.reshape(-1, *self.shape)

    def _flat_values(self, stored: Any) -> Array:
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

    def _unpack(self, cells: Any, shapes: list[Any]) -> Iterator[Array]:
        """The arrays in cells of raw or zlib-compressed bytes."""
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


def _features(
    node: Fields, path: tuple[str, ...] = (), lengths: tuple[int, ...] = ()
) -> Iterator[Feature]:
    """The leaves under a node of `features.json`."""
    if len(path) + len(lengths) > MAX_DEPTH:
        raise RecursionError
    if "featuresDict" in node:
        for name, child in node.object("featuresDict").object("features", {}).members().items():
            yield from _features(child, (*path, name), lengths)
    elif "sequence" in node:
        sequence = node.object("sequence")
        length = sequence.integer("length", -1)
        yield from _features(sequence.object("feature"), path, (*lengths, length))
    elif "video" in node:
        length, *frame = node.object("video").object("shape").integers("dimensions")
        yield Feature(path, "image", "uint8", tuple(frame), "none", (*lengths, length))
    else:
        yield _leaf_feature(node, path, lengths)


def _leaf_feature(node: Fields, path: tuple[str, ...], lengths: tuple[int, ...]) -> Feature:
    kinds = [key for key, value in node.values.items() if isinstance(value, dict)]
    if not kinds:
        raise CorruptionError(f"{node.where} does not say what kind of feature {node.prefix!r} is")
    kind = next((key for key in ("tensor", "image", *_AS_TENSORS) if key in kinds), kinds[0])
    spec = node.object(kind)
    if kind in _AS_TENSORS:
        kind, spec = "tensor", Fields(node.where, _AS_TENSORS[kind])
    shape = tuple(spec.object("shape", {}).integers("dimensions", []))
    dtype = spec.text("dtype") if kind == "tensor" else spec.text("dtype", "uint8")
    if kind in ("tensor", "image") and dtype not in (*DTYPES, "string"):
        raise spec.error("dtype", "a known type")
    return Feature(path, kind, dtype, shape, spec.text("encoding", "none").lower(), lengths)
