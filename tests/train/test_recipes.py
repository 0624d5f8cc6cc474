"""The manual's recipes give the right values, on episodes that have lost their first steps too."""

import re

import numpy as np
import pytest
import torch

import trajstore
from tests.test_docs import EXAMPLE, ROOT
from trajstore.torch import SliceDataset, SliceLoader

LENGTH = 30


@pytest.fixture
def store(path, no_sync):
    """Each value is 100 * (1 + episode) + step. Two episodes have lost their beginning."""
    store = trajstore.open(path, "x", capacity=70)
    with store.writer(2) as writer:
        for first, stop in [(100, LENGTH), (300, LENGTH - 10)]:
            t = np.arange(stop) + np.zeros((2, 1), int)
            x = t + first + np.array([[0], [100]])
            block = {"observation": x, "action": np.stack([x, -x], -1), "reward": x / 1}
            done = t == LENGTH - 1
            writer.extend(block | {"terminated": done}, done=done, next={"observation": x + 1})
            writer.flush()
    assert [stored.start > 0 for stored in store] == [True, True, False, False]
    return store


def everything(title, store, first, last):
    """One batch of all the slices of a recipe's dataset. Its lines `first` to `last` are run."""
    section = (ROOT / "docs/recipes.md").read_text().split(f"## {title}\n")[1]
    code = EXAMPLE.search(section)[1]
    names = {"torch": torch, "SliceDataset": SliceDataset, "store": store}
    exec(re.search(f"^{first}.*?(?=^{last})", code, re.DOTALL | re.MULTILINE)[0], names)
    dataset = names["dataset"]
    return next(iter(SliceLoader(dataset, len(dataset), order="shuffled")))


def test_dqn(store):
    batch = everything("DQN", store, "n, stack", "sampler")
    now = batch["action"][:, 0]
    first, steps = now - now % 100, (LENGTH - now % 100).clamp(max=3)
    assert {300, 100 + LENGTH - 1} <= set(now.tolist())
    for name, newest in [("observation", now), ("later", now + steps)]:
        assert (batch[name] == (newest[:, None] + torch.arange(-3, 1)).clamp(first[:, None])).all()
    returns = sum((now + k) * 0.99**k * (k < steps) for k in range(3))
    torch.testing.assert_close(batch["return"], returns)
    torch.testing.assert_close(batch["bootstrap"], 0.99**3 * (now % 100 + 3 < LENGTH))


def test_dreamer(store):
    batch = everything("Dreamer", store, "length =", "loader")
    seen = batch["image"]
    before = torch.where(seen % 100 == 0, 0, seen - 1)
    assert (seen.diff() == 1).all()
    assert (batch["is_first"] == (seen % 100 == 0)).all()
    assert (batch["is_terminal"] == (seen % 100 == LENGTH)).all()
    assert (batch["is_first"].sum(), batch["is_terminal"].sum()) == (2, 2)
    assert (batch["action"] == torch.stack([before, -before], -1)).all()
    assert (batch["reward"] == before).all()


def test_td_mpc2(store):
    observation, action, reward = everything("TD-MPC2", store, "horizon =", "observation, action")
    assert (observation.diff(dim=0) == 1).all()
    assert (action[..., 0] == observation[:-1]).all()
    assert (reward == observation[:-1]).all()
