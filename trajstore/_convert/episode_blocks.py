"""A selection's episodes, read in blocks of bounded size however short or long they are."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from trajstore._arrays import Array, run_starts
from trajstore._columns.schema import Schema
from trajstore._format.attributes import parse_attrs
from trajstore._read.selection import Selection, blocks


class Run(NamedTuple):
    """Consecutive steps of one episode."""

    episode: int
    """Its position in the selection, which is its number in an export."""
    length: int
    """Of the whole episode."""
    first: int
    stop: int
    """Rows of the episode, counted from 0 even if it was trimmed."""
    columns: dict[str, Array]


def runs(selection: Selection, schema: Schema, size: int) -> Iterator[Run]:
    """All steps in order, of which `size` are read at a time."""
    episodes = selection.episodes
    for ids, steps, columns in blocks(selection, schema, size):
        starts = run_starts(ids)
        positions = selection.positions(ids[starts]).tolist()
        for position, (a, b) in zip(positions, pairwise([*starts, len(ids)]), strict=True):
            start, stop = int(episodes.start[position]), int(episodes.stop[position])
            first = int(steps[a]) - start
            rows = {name: column[a:b] for name, column in columns.items()}
            yield Run(position, stop - start, first, first + int(b - a), rows)


def attributes(selection: Selection, position: int) -> dict[str, Any]:
    episode_id = int(selection.episodes.id[position])
    return parse_attrs(episode_id, selection.state.attrs.text(episode_id))
