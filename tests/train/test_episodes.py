"""Whole episodes, padded and packed."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import ConcatDataset, DataLoader, default_collate

import trajstore
from tests.episodes import assert_same, code, columns, episode, filled, stream
from trajstore._columns.schema import flatten
from trajstore.torch import (
    EpisodeDataset,
    Mixture,
    PrioritizedSampler,
    SliceDataset,
    SliceLoader,
    SliceSampler,
)

LENGTHS = [5, 1, 9, 3, 7, 2]
both_forms = pytest.mark.parametrize("packed", [False, True])


def assert_has(batch, spans):
    """That it holds the steps (tag, start, stop) of each span, and is padded with the last."""
    lengths = [stop - start for _, start, stop in spans]
    leaves = flatten(batch)
    for row, (tag, start, stop) in enumerate(spans):
        if "_offsets" in batch:
            assert batch["_offsets"].tolist() == [0, *np.cumsum(lengths)]
            rows, steps = slice(*batch["_offsets"][row : row + 2]), np.arange(start, stop)
        else:
            wanted = start + np.arange(max(lengths))
            assert batch["_mask"][row].tolist() == (wanted < stop).tolist()
            rows, steps = row, np.minimum(wanted, stop - 1)
        expected = columns(tag, steps)
        if "next" in batch:
            expected["next"] = {"obs": columns(tag, steps + 1)["obs"]}
        for name, values in flatten(expected).items():
            assert_same(leaves[name][rows], values)
    assert batch["_start"].tolist() == [start for _, start, _ in spans]


def whole(ids, most=99):
    return [(tag, 0, min(LENGTHS[tag], most)) for tag in np.asarray(ids).tolist()]


@both_forms
@pytest.mark.parametrize("most", [None, 4])
def test_a_batch_has_every_step_and_the_next(path, packed, most):
    dataset = EpisodeDataset(filled(path, LENGTHS), most, packed=packed, next="obs")
    assert len(dataset) == 6
    assert ("3 of them cut to 4" in repr(dataset)) == bool(most)
    for ids in ([2, 1, 2, 0], [1], [3, 5]):
        batch = dataset.read(ids)
        assert_has(batch, whole(ids, most or 99))
        assert batch["_length"].tolist() == [LENGTHS[tag] for tag in ids]
    assert len(dataset.read([])["action"]) == 0
    assert_has(dataset.read([2, 0], [6, 1]), [(2, 6, 9), (0, 1, 5)])
    with pytest.raises(IndexError, match="episode 0 has no step 5"):
        dataset.read([0], [5])


def test_a_packed_batch_is_ready_for_torch(path):
    batch = EpisodeDataset(filled(path, LENGTHS), packed=True).read([3, 0])
    nested = torch.nested.nested_tensor_from_jagged(batch["obs"]["state"], batch["_offsets"])
    assert_same(nested.unbind()[1].numpy(), columns(0, range(5))["obs"]["state"])
    sequences = batch["action"].split(batch["_offsets"].diff().tolist())
    assert pack_sequence(sequences, enforce_sorted=False).batch_sizes.tolist() == [2, 2, 2, 1, 1]


@both_forms
def test_trimmed_running_and_filtered_episodes(path, packed):
    store = filled(path, LENGTHS)
    store.trim({2: (3, 8)})
    with store.writer() as writer:
        for start in (0, 2):
            stream(writer, 6, start, start + 2)
            writer.flush()
        dataset = EpisodeDataset(store.filter(ids=[0, 2, 6]), packed=packed, next="obs")
        [batch] = DataLoader(dataset, 3)
    assert_has(batch, [(0, 0, 5), (2, 3, 8), (6, 0, 4)])


@both_forms
def test_every_kind_of_column_is_what_the_episode_gives(path, packed):
    encodings = {"video": trajstore.Video(), "png": trajstore.Png()}
    store = trajstore.open(path, "x", encodings=encodings)
    for tag, length in enumerate([11, 3]):
        frames = np.uint8(100 * tag + 9 * np.arange(length)).repeat(32 * 32 * 3)
        frames = frames.reshape(length, 32, 32, 3)
        ragged = [code(tag, range(step + 1)) for step in range(length)]
        info = [{"at": [tag, step]} for step in range(length)]
        half = torch.arange(length, dtype=torch.bfloat16)
        store.append({"video": frames, "png": frames, "ragged": ragged, "info": info, "half": half})
    for view in (store, store.resized({"video": (16, 8), "png": (8, 8)}), store.encoded("png")):
        batch = EpisodeDataset(view, packed=packed).read([1, 0])
        for name, values in view[1].read().items():
            assert_same(batch[name][:3] if packed else batch[name][0][:3], values)
        for name, values in view[0].read().items():
            assert_same(batch[name][3:] if packed else batch[name][1], values)


@both_forms
def test_all_ways_to_load_give_the_same(path, packed):
    dataset = EpisodeDataset(filled(path, LENGTHS), packed=packed, next="obs", attrs="tag")
    expected = [dataset.read([0, 1, 2, 3]), dataset.read([4, 5])]
    sampler = SliceSampler(dataset, 4, order="sequential")
    for loader in (
        SliceLoader(pickle.loads(pickle.dumps(dataset)), 4, order="sequential"),
        DataLoader(dataset, 4),
        DataLoader(dataset, 4, num_workers=1),
        DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1),
        DataLoader(dataset, 4, collate_fn=lambda samples: default_collate(list(samples))),
        DataLoader(ConcatDataset([dataset]), 4),
    ):
        assert_same(list(loader), expected)


@both_forms
def test_a_sample_is_one_episode_without_padding(path, packed):
    dataset = EpisodeDataset(filled(path, LENGTHS), packed=packed)
    [samples] = DataLoader(dataset, 6, collate_fn=list)
    for tag, sample in enumerate(samples):
        assert_same(sample, dataset[tag])
        assert_same(sample["action"], code(tag, range(LENGTHS[tag])))
        assert sample["_episode"].tolist() == tag
    with pytest.raises(IndexError, match="no episode at index 6"):
        dataset[6]


@both_forms
def test_a_mixture_interleaves_episodes_after_their_transforms(tmp_path, packed):
    def with_count(batch):
        return batch | {"count": batch["_length"] * 2, "double": batch["action"] * 2}

    options = {"packed": packed, "next": "obs", "attrs": "tag", "transform": with_count}
    one, other = (filled(tmp_path / name, LENGTHS) for name in "ab")
    members = [EpisodeDataset(one, **options), EpisodeDataset(other, 2, **options)]
    mixture = Mixture(members, [1, 2])
    grouped = SliceLoader(mixture, order="shuffled", batch_steps=12, group_by_length=True)
    for batch in [*SliceLoader(mixture, 5, num_batches=4), *DataLoader(mixture, 7), *grouped]:
        pairs = zip(batch["_episode"].tolist(), batch["_source"].tolist(), strict=True)
        assert_has(batch, [whole([tag], 2 if source else 99)[0] for tag, source in pairs])
        assert_same(batch["double"], batch["action"] * 2)
        assert_same(batch["count"], batch["_length"] * 2)
        assert_same(batch["_attrs"]["tag"], batch["_episode"])
    assert_has(mixture.read([2, 2], [0, 4], [1, 0]), [(2, 0, 2), (2, 4, 9)])


def test_priorities_are_those_of_episodes(path):
    store = filled(path, LENGTHS)
    dataset = EpisodeDataset(store)
    sampler = PrioritizedSampler(dataset, 50, follow=True)
    sampler.update(range(6), [0] * 6, [0, 0, 1, 0, 0, 0])
    store.trim({0: (2, 5), 2: (1, 9)})
    store.append(episode(6, 4))
    batch = SliceLoader(dataset, sampler=sampler).sample()
    assert set(batch["_episode"].tolist()) == {2, 6}
    assert_has(batch, [(2, 1, 9) if tag == 2 else (6, 0, 4) for tag in batch["_episode"]])


def test_what_cannot_work_is_refused_with_its_cause(path):
    store = filled(path, LENGTHS)
    padded, packed = EpisodeDataset(store), EpisodeDataset(store, packed=True)
    as_tuple = EpisodeDataset(store, packed=True, transform=lambda batch: (batch["action"],))
    bare = EpisodeDataset(store, packed=True, transform=lambda batch: {"x": batch["action"]})
    for attempt, message in [
        (lambda: EpisodeDataset(store, 0), "max_length must be at least 1"),
        (lambda: EpisodeDataset(store, next="action"), "'action' was stored without final"),
        (lambda: Mixture([padded, packed]), "packed episodes with padded episodes"),
        (lambda: Mixture([padded, SliceDataset(store, 1)]), "padded episodes with slices"),
        (lambda: SliceLoader(trajstore.numpy.EpisodeDataset(store), 2), "from the same module"),
        (lambda: Mixture([bare]), "must keep '_offsets'"),
        (lambda: as_tuple[0], "a transform that returns a dict"),
        (lambda: list(DataLoader(store.filter(ids=[3, 4]), 2)), "by position.*EpisodeDataset"),
        (lambda: list(DataLoader(store, 2)), "differ in length.*EpisodeDataset"),
    ]:
        with pytest.raises(trajstore.Error, match=message):
            attempt()
