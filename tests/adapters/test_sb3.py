import gc
import io
import pickle
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import trajstore
from trajstore.sb3 import ReplayBuffer

BOX = spaces.Box(0, 1e6, (2,), np.float32)
SPACES = {
    "box": BOX,
    "discrete": spaces.Discrete(1000),
    "dict": spaces.Dict(
        {
            "arm/state": BOX,
            "cell": spaces.Discrete(1000),
            "depth": spaces.Box(0, 1e6, (2, 3), np.float64),
        }
    ),
}
TORQUES = spaces.Box(-1, 1, (2,), np.float64)


class Counting(gymnasium.Env):
    """No observation or reward comes twice. Episodes end by turns in a timeout and a failure."""

    def __init__(self, observation_space, action_space, first):
        self.observation_space, self.action_space = observation_space, action_space
        self.count, self.episode = first, 0

    def observed(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observed(part) for key, part in space.items()}
        return np.full(space.shape, self.count, space.dtype)

    def reset(self, *, seed=None, options=None):
        self.count, self.episode = self.count + 1, self.episode + 1
        self.left = 2 + self.count % 7
        return self.observed(self.observation_space), {}

    def step(self, action):
        self.count, self.left = self.count + 1, self.left - 1
        ends = [not self.left and self.episode % 2 == kind for kind in (0, 1)]
        return self.observed(self.observation_space), float(self.count), *ends, {}


def envs(space=BOX, actions=TORQUES, count=1):
    return DummyVecEnv([lambda i=i: Counting(space, actions, 300 * i) for i in range(count)])


def made(algorithm, env, path, buffer_size=1000, learning_starts=10, **options):
    return algorithm(
        "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy",
        env,
        buffer_size=buffer_size,
        learning_starts=learning_starts,
        batch_size=8,
        train_freq=4,
        policy_kwargs={"net_arch": [8]},
        replay_buffer_class=ReplayBuffer,
        replay_buffer_kwargs={"path": path, **options},
        seed=0,
    )


def shadowed(model, kind, **options):
    """One of SB3's buffers, which gets every transition that the model's does."""
    theirs = kind(1000, model.observation_space, model.action_space, n_envs=model.n_envs, **options)
    add = model.replay_buffer.add
    model.replay_buffer.add = lambda *given: (theirs.add(*deepcopy(given)), add(*given))
    return theirs


def distinct(buffer, env=None):
    """Every transition, by field, in the order of the observations."""
    samples, leaves = buffer.sample(5000, env), {}
    for name, field in samples._asdict().items():
        parts = field if isinstance(field, dict) else {"": field}
        leaves |= {(name, key): part for key, part in parts.items() if part is not None}
    first = leaves[min(key for key in leaves if key[0] == "observations")]
    _, rows = np.unique(first.reshape(5000, -1)[:, 0], return_index=True)
    return {name: leaf[rows] for name, leaf in leaves.items()}


@pytest.mark.parametrize(
    ("algorithm", "space", "count", "normalizes", "handles_timeouts"),
    [
        (DQN, "box", 1, False, True),
        (DQN, "discrete", 3, False, True),
        (DQN, "dict", 2, False, False),
        (SAC, "box", 3, True, True),
        (SAC, "dict", 1, False, True),
        (TD3, "dict", 2, True, True),
    ],
)
def test_training_gets_the_samples_of_sb3s_own_buffer(
    path, no_sync, algorithm, space, count, normalizes, handles_timeouts
):
    env = envs(SPACES[space], spaces.Discrete(3) if algorithm is DQN else TORQUES, count)
    if normalizes:
        env = VecNormalize(env, norm_obs_keys=["arm/state", "depth"] if space == "dict" else None)
    options = {"handle_timeout_termination": handles_timeouts}
    model = made(algorithm, env, path, **options)
    kind = buffers.DictReplayBuffer if space == "dict" else buffers.ReplayBuffer
    ours, theirs = model.replay_buffer, shadowed(model, kind, **options)
    for call in range(4):  # Each resets the environments without a done.
        model.learn(12 * count)
        if call == 1:
            ours.flush()
    assert model._n_updates
    for settle in (lambda: None, ours.close):
        settle()
        assert ours.size() == theirs.size() == 48
        assert type(ours.sample(1)) is type(theirs.sample(1))
        found, expected = (distinct(x, model.get_vec_normalize_env()) for x in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not ours.store.episodes()["complete"].all()
    assert set(ours.store.to_pandas().groupby(["terminated", "truncated"]).groups) == {
        (False, False),
        (False, True),
        (True, False),
    }


@pytest.mark.parametrize("normalizes", [False, True])
def test_returns_over_several_steps_are_those_of_sb3(path, no_sync, normalizes):
    env, options = envs(count=2), {"n_steps": 3, "gamma": 0.9}
    model = made(SAC, VecNormalize(env, clip_reward=0.5) if normalizes else env, path, **options)
    ours, theirs = model.replay_buffer, shadowed(model, buffers.NStepReplayBuffer, **options)
    model.learn(100)
    ours.flush()
    model.learn(8, reset_num_timesteps=False)
    for settle in (lambda: None, ours.close):
        settle()
        found, expected = (distinct(x, model.get_vec_normalize_env()) for x in (ours, theirs))
        torch.testing.assert_close(found, expected)
        assert len(found["discounts", ""].unique()) == 3


@pytest.mark.filterwarnings("ignore:`n_steps=3` is ignored")
def test_the_models_n_steps_and_gamma_reach_its_buffer(path, no_sync):
    options = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": path}}
    buffer = TD3("MlpPolicy", envs(), n_steps=3, gamma=0.5, **options).learn(30).replay_buffer
    buffer.close()
    assert buffer.sample(500).discounts.unique().tolist() == [0.125, 0.25, 0.5]


def test_transitions_that_do_not_follow_one_another_keep_their_next_observations(path, no_sync):
    buffer = ReplayBuffer(100, BOX, spaces.Discrete(2), n_envs=2, path=path)
    obs = np.zeros((2, 2), np.float32)
    for step in range(20):
        obs[:] = [[step], [100 + 3 * step]]
        buffer.add(obs, obs + 1, np.zeros(2), np.zeros(2), np.zeros(2), [{}, {}])
    buffer.close()
    samples = buffer.sample(500)
    assert (samples.next_observations == samples.observations + 1).all()
    assert sorted(episode.length for episode in buffer.store) == [1] * 20 + [20]


def test_buffer_size_keeps_the_newest_steps_and_reset_deletes_them(path, no_sync):
    model = made(TD3, envs(count=2), path, buffer_size=64, learning_starts=1000).learn(400)
    buffer = model.replay_buffer
    buffer.flush()
    assert buffer.size() == 32 == buffer.buffer_size
    assert (buffer.sample(500).rewards % 300).min() > 180
    buffer.reset()
    assert buffer.size() == trajstore.open(path).num_steps == 0
    model.learn(8, reset_num_timesteps=False)
    assert buffer.size() == 4
    buffer.close()


def test_a_model_with_a_new_path_goes_on_with_a_copy_of_a_saved_buffer(path, tmp_path, no_sync):
    first = made(SAC, envs(count=2), path, buffer_size=16).learn(8)
    first.save_replay_buffer(tmp_path / "older")
    first.learn(18, reset_num_timesteps=False).save_replay_buffer(tmp_path / "buffer")
    expected = first.replay_buffer.sample(100)
    first.learn(4, reset_num_timesteps=False).replay_buffer.flush()
    before = trajstore.open(path).to_pandas()

    second = made(SAC, envs(count=2), tmp_path / "other")
    second.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(second.replay_buffer.sample(100), expected, rtol=0, atol=0)
    assert len(second.replay_buffer.store.tags) == 1
    second.learn(4).save(tmp_path / "model")
    second.save_replay_buffer(tmp_path / "branch")
    second.replay_buffer.close()
    assert trajstore.open(path).to_pandas().equals(before)
    resumed = SAC.load(tmp_path / "model", envs(count=2))
    resumed.load_replay_buffer(tmp_path / "branch")
    assert resumed.replay_buffer.size() == 8
    assert resumed.replay_buffer.store.path == str(tmp_path / "other")

    with pytest.raises(FileExistsError, match="this model has another store"):
        resumed.load_replay_buffer(io.BytesIO((tmp_path / "buffer.pkl").read_bytes()))
    first.learn(4, reset_num_timesteps=False).replay_buffer.close()


def test_a_saved_model_and_buffer_go_on_with_the_store(path, tmp_path, no_sync):
    model = made(SAC, envs(), path).learn(40)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    expected = distinct(model.replay_buffer)
    model.replay_buffer.close()

    resumed = SAC.load(tmp_path / "model", envs())
    assert resumed.replay_buffer.size() == 40
    resumed.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(distinct(resumed.replay_buffer), expected)
    assert resumed.learn(20, reset_num_timesteps=False).replay_buffer.size() == 60
    resumed.replay_buffer.close()

    trajstore.remove(path)
    saved = (tmp_path / "buffer.pkl").read_bytes()
    assert SAC.load(tmp_path / "model").predict(np.zeros(2))[0].shape == (2,)
    with pytest.raises(FileNotFoundError, match="only refers to its store"):
        pickle.loads(saved)
    assert not path.exists()
    trajstore.open(path, "x")
    with pytest.raises(FileNotFoundError, match="replaced"):
        pickle.loads(saved)


@pytest.mark.parametrize("first_model", ["loads", "lives on", "is dropped"])
def test_a_loaded_buffer_is_as_it_was_saved(path, tmp_path, no_sync, first_model):
    model = made(SAC, envs(count=2), path, buffer_size=32, n_steps=3, keep_saves=2).learn(40)
    model.save_replay_buffer(tmp_path / "too old")
    model.save_replay_buffer(tmp_path / "buffer")
    expected = model.replay_buffer.sample(500)
    model.learn(60, reset_num_timesteps=False).save_replay_buffer(tmp_path / "later")
    later = model.replay_buffer.sample(500)
    model.learn(8, reset_num_timesteps=False)  # These steps are yet to be committed.

    loading = model if first_model == "loads" else made(SAC, envs(count=2), path)
    if first_model == "is dropped":
        del model
        gc.collect()
    for name, samples in [("buffer", expected), ("later", later)]:
        loading.load_replay_buffer(tmp_path / name)
        assert samples.rewards.min() >= loading.replay_buffer.store.to_pandas().reward.min()
        torch.testing.assert_close(loading.replay_buffer.sample(500), samples, rtol=0, atol=0)
    loading.learn(20).load_replay_buffer(tmp_path / "too old")
    with pytest.raises(ValueError, match="steps of this state are gone"):
        loading.replay_buffer.size()


def test_one_seed_trains_the_same_weights_whenever_commits_happen(tmp_path, no_sync):
    weights = []
    for seconds in (None, 0.001):
        options = {"buffer_size": 50, "n_steps": 3, "flush_seconds": seconds}
        model = made(SAC, envs(count=2), tmp_path / str(seconds), **options).learn(160)
        model.replay_buffer.close()
        weights.append(model.policy.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_new_model_takes_another_runs_steps_only_when_asked(path, tmp_path, no_sync):
    first = made(TD3, envs(), path, flush_seconds=None).learn(8)
    for settle in (lambda: None, first.replay_buffer.close):  # Before its first commit, and after.
        settle()
        with pytest.raises(FileExistsError, match="another run.*'resume': True"):
            made(TD3, envs(), path, buffer_size=500).learn(8)
    assert (trajstore.open(path).num_steps, trajstore.open(path).capacity) == (8, 1000)
    assert made(TD3, envs(), path, resume=True).replay_buffer.size() == 8

    first.save_replay_buffer(tmp_path / "buffer")
    second = made(TD3, envs(), path)
    second.load_replay_buffer(tmp_path / "buffer")
    assert second.replay_buffer.size() == 8
    second.replay_buffer.reset()
    assert made(TD3, envs(), path).replay_buffer.size() == 0


def test_a_pickle_finds_its_store_from_another_folder(tmp_path, monkeypatch, no_sync):
    monkeypatch.chdir(tmp_path)
    buffer = made(TD3, envs(), "replay.traj").learn(8).replay_buffer
    saved = pickle.dumps(buffer)
    buffer.close()
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(saved).size() == 8


def test_misuse_is_named_and_costs_no_step(path, no_sync):
    made(TD3, envs(), path).learn(40).replay_buffer.close()
    with pytest.raises(ValueError, match=r"40 steps, and buffer_size is 10.*set_capacity\(10\)"):
        ReplayBuffer(10, BOX, TORQUES, path=path, resume=True).size()
    with pytest.raises(trajstore.SchemaError, match="not a buffer of these spaces.*action"):
        ReplayBuffer(10, BOX, spaces.Discrete(2), path=path).size()
    assert (trajstore.open(path).num_steps, trajstore.open(path).capacity) == (40, 1000)
    with pytest.raises(ValueError, match="optimize_memory_usage"):
        ReplayBuffer(10, BOX, TORQUES, optimize_memory_usage=True, path=path)
    with pytest.raises(ValueError, match="gamma"):
        ReplayBuffer(10, BOX, TORQUES, n_steps=3, path=path)
    with pytest.raises(ValueError, match="space of 'observation/text'"):
        ReplayBuffer(10, spaces.Dict(text=spaces.Text(4)), TORQUES, path=path)
