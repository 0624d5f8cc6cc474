"""Deleting episodes, setting the capacity, and the upkeep that a store gets as it is written."""

import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

import numpy as np

from trajstore._arrays import Ints
from trajstore._format import log, manifest, tags
from trajstore._format.entry import Entry
from trajstore._format.header import Header
from trajstore._format.log import CommitToken
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._write import compaction, folder
from trajstore._write.commit import commit
from trajstore.errors import CorruptionError, Error, storage_errors

SETTLE_SECONDS = 0.5
"""How long a vacuum lets commits that are under way finish, before it condemns their files."""

_ORPHAN_SECONDS = 3600
_MANY_EPISODES = 10_000
_MAX_REWRITES = 8  # For one commit. The next goes on where it stopped.

logger = logging.getLogger("trajstore")


class Upkeep:
    """Called after each commit of a handle. The commit stands, so a failure here is only logged."""

    def __init__(self, source: Source, *, sweeps: bool = True) -> None:
        self._source = source
        self._damaged: set[int] = set()
        self._swept = -math.inf if sweeps else math.inf

    def __call__(self) -> None:
        source, chosen = self._source, []
        try:
            if not source.log.committed.replay_cost and time.time() - self._swept > _ORPHAN_SECONDS:
                self._swept = time.time()
                _sweep(source, _leftovers(source, _ORPHAN_SECONDS), release=False)
            for _ in range(_MAX_REWRITES):
                chosen = compaction.due(source.log.state, self._damaged)
                if not chosen:
                    break
                compaction.rewrite(source, chosen)
        except (Error, OSError) as error:
            if isinstance(error, CorruptionError):
                self._damaged.update(old.id for old in chosen if old.name in str(error))
            logger.warning("%s was written, but not tidied: %s", source.storage.url, error)


def delete(source: Source, ids: Ints, token: CommitToken) -> None:
    def propose(state: State) -> Entry | None:
        present = np.unique(ids[state.index.contains(ids)])
        return Entry(Header(removed=tuple(present.tolist()))) if len(present) else None

    commit(source, propose, token)


def settle(source: Source, added: int) -> None:
    """After many episodes were `added` at once, save those who open the store their replay."""
    if added >= _MANY_EPISODES and source.log.state.replay_cost:
        with suppress(OSError):
            commit(source, lambda _: Entry(Header(saved=True)))


def set_capacity(source: Source, capacity: int) -> None:
    def propose(state: State) -> Entry | None:
        settings = replace(state.settings, capacity=capacity)
        return None if settings == state.settings else Entry(Header(settings=settings))

    commit(source, propose)


def vacuum(source: Source) -> None:
    with storage_errors(f"vacuum {source.storage.url}"):
        if leftovers := _leftovers(source, 0):
            time.sleep(SETTLE_SECONDS)
        # These need no entry to condemn them, and the disk may have no room for one.
        for file in leftovers:
            if file.startswith(log.LOG_FOLDER):
                source.storage.delete(file)
        _sweep(source, leftovers, release=True)
        folder.remove_scratch(source.storage, only_abandoned=True)


def _leftovers(source: Source, seconds: float) -> list[str]:
    """Files of ours that the log does not know, and that are at least that old."""
    storage = source.storage
    segments = filter(manifest.FILE_NAME.fullmatch, storage.files(manifest.FOLDER))
    found = [f"{manifest.FOLDER}/{name}" for name in segments]
    tagged = filter(tags.FILE_NAME.fullmatch, storage.files(tags.FOLDER))
    found += [f"{tags.FOLDER}/{name}" for name in tagged]
    temporary = filter(log.TEMPORARY_FILE_NAME.fullmatch, storage.files(log.LOG_FOLDER))
    found += [f"{log.LOG_FOLDER}/{name}" for name in temporary]
    old = []
    for file in _unknown(source.log.refresh(), found):
        with suppress(FileNotFoundError):
            if not seconds or time.time() - storage.modified(file) >= seconds:
                old.append(file)
    return old


def _unknown(state: State, found: list[str]) -> list[str]:
    known = set(map(manifest.file_of, [*state.files, *state.retired, *state.tags.pins]))
    known.update(tag.file for tag in state.tags.by_name.values())
    return [file for file in found if file not in known]


def _sweep(source: Source, leftovers: list[str], release: bool) -> None:
    """Condemn orphans in the log before deleting them, so that a stalled writer finds out."""
    doomed = leftovers

    def propose(state: State) -> Entry | None:
        nonlocal doomed
        doomed = _unknown(state, leftovers)
        released = tuple(state.retired) if release else ()
        condemns = any(not file.startswith(log.LOG_FOLDER) for file in doomed)
        return Entry(Header(released=released, vacuum=condemns)) if released or condemns else None

    commit(source, propose)
    for file in doomed:
        source.storage.delete(file)
