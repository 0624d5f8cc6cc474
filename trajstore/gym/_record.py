"""`Record`, and the wrapper that it becomes for each kind of environment."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints, as_array
from trajstore.errors import ArgumentError, ArgumentTypeError, UnsupportedError, needs_extra
from trajstore.gym._space_columns import (
    assign_rows,
    batch_to_columns,
    check_space,
    rows_are_equal,
    scatter_rows,
    values_to_columns,
)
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

_FINAL_KEYS = ("final_obs", "final_info")


class _StepResult(NamedTuple):
    result: tuple[Any, ...]
    """What `step` returned."""
    following: dict[str, Any]
    """The observation and info after the step, before any automatic reset."""
    observed: dict[str, Any]
    """The observation and info on which the next action will be taken."""
    resets_itself: bool
    """Whether an environment that is done has been reset within this same step."""
    envs: Ints | None = None
    """The environments that `result` has rows for, if not all. The other fields cover all."""


class _ResetResult(NamedTuple):
    result: tuple[Any, ...]
    """What `reset` returned."""
    observed: dict[str, Any]
    where: Bools
    """Which environments were reset."""
    attrs: list[Any]
    """The attributes of each new episode."""


class Record:
    """Wraps a single or a vector environment, and writes every step to a store.

    Row t holds `observation`, the `action` taken there, and the `reward`, `terminated` and
    `truncated` that it led to. The observation has its true final value in every autoreset mode.
    A call that only resets an environment is not stored.

    Values take their space's dtype, unless that would round them, and the reward is float64. The
    first step fixes the dtypes. A Tuple space's columns are named "0", "1" and so on.

    An episode that was reset with a seed has it as the attribute `seed`. A native vector
    environment may use one seed for all, so its episodes also get their index as `env`.

    A reset in mid-episode leaves that episode incomplete. With `options={"reset_mask": mask}`, the
    other episodes go on, unless the environment ignores the mask. If `step` or `reset` raises, all
    running episodes are left incomplete, and the failed step is not stored.

    ALE's vector environment is asynchronous if its `batch_size` is below `num_envs`. Call the
    wrapper's `step`, or its `send` and `recv` in turn. In that mode, wrap a new environment and
    reset it only once, with no mask.

    Args:
        env: A Gymnasium environment with Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict
            and Tuple spaces.
        store: The store to write to, open to append.
        info: Add the JSON column `info`. Row t holds the info that came with observation t, and
            the final value holds the last one. Under `SAME_STEP` that is `final_info`, and the
            other keys go to row 0 of the next episode.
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
        self._num_envs = env.num_envs if is_vector else 1
        is_atari = isinstance(self, _RecordAtari)
        self._envs_per_result = env.unwrapped.batch_size if is_atari else self._num_envs
        self._keeps_info = info
        # The wrapper itself marks the rows that only reset, in every mode.
        self._writer = store.writer(self._num_envs, flush_seconds, autoreset="disabled")
        self._observed: dict[str, Any] = {}
        """The observation and info on which the next action will be taken."""
        self._is_running = np.zeros(self._num_envs, dtype=bool)
        self._has_gap = False
        """Whether an error may have lost a step or a reset, so that all episodes must end."""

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

    def _observe(self, observation: Any, infos: Sequence[Any]) -> dict[str, Any]:
        """The columns of an observation. Infos are copied, since an environment may reuse them."""
        if not self._keeps_info:
            return {"observation": observation}
        return {"observation": observation, "info": np.fromiter(deepcopy(infos), object)}

    def _record_reset(self, reset: Callable[[], _ResetResult]) -> Any:
        """Call `reset`, and begin new episodes where it reset.

        If it raises, any environment may have been reset, so all running episodes end.
        """
        was_running, has_gap = self._is_running, self._has_gap
        self._is_running, self._has_gap = np.zeros_like(was_running), True
        result, observed, where, attrs = reset()
        if self._keeps_info and self._observed:  # Environments that were not reset keep their info.
            observed["info"][~where] = self._observed["info"][~where]
        self._observed, self._is_running = observed, was_running | where
        if has_gap:
            self._writer.reset()
        self._writer.reset(where, attrs)
        self._has_gap = False
        return result

    def _check_was_reset(self) -> None:
        if not self._observed:
            raise ArgumentError("call reset() on the recording wrapper before step()")

    def _record_step(self, action: Any, step: Callable[[], _StepResult]) -> Any:
        """Call `step` and write the result. Whatever fails, no episode is left with a hole."""
        self._check_was_reset()
        # Until the step is written, assume that the environment has moved on and we missed it.
        before, was_running, has_gap = self._observed, self._is_running, self._has_gap
        self._is_running, self._has_gap = np.zeros_like(was_running), True
        result, following, self._observed, resets_itself, envs = step()
        reward, terminated, truncated = map(as_array, result[1:4])
        outcome: dict[str, Array] = {"reward": reward.astype(np.float64)}
        outcome |= {"terminated": terminated.astype(bool), "truncated": truncated.astype(bool)}
        if not isinstance(self, VectorWrapper):
            outcome = {name: value[None] for name, value in outcome.items()}
        elif envs is not None:
            outcome = scatter_rows(outcome, envs, self._num_envs)
        done = outcome["terminated"] | outcome["truncated"]
        # Unless an environment resets itself at once, its next `step` is only a reset.
        valid, is_running = was_running, ~done | resets_itself
        if envs is not None:  # The other environments have not finished their step.
            has_stepped = np.isin(np.arange(self._num_envs), envs)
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
        def reset() -> _ResetResult:
            observation, info = result = self.env.reset(seed=seed, options=options)
            observed = self._observe(values_to_columns(self._observations, [observation]), [info])
            return _ResetResult(result, observed, np.ones(1, dtype=bool), [_seed_attrs(seed)])

        return self._record_reset(reset)

    def step(self, action: Any) -> Any:
        def step() -> _StepResult:
            result = self.env.step(action)
            observed = self._observe(
                values_to_columns(self._observations, [result[0]]), [result[4]]
            )
            return _StepResult(result, observed, observed, False)

        return self._record_step(values_to_columns(self._actions, [action]), step)


class _RecordVector(Record, VectorWrapper):
    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        return self._record_reset(lambda: self._reset(seed, options))

    def step(self, actions: Any) -> Any:
        action = batch_to_columns(self._actions, actions)
        return self._record_step(action, lambda: self._step_result(self.env.step(actions)))

    def _reset(self, seed: Any, options: Any) -> _ResetResult:
        # Read the mask first, since `reset` removes it from `options`.
        mask = (options or {}).get("reset_mask", np.ones(self._num_envs))
        observation, info = result = self.env.reset(seed=seed, options=options)
        where = np.array(as_array(mask), dtype=bool)
        observed = self._observe_batch(observation, info)
        if not where.all() and not self._kept_running(~where, observed):
            where = np.ones_like(where)
        return _ResetResult(result, observed, where, self._reset_attrs(seed, where))

    def _kept_running(self, others: Bools, observed: dict[str, Any]) -> bool:
        """Whether a partial reset left the environments `others` as they were.

        A native vector environment may ignore `reset_mask` and reset all, as CartPole's does.
        """
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv) or not self._observed:
            return True
        return rows_are_equal(observed["observation"], self._observed["observation"], others)

    def _reset_attrs(self, seed: Any, where: Bools) -> list[Any]:
        """The attributes of the new episode of each environment that was reset."""
        envs = np.flatnonzero(where).tolist()
        if seed is None:
            return [None] * len(envs)
        if not isinstance(seed, int | np.integer):
            return [_seed_attrs(seed[i]) for i in envs]
        if isinstance(self.env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
            return [{"seed": seed + i} for i in envs]
        # A native vector environment may have one generator for all.
        return [{"seed": seed, "env": i} for i in envs]

    def _observe_batch(self, observation: Any, info: Any) -> dict[str, Any]:
        return self._observe(
            batch_to_columns(self._observations, observation), self._infos_by_env(info)
        )

    def _step_result(self, result: tuple[Any, ...]) -> _StepResult:
        observation, _, terminated, truncated, info = result
        following = observed = self._observe_batch(observation, info)
        # Vector environments of one class share their metadata, so prefer the attribute.
        declared = self.env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        mode = AutoresetMode(getattr(self.env.unwrapped, "autoreset_mode", declared))
        done = np.logical_or(as_array(terminated), as_array(truncated))
        if mode is AutoresetMode.SAME_STEP and done.any():
            following = self._final_observed(observed, info, done)
        return _StepResult(result, following, observed, mode is AutoresetMode.SAME_STEP)

    def _final_observed(self, observed: dict[str, Any], info: Any, done: Bools) -> dict[str, Any]:
        """`observed`, with the final observation and info of each environment that is `done`.

        `SAME_STEP` returns the new episode's observation, and puts the final one in `info`.
        """
        following, ended = deepcopy(observed), np.flatnonzero(done)
        is_list = isinstance(info, list)
        finals = [info[i]["final_obs"] if is_list else info["final_obs"][i] for i in ended]
        assign_rows(following["observation"], done, values_to_columns(self._observations, finals))
        if self._keeps_info:
            if is_list:
                infos = [own.get("final_info", {}) for own in info]
            else:
                infos = info.get("final_info", {})
            following["info"][done] = np.fromiter(self._infos_by_env(infos), object)[done]
        return following

    def _infos_by_env(self, info: Any) -> list[Any]:
        """One info for each environment, from a dict of arrays with masks named `_key`."""
        if not self._keeps_info:
            return []
        if isinstance(info, list):
            return [{key: own[key] for key in own if key not in _FINAL_KEYS} for own in info]
        infos: list[dict[str, Any]] = [{} for _ in range(self._envs_per_result)]
        for key, values in info.items():
            is_mask = str(key).startswith("_") and key[1:] in info
            if not is_mask and key not in _FINAL_KEYS:
                each = self._infos_by_env(values) if isinstance(values, Mapping) else values
                for i in np.flatnonzero(info.get(f"_{key}", np.ones(self._envs_per_result))):
                    infos[i][key] = each[i]
        return infos


class _RecordAtari(_RecordVector):
    """ALE's own vector environment, which can also take a step in two halves."""

    _sent_actions: Any = None
    """The actions that the next `recv` is to record."""

    def send(self, actions: Any) -> None:
        """Give actions to the environments whose results came last."""
        action = self._action_rows(actions)
        self.env.send(actions)  # type: ignore[attr-defined]
        self._sent_actions = action

    def recv(self) -> Any:
        """Wait for the next results, and record them."""
        if self._sent_actions is None:
            raise ArgumentError("call send() on the recording wrapper before recv()")
        action, self._sent_actions = self._sent_actions, None
        return self._record_step(action, lambda: self._step_result(self.env.recv()))  # type: ignore[attr-defined]

    def step(self, actions: Any) -> Any:
        action = self._action_rows(actions)
        return self._record_step(action, lambda: self._step_result(self.env.step(actions)))

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self._sent_actions is not None:
            raise ArgumentError("call recv() before reset(), since a step is under way")
        return super().reset(seed=seed, options=options)

    def _action_rows(self, actions: Any) -> Any:
        """Check that actions may be sent now, and return them with a row for each environment."""
        self._check_was_reset()
        if self._sent_actions is not None:
            raise ArgumentError("call recv() before sending more actions")
        return batch_to_columns(self._actions, actions)

    def _reset_attrs(self, seed: Any, where: Bools) -> list[Any]:
        """ALE gives seeds only to the environments that it resets, and -1 means no seed."""
        if isinstance(seed, np.ndarray):
            return [_seed_attrs(own if own >= 0 else None) for own in seed.tolist()]
        if seed is not None and not where.all():
            return [{"seed": seed + rank} for rank in range(where.sum())]
        return super()._reset_attrs(seed, where)


class _RecordAtariAsync(_RecordAtari):
    """With `batch_size < num_envs`, a result covers the environments that were ready first.

    `info["env_id"]` names them, and the next actions go to them. So each environment's latest
    observation and action are kept until its own result comes.
    """

    _latest_envs: Ints
    """The environments of the latest result."""
    _pending_actions: Any = None
    """Each environment's latest action."""

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if self._observed:
            raise UnsupportedError(
                "with batch_size < num_envs, ALE mixes the results of a second reset() with those "
                "of steps still under way: let episodes reset themselves, or make a new environment"
            )
        return super().reset(seed=seed, options=options)

    def _reset(self, seed: Any, options: Any) -> _ResetResult:
        observation, info = result = self.env.reset(seed=seed, options=options)
        self._set_latest_envs(info)
        observed = scatter_rows(
            self._observe_batch(observation, info), self._latest_envs, self._num_envs
        )
        everywhere = np.ones(self._num_envs, dtype=bool)
        return _ResetResult(result, observed, everywhere, self._reset_attrs(seed, everywhere))

    def _record_reset(self, reset: Callable[[], _ResetResult]) -> Any:
        result = super()._record_reset(reset)
        # The other environments' first observations come later, as steps that only reset.
        self._is_running = np.isin(np.arange(self._num_envs), self._latest_envs)
        return result

    def _action_rows(self, actions: Any) -> Any:
        rows = super()._action_rows(actions)
        self._pending_actions = scatter_rows(
            rows, self._latest_envs, self._num_envs, self._pending_actions
        )
        return self._pending_actions

    def _step_result(self, result: tuple[Any, ...]) -> _StepResult:
        self._set_latest_envs(result[4])
        own, envs = super()._step_result(result), self._latest_envs
        observed = scatter_rows(own.observed, envs, self._num_envs, self._observed)
        is_same = own.following is own.observed
        following = observed if is_same else scatter_rows(own.following, envs, self._num_envs)
        return _StepResult(result, following, observed, own.resets_itself, envs)

    def _set_latest_envs(self, info: Any) -> None:
        self._latest_envs = np.array(info["env_id"], np.int64)
        if len(np.unique(self._latest_envs)) < len(self._latest_envs):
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
