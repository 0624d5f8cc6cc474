"""A replay buffer for Stable-Baselines3's DQN, SAC and TD3. Needs the `sb3` extra."""

import inspect
import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from trajstore import _api
from trajstore._arrays import Array, integer
from trajstore._columns.schema import flatten, nest
from trajstore._display import format_names
from trajstore._storage.location import PathLike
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


class _Form(NamedTuple):
    """The dtype and shape of a column's value at one step. Saved buffers pickle this class."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()


class ReplayBuffer(buffers.ReplayBuffer):
    """Keeps the transitions in a store, as episodes, and gives the samples that SB3's own would.

        DQN(..., replay_buffer_class=ReplayBuffer, replay_buffer_kwargs={"path": "replay.traj"})

    The store is opened at the first use, so loading a model only to run it touches no file. A
    pickle, as `save_replay_buffer` makes, flushes the buffer and refers to the store.

    Args:
        buffer_size: The store's capacity, in steps of all environments together.
        path: The store. One that another run has used is refused, unless the model was loaded.
        resume: Let a new model go on with the steps that the store has.
        n_steps, gamma: For returns over several steps, as in SB3's `NStepReplayBuffer`. By default
            they are the model's.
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
        encodings: Mapping[str, Any] | None = None,
        cache_bytes: int = 256 << 20,
        flush_seconds: float | None = 5,
    ) -> None:
        if optimize_memory_usage:  # It makes the algorithm write into the buffer's arrays.
            raise ArgumentError("leave out optimize_memory_usage: each observation is stored once")
        model = _calling_model()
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
        self._encodings, self._cache_bytes = encodings, cache_bytes
        self._seed = int(np.random.randint(2**31))  # The algorithm's seed= has seeded NumPy.
        self._resumes = resume or bool(model and model.num_timesteps)  # It has been loaded.
        self._no_ends: Array = np.zeros(n_envs, bool)

    @cached_property
    def store(self) -> Store:
        """The store. It has the steps that are committed, which after `flush()` is all of them."""
        capacity = self.buffer_size * self.n_envs
        options: dict[str, Any] = {"encodings": self._encodings, "cache_bytes": self._cache_bytes}
        # The capacity is set only when the store is known to be the buffer's.
        found = _api.open(self._path, "a", **options)
        self._check_columns(found)
        if not self._resumes and _is_in_use(found):
            raise StoreExistsError(
                f"{found.path} is the buffer of another run, with {found.num_steps:,} steps so "
                "far. "
                "Give this model a path of its own, or add 'resume': True to replay_buffer_kwargs "
                "to go on with those steps"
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
        timing: dict[str, Any] = {"next": ["observation"]}
        if steps > 1:  # An offset beyond the episode gives its last value, or its final one.
            ends = dict.fromkeys(["terminated", "truncated"], (steps - 1,))
            timing = {"offsets": {"observation": (0, steps), "reward": range(steps), **ends}}
        return SliceBuffer(
            self.store,
            num_envs=self.n_envs,
            flush_seconds=self._flush_seconds,
            autoreset="same_step",
            seed=self._seed,
            **timing,
        )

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
        rewards, discounts = self._normalize_reward(batch["reward"], env), None
        if self.gamma is None or self.n_steps == 1:
            observations = self._observations_in(batch, 0, env)
            following = self._observations_in(batch["next"], 0, env)
        else:
            observations, following = (self._observations_in(batch, at, env) for at in (0, 1))
            powers = np.float32(self.gamma) ** np.arange(self.n_steps + 1, dtype=np.float32)
            is_taken = batch["_masks"]["reward"]
            rewards = (rewards * powers[:-1] * is_taken).sum(axis=1, keepdims=True)
            discounts = self._tensor(powers[is_taken.sum(axis=1, keepdims=True)])
        dones = batch["terminated"]
        if not self.handle_timeout_termination:
            dones = dones | batch["truncated"]
        samples = DictReplayBufferSamples if isinstance(following, dict) else ReplayBufferSamples
        return samples(
            observations=observations,
            actions=self._tensor(batch["action"].reshape(batch_size, self.action_dim)),
            next_observations=following,
            dones=self._tensor(dones.astype(np.float32)),
            rewards=self._tensor(rewards),
            discounts=discounts,
        )

    def _observations_in(self, batch: dict[str, Any], step: int, env: VecNormalize | None) -> Any:
        """The observations at position `step` of each slice, normalised and as tensors."""

        def at_step(slices: Array, shape: tuple[int, ...]) -> Array:
            return np.ascontiguousarray(slices[:, step]).reshape(len(slices), *shape)

        stored, shapes = batch["observation"], self.obs_shape
        if not isinstance(shapes, dict):
            return self._tensor(self._normalize_obs(at_step(stored, shapes), env))
        leaves = flatten(stored)
        raw = {key: at_step(leaves[key], shape) for key, shape in shapes.items()}
        return {key: self._tensor(x) for key, x in self._normalize_obs(raw, env).items()}

    def _tensor(self, array: Any) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.to(self.device)

    def size(self) -> int:
        """The number of steps for each environment, as SB3 counts."""
        return len(self._buffer) // self.n_envs

    def reset(self) -> None:
        """Delete every step from the store."""
        self.close()
        self.store.delete(self.store.refresh().episode_ids)

    def flush(self) -> None:
        """Return once every step so far is durable."""
        if "_buffer" in vars(self):
            self._buffer.flush()

    def close(self) -> None:
        """Flush, and leave the running episodes incomplete. A later step begins a new one."""
        if "_buffer" in vars(self):
            self._buffer.close()
            del self._buffer

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        state = vars(self) | {"_path": self.store.path, "_saved": _Mark.of(self.store)}
        kept = state.keys() - {"store", "_buffer"}
        return {name: state[name] for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _resumes=True)
        saved = state["_saved"]
        try:
            found = _Mark.of(_api.open(self._path))
        except StoreNotFoundError as error:
            raise StoreNotFoundError(
                f"a saved buffer only refers to its store, and {error}"
            ) from None
        if found.store != saved.store:
            raise StoreNotFoundError(f"the saved buffer's store at {self._path} has been replaced")
        if found != saved:
            warnings.warn(
                f"{self._path} has changed since the buffer was saved with {saved.steps:,} steps. "
                f"The buffer goes on with the {found.steps:,} that it has now",
                stacklevel=2,
            )


class _Mark(NamedTuple):
    """A summary that changes when a store's steps change. Saved buffers pickle this class.

    The commit number would not do, since compaction raises it too.
    """

    store: str
    steps: int
    next_episode: int
    stops: int

    @staticmethod
    def of(store: Store) -> "_Mark":
        selection = store.refresh()._selection
        state, stops = selection.state, int(selection.episodes.stop.sum())
        return _Mark(state.store, store.num_steps, state.next_episode, stops)


def _calling_model() -> OffPolicyAlgorithm | None:
    """The model that is making a buffer, if one is.

    SB3 tells a buffer neither the model's `n_steps`, nor whether the model is new or loaded.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not OffPolicyAlgorithm._setup_model.__code__:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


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
