"""Online replay

The peers are the buffers of Stable-Baselines3 (SB3), cpprb and TorchRL, with one torch thread.
DQN and SAC are whole runs with SB3's defaults. The other times are means over thousands of calls
on a full buffer, including the commits that fall among them.

Ant's steps fit `cache_bytes`, so they stay in memory. A small buffer commits more often.

The Atari stores repeat the same episodes up to a million steps, and then take four new steps before
each sample. Single frames use `ZstdDictionary()`. trajstore decodes every sampled frame, which SB3
only copies. SB3's buffer has `optimize_memory_usage` and is timed at 50,000 steps. Its RAM is the
size that its array would have at a million.

The prioritized rows use 3-step returns, as does cpprb with its `Nstep`. TorchRL's time is a lower
bound: it draws single steps. Where its compiled extension does not load, as beside torch 2.13, it
has no priorities either, and is marked "uniform".
"""

import importlib
import itertools
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer as TheirBuffer

import trajstore
import trajstore.numpy
import trajstore.torch
from benchmarks import data
from benchmarks.measure import (
    as_much,
    in_new_process,
    in_turns,
    peak_rise,
    size_on_disk,
    table,
    timed,
)
from trajstore.sb3 import ReplayBuffer

MILLION, STACK, ATARI_BATCH = 1_000_000, 4, 32
THEIR_ATARI_STEPS = 50_000
"""A million would take 28 GB. Fewer are, if anything, faster to sample."""
PLAYED_STEPS = 24_000
"""Of Atari, one by one: enough for several commits."""
FRAMES = spaces.Box(0, 255, (STACK, 84, 84), np.uint8), spaces.Discrete(18)
NO_INFO: list[dict[str, Any]] = [{}]

Row = list[str]


def run(folder: Path) -> None:
    torch.set_num_threads(1)  # The fastest for such small networks.
    rows = [
        whole_run(folder, DQN, "CartPole-v1", 4_000, rounds=5),
        whole_run(folder, SAC, "Pendulum-v1", 300, rounds=3),
        *(add_and_sample(folder, steps) for steps in (10_000, 100_000, MILLION)),
        *atari(folder, has_stacks=False),
        *atari(folder, has_stacks=True),
    ]
    table("Uniform replay", ["work", "trajstore", "SB3's buffer", "ratio"], rows)
    rows = [prioritized(folder, steps) for steps in (10_000, MILLION)]
    torchrl = "TorchRL" if torchrl_has_priorities() else "TorchRL, uniform"
    header = ["`add`, `sample(256)` and `update`", "trajstore", "cpprb", torchrl]
    table("Prioritized 3-step replay", header, rows)


def row(label: str, ours: float, theirs: float, scale: float = 1) -> Row:
    return [label, f"{scale * ours:,.0f}", f"{scale * theirs:,.0f}", as_much(ours / theirs)]


def whole_run(folder: Path, algorithm: Any, env: str, steps: int, rounds: int) -> Row:
    """With SB3's defaults, from making the model to the last commit."""

    def ours() -> None:
        options = {"path": folder / uuid4().hex}
        model = algorithm(
            "MlpPolicy", env, seed=0, replay_buffer_class=ReplayBuffer, replay_buffer_kwargs=options
        )
        model.learn(steps).replay_buffer.close()

    def theirs() -> None:
        algorithm("MlpPolicy", env, seed=0).learn(steps)

    algorithm("MlpPolicy", env).learn(110)  # The first optimiser imports much of torch.
    seconds = in_turns({"ours": partial(timed, ours), "theirs": partial(timed, theirs)}, rounds)
    return row(f"{algorithm.__name__} on {env}, {steps:,} steps, ms", *seconds.values(), 1e3)


def add_and_sample(folder: Path, steps: int) -> Row:
    """The mean over thousands of calls on a full buffer, with the commits that fall among them."""
    episodes, calls = data.ant(), 3000
    shapes = [spaces.Box(-1, 1, episodes[0][name].shape[1:]) for name in ("observation", "action")]
    path = folder / f"ant-{steps}"
    trajstore.open(path, "x").extend(stored(episodes, steps))
    ours = ReplayBuffer(steps, *shapes, path=path, resume=True, cache_bytes=1 << 30)
    theirs = filled(TheirBuffer(steps, *shapes), episodes)

    def measure(buffer: Any) -> Callable[[], float]:
        transitions = played(episodes)

        def work() -> None:
            for transition in itertools.islice(transitions, calls):
                buffer.add(*transition)
                buffer.sample(256)

        work()
        return lambda: timed(work) / calls

    seconds = in_turns({"ours": measure(ours), "theirs": measure(theirs)}, rounds=5)
    ours.close()
    return row(f"`add` and `sample(256)`, {steps:,} Ant steps, µs", *seconds.values(), 1e6)


def prioritized(folder: Path, steps: int) -> Row:
    """Rainbow's calls on a full buffer: 3-step returns, with priorities."""
    episodes, calls = data.ant(), 2000
    errors = np.random.default_rng(0).random(256).astype(np.float32) + 0.01
    store = trajstore.open(folder / f"rainbow-{steps}", "x", capacity=steps)
    store.extend(stored(episodes, steps))
    rounds = {
        "ours": our_rainbow(store, errors),
        "cpprb": cpprb_rainbow(episodes, steps, errors),
        "TorchRL": torchrl_rainbow(episodes, steps, errors),
    }

    def measure(one_round: Callable[..., None]) -> Callable[[], float]:
        transitions = played(episodes)

        def work() -> None:
            for obs, next_obs, action, reward, done, _ in itertools.islice(transitions, calls):
                one_round(obs[0], next_obs[0], action[0], reward[0], done[0])

        work()
        return lambda: timed(work) / calls

    seconds = in_turns({name: measure(x) for name, x in rounds.items()}, rounds=3)
    return [f"{steps:,} Ant steps, µs", *(f"{1e6 * x:,.0f}" for x in seconds.values())]


def our_rainbow(store: trajstore.Store, errors: Any) -> Callable[..., None]:
    options = {"n_step": trajstore.NStep(3, 0.99), "priorities": trajstore.Priorities(0.6, 0.4)}
    buffer = trajstore.numpy.ReplayBuffer(store, next=["observation"], **options)

    def one_round(obs: Any, next_obs: Any, action: Any, reward: Any, done: Any) -> None:
        step = {"observation": obs, "action": action, "reward": reward}
        step |= {"terminated": done, "truncated": False}
        buffer.add(step, done=done, next={"observation": next_obs})
        buffer.update(buffer.sample(256)["_key"], errors)

    return one_round


def cpprb_rainbow(episodes: list[data.Columns], steps: int, errors: Any) -> Callable[..., None]:
    import cpprb

    obs, action = (episodes[0][name] for name in ("observation", "action"))
    vector = {"shape": obs.shape[1:], "dtype": obs.dtype}
    columns = {"obs": vector, "next_obs": vector, "act": {"shape": action.shape[1:]}}
    n_step = {"size": 3, "gamma": 0.99, "rew": "rew", "next": "next_obs"}
    buffer = cpprb.PrioritizedReplayBuffer(
        steps, columns | {"rew": {}, "done": {}}, alpha=0.6, Nstep=n_step
    )
    zeros = np.zeros(len(obs))
    for _ in range(steps // len(obs) + 1):
        buffer.add(obs=obs, next_obs=obs, act=action, rew=zeros, done=zeros)
        buffer.on_episode_end()

    def one_round(obs: Any, next_obs: Any, action: Any, reward: Any, done: Any) -> None:
        buffer.add(obs=obs, next_obs=next_obs, act=action, rew=reward, done=done)
        if done:
            buffer.on_episode_end()
        buffer.update_priorities(buffer.sample(256, beta=0.4)["indexes"], errors)

    return one_round


def torchrl_has_priorities() -> bool:
    try:
        importlib.import_module("torchrl._torchrl")
    except ImportError:
        return False
    return True


def torchrl_rainbow(episodes: list[data.Columns], steps: int, errors: Any) -> Callable[..., None]:
    """A lower bound: single steps, with no returns."""
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler
    from torchrl.data import ReplayBuffer as TorchRLBuffer

    def transition(size: list[int], *values: Any) -> TensorDict:
        names = "observation", "next_observation", "action", "reward", "done"
        return TensorDict(dict(zip(names, map(torch.as_tensor, values), strict=True)), size)

    logging.getLogger("torchrl").setLevel(logging.WARNING)  # It would print between the tables.
    sampler = PrioritizedSampler(steps, 0.6, 0.4) if torchrl_has_priorities() else None
    buffer = TorchRLBuffer(storage=LazyTensorStorage(steps), sampler=sampler)
    priorities = torch.from_numpy(errors)
    names = "observation", "observation", "action", "reward", "terminated"
    block = transition([len(episodes[0]["reward"])], *(episodes[0][name] for name in names))
    for _ in range(steps // len(block) + 1):
        buffer.extend(block)

    def one_round(*values: Any) -> None:
        buffer.add(transition([], *values))
        if sampler is None:
            buffer.sample(256)
        else:
            buffer.update_priority(buffer.sample(256, return_info=True)[1]["index"], priorities)

    return one_round


def atari(folder: Path, has_stacks: bool) -> list[Row]:
    """With stacks, as SB3 hands them to its buffer; or with single frames, stacked by `offsets`."""
    store = kept_atari(has_stacks).copy(folder / uuid4().hex)
    ours, theirs, memory = in_new_process(atari_online, store.path, has_stacks)
    their_megabytes = MILLION * np.prod(FRAMES[0].shape) / 2**20
    way = "stacks through `trajstore.sb3`" if has_stacks else "frames stacked by `offsets`"
    return [
        row(f"A million Atari {way}: `sample({ATARI_BATCH})`, µs", ours, theirs, 1e6),
        row("The same: most added RAM, MB", memory, their_megabytes),
        ["The same: MB on disk", f"{size_on_disk(Path(store.path)) / 2**20:,.0f}", "", ""],
    ]


def kept_atari(has_stacks: bool) -> trajstore.Store:
    """Compressing it takes most of a minute, so it is kept for later runs."""
    path = data.FOLDER / f"atari-{'stacks' if has_stacks else 'frames'}.traj"
    if not path.exists():
        print("Storing a million Atari steps; later runs reuse them.", file=sys.stderr)
        unfinished = path.with_suffix(".partial")
        shutil.rmtree(unfinished, ignore_errors=True)
        episodes = list(map(stacked, data.atari())) if has_stacks else data.atari()
        encodings = {} if has_stacks else {"observation": trajstore.ZstdDictionary()}
        trajstore.open(unfinished, "x", encodings=encodings).extend(stored(episodes, MILLION))
        unfinished.rename(path)
    return trajstore.open(path)


class FrameBuffer:
    """Takes SB3's arguments, and stores each frame once."""

    def __init__(self, path: str) -> None:
        store = trajstore.open(path, "a", capacity=MILLION)
        offsets = {"observation": range(1 - STACK, 2)}
        self.buffer = trajstore.torch.ReplayBuffer(store, offsets=offsets, num_envs=1)
        self.close = self.buffer.close

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, _: Any) -> None:
        step = {"observation": obs[:, -1], "action": action, "reward": reward}
        step |= {"terminated": done, "truncated": np.zeros(1, bool)}
        self.buffer.add(step, done=done, next={"observation": next_obs[:, -1]})

    def sample(self, batch_size: int) -> Any:
        batch = self.buffer.sample(batch_size)
        return batch["observation"][:, :-1], batch["observation"][:, 1:], batch


def atari_online(path: str, has_stacks: bool) -> tuple[float, float, float]:
    """The seconds of a sample from each buffer, with four steps before each; our peak memory."""
    torch.set_num_threads(1)
    episodes = list(map(stacked, data.atari()))
    options: dict[str, Any] = {"optimize_memory_usage": True, "handle_timeout_termination": False}
    theirs = filled(TheirBuffer(THEIR_ATARI_STEPS, *FRAMES, **options), episodes)
    rounds, seconds = 5, {}

    def measure(buffer: Any) -> Callable[[], float]:
        transitions = played(episodes)

        def sample() -> float:
            for transition in itertools.islice(transitions, 4):
                buffer.add(*transition)
            return timed(lambda: buffer.sample(ATARI_BATCH))

        return lambda: float(np.mean([sample() for _ in range(PLAYED_STEPS // rounds // 4)]))

    def work() -> None:
        ours = (
            ReplayBuffer(MILLION, *FRAMES, path=path, resume=True)
            if has_stacks
            else FrameBuffer(path)
        )
        seconds.update(in_turns({"ours": measure(ours), "theirs": measure(theirs)}, rounds))
        ours.close()

    memory = peak_rise(work)
    return seconds["ours"], seconds["theirs"], memory


def stacked(episode: data.Columns) -> data.Columns:
    """With the last four frames as each observation, as `VecFrameStack` gives them."""
    padded = np.pad(episode["observation"], [(STACK - 1, 0), (0, 0), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, STACK, axis=0)
    return episode | {"observation": np.moveaxis(windows, -1, 1)}


def stored(episodes: list[data.Columns], steps: int) -> Iterator[trajstore.Episode]:
    """The episodes over and over, as many as fit in `steps`."""
    for episode in itertools.cycle(episodes):
        steps -= len(episode["reward"])
        if steps < 0:
            return
        yield trajstore.Episode(episode, {"observation": episode["observation"][-1]})


def played(episodes: list[data.Columns]) -> Iterator[tuple[Any, ...]]:
    """The arguments of SB3's `add`, without end."""
    for episode in itertools.cycle(episodes):
        obs, action, reward = (episode[x][:, None] for x in ("observation", "action", "reward"))
        last = len(reward) - 1
        done = np.arange(last + 1)[:, None] == last
        for step in range(last + 1):
            yield (
                obs[step],
                obs[min(step + 1, last)],
                action[step],
                reward[step],
                done[step],
                NO_INFO,
            )


def filled(buffer: TheirBuffer, episodes: list[data.Columns]) -> TheirBuffer:
    """Every page is written, as in a buffer that has been filled step by step."""
    rows = np.concatenate([episode["observation"] for episode in episodes[:4]])
    for name in ("observations", "next_observations"):
        ring = getattr(buffer, name, rows[:0])
        for first in range(0, len(ring), len(rows)):
            ring[first : first + len(rows), 0] = rows[: len(ring) - first]
    for ring in (buffer.actions, buffer.rewards, buffer.dones, buffer.timeouts):
        ring.fill(0)
    buffer.full = True
    return buffer
