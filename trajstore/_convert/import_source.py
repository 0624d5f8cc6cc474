"""Applies an import's options to a reader: which episodes and columns, under which names."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from trajstore._arrays import integer
from trajstore._columns import images
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import check_names, expand, is_under
from trajstore._columns.values import StoredValues
from trajstore._convert import convention, task_column
from trajstore._convert.detect import reader_for
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    SourceRecord,
    read_errors,
)
from trajstore._convert.source_stamp import SourceStamp
from trajstore._convert.task_column import TASK
from trajstore._convert.video_files import Clip, check_frames
from trajstore._display import format_names, keyword, python_or_shell
from trajstore._storage.location import Location
from trajstore._write.jobs import Item
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    CorruptionError,
    MissingFileError,
    SchemaError,
    UnsupportedError,
)

_MISSING = ("error", "skip", "fill")
_PROBED_EPISODES = 16
_NAMED_SKIPS = 3

logger = logging.getLogger("trajstore")


class ImportSource:
    """The episodes that an import stores or a stream yields. It is picklable.

    The arguments are those of `import_dataset`. It implements the `Work` protocol of a job.
    """

    reuses_buffers = False

    def __init__(
        self,
        source: Any,
        *,
        format: str | None,
        split: str | None,
        columns: str | Iterable[str] | None,
        max_episodes: int | None,
        missing: str,
        ends: str | int | Iterable[str | int] | None,
        storage_options: Mapping[str, Any] | None,
        exclude: str | Iterable[str],
        episode_by: str | int | None,
        rename: Mapping[str, str] | None,
    ) -> None:
        if missing not in _MISSING:
            raise ArgumentError(f"missing must be one of {format_names(_MISSING)}, not {missing!r}")
        most = None if max_episodes is None else integer("max_episodes", max_episodes, least=1)
        self._columns = [columns] if isinstance(columns, str) else columns and list(columns)
        if columns is not None and not self._columns:
            raise ArgumentError(f"{keyword('columns')} must name at least one column")
        self._skips = missing == "skip"
        self._excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
        if not isinstance(episode_by, str | None):
            episode_by = integer("episode_by", episode_by, least=1)
        choices = Choices(
            split, _parse_ends(ends), episode_by, _parse_rename(rename), missing == "fill"
        )
        self.reader = reader_for(source, format, choices, storage_options)
        if not self.reader.count:
            raise ArgumentError(f"{self.reader.location} has no episodes")
        self.count = self._count_episodes(most)
        self.encodings: Encodings | None = None
        """Set by an import, so that frames are encoded as they are decoded, in bounded memory."""
        self._stamp = SourceStamp(self.reader)
        self._warned: set[str] = set()
        self._have_next_rows: set[str] | None = None
        self._has_task_attribute: bool | None = None

    def identity(self, done: int) -> Any:
        """What must be the same for an import to resume after `done` episodes."""
        reader, choices = self.reader, self.reader.choices
        source = [type(reader).__name__, repr(reader.location)]
        source += [repr(reader.file(done - 1))] if 0 < done <= reader.count else []
        source += [self._stamp.after(min(done, reader.count))] if reader.has_files else []
        selection = [choices.split, self._columns, self._excluded, choices.rename]
        return [*source, *selection, choices.ends, choices.episode_by]

    def wants(self, name: str) -> bool:
        """Whether the import takes the column that the reader calls `name`."""
        names = name, self.final_name(name)
        is_chosen = not self._columns or _is_among(names, self._columns)
        return is_chosen and not _is_among(names, self._excluded)

    @property
    def metadata(self) -> dict[str, Any]:
        """The source's metadata, with columns under their names in the store."""
        metadata = dict(self.reader.metadata)
        for key in metadata.keys() & {"names", "depth"}:
            metadata[key] = {self.final_name(name): x for name, x in metadata[key].items()}
        return metadata

    def final_name(self, name: str) -> str:
        return convention.apply_renames([name], self._renames([name]), None)[name]

    def _renames(self, names: Collection[str]) -> dict[str, str]:
        """The renames that the reader has not applied, with dots read as levels if need be."""
        asked = {} if self.reader.renames_itself else self.reader.choices.rename
        return {_as_path(path, names): new for path, new in asked.items()}

    def _count_episodes(self, most: int | None) -> int:
        """How many of the source's episodes to visit. Missing files are reported up front."""
        reader, limit = self.reader, min(most or self.reader.count, self.reader.count)
        if not reader.has_files or not (reader.location.is_local or (self._skips and most)):
            return limit
        exists, whole, gaps = cache(Location.exists), 0, []
        for number in range(reader.count if self._skips else limit):
            needed = {"": reader.file(number)}
            needed |= {n: file for n, file in reader.other_files(number).items() if self.wants(n)}
            if gap := next((pair for pair in needed.items() if not exists(pair[1])), None):
                gaps.append(gap)
            elif (whole := whole + 1) == most:
                break
        if gaps and not (self._skips and whole):
            column, file = gaps[0]
            advice = _skip_advice() if whole else "Finish the download"
            if column:
                options = f"{keyword('columns')} or {keyword('exclude', column)}"
                advice += f", or leave {column!r} out with {options}"
            raise MissingFileError(
                f"{file} is missing, and in all {len(gaps):,} of {len(gaps) + whole:,} episodes "
                f"lack a file. {advice}"
            )
        return whole + len(gaps)

    def items(self, numbers: Iterable[int]) -> Iterator[Item]:
        """The episodes for each of the source's `numbers`: none if skipped, several if cut."""
        skipped = cut = 0
        with closing(OpenFiles()) as files:
            for number in numbers:
                label, episodes = f"episode {number} of {self.reader.file(number)}", []
                try:
                    episodes = self._episodes(number, files)
                except EmptyEpisodeError as error:
                    self._warn_once(f"{error}. Such episodes are left out.", "empty episodes")
                except (MissingFileError, CorruptionError) as error:
                    if not self._skips:
                        raise type(error)(f"episode {number}: {error}. {_skip_advice()}") from None
                    if (skipped := skipped + 1) <= _NAMED_SKIPS:
                        logger.warning("Skipping episode %d: %s", number, error)
                except SchemaError as error:
                    raise SchemaError(
                        f"{label}: {error}. {keyword('exclude')} can leave a column out"
                    ) from None
                cut += len(episodes) > 1
                yield Item(label, episodes)
        if skipped > _NAMED_SKIPS:
            logger.warning("Skipped %d episodes of %s in all.", skipped, self.reader.location)
        if cut:
            logger.warning(
                "%d episodes of %s were cut where a stored next value is not the following row.",
                cut,
                self.reader.location,
            )

    def _episodes(self, number: int, files: OpenFiles) -> list[Episode]:
        with read_errors(file := self.reader.file(number)):
            record = self._record(number, files)
            loaded, following = {}, {}
            for name, leaf in record.leaves.items():
                with _advise_leaving_out(name):
                    loaded[name] = self._to_store(name, leaf.load(), file)
                    if leaf.load_next and name in self._columns_with_next_rows():
                        following[name] = leaf.load_next()
                        self._check_frames(following[name][-1:], file)
                    elif leaf.load_next:
                        loaded[f"next/{name}"] = self._to_store(name, leaf.load_next(), file)
            return list(convention.to_episodes(record, loaded, following))

    @property
    def _checks_frames(self) -> bool:
        """Whether frames are decoded to find damage. A plain stream leaves that to its reader."""
        return not self.reader.has_checksums and (self.encodings is not None or self._skips)

    def _to_store(self, name: str, rows: Any, file: Location) -> Any:
        if type(rows) is Clip:
            return self._frames(name, rows)
        self._check_frames(rows, file)
        return rows

    def _check_frames(self, rows: Any, file: Location) -> None:
        if self._checks_frames and type(rows) is StoredValues and kind_of(rows.column).has_files:
            with read_errors(file):
                check_frames(rows)

    def _frames(self, name: str, clip: Clip) -> Any:
        """A clip in the user's encoding; by default as its own packets, if they can be copied."""
        encodings, why_not_copyable = self.encodings, clip.video.why_not_copyable
        if encodings is not None and (path := encodings.path_of(name)) is not None:
            return clip.load(name, encodings.codecs[path])
        if why_not_copyable is None:
            return clip.load_packets(check=self._checks_frames)
        if encodings is None:
            return clip.load(name, None)
        option = python_or_shell(f"encodings={{{name!r}: Video()}}", f"--video {name}")
        self._warn_once(
            f"The videos of {name!r} are encoded once more, as PNG, because {why_not_copyable}. "
            f"That loses nothing, but is large. {option} is far smaller, and loses some detail.",
            name,
        )
        return clip.load(name, images.LOSSLESS)

    def _warn_once(self, notice: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            logger.warning("%s", notice)

    def _record(self, number: int, files: OpenFiles) -> SourceRecord:
        """An episode with only the wanted columns, under their names in the store."""
        record = self.reader.record(number, files)
        asked = self._renames(record.leaves)
        # A column may be named as the source has it, or as the store would.
        early = {path: new for path, new in asked.items() if _is_among(record.leaves, [path])}
        first = convention.apply_renames(record.leaves, early, None)
        standard = convention.standard_names(first.values())
        late = {path: new for path, new in asked.items() if path not in early}
        last = convention.apply_renames(standard.values(), late, self.reader.location)
        names = {name: last[standard[first[name]]] for name in record.leaves}
        known = {name: (name, names[name], record.origins.get(name, name)) for name in names}
        for path in self._excluded:
            others = [*record.left_out, TASK, "terminated"]
            if not any(_is_among(its, [path]) for its in [*known.values(), others]):
                raise ArgumentError(
                    f"{keyword('exclude')} names {path!r}, but the columns are "
                    f"{format_names(names.values())}"
                )
        kept = [name for name in names if not _is_among(known[name], self._excluded)]
        leaves = {names[name]: record.leaves[name] for name in kept}
        if self.wants("terminated") and (terminated := convention.terminal_flag(leaves)):
            leaves["terminated"] = terminated
        if self._lacks_task(names.values()):
            task = task_column.from_columns(leaves) or self._task_attribute(number, record)
            leaves |= {TASK: task} if task else {}
        if self._columns:
            paths = [_as_path(path, leaves) for path in self._columns]
            leaves = {name: leaves[name] for name in expand(paths, leaves)}
        check_names(leaves)
        attrs = record.attrs
        if TASK in leaves:
            attrs = task_column.without_task(attrs, leaves[TASK])
        return SourceRecord(leaves, attrs, record.complete)

    def _lacks_task(self, names: Collection[str]) -> bool:
        """Whether the import wants a column `task`, and the source's `names` leave that free."""
        is_taken = _is_among(names, [TASK]) or TASK in self.reader.choices.rename
        return self.wants(TASK) and not is_taken

    def _task_attribute(self, number: int, record: SourceRecord) -> Leaf | None:
        """An episode's task as one text, if the source has its tasks in attributes.

        All episodes need the same columns, so the first decides. A later one's may be empty.
        """
        stated = task_column.stated_in(record.attrs)
        if self._has_task_attribute is None:
            first = record.attrs if number == 0 else self._first_attrs()
            self._has_task_attribute = bool(task_column.stated_in(first))
        text = next(filter(None, stated.values()), "")
        return Leaf(lambda: text) if self._has_task_attribute else None

    def _first_attrs(self) -> dict[str, Any]:
        """The attributes of the source's first episode that can be read."""
        with closing(OpenFiles()) as files:
            for number in range(self.reader.count):
                # Reading the episode will report what is wrong with it.
                file = self.reader.file(number)
                with suppress(MissingFileError, CorruptionError), read_errors(file):
                    return self.reader.record(number, files).attrs
        return {}

    def _columns_with_next_rows(self) -> set[str]:
        """The columns whose stored next values mostly equal their following rows.

        The next values of any other column mean something else, so they are kept under `next/`.
        """
        if self._have_next_rows is None:
            votes: dict[str, list[bool]] = {}
            with closing(OpenFiles()) as files:
                for number in range(min(self.reader.count, _PROBED_EPISODES)):
                    try:
                        with read_errors(self.reader.file(number)):
                            for name, leaf in self._record(number, files).leaves.items():
                                if leaf.load_next:
                                    differs = convention.find_resets(leaf.load(), leaf.load_next())
                                    votes.setdefault(name, []).extend(differs.tolist())
                    except (MissingFileError, CorruptionError):
                        continue  # Reading the episode will report it.
                    if min(map(len, votes.values()), default=0) >= _PROBED_EPISODES:
                        break
            self._have_next_rows = {name for name, x in votes.items() if 2 * sum(x) <= len(x)}
        return self._have_next_rows


@contextmanager
def _advise_leaving_out(name: str) -> Iterator[None]:
    """Add to an error about a column how to leave the column out."""
    try:
        yield
    except (UnsupportedError, MissingFileError, CorruptionError) as error:
        raise type(error)(
            f"{error}. {keyword('columns')} can leave out {name!r}, as can "
            f"{keyword('exclude', name)}"
        ) from None


def _parse_ends(ends: Any) -> tuple[str | int, ...] | None:
    if ends is None:
        return None
    if isinstance(ends, str | list) and ends in ("none", ["none"]):  # As a command line says `[]`.
        return ()
    each = [ends] if isinstance(ends, str | int | np.integer) else list(ends)
    return tuple(end if isinstance(end, str) else integer("ends", end, least=1) for end in each)


def _parse_rename(rename: Any) -> dict[str, str]:
    if rename is None:
        return {}
    if isinstance(rename, Mapping) and all(isinstance(x, str) for x in (*rename, *rename.values())):
        return dict(rename)
    raise ArgumentTypeError(f"rename takes {{name in the source: new name}}, not {rename!r}")


def _as_path(path: str, names: Collection[str]) -> str:
    """`path`, with its dots read as slashes unless it matches one of `names` as it is."""
    return path if any(is_under(name, path) for name in names) else str(path).replace(".", "/")


def _is_among(names: Collection[str], paths: Iterable[str]) -> bool:
    """Whether any of `names` is one of `paths`, or lies under one."""
    return any(is_under(name, _as_path(path, names)) for name in names for path in paths)


def _skip_advice() -> str:
    skip = keyword("missing", "skip")
    return f"Fetch it again, or pass {skip} to take the episodes that are whole"
