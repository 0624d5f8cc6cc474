import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import assert_same
from tests.optional import needs
from trajstore.torch import EpisodeDataset, Normalize, SliceDataset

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
    store.append({"arm": {"joints": rows}, "speed": rows[:, 1]})
    normalize, file = Normalize(store.stats(), method), tmp_path / "normalize.json"
    normalize.save(file)
    expected = normalize(store[0])
    saved = json.loads(file.read_text())["normalize"]["arm/joints"]
    assert_same((rows - saved["centre"]) / saved["scale"], expected["arm"]["joints"])
    assert_same(trajstore.numpy.Normalize.load(file)(store[0]), expected)
    tensor = Normalize.load(str(file))({"speed": torch.from_numpy(rows[:, 1])})["speed"]
    assert_same(tensor.numpy(), expected["speed"])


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


@pytest.mark.parametrize(
    ("dtype", "shape", "is_normalised"),
    [
        ("uint8", (6, 6), True),
        ("uint8", (6, 6, 3), True),
        ("uint8", (3, 6, 6), True),
        ("uint16", (40, 40), True),
        ("float32", (), True),
        ("uint8", (), False),
        ("uint8", (6,), False),
        ("int64", (2, 2), False),
    ],
)
def test_a_step_gets_what_a_batch_gets(store, tmp_path, dtype, shape, is_normalised):
    rows = np.random.default_rng(7).integers(200, size=(9, *shape)).astype(dtype)
    store.append({"x": rows})
    made = Normalize(store.stats("x"))
    made.save(tmp_path / "saved.json")
    expected = SliceDataset(store, 2, transform=made).read([0], [3])["x"][0, 0].numpy()
    assert np.array_equal(expected, rows[3]) != is_normalised
    for normalize in (made, Normalize.load(tmp_path / "saved.json")):
        for axes in range(5):
            for given in (rows[3], rows[3].astype(np.float32), rows[3].astype(np.int32)):
                result = normalize({"x": given[(None,) * axes]})["x"]
                assert np.array_equal(result.reshape(shape), expected)
        assert normalize.inverse("x", expected) == pytest.approx(rows[3], abs=1e-3)


def test_statistics_from_elsewhere_apply_to_floats_and_uint8():
    normalize = Normalize({"reward": {"mean": 1, "std": 2}})
    for dtype, expected in (("float32", 2), ("uint8", 2), ("int64", 5)):
        assert normalize({"reward": np.array(5, dtype)})["reward"] == expected


def test_keys_come_back_as_they_were_given(store):
    store.append({"arm": {"left": {"x": [0.0, 2]}}, "reward": [0.0, 1]})
    normalize, x = Normalize(store.stats()), np.array(3.0)
    for build in (
        lambda x: {"arm/left/x": x, "next/arm/left/x": x, "other/key": "text", 7: {}},
        lambda x: {"arm": {"left/x": x}, "next": {"arm/left": {"x": x}}},
    ):
        assert normalize(build(x)) == build(2)
    for misnamed in ({}, {"x": x}, {"arm": x}, {"arm.left.x": x, "reward": x}):
        with pytest.raises(
            trajstore.MissingColumnError, match="nothing to normalise.*'arm/left/x'"
        ):
            normalize(misnamed)


@pytest.mark.parametrize("key", ["state", "observation.state"])
def test_a_misnamed_key_beside_a_right_one_is_refused(store, key):
    store.append({"observation": {"state": [0.0, 2]}, "force": [0.0, 4]})
    normalize, x = Normalize(store.stats()), np.array(3.0)
    with pytest.raises(trajstore.MissingColumnError, match="give it as 'observation/state'"):
        normalize({"force": x, key: x})
    assert normalize({"observation/state": x, key: x}) == {"observation/state": 2, key: 3}


def test_statistics_from_before_a_renaming_are_refused(store):
    store.append({"arm": {"joints": [0.0, 2]}, "action": [0.0, 4]})
    view, stale = store.renamed({"arm/joints": "state"}), Normalize(store.stats())
    for renamed in (view, store.renamed({"arm": "left"}).renamed({"left/joints": "state"})):
        with pytest.raises(trajstore.MissingColumnError, match="'arm/joints'.* to 'state'"):
            SliceDataset(renamed, 2, transform=stale)
    assert SliceDataset(view.select("action"), 2, transform=stale)[0]["action"].tolist() == [-1, 1]
    assert SliceDataset(view, 2, transform=Normalize(view.stats()))[0]["state"].tolist() == [-1, 1]

    reused = store.renamed({"action": "raw", "arm/joints": "action"})
    item = SliceDataset(reused, 2, transform=Normalize(reused.stats("action")))[0]
    assert (item["action"].tolist(), item["raw"].tolist()) == ([-1, 1], [0, 4])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1e-3, 1, -300, 30_000])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "widened"])
def test_rounding_is_not_scaled_up(store, dtype, size, method):
    value = torch.tensor(size, dtype=getattr(torch, dtype, torch.float32))
    rows = torch.stack([value, torch.nextafter(value, 2 * value)]).repeat(50)
    store.append({"x": rows.double() if dtype == "widened" else rows})
    normalize = Normalize(store.stats(), method)
    near = rows.double() + 0.01
    result = normalize({"x": near})["x"]
    assert result.abs().max() <= 1
    assert (result - normalize({"x": rows.double()})["x"]).max() < 0.011
    torch.testing.assert_close(normalize.inverse("x", result), near)


@pytest.mark.parametrize("method", METHODS)
def test_noise_about_zero_is_rounding_but_small_units_and_large_means_are_not(store, method):
    signs = np.tile([-1.0, 1], 50)
    columns = {"pose": np.float32([signs, 3e-8 * signs]).T, "zero": 1e-16 * signs}
    real = {"small": np.float32(1e-9 * signs), "far": 48.1 + 1e-6 * signs}
    store.append(columns | real | {"half": np.float16(1 + signs / 64)})
    result = Normalize(store.stats(), method)(store[0])
    assert max(np.abs(result["pose"][:, 1]).max(), np.abs(result["zero"]).max()) < 1e-7
    for name in (*real, "half"):
        assert result[name] == pytest.approx(signs)


@pytest.mark.parametrize(
    "name",
    [
        "reward",
        "next/reward",
        "next.reward",
        "info/reward_ctrl",
        "rewards/speed",
        "return_to_go",
        "discount",
        "done",
        "terminated",
        "is_first",
        "success",
        "timestamp",
        "obs/sim_time",
        "frame_index",
        "step_count",
    ],
)
def test_rewards_and_the_like_are_normalised_only_if_named(store, tmp_path, name):
    rows = np.array([0.0, 4])
    store.append({name: rows, "hand/index_finger": np.stack([rows] * 3, 1), "steps/action": rows})
    step = {name: rows[1], "hand/index_finger": np.full(3, 4.0), "steps/action": rows[1]}
    flipped = store.stats()
    flipped[name]["normalize"] = True
    for stats, expected in ((store.stats(), 4), (store.stats(list(step)), 1), (flipped, 1)):
        Normalize(stats).save(file := tmp_path / "saved.json")
        assert (name in json.loads(file.read_text())["normalize"]) == (expected == 1)
        for normalize in (Normalize(stats), Normalize.load(file)):
            assert [np.mean(x) for x in normalize(step).values()] == [expected, 1, 1]
            assert normalize.inverse(name, np.float64(expected)) == 4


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


@needs("jax")
def test_jax_arrays_stay_jax_arrays_under_jit_too():
    """In a process of its own, since one that has used JAX may not fork."""
    assert subprocess.run([sys.executable, "-c", JAX]).returncode == 0
