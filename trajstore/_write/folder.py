"""Finds, creates and removes a store in its folder, and touches nothing else there."""

import os
import re
import time
from contextlib import suppress
from itertools import starmap
from uuid import uuid4

from trajstore._display import format_names
from trajstore._format import log, manifest, tags
from trajstore._format.header import SILENT_SECONDS, Settings, is_alive
from trajstore._format.log import Log, create_if_absent
from trajstore._read.source import Options, Source
from trajstore._storage import Storage
from trajstore._system import map_tasks
from trajstore.errors import (
    CorruptionError,
    StoreExistsError,
    StoreNotFoundError,
    UnsupportedError,
    storage_errors,
)

SCRATCH = "scratch"
"""The folder of the stores in which new columns wait until they are whole."""
SCRATCH_NAME = re.compile("[0-9a-f]{32}")

_OPTIONAL_FOLDER = re.compile(
    f"{tags.FOLDER}|{SCRATCH}(/{SCRATCH_NAME.pattern}(/{log.LOG_FOLDER}|/{manifest.FOLDER})?)?"
)
_LITTER = re.compile(r"(^|/)(\.[^/]*|lost\+found|Thumbs\.db|desktop\.ini|@eaDir)$|/.*\.tmp$")
"""What desktops, file servers and other programs leave in folders. It is nobody's data."""


def open_source(
    storage: Storage, options: Options, mode: str, settings: Settings | None = None
) -> tuple[Source, bool]:
    """The store, and whether this call created it, with those `settings`. Mode "r" never does."""
    with storage_errors(f"open {storage.url}"):
        if mode == "r":
            with suppress(StoreNotFoundError, NotADirectoryError):  # It is explained below.
                return Source(storage, options), False
        is_new = is_vacant(storage, mode) and mode != "r"
        if is_new and storage.is_remote:
            _check_exclusive(storage)
        created = Log.create(storage, settings) if is_new else None
        source = Source(storage, options)
    return source, created == source.log.state.store


def _check_exclusive(storage: Storage) -> None:
    """If a server ignores a write's condition, writers erase each other's commits."""
    folder, probe = log.LogFiles(storage), f"{log.LOG_FOLDER}/{uuid4().hex}.tmp"
    try:
        create_if_absent(folder, probe, b"1")
    except FileNotFoundError:
        raise StoreNotFoundError(f"the bucket of {storage.url} does not exist") from None
    is_exclusive = not create_if_absent(folder, probe, b"2")
    storage.delete(probe)
    if not is_exclusive:
        raise UnsupportedError(
            f"the server of {storage.url} overwrites a file when asked to create it only if it is "
            "absent, so a store there would not be safe: upgrade the server"
        )


def is_vacant(storage: Storage, mode: str) -> bool:
    """Whether there is no store yet. Raises if there is something else."""
    refusal = StoreExistsError if mode == "x" else StoreNotFoundError
    try:
        # In this order, so that a store that another process is just creating looks like one.
        names = storage.files("")
        segments, logs = storage.files(manifest.FOLDER), storage.files(log.LOG_FOLDER)
    except NotADirectoryError:
        raise refusal(f"{storage.url} is not a store: a file is where a folder must be") from None
    if any(map(log.LOG_FILE_NAME.fullmatch, logs)):
        return False
    if any(map(manifest.FILE_NAME.fullmatch, segments)):
        raise CorruptionError(f"{storage.url} has segments, but its log is missing")
    others = [name for name in names if name not in (log.LOG_FOLDER, manifest.FOLDER)]
    others += [f"{manifest.FOLDER}/{name}" for name in segments]
    others += [f"{log.LOG_FOLDER}/{name}" for name in logs if name != "lock"]
    others = [path for path in others if not _is_nothing(storage, path)]
    if others:
        raise refusal(f"{storage.url} is not a store: it holds {format_names(sorted(others), 5)}")
    return True


def _is_nothing(storage: Storage, path: str) -> bool:
    """Whether it is litter, or a folder of a removed store that holds nothing else.

    SeaweedFS goes on listing a folder for minutes after its last file is deleted.
    """
    if _OPTIONAL_FOLDER.fullmatch(path):
        with suppress(NotADirectoryError):
            return all(_is_nothing(storage, f"{path}/{name}") for name in storage.files(path))
    return bool(_LITTER.search(path))


def remove(storage: Storage) -> None:
    erase(storage)
    if not storage.is_remote:
        for folder in (manifest.FOLDER, tags.FOLDER, SCRATCH, log.LOG_FOLDER, ""):
            with suppress(OSError):  # It holds files that are not ours.
                os.rmdir(f"{storage.url}/{folder}")


def erase(storage: Storage) -> None:
    """Delete its files. The log goes last, so that this can be run again if it is cut short."""

    def delete(folder: str, names: list[str]) -> None:
        map_tasks(storage.delete, [f"{folder}/{name}" for name in names], at_once=storage.is_remote)

    with storage_errors(f"remove {storage.url}"):
        logs = [] if os.path.isfile(storage.url) else storage.files(log.LOG_FOLDER)
        numbered = sorted(filter(log.LOG_FILE_NAME.fullmatch, logs))
        if not numbered:
            raise StoreNotFoundError(f"{storage.url} is not a store, so nothing was removed")
        remove_scratch(storage, only_abandoned=False)
        delete(tags.FOLDER, list(filter(tags.FILE_NAME.fullmatch, storage.files(tags.FOLDER))))
        segments = storage.files(manifest.FOLDER)
        delete(manifest.FOLDER, list(filter(manifest.FILE_NAME.fullmatch, segments)))
        temporary = list(filter(log.TEMPORARY_FILE_NAME.fullmatch, logs))
        delete(log.LOG_FOLDER, ["latest", "lock", *temporary, *numbered[:-1]])
        delete(log.LOG_FOLDER, numbered[-1:])


def remove_scratch(storage: Storage, *, only_abandoned: bool) -> None:
    for name in filter(SCRATCH_NAME.fullmatch, storage.files(SCRATCH)):
        scratch = storage.inside(f"{SCRATCH}/{name}")
        with suppress(FileNotFoundError):
            if not only_abandoned or not _is_in_use(scratch):
                remove(scratch)


def remove_if_empty(storage: Storage) -> None:
    """For a scratch store that holds no work to go on with."""
    with suppress(OSError):
        if not Log(storage).state.schema:
            remove(storage)


def _is_in_use(scratch: Storage) -> bool:
    try:
        writers = Log(scratch).state.writers
    except CorruptionError:  # Its removal was cut short.
        return False
    if not writers:  # Its first commit is yet to come.
        return time.time() - scratch.modified(log.entry_file(0)) < SILENT_SECONDS
    return any(starmap(is_alive, writers.items()))
