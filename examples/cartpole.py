"""Online DQN on CartPole, with a store as its replay buffer."""

import copy
import statistics
import tempfile

import gymnasium
import numpy as np
import torch
from torch import nn

import trajstore
from trajstore.torch import SliceDataset, SliceLoader

ENVS, HORIZON, DISCOUNT, GOAL = 8, 4, 0.99, 150


def loss_of(batch: dict, network: nn.Module, target: nn.Module) -> torch.Tensor:
    """The error of an n-step return. Padding repeats the last step, so its rewards are masked."""
    steps = batch["_mask"].sum(1)
    rewards = batch["reward"].float() * batch["_mask"] * DISCOUNT ** torch.arange(HORIZON)
    with torch.no_grad():
        last = batch["next"]["observation"][:, -1]
        value = target(last).gather(1, network(last).argmax(1, keepdim=True))[:, 0]
        goal = rewards.sum(1) + DISCOUNT**steps * value * ~batch["terminated"][:, -1]
    chosen = network(batch["observation"][:, 0]).gather(1, batch["action"][:, :1])[:, 0]
    return nn.functional.smooth_l1_loss(chosen, goal)


def train(store: trajstore.Store) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    chance = np.random.default_rng(0)
    network = nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), 1e-3)

    env = trajstore.gym.Record(gymnasium.make_vec("CartPole-v1", ENVS, "sync"), store)
    dataset = SliceDataset(store, HORIZON, next=["observation"], pad=(0, HORIZON - 1))
    loader = SliceLoader(dataset, batch_size=128, follow=True)
    observation, _ = env.reset(seed=0)
    for round_ in range(200):
        for _ in range(50):
            greedy = network(torch.from_numpy(observation)).argmax(1).numpy()
            explores = chance.random(ENVS) < max(0.05, 1 - round_ / 15)
            observation, *_ = env.step(np.where(explores, chance.integers(2, size=ENVS), greedy))
        env.flush()

        for _ in range(100):
            optimizer.zero_grad()
            loss_of(loader.sample(), network, target).backward()
            optimizer.step()
        target.load_state_dict(network.state_dict())

        whole = store.episodes().query("complete and start == 0")
        recent = statistics.mean(whole.total_reward.tail(20))
        if round_ % 5 == 0 or recent >= GOAL:
            print(f"{50 * ENVS * (round_ + 1):6} steps  return {recent:.0f}")
        if recent >= GOAL:
            break
    env.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(trajstore.open(folder, "x", capacity=20_000))
