"""Episodes' attributes, kept as JSON text in Arrow arrays and parsed only when asked for."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trajstore._arrays import Ints, find, run_starts
from trajstore._columns.cells import to_json
from trajstore._format.index import Index
from trajstore.errors import CorruptionError, SchemaError

_RUN_BYTES = 4 << 20  # Larger runs are never merged, since a copy would double their memory.


class _TextRun(NamedTuple):
    ids: Ints
    """Sorted. An id repeats for each piece of its episode, and the first row has the text."""
    texts: Any
    """An Arrow array with a row for each of `ids`."""


@dataclass(frozen=True)
class Attributes:
    """The attributes of all episodes of one state."""

    runs: tuple[_TextRun, ...] = ()
    """The texts that episodes were written with, by id. Small runs are merged, to keep them few."""
    edits: tuple[Mapping[int, str], ...] = ()
    """Texts that replace those in `runs`, the newest last. Small edits are merged too."""
    revision: int = -1
    """The number of an entry since which no episode's text has changed."""

    def with_edits(self, texts: Mapping[int, str], number: int) -> "Attributes":
        """The attributes after entry `number` has replaced the `texts` of some episodes."""
        edits = [*self.edits, texts]
        while len(edits) > 1 and 2 * len(edits[-1]) >= len(edits[-2]):
            edits[-2:] = [{**edits[-2], **edits[-1]}]
        return Attributes(self.runs, tuple(edits), number)

    def with_new_episodes(
        self, ids: Ints, texts: Any, first_new: int, index: Index
    ) -> "Attributes":
        """Add an entry's `texts`, one for each piece's id in `ids`, from the id `first_new` on."""
        if texts is None or texts.null_count == len(texts):
            return self
        is_ordered = ids[0] >= first_new and (ids[1:] >= ids[:-1]).all()
        if not is_ordered:  # As from a writer. A checkpoint's texts are in order, and not copied.
            rows = np.flatnonzero(ids >= first_new)
            rows = rows[ids[rows].argsort(kind="stable")]
            ids, texts = ids[rows], texts.take(rows)
        if not len(ids):
            return self
        runs = [*self.runs, _TextRun(ids, texts)]
        while len(runs) > 1 and _should_merge(*runs[-2:]):
            runs[-2:] = _merge(runs[-2:], index)
        while len(runs) > 1 and runs[0].ids[-1] < index.lowest:  # Its episodes were evicted.
            del runs[0]
        return replace(self, runs=tuple(runs))

    def text(self, episode: int) -> str:
        for texts in reversed(self.edits):
            if episode in texts:
                return texts[episode]
        position = bisect_left(self.runs, episode, key=lambda run: run.ids[-1])
        if position == len(self.runs):
            return "{}"
        ids, first_texts = self.runs[position]
        at = ids.searchsorted(episode)
        text = first_texts[at].as_py() if ids[at] == episode else None
        return text or "{}"

    def texts(self, episodes: Ints) -> Iterator[str | None]:
        """The text of each of the rising `episodes`, or None, without holding all at once."""
        for part in self._parts(episodes):
            for start in range(0, len(part), 1024):
                yield from part.slice(start, 1024).to_pylist()

    def for_pieces(self, ids: Ints) -> Any:
        """An Arrow array with a row for each of the sorted `ids`. A repeated id gets null."""
        return pa.concat_arrays(list(self._parts(ids)), pa.system_memory_pool())

    def _parts(self, episodes: Ints) -> Iterator[Any]:
        """Arrow arrays that together have a row for each of `episodes`, null where one repeats."""
        newest = {episode: text for texts in self.edits for episode, text in texts.items()}
        with_edits, done = np.sort(np.fromiter(newest, np.int64)), 0
        for part in self._unedited_parts(episodes):
            ids = episodes[done : done + len(part)]
            done += len(part)
            rows = run_starts(ids) if newest else ids[:0]
            rows = rows[find(with_edits, ids[rows])[1]]
            if len(rows):
                texts = pa.array([newest[episode] for episode in ids[rows].tolist()], part.type)
                order = np.arange(len(part))
                order[rows] = len(part) + np.arange(len(rows))
                part = pa.concat_arrays([part, texts]).take(order)
            yield part

    def _unedited_parts(self, episodes: Ints) -> Iterator[Any]:
        done = 0
        for ids, texts in self.runs:
            wanted = episodes[done : episodes.searchsorted(ids[-1], "right")]
            done += len(wanted)
            at, found = find(ids, wanted)
            found[1:] &= wanted[1:] != wanted[:-1]
            if len(at) and found.all() and at[-1] - at[0] == len(at) - 1:
                yield texts.slice(at[0], len(at))
            else:
                yield texts.take(pa.array(at, mask=~found))
        yield pa.nulls(len(episodes) - done, pa.large_string())


def _should_merge(older: _TextRun, newer: _TextRun) -> bool:
    is_small = older.texts.nbytes + newer.texts.nbytes < _RUN_BYTES
    return is_small and 2 * len(newer.ids) >= len(older.ids)


def _merge(runs: list[_TextRun], index: Index) -> list[_TextRun]:
    """The runs as one, without deleted episodes. The list is empty if no episode is left."""
    ids = np.concatenate([run.ids for run in runs])
    texts = pa.concat_arrays([run.texts for run in runs])
    is_live = index.contains(ids)
    return [_TextRun(ids[is_live], texts.filter(is_live))] if is_live.any() else []


def attrs_text(attrs: Mapping[str, Any]) -> str | None:
    """Attributes as the JSON text that the log keeps, or None if there are none."""
    if not isinstance(attrs, Mapping):
        raise SchemaError(f"attrs must be a mapping, not {type(attrs).__name__}")
    try:
        return to_json(attrs) if len(attrs) else None
    except UnicodeError as error:
        raise SchemaError(f"attrs has text that is not valid Unicode: {error}") from None
    except ValueError as error:
        raise SchemaError(f"attrs {error}") from None


def parse_attrs(episode_id: int, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text).items())
    except (ValueError, AttributeError, RecursionError) as error:
        raise CorruptionError(f"the attributes of episode {episode_id} are malformed") from error
