"""What a replay buffer's own index promises: keys, eviction, priorities and checkpoints."""

import io

import numpy as np
import pytest
import torch

import trajstore
from trajstore._train.replay_index import ReplayIndex
from trajstore.numpy import ReplayBuffer

pytestmark = pytest.mark.usefixtures("no_sync")

OPTIONS = [
    {"n_step": trajstore.NStep(3, 0.9), "priorities": trajstore.Priorities()},
    {"length": 4, "pad": (2, 1), "offsets": {"reward": [-3, 5]}, "stride": 2},
    {"length": 5, "across_episodes": True, "priorities": trajstore.Priorities()},
]


def play(buffer, times, flush_every=0, note=False):
    """Step three environments, one of which often pauses. Returns a batch for each time."""
    batches = []
    for time in times:
        x = 1000 * np.arange(3) + [time, time, (time + 1) // 2 if time < 60 else time - 30]
        done = x % [7, 1000, 11] == 6
        step = {"x": x, "reward": x / 2, "terminated": done & (x % 2 == 0)}
        following = {"x": x + 1}
        if note:
            step["note"], following["note"] = list(map(str, x)), list(map(str, x + 1))
        valid = np.array([True, True, False]) if time < 60 and time % 2 else None
        buffer.add(step, done=done, next=following, valid=valid)
        if flush_every and time % flush_every == 0:
            buffer.flush()
        if time > 8 and time % 5:
            batches.append(batch := buffer.sample(8))
            if "_weight" in batch:
                buffer.update(batch["_key"], batch["_key"] % 5 + time / 50)
    return batches


def new_buffer(path, cache_bytes=1 << 20, **options):
    store = trajstore.open(path, "a", capacity=90, cache_bytes=cache_bytes)
    return ReplayBuffer(store, next=["x"], num_envs=3, autoreset="disabled", **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_neither_commits_nor_the_cache_change_a_batch(tmp_path, options):
    runs = []
    for flush_every, cache_bytes in ((0, 1 << 20), (1, 0), (13, 0)):
        with new_buffer(tmp_path / str(flush_every), cache_bytes, **options) as buffer:
            runs.append(play(buffer, range(120), flush_every))
        assert trajstore.open(tmp_path / str(flush_every)).num_steps == 90
    np.testing.assert_equal(runs[1], runs[0])
    np.testing.assert_equal(runs[2], runs[0])


@pytest.mark.parametrize("note", [False, True])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_checkpoint_resumes_exactly_although_the_store_has_gone_on(path, options, note):
    file = io.BytesIO()
    with new_buffer(path, **options) as buffer:
        play(buffer, range(50), note=note)
        torch.save(buffer.state_dict(), file)
        unbroken = play(buffer, range(50, 100), note=note)
    steps = sorted(trajstore.open(path).to_pandas().x)
    with new_buffer(path, seed=1, **options) as buffer:
        buffer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        np.testing.assert_equal(play(buffer, range(50, 100), note=note), unbroken)
    assert sorted(trajstore.open(path).to_pandas().x) == steps


def test_keep_drops_older_checkpoints_and_another_buffers_state_is_refused(path):
    with new_buffer(path) as buffer:
        states = [buffer.state_dict(keep=2) for _ in range(3)]
        assert len(trajstore.open(path).tags) == 2
        with pytest.raises(ValueError, match="steps of this state are gone"):
            buffer.load_state_dict(states[0])
        play(buffer, range(20))
        buffer.load_state_dict(states[1])
        assert len(buffer) == 0
        assert len(play(buffer, range(10))) == 1
    with pytest.raises(ValueError, match="the state is for slices"):
        new_buffer(path, length=2).load_state_dict(states[2])


@pytest.mark.parametrize(
    "other",
    [{"next": "x"}, {"offsets": {"x": [-1, 0]}}, {"n_step": trajstore.NStep(3, 0.9)}],
)
def test_a_state_of_other_batches_is_refused(path, other):
    store = trajstore.open(path, "x")
    steps = {"x": np.arange(4), "reward": np.ones(4), "terminated": np.zeros(4, bool)}
    store.extend([trajstore.Episode(steps, {"x": np.int64(4)})])
    with ReplayBuffer(store) as buffer:
        state = buffer.state_dict()
    with ReplayBuffer(store, **other) as buffer:
        with pytest.raises(ValueError, match=f"the state is for {next(iter(other))}"):
            buffer.load_state_dict(state)
        buffer.load_state_dict(buffer.state_dict())
        assert len(buffer) == 4


def test_keys_name_slices_until_they_are_evicted(path):
    store = trajstore.open(path, "x", capacity=10)
    store.append({"x": np.arange(4)})
    with ReplayBuffer(store, priorities=trajstore.Priorities(1, 1)) as buffer:
        buffer.extend({"x": np.arange(4, 15)}, done=np.arange(4, 15) == 8)
        buffer.flush()
        store.compact()
        assert buffer.read(range(5, 15))["x"][:, 0].tolist() == list(range(5, 15))
        buffer.update(range(15), [100] * 5 + [0] * 8 + [1, 3])
        buffer.add({"x": 15}, done=False)
        batch = buffer.sample(7000)
        assert np.bincount(batch["_key"])[13:] == pytest.approx([1000, 3000, 3000], rel=0.1)
        assert batch["_weight"] == pytest.approx(np.where(batch["_key"] == 13, 1, 1 / 3))
        with pytest.raises(IndexError, match="key 5 was evicted"):
            buffer.read([5])
        for key in (-1, 16):
            with pytest.raises(IndexError, match=f"ever had the key {key}"):
                buffer.update([key], [1])
        buffer.update(range(16), 0)
        with pytest.raises(ValueError, match="every priority is 0"):
            buffer.sample(1)


@pytest.mark.parametrize("across_episodes", [False, True])
def test_it_takes_in_what_other_handles_add_trim_and_delete(path, across_episodes):
    store = trajstore.open(path, "x")
    store.extend([{"x": np.arange(first, first + 5)} for first in (0, 10, 20)])
    buffer, other = (
        ReplayBuffer(store, 2, across_episodes=across_episodes),
        trajstore.open(path, "a"),
    )

    def pairs():
        store.refresh()
        found = {tuple(x) for x in buffer.sample(500)["x"].tolist()}
        assert len(found) == len(buffer)
        return {first for first, second in found if second == first + 1}

    with other.writer() as writer:
        for x in range(30, 34):
            writer.add({"x": x}, done=False)
            writer.flush()
            assert max(pairs()) == (x - 1 if x > 30 else 23)
    other.delete(1)
    assert pairs() == {0, 1, 2, 3, 20, 21, 22, 23, 30, 31, 32}
    other.trim({0: (1, 4)})
    assert pairs() == {1, 2, 20, 21, 22, 23, 30, 31, 32}
    other.set_capacity(4)
    assert pairs() == {30, 31, 32}


def test_no_step_is_lost_if_ctrl_c_strikes_while_steps_are_indexed(store, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with ReplayBuffer(store, flush_seconds=None) as buffer:
        buffer.extend({"x": np.arange(5)}, done=np.zeros(5, bool))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
            patch.setattr(ReplayIndex, "_add_slices", interrupt)
            buffer.sample(1)
        buffer.add({"x": 5}, done=False)
        assert set(buffer.sample(200)["x"][:, 0]) == set(range(6))
