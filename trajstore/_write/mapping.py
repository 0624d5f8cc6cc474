"""The work of `map` and `merge`: stored episodes, through a function, into a new store."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from trajstore._arrays import Ints
from trajstore._checksums import crc32c
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import as_mapping
from trajstore._display import format_names
from trajstore._read.selection import Selection, digest_of
from trajstore._read.source import Source
from trajstore._read.stored_episode import StoredEpisode
from trajstore._write import jobs
from trajstore._write.jobs import Item
from trajstore._write.task_numbers import Renumbering
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentTypeError,
    Error,
    FunctionError,
    with_prefix,
)

Function = Callable[[Episode], Any]

logger = logging.getLogger("trajstore")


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
        for number in numbers:
            at = int(self._first_items.searchsorted(number, "right")) - 1
            selection, function = self.selections[at], self._function_for(at)
            position = number - self._first_items[at]
            episode = StoredEpisode.at(selection, position, traces_frames=True)
            label = f"episode {episode.id} of {selection.source.storage.url}"
            results = [episode] if function is None else _apply(function, episode, label)
            steps = range(episode.start, episode.start + episode.length)
            yield Item(label, results, steps, bool(selection.episodes.is_cut[position]))

    def _function_for(self, source: int) -> Function | None:
        """The function for the episodes of `selections[source]`."""
        return self.function


@dataclass(frozen=True)
class MergeWork(MapWork):
    """The episodes of some selections as they are, but for the numbers of their tasks."""

    renumbering: Renumbering

    def identity(self, done: int) -> Any:
        return [super().identity(done), *self.renumbering.identity()]

    def _function_for(self, source: int) -> Function | None:
        return self.renumbering.function_for(source)


def with_declarations(
    target: jobs.Target, selections: Iterable[Selection], optional: Any = None, signals: Any = None
) -> jobs.Target:
    """`target` with the arguments `optional` and `signals`, and with those of the sources."""
    asked = Encodings.parse(None, optional, signals)
    encodings = replace(target.encodings, optional=asked.optional, signals=asked.signals)
    for selection in selections:
        record = selection.state.settings.pending_encodings
        encodings = encodings.with_declarations(record, selection.schema)
    return target._replace(encodings=encodings)


def map_episodes(work: MapWork, target: jobs.Target, resume: bool) -> Source:
    """Run the job of `map`, and name the final values and the rate that its results lack."""
    [selection] = work.selections
    result = jobs.run(work, target, selection.source.options, resume=resume)
    state, before = result.log.state, selection.schema
    had_finals = [name for name in state.schema if name in before and before[name].final]
    if lost := [name for name in had_finals if not state.schema[name].final]:
        logger.warning(
            "%s has no final values of %s, since the function changed those columns. For new ones, "
            "return trajstore.Episode(columns, final).",
            result.storage.url,
            format_names(lost),
        )
    if "fps" in target.metadata and "fps" not in state.settings.metadata:
        message = "%s has no fps, since the function may have changed the rate: call set_metadata."
        logger.warning(message, result.storage.url)
    return result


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
