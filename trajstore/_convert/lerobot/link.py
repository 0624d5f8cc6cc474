"""A link: a LeRobot dataset that has only `meta/`, and whose steps stay in a store.

`meta/trajstore.json` names the store and its columns, and the list of episodes names their steps.
Columns are named by their keys: a column keeps its key when it is renamed, and gets a new one when
its values change. So any version of the store that has those steps and keys gives what was linked.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema
from trajstore._columns.video import Frame
from trajstore._convert.export import new_path
from trajstore._convert.lerobot import depth, language, video_export
from trajstore._convert.lerobot.exporter import Description, write_json
from trajstore._display import format_names, progress_bar
from trajstore._format import versions
from trajstore._format.state import State
from trajstore._read.gaps import Fill, Gaps, Spans, rules_by_column
from trajstore._read.selection import Selection, read_block
from trajstore._read.source import Options, Source, allocate
from trajstore._storage import storage_at
from trajstore._storage.client import public_options
from trajstore._storage.location import Location, PathLike
from trajstore._storage.remote import RemoteStorage
from trajstore._write.folder import open_source
from trajstore.errors import (
    ArgumentError,
    CorruptionError,
    MissingEpisodeError,
    StoreNotFoundError,
)

STORAGE_FORMAT = "trajstore"
ID_COLUMN, START_COLUMN = "trajstore/episode", "trajstore/start"
"""In the list of episodes: each one's id in the store, and the number of its first step."""
CLOCK_COLUMN = "trajstore/clock_start"
"""In that list: each episode's `language.clock_starts`."""

MEMBER_COLUMN = "trajstore/member"
"""In that list, if several views are linked: which of them each episode is of."""


def _record_file(member: int | None) -> str:
    return "meta/trajstore.json" if member is None else f"meta/trajstore-{member}.json"


@dataclass(frozen=True)
class LinkRecord:
    """The contents of `meta/trajstore.json`, or of that file for one of several views."""

    url: str
    storage_options: dict[str, Any]
    store: str
    """The id that the store got when it was made."""
    commit: int
    column_keys: dict[str, str]
    """For each feature, and for `task` if that changes within an episode."""
    sizes: dict[str, tuple[int, int]]
    """The height and width of each feature that is resized."""
    depths: dict[str, dict[str, Any]]
    """The metadata's `depth` for each feature of depth."""
    cache_bytes: int
    disk_cache: str | None
    disk_cache_bytes: int
    fills: dict[str, list[str]] = field(default_factory=dict)
    """The rules for each feature that has gaps."""

    @classmethod
    def read(cls, file: Path) -> "LinkRecord":
        try:
            return cls(**json.loads(file.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError) as error:
            raise CorruptionError(
                f"{file} describes no link ({error}): link the store again", file=str(file)
            ) from None


class LinkedView:
    """A selection that is about to be linked, alone or with others."""

    def __init__(self, selection: Selection, fps: float | None, fill: Fill) -> None:
        self.description = description = Description(selection, fps, fill)
        selection, episodes = description.selection, selection.episodes
        _check_readable_without_trust(selection, list(description.keys))
        clock_starts = language.clock_starts(selection, float(description.rate))
        self.addresses = [
            dict(zip((ID_COLUMN, START_COLUMN, CLOCK_COLUMN), row, strict=True))
            for row in zip(episodes.id.tolist(), episodes.start.tolist(), clock_starts, strict=True)
        ]
        self.videos = {
            name: info for name in description.keys if (info := _video_info(description, name))
        }

    def scan(self, dest: PathLike, with_curves: bool = False) -> None:
        """Read the steps once, for their tasks and statistics."""
        description = self.description
        with progress_bar(dest, description.selection.num_steps, "steps") as bar:
            description.statistics.scan(description.tasks, bar, False, with_curves)

    def write_record(self, root: Path, member: int | None = None) -> None:
        """Write the `LinkRecord`, after a `scan`."""
        description, tasks = self.description, self.description.tasks
        names = {feature: name for name, feature in description.keys.items()}
        # The list of episodes has their tasks, so correcting those in the store breaks no link.
        if tasks.column and any(len(own) > 1 for own in tasks.of_episodes):
            names["task"] = tasks.column
        file = root / _record_file(member)
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, asdict(_record(description.selection, names)))


def write_link(selection: Selection, dest: PathLike, fps: float | None, fill: Fill) -> None:
    view = LinkedView(selection, fps, fill)
    with new_path(dest) as root:
        view.scan(dest)
        view.write_record(root)
        more_info = {"storage_format": STORAGE_FORMAT}
        view.description.write_meta(root, view.videos, view.addresses, more_info)
    view.description.notices.log()


def _check_readable_without_trust(selection: Selection, names: list[str]) -> None:
    """Raise now what the trainer would: opening a link never runs a codec that needs trust."""
    untrusted = Source(selection.source.storage, Options(), selection.state)
    schema = {name: selection.schema[name] for name in names}
    read_block(replace(selection, source=untrusted), schema, 0, 1)


def _video_info(description: Description, name: str) -> dict[str, Any] | None:
    """The `info` of a camera that an export would write as video. LeRobot gives those as uint8."""
    selection = description.selection
    column = selection.schema[name]
    if not kind_of(column).has_files or name in selection.sizes or column.bgr:
        return None
    [first] = read_block(selection, {name: column._as_stored}, 0, 1).columns[name]
    if not isinstance(first, Frame):
        return None
    stream = first.group.stream
    if column.shape != (stream.height, stream.width, 3):
        return None
    return video_export.video_info(first.group, description.rate)


def _record(selection: Selection, names: dict[str, str]) -> LinkRecord:
    storage, options, state = selection.source.storage, selection.source.options, selection.state
    depths = depth.settings_by_column(state.settings.metadata)
    return LinkRecord(
        url=storage.url,
        storage_options=(
            storage.location.public_options if isinstance(storage, RemoteStorage) else {}
        ),
        store=state.store,
        commit=state.number,
        column_keys={feature: state.key_of(name) for feature, name in names.items()},
        sizes={
            feature: selection.sizes[name]
            for feature, name in names.items()
            if name in selection.sizes
        },
        depths={feature: depths[name] for feature, name in names.items() if name in depths},
        cache_bytes=options.cache_bytes,
        disk_cache=options.disk_cache,
        disk_cache_bytes=options.disk_cache_bytes,
        fills={
            feature: gaps.rules
            for feature, name in names.items()
            if (gaps := selection.filled.get(name)) and gaps.num_steps
        },
    )


class LinkedSteps:
    """Reads a link's steps from its store. Picklable.

    Args:
        root: The link's folder.
        member: Which of its views to read, or None if it has only one.
        ids, starts, lengths: Of each linked episode. The ids rise.
        storage_options: Credentials, and any other options that the link does not hold.
    """

    def __init__(
        self,
        root: Path,
        member: int | None,
        ids: Ints,
        starts: Ints,
        lengths: Ints,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._root, self._ids, self._starts, self._lengths = root, ids, starts, lengths
        self._file = _record_file(member)
        self._record = record = LinkRecord.read(root / self._file)
        self._source = self._open_store(storage_options or {})
        state = self._linked_version()
        if state is not self._source.log.state:
            options = replace(self._source.options, is_frozen=True)
            self._source = Source(self._source.storage, options, state)
        self._source.expect_workers()

        name_of_key = {state.key_of(name): name for name in state.schema}
        self._names = {feature: name_of_key[key] for feature, key in record.column_keys.items()}
        sizes = {self._names[feature]: size for feature, size in record.sizes.items()}
        fills = {self._names[feature]: rules for feature, rules in record.fills.items()}
        spans = Spans(ids, starts, starts + lengths)
        filled = {
            name: Gaps.find(self._source, state, name, spans, rules)
            for name, rules in rules_by_column(fills, state.schema).items()
        }
        self._selection = Selection(self._source, state, sizes=sizes, filled=filled)
        schema = self._selection.schema
        self.columns: Schema = {feature: schema[name] for feature, name in self._names.items()}
        """The column behind each feature, as it is read."""
        self.resized = set(record.sizes)
        self.depths = {
            feature: depth.Depth.of(feature, column, {"depth": record.depths})
            for feature, column in self.columns.items()
            if depth.is_depth(column)
        }

    def read(
        self, wanted: list[str], episodes: Ints, steps: Ints, threads: int
    ) -> dict[str, Array]:
        """The stored form of some features at `steps` `[B, T]` of `episodes` `[B]`, from 0."""
        schema = {self._names[feature]: self.columns[feature] for feature in wanted}
        outs = allocate(schema, steps.shape)
        ids, steps = self._ids[episodes], steps + self._starts[episodes, None]
        try:
            self._selection.gather(ids, steps, outs, cache=True, threads=threads)
        except MissingEpisodeError:
            raise self._edited_error() from None
        return {feature: outs[self._names[feature]] for feature in wanted}

    def _open_store(self, storage_options: Mapping[str, Any]) -> Source:
        record = self._record
        # A link may come from a stranger, who must not choose where the user's token is sent.
        linked_options = public_options(Location.of(record.url).protocol, record.storage_options)
        storage = storage_at(
            record.url,
            linked_options | dict(storage_options),
            writes=False,
            cache_folder=record.disk_cache,
            cache_bytes=record.disk_cache_bytes,
        )
        options = Options(
            record.cache_bytes,
            disk_cache=record.disk_cache,
            disk_cache_bytes=record.disk_cache_bytes,
        )
        try:
            source, _ = open_source(storage, options, "r")
        except StoreNotFoundError as error:
            raise StoreNotFoundError(
                f"{self._root} is a link to a store, but {error}. If the store has moved, change "
                f"`url` in {self._file}"
            ) from None
        if source.log.state.store != record.store:
            raise StoreNotFoundError(
                f"{self._root} is a link to a store that was at {record.url}, where another one "
                "is now: link that one anew"
            )
        return source

    def _linked_version(self) -> State:
        for state in self._versions():
            if not self._lost_features(state) and not len(self._lost_episodes(state)):
                return state
        raise self._edited_error()

    def _versions(self) -> Iterator[State]:
        """The versions that may have the linked steps. Tags come first, as no edit harms them."""
        files, newest, commit = self._source.log.files, self._source.log.state, self._record.commit
        # A tag that lies farther from the link has seen more edits, so only the nearest two count.
        tagged = sorted(tag.number for tag in newest.tags.by_name.values())
        before = [number for number in tagged if number < commit][-1:]
        after = [number for number in tagged if number >= commit][:1]
        for number in after + before:
            yield versions.load_version(files, newest, number)
        yield newest
        with suppress(ArgumentError):  # Its files are kept only for a while.
            yield versions.load_version(files, newest, commit)

    def _lost_features(self, state: State) -> list[str]:
        return [
            feature for feature, key in self._record.column_keys.items() if key not in state.stored
        ]

    def _lost_episodes(self, state: State) -> Ints:
        ends = np.stack([self._starts, self._starts + self._lengths - 1], axis=1)
        lost: Ints = self._ids[~state.index.joined.holds(self._ids, [ends], False)]
        return lost

    def _edited_error(self) -> MissingEpisodeError:
        newest = self._source.log.refresh()
        if lost := self._lost_features(newest):
            edit = f"the columns behind {format_names(lost)} were changed or dropped"
        else:
            episodes = format_names(self._lost_episodes(newest).tolist())
            edit = f"the episodes {episodes} were deleted or trimmed"
        return MissingEpisodeError(
            f"{self._root} is a link to commit {self._record.commit} of {self._record.url}, where "
            f"{edit} since. Link the store again. To keep a link through edits, tag the store first"
        )
