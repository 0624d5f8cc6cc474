"""RLDS, as TFDS writes it: the format of Open X-Embodiment. One record is one episode."""

import logging
import re
from bisect import bisect_right
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from trajstore._convert import array_record, tfds, tfrecord
from trajstore._convert.documents import Fields
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Files,
    Leaf,
    Reader,
    Record,
    reading,
    visible,
)
from trajstore._display import format_names, keyword
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError

MAX_EPISODES = 1 << 32

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_CONTAINERS: dict[str, Any] = {"tfrecord": tfrecord.Shard, "array_record": array_record.Shard}

logger = logging.getLogger("trajstore")


class _Shard(NamedTuple):
    file: Location
    split: str
    episodes: int


class Rlds(Reader):
    takes = ("split",)
    ends = "where their records do"

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        info = Fields.of(file := place / "dataset_info.json")
        # An ordinary remote dataset is spared the listing.
        is_ordinary = info.text("fileFormat", "tfrecord") == "tfrecord" and not place.is_local
        names = [] if is_ordinary and "alternativeFileFormats" not in info else visible(place)
        self._container = _container(info, names)
        self._name = _dataset_name(info, names)
        self._shards = [x for split in self._splits(info) for x in self._files(split)]
        self._firsts = list(accumulate((shard.episodes for shard in self._shards), initial=0))
        self.count = self._firsts[-1]
        if self.count > MAX_EPISODES:
            raise UnsupportedError(f"{file} declares {self.count:,} episodes; the limit is 2**32")
        with reading(file := place / "features.json"):
            features = list(tfds.leaves(Fields.of(file)))
        self._steps = [one for one in features if one.path[:1] == ("steps",) and one.lengths]
        if not self._steps:
            raise UnsupportedError(f"{file} has no sequence of 'steps', so this is not RLDS")
        others = [one for one in features if one not in self._steps]
        self._metadata = [one for one in others if one.kind in ("tensor", "image")]
        if unknown := [one.key for one in others if one not in self._metadata]:
            logger.warning(
                "Leaving out the metadata %s, of an unknown kind.", format_names(unknown)
            )

    def _splits(self, info: Fields) -> list[Fields]:
        splits = {split.text("name"): split for split in info.objects("splits")}
        if self.choices.split == "all" or (self.choices.split is None and len(splits) == 1):
            return list(splits.values())
        if self.choices.split is not None or "train" not in splits:
            return [splits[self.chosen_split([*splits, "all"])]]
        others = format_names(name for name in splits if name != "train")
        logger.warning(
            "Taking the split 'train' of %s. %s can name %s.", self.place, keyword("split"), others
        )
        return [splits["train"]]

    def _files(self, split: Fields) -> list[_Shard]:
        lengths, shards = split.integers("shardLengths", []), []
        if not lengths and split.count("numBytes", 0):
            raise split.wrong("shardLengths", "the number of episodes in each shard")
        digits = max(5, len(str(len(lengths))))
        for number, length in enumerate(lengths):
            index, total = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
            fields = {"DATASET": self._name, "SPLIT": split.text("name")}
            fields |= {"FILEFORMAT": self._container, "SHARD_X_OF_Y": f"{index}-of-{total}"}
            name = split.text("filepathTemplate", "") or _TEMPLATE
            for field, text in (fields | {"SHARD_INDEX": index, "NUM_SHARDS": total}).items():
                name = name.replace(f"{{{field}}}", text)
            if length > 0:
                shards.append(_Shard(self.place / name, split.text("name"), length))
        return shards

    def parts(self) -> list[int]:
        return self._firsts[:-1]

    def file(self, number: int) -> Location:
        return self._shards[bisect_right(self._firsts, number) - 1].file

    def record(self, number: int, files: Files) -> Record:
        at = bisect_right(self._firsts, number) - 1
        shard, position = self._shards[at], number - self._firsts[at]
        records = files.held("shard", at, partial(_CONTAINERS[self._container], shard.file))
        example = tfrecord.features(records.record(position))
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
        return Record(
            leaves, {"split": shard.split} | attrs if self.choices.split == "all" else attrs
        )


def _container(info: Fields, names: list[str]) -> str:
    """A dataset may be declared in several, and be downloaded in one. `names` are its files."""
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
    """What its shards' names begin with. People rename either those or the dataset."""
    declared = info.text("name")
    splits = "|".join(re.escape(split.text("name")) for split in info.objects("splits"))
    matches = (re.fullmatch(rf"(.+)-(?:{splits})\.\w+-[0-9]+(?:-of-[0-9]+)?", x) for x in names)
    found = {match[1] for match in matches if match}
    if len(found) != 1 or declared in found:
        return declared
    [name] = found
    logger.warning("'name' in %s is %r, but its shards are named %r.", info.where, declared, name)
    return name
