"""Importing MCAP files and ROS bags: files, recordings, clocks and the job."""

import json
import shutil
import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pytest

import trajstore
from tests.convert.importing.bag_files import MS, ROS1, ROS2, START, picture, rig
from trajstore._app.cli import main
from trajstore._convert import import_source
from trajstore._convert.bags import containers
from trajstore._storage.local import LocalStorage

FORCE, CAMERA = "force/wrench/force", "camera/image"

WRITERS = {
    "ros1": lambda path, n: ROS1.write(path / "a.bag", rig(ROS1, n)),
    "ros1 bz2": lambda path, n: ROS1.write(path / "a.bag", rig(ROS1, n), "BZ2"),
    "ros1 lz4": lambda path, n: ROS1.write(path / "a.bag", rig(ROS1, n), "LZ4"),
    "mcap zstd": lambda path, n: ROS2.write_mcap(path / "a.mcap", rig(ROS2, n)),
    "mcap lz4": lambda path, n: ROS1.write_mcap(path / "a.mcap", rig(ROS1, n), compression="LZ4"),
    "mcap plain": lambda path, n: ROS2.write_mcap(
        path / "a.mcap", rig(ROS2, n), compression="NONE"
    ),
    "mcap flat": lambda path, n: ROS2.write_mcap(path / "a.mcap", rig(ROS2, n), use_chunking=False),
    "db3": lambda path, n: ROS2.write(path / "a", rig(ROS2, n)),
    "db3 file zstd": lambda path, n: ROS2.write(path / "a", rig(ROS2, n), "FILE"),
    "db3 message zstd": lambda path, n: ROS2.write(path / "a", rig(ROS2, n), "MESSAGE"),
}


@pytest.fixture
def small_parts(monkeypatch):
    """A small bag then passes through the job as a large one does."""
    monkeypatch.setattr(containers, "BLOCK_BYTES", 4000)
    monkeypatch.setattr(import_source, "PART_BYTES", 5000)


def check_rig(episode, frames=20, samples=None, start=START):
    steps = np.arange(frames)
    assert episode["time"].tolist() == (start + (20 + 100 * steps) * MS).tolist()
    assert episode[CAMERA][:, 0, 0].tolist() == [[step % 256, 100, 200] for step in steps]
    assert episode[FORCE][:, 0].tolist() == (2 + 10 * steps).tolist()
    force, numbers = episode.signal(FORCE), np.arange(samples or 10 * frames)
    assert force.times.tolist() == (start + numbers * 10 * MS).tolist()
    assert force.values[:, 0].tolist() == numbers.tolist()


@pytest.mark.parametrize("kind", WRITERS)
def test_every_container_gives_the_same_episode(tmp_path, kind, small_parts):
    store = trajstore.import_dataset(WRITERS[kind](tmp_path, 20), tmp_path / "store")
    assert list(store.schema) == ["time", CAMERA, FORCE, "force/wrench/torque"]
    assert len(store) == 1
    assert store[0].complete
    check_rig(store[0])
    assert store.metadata["fps"] == 10
    assert store.metadata["names"][FORCE] == ["x", "y", "z"]
    assert not store.verify()


def test_a_bag_is_streamed_and_read_from_a_url(tmp_path, web):
    for kind in ("db3", "ros1", "mcap zstd"):
        path = WRITERS[kind](tmp_path / kind[:3], 20)
        [episode] = trajstore.stream(f"{web.url}/{path.relative_to(tmp_path)}")
        check_rig(episode)


@pytest.mark.parametrize("kind", [x for x in WRITERS if "db3 " not in x])
@pytest.mark.parametrize("share", [0.31, 0.5, 0.62])
def test_a_recording_that_was_cut_off_gives_what_it_has(tmp_path, kind, share):
    path = WRITERS[kind](tmp_path, 200)
    file = path / "a.db3" if kind == "db3" else path
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    episode = trajstore.import_dataset(path, tmp_path / "store")[0]
    assert not episode.complete
    assert 20 < episode.length < 200
    check_rig(episode, episode.length, len(episode.signal(FORCE).times))


def test_a_ros1_recorder_that_was_killed_leaves_a_chunk_without_its_size(tmp_path):
    data = bytearray(WRITERS["ros1"](tmp_path, 20).read_bytes())
    at = data.index(b"index_pos=") + len("index_pos=")
    data[at : at + 8] = bytes(8)
    at = data.rindex(b"size=") + len("size=")
    size = int.from_bytes(data[at : at + 4], "little")
    data[at : at + 8] = bytes(8)
    (tmp_path / "b.bag.active").write_bytes(data[: at + 8 + size])
    episode = trajstore.import_dataset(tmp_path / "b.bag.active", tmp_path / "store")[0]
    assert not episode.complete
    check_rig(episode)


def test_a_database_is_read_with_its_log_and_its_folder_is_not_touched(tmp_path):
    path = WRITERS["db3"](tmp_path, 20)
    (path / "metadata.yaml").unlink()
    with closing(sqlite3.connect(path / "a.db3")) as database:
        rows = database.execute("SELECT * FROM messages WHERE id > 100").fetchall()
        database.executescript(
            "DELETE FROM messages WHERE id > 100; DROP TABLE message_definitions;"
            "PRAGMA journal_mode = WAL"
        )
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", rows)
        database.commit()
        killed = shutil.copytree(path, tmp_path / "killed")
    before = {file: file.read_bytes() for file in killed.iterdir()}
    episode = trajstore.import_dataset(killed, tmp_path / "store")[0]
    check_rig(episode)
    assert not episode.complete
    assert {file: file.read_bytes() for file in killed.iterdir()} == before


def test_damage_is_refused_by_name_or_skipped(tmp_path):
    for name in "abc":
        ROS2.write_mcap(tmp_path / f"bags/{name}.mcap", rig(ROS2), compression="NONE")
    data = bytearray((tmp_path / "bags/b.mcap").read_bytes())
    data[data.index(picture(7).tobytes())] ^= 1
    (tmp_path / "bags/b.mcap").write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match="b.mcap is damaged.*checksum.*skip"):
        trajstore.import_dataset(tmp_path / "bags", tmp_path / "store")
    store = trajstore.import_dataset(tmp_path / "bags", tmp_path / "store", missing="skip")
    assert [episode.attrs["recording"] for episode in store] == ["a.mcap", "c.mcap"]
    first = trajstore.plan_import(tmp_path / "bags", max_episodes=1)
    assert (first.episodes, list(first.left_out)) == (1, ["the last 2 episodes"])


@pytest.mark.parametrize("name", ["a.mcap", "a.bag", "a.db3"])
def test_a_file_of_another_kind_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"something else" * 100)
    with pytest.raises(trajstore.CorruptionError, match=f"{name} is damaged, or not of this"):
        trajstore.plan_import(tmp_path / name)


def test_a_split_bag_is_one_recording_and_numbered_takes_are_not(tmp_path, small_parts):
    messages = rig(ROS1)
    ROS1.write(tmp_path / "bags/a_2024-01-01-10-00-00_0.bag", messages[:77])
    ROS1.write(tmp_path / "bags/a_2024-01-01-10-00-01_1.bag", messages[77:])
    ROS1.write(tmp_path / "bags/take_0.bag", rig(ROS1, 5))
    ROS1.write(tmp_path / "bags/take_1.bag", rig(ROS1, 6, START + 5000 * MS))
    store = trajstore.import_dataset(tmp_path / "bags", tmp_path / "store")
    assert [episode.length for episode in store] == [20, 5, 6]
    check_rig(store[0])
    assert trajstore.plan_import(tmp_path / "bags", episode_by="file").episodes == 4


def test_hundreds_of_folders_are_searched(tmp_path):
    path = ROS2.write_mcap(tmp_path / "a.mcap", rig(ROS2, 1)[:1])
    for number in range(300):
        (folder := tmp_path / f"bags/take_{number}").mkdir(parents=True)
        shutil.copy(path, folder)
    assert trajstore.plan_import(tmp_path / "bags").episodes == 300


def test_the_files_that_a_ros2_bag_lists_are_one_recording(tmp_path):
    messages = rig(ROS2)
    ROS2.write_mcap(tmp_path / "bag/bag_0.mcap", messages[:77])
    names = ["bag/bag_0.mcap", "bag/bag_1.mcap"]
    described = {"rosbag2_bagfile_information": {"relative_file_paths": names}}
    (tmp_path / "bag/metadata.yaml").write_text(json.dumps(described))
    with pytest.raises(trajstore.MissingFileError, match="bag_1.mcap is missing"):
        trajstore.plan_import(tmp_path / "bag")
    ROS2.write_mcap(tmp_path / "bag/bag_1.mcap", messages[77:], metadata={"take": {"ok": "yes"}})
    [episode] = trajstore.import_dataset(tmp_path / "bag", tmp_path / "store")
    check_rig(episode)
    assert episode.attrs == {"take": {"ok": "yes"}, "recording": "bag"}


@pytest.mark.parametrize("workers", [1, 2])
def test_a_topic_that_only_some_recordings_have_is_absent_in_the_others(
    tmp_path, workers, small_parts
):
    said = [("/said", START + 250 * MS, ROS2.text("go"))]
    ROS2.write(tmp_path / "bags/monday/first", rig(ROS2), empty=["/said", "/unused"])
    ROS2.write_mcap(tmp_path / "bags/tuesday/a.mcap", rig(ROS2, 5) + said)
    ROS1.write(tmp_path / "bags/tuesday/b.bag", rig(ROS1))
    store = trajstore.import_dataset(tmp_path / "bags", tmp_path / "store", workers=workers)
    assert [int(episode.present("said/data").sum()) for episode in store] == [0, 2, 0]
    assert store[1]["said/data"][3:] == ["go", "go"]
    check_rig(store[2])
    assert store.metadata["import"]["left_out"] == {"unused": "it has no messages"}


@pytest.mark.parametrize("order", ["by topic", "shuffled", "backwards"])
def test_messages_may_lie_in_any_order(tmp_path, order, small_parts):
    messages = rig(ROS2)
    if order == "shuffled":
        messages = [messages[at] for at in np.random.default_rng(0).permutation(len(messages))]
    messages = sorted(messages, key=lambda x: x[0]) if order == "by topic" else messages[::-1]
    path = ROS2.write_mcap(tmp_path / "a.mcap", messages)
    check_rig(trajstore.import_dataset(path, tmp_path / "store")[0])


@pytest.mark.parametrize("by_topic", [False, True])
def test_memory_does_not_grow_with_the_recording(tmp_path, monkeypatch, by_topic):
    monkeypatch.setattr(containers, "BLOCK_BYTES", 200_000)
    monkeypatch.setattr(import_source, "PART_BYTES", 400_000)
    messages = [
        (topic, time, ROS2.image(time, picture(number, 100, 100)))
        for number, time in enumerate(range(START, START + 400 * 10 * MS, 10 * MS))
        for topic in ("/left", "/right")
    ]
    path = ROS2.write_mcap(tmp_path / "a.mcap", sorted(messages, key=lambda x: by_topic and x[0]))
    trajstore.import_dataset(path, tmp_path / "warm")
    tracemalloc.start()
    try:
        store = trajstore.import_dataset(path, tmp_path / "store")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 800 * 30_000 / 4
    assert store[0]["right"][:, 0, 0, 0].tolist() == [number % 256 for number in range(400)]


@pytest.mark.parametrize("failing", [0, 1, 3, 4])
def test_an_import_that_stops_within_a_recording_goes_on(
    tmp_path, monkeypatch, small_parts, failing
):
    for name, frames in (("a", 2), ("b", 20), ("c", 20)):
        ROS2.write_mcap(tmp_path / f"bags/{name}.mcap", rig(ROS2, frames))
    put, calls = LocalStorage.put, iter(range(1000))

    def failing_put(*args):
        if next(calls) == failing:
            raise KeyboardInterrupt
        put(*args)

    monkeypatch.setattr(LocalStorage, "put", failing_put)
    with pytest.raises(KeyboardInterrupt):
        trajstore.import_dataset(tmp_path / "bags", tmp_path / "store")
    with pytest.raises(trajstore.StoreNotFoundError, match="unfinished"):
        trajstore.open(tmp_path / "store")
    store = trajstore.import_dataset(tmp_path / "bags", tmp_path / "store")
    for episode, frames in zip(store, (2, 20, 20), strict=True):
        check_rig(episode, frames)
    assert not store.verify()


def test_the_clock_is_a_topic_or_a_rate(tmp_path, small_parts):
    path = ROS2.write_mcap(tmp_path / "a.mcap", rig(ROS2))
    [episode] = trajstore.import_dataset(path, tmp_path / "force", clock="/force")
    assert episode.present(CAMERA).tolist() == [False] * 2 + [True] * 198
    assert episode[CAMERA][2:, 0, 0, 0].tolist() == [step // 10 for step in range(198)]
    assert len(episode.signal(CAMERA).times) == 20
    store = trajstore.import_dataset(path, tmp_path / "rate", clock=30)
    assert store[0]["time"].tolist() == [START + round(step * 10**9 / 30) for step in range(60)]
    assert store.metadata["fps"] == 30
    assert trajstore.plan_import(path, exclude="/camera").lengths == [200]
    assert trajstore.plan_import(path, exclude="/camera", clock="camera/image").lengths == [20]
    with pytest.raises(trajstore.ArgumentError, match="no such topic.*'/force'"):
        trajstore.plan_import(path, clock="/wrist")
    for clock in (0, -1, True, float("nan"), "", [30]):
        with pytest.raises(trajstore.ArgumentError, match="takes a topic, or a rate"):
            trajstore.plan_import(path, clock=clock)
    with pytest.raises(trajstore.ArgumentError, match="limit is 20,000,000"):
        trajstore.plan_import(path, clock=1e8)


def test_a_recording_without_the_clock_is_refused_by_name(tmp_path):
    ROS2.write_mcap(tmp_path / "bags/a.mcap", rig(ROS2))
    ROS2.write_mcap(tmp_path / "bags/b.mcap", [x for x in rig(ROS2) if x[0] == "/force"])
    assert trajstore.plan_import(tmp_path / "bags").lengths == [200, 200]
    with pytest.raises(trajstore.SchemaError, match="b.mcap: it has no message of /camera/image"):
        trajstore.plan_import(tmp_path / "bags", clock="/camera/image")


@pytest.mark.parametrize(
    ("stamp", "why"),
    [
        (lambda time: 0, "are zero"),
        (lambda time: START, "do not rise"),
        (lambda time: 2 * START - time, "do not rise"),
        (lambda time: time - 43_000 * MS, "differ by 43.0 s"),
    ],
)
def test_doubtful_headers_give_way_to_the_log(tmp_path, stamp, why):
    times = range(START, START + 500 * MS, 50 * MS)
    odd = [("/odd", time, ROS2.force(stamp(time), 0)) for time in times]
    path = ROS2.write_mcap(tmp_path / "a.mcap", rig(ROS2) + odd)
    store = trajstore.import_dataset(path, tmp_path / "store")
    check_rig(store[0], start=START + 3 * MS)
    assert store[0].signal("odd/header/stamp").values.tolist() == list(map(stamp, times))
    assert why in " ".join(store.metadata["import"]["decisions"])
    check_rig(trajstore.import_dataset(path, tmp_path / "without", exclude="/odd")[0])


def test_headers_of_another_year_count_unless_a_topic_has_none(tmp_path):
    messages = rig(ROS2, lag=10**17)
    [episode] = trajstore.stream(ROS2.write_mcap(tmp_path / "a.mcap", messages))
    check_rig(episode)
    messages.append(("/said", START + 10**17, ROS2.text("go")))
    [episode] = trajstore.stream(ROS2.write_mcap(tmp_path / "b.mcap", messages))
    check_rig(episode, start=START + 10**17)


def test_a_sensor_that_stops_is_absent_and_the_plan_shows_it(tmp_path):
    lost = range(START + 500 * MS, START + 1500 * MS)
    messages = [x for x in rig(ROS2) if x[0] != "/force" or x[1] not in lost]
    path = ROS2.write_mcap(tmp_path / "a.mcap", [("/said", START, ROS2.text("go")), *messages])
    plan = trajstore.plan_import(path)
    assert plan.topics["/force"] == {
        "type": "geometry_msgs/msg/WrenchStamped",
        "recordings": 1,
        "clock": "header",
        "frame_id": "base",
        "messages": 100,
        "rate": 100,
        "gaps": 1,
        "longest_gap": 1.01,
        "greatest_age": 0.93,
        "max_age": 0.25,
    }
    line = "/force 100 100.0 Hz 1, up to 1.010 s header 0.930 s 0.25 s"
    assert line in " ".join(str(plan).split())
    [episode] = trajstore.import_dataset(path, tmp_path / "store")
    assert np.flatnonzero(~episode.present(FORCE)).tolist() == list(range(8, 15))
    assert episode.present("said/data").all()


@pytest.mark.parametrize("encoding", [trajstore.Video(), trajstore.Jpeg(), None])
def test_topics_are_chosen_renamed_and_encoded(tmp_path, encoding, small_parts):
    path = ROS2.write_mcap(tmp_path / "a.mcap", rig(ROS2))
    store = trajstore.import_dataset(
        path,
        tmp_path / "store",
        clock=25,
        rename={"/camera/image": "top", "/force/wrench/force": "observation/state"},
        columns=["top", "observation"],
        encodings={"top": encoding},
    )
    assert list(store.schema) == ["time", "top", "observation/state"]
    assert store.metadata["names"] == {"observation/state": ["x", "y", "z"]}
    assert store[0].present("top")[1:].all()
    expected = np.array([picture((40 * step - 20) // 100) for step in range(1, 50)])
    assert np.abs(store[0]["top"][1:].astype(int) - expected).max() <= (6 if encoding else 0)


def test_the_command_line_takes_a_clock(tmp_path, capsys):
    path = str(ROS2.write_mcap(tmp_path / "a.mcap", rig(ROS2)))
    main(["import", path, "--dry-run", "--clock", "/force", "--columns", "/force"])
    assert "Lengths: 200" in capsys.readouterr().out
    main(["import", path, str(tmp_path / "store"), "--clock", "12.5"])
    assert trajstore.open(tmp_path / "store").num_steps == 25


@pytest.mark.parametrize(
    ("name", "steps", "column", "messages"),
    [
        ("pose_imu_ros2", 1565, "imu/angular_velocity", 1565),
        ("pr2_joint_states", 1598, "joint_states/position", 1598),
        ("svo_camera_imu", 10, "Rig/pose/position", 42),
        ("two_cameras", 4, "dvs1/image_raw", 3),
    ],
)
def test_real_bags(samples, tmp_path, name, steps, column, messages):
    store = trajstore.import_dataset(samples / "bags" / name, tmp_path / "store")
    [episode] = store
    assert (episode.length, episode.complete) == (steps, True)
    assert len(episode.signal(column).values) == messages
    assert not store.verify()
