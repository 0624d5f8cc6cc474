"""Writes bags with the libraries' own writers. A message is (topic, time in the log, message)."""

import io

import numpy as np
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

START = 1_700_000_000 * 10**9 + 1
MS = 10**6

_EXTRA = {
    "foxglove_msgs/msg/CompressedVideo": (
        "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format"
    ),
    "tf2_msgs/msg/TFMessage": "geometry_msgs/TransformStamped[] transforms",
}


class Ros:
    """Makes and writes the messages of ROS 1 or ROS 2."""

    def __init__(self, version):
        self.version = version
        self.store = get_typestore(Stores.ROS1_NOETIC if version == 1 else Stores.ROS2_HUMBLE)
        for name, text in _EXTRA.items():
            if name not in self.store.types:
                self.store.register(get_types_from_msg(text, name))

    def new(self, kind, *args, **fields):
        return self.store.types[kind.replace("/", "/msg/")](*args, **fields)

    def time(self, time):
        return self.new("builtin_interfaces/Time", *divmod(int(time), 10**9))

    def header(self, time, frame="base"):
        return self.new("std_msgs/Header", *[0] * (self.version == 1), self.time(time), frame)

    def text(self, text):
        return self.new("std_msgs/String", text)

    def vector(self, *values):
        return self.new("geometry_msgs/Vector3", *map(float, values))

    def force(self, time, value):
        wrench = self.new("geometry_msgs/Wrench", self.vector(value, 1, 2), self.vector(3, 4, 5))
        return self.new("geometry_msgs/WrenchStamped", self.header(time), wrench)

    def joints(self, time, positions, efforts=()):
        arrays = (np.array(list(x), float) for x in (positions.values(), (), efforts))
        return self.new("sensor_msgs/JointState", self.header(time), list(positions), *arrays)

    def image(self, time, pixels, encoding="rgb8", padding=0):
        rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
        rows = np.pad(rows, [(0, 0), (0, padding)], constant_values=77)
        about = (*pixels.shape[:2], encoding, int(pixels.dtype.byteorder == ">"), rows.shape[1])
        return self.new("sensor_msgs/Image", self.header(time), *about, rows.ravel())

    def compressed(self, time, file, format="jpeg"):
        data = np.frombuffer(file, np.uint8)
        return self.new("sensor_msgs/CompressedImage", self.header(time), format, data)

    def video(self, time, packet, format="h264"):
        data = np.frombuffer(packet, np.uint8)
        return self.new("foxglove_msgs/CompressedVideo", self.time(time), "camera", data, format)

    def serialize(self, message, **options):
        serialize = self.store.serialize_ros1 if self.version == 1 else self.store.serialize_cdr
        return bytes(serialize(message, message.__msgtype__, **options))

    def write(self, path, messages, compression=None, empty=()):
        """A ROS 1 bag, or the folder of a ROS 2 bag with SQLite."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.version == 1:
            writer = rosbag1.Writer(path)
            writer.chunk_threshold = 4096
            if compression:
                writer.set_compression(writer.CompressionFormat[compression])
        else:
            writer = rosbag2.Writer(path, version=8)
            if compression:
                mode = rosbag2.CompressionMode[compression]
                writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
        kinds = dict.fromkeys(empty, "std_msgs/msg/String")
        kinds |= {topic: message.__msgtype__ for topic, _, message in messages}
        with writer:
            ids = {x: writer.add_connection(x, kinds[x], typestore=self.store) for x in kinds}
            for topic, time, message in messages:
                writer.write(ids[topic], time, self.serialize(message))
        return path

    def write_mcap(self, path, messages, serializing=(), **options):
        language, encoding = ("ros1msg", "ros1") if self.version == 1 else ("ros2msg", "cdr")
        channels = {}
        for topic, kind in {topic: x.__msgtype__ for topic, _, x in messages}.items():
            text = self.store.generate_msgdef(kind, ros_version=self.version)[0]
            name = kind.replace("/msg/", "/") if self.version == 1 else kind
            channels[topic] = name, language, text.encode(), encoding
        raw = [(topic, time, self.serialize(x, **dict(serializing))) for topic, time, x in messages]
        return write_mcap(path, channels, raw, **options)


def write_mcap(path, channels, messages, compression="ZSTD", metadata=(), **options):
    """`channels` has each topic's type, the language and bytes of its definition, and encoding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = McapWriter(file, 4096, CompressionType[compression], **options)
        writer.start()
        ids = {
            topic: writer.register_channel(topic, encoding, writer.register_schema(*schema))
            for topic, (*schema, encoding) in channels.items()
        }
        for name, values in dict(metadata).items():
            writer.add_metadata(name, values)
        for topic, time, data in messages:
            writer.add_message(ids[topic], time, data, time)
        writer.finish()
    return path


ROS1, ROS2 = Ros(1), Ros(2)


def picture(number, height=8, width=12):
    """Its red tells its number."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[...] = number % 256, 100, 200
    return pixels


def file_of(pixels, format):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def rig(ros, frames=20, start=START, lag=3 * MS):
    """A camera at 10 Hz and a force sensor at 100 Hz, whose values are their numbers."""
    messages = []
    for number in range(10 * frames):
        time = start + number * 10 * MS
        messages.append(("/force", time + lag, ros.force(time, number)))
        if number % 10 == 2:
            messages.append(("/camera/image", time + lag, ros.image(time, picture(number // 10))))
    return messages
