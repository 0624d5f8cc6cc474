"""Several datasets as one."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Self

import numpy as np

from trajstore._arrays import Ints, as_array, integers
from trajstore._columns.schema import flatten
from trajstore._read.source import Allocate
from trajstore._train import ragged
from trajstore._train.base import BatchDataset, Request, Snapshot
from trajstore._train.dataset import ViewDataset
from trajstore._train.limits import check_fits
from trajstore._train.orders import Population, rows_by_source
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

_FIRST = np.zeros(1, np.int64)
_NOT_PER_SLICE = "not a tensor or list with a row for each slice"


class Mixture(BatchDataset):
    """Slices from several datasets in one batch, with `_source`, `[B]`, saying whose each is.

    It copies no data, and goes wherever a `SliceDataset` goes. Each member's transform gets that
    member's part of a batch. After that, all must have the same keys, dtypes and shapes.

    Args:
        datasets: The members. All are `SliceDataset`s, or `EpisodeDataset`s that are all packed or
            all padded.
        weights: Each member's share of the slices drawn, in any unit. By default, its size. An
            epoch is just long enough to hold every slice, and repeats some to keep the shares.
    """

    def __init__(
        self, datasets: Iterable[ViewDataset], weights: Iterable[float] | None = None
    ) -> None:
        self._members = () if isinstance(datasets, BatchDataset) else tuple(datasets)
        if not self._members or not all(map(self._can_hold, self._members)):
            raise ArgumentTypeError(
                "a Mixture takes a list of one SliceDataset or more, or of EpisodeDatasets, all "
                "from the Mixture's own module"
            )
        if len(forms := {_form(member) for member in self._members}) > 1:
            raise ArgumentError(f"a Mixture cannot join {' with '.join(sorted(forms))}")
        self._weights = None if weights is None else _shares(weights, len(self._members))
        self._cached: tuple[list[Snapshot], Snapshot] | None = None
        probes = {
            index: member._snapshot.request(member._snapshot.population.numbered(_FIRST)).draws[0]
            for index, member in enumerate(self._members)
            if len(member)
        }
        if probes:
            self._batch(Request(probes, np.array(list(probes))))

    def _can_hold(self, member: object) -> bool:
        return isinstance(member, ViewDataset) and member._framework is self._framework

    def __repr__(self) -> str:
        sizes = self._weights or self._snapshot.population.sizes
        total, pairs = sum(sizes) or 1, zip(sizes, self._members, strict=True)
        lines = [f"  {size / total:.0%} {member}" for size, member in pairs]
        return "\n".join(["<Mixture:", *lines]) + ">"

    def read(self, episode_ids: Any, starts: Any, sources: Any) -> Any:
        """As `SliceDataset.read`, from the members `sources`, `[B]`.

        Args:
            episode_ids, starts: Each slice's episode in its member, and its first step.
        """
        ids, starts = integers("episode_ids", episode_ids), integers("starts", starts)
        source = checked_sources(sources, len(ids), len(self._members))
        if len(starts) != len(ids):
            raise ArgumentError(f"got {len(ids)} episode ids but {len(starts)} starts")
        check_fits(len(ids), self._peak_bytes)
        groups = rows_by_source(source) or [(0, source)]
        draws = {
            index: self._members[index]._draw(ids[rows], starts[rows]) for index, rows in groups
        }
        return self._batch(Request(draws, source))

    def refresh(self) -> Self:
        """Refresh every member. Returns itself."""
        for member in self._members:
            member.refresh()
        return self

    @property
    def _snapshot(self) -> Snapshot:
        parts, cached = [member._snapshot for member in self._members], self._cached
        if cached is None or cached[0] != parts:
            population = Population(
                tuple(part.population.members[0] for part in parts), self._weights
            )
            selections = tuple(part.selections[0] for part in parts)
            attributes = tuple(part.attributes[0] for part in parts)
            snapshot = Snapshot(selections, population, attributes)
            cached = self._cached = parts, snapshot
        return cached[1]

    @property
    def _is_final(self) -> bool:
        return False

    @property
    def _peak_bytes(self) -> int:
        sizes = self._snapshot.population.sizes
        pairs = zip(sizes, self._members, strict=True)
        total = sum(size * member._peak_bytes for size, member in pairs)
        return 2 * total // max(sum(sizes), 1)  # The members' parts are joined into a copy.

    def _gather(self, request: Request, empty: Allocate, threads: int) -> dict[int, Any]:
        draws = request.draws.items()
        parts = {index: self._members[index]._read(draw, empty, threads) for index, draw in draws}
        whole = self._snapshot.population.whole
        if whole is None or whole.is_packed:
            return parts
        # Only before the transforms is it known which axes are time.
        longest = max((part["_mask"].shape[1] for part in parts.values()), default=0)
        return {index: ragged.padded(x, longest, self._framework) for index, x in parts.items()}

    def _finish(self, request: Request, gathered: dict[int, Any]) -> dict[str, Any]:
        parts = {
            index: self._members[index]._finish(request, part) for index, part in gathered.items()
        }
        return self._interleaved(parts, request.source)

    def _interleaved(self, parts: Mapping[int, Any], source: Ints) -> dict[str, Any]:
        """One batch whose rows are those of `parts[source[row]]`, in turn."""
        if not all(isinstance(part, Mapping) for part in parts.values()):
            raise ArgumentTypeError("the transform of a Mixture's member must return a dict")
        leaves = {index: flatten(part) for index, part in parts.items()}
        rows = {index: np.flatnonzero(source == index) for index in parts}
        flat, whole = list(leaves.values()), self._snapshot.population.whole
        is_packed = whole is not None and whole.is_packed
        if is_packed and not all("_offsets" in part for part in flat):
            raise ArgumentError("the transform of a Mixture's packed member must keep '_offsets'")
        for name in dict.fromkeys(chain(*flat)):
            sizes = {
                index: len(rows[index]) + (is_packed and name == "_offsets") for index in parts
            }
            holders = [part for part in flat if name in part]
            if is_packed and ragged.has_packed_steps(name, holders):
                sizes = {index: int(leaves[index]["_offsets"][-1]) for index in parts}
            kinds = {index: self._kind(leaves[index].get(name), sizes[index]) for index in parts}
            if len(set(kinds.values())) > 1 or _NOT_PER_SLICE in kinds.values():
                found = "; ".join(f"{kind} in member {index}" for index, kind in kinds.items())
                raise SchemaError(
                    f"the members of a Mixture must agree on {name!r}, but it is {found}. Use "
                    "select, drop or a transform to make them alike"
                )
        order = np.concatenate(list(rows.values())).argsort()
        if is_packed:
            batch = ragged.joined_packed(flat, order, self._framework)
        else:
            batch = self._framework.joined(flat, order)
        return batch | {"_source": self._framework.from_numpy(source.copy())}

    def _kind(self, leaf: Any, size: int) -> str:
        if isinstance(leaf, self._framework.array_type) and leaf.shape[:1] == (size,):
            dtype = str(leaf.dtype).rpartition(".")[2]  # Without the name of its library.
            return f"{dtype}{list(leaf.shape[1:])}"
        if isinstance(leaf, list) and len(leaf) == size:
            return "a list"
        return "missing" if leaf is None else _NOT_PER_SLICE


def _form(member: ViewDataset) -> str:
    whole = member._snapshot.population.whole
    if whole is None:
        return "slices"
    return "packed episodes" if whole.is_packed else "padded episodes"


def checked_sources(sources: Any, size: int, members: int) -> Ints:
    source = integers("sources", sources)
    if len(source) != size or ((source < 0) | (source >= members)).any():
        raise ArgumentError(f"sources must be {size} numbers from 0 to {members - 1}")
    return source


def _shares(weights: Iterable[float], members: int) -> tuple[float, ...]:
    given = as_array(weights)
    if given.shape != (members,) or given.dtype.kind not in "iuf":
        raise ArgumentError(f"weights must be {members} numbers, one a dataset; not {weights!r}")
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise ArgumentError(f"weights must be finite, not negative, and not all 0: {weights!r}")
    return tuple((given / given.sum(dtype=np.float64)).tolist())
