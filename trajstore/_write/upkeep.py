"""The tidying that a store gets as it is written, and `vacuum`."""

import json
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._format import log, manifest, tags
from trajstore._format.attributes import parse_attrs
from trajstore._format.entry import Entry, decode
from trajstore._format.header import ATTRS_FEATURE, Header
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._write import compaction, folder
from trajstore._write.transaction import DISK_FULL, Transaction
from trajstore.errors import CorruptionError, Error, storage_errors

SETTLE_SECONDS = 0.5
"""How long a vacuum lets commits that are under way finish, before it deletes their files."""
_ORPHAN_SECONDS = 3600
_MANY_EPISODES = 10_000
_MAX_REWRITES = 8  # After one commit. The next commit's upkeep does the rest.

logger = logging.getLogger("trajstore")


class Upkeep:
    """Called after each commit of a handle: compacts, and now and then deletes old orphans.

    The commit is made already, so a failure here is only logged.
    """

    def __init__(self, source: Source, *, deletes_orphans: bool = True) -> None:
        self._source = source
        self._damaged: set[int] = set()
        """The ids of the segments that could not be read, and are not tried again."""
        self._last_search = -math.inf if deletes_orphans else math.inf

    def __call__(self) -> None:
        source, url, due = self._source, self._source.storage.url, []
        try:
            # A state has nothing to replay if its commit wrote a checkpoint.
            wrote_checkpoint = not source.log.committed.replay_cost
            if wrote_checkpoint and time.time() - self._last_search > _ORPHAN_SECONDS:
                self._last_search = time.time()
                _delete_orphans(source, _orphans(source, _ORPHAN_SECONDS), and_retired=False)
            for _ in range(_MAX_REWRITES):
                due = compaction.segments_due(source.log.state, self._damaged)
                if not due:
                    break
                compaction.rewrite(source, due)
        except (Error, OSError) as error:
            damaged_file = error.file if isinstance(error, CorruptionError) else None
            for segment in due:
                if damaged_file and any(damaged_file.endswith(x.file) for x in segment.parts):
                    self._damaged.add(segment.id)
            logger.warning("%s was written, but not tidied: %s", url, error)


def request_checkpoint(source: Source, added: int) -> None:
    """After many episodes were `added` at once, write a checkpoint for a fast opening."""
    if added >= _MANY_EPISODES and source.log.state.replay_cost:
        with suppress(OSError):
            Transaction(source).commit(lambda _: Entry(Header(saved=True)))


def vacuum(source: Source) -> None:
    with storage_errors(f"vacuum {source.storage.url}"):
        if orphans := _orphans(source, 0):
            time.sleep(SETTLE_SECONDS)
        # The log's temporary files can go without a commit, for which the disk may have no room.
        for file in orphans:
            if file.startswith(log.LOG_FOLDER):
                source.storage.delete(file)
        _delete_orphans(source, orphans, and_retired=True)
        folder.remove_scratch(source.storage, folder.ScratchStatus.ABANDONED)


def forget_deleted(source: Source) -> None:
    """If the log holds anything that was deleted, replace all of it by new checkpoints.

    It takes two, since the log is pruned only behind the older of the last two.
    """

    def start_history(state: State) -> Entry:
        settings = replace(state.settings, history_start=state.number + 1)
        return Entry(Header(settings=settings, saved=True))

    url = source.storage.url
    with storage_errors(f"vacuum {url}"):
        if not _log_has_deleted_data(source):
            return
        folder.remove_scratch(source.storage, folder.ScratchStatus.STOPPED)
        try:
            for propose in (start_history, lambda _: Entry(Header(saved=True))):
                Transaction(source).commit(propose)
                # A commit ignores a checkpoint that fails, so it is written again for the error.
                source.log.write_checkpoint(source.log.committed)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            logger.warning("The log of %s keeps deleted attributes, since the disk is full.", url)


def _log_has_deleted_data(source: Source) -> bool:
    files, newest = source.log.files, source.log.refresh()
    numbers, checkpoints = files.listing()
    names = [log.checkpoint_file(number) for number in checkpoints if number <= newest.number]
    names += [log.entry_file(number) for number in numbers if number <= newest.number]
    for name in names:
        try:
            with files.reporting_damage(name):
                data = files.read(name)
                if data is not None and _has_deleted_data(decode(data), newest):
                    return True
        except CorruptionError:
            return True
    return False


def _has_deleted_data(entry: Entry, newest: State) -> bool:
    """Whether `entry` has an episode, an attribute's value or metadata that `newest` lacks."""
    header, ids = entry.header, entry.pieces.episode
    if header.settings and not _is_within(header.settings.metadata, newest.settings.metadata):
        return True
    edited = np.array([episode for episode, _ in header.attrs], np.int64)
    if not newest.index.contains(np.concatenate([ids, edited])).all():
        return True
    if ATTRS_FEATURE not in newest.features:  # No attribute was ever changed.
        return False
    for episode, text in [*zip(ids.tolist(), entry.attrs.to_pylist(), strict=True), *header.attrs]:
        now = newest.attrs.text(episode)
        is_changed = text and text != now
        if is_changed and not _is_within(parse_attrs(episode, text), parse_attrs(episode, now)):
            return True
    return False


def _is_within(old: Any, new: Any) -> bool:
    """Whether the JSON value `new` still has all of `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _is_within(value, new[key]) for key, value in old.items())
    return json.dumps(old) == json.dumps(new)


def _orphans(source: Source, seconds: float) -> list[str]:
    """The files that trajstore has written and the log does not name, if they are that old."""
    storage, found = source.storage, []
    for parent, pattern in (
        (manifest.FOLDER, manifest.FILE_NAME),
        (tags.FOLDER, tags.FILE_NAME),
        (log.LOG_FOLDER, log.TEMPORARY_FILE_NAME),
    ):
        found += [f"{parent}/{name}" for name in storage.files(parent) if pattern.fullmatch(name)]
    old = []
    for file in _not_in_log(source.log.refresh(), found):
        with suppress(FileNotFoundError):
            if not seconds or time.time() - storage.modified(file) >= seconds:
                old.append(file)
    return old


def _not_in_log(state: State, files: list[str]) -> list[str]:
    known = set(map(manifest.file_of, [*state.files, *state.retired, *state.tags.pins]))
    known.update(tag.file for tag in state.tags.by_name.values())
    return [file for file in files if file not in known]


def _delete_orphans(source: Source, candidates: list[str], *, and_retired: bool) -> None:
    """The log is told first, so that a slow writer finds out that its files may be gone."""
    orphans = candidates

    def propose(state: State) -> Entry | None:
        nonlocal orphans
        orphans = _not_in_log(state, candidates)
        released = tuple(state.retired) if and_retired else ()
        has_data = any(not file.startswith(log.LOG_FOLDER) for file in orphans)
        return Entry(Header(released=released, vacuum=has_data)) if released or has_data else None

    Transaction(source).commit(propose)
    for file in orphans:
        source.storage.delete(file)
