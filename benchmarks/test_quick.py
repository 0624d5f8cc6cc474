"""Quick timings, to catch regressions. Compare runs with pytest's `--benchmark-compare`."""

import pytest

import trajstore
from benchmarks import data
from trajstore.torch import PrioritizedSampler, SliceDataset, SliceLoader


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    paths = {name: tmp_path_factory.mktemp(name) for name in ("ant", "atari")}
    for name, path in paths.items():
        trajstore.open(path, "x").extend(getattr(data, name)())
    return paths


@pytest.mark.parametrize(
    ("name", "size", "length", "cache_bytes"),
    [
        ("ant", 256, 4, 1 << 30),
        ("ant", 256, 32, 0),
        ("atari", 16, 64, 1 << 25),
        ("atari", 256, 5, 1 << 25),
    ],
)
def test_batches(benchmark, stores, name, size, length, cache_bytes):
    store = trajstore.open(stores[name], cache_bytes=cache_bytes)
    batches = iter(SliceLoader(SliceDataset(store, length), size))
    last = benchmark(lambda: [next(batches) for _ in range(32)][-1])
    assert last["reward"].shape == (size, length)


def test_priorities(benchmark, stores):
    sampler = PrioritizedSampler(dataset := SliceDataset(trajstore.open(stores["ant"]), 1), 256)
    assert len(benchmark(SliceLoader(dataset, sampler=sampler).sample)["_weight"]) == 256


def test_append(benchmark, tmp_path):
    assert benchmark(trajstore.open(tmp_path, "x").append, data.ant()[0]) >= 0


def test_open(benchmark, stores):
    assert len(benchmark(trajstore.open, stores["ant"])) == len(data.ant())
