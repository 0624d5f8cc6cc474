"""Every batch of a `ReplayBuffer` equals what a plain list of steps gives.

Two buffers get the same calls. One is left in peace, and the other is flushed, compacted, saved and
killed at random. They must give the same batches all the same.
"""

import io
import multiprocessing
import os
import signal
import tempfile
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import trajstore
from trajstore._columns.schema import flatten
from trajstore._train import replay
from trajstore.numpy import ReplayBuffer

pytestmark = [
    pytest.mark.usefixtures("no_sync"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.fixture(autouse=True)
def _few_commits(monkeypatch):
    """At these small capacities every step would be committed, and none would wait in memory."""
    monkeypatch.setattr(replay, "_COMMITS_AT_CAPACITY", 1)


SEEDS = st.integers(0, 999)
DISCOUNT, ALPHA, BETA = 0.5, 0.7, 0.4
FATES = ["goes on", "terminates", "times out", "jumps", "is skipped"]


@dataclass
class Step:
    env: int
    episode: int
    time: int
    observation: int
    terminated: bool
    done: bool

    @property
    def reward(self):
        return self.observation % 7 + 1.0


@dataclass
class StepList:
    """The reference. A step is known by its position in `steps`, and a slice is *named* by
    the position of its first step and its `_start`.
    """

    capacity: int
    length: int
    n: int | None
    offsets: list[int] | None
    across: bool
    pad: tuple[int, int]
    stride: int
    steps: list[Step] = field(default_factory=list)

    @property
    def held(self):
        return range(max(len(self.steps) - self.capacity, 0), len(self.steps))

    def sharing(self, name, position):
        """The held steps with the same `env` or `episode` as the one at `position`."""
        value = getattr(self.steps[position], name)
        return [x for x in self.held if getattr(self.steps[x], name) == value]

    def slices(self):
        """By name, the steps of each slice: a position, and how far outside it the padding is."""
        found, (before, after) = {}, self.pad
        for first in self.held:
            step = self.steps[first]
            chain = [(x, 0) for x in self.sharing("env" if self.across else "episode", first)]
            chain, last = chain[chain.index((first, 0)) :], chain[-1][0]
            chain += [(last, 1 + k) for k in range(after * self.steps[last].done)]
            for padding in range(1 + before * (step.time == 0)):
                steps = ([(first, k) for k in range(-padding, 0)] + chain)[: self.length]
                start = step.time - padding
                if len(steps) == self.length and (start + before) % self.stride == 0:
                    found[first, start] = steps
        return found

    def leaves(self, steps):
        """One row of a batch."""
        rows = [self.leaves_of_step(*step) for step in steps]
        row = {name: [x[name] for x in rows] for name in rows[0]}
        row["_length"] = row["_length"][0]
        if self.offsets:
            first, outside = steps[0]
            episode = [self.steps[x].observation for x in self.sharing("episode", first)]
            start, end = self.steps[first].observation + outside, episode[-1] + 1
            wanted, hop = start + np.array(self.offsets), min(self.n or 1, end - start)
            row["observation"] = wanted.clip(episode[0], end)
            row["next/observation"] = (wanted + hop).clip(episode[0], end)
            row["_masks/observation"] = row["observation"] == wanted
        return row

    def leaves_of_step(self, position, outside):
        step, episode = self.steps[position], self.sharing("episode", position)
        oldest, newest = self.steps[episode[0]], self.steps[episode[-1]]
        now, end = step.observation + outside, newest.observation + 1
        leaves = {
            "position": position,
            "observation": min(max(now, oldest.observation), end),
            "next/observation": min(max(now + (self.n or 1), oldest.observation), end),
            "action": [step.observation, -step.observation],
            "reward": step.reward,
            "terminated": step.terminated,
            "_length": newest.time + 1,
            "_mask": not outside,
        }
        if self.n:
            future = [self.steps[x] for x in episode if x >= position][: self.n]
            total = sum(x.reward * DISCOUNT**k for k, x in enumerate(future))
            discount = 0 if future[-1].terminated else DISCOUNT ** len(future)
            leaves["_return"], leaves["_discount"] = (0, 0) if outside else (total, discount)
        if self.across:
            leaves["_is_first"] = step is oldest
        return leaves


class BufferMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.buffers = tempfile.TemporaryDirectory(), []

    @initialize(
        envs=st.integers(1, 3),
        capacity=st.sampled_from([7, 20, 48]),
        length=st.sampled_from([1, 1, 2, 4]),
        n=st.sampled_from([None, 1, 3]),
        reach=st.sampled_from([None, [-3, -1, 0], [0, 4], "across"]),
        is_prioritized=st.booleans(),
        seed=SEEDS,
    )
    def begin(self, envs, capacity, length, n, reach, is_prioritized, seed):
        rng, across = np.random.default_rng(seed), reach == "across"
        pad = (0, 0) if across or seed % 2 else tuple(rng.integers(length, size=2).tolist())
        stride = int(rng.choice([1, 1, 1, 2]))
        self.model = StepList(capacity, length, n, None if across else reach, across, pad, stride)
        # Without a cache, committed steps are read from the store, and only the others from memory.
        self.cache_bytes = int(rng.choice([0, 0, 1 << 20]))
        self.flush_seconds = [None, None, 0.002][rng.integers(3)]
        self.options = {
            "length": length,
            "next": ["observation"],
            "offsets": self.model.offsets and {"observation": reach},
            "n_step": n and trajstore.NStep(n, DISCOUNT),
            "priorities": trajstore.Priorities(ALPHA, BETA) if is_prioritized else None,
            "across_episodes": across,
            "num_envs": envs,
            "pad": pad,
            "stride": stride,
            "autoreset": str(rng.choice(["disabled", "next_step"])),
        }
        self.envs, self.episodes = envs, 0
        self.running = [self.new_episode() for _ in range(envs)]
        self.keys, self.priorities, self.highest = {}, {}, 1.0
        self.finals = {}
        """For each environment whose next row is a reset and no step, that row's observation."""
        store = trajstore.open(f"{self.folder.name}/calm", "x", capacity=capacity)
        self.buffers = [ReplayBuffer(store, flush_seconds=None, **self.options), self.open()]
        self.saved, self.calls_since, self.kills = None, [], 0

    def teardown(self):
        for buffer in self.buffers:
            buffer.close()
        self.folder.cleanup()

    def open(self):
        options = {"capacity": self.model.capacity, "cache_bytes": self.cache_bytes}
        self.store = trajstore.open(f"{self.folder.name}/troubled", "a", **options)
        return ReplayBuffer(self.store, flush_seconds=self.flush_seconds, **self.options)

    def new_episode(self):
        """Its number, and the time of its next step."""
        self.episodes += 1
        return self.episodes, 0

    def call(self, function):
        """Call it with both buffers, and remember it for the next resume."""
        calm, troubled = map(function, self.buffers)
        np.testing.assert_equal(troubled, calm)
        self.calls_since.append((function, calm))
        return calm

    def act(self, env, fate):
        """One row of one environment: its observation, position, `terminated`, done and valid."""
        if env in self.finals:
            return self.finals.pop(env), -1, False, False, True
        if fate == "is skipped":
            return -1, -1, True, True, False
        if fate == "jumps":  # The environment was reset, and the buffer was not told.
            self.running[env] = self.new_episode()
        episode, time = self.running[env]
        done = fate in ("terminates", "times out")
        step = Step(env, episode, time, 1000 * episode + time, fate == "terminates", done)
        self.model.steps.append(step)
        if done and self.options["autoreset"] == "next_step":
            self.finals[env] = step.observation + 1
        self.running[env] = self.new_episode() if done else (episode, time + 1)
        return step.observation, len(self.model.steps) - 1, step.terminated, done, True

    def check(self, batch):
        """Compare a batch with the list, and return the names of its slices."""
        leaves, slices = flatten(batch), self.model.slices()
        names = list(zip(leaves["position"][:, 0].tolist(), leaves["_start"].tolist(), strict=True))
        assert set(names) <= set(slices)
        for name, row in {name: row for row, name in enumerate(names)}.items():
            for leaf, expected in self.model.leaves(slices[name]).items():
                assert np.array_equal(leaves[leaf][row], expected), (leaf, name)
        for name, key in zip(names, leaves["_key"].tolist(), strict=True):
            assert self.keys.setdefault(name, key) == key
        assert len(set(self.keys.values())) == len(self.keys)
        by_age = sorted(self.keys.keys() & slices, key=lambda name: slices[name][-1])
        assert by_age == sorted(by_age, key=self.keys.get)
        return names

    @rule(count=st.sampled_from([1, 2, 5, 12]), as_block=st.booleans(), seed=SEEDS)
    def add(self, count, as_block, seed):
        rng = np.random.default_rng(seed)
        odds = [0.6, 0.1, 0.1, 0.1, 0.1] if seed % 2 else [0.9, 0.05, 0.05, 0, 0]
        fates = rng.choice(FATES, (count, self.envs), p=odds)
        rows = np.array([[self.act(env, fate) for env, fate in enumerate(x)] for x in fates])

        def arguments(rows):
            observation, position, terminated, done, valid = np.moveaxis(rows, -1, 0).copy()
            step = {
                "observation": observation,
                "position": position,
                "action": np.stack([observation, -observation], -1).astype(np.float32),
                "reward": observation % 7 + 1.0,
                "terminated": terminated > 0,
            }
            options = {"done": done > 0, "next": {"observation": observation + 1}}
            return step, options | {"valid": None if valid.all() else valid > 0}

        for step, options in map(arguments, [rows] if as_block else rows):
            if as_block:
                self.call(lambda x, s=step, o=options: x.extend(s, time_axis=0, **o))
            else:
                self.call(lambda x, s=step, o=options: x.add(s, **o))
                if seed % 3:  # A buffer that is asked after every row takes its steps in singly.
                    len(self.buffers[0])
        self.priorities = {x: self.priorities.get(x, self.highest) for x in self.model.slices()}

    @rule(seed=SEEDS)
    def reset(self, seed):
        where = np.random.default_rng(seed).random(self.envs) < 0.6
        self.call(lambda buffer: buffer.reset(where))
        for env in np.flatnonzero(where):
            self.finals.pop(env, None)
            self.running[env] = self.new_episode()

    @precondition(lambda self: any(self.priorities.values()))
    @rule(size=st.sampled_from([1, 1000]))
    def sample(self, size):
        batch = self.call(lambda buffer: buffer.sample(size))
        names = self.check(batch)
        if self.options["priorities"]:
            priorities = np.array([self.priorities[x] for x in names])
            assert (priorities > 0).all()
            weights = (priorities.min() / priorities) ** (ALPHA * BETA)
            np.testing.assert_allclose(batch["_weight"], weights, rtol=1e-5)
        elif size == 1000:
            assert set(names) == set(self.priorities)

    @precondition(lambda self: self.keys and self.options["priorities"])
    @rule(seed=SEEDS)
    def update(self, seed):
        rng = np.random.default_rng(seed)
        names = [x for x in self.keys if rng.random() < 0.4] or list(self.keys)
        # Evicted slices are updated too. That must not raise the highest priority so far.
        live = [x in self.priorities for x in names]
        values = np.where(live, rng.choice([0, 0.25, 1, 2, 5], len(names)), 9)
        keys = np.array([self.keys[x] for x in names])
        self.call(lambda buffer: buffer.update(keys, values))
        self.priorities |= {
            x: y for x, y in zip(names, values, strict=True) if x in self.priorities
        }
        self.highest = max([self.highest, *values[live]])

    @precondition(lambda self: self.keys)
    @rule()
    def read(self):
        live = [x for x in self.keys if x in self.priorities]
        if live:
            keys = [self.keys[x] for x in live]
            assert self.check(self.call(lambda buffer: buffer.read(keys))) == live
            episode_of = {x: self.model.steps[x[0]].episode for x in self.priorities}
            last_of = {episode_of[x]: x for x in sorted(self.priorities)}
            last = [last_of[episode_of[x]] for x in live]
            ahead = [b[1] - a[1] for a, b in zip(live, last, strict=True)]
            assert self.check(self.call(lambda buffer: buffer.read(keys, ahead=ahead))) == last
            with pytest.raises(trajstore.OutOfRangeError, match="no slice starts"):
                self.buffers[1].read(keys[:1], ahead=ahead[0] + 1)
        for key in [10**9, *[self.keys[x] for x in self.keys if x not in self.priorities][-1:]]:
            with pytest.raises(trajstore.OutOfRangeError, match="key"):
                self.buffers[1].read([key])

    @rule(compacts=st.booleans(), seed=SEEDS)
    def add_and_flush(self, compacts, seed):
        self.add(3, as_block=False, seed=seed)
        self.buffers[1].flush()
        if compacts:
            self.store.compact()
        stored = [x for episode in self.store.refresh() for x in episode["position"].tolist()]
        assert sorted(stored) == list(self.model.held)

    @rule(seed=SEEDS)
    def add_and_save(self, seed):
        self.add(3, as_block=False, seed=seed)
        self.saved, self.calls_since = io.BytesIO(), []
        torch.save(self.buffers[1].state_dict(), self.saved)

    def resume(self):
        buffer = self.open()
        buffer.load_state_dict(torch.load(io.BytesIO(self.saved.getvalue()), weights_only=True))
        return buffer

    @precondition(lambda self: self.saved and self.kills < 2 and hasattr(os, "fork"))
    @rule()
    def kill(self):
        """A run goes on past the checkpoint and is killed. The next repeats the calls since."""

        def doomed_run():
            self.buffers, self.calls_since = [self.resume()] * 2, []
            self.add(12, as_block=True, seed=0)
            self.buffers[0].flush()
            self.add(2, as_block=False, seed=1)
            os.kill(os.getpid(), signal.SIGKILL)

        self.kills += 1
        self.buffers[1].close()
        process = multiprocessing.get_context("fork").Process(target=doomed_run)
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        self.buffers[1] = self.resume()
        for function, expected in self.calls_since:
            np.testing.assert_equal(function(self.buffers[1]), expected)
        self.add(2, as_block=False, seed=1)

    @invariant()
    def has_the_slices_of_the_list(self):
        assert list(map(len, self.buffers)) == [len(self.priorities)] * 2
        if any(self.priorities.values()):
            self.sample(8)


def test_evicting_a_first_episode_of_one_step_costs_no_other_slice(path):
    with ReplayBuffer(trajstore.open(path, "x", capacity=5), 2) as buffer:
        for t in range(6):
            buffer.add({"t": t}, done=t == 0)
            assert len(buffer) == max(t - 1, 0)
        assert set(buffer.sample(100)["t"][:, 0]) == {1, 2, 3, 4}


TestBufferMachine = BufferMachine.TestCase
TestBufferMachine.settings = settings(max_examples=25, stateful_step_count=20)


def test_a_step_after_a_skipped_reset_row_begins_an_episode(path):
    store = trajstore.open(path, "x")
    with ReplayBuffer(store, next="t", num_envs=1, autoreset="next_step") as buffer:
        for row in range(200):
            t = np.array([row % 11])  # 10 is the final value, so that row is a reset.
            buffer.add({"t": t}, done=t == 9, next={"t": (t + 1) % 11})
            batch = buffer.sample(64)
            assert (batch["_start"] == batch["t"][:, 0]).all()
    assert store.episodes().length.tolist() == [10] * 18 + [2]


def test_a_reset_of_no_environment_repeats_no_step(path):
    with ReplayBuffer(trajstore.open(path, "x"), num_envs=1) as buffer:
        for t in range(30):
            buffer.add({"t": np.array([t])}, done=np.array([False]))
            assert len(buffer) == t + 1
            if t % 3 == 0:
                buffer.reset(np.array([False]))
