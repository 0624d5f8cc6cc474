"""Importing a bag

The bag is one uncompressed MCAP file: two cameras of 640x480 at 30 Hz, seven joints at 200 Hz and
a force sensor at 1 kHz. The frames are synthetic, with a sensor's noise. The libraries read and
decode each message once, and write nothing. An import reads the bag twice, and writes and syncs
the store. By default it also encodes raw frames as PNG. Each figure is a single run.
"""

import io
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from mcap.reader import make_reader
from mcap.writer import CompressionType, Writer
from mcap_ros2.decoder import DecoderFactory
from PIL import Image
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import trajstore
from benchmarks.measure import as_much, in_new_process, megabytes, size_on_disk, table, timed

GIGABYTES = float(os.environ.get("BAG_GIGABYTES", 3))
HEIGHT, WIDTH = 480, 640


def run(folder: Path) -> None:
    rows = []
    for cameras, encodings in [("JPEG", {}), ("raw", {}), ("raw", {"left": None, "right": None})]:
        if not (bag := folder / f"{cameras}.mcap").exists():
            record(bag, cameras == "raw", GIGABYTES)
        libraries = [timed(lambda: read(bag)) for read in (with_mcap, with_rosbags)]  # noqa: B023
        seconds, peak = in_new_process(imported, bag, folder / "store", encodings)
        rows.append(
            [
                f"{cameras} frames" + ", stored uncompressed" * bool(encodings),
                f"{bag.stat().st_size / 1e9:.1f} GB",
                f"{size_on_disk(folder / 'store') / 1e9:.1f} GB",
                f"{seconds:.1f} s",
                *(f"{other:.1f} s ({as_much(seconds / other)})" for other in libraries),
                f"{peak:,.0f} MB",
            ]
        )
        shutil.rmtree(folder / "store")
    header = ["two cameras", "bag", "store", "trajstore", "mcap alone", "rosbags alone", "memory"]
    table("Importing a bag", header, rows)


def imported(bag: Path, dest: Path, encodings: dict[str, Any]) -> tuple[float, float]:
    seconds = timed(lambda: trajstore.import_dataset(bag, dest, encodings=encodings))
    return seconds, megabytes("VmHWM")


def with_mcap(bag: Path) -> None:
    with bag.open("rb") as file:
        for _ in make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages():
            pass


def with_rosbags(bag: Path) -> None:
    with AnyReader([bag]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


def frames(count: int) -> list[np.ndarray]:
    """Smooth pictures with a sensor's noise."""
    generator = np.random.default_rng(0)
    coarse = generator.integers(20, 236, (count, 12, 16, 3), np.uint8)
    smooth = [Image.fromarray(x).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC) for x in coarse]
    noisy = (np.asarray(x) + generator.normal(0, 3, (HEIGHT, WIDTH, 3)) for x in smooth)
    return [x.clip(0, 255).astype(np.uint8) for x in noisy]


def record(path: Path, is_raw: bool, gigabytes: float) -> None:
    """Two cameras at 30 Hz, seven joints at 200 Hz, and a force sensor at 1 kHz."""
    ros, generator = get_typestore(Stores.ROS2_HUMBLE), np.random.default_rng(0)

    def new(kind: str, *fields: Any) -> Any:
        return ros.types[kind.replace("/", "/msg/")](*fields)

    pictures = []
    for frame in frames(31):
        Image.fromarray(frame).save(file := io.BytesIO(), "jpeg", quality=95)
        raw = "sensor_msgs/Image", HEIGHT, WIDTH, "rgb8", 0, 3 * WIDTH, frame.ravel()
        jpeg = "sensor_msgs/CompressedImage", "jpeg", np.frombuffer(file.getvalue(), np.uint8)
        pictures.append(raw if is_raw else jpeg)
    names, channels = [f"joint_{number}" for number in range(7)], {}
    with path.open("wb") as out:
        writer = Writer(out, compression=CompressionType.NONE)
        writer.start("ros2")
        tick = 0
        while out.tell() < gigabytes * 1e9:
            time = 1_700_000_000 * 10**9 + tick * 10**6
            header = new(
                "std_msgs/Header", new("builtin_interfaces/Time", *divmod(time, 10**9)), "a"
            )
            vectors = (new("geometry_msgs/Vector3", *x) for x in generator.normal(size=(2, 3)))
            wrench = new("geometry_msgs/Wrench", *vectors)
            messages = {"/force": new("geometry_msgs/WrenchStamped", header, wrench)}
            if tick % 5 == 0:
                values = generator.normal(size=(3, 7))
                messages["/joint_states"] = new("sensor_msgs/JointState", header, names, *values)
            if tick % 100 in (0, 33, 67):
                for number, topic in enumerate(["/left", "/right"]):
                    kind, *fields = pictures[(tick + number) % len(pictures)]
                    messages[topic] = new(kind, header, *fields)
            for topic, message in messages.items():
                kind = message.__msgtype__
                if topic not in channels:
                    text = ros.generate_msgdef(kind, ros_version=2)[0].encode()
                    schema = writer.register_schema(kind, "ros2msg", text)
                    about = {"offered_qos_profiles": ""}
                    channels[topic] = writer.register_channel(topic, "cdr", schema, about)
                data = bytes(ros.serialize_cdr(message, kind))
                writer.add_message(channels[topic], time, data, time)
            tick += 1
        writer.finish()
