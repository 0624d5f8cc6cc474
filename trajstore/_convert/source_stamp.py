"""Tells whether a source's files have changed, so that an import never mixes two sources."""

import hashlib
import os
from collections.abc import Iterator
from typing import Any

from trajstore._convert.reader import Reader
from trajstore._storage.location import Location
from trajstore._system import map_tasks

_VERSION_KEYS = ["size", "ETag", "etag", "generation", "blob_id"]
_VERSION_KEYS += ["Last-Modified", "LastModified", "mtime", "created"]
"""What fsspec's file systems call the facts that change with a file's contents."""


class SourceStamp:
    """A digest of the sizes and times of the files from which the first episodes come.

    Later episodes' files do not count, so a download may be finished or repaired meanwhile.
    """

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._count, self._digest = 0, ""
        self._seen: set[str] = set()

    def after(self, count: int) -> str:
        """The digest for the first `count` episodes. Each file is looked at only once."""
        if count < self._count:
            self._count, self._digest, self._seen = 0, "", set()
        reader = self._reader
        files = reader.shared_files() if count > self._count == 0 else []
        files += [file for number in range(self._count, count) for file in reader.files_of(number)]
        new = {file.path: file for file in files if file.path not in self._seen}
        digest = self._digest
        for stamp in map_tasks(_stamp, list(new.values()), at_once=not reader.location.is_local):
            digest = hashlib.sha256(f"{digest} {stamp}".encode()).hexdigest()
        self._count, self._digest = count, digest
        self._seen.update(new)
        return digest


def _stamp(location: Location) -> str:
    """The sizes and times of a file, or of all the files in a folder. A missing one has none."""
    try:
        facts = (
            _local_facts(location.path) if location.is_local else location.attempt(_remote_facts)
        )
        return repr(sorted(facts))
    except FileNotFoundError:
        return ""


def _local_facts(path: str) -> Iterator[tuple[Any, ...]]:
    inside = [f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names]
    for file in inside or [path]:
        status = os.stat(file)
        yield file, status.st_size, status.st_mtime_ns


def _remote_facts(fs: Any, address: str) -> list[tuple[Any, ...]]:
    info = fs.info(address)
    found = fs.find(address, detail=True) if info["type"] == "directory" else {"": info}
    return [(name, *(str(x.get(key)) for key in _VERSION_KEYS)) for name, x in found.items()]
