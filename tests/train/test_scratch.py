"""A replay buffer's `scratch` and `write`."""

import os
import tempfile

import numpy as np
import pytest
import torch

import trajstore
from trajstore import numpy as tn
from trajstore import torch as tt


def add(buffer, codes):
    for code in codes:
        buffer.add({"code": code}, done=code % 7 == 6)


@pytest.mark.parametrize("capacity", [None, 20])
@pytest.mark.parametrize("options", [{}, {"pad": (2, 2)}, {"across_episodes": True}])
def test_each_step_has_what_was_last_written_to_it(tmp_path, capacity, options):
    store, written = trajstore.open(tmp_path / "s", "x", capacity=capacity), {}
    with tn.ReplayBuffer(store, 3, scratch={"a": {"b": np.int32([-1, -2])}}, **options) as buffer:
        for turn in range(40):
            add(buffer, range(3 * turn, 3 * turn + 3))
            if turn == 25:
                store.set_capacity(capacity and 33)
            batch = buffer.sample(32)
            codes = np.where(batch["_mask"], batch["code"], -1)
            expected = [[written.get(code, [-1, -2]) for code in row] for row in codes.tolist()]
            assert batch["a"]["b"].tolist() == expected
            values = np.stack([codes[:2], np.full((2, 3), turn)], axis=2)
            buffer.write(batch["_key"][:2], {"a": {"b": values}})
            written |= {code: [code, turn] for code in codes[:2].ravel().tolist() if code >= 0}


@pytest.fixture
def buffer(tmp_path):
    store = trajstore.open(tmp_path / "s", "x", capacity=4)
    scratch = {"latent": torch.zeros(2, dtype=torch.float16), "visits": np.uint8(0)}
    with tt.ReplayBuffer(store, scratch=scratch) as buffer:
        add(buffer, range(4))
        yield buffer


def test_tensors_are_rounded_to_the_declared_dtype(buffer):
    values = torch.tensor([[[0.1, 3]]], requires_grad=True)
    buffer.write(torch.tensor([1]), {"latent": values})
    buffer.write([2], {"latent": values.bfloat16()})
    latent = buffer.read([1, 2])["latent"]
    assert latent.equal(torch.cat([values.half(), values.bfloat16().half()]))


def test_a_late_write_does_not_reach_the_step_that_has_the_slot_now(buffer):
    add(buffer, [4])
    buffer.write([4, 0], {"visits": [[7], [9]]})
    assert buffer.read([1, 2, 3, 4])["visits"].tolist() == [[0], [0], [0], [7]]


def test_a_checkpoint_begins_with_the_initial_values(buffer):
    state = buffer.state_dict()
    add(buffer, [4])
    buffer.write([4], {"visits": [[7]]})
    buffer.load_state_dict(state)
    add(buffer, [5])
    assert buffer.read([4])["visits"].tolist() == [[0]]


@pytest.mark.parametrize(
    ("key", "values", "message"),
    [
        (0, {"latent": np.ones((1, 2))}, r"shape \(1, 1, 2\)"),
        (0, {"latent": np.full((1, 1, 2), 1e6)}, "does not fit in float16"),
        (0, {"latent": np.ones((1, 1, 2)), "visits": [[-1]]}, "does not fit in uint8"),
        (0, {"latent": np.ones((1, 1, 2)), "visits": [[0.5]]}, "is uint8"),
        (0, {"code": [[1]]}, "no 'code'"),
        (4, {"visits": [[1]]}, "ever had the key 4"),
    ],
)
def test_a_bad_write_changes_nothing(buffer, key, values, message):
    with pytest.raises(trajstore.Error, match=message):
        buffer.write([key], values)
    assert not buffer.read([0])["latent"].any()


@pytest.mark.parametrize("scratch", [{"code": 0}, {"code/x": 0}, {"_key": 0}, {"x": "text"}, [1]])
def test_a_bad_scratch_is_refused(tmp_path, scratch):
    store = trajstore.open(tmp_path / "s", "x")
    store.append({"code": [1]})
    with pytest.raises(trajstore.Error):
        tn.ReplayBuffer(store, scratch=scratch)


@pytest.mark.skipif(os.name == "nt", reason="Windows names the file until it is closed")
def test_the_file_has_no_name_to_leave_behind(buffer, tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    buffer.write([0], {"visits": [[1]]})
    assert (buffer.read([0])["visits"].item(), list(folder.iterdir())) == (1, [])


def test_an_empty_scratch_adds_nothing(tmp_path):
    with tn.ReplayBuffer(trajstore.open(tmp_path / "s", "x"), scratch={}) as buffer:
        add(buffer, [0])
        assert [key for key in buffer.sample(1) if not key.startswith("_")] == ["code"]
