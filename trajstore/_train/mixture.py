"""Several datasets as one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Self

import numpy as np

from trajstore._arrays import Ints, as_array, integers
from trajstore._columns.schema import PRESENT, flatten, nest
from trajstore._format.metadata import check_element_order
from trajstore._read.source import Allocate
from trajstore._train.batch import (
    BatchLayout,
    Leaves,
    check_fits,
    has_packed_steps,
    join,
    leading_axes,
    pad,
)
from trajstore._train.datasets import BatchDataset, ViewDataset
from trajstore._train.framework import dtype_name
from trajstore._train.normalize import Normalize
from trajstore._train.padding import Padding, PartSize
from trajstore._train.slices import DatasetSnapshot, Population, Request, rows_by_source
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

_NOT_PER_SLICE = "not a tensor or list with a row for each slice"


class BufferMember(ABC):
    """What a mixture needs of a `ReplayBuffer`."""

    _dataset: ViewDataset
    """An empty dataset with the buffer's window and transform."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _current_layout(self) -> BatchLayout: ...

    @abstractmethod
    def _mixture_part(self, size: int, is_probe: bool) -> dict[str, Any]:
        """A random batch before the transform. A probe is one slice, and changes no later draw."""


class Mixture(BatchDataset):
    """Slices from several datasets in one batch. `_source`, `[B]`, tells each slice's member.

    It copies no data, and goes wherever a `SliceDataset` goes. Each member's transform gets that
    member's part of a batch. After that, all parts must have the same keys, dtypes and shapes,
    unless `pad` makes them so. Elements whose `names` in the metadata are in different orders are
    refused, unless the member has a transform of your own, which may reorder them.

    Each member gets its share of every batch, on each rank, rounded up or down. Only `batch_steps`,
    `group_by_length` and a `DataLoader`'s own sampler keep the shares by the epoch instead.

    With `pad`, every batch has the keys and widths of all members, in the smallest dtype that holds
    all exactly. What a member lacks is zeros or empty text. `_present` then has every column:
    `[B, T, width]` for a vector, `[B, T]` for any other, and `[B]` for an attribute. Frames of
    different sizes, different numbers of steps, and integers beside floats are refused.

    Args:
        datasets: The members. All are `SliceDataset`s and `ReplayBuffer`s, or `EpisodeDataset`s
            that are all packed or all padded. With a buffer, give `weights`, and draw with
            `SliceLoader.sample`. The datasets' rows then have `_key` -1 and `_weight` 1.
        weights: Each member's share of every batch, in any unit. By default, its size. An
            epoch is just long enough to hold every slice, and repeats some to keep the shares.
        pad: Join members that differ in their columns, their vectors' widths or their precision.
    """

    def __init__(
        self,
        datasets: Iterable[ViewDataset | BufferMember],
        weights: Iterable[float] | None = None,
        *,
        pad: bool = False,
    ) -> None:
        given = () if isinstance(datasets, BatchDataset | BufferMember) else tuple(datasets)
        self._buffers = {i: x for i, x in enumerate(given) if isinstance(x, BufferMember)}
        self._members = tuple(x._dataset if isinstance(x, BufferMember) else x for x in given)
        if not self._members or not all(map(self._accepts, self._members)):
            raise ArgumentTypeError(
                "a Mixture takes a list of one SliceDataset or more, or of EpisodeDatasets, all "
                "from the Mixture's own module"
            )
        if len(forms := {_batch_form(member) for member in self._members}) > 1:
            raise ArgumentError(f"a Mixture cannot join {' with '.join(sorted(forms))}")
        if self._buffers and (weights is None or len(given) == 1):
            raise ArgumentError(
                "a Mixture with a ReplayBuffer needs a second member, and weights such as [1, 1]"
            )
        self._weights = None if weights is None else _check_weights(weights, len(self._members))
        self._snapshot_cache: tuple[list[DatasetSnapshot], DatasetSnapshot] | None = None
        if not isinstance(pad, bool | np.bool_):
            raise ArgumentTypeError(
                f"pad must be True or False, not {pad!r}. True pads to the widest member; for "
                "another width, pad in a member's transform"
            )
        self._pads = bool(pad)
        self._padding_cache: tuple[list[Any], Padding] | None = None
        # Read one slice of each member, so that members that disagree are refused at once.
        if len((probe := self._probe()).source):
            self._finish(probe, self._gather(probe, np.empty, 1, is_probe=True))

    def _check_element_order(self, parts: list[DatasetSnapshot]) -> None:
        """Raise if members order their elements differently, and no transform can reorder them."""
        named = [
            (f"member {index} of the Mixture", part.selections[0].names)
            for index, (member, part) in enumerate(zip(self._members, parts, strict=True))
            if member._transform is None or isinstance(member._transform, Normalize)
        ]
        check_element_order(named, "reorder it in that member's transform, or with map")

    def _probe(self) -> Request:
        """A request for the first slice of each member that has one."""
        population = self._snapshot.population
        draws = {}
        for index in np.flatnonzero([slices.count for slices in population.members]).tolist():
            address = population.members[index].address(np.zeros(1, np.int64))
            draws[index] = self._snapshot.draw(index, *address, redraw_seed=0)
        return Request(draws, np.flatnonzero(self._have_slices()))

    def _have_slices(self) -> list[bool]:
        members, buffers = self._snapshot.population.members, self._buffers
        return [(len(buffers[i]) if i in buffers else x.count) > 0 for i, x in enumerate(members)]

    def _layouts(self) -> list[BatchLayout]:
        return [
            self._buffers[index]._current_layout() if index in self._buffers else x._layout_for()
            for index, x in enumerate(self._members)
        ]

    @property
    def _padding(self) -> Padding:
        """The `Padding`, remade when a refresh gives a member other columns or its first slice."""
        snapshot, cached = self._snapshot, self._padding_cache
        members = zip(self._have_slices(), self._layouts(), snapshot.attributes, strict=True)
        key = [
            (layout.schema, has_slices, attributes and attributes.traits)
            for has_slices, layout, attributes in members
        ]
        if cached is None or cached[0] != key:
            probe = self._probe()
            gathered = self._gather(probe, np.empty, 1, is_probe=True)
            parts, part_sizes = self._transform(probe, gathered)
            cached = self._padding_cache = key, Padding(parts, part_sizes, self._framework)
        return cached[1]

    def _accepts(self, member: object) -> bool:
        return isinstance(member, ViewDataset) and member._framework is self._framework

    def __repr__(self) -> str:
        sizes = self._weights or self._snapshot.population.sizes
        members = [self._buffers.get(index, x) for index, x in enumerate(self._members)]
        total, pairs = sum(sizes) or 1, zip(sizes, members, strict=True)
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
        if self._buffers:  # Every method that takes indices or addresses calls this one.
            raise ArgumentTypeError(
                "a Mixture with a ReplayBuffer has no length, indices, read or stats: draw from it "
                "with SliceLoader(mixture, batch_size).sample()"
            )
        for member in self._members:
            member._follow_parent()

    @property
    def _snapshot(self) -> DatasetSnapshot:
        parts, cached = [member._snapshot for member in self._members], self._snapshot_cache
        if cached is None or cached[0] != parts:
            self._check_element_order(parts)
            members = tuple(part.population.members[0] for part in parts)
            population = Population(members, self._weights, frozenset(self._buffers))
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

    def _gather(
        self, request: Request, empty: Allocate, threads: int, is_probe: bool = False
    ) -> dict[int, Any]:
        draws = request.draws.items()
        parts = {index: self._members[index]._read(draw, empty, threads) for index, draw in draws}
        if self._buffers:
            self._add_buffers(parts, request.source, is_probe)
        window = self._snapshot.population.episode_window
        if optional := [path for layout in self._layouts() for path in layout.optional_paths]:
            axes = 1 if window and window.is_packed else 2
            parts = {i: self._with_presence(part, optional, axes) for i, part in parts.items()}
        if window is None or window.is_packed:
            return parts
        # Pad before the transforms run, since afterwards any axis might be time.
        longest = max((part["_mask"].shape[1] for part in parts.values()), default=0)
        return {index: pad(part, longest, self._framework) for index, part in parts.items()}

    def _add_buffers(self, parts: dict[int, Any], source: Ints, is_probe: bool) -> None:
        """Draw the buffers' parts, and give every part `_key` and `_weight`."""
        if self._framework.worker():
            raise ArgumentError(
                "a DataLoader's worker cannot see the steps of a ReplayBuffer: use a SliceLoader"
            )
        sizes = np.bincount(source, minlength=len(self._members)).tolist()
        for index, buffer in self._buffers.items():
            if sizes[index]:
                parts[index] = buffer._mixture_part(sizes[index], is_probe)
        from_numpy = self._framework.from_numpy
        for index, part in parts.items():
            part.setdefault("_key", from_numpy(np.full(sizes[index], -1, np.int64)))
            part.setdefault("_weight", from_numpy(np.ones(sizes[index], np.float32)))

    def _with_presence(self, part: dict[str, Any], paths: list[str], axes: int) -> dict[str, Any]:
        """A member's part, with `_present` for its columns that are optional in another member."""
        leaves = flatten(part)
        for path in paths:
            if path in leaves and PRESENT + path not in leaves:
                present = np.ones(leading_axes(leaves[path])[:axes], bool)
                leaves[PRESENT + path] = self._framework.from_numpy(present)
        return nest(leaves)

    def _finish(self, request: Request, gathered: dict[int, Any]) -> dict[str, Any]:
        parts, part_sizes = self._transform(request, gathered)
        if self._pads:
            padding = self._padding
            parts = {index: padding(part, part_sizes[index]) for index, part in parts.items()}
        return self._interleave(parts, request.source)

    def _transform(
        self, request: Request, gathered: dict[int, Any]
    ) -> tuple[dict[int, Leaves], dict[int, PartSize]]:
        """Each member's transformed part and, if it is to be padded, its size."""
        part_sizes = {index: PartSize.of(part) for index, part in gathered.items() if self._pads}
        parts = {
            index: self._members[index]._finish(request, part) for index, part in gathered.items()
        }
        if not all(isinstance(part, Mapping) for part in parts.values()):
            raise ArgumentTypeError("the transform of a Mixture's member must return a dict")
        return {index: flatten(part) for index, part in parts.items()}, part_sizes

    def _interleave(self, leaves: Mapping[int, Leaves], source: Ints) -> dict[str, Any]:
        """One batch in which row i is the next unused row of `leaves[source[i]]`."""
        rows = {index: np.flatnonzero(source == index) for index in leaves}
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
                    "select, drop, resized or a transform to make them alike. pad=True fills in "
                    "only missing columns, shorter vectors, and smaller floats or integers"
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
        raise ArgumentError(
            f"weights must be {members} numbers, one for each dataset; not {weights!r}"
        )
    if not (np.isfinite(given).all() and given.min() >= 0 and given.max() > 0):
        raise ArgumentError(f"weights must be finite, not negative, and not all 0: {weights!r}")
    return tuple((given / given.sum(dtype=np.float64)).tolist())
