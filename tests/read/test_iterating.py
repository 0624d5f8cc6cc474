"""A loop over short episodes reads several at a time."""

import pickle

import pytest

import trajstore
from tests.episodes import assert_holds, assert_same, columns, episode, filled, segment_files
from trajstore._read import stored_episode


@pytest.mark.parametrize("order", [iter, reversed])
def test_episodes_read_together_are_each_their_own(store, monkeypatch, order):
    monkeypatch.setattr(stored_episode, "BLOCK_BYTES", 20_000)
    lengths = [3, 1, 90, 4, 4, 9, 2, 7, 5, 8, 1, 1]
    store.extend(episode(tag, length) for tag, length in enumerate(lengths))
    store.delete([4])
    kept = []
    for stored in order(store):
        assert_holds(stored, stored.id, lengths[stored.id])
        stored.read()["action"][:] = -1
        kept.append(pickle.loads(pickle.dumps(stored)))
        assert_holds(stored, stored.id, lengths[stored.id])
    assert [stored.id for stored in kept] == list(order(store.episode_ids))
    for stored in kept:
        assert_holds(stored, stored.id, lengths[stored.id])


def test_only_a_loop_that_skips_nothing_reads_ahead(store, ranges_read):
    store.extend(episode(tag, 30) for tag in range(100))
    store[0]["obs/image"]
    reads, sizes = {}, {}
    for every in (1, 20):
        ranges_read.clear()
        for stored in store:
            if stored.id % every == 0:
                assert_same(stored["obs/image"], columns(stored.id, range(30))["obs"]["image"])
        reads[every], sizes[every] = len(ranges_read), sum(size for _, _, size in ranges_read)
    assert reads[1] < 10
    assert sizes[20] < sizes[1] / 4


def test_a_damaged_neighbour_harms_no_other_episode(path):
    filled(path, [3] * 5)
    segment_files(path)[3].write_bytes(b"")
    for stored in trajstore.open(path):
        if stored.id == 3:
            with pytest.raises(trajstore.CorruptionError, match="episode 3"):
                stored["action"]
        else:
            assert_holds(stored, stored.id, 3)
