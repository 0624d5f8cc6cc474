"""A store on a disk that has no byte to spare."""

import errno
import os

import numpy as np
import pytest

import trajstore
from tests.episodes import episode, filled, inventory, segment_files
from trajstore._storage import local

pytestmark = pytest.mark.usefixtures("no_sync")


@pytest.fixture
def fill_disk(path, monkeypatch):
    """From the call on, the store's folder can take only so many bytes more than it has."""

    def used():
        return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    def fill(spare=0):
        size, write = used() + spare, local._write

        def limited(file, data):
            if used() + len(data) > size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(file, data)

        monkeypatch.setattr(local, "_write", limited)

    return fill


def noise(seed):
    return np.random.default_rng(seed).random((10, 2000))


@pytest.mark.parametrize("how", ["append", "writer"])
def test_a_store_with_a_capacity_goes_on_when_the_disk_fills(path, fill_disk, how):
    store = trajstore.open(path, "x", capacity=30)
    for seed in range(5):
        store.append({"x": noise(seed)})
    fill_disk()
    with store.writer() as writer:
        for seed in range(5, 20):
            if how == "append":
                store.append({"x": noise(seed)})
            else:
                writer.extend({"x": noise(seed)}, done=np.arange(10) == 9)
                writer.flush()
    assert np.array_equal([x["x"] for x in store], list(map(noise, (17, 18, 19))))
    assert store.verify() == []


def test_vacuum_needs_no_room(path, fill_disk):
    store = filled(path, [3, 3, 3])
    store.delete([0, 1])
    (path / "segments" / f"{'0' * 32}.zarr.zip").write_bytes(b"left by a crash")
    fill_disk()
    store.vacuum()
    assert len(segment_files(path)) == 1
    assert (inventory(trajstore.open(path)), store.verify()) == ([(2, 0, 3, True)], [])


def test_live_steps_are_never_given_up_for_room(path, fill_disk):
    store = filled(path, [3, 3], capacity=6)
    fill_disk()
    with pytest.raises(trajstore.Error, match="No space left"):
        store.append(episode(2, 3))
    assert inventory(trajstore.open(path)) == [(0, 0, 3, True), (1, 0, 3, True)]
