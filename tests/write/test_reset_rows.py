"""The rows that a Gymnasium vector environment spends on a reset are never stored as steps."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import trajstore
from tests.episodes import assert_same
from trajstore.gym import Record
from trajstore.numpy import ReplayBuffer

pytestmark = pytest.mark.usefixtures("no_sync")

GAMES = ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"]


def envs(game):
    return gymnasium.make_vec(game, 3, "sync", max_episode_steps=12)


def calls(env, count=60):
    """Each call of `step` as (step, done, next)."""
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(count):
        action = env.action_space.sample()
        following, reward, terminated, truncated, _ = env.step(action)
        step = {"observation": observation, "action": action, "reward": reward}
        yield step, terminated | truncated, {"observation": following}
        observation = following


def feed(writer, rows, in_blocks):
    def joined(parts):
        return {name: np.stack([part[name] for part in parts]) for name in parts[0]}

    rows = list(rows)
    if not in_blocks:
        for step, done, following in rows:
            writer.add(step, done=done, next=following)
        return
    for first in range(0, len(rows), 7):
        steps, done, following = zip(*rows[first : first + 7], strict=True)
        writer.extend(joined(steps), done=np.stack(done), next=joined(following), time_axis=0)


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("game", GAMES)
def test_reset_rows_are_refused(store, game, in_blocks):
    with (
        store.writer(3) as writer,
        pytest.raises(ValueError, match="autoreset='next_step'") as info,
    ):
        feed(writer, calls(envs(game)), in_blocks)
    if game == "FrozenLake-v1":  # Most of its real steps pay nothing either.
        assert info.match("were stored as steps: [1-9]")
    elif len(store):
        assert (store.to_pandas().reward != 0).all()


def test_reset_rows_are_refused_without_a_reward(store):
    rows = [({"observation": x["observation"]}, *rest) for x, *rest in calls(envs("CartPole-v1"))]
    with store.writer(3) as writer, pytest.raises(ValueError, match="autoreset"):
        feed(writer, rows, in_blocks=False)


def test_a_single_environment_that_resets_itself_is_refused_too(store):
    env = gymnasium.wrappers.Autoreset(gymnasium.make("CartPole-v1"))
    rows = [(x | {"reward": float(x["reward"])}, *rest) for x, *rest in calls(env)]
    with ReplayBuffer(store) as buffer, pytest.raises(ValueError, match="autoreset"):
        feed(buffer, rows, in_blocks=False)
    assert store.episodes().complete.tolist() == [True]


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("game", GAMES)
def test_next_step_stores_what_the_recording_wrapper_does(store, tmp_path, game, in_blocks):
    recorded = trajstore.open(tmp_path / "recorded", "x")
    env = Record(envs(game), recorded)
    mode = AutoresetMode.NEXT_STEP if in_blocks else "next_step"
    with ReplayBuffer(store, next=["observation"], num_envs=3, autoreset=mode) as buffer:
        feed(buffer, calls(env), in_blocks)
        count = len(buffer)
    env.close()
    assert count == store.num_steps == recorded.num_steps < 180
    for ours, theirs in zip(store, recorded.select(*store.schema), strict=True):
        assert_same(ours.read(), theirs.read())
        assert_same(ours.final, theirs.final)
        assert ours.complete == theirs.complete


def test_next_step_keeps_the_step_after_a_reset_by_hand(store):
    with store.writer(autoreset="next_step") as writer:
        for x, following in [(0, 1), (10, 11), (11, 20), (20, 21)]:
            writer.add({"x": x}, done=x in (0, 10), next={"x": following})
    assert [[*one["x"], one.final["x"]] for one in store] == [[0, 1], [10, 11], [20, 21]]


def wandering(t, generator):
    """A walk on three cells, whose episodes start anywhere."""
    cell = generator.integers(3, size=2)
    return cell, (cell + 1) % 3


@pytest.mark.parametrize(
    ("values", "reward", "options"),
    [
        (lambda t, _: (np.zeros(2), np.zeros(2)), 0, {}),
        (lambda t, _: (np.full(2, t % 4), np.full(2, (t + 1) % 4)), 0, {}),
        (wandering, 0, {}),
        (lambda t, _: (np.full(2, t / 7), np.full(2, (t + 1) / 7)), 1, {}),
        (lambda t, _: (np.full(2, t / 7), np.full(2, (t + 1) / 7)), 0, {"autoreset": "disabled"}),
        (lambda t, _: (t / 7, (t + 1) / 7), 0, {"num_envs": None}),
    ],
    ids=["constant", "ends at its start", "few states", "goes on", "told", "one long recording"],
)
def test_steps_that_begin_at_a_final_value_are_kept(store, values, reward, options):
    generator = np.random.default_rng(0)
    with store.writer(**{"num_envs": 2} | options) as writer:
        for t in range(400):
            x, following = values(t, generator)
            step = {"x": x, "reward": np.full(np.shape(x), reward)}
            writer.add(step, done=np.full(np.shape(x), t % 4 == 3), next={"x": following})
    assert store.num_steps == 400 * np.size(x)


def test_an_unknown_mode_is_named(store):
    with pytest.raises(ValueError, match="autoreset must be 'next_step'"):
        store.writer(autoreset=True)
