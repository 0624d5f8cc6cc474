"""Play Atari, keep the episodes, and learn from slices of them which game is on the screen."""

import tempfile
import time
from pathlib import Path

import ale_py
import gymnasium
import torch
from torch import nn
from torch.utils.data import DataLoader

import trajstore
from trajstore.torch import SliceDataset, SliceLoader

GAMES = ["Pong", "Breakout", "MsPacman", "Seaquest", "SpaceInvaders"]
STEPS_PER_GAME = 1000
FRAMES = 4


def record(path: Path) -> None:
    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    store = trajstore.open(path, "x")
    for number, game in enumerate(GAMES):
        env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))
        env.action_space.seed(number)
        while store.num_steps < STEPS_PER_GAME * (number + 1):
            seed = len(store)
            observation, _ = env.reset(seed=seed)
            steps, done = {"observation": [], "action": [], "reward": []}, False
            while not done:
                steps["observation"].append(observation)
                steps["action"].append(env.action_space.sample())
                observation, reward, terminated, truncated, _ = env.step(steps["action"][-1])
                steps["reward"].append(reward)
                done = terminated or truncated
            store.append(steps, {"observation": observation}, attrs={"game": game, "seed": seed})


def train(store: trajstore.Store, updates: int = 150) -> None:
    torch.manual_seed(0)
    games = torch.tensor([GAMES.index(game) for game in store.episodes().game])
    network = nn.Sequential(
        *(nn.Conv2d(FRAMES, 8, 8, stride=4), nn.ReLU(), nn.Conv2d(8, 8, 4, stride=2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(8 * 9 * 9, len(GAMES))),
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    loader = DataLoader(SliceDataset(store, length=FRAMES), batch_size=32, shuffle=True)
    for update, batch in zip(range(updates + 1), loader, strict=False):
        logits = network(batch["observation"] / 255)
        loss = nn.functional.cross_entropy(logits, games[batch["_episode"]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 25 == 0:
            print(f"update {update:3}  loss {loss.item():.4f}")


def slices_a_second(path: Path, cache_bytes: int) -> float:
    dataset = SliceDataset(trajstore.open(path, cache_bytes=cache_bytes), length=FRAMES)
    began = time.perf_counter()
    count = sum(len(batch["action"]) for batch in SliceLoader(dataset, 256, num_batches=200))
    return count / (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "atari.traj")
        print(f"Playing {', '.join(GAMES)} at random...", flush=True)
        record(path)

        store = trajstore.open(path)
        print(f"\n{store}\n\n{store.episodes()}\n\nLearning to name the game from {FRAMES} frames:")
        train(store)

        raw = sum(rows.nbytes for episode in store for rows in episode.values())
        stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        print(
            f"\n{stored / 1e6:.2f} MB on disk, {raw / 1e6:.1f} MB raw: {raw / stored:.0f}x smaller"
        )
        print(f"{slices_a_second(path, 0):,.0f} slices a second, decoding each from disk")
        print(f"{slices_a_second(path, 1 << 30):,.0f} slices a second from the cache")


if __name__ == "__main__":
    main()
