"""Episodes straight from a source, with nothing saved."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from itertools import tee
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from trajstore._arrays import Ints, integer, ranges, run_lengths
from trajstore._convert.fitting import weight
from trajstore._convert.import_plan import findings
from trajstore._convert.import_source import ImportSource
from trajstore._convert.survey import make_plan
from trajstore._display import format_count
from trajstore._storage.location import PathLike
from trajstore.episode import Episode

if TYPE_CHECKING:
    import pandas as pd

SHUFFLE_BYTES = 256 << 20

logger = logging.getLogger("trajstore")


class Stream:
    """The episodes of a source, from `trajstore.stream`. Each loop over it reads them anew.

    It is picklable. If it shuffles, each loop has another order.
    """

    def __init__(self, dataset: ImportSource, shuffles: bool, seed: int) -> None:
        self._source, self._shuffles, self._seed = dataset, shuffles, seed
        self._epoch = 0

    def __repr__(self) -> str:
        count = format_count(self._source.count, "episode")
        return f"<Stream {str(self._source.reader.location)!r}: {count}>"

    def __iter__(self) -> Iterator[Episode]:
        epoch, self._epoch = self._epoch, self._epoch + 1
        episodes = (episode for _, episode in self._numbered(self._order(epoch)))
        is_in_runs = len(self._source.reader.parts()) < self._source.reader.count
        if self._shuffles and is_in_runs:
            return _shuffle_in_buffer(episodes, np.random.default_rng([self._seed, epoch, 1]))
        return episodes

    def _order(self, epoch: int) -> Ints:
        """The source's episode numbers for an epoch. Shuffling keeps each shard together."""
        count = self._source.count
        firsts = np.array(self._source.reader.parts(), dtype=np.int64)
        firsts = firsts[firsts < count]
        order = np.arange(len(firsts))
        if self._shuffles:
            np.random.default_rng([self._seed, epoch]).shuffle(order)
        return ranges(firsts[order], run_lengths(firsts, count)[order])

    def _numbered(self, order: Ints) -> Iterator[tuple[int, Episode]]:
        """The episodes in that order, each with its number in the source."""
        numbers, asked = tee(map(int, order))
        names = self._source.metadata.get("names", {})
        for item, number in zip(self._source.items(asked), numbers, strict=True):
            for episode in item.episodes:
                episode._element_names = names
                yield number, episode


def stream(
    source: "PathLike | pd.DataFrame",
    *,
    format: str | None = None,
    split: str | None = None,
    columns: str | Iterable[str] | None = None,
    max_episodes: int | None = None,
    missing: Literal["error", "skip", "fill"] = "error",
    ends: str | int | Iterable[str | int] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    exclude: str | Iterable[str] = (),
    episode_by: str | int | None = None,
    rename: Mapping[str, str] | None = None,
    clock: str | float | None = None,
    signals: Mapping[str, float | None] | None = None,
    optional: str | Iterable[str] | None = None,
) -> Stream:
    """The episodes that `import_dataset` would store, one at a time, with nothing saved.

    Each loop over the stream reads the source anew. If the source has next values such as
    `next_obs`, they are all compared with their columns before the first episode comes. Frames are
    decoded when they are read; with `missing="skip"` they are also checked beforehand.

    Args:
        source, format, split, columns, exclude, rename: As for `import_dataset`.
        max_episodes, missing, ends, episode_by, storage_options: As for `import_dataset`.
        clock, signals, optional: As for `import_dataset`.
        shuffle: Give each loop another random order. Sharded formats, such as RLDS and LeRobot v3,
            are shuffled by shard, and then within a buffer of 256 MiB.
        seed: For `shuffle`.
    """
    dataset = ImportSource(
        source,
        format=format,
        split=split,
        columns=columns,
        max_episodes=max_episodes,
        missing=missing,
        ends=ends,
        storage_options=storage_options,
        exclude=exclude,
        episode_by=episode_by,
        rename=rename,
        clock=clock,
        signals=signals,
        optional=optional,
    )
    if dataset.skips:
        make_plan(dataset, is_stream=True)  # It finds the columns that episodes must fit.
    if lines := findings(dataset.reader.decisions, dataset.reader.left_out):
        logger.warning("Streaming %s:\n%s", dataset.reader.location, "\n".join(lines))
    return Stream(dataset, bool(shuffle), integer("seed", seed) % 2**128)


def _shuffle_in_buffer(
    episodes: Iterator[Episode], generator: np.random.Generator
) -> Iterator[Episode]:
    """Shuffle episodes while holding at most about `SHUFFLE_BYTES` of them."""
    held: list[tuple[Episode, int]] = []
    size = 0
    for episode in episodes:
        held.append((episode, weight(episode)))
        size += held[-1][1]
        while size > SHUFFLE_BYTES:
            at = generator.integers(len(held))
            held[at], held[-1] = held[-1], held[at]
            size -= held[-1][1]
            yield held.pop()[0]
    for at in generator.permutation(len(held)):
        yield held[at][0]
