from functools import partial

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    SamplerWithoutReplacement,
    SliceSampler,
)
from torchrl.data.replay_buffers.samplers import prioritized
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


class Tree:
    """What TorchRL asks of its compiled segment trees."""

    def __init__(self, reduce, identity, size):
        self.reduce, self.values = reduce, np.full(size, identity, np.float32)

    def __getitem__(self, index):
        return self.values[np.asarray(index)]

    def __setitem__(self, index, value):
        self.values[np.asarray(index)] = np.asarray(value)

    def query(self, start, stop):
        return float(self.reduce(self.values[start:stop]))

    def scan_lower_bound(self, mass):
        return np.searchsorted(self.values.cumsum(), mass)


@pytest.fixture
def trees(monkeypatch):
    """TorchRL's own trees load only with the very torch that its wheel was built for."""
    np.random.seed(0)
    if prioritized.SumSegmentTreeFp32 is None:
        for kind in ("Fp32", "Fp64"):
            monkeypatch.setattr(prioritized, f"SumSegmentTree{kind}", partial(Tree, np.sum, 0))
            monkeypatch.setattr(prioritized, f"MinSegmentTree{kind}", partial(Tree, np.min, np.inf))


def with_sampler(view, sampler, how):
    if how == "set":
        buffer = replay_buffer(view)
        buffer.set_sampler(sampler)
        return buffer
    return replay_buffer(view, sampler=sampler, delayed_init=how == "delayed")


@pytest.mark.parametrize("how", ["given", "delayed", "set"])
@pytest.mark.parametrize("capacity", [21, 100])
def test_torchrls_prioritized_sampler_follows_its_updates(three, trees, how, capacity):
    buffer = with_sampler(three, PrioritizedSampler(capacity, alpha=1, beta=1), how)
    batch = buffer.sample(600)
    assert len(batch["action"].unique()) == 21
    batch["td_error"] = torch.where(batch["action"] == code(1, 3), 20.0, 1.0)
    buffer.update_tensordict_priority(batch)
    buffer.set_sampler(buffer.sampler)  # One that has priorities keeps them.
    batch = buffer.sample(600)
    is_favoured = batch["action"] == code(1, 3)
    assert 0.4 < is_favoured.float().mean() < 0.6
    assert torch.allclose(batch["priority_weight"], torch.where(is_favoured, 1 / 20, 1.0))


@pytest.mark.parametrize("how", ["given", "set"])
@pytest.mark.parametrize("options", [{}, {"traj_key": "episode", "cache_values": True}], ids=str)
def test_torchrls_prioritized_slices_never_cross_an_episode(three, trees, how, options):
    sampler = PrioritizedSliceSampler(21, alpha=1, beta=1, slice_len=4, **options)
    buffer = with_sampler(three, sampler, how)
    action = buffer.sample(800)["action"].reshape(200, 4)
    assert len(action[:, 0].unique()) == 2 + 6 + 4
    assert (action == action[:, :1] + torch.arange(4)).all()
    buffer.update_priority(torch.tensor([7]), torch.tensor([1e6]))
    assert buffer.sample(8)["action"].tolist() == [*code(1, range(2, 6))] * 2


@pytest.mark.parametrize("how", ["given", "set"])
def test_a_prioritized_sampler_that_is_too_small_is_refused(three, trees, how):
    with pytest.raises(ValueError, match="room for 20 priorities, but there are 21 steps"):
        with_sampler(three, PrioritizedSampler(20, alpha=1, beta=1), how)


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


def test_the_default_device_changes_nothing(three):
    buffer = replay_buffer(three)
    with torch.device("meta"):
        batch = buffer.storage.get(np.arange(7))
    assert all(x.is_cpu for x in batch.values(True, True) if torch.is_tensor(x))
    assert batch["next", "done"][:, 0].nonzero().tolist() == [[4]]


def test_a_stored_done_is_terminal_unless_it_is_a_truncation(store):
    store.extend({"done": [False, True], "truncated": [False, end]} for end in (False, True))
    batch = replay_buffer(store)[:4]
    assert batch["next", "terminated"][:, 0].tolist() == [0, 1, 0, 0]


def test_a_stored_done_alone_makes_no_state_terminal(store):
    store.append({"done": [False, True]})
    batch = replay_buffer(store)[:2]
    assert batch["next", "done"][:, 0].tolist() == [0, 1]
    assert not batch["next", "terminated"].any()


def test_an_episode_that_lost_its_beginning_has_no_first_step(path):
    store, steps = trajstore.open(path, "x", capacity=4), torch.arange(9)[:, None]
    following = {"x": steps + 1, "is_init": steps < 0, "done": steps == 8}
    with Recorder(store) as recorder:
        for part in TensorDict({"x": steps, "is_init": steps == 0, "next": following}, 9).split(3):
            recorder.extend(part)
            recorder.flush()
    batch = replay_buffer(store)[: store.num_steps]
    assert batch["x"][0] > 0
    assert not batch["is_init"].any()
