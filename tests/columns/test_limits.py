"""Huge numbers of columns, disks that are full, and names that would steer a terminal."""

import errno
import itertools
import resource
from collections.abc import Mapping

import numpy as np
import pandas as pd
import pytest
import zarr

import trajstore
from tests.episodes import assert_same
from trajstore._convert import zarr_buffer
from trajstore._read import selection


class Endless(Mapping):
    def __getitem__(self, key):
        return [0]

    def __iter__(self):
        return map(str, itertools.count())

    def __len__(self):
        return 2**40


def doubled(tree):
    for _ in range(30):
        tree = {"a": tree, "b": tree}
    return tree


@pytest.mark.parametrize(
    "make",
    [
        Endless,
        lambda: doubled([0]),
        lambda: doubled({}),
        lambda: pd.DataFrame(np.zeros((1, 500_000))),
    ],
)
def test_a_huge_number_of_columns_is_refused(store, make):
    with pytest.raises(trajstore.SchemaError, match="1 to 10,000 columns"):
        store.append(make())


def test_a_table_that_spreads_too_wide_is_refused_unread(store, ranges_read):
    store.append({f"c{number}": np.zeros((1, 128), bool) for number in range(800)})
    for call in (store.to_pandas, store.to_arrow):
        with pytest.raises(MemoryError, match=r"102,400 columns.*columns="):
            call()
    assert not ranges_read
    assert store.to_pandas(["c7"]).shape == (1, 128)


@pytest.mark.parametrize("export", ["to_zarr", "to_parquet"])
def test_an_export_that_the_disk_refuses_leaves_nothing(store, tmp_path, export):
    store.append({"noise": np.random.default_rng(0).random((2000, 1000))})
    (tmp_path / "exports").mkdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(trajstore.Error, match="could not export to") as caught:
            getattr(store, export)(tmp_path / "exports/out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert not list((tmp_path / "exports").iterdir())


def test_zarr_is_exported_whole_across_blocks(store, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "BLOCK_BYTES", 200)
    monkeypatch.setattr(zarr_buffer, "_CHUNK_BYTES", 56)
    store.extend({"n": np.arange(start, start + 25)} for start in range(0, 100, 25))
    store.to_zarr(tmp_path / "x.zarr")
    assert_same(zarr.open_group(tmp_path / "x.zarr", mode="r")["data/n"][:], np.arange(100))


def test_an_episode_prints_no_control_characters(store):
    given = trajstore.Episode({"arm\x1b[2J": {"joint\x07\n": [1]}}, attrs={"\x1b": "\x9b"})
    stored = store[store.append(given)]
    for text in (repr(given), repr(stored), repr(stored["arm\x1b[2J"]), stored._repr_html_()):
        assert text.isprintable()
        assert "joint\\x07" in text
