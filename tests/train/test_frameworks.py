"""Batching needs no torch, and torch's classes can be subclassed."""

import pickle
import re
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import trajstore
from tests.episodes import assert_same, filled
from tests.optional import needs
from tests.test_docs import ROOT
from trajstore._columns.schema import flatten
from trajstore.torch import EpisodeDataset, Mixture, PrioritizedSampler, SliceDataset, SliceLoader

DRAW = """
import pickle, sys
import trajstore
from trajstore.numpy import EpisodeDataset, Mixture, PrioritizedSampler, SliceDataset, SliceLoader

dataset = SliceDataset(trajstore.open(sys.argv[1]), 3, next="obs", pad=(1, 1))
mixture = Mixture([dataset, dataset], [1, 2])
sampler = PrioritizedSampler(mixture, 5, seed=2, num_batches=2)
batches = list(SliceLoader(dataset, 4, order="shuffled", seed=1))
batches += SliceLoader(mixture, sampler=sampler)
for packed in (False, True):
    member = EpisodeDataset(trajstore.open(sys.argv[1]), packed=packed, attrs="tag")
    episodes = Mixture([member, member])
    batches += SliceLoader(episodes, order="shuffled", batch_steps=20, group_by_length=True)
sampler.load_state_dict(sampler.state_dict())
assert "torch" not in sys.modules
pickle.dump(batches, sys.stdout.buffer)
"""

BFLOAT16 = """
import sys
import ml_dtypes, numpy as np
import trajstore

values = (np.arange(12).reshape(6, 2) * 1e30).astype(ml_dtypes.bfloat16)
steps = {"x": values[:5], "ragged": [values[:count, 0] for count in range(1, 6)]}
store = trajstore.open(sys.argv[1], "x")
store.append(steps, final={"x": values[5]})
batch = trajstore.numpy.EpisodeDataset(store, packed=True, next="x").read([0])
slices = trajstore.numpy.SliceDataset(store, 5)
mixed = trajstore.numpy.Mixture([slices]).read([0], [0], [0])
buffer = trajstore.numpy.ReplayBuffer(trajstore.open(sys.argv[1] + "2", "x"))
buffer.add({"x": values[1]}, done=False)
pairs = [(batch["x"], values[:5]), (batch["next"]["x"], values[1:]), (mixed["x"][0], values[:5])]
pairs += [(batch["ragged"][2], values[:3, 0]), (buffer.sample(1)["x"][0, 0], values[1])]
buffer.close()
for given, expected in pairs:
    assert given.dtype == ml_dtypes.bfloat16 and given.tobytes() == expected.tobytes()
normalised = trajstore.numpy.Normalize(store.stats("x"), "range")(batch)["x"]
assert normalised.dtype == np.float32 and normalised[[0, -1], 0].tolist() == [-1, 1]
assert "torch" not in sys.modules
"""


def test_bfloat16_needs_no_torch(path):
    assert subprocess.run([sys.executable, "-c", BFLOAT16, path]).returncode == 0


@needs("jax")
def test_the_jax_recipe_learns_without_torch(tmp_path):
    """Apart from the manual's other examples, since a process that has used JAX may not fork."""
    [recipe] = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.S | re.M)
    program = f"{recipe}\nimport sys\nassert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0


def as_arrays(batch):
    leaves = flatten(batch).items()
    return {name: leaf.numpy() if torch.is_tensor(leaf) else leaf for name, leaf in leaves}


def test_the_same_batches_come_as_arrays_without_torch(path):
    dataset = SliceDataset(filled(path, [6, 9]), 3, next="obs", pad=(1, 1))
    mixture = Mixture([dataset, dataset], [1, 2])
    sampler = PrioritizedSampler(mixture, 5, seed=2, num_batches=2)
    expected = [
        *SliceLoader(dataset, 4, order="shuffled", seed=1),
        *SliceLoader(mixture, sampler=sampler),
    ]
    for packed in (False, True):
        episodes = Mixture([EpisodeDataset(trajstore.open(path), packed=packed, attrs="tag")] * 2)
        expected += SliceLoader(episodes, order="shuffled", batch_steps=20, group_by_length=True)
    drawn = pickle.loads(subprocess.check_output([sys.executable, "-c", DRAW, path]))
    assert_same(list(map(flatten, drawn)), list(map(as_arrays, expected)))


def test_a_subclass_has_its_say_and_its_transform_gets_tensors(path):
    class Doubled(SliceDataset):
        def __init__(self, view):
            super().__init__(view, 2, transform=lambda batch: {"x": batch["action"].float()})

        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["x"]

    dataset = Doubled(filled(path, [3]))
    assert_same(next(iter(DataLoader(dataset, 2))), torch.tensor([[0.0, 2], [2, 4]]))
    assert_same(Mixture([dataset]).read([0], [1], [0])["x"], torch.tensor([[1.0, 2]]))


def test_torch_takes_the_classes_for_its_own():
    for dataset in (SliceDataset, EpisodeDataset, Mixture):
        assert issubclass(dataset, Dataset)
    assert issubclass(trajstore.torch.SliceStream, IterableDataset)
    assert issubclass(trajstore.torch.SliceSampler, Sampler)
    assert issubclass(PrioritizedSampler, trajstore.torch.SliceSampler)


def test_only_tensors_go_to_a_device(path):
    store = filled(path, [3])
    arrays = trajstore.numpy.SliceDataset(store, 2)
    with pytest.raises(TypeError, match="take the classes from trajstore.torch"):
        trajstore.numpy.SliceLoader(arrays, 2, device="cpu")
    with pytest.raises(TypeError, match="take the classes from trajstore.torch"):
        trajstore.numpy.ReplayBuffer(store, pin_memory=True)
    with pytest.raises(TypeError, match="gives no tensors"):
        SliceLoader(arrays, 2)


def test_a_state_names_its_settings_as_saved_checkpoints_do(path):
    episodes = EpisodeDataset(filled(path, [3]), max_length=2)
    state = SliceLoader(episodes, order="shuffled", batch_steps=4).state_dict()
    assert (
        f"in Whole(length=2, before=0, after=0, stride={2**62}, is_packed=False)"
        in state["dataset"]
    )
    grouping = "Grouping(most_episodes=None, most_steps=4, by_length=False, is_packed=False)"
    assert state["order"] == f"shuffled, {grouping}"
    state = SliceLoader(SliceDataset(trajstore.open(path), 2), 1).state_dict()
    assert "in Window(length=2, before=0, after=0, stride=1)" in state["dataset"]
