import io
import json
import subprocess
import sys
import threading
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import trajstore
from tests.episodes import episode, filled
from trajstore._format.table import Table
from trajstore._train.sampler import epoch_numbers
from trajstore._train.shuffling import generator_for, permute
from trajstore._train.slices import Population, Slices, Window
from trajstore.torch import Mixture, PrioritizedSampler, SliceDataset, SliceLoader, SliceSampler

ORDERS = ("random", "random_episode", "shuffled", "sequential")


@pytest.fixture(autouse=True)
def _always_on_threads(monkeypatch):
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", -1)


@pytest.fixture
def dataset(path):
    """Eleven slices."""
    return SliceDataset(filled(path, [6, 1, 7]).select("action"), 2)


def firsts(batches):
    return [batch["action"][:, 0].tolist() for batch in batches]


def everything(dataset):
    return [int(one["action"][0]) for one in dataset]


def flat(batches):
    return [value for batch in firsts(batches) for value in batch]


def test_an_epoch_gives_each_slice_once(dataset):
    assert flat(SliceLoader(dataset, 4, order="sequential")) == everything(dataset)
    loader = SliceLoader(dataset, 4, order="shuffled")
    first, second = flat(loader), flat(loader)
    assert (len(loader), sorted(first), sorted(second)) == (3, *[everything(dataset)] * 2)
    assert first != second
    loader.set_epoch(1)
    assert flat(loader) == second != flat(SliceLoader(dataset, 4, order="shuffled", seed=1))
    longer = flat(SliceLoader(dataset, 4, order="shuffled", num_batches=6))
    assert longer[:11] == first != longer[11:]


@pytest.mark.parametrize("count", [4097, 8192, 8193, 50_001])
def test_a_computed_permutation_is_one_and_looks_random(count):
    result = permute(np.arange(count), count, generator_for(0))
    assert (np.sort(result) == np.arange(count)).all()
    assert abs(np.corrcoef(result, np.arange(count))[0, 1]) < 0.05
    assert abs(np.corrcoef(result[1:], result[:-1])[0, 1]) < 0.05


def test_an_epoch_over_ten_billion_slices_takes_no_memory():
    zeros = np.zeros(10, np.int64)
    episodes = Table(
        id=np.arange(10), start=zeros, stop=zeros + 10**9, complete=zeros == 0, is_cut=zeros > 0
    )
    tracemalloc.start()
    population = Population((Slices.of(Window(1, 0, 0, 1), episodes),))
    numbers = epoch_numbers(population.count, range(10**6, 10**6 + 1), 256, 1, 2)
    picks = population.pick(permute(numbers, population.count, generator_for(0)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000
    assert (len(set(picks.episode)), len(set(picks.start))) == (10, 256)


def test_random_episode_draws_an_episode_first(path):
    dataset = SliceDataset(filled(path, [10, 2, 1000]).select("action"), 4)
    batch = SliceLoader(dataset, 1, order="random_episode").sample(40_000)
    assert (batch["_episode"] == 0).float().mean() == pytest.approx(0.5, abs=0.01)
    assert len(batch["action"][:, 0].unique()) == 1004


@pytest.mark.parametrize("order", ORDERS)
def test_batches_do_not_depend_on_threads_or_workers(dataset, order, monkeypatch):
    options = {"order": order, "seed": 3, "num_batches": 7}
    expected = firsts(SliceLoader(dataset, 3, **options))
    monkeypatch.setattr("trajstore._train.loader._MIN_PREFETCH_SECONDS", 99)
    assert firsts(SliceLoader(dataset, 3, **options)) == expected
    sampler = SliceSampler(dataset, 3, **options)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"}
    assert firsts(DataLoader(dataset, sampler=sampler, batch_size=None, **workers)) == expected


@pytest.mark.parametrize("world_size", [2, 3, 16])
@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_ranks_share_an_epoch_and_repeat_only_to_fill_a_last_batch(dataset, batch_size, world_size):
    options = {"order": "shuffled", "world_size": world_size}
    ranks = [list(SliceLoader(dataset, batch_size, rank=r, **options)) for r in range(world_size)]
    seen = Counter(value for batches in ranks for value in flat(batches))
    left = 11 % (batch_size * world_size)
    assert {len(batches) for batches in ranks} == {-(-11 // (batch_size * world_size))}
    assert sorted(seen) == everything(dataset)
    assert seen.total() - 11 == max(0, world_size - left)


def test_two_real_ranks_find_their_place(dataset, path, tmp_path):
    command = [sys.executable, Path(__file__).with_name("rank.py"), path, tmp_path / "meeting"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE) for rank in "01"]
    outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert len(first["shuffled"]) == len(second["shuffled"]) == 3
    drawn = [value for one in (first, second) for batch in one["shuffled"] for value in batch]
    assert sorted(drawn) == everything(dataset)
    assert first["random"] != second["random"]
    assert first["state"] == second["state"]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("delivered", [0, 2, 6])
def test_a_resumed_run_equals_the_unbroken_one(dataset, order, delivered):
    def loader():
        return SliceLoader(dataset, 1, order=order, num_batches=6, rank=1, world_size=2)

    unbroken, broken, resumed = loader(), loader(), loader()
    expected = [firsts(unbroken) for _ in range(3)], firsts([unbroken.sample(), unbroken.sample(5)])
    run = [firsts(broken), firsts(islice(broken, delivered))]
    sampled = [broken.sample()]
    torch.save(broken.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.set_epoch(1)
    run[1] += firsts(resumed)
    assert ([*run, firsts(resumed)], firsts([*sampled, resumed.sample(5)])) == expected
    assert len(json.dumps(resumed.state_dict())) < 600


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("delivered", [2, 99])
def test_torchdata_resumes_it(dataset, workers, delivered):
    def loader():
        options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
        sampler = SliceSampler(dataset, 2, order="shuffled")
        return StatefulDataLoader(dataset, sampler=sampler, batch_size=None, **options)

    unbroken, broken, resumed = loader(), loader(), loader()
    expected = firsts(unbroken) + firsts(unbroken) + firsts(unbroken)
    run = firsts(islice(broken, delivered))
    resumed.load_state_dict(broken.state_dict())
    run += firsts(resumed) + firsts(resumed)
    assert len(run) >= 12
    assert run == expected[: len(run)]


def test_a_state_from_another_dataset_is_refused(dataset, path, tmp_path):
    def loader(view, length=2, **options):
        return SliceLoader(SliceDataset(view, length), 2, **{"order": "shuffled"} | options)

    store, first = trajstore.open(path, "a"), SliceLoader(dataset, 2, order="shuffled")
    next(iter(first))
    others = {
        "another dataset": [loader(filled(tmp_path / "twin", [6, 1, 7])), loader(store, 3)],
        "other episodes": [loader(store.filter(ids=[0]))],
        "another order": [loader(store, order="sequential")],
        "another world_size": [loader(store, rank=0, world_size=2)],
    }
    endless = loader(store, order="random").state_dict()
    store.append(episode(3, 5))
    others["other episodes"].append(loader(store))
    for message, loaders in others.items():
        for other in loaders:
            with pytest.raises(ValueError, match=message):
                other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="not the state"):
        first.load_state_dict({})
    loader(store, order="random").load_state_dict(endless)


@pytest.mark.parametrize("order", ORDERS)
def test_a_state_loads_on_a_copy_of_its_store(path, tmp_path, order):
    def loader(view):
        mixture = Mixture([SliceDataset(store, 2), SliceDataset(view, 2)])
        return SliceLoader(mixture, 3, order=order, num_batches=6)

    store = filled(path, [6, 1, 7])
    running = iter(first := loader(store))
    next(running)
    state, rest = json.loads(json.dumps(first.state_dict())), firsts(running)
    for copy in (
        store.copy(tmp_path / "files"),
        store.filter(ids=range(3)).copy(tmp_path / "steps"),
    ):
        resumed = loader(copy)
        resumed.load_state_dict(state)
        assert firsts(resumed) == rest
    other = store.map(lambda x: x | {"action": x["action"] + 1}, tmp_path / "other")
    with pytest.raises(ValueError, match="neither its store nor a copy"):
        loader(other).load_state_dict(state)


def test_priorities_load_on_a_later_copy_of_a_replay(path, tmp_path):
    store = filled(path, [3, 3], capacity=6)
    sampler = PrioritizedSampler(SliceDataset(store, 2), 1)
    sampler.update([1], [0], [0])
    state = sampler.state_dict()
    store.append(episode(2, 3))
    dataset = SliceDataset(store.copy(tmp_path / "copy"), 2)
    loader = SliceLoader(dataset, sampler=PrioritizedSampler(dataset, 1))
    loader.load_state_dict(state)
    assert set(flat([loader.sample(99)])) == {100_001, 200_000, 200_001}


def test_a_state_can_be_saved_after_its_episodes_have_gone_and_loads_without_checksums(path):
    store = filled(path, [3])
    loader = SliceLoader(SliceDataset(store, 2), 1)
    store.delete([0])
    store.vacuum()
    state = loader.state_dict()
    del state["fingerprints"]
    loader.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": "shuffle"}, "'blocks', 'sequential', not 'shuffle'"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": None}, "batch_size or a sampler"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        ({"world_size": 2}, "needs rank="),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"device": "gpu"}, "not a device"),
    ],
)
def test_bad_arguments_are_named(dataset, options, message):
    with pytest.raises(trajstore.Error, match=message):
        SliceLoader(dataset, **{"batch_size": 2} | options)


def test_a_loader_and_its_sampler_must_agree(dataset, path):
    with pytest.raises(ValueError, match="give batch_size to the sampler"):
        SliceLoader(dataset, 2, sampler=SliceSampler(dataset, 2))
    with pytest.raises(ValueError, match="this very dataset"):
        SliceLoader(SliceDataset(trajstore.open(path), 3), sampler=SliceSampler(dataset, 2))


@pytest.mark.parametrize("ending", ["break", "Ctrl-C", "transform", "worker"])
def test_no_thread_outlives_a_loop(path, ending):
    def transform(batch):
        return 1 / (ending != "transform" or len(seen) < 3)

    def loop():
        for batch in SliceLoader(dataset, 2):
            seen.append(batch)
            if len(seen) == 3:
                assert threading.active_count() > before
                if ending == "break":
                    break
                if ending == "Ctrl-C":
                    raise KeyboardInterrupt
                if ending == "worker":
                    (path / "segments").rename(path / "elsewhere")
        raise StopIteration

    before, seen = threading.active_count(), []
    dataset = SliceDataset(filled(path, [9], cache_bytes=0), 2, transform=transform)
    errors = {"break": StopIteration, "Ctrl-C": KeyboardInterrupt, "transform": ZeroDivisionError}
    with pytest.raises(errors.get(ending, trajstore.CorruptionError)) as caught:
        loop()
    assert caught.traceback  # It keeps the frames alive, as a debugger or a notebook does.
    assert threading.active_count() == before
