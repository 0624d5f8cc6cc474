import shutil
from pathlib import Path

import pytest

import trajstore
from tests.columns.frames import number, read
from tests.episodes import assert_same
from tests.released import make_features
from tests.released.make_features import LENGTHS, columns
from trajstore._format import header

FOLDER = Path(__file__).parent / "features"


@pytest.fixture(params=[False, True], ids=["as written", "compacted"])
def opened(request, tmp_path):
    def opened(feature, at=None):
        path = shutil.copytree(FOLDER / f"{feature}.traj", tmp_path / str(at))
        store = trajstore.open(path, "a")
        assert feature in store._selection.state.features
        if request.param:
            store.compact()
            store.vacuum()
        assert store.verify() == []
        return trajstore.open(path, at=at)

    return opened


def check(episode, steps):
    assert_same(episode.read(columns=["action", "reward"]), columns(episode.id, steps))
    assert episode.final["action"] == 1000 * episode.id + steps.stop


def test_every_feature_has_a_store():
    assert {path.stem for path in FOLDER.iterdir()} == header.KNOWN_FEATURES


def test_time(opened):
    assert_same(opened("time")[1]["time"], make_features.times(1, range(4))["time"])


def test_zstd_dictionary(opened):
    assert_same(opened("zstd-dictionary")[0]["frame"], make_features.texture(0, range(200)))
    [file] = (FOLDER / "zstd-dictionary.traj/segments").iterdir()
    assert b"trajstore.zstd_dictionary" in file.read_bytes()


def test_video(opened):
    for episode, length in zip(opened("video"), LENGTHS, strict=True):
        for name in ("h264", "av1"):
            assert_same(read(episode[name]), number(episode.id, range(length)))


def test_attrs(opened):
    assert [x.attrs for x in opened("attrs")] == [{"tag": 0}, {"success": True}, {"tag": 2}]


def test_metadata(opened):
    assert opened("metadata").metadata == {"fps": 30, "names": {"action": ["grip"]}}


def test_trim(opened):
    store = opened("trim")
    check(store[0], range(3, 9))
    assert (store[0].start, store.episodes().total_reward[0]) == (3, sum(range(3, 9)) / 4)


def test_columns(opened):
    codes = columns(2, range(6))["action"]
    assert_same(opened("columns")[2].read(), {"command": codes, "twice": 2 * codes})


def test_values(opened):
    store = opened("values")
    check(store[0], range(11))
    assert [x["task"] for x in store] == [["lift"] * 11, ["fold"] * 4, ["push"] * 6]
    assert (store[1]["action"].tolist(), store[1].final["action"]) == ([-1] * 4, -1)
    assert store.episodes().total_reward[2] == store[2]["reward"].sum() == 15


def test_optional(opened):
    store = opened("optional")
    assert [x["grip"].tolist() for x in store] == [
        [0] * 11,
        [0, 1001, 0, 1003],
        [*range(2000, 2006)],
    ]
    assert [x.present("grip").sum() for x in store] == [0, 2, 6]


def test_signals(opened):
    store = opened("signals")
    assert_same(vars(store[2].signal("force")), vars(make_features.sensors(2, range(6))["force"]))
    assert store[2]["force"].tolist() == [2000, 0, 2020, 0, 2040, 0]
    assert store[2].present("force").tolist() == [True, False] * 3
    assert_same(read(store[0]["camera"]), number(0, [2, 4, 4, 6, 6, 8]))


def test_versions(opened):
    for at, ids in {None: [0, 2], "all": [0, 1, 2], "fewer": [1, 2]}.items():
        store = opened("versions", at)
        assert store.episode_ids.tolist() == ids
        for episode in store:
            check(episode, range(LENGTHS[episode.id]))
