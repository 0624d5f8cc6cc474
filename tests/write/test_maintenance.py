import os
import time

import numcodecs
import numpy as np
import pytest

import trajstore
from tests.episodes import assert_holds, contents, episode, filled, inventory, segment_files, stream
from tests.format.test_other_readers import validate
from trajstore._format import header, log, state
from trajstore._storage.local import LocalStorage
from trajstore._write import compaction, transaction

pytestmark = pytest.mark.usefixtures("no_sync")


def test_capacity_evicts_the_oldest_whole_episodes_and_is_kept(path):
    filled(path, [4, 4, 4], capacity=10)
    store = trajstore.open(path, "a")
    assert (store.capacity, list(store.episode_ids)) == (10, [1, 2])
    assert store.append(episode(3, 7)) == 3
    assert inventory(store) == [(3, 0, 7, True)]
    with pytest.raises(trajstore.SchemaError, match=r"11 steps.*capacity is 10"):
        store.append(episode(4, 11))
    trajstore.open(path, "a").set_capacity(2)
    assert inventory(trajstore.open(path)) == [(3, 5, 7, True)]


def test_running_episodes_outlast_ended_ones_and_then_lose_their_first_steps(path):
    store = trajstore.open(path, "x", capacity=10)
    with store.writer() as first, store.writer() as second:
        stream(first, 0, 0, 4)
        first.flush()
        store.extend(episode(tag, 3) for tag in range(1, 6))
        assert inventory(store) == [(0, 0, 4, False), (4, 0, 3, True), (5, 0, 3, True)]
        stream(second, 6, 0, 20)
        second.flush()
        assert inventory(store) == [(0, 0, 4, False), (6, 14, 20, False)]
        assert store.episodes().total_reward[6] == store[6]["reward"].sum()
        assert store.to_pandas().loc[6].index[0] == 14
    store.append(episode(7, 1))
    assert inventory(store) == [(6, 14, 20, False), (7, 0, 1, True)]
    store.append(episode(8, 5))
    assert inventory(store)[0] == (6, 16, 20, False)
    validate(path)


def test_the_episode_of_a_silent_writer_is_evicted_and_goes_on_under_a_new_id(path, monkeypatch):
    monkeypatch.setattr(header, "SILENT_SECONDS", -1)
    store = trajstore.open(path, "x", capacity=10)
    with store.writer() as writer:
        stream(writer, 0, 0, 4)
        writer.flush()
        store.extend([episode(1, 5), episode(2, 5)])
        stream(writer, 0, 4, 6, done=True)
    assert inventory(store) == [(2, 0, 5, True), (0, 4, 6, True)]


def test_a_deleted_episode_never_returns(store):
    with store.writer() as writer:
        stream(writer, 0, 0, 4)
        writer.flush()
        store.delete(0)
        for start in (4, 5):
            stream(writer, 0, start, start + 1, done=start == 5)
            writer.flush()
        stream(writer, 1, 0, 2, done=True)
    assert (list(store.episode_ids), inventory(store)) == ([1], [(1, 0, 2, True)])
    with pytest.raises(trajstore.MissingEpisodeError, match="no episode 0"):
        store.delete([1, 0])
    assert len(store) == 1


def test_a_snapshot_reads_deleted_episodes_until_their_files_go(path, monkeypatch):
    store = filled(path, [3, 3, 3])
    snapshot = store.select("obs", "action", "reward", "note")
    store.delete([1])
    assert_holds(snapshot[1], 1, 3)
    monkeypatch.setattr(transaction, "GRACE_SECONDS", 0)
    store.append(episode(3, 3))
    with pytest.raises(trajstore.MissingEpisodeError, match=r"episodes 1 were deleted.*refresh"):
        snapshot[1].read()


def test_compaction_joins_pieces_frees_space_and_is_invisible_to_readers(store, path):
    with store.writer() as first, store.writer() as second:
        for start in range(0, 12, 3):
            for tag, writer in enumerate([first, second]):
                stream(writer, tag, start, start + 3, done=start == 9)
                writer.flush()
    store.append(episode(2, 5))
    reader = trajstore.open(path)
    store.delete([2])
    store.compact()
    store.vacuum()
    assert (len(segment_files(path)), len(store._source.log.state.index.pieces)) == (1, 2)
    assert inventory(reader.filter(ids=[0, 1])) == [(0, 0, 12, True), (1, 0, 12, True)]
    assert (len(reader), reader.verify()) == (3, [])
    before = contents(path)
    store.compact()
    store.vacuum()
    assert contents(path) == before


@pytest.mark.parametrize("rival", ["delete", "evict", "compact"])
def test_a_compaction_applies_to_what_survives(path, monkeypatch, rival):
    store, other, put = (
        filled(path, [3, 3, 3], capacity=900),
        trajstore.open(path, "a"),
        LocalStorage.put,
    )
    acts = {
        "delete": lambda: other.delete([1]),
        "evict": lambda: trajstore.open(path, "a").set_capacity(2),
        "compact": other.compact,
    }
    waiting = [acts[rival]]
    monkeypatch.setattr(
        LocalStorage, "put", lambda *call: [put(*call), waiting and waiting.pop()()]
    )
    store.compact()
    store.vacuum()
    expected = {"delete": [(0, 0), (2, 0)], "evict": [(2, 1)], "compact": [(0, 0), (1, 0), (2, 0)]}
    assert [found[:2] for found in inventory(store.refresh())] == expected[rival]
    assert len(segment_files(path)) == 1


def test_compaction_loses_nothing_to_a_codec_chosen_later(path):
    rows = np.linspace(0, 1, 50)
    trajstore.open(path, "x").append({"x": rows})
    store = trajstore.open(path, "a", encodings={"x": numcodecs.Quantize(1, "f8")})
    rounded = store[store.append({"x": rows})]["x"]
    store.compact()
    assert [list(one["x"]) for one in store] == [list(rows), list(rounded)] != [list(rows)] * 2


def test_a_damaged_segment_stops_neither_appends_nor_upkeep(path, caplog, monkeypatch):
    monkeypatch.setattr(compaction, "FAN_IN", 4)
    store = filled(path, [2])
    segment_files(path)[0].write_bytes(b"")
    for tag in range(1, 9):
        store.append(episode(tag, 2))
    assert len(caplog.records) == 1
    assert len(segment_files(path)) < 5
    store.delete([episode for problem in store.verify() for episode in problem.episodes])
    assert (len(inventory(store)), store.verify()) == (8, [])


def test_the_work_of_an_append_does_not_grow(store, path, monkeypatch):
    written, put = [], LocalStorage.put
    monkeypatch.setattr(
        LocalStorage, "put", lambda *call: [written.append(len(call[2])), put(*call)]
    )
    for tag in range(600):
        store.append({"x": np.random.default_rng(tag).random(50)})
    assert sum(written) < 2 * 600 * written[0]
    assert len(segment_files(path)) < 32


@pytest.mark.parametrize("capacity", [None, 200])
def test_endless_commits_keep_files_and_disk_use_bounded(path, monkeypatch, capacity):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 8)
    monkeypatch.setattr(log, "HISTORY", 20)
    monkeypatch.setattr(transaction, "_MAX_RETIRED", 8)
    store, sizes = trajstore.open(path, "x", capacity=capacity), []
    with store.writer(3) as writer:
        for t in range(500):
            writer.add({"x": np.full(3, t)}, done=[t % 5 == 0, t % 17 == 0, False])
            writer.flush()
            if t % 50 == 49:
                store._source.log.refresh()
                sizes.append(sum(len(os.listdir(path / folder)) for folder in ("log", "segments")))
    assert max(sizes) < 80
    assert store._source.log.state.stored_rows <= 1.5 * store.num_steps <= 1.5 * (capacity or 1500)
    assert trajstore.open(path).to_pandas().equals(store.to_pandas())
    assert store.verify() == []
    validate(path)


def test_what_a_crash_left_is_swept_up_by_itself(path, monkeypatch):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 4)
    store = filled(path, [1])
    names = [
        f"segments/{'a' * 32}.zarr.zip",
        f"log/{'a' * 32}.tmp",
        f"segments/{'b' * 32}.zarr.zip",
        "segments/mine",
        "log/upload.tmp",
    ]
    for name in names:
        (path / name).touch()
        os.utime(path / name, (0, time.time() - (0 if "bbb" in name else 7200)))
    for tag in range(1, 5):
        store.append(episode(tag, 1))
    assert [(path / name).exists() for name in names] == [False, False, True, True, True]
    store.vacuum()
    assert [(path / name).exists() for name in names] == [False, False, False, True, True]
