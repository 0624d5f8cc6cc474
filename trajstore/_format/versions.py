"""Earlier states of a store: those that tags keep, and those that the log can still rebuild."""

from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trajstore._arrays import Bools, Ints, integer
from trajstore._columns.malformed import MalformedError
from trajstore._display import format_names
from trajstore._format.entry import Entry, decode, encode
from trajstore._format.log import LogFiles, checkpoint_file, entry_file
from trajstore._format.manifest import Segment
from trajstore._format.pieces import SortedPieces
from trajstore._format.state import State
from trajstore._format.tags import Tag, Tags
from trajstore.errors import ArgumentError, CorruptionError, storage_errors


def load_version(files: LogFiles, newest: State, at: str | int) -> State:
    """The state that a tag or a commit's number names. Raises unless its files are still kept."""
    with storage_errors(f"read the log of {files.storage.url}"):
        if isinstance(at, str):
            return load_tag(files, newest, tag_named(newest, at))
        number = integer("a commit's number", at, least=0, most=newest.number)
        for tag in newest.tags.by_name.values():
            if tag.number == number:
                return load_tag(files, newest, tag)
        state = newest if number == newest.number else _rebuild(files, newest, number)
    if state is None or state.settings.unfinished or not all(map(newest.keeps, state.files)):
        raise ArgumentError(
            f"{files.storage.url} no longer has the files of commit {number}. Only a tag keeps a "
            "version for good"
        )
    return replace(state, tags=Tags())


def tag_named(state: State, name: str) -> Tag:
    if not isinstance(name, str) or name not in state.tags.by_name:
        raise ArgumentError(
            f"there is no tag {name!r}; the tags are {format_names(state.tags.by_name)}"
        )
    return state.tags.by_name[name]


def encode_tagged(state: State) -> bytes:
    """The bytes of a tag's file: a checkpoint without what only later commits would need."""
    settings = replace(state.settings, unfinished=None)
    bare = replace(state, retired={}, writers={}, tags=Tags(), settings=settings)
    return encode(bare.checkpoint())


def load_tag(files: LogFiles, newest: State, tag: Tag) -> State:
    """Load the state that a tag keeps."""
    if (data := files.read(tag.file)) is None:
        url = f"{files.storage.url}/{tag.file}"
        raise CorruptionError(f"{url} is missing, and a tag needs it", file=url)
    with files.reporting_damage(tag.file):
        state = State().after(decode(data))
        if (state.store, state.number) != (newest.store, tag.number):
            raise MalformedError("it holds another version")
    return state


def _rebuild(files: LogFiles, newest: State, number: int) -> State | None:
    """The state after entry `number`, or None if the log no longer reaches back to it."""
    starts = [start for start in _replay_starts(files) if start <= number]
    for state, _ in _replay(files, starts[::-1], newest):
        if state.number == number:
            return state
    return None


def replay_all(files: LogFiles, newest: State) -> Iterator[tuple[State, Entry]]:
    """Each state that the log can rebuild, oldest first, and the entry that made it."""
    return _replay(files, _replay_starts(files), newest)


def _replay_starts(files: LogFiles) -> list[int]:
    """The numbers at which a replay can begin: 0, and those of the checkpoints."""
    return sorted({0, files.read_hint()[1], *files.listing()[1]})


def _replay(files: LogFiles, starts: list[int], newest: State) -> Iterator[tuple[State, Entry]]:
    """Each state and entry up to the `newest`, from the first of `starts` that is not pruned."""
    for start in starts:
        state = State()
        with suppress(FileNotFoundError):
            file = checkpoint_file(start) if start else entry_file(0)
            while state.number < newest.number:
                data = files.storage.read(file)
                with files.reporting_damage(file):
                    entry = decode(data)
                    state = state.after(entry)
                yield state, entry
                file = entry_file(state.number + 1)
            return


class LastSeen(NamedTuple):
    """Where some deleted steps last lay."""

    addresses: list[tuple[Ints, Ints]]
    """The segment and row of each step."""
    segments: dict[int, Segment]
    state: State
    """The last state that had all the steps."""


def last_seen(
    files: LogFiles, start: State, newest: State, ids: Ints, steps: Sequence[Ints], keys: Set[str]
) -> LastSeen:
    """Where each of `steps[k]`, `[B, T]`, of episodes `[B]` lay in the last state that had it.

    The log is replayed from `start`, and only states that have the columns `keys` count. The last
    place is the one to read: a file whose rows were all moved is deleted at once, while a file with
    deleted rows is kept for a while.
    """
    wanted = np.stack(steps)
    ids = np.broadcast_to(ids[:, None], wanted.shape).ravel()
    step = wanted.reshape(-1, 1)
    segment, row = np.empty((2, *step.shape), np.int64)
    segments: dict[int, Segment] = {}

    def record_addresses(state: State, which: Bools) -> Bools:
        """Record where `state` has the steps in the mask `which`. Returns those that it has."""
        if not keys <= state.stored.keys():
            return np.zeros_like(which)
        has_finals = all(state.stored[key].final for key in keys)
        pieces = SortedPieces.of(state.index.pieces_of(np.unique(ids[which])))
        is_held: Bools = which & pieces.holds(ids, [step], has_finals)
        if is_held.any():
            episodes = pieces.positions(ids[is_held])
            segment[is_held], row[is_held] = pieces.locate(episodes, step[is_held])
            segments.update({key: state.segments[key] for key in segment[is_held, 0].tolist()})
        return is_held

    is_gone = ~record_addresses(newest, np.ones(len(ids), bool))
    last_complete = start
    for state in _states_since(files, start):
        count = record_addresses(state, is_gone).sum()
        if not count and newest.last_restore <= state.number:  # No restore brings them back later.
            break
        if count == is_gone.sum():
            last_complete = state
    addresses = zip(segment.reshape(wanted.shape), row.reshape(wanted.shape), strict=True)
    return LastSeen(list(addresses), segments, last_complete)


def _states_since(files: LogFiles, state: State) -> Iterator[State]:
    """`state` and each later one, except those that were pruned from the log."""
    while True:
        yield state
        file = entry_file(state.number + 1)
        data = files.read(file)
        if data is None:
            later = [number for number in files.listing()[1] if number > state.number]
            file = checkpoint_file(min(later, default=0))
            data = files.read(file) if later else None
        if data is None:
            return
        with files.reporting_damage(file):
            state = state.after(decode(data))
