"""An import finds a source's damage, calls nothing else damage, and never mixes two sources."""

import errno
import os
import subprocess
import sys
import zipfile

import av
import h5py
import numcodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import trajstore
from tests.convert.exporting.robots import CAMERA, robot
from tests.convert.importing import sources
from tests.servers import WebServer
from trajstore._convert import numpy_files
from trajstore._convert.import_source import ImportSource
from trajstore._write import jobs


def spoil_packet(video, number):
    with av.open(str(video)) as container:
        packet = [x for x in container.demux() if x.size][number]
        start, stop = packet.pos + 5, packet.pos + packet.size
    data = bytearray(video.read_bytes())
    data[start:stop] = b"\xff" * (stop - start)
    video.write_bytes(data)


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_damaged_video_is_refused_or_skipped(path, tmp_path, imported, codec, workers):
    robot(path, trajstore.Video(codec)).to_lerobot(source := tmp_path / "source")
    [video] = source.rglob("*.mp4")
    spoil_packet(video, 20)
    with pytest.raises(trajstore.CorruptionError, match=f"episode 1: .*{video.name}.*'skip'"):
        imported(source, workers=workers)
    store = imported(source, workers=workers, missing="skip")
    for episodes in (store, trajstore.stream(source, missing="skip")):
        assert [len(episode[CAMERA]) for episode in episodes] == [20, 17]


def test_a_damaged_picture_is_refused_or_skipped(path, tmp_path, imported):
    files = list(robot(path, trajstore.Png()).encoded()[0][CAMERA][:4])
    middle = len(files[3]) // 2
    files[3] = files[3][:middle] + b"\0\1\2" + files[3][middle + 3 :]
    table = pa.table({"episode": [0, 0, 1, 1], "camera": files})
    pq.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(trajstore.CorruptionError, match="episode 1: .*a.parquet.*'camera'"):
        imported(tmp_path / "a.parquet")
    assert len(imported(tmp_path / "a.parquet", missing="skip")) == 1


def test_a_large_npz_array_is_checked_before_any_of_it_is_taken(tmp_path, imported, monkeypatch):
    monkeypatch.setattr(numpy_files, "_WHOLE_BYTES", 50_000)
    marked = np.arange(100_000.0).reshape(100, -1)
    np.savez(file := tmp_path / "a.npz", force=marked, dones=np.arange(100) % 10 == 9)
    file.write_bytes(file.read_bytes().replace(marked[1, 7:9].tobytes(), bytes(16)))
    with pytest.raises(trajstore.CorruptionError, match="a.npz"):
        imported(file, max_episodes=1)


def test_zarr_chunks_with_a_checksum_filter_are_read_and_checked(tmp_path, imported):
    root = zarr.open_group(source := tmp_path / "a.zarr", mode="w", zarr_format=2)
    sources.add_zarr_array(root, "meta/episode_ends", np.array([4]))
    options = {"filters": [numcodecs.CRC32()], "compressors": None}
    sources.add_zarr_array(root, "data/action", np.arange(4), **options)
    assert imported(source)[0]["action"].tolist() == [0, 1, 2, 3]
    chunk = source / "data/action/0"
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"\1")
    with pytest.raises(trajstore.CorruptionError):
        imported(source)


def arrays(tag=0):
    return {"actions": np.arange(12.0) + 100 * tag, "dones": np.arange(12) % 3 == 2}


def source_of(form, folder):
    """A source of several episodes, and a file from which its first episode comes."""
    if form == "rlds":
        return sources.toy_rlds(folder), folder / "toy-train.tfrecord-00000-of-00003"
    if form in ("video", "tasks"):
        sources.toy_lerobot(folder, "v2.1", [3, 4, 5])
        return folder, min(folder.rglob("*.mp4" if form == "video" else "tasks.jsonl"))
    folder.mkdir()
    if form == "zarr":
        store = trajstore.open(folder / "store", "x")
        store.extend([{"action": [1, 2]}] * 3)
        store.to_zarr(folder / "a.zarr")
        return folder / "a.zarr", folder / "a.zarr/data/action/0"
    if form == "npy":
        for name, values in arrays().items():
            np.save(folder / name, values)
        return folder, folder / "actions.npy"
    file = folder / f"a.{form}"
    if form == "hdf5":
        with h5py.File(file, "w") as root:
            root.update(arrays())
    elif form == "npz":
        np.savez(file, **arrays())
    else:
        pd.DataFrame(arrays()).to_parquet(file)
    return file, file


@pytest.mark.parametrize("error", [TypeError, AttributeError, ImportError, MemoryError, NameError])
@pytest.mark.parametrize(
    ("form", "owner", "name"),
    [
        ("parquet", pq.ParquetFile, "iter_batches"),
        ("hdf5", h5py.Dataset, "__getitem__"),
        ("npz", zipfile.ZipFile, "open"),
        ("zarr", zarr, "open_array"),
        ("video", av, "open"),
    ],
)
def test_a_librarys_failure_is_no_damage(tmp_path, imported, monkeypatch, error, form, owner, name):
    def fail(*_, **__):
        raise error("another version")

    source, _ = source_of(form, tmp_path / "source")
    monkeypatch.setattr(owner, name, fail)
    with pytest.raises(error, match="^another version$"):
        imported(source, missing="skip")


def test_running_out_of_descriptors_is_no_damage(tmp_path, imported, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    source, _ = source_of("video", tmp_path / "source")
    monkeypatch.setattr(av, "open", fail)
    with pytest.raises(trajstore.StorageError, match="Too many open files"):
        imported(source, missing="skip")


def test_a_filter_that_is_not_installed_is_no_damage(tmp_path, imported):
    with h5py.File(tmp_path / "a.hdf5", "w") as root:
        root.update(arrays())
        options = {"compression": 32123, "allow_unknown_filter": True, "chunks": (12,)}
        root.create_dataset("force", (12,), "f8", **options).id.write_direct_chunk((0,), b"packed")
    with pytest.raises(trajstore.UnsupportedError, match="filter 32123"):
        imported(tmp_path / "a.hdf5", missing="skip")


def interrupt(source, dest):
    """Leaves an unfinished import of two episodes."""
    episodes = ImportSource._episodes

    def first_two(self, number, files):
        if number == 2:
            raise KeyboardInterrupt
        return episodes(self, number, files)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs, "SAVE_SECONDS", 0)
        patch.setattr(ImportSource, "_episodes", first_two)
        with pytest.raises(KeyboardInterrupt):
            trajstore.import_dataset(source, dest)


@pytest.mark.parametrize("form", ["rlds", "video", "tasks", "zarr", "npy", "hdf5", "parquet"])
def test_an_import_goes_on_only_with_the_same_files(tmp_path, path, caplog, form):
    source, file = source_of(form, tmp_path / "source")
    interrupt(source, path)
    (tmp_path / "source/import.log").write_text("stopped")
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    os.utime(file, (0, 0))
    with pytest.raises(trajstore.StoreExistsError, match="another source"):
        trajstore.import_dataset(source, path)
    os.utime(file, ns=times)
    assert len(trajstore.import_dataset(source, path)) > 2
    assert "keeps the 2 episodes" in caplog.text


def test_a_later_file_may_be_fetched_again(tmp_path, path):
    source, _ = source_of("rlds", tmp_path / "source")
    interrupt(source, path)
    os.utime(source / "toy-train.tfrecord-00002-of-00003", (0, 0))
    assert len(trajstore.import_dataset(source, path)) == 6


def test_a_change_at_a_url_is_noticed(tmp_path, path):
    pytest.importorskip("fsspec", "2025.7")  # Older ones give a file's ETag, but not its time.
    _, file = source_of("npz", tmp_path / "source")
    with WebServer(file.parent) as server:
        interrupt(f"{server.url}/a.npz", path)
        interrupt(f"{server.url}/a.npz", path)
        np.savez(file, **arrays(tag=1))
        os.utime(file, (0, 0))
        with pytest.raises(trajstore.StoreExistsError, match="another source"):
            trajstore.import_dataset(f"{server.url}/a.npz", path)


def test_another_slice_of_a_table_is_another_source(path):
    table = pa.table(arrays())
    interrupt(table[:9], path)
    with pytest.raises(trajstore.StoreExistsError, match="another source"):
        trajstore.import_dataset(table[3:], path)
    assert len(trajstore.import_dataset(table[:9], path)) == 3


# At each request an h5py object becomes garbage, and the I/O thread is due for a collection.
STREAM_WITH_GARBAGE = """
import gc, sys, h5py, trajstore
from fsspec.implementations.http import HTTPFileSystem
spare, get_session = [h5py.h5s.create_simple((1,)) for _ in range(1000)], HTTPFileSystem.set_session
async def get_session_after_garbage(self):
    cycle = [spare.pop()]
    cycle.append(cycle)
    del cycle
    [[] for _ in range(5000)]
    return await get_session(self)
HTTPFileSystem.set_session = get_session_after_garbage
assert [episode.length for episode in trajstore.stream(sys.argv[1])] == [3] * 4
assert gc.isenabled()
"""


def test_hdf5_at_a_url_is_read_while_garbage_waits(tmp_path):
    _, file = source_of("hdf5", tmp_path / "source")
    with WebServer(file.parent) as server:
        command = [sys.executable, "-c", STREAM_WITH_GARBAGE, f"{server.url}/a.hdf5"]
        subprocess.run(command, check=True, timeout=60)
