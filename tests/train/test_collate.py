"""What the plain `DataLoader` path assumes of torch. After an upgrade, a failure here says why."""

from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from tests.episodes import assert_same, filled
from trajstore.torch import SliceDataset, _dataloader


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
    made = mock.patch.object(
        _dataloader.Samples, "_sample", autospec=True, side_effect=_dataloader.Samples._sample
    )
    with made as samples, mock.patch("torch.stack", side_effect=AssertionError):
        [batch] = DataLoader(dataset, 8)
    assert samples.call_count == 1
    assert_same(batch, wanted)


def test_a_transforms_dataclass_is_split_into_samples(path):
    @dataclass
    class Example:
        action: torch.Tensor

    dataset = SliceDataset(filled(path, [3]), 2, transform=lambda batch: Example(batch["action"]))
    [samples] = DataLoader(dataset, 2, collate_fn=list)
    assert [sample.action.tolist() for sample in samples] == [[0, 1], [1, 2]]
    assert dataset[1].action.tolist() == [1, 2]
