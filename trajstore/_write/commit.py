"""What every commit does: it writes its segments first, keeps to the capacity, and frees files."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trajstore._format.entry import Entry
from trajstore._format.log import CommitToken, Proposal
from trajstore._format.manifest import FOLDER, file_of
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._write.eviction import evictions
from trajstore.errors import storage_errors

GRACE_SECONDS = 60
"""How long a snapshot can still read steps that were deleted or evicted."""
_MAX_RETIRED = 128
_RETIRED_BYTES = 16 << 20  # Or the size of the live segments, if that is more.


def commit(source: Source, propose: Proposal, token: CommitToken | None = None) -> None:
    """As `Log.commit`, with the evictions and releases that are due added to the entry."""
    token = token or CommitToken()
    released: tuple[str, ...] = ()

    def completed(state: State) -> Entry | None:
        nonlocal released
        if (entry := propose(state)) is None:
            return None
        header = entry.header
        capacity = (header.settings or state.settings).capacity
        if capacity and not (header.retired or header.removed or header.replaced or header.reset):
            removed, trimmed = evictions(
                state, entry.pieces, capacity, token.writer, header.running
            )
            header = replace(header, removed=removed, trimmed=trimmed)
        may_bring_back = header.reset or source.options.keeps_retired
        expired = () if may_bring_back else _expired(state)
        released = tuple(dict.fromkeys([*header.released, *expired]))
        return replace(entry, header=replace(header, released=released))

    with storage_errors(f"write to {source.storage.url}"):
        retry_when_full(source, lambda: source.log.commit(completed, token))
    with suppress(OSError):  # A vacuum will find what stays.
        for name in released if token.is_committed else ():
            source.storage.delete(file_of(name))


def retry_when_full(source: Source, write: Callable[[], None]) -> None:
    """`write()`. On a full disk, retired files lose their grace, and it is tried again.

    They go before the log says so, since that takes room too. No later state has a use for them.
    """
    while True:
        try:
            return write()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not _free_retired(source):
                raise


def _free_retired(source: Source) -> bool:
    """Returns whether there was a file to delete."""
    retired = set(map(file_of, source.log.refresh().retired))
    present = retired & {f"{FOLDER}/{name}" for name in source.storage.files(FOLDER)}
    for file in present:
        source.storage.delete(file)
    return bool(present)


def _expired(state: State) -> list[str]:
    """Retired segments whose grace is over. It ends early where they would pile up."""
    if not state.retired:
        return []
    room = max(_RETIRED_BYTES, sum(segment.size for segment in state.segments.values()))
    names, now = [], time.time()
    for newer, (name, retired) in enumerate(reversed(list(state.retired.items()))):
        room -= retired.size
        if now - retired.time >= GRACE_SECONDS or newer >= _MAX_RETIRED or room < 0:
            names.append(name)
    return names
