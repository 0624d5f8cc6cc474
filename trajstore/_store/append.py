"""Appends whole episodes, packing them into segments of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._errors import ArgumentTypeError, SchemaError
from trajstore._segment import segment
from trajstore._store.conform import Conformer, common_length
from trajstore._store.draft import Draft, StepCommit
from trajstore._store.encodings import Encodings
from trajstore._store.episode import Episode, attrs_text
from trajstore._store.source import Source

_EPISODE_BYTES = 1000  # What a small episode's Python objects weigh while it waits.


@dataclass(slots=True)
class _Checked:
    steps: dict[str, Array]
    final: dict[str, Array]
    attrs: str | None
    complete: bool
    length: int
    size: int


class Appender:
    """One call of `append` or `extend`."""

    def __init__(self, source: Source, encodings: Encodings, upkeep: Callable[[], None]) -> None:
        self._upkeep = upkeep
        self._source = source
        self._encodings = encodings
        state = source.log.state if source.log.state.schema else source.log.refresh()
        self._conformer = Conformer(state.schema, encodings, source.options.trusted)
        self._waiting: list[_Checked] = []
        self._ids: list[int] = []

    def append(self, episode: Episode) -> int:
        self._waiting.append(self._check(episode, copy=False))
        self._commit()
        return self._ids[0]

    def extend(self, episodes: Iterable[Mapping[str, Any]]) -> list[int]:
        if isinstance(episodes, Mapping) and getattr(episodes, "ndim", 0) < 2:
            raise ArgumentTypeError("extend takes many episodes: call append for one")
        if isinstance(episodes, Mapping):  # A TensorDict of [episodes, steps].
            episodes = list(episodes)
        is_held = isinstance(episodes, list | tuple)
        if is_held:
            for _ in self._checked(episodes, copy=False):
                pass
        rows = size = 0
        try:
            try:
                # A generator may well yield the same buffers again with other values.
                for episode in self._checked(episodes, copy=not is_held):
                    rows, size = rows + episode.length, size + episode.size + _EPISODE_BYTES
                    if size > segment.TARGET_BYTES or rows > segment.MAX_ROWS:
                        self._commit()
                        rows, size = episode.length, episode.size
                    self._waiting.append(episode)
            finally:
                self._commit()
        except BaseException as error:
            if self._ids:
                error.add_note(f"The first {len(self._ids):,} episodes were appended.")
            raise
        return self._ids

    def _checked(self, episodes: Iterable[Mapping[str, Any]], copy: bool) -> Iterator[_Checked]:
        for position, episode in enumerate(episodes):
            given = episode if isinstance(episode, Episode) else Episode(episode)
            try:
                checked = self._check(given, copy)
            except (SchemaError, ArgumentTypeError) as error:
                raise type(error)(f"episode {position} of those given: {error}") from None
            yield checked

    def _check(self, episode: Episode, copy: bool) -> _Checked:
        if getattr(columns := episode._columns, "ndim", 1) > 1:
            raise SchemaError(
                "an episode has one batch axis, time, but this TensorDict has more. Pass whole "
                "episodes of one length to extend(), or a collector's batch to a writer"
            )
        schema, steps, final = self._conformer.conform(
            columns, episode.final, (1, 0), "final", episode._schema
        )
        length, attrs = common_length(steps), attrs_text(episode.attrs)
        if length > (capacity := self._source.log.state.capacity or length):
            raise SchemaError(
                f"the episode has {length:,} steps, but the store's capacity is {capacity:,}"
            )
        self._conformer.schema = schema
        if copy:
            steps, final = ({name: x.copy() for name, x in some.items()} for some in (steps, final))
        size = sum(map(segment.raw_bytes, [*steps.values(), *final.values()])) + len(attrs or "")
        return _Checked(steps, final, attrs, episode.complete, length, size)

    def _commit(self) -> None:
        waiting, self._waiting = self._waiting, []
        if waiting:
            drafts = _split(waiting[0]) if len(waiting) == 1 else [_draft(waiting)]
            commit = StepCommit(self._source, self._conformer.schema, self._encodings, drafts)
            self._ids.extend(commit.run().values())
            self._upkeep()


def _draft(episodes: list[_Checked], step: int = 0) -> Draft:
    return Draft(
        steps={name: [one.steps[name] for one in episodes] for name in episodes[0].steps},
        finals={name: [one.final[name][None] for one in episodes] for name in episodes[0].final},
        episode=np.arange(len(episodes)),
        step=np.full(len(episodes), step),
        length=np.array([one.length for one in episodes]),
        done=np.array([one.complete for one in episodes]),
        attrs=[one.attrs for one in episodes],
    )


def _split(episode: _Checked) -> list[Draft]:
    """One episode as pieces that each fit a segment."""
    most = min(segment.MAX_ROWS, episode.length * segment.TARGET_BYTES // max(episode.size, 1)) or 1
    drafts = []
    for start in range(0, episode.length, most):
        stop = min(start + most, episode.length)
        is_last = stop == episode.length
        following = episode.final if is_last else episode.steps
        piece = _Checked(
            steps={name: rows[start:stop] for name, rows in episode.steps.items()},
            final={
                name: following[name][... if is_last else (stop, ...)] for name in episode.final
            },
            attrs=None if start else episode.attrs,
            complete=is_last and episode.complete,
            length=stop - start,
            size=0,
        )
        drafts.append(_draft([piece], start))
    return drafts
