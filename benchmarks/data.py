"""Real episodes from a random policy, played once and kept for later runs."""

import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

import trajstore

Columns = dict[str, NDArray[Any]]

GAMES = ("Pong", "Breakout", "MsPacman", "Seaquest", "SpaceInvaders")
FOLDER = Path(__file__).parent / ".data"


def atari_env(game: str) -> gymnasium.Env[Any, Any]:
    """A game as DQN sees it: every fourth frame, grey, 84 x 84."""
    import ale_py  # Here, since LeRobot's environment uses this module and lacks it.

    gymnasium.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1))


def play(env: gymnasium.Env[Any, Any], steps: int) -> Iterator[Columns]:
    """Whole episodes, until they hold `steps` steps."""
    env.action_space.seed(0)
    seed = 0
    while steps > 0:
        observation, _ = env.reset(seed=seed)
        rows, done = [], False
        while not done:
            action = env.action_space.sample()
            following, reward, terminated, truncated, _ = env.step(action)
            rows.append((observation, action, reward, terminated, truncated))
            observation, done = following, terminated or truncated
        names = ("observation", "action", "reward", "terminated", "truncated")
        columns = zip(names, map(np.array, zip(*rows, strict=True)), strict=True)
        yield {name: x.astype(np.float32) if x.dtype == np.float64 else x for name, x in columns}
        steps -= len(rows)
        seed += 1


def atari() -> list[Columns]:
    """About 50,000 frames of five games."""
    return _kept("atari", lambda: [e for game in GAMES for e in play(atari_env(game), 10_000)])


def ant() -> list[Columns]:
    """About 200,000 Ant-v5 steps of 105 float32 values."""
    return _kept("ant", lambda: list(play(gymnasium.make("Ant-v5"), 200_000)))


def noise() -> list[Columns]:
    """Ant's episodes with random observations, which no codec can shrink."""
    generator = np.random.default_rng(0)
    return [
        episode | {"observation": generator.standard_normal(episode["observation"].shape, "f4")}
        for episode in ant()
    ]


def rendered() -> list[Columns]:
    """About 5,000 CarRacing frames, 96 x 96 RGB."""
    return _kept("rendered", lambda: list(play(gymnasium.make("CarRacing-v3"), 5000)))


def camera_dataset() -> Path | None:
    """A LeRobot dataset with a real 640 x 480 camera, if the user has one."""
    folder = os.environ.get("TRAJSTORE_CAMERA_DATASET")
    return Path(folder) if folder else None


def camera(source: Path) -> list[Columns]:
    """The first two episodes of a LeRobot dataset: its first camera, its state and its action."""
    episodes = []
    for episode in trajstore.stream(source, missing="skip", max_episodes=2):
        observation = episode["observation"]
        frames = np.array(next(iter(observation["images"].values())))
        columns = {"camera": frames, "state": observation["state"], "action": episode["action"]}
        episodes.append(columns)
    return episodes


def joined(episodes: list[Columns]) -> Columns:
    """Each column of all the episodes as one array."""
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def lengths(episodes: list[Columns]) -> NDArray[np.int64]:
    return np.array([len(episode["reward"]) for episode in episodes])


def _kept(name: str, make: Callable[[], list[Columns]]) -> list[Columns]:
    path = FOLDER / f"{name}.npz"
    if not path.exists():
        print(f"Playing the {name} episodes; later runs reuse them.", file=sys.stderr)
        episodes = make()
        FOLDER.mkdir(exist_ok=True)
        partial = path.with_suffix(".partial.npz")
        np.savez(partial, allow_pickle=False, ends=lengths(episodes).cumsum(), **joined(episodes))
        partial.rename(path)
    with np.load(path) as file:
        columns = {key: np.split(file[key], file["ends"][:-1]) for key in file if key != "ends"}
    return [dict(zip(columns, parts, strict=True)) for parts in zip(*columns.values(), strict=True)]
