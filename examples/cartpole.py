"""Rainbow's replay on CartPole: priorities and 3-step returns, with a double, dueling DQN."""

import copy
import statistics
import sys
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn

import trajstore
from trajstore.torch import ReplayBuffer

ENVS, ROUNDS, CAPACITY, GOAL = 4, 15_000, 20_000, 150


class Dueling(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)
        )

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        value, advantages = self.layers(observation).split([1, 2], -1)
        return value + advantages - advantages.mean(-1, keepdim=True)


def errors_of(batch: dict, network: nn.Module, target: nn.Module) -> torch.Tensor:
    """Each slice's TD error, `[B]`."""
    with torch.no_grad():
        later = batch["next"]["observation"]
        value = target(later).gather(-1, network(later).argmax(-1, keepdim=True))[..., 0]
    chosen = network(batch["observation"]).gather(-1, batch["action"][..., None])[..., 0]
    return (batch["_return"] + batch["_discount"] * value - chosen)[:, 0]


def train(store: trajstore.Store, seed: int) -> None:
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    chance, network = np.random.default_rng(seed), Dueling()
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)
    envs = gymnasium.make_vec("CartPole-v1", ENVS, "sync")
    buffer = ReplayBuffer(
        store,
        next=["observation"],
        n_step=trajstore.NStep(3, discount=0.99),
        priorities=trajstore.Priorities(alpha=0.5, beta=0.4),
        num_envs=ENVS,
        autoreset="next_step",
        seed=seed,
    )
    observation, _ = envs.reset(seed=seed)
    totals, returns = np.zeros(ENVS), []
    for round_ in range(1, ROUNDS + 1):
        greedy = network(torch.from_numpy(observation)).argmax(1).numpy()
        explores = chance.random(ENVS) < max(0.05, 1 - round_ / 1000)
        action = np.where(explores, chance.integers(2, size=ENVS), greedy)
        following, reward, terminated, truncated, _ = envs.step(action)
        done = terminated | truncated
        step = {"observation": observation, "action": action, "reward": reward}
        buffer.add(step | {"terminated": terminated}, done=done, next={"observation": following})
        observation, totals = following, totals + reward
        returns += totals[done].tolist()
        totals[done] = 0

        if len(buffer) >= 200:
            buffer.beta = 0.4 + 0.6 * round_ / ROUNDS
            batch = buffer.sample(64)
            errors = errors_of(batch, network, target)
            losses = nn.functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")
            optimizer.zero_grad()
            (batch["_weight"] * losses).mean().backward()
            optimizer.step()
            buffer.update(batch["_key"], errors.detach().abs() + 1e-3)
        if round_ % 50 == 0:
            target.load_state_dict(network.state_dict())
        if round_ % 250 == 0:
            recent = statistics.mean(returns[-20:])
            print(f"{ENVS * round_:6} steps  return {recent:.0f}")
            if recent >= GOAL:
                break
    buffer.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seed = int(sys.argv[1]) if sys.argv[1:] else 0
        train(trajstore.open(folder, "x", capacity=CAPACITY), seed)
