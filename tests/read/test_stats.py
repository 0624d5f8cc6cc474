import json
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.episodes import filled
from trajstore._read import selection, stats
from trajstore.torch import Normalize, SliceDataset, SliceLoader


def test_a_large_mean_costs_no_digits(store):
    store.extend({"x": np.float32([value])} for value in (10000, 10001, 10002))
    found = store.stats()["x"]
    assert (found["mean"], round(found["std"], 4), found["rank_error"]) == (10001, 0.8165, 0)


@pytest.mark.parametrize("block_bytes", [300, 1 << 20])
def test_a_views_elements_have_numpys_statistics(store, monkeypatch, block_bytes):
    monkeypatch.setattr(selection, "BLOCK_BYTES", block_bytes)
    values = np.random.default_rng(0).normal(5, 2, (4, 50, 2, 3)).astype(np.float32)
    values[:, ::7, 0, 1] = values[1, :, 1, 1] = np.nan
    store.extend(trajstore.Episode({"a": {"b": x}}, {"a/b": x[0] + 99}) for x in values)
    found = store.filter(ids=[1, 3]).stats(quantiles=[0, 0.01, 0.5, 0.999])["a/b"]
    rows = values[[1, 3]].reshape(100, 2, 3).astype(np.float64)
    expected = {name: getattr(np, f"nan{name}")(rows, 0) for name in ("mean", "std", "min", "max")}
    fractions = {"q00": 0, "q01": 0.01, "q50": 0.5, "q99.9": 0.999}
    expected |= {name: np.nanquantile(rows, q, 0) for name, q in fractions.items()}
    for name, wanted in (expected | {"nans": np.isnan(rows).sum(0)}).items():
        np.testing.assert_allclose(found[name], wanted, 1e-12)
        assert (found[name].shape, found[name].dtype) == (wanted.shape, wanted.dtype)


@given(st.integers(1, 700), st.sampled_from([np.sort, np.flip, np.array]), st.integers(0, 9))
def test_quantiles_keep_to_their_stated_bound(block, order, seed):
    sketch, count = stats.Sketch(1 << 20), 20_000
    values = order(np.random.default_rng(seed).permutation(count))
    for start in range(0, count, block):
        sketch.add(values[None, start : start + block])
    fractions = np.linspace(0, 1, 41)
    found = sketch.quantiles(fractions, np.array([count]))[:, 0]
    assert np.abs(found - fractions * (count - 1)).max() <= sketch.error < count / 80


def test_memory_does_not_grow_with_the_steps(store, monkeypatch):
    monkeypatch.setattr(selection, "BLOCK_BYTES", 1 << 20)
    store.extend([{"x": np.arange(100_000.0)}] * 100)
    tracemalloc.start()
    found = store.stats()["x"]
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 80e6 / 4
    assert abs(found["q99"] - 99_000) <= 100_000 * found["rank_error"] + 1 < 20


def test_images_count_only_when_named_and_by_channel(store):
    last = np.broadcast_to(np.uint8([1, 2, 3]), (5, 8, 8, 3))
    store.append(
        {
            "last": last,
            "first": last.transpose(0, 3, 1, 2),
            "grey": last[..., 1],
            "t": ["a"] * 5,
            "done": np.arange(5) == 4,
        }
    )
    assert {name: x["mean"] for name, x in store.stats().items()} == {"done": 0.2}
    means = [x["mean"].tolist() for x in store.stats(["last", "first", "grey"]).values()]
    assert means == [[1, 2, 3], [[[1]], [[2]], [[3]]], 2]
    with pytest.raises(ValueError, match="'t' holds text"):
        store.stats("t")


def test_odd_values_give_what_they_should(store):
    with pytest.raises(ValueError, match="no steps"):
        store.stats()
    store.append(
        {"x": [[np.nan, np.inf, 0.1]] * 2 + [[np.nan, 1, 0.1]], "h": torch.ones(3).bfloat16()}
    )
    found = store.stats()
    np.testing.assert_equal(found["x"]["mean"], [np.nan, np.inf, 0.1])
    np.testing.assert_equal(found["x"]["std"], [np.nan, np.nan, 0])
    assert found["h"]["max"] == 1
    with pytest.raises(ValueError, match="0 to 1"):
        store.stats(quantiles=[99])


def test_infinities_and_rare_values_keep_their_rank(store):
    rare = np.full(200_000, np.nan)
    rare[[5, 70_000, 150_000]] = [3, 1, 2]
    store.extend({"rare": x, "masked": np.where(x == x, -np.inf, 0)} for x in np.split(rare, 4))
    found = store.stats(quantiles=[0.5])["rare"]
    assert (found["q50"], found["rank_error"]) == (2, 0)
    store.append({"rare": [0.0] * 3, "masked": [-np.inf, 1, np.inf]})
    found = store.filter(ids=[4]).stats()["masked"]
    assert [found[key] for key in ("q01", "q50", "q99")] == [-np.inf, 1, np.inf]


@pytest.mark.parametrize("method", ["standard", "range", "quantile"])
def test_normalising_is_finite_and_can_be_undone(store, method):
    rows = np.stack([np.arange(101.0), np.full(101, 0.1), np.arange(101) == 50], 1).astype(
        np.float32
    )
    frames = np.arange(100, dtype=np.uint8).reshape(100, 1, 1, 1) * np.ones((4, 4, 3), np.uint8)
    store.append(
        {"o": {"x": rows[:-1]}, "frame": frames, "choice": np.arange(100)}, {"o/x": rows[-1]}
    )
    saved = json.dumps(store.stats(list(store.schema)), default=lambda x: x.tolist())
    normalize = Normalize(json.loads(saved), method)
    dataset = SliceDataset(store, 1, next="o", transform=normalize)
    [batch] = SliceLoader(dataset, 100, order="sequential")
    x = batch["o"]["x"][:, 0]
    assert x.isfinite().all()
    assert not x[:, 1].any()
    spread = {"standard": x[:, 0].std(correction=0), "range": x[99, 0], "quantile": x[98, 0]}
    assert spread[method] == pytest.approx(1, abs=1e-3)
    assert torch.equal(batch["next"]["o"]["x"][:-1, 0], x[1:])
    assert torch.allclose(batch["frame"][:, 0, 0, 0, 0], x[:, 0])
    assert torch.equal(batch["choice"][:, 0], torch.arange(100))
    assert torch.equal(normalize.inverse("choice", batch["choice"]), batch["choice"])
    assert np.allclose(normalize.inverse("o/x", x), rows[:-1], atol=1e-5)


def test_a_notebook_shows_users_text_as_text(store):
    text = "<script>alert(1)<&>"
    store.append({text: [1]}, attrs={text: text * 100})
    for shown in (store, store.select(text), store[0], trajstore.Episode({text: [1]})):
        html = shown._repr_html_()
        assert "<script" not in html
        assert "&lt;script&gt;" in html
        assert len(html) < 1000


def test_duckdb_and_polars_query_the_steps(path):
    import duckdb
    import polars

    store = filled(path, [3, 5])
    query = 'select episode, max("obs/state[1]"), count(note) from steps group by 1 order by 1'
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.register("steps", store.to_arrow())
        assert connection.sql(query).fetchall() == [(0, 2.25, 3), (1, 100_004.25, 5)]
    frame = polars.DataFrame(store.to_arrow())
    assert frame.filter(step=4)["note"].to_list() == ["é100004"]


def test_a_measurement_is_not_taken_for_a_counter_by_its_first_word(store):
    measurements = ["step_height", "time_to_contact", "return_air_temp"]
    others = ["nextReward", "isFirst", "frame_index", "time_ms", "return_to_go", "r"]
    store.append({name: np.arange(3.0) for name in measurements + others})
    assert [name for name, found in store.stats().items() if found["normalize"]] == measurements
