"""The JSON header of a file of the log. `docs/format.md` explains each field.

JSON is parsed and checked here, once. All other code works with these frozen values.
"""

import math
import os
import platform
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from trajstore._checksums import crc32c
from trajstore._columns import codec_table
from trajstore._columns.codecs import Config
from trajstore._format import tags
from trajstore._format.manifest import FILE_NAME
from trajstore._format.tags import Pin, Tag, Tags
from trajstore._system import process_exists
from trajstore.errors import UnsupportedError

FORMAT = 1
MAX_NUMBER = 1 << 48
"""Ids, steps and rows stay below this, so that their sums never overflow."""

Record = dict[str, Any]

TIME_FEATURE = "time"
ATTRS_FEATURE = "attrs"
COLUMNS_FEATURE = "columns"
METADATA_FEATURE = "metadata"
OPTIONAL_FEATURE = "optional"
SIGNALS_FEATURE = "signals"
TRIM_FEATURE = "trim"
VALUES_FEATURE = "values"
VERSIONS_FEATURE = "versions"

KNOWN_FEATURES = frozenset(
    {
        TIME_FEATURE,
        *codec_table.FEATURES,
        ATTRS_FEATURE,
        COLUMNS_FEATURE,
        METADATA_FEATURE,
        OPTIONAL_FEATURE,
        SIGNALS_FEATURE,
        TRIM_FEATURE,
        VALUES_FEATURE,
        VERSIONS_FEATURE,
    }
)

MAX_WRITERS = 1024
"""How many writers a state remembers. The one that has been silent longest goes first."""
SILENT_SECONDS = 3600
"""After this long without a commit, a writer counts as gone."""

_MACHINE = f"{crc32c(platform.node().encode()):08x}"


class WriterRecord(NamedTuple):
    """A writer's last commit."""

    uuid: str
    number: int
    time: float
    running: tuple[int, ...]
    """The episodes that it will continue. One listed here and not in the index was deleted."""


class JobProgress(NamedTuple):
    """Which job is making a store, and how many of its items are done."""

    job: str
    done: int


@dataclass(frozen=True)
class Settings:
    """The settings of a store. An entry that has them replaces them all."""

    capacity: int | None = None
    encodings: Mapping[str, Config | None] = field(default_factory=dict)
    unfinished: JobProgress | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    pending_encodings: Mapping[str, Any] = field(default_factory=dict)
    """For the columns that are yet to come, as `Encodings.record` gives them."""
    history_start: int = 0
    """The entries before this one may have been pruned, by a vacuum or under a capacity."""
    unknown: Mapping[str, Any] = field(default_factory=dict)
    """Settings that a later release wrote, which are handed on as they are."""

    @classmethod
    def parse(cls, record: Record) -> Self:
        rest = dict(record)
        capacity = rest.pop("capacity", None)
        encodings = rest.pop("encodings", {})
        job = rest.pop("unfinished", None)
        metadata = dict(rest.pop("metadata", {}).items())
        pending = {key: dict(x.items()) for key, x in rest.pop("pending_encodings", {}).items()}
        history_start = _natural(rest.pop("history_start", 0))
        configs = [*encodings.values(), *pending.get("codecs", {}).values()]
        if capacity is not None and (type(capacity) is not int or capacity < 1):
            raise ValueError("its capacity is not a positive integer")
        if any(config and "id" not in config for config in configs):
            raise ValueError("it has an encoding without an id")
        if not all(map(is_max_age, pending.get("signals", {}).values())):
            raise ValueError("it has a signal whose age is not a number of seconds")
        progress = None if job is None else JobProgress(str(job["job"]), _natural(job["done"]))
        return cls(capacity, encodings, progress, metadata, pending, history_start, rest)

    @property
    def features(self) -> frozenset[str]:
        """The additions to the format that these settings need."""
        needed = codec_table.features_of(self.encodings)
        if self.pending_encodings.keys() & {"optional", "signals"}:
            needed |= {OPTIONAL_FEATURE}
        if "signals" in self.pending_encodings:
            needed |= {SIGNALS_FEATURE}
        return needed | {METADATA_FEATURE} if self.metadata else needed

    def record(self) -> Record:
        progress = self.unfinished and self.unfinished._asdict()
        known = vars(self) | {"unfinished": progress, "unknown": None}
        return {**self.unknown, **_without_empty(known)}


class Retired(NamedTuple):
    """When a segment lost its last piece, and the size of its file."""

    time: float
    size: int


@dataclass(frozen=True)
class CheckpointSummary:
    """What a checkpoint keeps of the entries before it."""

    next_episode: int
    retired: Mapping[str, Retired]
    writers: Mapping[str, WriterRecord]
    last_vacuum: int
    tags: Tags = field(default_factory=Tags)

    @classmethod
    def parse(cls, record: Record) -> Self:
        retired = {
            _segment_name(name): Retired(float(since["time"]), _natural(since["size"]))
            for name, since in record["retired"].items()
        }
        writers = {name: _parse_writer(last) for name, last in record["writers"].items()}
        pins = {
            _segment_name(name): _parse_pin(pin) for name, pin in record.get("pins", {}).items()
        }
        kept = Tags(_parse_tags(record.get("tags", {})), pins)
        return cls(
            _natural(record["next_episode"]), retired, writers, int(record["vacuumed"]), kept
        )

    def record(self) -> Record:
        pins = {name: pin if pin.earlier else pin[:3] for name, pin in self.tags.pins.items()}
        return {
            "next_episode": self.next_episode,
            "retired": {name: since._asdict() for name, since in self.retired.items()},
            "writers": {name: last._asdict() for name, last in self.writers.items()},
            "vacuumed": self.last_vacuum,
        } | _without_empty({"tags": _tag_records(self.tags.by_name), "pins": pins})


@dataclass(frozen=True)
class Header:
    """All that an entry says, apart from its schema, segments and pieces."""

    # The change, which a commit proposes.
    features: frozenset[str] = frozenset()
    settings: Settings | None = None
    next_episode: int = 0
    running: tuple[int, ...] = ()
    retired: tuple[str, ...] = ()
    removed: tuple[int, ...] = ()
    trimmed: tuple[tuple[int, int], ...] = ()
    released: tuple[str, ...] = ()
    vacuum: bool = False
    saved: bool = False
    checkpoint: CheckpointSummary | None = None
    replaced: tuple[int, ...] = ()
    attrs: tuple[tuple[int, str], ...] = ()
    reset: bool = False
    tagged: Mapping[str, Tag] = field(default_factory=dict)
    untagged: tuple[str, ...] = ()

    # The entry's place in the log, which the log fills in.
    store: str = ""
    number: int = -1
    uuid: str = ""
    parent: str | None = None
    time: float = 0
    writer: str | None = None

    @classmethod
    def parse(cls, record: Record) -> Self:
        _check_supported(record)
        is_checkpoint = "checkpoint" in record
        trimmed = record.get("trimmed", ())
        return cls(
            features=frozenset(record["features"]),
            settings=Settings.parse(record["settings"]) if "settings" in record else None,
            next_episode=_natural(record.get("next_episode", 0)),
            running=_naturals(record.get("running", ())),
            retired=tuple(map(_segment_name, record.get("retired", ()))),
            removed=tuple(sorted(_naturals(record.get("removed", ())))),
            trimmed=tuple(sorted((_natural(episode), _natural(step)) for episode, step in trimmed)),
            released=tuple(map(_segment_name, record.get("released", ()))),
            vacuum=bool(record.get("vacuum")),
            saved=bool(record.get("saved")),
            checkpoint=CheckpointSummary.parse(record["checkpoint"]) if is_checkpoint else None,
            replaced=tuple(sorted(_naturals(record.get("replaced", ())))),
            attrs=tuple((_natural(key), str(text)) for key, text in record.get("attrs", ())),
            reset=bool(record.get("reset")),
            tagged=_parse_tags(record.get("tagged", {})),
            untagged=tuple(map(str, record.get("untagged", ()))),
            store=str(record["store"]),
            number=_natural(record["number"]),
            uuid=str(record["uuid"]),
            parent=None if is_checkpoint else record["parent"],
            time=0 if is_checkpoint else float(record["time"]),
            writer=str(record["writer"]) if "writer" in record else None,
        )

    def record(self) -> Record:
        # The uuid comes early, so that the first bytes of a file tell which entry it is.
        record: Record = {"format": FORMAT, "features": sorted(self.features)}
        record |= {"store": self.store, "number": self.number, "uuid": self.uuid}
        if self.checkpoint is None:
            record |= {"parent": self.parent, "time": self.time}
        else:
            record["checkpoint"] = self.checkpoint.record()
        if self.settings is not None:
            record["settings"] = self.settings.record()
        optional = {name: getattr(self, name) for name in _OPTIONAL}
        return record | _without_empty(optional | {"tagged": _tag_records(self.tagged)})


_OPTIONAL = (
    *("writer", "next_episode", "running", "retired", "removed", "trimmed", "released"),
    *("vacuum", "saved", "replaced", "attrs", "reset", "untagged"),
)


def is_max_age(value: Any) -> bool:
    return value is None or (type(value) is float and 0 <= value < math.inf)


def writer_name(token: str) -> str:
    """A writer's name in the log. It holds the machine and the process id, for `is_alive`."""
    return f"{_MACHINE}-{os.getpid()}-{token}"


def is_recording(name: str, record: WriterRecord) -> bool:
    """Whether a writer has running episodes, and has not been killed or fallen silent."""
    return bool(record.running) and is_alive(name, record)


def is_alive(name: str, record: WriterRecord) -> bool:
    """Whether a writer committed lately and, if it is on this machine, its process still exists."""
    if time.time() - record.time > SILENT_SECONDS:
        return False
    local = re.match(rf"{_MACHINE}-([1-9][0-9]{{0,8}})-", name)
    return local is None or process_exists(int(local[1]))


def _check_supported(record: Record) -> None:
    if record["format"] > FORMAT:
        raise UnsupportedError(
            f"the store has format version {record['format']}, and this trajstore reads up to "
            f"version {FORMAT}: upgrade it"
        )
    if unknown := sorted(set(record["features"]) - KNOWN_FEATURES):
        raise UnsupportedError(f"the store needs the features {unknown}: upgrade trajstore")


def _parse_writer(record: Record) -> WriterRecord:
    number, running = _natural(record["number"]), _naturals(record["running"])
    return WriterRecord(str(record["uuid"]), number, float(record["time"]), running)


def _parse_tags(records: Record) -> dict[str, Tag]:
    parsed = {}
    for name, record in records.items():
        if not tags.FILE_NAME.fullmatch(record["name"]):
            raise ValueError("it names a file that cannot be a tag's")
        number, commit = _naturals([record["number"], record["commit"]])
        parsed[name] = Tag(number, record["name"], commit, float(record["time"]))
    return parsed


def _tag_records(by_name: Mapping[str, Tag]) -> Record:
    return {name: tag._asdict() for name, tag in by_name.items()}


def _parse_pin(record: list[Any]) -> Pin:
    size, first, end, earlier = record if len(record) > 3 else [*record, ()]
    spans = tuple((_natural(since), _natural(until)) for since, until in earlier)
    return Pin(_natural(size), _natural(first), None if end is None else _natural(end), spans)


def _natural(value: Any) -> int:
    if type(value) is not int or not 0 <= value < MAX_NUMBER:
        raise ValueError("its header has a number that is negative, too large or not whole")
    return value


def _naturals(values: Any) -> tuple[int, ...]:
    return tuple(map(_natural, values))


def _segment_name(name: Any) -> str:
    if not FILE_NAME.fullmatch(f"{name}.zarr.zip"):
        raise ValueError("it names a segment that cannot be one")
    return str(name)


def _without_empty(record: Record) -> Record:
    return {key: value for key, value in record.items() if value}
