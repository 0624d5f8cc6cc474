"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3. Needs the `sb3` extra."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from trajstore import _api
from trajstore._arrays import Array, integer
from trajstore._columns.schema import flatten, nest
from trajstore._display import format_names
from trajstore._storage.location import PathLike
from trajstore._train.n_step import NStep
from trajstore._train.replay import state_for_copy
from trajstore.errors import (
    ArgumentError,
    SchemaError,
    StoreExistsError,
    StoreNotFoundError,
    UnsupportedError,
    needs_extra,
)
from trajstore.numpy import ReplayBuffer as SliceBuffer
from trajstore.store import Store

with needs_extra("sb3"):
    from gymnasium import spaces
    from stable_baselines3.common import buffers
    from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize

__all__ = ["ReplayBuffer"]

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_OPEN: dict[weakref.ref["ReplayBuffer"], SliceBuffer] = {}
"""The open buffers, by their owner. SB3 never closes one, even when it loads another instead."""


class _Form(NamedTuple):
    """The dtype and shape of a column's value at one step. Saved buffers pickle this class."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


class ReplayBuffer(buffers.ReplayBuffer):
    """Keeps the transitions in a store, as episodes, and gives the samples that SB3's own would.

        DQN(..., replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"path": "replay.traj"})

    It supports Box, Discrete, MultiDiscrete, MultiBinary and Dict observations, several
    environments, timeouts and `VecNormalize`. A run repeats with the model's seed. There is no
    `pos`, `full` or `observations` array: use `size()` and `store`.

    The store has the columns `observation`, `action`, `reward`, `terminated` and `truncated`.
    Observations and rewards are stored unnormalised, and the actions of SAC and TD3 are scaled to
    [-1, 1]. An episode that SB3 resets early, as a new `learn()` does, is stored as incomplete.

    The store is opened at the first use, so a model that only predicts touches no file.

    `save_replay_buffer` tags the store, and saves a reference to that version. The first use after
    `load_replay_buffer` restores the version, which drops the later steps. It also closes any other
    model's buffer on that store in this process. A model with a new `path` gets a copy of that
    version there, and the saved store stays as it is.

    Args:
        buffer_size: The store's capacity, in steps of all environments together.
        path: The store. It is refused if it has other columns, or more steps than `buffer_size`.
        resume: Let a new model continue with a store that another run has used. A loaded model
            always may.
        n_steps, gamma: For returns over several steps, as in SB3's `NStepReplayBuffer`. By default
            they are the model's, although SB3 warns that a custom buffer ignores `n_steps`.
        keep_saves: How many of the newest saved buffers can be loaded. By default all can, and
            each keeps its steps on disk.
        encodings, cache_bytes: As for `trajstore.open`.
        flush_seconds: As for `Store.writer`.
        observation_space, action_space, device, n_envs: Stable-Baselines3 passes these itself.
        optimize_memory_usage: Refused: no observation is stored twice in any case.
        handle_timeout_termination: Do not count a time limit as an end, as in Stable-Baselines3.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: PathLike,
        resume: bool = False,
        n_steps: int | None = None,
        gamma: float | None = None,
        keep_saves: int | None = None,
        encodings: Mapping[str, Any] | None = None,
        cache_bytes: int = 256 << 20,
        flush_seconds: float | None = 5,
    ) -> None:
        if optimize_memory_usage:  # It makes the algorithm write into the buffer's arrays.
            raise ArgumentError("leave out optimize_memory_usage: each observation is stored once")
        model = _calling_model(OffPolicyAlgorithm._setup_model)
        n_steps = getattr(model, "n_steps", 1) if n_steps is None else n_steps
        gamma = model.gamma if model and gamma is None else gamma
        self.n_steps, self.gamma = integer("n_steps", n_steps, least=1), gamma
        if self.n_steps > 1 and gamma is None:
            raise ArgumentError("n_steps needs gamma too, in a buffer that no model makes")
        self._observations = _observation_forms(observation_space)
        action = _form("action", action_space)
        self._forms = self._observations | {
            "action": action._replace(dtype=np.dtype(self._maybe_cast_dtype(action.dtype))),
            "reward": _Form(np.dtype(np.float32)),
            "terminated": _Form(np.dtype(bool)),
            "truncated": _Form(np.dtype(bool)),
        }
        rows = max(int(buffer_size) // n_envs, 1)
        # Skip the `__init__` of SB3's ReplayBuffer, which would allocate the arrays.
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        del self.pos, self.full  # They describe a ring of arrays, and there is none.
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination
        self._path, self._flush_seconds = path, flush_seconds
        self._keep_saves = (
            None if keep_saves is None else integer("keep_saves", keep_saves, least=1)
        )
        self._checkpoint: dict[str, Any] | None = None
        """The state of a loaded buffer, until its first use."""
        self._encodings, self._cache_bytes = encodings, cache_bytes
        self._seed = int(np.random.randint(2**31))  # The algorithm's seed= has seeded NumPy.
        self._resumes = resume or bool(model and model.num_timesteps)  # It has been loaded.
        self._no_ends: Array = np.zeros(n_envs, bool)

    @property
    def store(self) -> Store:
        """The store. It has the steps that are committed, which after `flush()` is all of them."""
        return self._buffer._store if self._checkpoint else self._store

    @cached_property
    def _store(self) -> Store:
        capacity = self.buffer_size * self.n_envs
        options: dict[str, Any] = {"encodings": self._encodings, "cache_bytes": self._cache_bytes}
        # The capacity is set only when the store is known to be the buffer's.
        found = _api.open(self._path, "a", **options)
        self._check_columns(found)
        if not self._resumes and _is_in_use(found):
            raise StoreExistsError(
                f"{found.path} is the buffer of another run, with {found.num_steps:,} steps so "
                "far. Give this model a path of its own, or add 'resume': True to "
                "replay_buffer_kwargs to go on with those steps"
            )
        if found.num_steps > capacity:
            raise ArgumentError(
                f"{found.path} has {found.num_steps:,} steps, and buffer_size is {capacity:,}. "
                "Raise it, or evict the rest with "
                f"trajstore.open(path, 'a').set_capacity({capacity})"
            )
        return _api.open(found.path, "a", capacity=capacity, **options)

    def _check_columns(self, store: Store) -> None:
        wanted = {
            name: (form.dtype.name, form.shape, name in self._observations)
            for name, form in self._forms.items()
        }
        found = {name: (x.dtype, x.shape, x.final) for name, x in store.schema.items()}
        if found and found != wanted:
            names = [name for name in wanted | found if wanted.get(name) != found.get(name)]
            raise SchemaError(
                f"{store.path} is not a buffer of these spaces: it differs in the columns "
                f"{format_names(names)}. Give this buffer a path of its own"
            )

    @cached_property
    def _buffer(self) -> SliceBuffer:
        steps = self.n_steps
        timing: dict[str, Any] = {}
        if self.gamma is not None and steps > 1:
            # SB3 wants a termination in `dones`, and not in `discounts`. An offset beyond the
            # episode gives its last value, so these are the flags of a return's last step.
            ends = dict.fromkeys(["terminated", "truncated"], (steps - 1,))
            timing["n_step"] = NStep(steps, self.gamma, terminated=None)
            timing["offsets"] = {"reward": range(steps), **ends}
        # A version cannot be restored while another buffer records episodes in the store.
        for owner, other in list(_OPEN.items()):
            if owner() is None or (self._checkpoint and other._store.path == self._store.path):
                _OPEN.pop(owner).close()
        buffer = SliceBuffer(
            self._store,
            next=["observation"],
            num_envs=self.n_envs,
            flush_seconds=self._flush_seconds,
            autoreset="same_step",
            seed=self._seed,
            **timing,
        )
        if self._checkpoint:
            buffer.load_state_dict(self._checkpoint)
        self._checkpoint, _OPEN[weakref.ref(self)] = None, buffer
        return buffer

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: Array,
        reward: Array,
        done: Array,
        infos: list[dict[str, Any]],
    ) -> None:
        """Add one transition of each environment.

        Args:
            obs, next_obs, action, reward, done, infos: As Stable-Baselines3 passes them, with an
                axis of environments.
        """
        step, following = self._observation_columns(obs), self._observation_columns(next_obs)
        step["action"] = self._column("action", action)
        step["reward"] = self._column("reward", reward)
        ends = step["terminated"] = step["truncated"] = self._no_ends
        if np.count_nonzero(done):
            ends = self._column("terminated", done)
            timeouts = np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
            step["terminated"], step["truncated"] = ends & ~timeouts, ends & timeouts
        self._buffer.add(nest(step), done=ends, next=nest(following))

    def _observation_columns(self, obs: Any) -> dict[str, Array]:
        if not isinstance(obs, dict):
            return {"observation": self._column("observation", obs)}
        given = {f"observation/{key}": values for key, values in obs.items()}
        return {name: self._column(name, given[name]) for name in self._observations}

    def _column(self, name: str, values: Any) -> Array:
        """`values` in the dtype and shape of the column `name`, cast as SB3's buffer casts."""
        dtype, shape = self._forms[name]
        array, shape = np.asarray(values, dtype), (self.n_envs, *shape)
        return array if array.shape == shape else array.reshape(shape)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Transitions, drawn uniformly, and normalised by `env` if it is given.

        Args:
            batch_size: The number of transitions.
        """
        batch = self._buffer.sample(batch_size)
        following = self._observations_in(batch["next"], env)
        dones = batch["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | batch["truncated"]
        samples = DictReplayBufferSamples if isinstance(following, dict) else ReplayBufferSamples
        return samples(
            observations=self._observations_in(batch, env),
            actions=self._tensor(batch["action"].reshape(batch_size, self.action_dim)),
            next_observations=following,
            dones=self._tensor(dones.astype(np.float32)),
            rewards=self._tensor(self._rewards_in(batch, env)),
            discounts=self._tensor(batch["_discount"]) if self.n_steps > 1 else None,
        )

    def _rewards_in(self, batch: dict[str, Any], env: VecNormalize | None) -> Any:
        if self.gamma is None or self.n_steps == 1:
            return self._normalize_reward(batch["reward"], env)
        if env is None or not env.norm_reward:
            return batch["_return"]
        # `VecNormalize` clips each reward, so their sum cannot be normalised instead.
        rewards = env.normalize_reward(batch["reward"]) * batch["_masks"]["reward"]
        return rewards @ self.gamma ** np.arange(self.n_steps, dtype=np.float32)[:, None]

    def _observations_in(self, batch: dict[str, Any], env: VecNormalize | None) -> Any:
        """The observations of slices of one step, normalised and as tensors."""
        stored, shapes = batch["observation"], self.obs_shape
        if not isinstance(shapes, dict):
            return self._tensor(self._normalize_obs(stored.reshape(-1, *shapes), env))
        leaves = flatten(stored)
        raw = {key: leaves[key].reshape(-1, *shape) for key, shape in shapes.items()}
        return {key: self._tensor(x) for key, x in self._normalize_obs(raw, env).items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def size(self) -> int:
        """The number of steps for each environment, as SB3 counts."""
        return len(self._buffer) // self.n_envs

    def reset(self) -> None:
        """Delete every step from the store."""
        store = self.store
        self.close()
        store.delete(store.refresh().episode_ids)

    def flush(self) -> None:
        """Return once every step so far is durable."""
        if "_buffer" in vars(self):
            self._buffer.flush()

    def close(self) -> None:
        """Flush, and leave the running episodes incomplete. A later step begins a new one."""
        if "_buffer" in vars(self):
            self._buffer.close()
            del self._buffer
            _OPEN.pop(weakref.ref(self), None)

    def __getstate__(self) -> dict[str, Any]:
        checkpoint = self._checkpoint or self._buffer.state_dict(self._keep_saves)
        state = vars(self) | {"_path": self._store.path, "_checkpoint": checkpoint}
        state["_saved"] = _Mark(_store_id(self._store))
        return {name: state[name] for name in state.keys() - {"_store", "_buffer"}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _resumes=True)
        try:
            found = _api.open(self._path)
        except StoreNotFoundError as error:
            raise StoreNotFoundError(
                f"a saved buffer only refers to its store, and {error}"
            ) from None
        if _store_id(found) != state["_saved"].store:
            raise StoreNotFoundError(f"the saved buffer's store at {self._path} has been replaced")
        model = _calling_model(OffPolicyAlgorithm.load_replay_buffer)
        if model and model.replay_buffer_class is type(self):
            self._branch(found, model.replay_buffer_kwargs["path"])

    def _branch(self, saved: Store, path: PathLike) -> None:
        """Copy the saved steps to a model's own `path`, unless that is the `saved` store."""
        with suppress(StoreNotFoundError):
            if _store_id(own := _api.open(path)) == _store_id(saved):
                return
            raise StoreExistsError(
                f"the saved buffer's steps are in {saved.path}, and this model has another store, "
                f"{own.path}. Give the model that path to go on there, or a new one for a copy"
            )
        checkpoint = self._checkpoint or {}
        own = _api.open(_api.open(saved.path, at=checkpoint["tag"]).copy(path).path, "a")
        for name in own.tags:  # They would keep the other run's older steps on disk.
            own.untag(name)
        self._path, self._checkpoint = own.path, state_for_copy(checkpoint, own)


class _Mark(NamedTuple):
    """The id of a saved buffer's store. Saved buffers pickle this class."""

    store: str


def _calling_model(method: Callable[..., Any]) -> OffPolicyAlgorithm | None:
    """The model whose `method` is running, if there is one.

    SB3 tells a buffer neither the model's `n_steps`, nor whether the model is new or loaded.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not method.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def _store_id(store: Store) -> str:
    return store._selection.state.store


def _is_in_use(store: Store) -> bool:
    """Whether the store has steps, or a buffer has set its capacity and is yet to commit any."""
    is_new = store._selection.state.next_episode == 0
    return store.num_steps > 0 or (is_new and store.capacity is not None)


def _observation_forms(space: spaces.Space[Any]) -> dict[str, _Form]:
    if not isinstance(space, spaces.Dict):
        return {"observation": _form("observation", space)}
    named = {f"observation/{key}": part for key, part in space.items()}
    return {name: _form(name, part) for name, part in named.items()}


def _form(name: str, space: spaces.Space[Any]) -> _Form:
    if not isinstance(space, _NUMERIC):
        raise UnsupportedError(
            f"the space of {name!r} must be a Box, Discrete, MultiDiscrete or MultiBinary: {space}"
        )
    return _Form(np.dtype(space.dtype), tuple(map(int, space.shape or ())))
