"""Zarr, npz and memmaps."""

import json
import shutil
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest
import torch
import zarr
from tensordict import NonTensorStack, TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same, code


def replay_buffer(folder, ends=(3, 4, 11), zarr_format=2, **arrays):
    group = zarr.open_group(folder, mode="w", zarr_format=zarr_format)
    data = {"action": np.arange(1, 14), "state": np.arange(26.0).reshape(13, 2)} | arrays
    for name, values in data.items():
        sources.add_zarr_array(group, f"data/{name}", values, chunks=(2, *values.shape[1:]))
    sources.add_zarr_array(group, "meta/episode_ends", np.array(ends))
    return folder


def actions(episodes):
    return [(episode["action"].tolist(), episode.complete) for episode in episodes]


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("zipped", [None, ".", "x.zarr"])
def test_zarr_is_cut_at_its_episode_ends(tmp_path, imported, zarr_format, zipped):
    source = replay_buffer(tmp_path / "x.zarr", zarr_format=zarr_format)
    if zipped:
        source = shutil.make_archive(source, "zip", source if zipped == "." else tmp_path, zipped)
    expected = [([1, 2, 3], True), ([4], True), (list(range(5, 12)), True), ([12, 13], False)]
    assert actions(imported(source)) == expected
    assert sorted(actions(trajstore.stream(source, shuffle=True))) == expected


def test_a_missing_chunk_is_not_read_as_zeros(tmp_path, imported):
    source = replay_buffer(tmp_path / "x.zarr")
    (source / "data/action/3").unlink()
    with pytest.raises(FileNotFoundError, match="data/action/3 is missing.*'fill'"):
        imported(source)
    assert imported(source, missing="skip").episodes().length.tolist() == [3, 1, 2]
    assert imported(source, missing="fill")[2]["action"].tolist() == [5, 6, 0, 0, 9, 10, 11]


def test_umi_frames_are_decoded_and_pickles_are_not(tmp_path, imported):
    frames = np.stack([sources.numbered_frame(t) for t in range(13)])
    source = replay_buffer(tmp_path / "x.zarr", camera0_rgb=frames)
    options = [
        "effort",
        "distance",
        "decodingspeed",
        "photometric",
        "planar",
        "usecontainer",
        "index",
    ]
    codec = {"id": "imagecodecs_jpegxl", "level": 99, "numthreads": 1, **dict.fromkeys(options)}
    file = source / "data/camera0_rgb/.zarray"
    spec = json.loads(file.read_text()) | {"chunks": [1, 32, 96, 3]}
    file.write_text(json.dumps(spec | {"compressor": codec}))
    for t, frame in enumerate(frames):
        (file.parent / f"{t}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True))
    assert_same(imported(source)[2]["camera0_rgb"], frames[4:11])
    file.write_text(json.dumps(spec | {"filters": [numcodecs.Pickle().get_config()]}))
    with pytest.raises(ValueError, match="'pickle'.*columns="):
        imported(source)
    assert len(imported(source, columns="action")) == 4


def test_a_real_robots_videos_are_paired_with_its_steps(tmp_path, imported):
    replay_buffer(tmp_path / "replay_buffer.zarr", (5, 13), timestamp=1.7e9 + np.arange(13) / 10)
    for episode, count in enumerate([15, 22]):
        sources.write_video(tmp_path / f"videos/{episode}/0.mp4", range(count))
    first, second = (sources.frame_numbers(x["camera_0"]) for x in imported(tmp_path))
    assert (first, second) == ([0, 3, 6, 9, 12], [0, 3, 6, 9, 12, 15, 18, 21])
    sources.write_video(tmp_path / "videos/1/0.mp4", range(21))
    with pytest.raises(trajstore.CorruptionError, match="last 1 of 8 steps.*exclude=.*'skip'"):
        imported(tmp_path)
    assert imported(tmp_path, missing="skip").episodes().length.tolist() == [5]
    assert len(imported(tmp_path, exclude="camera_0")) == 2


def test_a_real_robots_video_is_turned_as_its_flag_says(tmp_path):
    replay_buffer(tmp_path / "replay_buffer.zarr", (5,), timestamp=np.arange(5) / 30)
    sources.write_video(file := tmp_path / "videos/0/0.mp4", range(5))
    [plain] = trajstore.stream(tmp_path)
    sources.set_rotation(file, 90)
    [turned] = trajstore.stream(tmp_path)
    assert_same(turned["camera_0"], np.rot90(plain["camera_0"], 1, (1, 2)))


def dreamer(tag, length, last_discount=1.0):
    codes = code(tag, range(length + 1))
    led_to = np.append(0, codes[:-1] + 1)[:, None]
    discount = np.append(np.ones(length), last_discount)[:, None]
    return {"observation": codes, "action": led_to, "reward": -led_to / 2, "discount": discount}


def test_actions_that_led_to_an_observation_move_back_a_row(tmp_path, imported):
    for tag in (9, 10):
        np.savez_compressed(tmp_path / f"20210101T000000_{tag}_3.npz", **dreamer(tag, 3, tag - 9))
    for tag, episode in zip((9, 10), imported(tmp_path), strict=True):
        assert_same(episode["observation"], code(tag, range(3)))
        assert_same(episode["action"][:, 0], episode["observation"] + 1)
        assert_same(episode["reward"], -(episode["observation"] + 1) / 2)
        assert episode.final == {"observation": code(tag, 3)}
        assert episode["terminated"].tolist() == [False, False, tag == 9]
        assert episode["truncated"].tolist() == [False, False, tag == 10]


def test_an_npz_of_unknown_alignment_is_not_guessed(tmp_path, imported):
    np.savez(tmp_path / "a.npz", observation=np.arange(3), action=np.arange(3))
    with pytest.raises(ValueError, match="does not state where"):
        imported(tmp_path)
    assert actions(imported(tmp_path, format="npz-plain")) == [([0, 1, 2], True)]
    assert actions(imported(tmp_path, format="npz-dreamer")) == [([1, 2], True)]
    np.savez(tmp_path / "a.npz", observations=np.arange(4), actions=np.arange(3), seed=7)
    [episode] = imported(tmp_path)
    assert (episode.final, episode.attrs["seed"]) == ({"observation": 3}, 7)


def test_dreamer_v3_chunks_are_chained_and_split(tmp_path, imported):
    steps = np.arange(11)
    rows = {
        "image": steps,
        "action": steps,
        "reward": steps * 1.0,
        "is_first": np.isin(steps, [0, 5, 8]),
    }
    rows |= {"is_last": np.isin(steps, [4, 7]), "is_terminal": steps == 4}
    for name, part in (("zz-aa-4", slice(4)), ("aa-mm-3", slice(4, 7)), ("mm-00-4", slice(7, 11))):
        np.savez(
            tmp_path / f"20240101T000000F1-{name}.npz", **{k: x[part] for k, x in rows.items()}
        )
    store = imported(tmp_path)
    assert actions(store) == [([0, 1, 2, 3], True), ([5, 6], True), ([8, 9], False)]
    assert (store[0]["reward"].tolist(), store[0].final["image"]) == ([1, 2, 3, 4], 4)
    assert [(x["terminated"][-1], x["truncated"][-1]) for x in store] == [(1, 0), (0, 1), (0, 0)]


def test_objects_and_huge_arrays_in_an_npz_are_refused(tmp_path, imported):
    np.savez(file := tmp_path / "a.npz", action=np.ones(2), t=[0, 1], info=np.array([{}, {}]))
    with pytest.raises(ValueError, match="pickle.*columns= can leave out 'info'"):
        imported(file)
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("big.npy", sources.npy_header((2, 1 << 40)))
    with pytest.raises(ValueError, match="limit is 8 GiB"):
        imported(file, columns="big")
    assert len(imported(file, columns="action")) == 1


def collected(start, stop, env=0):
    """Episodes of 4 steps, as TorchRL lays them out."""
    steps = torch.arange(start, stop)
    done, seen = (steps % 4 == 3)[:, None], 100 * env + steps + steps // 4 * 1000
    outcome = {"observation": seen + 1, "reward": steps[:, None] / 2, "done": done}
    outcome |= {"terminated": done, "truncated": done & False}
    root = {"observation": seen, "action": 100 * env + steps, "done": done & False, "next": outcome}
    return TensorDict(root | {"collector": {"traj_ids": steps // 4}}, [len(steps)])


def dumped(folder, blocks, size, ndim=1):
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(size, ndim=ndim))
    for block in blocks:
        buffer.extend(block)
    buffer.dumps(folder)
    return folder


def test_a_memmap_takes_the_stores_layout(tmp_path, imported):
    steps = collected(0, 6)
    steps.update({"a b/c": torch.ones(6, dtype=torch.bfloat16), "task": "lift"})
    steps["note"] = NonTensorStack(*"uvwxyz")
    steps.memmap(tmp_path)
    store = imported(tmp_path)
    assert actions(store) == [([0, 1, 2, 3], True), ([4, 5], False)]
    expected = {"observation": np.array([1004, 1005]), "action": np.array([4, 5])}
    expected |= {"reward": np.float32([2, 2.5]), "note": ["y", "z"], "task": ["lift"] * 2}
    expected |= dict.fromkeys(["terminated", "truncated"], np.zeros(2, bool))
    assert_same(store[1].read(), expected | {"a b": {"c": torch.ones(2, dtype=torch.bfloat16)}})
    assert store[0].final == {"observation": 4}


def test_a_buffer_is_read_from_its_oldest_step_to_its_last(tmp_path, imported):
    assert imported(dumped(tmp_path / "filling", [collected(0, 5)], 10)).num_steps == 5
    store = imported(dumped(tmp_path / "wrapped", [collected(0, 7), collected(7, 13)], 10))
    assert actions(store) == [
        ([3], True),
        ([4, 5, 6, 7], True),
        ([8, 9, 10, 11], True),
        ([12], False),
    ]
    assert [x.attrs for x in store][:2] == [{"lacks_beginning": True}, {}]


@pytest.mark.parametrize(("size", "first"), [(40, 0), (12, 0), (10, 1)])
def test_environments_of_a_buffer_never_mix(tmp_path, imported, size, first):
    blocks = [torch.stack([collected(t, t + 3, env) for env in range(2)]) for t in (0, 3)]
    found = [steps for steps, _ in actions(imported(dumped(tmp_path, blocks, size, ndim=2)))]
    assert found == [[*range(first, 4)], [4, 5], [*range(100 + first, 104)], [104, 105]]


@pytest.mark.parametrize(("size", "first"), [(8, 0), (2, 1)])
def test_a_buffer_of_whole_trajectories_gives_them_back(tmp_path, imported, size, first):
    blocks = [collected(0, 4, env)[None] for env in range(3)]
    found = [steps[0] for steps, _ in actions(imported(dumped(tmp_path, blocks, size)))]
    assert found == [0, 100, 200][first:]


@pytest.mark.parametrize("evidence", ["Open X", "a time limit", None])
def test_zeros_are_final_observations_unless_shown_to_be_placeholders(tmp_path, imported, evidence):
    steps = collected(0, 8)
    steps["next", "observation"][[3, 7]] = 0
    steps["episode"] = torch.arange(8) // 4
    if evidence == "Open X":
        del steps["collector"]
        steps["is_init"] = torch.arange(8) % 4 == 0
    elif evidence:
        steps["next", "truncated"][7] = True
    steps.memmap(tmp_path)
    assert [x.final for x in imported(tmp_path)] == [{} if evidence else {"observation": 0}] * 2
    assert ("placeholders" in str(trajstore.plan_import(tmp_path).decisions)) == bool(evidence)


@pytest.mark.parametrize(
    ("own", "following"),
    [("pixels", ("next", "pixels")), ("obs", "next_obs"), ("state", ("next", "observation"))],
)
def test_next_values_of_any_name_part_environments(tmp_path, imported, own, following):
    steps = torch.stack([collected(0, 8, env) for env in range(3)], 1).reshape(-1)
    del steps["collector"]
    steps.rename_key_("observation", own).rename_key_(("next", "observation"), following)
    steps.memmap(tmp_path)
    store = imported(tmp_path)
    assert [x["action"][0] for x in store] == [0, 4, 100, 104, 200, 204]
    assert list(store[2].final.values()) == [104]
    assert "3 environments alternate" in str(trajstore.plan_import(tmp_path).decisions)


@pytest.mark.parametrize("mark", ["is_init", "step_count"])
def test_a_memmap_without_end_flags_is_cut_where_episodes_begin(tmp_path, imported, mark):
    counts = torch.tensor([0, 1, 2, 0, 1])
    marks = counts == 0 if mark == "is_init" else counts
    TensorDict({"action": torch.arange(5), mark: marks}, [5]).memmap(tmp_path)
    assert actions(imported(tmp_path)) == [([0, 1, 2], True), ([3, 4], False)]


def test_a_memmap_without_flags_or_with_a_pickle(tmp_path, imported):
    TensorDict({"action": torch.arange(5), "thing": slice(1)}, [5]).memmap(tmp_path)
    with pytest.raises(ValueError, match=r"shows where its episodes end.*ends=\[\]"):
        imported(tmp_path)
    with pytest.raises(ValueError, match="pickle.*'thing'"):
        imported(tmp_path, ends=[])
    assert actions(imported(tmp_path, columns="action", ends=3)) == [
        ([0, 1, 2], True),
        ([3, 4], False),
    ]


def test_real_files_match_value_by_value(samples, imported):
    store = imported(source := samples / "zarr/pusht_cchi_lowdim")
    expected = zarr.open_group(next(source.iterdir()), mode="r")["data/keypoint"][:]
    assert_same(np.concatenate([x["keypoint"] for x in store]), expected)
    assert store.episodes().length.tolist()[:3] == [161, 118, 141]
    source = samples / "npz/dreamer_walker_walk"
    for episode, file in zip(imported(source), sorted(source.iterdir()), strict=True):
        with np.load(file) as arrays:
            assert_same(episode["image"], arrays["image"][:-1])
            assert_same(episode["action"], arrays["action"][1:])


def test_padded_trajectories_lose_their_padding(tmp_path, imported):
    rows = torch.stack([collected(0, 4), collected(0, 4, env=1)])
    rows["collector", "mask"] = torch.arange(4) < torch.tensor([[2], [4]])
    rows.memmap(tmp_path)
    assert actions(imported(tmp_path)) == [([0, 1], False), ([100, 101, 102, 103], True)]
