"""The files of the `log` folder: following them, and committing to them.

Entry N + 1 is only ever created if absent, so any number of writers agree on one history. Old
entries are pruned, oldest first, and a process that has fallen behind could take a pruned number
for a free one. So finding entry N + 1 absent, or creating it, counts only if entry N still exists
afterwards.
"""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from uuid import uuid4

from trajstore._checksums import crc32c
from trajstore._columns.malformed import MalformedError
from trajstore._format.entry import Entry, check_checksum, decode, encode, features_of
from trajstore._format.header import MAX_WRITERS, Header, Settings, writer_name
from trajstore._format.state import State
from trajstore._storage import Storage
from trajstore._system import Lock, concurrently
from trajstore.errors import (
    CorruptionError,
    StoreNotFoundError,
    UncertainCommitError,
    storage_errors,
)

LOG_FOLDER = "log"
HINT = "log/latest"
"""Names a recent entry and checkpoint, for readers that cannot list the folder."""

LOG_FILE_NAME = re.compile(r"([0-9]{20})(\.checkpoint)?\.arrow")
TEMPORARY_FILE_NAME = re.compile(r"[0-9a-f]{32}\.tmp")
"""The name of a file that is still being written."""

_MAX_READ_AHEAD = 1024
_START_BYTES = 512  # Fewer bytes than any entry has, and enough to reach past its UUID.

HISTORY = 4096
"""How many entries a store without a capacity keeps before its second-newest checkpoint."""

_CREATE_ATTEMPTS = 3

Proposal = Callable[[State], Entry | None]
"""Gives the entry that should follow a state, or None to give up. It may be asked many times."""


def entry_file(number: int) -> str:
    return f"{LOG_FOLDER}/{number:020}.arrow"


def checkpoint_file(number: int) -> str:
    return f"{LOG_FOLDER}/{number:020}.checkpoint.arrow"


@dataclass(frozen=True)
class LogFiles:
    """Access to the files of one store's log. It remembers nothing."""

    storage: Storage

    def listing(self) -> tuple[list[int], list[int]]:
        """The numbers of the entries and of the checkpoints, rising."""
        names = self.storage.files(LOG_FOLDER)
        matches = [match for match in map(LOG_FILE_NAME.fullmatch, names) if match]
        return (
            sorted(int(match[1]) for match in matches if not match[2]),
            sorted(int(match[1]) for match in matches if match[2]),
        )

    def read(self, file: str) -> bytes | None:
        try:
            return self.storage.read(file)
        except FileNotFoundError:
            return None

    def file_contains(self, file: str, text: bytes) -> bool:
        """Whether a file is there and holds `text`. It is read whole only if its start does not."""
        try:
            if text in self.storage.read_start(file, _START_BYTES):
                return True
            return text in self.storage.read(file)
        except FileNotFoundError:
            return False

    def read_ahead(self, numbers: range) -> dict[str, bytes | None]:
        """Fetch entries from a server all at once, to save a round trip for each."""
        names = list(map(entry_file, numbers[:_MAX_READ_AHEAD])) if self.storage.is_remote else []
        return dict(zip(names, concurrently(self.read, names), strict=True))

    def read_hint(self) -> tuple[int, int]:
        """The hint's numbers of an entry and a checkpoint, or (-1, 0) if it is absent or torn."""
        data = self.read(HINT) or b""
        numbers = data.split()[:2]
        is_whole = len(numbers) == 2 and all(map(bytes.isdigit, numbers))
        entry, checkpoint = map(int, numbers) if is_whole else (-1, 0)
        return (entry, checkpoint) if data == _encode_hint(entry, checkpoint) else (-1, 0)

    def write_hint(self, entry: int, checkpoint: int) -> None:
        self.storage.replace(HINT, _encode_hint(entry, checkpoint))

    def missing(self, number: int) -> CorruptionError:
        """The error for an entry that should be there."""
        url = f"{self.storage.url}/{entry_file(number)}"
        return CorruptionError(
            f"{url} is missing. If the store is a copy, finish copying it", file=url
        )

    @contextmanager
    def reporting_damage(self, file: str) -> Iterator[None]:
        """Report malformed bytes as a `CorruptionError` that names `file`."""
        try:
            yield
        except MalformedError as error:
            url = f"{self.storage.url}/{file}"
            raise CorruptionError(f"{url} is damaged ({error})", file=url) from error


def _encode_hint(entry: int, checkpoint: int) -> bytes:
    numbers = b"%d %d" % (entry, checkpoint)
    return b"%s %d\n" % (numbers, crc32c(numbers))


@dataclass
class CommitToken:
    """Names one commit, so that it is never made twice, and tells what became of it."""

    writer: str | None = None
    uuid: str = field(default_factory=lambda: uuid4().hex)
    is_committed: bool | None = False
    """None while the commit may or may not have been made. It is never wrong, even after Ctrl-C."""


class Log:
    """A store's newest known state, and the way to commit.

    Thread-safe. Readers never wait for a commit.
    """

    def __init__(
        self, storage: Storage, state: State | None = None, is_frozen: bool = False
    ) -> None:
        """A log that `is_frozen` stays at `state`, which is an earlier version."""
        self._is_frozen = is_frozen
        self.files = LogFiles(storage)
        self._storage = storage
        self._id = uuid4().hex
        self._committing, self._refreshing = Lock(), Lock()
        self._checkpoint = 0
        self.state = state or self._load()
        """The newest state that this process has seen."""
        self.committed = State()
        """The state after the latest commit made through this object."""

    @staticmethod
    def create(storage: Storage, settings: Settings | None = None) -> str:
        """Try to write the first entry. The store has the returned id only if that worked."""
        store = uuid4().hex
        first = _as_next_entry(Entry(Header(settings=settings)), State(store=store), uuid4().hex)
        storage.make_folder(LOG_FOLDER)
        create_if_absent(LogFiles(storage), entry_file(0), encode(first))
        return store

    def refresh(self) -> State:
        """Catch up with the log, and return the newest state."""
        if self._is_frozen:
            return self.state
        with self._refreshing, storage_errors(f"read the log of {self._storage.url}"):
            known = self.state
            state = self._follow(known) or self._load()
            if state.store != known.store or state.number < known.number:
                raise CorruptionError(
                    f"{self._storage.url} was replaced, or lost entries, since it was opened"
                )
            self.state = state
            return state

    def commit(self, propose: Proposal, token: CommitToken) -> None:
        """Durably commit what `propose` gives for the newest state, unless it gives up.

        Calling again with the same `token` after an error never commits twice.
        """
        writer = token.writer or writer_name(self._id)
        with self._committing:
            try:
                self._commit(propose, writer, token)
            except (KeyboardInterrupt, SystemExit):
                # Find out now, before another thread overwrites the log's record of this writer.
                if token.is_committed is None:
                    with suppress(OSError):
                        is_committed = self._confirm_if_committed(self.refresh(), writer, token)
                        # A request to a server may yet arrive, but a local write cannot.
                        if not is_committed and not self._storage.is_remote:
                            token.is_committed = False
                raise

    def _commit(self, propose: Proposal, writer: str, token: CommitToken) -> None:
        state = self.refresh()
        while not self._confirm_if_committed(state, writer, token):
            if (entry := propose(state)) is None:
                return
            entry = _as_next_entry(entry, state, token.uuid, writer=writer)
            following, data = state.after(entry), encode(entry)
            token.is_committed = None
            try:
                is_created = create_if_absent(self.files, entry_file(following.number), data)
            except OSError as error:
                token.is_committed = None if isinstance(error, UncertainCommitError) else False
                raise
            with _failure_is_uncertain():
                if is_created and self._is_in_log(state):
                    self._publish(state, following, token)
                    return
                state = self.refresh()
            if not _has_commit(state, writer, token.uuid):
                oldest = next(iter(state.writers.values())).number
                if len(state.writers) == MAX_WRITERS and oldest > following.number:
                    raise UncertainCommitError("too many others wrote to tell if a commit was made")
                token.is_committed = False

    def _confirm_if_committed(self, state: State, writer: str, token: CommitToken) -> bool:
        """Whether `state` has the commit already. If so, it is made durable."""
        if not _has_commit(state, writer, token.uuid):
            return False
        with _failure_is_uncertain():
            self._storage.sync(LOG_FOLDER)
        self.committed, token.is_committed = state, True
        return True

    def _publish(self, state: State, following: State, token: CommitToken) -> None:
        """Take on the state `following` a commit, and write the checkpoint and hint if due."""
        with self._refreshing:
            if following.number > self.state.number:
                self.state = following
        self.committed, token.is_committed = following, True
        with suppress(OSError):  # The commit stands without these, and the next will try again.
            if not following.replay_cost:
                self.write_checkpoint(following)
            # A reader that cannot list finds a checkpoint only through the hint.
            if not following.replay_cost or self._is_hint_due(state):
                self.files.write_hint(following.number, self._checkpoint)

    def _is_hint_due(self, previous: State) -> bool:
        """Whether the last hint is surely old enough to be replaced, whoever wrote it."""
        if not (seconds := self._storage.rewrite_seconds):
            return True
        last_commit = max((record.time for record in previous.writers.values()), default=0)
        return time.time() - last_commit >= seconds

    def write_checkpoint(self, state: State) -> None:
        """Save `state`, then prune what two sound checkpoints have made redundant."""
        create_if_absent(self.files, checkpoint_file(state.number), encode(state.checkpoint()))
        self._checkpoint = state.number
        numbers, checkpoints = self.files.listing()
        sound = (number for number in reversed(checkpoints) if self._is_sound(number))
        _, older = next(sound, 0), next(sound, 0)
        for number in checkpoints:
            if number < older:
                self._storage.delete(checkpoint_file(number))
        for number in numbers:
            if number < oldest_kept(state, older):
                self._storage.delete(entry_file(number))

    def _is_sound(self, checkpoint: int) -> bool:
        try:
            check_checksum(self.files.read(checkpoint_file(checkpoint)) or b"")
        except MalformedError:
            return False
        return True

    def _is_in_log(self, state: State) -> bool:
        """Whether the entry that made `state` is still there, neither pruned nor replaced."""
        # The UUID appears only in that entry, and as the parent of the next.
        return self.files.file_contains(entry_file(state.number), str(state.uuid).encode())

    def _follow(self, start: State, last: int = 0) -> State | None:
        """The newest state, or None if the log no longer reaches back to `start`."""
        state, ahead = start, self.files.read_ahead(range(start.number + 1, last + 1))
        while True:
            file = entry_file(state.number + 1)
            data = ahead.pop(file, None) or self.files.read(file)
            if data is None:
                return state if self._is_in_log(start) else None
            try:
                with self.files.reporting_damage(file):
                    state = state.after(decode(data))
                if not state.replay_cost:
                    self._checkpoint = state.number
            except CorruptionError:
                if self._is_in_log(start):
                    raise
                return None

    def _load(self) -> State:
        """Load the newest checkpoint that leads to the end of the log, or else replay it all."""
        while True:
            hinted, hinted_checkpoint = self.files.read_hint()
            numbers, checkpoints = self.files.listing()
            last = max([hinted, *numbers[-1:], *checkpoints[-1:]])
            if last < 0 and self.files.read(entry_file(0)) is None:
                raise StoreNotFoundError(f"there is no store at {self._storage.url}")
            problems = []
            for number in dict.fromkeys([*reversed(checkpoints), hinted_checkpoint, 0]):
                try:
                    return self._load_from(number, last)
                except CorruptionError as problem:
                    problems.append(problem)
            is_same = self.files.listing()[1] == checkpoints
            if is_same and self.files.read_hint()[1] == hinted_checkpoint:
                raise problems[0]
            # The log was pruned while it was being loaded, so try again.

    def _load_from(self, number: int, last: int) -> State:
        file = checkpoint_file(number) if number else entry_file(0)
        if (data := self.files.read(file)) is None:
            raise self.files.missing(number)
        with self.files.reporting_damage(file):
            start = State().after(decode(data))
            if start.number != number:
                raise MalformedError(f"it holds entry {start.number}")
        self._checkpoint = number
        state = self._follow(start, last)
        if state is None or state.number < last:
            raise self.files.missing(state.number + 1 if state else number)
        return state


def oldest_kept(state: State, older_checkpoint: int) -> int:
    """The entry below which the log may be pruned."""
    kept = 0 if state.settings.capacity else HISTORY
    return min(older_checkpoint, max(older_checkpoint - kept, state.settings.history_start))


def _as_next_entry(entry: Entry, state: State, uuid: str, writer: str | None = None) -> Entry:
    """`entry`, placed after `state`. It lists all the store's features, so no reader misses one."""
    header = replace(
        entry.header,
        features=state.features | features_of(entry),
        store=state.store,
        number=state.number + 1,
        uuid=uuid,
        parent=state.uuid,
        time=time.time(),
        writer=writer,
    )
    return replace(entry, header=header)


def _has_commit(state: State, writer: str, uuid: str) -> bool:
    """Whether the last commit of `writer` in `state` is the one with that `uuid`."""
    return writer in state.writers and state.writers[writer].uuid == uuid


def create_if_absent(files: LogFiles, file: str, data: bytes) -> bool:
    """Create `file`. Returns False if another writer created it first.

    An error does not prove that the file was not created, so the file is then read back.
    """
    for _ in range(_CREATE_ATTEMPTS):
        try:
            files.storage.create(file, data)
        except Exception as error:
            failure = error
        else:
            return True
        with _failure_is_uncertain():
            if (found := files.read(file)) == data:
                files.storage.sync(LOG_FOLDER)
        if found is not None:
            return found == data
    if files.storage.is_remote and not isinstance(failure, PermissionError | FileNotFoundError):
        with _failure_is_uncertain():  # A request that timed out may yet arrive.
            raise failure
    raise failure


@contextmanager
def _failure_is_uncertain() -> Iterator[None]:
    """Report a failure of the storage as one that leaves the commit's outcome unknown."""
    try:
        yield
    except OSError as error:
        raise UncertainCommitError(
            f"the storage failed during a commit, which may or may not have been made: {error}"
        ) from error
