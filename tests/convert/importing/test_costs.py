"""What an import holds in memory, and how often it decodes a table."""

import resource
import tracemalloc
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.episodes import assert_same
from trajstore._convert import flat, numpy_files, parquet_file, zarr_buffer
from trajstore._format import manifest


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (flat, parquet_file):
        monkeypatch.setattr(module, "BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr(numpy_files, "_WHOLE_BYTES", 1 << 16)
    monkeypatch.setattr(zipfile.ZipExtFile, "MAX_SEEK_READ", 1 << 16)
    monkeypatch.setattr(zarr_buffer, "_CHUNK_BYTES", 1 << 16)
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 20)


@pytest.fixture
def batches(monkeypatch):
    """The number of rows of each batch that is decoded from a Parquet file."""
    seen, iter_batches = [], pq.ParquetFile.iter_batches

    def spy(*arguments):
        for batch in iter_batches(*arguments):
            seen.append(len(batch))
            yield batch

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", spy)
    return seen


@pytest.mark.parametrize("form", ["hdf5", "npz", "zarr", "parquet", "lerobot"])
def test_a_long_episode_is_held_once(store, tmp_path, imported, small_blocks, no_sync, form):
    action, source = np.random.default_rng(0).random((20_000, 100)), tmp_path / f"a.{form}"
    if form == "hdf5":
        with h5py.File(source, "w") as root:
            root["actions"] = action
    elif form == "npz":
        np.savez(source, actions=action)
    else:
        store.append({"action": action})
        store.set_metadata({"fps": 10})
        getattr(store, f"to_{form}")(source)
    tracemalloc.start()
    try:
        back = imported(source, **{"ends": []} if form in ("hdf5", "npz") else {})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert_same(back[0]["action"], action)
    assert peak < 1.6 * action.nbytes


def test_lists_that_vary_only_in_a_later_block_stay_lists(tmp_path, imported, small_blocks):
    points = [[1.0] * 200] * 200 + [[2.0]] * 200
    pq.write_table(pa.table({"action": range(400), "points": points}), tmp_path / "a.parquet")
    [episode] = imported(tmp_path / "a.parquet", ends=[])
    assert [list(row) for row in episode["points"]] == points


def test_a_row_group_is_decoded_in_batches(tmp_path, imported, small_blocks, batches):
    rows = np.arange(40_000)
    pq.write_table(pa.table({"episode": rows // 1000, "action": rows}), tmp_path / "a.parquet")
    assert_same(imported(tmp_path / "a.parquet").to_pandas().action.to_numpy(), rows)
    assert max(batches) < 5000


def test_rows_out_of_order_do_not_decode_a_group_for_each(tmp_path, small_blocks, batches):
    rows = np.arange(40_000)
    table = pa.table({"episode": 199 - rows // 200, "action": rows})
    pq.write_table(table, file := tmp_path / "a.parquet")
    location = trajstore.stream(file)._source.reader.location
    batches.clear()
    with location.open() as opened:
        read = parquet_file.ParquetColumn(parquet_file.ParquetTable(location, opened), "action")
        for start in range(39_800, -1, -200):
            assert_same(pa.chunked_array(read(start, start + 200)).to_numpy(), rows[start:][:200])
    assert sum(batches) < 12 * len(rows)


def test_a_wide_table_is_not_opened_for_each_column(store, tmp_path, imported, monkeypatch):
    store.append({"action": np.arange(300.0).reshape(3, 100)})
    store.to_parquet(tmp_path / "a.parquet")
    opened, open_file = [], pq.ParquetFile.__init__
    monkeypatch.setattr(
        pq.ParquetFile, "__init__", lambda *x, **y: opened.append(open_file(*x, **y))
    )
    assert_same(imported(tmp_path / "a.parquet")[0]["action"], store[0]["action"])
    assert len(opened) < 5


def test_a_table_may_have_more_files_than_can_be_open(tmp_path, imported):
    for number in range(300):
        table = pa.table({"episode": [2 * number, 2 * number + 1], "action": [1, 2]})
        pq.write_table(table, tmp_path / f"part-{number}.parquet")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        assert len(imported(tmp_path, episode_by="episode")) == 600
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
