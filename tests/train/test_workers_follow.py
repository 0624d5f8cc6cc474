"""What the main process does to a dataset or a stream reaches `DataLoader` workers."""

import multiprocessing
import pickle

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same, episode, filled
from trajstore.torch import EpisodeDataset, Mixture, SliceDataset, SliceStream

DATASETS = {
    "slices": lambda view: SliceDataset(view, 2, attrs="tag"),
    "episodes": lambda view: EpisodeDataset(view, attrs="tag"),
    "mixture": lambda view: Mixture([SliceDataset(view, 2, attrs="tag")] * 2),
}


def persistent(dataset, size=4, context="fork", workers=1):
    options = {"multiprocessing_context": context, "persistent_workers": True}
    return DataLoader(dataset, size, num_workers=workers, **options)


@pytest.mark.parametrize(
    ("kind", "context"), [*((kind, "fork") for kind in DATASETS), ("slices", "forkserver")]
)
def test_persistent_workers_give_what_the_refreshed_dataset_has(path, kind, context):
    store = filled(path, [5, 5, 5], capacity=20)
    dataset = DATASETS[kind](store)
    loader = persistent(dataset, context=context)
    for change in (
        lambda: None,
        lambda: store.extend([episode(3, 6), episode(4, 4)]),
        lambda: store.delete([3]),
        lambda: store.set_attrs({4: {"tag": 40}}),
    ):
        change()
        dataset.refresh()
        assert_same(list(loader), list(DataLoader(dataset, 4)))


def test_workers_go_no_further_than_the_refresh(path):
    store = filled(path, [3])
    dataset = EpisodeDataset(store.filter(lambda episodes: episodes.length > 2))
    loader = persistent(dataset)
    list(loader)
    store.extend([episode(1, 2), episode(2, 3)])
    dataset.refresh()
    store.delete([0])
    store.append(episode(3, 3))
    assert [batch["_episode"].tolist() for batch in loader] == [[0, 2]]
    store.append(episode(4, 3))
    dataset.refresh()
    store.delete([1, 2])
    store.vacuum()
    with pytest.raises(trajstore.Error, match=r"call refresh\(\)"):
        list(loader)


def test_a_refresh_of_a_copy_or_in_another_process_reaches_no_worker(path):
    store = filled(path, [3])
    dataset = SliceDataset(store, 3)
    loader = persistent(dataset)
    expected = list(loader)
    store.append(episode(1, 3))
    store.delete([0])
    pickle.loads(pickle.dumps(dataset)).refresh()
    rank = multiprocessing.get_context("fork").Process(target=dataset.refresh)
    rank.start()
    rank.join()
    assert_same(list(loader), expected)


@pytest.fixture
def shuffled(tmp_path):
    source = sources.toy_rlds(tmp_path / "toy", [(5, 3), (4,), (6, 7), (9,)])
    return lambda: SliceStream(trajstore.stream(source, shuffle=True), 2, 4)


def firsts(batches):
    return np.concatenate([batch["action"][:, 0] for batch in batches]).tolist()


@pytest.mark.parametrize("is_persistent", [False, True])
def test_each_pass_over_a_stream_is_the_next_epoch_unless_one_is_set(shuffled, is_persistent):
    stream, options = shuffled(), {"num_workers": 2, "multiprocessing_context": "fork"}
    loader = DataLoader(stream, None, persistent_workers=is_persistent, **options)
    epochs = [firsts(loader) for _ in range(3)]
    assert len(set(map(tuple, epochs))) == 3
    assert all(sorted(epoch) == sorted(set(firsts(shuffled()))) for epoch in epochs)
    for _ in range(2):
        stream.set_epoch(1)
        assert firsts(loader) == epochs[1]
    assert firsts(loader) == epochs[2]


def test_workers_that_loop_over_a_stream_themselves_agree_on_its_epochs(shuffled):
    class Thrice(IterableDataset):
        def __iter__(self):
            for _ in range(3):
                yield from stream

    stream = shuffled()
    assert sorted(firsts(persistent(Thrice(), None, workers=2))) == sorted(firsts(shuffled()) * 3)
