"""Named versions, and the files that they keep from being deleted.

A tag needs the files that were in use at its commit. So it is enough to know from when to when each
file was in use, and the cost is the same for one tag or a thousand.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from trajstore._format.manifest import Segment

FOLDER = "tags"
FILE_NAME = re.compile(r"[0-9a-f]{32}\.arrow")


class Tag(NamedTuple):
    number: int
    """The entry whose state the tag keeps."""
    name: str
    """The name of the file in `FOLDER` that holds the state."""
    commit: int
    """The entry that made the tag."""
    time: float

    @property
    def file(self) -> str:
        return f"{FOLDER}/{self.name}"


class Pin(NamedTuple):
    """The size of a file that a tag needs, and the entries during which the file was in use."""

    size: int
    first: int
    end: int | None
    """The entry that stopped using the file, or None while it is in use."""
    earlier: tuple[tuple[int, int], ...] = ()
    """Each (first, end) from before a restore brought the file back."""

    def was_in_use(self, commits: list[int]) -> bool:
        """Whether the file was in use at one of the rising `commits`."""
        for first, end in (*self.earlier, (self.first, self.end)):
            later = commits[bisect_left(commits, first) :][:1]
            if later and (end is None or later[0] < end):
                return True
        return False


@dataclass(frozen=True)
class Tags:
    by_name: Mapping[str, Tag] = field(default_factory=dict)
    pins: Mapping[str, Pin] = field(default_factory=dict)
    """By the name of each segment file that some tag needs."""

    @property
    def held_bytes(self) -> int:
        """The size of the files that only tags still need."""
        return sum(pin.size for pin in self.pins.values() if pin.end is not None)

    def with_tags(self, new: Mapping[str, Tag], in_use: Iterable[Segment], number: int) -> "Tags":
        """The tags after entry `number` has added the `new` ones, which pin the files `in_use`."""
        pins = {file.name: Pin(file.size, number, None) for file in in_use}
        return Tags({**self.by_name, **new}, pins | dict(self.pins))

    def untagged(self, names: Collection[str]) -> tuple["Tags", dict[str, int]]:
        """The other tags, and the sizes of the files that nothing needs any more."""
        left = {name: tag for name, tag in self.by_name.items() if name not in names}
        commits = sorted(tag.commit for tag in left.values())
        pins, freed = {}, {}
        for file, pin in self.pins.items():
            if pin.was_in_use(commits):
                pins[file] = pin
            elif pin.end is not None:
                freed[file] = pin.size
        return Tags(left, pins), freed

    def after(self, entering: Iterable[Segment], leaving: Iterable[Segment], number: int) -> "Tags":
        """The tags after entry `number` has begun to use some files, and stopped using others."""
        changed = {}
        for file in entering:
            if (pin := self.pins.get(file.name)) and pin.end is not None:
                spans = (*pin.earlier, (pin.first, pin.end))
                changed[file.name] = Pin(pin.size, number, None, spans)
        for file in leaving:
            if pin := changed.get(file.name, self.pins.get(file.name)):
                changed[file.name] = pin._replace(end=number)
        return Tags(self.by_name, {**self.pins, **changed}) if changed else self
