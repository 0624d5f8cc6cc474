import shutil

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning", "ignore::ResourceWarning", "ignore::DeprecationWarning"
)

OBSERVATIONS = spaces.Dict(
    image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    blank=spaces.Box(0, 255, (32, 32), np.uint8),
    pose=spaces.Box(-np.inf, np.inf, (2, 3)),
    pair=spaces.Tuple([spaces.Discrete(1000), spaces.Box(0, 1, (1,))]),
    mission=spaces.Text(9),
)


def buffer(number, length):
    random, rows = np.random.default_rng(number), length + 1
    observations = {
        "image": random.integers(256, size=(rows, 32, 32, 3), dtype=np.uint8),
        "blank": np.zeros((rows, 32, 32), np.uint8),
        "pose": random.random((rows, 2, 3), np.float32),
        "pair": (np.arange(rows) + number, random.random((rows, 1), np.float32)),
        "mission": [f"go{t}" for t in range(rows)],
    }
    return EpisodeBuffer(
        seed=2**63 + number,
        options={"level": {"size": 3}},
        observations=observations,
        actions=random.integers(5, size=length),
        rewards=random.random(length).tolist(),
        terminations=[False] * (length - 1) + [number % 2 == 0],
        truncations=[False] * (length - 1) + [number == 1],
        infos={"grid": random.random((rows, 2, 2)), "score": np.arange(rows)[:, None]},
    )


@pytest.mark.parametrize("jpeg", [True, False])
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_what_minari_writes_reads_as_minari_reads_it(
    tmp_path, monkeypatch, imported, data_format, jpeg
):
    pytest.importorskip("minari", "0.5.4")  # The first with `jpeg_encoding`. It needs NumPy 2.
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.create_dataset_from_buffers(
        "toy/mixed-v0",
        [buffer(number, 1 + number % 4) for number in range(12)],
        observation_space=OBSERVATIONS,
        action_space=spaces.Discrete(5),
        data_format=data_format,
        jpeg_encoding=jpeg,
    )
    store = imported(tmp_path)
    assert store.schema["observation/image"].kind == ("image" if jpeg else "tensor")
    for ours, theirs in zip(store, dataset.iterate_episodes(), strict=True):
        rows = {
            f"observation/{name}": x for name, x in theirs.observations.items() if name != "pair"
        }
        rows |= {f"observation/pair/{i}": x for i, x in enumerate(theirs.observations["pair"])}
        assert_same(ours["infos/grid"], theirs.infos["grid"][:-1])
        assert ours.final["infos"]["score"] == ours.length
        for name, values in rows.items():
            assert_same(ours[name], values[:-1])
        assert_same(ours.final["observation"]["image"], theirs.observations["image"][-1])
        assert_same(ours["action"], theirs.actions)
        assert_same(ours["reward"], theirs.rewards)
        assert_same(ours["terminated"], theirs.terminations)
        assert ours.complete == (ours.id % 2 == 0 or ours.id == 1)
        assert (ours.attrs["seed"], ours.attrs["options"]) == (
            2**63 + ours.id,
            {"level": {"size": 3}},
        )


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def toy(request, tmp_path, monkeypatch):
    """The data of three episodes, of 2, 3 and 4 steps."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    minari.create_dataset_from_buffers(
        "toy-v0",
        [buffer(number, 2 + number) for number in range(3)],
        observation_space=OBSERVATIONS,
        action_space=spaces.Discrete(5),
        data_format=request.param,
    )
    return tmp_path / "toy-v0/data"


def lengths(source, **options):
    return [episode.length for episode in trajstore.stream(source, **options)]


def test_right_counts_pass_in_silence_and_the_description_is_kept(toy, imported):
    metadata = imported(toy).metadata
    assert (metadata["dataset_id"], "total_steps" in metadata) == ("toy-v0", False)
    assert '"Discrete"' in metadata["action_space"]
    assert not trajstore.plan_import(toy).decisions


@pytest.mark.parametrize(
    ("key", "wrong", "real"),
    [("total_episodes", 2, 3), ("total_episodes", "5", 3), ("total_steps", 7, 9)],
)
def test_a_wrong_count_gives_way_to_the_data(toy, key, wrong, real):
    sources.edit_json(toy / "metadata.json", **{key: wrong})
    assert lengths(toy) == [2, 3, 4]
    [decision] = trajstore.plan_import(toy).decisions
    assert f"'{key}' in {toy}/metadata.json is {wrong}, but the data has {real}" in decision


def test_a_lost_episode_is_named_and_no_other_takes_its_place(toy):
    if (toy / "1").exists():
        shutil.rmtree(toy / "1")
    else:
        with h5py.File(toy / "main_data.hdf5", "r+") as root:
            del root["episode_1"]
    with pytest.raises(FileNotFoundError, match="(1/part-0|'episode_1').*missing='skip'"):
        lengths(toy)
    assert lengths(toy, missing="skip") == [2, 4]
    sources.edit_json(toy / "metadata.json", total_episodes=2, total_steps=6)
    assert lengths(toy) == [2, 4]


def test_a_pointer_in_place_of_any_file_is_named(toy):
    for file in [x for x in toy.rglob("*") if x.is_file()]:
        data = file.read_bytes()
        file.write_bytes(sources.LFS_POINTER)
        with pytest.raises(FileNotFoundError, match=f"{file} is a Git LFS pointer"):
            lengths(toy)
        file.write_bytes(data)


def test_a_space_that_lacks_a_field_is_named(toy):
    sources.edit_json(toy / "metadata.json", action_space='{"type": "Box"}')
    with pytest.raises(trajstore.CorruptionError, match="'action_space' of .*json has no 'shape'"):
        lengths(toy)


def test_real_demonstrations_match_value_by_value(samples, imported):
    store = imported(source := samples / "minari/d4rl_door_human_v2")
    assert (len(store), store.num_steps) == (25, 6729)
    with h5py.File(next(source.rglob("main_data.hdf5"))) as root:
        for episode in store:
            rows = np.vstack([episode["observation"], episode.final["observation"]])
            assert_same(rows, root[f"episode_{episode.id}/observations"][:])
