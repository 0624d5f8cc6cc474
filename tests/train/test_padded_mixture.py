"""`Mixture(pad=True)`."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import trajstore
import trajstore.numpy as tn
import trajstore.torch as tt
from tests.episodes import assert_same
from trajstore._columns.schema import flatten

STATE = np.arange(1, 19).reshape(6, 3) / 7


@pytest.fixture
def stores(tmp_path):
    arm = trajstore.open(tmp_path / "arm", "x", optional=["state"])
    state = [None, *STATE[1:5, :2].astype(np.float32)]
    arm.append({"state": state, "task": ["lift"] * 5}, attrs={"robot": "arm"})
    legs = trajstore.open(tmp_path / "legs", "x")
    steps = {"state": STATE[:5], "cam": np.full((5, 2, 2, 3), 9, np.uint8)}
    legs.append(steps, final={"state": STATE[5]}, attrs={"mass": 2.5})
    return arm, legs


def types(batch):
    return {
        path: (leaf.dtype, leaf.shape[1:]) if hasattr(leaf, "shape") else list
        for path, leaf in flatten(batch).items()
    }


@pytest.mark.parametrize("module", [tn, tt])
def test_what_a_member_lacks_is_zero_and_marked(stores, module):
    arm = module.SliceDataset(stores[0], 2, attrs="robot")
    legs = module.SliceDataset(stores[1], 2, next="state", offsets={"cam": [0]}, attrs="mass")
    mixture = module.Mixture([arm, legs], pad=True)
    batch = mixture.read([0, 0], [0, 3], [0, 1])
    state = np.stack([np.zeros((2, 3)), STATE[3:5]])
    state[0, 1, :2] = STATE[1, :2].astype(np.float32)
    present = batch["_present"]
    assert batch["state"].tolist() == state.tolist()
    assert present["state"].tolist() == (state != 0).tolist()
    assert batch["next"]["state"].tolist() == [[[0] * 3] * 2, STATE[4:].tolist()]
    assert present["next"]["state"].tolist() == [[[False] * 3] * 2, [[True] * 3] * 2]
    assert batch["task"] == [["lift"] * 2, [""] * 2]
    assert present["task"].tolist() == [[True] * 2, [False] * 2]
    assert batch["cam"].reshape(2, -1).tolist() == [[0] * 12, [9] * 12]
    assert present["cam"].tolist() == batch["_masks"]["cam"].tolist() == [[False], [True]]
    assert (batch["_attrs"]["robot"], batch["_attrs"]["mass"].tolist()) == (["arm", ""], [0, 2.5])
    assert present["_attrs"]["mass"].tolist() == [False, True]
    for source in (0, 1):
        assert types(mixture.read([0], [1], [source])) == types(batch)


@pytest.mark.parametrize("packed", [False, True])
def test_whole_episodes_are_padded_too(stores, packed):
    members = [
        tt.EpisodeDataset(stores[0], 3, packed=packed, attrs="robot"),
        tt.EpisodeDataset(stores[1], packed=packed),
    ]
    mixture = tt.Mixture(members, pad=True)
    batch = mixture.read([0, 0], [0, 0], [0, 1])
    assert torch.equal(batch["_present"]["state"], batch["state"] != 0)
    assert torch.equal(batch["_present"]["cam"], batch["cam"][..., 0, 0, 0] == 9)
    assert torch.equal(batch["_present"]["task"], ~batch["_present"]["cam"])
    assert_same(next(iter(DataLoader(mixture, 2))), batch)
    assert mixture[0]["cam"].shape == (3, 2, 2, 3)


def test_half_floats_of_two_kinds_become_float32(stores):
    def cast(dtype):
        return lambda batch: {"state": batch["state"].to(dtype)[:, 0]}

    dtypes = torch.float16, torch.bfloat16
    members = [tt.SliceDataset(stores[1], 1, transform=cast(dtype)) for dtype in dtypes]
    batch = tt.Mixture(members, pad=True).read([0, 0], [0, 0], [0, 1])
    assert_same(batch["state"], torch.stack([torch.tensor(STATE[0]).to(x).float() for x in dtypes]))


def test_a_width_is_not_taken_for_the_slices_length(stores):
    def first(width):
        return lambda batch: {"state": batch["state"][:, 0, :width]}

    members = [tn.SliceDataset(stores[1], 2, transform=first(width)) for width in (2, 3)]
    batch = tn.Mixture(members, pad=True).read([0, 0], [0, 0], [0, 1])
    assert batch["_present"]["state"].tolist() == [[True, True, False], [True] * 3]


def test_a_member_that_begins_empty_adds_its_columns(stores, tmp_path):
    late = trajstore.open(tmp_path / "late", "x")
    mixture = tn.Mixture([tn.SliceDataset(x, 2) for x in (stores[1], late)], pad=True)
    late.append({"state": np.ones((2, 5))})
    assert mixture.refresh().read([0], [0], [0])["_present"]["state"].sum(-1).tolist() == [[3, 3]]


def test_different_numbers_of_offsets_are_refused(stores):
    members = [tn.SliceDataset(stores[1], 2, offsets={"state": range(n)}) for n in (1, 3)]
    with pytest.raises(trajstore.SchemaError, match="must agree on"):
        tn.Mixture(members, pad=True)


@pytest.mark.parametrize(
    ("steps", "length", "message"),
    [
        ({"state": np.ones((5, 3), np.int64)}, 2, "'state'.*int64"),
        ({"cam": np.ones((5, 4, 4, 3), np.uint8)}, 2, "'cam'.*resized"),
        ({"state": np.ones((5, 3))}, 3, "must agree on"),
        ({"state/arm": np.ones((5, 3))}, 2, "'state' is a column in one member"),
    ],
)
def test_what_padding_cannot_join_is_refused(stores, tmp_path, steps, length, message):
    other = trajstore.open(tmp_path / "other", "x")
    other.append(steps)
    with pytest.raises(trajstore.SchemaError, match=message):
        tn.Mixture([tn.SliceDataset(stores[1], 2), tn.SliceDataset(other, length)], pad=True)


def test_equal_widths_are_marked_as_different_ones_are(stores):
    members = [tn.SliceDataset(stores[1], 2)] * 2
    present = tn.Mixture(members, pad=True).read([0], [0], [1])["_present"]
    assert present["state"].tolist() == [[[True] * 3] * 2]
    assert present["cam"].tolist() == [[True] * 2]
    with pytest.raises(trajstore.ArgumentTypeError, match="True or False, not 32"):
        tn.Mixture(members, pad=32)


def test_joints_in_another_order_are_refused(tmp_path):
    def robot(joints, transform=None):
        store = trajstore.open(tmp_path / str(len(list(tmp_path.iterdir()))), "x")
        store.append({"state": np.ones((3, len(joints)))})
        store.set_metadata({"names": {"state": list(joints)}})
        return tn.SliceDataset(store, 1, transform=transform)

    first = robot("xyz")
    for other in robot("zyx"), robot("zyxw"), robot("zyx", tn.Normalize(first.stats())):
        with pytest.raises(trajstore.SchemaError, match=r"member 1 .* 'z' at state\[0\]"):
            tn.Mixture([first, other], pad=True)
    reordered = robot("zyx", lambda batch: batch | {"state": batch["state"][..., ::-1]})
    assert len(tn.Mixture([first, robot("xywz"), reordered], pad=True)) == 9
