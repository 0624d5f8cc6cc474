"""Finds, creates and removes a store in its folder, and touches nothing else there."""

import os
import re
import time
from contextlib import suppress
from enum import Enum, auto
from uuid import uuid4

from trajstore._display import format_names
from trajstore._format import log, manifest, tags
from trajstore._format.header import SILENT_SECONDS, Settings, is_alive, writer_name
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
"""The folder of the stores in which `add_columns` keeps its results until all are computed."""
SCRATCH_NAME = re.compile("[0-9a-f]{32}")
active_scratch: set[str] = set()
"""The URLs of the scratch stores on which this process is at work."""

_OPTIONAL_FOLDER = re.compile(
    f"{tags.FOLDER}|{SCRATCH}(/{SCRATCH_NAME.pattern}(/{log.LOG_FOLDER}|/{manifest.FOLDER})?)?"
)
_IGNORED_FILE = re.compile(r"(^|/)(\.[^/]*|lost\+found|Thumbs\.db|desktop\.ini|@eaDir)$|/.*\.tmp$")
"""The names that desktops, file servers and other programs leave in folders."""


def open_source(
    storage: Storage, options: Options, mode: str, settings: Settings | None = None
) -> tuple[Source, bool]:
    """The store, and whether this call created it, with those `settings`. Mode "r" never does."""
    with storage_errors(f"open {storage.url}"):
        if mode == "r":
            with suppress(StoreNotFoundError, NotADirectoryError):  # `_is_vacant` says why.
                return Source(storage, options), False
        is_new = _is_vacant(storage, mode) and mode != "r"
        if is_new and storage.is_remote:
            _check_conditional_writes(storage)
        created = Log.create(storage, settings) if is_new else None
        source = Source(storage, options)
    return source, created == source.log.state.store


def _check_conditional_writes(storage: Storage) -> None:
    """Refuse a server that ignores a write's condition: writers would undo each other's commits."""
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


def _is_vacant(storage: Storage, mode: str) -> bool:
    """Whether a store can be created here. Raises if the folder holds something else."""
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
        raise CorruptionError(
            f"{storage.url} has segments, but its log is missing", file=storage.url
        )
    others = [name for name in names if name not in (log.LOG_FOLDER, manifest.FOLDER)]
    others += [f"{manifest.FOLDER}/{name}" for name in segments]
    others += [f"{log.LOG_FOLDER}/{name}" for name in logs if name != "lock"]
    others = [path for path in others if not _is_ignored(storage, path)]
    if others:
        raise refusal(f"{storage.url} is not a store: it holds {format_names(sorted(others), 5)}")
    return True


def _is_ignored(storage: Storage, path: str) -> bool:
    """Whether `path` is a file to ignore, or a removed store's folder that holds nothing else.

    SeaweedFS goes on listing a folder for minutes after its last file is deleted.
    """
    if _OPTIONAL_FOLDER.fullmatch(path):
        with suppress(NotADirectoryError):
            return all(_is_ignored(storage, f"{path}/{name}") for name in storage.files(path))
    return bool(_IGNORED_FILE.search(path))


def remove(storage: Storage) -> None:
    """Delete a store's files, and those of its folders that are then empty."""
    delete_files(storage)
    if not storage.is_remote:
        for folder in (manifest.FOLDER, tags.FOLDER, SCRATCH, log.LOG_FOLDER, ""):
            with suppress(OSError):  # It holds files that are not ours.
                os.rmdir(f"{storage.url}/{folder}")


def delete_files(storage: Storage) -> None:
    """Delete a store's files. The log goes last, so that a deletion that stops can be repeated."""

    def delete(folder: str, names: list[str]) -> None:
        map_tasks(storage.delete, [f"{folder}/{name}" for name in names], at_once=storage.is_remote)

    with storage_errors(f"remove {storage.url}"):
        logs = [] if os.path.isfile(storage.url) else storage.files(log.LOG_FOLDER)
        numbered = sorted(filter(log.LOG_FILE_NAME.fullmatch, logs))
        if not numbered:
            raise StoreNotFoundError(f"{storage.url} is not a store, so nothing was removed")
        for scratch in scratch_stores(storage):
            with suppress(FileNotFoundError):
                remove(scratch)
        delete(tags.FOLDER, list(filter(tags.FILE_NAME.fullmatch, storage.files(tags.FOLDER))))
        segments = storage.files(manifest.FOLDER)
        delete(manifest.FOLDER, list(filter(manifest.FILE_NAME.fullmatch, segments)))
        temporary = list(filter(log.TEMPORARY_FILE_NAME.fullmatch, logs))
        delete(log.LOG_FOLDER, ["latest", "lock", *temporary, *numbered[:-1]])
        delete(log.LOG_FOLDER, numbered[-1:])


def scratch_stores(storage: Storage) -> list[Storage]:
    names = filter(SCRATCH_NAME.fullmatch, storage.files(SCRATCH))
    return [storage.inside(f"{SCRATCH}/{name}") for name in names]


class ScratchStatus(Enum):
    """What has become of the call of `add_columns` that made a scratch store."""

    RUNNING = auto()
    STOPPED = auto()
    """It has stopped, but this process made it and may yet resume it."""
    UNKNOWN = auto()
    """It was on another machine, and has committed within the last hour."""
    ABANDONED = auto()


def scratch_status(scratch: Storage) -> ScratchStatus:
    if scratch.url in active_scratch:
        return ScratchStatus.RUNNING
    try:
        writers = Log(scratch).state.writers
    except CorruptionError:  # Its removal was cut short.
        return ScratchStatus.ABANDONED
    if not writers:  # Its first commit is yet to come.
        is_recent = time.time() - scratch.modified(log.entry_file(0)) < SILENT_SECONDS
        return ScratchStatus.RUNNING if is_recent else ScratchStatus.ABANDONED
    name, record = list(writers.items())[-1]
    if not is_alive(name, record):
        return ScratchStatus.ABANDONED
    this_process = writer_name("")
    if name.startswith(this_process):
        return ScratchStatus.STOPPED
    this_machine = this_process.partition("-")[0]
    return ScratchStatus.RUNNING if name.startswith(this_machine) else ScratchStatus.UNKNOWN


def remove_scratch(storage: Storage, *statuses: ScratchStatus) -> None:
    """Remove the scratch stores that have one of those `statuses`."""
    for scratch in scratch_stores(storage):
        with suppress(FileNotFoundError):
            if scratch_status(scratch) in statuses:
                remove(scratch)
