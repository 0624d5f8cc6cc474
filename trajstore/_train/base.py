"""What all datasets share: how indices and samplers' requests become batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from trajstore._arrays import Floats, Ints, integers
from trajstore._read.selection import Selection
from trajstore._read.source import Allocate
from trajstore._system import THREADS
from trajstore._train.batch import Draw
from trajstore._train.batch_attributes import ChosenAttributes
from trajstore._train.framework import Framework
from trajstore._train.limits import check_fits
from trajstore._train.orders import Picks, Population, rows_by_source
from trajstore._train.slices import Slices
from trajstore.errors import ArgumentError, OutOfRangeError


class Request(NamedTuple):
    """One batch, as a sampler hands it to a dataset, perhaps in another process."""

    draws: dict[int, Draw]
    """By member of a mixture. A single dataset is member 0."""
    source: Ints
    batch_size: int | None = None
    """If it is for several batches, to be gathered at once: the size of each."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """What a dataset is at one moment. `refresh` swaps it whole, so no thread sees a mixture."""

    selections: tuple[Selection, ...]
    population: Population
    attributes: tuple[ChosenAttributes | None, ...]

    def request(self, picks: Picks, spare_seed: int | None = None) -> Request:
        source, positions, starts, weights = picks
        groups = rows_by_source(source) if len(self.selections) > 1 else [(0, slice(None))]
        draws = {
            index: self.draw(
                index,
                positions[rows],
                starts[rows],
                None if weights is None else weights[rows],
                spare_seed,
            )
            for index, rows in groups
        }
        return Request(draws, source)

    def draw(
        self,
        member: int,
        positions: Ints,
        starts: Ints,
        weights: Floats | None = None,
        spare_seed: int | None = None,
    ) -> Draw:
        attributes = self.attributes[member]
        attrs = None if attributes is None else attributes.at(positions)
        return Draw.of(self.selections[member], positions, starts, weights, spare_seed, attrs)

    def check_not_empty(self) -> None:
        if self._empty_member is not None:
            members, index = self.population.members, self._empty_member
            where = f"member {index} of the mixture has" if len(members) > 1 else "there are"
            raise ArgumentError(f"{where} no slices {_why_empty(members[index])}")

    @cached_property
    def _empty_member(self) -> int | None:
        """The first member that should be drawn from, but has no slices."""
        if self.population.weights is None:
            return None if self.population.count else 0
        for index, weight in enumerate(self.population.weights):
            if weight and not self.population.members[index].count:
                return index
        return None


def _why_empty(slices: Slices) -> str:
    episodes = slices.episodes
    if not len(episodes):
        return "to draw, because there are no episodes"
    return (
        f"of length {slices.window.length}: the longest of the {len(episodes):,} episodes has "
        f"{(episodes.stop - episodes.start).max()} steps. Lower length, or let slices stick out of "
        "episodes with pad=(before, after)"
    )


class BatchDataset(ABC):
    """A batch is made in two stages: `_gather` may run on any thread; `_finish` runs user code."""

    _framework = Framework()

    @property
    @abstractmethod
    def _snapshot(self) -> Snapshot: ...

    @property
    @abstractmethod
    def _is_final(self) -> bool:
        """Whether the arrays that are gathered are the batch's own."""

    @property
    @abstractmethod
    def _peak_bytes(self) -> int:
        """The memory that it takes to draw and read one slice."""

    @abstractmethod
    def _gather(self, request: Request, empty: Allocate, threads: int) -> Any: ...

    def _most_at_once(self, batch_size: int) -> int:
        """How many batches are best gathered together, to share the cost of Python."""
        return 1

    def _gather_each(self, request: Request, empty: Allocate, threads: int) -> list[Any]:
        return [self._gather(request, empty, threads)]

    @abstractmethod
    def _finish(self, request: Request, gathered: Any) -> Any: ...

    @abstractmethod
    def refresh(self) -> Self: ...

    def __len__(self) -> int:
        return self._snapshot.population.count

    def _numbered(self, indices: Sequence[int] | Ints) -> Any:
        """The batch of the slices with these indices."""
        snapshot, numbers = self._snapshot, integers("indices", indices)
        check_fits(len(numbers), self._peak_bytes)
        count = snapshot.population.count
        is_outside = (numbers < -count) | (numbers >= count)
        if is_outside.any():
            item = "episode at index" if snapshot.population.whole else "slice"
            raise OutOfRangeError(f"no {item} {numbers[is_outside][0]}: the dataset has {count:,}")
        picks = snapshot.population.numbered(numbers % count)
        return self._batch(snapshot.request(picks))

    def _batch(self, request: Request) -> Any:
        threads = 1 if self._framework.worker() else THREADS  # Workers are parallel already.
        return self._finish(request, self._gather(request, np.empty, threads))
