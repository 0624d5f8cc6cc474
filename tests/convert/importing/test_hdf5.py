"""D4RL, robomimic, LIBERO and ALOHA."""

import json

import cv2
import h5py
import numpy as np
import pytest

import trajstore
from tests.episodes import assert_same, code


def write(file, arrays, **options):
    with h5py.File(file, "w") as root:
        for name, values in arrays.items():
            root.create_dataset(name, data=values, **(options if np.ndim(values) else {}))
    return file


def d4rl(terminals=(3,), timeouts=(6,), rows=10):
    steps = np.arange(rows)
    arrays = {"observations": steps[:, None] / 2, "actions": steps, "rewards": steps[:, None] * 1.0}
    arrays |= {"terminals": np.isin(steps, terminals) * 1.0, "infos/goal": -steps}
    return arrays if timeouts is None else arrays | {"timeouts": np.isin(steps, timeouts)}


def extents(store):
    return [(x.length, x.complete) for x in store]


@pytest.mark.parametrize(
    "options", [{}, {"compression": "gzip"}, {"chunks": True, "compression": "lzf"}]
)
def test_d4rl_is_cut_at_its_flags_and_keeps_its_tail(tmp_path, imported, options):
    arrays = d4rl() | {"metadata/algorithm": b"SAC", "metadata/policy/fc0": np.eye(10)}
    store = imported(write(tmp_path / "x.hdf5", arrays, **options))
    assert extents(store) == [(4, True), (3, True), (3, False)]
    assert_same(
        store[1].read(),
        {
            "observation": np.array([[2], [2.5], [3]]),
            "action": np.arange(4, 7),
            "reward": np.arange(4.0, 7),
            "terminated": np.zeros(3, bool),
            "truncated": np.arange(3) == 2,
            "infos": {"goal": -np.arange(4, 7)},
        },
    )
    assert (store[1].attrs, store[1].final) == ({"algorithm": "SAC"}, {})


def test_ends_chooses_the_flags_and_a_step_limit(tmp_path, imported):
    maze = write(tmp_path / "maze.hdf5", d4rl([2, 3, 4], [4, 9]))
    with pytest.raises(ValueError, match="ends='timeouts' if .*: 2 episodes of 5, 5 steps"):
        imported(maze)
    assert extents(imported(maze, ends="timeouts")) == [(5, True), (5, True)]
    old = write(tmp_path / "old.hdf5", d4rl([0], None))
    assert extents(imported(old, ends=["terminals", 4])) == [
        (1, True),
        (4, True),
        (4, True),
        (1, False),
    ]
    with pytest.raises(ValueError, match="'timeouts'.*step limit"):
        imported(old, ends="timeouts")


def test_next_observations_become_final_values_and_reveal_resets(tmp_path, imported, caplog):
    arrays = d4rl([19], [], rows=30)
    following = arrays["observations"] + 0.5
    following[[7, 19]] = -1
    store = imported(write(tmp_path / "x.hdf5", arrays | {"next_observations": following}))
    assert extents(store) == [(8, False), (12, True), (10, False)]
    assert [x.final["observation"][0] for x in store] == [-1, -1, 15]
    assert "where the next observation does not follow" in caplog.text


def test_next_observations_that_are_something_else_are_kept_whole(tmp_path, imported):
    arrays = d4rl() | {"next_observations": np.ones((10, 3))}
    store = imported(write(tmp_path / "x.hdf5", arrays))
    assert (len(store), store[0]["next/observation"].shape, store[0].final) == (3, (4, 3), {})


def robomimic(file, demos=(10, 1, 2)):
    arrays = {"mask/valid": np.array([b"demo_2", b"demo_7"])}
    for demo in demos:
        codes = code(demo, range(4))
        steps = {"actions": codes[:3], "dones": np.uint8([0, 1, 1]), "rewards": np.ones(3)}
        steps |= {"obs/arm": codes[:3], "next_obs/arm": codes[1:], "states": np.zeros(0)}
        steps["initial_state/pose"] = np.ones((1, 2))
        arrays |= {f"data/demo_{demo}/{name}": values for name, values in steps.items()}
    with h5py.File(write(file, arrays), "a") as root:
        root["data"].attrs["problem_info"] = json.dumps({"language_instruction": "open it"})
        root[f"data/demo_{demos[0]}"].attrs["success"] = True
    return file


def test_robomimic_is_in_numeric_order_with_masks_as_splits(tmp_path, imported, caplog):
    store = imported(file := robomimic(tmp_path / "x.hdf5"))
    assert store.episodes().demo.tolist() == ["demo_1", "demo_2", "demo_10"]
    assert_same(store[2]["observation/arm"], code(10, range(3)))
    assert store[2].final == {"observation": {"arm": code(10, 3)}}
    assert store[2]["done"].tolist() == [False, True, True]
    wanted = {"success": True, "initial_state/pose": [[1, 1]]}
    assert store[2]["task"] == ["open it"] * 3
    assert store[2].attrs.items() >= wanted.items()
    assert imported(file, split="valid").episodes().demo.tolist() == ["demo_2"]
    assert "in the mask 'valid', but not in the file" in caplog.text


def test_a_folder_of_libero_tasks_is_one_dataset(tmp_path, imported):
    for name in "ba":
        robomimic(tmp_path / f"{name}_demo.hdf5", [0])
    (tmp_path / "._a_demo.hdf5").write_bytes(b"what macOS leaves")
    assert imported(tmp_path).episodes().file.tolist() == ["a_demo.hdf5", "b_demo.hdf5"]


@pytest.mark.parametrize("is_compressed", [False, True])
def test_aloha_has_the_colours_that_opencv_gives(tmp_path, imported, is_compressed):
    expected = {}
    for number in (10, 9):
        frames = np.full((3, 16, 16, 3), (200, 100, number), np.uint8)
        frames[1, :8] = 50
        stored = frames
        if is_compressed:
            files = [cv2.imencode(".jpg", frame)[1] for frame in frames]
            stored = np.stack([np.pad(file, (0, 900 - len(file))) for file in files])
            frames = np.stack([cv2.imdecode(file, cv2.IMREAD_COLOR) for file in files])
        arrays = {"action": code(number, range(3)), "observations/images/top": stored}
        write(tmp_path / f"episode_{number}.hdf5", arrays | {"compress_len": np.ones((1, 3))})
        expected[number] = {"action": arrays["action"], "observation": {"images": {"top": frames}}}
    for episodes in (imported(tmp_path), trajstore.stream(tmp_path)):
        assert_same([episode.read() for episode in episodes], [expected[9], expected[10]])


def test_what_was_never_written_is_not_read_as_zeros(tmp_path, imported):
    with h5py.File(file := write(tmp_path / "x.hdf5", d4rl()), "a") as root:
        root.create_dataset("depth", (10,), "f4", chunks=(2,))[:4] = 1
    with pytest.raises(trajstore.CorruptionError, match="'/depth'.*never written.*'fill'"):
        imported(file)
    assert imported(file, missing="fill")[1]["depth"].tolist() == [0, 0, 0]


def test_links_loops_huge_arrays_and_cut_files_are_refused(tmp_path, imported):
    def changed(change):
        with h5py.File(file := robomimic(tmp_path / "x.hdf5"), "a") as root:
            change(root["data/demo_1"])
        return file

    with pytest.raises(ValueError, match="link to another file"):
        imported(changed(lambda demo: demo.update(x=h5py.ExternalLink("other.h5", "/"))))
    with pytest.raises(ValueError, match="past the limit"):
        imported(changed(lambda demo: demo.update(a=demo, b=demo)))
    with pytest.raises(ValueError, match="the limit is 8 GiB. columns= can leave out 'x'"):
        imported(file := changed(lambda demo: demo.create_dataset("x", (3, 1 << 40), "u1")))
    file.write_bytes(file.read_bytes()[:2000])
    with pytest.raises(trajstore.CorruptionError, match="x.hdf5 is damaged"):
        imported(file)


def test_real_files_match_value_by_value(samples, imported):
    for file in samples.glob("d4rl/**/*.hdf5"):
        store = imported(file)
        with h5py.File(file) as root:
            for name in ("observation", "action"):
                assert_same(np.concatenate([x[name] for x in store]), root[f"{name}s"][:])
    assert extents(imported(samples / "d4rl/guda_maze2d"))[-1] == (159, False)
    for file in samples.glob("robomimic/**/*.hdf5"):
        with h5py.File(file) as root:
            for episode in imported(file):
                demo = root["data"][episode.attrs["demo"]]
                assert_same(episode["observation/object"], demo["obs/object"][:])
                assert_same(episode.final["observation"]["object"], demo["next_obs/object"][-1])
