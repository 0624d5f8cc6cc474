"""Write six ROS 2 bags of a toy arm that reaches for a red block. One has a frozen camera."""

import argparse
from pathlib import Path

import numpy as np
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

ROS = get_typestore(Stores.ROS2_HUMBLE)
Time, Header = ROS.types["builtin_interfaces/msg/Time"], ROS.types["std_msgs/msg/Header"]
Image, JointState = ROS.types["sensor_msgs/msg/Image"], ROS.types["sensor_msgs/msg/JointState"]
TOPICS = {"/camera/image_raw": Image, "/joint_states": JointState, "/joint_commands": JointState}
JOINTS, NOTHING = ["shoulder", "elbow"], np.empty(0)
FROZEN_TAKE = 4


def picture(block: np.ndarray, hand: np.ndarray) -> np.ndarray:
    """A red block and a white hand, in BGR."""
    frame = np.full((64, 64, 3), 60, np.uint8)
    for position, radius, colour in ((block, 6, (40, 60, 230)), (hand, 3, (255, 255, 255))):
        row, column = (32 + 24 * position).astype(int)
        frame[row - radius : row + radius, column - radius : column + radius] = colour
    return frame


def record_take(path: Path, take: int) -> None:
    """Six seconds: the joints and their commands at 100 Hz, and the camera at 10 Hz."""
    generator = np.random.default_rng(take)
    with Writer(path, version=9, storage_plugin=StoragePlugin.MCAP) as bag:
        connections = {
            topic: bag.add_connection(topic, kind.__msgtype__, typestore=ROS)
            for topic, kind in TOPICS.items()
        }
        hand = np.zeros(2)
        for tick in range(600):
            if tick % 100 == 0:
                block = generator.uniform(-1, 1, 2)
            if take != FROZEN_TAKE or tick < 200:
                frame = picture(block, hand)
            command = hand + 0.2 * (block - hand)
            time = (1_700_000_000 + 60 * take) * 10**9 + tick * 10**7
            header = Header(Time(*divmod(time, 10**9)), "base")
            messages = {
                "/joint_states": JointState(header, JOINTS, hand, NOTHING, NOTHING),
                "/joint_commands": JointState(header, JOINTS, command, NOTHING, NOTHING),
            }
            if tick % 10 == 0:
                messages["/camera/image_raw"] = Image(header, 64, 64, "bgr8", 0, 192, frame.ravel())
            for topic, message in messages.items():
                bag.write(connections[topic], time, ROS.serialize_cdr(message, message.__msgtype__))
            hand = hand + 0.1 * (command - hand)


def record(folder: Path) -> Path:
    for take in range(6):
        record_take(folder / f"take_{take}", take)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    record(parser.parse_args().folder)
