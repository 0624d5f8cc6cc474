import pickle
import subprocess
import sys
import tracemalloc
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same
from trajstore._format import manifest
from trajstore.torch import SliceDataset, SliceLoader, SliceStream


@pytest.fixture
def toy(tmp_path):
    return sources.toy_rlds(tmp_path / "toy", [(5, 3, 9), (4, 8), (6, 7, 2), (9, 9)])


def addresses(batches):
    found = []
    for batch in batches:
        assert torch.equal(batch["action"][:, 0], batch["_episode"] * 100_000 + batch["_start"])
        found += batch["action"][:, 0].tolist()
    return found


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 30])
def test_shuffling_is_seeded_and_differs_in_each_pass(toy, monkeypatch, buffer_bytes):
    monkeypatch.setattr(import_module("trajstore._convert.stream"), "SHUFFLE_BYTES", buffer_bytes)
    episodes = trajstore.stream(toy, shuffle=True, seed=3)
    again = pickle.loads(pickle.dumps(episodes))
    first, second, repeated = ([x.attrs["tag"] for x in one] for one in (episodes, episodes, again))
    assert sorted(first) == sorted(second) == list(range(10))
    assert repeated == first != second


@pytest.mark.parametrize("buffer_bytes", [0, 6000, 1 << 30])
def test_the_batches_are_those_of_a_dataset(toy, imported, buffer_bytes):
    options = {"pad": (1, 2), "stride": 2, "offsets": {"image": [0, 5]}}
    options["transform"] = lambda batch: batch | {"size": len(batch["note"])}
    expected = SliceLoader(SliceDataset(imported(toy), 4, **options), 8, order="sequential")
    stream = SliceStream(trajstore.stream(toy), 4, 8, buffer_bytes=buffer_bytes, **options)
    assert_same(list(stream), list(expected))


def test_ranks_and_workers_divide_the_slices(toy):
    def drawn(rank, world_size, workers=0, epoch=0, **options):
        episodes = trajstore.stream(toy, shuffle=True)
        dataset = SliceStream(episodes, 3, 4, rank=rank, world_size=world_size, **options)
        dataset.set_epoch(epoch)
        return addresses(DataLoader(dataset, batch_size=None, num_workers=workers))

    everything = drawn(0, 1)
    assert len(set(everything)) == len(everything) == 42
    assert sorted(drawn(0, 2, workers=2) + drawn(1, 2)) == sorted(everything) != everything
    assert drawn(0, 1, epoch=1) != everything == drawn(0, 1)
    assert [len(drawn(rank, 2, 2, num_batches=9)) for rank in range(2)] == [36, 36]


def test_a_rank_whose_episodes_are_too_short_keeps_up(toy, caplog):
    assert list(SliceStream(trajstore.stream(toy), 9, 4, rank=1, world_size=3)) == []
    assert "no slices of length 9" in caplog.text
    for rank, world_size in ((1, 3), (11, 12)):
        dataset = SliceStream(
            trajstore.stream(toy), 9, 4, num_batches=2, rank=rank, world_size=world_size
        )
        assert len(addresses(dataset)) == 8


def test_mistakes_with_a_slice_stream_are_named(toy):
    with pytest.raises(ValueError, match="batch_size=None"):
        next(iter(DataLoader(SliceStream(trajstore.stream(toy), 2, 4))))
    with pytest.raises(ValueError, match="length 50: the longest.* 9 steps"):
        list(SliceStream(trajstore.stream(toy), 50, 4, num_batches=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "csv"}, "'rlds', 'lerobot'"),
        ({"split": "val"}, "no split 'val'; it has 'train'"),
        ({"ends": "timeouts"}, "ends= means nothing"),
        ({"missing": "ignore"}, "'skip'"),
        ({"max_episodes": 0}, "at least 1"),
        ({"columns": []}, "at least one"),
        ({"format": "lerobot"}, "meta/info.json is missing"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_made(toy, path, options, message):
    with pytest.raises(trajstore.Error, match=message):
        trajstore.import_dataset(toy, path, **options)
    assert not path.exists()


def test_what_is_not_one_dataset_is_refused(toy, tmp_path):
    sources.toy_rlds(tmp_path / "deep/er/other")
    (tmp_path / "empty").mkdir()
    (tmp_path / "x.pt").touch()
    causes = {
        "": "'toy', 'deep/er/other'",
        "empty": "no dataset",
        "x.pt": "pickle",
        "y": "not exist",
    }
    for name, message in causes.items():
        with pytest.raises(trajstore.Error, match=message):
            trajstore.stream(tmp_path / name)


def test_a_missing_extra_is_named_with_its_command(tmp_path, monkeypatch):
    (tmp_path / "x.hdf5").touch()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"pip install '.\[formats\]'"):
        trajstore.stream(tmp_path)


KILLED = """
import os, sys, trajstore
from trajstore._convert.rlds import Rlds
from trajstore._write import jobs as job
job.SAVE_SECONDS, record = 0, Rlds.record
Rlds.record = lambda self, n, files: os._exit(9) if n == 6 else record(self, n, files)
trajstore.import_dataset(*sys.argv[1:])
"""


def test_an_import_that_was_killed_goes_on(toy, path, imported, caplog):
    assert subprocess.run([sys.executable, "-c", KILLED, toy, path]).returncode == 9
    for mode in "ra":
        with pytest.raises(FileNotFoundError, match="unfinished"):
            trajstore.open(path, mode)
    with pytest.raises(FileExistsError, match="other arguments"):
        trajstore.import_dataset(toy, path, columns="action")
    expected = [x.read() for x in imported(toy)]
    assert_same([x.read() for x in trajstore.import_dataset(toy, path, workers=2)], expected)
    assert "keeps the 6 episodes" in caplog.text
    with pytest.raises(FileExistsError, match="never overwritten"):
        trajstore.import_dataset(toy, path)


def test_an_import_holds_a_few_episodes_at_a_time(tmp_path, path, monkeypatch, no_sync):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 20)
    for number in range(200):
        np.savez_compressed(tmp_path / f"{number}.npz", action=np.full((10, 10_000), number + 1))
    tracemalloc.start()
    store = trajstore.import_dataset(tmp_path, path)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert store[199]["action"][0, 0] == 200
    assert peak < 200 * 800_000 / 5
