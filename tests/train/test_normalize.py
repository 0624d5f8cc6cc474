import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import assert_same
from trajstore.torch import EpisodeDataset, Normalize

METHODS = ["standard", "range", "quantile"]


@pytest.mark.parametrize(
    ("noise", "rest", "moved"), [(1e-7, 0, 0.04), (1e-3, 2, -1), (1e-4, 0, 255)]
)
def test_a_joint_at_rest_is_not_scaled_by_its_noise(store, noise, rest, moved):
    joints = np.random.default_rng(3).normal([rest, 0], [noise, 1], (3000, 2))
    joints[100:112, 0] = moved
    store.append({"joints": joints})
    normalize = Normalize(store.stats(), "quantile")
    result = normalize({"joints": joints})["joints"]
    assert np.abs(result[100:112, 0]) == pytest.approx(1)
    assert np.abs(result[112:, 0]).max() < 0.01
    assert np.quantile(result[:, 1], [0.01, 0.99]) == pytest.approx([-1, 1], abs=0.01)
    assert normalize.inverse("joints", result) == pytest.approx(joints)


def test_small_units_heavy_tails_and_wild_values_keep_their_quantiles(store):
    generator = np.random.default_rng(4)
    rows = generator.normal(0, [1e-9, 1, 0.1, 0], (3000, 4))
    rows[:, 1] = np.exp(2 * rows[:, 1])
    rows[7, 2:] = 1e6
    store.append({"rows": rows})
    stats = store.stats()["rows"]
    centre, scale = (stats["q01"] + stats["q99"]) / 2, (stats["q99"] - stats["q01"]) / 2
    expected = (rows - centre) / np.where(scale, scale, 1)
    for known in (stats, {key: stats[key] for key in ("q01", "q99")}):
        assert_same(Normalize({"rows": known}, "quantile")({"rows": rows})["rows"], expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int32", "bool"])
def test_arrays_are_normalised_as_tensors_are(store, method, dtype):
    frames = np.random.default_rng(5).integers(9, size=(20, 2, 2, 3)).astype(dtype)
    store.append({"frame": frames})
    normalize = pickle.loads(pickle.dumps(Normalize(store.stats("frame"), method)))
    tensor = normalize({"frame": torch.from_numpy(frames)})["frame"]
    array = normalize({"next": {"frame": frames}})["next"]["frame"]
    assert type(array) is np.ndarray
    assert_same(array, tensor.numpy())
    assert_same(normalize.inverse("frame", array), normalize.inverse("frame", tensor).numpy())


def test_what_is_no_array_is_refused_by_column():
    with pytest.raises(trajstore.Error, match="'arm' must be a tensor or an array, not a list"):
        Normalize({"arm": {"mean": 0, "std": 1}})({"arm": [1.0]})


def test_it_takes_an_episode_and_refuses_other_shapes(store):
    store.append({"joints": np.float32([[0, 0, 0], [2, 4, 6]])})
    normalize = Normalize(store.stats())
    assert normalize(store[0])["joints"].tolist() == [[-1] * 3, [1] * 3]
    for width in (1, 5):
        with pytest.raises(trajstore.Error, match=r"'joints'.*\(3,\)"):
            normalize({"joints": np.zeros((4, width))})


@pytest.mark.parametrize("method", METHODS)
def test_it_is_saved_as_json_and_loaded_in_either_framework(store, tmp_path, method):
    rows = np.random.default_rng(6).normal(3, [1e-3, 7, 0], (50, 3))
    store.append({"arm": {"joints": rows}, "reward": rows[:, 1]})
    normalize, file = Normalize(store.stats(), method), tmp_path / "normalize.json"
    normalize.save(file)
    expected = normalize(store[0])
    saved = json.loads(file.read_text())["normalize"]["arm/joints"]
    assert_same((rows - saved["centre"]) / saved["scale"], expected["arm"]["joints"])
    assert_same(trajstore.numpy.Normalize.load(file)(store[0]), expected)
    tensor = Normalize.load(str(file))({"reward": torch.from_numpy(rows[:, 1])})["reward"]
    assert_same(tensor.numpy(), expected["reward"])


@pytest.mark.parametrize(
    "text", ["", "[]", '{"x": {"mean": 0}}', '{"normalize": {"x": {"centre": 0, "scale": 0}}}']
)
def test_another_file_is_refused_by_name(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(trajstore.Error, match="other.json is not what Normalize.save writes"):
        Normalize.load(tmp_path / "other.json")


def test_the_numpy_one_points_tensors_to_the_other():
    with pytest.raises(trajstore.Error, match="'x' .* use trajstore.torch.Normalize"):
        trajstore.numpy.Normalize({"x": {"mean": 0, "std": 1}})({"x": torch.ones(2)})


def test_grey_frames_are_normalised_in_a_packed_batch_too(store):
    store.append({"frame": np.arange(4, dtype=np.uint8).repeat(36).reshape(4, 6, 6)})
    normalize = Normalize(store.stats("frame"), "range")
    padded, packed = (
        EpisodeDataset(store, packed=packed, transform=normalize).read([0])["frame"]
        for packed in (False, True)
    )
    assert_same(packed, padded[0])
    assert (packed.min(), packed.max()) == (-1, 1)


JAX = """
import jax, jax.numpy as jnp, numpy as np
from trajstore.numpy import Normalize

normalize = Normalize({"x": {"mean": [1, 2], "std": [2, 4]}})
for dtype in (jnp.float32, jnp.bfloat16):
    for function in (normalize, jax.jit(normalize)):
        result = function({"x": jnp.array([[3, 10]], dtype)})["x"]
        assert isinstance(result, jax.Array) and result.dtype == np.float32
        assert result.tolist() == [[1, 2]]
assert jax.jit(lambda x: normalize.inverse("x", x))(result).tolist() == [[3, 10]]
"""


def test_jax_arrays_stay_jax_arrays_under_jit_too():
    """In a process of its own, since one that has used JAX may not fork."""
    assert subprocess.run([sys.executable, "-c", JAX]).returncode == 0
