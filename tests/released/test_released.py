import shutil
from pathlib import Path

import pytest

import trajstore
from tests.episodes import assert_same
from tests.released import make_1


def check(store, listed):
    assert store.episode_ids.tolist() == [row[0] for row in listed]
    for episode, (_, tag, start, stop, complete) in zip(store, listed, strict=True):
        assert (episode.start, episode.complete, episode.attrs) == (
            start,
            complete,
            make_1.attrs(tag),
        )
        assert_same(episode.read(), make_1.columns(tag, range(start, stop)))
        assert_same(episode.final, make_1.final(tag, stop))
    assert store.episodes().total_reward.tolist() == [x["reward"].sum() for x in store]
    assert store.verify() == []


@pytest.mark.parametrize(
    ("name", "listed"), [("whole", make_1.LISTED), ("trimmed", make_1.TRIMMED)]
)
def test_format_1_reads_whole_and_can_be_written_on(tmp_path, name, listed):
    path = shutil.copytree(Path(__file__).parent / "1" / f"{name}.traj", tmp_path / name)
    check(trajstore.open(path, trusted=True), listed)
    store, last = trajstore.open(path, "a", trusted=True), listed[-1]
    store.compact()
    check(store, listed)
    assert store.append(store[last[0]]) == last[0] + 1
