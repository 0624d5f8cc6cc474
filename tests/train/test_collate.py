"""What the plain `DataLoader` path assumes of torch. After an upgrade, a failure here says why."""

from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same, filled
from trajstore.torch import EpisodeDataset, SliceDataset, SliceStream, _dataloader

Pair = namedtuple("Pair", "first second")


@dataclass
class Fields:
    first: torch.Tensor
    second: torch.Tensor


CONTAINERS = {
    "list": lambda x: [x, x],
    "tuple": lambda x: (x, [x, {"x": x}]),
    "namedtuple": lambda x: Pair(x, 0.5),
    "dataclass": lambda x: Fields(x, x),
    "deque": lambda x: deque([x]),
    "tensor": lambda x: x,
    "array": lambda x: x.numpy(),
    "int keys": lambda x: {0: x, 1: [x, x]},
    "ordered": lambda x: OrderedDict(x=x),
    "tensordict": lambda x: TensorDict({"x": x}, x.shape[:1]),
}


def test_torch_offers_its_registry_and_asks_it_before_treating_a_sample_as_a_dict(monkeypatch):
    class Marked(dict):
        pass

    assert "default_collate_fn_map" in default_collate.__doc__
    monkeypatch.setitem(default_collate_fn_map, Marked, lambda samples, **_: samples)
    samples = [Marked(x=1)]
    assert default_collate(samples) is samples


def test_a_plain_dataloader_gets_the_gathered_batch_without_stacking_it(path):
    dataset = SliceDataset(filled(path, [9]), 2)
    wanted = dataset.read([0] * 8, range(8))
    with mock.patch.object(_dataloader.Samples, "_sample", side_effect=AssertionError):
        [batch] = DataLoader(dataset, 8)
    assert_same(batch, wanted)


def test_a_transforms_dataclass_is_split_into_samples(path):
    @dataclass
    class Example:
        action: torch.Tensor

    dataset = SliceDataset(filled(path, [3]), 2, transform=lambda batch: Example(batch["action"]))
    [samples] = DataLoader(dataset, 2, collate_fn=list)
    assert [sample.action.tolist() for sample in samples] == [[0, 1], [1, 2]]
    assert dataset[1].action.tolist() == [1, 2]


@pytest.mark.parametrize("container", CONTAINERS)
def test_whatever_a_transform_returns_comes_out_of_a_dataloader(path, container):
    def transform(batch):
        returned.append(CONTAINERS[container](batch["action"].movedim(0, -1)))
        return returned[-1]

    store, returned = filled(path, [4, 5, 6]), []
    for dataset in (
        SliceDataset(store, 3, transform=transform),
        Subset(SliceDataset(store, 2, transform=transform), [0, 4, 5]),
        EpisodeDataset(store, transform=transform),
        EpisodeDataset(store, packed=True, transform=transform),
    ):
        for size in (1, 2, 3):
            assert all(batch is returned[-1] for batch in DataLoader(dataset, size))


def test_a_transforms_list_comes_out_of_workers(path):
    dataset = SliceDataset(filled(path, [4]), 2, transform=lambda x: [x["action"].T, x["_start"]])
    [[actions, starts]] = DataLoader(dataset, 3, num_workers=1, multiprocessing_context="fork")
    assert (actions.tolist(), starts.tolist()) == ([[0, 1, 2], [1, 2, 3]], [0, 1, 2])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_list_of_tensors_is_split_into_samples_and_stacked_again(path, size):
    def transform(batch):
        return [batch["action"], [batch["_start"], batch["reward"]]]

    dataset = SliceDataset(filled(path, [5]), 2, transform=transform)
    expected = list(DataLoader(dataset, size))
    assert_same(list(DataLoader(ConcatDataset([dataset]), size)), expected)
    assert_same(
        list(DataLoader(dataset, size, collate_fn=lambda x: default_collate(list(x)))), expected
    )


def test_a_batch_with_time_first_is_not_repeated_for_a_collate_function(path):
    dataset = SliceDataset(filled(path, [9]), 2, transform=lambda batch: [batch["action"].T])
    with pytest.raises(trajstore.Error, match=r"\(2, 4\), which cannot be split into 4"):
        list(DataLoader(dataset, 4, collate_fn=list))


def test_a_streams_batches_are_never_stacked(tmp_path):
    episodes = trajstore.stream(sources.toy_rlds(tmp_path / "toy"))
    stream = SliceStream(episodes, 2, 3, transform=lambda batch: [batch["action"].T])
    with pytest.raises(trajstore.Error, match="batch_size=None"):
        next(iter(DataLoader(stream)))
    assert_same(list(DataLoader(stream, batch_size=None)), list(stream))
