"""Which slices a dataset has, and the addresses of those that are drawn for a batch.

`Slices` numbers the slices of one view, with memory for each episode and none for each slice. A
`Population` joins those of a mixture's members, and turns numbers into `Picks`. A
`DatasetSnapshot` turns picks into a `Request`, which any process can read.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, cast

import numpy as np

from trajstore._arrays import Array, Bools, Floats, Ints, find
from trajstore._columns.schema import Schema, ancestors
from trajstore._display import format_names
from trajstore._format.attributes import Attributes, parse_attrs
from trajstore._format.state import State
from trajstore._format.table import Table
from trajstore._read.episode_table import narrowest_dtype, traits_of_all
from trajstore._read.selection import Selection, digest_of
from trajstore._train.block_groups import BlockGroup
from trajstore._train.fingerprint import fingerprint
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError

MAX_STRIDE = 1 << 62  # No episode is this long, so every longer stride gives the same slices.
UNIFORMS_PER_SLICE = 3
"""The random numbers that one slice consumes, in every order: for its member, episode and start."""


@dataclass(frozen=True)
class Window:
    """The length and spacing of slices, and how far they may stick out of an episode.

    The `str` of this class and of `Whole` is part of a sampler's saved state.
    """

    length: int
    before: int
    after: int
    stride: int
    every: int = field(default=1, repr=False)
    """The stored steps from one step of a slice to the next. `stride` counts stored steps."""
    where: str | None = field(default=None, repr=False)
    """The bool column that must be true at a slice's start."""
    is_across: bool = field(default=False, repr=False)
    """Whether a slice runs on into the following episodes."""

    def __str__(self) -> str:
        every = f" with every={self.every}" if self.every > 1 else ""
        across = " across episodes" if self.is_across else ""
        return repr(self) + every + across + (f" where {self.where!r}" if self.where else "")

    @property
    def span(self) -> int:
        """The stored steps from a slice's first to its last, both included."""
        return (self.length - 1) * self.every + 1

    @property
    def lead(self) -> int:
        """The most stored steps by which a slice may start before its episode."""
        return self.before * self.every

    def starts(self, episodes: Table) -> tuple[Ints, Ints]:
        """The first start in each episode, and the number of starts."""
        # An episode whose first steps were evicted has no beginning to pad. Its first start is
        # rounded up to the stride, so that the remaining slices keep their addresses.
        rounded_up = -(-(episodes.start + self.lead) // self.stride) * self.stride
        # A padded slice could step right over an episode that is shorter than `every`.
        is_tiny = (episodes.stop - episodes.start < self.every) & (self.before > 0)
        first = np.where(episodes.is_cut | is_tiny, rounded_up, episodes.start) - self.lead
        # Until an episode is complete, a slice also waits for the step that `next` would read.
        overhang = (self.after + 1) * self.every - 1
        last = episodes.stop - self.length * self.every + overhang * episodes.complete
        if self.is_across:
            steps_to_the_end = (episodes.stop - episodes.start)[::-1].cumsum()[::-1]
            last = np.minimum(episodes.stop - 1, episodes.start + steps_to_the_end - self.span)
        return first, np.maximum((last - first) // self.stride + 1, 0)


@dataclass(frozen=True)
class Whole(Window):
    """The window of whole episodes: one slice of each, with all its steps or the first `length`."""

    before: int = 0
    after: int = 0
    stride: int = MAX_STRIDE
    is_packed: bool = False
    """Whether a batch lays its episodes end to end, in place of padding them."""

    def starts(self, episodes: Table) -> tuple[Ints, Ints]:
        return episodes.start, np.ones(len(episodes), np.int64)

    def lengths(self, starts: Ints, stops: Ints) -> Ints:
        """How many steps are read of episodes that run from `starts` to `stops`."""
        return (stops - starts).clip(max=self.length)


@dataclass(frozen=True, eq=False)
class Slices:
    """The slices of some episodes, ordered by (episode id, start)."""

    window: Window
    episodes: Table
    spans: Table
    """For each episode: its `first` start, and the `begin` and `end` of its slices' numbers.

    The numbers have an arbitrary origin, so that evicting the oldest episodes renumbers nothing.
    """

    @classmethod
    def of(cls, window: Window, episodes: Table, older: Self | None = None) -> Self:
        """Number the slices. Given `older` slices of the same view, only new episodes cost time."""
        start, stop = older.unchanged_in(episodes) if older else (0, 0)
        first, count = window.starts(episodes.window(stop - start))
        end = count.cumsum() + (older.spans.end[stop - 1] if older and stop else 0)
        spans = Table(first=first, begin=end - count, end=end)
        if older and stop:
            spans = older.spans.window(start, stop).extended(spans)
        return cls(window, episodes, spans)

    def unchanged_in(self, newer: Table) -> tuple[int, int]:
        """The range of these episodes with which `newer` begins, and whose slices are the same."""
        start, stop = newer.overlap(self.episodes)
        if self.window.is_across:  # The last episodes' slices depend on what follows them.
            stop -= self.window.span
        return (start, stop) if stop > start else (0, 0)

    @cached_property
    def count(self) -> int:
        return int(self.spans.end[-1] - self.spans.begin[0]) if len(self.spans) else 0

    @cached_property
    def nonempty(self) -> Ints:
        """The positions of the episodes that have a slice."""
        return np.flatnonzero(self.spans.end > self.spans.begin)

    @property
    def unfiltered(self) -> "Slices":
        """The slices that there would be without the window's `where`."""
        return self

    @property
    def num_runs(self) -> int:
        """The number of runs of slices that are one stride apart."""
        return len(self.nonempty)

    @property
    def digest(self) -> int:
        """A checksum of which slices there are, given the window."""
        return digest_of(self.episodes)

    def address(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The position of the episode, and the start, of the slices with these `numbers`."""
        return self._address_in(self.spans, numbers)

    def _address_in(self, spans: Table, numbers: Ints) -> tuple[Ints, Ints]:
        numbers = numbers + spans.begin[0]
        order = numbers.argsort()  # Searching for sorted numbers is much faster.
        at = np.empty_like(numbers)
        at[order] = spans.end.searchsorted(numbers[order], "right")
        return at, spans.first[at] + (numbers - spans.begin[at]) * self.window.stride


class Picks(NamedTuple):
    """The slices of one batch, each `[B]`."""

    source: Ints
    """The index of the mixture's member. It is 0 for a single dataset."""
    episode: Ints
    """The episode's position in the member's table of episodes."""
    start: Ints
    weight: Floats | None = None


@dataclass(frozen=True, eq=False)
class Population:
    """The slices of one dataset or several, with the share of the draws that each should get."""

    members: tuple[Slices, ...]
    weights: tuple[float, ...] | None = None
    """The members' shares, which sum to 1. None gives every slice the same chance."""
    buffers: frozenset[int] = frozenset()
    """The members that are replay buffers. They have no slices here, and pick their own."""

    @cached_property
    def sizes(self) -> list[int]:
        """The number of slices that each member contributes to an epoch.

        With weights, an epoch is just long enough for every slice to be in it, and the members
        that are small for their weight repeat.
        """
        counts = [member.count for member in self.members]
        if self.weights is None:
            return counts
        pairs = list(zip(counts, self.weights, strict=True))
        total = min(2.0**62, max(count / weight for count, weight in pairs if weight))
        return [round(total * weight) if count else 0 for count, weight in pairs]

    @property
    def count(self) -> int:
        return sum(self.sizes)

    @property
    def episode_window(self) -> Whole | None:
        """The first member's window if the slices are whole episodes, and else None.

        Either all members are packed, or none is.
        """
        window = self.members[0].window
        return window if isinstance(window, Whole) else None

    def lengths(self, numbers: Ints) -> Ints:
        """How many steps are read of each of the whole episodes that have these `numbers`."""
        picks, lengths = self.pick(numbers), np.empty_like(numbers)
        for index, rows in rows_by_source(picks.source):
            member = self.members[index]
            stops = member.episodes.stop[picks.episode[rows]]
            lengths[rows] = cast(Whole, member.window).lengths(picks.start[rows], stops)
        return lengths

    def pick(self, numbers: Ints) -> Picks:
        """The slices with these numbers, from 0 to `count`."""
        if len(self.members) == 1:
            return Picks(np.zeros_like(numbers), *self.members[0].address(numbers))
        ends = np.cumsum(self.sizes)
        source = ends.searchsorted(numbers, "right")
        picks = Picks(source, np.empty_like(numbers), np.empty_like(numbers))
        for index, rows in rows_by_source(source):
            member, size = self.members[index], self.sizes[index]
            local = numbers[rows] - (ends[index] - size)
            # The last, partial repeat is spread over the member, not taken from its beginning.
            remainder = size % member.count
            in_remainder = local - (size - remainder)
            spread = (in_remainder * (member.count / max(remainder, 1))).astype(np.int64)
            local = np.where(in_remainder < 0, local % member.count, spread)
            picks.episode[rows], picks.start[rows] = member.address(local)
        return picks

    def pick_in(self, members: Ints | int, numbers: Ints) -> Picks:
        """The slices with these numbers in these `members`, each from 0 to its size."""
        return self.pick(np.cumsum([0, *self.sizes])[members] + numbers)

    def pick_random(self, uniforms: Floats, *, episode_first: bool = False) -> Picks:
        """A random slice for each row of `uniforms`, `[B, UNIFORMS_PER_SLICE]`.

        With `episode_first`, all episodes are equally likely, whatever their number of slices.
        """
        if len(self.members) == 1 and not episode_first:
            return self.pick(_integers_below(self.count, uniforms[:, 2]))
        sizes = [len(x.nonempty) if episode_first else x.count for x in self.members]
        source = pick_members(uniforms[:, 0], self.weights or sizes)
        picks = Picks(source, np.empty_like(source), np.empty_like(source))
        for index, rows in rows_by_source(source):
            member = self.members[index]
            if index in self.buffers:
                continue
            if episode_first:
                at = member.nonempty[_integers_below(len(member.nonempty), uniforms[rows, 1])]
                begin = member.spans.begin[at] - member.spans.begin[0]
                end = member.spans.end[at] - member.spans.begin[0]
                numbers = begin + _integers_below(end - begin, uniforms[rows, 2])
            else:
                numbers = _integers_below(member.count, uniforms[rows, 2])
            picks.episode[rows], picks.start[rows] = member.address(numbers)
        return picks


def _integers_below(counts: Ints | int, uniforms: Floats) -> Ints:
    """Random integers below `counts`.

    A uniform is at most 1 - 2**-53, so its product with a count never rounds up to the count.
    """
    return (uniforms * counts).astype(np.int64)


def pick_members(uniforms: Floats, shares: Sequence[float]) -> Ints:
    """Draw members in proportion to their `shares`."""
    if len(shares) == 1:
        return np.zeros(len(uniforms), np.int64)
    ends = np.cumsum(shares)
    return np.asarray((ends / ends[-1]).searchsorted(uniforms, "right"))


def rows_by_source(source: Ints) -> list[tuple[int, Ints]]:
    """Each member that occurs in `source`, with the rows at which it occurs."""
    return [(index, np.flatnonzero(source == index)) for index in np.unique(source).tolist()]


@dataclass(frozen=True, eq=False)
class BatchAttributes:
    """The attributes that a dataset puts into its batches, for every episode of its selection.

    A key's dtype is chosen for all episodes together, so it is the same in every batch.
    """

    revision: int
    """The revision of the store's attributes. It changes when any are edited."""
    episodes: Table
    values: Table
    """A column for each key, by its path in a batch, with a row for each of `episodes`."""
    traits: Mapping[str, int]
    """For each column, what `traits_of_all` says of its values."""

    @classmethod
    def of(cls, keys: tuple[str, ...], selection: Selection, older: Self | None) -> Self:
        """Parse the attributes `keys`, reusing the values of `older`, which is of the same view."""
        attrs, episodes = selection.state.attrs, selection.episodes
        if older and older.revision == attrs.revision and (known := older._known_prefix(episodes)):
            added = _parse_columns(keys, attrs, episodes.id[len(known) :])
            traits = {path: older.traits[path] | traits_of_all(added[path]) for path in added}
            if all(_batch_dtype(traits[path]) == known.columns[path].dtype for path in added):
                return cls(attrs.revision, episodes, known.extended(_table(added, traits)), traits)
        columns = _parse_columns(keys, attrs, episodes.id)
        traits = {path: traits_of_all(values) for path, values in columns.items()}
        return cls(attrs.revision, episodes, _table(columns, traits), traits)

    def at(self, positions: Ints) -> dict[str, Array]:
        """The values of the episodes at `positions`, by their paths in a batch."""
        return {path: column[positions] for path, column in self.values.columns.items()}

    def _known_prefix(self, episodes: Table) -> Table:
        """The values of `episodes`, up to the first episode that this object does not have."""
        start, stop = episodes.overlap(self.episodes)
        if stop:
            return self.values.window(start, stop)
        positions, is_known = find(self.episodes.id, episodes.id)
        return self.values.rows(positions[np.logical_and.accumulate(is_known)])


def _parse_columns(keys: tuple[str, ...], attrs: Attributes, ids: Ints) -> dict[str, list[Any]]:
    """The values of `keys` in the episodes `ids`, by their paths in a batch."""
    columns: dict[str, list[Any]] = {key: [] for key in keys}
    for episode, text in zip(ids.tolist(), attrs.texts(ids), strict=True):
        found = parse_attrs(episode, text) if text else {}
        check_has_attrs(keys, found, episode)
        for key, values in columns.items():
            values.append(found[key])
    return {f"_attrs/{key}": values for key, values in columns.items()}


def _batch_dtype(traits: int) -> str:
    """The dtype of an attribute in a batch. uint64 is a list, since torch hardly supports it."""
    dtype = narrowest_dtype(traits)
    return "object" if dtype == "uint64" else dtype


def _table(columns: Mapping[str, list[Any]], traits: Mapping[str, int]) -> Table:
    arrays = {
        # `np.array` would make an axis of values that are lists.
        path: np.fromiter(values, _batch_dtype(traits[path]), len(values))
        for path, values in columns.items()
    }
    return Table(**arrays)


def check_attr_keys(attrs: str | Iterable[str] | None) -> tuple[str, ...]:
    """Check a dataset's `attrs` argument, and return its keys."""
    if attrs is None:
        return ()
    is_several = isinstance(attrs, Iterable) and not isinstance(attrs, str)
    keys = tuple(attrs) if is_several else (attrs,)
    names = tuple(key for key in keys if isinstance(key, str))
    if len(names) != len(keys):
        raise ArgumentTypeError(f"attrs must list keys, as in ['task_id']; not {attrs!r}")
    for name in names:
        if clashes := [group for group in ancestors(name) if group in names]:
            raise ArgumentError(f"a batch nests {name!r} under {clashes[0]!r}: ask for only one")
    return names


def check_has_attrs(keys: Iterable[str], attrs: Mapping[str, Any], episode: int) -> None:
    for key in keys:
        if key not in attrs:
            others = f"only {format_names(attrs)}" if attrs else "nor any other"
            raise MissingColumnError(
                f"episode {episode} has no attribute {key!r}, {others}. Give it one with "
                "set_attrs, or filter such episodes out"
            )


class StoreColumns(NamedTuple):
    """A store's columns at one commit: their schema, and their keys in the files."""

    schema: Schema
    keys: Mapping[str, str]

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(state.schema, state.read_keys)


@dataclass(frozen=True, eq=False)
class Draw:
    """A batch's slices from one dataset, with all that another process needs to read them.

    Each array is `[B]`.
    """

    episodes: Ints
    starts: Ints
    firsts: Ints
    """The first step of each episode when the slices were drawn."""
    stops: Ints
    """The step at which each episode ended when the slices were drawn."""
    store: str = ""
    """The id of the store."""
    commit: int = 0
    """The number of the commit that the slices were drawn from."""
    state: State | None = None
    """The state at `commit`. A pickle leaves it out."""
    columns: StoreColumns | None = None
    """The columns at `commit`, if the store's columns have ever been edited."""
    weights: Floats | None = None
    redraw_seed: int | None = None
    """If given, slices that are evicted before they are read are drawn again with this seed."""
    attrs: Mapping[str, Array] | None = None
    """The episodes' attributes at `commit`, by their paths in the batch."""
    is_grouped: bool = False
    """Whether these are whole episodes that the sampler batched by their lengths."""
    groups: Sequence[BlockGroup | None] = ()
    """In the order "blocks": the groups in the window, with the next to enter last."""
    group_of_slice: Ints | None = None
    """Each slice's position in `groups`."""
    chain: Ints | None = None
    """Across episodes, `[B, length, 4]`: for each step, its episode, its number in that, and the
    episode's first step and stop. A gatherer is then asked for `B * length` slices of one step."""

    def by_step(self) -> Self:
        """The steps of `chain`, as slices of length 1."""
        ids, steps, firsts, stops = cast(Ints, self.chain).reshape(-1, 4).T.copy()
        return replace(self, episodes=ids, starts=steps, firsts=firsts, stops=stops, chain=None)

    def take(self, rows: Ints) -> Self:
        fields = vars(self).items()
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in fields if isinstance(value, np.ndarray)
        }
        attrs = self.attrs and {path: column[rows] for path, column in self.attrs.items()}
        return replace(self, **arrays, attrs=attrs)

    def are_intact_in(self, state: State) -> Bools:
        """For each episode, whether `state` still has all the steps that it had when drawn."""
        if self.chain is not None:
            steps = self.by_step().are_intact_in(state).reshape(self.chain.shape[:2])
            return np.asarray(steps.all(axis=1))
        positions, is_intact = find(state.index.episodes.id, self.episodes)
        now = state.index.episodes.rows(positions[is_intact])
        has_beginning = now.start == self.firsts[is_intact]
        is_intact[is_intact] = has_beginning & (now.stop >= self.stops[is_intact])
        return is_intact

    def __reduce__(self) -> tuple[Any, ...]:
        return Draw, tuple(vars(replace(self, state=None)).values())


class Request(NamedTuple):
    """The addresses of a batch, which a sampler hands to a dataset, perhaps in a worker."""

    draws: dict[int, Draw]
    """A draw for each dataset of a mixture that has a part. A single dataset is member 0."""
    source: Ints
    """`[B]`: the member that each row of the batch comes from."""
    batch_size: int | None = None
    """If the request is for several batches, which are gathered at once: the size of each."""


@dataclass(frozen=True, eq=False)
class DatasetSnapshot:
    """A dataset at one moment. Each tuple has an item for each member of a mixture.

    `refresh` replaces the snapshot whole, so no thread sees half of a change.
    """

    selections: tuple[Selection, ...]
    population: Population
    attributes: tuple[BatchAttributes | None, ...]

    def request(self, picks: Picks, redraw_seed: int | None = None) -> Request:
        source, positions, starts, weights = picks
        groups = rows_by_source(source) if len(self.selections) > 1 else [(0, slice(None))]
        draws = {
            index: self.draw(
                index,
                positions[rows],
                starts[rows],
                None if weights is None else weights[rows],
                redraw_seed,
            )
            for index, rows in groups
            if index not in self.population.buffers
        }
        return Request(draws, source)

    def draw(
        self,
        member: int,
        positions: Ints,
        starts: Ints,
        weights: Floats | None = None,
        redraw_seed: int | None = None,
    ) -> Draw:
        """The slices at `starts` of the episodes at `positions` in one member."""
        attributes = self.attributes[member]
        attrs = None if attributes is None else attributes.at(positions)
        episodes, state = self.selections[member].episodes, self.selections[member].state
        columns = StoreColumns.of(state) if state.last_edit >= 0 else None
        window, chain = self.population.members[member].window, None
        if window.is_across:
            ends = self.selections[member].ends
            places = (ends[positions] - episodes.stop[positions] + starts)[:, None]
            places = places + np.arange(window.length) * window.every
            at = np.minimum(ends.searchsorted(places, "right"), len(ends) - 1)
            stops = episodes.stop[at]
            steps = places - ends[at] + stops
            chain = np.stack([episodes.id[at], steps, episodes.start[at], stops], axis=2)
        return Draw(
            episodes.id[positions],
            starts,
            episodes.start[positions],
            episodes.stop[positions],
            state.store,
            state.number,
            state,
            columns,
            weights,
            redraw_seed,
            attrs,
            chain=chain,
        )

    @cached_property
    def fingerprints(self) -> list[list[list[int]]]:
        return [fingerprint(selection) for selection in self.selections]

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
            is_empty = not self.population.members[index].count
            if weight and is_empty and index not in self.population.buffers:
                return index
        return None


def _why_empty(slices: Slices) -> str:
    episodes = slices.episodes
    if not len(episodes):
        return "to draw, because there are no episodes"
    window = slices.window
    if slices.unfiltered.count:
        return f"to draw: {window.where!r} is false at all {slices.unfiltered.count:,} starts"
    every = f", which span {window.span} steps" if window.every > 1 else ""
    if window.is_across:
        steps = (episodes.stop - episodes.start).sum()
        return f"of length {window.length}{every}: all episodes together have {steps} steps"
    return (
        f"of length {window.length}{every}: the longest of the {len(episodes):,} episodes has "
        f"{(episodes.stop - episodes.start).max()} steps. Lower length, or let slices stick out of "
        "episodes with pad=(before, after)"
    )
