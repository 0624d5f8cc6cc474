"""Values from pandas, polars and Arrow."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import trajstore
from tests.episodes import assert_same

LARGE = 2**61 + 3
VECTORS = np.arange(8, dtype=np.float32).reshape(4, 2)
WITH_A_GAP = {
    "pandas": pd.Series([LARGE, None], dtype="Int64"),
    "unsigned": pd.array([LARGE, None], dtype="UInt64"),
    "pandas on Arrow": pd.Series([LARGE, None], dtype="int64[pyarrow]"),
    "arrow": pa.array([LARGE, None]),
    "chunked": pa.chunked_array([[LARGE], [None]], pa.int64()),
    "dictionary": pa.array([LARGE, None]).dictionary_encode(),
    "polars": pl.Series([LARGE, None]),
}
BESIDE_OTHERS = {
    "categories": pd.Series(pd.Categorical.from_codes([0, -1], [LARGE])),
    "half": [LARGE, np.half(1)],
    "frame": pd.DataFrame({"a": [LARGE], "b": [0.5]}),
    "polars frame": pl.DataFrame({"a": [LARGE], "b": [0.5]}),
    "arrow table": pa.table({"a": [LARGE], "b": [0.5]}),
    "struct": pl.Series([{"a": LARGE, "b": 0.5}]),
    "arrow lists": pa.array([[LARGE, None], [1, 2]]),
    "ragged arrow lists": pa.array([[LARGE, None], [1]]),
    "polars lists": pl.Series([[LARGE, None], [1, 2]]),
    "series in a list": [pd.Series([LARGE, None], dtype="Int64")],
    "rows": [[LARGE], [0.5]],
    "scalars": [np.int64(2**63 - 1), 0.5],
}


@pytest.mark.parametrize("name", WITH_A_GAP | BESIDE_OTHERS)
def test_an_integer_that_a_float_would_round_is_refused(store, name):
    with pytest.raises(trajstore.SchemaError, match=r"'id'.*would change"):
        store.append({"id": (WITH_A_GAP | BESIDE_OTHERS)[name]})
    assert not store.refresh().schema


@pytest.mark.parametrize("name", WITH_A_GAP)
def test_json_and_attributes_keep_integers_beside_gaps(path, name):
    store = trajstore.open(path, "x", encodings={"id": "json"})
    store.append({"id": WITH_A_GAP[name]}, attrs={"ids": WITH_A_GAP[name]})
    assert store[0]["id"] == store[0].attrs["ids"] == [LARGE, None]


def test_an_attribute_is_not_rounded_beside_a_float(store):
    store.extend(trajstore.Episode({"x": [1]}, attrs={"n": n}) for n in (LARGE, 0.5, None))
    assert int(store.episodes().n[0]) == LARGE


def test_gaps_become_nan_where_no_value_changes(store):
    store.append({"n": pd.Series([2**60, None], dtype="Int64"), "x": pa.array([1e300, None])})
    assert_same(store[0]["n"], np.array([2.0**60, np.nan]))
    assert store[0]["x"][0] == 1e300


@pytest.mark.parametrize("wrap", [pd.Series, pa.array, pl.Series])
def test_equal_vectors_are_a_tensor_and_others_lists(store, wrap):
    store.append({"equal": wrap(list(VECTORS)), "ragged": wrap([*VECTORS[:3], VECTORS[0, :1]])})
    assert_same(store[0]["equal"], VECTORS)
    assert str(store.schema["ragged"]) == "float32[*]"


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_is_an_episode_wherever_columns_go(store, make):
    table = make({"arm/angle": list(VECTORS), "grip": [1, 0, 0, LARGE], "goal": list("abcd")})
    store.append(table)
    store.extend([table, trajstore.Episode(table, attrs={"a": 1})])
    with store.writer() as writer:
        writer.extend(table, done=[False, False, False, True])
    assert len(store) == 4
    for episode in store:
        assert_same(episode["arm"]["angle"], VECTORS)
        assert (episode["grip"].tolist(), episode["goal"]) == ([1, 0, 0, LARGE], list("abcd"))


def test_a_dataframe_is_taken_by_position_and_not_by_its_index(store):
    store.append(pd.DataFrame({"x": [5, 6, 7], "y": list("abc")}, index=[2, 0, 2]))
    assert_same(store[0].read(), {"x": np.array([5, 6, 7]), "y": list("abc")})


@pytest.mark.parametrize(
    ("names", "message"), [(["a", "a"], "'a' is given twice"), ([0, 1], "key 0 .*not a str")]
)
def test_a_dataframe_needs_a_name_for_each_column(store, names, message):
    with pytest.raises(trajstore.SchemaError, match=message):
        store.append(pd.DataFrame([[1, 2]], columns=names))


@pytest.mark.parametrize(("kind", "value", "other"), [("text", "é", b"e"), ("bytes", b"\0", "0")])
def test_text_and_bytes_can_be_declared(path, kind, value, other):
    store = trajstore.open(path, "x", encodings={"x": kind})
    with pytest.raises(trajstore.SchemaError, match=f"'x' holds {kind}"):
        store.append({"x": [value, other]})
    store.append({"x": [value]})
    assert (store.schema["x"].kind, store[0]["x"]) == (kind, [value])


@pytest.mark.parametrize(("value", "dtype"), [(1, "Int64"), (True, "boolean"), ("a", None)])
def test_a_later_gap_is_called_a_gap_and_json_keeps_it(store, tmp_path, value, dtype):
    gappy = pd.DataFrame({"x": pd.Series([value, None], dtype=dtype)})
    store.append(gappy[:1])
    with pytest.raises(trajstore.SchemaError, match=r"'x'.*gaps.*optional"):
        store.append(gappy)
    other = trajstore.open(tmp_path / "other", "x", encodings={"x": "json"})
    assert other[other.append(gappy)]["x"] == [value, None]
