"""Episodes' attributes in batches."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import trajstore
from tests.episodes import assert_same, code, episode, filled
from trajstore._train import slices
from trajstore.torch import EpisodeDataset, SliceDataset, SliceLoader, SliceSampler, SliceStream

VALUES = {
    "won": [True, False],
    "task": [3, -1],
    "score": [1, 0.1],
    "name": ["left", "right"],
    "seed": [2**64 - 1, 1],
    "goal": [[1, 2], {"x": 1}],
    "gap": [1, None],
    "mixed": [True, 2],
}


def test_numbers_come_as_tensors_and_all_else_unchanged_as_lists(store):
    for tag in range(2):
        attrs = {key: values[tag] for key, values in VALUES.items()}
        store.append({"x": code(tag, range(1))}, attrs=attrs | {"env/id": tag})
    expected = VALUES | {
        "won": torch.tensor([True, False]),
        "task": torch.tensor([3, -1]),
        "score": torch.tensor([1, 0.1], dtype=torch.float64),
        "env": {"id": torch.tensor([0, 1])},
    }
    keys = [*VALUES, "env/id"]
    for dataset in (SliceDataset(store, 1, attrs=keys), EpisodeDataset(store, attrs=keys)):
        dataset.read([0], [0])["_attrs"]["goal"][0].clear()
        assert dataset.read([0], [0])["_attrs"]["score"].dtype == torch.float64
        for loaded in (dataset, ConcatDataset([dataset])):
            assert_same(next(iter(DataLoader(loaded, 2)))["_attrs"], expected)


def test_batches_that_are_gathered_together_have_their_own(path):
    store = filled(path, [5, 8, 3])
    store.set_attrs({tag: {"name": f"n{tag}"} for tag in range(3)})
    for batch in SliceLoader(SliceDataset(store, 2, attrs=["tag", "name"]), 4, num_batches=9):
        assert_same(batch["_attrs"]["tag"], batch["_episode"])
        assert batch["_attrs"]["name"] == [f"n{tag}" for tag in batch["_episode"]]


def test_a_missing_one_is_named_when_the_dataset_is_made_or_refreshed(path):
    store = filled(path, [2, 2])
    with pytest.raises(trajstore.Error, match="episode 0 has no attribute 'tga', only 'tag'"):
        SliceDataset(store, 1, attrs=["tga"])
    with pytest.raises(TypeError, match="attrs must list keys"):
        EpisodeDataset(store, attrs=True)
    dataset = EpisodeDataset(store, attrs="tag")
    bare = episode(2, 2)
    store.append(bare.read(), bare.final)
    with pytest.raises(trajstore.Error, match="episode 2 has no attribute 'tag'"):
        dataset.refresh()
    assert len(dataset) == len(EpisodeDataset(store.filter(ids=[0, 1]), attrs="tag")) == 2


@pytest.mark.parametrize("is_filtered", [False, True])
def test_edits_and_new_episodes_are_seen_after_a_refresh(path, is_filtered):
    store = filled(path, [2, 2], capacity=6)
    view = store.filter(lambda episodes: episodes.length > 1) if is_filtered else store
    dataset = EpisodeDataset(view, attrs="tag")
    store.set_attrs({1: {"tag": 10}})
    assert dataset.read([0, 1])["_attrs"]["tag"].tolist() == [0, 1]
    assert dataset.refresh().read([0, 1])["_attrs"]["tag"].tolist() == [0, 10]
    store.extend([episode(2, 2), episode(3, 2)])
    assert_same(dataset.refresh().read([1, 2, 3])["_attrs"]["tag"], torch.tensor([10, 2, 3]))
    store.append(episode(4, 2).read(), episode(4, 2).final, {"tag": 0.5})
    assert dataset.refresh().read([3, 4])["_attrs"]["tag"].tolist() == [3, 0.5]


def test_a_refresh_parses_only_the_new_episodes(path, monkeypatch):
    store = filled(path, [2, 2])
    dataset = EpisodeDataset(store, attrs="tag")
    parsed, parse = [], slices.parse_attrs
    monkeypatch.setattr(
        slices, "parse_attrs", lambda key, text: parsed.append(key) or parse(key, text)
    )
    store.append(episode(2, 2))
    assert_same(dataset.refresh().read([0, 1, 2])["_attrs"]["tag"], torch.tensor([0, 1, 2]))
    assert parsed == [2]


def test_workers_that_follow_get_those_of_new_and_edited_episodes(path):
    store = filled(path, [2])
    dataset = SliceDataset(trajstore.open(path), 2, attrs="tag")
    sampler = SliceSampler(dataset, 9, order="sequential", follow=True)
    loader = DataLoader(dataset, None, sampler=sampler, num_workers=1, persistent_workers=True)
    assert [batch["_attrs"]["tag"].tolist() for batch in loader] == [[0]]
    store.append(episode(1, 2))
    store.set_attrs({0: {"tag": 7}})
    assert [batch["_attrs"]["tag"].tolist() for batch in loader] == [[7, 1]]


def test_a_stream_has_them_too(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file.create_group("data").attrs["env_args"] = "{}"
        for tag, label in enumerate([0, 1, "two"]):
            demo = file.create_group(f"data/demo_{tag}")
            demo["actions"], demo["obs/x"] = np.zeros((2, 1)), code(tag, range(2))
            demo.attrs.update({"task": 10 * tag, "label": label} | ({} if tag else {"first": 1}))
    episodes = trajstore.stream(tmp_path / "demos.hdf5")
    [batch] = SliceStream(episodes, 2, 3, attrs=["task", "label"], buffer_bytes=0)
    assert_same(batch["_attrs"], {"task": torch.tensor([0, 10, 20]), "label": [0, 1, "two"]})
    with pytest.raises(trajstore.Error, match="episode 0 has no attribute 'tsak'"):
        SliceStream(episodes, 2, 3, attrs="tsak")
    with pytest.raises(trajstore.Error, match="episode 1 has no attribute 'first'"):
        list(SliceStream(episodes, 2, 3, attrs="first", buffer_bytes=0))
