"""A source, as the user chose it: which episodes and columns, and what to do about gaps."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import numpy as np

from trajstore._arrays import integer
from trajstore._columns.encodings import Encodings, Video
from trajstore._columns.schema import check_names, expand, is_under
from trajstore._convert import convention
from trajstore._convert.detect import reader_for
from trajstore._convert.reader import Choices, EmptyEpisodeError, Files, Record, reading
from trajstore._convert.video_files import Clip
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
_HIGH_QUALITY = Video(crf=17)

logger = logging.getLogger("trajstore")


class Dataset:
    """The work of an import, and what a stream reads. It pickles, and holds nothing open."""

    reuses_buffers = False

    def __init__(
        self,
        source: Any,
        format: str | None,
        split: str | None,
        columns: str | Iterable[str] | None,
        max_episodes: int | None,
        missing: str,
        ends: str | int | Iterable[str | int] | None,
        storage_options: Mapping[str, Any] | None,
        exclude: str | Iterable[str] = (),
        episode_by: str | int | None = None,
        rename: Mapping[str, str] | None = None,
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
        choices = Choices(split, _ends(ends), episode_by, _renames(rename), missing == "fill")
        self.reader = reader_for(source, format, choices, storage_options)
        if not self.reader.count:
            raise ArgumentError(f"{self.reader.place} has no episodes")
        self.count = self._counted(most)
        self.encodings: Encodings | None = None
        """Those of an import. Videos' frames are encoded as they come, to bound the memory."""
        self._told: set[str] = set()
        self._copies: set[str] | None = None

    def identity(self, done: int) -> Any:
        reader, choices = self.reader, self.reader.choices
        source = [type(reader).__name__, repr(reader.place)]
        source += [repr(reader.file(done - 1))] if 0 < done <= reader.count else []
        selection = [choices.split, self._columns, self._excluded, choices.rename]
        return [*source, *selection, choices.ends, choices.episode_by]

    def wants(self, name: str) -> bool:
        """A column, by the name that the reader gives it."""
        names = name, self.final_name(name)
        is_chosen = not self._columns or _is_among(names, self._columns)
        return is_chosen and not _is_among(names, self._excluded)

    @property
    def metadata(self) -> dict[str, Any]:
        """The source's, with what it says of columns under their final names."""
        metadata = dict(self.reader.metadata)
        for key in metadata.keys() & {"names", "depth"}:
            metadata[key] = {self.final_name(name): x for name, x in metadata[key].items()}
        return metadata

    def final_name(self, name: str) -> str:
        return convention.renamed([name], self._renames([name]), None)[name]

    def _renames(self, names: Collection[str]) -> dict[str, str]:
        """Those that are left to do. LeRobot's dots may have become levels."""
        asked = {} if self.reader.renames_itself else self.reader.choices.rename
        return {_as_path(path, names): new for path, new in asked.items()}

    def _counted(self, most: int | None) -> int:
        """How many of the source's episodes to go through. A gap is best found before the work."""
        reader, limit = self.reader, min(most or self.reader.count, self.reader.count)
        if not reader.has_files or not (reader.place.is_local or (self._skips and most)):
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
            ways = [_skip_advice() if whole else "Finish the download"]
            ways += [
                f"or leave {column!r} out with {keyword('columns')} or {keyword('exclude', column)}"
            ] * bool(column)
            raise MissingFileError(
                f"{file} is missing, and in all {len(gaps):,} of {len(gaps) + whole:,} episodes "
                f"lack a file. {', '.join(ways)}"
            )
        return whole + len(gaps)

    def items(self, numbers: Iterable[int]) -> Iterator[Item]:
        skipped = cut = 0
        with closing(Files()) as files:
            for number in numbers:
                label, episodes = f"episode {number} of {self.reader.file(number)}", []
                try:
                    episodes = self._episodes(number, files)
                except EmptyEpisodeError as error:
                    self._tell(f"{error}. Such episodes are left out.", "empty episodes")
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
            logger.warning("Skipped %d episodes of %s in all.", skipped, self.reader.place)
        if cut:
            logger.warning(
                "%d episodes of %s were cut where a stored next value is not the following row.",
                cut,
                self.reader.place,
            )

    def _episodes(self, number: int, files: Files) -> list[Episode]:
        with reading(self.reader.file(number)):
            record = self._record(number, files)
            loaded, following = {}, {}
            for name, leaf in record.leaves.items():
                with _advising(name):
                    rows = leaf.load()
                    loaded[name] = self._frames(name, rows) if type(rows) is Clip else rows
                    if leaf.load_next and name in self._true_copies():
                        following[name] = leaf.load_next()
                    elif leaf.load_next:
                        loaded[f"next/{name}"] = leaf.load_next()
            return list(convention.episodes(record, loaded, following))

    def _frames(self, name: str, clip: Clip) -> Any:
        """As the user asks; or else as the packets that they are, wherever those will do."""
        encodings, obstacle = self.encodings, clip.video.obstacle
        if encodings is not None and (path := encodings.path_of(name)) is not None:
            return clip.load(name, encodings.codecs[path])
        if obstacle is None:
            return clip.kept()
        if encodings is None:
            return clip.load(name, None)
        self._tell(
            f"The videos of {name!r} are encoded once more, as {_HIGH_QUALITY}, because "
            f"{obstacle}. {python_or_shell('encodings=', '--video or --png')} can choose "
            "otherwise.",
            name,
        )
        return clip.load(name, _HIGH_QUALITY._config)

    def _tell(self, notice: str, topic: str) -> None:
        """Once for each topic."""
        if topic not in self._told:
            self._told.add(topic)
            logger.warning("%s", notice)

    def _record(self, number: int, files: Files) -> Record:
        """With the store's names, and only the columns that are wanted."""
        record = self.reader.record(number, files)
        asked = self._renames(record.leaves)
        # A column may be named as the source has it, or as the store would.
        early = {path: new for path, new in asked.items() if _is_among(record.leaves, [path])}
        first = convention.renamed(record.leaves, early, None)
        standard = convention.standard_names(first.values())
        late = {path: new for path, new in asked.items() if path not in early}
        last = convention.renamed(standard.values(), late, self.reader.place)
        names = {name: last[standard[first[name]]] for name in record.leaves}
        known = {name: (name, names[name], record.origins.get(name, name)) for name in names}
        for path in self._excluded:
            if not any(_is_among(its, [path]) for its in [*known.values(), record.left_out]):
                raise ArgumentError(
                    f"{keyword('exclude')} names {path!r}, but the columns are "
                    f"{format_names(names.values())}"
                )
        kept = [name for name in names if not _is_among(known[name], self._excluded)]
        leaves = {names[name]: record.leaves[name] for name in kept}
        if self._columns:
            paths = [_as_path(path, leaves) for path in self._columns]
            leaves = {name: leaves[name] for name in expand(paths, leaves)}
        check_names(leaves)
        return Record(leaves, record.attrs, record.complete)

    def _true_copies(self) -> set[str]:
        """The columns whose next values are, as a rule, their next rows. Others keep both."""
        if self._copies is None:
            votes: dict[str, list[bool]] = {}
            with closing(Files()) as files:
                for number in range(min(self.reader.count, _PROBED_EPISODES)):
                    try:
                        with reading(self.reader.file(number)):
                            for name, leaf in self._record(number, files).leaves.items():
                                if leaf.load_next:
                                    differs = convention.breaks(leaf.load(), leaf.load_next())
                                    votes.setdefault(name, []).extend(differs.tolist())
                    except (MissingFileError, CorruptionError):
                        continue  # It is reported in its turn.
                    if min(map(len, votes.values()), default=0) >= _PROBED_EPISODES:
                        break
            self._copies = {name for name, x in votes.items() if 2 * sum(x) <= len(x)}
        return self._copies


@contextmanager
def _advising(name: str) -> Iterator[None]:
    try:
        yield
    except (UnsupportedError, MissingFileError, CorruptionError) as error:
        raise type(error)(
            f"{error}. {keyword('columns')} can leave out {name!r}, as can "
            f"{keyword('exclude', name)}"
        ) from None


def _ends(ends: Any) -> tuple[str | int, ...] | None:
    if ends is None:
        return None
    if isinstance(ends, str | list) and ends in ("none", ["none"]):  # As a command line says `[]`.
        return ()
    each = [ends] if isinstance(ends, str | int | np.integer) else list(ends)
    return tuple(end if isinstance(end, str) else integer("ends", end, least=1) for end in each)


def _renames(rename: Any) -> dict[str, str]:
    pairs = rename.items() if isinstance(rename, Mapping) else [(None, None)] * (rename is not None)
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise ArgumentTypeError(f"rename takes {{name in the source: new name}}, not {rename!r}")
    return dict(rename or {})


def _as_path(path: str, names: Collection[str]) -> str:
    return path if any(is_under(name, path) for name in names) else str(path).replace(".", "/")


def _is_among(names: Collection[str], paths: Iterable[str]) -> bool:
    return any(is_under(name, _as_path(path, names)) for name in names for path in paths)


def _skip_advice() -> str:
    skip = keyword("missing", "skip")
    return f"Fetch it again, or pass {skip} to take the episodes that are whole"
