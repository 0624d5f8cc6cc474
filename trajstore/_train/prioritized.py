"""Prioritized experience replay over slices."""

import math
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np

from trajstore._arrays import Floats, as_array, integers
from trajstore._format.table import Table
from trajstore._system import Lock
from trajstore._train.base import BatchDataset, Snapshot
from trajstore._train.limits import check_fits
from trajstore._train.mixture import checked_sources
from trajstore._train.orders import Picks, rows_by_source
from trajstore._train.orders import sources as draw_sources
from trajstore._train.priorities import Priorities
from trajstore._train.sampler import SliceSampler
from trajstore.errors import ArgumentError

_PRIORITY_BYTES = 40
_MAX_MASS = 1e290  # So that any number of them has a finite sum.


class PrioritizedSampler(SliceSampler):
    """Draws each slice with a chance proportional to `priority ** alpha`.

    Batches get `_weight`, float32 `[B]`: `chance ** -beta`, scaled so that the batch's largest is
    1. A new slice has the highest priority so far, at first 1. The other arguments are those of
    `SliceSampler`. Each rank keeps priorities of its own. It is thread-safe.

    Args:
        dataset, batch_size, seed, num_batches, follow, rank, world_size: As for `SliceSampler`.
        alpha: How much priorities count. With 0, every slice that has one is as likely as any
            other.
        beta: How much the weights correct for that. With 1, they do so in full.
    """

    _can_draw_ahead = False  # The next draw must see this batch's update.
    _kind = "PrioritizedSampler"

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        seed: int = 0,
        num_batches: int | None = None,
        follow: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            seed=seed,
            num_batches=num_batches,
            follow=follow,
            rank=rank,
            world_size=world_size,
        )
        self._alpha, self.beta = _exponent("alpha", alpha), beta
        members = dataset._snapshot.population.members
        count = sum(slices.count for slices in members)
        check_fits(count, _PRIORITY_BYTES, "For priorities, lower pad or raise stride")
        self._members = [Priorities(slices) for slices in members]
        self._lock = Lock()

    @property
    def beta(self) -> float:
        """Set it to anneal."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._beta = _exponent("beta", beta)

    def update(self, episode_ids: Any, starts: Any, priorities: Any, sources: Any = None) -> None:
        """Set the priorities of slices, each `[B]`. Those that were evicted are ignored.

        A slice of priority 0 is never drawn. A `Mixture` needs `sources`: the batch's `_source`.

        Args:
            episode_ids, starts: A batch's `_episode` and `_start`.
            priorities: Finite numbers of at least 0, such as the sizes of the TD errors.
        """
        ids, starts = integers("episode_ids", episode_ids), integers("starts", starts)
        given = as_array(priorities).astype(np.float64)
        if len(starts) != len(ids) or given.shape not in ((), ids.shape, (len(ids), 1)):
            raise ArgumentError(
                f"got {len(ids)} episode ids, {len(starts)} starts and priorities of shape "
                f"{given.shape}: give one of each a slice"
            )
        given = given.reshape(-1) if given.ndim else given.repeat(len(ids))
        limit = _MAX_MASS ** (1 / max(self._alpha, 1))
        if len(given) and not 0 <= given.min() <= given.max() < limit:
            bad = given[~((given >= 0) & (given < limit))][0]
            raise ArgumentError(f"a priority must be finite and not negative, but one is {bad}")
        masses = given**self._alpha if self._alpha else np.sign(given)
        if sources is None and len(self._members) > 1:
            raise ArgumentError("the slices of a Mixture need sources=batch['_source']")
        with self._lock:
            self._follow_to(self._dataset._snapshot)
            if sources is None:
                return self._members[0].update(ids, starts, masses)
            source = checked_sources(sources, len(ids), len(self._members))
            for index, rows in rows_by_source(source):
                self._members[index].update(ids[rows], starts[rows], masses[rows])
        return None

    def state_dict(self) -> dict[str, Any]:
        """With every priority: 8 bytes a slice."""
        from_numpy, saved = self._dataset._framework.from_numpy, []
        with self._lock:
            self._follow_to(self._dataset._snapshot)
            for member in self._members:
                extents, masses = member.save()
                arrays = extents.columns | {"masses": masses}
                copies = {name: from_numpy(array.copy()) for name, array in arrays.items()}
                saved.append(copies | {"highest": member.highest})
        return super().state_dict() | {"beta": self._beta, "priorities": saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.beta = state["beta"]
        with self._lock:
            self._follow_to(self._dataset._snapshot)
            for member, saved in zip(self._members, state["priorities"], strict=True):
                member.highest = saved["highest"]
                extents = {name: as_array(saved[name]).copy() for name in ("id", "low", "high")}
                member.load(Table(**extents), as_array(saved["masses"]))

    def _identity(self) -> dict[str, Any]:
        return super()._identity() | {"alpha": self._alpha}

    def _follow_to(self, snapshot: Snapshot) -> None:
        for member, slices in zip(self._members, snapshot.population.members, strict=True):
            member.follow(slices)

    def _random(self, snapshot: Snapshot, uniforms: Floats) -> Picks:
        with self._lock:
            self._follow_to(snapshot)
            totals = [member.tree.total for member in self._members]
            weights = snapshot.population.weights
            needed = compress(totals, weights) if weights else [any(totals)]
            if not all(needed):
                raise ArgumentError("there is nothing to draw: every priority of a dataset is 0")
            source, fractions = draw_sources(uniforms[:, 0], weights or totals), uniforms[:, 2]
            if len(self._members) == 1:
                positions, starts, masses = self._members[0].draw(fractions)
            else:
                positions, starts = np.empty_like(source), np.empty_like(source)
                masses = np.empty(len(source))
                for index, rows in rows_by_source(source):
                    member = self._members[index]
                    positions[rows], starts[rows], masses[rows] = member.draw(fractions[rows])
                    if weights:  # The members' shares are meant, so they are no bias to correct.
                        masses[rows] *= member.slices.count / totals[index]
        return Picks(source, positions, starts, (masses.min() / masses) ** self._beta)


def _exponent(name: str, value: Any) -> float:
    if not isinstance(value, int | float | np.number) or not 0 <= value < math.inf:
        raise ArgumentError(f"{name} must be a number of at least 0, not {value!r}")
    return float(value)
