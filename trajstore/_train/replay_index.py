"""Which steps and slices a replay buffer has. That depends only on the steps that were added.

    number  A step's position among all the steps that the buffer ever got: 0, 1, 2 and so on.
    step    A step's position in its episode.
    key     A slice's position among all the slices that the buffer ever had. It is its `_key`.
    slot    An episode's row in the table `episodes`. A later episode may reuse it.
    place   A row of the table `_places`, which turns (slot, step) into the step's number and the
            key of the slice that starts there. Each episode has a range of places.

The buffer has the newest `capacity` numbers, and the slices that begin among them.
"""

import math
from typing import Any

import numpy as np

from trajstore._arrays import Bools, Ints, ranges, run_lengths, run_starts
from trajstore._train.growing_columns import GrowingColumns, RingColumns, SlotColumns
from trajstore._train.slices import Draw, Window

NONE = -1
_FIRST_ROOM = 64  # The spare places of a range. Most short episodes never outgrow them.
_EPISODE_COLUMNS = (
    "is_used",
    "public_id",  # The episode's `_episode` in batches.
    "lane",  # Its environment. Steps that were found in the store have a lane of their own.
    "first",  # It has the steps from `first` to `stop`.
    "stop",
    "complete",
    "last_number",  # The number of its last step.
    "next_start",  # The start of its next slice; with `across_episodes`, that of its first.
    "origin",  # Step s has the place `origin + s`, for s from `low` to `limit`.
    "low",  # Before `first` if slices start in padding.
    "limit",  # The step at which its range of places is full.
    # The index itself does not use the rest.
    "writer_id",  # What the writer calls it, or NONE if it was found in the store.
    "store_id",  # Its id in the store, or NONE if the store does not have it.
    "stored_stop",  # Its steps before this one are committed.
    "evictable_stop",  # A commit may evict its steps before this one.
    "final_row",  # The row of its final values in memory, or NONE.
)
_COUNTERS = (
    *("oldest_in_store", "oldest_number", "next_number", "lowest_key", "next_key"),
    *("num_slices", "next_public_id", "_used_places"),
)


class ReplayIndex:
    """The steps and slices of a replay buffer, for one `window`."""

    def __init__(self, window: Window, first_key: int) -> None:
        self.window, self.capacity = window, math.inf
        self.next_number = self.oldest_number = 0
        """The buffer has the steps with numbers from `oldest_number` to `next_number`."""
        self.oldest_in_store = 0
        """The store evicts only when it commits, so `steps` goes back to this older number."""
        self.next_key = self.lowest_key = first_key
        self.num_slices = 0
        """How many of the keys from `lowest_key` to `next_key` still have their slice."""
        self.next_public_id = 0
        self.episodes = SlotColumns(*_EPISODE_COLUMNS)
        self.steps = RingColumns("slot", "step", *["successor"] * window.is_across)
        self.slices = RingColumns("slot", "start")
        """A slice that is gone has the slot NONE."""
        self._places = GrowingColumns("number", "key")
        self._places.key[:] = NONE
        self._used_places = 0
        """How many of `_places` have been given to episodes."""
        self._waiting = GrowingColumns("lane", "number")
        """Across episodes, each lane's last steps, whose slices are not whole yet."""
        self._waiting.replace({name: x[:0] for name, x in self._waiting.columns.items()})

    # Adding.

    def begin(self, lanes: Ints, firsts: Ints, first_starts: Ints) -> Ints:
        """Make slots for new episodes, whose steps will begin at `firsts`."""
        slots, low = self.episodes.claim(len(lanes)), np.minimum(firsts, first_starts)
        values: dict[str, Any] = {"is_used": 1, "lane": lanes, "next_start": first_starts}
        values |= {"first": firsts, "stop": firsts, "stored_stop": firsts, "low": low, "limit": low}
        values |= dict.fromkeys(("last_number", "writer_id", "store_id", "final_row"), NONE)
        values["public_id"] = np.arange(self.next_public_id, self.next_public_id + len(lanes))
        for name, column in self.episodes.columns.items():
            column[slots] = values.get(name, 0)
        self.next_public_id += len(lanes)
        return slots

    def append(self, slots: Ints) -> None:
        """Add a step to the episode of each of `slots`, in turn. Call `evict` afterwards."""
        episodes, order = self.episodes, slots.argsort(kind="stable")
        by_episode, numbers = slots[order], self.next_number + order
        runs = run_starts(by_episode)
        touched, counts = by_episode[runs], run_lengths(runs, len(slots))
        steps = ranges(episodes.stop[touched], counts)
        self._make_room(touched, episodes.stop[touched] + counts)
        episodes.stop[touched] += counts
        episodes.last_number[touched] = numbers[runs + counts - 1]
        self._places.number[episodes.origin[by_episode] + steps] = numbers
        self.steps.reserve(self.oldest_in_store, self.next_number, len(slots))
        rows = numbers % self.steps.size
        self.steps.slot[rows], self.steps.step[rows] = by_episode, steps
        self.next_number += len(slots)
        is_across = self.window.is_across
        self._add_slices(*self._due_across(slots) if is_across else self._due_within(touched))

    def _due_within(self, touched: Ints) -> tuple[Ints, Ints]:
        """The slots and starts of some episodes' new slices, in the order of their last steps."""
        episodes, window = self.episodes, self.window
        first, stop = episodes.next_start[touched], episodes.stop[touched]
        last = stop - window.length + window.after * episodes.complete[touched]
        counts = np.maximum((last - first) // window.stride + 1, 0)
        episodes.next_start[touched] += counts * window.stride
        slots = touched.repeat(counts)
        starts = first.repeat(counts) + ranges(0 * counts, counts) * window.stride
        ends = np.minimum(starts + window.length, stop.repeat(counts)) - 1
        order = self.numbers(slots, ends).argsort(kind="stable")
        return slots[order], starts[order]

    def _due_across(self, added: Ints) -> tuple[Ints, Ints]:
        """As `_due_within`, for the slots of the newest steps. It links each lane's steps."""
        episodes, steps, reach = self.episodes, self.steps, self.window.length - 1
        lanes = np.append(self._waiting.lane, episodes.lane[added])
        numbers = np.append(self._waiting.number, self.next_number + np.arange(-len(added), 0))
        order = lanes.argsort(kind="stable")
        lanes, numbers = lanes[order], numbers[order]
        linked = np.flatnonzero((lanes[1:] == lanes[:-1]) & (numbers[:-1] >= self.oldest_number))
        steps.successor[numbers[linked] % steps.size] = numbers[linked + 1]
        is_whole = np.zeros(len(lanes), bool)
        is_whole[: len(lanes[reach:])] = lanes[reach:] == lanes[: len(lanes[reach:])]
        self._waiting.replace({"lane": lanes[~is_whole], "number": numbers[~is_whole]})
        due = np.flatnonzero(is_whole)
        due = due[numbers[due + reach].argsort()]
        # A slice whose first step was evicted before its last came is no slice.
        is_in_time = numbers[due + reach] - numbers[due] < self.capacity
        rows = numbers[due[is_in_time & (numbers[due] >= self.oldest_number)]] % steps.size
        slots, starts = steps.slot[rows], steps.step[rows]
        is_start = (starts - episodes.next_start[slots]) % self.window.stride == 0
        return slots[is_start], starts[is_start]

    def _add_slices(self, slots: Ints, starts: Ints) -> None:
        episodes, slices = self.episodes, self.slices
        keys = np.arange(self.next_key, self.next_key + len(slots))
        slices.reserve(self.lowest_key, self.next_key, len(slots))
        is_live, rows = starts >= episodes.low[slots], keys % slices.size
        slices.slot[rows], slices.start[rows] = np.where(is_live, slots, NONE), starts
        self._places.key[(episodes.origin[slots] + starts)[is_live]] = keys[is_live]
        self.next_key += len(slots)
        self.num_slices += int(np.count_nonzero(is_live))

    def has_room(self, slots: list[int]) -> bool:
        """Whether `append_one` can be called for each of these different `slots`."""
        episodes = self.episodes
        return (
            not self.window.is_across
            and self.next_number + len(slots) - self.oldest_in_store <= self.steps.size
            and self.next_key + len(slots) - self.lowest_key <= self.slices.size
            and all(episodes.stop.item(slot) < episodes.limit.item(slot) for slot in slots)
            # After a skipped reset row, an environment's latest slot is still its ended episode's.
            and not any(map(episodes.complete.item, slots))
        )

    def append_one(self, slot: int) -> None:
        """`append` and `evict` for one step of a running episode, at a tenth of their cost."""
        episodes, steps, slices, places = self.episodes, self.steps, self.slices, self._places
        step, origin = episodes.stop.item(slot), episodes.origin.item(slot)
        number, row = self.next_number, self.next_number % steps.size
        steps.slot[row], steps.step[row] = slot, step
        places.number[origin + step] = episodes.last_number[slot] = number
        episodes.stop[slot], self.next_number = step + 1, number + 1
        if (start := episodes.next_start.item(slot)) + self.window.length == step + 1:
            episodes.next_start[slot] = start + self.window.stride
            is_live, row = start >= episodes.low.item(slot), self.next_key % slices.size
            slices.slot[row], slices.start[row] = slot if is_live else NONE, start
            if is_live:
                places.key[origin + start] = self.next_key
                self.num_slices += 1
            self.next_key += 1
        if self.next_number - self.oldest_number > self.capacity:
            row = self.oldest_number % steps.size
            slot, step = steps.slot.item(row), steps.step.item(row)
            if not episodes.low.item(slot) == step < episodes.stop.item(slot):
                return self.evict()
            if (key := places.key.item(episodes.origin.item(slot) + step)) != NONE:
                slices.slot[key % slices.size] = NONE
                self.num_slices -= 1
            episodes.first[slot] = episodes.low[slot] = step + 1
            self.oldest_number += 1
        return self._skip_lost_keys()

    def _make_room(self, slots: Ints, stops: Ints) -> None:
        """Move the episodes that would outgrow their places to ranges of twice the size."""
        episodes, old = self.episodes, self._places.columns
        is_tight = stops > episodes.limit[slots]
        if not is_tight.any():
            return
        moved = slots[is_tight]
        held = np.minimum(episodes.stop, episodes.limit)
        grown = np.maximum(episodes.limit[moved] - episodes.low[moved], _FIRST_ROOM)
        limits = stops[is_tight] + grown * (1 - episodes.complete[moved])
        if self._used_places + (limits - episodes.low[moved]).sum() > self._places.size:
            # All episodes move to new places, and only those that are growing keep spare ones.
            wanted = held.copy()
            wanted[slots], wanted[moved] = episodes.limit[slots], limits
            moved = np.flatnonzero(episodes.is_used)
            limits, self._used_places = wanted[moved], 0
            size = int((limits - episodes.low[moved]).sum()) * 3 // 2 + 16 * _FIRST_ROOM
            self._places.replace({name: np.full(size, NONE) for name in old})
        low = episodes.low[moved]
        sizes, counts = limits - low, held[moved] - low
        origins = self._used_places + sizes.cumsum() - sizes - low
        source, target = ranges(episodes.origin[moved] + low, counts), ranges(origins + low, counts)
        for name, column in self._places.columns.items():
            column[target] = old[name][source]
        episodes.origin[moved], episodes.limit[moved] = origins, limits
        self._used_places += int(sizes.sum())

    # Removing.

    def evict(self) -> None:
        """Drop the oldest steps beyond the capacity, and the slices that begin with them."""
        if self.next_number - self.oldest_number > self.capacity:
            oldest = self.next_number - int(self.capacity)
            slots, stops = self.stops_among(self.oldest_number, oldest)
            self._drop_before(slots, np.minimum(stops, self.episodes.stop[slots]))
            self.oldest_number = oldest
        self._skip_lost_keys()

    def stops_among(self, begin: int, end: int) -> tuple[Ints, Ints]:
        """The episodes of the numbers from `begin` to `end`, and the step after each one's last."""
        rows = np.arange(end - 1, begin - 1, -1) % self.steps.size
        slots, last = np.unique(self.steps.slot[rows], return_index=True)
        return slots, self.steps.step[rows[last]] + 1

    def _drop_before(self, slots: Ints, firsts: Ints) -> None:
        episodes = self.episodes
        is_later = firsts > episodes.first[slots]
        slots, firsts = slots[is_later], firsts[is_later]
        low = episodes.low[slots]
        keys = self._places.key[ranges(episodes.origin[slots] + low, firsts - low)]
        self._drop_slices(keys[keys != NONE])
        episodes.first[slots] = episodes.low[slots] = firsts

    def _drop_slices(self, keys: Ints) -> None:
        self.slices.slot[keys % self.slices.size] = NONE
        self.num_slices -= len(keys)

    def _skip_lost_keys(self) -> None:
        slots, size = self.slices.slot, self.slices.size
        for _ in range(4):  # Most often only one or two are lost.
            if self.lowest_key == self.next_key or slots.item(self.lowest_key % size) != NONE:
                return
            self.lowest_key += 1
        width = 256
        while self.lowest_key < self.next_key:
            keys = np.arange(self.lowest_key, min(self.lowest_key + width, self.next_key))
            if len(live := keys[self.has(keys)]):
                self.lowest_key = int(live[0])
                return
            self.lowest_key, width = self.lowest_key + len(keys), 4 * width

    def shrink(self, slots: Ints, firsts: Ints, stops: Ints) -> None:
        """Leave some episodes only the steps from `firsts` to `stops`, after an outside edit."""
        episodes, window = self.episodes, self.window
        is_shorter = np.zeros(episodes.size, bool)
        is_shorter[slots] = stops < episodes.stop[slots]
        self._drop_before(slots, firsts)
        episodes.stop[slots] = np.maximum(stops, episodes.first[slots])
        keys = self.live_keys()
        slots, starts = self.locate(keys)
        if window.is_across:
            is_lost, numbers = np.zeros(len(keys), bool), self.numbers(slots, starts)
            for _ in range(window.length):
                is_lost |= self._are_lost(numbers)
                numbers = self.steps.successor[numbers % self.steps.size]
            # The steps that wait before a lost one would begin slices that run through it.
            lanes, numbers = self._waiting.lane, self._waiting.number
            is_gap, latest = self._are_lost(numbers), np.full(lanes.max(initial=0) + 1, NONE)
            np.maximum.at(latest, lanes[is_gap], numbers[is_gap])
            stays = numbers > latest[lanes]
            self._waiting.replace({"lane": lanes[stays], "number": numbers[stays]})
        else:
            is_lost = is_shorter[slots] & (starts + window.length > episodes.stop[slots])
        self._places.key[(episodes.origin[slots] + starts)[is_lost]] = NONE
        self._drop_slices(keys[is_lost])
        self._skip_lost_keys()

    def _are_lost(self, numbers: Ints) -> Bools:
        rows, episodes = numbers % self.steps.size, self.episodes
        slots, steps = self.steps.slot[rows], self.steps.step[rows]
        is_outside = (steps < episodes.first[slots]) | (steps >= episodes.stop[slots])
        return np.asarray(is_outside | (numbers < self.oldest_number))

    def forget(self, slots: Ints) -> None:
        """Free the slots of episodes of which neither the buffer nor the store has a step."""
        self.episodes.is_used[slots] = 0
        self.episodes.release(slots)

    # Reading.

    def has(self, keys: Ints) -> Bools:
        """Which of `keys`, each below `next_key`, still have their slice."""
        is_recent = keys >= self.lowest_key
        if self.num_slices == self.next_key - self.lowest_key:
            return is_recent
        is_live: Bools = self.slices.slot[keys % self.slices.size] != NONE
        return is_recent & is_live

    def live_keys(self) -> Ints:
        keys = np.arange(self.lowest_key, self.next_key)
        return keys[self.has(keys)]

    def random_keys(self, generator: np.random.Generator, size: int) -> Ints:
        """Keys of slices, all equally likely."""
        span = self.next_key - self.lowest_key
        if 8 * self.num_slices < span:
            return generator.choice(self.live_keys(), size)
        keys = (generator.random(size) * span).astype(np.int64)
        keys += self.lowest_key
        if self.num_slices < span and len(lost := np.flatnonzero(~self.has(keys))):
            keys[lost] = self.random_keys(generator, len(lost))
        return keys

    def locate(self, keys: Ints) -> tuple[Ints, Ints]:
        """The slot and start of each slice."""
        rows = keys % self.slices.size
        return self.slices.slot.take(rows), self.slices.start.take(rows)

    def keys_ahead(self, keys: Ints, steps: Ints) -> Ints:
        """The keys of the slices that start `steps` later in the same episodes, or NONE."""
        (slots, starts), episodes = self.locate(keys), self.episodes
        is_inside = (steps >= episodes.low[slots] - starts) & (
            steps < episodes.stop[slots] - starts
        )
        places = episodes.origin[slots] + starts + steps * is_inside
        return np.where(is_inside, self._places.key[places], NONE)

    def numbers(self, slots: Ints, steps: Ints) -> Ints:
        """The number of each (slot, step). It is arbitrary for a step that the buffer lacks."""
        return self._places.number.take(self.episodes.origin.take(slots) + steps, mode="clip")

    def step_numbers(self, keys: Ints) -> Ints:
        """`[B, length]`: the number of each step of some slices, or NONE in padding."""
        slots, starts = self.locate(keys)
        if self.window.is_across:
            numbers = [self.numbers(slots, starts)]
            for _ in range(self.window.length - 1):
                numbers.append(self.steps.successor.take(numbers[-1] % self.steps.size))
            return np.stack(numbers, axis=1)
        slots, steps = slots[:, None], starts[:, None] + np.arange(self.window.length)
        is_step = (steps >= self.episodes.first[slots]) & (steps < self.episodes.stop[slots])
        return np.where(is_step, self.numbers(slots, steps), NONE)

    def draw(self, keys: Ints) -> Draw:
        """The addresses of some slices, with slots instead of episode ids."""
        (slots, starts), episodes, chain = self.locate(keys), self.episodes, None
        if self.window.is_across:
            rows = self.step_numbers(keys) % self.steps.size
            each, steps = self.steps.slot[rows], self.steps.step[rows]
            chain = np.stack([each, steps, episodes.first[each], episodes.stop[each]], axis=2)
        firsts, stops = episodes.first.take(slots), episodes.stop.take(slots)
        return Draw(slots, starts, firsts, stops, chain=chain)

    # Checkpoints.

    def save(self) -> dict[str, Any]:
        """Integers, and dicts of the index's own arrays."""
        tables = {name: x.columns for name, x in vars(self).items() if hasattr(x, "columns")}
        return {"tables": tables} | {name: getattr(self, name) for name in _COUNTERS}

    def load(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in _COUNTERS})
        for name, columns in saved["tables"].items():
            getattr(self, name).replace(columns)
        self.episodes.free = np.flatnonzero(self.episodes.is_used == 0).tolist()
