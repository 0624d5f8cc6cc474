import numpy as np
import pytest

import trajstore
from tests.convert.importing.bag_files import MS, ROS2, START, picture, write_mcap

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
