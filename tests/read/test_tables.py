import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import trajstore
from tests.episodes import code, filled
from tests.optional import needs
from trajstore._read import selection, step_table


def test_episodes_has_a_row_an_episode(path):
    table = filled(path, [3, 9]).episodes()
    rewards = [float((code(tag, range(n)) % 7).sum()) for tag, n in enumerate([3, 9])]
    expected = {"length": [3, 9], "complete": [True] * 2, "start": [0, 0]}
    expected |= {"total_reward": rewards, "tag": [0, 1]}
    assert (table.to_dict("list"), table.index.name) == (expected, "episode")


def test_total_reward_is_summed_in_float64(store):
    store.append({"reward": np.array([2**24, 1, 1], np.float32)})
    assert store.episodes().total_reward[0] == 2**24 + 2


def test_attributes_keep_their_values_beside_gaps_and_name_clashes(store):
    store.append({"x": [1]}, attrs={"seed": 2**64 - 1, "length": "long", "ok": np.True_})
    store.append({"x": [1]}, attrs={"goal": np.arange(2), "config": {"a": None}})
    table = store.episodes()
    assert (table.seed[0], table["attrs.length"][0], table.length[0]) == (2**64 - 1, "long", 1)
    assert (table.goal[1], table.config[1], table.seed[1]) == ([0, 1], {"a": None}, pd.NA)
    assert list(store.filter(lambda episodes: episodes.ok).episode_ids) == [0]


def test_steps_spread_short_vectors(path):
    table = filled(path, [2, 3]).drop("obs/image").to_pandas()
    assert list(table) == [*(f"obs/state[{i}]" for i in range(3)), "action", "reward", "note"]
    assert list(table.index) == [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]
    assert table.loc[(1, 2), "obs/state[1]"] == 100_002.25
    assert table.reward.dtype == np.float32


@pytest.mark.parametrize(
    ("dtype", "shape", "is_image"),
    [
        ("uint8", (4, 4), True),
        ("uint16", (40, 40), True),
        ("float32", (3, 24, 24), True),
        ("float32", (33, 6), False),
        ("int64", (19, 19), False),
        ("uint8", (2000,), False),
    ],
)
def test_tables_and_statistics_agree_on_what_an_image_is(store, dtype, shape, is_image):
    store.append({"x": np.full((2, *shape), 7, dtype), "reward": [0.0, 1.0]})
    for names in (store.to_pandas(), store.to_arrow().schema.names, store.stats()):
        assert ("x" not in names) == is_image
    for named in (store.to_pandas(["x"]), store.select("x").to_pandas()):
        np.testing.assert_array_equal(named["x"][0, 1], np.full(shape, 7))


def test_arrow_streams_the_same_table_in_bounded_batches(path, monkeypatch):
    monkeypatch.setattr(selection, "BLOCK_BYTES", 2000)
    view = filled(path, [40, 1, 30]).filter(ids=[0, 2]).drop("obs/image")
    reader = view.to_arrow()
    assert max(batch.num_rows for batch in view.to_arrow()) < 20
    pd.testing.assert_frame_equal(
        reader.read_pandas().set_index(["episode", "step"]), view.to_pandas()
    )


def test_every_kind_of_column_has_a_table_form(store):
    store.append(
        {
            "step": [5, 6],
            "half": torch.tensor([0.5, 3], dtype=torch.bfloat16),
            "z": [1j, 2],
            "long": np.ones((2, 200), "f2"),
            "points": [[[1, 2]], []],
            "info": [{"a": 1}, None],
            "blob": [b"\0", b""],
        }
    )
    first = store.to_arrow().read_all().to_pylist()[0]
    assert first == {
        "episode": 0,
        "_step": 0,
        "step": 5,
        "half": 0.5,
        "z": {"real": 0, "imag": 1},
        "long": [1] * 200,
        "points": [[1, 2]],
        "info": '{"a":1}',
        "blob": b"\0",
    }
    row = store.to_pandas().iloc[0]
    assert (row.half, row.z, row["info"], row.points.tolist()) == (0.5, 1j, {"a": 1}, [[1, 2]])


def test_a_table_too_large_for_memory_points_to_arrow(path, monkeypatch, ranges_read):
    store = filled(path, [1000])
    monkeypatch.setattr(step_table, "memory_limit", lambda: 300_000)
    with pytest.raises(MemoryError, match=r"to_arrow\(\)"):
        store.to_pandas("obs/image")
    assert not ranges_read
    assert len(store.to_pandas("reward")) == 1000


@needs("duckdb", "polars")
def test_duckdb_and_polars_query_a_store_again_and_again(store):
    import duckdb
    import polars

    store.append({"reward": [1.0, 2.0], "task": ["a", "b"]})
    view = store.select("reward")
    for total, steps in [(3, 2), (7, 3)]:
        assert duckdb.sql("SELECT sum(reward) FROM store").fetchall() == [(total,)]
        joined = duckdb.sql("SELECT count(*) FROM store a JOIN store b USING (episode, step)")
        assert joined.fetchall() == joined.fetchall() == [(steps,)]
        assert polars.DataFrame(store)["reward"].sum() == total
        assert duckdb.sql("SELECT * FROM view").fetchall() == [(0, 0, 1), (0, 1, 2)]
        assert polars.DataFrame(view).columns == pa.table(view).column_names
        store.append({"reward": [4.0], "task": ["c"]})
    assert polars.DataFrame(store.filter(ids=[])).shape == (0, 4)


@needs("duckdb")
def test_duckdb_reads_half_floats(tmp_path):
    import duckdb

    store, half = trajstore.open(tmp_path / "a", "x", optional="gaps"), np.full(200, 0.5, "f2")
    store.append(
        {"one": half[:2], "wide": [half, half], "gaps": [None, half], "list": [half[:1], half[:2]]}
    )
    query = "SELECT one, wide[1], gaps[1], list FROM store"
    assert duckdb.sql(query).fetchall() == [(0.5, 0.5, None, [0.5]), (0.5, 0.5, 0.5, [0.5, 0.5])]


def test_the_table_of_steps_repeats_attributes(store, tmp_path, caplog):
    first = {"seed": 2**64 - 1, "x": 0.5, "step": "a", "goal": [1], "ok": True}
    store.append({"x": [1]}, attrs={"left": "out"})
    store.append({"x": [2, 3]}, attrs=first)
    store.append({"x": [4]}, attrs={"step": "b", "goal": "far", "ok": False, "other": 1})
    view = store.filter(ids=[1, 2])
    expected = {
        "seed": [2**64 - 1] * 2 + [None],
        "attrs.x": [0.5, 0.5, None],
        "attrs.step": ["a", "a", "b"],
        "goal": ["[1]", "[1]", '"far"'],
        "ok": [True, True, False],
    }
    table = view.to_arrow(attrs=first).read_all()
    assert table.to_pydict() == {"episode": [1, 1, 2], "step": [0, 1, 0], "x": [2, 3, 4]} | expected
    view.to_parquet(tmp_path / "steps.parquet", attrs=first)
    assert pyarrow.parquet.read_table(tmp_path / "steps.parquet").equals(table)
    assert "which episodes() gives: 'other'." in caplog.text

    frame = view.to_pandas(attrs=first)
    assert list(frame) == ["x", *expected]
    assert (frame.seed[1, 1], frame.goal.tolist()) == (2**64 - 1, [[1], [1], "far"])
    assert frame.seed.isna().tolist() == frame["attrs.x"].isna().tolist() == [False, False, True]
    nothing = store.filter(ids=[])
    assert list(nothing.to_pandas(attrs="ok")) == nothing.to_arrow(attrs="ok").schema.names[2:]
    with pytest.raises(ValueError, match="no episode has the attributes 'left'.*'seed'"):
        view.to_pandas(attrs="left")
    with pytest.raises(TypeError, match="attrs must list keys"):
        view.to_arrow(attrs=True)
