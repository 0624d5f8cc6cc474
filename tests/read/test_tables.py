import numpy as np
import pandas as pd
import pytest
import torch

from tests.episodes import code, filled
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
