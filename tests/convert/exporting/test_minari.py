"""Exports as Minari itself reads them, and as trajstore imports them again."""

import signal

import gymnasium as gym
import minari
import numpy as np
import pytest

import trajstore
from tests.columns.frames import drawn, number
from trajstore._convert import hdf5
from trajstore._read import selection

ATTRS = {"seed": 2**63 + 1, "options": {"goal": [[1.5, 2]], "who": "é"}, "tags": ["a", "b"]}


def episode(tag, length, **keywords):
    numbers = number(tag, range(length + 1))
    seen = {
        "observation/camera": drawn(tag, range(length + 1)).repeat(2, axis=1),
        "observation/pair/0": numbers.astype(np.float32),
        "observation/pair/1": numbers % 2 == 0,
        "observation/word": [f"é{x}" for x in numbers],
        "infos/height": numbers / 2,
    }
    columns = {name: rows[:-1] for name, rows in seen.items()}
    columns |= {"action": numbers[:-1] % 4, "reward": numbers[:-1] / 4}
    columns |= {"terminated": np.arange(length) == length - 1, "truncated": np.zeros(length, bool)}
    final = {name: rows[-1] for name, rows in seen.items()}
    return trajstore.Episode(columns, final, **({"attrs": ATTRS} | keywords))


def skip_if_minari_is_too_old():
    """Minari reads an export from 0.5.4 on, and that release needs NumPy 2."""
    pytest.importorskip("minari", "0.5.4")


def with_final(episode, name):
    return [*episode[name], episode.final[name]]


def assert_same_episodes(back, store):
    for theirs, ours in zip(back, store, strict=True):
        for name, column in store.schema.items():
            np.testing.assert_array_equal(theirs[name], ours[name], strict=True)
            if column.final:
                np.testing.assert_array_equal(theirs.final[name], ours.final[name])


@pytest.mark.parametrize("encoding", [trajstore.Png(), trajstore.Video()])
def test_minari_loads_every_value(path, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr(selection, "BLOCK_BYTES", 40_000)
    store = trajstore.open(path, "x", encodings={"observation/camera": encoding})
    store.extend(episode(tag, length) for tag, length in enumerate([9, 5, 1, 12]))
    store.delete([1])
    store.trim({3: (3, 12)})
    store.set_metadata({"action_space": {"type": "Discrete", "n": 4, "start": 0}, "author": "Lab"})
    store.to_minari(tmp_path / "minari/lab/toy-v0")

    back = trajstore.import_dataset(tmp_path / "minari/lab/toy-v0", tmp_path / "back.traj")
    assert_same_episodes(back, store)
    assert ATTRS.items() <= back[0].attrs.items()

    skip_if_minari_is_too_old()
    dataset = minari.load_dataset("lab/toy-v0")
    assert list(minari.list_local_datasets()) == ["lab/toy-v0"]
    assert (dataset.total_episodes, dataset.total_steps) == (3, 19)
    assert dataset.action_space == gym.spaces.Discrete(4)
    assert dataset.storage.metadata["author"] == {"Lab"}
    for theirs, ours in zip(dataset, store, strict=True):
        seen = theirs.observations
        found = {"camera": seen["camera"], "word": seen["word"]}
        found |= {f"pair/{place}": rows for place, rows in enumerate(seen["pair"])}
        for name, rows in found.items():
            np.testing.assert_array_equal(
                rows, with_final(ours, f"observation/{name}"), strict=True
            )
        assert all(word in dataset.observation_space["word"] for word in seen["word"])
        assert theirs.infos["height"].tolist() == with_final(ours, "infos/height")
        names = {"actions": "action", "rewards": "reward", "terminations": "terminated"}
        for field, name in (names | {"truncations": "truncated"}).items():
            np.testing.assert_array_equal(getattr(theirs, field), ours[name], strict=True)
    assert next(iter(dataset.storage.get_episode_metadata([2])))["seed"] == ATTRS["seed"]


def test_what_is_lost_is_named(store, tmp_path, caplog):
    attrs = {"ragged": [[1], []], "mixed": [1, "a"], "seed": "x", "long": list(range(20_000))}
    store.append(episode(0, 3, attrs=attrs, complete=False) | {"extra": [1, 2, 3]})
    store.set_metadata({"action_space": {"type": "MultiBinary", "n": 7}})
    store.drop("truncated").to_minari(tmp_path / "out")
    for words in ["infos: 'extra'", "all false: 'truncated'", "episodes: 0", "'door-v0'"]:
        assert words in caplog.text
    for words in ["'ragged'", "'mixed'", "'seed'", "does not describe"]:
        assert words in caplog.text
    skip_if_minari_is_too_old()
    [held] = minari.MinariDataset(tmp_path / "out/data").storage.get_episode_metadata([0])
    assert held["long"].tolist() == attrs["long"]


def test_ctrl_c_in_any_write_leaves_nothing(store, tmp_path, monkeypatch):
    store.append(episode(0, 3))
    write, writes = hdf5._DeferringFile.write, []

    def interrupted(file, data):
        writes.append(None)
        if len(writes) == fatal:
            signal.raise_signal(signal.SIGINT)
        return write(file, data)

    monkeypatch.setattr(hdf5._DeferringFile, "write", interrupted)
    fatal = 0
    store.to_minari(tmp_path / "whole-v0")
    for fatal in range(1, len(writes) + 1):
        writes.clear()
        with pytest.raises(KeyboardInterrupt):
            store.to_minari(tmp_path / "exports" / f"out-v{fatal}")
    assert not list((tmp_path / "exports").iterdir())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_no_observation_or_reward_is_made_up(store, tmp_path):
    store.append({"observation": [1, 2], "action": [0, 1], "reward": [0.0, 1.0]})
    with pytest.raises(trajstore.Error, match="no final value of 'observation'"):
        store.to_minari(tmp_path / "out-v0")
    with pytest.raises(trajstore.Error, match="needs 'reward'"):
        store.drop("reward").to_minari(tmp_path / "out-v0")


def test_a_real_dataset_is_edited_and_comes_back(samples, path, tmp_path):
    source = samples / "minari/d4rl_door_human_v2/D4RL/door/human-v2"
    trajstore.import_dataset(source, path)
    store = trajstore.open(path, "a")
    store.trim({0: (10, 50)})
    store.set_attrs({1: {"good": True}})
    store.add_columns(lambda episode: {"infos/twice": 2 * episode["reward"]})
    store.to_minari(tmp_path / "door-v0")

    original, exported = (minari.MinariDataset(x / "data") for x in (source, tmp_path / "door-v0"))
    for theirs, ours in zip(list(original)[1:], list(exported)[1:], strict=True):
        for field in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_array_equal(getattr(ours, field), getattr(theirs, field), strict=True)
    np.testing.assert_array_equal(exported[0].observations, original[0].observations[10:51])
    for described in ("observation_space", "action_space", "env_spec"):
        assert getattr(exported, described) == getattr(original, described)
    back = trajstore.import_dataset(tmp_path / "door-v0", tmp_path / "back.traj")
    assert_same_episodes(back, store)
    assert back[1].attrs["good"] is True
    assert back[1].attrs["options"] == store[1].attrs["options"]
    assert back[0].attrs["rewards_sum"] == pytest.approx(store[0]["reward"].sum())
