"""`Record`, and the wrapper that it becomes for each kind of environment."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints, as_array
from trajstore.errors import ArgumentError, ArgumentTypeError, UnsupportedError, needs_extra
from trajstore.gym._columns import are_equal, assign, batched, check_space, spread, stacked
from trajstore.store import Store

with needs_extra("gym"):
    import gymnasium
    from gymnasium.vector import (
        AsyncVectorEnv,
        AutoresetMode,
        SyncVectorEnv,
        VectorEnv,
        VectorWrapper,
    )

_HIDDEN = ("final_obs", "final_info")


class _Outcome(NamedTuple):
    result: tuple[Any, ...]
    """What `step` returned."""
    following: dict[str, Any]
    """What was seen after the step, before any reset."""
    seen: dict[str, Any]
    """What the next action will answer."""
    resets_itself: bool
    envs: Ints | None = None
    """The environments that `result` has rows for, if not all. The other fields cover all."""


class _Beginning(NamedTuple):
    result: tuple[Any, ...]
    """What `reset` returned."""
    seen: dict[str, Any]
    where: Bools
    attrs: list[Any]
    """For each environment that was reset."""


class Record:
    """Wraps a single or a vector environment, and writes every step to a store.

    Row t holds `observation`, the `action` taken there, and the `reward`, `terminated` and
    `truncated` that it led to. The observation has its true final value in every autoreset mode.
    An episode that was reset with a seed has it as the attribute `seed`.

    Args:
        env: A Gymnasium environment with Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict
            and Tuple spaces. ALE's vector environment may be asynchronous.
        store: The store to write to, open to append.
        info: Also keep the `info` that came with each observation, the final one too.
        flush_seconds: How long a step may wait before its commit begins. With None, time alone
            begins no commit.
    """

    def __new__(cls, env: Any = None, *_: Any, **__: Any) -> "Record":
        if cls is Record and not isinstance(env, gymnasium.Env | VectorEnv):
            raise ArgumentTypeError(f"expected a Gymnasium environment, not {env!r}")
        return super().__new__(_wrapper_for(env) if cls is Record else cls)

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
            check_space(space)
        self._count = env.num_envs if is_vector else 1
        self._rows = env.unwrapped.batch_size if isinstance(self, _RecordAtari) else self._count
        """How many environments one result covers."""
        self._keeps_info = info
        self._writer = store.writer(self._count, flush_seconds)
        self._seen: dict[str, Any] = {}
        self._is_running = np.zeros(self._count, dtype=bool)
        self._has_gap = False

    def flush(self) -> None:
        """Return once every step so far is durable and can be sampled."""
        self._writer.flush()

    def close(self, **options: Any) -> None:
        """Flush, and close the environment. Episodes that are still running stay incomplete.

        Args:
            **options: For the environment's own `close`.
        """
        try:
            self._writer.close()
        finally:
            super().close(**options)  # type: ignore[misc]

    def _observed(self, observation: Any, infos: Sequence[Any]) -> dict[str, Any]:
        """Copies, since an environment may write its next observation over this one."""
        if not self._keeps_info:
            return {"observation": observation}
        return {"observation": observation, "info": np.fromiter(deepcopy(infos), object)}

    def _begin(self, reset: Callable[[], _Beginning]) -> Any:
        """`reset`, and begin new episodes where it did. If it raises, that may be anywhere."""
        was_running, has_gap = self._is_running, self._has_gap
        self._is_running, self._has_gap = np.zeros_like(was_running), True
        result, seen, where, attrs = reset()
        if self._keeps_info and self._seen:  # A reset of some says nothing about the others.
            seen["info"][~where] = self._seen["info"][~where]
        self._seen, self._is_running = seen, was_running | where
        if has_gap:
            self._writer.reset()
        self._writer.reset(where, attrs)
        self._has_gap = False
        return result

    def _check_begun(self) -> None:
        if not self._seen:
            raise ArgumentError("call reset() on the recording wrapper before step()")

    def _record(self, action: Any, step: Callable[[], _Outcome]) -> Any:
        """Take a `step` and write it. Whatever goes wrong, no episode is left with a hole."""
        self._check_begun()
        # Until the step is in, assume the worst: the environment moved on and we missed it.
        before, was_running, has_gap = self._seen, self._is_running, self._has_gap
        self._is_running, self._has_gap = np.zeros_like(was_running), True
        result, following, self._seen, resets_itself, envs = step()
        reward, terminated, truncated = map(as_array, result[1:4])
        outcome: dict[str, Array] = {"reward": reward.astype(np.float64)}
        outcome |= {"terminated": terminated.astype(bool), "truncated": truncated.astype(bool)}
        if not isinstance(self, VectorWrapper):
            outcome = {name: value[None] for name, value in outcome.items()}
        elif envs is not None:
            outcome = spread(outcome, envs, self._count)
        done = outcome["terminated"] | outcome["truncated"]
        # Otherwise the step after the end is a reset in disguise.
        valid, is_running = was_running, ~done | resets_itself
        if envs is not None:  # The others are still at their step.
            has_stepped = np.isin(np.arange(self._count), envs)
            valid, is_running = valid & has_stepped, np.where(has_stepped, is_running, was_running)
        self._is_running = is_running
        if has_gap:
            self._writer.reset()
        row = {**before, "action": action, **outcome}
        self._writer.add(row, done=done, next=following, valid=None if valid.all() else valid)
        self._has_gap = False
        return result


class _RecordSingle(Record, gymnasium.Wrapper[Any, Any, Any, Any]):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        def reset() -> _Beginning:
            observation, info = result = self.env.reset(seed=seed, options=options)
            seen = self._observed(stacked(self._observations, [observation]), [info])
            return _Beginning(result, seen, np.ones(1, dtype=bool), [_seed_attrs(seed)])

        return self._begin(reset)

    def step(self, action: Any) -> Any:
        def step() -> _Outcome:
            result = self.env.step(action)
            seen = self._observed(stacked(self._observations, [result[0]]), [result[4]])
            return _Outcome(result, seen, seen, False)

        return self._record(stacked(self._actions, [action]), step)


class _RecordVector(Record, VectorWrapper):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self._begin(lambda: self._reset(seed, options))

    def step(self, actions: Any) -> Any:
        action = batched(self._actions, actions)
        return self._record(action, lambda: self._outcome(self.env.step(actions)))

    def _reset(self, seed: Any, options: Any) -> _Beginning:
        mask = (options or {}).get("reset_mask", np.ones(self._count))  # The reset removes it.
        observation, info = result = self.env.reset(seed=seed, options=options)
        where, seen = np.array(as_array(mask), dtype=bool), self._seen_in(observation, info)
        if not where.all() and not self._has_left_alone(~where, seen):
            where = np.ones_like(where)
        return _Beginning(result, seen, where, self._attrs(seed, where))

    def _has_left_alone(self, others: Bools, seen: dict[str, Any]) -> bool:
        """A native vector environment may ignore `reset_mask` and reset all, as CartPole's does."""
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) or not self._seen:
            return True
        return are_equal(seen["observation"], self._seen["observation"], others)

    def _attrs(self, seed: Any, where: Bools) -> list[Any]:
        """For each environment that was reset."""
        envs = np.flatnonzero(where).tolist()
        if seed is None:
            return [None] * len(envs)
        if not isinstance(seed, int | np.integer):
            return [_seed_attrs(seed[i]) for i in envs]
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return [{"seed": seed + i} for i in envs]
        # A native vector environment may have one generator for all.
        return [{"seed": seed, "env": i} for i in envs]

    def _seen_in(self, observation: Any, info: Any) -> dict[str, Any]:
        return self._observed(batched(self._observations, observation), self._each(info))

    def _outcome(self, result: tuple[Any, ...]) -> _Outcome:
        observation, _, terminated, truncated, info = result
        following = seen = self._seen_in(observation, info)
        # Vector environments of one class share their metadata, so the attribute is surer.
        declared = self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(self.env.unwrapped, "autoreset_mode", declared))
        done = np.logical_or(as_array(terminated), as_array(truncated))
        if mode is AutoresetMode.SAME_STEP and done.any():
            following = self._before_reset(seen, info, done)
        return _Outcome(result, following, seen, mode is AutoresetMode.SAME_STEP)

    def _before_reset(self, seen: dict[str, Any], info: Any, done: Bools) -> dict[str, Any]:
        """`SAME_STEP` returns the new episode's observation, and hides the final one in `info`."""
        following, ended = deepcopy(seen), np.flatnonzero(done)
        is_list = isinstance(info, list)
        finals = [info[i]["final_obs"] if is_list else info["final_obs"][i] for i in ended]
        assign(following["observation"], done, stacked(self._observations, finals))
        if self._keeps_info:
            if is_list:
                infos = [own.get("final_info", {}) for own in info]
            else:
                infos = info.get("final_info", {})
            following["info"][done] = np.fromiter(self._each(infos), object)[done]
        return following

    def _each(self, info: Any) -> list[Any]:
        """One info for each environment, from a dict of arrays with masks named `_key`."""
        if not self._keeps_info:
            return []
        if isinstance(info, list):
            return [{key: own[key] for key in own if key not in _HIDDEN} for own in info]
        infos: list[dict[str, Any]] = [{} for _ in range(self._rows)]
        for key, values in info.items():
            is_mask = str(key).startswith("_") and key[1:] in info
            if not is_mask and key not in _HIDDEN:
                each = self._each(values) if isinstance(values, Mapping) else values
                for i in np.flatnonzero(info.get(f"_{key}", np.ones(self._rows))):
                    infos[i][key] = each[i]
        return infos


class _RecordAtari(_RecordVector):
    """ALE's own vector environment, which can also take a step in two halves."""

    _sent: Any = None
    """The actions that the next `recv` is to record."""

    def send(self, actions: Any) -> None:
        """Give actions to the environments whose results came last."""
        action = self._action_rows(actions)
        self.env.send(actions)  # type: ignore[attr-defined]
        self._sent = action

    def recv(self) -> Any:
        """Wait for the next results, and record them."""
        if self._sent is None:
            raise ArgumentError("call send() on the recording wrapper before recv()")
        action, self._sent = self._sent, None
        return self._record(action, lambda: self._outcome(self.env.recv()))  # type: ignore[attr-defined]

    def step(self, actions: Any) -> Any:
        action = self._action_rows(actions)
        return self._record(action, lambda: self._outcome(self.env.step(actions)))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self._sent is not None:
            raise ArgumentError("call recv() before reset(), since a step is under way")
        return super().reset(seed=seed, options=options)

    def _action_rows(self, actions: Any) -> Any:
        """A row for each environment."""
        self._check_begun()
        if self._sent is not None:
            raise ArgumentError("call recv() before sending more actions")
        return batched(self._actions, actions)

    def _attrs(self, seed: Any, where: Bools) -> list[Any]:
        """ALE deals seeds to only the environments that it resets, and takes -1 for none."""
        if isinstance(seed, np.ndarray):
            return [_seed_attrs(own if own >= 0 else None) for own in seed.tolist()]
        if seed is not None and not where.all():
            return [{"seed": seed + rank} for rank in range(where.sum())]
        return super()._attrs(seed, where)


class _RecordAtariAsync(_RecordAtari):
    """With `batch_size < num_envs`, a result is that of whichever environments were ready first.

    `info["env_id"]` names them, and the next actions go to them. So each environment's latest
    observation and action are kept until its own result comes.
    """

    _latest: Ints
    """The environments of the latest result."""
    _pending: Any = None
    """Each environment's latest action."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self._seen:
            raise UnsupportedError(
                "with batch_size < num_envs, ALE mixes the results of a second reset() with those "
                "of steps still under way: let episodes reset themselves, or make a new environment"
            )
        return super().reset(seed=seed, options=options)

    def _reset(self, seed: Any, options: Any) -> _Beginning:
        observation, info = result = self.env.reset(seed=seed, options=options)
        self._note_arrival(info)
        seen = spread(self._seen_in(observation, info), self._latest, self._count)
        everywhere = np.ones(self._count, dtype=bool)
        return _Beginning(result, seen, everywhere, self._attrs(seed, everywhere))

    def _begin(self, reset: Callable[[], _Beginning]) -> Any:
        result = super()._begin(reset)
        # The first observations of the others come later, as a step that only resets does.
        self._is_running = np.isin(np.arange(self._count), self._latest)
        return result

    def _action_rows(self, actions: Any) -> Any:
        rows = super()._action_rows(actions)
        self._pending = spread(rows, self._latest, self._count, self._pending)
        return self._pending

    def _outcome(self, result: tuple[Any, ...]) -> _Outcome:
        self._note_arrival(result[4])
        own, envs = super()._outcome(result), self._latest
        seen = spread(own.seen, envs, self._count, self._seen)
        is_same = own.following is own.seen
        following = seen if is_same else spread(own.following, envs, self._count)
        return _Outcome(result, following, seen, own.resets_itself, envs)

    def _note_arrival(self, info: Any) -> None:
        self._latest = np.array(info["env_id"], np.int64)
        if len(np.unique(self._latest)) < len(self._latest):
            raise UnsupportedError(
                "ALE gave two results of one environment at once, as it does after a second "
                "reset() with batch_size < num_envs: wrap an environment that has not been reset"
            )


def _wrapper_for(env: Any) -> type[Record]:
    if not isinstance(env, VectorEnv):
        return _RecordSingle
    native: Any = env.unwrapped
    if not hasattr(native, "ale"):
        return _RecordVector
    return _RecordAtariAsync if native.batch_size < native.num_envs else _RecordAtari


def _seed_attrs(seed: Any) -> dict[str, Any] | None:
    return None if seed is None else {"seed": seed}
