"""The manual's recipes give the right values, with vector actions and after eviction."""

import gymnasium
import numpy as np
import pytest
import torch

from tests.test_docs import EXAMPLE, ROOT

CAPACITY, MANY = 300, 5000


def length_of(observation):
    return 3 + observation // 100 % 4 * 13


def terminates(observation):
    """Whether its episode ends by a termination, or else at a time limit."""
    return observation // 100 % 3 > 0


class Counting(gymnasium.Env):
    """An observation is 100 * episode + step. The reward is the observation that was acted on."""

    observation_space = gymnasium.spaces.Box(0, 1e6, (1,))
    action_space = gymnasium.spaces.Box(1, 2, (2,), seed=0)

    def __init__(self, first, actions):
        self.now, self.actions = first, actions

    def reset(self, *, seed=None, options=None):
        self.now = self.now // 100 * 100 + 100
        return np.float32([self.now]), {}

    def step(self, action):
        self.actions[self.now] = action.tolist()
        self.now += 1
        ends, is_terminal = self.now % 100 == length_of(self.now), terminates(self.now)
        flags = ends and is_terminal, ends and not is_terminal
        return np.float32([self.now]), self.now - 1.0, *flags, {}


class Recipes:
    """Runs the page's sections on `Counting` environments, and keeps their names."""

    def __init__(self):
        self.page, self.names, self.actions = (ROOT / "docs/recipes.md").read_text(), {}, {}
        self.run("Recipes")
        makers = [lambda i=i: Counting(10_100 * i, self.actions) for i in range(4)]
        self.names |= {"envs": gymnasium.vector.SyncVectorEnv(makers), "capacity": CAPACITY}

    def run(self, title):
        exec(EXAMPLE.search(self.page.split(f"# {title}\n")[1])[1], self.names)
        if "store" in self.names:
            assert self.names["store"].num_steps == CAPACITY
            assert self.names["store"].episodes().start.any()
        return self.names

    def actions_at(self, observations):
        return torch.tensor([self.actions[x] for x in observations.tolist()])


@pytest.fixture
def recipes(tmp_path, monkeypatch, no_sync):
    monkeypatch.chdir(tmp_path)
    return Recipes()


def assert_transitions(batch, n, recipes):
    """Check the n-step keys of slices of one step. Returns their observations and steps taken."""
    now = batch["reward"][:, 0].long()
    taken = (batch["_length"] - now % 100).clamp(max=n)
    assert (batch["action"][:, 0] == recipes.actions_at(now)).all()
    assert (batch["next"]["observation"][:, -1, 0] == now + taken).all()
    is_terminal = terminates(now) & (now % 100 + taken == length_of(now))
    if n > 1:
        returns = sum((now + k) * 0.99**k * (k < taken) for k in range(n))
        torch.testing.assert_close(batch["_return"][:, 0], returns)
        torch.testing.assert_close(batch["_discount"][:, 0], 0.99**taken * ~is_terminal)
    else:
        assert (batch["terminated"][:, 0] == is_terminal).all()
    return now, taken


@pytest.mark.parametrize(("title", "n"), [("DQN", 1), ("Rainbow", 3)])
def test_stacked_transitions(recipes, title, n):
    names = recipes.run(title)
    now, taken = assert_transitions(names["batch"], n, recipes)
    assert (names["action"] == recipes.actions_at(now)).all()
    is_terminal = terminates(now) & (now % 100 + taken == length_of(now))
    torch.testing.assert_close(names["discount"], 0.99**taken * ~is_terminal)

    batch = names["buffer"].sample(MANY)
    now, taken = assert_transitions(batch, n, recipes)
    oldest = {int(x["reward"][0]) // 100: int(x["reward"][0]) for x in names["store"]}
    first = torch.tensor([oldest[x // 100] for x in now.tolist()])
    for stacks, newest in [(batch, now), (batch["next"], now + taken)]:
        expected = (newest[:, None] + torch.arange(-3, 1)).clamp(first[:, None])
        assert (stacks["observation"][..., 0] == expected).all()


def test_dreamer(recipes):
    names = recipes.run("Dreamer")
    batch = names["buffer"].sample(MANY)
    seen = batch["observation"][..., 0].long()
    is_first, is_last = seen % 100 == 0, seen % 100 == length_of(seen)
    assert (batch["_is_first"] == is_first)[:, 1:].all()
    assert (is_first[:, 1:] == is_last[:, :-1]).all()
    assert (seen.diff()[~is_first[:, 1:]] == 1).all()
    assert (batch["is_terminal"] == (is_last & terminates(seen))).all()
    assert (batch["reward"] == (seen - 1) * ~is_first).all()
    assert (batch["action"][~is_first] == recipes.actions_at(seen[~is_first] - 1)).all()
    assert not batch["action"][is_first].any()
    assert (seen // 100 % 4 == 0).any()  # The episodes of three steps.

    written = names["batch"]["observation"][..., 0]
    has_latent = batch["latent"].all(-1)
    assert has_latent[torch.isin(seen, written[:, 1:])].all()
    assert not has_latent[~torch.isin(seen, written)].any()


def test_offline_to_online(recipes):
    prior = recipes.run("DQN")["store"].to_pandas().reward
    names = recipes.run("Offline to online")
    batch, online = names["batch"], names["store"].to_pandas().reward
    now, _ = assert_transitions(batch, 3, recipes)
    assert set(now[batch["_source"] == 0].tolist()) <= set(prior)
    assert set(now[batch["_source"] == 1].tolist()) <= set(online)


def test_hindsight(recipes):
    names = recipes.run("Hindsight replay")
    now, _ = assert_transitions(names["batch"], 1, recipes)
    goal = names["goal"][:, 0, 0]
    assert (goal == now + names["ahead"] + 1).all()
    assert (goal % 100 == length_of(now)).any()
    assert (names["reward"][:, 0] == -(names["ahead"] > 0).float()).all()


def test_td_mpc2(recipes):
    recipes.run("DQN")
    names = recipes.run("TD-MPC2")
    seen = names["observation"][..., 0].long()
    assert (seen.diff(dim=0) == 1).all()
    assert (names["action"].flatten(0, 1) == recipes.actions_at(seen[:-1].flatten())).all()
    assert (names["reward"] == seen[:-1]).all()
