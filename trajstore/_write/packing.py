"""Checks whole episodes, and packs their rows into segments of bounded size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints
from trajstore._columns import sparse
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, flatten
from trajstore._columns.validator import Validator, common_length
from trajstore._columns.values import StoredValues, check_usable, form_of
from trajstore._display import format_names
from trajstore._format import manifest
from trajstore._format.attributes import attrs_text
from trajstore._format.pieces import reward_sums
from trajstore._format.segment import Parts
from trajstore._format.table import Table
from trajstore.episode import Episode
from trajstore.errors import SchemaError

_EPISODE_BYTES = 1000  # The memory of a small episode's Python objects.


@dataclass(slots=True)
class CheckedEpisode:
    """An episode that fits a store's schema, with its columns in the stored form."""

    steps: dict[str, Array]
    final: dict[str, Array]
    attrs: str | None
    complete: bool
    length: int
    start: int = 0
    """The number of its first step."""
    begins: bool = False
    """Whether a trim has made that step the episode's beginning."""
    size: int = _EPISODE_BYTES
    """The memory that it takes, in bytes."""


class SegmentRows(NamedTuple):
    """The contents of one new segment. All but `steps` and `finals` have an element a piece."""

    steps: Parts
    finals: Parts
    episode: Ints
    """The writer's own numbers for the episodes. New ones get their ids in this order."""
    step: Ints
    length: Ints
    done: Bools
    attrs: Sequence[str | None]
    reward: Floats | None = None
    """Each piece's total reward, if that is known already. NaN where it is not."""
    begins: Bools | None = None

    def pieces(self, schema: Schema, segment_id: int) -> Table:
        """The rows that the index gets, once the segment has an id."""
        first_rows = self.length.cumsum() - self.length
        reward = self.reward
        if reward is None or np.isnan(reward).any():
            sums = reward_sums(schema, self.steps, first_rows)
            reward = sums if reward is None else np.where(np.isnan(reward), sums, reward)
        count = len(first_rows)
        return Table(
            episode=self.episode,
            step=self.step,
            length=self.length,
            segment=np.full(count, segment_id),
            row=first_rows,
            slot=np.arange(count),
            done=self.done,
            reward=reward,
            begins=np.zeros(count, bool) if self.begins is None else self.begins,
        )


def check_episode(validator: Validator, episode: Episode, capacity: int | None) -> CheckedEpisode:
    """Raises unless `episode` fits. A validator with no schema yet takes this episode's."""
    if getattr(getattr(episode, "_columns", None), "ndim", 1) > 1:
        raise SchemaError(
            "an episode has one batch axis, time, but this TensorDict has more. Pass whole "
            "episodes of one length to extend(), or a collector's batch to a writer"
        )
    check_finals_are_current(episode)
    schema, steps, final = validator.validate_episode(episode, episode._finals_to_store())
    length = common_length(steps)
    attrs = attrs_text(episode.attrs)
    if capacity and length > capacity:
        raise SchemaError(
            f"the episode has {length:,} steps, but the store's capacity is {capacity:,}"
        )
    validator.schema = schema
    return CheckedEpisode(steps, final, attrs, episode.complete, length)


def check_finals_are_current(episode: Episode) -> None:
    if stale := episode._stale_finals():
        raise SchemaError(
            f"{format_names(stale)} was changed in place, but its final value was not: pass "
            "trajstore.Episode(columns, final) with both"
        )


def encode_frames(
    episode: CheckedEpisode, schema: Schema, configs: Mapping[str, Any], *, copy: bool
) -> None:
    """Encode the image columns in place, and measure the episode. `copy` copies the others.

    Frames are encoded this early so that their files' size counts, rather than their pixels'.
    """
    for columns in (episode.steps, episode.final):
        for name, rows in columns.items():
            form = form_of(schema[name])
            if kind_of(schema[name]).has_files:
                columns[name] = form.encode_frames(rows, configs.get(name))
            elif copy:
                columns[name] = form.copy_pixels(rows).copy()
            episode.size += raw_bytes(columns[name])
    episode.size += len(episode.attrs or "")


def pickled_columns(schema: Schema) -> list[str]:
    return [name for name, column in schema.items() if kind_of(column).runs_code]


def check_trusted(schema: Schema, columns: Mapping[str, Any]) -> None:
    """Refuse pickles that come from an untrusted store. They would pass for the caller's own."""
    if names := pickled_columns(schema):
        leaves = flatten(columns, schema)
        for name in names:
            if isinstance(leaves.get(name), StoredValues):
                check_usable(name, schema[name], trusted=leaves[name].trusted)


def fits_segment(rows: int, size: int) -> bool:
    return rows <= manifest.MAX_ROWS and size <= manifest.TARGET_BYTES


def pack(episodes: Sequence[CheckedEpisode], first_number: int) -> list[SegmentRows]:
    """One segment for episodes that fit one together, or several for one episode that does not."""
    if not episodes:
        return []
    first = episodes[0]
    if fits_segment(first.length, first.size):
        return [_segment_rows(episodes, first_number)]
    return [_segment_rows([piece], first_number) for piece in _split(first)]


def _segment_rows(episodes: Sequence[CheckedEpisode], first_number: int) -> SegmentRows:
    def rows(columns: dict[str, Array], name: str, shape: tuple[int, ...]) -> Array:
        return columns[name] if name in columns else sparse.absent(shape)

    last = episodes[-1]  # It has the optional columns that were gained since the first.
    return SegmentRows(
        steps={name: [rows(x.steps, name, (x.length,)) for x in episodes] for name in last.steps},
        finals={name: [rows(x.final, name, ())[None] for x in episodes] for name in last.final},
        episode=first_number + np.arange(len(episodes)),
        step=np.array([episode.start for episode in episodes]),
        length=np.array([episode.length for episode in episodes]),
        done=np.array([episode.complete for episode in episodes]),
        attrs=[episode.attrs for episode in episodes],
        begins=np.array([episode.begins for episode in episodes]),
    )


def _split(episode: CheckedEpisode) -> Iterator[CheckedEpisode]:
    """One episode as pieces that each fit a segment.

    Building a segment takes two more copies of its rows. Pieces of a third of a full segment keep
    that memory below `TARGET_BYTES`, and are still too large for compaction to merge.
    """
    fitting_rows = episode.length * manifest.TARGET_BYTES // (3 * episode.size)
    piece_rows = min(manifest.MAX_ROWS, fitting_rows) or 1
    for start in range(0, episode.length, piece_rows):
        stop = min(start + piece_rows, episode.length)
        is_last = stop == episode.length
        final = episode.final
        if not is_last:
            final = {name: episode.steps[name][stop, ...] for name in final}
        yield CheckedEpisode(
            steps={name: rows[start:stop] for name, rows in episode.steps.items()},
            final=final,
            attrs=None if start else episode.attrs,
            complete=is_last and episode.complete,
            length=stop - start,
            start=episode.start + start,
            begins=episode.begins and not start,
        )
