import os
import pickle
import sys
import tracemalloc
from itertools import count, islice
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import trajstore
from tests.episodes import assert_same, filled
from trajstore._format import manifest
from trajstore._storage import local
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler


@pytest.fixture
def mixed(store):
    for tag in range(3):
        steps = np.arange(8) + 100 * tag
        columns = {"obs": {"x": steps}, "half": torch.tensor(steps).bfloat16()}
        columns |= {"text": list(map(str, steps)), "info": [None, {"k": [tag]}] * 4}
        store.append(columns | {"items": [[1.0] * (t % 3) for t in steps]}, {"obs": {"x": 8}})
    return SliceDataset(store.filter(lambda episodes: episodes.length > 0), 3, next="obs")


def test_every_way_of_loading_gives_the_same_plain_dict(mixed):
    sampler = SliceSampler(mixed, 4, seed=1)
    batches = [
        next(iter(DataLoader(mixed, 4, shuffle=True))),
        next(iter(DataLoader(Subset(mixed, [1, 7, 9, 2]), 4))),
        next(iter(DataLoader(ConcatDataset([mixed, mixed]), 4, shuffle=True))),
        next(iter(DataLoader(mixed, sampler=sampler, batch_size=None))),
        next(iter(SliceLoader(mixed, 4))),
    ]
    for batch in batches:
        assert type(batch) is type(batch["obs"]) is dict
        assert batch["text"] == [list(map(str, row)) for row in batch["obs"]["x"].tolist()]
        assert_same(batch, mixed.read(batch["_episode"], batch["_start"]))


def test_a_custom_collate_function_sees_samples(mixed):
    samples = next(iter(DataLoader(mixed, 2, collate_fn=list)))
    assert [sample["text"] for sample in samples] == [["0", "1", "2"], ["1", "2", "3"]]


def test_what_a_collate_function_or_a_subclass_does_to_samples_counts(path):
    def scaled(sample):
        sample["action"] = sample["action"] * 100
        return sample

    def collate(samples):
        samples.sort(key=lambda sample: -scaled(sample)["_start"])
        return default_collate(samples)

    class Scaled(SliceDataset):
        def __getitem__(self, index):
            return scaled(super().__getitem__(index))

    store = filled(path, [3])
    [batch] = DataLoader(SliceDataset(store, 2), 2, collate_fn=collate)
    assert batch["action"].tolist() == [[100, 200], [0, 100]]
    [batch] = DataLoader(Scaled(store, 2), 2)
    assert batch["action"].tolist() == [[0, 100], [100, 200]]
    [batch] = DataLoader(SliceDataset(store, 2, transform=lambda batch: batch["action"]), 2)
    assert batch.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_batches_after_the_parent_has_read(mixed, context):
    def batches(**options):
        sampler = SliceSampler(mixed, 4, num_batches=5)
        return list(DataLoader(mixed, sampler=sampler, batch_size=None, **options))

    expected = batches()
    workers = {"num_workers": 2 if context == "fork" else 1, "multiprocessing_context": context}
    assert_same(batches(**workers), expected)
    assert_same(list(DataLoader(mixed, 5, **workers)), list(DataLoader(mixed, 5)))


def test_a_pickle_holds_no_cache(path):
    dataset = SliceDataset(filled(path, [5000]), 4)
    expected = dataset[17]
    assert len(pickle.dumps(dataset)) < 10_000
    assert_same(pickle.loads(pickle.dumps(dataset))[17], expected)


def test_a_forgotten_batch_size_none_raises(mixed):
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(mixed, sampler=SliceSampler(mixed, 4))))


def test_a_transform_always_gets_a_whole_batch(path):
    sizes = []

    def transform(batch):
        sizes.append(tuple(batch["action"].shape))
        return {"twice": batch["action"] * 2, "mix": 0.5}

    dataset = SliceDataset(filled(path, [9]), 2, transform=transform)
    assert dataset[3]["twice"].tolist() == [6, 8]
    assert next(iter(DataLoader(dataset, 4)))["mix"] == 0.5
    assert list(next(iter(SliceLoader(dataset, 5)))) == ["twice", "mix"]
    assert sizes[:3] == [(1, 2), (4, 2), (5, 2)]


def test_random_draws_are_uniform_over_slices(path):
    dataset = SliceDataset(filled(path, [10, 1000]).select("action"), 4)
    batch = next(iter(SliceLoader(dataset, 200_000)))
    assert (batch["_episode"] == 0).float().mean() == pytest.approx(7 / 1004, rel=0.1)
    assert len(batch["action"][:, 0].unique()) == 1004


def test_the_seed_and_the_pass_decide_the_batches(mixed):
    def starts(loader):
        return [batch["obs"]["x"][:, 0].tolist() for batch in islice(loader, 3)]

    loader = SliceLoader(mixed, 8, seed=1)
    first, second = starts(loader), starts(loader)
    assert first == starts(SliceLoader(mixed, 8, seed=1))
    assert first != second != starts(SliceLoader(mixed, 8, seed=2))


def test_memory_and_open_files_level_off(path, monkeypatch):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 80_000)
    trajstore.open(path, "x").extend({"x": np.full((4, 400), tag, "u2")} for tag in range(5000))
    dataset = SliceDataset(trajstore.open(path, cache_bytes=1 << 20), 4)
    levels = []
    tracemalloc.start()
    for _ in range(3):
        for batch in DataLoader(dataset, 250, shuffle=True):
            assert batch["x"][:, 0, 0].tolist() == batch["_episode"].tolist()
        levels.append((tracemalloc.get_traced_memory()[0], len(os.listdir("/dev/fd"))))
    tracemalloc.stop()
    assert levels[2][0] < levels[0][0] + 200_000 < 10 << 20
    assert levels[2][1] <= levels[0][1]


class Counting(SliceDataset):
    """Gives how many ranges of segments were read, beside each batch."""

    def __getitem__(self, request):
        with mock.patch.object(os, "pread", wraps=os.pread) as pread:
            batch = super().__getitem__(request)
        return batch, sum(call.args[1] > 4 for call in pread.call_args_list)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs memfd")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_share_one_decoded_cache_that_outlives_them(path, context):
    store = filled(path, [9, 7, 8]).drop("note")
    dataset = Counting(store, 2, next="obs")
    sampler = SliceSampler(dataset, 32, num_batches=4)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=2, multiprocessing_context=context
    )
    epochs = [list(loader), list(loader)]
    assert [sum(reads for _, reads in epoch) > 0 for epoch in epochs] == [True, False]
    for batch, _ in epochs[0] + epochs[1]:
        expected = SliceDataset(trajstore.open(path, cache_bytes=0).drop("note"), 2, next="obs")
        assert_same(batch, expected.read(batch["_episode"], batch["_start"]))


@pytest.mark.parametrize("order", ["random", "random_episode", "shuffled"])
def test_batches_that_are_gathered_together_are_those_gathered_alone(path, order):
    dataset = SliceDataset(filled(path, [30, 70]), 3, pad=(1, 1), next="obs")
    options = {"order": order, "num_batches": 75, "rank": 1, "world_size": 2}
    alone = [dataset[request] for request in SliceSampler(dataset, 4, **options)]
    assert_same(together := list(SliceLoader(dataset, 4, **options)), alone)
    assert together[-2]["action"].untyped_storage().nbytes() == together[-2]["action"].nbytes


def test_once_a_read_waits_for_the_disk_the_others_are_announced(path, monkeypatch):
    storage = filled(path, [3])._source.storage
    ranges, advised = [("log/latest", offset, 1) for offset in range(4)], []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, offset, *__: advised.append(offset))
    monkeypatch.setattr(local, "_blocks_read", lambda: 0)
    warm = storage.read_ranges(ranges)
    assert not advised
    monkeypatch.setattr(local, "_blocks_read", count().__next__)
    assert (storage.read_ranges(ranges), advised) == (warm, [0, 1, 2, 3])


def test_a_lost_file_is_an_error_even_for_a_loader_that_follows(path):
    filled(path, [5])
    loader = SliceLoader(SliceDataset(trajstore.open(path), 2), 4, follow=True)
    for file in (path / "segments").iterdir():
        file.unlink()
    with pytest.raises(trajstore.CorruptionError):
        loader.sample()
