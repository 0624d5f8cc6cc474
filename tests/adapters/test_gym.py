from contextlib import suppress
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import trajstore
from tests.episodes import wait_until
from trajstore.gym import Record


class Counter(gymnasium.Env):
    """Observes its step number, in one buffer an episode, and ends after `length` steps."""

    action_space = spaces.Box(0, 99, (1,), np.float32)
    observation_space = spaces.Dict(
        step=spaces.Box(0, 99, (1,), np.float32),
        more=spaces.Tuple(
            [
                spaces.Discrete(99),
                spaces.MultiDiscrete([99, 99]),
                spaces.MultiBinary(2),
                spaces.Text(9),
            ]
        ),
    )

    def __init__(self, length):
        self.length = length

    def observe(self):
        self.buffer[0] = self.t
        more = (
            self.length,
            np.array([self.t, 1]),
            np.array([self.t % 2, 1], "i1"),
            "x" * (self.t + 1),
        )
        return {"step": self.buffer, "more": more}

    def reset(self, *, seed=None, options=None):
        self.t, self.buffer = 0, np.zeros(1, np.float32)
        return self.observe(), {"level": "first"}

    def step(self, action):
        self.t += 1
        done = self.t == self.length
        info = {"end": {"score": self.t}} if done else {"echo": float(action[0])}
        return self.observe(), self.t if self.t == 1 else self.t / 2, done, False, info


def check(stored):
    """An action is ten more than the step that it was chosen at."""
    steps, last = np.arange(stored.length), stored.final["observation"]
    assert list(stored["observation/step"][:, 0]) == list(steps)
    assert (last["step"][0], last["more"]["3"]) == (len(steps), "x" * (len(steps) + 1))
    assert list(stored["action"][:, 0]) == list(steps + 10)
    assert list(stored["reward"]) == [1, *(steps[1:] + 1) / 2]
    [length] = set(stored["observation/more/0"])
    assert list(stored["terminated"]) == list(steps == length - 1)
    assert stored.complete == (length == len(steps))
    infos = [{"level": "first"}, *({"echo": t + 10} for t in steps)]
    infos[-1] = {"end": {"score": length}} if stored.complete else infos[-1]
    assert [*stored["info"], stored.final["info"]] == infos
    return length


def test_a_single_environment(store):
    with Record(Counter(3), store, info=True) as env:
        for seed, steps in [(7, 3), (None, 2), (8, 0), (2**63, 1)]:
            observation, _ = env.reset(seed=seed)
            for _ in range(steps):
                observation, *_ = env.step(observation["step"] + 10)
    assert [(check(one), one.length, one.attrs) for one in store] == [
        (3, 3, {"seed": 7}),
        (3, 2, {}),
        (3, 1, {"seed": 2**63}),
    ]
    assert str(store.schema["observation/more/2"]) == "int8[2]"


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(
    "vector",
    [
        partial(SyncVectorEnv, copy=False),
        partial(AsyncVectorEnv, shared_memory=False, context="fork"),
    ],
)
def test_vector_environments_in_every_autoreset_mode(store, vector, mode):
    makers = [partial(Counter, length) for length in (1, 2, 3, 5)]
    env = Record(vector(makers, autoreset_mode=mode), store, info=True)
    observation, _ = env.reset(seed=40)
    ended = 0
    for t in range(13):
        observation, _, done, *_ = env.step(observation["step"] + 10)
        ended += done.sum()
        if mode is AutoresetMode.DISABLED and done.any():
            observation, _ = env.reset(options={"reset_mask": done})
        if t == 7:
            env.flush()
            observation, _ = env.reset(
                options={"reset_mask": np.array([False, False, False, True])}
            )
    env.close()
    assert {check(one) for one in store} == {1, 2, 3, 5}
    assert store.episodes().complete.sum() == ended
    assert [one.attrs.get("seed") for one in store][:5] == [40, 41, 42, 43, None]
    assert mode is AutoresetMode.NEXT_STEP or store.num_steps == 4 * 13


def test_a_real_environment_replays_from_its_recording(store):
    env = Record(gymnasium.make("Pendulum-v1", max_episode_steps=9), store)
    env.reset(seed=3)
    for t in range(9):
        env.step(np.array([t / 7]))
    env.close()
    [stored], fresh = store, gymnasium.make("Pendulum-v1")
    replayed = [fresh.reset(seed=stored.attrs["seed"])[0]]
    replayed += [fresh.step(action)[0] for action in stored["action"]]
    np.testing.assert_array_equal(replayed, [*stored["observation"], stored.final["observation"]])
    assert list(store.schema) == ["observation", "action", "reward", "terminated", "truncated"]
    assert (stored.complete, stored["truncated"][-1], stored["terminated"].any()) == (1, 1, 0)


def test_a_step_that_is_refused_leaves_no_hole(store):
    with Record(Counter(9), store) as env:
        env.reset()
        env.step(np.ones(1, "f4"))
        with pytest.raises(trajstore.SchemaError, match="'action' holds float32"):
            env.step(np.array([0.1]))
        env.step(np.ones(1, "f4"))
    assert [list(one["observation/step"][:, 0]) for one in store] == [[0], [2]]


def test_a_step_that_is_interrupted_leaves_no_hole(store):
    class Interrupted(Counter):
        def step(self, action):
            result = super().step(action)
            if self.t == 2:
                raise KeyboardInterrupt
            return result

    with Record(Interrupted(9), store) as env:
        env.reset()
        for _ in range(5):
            with suppress(KeyboardInterrupt):
                env.step(np.ones(1, "f4"))
    assert [list(one["observation/step"][:, 0]) for one in store] == [[0], [3, 4]]


def test_infos_as_a_list(store):
    inner = SyncVectorEnv([partial(Counter, 2)], autoreset_mode=AutoresetMode.SAME_STEP)
    env = Record(gymnasium.wrappers.vector.DictInfoToList(inner), store, info=True)
    observation, _ = env.reset()
    for _ in range(4):
        observation, *_ = env.step(observation["step"] + 10)
    env.close()
    assert [check(one) for one in store] == [2, 2]


def test_a_wrapper_that_is_dropped_still_commits(store):
    env = Record(gymnasium.make("CartPole-v1"), store, flush_seconds=0.05)
    env.reset()
    env.step(0)
    del env
    wait_until(lambda: store.num_steps == 1)


def test_what_cannot_be_recorded_is_named(store):
    env = Counter(1)
    env.action_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(ValueError, match="Sequence space"):
        Record(env, store)
    with pytest.raises(TypeError, match="Gymnasium environment"):
        Record("CartPole-v1", store)


def test_a_reset_that_raises_leaves_no_splice(store):
    class Failing(Counter):
        def reset(self, *, seed=None, options=None):
            result = super().reset()
            if options:
                raise KeyboardInterrupt
            return result

    with Record(Failing(9), store) as env:
        env.reset()
        env.step(np.ones(1, "f4"))
        with suppress(KeyboardInterrupt):
            env.reset(options={"fail": True})
        env.step(np.ones(1, "f4"))
        env.step(np.ones(1, "f4"))
    assert [list(one["observation/step"][:, 0]) for one in store] == [[0], [1]]


def test_a_native_environment_that_ignores_the_reset_mask_ends_every_episode(store):
    env = Record(gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"), store)
    env.reset(seed=0)
    last, *_ = env.step(np.zeros(3, int))
    first, _ = env.reset(options={"reset_mask": np.array([True, False, False])})
    env.step(np.zeros(3, int))
    env.close()
    episodes = list(store)
    assert [one.length for one in episodes] == [1] * 6
    np.testing.assert_array_equal([one.final["observation"] for one in episodes[:3]], last)
    np.testing.assert_array_equal([one["observation"][0] for one in episodes[3:]], first)
