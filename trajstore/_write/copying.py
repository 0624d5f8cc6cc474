"""Copies a store with its ids and tags, and without the data that was deleted from it."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._checksums import crc32c
from trajstore._display import progress_bar, python_or_shell
from trajstore._format import versions
from trajstore._format.entry import Entry
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.header import Header
from trajstore._format.manifest import Segment
from trajstore._format.pieces import in_order
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore._storage import Storage
from trajstore._system import in_parallel
from trajstore._write import compaction, edits, upkeep
from trajstore._write.jobs import UnfinishedStore
from trajstore._write.transaction import NewSegments, Transaction
from trajstore.errors import CorruptionError, storage_errors

_FILES_AT_ONCE = 4


def copy_store(source: Source, state: State, storage: Storage) -> Source:
    """Copy `state`. If a writer deletes some of its files meanwhile, copy a later state.

    The copy goes through each tagged version in turn, so that its tags name commits of its own.
    """
    options = replace(source.options, is_frozen=False, keeps_retired=True)
    target = UnfinishedStore(storage, options, lambda _: state.store, resume=True)
    if target.source.log.state.number:  # An earlier run stopped while it copied the tags.
        target.begin_anew()

    def commit(version: State, entry: Entry, *, finishes: bool) -> None:
        def propose(now: State) -> Entry:
            features, next_episode = version.features, version.next_episode
            header = Header(features=features, next_episode=next_episode, reset=bool(now.schema))
            return replace(entry, header=header)

        settings = replace(version.settings, history_start=0)
        target.commit(propose, done=None if finishes else 0, settings=settings)

    with (
        storage_errors(f"copy to {storage.url}"),
        progress_bar(storage.url, len(state.segments), "files") as bar,
    ):
        copier = _Copier(source, target.source, bar)
        state, entry = source.retrying(lambda newest: (newest, copier.copy(newest)), state)
        for name, tag in state.tags.by_name.items():
            try:
                version = versions.load_tag(source.log.files, state, tag)
                tagged_entry = copier.copy(version)
            except CorruptionError:
                if tag in source.log.refresh().tags.by_name.values():
                    raise
                continue  # Another writer has removed the tag, and its files with it.
            commit(version, tagged_entry, finishes=False)
            edits.tag(Transaction(target.source), name)
    commit(state, entry, finishes=True)
    upkeep.vacuum(target.source)
    return target.source


class _Copier:
    """Puts the files of some versions into the destination. What versions share is put once."""

    def __init__(self, source: Source, dest: Source, bar: Any) -> None:
        self._source, self._dest, self._bar = source, dest, bar
        self._copied: set[str] = set()
        self._rewritten: dict[tuple[Any, ...], NewSegments] = {}
        self._thread = threading.get_ident()

    def copy(self, version: State) -> Entry:
        """Copy what `version` needs, and return the entry that makes a store of it."""
        with_dead_data = compaction.with_dead_data(self._source, version)
        segments = [one for key, one in version.segments.items() if key not in with_dead_data]
        # The newest files come first: they are small, and the first that a compaction deletes.
        files = [file for one in reversed(segments) for file in one.parts]
        files = [file for file in files if file.name not in self._copied]
        self._bar.total = self._bar.n + len(files) + len(with_dead_data)
        in_parallel(self._copy_file, files, _FILES_AT_ONCE)

        pieces = version.index.pieces_of(version.index.episodes.id)
        pieces = pieces.where(~np.isin(pieces.segment, list(with_dead_data)))
        for key in with_dead_data:
            written = self._rewrite(version, version.segments[key])
            segments += written.segments
            pieces = pieces.extended(written.pieces)
        pieces = in_order(pieces)
        attrs = version.attrs.for_pieces(pieces.episode)
        return Entry(Header(), version.schema, tuple(segments), pieces, attrs, version.keys)

    def _copy_file(self, file: Segment) -> None:
        url = f"{self._source.storage.url}/{file.file}"
        verify = python_or_shell("verify()", "`trajstore verify`")
        if (data := self._source.log.files.read(file.file)) is None:
            message = f"{url} is missing: {verify} lists the episodes in it"
            raise MissingSegmentError(message, file=url)
        if crc32c(data) != file.crc32c:
            message = f"{url} is damaged: {verify} lists the episodes it affects"
            raise CorruptionError(message, file=url)
        self._dest.storage.put(file.file, data)
        self._copied.add(file.name)
        self._show_progress()

    def _rewrite(self, version: State, segment: Segment) -> NewSegments:
        """Write only the live rows and columns of `segment`."""
        pieces = version.index.pieces_in([segment.id])
        key = *version.stored, *(column.tobytes() for column in pieces.columns.values())
        if key not in self._rewritten:
            transaction = Transaction(self._dest)
            compaction.write_pieces(transaction, self._source, version, [pieces])
            self._rewritten[key] = transaction.written
        self._show_progress()
        return self._rewritten[key]

    def _show_progress(self) -> None:
        # Only the caller's thread draws the bar, since Ctrl-C can leave the bar's lock held by it.
        if threading.get_ident() == self._thread:
            self._bar.update(len(self._copied) + len(self._rewritten) - self._bar.n)
