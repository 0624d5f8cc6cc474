import re

import numpy as np
import pytest

import trajstore
from tests.convert.importing.bag_files import MS, ROS2, START, picture, write_mcap
from trajstore._app.cli import main

TYPES = ROS2.store.types


def header(time, frame=""):
    return TYPES["std_msgs/msg/Header"](
        TYPES["builtin_interfaces/msg/Time"](*divmod(time, 10**9)), frame
    )


def joint(name, milliseconds):
    none = np.empty(0)
    for x in milliseconds:
        time, position = START + x * MS, np.array([float(x)])
        state = TYPES["sensor_msgs/msg/JointState"](header(time), [name], position, none, none)
        yield "/js", time, state


def frame(name, milliseconds, topic="/tf"):
    def make(kind, *fields):
        return TYPES[f"geometry_msgs/msg/{kind}"](*fields)

    pose = make("Transform", make("Vector3", 0, 0, 0), make("Quaternion", 0, 0, 0, 1))
    for time in (START + x * MS for x in milliseconds):
        stamped = make("TransformStamped", header(time, "w"), name, pose)
        yield topic, time, TYPES["tf2_msgs/msg/TFMessage"]([stamped])


def five_seconds(tmp_path, *messages):
    """The plan's topics and the episode, with a step each 0.1 s."""
    ends = [("/said", START + x * MS, ROS2.text("go")) for x in (0, 4900)]
    path = ROS2.write_mcap(tmp_path / "a.mcap", sorted([*ends, *messages], key=lambda x: x[1]))
    store = trajstore.import_dataset(path, tmp_path / "store", clock=10)
    return store.metadata["import"]["topics"], store[0]


def last_step(episode, name):
    return np.flatnonzero(episode.present(name))[-1]


def test_a_joint_that_stops_is_absent_and_the_others_lose_nothing(tmp_path):
    arm, gripper = joint("arm", range(0, 4901, 10)), joint("grip", range(1, 402, 100))
    topics, episode = five_seconds(tmp_path, *arm, *gripper)
    assert last_step(episode, "js/grip/position") == 9
    assert episode["js/position"][:, 0].tolist() == list(range(0, 4901, 100))
    assert topics["/js"]["greatest_age"] == 4.499


def test_two_publishers_of_joints_have_no_gaps_and_are_absent_once_both_stop(tmp_path):
    both = *joint("arm", range(0, 2000, 10)), *joint("grip", range(1, 2000, 10))
    topics, episode = five_seconds(tmp_path, *both)
    assert (topics["/js"]["gaps"], topics["/js"]["max_age"]) == (0, 0.25)
    assert episode["js/position"].shape == (50, 2)
    assert last_step(episode, "js/position") == 22


@pytest.mark.parametrize(
    ("frames", "last"), [(range(10), 14), ([0, 1, 3, 7, 8, 10, 14, 15, 17], 37), ([0], 10)]
)
def test_a_camera_that_stops_is_absent_however_few_or_uneven_its_frames(tmp_path, frames, last):
    image, pixels = TYPES["sensor_msgs/msg/Image"], picture(0).ravel()
    times = [START + x * 100 * MS for x in frames]
    messages = [("/cam", x, image(header(x), 8, 12, "rgb8", 0, 36, pixels)) for x in times]
    assert last_step(five_seconds(tmp_path, *messages)[1], "cam") == last


def test_a_transform_that_stops_is_absent_unless_it_is_static(tmp_path):
    moving = *frame("arm", range(0, 4901, 10)), *frame("cup", range(0, 1001, 20))
    topics, episode = five_seconds(tmp_path, *moving, *frame("desk", [0], "/tf_static"))
    assert last_step(episode, "tf/w/cup/rotation") == 12
    assert episode.present("tf/w/arm/rotation").all()
    assert episode.present("tf_static/w/desk/rotation").all()
    assert topics["/tf"]["greatest_age"] == 3.9


def test_a_null_in_json_is_no_sample(tmp_path):
    texts = [b'{"a": 1, "b": 1.0}', b'{"a": 2, "b": null}']
    messages = [("/t", START + number * MS, text) for number, text in enumerate(texts)]
    write_mcap(tmp_path / "a.mcap", {"/t": ("x", "jsonschema", b"{}", "json")}, messages)
    [episode] = trajstore.import_dataset(tmp_path / "a.mcap", tmp_path / "store")
    assert episode["t/b"].tolist() == [1.0, 1.0]
    assert len(episode.signal("t/b").times) == 1


def test_a_topic_may_be_given_its_own_age_limit(tmp_path):
    ends = [("/said", START + x * MS, ROS2.text("go")) for x in (0, 4900)]
    path = ROS2.write_mcap(
        tmp_path / "a.mcap", [ends[0], *joint("arm", range(0, 200, 20)), ends[1]]
    )
    signals = {"/js": None, "said": 0.5}
    store = trajstore.import_dataset(path, tmp_path / "a", clock=10, signals=signals)
    assert store[0].present("js/position").all()
    assert np.flatnonzero(store[0].present("said/data")).tolist() == [*range(6), 49]
    assert store.metadata["import"]["topics"]["/js"]["max_age"] is None

    options = ["--clock", "10", "--signals", "/js=none", "/said=0.5"]
    assert main(["import", str(path), str(tmp_path / "b"), *options]) == 0
    assert trajstore.open(tmp_path / "b").schema == store.schema
    with pytest.raises(trajstore.ArgumentError, match="names 'sj', but the topics are"):
        trajstore.plan_import(path, signals={"/sj": None})


@pytest.mark.parametrize(
    ("said", "silence"),
    [(range(10), "4.0"), ([*range(10), *range(29, 50)], "2.0"), (range(45), "")],
)
def test_the_plan_tells_of_a_clock_that_falls_silent(tmp_path, said, silence):
    clock = [("/said", START + x * 100 * MS, ROS2.text("go")) for x in said]
    messages = sorted([*clock, *joint("arm", range(0, 4901, 10))], key=lambda x: x[1])
    plan = trajstore.plan_import(ROS2.write_mcap(tmp_path / "a.mcap", messages), clock="/said")
    assert re.findall("/said is silent for (.*) s of a.mcap", str(plan)) == [silence] * bool(
        silence
    )


def test_joints_without_names_keep_their_order(tmp_path):
    none, times = np.empty(0), [START + x * 100 * MS for x in range(3)]
    state = TYPES["sensor_msgs/msg/JointState"]
    messages = [("/js", x, state(header(x), [], np.array([1.0, 2]), none, none)) for x in times]
    store = trajstore.import_dataset(ROS2.write_mcap(tmp_path / "a.mcap", messages), tmp_path / "a")
    assert store[0]["js/position"].tolist() == [[1, 2]] * 3


def test_joints_in_another_order_are_not_appended(tmp_path):
    def bag(name, positions):
        return ROS2.write_mcap(tmp_path / name, [("/js", START, ROS2.joints(START, positions))])

    monday, tuesday = bag("a.mcap", {"hip": 1, "knee": 2}), bag("b.mcap", {"knee": 2, "hip": 1})
    store = trajstore.open(trajstore.import_dataset(monday, tmp_path / "a").path, "a")
    other = trajstore.import_dataset(tuesday, tmp_path / "b")
    for add, given in [
        (store.extend, trajstore.stream(tuesday)),
        (store.extend, other),
        (store.append, other[0][:1]),
        (store.append, other[0] | {"time": other[0]["time"]}),
    ]:
        with pytest.raises(
            trajstore.SchemaError, match=r"'knee' at js/position\[0\], and the store"
        ):
            add(given)
    times, values = (signal := other[0].signal("js/position")).times, signal.values[:, ::-1]
    store.append(other[0] | {"js/position": trajstore.Signal(times, values)})
    store.extend(trajstore.stream(monday))
    assert [episode["js/position"].tolist() for episode in store] == [[[1, 2]]] * 3
