from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import trajstore
from tests.format.test_other_readers import validate
from trajstore._columns.schema import TIME_DTYPES
from trajstore._convert import arrow_tables
from trajstore.torch import SliceDataset, SliceLoader

NOON = datetime(2031, 3, 4, 12, 0, 0, 250)


def assert_same_times(found, expected):
    assert np.asarray(found).dtype == expected.dtype
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtype", sorted(TIME_DTYPES))
def test_times_come_back_everywhere(store, tmp_path, dtype):
    counts = np.array([-5, 1_900_000_001, np.iinfo(np.int64).min, 7])
    times = counts.view(dtype)
    store.append({"t": times[:3], "reward": times[:3]}, {"t": times[3]})
    copy = trajstore.open(store.map(lambda episode: episode, tmp_path / "copy").path)
    assert (copy.schema["t"].dtype, copy._selection.state.features) == (dtype, {"time"})
    assert_same_times(copy[0]["t"], times[:3])
    assert_same_times(copy[0].final["t"], times[3])
    assert_same_times(copy.to_pandas()["t"], times[:3])
    assert_same_times(copy.to_arrow().read_all()["t"], times[:3])
    assert_same_times(arrow_tables.to_rows("t", copy.to_arrow().read_all()["t"]), times[:3])
    copy.to_zarr(tmp_path / "x.zarr")
    assert_same_times(zarr.open_group(tmp_path / "x.zarr", mode="r")["data/t"][:], times[:3])
    copy.to_parquet(tmp_path / "x.parquet")
    np.testing.assert_array_equal(pq.read_table(tmp_path / "x.parquet")["t"], times[:3])
    batch = SliceLoader(SliceDataset(copy, 3, next=["t"]), 1).sample()
    assert (batch["t"].tolist(), batch["next"]["t"][0, -1]) == ([counts[:3].tolist()], 7)
    assert (copy.stats(), copy.verify(), "total_reward" in copy.episodes()) == ({}, [], False)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([NOON], np.array([NOON], "M8[us]")),
        ([timedelta(seconds=1.5)], np.array([1_500_000], "m8[us]")),
        ([pd.Timestamp(3, unit="ns"), pd.NaT], np.array([3, "NaT"], "M8[ns]")),
        ([np.datetime64(1, "s"), np.datetime64(1, "ms")], np.array([1000, 1], "M8[ms]")),
        (np.array(["2031-03"], "M8[M]"), np.array(["2031-03-01"], "M8[s]")),
        (np.array([[1, 2]], ">m8[h]"), np.array([[3600, 7200]], "m8[s]")),
        (pd.Series([NOON], dtype="M8[us]"), np.array([NOON], "M8[us]")),
        (pl.Series([NOON, None]), np.array([NOON, "NaT"], "M8[us]")),
        (pa.array([NOON]), np.array([NOON], "M8[us]")),
    ],
)
def test_times_are_taken_in_any_form(store, given, expected):
    assert_same_times(store[store.append({"t": given})]["t"], expected)


def test_a_writer_takes_the_clock(store):
    with store.writer() as writer:
        writer.add({"t": NOON}, done=False)
        writer.add({"t": np.datetime64("2032-01-01")}, done=True)
    assert store[0]["t"].tolist() == [NOON, datetime(2032, 1, 1)]


def test_a_trusted_store_keeps_pythons_own_times_as_objects(path):
    store = trajstore.open(path, "x", trusted=True)
    store.append({"own": [NOON], "numpy": pd.Series([NOON])})
    assert (store[0]["own"], store.schema["numpy"].kind) == ([NOON], "tensor")


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (None, [NOON.replace(tzinfo=UTC)], "time zone"),
        (None, pd.Series([NOON]).dt.tz_localize("Asia/Tokyo"), "time zone"),
        (None, pa.array([NOON], pa.timestamp("us", "UTC")), "time zone"),
        (None, pl.Series([NOON]).dt.replace_time_zone("UTC"), "time zone"),
        (None, np.array([1], "M8[ps]"), "cannot be stored"),
        (None, np.array([1], "m8[Y]"), "cannot be stored"),
        (np.array([1], "M8[s]"), np.array([1500], "M8[ms]"), "would change"),
        (np.array([1], "M8[ns]"), np.array(["2500"], "M8[s]"), "would change|reach"),
        (np.array([1], "M8[s]"), np.array([1], "m8[s]"), "was given"),
        (np.array([1], "M8[s]"), [1], "was given"),
        ([1], np.array([1], "m8[s]"), "was given"),
    ],
)
def test_a_time_is_never_changed(store, first, second, message):
    if first is not None:
        store.append({"t": first})
    with pytest.raises(trajstore.SchemaError, match=f"'t'.*({message})"):
        store.append({"t": second})


def test_only_a_store_with_times_lists_that_feature(tmp_path):
    for name, column in (("plain", np.arange(2)), ("times", np.arange(2).astype("M8[s]"))):
        store = trajstore.open(tmp_path / name, "x")
        store.append({"x": column})
        store.map(lambda episode: pd.DataFrame(episode.read()), tmp_path / f"{name} mapped")
        for folder in (name, f"{name} mapped"):
            last = max((tmp_path / folder / "log").glob("*.arrow")).read_bytes()
            assert (b'"features":["time"]' in last) == (name == "times")
            validate(tmp_path / folder)
