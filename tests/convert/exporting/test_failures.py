"""What LeRobot's and Minari's exports share: limits, and leaving nothing when they fail."""

import errno
import resource
import tracemalloc

import numpy as np
import pytest

import trajstore
from trajstore._read import selection


@pytest.fixture(params=["to_lerobot", "to_minari"])
def export(request, tmp_path):
    (tmp_path / "exports").mkdir()
    options = {"fps": 10} if request.param == "to_lerobot" else {}
    return lambda view: getattr(view, request.param)(tmp_path / "exports/out-v0", **options)


def noise(length):
    frames = np.random.default_rng(0).integers(0, 256, (length + 1, 64, 64, 3), np.uint8)
    columns = {"observation": frames[:-1], "action": np.arange(length), "reward": np.ones(length)}
    return trajstore.Episode(columns, {"observation": frames[-1]})


@pytest.mark.parametrize("encodings", [None, {"observation": trajstore.Video(crf=0)}])
def test_a_full_disk_leaves_nothing(path, tmp_path, export, encodings):
    store = trajstore.open(path, "x", encodings=encodings)
    store.append(noise(100))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(trajstore.Error, match="could not export to") as caught:
            export(store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not list((tmp_path / "exports").iterdir())


def test_a_damaged_store_leaves_nothing(store, path, tmp_path, export):
    store.append(noise(20))
    [segment] = (path / "segments").iterdir()
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError):
        export(store)
    assert not list((tmp_path / "exports").iterdir())


def test_nothing_is_overwritten_and_odd_columns_are_refused(store, export):
    with pytest.raises(ValueError, match="no steps"):
        export(store)
    store.append(noise(2) | {"blob": [b"a", b"b"]})
    with pytest.raises(ValueError, match=r"drop\('blob'\)"):
        export(store)
    export(store.drop("blob"))
    with pytest.raises(FileExistsError):
        export(store.drop("blob"))


def test_a_long_episode_is_never_in_memory(store, export, monkeypatch):
    store.append(noise(1500))
    monkeypatch.setattr(selection, "BLOCK_BYTES", 1 << 18)
    import h5py  # noqa: F401  What an import allocates is not the export's.
    import pandas  # noqa: F401

    tracemalloc.start()
    try:
        export(store)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1500 * 64 * 64 * 3 / 2
