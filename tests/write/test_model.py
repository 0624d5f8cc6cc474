"""Two handles do anything in any order, and the store always equals a list of episodes."""

import math
import tempfile
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import trajstore
from tests.episodes import assert_same, code, columns
from trajstore._columns.schema import flatten
from trajstore._format import state
from trajstore._write import compaction
from trajstore.torch import SliceDataset

HANDLES = st.integers(0, 1)
PICKS = st.integers(0, 99)
NAMES = st.sampled_from(["reward", "extra", "action", "note", "obs/image", "wrist", "force"])
LABELS = st.sampled_from("ab")
TICKS, MAX_AGE = 10, 15  # Nanoseconds between steps, and for which a sample is read.
NO_VALUES = -1  # The tag of an episode from before a column was gained.


@cache
def samples(tag, after, until):
    """The samples of the signal between two times. Some steps get two, and some none."""
    times = [x for x in range(max(after + 1, 0), until + 1) if x % 7 == 0]
    times = np.array([x for x in times if not x or (x // 30 + tag) % 3], np.int64)
    return trajstore.Signal(times, code(tag, times) + 1)


def may_be_absent(origin):
    return str(origin).startswith(("wrist", "force"))


def values(origin, tag, steps):
    """A column's `origin` is its first name or, if it was added, a number. 0 may mean absent."""
    steps = np.array(steps, np.int64)
    if isinstance(origin, int):
        return code(tag, steps) + origin * 10**9
    if origin == "time":
        return steps * TICKS
    if origin == "force":
        fresh = (samples(tag, time - MAX_AGE - 1, time).values for time in steps * TICKS)
        return np.array([some[-1] if len(some) else 0 for some in fresh])
    if origin.startswith("wrist"):
        is_present = (tag != NO_VALUES) & ((steps == 0) | ((steps + tag) % 3 > 0))
        return np.where(is_present, code(tag, steps) + 1, 0)
    return flatten(columns(tag, steps))[origin]


def has_final(origin):
    return (
        origin % 2 == 1 if isinstance(origin, int) else origin not in ("action", "reward", "note")
    )


def as_given(origin, rows):
    return [x or None for x in rows.tolist()] if may_be_absent(origin) else rows


def rows_of(origins, tag, steps, only_finals=False):
    wanted = {name: x for name, x in origins.items() if has_final(x) or not only_finals}
    rows = {name: as_given(x, values(x, tag, steps)) for name, x in wanted.items() if x != "force"}
    for name in (name for name, x in wanted.items() if x == "force" and not only_finals):
        # A sample for the final value comes with the last step, before the step that owns it.
        since = [step * TICKS if step else -1 for step in steps]
        rows[name] = [samples(tag, *x) for x in zip(since, (steps + 1) * TICKS, strict=True)]
    return rows


def episode_of(origins, tag, start, stop, corrected={}):  # noqa: B006
    steps, final = {}, {}
    for name, origin in origins.items():
        rows = values(origin, corrected.get(origin, tag), range(start, stop + 1))
        if origin == "force":
            steps[name] = samples(corrected.get(origin, tag), -1, stop * TICKS)
            continue
        rows = as_given(origin, rows)
        steps[name] = rows[:-1]
        final |= {name: rows[-1]} if has_final(origin) else {}
    return trajstore.Episode(steps, final, {"tag": tag})


def computed(origins, stored):
    return episode_of(origins, stored.attrs["tag"], stored.start, stored.start + stored.length)


@dataclass(eq=False)
class Model:
    tag: int
    start: int = 0
    stop: int = 0
    complete: bool = False
    is_evicted: bool = False
    beginning: int = 0
    attrs: dict = field(default_factory=dict)
    corrected: dict = field(default_factory=dict)
    """By origin, the tag whose values `set_values` has given the column."""
    id: int | None = None
    may_be_gone: bool = False
    """For the episodes of a snapshot."""

    @property
    def is_cut(self):
        return self.start > self.beginning

    def rows(self, origin, stop=None):
        tag = self.corrected.get(origin, self.tag)
        return values(origin, tag, range(self.start, stop or self.stop))


@dataclass
class Version:
    episodes: list
    origins: dict
    metadata: dict
    revision: int

    def check(self, view):
        assert (view.metadata, len(view)) == (self.metadata, len(self.episodes))
        for stored, one in zip(view, self.episodes, strict=True):
            assert (stored.id, stored.attrs) == (one.id, {"tag": one.tag} | one.attrs)
            extent = stored.start, stored.start + stored.length, stored.complete
            assert extent == (one.start, one.stop, one.complete)
            with suppress(*[trajstore.MissingEpisodeError] * one.may_be_gone):
                self.check_values(stored, one)

    def check_values(self, stored, one):
        rows = {name: one.rows(origin, one.stop + 1) for name, origin in self.origins.items()}
        assert_same(flatten(stored.read()), {name: some[:-1] for name, some in rows.items()})
        finals = {name: rows[name][-1] for name, x in self.origins.items() if has_final(x)}
        for name, origin in self.origins.items():
            if may_be_absent(origin):
                assert_same(stored.present(name), rows[name][:-1] != 0)
                finals[name] = finals[name] or None
            if origin == "force":
                signal, span = stored.signal(name), (one.start * TICKS, (one.stop - 1) * TICKS)
                inside = (span[0] < signal.times) & (signal.times <= span[1])
                expected = samples(one.corrected.get(origin, one.tag), *span)
                assert_same(signal.values[inside], expected.values)
        assert_same(flatten(stored.final), finals)

    def check_totals(self, view):
        origin = self.origins.get("reward")
        if self.episodes and origin not in (None, "note", "obs/image"):
            rewards = [x.rows(origin) for x in self.episodes]
            assert view.episodes().total_reward.tolist() == [rows.sum() for rows in rewards]


class StoreMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.episodes, self.tags, self.capacity = [], 0, None
        names = [*flatten(columns(0, [])), "time", "wrist", "force"]
        self.origins, self.metadata = {name: name for name in names}, {}
        trajstore.open(self.folder.name, "a", optional="wrist", signals={"force": MAX_AGE / 1e9})
        self.snapshots, self.tagged, self.remembered = [], {}, None
        self.highest_id, self.added, self.revision = -1, 0, 0
        self.stores, self.writers, self.running = [None] * 2, [None] * 2, [None] * 2
        for handle in (0, 1):
            self.reopen(handle)
        self.dataset = SliceDataset(trajstore.open(self.folder.name), 2, next="obs/state")

    def teardown(self):
        for store in self.stores:
            store.close()
        self.folder.cleanup()

    @property
    def version(self):
        return Version(
            deepcopy(self.episodes), dict(self.origins), dict(self.metadata), self.revision
        )

    def begin(self, **fields):
        self.tags += 1
        self.episodes.append(Model(self.tags, **fields))
        return self.episodes[-1]

    def evict(self):
        """The rule for a crowded store has its own tests. Here it must only keep last steps."""
        partial = [x.stop - x.start for x in self.episodes if x.is_cut or x in self.running]
        total = sum(one.stop - one.start for one in self.episodes)
        if len(partial) > 1 and min(total, 4 * sum(partial)) > (self.capacity or math.inf):
            return self.adopt_evictions()
        while self.capacity and sum(one.stop - one.start for one in self.episodes) > self.capacity:
            ended = [one for one in self.episodes if one not in self.running]
            if ended and ended[0].is_cut and ended[0].stop - ended[0].start > 1:
                ended[0].start += 1
            elif ended and len(self.episodes) > 1:
                self.episodes.remove(ended[0])
            else:
                max(self.episodes, key=lambda one: one.stop - one.start).start += 1

        return None

    def adopt_evictions(self):
        store = trajstore.open(self.folder.name)
        starts = {stored.attrs["tag"]: stored.start for stored in store}
        assert store.num_steps == self.capacity
        for one in self.episodes:
            one.is_evicted = one.tag not in starts
        self.episodes = [one for one in self.episodes if one.tag in starts]
        for one in self.episodes:
            assert starts[one.tag] >= one.start
            one.start = starts[one.tag]

    @initialize(lengths=st.sampled_from([[5, 3], [8, 1, 4], []]))
    def fill(self, lengths):
        """Most rules need an episode, and a run may never come to append one."""
        for length in lengths:
            self.append(0, length)

    @rule(handle=HANDLES, length=st.integers(1, 8))
    def append(self, handle, length):
        tag = self.begin(stop=length, complete=True).tag
        self.stores[handle].append(episode_of(self.origins, tag, 0, length))
        self.evict()

    @rule(handle=HANDLES, length=st.integers(1, 12), done=st.booleans())
    def stream(self, handle, length, done):
        one = self.running[handle] or self.begin()
        if one.is_evicted:  # It goes on under a new id.
            one.start, one.is_evicted, one.id, one.attrs = one.stop, False, None, {}
            self.episodes.append(one)
        writer, steps = self.writers[handle], np.arange(one.stop, one.stop + length)
        if not one.stop:
            writer.reset(attrs={"tag": one.tag})
        following = rows_of(self.origins, one.tag, steps + 1, only_finals=True)
        ends = (steps == steps[-1]) & done
        writer.extend(rows_of(self.origins, one.tag, steps), done=ends, next=following)
        writer.flush()
        one.stop, one.complete = one.stop + length, done
        self.running[handle] = None if done else one
        self.evict()

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, pick=PICKS)
    def delete(self, handle, pick):
        store, position = self.stores[handle].refresh(), pick % len(self.episodes)
        store.delete([store.episode_ids[position]])
        del self.episodes[position]

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, pick=PICKS, key=LABELS, value=st.none() | PICKS)
    def set_attrs(self, handle, pick, key, value):
        one = self.episodes[pick % len(self.episodes)]
        if value is None:
            self.stores[handle].set_attrs({one.id: {}}, drop=key)
            one.attrs.pop(key, None)
        else:
            self.stores[handle].set_attrs({one.id: {key: value}})
            one.attrs[key] = value

    @rule(handle=HANDLES, key=LABELS, value=PICKS)
    def set_metadata(self, handle, key, value):
        self.stores[handle].set_metadata({key: value})
        self.metadata[key] = value

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, pick=PICKS, head=PICKS, tail=PICKS)
    def trim(self, handle, pick, head, tail):
        one = self.episodes[pick % len(self.episodes)]
        start = one.start + head % (one.stop - one.start)
        stop = one.stop - tail % (one.stop - start)
        if one in self.running and (start, stop) != (one.start, one.stop):
            self.after_recording(lambda: self.stores[handle].trim({one.id: (start, stop)}))
        else:
            self.stores[handle].trim({one.id: (start, stop)})
        one.beginning = start if start > one.start else one.beginning
        one.start, one.stop = start, stop

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, pick=PICKS, names=st.sets(NAMES | st.just("obs/state"), min_size=1))
    def set_values(self, handle, pick, names):
        one = self.episodes[pick % len(self.episodes)]
        origins = {name: self.origins[name] for name in names if name in self.origins}
        if not origins:
            return
        self.tags += 1
        new = {one.id: episode_of(origins, self.tags, one.start, one.stop)}
        if one in self.running:
            self.after_recording(lambda: self.stores[handle].set_values(new))
        else:
            self.stores[handle].set_values(new)
        one.corrected |= dict.fromkeys(origins.values(), self.tags)
        self.revision = self.tags

    def after_recording(self, edit):
        """It is refused while a writer has a running episode. They then begin anew."""
        if any(one and not one.is_evicted for one in self.running):
            with pytest.raises(RuntimeError):
                edit()
        for handle in (0, 1):
            self.writers[handle].close()
            self.writers[handle], self.running[handle] = self.stores[handle].writer(), None
        edit()

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, name=NAMES)
    def add_columns(self, handle, name):
        self.added += 1
        compute, replaces = partial(computed, {name: self.added}), name in self.origins
        optional = [name] * (self.origins.get(name) == "force")
        add = partial(self.stores[handle].add_columns, replace=replaces, optional=optional)
        self.after_recording(partial(add, compute))
        self.origins[name] = self.added

    @precondition(lambda self: self.episodes and not any(self.running))
    @rule(handle=HANDLES, name=NAMES, length=st.integers(1, 8))
    def gain_a_column(self, handle, name, length):
        if name not in self.origins:
            self.added += 1
            self.origins[name] = origin = f"wrist {self.added}"
            for one in self.episodes:
                one.corrected[origin] = NO_VALUES
            trajstore.open(self.folder.name, "a", optional=name)
            self.append(handle, length)
            for each in (0, 1):
                self.reopen(each)

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, name=NAMES)
    def drop_columns(self, handle, name):
        if name in self.origins:
            self.after_recording(lambda: self.stores[handle].drop_columns(name))
            del self.origins[name]

    @precondition(lambda self: self.episodes)
    @rule(handle=HANDLES, name=NAMES, other=NAMES)
    def swap_names(self, handle, name, other):
        names = {old: new for old, new in ((name, other), (other, name)) if old in self.origins}
        if names and name != other:
            self.after_recording(lambda: self.stores[handle].rename_columns(names))
            self.origins = {names.get(old, old): origin for old, origin in self.origins.items()}

    @precondition(lambda self: self.highest_id >= 0)
    @rule(handle=HANDLES, name=LABELS)
    def tag_or_untag(self, handle, name):
        if name in self.tagged:
            self.tagged.pop(name).check(trajstore.open(self.folder.name, at=name))
            self.stores[handle].untag(name)
            self.end_grace()
        else:
            self.stores[handle].tag(name)
            self.tagged[name] = self.version

    @precondition(lambda self: self.tagged)
    @rule(handle=HANDLES, pick=PICKS)
    def restore_a_tag(self, handle, pick):
        self.restore(handle, *list(self.tagged.items())[pick % len(self.tagged)])

    @precondition(lambda self: self.highest_id >= 0)
    @rule(handle=HANDLES)
    def remember_or_restore_a_commit(self, handle):
        remembered, self.remembered = self.remembered, None
        if remembered is None:
            self.remembered = self.stores[handle].history().number.max(), self.version
            return
        try:
            self.restore(handle, *remembered)
        except ValueError as error:
            assert "no longer has the files" in str(error)  # noqa: PT017

    def restore(self, handle, at, version):
        if sum(one.stop - one.start for one in version.episodes) <= (self.capacity or math.inf):
            self.after_recording(lambda: self.stores[handle].restore(at))
            fields = vars(deepcopy(version)).values()
            self.episodes, self.origins, self.metadata, self.revision = fields

    @rule(fresh=st.booleans())
    def take_snapshot(self, fresh):
        """A fresh handle never sees the states in between; one that writes sees many of them."""
        store = trajstore.open(self.folder.name) if fresh else self.stores[0].refresh()
        self.snapshots = [*self.snapshots[-2:], (store.drop(), self.version)]

    @precondition(lambda self: self.snapshots)
    @rule()
    def read_snapshots(self):
        for view, version in self.snapshots:
            version.check(view)

    def end_grace(self):
        by_id = {one.id: one for one in self.episodes}
        for _, version in self.snapshots:
            has_columns = set(version.origins.values()) <= set(self.origins.values())
            has_columns &= version.revision == self.revision
            for held in version.episodes:
                now = by_id.get(held.id)
                has_steps = now and now.start <= held.start and held.stop <= now.stop
                held.may_be_gone |= not (has_columns and has_steps)

    @rule(capacity=st.sampled_from([8, 20, 500]))
    def set_capacity(self, capacity):
        trajstore.open(self.folder.name, "a").set_capacity(capacity)
        self.capacity = capacity
        self.evict()

    @rule(handle=HANDLES)
    def compact(self, handle):
        self.stores[handle].compact()

    @rule(handle=HANDLES)
    def vacuum(self, handle):
        self.stores[handle].vacuum()
        self.end_grace()
        assert self.stores[handle].verify() == []
        for name, version in self.tagged.items():
            version.check(trajstore.open(self.folder.name, at=name))

    @rule(handle=HANDLES)
    def reopen(self, handle):
        if self.stores[handle] is not None:
            self.stores[handle].close()
        self.stores[handle] = trajstore.open(self.folder.name, "a")
        self.writers[handle], self.running[handle] = self.stores[handle].writer(), None

    @invariant()
    def equals_the_model(self):
        store = trajstore.open(self.folder.name)
        for one, episode_id in zip(self.episodes, store.episode_ids.tolist(), strict=True):
            if one.id is None:
                assert episode_id > self.highest_id
                one.id = self.highest_id = episode_id
        if self.capacity:  # Such a store prunes its log, which may end the grace period early.
            self.end_grace()
        self.version.check(store)
        self.version.check_totals(store)
        assert set(store.tags) == set(self.tagged)
        following = [row[0] for x in self.episodes for row in x.rows("obs/state", x.stop + 1)[2:]]
        assert len(self.dataset.refresh()) == len(following)
        if following:
            batch = self.dataset.__getitems__(range(len(following))).batch
            assert batch["next"]["obs"]["state"][:, 1, 0].tolist() == following
            for name, origin in self.origins.items():
                rows = [x.rows(origin)[:-1] for x in self.episodes]
                firsts = [row[0] for row in flatten(batch)[name]]
                assert np.array_equal(firsts, [row for some in rows for row in some])


@pytest.fixture(autouse=True)
def _busy_upkeep(monkeypatch, no_sync):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 3)
    monkeypatch.setattr(compaction, "FAN_IN", 3)


TestStoreMachine = StoreMachine.TestCase
TestStoreMachine.settings = settings(max_examples=25, stateful_step_count=30)
