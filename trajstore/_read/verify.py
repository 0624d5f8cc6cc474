"""Reads a whole store afresh, to find what is damaged."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import ranges
from trajstore._columns.schema import Schema
from trajstore._display import format_names, truncate
from trajstore._format import entry, versions
from trajstore._format.log import Log, checkpoint_file, entry_file, oldest_kept
from trajstore._format.manifest import Segment
from trajstore._format.segment import SegmentReader
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.source import Source, allocate
from trajstore._system import THREADS
from trajstore.errors import CorruptionError, NotAllowedError, UnsupportedError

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
        return f"{message}; it affects episodes {format_names(self.episodes)}"


def verify(source: Source) -> list[Problem]:
    """The problems of the log, and of each file that the newest state or a tag needs."""
    problems = list(_log_problems(source.log))
    state = source.log.state if problems else source.log.refresh()
    is_log_damaged = bool(problems)
    checked: set[str] = set()
    for tag, version in _versions(source, state, problems):
        for segment in version.segments.values():
            for part in (part for part in segment.parts if part.name not in checked):
                checked.add(part.name)
                problem = _file_problem(source, version, segment, part)
                # A writer may have retired and removed it while we were reading.
                if problem and (is_log_damaged or _is_needed(source.log.refresh(), part)):
                    problems.append(problem if tag is None else _problem_of_tag(problem, tag))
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
                problems.append(_problem_of_tag(Problem(tag.file, str(error)), name))


def _is_needed(state: State, part: Segment) -> bool:
    return part.name in state.files or part.name in state.tags.pins


def _problem_of_tag(problem: Problem, name: str) -> Problem:
    """`problem`, for a file that only a tag needs. No episode of the newest state is affected."""
    return Problem(problem.file, f"{problem.message}; only the tag {name!r} needs it")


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
    for number in range(oldest_kept(log.state, older), last + 1):
        if number not in present:
            yield Problem(entry_file(number), str(files.missing(number)))
            if number >= log.state.number:
                break


def _file_problem(source: Source, state: State, owner: Segment, segment: Segment) -> Problem | None:
    """What is wrong with `segment`, which is one of the files of `owner`, if anything is."""
    pieces = state.index.pieces_in([owner.id])
    columns = {key: x for key, x in state.stored.items() if owner.part_with(key) is segment}
    # A new reader, or a sound dictionary of another segment would stand in for a damaged one.
    reader = SegmentReader(source.storage, source.options.trusts, table_bytes=1 << 20)
    path = f"{source.storage.url}/{segment.file}"
    if (data := source.log.files.read(segment.file)) is None:
        affected = np.unique(pieces.episode).tolist() if columns else []
        return Problem(segment.file, f"{path} is missing", tuple(affected))
    errors = _errors_by_episode(reader, columns, owner, pieces)
    if errors:
        return Problem(segment.file, str(next(iter(errors.values()))), tuple(sorted(errors)))
    if crc32c(data) != segment.crc32c:
        return Problem(segment.file, f"{path} is damaged, in bytes that trajstore does not need")
    return None


def _errors_by_episode(
    reader: SegmentReader, columns: Schema, segment: Segment, pieces: Table
) -> dict[int, CorruptionError]:
    """The error for each episode with a piece that cannot be read, found by halving."""
    steps = ranges(pieces.row, pieces.length)
    try:
        for name, column in columns.items():
            rows = np.concatenate([steps, ~pieces.slot]) if column.final else steps
            out = allocate({name: column._as_stored}, rows.shape)
            addresses = [(np.array([[segment.id]]), rows[None])]
            with suppress(NotAllowedError, UnsupportedError):  # The file's checksum covers these.
                reader.read({name: column}, {segment.id: segment}, addresses, [out], THREADS)
    except CorruptionError as error:
        if len(pieces) == 1:
            return {int(pieces.episode[0]): error}
        halves = pieces.window(0, len(pieces) // 2), pieces.window(len(pieces) // 2)
        first, second = (_errors_by_episode(reader, columns, segment, half) for half in halves)
        return first | second
    return {}
