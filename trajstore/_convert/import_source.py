"""Applies an import's options to a reader: which episodes and columns, under which names."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import integer
from trajstore._columns import images
from trajstore._columns.encodings import Encodings
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, check_names, expand, is_under
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._columns.validator import Validator
from trajstore._columns.values import StoredValues, some_samples
from trajstore._convert import convention, fitting, task_column
from trajstore._convert.detect import format_of, reader_for
from trajstore._convert.next_values import NextValues
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    ReadParts,
    SourceRecord,
    WantedColumn,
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
    Error,
    MissingFileError,
    SchemaError,
    UnsupportedError,
)

_MISSING = ("error", "skip", "fill")
_NAMED_SKIPS = 3
_MAX_RATE = 10**9
PART_BYTES = 32 << 20
"""An episode that is read in parts passes to the job in parts of about this size."""

logger = logging.getLogger("trajstore")


class Preview(NamedTuple):
    """One episode of a source as the import will take it, but with no frame decoded."""

    episodes: list[Episode]
    """Several if it is cut. The rows of a video are empty cells."""
    origins: Mapping[str, str]
    """Where each column of the store comes from."""
    left_out: dict[str, str]
    """The columns that the options leave out, and why."""
    notices: list[str]
    has_next_values: bool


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
        clock: str | float | None,
        signals: Mapping[str, float | None] | None,
        optional: str | Iterable[str] | None,
        encodings: Encodings | None = None,
    ) -> None:
        if missing not in _MISSING:
            raise ArgumentError(f"missing must be one of {format_names(_MISSING)}, not {missing!r}")
        most = None if max_episodes is None else integer("max_episodes", max_episodes, least=1)
        self._columns = [columns] if isinstance(columns, str) else columns and list(columns)
        if columns is not None and not self._columns:
            raise ArgumentError(f"{keyword('columns')} must name at least one column")
        self.skips = missing == "skip"
        self._excluded = [exclude] if isinstance(exclude, str) else list(exclude or ())
        if not isinstance(episode_by, str | None):
            episode_by = integer("episode_by", episode_by, least=1)
        choices = Choices(
            split,
            _parse_ends(ends),
            episode_by,
            _parse_rename(rename),
            _parse_clock(clock),
            _parse_signals(signals),
            _parse_optional(optional),
            most,
            fills=missing == "fill",
            skips=self.skips,
            columns=tuple(self._columns or ()),
            exclude=tuple(self._excluded),
        )
        self.reader = reader_for(source, format, choices, storage_options)
        if not self.reader.count:
            raise ArgumentError(f"{self.reader.location} has no episodes")
        self.encodings = replace(encodings or Encodings.parse(None), optional=choices.optional)
        """The store's encodings. Frames are encoded as they are decoded, to bound the memory."""
        if self.reader.has_topics:
            self._take_topics_as_paths()
        self.count = self._count_episodes(most)
        self.format = format or format_of(self.reader)
        self._is_stored = encodings is not None
        for name, is_depth in self.reader.videos.items():
            stored = self.final_name(name)
            if is_depth and self.wants(name) and encodings and not encodings.path_of(stored):
                encodings.codecs[stored] = images.LOSSLESS
        self.schema: Schema | None = None
        """Set by the plan, if episodes that do not fit these columns are to be skipped."""
        self.told: set[str] = set()
        """The notices that the plan or the log has given already."""
        self._stamp = SourceStamp(self.reader)
        self._has_task_attribute: bool | None = None

    def _take_topics_as_paths(self) -> None:
        """A topic's name has a leading slash, and a column's has none. Signals are all optional."""
        chosen = self.reader.choices
        self._columns = [CLOCK_COLUMN, *chosen.columns] if chosen.columns else None
        self._excluded = list(chosen.exclude)
        if CLOCK_COLUMN in (*chosen.exclude, *chosen.rename):
            raise ArgumentError(f"signals follow the column {CLOCK_COLUMN!r}, so it must stay")
        codecs = {path.lstrip("/"): config for path, config in self.encodings.codecs.items()}
        self.encodings = replace(self.encodings, codecs=codecs, optional=())

    def identity(self, done: int) -> Any:
        """What must be the same for an import to resume after `done` episodes."""
        reader, choices = self.reader, self.reader.choices
        source = [type(reader).__name__, repr(reader.location)]
        source += [repr(reader.file(done - 1))] if 0 < done <= reader.count else []
        source += [self._stamp.after(min(done, reader.count))] if reader.has_files else []
        selection = [choices.split, self._columns, self._excluded, choices.rename]
        return [*source, *selection, choices.ends, choices.episode_by, reader.layout()]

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
        if reader.has_topics:  # It has looked at the files of the episodes that are asked for.
            return reader.count_read
        if not reader.has_files or not (reader.location.is_local or (self.skips and most)):
            return limit
        exists, whole, gaps = cache(Location.exists), 0, []
        for number in range(reader.count if self.skips else limit):
            needed = {"": reader.file(number)}
            needed |= {n: file for n, file in reader.other_files(number).items() if self.wants(n)}
            if gap := next((pair for pair in needed.items() if not exists(pair[1])), None):
                gaps.append(gap)
            elif (whole := whole + 1) == most:
                break
        if gaps and not (self.skips and whole):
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

    def _label(self, number: int) -> str:
        return f"episode {number} of {self.reader.file(number)}"

    def with_advice(self, error: Error, number: int) -> Error:
        """An error about an episode, with the options that get past it."""
        if not isinstance(error, SchemaError):
            return type(error)(f"episode {number}: {error}. {_skip_advice()}")
        if self.reader.has_topics:
            skip = keyword("missing", "skip")
            return SchemaError(f"{self._label(number)}: {error}. {skip} leaves it out")
        return SchemaError(
            f"{self._label(number)}: {error}. {keyword('optional')} names the columns that some "
            f"episodes lack. {keyword('exclude')} can leave a column out, and "
            f"{keyword('missing', 'skip')} the episodes that do not fit the others"
        )

    def items(self, numbers: Iterable[int]) -> Iterator[Item]:
        """The episodes for each of the source's `numbers`: none if skipped, several if cut."""
        skipped, empty = list[int](), list[int]()
        with closing(OpenFiles()) as files:
            for number in numbers:
                episodes: Iterable[Episode] = []
                try:
                    episodes = self._episodes(number, files)
                except EmptyEpisodeError as error:
                    if not empty:
                        logger.warning("%s. Such episodes are left out.", error)
                    empty.append(number)
                except (MissingFileError, CorruptionError, SchemaError) as error:
                    if not self.skips:
                        raise self.with_advice(error, number) from None
                    skipped.append(number)
                    if len(skipped) <= _NAMED_SKIPS:
                        logger.warning("Skipping episode %d: %s", number, error)
                yield Item(self._label(number), episodes, is_in_parts=self.reader.has_topics)
        if len(skipped) > _NAMED_SKIPS:
            message = "Skipped %d episodes of %s in all: %s."
            logger.warning(message, len(skipped), self.reader.location, format_names(skipped, 1000))

    def _episodes(self, number: int, files: OpenFiles) -> Iterable[Episode]:
        with read_errors(file := self.reader.file(number)):
            record, _ = self._record(number, files)
            if record.parts:
                return self._parts(record, record.parts)
            loaded, following = self._load(record, lambda name, x: self._to_store(name, x, file))
            for rows in following.values():
                self._check_frames(rows[-1:], file)
            episodes = list(convention.to_episodes(record, loaded, following))
        if self.schema is None:
            return episodes
        return [fitting.conform(episode, self.schema, self.encodings) for episode in episodes]

    def _parts(self, record: SourceRecord, read: ReadParts) -> Iterator[Episode]:
        """One episode in consecutive parts. A stream gets it whole."""
        first_rows = {name: leaf.load()[:1] for name, leaf in record.leaves.items()}
        validator = Validator({}, self.encodings, trusted=False)
        schema, _, _ = validator.validate(first_rows, {}, (1, 0), "final")
        wanted = {}
        for name, leaf in record.leaves.items():
            needs_codec = self._is_stored and self.encodings.path_of(name) is None
            wanted[name] = WantedColumn(leaf.key, schema[name], needs_codec)
        attrs = convention.to_json(record.attrs)
        for columns in read(wanted, PART_BYTES if self._is_stored else math.inf):
            yield Episode(columns, attrs=attrs, complete=record.complete)
            del columns

    def preview(self, number: int, files: OpenFiles) -> Preview:
        """Read an episode for the plan."""
        notices = []

        def without_frames(name: str, rows: Any) -> Any:
            if type(rows) is not Clip:
                return rows
            if notice := self._recoding_notice(name, rows):
                notices.append(notice)
            return StoredValues(rows.video.column, np.full(len(rows.numbers), b"", object))

        with read_errors(self.reader.file(number)):
            record, left_out = self._record(number, files)
            loaded, following = self._load(record, without_frames)
            episodes = list(convention.to_episodes(record, loaded, following))
        origins = dict(record.origins)
        paired = {name: x.next_name for name, x in record.leaves.items() if x.load_next}
        for name, twin in paired.items():
            if twin and f"next/{name}" in loaded:
                origins[f"next/{name}"] = twin
            elif twin:
                origins[name] += f", {twin}"
        return Preview(episodes, origins, left_out, notices, bool(paired))

    def glance(self, number: int, files: OpenFiles) -> frozenset[Any] | None:
        """An episode's columns and their shapes, from headers alone. None if it has a fault."""
        try:
            with read_errors(self.reader.file(number)):
                leaves = self._record(number, files)[0].leaves
                for leaf in leaves.values():
                    if leaf.check:
                        leaf.check()
        except (MissingFileError, CorruptionError, SchemaError):
            return None  # `preview` reports it.
        return frozenset(
            (name, x.row_shape, x.has_final, x.load_next is None) for name, x in leaves.items()
        )

    def _load(
        self, record: SourceRecord, convert: Callable[[str, Any], Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The converted rows of each column, and the next values that give final values."""
        loaded, following = {}, {}
        for name, leaf in record.leaves.items():
            is_apart = leaf.load_next and name in self.next_values.kept_apart
            with _advise_leaving_out(name):
                loaded[name] = convert(name, leaf.load())
                if leaf.load_next and is_apart:
                    loaded[f"next/{name}"] = convert(name, leaf.load_next())
                elif leaf.load_next and name not in self.next_values.without_final:
                    following[name] = leaf.load_next()
        return loaded, following

    @cached_property
    def next_values(self) -> NextValues:
        """What the source's next values stand for. This reads them all, with their columns."""
        found = NextValues(may_cut=self.reader.choices.ends != ())
        with closing(OpenFiles()) as files:
            for number in range(self.count):
                # Reading the episode will report what is wrong with it.
                unreadable = suppress(MissingFileError, CorruptionError, SchemaError)
                with unreadable, read_errors(self.reader.file(number)):
                    found.add(number, self._record(number, files)[0].leaves)
        found.decide()
        return found

    @property
    def _checks_frames(self) -> bool:
        """Whether frames are decoded to find damage. A plain stream leaves that to its reader."""
        return not self.reader.has_checksums and (self._is_stored or self.skips)

    def _to_store(self, name: str, rows: Any, file: Location) -> Any:
        if type(rows) is Clip:
            return self._frames(name, rows)
        self._check_frames(rows, file)
        return rows

    def _check_frames(self, rows: Any, file: Location) -> None:
        if self._checks_frames and type(rows) is StoredValues and kind_of(rows.column).has_files:
            with read_errors(file):
                check_frames(some_samples("", rows, 1, False))

    def _frames(self, name: str, clip: Clip) -> Any:
        """A clip in the user's encoding; by default as its own packets, if they can be copied."""
        if (path := self.encodings.path_of(name)) is not None:
            return clip.load(name, self.encodings.codecs[path])
        if clip.video.why_not_copyable is None:
            return clip.load_packets(check=self._checks_frames)
        if (notice := self._recoding_notice(name, clip)) and notice not in self.told:
            self.told.add(notice)
            logger.warning("%s", notice)
        return clip.load(name, images.LOSSLESS if self._is_stored else None)

    def _recoding_notice(self, name: str, clip: Clip) -> str | None:
        """What to tell the user, if a clip becomes PNG because its packets cannot be copied."""
        why = clip.video.why_not_copyable
        if why is None or not self._is_stored or self.encodings.path_of(name) is not None:
            return None
        option = python_or_shell(f"encodings={{{name!r}: Video()}}", keyword("video", name))
        return (
            f"The videos of {name!r} are encoded once more, as PNG, because {why}. "
            f"That loses nothing, but is large. {option} is far smaller, and loses some detail."
        )

    def _record(self, number: int, files: OpenFiles) -> tuple[SourceRecord, dict[str, str]]:
        """An episode's wanted columns, under their names in the store; and why others are not."""
        record = self.reader.record(number, files)
        record = replace(record, leaves=self._unpair_renamed(record.leaves))
        asked = self._renames(record.leaves)
        # A column may be named as the source has it, or as the store would.
        early = {path: new for path, new in asked.items() if _is_among(record.leaves, [path])}
        first = convention.apply_renames(record.leaves, early, None)
        standard = convention.standard_names(first.values())
        late = {path: new for path, new in asked.items() if path not in early}
        late = {x: new for x, new in late.items() if not self._is_absent(standard.values(), x, new)}
        last = convention.apply_renames(standard.values(), late, self.reader.location)
        names = {name: last[standard[first[name]]] for name in record.leaves}
        known = {name: (name, names[name], record.origins.get(name, name)) for name in names}
        twins = {
            name: (leaf.next_name or f"next/{name}", f"next/{names[name]}")
            for name, leaf in record.leaves.items()
            if leaf.load_next
        }
        for path in self._excluded:
            if self._is_absent(names.values(), path):
                continue
            others = [*record.left_out, *self.reader.left_out, TASK, "terminated"]
            if not any(_is_among(x, [path]) for x in [*known.values(), *twins.values(), others]):
                raise ArgumentError(
                    f"{keyword('exclude')} names {path!r}, but the columns are "
                    f"{format_names(names.values())}"
                )
        origins = {names[name]: known[name][2] for name in names}
        leaves, left_out = {}, {}
        for name, leaf in record.leaves.items():
            if _is_among(known[name], self._excluded):
                left_out[known[name][2]] = "excluded"
            elif name in twins and _is_among(twins[name], self._excluded):
                left_out[twins[name][0]] = "excluded"
                leaves[names[name]] = replace(leaf, load_next=None)
            else:
                leaves[names[name]] = leaf
        has_flags = not record.parts and self.wants("terminated")
        if has_flags and (terminated := convention.terminal_flag(leaves)):
            leaves["terminated"] = terminated
            origins["terminated"] = f"{origins['done']} and not {origins['truncated']}"
        if not record.parts and self._lacks_task(names.values()):
            if found := task_column.from_columns(leaves):
                origins[TASK], leaves[TASK] = origins[found[0]], found[1]
            elif task := self._task_attribute(number, record):
                origins[TASK], leaves[TASK] = "an attribute", task
        if self._columns:
            paths = [_as_path(x, leaves) for x in self._columns if not self._is_absent(leaves, x)]
            chosen = dict.fromkeys(expand(paths, leaves))
            left_out |= {origins[name]: "not asked for" for name in leaves if name not in chosen}
            leaves = {name: leaves[name] for name in chosen}
        check_names(leaves)
        attrs = record.attrs
        if TASK in leaves:
            attrs = task_column.without_task(attrs, leaves[TASK])
        return replace(record, leaves=leaves, attrs=attrs, origins=origins), left_out

    def _is_absent(self, names: Collection[str], path: str, renamed: str | None = None) -> bool:
        """Whether an episode with those `names` lacks a `path` that it may lack."""
        return self.encodings.may_gain_under(renamed or path) and not _is_among(names, [path])

    def _unpair_renamed(self, leaves: dict[str, Leaf]) -> dict[str, Leaf]:
        """`leaves`, in which next values that the user has renamed are columns of their own."""
        result, renamed = dict(leaves), self._renames(())
        for name, leaf in leaves.items():
            if leaf.load_next and leaf.next_name and _is_among([leaf.next_name], renamed):
                result[name] = replace(leaf, load_next=None)
                result[leaf.next_name] = Leaf(leaf.load_next)
        return result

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


def _parse_optional(optional: str | Iterable[str] | None) -> tuple[str, ...]:
    """The paths that may be absent. A copy of a column's next values has the column's gaps."""
    paths = Encodings.parse(None, optional).optional
    return (*paths, *(f"next/{path}" for path in paths))


def _parse_signals(signals: Any) -> dict[str, float | None] | None:
    """The age limits by topic, without the topics' leading slashes."""
    if isinstance(signals, Mapping):
        signals = {str(topic).strip("/"): seconds for topic, seconds in signals.items()}
    return Encodings.parse(None, None, signals).signals or None


def _parse_clock(clock: Any) -> str | float | None:
    if clock is None or (isinstance(clock, str) and clock.strip("/")):
        return clock
    if not isinstance(clock, Real) or isinstance(clock, bool) or not 0 < float(clock) <= _MAX_RATE:
        raise ArgumentError(f"{keyword('clock')} takes a topic, or a rate in Hz; not {clock!r}")
    return int(float(clock)) if float(clock).is_integer() else float(clock)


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
    return f"Fetch it again, or pass {skip} to take any other episodes that are whole"
