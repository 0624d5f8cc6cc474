import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.envs import GymEnv, RewardScaling, SerialEnv, StepCounter, TransformedEnv

import trajstore
from tests.episodes import code, episode
from trajstore.torchrl import Recorder, replay_buffer

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def three(store):
    store.extend([episode(0, 5), episode(1, 9, complete=False), episode(2, 7)])
    return store


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"traj_key": "episode", "cache_values": True},
        {"end_key": ("next", "done")},
        {"end_keys": [("next", "done"), ("next", "absent")]},
        {"output_layout": "batch_time"},
    ],
    ids=str,
)
def test_torchrls_slice_sampler_never_crosses_an_episode(three, options):
    scale = RewardScaling(0, 2, in_keys=[("next", "reward")])
    sampler = SliceSampler(slice_len=4, **options)
    buffer = replay_buffer(three, sampler=sampler, batch_size=800, transform=scale)
    batch = buffer.sample().reshape(200, 4)
    action, following = batch["action"], batch["next", "obs", "state"][..., 0]
    assert (len(buffer), len(action[:, 0].unique())) == (21, 2 + 6 + 4)
    assert (following == action[:, :1] + torch.arange(1, 5)).all()
    assert torch.equal(batch["next", "reward"], 2.0 * (action % 7)[..., None])
    assert batch["next", "done"].shape == (200, 4, 1)
    assert batch[7, 1]["note"] == f"é{action[7, 1]}"


def test_a_batch_is_read_once_and_nothing_else_is(path, ranges_read):
    frames = np.random.default_rng(0).integers(256, size=(50, 700_000), dtype=np.uint8)
    store = trajstore.open(path, "x", cache_bytes=1 << 20)
    store.extend([{"frame": frames, "action": np.arange(50)}] * 2)
    buffer = replay_buffer(store, sampler=SliceSampler(slice_len=4, traj_key="episode"))
    buffer.sample(4)
    assert sum(size for *_, size in ranges_read) < 6 * 700_000
    ranges_read.clear()
    buffer.sample(4)
    assert sum(size for *_, size in ranges_read) < 5 * 700_000


def test_the_buffer_indexes_iterates_and_refuses_writes(three):
    view = three.select("action").filter(ids=[0, 2])
    buffer = replay_buffer(view, sampler=SamplerWithoutReplacement(), batch_size=5)
    actions = [*code(0, range(5)), *code(2, range(7))]
    assert sorted(torch.cat([batch["action"] for batch in buffer]).tolist()) == actions
    assert buffer["action"].tolist() == actions
    assert (buffer[5]["action"], buffer[3:6]["next", "done"][:, 0].tolist()) == (
        actions[5],
        [0, 1, 0],
    )
    with pytest.raises(RuntimeError):
        buffer.extend(buffer[:2])


@pytest.mark.parametrize(("envs", "resets"), [(None, False), (3, False), (3, True)])
def test_a_collectors_batches_go_in_and_come_back(store, envs, resets):
    def make():
        return TransformedEnv(GymEnv("CartPole-v1"), StepCounter(max_steps=18))

    env = SerialEnv(envs, make) if envs else make()
    env.set_seed(0)
    size = 7 * (envs or 1)
    collector = Collector(
        env, frames_per_batch=size, total_frames=8 * size, reset_at_each_iter=resets
    )
    batches = []
    with Recorder(store) as recorder:
        for batch in collector:
            recorder.extend(batch)
            batches.append(batch.clone())
    collector.shutdown()

    steps = torch.cat(batches, -1).reshape(-1)
    numbers = steps["collector", "traj_ids"]
    theirs = {
        tuple(x["observation"][0].tolist()): x
        for n in numbers.unique()
        for x in [steps[numbers == n]]
    }
    assert (len(store), store.num_steps) == (len(theirs), 8 * size)
    for stored in store:
        original = theirs[tuple(stored["observation"][0].tolist())]
        returned = replay_buffer(store.filter(ids=[stored.id]))[: stored.length]
        for key in original.exclude("collector", ("next", "done")).keys(True, True):
            assert torch.equal(returned[key], original[key]), key
        assert stored.complete == original["next", "done"][-1]
    assert store.episodes().total_reward.sum() == 8 * size


def test_padded_trajectories_are_never_spliced(store):
    lengths, steps = torch.tensor([[3], [1]]), torch.arange(3)
    batch = TensorDict({"x": 10 * lengths + steps, "collector": {"mask": steps < lengths}}, [2, 3])
    batch["next", "done"] = (steps == lengths - 1)[..., None]
    with Recorder(store) as recorder:
        recorder.extend(batch)
        recorder.extend(batch[1:])
        with pytest.raises(ValueError, match="split_trajs=False"):
            recorder.extend(batch[:, :2])
    assert [x["x"].tolist() for x in store] == [[30, 31, 32], [10], [10]]
