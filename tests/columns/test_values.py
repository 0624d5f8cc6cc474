import fractions
import os

import ml_dtypes
import numcodecs
import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import assert_same, segment_files
from trajstore._columns.schema import DTYPES

NUMPY_DTYPES = sorted(DTYPES - {"bfloat16"})


def random_bits(dtype, shape):
    """Any bit pattern at all: NaN payloads, subnormals, negative zero."""
    bits = np.random.default_rng(0).integers(
        2 if dtype == "bool" else 256, size=1 << 16, dtype="u1"
    )
    return bits.view(dtype)[: np.prod(shape, dtype=int)].reshape(shape)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_every_dtype_comes_back_bit_for_bit_from_any_layout(store, dtype):
    rows = random_bits(dtype, (6, 4, 3))
    swapped = rows.byteswap().view(rows.dtype.newbyteorder())
    forms = [rows, np.asfortranarray(rows), rows.repeat(2, 0)[::2], swapped, torch.tensor(rows)]
    store.extend([trajstore.Episode({"x": form}, {"x": form[0]}) for form in [*forms, list(rows)]])
    for stored in store:
        assert_same(stored["x"], rows)
        assert_same(stored.final["x"], rows[0])


def test_bfloat16_comes_back_as_a_tensor(store):
    values = torch.tensor([[1.5, -3e30], [0, 2**-100]], dtype=torch.bfloat16, requires_grad=True)
    as_float = values.detach().float().numpy()
    for form in (values, list(values), as_float, as_float.astype(ml_dtypes.bfloat16)):
        stored = store[store.append({"x": form}, {"x": form[1]})]
        assert_same(stored["x"], values.detach())
        assert_same(stored.final["x"], values.detach()[1])
    with pytest.raises(trajstore.SchemaError, match="bfloat16, which would change"):
        store.append({"x": np.full((1, 2), 1.001, "f4")}, {"x": values[0]})


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 64, 64), "u1"), ((64, 64, 4), "u1"), ((84, 84), "u1"), ((48, 64), "u2"), ((0, 3), "f4")],
)
def test_a_shape_never_chooses_a_lossy_codec(store, shape, dtype):
    rows = random_bits(dtype, (3, *shape))
    assert_same(store[store.append({"x": rows}, {"x": rows[0]})]["x"], rows)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["", "naïve 🤖", "a\0"], "text"),
        ([b"", b"\0\xff\0"], "bytes"),
        ([np.zeros((0, 3), "f4"), np.ones((2, 3), "f4")], "list"),
        ([None, 1, 2.5, "a", [True], {"k": {"_x": []}}], "json"),
        ([2**70, 1], "json"),
        ([2**60 + 1, 0.5], "json"),
        ([["a"], ["b", "c"]], "json"),
    ],
)
def test_values_that_are_not_tensors(store, values, kind):
    stored = store[store.append({"x": values}, {"x": values[-1]})]
    assert store.schema["x"].kind == kind
    assert_same(stored["x"], values)
    assert_same(stored.final["x"], values[-1])


def test_a_kind_can_be_declared_where_the_first_episode_would_mislead(path):
    store = trajstore.open(path, "x", encodings={"tokens": "list", "info": "json"})
    store.append({"tokens": [[1], [2]], "info": [1, 2]}, {"info": {"lives": 0}})
    trajstore.open(path, "a").append({"tokens": [[], [3, 4]], "info": [{}, "a"]}, {"info": {}})
    assert [list(row) for row in store.refresh()[1]["tokens"]] == [[], [3, 4]]
    assert store[0].final == {"info": {"lives": 0}}


class Trap:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_objects_are_unpickled_only_when_trusted(path, tmp_path):
    values = [fractions.Fraction(1, 3), (1, {2: 3})]
    store = trajstore.open(path, "x", trusted=True)
    store.append({"x": values, "trap": [Trap(tmp_path / "ran")] * 2, "n": [1, 2]})
    assert store[0]["x"] == values
    wary = trajstore.open(path)
    for read in (lambda: wary[0]["trap"], wary.to_pandas, wary[0].read):
        with pytest.raises(PermissionError, match="trusted=True"):
            read()
    assert (list(wary[0]["n"]), wary.verify()) == ([1, 2], [])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "codec",
    [
        None,
        *(getattr(numcodecs, name)() for name in ("Blosc", "LZ4", "Zstd", "GZip", "BZ2", "LZMA")),
    ],
    ids=str,
)
def test_a_codec_is_kept_with_the_store_and_mixes_with_others(path, codec):
    rows = np.arange(30_000).reshape(-1, 3)
    trajstore.open(path, "x").append({"a": {"x": rows}})
    trajstore.open(path, "a", encodings={"a": codec}).append({"a": {"x": rows}})
    trajstore.open(path, "a").append({"a": {"x": rows}})
    sizes = [file.stat().st_size for file in segment_files(path)]
    assert sizes[1] == sizes[2]
    assert (sizes[2] > rows.nbytes) == (codec is None)
    assert_same(trajstore.open(path).to_pandas().to_numpy(), np.tile(rows, (3, 1)))


@pytest.mark.parametrize("codec", [numcodecs.CRC32(), numcodecs.Delta("i8")], ids=str)
def test_an_unusual_codec_fails_its_column_alone_unless_trusted(path, codec):
    store = trajstore.open(path, "x", encodings={"x": codec})
    store.append({"x": [1, 5, 9], "y": [1, 2, 3]})
    assert list(store[0]["x"]) == list(trajstore.open(path, trusted=True)[0]["x"]) == [1, 5, 9]
    wary = trajstore.open(path, "a")
    for use in (lambda: wary[0]["x"], wary.verify, lambda: wary.append({"x": [1], "y": [1]})):
        with pytest.raises(PermissionError, match=f"'x'.*{codec.codec_id}.*trusted=True"):
            use()
    assert list(wary[0]["y"]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("encodings", "message"),
    [
        ({"typo": None}, "'typo'.*'x'"),
        ({"typo": "json"}, "'typo'.*not a column"),
        ({"x": numcodecs.Quantize(3, "f8")}, "'x' holds int64, but its codec is for float64"),
        ({"x": numcodecs.VLenUTF8()}, "codec of column 'x' failed"),
    ],
)
def test_an_encoding_that_does_not_fit_is_refused(path, encodings, message):
    store = trajstore.open(path, "x", encodings=encodings)
    with pytest.raises(trajstore.SchemaError, match=message):
        store.append({"x": [1, 2]})
    assert len(store) == 0


def test_a_codec_that_is_not_meant_to_lose_never_does(path):
    steps = {"x": np.array([1e8, 1, np.nan, 3], "f4"), "n": np.array([5, 0, 2, 3])}
    store = trajstore.open(path, "x", encodings={"x": numcodecs.Delta("f4")})
    assert_same(store[store.append(steps)].read(), steps)


def test_noise_is_not_compressed(store, path):
    noise = random_bits("u1", (64, 1024))
    store.append({"x": noise})
    data = segment_files(path)[0].read_bytes()
    assert noise[0].tobytes() in data
    assert b"zstd" not in data


def test_real_atari_frames_shrink_45_times(store, path):
    from benchmarks.data import GAMES, atari_env, play

    episodes = [one for game in GAMES for one in play(atari_env(game), 800)]
    store.extend(episodes)
    raw = sum(rows.nbytes for one in episodes for rows in one.values())
    assert raw / sum(file.stat().st_size for file in path.rglob("*.*")) > 45


def test_only_a_column_is_advised_to_trust_objects(store):
    with pytest.raises(trajstore.SchemaError, match=r"JSON cannot hold.*trusted=True"):
        store.append({"x": [object()]})
    with pytest.raises(trajstore.SchemaError, match=r"JSON cannot hold$"):
        store.append({"x": [1]}, attrs={"a": object()})
