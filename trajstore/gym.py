"""Records what a Gymnasium environment does. Needs the `gym` extra."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import compress
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools, as_array
from trajstore._errors import ArgumentError, ArgumentTypeError, UnsupportedError, needs_extra
from trajstore._store.store import Store

with needs_extra("gym"):
    import gymnasium
    from gymnasium import spaces
    from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

__all__ = ["Record"]

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Record:
    """Wraps a single or a vector environment, and writes every step to a store.

    Row t holds `observation`, the `action` taken there, and the `reward`, `terminated` and
    `truncated` that it led to. The observation has its true final value in every autoreset mode.
    An episode that was reset with a seed has it as the attribute `seed`.

    Args:
        env: With Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple spaces.
        store: A writable store.
        info: Also keep the `info` that came with each observation, the final one too.
        flush_seconds: How long a step may wait before its commit begins.
    """

    def __new__(cls, env: Any = None, *_: Any, **__: Any) -> "Record":
        if cls is Record and not isinstance(env, gymnasium.Env | VectorEnv):
            raise ArgumentTypeError(f"expected a Gymnasium environment, not {env!r}")
        chosen = _RecordVector if isinstance(env, VectorEnv) else _RecordSingle
        return super().__new__(chosen if cls is Record else cls)

    def __init__(
        self, env: Any, store: Store, *, info: bool = False, flush_seconds: float | None = 5
    ) -> None:
        if not isinstance(store, Store):
            raise ArgumentTypeError(f"expected a store from trajstore.open, not {store!r}")
        super().__init__(env)  # type: ignore[call-arg]
        is_vector = isinstance(env, VectorEnv)
        self._observations = env.single_observation_space if is_vector else env.observation_space
        self._actions = env.single_action_space if is_vector else env.action_space
        for space in (self._observations, self._actions):
            _check(space)
        self._count = env.num_envs if is_vector else 1
        self._keeps_info = info
        self._writer = store.writer(self._count, flush_seconds)
        self._seen: dict[str, Any] = {}
        self._is_running = np.zeros(self._count, dtype=bool)
        self._has_gap = False

    def flush(self) -> None:
        """Return once every step so far is durable and can be sampled."""
        self._writer.flush()

    def close(self, **options: Any) -> None:
        """Flush, and close the environment. Episodes that are still running stay incomplete."""
        try:
            self._writer.close()
        finally:
            super().close(**options)  # type: ignore[misc]

    def _observed(self, observation: Any, infos: Sequence[Any]) -> dict[str, Any]:
        """Copies, since an environment may write its next observation over this one."""
        if not self._keeps_info:
            return {"observation": observation}
        return {"observation": observation, "info": np.fromiter(deepcopy(infos), object)}

    def _began(self, where: Bools, seen: dict[str, Any], seeds: Sequence[Any]) -> None:
        if self._keeps_info and self._seen:  # A reset of some says nothing about the others.
            seen["info"][~where] = self._seen["info"][~where]
        attrs = [None if seed is None else {"seed": seed} for seed in compress(seeds, where)]
        self._seen, self._is_running = seen, self._is_running | where
        has_gap, self._has_gap = self._has_gap, True
        self._writer.reset(where, attrs)
        self._has_gap = has_gap and not where.all()

    def _stepped(
        self,
        action: Any,
        outcome: Sequence[Any],
        following: dict[str, Any],
        seen: dict[str, Any],
        resumes: Any,
    ) -> None:
        """`resumes` marks the environments that will take a real step next, even if done now."""
        if not self._seen:
            raise ArgumentError("call reset() on the recording wrapper before step()")
        reward, terminated, truncated = map(as_array, outcome)
        flags = {"terminated": terminated.astype(bool), "truncated": truncated.astype(bool)}
        step = {**self._seen, "action": action, "reward": reward.astype(np.float64), **flags}
        valid, done = self._is_running, flags["terminated"] | flags["truncated"]
        self._seen, self._is_running = seen, (valid & ~done) | resumes
        # A step that could not be written must not leave a hole within an episode.
        has_gap, self._has_gap = self._has_gap, True
        if has_gap:
            self._writer.reset()
        self._writer.add(step, done=done, next=following, valid=None if valid.all() else valid)
        self._has_gap = False


class _RecordSingle(Record, gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observation, info = self.env.reset(seed=seed, options=options)
        seen = self._observed(_stacked(self._observations, [observation]), [info])
        self._began(np.ones(1, dtype=bool), seen, [seed])
        return observation, info

    def step(self, action: Any) -> Any:
        taken = _stacked(self._actions, [action])
        observation, *outcome, info = result = self.env.step(action)
        seen = self._observed(_stacked(self._observations, [observation]), [info])
        # A step after the end is a reset in disguise, as with the Autoreset wrapper.
        self._stepped(taken, [as_array(x)[None] for x in outcome], seen, seen, ~self._is_running)
        return result


class _RecordVector(Record, VectorWrapper):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        where = np.array((options or {}).get("reset_mask", np.ones(self._count)), dtype=bool)
        observation, info = self.env.reset(seed=seed, options=options)
        seen = self._observed(_batched(self._observations, observation), self._each(info))
        if isinstance(seed, int | np.integer):
            seed = range(seed, seed + self._count)
        self._began(where, seen, [None] * self._count if seed is None else seed)
        return observation, info

    def step(self, actions: Any) -> Any:
        taken = _batched(self._actions, actions)
        observation, *outcome, info = result = self.env.step(actions)
        infos = self._each(info)
        following = seen = self._observed(_batched(self._observations, observation), infos)
        # Vector environments of one class share their metadata, so the attribute is surer.
        declared = self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(self.env.unwrapped, "autoreset_mode", declared))
        done = np.logical_or(as_array(outcome[1]), as_array(outcome[2]))
        if mode is AutoresetMode.SAME_STEP and done.any():
            following = self._before_reset(seen, info, done)
        resumes = {AutoresetMode.NEXT_STEP: ~self._is_running, AutoresetMode.SAME_STEP: done}
        self._stepped(taken, outcome, following, seen, resumes.get(mode, False))
        return result

    def _before_reset(self, seen: dict[str, Any], info: Any, done: Bools) -> dict[str, Any]:
        """`SAME_STEP` returns the new episode's observation, and hides the final one in `info`."""
        following = deepcopy(seen)
        finals = _stacked(self._observations, [info["final_obs"][i] for i in np.flatnonzero(done)])
        _assign(following["observation"], done, finals)
        if self._keeps_info:
            infos = np.fromiter(self._each(info.get("final_info", {})), object)
            following["info"][done] = infos[done]
        return following

    def _each(self, info: Any) -> list[Any]:
        """One info for each environment, from a dict of arrays with masks named `_key`."""
        if not self._keeps_info or isinstance(info, list):
            return info if self._keeps_info else []
        infos: list[dict[str, Any]] = [{} for _ in range(self._count)]
        for key, values in info.items():
            is_mask = str(key).startswith("_") and key[1:] in info
            if not is_mask and key not in ("final_obs", "final_info"):
                each = self._each(values) if isinstance(values, Mapping) else values
                for i in np.flatnonzero(info.get(f"_{key}", np.ones(self._count))):
                    infos[i][key] = each[i]
        return infos


def _members(space: Any) -> dict[Any, Any] | None:
    """The subspaces of a Dict or a Tuple."""
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return dict(space.spaces) if isinstance(space, spaces.Dict) else None


def _check(space: Any) -> None:
    if (members := _members(space)) is not None:
        for member in members.values():
            _check(member)
    elif not isinstance(space, (*_NUMERIC, spaces.Text)):
        raise UnsupportedError(
            f"cannot record a {type(space).__name__} space: write its steps with store.writer()"
        )


def _batched(space: Any, batch: Any) -> Any:
    """A copy of a vector environment's batch of values, as columns."""
    if (members := _members(space)) is not None:
        return {str(key): _batched(member, batch[key]) for key, member in members.items()}
    if isinstance(space, spaces.Text):
        return np.fromiter(batch, object)
    values: Array = np.array(as_array(batch))
    values = values.reshape(len(values), *space.shape) if values[0].size == 1 else values
    # The space's dtype, unless that would round: a policy may well act in float64.
    if values.dtype.kind == "f" and space.dtype.kind == "f":
        return values.astype(np.result_type(values, space.dtype), copy=False)
    cast = values.astype(space.dtype, copy=False)
    return cast if np.array_equal(cast, values) else values


def _stacked(space: Any, values: Sequence[Any]) -> Any:
    """A copy of single environments' values, as columns."""
    if (members := _members(space)) is not None:
        return {str(k): _stacked(member, [x[k] for x in values]) for k, member in members.items()}
    return _batched(
        space, values if isinstance(space, spaces.Text) else list(map(as_array, values))
    )


def _assign(columns: Any, where: Bools, rows: Any) -> None:
    if isinstance(columns, dict):
        for key in columns:
            _assign(columns[key], where, rows[key])
    else:
        columns[where] = rows
