"""Reads and decodes a whole store afresh, to find what is damaged."""

import hashlib
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trajstore._arrays import Ints, ranges
from trajstore._checksums import crc32c
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._columns.values import form_of
from trajstore._display import format_names, truncate
from trajstore._format import entry, versions
from trajstore._format.attributes import parse_attrs
from trajstore._format.log import LOG_FOLDER, Log, checkpoint_file, entry_file, oldest_kept
from trajstore._format.manifest import Segment
from trajstore._format.segment import SegmentReader
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.selection import rows_per_block
from trajstore._read.source import Source, allocate
from trajstore._system import THREADS
from trajstore.errors import CorruptionError, storage_errors

_MAX_CHARACTERS = 10_000


@dataclass(frozen=True)
class Problem:
    """One damaged or missing file."""

    file: str
    """Its path within the store."""
    message: str
    """What is wrong with it."""
    episodes: tuple[int, ...] = ()
    """The ids of the episodes that can no longer be read in full."""

    def __str__(self) -> str:
        message = truncate(self.message, _MAX_CHARACTERS)
        if not self.episodes:
            return message
        return f"{message}; it affects {_named(self.episodes)}"


def _named(episodes: tuple[int, ...]) -> str:
    return f"episode{'s' * (len(episodes) > 1)} {format_names(episodes)}"


def verify(source: Source, keys: Container[str] | None = None) -> list[Problem]:
    """The problems of the log, and of each file that the newest state or a tag needs.

    Only the columns with these `keys` are decoded, by default all. If one cannot be decoded here,
    for lack of a package or of trust, this raises what a read would.
    """
    with storage_errors(f"verify {source.storage.url}"):
        return _find_problems(source, keys)


def _find_problems(source: Source, keys: Container[str] | None) -> list[Problem]:
    problems = list(_log_problems(source.log))
    state = source.log.state if problems else source.log.refresh()
    is_log_damaged = bool(problems)
    files = _FileChecker(source, keys)
    for tag, version in _versions(source, state, problems):
        if problem := _attrs_problem(version, state.tags.by_name[tag].file if tag else LOG_FOLDER):
            problems.append(_problem_in(tag, problem))
        for segment in version.segments.values():
            for part in segment.parts:
                problem = files.check(version, segment, part)
                # A writer may have retired and removed it while we were reading.
                if problem and (is_log_damaged or _is_needed(source.log.refresh(), part)):
                    problems = [other for other in problems if other.file != part.file]
                    problems.append(_problem_in(tag, problem))
    return problems


def _versions(
    source: Source, state: State, problems: list[Problem]
) -> Iterator[tuple[str | None, State]]:
    """The newest state and each tag's, with the tag's name. A damaged tag goes into `problems`."""
    yield None, state
    for name, tag in state.tags.by_name.items():
        try:
            yield name, versions.load_tag(source.log.files, state, tag)
        except CorruptionError as error:
            if tag in source.log.refresh().tags.by_name.values():
                problems.append(_problem_in(name, Problem(tag.file, str(error))))


def _is_needed(state: State, part: Segment) -> bool:
    return part.name in state.files or part.name in state.tags.pins


def _problem_in(tag: str | None, problem: Problem) -> Problem:
    """`problem`, as found in a tag's version. It then affects no episode of the newest state."""
    if tag is None:
        return problem
    episodes = f", for its {_named(problem.episodes)}" if problem.episodes else ""
    return Problem(problem.file, f"{problem.message}; only the tag {tag!r} needs it{episodes}")


def _attrs_problem(state: State, file: str) -> Problem | None:
    """The episodes whose attributes do not parse, if there are any. `file` holds them."""
    ids, malformed = state.index.episodes.id, []
    for episode, text in zip(ids.tolist(), state.attrs.texts(ids), strict=True):
        try:
            parse_attrs(episode, text or "{}")
        except CorruptionError:
            malformed.append(episode)
    return (
        Problem(file, f"{file} has malformed attributes", tuple(malformed)) if malformed else None
    )


def _log_problems(log: Log) -> Iterator[Problem]:
    """The files of the log that are damaged, and the entries that are missing."""
    files = log.files
    last = max(files.read_hint()[0], log.state.number)
    numbers, checkpoints = files.listing()
    if not numbers and files.storage.is_remote:  # A web server cannot list the log.
        return
    for file in [*map(entry_file, numbers), *map(checkpoint_file, checkpoints)]:
        try:
            if (data := files.read(file)) is not None:
                with files.reporting_damage(file):
                    entry.decode(data)
        except CorruptionError as error:
            yield Problem(file, str(error))
    # List again: by now the entries up to `last` must be there, unless they were due for pruning.
    last = max([last, *numbers[-1:]])
    present = set(files.listing()[0])
    checkpoints = files.listing()[1]  # Listed later, so it accounts for all pruning so far.
    older = checkpoints[-2] if len(checkpoints) > 1 else max(checkpoints, default=0)
    newest = log.state
    with suppress(CorruptionError):  # A later commit may have shortened the history.
        newest = Log(files.storage).state
    for number in range(oldest_kept(newest, older), last + 1):
        if number not in present:
            yield Problem(entry_file(number), str(files.missing(number)))
            if number >= log.state.number:
                break


class _FileChecker:
    """Checks segment files. One that several versions use in the same way is checked once."""

    def __init__(self, source: Source, keys: Container[str] | None) -> None:
        self._source, self._keys = source, keys
        self._checked: set[tuple[object, ...]] = set()
        self._unreadable: set[str] = set()
        """The files in which some episode has failed already."""

    def check(self, state: State, owner: Segment, part: Segment) -> Problem | None:
        """What is wrong with `part`, which is one of the files of `owner`, if that is news."""
        pieces = state.index.pieces_in([owner.id])
        columns = {
            key: column
            for key, column in state.stored.items()
            if owner.part_with(key) is part and (self._keys is None or key in self._keys)
        }
        # A tag may need rows and columns that the newest state has lost.
        rows = hashlib.sha256(np.stack([pieces.row, pieces.length, pieces.slot]).tobytes())
        use = part.name, rows.digest(), frozenset(columns)
        if use in self._checked or part.name in self._unreadable:
            return None
        self._checked.add(use)
        problem = _file_problem(self._source, columns, owner, part, pieces)
        if problem and problem.episodes:
            self._unreadable.add(part.name)
        return problem


def _file_problem(
    source: Source, columns: Schema, owner: Segment, part: Segment, pieces: Table
) -> Problem | None:
    path = f"{source.storage.url}/{part.file}"
    if (data := source.log.files.read(part.file)) is None:
        affected = np.unique(pieces.episode).tolist() if columns else []
        return Problem(part.file, f"{path} is missing", tuple(affected))
    is_intact = crc32c(data) == part.crc32c
    del data
    # A new reader, or a sound dictionary of another segment would stand in for a damaged one.
    reader = SegmentReader(source.storage, source.options.trusts, table_bytes=1 << 20)
    if errors := _errors_by_episode(reader, columns, owner, pieces):
        return Problem(part.file, next(iter(errors.values())), tuple(sorted(errors)))
    if not is_intact:
        return Problem(part.file, f"{path} is damaged, in bytes that no episode needs")
    return None


def _errors_by_episode(
    reader: SegmentReader, columns: Schema, segment: Segment, pieces: Table
) -> dict[int, str]:
    """The error's message for each episode with a piece that cannot be read, found by halving."""
    steps = ranges(pieces.row, pieces.length)
    try:
        for key, column in columns.items():
            rows = np.concatenate([steps, ~pieces.slot]) if column.final else steps
            _decode_rows(reader, key, column, segment, rows)
    except CorruptionError as error:
        if len(pieces) == 1:
            return {int(pieces.episode[0]): str(error)}
        halves = pieces.window(0, len(pieces) // 2), pieces.window(len(pieces) // 2)
    else:
        return {}
    first, second = (_errors_by_episode(reader, columns, segment, half) for half in halves)
    return first | second


def _decode_rows(
    reader: SegmentReader, key: str, column: Column, segment: Segment, rows: Ints
) -> None:
    """Raise what a read of these rows would, without keeping their values."""
    segments = {segment.id: segment}
    kind_of(column).check_usable(key, trusted=True)  # No pickle is loaded.
    files = reader.fetcher(key, column, segments)
    size = rows_per_block(column._as_stored._row_bytes)
    for block in np.split(rows, range(size, len(rows), size)):
        out = allocate({key: column._as_stored}, block.shape)
        addresses = [(np.array([[segment.id]]), block[None])]
        reader.read({key: column}, segments, addresses, [out], THREADS)
        with files.damage_in(segment.part_with(key).file):
            form_of(column).check_decodes(out[key])
