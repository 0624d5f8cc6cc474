"""Checksums of a few steps, by which a saved state knows its data in a copy of the store."""

from collections.abc import Sequence

import numpy as np

from trajstore._arrays import find
from trajstore._checksums import crc32c
from trajstore._read.selection import Selection
from trajstore.errors import MissingEpisodeError

_STEPS = 4


def fingerprint(selection: Selection) -> list[list[int]]:
    """`[episode id, step, checksum]` for a middle step of some episodes, the newest among them."""
    episodes = selection.episodes
    rows = np.linspace(len(episodes) - 1, 0, min(_STEPS, len(episodes))).astype(np.int64)
    ids, steps = episodes.id[rows], (episodes.start[rows] + episodes.stop[rows]) // 2
    addresses = zip(ids.tolist(), steps.tolist(), strict=True)
    checksums = {address: _checksum(selection, *address) for address in addresses}
    return [[*address, checksum] for address, checksum in checksums.items() if checksum is not None]


def has_fingerprint(selection: Selection, saved: Sequence[Sequence[int]]) -> bool:
    """Whether `selection` has at least one of the `saved` steps, and has none with other values."""
    pairs = [(_checksum(selection, episode, step), checksum) for episode, step, checksum in saved]
    matches = [found == checksum for found, checksum in pairs if found is not None]
    return bool(matches) and all(matches)


def _checksum(selection: Selection, episode: int, step: int) -> int | None:
    """A checksum of one step's columns, or None if the step is not there."""
    episodes, ids, steps = selection.episodes, np.array([episode]), np.array([step])
    [row], [is_found] = find(episodes.id, ids)
    if not is_found or not episodes.start[row] <= step < episodes.stop[row]:
        return None
    try:
        found = selection.source.read_spans(
            selection.state, selection.schema, ids, steps, steps + 1
        )
    except MissingEpisodeError:  # It was evicted after the selection was made.
        return None
    parts = []
    for name, values in sorted(found.items()):
        data = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
        parts += [name.encode(), data]
    return int(crc32c(b"".join(parts)))
