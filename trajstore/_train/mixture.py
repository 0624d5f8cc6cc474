"""Several datasets as one."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Self

import numpy as np

from trajstore._arrays import Ints, as_array, integers
from trajstore._columns.schema import flatten
from trajstore._read.source import Allocate
from trajstore._train.batch import Leaves, check_fits, has_packed_steps, join, pad
from trajstore._train.datasets import BatchDataset, ViewDataset
from trajstore._train.framework import dtype_name
from trajstore._train.slices import DatasetSnapshot, Population, Request, rows_by_source
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

_FIRST_SLICE = np.zeros(1, np.int64)
_NOT_PER_SLICE = "not a tensor or list with a row for each slice"


class Mixture(BatchDataset):
    """Slices from several datasets in one batch. `_source`, `[B]`, tells each slice's member.

    It copies no data, and goes wherever a `SliceDataset` goes. Each member's transform gets that
    member's part of a batch. After that, all parts must have the same keys, dtypes and shapes.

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
        if not self._members or not all(map(self._accepts, self._members)):
            raise ArgumentTypeError(
                "a Mixture takes a list of one SliceDataset or more, or of EpisodeDatasets, all "
                "from the Mixture's own module"
            )
        if len(forms := {_batch_form(member) for member in self._members}) > 1:
            raise ArgumentError(f"a Mixture cannot join {' with '.join(sorted(forms))}")
        self._weights = None if weights is None else _check_weights(weights, len(self._members))
        self._snapshot_cache: tuple[list[DatasetSnapshot], DatasetSnapshot] | None = None
        # Read one slice of each member, so that members that disagree are refused at once.
        probes = {
            index: member._snapshot.request(member._snapshot.population.pick(_FIRST_SLICE)).draws[0]
            for index, member in enumerate(self._members)
            if len(member)
        }
        if probes:
            self._batch(Request(probes, np.array(list(probes))))

    def _accepts(self, member: object) -> bool:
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
        self._follow_parent()
        ids, starts = integers("episode_ids", episode_ids), integers("starts", starts)
        source = check_sources(sources, len(ids), len(self._members))
        if len(starts) != len(ids):
            raise ArgumentError(f"got {len(ids)} episode ids but {len(starts)} starts")
        check_fits(len(ids), self._peak_bytes)
        groups = rows_by_source(source) or [(0, source)]
        draws = {
            index: self._members[index]._draw_at(ids[rows], starts[rows]) for index, rows in groups
        }
        return self._batch(Request(draws, source))

    def refresh(self) -> Self:
        """Refresh every member. Returns itself."""
        for member in self._members:
            member.refresh()
        return self

    def _follow_parent(self) -> None:
        for member in self._members:
            member._follow_parent()

    @property
    def _snapshot(self) -> DatasetSnapshot:
        parts, cached = [member._snapshot for member in self._members], self._snapshot_cache
        if cached is None or cached[0] != parts:
            members = tuple(part.population.members[0] for part in parts)
            population = Population(members, self._weights)
            selections = tuple(part.selections[0] for part in parts)
            attributes = tuple(part.attributes[0] for part in parts)
            snapshot = DatasetSnapshot(selections, population, attributes)
            cached = self._snapshot_cache = parts, snapshot
        return cached[1]

    @property
    def _needs_no_finish(self) -> bool:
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
        window = self._snapshot.population.episode_window
        if window is None or window.is_packed:
            return parts
        # Pad before the transforms run, since afterwards any axis might be time.
        longest = max((part["_mask"].shape[1] for part in parts.values()), default=0)
        return {index: pad(part, longest, self._framework) for index, part in parts.items()}

    def _finish(self, request: Request, gathered: dict[int, Any]) -> dict[str, Any]:
        parts = {
            index: self._members[index]._finish(request, part) for index, part in gathered.items()
        }
        return self._interleave(parts, request.source)

    def _interleave(self, parts: Mapping[int, Any], source: Ints) -> dict[str, Any]:
        """One batch in which row i is the next unused row of `parts[source[i]]`."""
        if not all(isinstance(part, Mapping) for part in parts.values()):
            raise ArgumentTypeError("the transform of a Mixture's member must return a dict")
        leaves = {index: flatten(part) for index, part in parts.items()}
        rows = {index: np.flatnonzero(source == index) for index in parts}
        window = self._snapshot.population.episode_window
        is_packed = window is not None and window.is_packed
        self._check_agreement(leaves, rows, is_packed)
        order = np.concatenate(list(rows.values())).argsort()
        batch = join(list(leaves.values()), self._framework, order, is_packed=is_packed)
        return batch | {"_source": self._framework.from_numpy(source.copy())}

    def _check_agreement(
        self, leaves: Mapping[int, Leaves], rows: Mapping[int, Ints], is_packed: bool
    ) -> None:
        """Raise unless the members' parts have the same keys, dtypes and shapes."""
        parts = leaves.values()
        if is_packed and not all("_offsets" in part for part in parts):
            raise ArgumentError("the transform of a Mixture's packed member must keep '_offsets'")
        for path in dict.fromkeys(chain(*parts)):
            if is_packed and has_packed_steps(path, [part for part in parts if path in part]):
                sizes = {index: int(part["_offsets"][-1]) for index, part in leaves.items()}
            else:
                extra_row = is_packed and path == "_offsets"
                sizes = {index: len(rows[index]) + extra_row for index in leaves}
            types = {i: self._describe(part.get(path), sizes[i]) for i, part in leaves.items()}
            if len(set(types.values())) > 1 or _NOT_PER_SLICE in types.values():
                found = "; ".join(f"{text} in member {index}" for index, text in types.items())
                raise SchemaError(
                    f"the members of a Mixture must agree on {path!r}, but it is {found}. Use "
                    "select, drop or a transform to make them alike"
                )

    def _describe(self, leaf: Any, size: int) -> str:
        """The type of a leaf that should have `size` rows. Leaves of one type can be joined."""
        if isinstance(leaf, self._framework.array_type) and leaf.shape[:1] == (size,):
            return f"{dtype_name(leaf)}{list(leaf.shape[1:])}"
        if isinstance(leaf, list) and len(leaf) == size:
            return "a list"
        return "missing" if leaf is None else _NOT_PER_SLICE


def _batch_form(member: ViewDataset) -> str:
    window = member._snapshot.population.episode_window
    if window is None:
        return "slices"
    return "packed episodes" if window.is_packed else "padded episodes"


def check_sources(sources: Any, size: int, members: int) -> Ints:
    """Check that `sources` names one of the `members` for each of `size` slices."""
    source = integers("sources", sources)
    if len(source) != size or ((source < 0) | (source >= members)).any():
        raise ArgumentError(f"sources must be {size} numbers from 0 to {members - 1}")
    return source


def _check_weights(weights: Iterable[float], members: int) -> tuple[float, ...]:
    """Check a mixture's `weights`, and scale them to sum to 1."""
    given = as_array(weights)
    if given.shape != (members,) or given.dtype.kind not in "iuf":
        raise ArgumentError(f"weights must be {members} numbers, one a dataset; not {weights!r}")
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise ArgumentError(f"weights must be finite, not negative, and not all 0: {weights!r}")
    return tuple((given / given.sum(dtype=np.float64)).tolist())
