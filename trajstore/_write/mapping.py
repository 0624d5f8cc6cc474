"""The jobs that read a store: `map`, `merge` and `copy`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import Ints
from trajstore._columns.schema import as_mapping
from trajstore._display import progress_bar, python_or_shell
from trajstore._format import versions
from trajstore._format.entry import Entry
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.header import Header
from trajstore._format.manifest import Segment
from trajstore._format.state import State
from trajstore._read.selection import Selection, digest_of
from trajstore._read.source import Source
from trajstore._read.stored_episode import StoredEpisode
from trajstore._storage import Storage
from trajstore._system import in_parallel
from trajstore._write import edits, upkeep
from trajstore._write.jobs import Item, UnfinishedStore
from trajstore._write.transaction import Transaction
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentTypeError,
    CorruptionError,
    Error,
    FunctionError,
    storage_errors,
    with_prefix,
)

Function = Callable[[Episode], Any]


@dataclass(frozen=True)
class MapWork:
    """The first `count` episodes of some selections, each passed through `function`, if any."""

    selections: tuple[Selection, ...]
    function: Function | None
    count: int
    reuses_buffers = True

    @cached_property
    def _first_items(self) -> Ints:
        """The number of each selection's first item, and then the total."""
        return np.cumsum([0, *(len(selection.episodes) for selection in self.selections)])

    def identity(self, done: int) -> Any:
        described = []
        for selection, first in zip(self.selections, self._first_items.tolist(), strict=False):
            is_done = np.arange(len(selection.episodes)) < done - first
            taken = selection.episodes.rows(is_done)
            state = selection.state
            attrs = "\n".join(text or "" for text in state.attrs.texts(taken.id))
            columns = [repr(selection.schema), state.keys]
            described.append([state.store, columns, digest_of(taken), crc32c(attrs.encode())])
        return described

    def items(self, numbers: Iterable[int]) -> Iterator[Item]:
        function = self.function
        for number in numbers:
            at = int(self._first_items.searchsorted(number, "right")) - 1
            selection = self.selections[at]
            position = number - self._first_items[at]
            episode = StoredEpisode.at(selection, position, traces_frames=True)
            label = f"episode {episode.id} of {selection.source.storage.url}"
            results = [episode] if function is None else _apply(function, episode, label)
            steps = range(episode.start, episode.start + episode.length)
            yield Item(label, results, steps, bool(selection.episodes.is_cut[position]))


def _apply(function: Function, episode: StoredEpisode, label: str) -> Iterator[Episode]:
    """The episodes that `function` makes of one. An error names it by `label`."""
    try:
        returned = function(episode)
        is_many = isinstance(returned, list | tuple | Iterator)
        for result in map(as_mapping, returned if is_many else [returned]):
            if isinstance(result, Mapping):
                yield episode._result_to_store(result)
            elif result is not None:
                raise ArgumentTypeError(
                    f"the function must return a mapping, an Episode, a list of those or None; "
                    f"not a {type(result).__name__}"
                )
    except Error as error:
        raise with_prefix(label, error) from error
    except Exception as error:
        raise FunctionError(
            f"the function raised {type(error).__name__} on {label}: {error}. To keep the episodes "
            "that are done, make the call again with resume=True"
        ) from error


_FILES_AT_ONCE = 4


def copy_store(source: Source, state: State, storage: Storage) -> Source:
    """Copy `state` file by file. If a writer deletes some of them meanwhile, copy a later state.

    The copy goes through each tagged version in turn, so that its tags name commits of its own.
    """
    options = replace(source.options, is_frozen=False)
    target = UnfinishedStore(storage, options, lambda _: state.store, resume=True)
    if target.source.log.state.number:  # An earlier run stopped while it copied the tags.
        target.begin_anew()
    copied: set[str] = set()
    caller = threading.get_ident()

    def copy_file(segment: Segment) -> None:
        url = f"{source.storage.url}/{segment.file}"
        verify = python_or_shell("verify()", "`trajstore verify`")
        if (data := source.log.files.read(segment.file)) is None:
            message = f"{url} is missing: {verify} lists the episodes in it"
            raise MissingSegmentError(message, file=url)
        if crc32c(data) != segment.crc32c:
            message = f"{url} is damaged: {verify} lists the episodes it affects"
            raise CorruptionError(message, file=url)
        storage.put(segment.file, data)
        copied.add(segment.name)
        # Only the caller's thread draws the bar, since Ctrl-C can leave the bar's lock held by it.
        if threading.get_ident() == caller:
            bar.update(len(copied) - bar.n)

    def copy_files(version: State) -> State:
        # The newest files come first: they are small, and the first that a compaction deletes.
        left = [version.files[name] for name in reversed(version.files) if name not in copied]
        bar.total = len(copied) + len(left)
        in_parallel(copy_file, left, _FILES_AT_ONCE)
        return version

    def commit_version(version: State, *, finishes: bool) -> None:
        def propose(now: State) -> Entry:
            features, next_episode = version.features, version.next_episode
            header = Header(features=features, next_episode=next_episode, reset=bool(now.schema))
            return replace(version.checkpoint(), header=header)

        target.commit(propose, None if finishes else 0, version.settings)

    with (
        storage_errors(f"copy to {storage.url}"),
        progress_bar(storage.url, len(state.segments), "files") as bar,
    ):
        state = source.retrying(copy_files, state)
        for name, tag in state.tags.by_name.items():
            try:
                version = copy_files(versions.load_tag(source.log.files, state, tag))
            except CorruptionError:
                if tag in source.log.refresh().tags.by_name.values():
                    raise
                continue  # Another writer has removed the tag, and its files with it.
            commit_version(version, finishes=False)
            edits.tag(Transaction(target.source), name)
    commit_version(state, finishes=True)
    upkeep.vacuum(target.source)
    return target.source
