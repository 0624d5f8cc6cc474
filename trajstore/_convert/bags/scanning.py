"""The first pass over a file: the times of its messages, and what its topics learn from them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._columns.malformed import MalformedError
from trajstore._convert.bags.containers import Block, Channel, Container
from trajstore._convert.bags.decoders import decoder_for
from trajstore._convert.bags.image_topics import Pictures
from trajstore._convert.bags.joint_states import QUANTITIES, JointStates
from trajstore._convert.bags.messages import Decoded
from trajstore._convert.bags.topics import Topic, Transforms
from trajstore._convert.bags.video_topics import Packets, codec_in
from trajstore._convert.reader import read_errors
from trajstore.errors import CorruptionError, MissingFileError


def path_of(topic: str) -> str:
    """A topic's name as the path of a column."""
    return "/".join(filter(None, topic.split("/")))


class Messages(NamedTuple):
    """The messages of one channel in one block."""

    channel: Channel
    logged: Ints
    """When the recorder got each, in nanoseconds."""
    places: Ints
    """Numbers that rise with their positions in the block."""
    data: tuple[bytes, ...]


def messages_in(container: Container, block: Block) -> Iterator[Messages]:
    for number, listed in block.messages.items():
        if number not in container.channels:
            raise ValueError(f"it has messages of the channel {number}, which it never declares")
        places, times, data = zip(*listed, strict=True)
        yield Messages(
            container.channels[number], np.array(times, np.int64), np.array(places), data
        )


class Times(NamedTuple):
    """The times of some usable messages of a topic, in the order of their file."""

    logged: Ints
    stamps: Ints | None
    """Those in their headers, if they have any."""
    first: int | None
    """The first at which a recording can begin, which in a video is a keyframe."""


class BlockSummary(NamedTuple):
    position: int
    earliest: dict[str, tuple[int, int]]
    """By topic: the earliest time in the log, and the earliest if headers are believed."""


@dataclass
class ScannedFile:
    number: int
    container: Container
    blocks: list[BlockSummary] = field(default_factory=list)
    times: dict[str, list[Times]] = field(default_factory=lambda: defaultdict(list))
    """By topic. The plan empties it, as the import does not need it."""
    span: tuple[int, int] | None = None
    """The first and the last time in the log, of any topic."""
    unusable: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By topic and reason: how many messages are left out, in whole or in part."""
    error: CorruptionError | MissingFileError | None = None


class Scanner:
    """Reads files, and keeps a `Topic` for each path that is `wanted`."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        self.topics: dict[str, Topic] = {}
        self.declared: dict[str, str] = {}
        """The name of each topic that a file declares, by its path."""
        self._wanted, self._count = wanted, 0

    def scan(self, container: Container) -> ScannedFile:
        file = ScannedFile(self._count, container)
        self._count += 1
        try:
            with read_errors(container.location), container.open() as opened:
                for block in container.blocks(opened):
                    file.blocks.append(BlockSummary(block.position, {}))
                    for messages in messages_in(container, block):
                        self._add(file, messages)
        except (CorruptionError, MissingFileError) as error:
            file.error = error.with_traceback(None)
        self.declared |= {path_of(x.topic): x.topic for x in container.channels.values()}
        return file

    def _add(self, file: ScannedFile, messages: Messages) -> None:
        channel, logged = messages.channel, messages.logged
        first, last = int(logged.min()), int(logged.max())
        file.span = (
            (min(first, file.span[0]), max(last, file.span[1])) if file.span else (first, last)
        )
        if not self._wanted(path := path_of(channel.topic)):
            return
        try:
            decoded = decoder_for(channel)(messages.data)
            if decoded.groups and path not in self.topics:
                self.topics[path] = _class_for(channel, decoded)(channel.topic, channel.type)
            if decoded.groups and not self.topics[path].takes(channel.type):
                raise MalformedError(f"they are {channel.type}, and not {self.topics[path].type}")
        except MalformedError as error:
            file.unusable[path, str(error)] += len(logged)
            return
        if decoded.groups:
            self._add_decoded(file, path, decoded, logged)
        reasons = (decoded.partly_unusable | decoded.unusable).values()
        file.unusable.update((path, why) for why in reasons if why)

    def _add_decoded(self, file: ScannedFile, path: str, decoded: Decoded, logged: Ints) -> None:
        stamps, rows = decoded.stamps(), np.concatenate([group.rows for group in decoded.groups])
        earliest = int(logged[rows].min()), int((logged if stamps is None else stamps)[rows].min())
        known = file.blocks[-1].earliest.get(path, earliest)
        file.blocks[-1].earliest[path] = min(earliest[0], known[0]), min(earliest[1], known[1])
        beginnings = self.topics[path].learn(decoded, logged, file.number)
        usable = np.delete(np.arange(decoded.count), list(decoded.unusable))
        first: int | None = 0
        if beginnings is not None:
            first = int(usable.searchsorted(min(beginnings))) if beginnings else None
        if len(usable):
            kept = Times(logged[usable], None if stamps is None else stamps[usable], first)
            file.times[path].append(kept)


def _class_for(channel: Channel, decoded: Decoded) -> type[Topic]:
    """A type is known by its name together with its fields, whichever package it is from."""
    name = channel.type.replace(".", "/").rpartition("/")[2]
    fields = {path: values[0] for path, values in decoded.groups[0].fields.items()}
    is_ros = channel.encoding in ("ros1", "cdr")
    if name in ("Image", "RawImage") and fields.keys() >= {"height", "width", "encoding", "step"}:
        return Pictures
    if name in ("CompressedImage", "CompressedVideo", "FFMPEGPacket") and codec_in(fields):
        return Packets
    if name in ("CompressedImage", "CompressedVideo") and "format" in fields:
        return Pictures
    if is_ros and name == "JointState" and np.ndim(fields.get("name", 0)) == 1:
        has_values = any(np.size(fields.get(quantity, ())) for quantity in QUANTITIES)
        return Topic if has_values and not len(fields["name"]) else JointStates
    if is_ros and name.lower() == "tfmessage" and fields.keys() >= set(Transforms.FIELDS):
        return Transforms
    return Topic
