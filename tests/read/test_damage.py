import re
import shutil

import numpy as np
import pytest

import trajstore
from tests.episodes import assert_holds, assert_same, contents, episode, filled, segment_files
from tests.write.editing.stores import everything
from trajstore.torch import SliceDataset


def flip(file, position, bit=0):
    with file.open("r+b") as opened:
        opened.seek(position)
        [byte] = opened.read(1)
        opened.seek(position)
        opened.write(bytes([byte ^ 1 << bit]))


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "flipped": lambda file: flip(file, file.read_bytes().index(b"\x28\xb5\x2f\xfd") + 12),
    "swapped": lambda file: shutil.copy(segment_files(file.parent.parent)[0], file),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_segment_is_named_and_the_others_still_read(path, damage):
    filled(path, [50, 50, 50])
    victim = segment_files(path)[1]
    DAMAGE[damage](victim)
    store = trajstore.open(path)
    with pytest.raises(trajstore.CorruptionError, match=f"episode 1.*obs/state.*{victim.name}"):
        store[1].read()
    with pytest.raises(trajstore.CorruptionError, match=victim.name):
        SliceDataset(store, 50).read([0, 1], [0, 0])
    assert_holds(store[0], 0, 50)
    assert_holds(store[2], 2, 50)
    [problem] = store.verify()
    assert (problem.file, problem.episodes) == (f"segments/{victim.name}", (1,))


def test_one_bad_chunk_spares_its_neighbours_in_the_segment(store, path):
    rows = np.random.default_rng(0).integers(256, size=(8, 100, 1000), dtype=np.uint8)
    store.extend({"x": one} for one in rows)
    [file] = segment_files(path)
    flip(file, file.read_bytes().index(rows[5, 50].tobytes()))
    assert [problem.episodes for problem in store.verify()] == [(5,)]
    assert_same(SliceDataset(store, 100).read([4, 6], [0, 0])["x"], rows[[4, 6]])


def test_no_flipped_bit_anywhere_gives_wrong_data(store, path):
    steps = {"x": np.arange(400) // 50, "raw": np.ones(400, bool), "note": ["a", "b"] * 200}
    store.append(steps, {"x": 8}, {"seed": 3})
    store._source.log.write_checkpoint(store._source.log.state)
    for name, data in contents(path).items():
        for position in range(0, len(data), 5):
            flip(path / name, position, position % 8)
            try:
                reopened = trajstore.open(path)
                [stored] = reopened
                assert_same(stored.read(), steps)
                assert (stored.final, stored.attrs, stored.complete) == (
                    {"x": 8},
                    {"seed": 3},
                    True,
                )
                if position % 50 == 0:
                    assert name.name == "latest" or reopened.verify()
            except trajstore.CorruptionError:
                pass
            flip(path / name, position, position % 8)


def test_no_flipped_bit_changes_what_is_absent_or_a_sample(path):
    store = trajstore.open(path, "a", optional="wrist", signals={"force": 2e-9})
    force = trajstore.Signal(np.arange(0, 90, 7), np.arange(13))
    steps = {"time": np.arange(90), "wrist": [1, None, 2] * 30, "force": force}
    store.append(steps, {"time": 90, "wrist": 3})
    expected, [file] = everything(store), segment_files(path)
    for position in range(0, file.stat().st_size, 23):
        flip(file, position, position % 8)
        reopened = trajstore.open(path)
        [problem] = reopened.verify()
        if problem.episodes:
            with pytest.raises(trajstore.CorruptionError, match=file.name):
                everything(reopened)
        else:
            assert everything(reopened) == expected
        flip(file, position, position % 8)


@pytest.mark.parametrize("mode", ["r", "a"])
@pytest.mark.parametrize("number", [0, 2, 3])
@pytest.mark.parametrize("damage", ["missing", "empty", "cut"])
def test_a_damaged_log_entry_is_named(path, damage, number, mode):
    filled(path, [2, 2, 2])
    victim = path / "log" / f"{number:020}.arrow"
    DAMAGE[damage](victim)
    with pytest.raises(trajstore.CorruptionError, match=re.escape(victim.name)) as raised:
        trajstore.open(path, mode)
    assert raised.value.file.endswith(victim.name)


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_the_damaged_file_of_a_tag_is_named(path, damage):
    filled(path, [2]).tag("first")
    [victim] = (path / "tags").iterdir()
    DAMAGE[damage](victim)
    with pytest.raises(trajstore.CorruptionError) as raised:
        trajstore.open(path, at="first")
    assert raised.value.file.endswith(victim.name)


def test_segments_without_a_log_are_not_taken_for_an_empty_folder(path):
    filled(path, [2])
    shutil.rmtree(path / "log")
    with pytest.raises(trajstore.CorruptionError, match="log is missing"):
        trajstore.open(path, "a")


def test_a_store_replaced_under_a_handle_is_noticed(path):
    old = filled(path, [2])
    shutil.rmtree(path)
    filled(path, [3, 3])
    with pytest.raises(trajstore.CorruptionError, match="replaced"):
        old.append(episode(1, 2))
    assert trajstore.open(path).num_steps == 6
