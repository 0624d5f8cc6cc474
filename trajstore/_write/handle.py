"""What one open `Store` remembers between its calls, and how each of its changes is begun."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from trajstore._arrays import integers, whole_number
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._columns.validator import Validator
from trajstore._read.renaming import names_after_renaming
from trajstore._read.selection import Selection
from trajstore._read.source import Source
from trajstore._write import appending, column_edits, compaction, edits, upkeep
from trajstore._write.mapping import Function
from trajstore._write.transaction import Transaction
from trajstore._write.writer import Writer
from trajstore.episode import Episode
from trajstore.errors import ArgumentTypeError, NotAllowedError, SchemaError, run_with_note

# The notes on an error or an interrupt, by whether the commit was made. None is for unknown.
_EDIT_NOTES = {True: "The change was made.", None: "The change may or may not have been made."}
_DELETE_NOTES = {
    True: "The episodes were deleted.",
    None: "The episodes may or may not have been deleted.",
}


class Handle:
    """A store's snapshot, encodings and step writers. `Store` documents the methods."""

    def __init__(self, source: Source, encodings: Encodings | None) -> None:
        self.snapshot = Selection(source, source.log.state)
        self.encodings = encodings
        """None if the store is read-only or closed."""
        self._source = source
        self._upkeep = upkeep.Upkeep(source)
        self._writers: list[weakref.ref[Writer]] = []

    @property
    def selection(self) -> Selection:
        """The snapshot, brought up to this handle's own last commit."""
        snapshot, committed = self.snapshot, self._source.log.committed
        if committed.number > snapshot.state.number:
            snapshot = self.snapshot = snapshot.at(committed)
        return snapshot

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": self.selection, "_writers": []}

    def append(self, columns: Mapping[str, Any], final: Any, attrs: Any) -> int:
        if not isinstance(columns, Episode):
            episode = Episode(columns, final, attrs)
        elif final is None and attrs is None:
            episode = columns
        else:
            raise ArgumentTypeError("an Episode brings its own final and attrs")
        return appending.append(self._begin_append(), episode, self._upkeep)

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        return appending.extend(self._begin_append(), episodes, self._upkeep)

    def writer(self, *arguments: Any) -> Writer:
        writer = Writer(self._source, self._encodings_for_new_rows(), self._upkeep, *arguments)
        self._writers = [*(ref for ref in self._writers if ref()), weakref.ref(writer)]
        return writer

    def edit(
        self, edit: Callable[..., None], *arguments: Any, notes: Mapping[Any, str] = _EDIT_NOTES
    ) -> None:
        """Call `edit` with a new transaction and the `arguments`."""
        self._check_writable()
        transaction = Transaction(self._source)

        def run() -> None:
            edit(transaction, *arguments)
            # If another handle has made the same change first, this one commits nothing.
            self.snapshot = self.selection.at(self._source.log.state)

        run_with_note(run, lambda: notes.get(transaction.token.is_committed))

    def delete(self, ids: int | Iterable[int]) -> None:
        self._check_writable()
        wanted = integers("ids", ids)
        self.selection.positions(wanted)

        def delete(transaction: Transaction) -> None:
            edits.delete(transaction, wanted)
            self._upkeep()

        self.edit(delete, notes=_DELETE_NOTES)

    def set_capacity(self, capacity: int | None) -> None:
        steps = None if capacity is None else whole_number("capacity", capacity, least=1)
        self.edit(partial(edits.set_capacity, may_evict=True), steps)

    def add_columns(
        self, fn: Function, declared: Encodings, replace: bool, workers: Any, resume: bool
    ) -> None:
        adder = column_edits.ColumnAdder(self._source, fn, declared, replace, workers, resume)
        schema = self.selection.schema
        self.edit(adder.run)
        kept = {name: name for name in schema if name not in adder.added}
        self.encodings = self._check_writable().rename(schema, kept)

    def mark_active(self, replace: bool) -> None:
        from trajstore._read.quality import ACTIVE, idle_steps  # It imports pandas, which is slow.

        self._check_writable()
        if ACTIVE in self._refresh().schema and not replace:
            raise SchemaError(f"the store has a column {ACTIVE!r} already: pass replace=True")
        idle: dict[int | None, int] = {}
        idle.update(idle_steps(self._refresh()).items())

        def is_active(episode: Episode) -> dict[str, Any]:
            if episode.id not in idle:  # It was appended meanwhile.
                idle.update(idle_steps(self._refresh()).items())
            return {ACTIVE: np.arange(episode.length) >= idle.get(episode.id, 0)}

        self.add_columns(is_active, Encodings.parse(None), replace, workers=1, resume=False)

    def drop_columns(self, paths: tuple[str, ...]) -> None:
        self._change_columns(partial(column_edits.names_after_dropping, paths), paths)

    def rename_columns(self, names: Mapping[str, str]) -> None:
        self._change_columns(partial(names_after_renaming, names), names)

    def restore(self, at: str | int) -> None:
        self.edit(edits.restore, at)
        self.encodings = Encodings({}, {})  # The version's own encodings apply from now on.

    def compact(self) -> None:
        self._check_writable()
        compaction.compact(self._source)

    def vacuum(self) -> None:
        self._check_writable()
        upkeep.vacuum(self._source)
        upkeep.forget_deleted(self._source)

    def close(self) -> None:
        for writer in filter(None, (ref() for ref in self._writers)):
            writer.close()
        self.encodings = None
        self._source.drop_caches()

    def _refresh(self) -> Selection:
        self.snapshot = self.selection.refreshed()
        return self.selection

    def _check_writable(self) -> Encodings:
        """Returns the encodings with which this handle writes."""
        if self.encodings is None:
            raise NotAllowedError(
                f"{self._source.storage.url} is read-only or closed: open it with "
                "trajstore.open(path, 'a')"
            )
        return self.encodings

    def _encodings_for_new_rows(self) -> Encodings:
        """This handle's encodings. The first data also gets those that other handles have given."""
        encodings, log = self._check_writable(), self._source.log
        # Another handle may have changed the columns. At a URL, asking would cost a round trip.
        is_known = log.state.schema and self._source.storage.is_remote
        state = log.state if is_known else log.refresh()
        return encodings.over(state.settings.pending_encodings)

    def _begin_append(self) -> Transaction:
        source, encodings = self._source, self._encodings_for_new_rows()
        validator = Validator(source.log.state.schema, encodings, source.options.trusted)
        return Transaction(source, validator)

    def _change_columns(
        self, new_names: Callable[[Schema], dict[str, str]], paths: Iterable[str]
    ) -> None:
        encodings = self._check_writable()
        schema = self._source.log.refresh().schema
        names = new_names(schema)
        moves = paths if isinstance(paths, Mapping) else dict.fromkeys(paths)
        self.edit(column_edits.change_columns, new_names, moves)
        self.encodings = encodings.rename(schema, names)
