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
from trajstore._format import header, versions
from trajstore._format.entry import Entry
from trajstore._format.fetching import MissingSegmentError
from trajstore._format.header import Header
from trajstore._format.log import CommitToken
from trajstore._format.manifest import Segment
from trajstore._format.state import State
from trajstore._read.selection import Selection, digest_of
from trajstore._read.source import Source
from trajstore._read.stored_episode import StoredEpisode
from trajstore._storage import Storage
from trajstore._system import in_parallel
from trajstore._write import edits, upkeep
from trajstore._write.jobs import Item, Unfinished
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentTypeError,
    CorruptionError,
    Error,
    FunctionError,
    storage_errors,
)

Function = Callable[[Episode], Any]


@dataclass(frozen=True)
class Mapped:
    selections: tuple[Selection, ...]
    function: Function | None
    count: int
    reuses_buffers = True

    @cached_property
    def _firsts(self) -> Ints:
        return np.cumsum([0, *(len(selection.episodes) for selection in self.selections)])

    def identity(self, done: int) -> Any:
        described = []
        for selection, first in zip(self.selections, self._firsts.tolist(), strict=False):
            is_done = np.arange(len(selection.episodes)) < done - first
            taken = selection.episodes.rows(is_done)
            state = selection.state
            described.append([state.store, repr(selection.schema), digest_of(taken)])
            if state.keys or header.ATTRS_FEATURE in state.features:
                texts = "\n".join(text or "" for text in state.attrs.texts(taken.id))
                described.append([state.keys, crc32c(texts.encode())])
        return described

    def items(self, numbers: Iterable[int]) -> Iterator[Item]:
        function = self.function
        for number in numbers:
            at = int(self._firsts.searchsorted(number, "right")) - 1
            selection = self.selections[at]
            position = number - self._firsts[at]
            episode = StoredEpisode.at(selection, position)
            label = f"episode {episode.id} of {selection.source.storage.url}"
            results = [episode] if function is None else _results(function, episode, label)
            steps = range(episode.start, episode.start + episode.length)
            yield Item(label, results, steps, bool(selection.episodes.is_cut[position]))


def _results(function: Function, episode: StoredEpisode, label: str) -> Iterator[Episode]:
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
        raise type(error)(f"{label}: {error}") from error
    except Exception as error:
        raise FunctionError(
            f"the function raised {type(error).__name__} on {label}: {error}. The same call goes "
            "on from there, or begins anew if the function has changed"
        ) from error


_FILES_AT_ONCE = 4


def copy(source: Source, state: State, storage: Storage) -> Source:
    """A new store that is `state` or, if a writer takes its files away, a later one.

    It goes through each tagged version in turn, so that its tags name commits of its own.
    """
    target = Unfinished(storage, replace(source.options, is_frozen=False), lambda _: state.store)
    if target.source.log.state.number:  # A copy that was cut short among its tags.
        target.begin_anew()
    copied: set[str] = set()
    caller = threading.get_ident()

    def transfer(segment: Segment) -> None:
        path = f"{source.storage.url}/{segment.file}"
        verify = python_or_shell("verify()", "`trajstore verify`")
        if (data := source.log.files.read(segment.file)) is None:
            raise MissingSegmentError(f"{path} is missing: {verify} lists the episodes in it")
        if crc32c(data) != segment.crc32c:
            raise CorruptionError(f"{path} is damaged: {verify} lists the episodes it affects")
        storage.put(segment.file, data)
        copied.add(segment.name)
        if threading.get_ident() == caller:  # Ctrl-C can leave the bar's lock held by that one.
            bar.update(len(copied) - bar.n)

    def transfer_all(state: State) -> State:
        # The newest are small, and the first to be merged away.
        left = [state.files[name] for name in reversed(state.files) if name not in copied]
        bar.total = len(copied) + len(left)
        in_parallel(transfer, left, _FILES_AT_ONCE)
        return state

    def become(version: State, done: int | None) -> None:
        def entry(now: State) -> Entry:
            features, next_episode = version.features, version.next_episode
            header = Header(features=features, next_episode=next_episode, reset=bool(now.schema))
            return replace(version.checkpoint(), header=header)

        target.commit(entry, done, version.settings)

    with (
        storage_errors(f"copy to {storage.url}"),
        progress_bar(storage.url, len(state.segments), "files") as bar,
    ):
        state = source.retrying(transfer_all, state)
        for name, tag in state.tags.by_name.items():
            try:
                version = transfer_all(versions.tagged(source.log.files, state, tag))
            except CorruptionError:
                if tag in source.log.refresh().tags.by_name.values():
                    raise
                continue  # Another has removed the tag, and its files with it.
            become(version, 0)
            edits.tag(target.source, name, CommitToken())
    become(state, None)
    upkeep.vacuum(target.source)
    return target.source
