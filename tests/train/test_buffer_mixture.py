"""A replay buffer as a member of a `Mixture`."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from trajstore import numpy as tn
from trajstore import torch as tt


@pytest.fixture
def offline(tmp_path):
    store = trajstore.open(tmp_path / "offline", "x")
    store.append({"code": -np.arange(1, 50), "reward": np.ones(49)}, final={"code": -50})
    return store


@pytest.fixture
def online(tmp_path):
    return trajstore.open(tmp_path / "online", "x", capacity=5)


def add(buffer, code):
    buffer.add({"code": code, "reward": 2.0}, done=False, next={"code": code + 1})


@pytest.mark.parametrize("module", [tn, tt])
def test_half_of_each_batch_has_the_buffers_newest_steps(offline, online, module):
    options = {"next": ["code"], "n_step": trajstore.NStep(2, 1, terminated=None)}
    with module.ReplayBuffer(online, **options) as buffer:
        mixture = module.Mixture([module.SliceDataset(offline, 1, **options), buffer], [1, 1])
        loader = module.SliceLoader(mixture, 200)
        endless = iter(loader)
        for code in range(12):
            add(buffer, code)
            batch = loader.sample() if code % 2 else next(endless)
            is_online = batch["_source"] == 1
            assert is_online.sum() == 100
            assert set(batch["code"][is_online, 0].tolist()) == set(range(code + 1)[-5:])
            assert batch["_key"].tolist() == batch["code"][:, 0].clip(-1).tolist()
            assert set(batch["_return"][~is_online, 0].tolist()) <= {1, 2}
        assert "50% <ReplayBuffer: 5 slices" in repr(mixture)


def test_priorities_and_scratch_serve_the_buffers_rows(offline, online):
    options = {"priorities": trajstore.Priorities(1, 1), "scratch": {"latent": 3.0}}
    with tn.ReplayBuffer(online, **options) as buffer:
        mixture = tn.Mixture([buffer, tn.SliceDataset(offline, 1)], [3, 1], pad=True)
        loader = tn.SliceLoader(mixture, 100)
        for code in range(3):
            add(buffer, code)
        batch = loader.sample()
        keys = batch["_key"][batch["_source"] == 0]
        buffer.update(keys, keys)
        batch = loader.sample()
    rows = zip(batch["_key"], batch["_weight"], batch["latent"][:, 0], strict=True)
    assert set(rows) == {(-1, 1, 0), (1, 1, 3), (2, 0.5, 3)}


def test_the_two_states_resume_the_same_batches(offline, online):
    def run(states):
        with tn.ReplayBuffer(online) as buffer:
            add(buffer, 0)
            if states:
                buffer.load_state_dict(states[0])
            mixture = tn.Mixture([tn.SliceDataset(offline, 1), buffer], [1, 2], pad=True)
            loader = tn.SliceLoader(mixture, 16)
            if states:
                loader.load_state_dict(states[1])
            else:
                add(buffer, 1)
                loader.sample()
                states += [buffer.state_dict(), loader.state_dict()]
            add(buffer, 2)
            return loader.sample()["code"].tolist()

    states = []
    assert run(states) == run(states)


def test_what_needs_fixed_slices_is_refused_by_name(offline, online):
    with tt.ReplayBuffer(online) as buffer:
        add(buffer, 0)
        buffer.flush()
        members = [tt.SliceDataset(offline, 1), buffer]
        mixture = tt.Mixture(members, [1, 1])
        sampler = tt.SliceSampler(mixture, 4, num_batches=1)
        for call, message in [
            (lambda: tt.Mixture(members), "weights"),
            (lambda: tt.Mixture([tt.SliceDataset(offline, 2), buffer], [1, 1]), "must agree"),
            (lambda: tt.SliceLoader(mixture, 4, order="shuffled"), "order='shuffled'"),
            (lambda: tt.PrioritizedSampler(mixture, 4), "PrioritizedSampler"),
            (lambda: len(mixture), "no length"),
            (lambda: mixture[0], "no length, indices"),
        ]:
            with pytest.raises(trajstore.Error, match=message):
                call()
    with pytest.raises(trajstore.Error, match="ReplayBuffer"):
        list(DataLoader(mixture, sampler=sampler, batch_size=None, num_workers=1))
