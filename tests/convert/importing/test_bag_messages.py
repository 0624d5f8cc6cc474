"""How the messages of bags become columns."""

import base64
import json
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2
from rosbags.interfaces import Nodetype

import trajstore
from tests.convert.importing.bag_files import (
    MS,
    ROS1,
    ROS2,
    START,
    file_of,
    picture,
    write_mcap,
)
from trajstore._convert import h264, import_source
from trajstore._convert.bags import containers


def at(number):
    return START + number * 100 * MS


def imported(tmp_path, messages, ros=ROS2, **options):
    """The store of a bag in which the topic `/t` has these messages."""
    path = ros.write_mcap(tmp_path / "a.mcap", [("/t", at(n), x) for n, x in enumerate(messages)])
    return trajstore.import_dataset(path, tmp_path / "store", **options)


def random_value(ros, description, generator):
    """A value for a field as rosbags describes it."""
    kind, about = description
    if kind.name == "NAME":
        if about.startswith("builtin_interfaces"):
            return ros.store.types[about](*generator.integers(10**9, size=2).tolist())
        fields = ros.store.fielddefs[about][1]
        return ros.store.types[about](*(random_value(ros, x, generator) for _, x in fields))
    if kind.name == "BASE":
        if about[0] == "string":
            return "é" + "ab"[generator.integers(2)] * generator.integers(3)
        value = generator.integers(2 if about[0] == "bool" else 100)
        return {"bool": bool, "float32": float, "float64": float}.get(about[0], int)(value)
    item, length = about
    count = (
        length if kind.name == "ARRAY" else generator.integers(min(3, length + 1 if length else 3))
    )
    items = [random_value(ros, item, generator) for _ in range(count)]
    if item[0].name == "NAME" or item[1][0] == "string":
        return items
    return np.array(items, {"byte": "uint8", "char": "uint8"}.get(item[1][0], item[1][0]))


def plain(value, keys):
    """The field of a message at the path `keys`, as nested lists."""
    if isinstance(value, list | np.ndarray):
        return [plain(item, keys) for item in value]
    if keys:
        return plain(getattr(value, keys[0]), keys[1:])
    if hasattr(value, "structure_needs_at_least_one_member"):
        return True
    if hasattr(value, "nanosec"):
        return value.sec * 10**9 + value.nanosec
    if hasattr(value, "x"):
        return [getattr(value, axis) for axis in "xyzw" if hasattr(value, axis)]
    return value


@pytest.mark.parametrize(
    ("ros", "serializing"), [(ROS1, {}), (ROS2, {}), (ROS2, {"little_endian": False})]
)
def test_every_standard_type_gives_the_values_that_were_written(tmp_path, ros, serializing):
    special = ("Image", "JointState", "TFMessage", "Video")
    kinds = [kind for kind in ros.store.types if not kind.endswith(special)]
    generator, name = np.random.default_rng(0), Nodetype.NAME
    written = {
        kind.replace("/msg/", "."): [random_value(ros, (name, kind), generator) for _ in range(5)]
        for kind in kinds
    }
    messages = [(topic, at(n), x) for topic in written for n, x in enumerate(written[topic])]
    [episode] = trajstore.stream(ros.write_mcap(tmp_path / "a.mcap", messages, serializing))
    assert len(episode) > 0.95 * len(written) > 100  # A few have only empty arrays.
    for column in set(trajstore.plan_import(tmp_path / "a.mcap").columns) - {"time"}:
        topic, *keys = column.split("/")
        values = [np.asarray(x).tolist() if hasattr(x, "dtype") else x for x in episode[column]]
        assert values == plain(written[topic], keys), column


def test_arrays_are_tensors_unless_their_length_varies(tmp_path):
    joys = [
        ROS2.new("sensor_msgs/Joy", ROS2.header(at(n)), np.float32([n, 1]), np.int32(range(n)))
        for n in range(3)
    ]
    store = imported(tmp_path, joys)
    assert {name: str(column) for name, column in store.schema.items()} == {
        "time": "int64",
        "t/axes": "float32[2] signal",
        "t/buttons": "int32[*] signal",
    }
    assert [x.tolist() for x in store[0]["t/buttons"]] == [[], [0], [0, 1]]


def test_definitions_are_read_as_people_write_them(tmp_path):
    line = "=" * 80
    definition = (
        "# A comment = x\r\nint32 lower=3\r\nstring NOTE = a # b\r\nHeader header\r\n"
        f"Part[<=4] parts\r\nbyte from  # -1\r\n{line}\r\nMSG: roslib/Header\r\nuint32 seq\r\n"
        f"time stamp\r\nstring frame_id\r\n{line}\nMSG: lab/Part\nduration took\n"
    )
    data = struct.pack("<IIII I ii b", 0, 5, 6, 0, 1, -2, 7, -1)
    idl = "module lab { module msg { struct Level { sequence<double> at; }; }; };"
    channels = {
        "/a": ("lab/A", "ros1msg", definition.encode(), "ros1"),
        "/b": ("lab/msg/Level", "ros2idl", f"{line}\nIDL: lab/msg/Level\n{idl}".encode(), "cdr"),
        "/loop": ("lab/Loop", "ros1msg", b"Loop[] a\nLoop[] b", "ros1"),
        "/huge": ("lab/Huge", "ros1msg", b"string[4000000000] a", "ros1"),
        "/unknown": ("lab/msg/Unknown", "", b"", "cdr"),
        "/flat": ("Flat", "flatbuffer", b"?", "flatbuffer"),
        "/event": ("std_msgs/Empty", "ros1msg", b"", "ros1"),
    }
    bodies = {"/b": b"\0\1\0\0" + struct.pack("<I4xd", 1, 2.5), "/event": b""}
    messages = [(topic, START, bodies.get(topic, data)) for topic in channels]
    messages.append(("/a", START, data[:-1]))
    store = trajstore.import_dataset(
        write_mcap(tmp_path / "a.mcap", channels, messages), tmp_path / "s"
    )
    assert {name: store[0][name].tolist() for name in store.schema} == {
        "time": [START],
        "a/header/stamp": [5 * 10**9 + 6],
        "a/parts/took": [[-2 * 10**9 + 7]],
        "a/from": [-1],
        "b/at": [[2.5]],
        "event": [True],
    }
    assert store.metadata["import"]["left_out"] == {
        "loop": "its definition has too many fields, or refers to itself",
        "huge": "its messages do not match their definition",
        "unknown": "the recording has no definition of lab/Unknown",
        "flat": "its encoding, 'flatbuffer', is not read",
        "1 of the messages of /a": "they do not match their definition",
    }


@pytest.mark.parametrize("part_bytes", [200, 1 << 20])
def test_joints_go_by_name(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(import_source, "PART_BYTES", part_bytes)
    reports = [
        ({"a": 1, "b": 2}, [10, 20]),
        ({"finger": 3}, []),
        ({"b": 5, "a": 4}, [50, 40]),
        ({"finger": np.inf}, []),
        *[({"a": 7, "finger": 9, "b": 8}, [])] * 10,
        ({"tool": 1.5}, []),
    ]
    store = imported(tmp_path, [ROS1.joints(at(n), *x) for n, x in enumerate(reports)], ROS1)
    assert store.metadata["names"] == {"t/position": ["a", "b", "finger"], "t/effort": ["a", "b"]}
    position = store[0].signal("t/position")
    assert position.times.tolist() == [at(n) for n in range(1, 14)]
    assert position.values[:4].tolist() == [[1, 2, 3], [4, 5, 3], [4, 5, np.inf], [7, 8, 9]]
    assert store[0].signal("t/effort").values.tolist() == [[10, 20], [40, 50]]
    assert store[0].signal("t/tool/position").values.tolist() == [1.5]


@pytest.mark.parametrize("ros", [ROS1, ROS2])
def test_transforms_go_by_their_frames(tmp_path, ros):
    def transforms(**children):
        turn = ros.new("geometry_msgs/Quaternion", 0.0, 0.0, 0.0, 1.0)
        moves = {
            k: ros.new("geometry_msgs/Transform", ros.vector(x, 0, 0), turn)
            for k, x in children.items()
        }
        stamped = [
            ros.new("geometry_msgs/TransformStamped", ros.header(0, "/world"), *pair)
            for pair in moves.items()
        ]
        return ros.new("tf2_msgs/TFMessage", stamped)

    messages = [transforms(), transforms(a=1, b=2), transforms(b=3, a=4), transforms(b=5)]
    [episode] = imported(tmp_path, messages, ros)
    assert episode["t/world/a/translation"][1:, 0].tolist() == [1, 4, 4]
    assert episode["t/world/b/translation"][1:, 0].tolist() == [2, 3, 5]


PIXELS = np.random.default_rng(0).integers(0, 60000, (6, 10, 4)).astype(np.uint16)
BYTES = PIXELS.astype(np.uint8)


@pytest.mark.parametrize("padding", [0, 3])
@pytest.mark.parametrize(
    ("encoding", "given", "expected"),
    [
        ("rgb8", BYTES[..., :3], BYTES[..., :3]),
        ("bgr8", BYTES[..., 2::-1], BYTES[..., :3]),
        ("bgra8", BYTES[..., [2, 1, 0, 3]], BYTES),
        ("mono8", BYTES[..., 0], BYTES[..., 0]),
        ("bayer_rggb8", BYTES[..., 0], BYTES[..., 0]),
        ("yuv422", BYTES[..., :2], BYTES[..., :2]),
        ("16UC1", PIXELS[..., 0].astype(">u2"), PIXELS[..., 0]),
        ("bgr16", PIXELS[..., 2::-1], PIXELS[..., :3]),
        (
            "32FC1",
            np.float32([[1.5, np.nan], [np.inf, 0]]),
            np.float32([[1.5, np.nan], [np.inf, 0]]),
        ),
        ("16SC2", PIXELS[..., :2].astype(np.int16), PIXELS[..., :2].astype(np.int16)),
    ],
)
def test_raw_images_keep_their_pixels(tmp_path, encoding, given, expected, padding):
    [episode] = imported(tmp_path, [ROS2.image(at(n), given, encoding, padding) for n in range(2)])
    np.testing.assert_array_equal(episode["t"], np.stack([expected] * 2), strict=True)


def test_compressed_images_keep_their_files_and_one_that_is_cut_is_told_of(tmp_path):
    files = [file_of(picture(50 * n), "jpeg") for n in range(4)]
    given = [*files[:2], files[2][:-30], b"", files[3]]
    format = "rgb8; jpeg compressed bgr8"
    store = imported(tmp_path, [ROS2.compressed(at(n), x, format) for n, x in enumerate(given)])
    assert store.encoded("t")[0]["t"] == [*files[:2], files[3]]
    assert store[0]["time"].tolist() == [at(0), at(1), at(4)]
    assert "cut short" in store.metadata["import"]["left_out"]["2 of the messages of /t"]


def test_compressed_depth_is_in_its_own_unit(tmp_path):
    inverse = np.uint16([[0, 30], [110, 60]])
    file = struct.pack("<iff", 0, 100, 10) + file_of(inverse, "png")
    messages = [
        ("/millimetres", START, ROS2.compressed(START, file, "16UC1; compressedDepth png")),
        ("/metres", START, ROS2.compressed(START, file, "32FC1; compressedDepth")),
        ("/metres/raw", START, ROS2.image(START, inverse, "16UC1")),
    ]
    [episode] = trajstore.import_dataset(ROS2.write(tmp_path / "a", messages), tmp_path / "store")
    np.testing.assert_array_equal(episode["millimetres"][0], inverse, strict=True)
    metres = np.float32([[np.nan, 5], [1, 2]])
    np.testing.assert_array_equal(episode["metres/image"][0], metres, strict=True)


def test_frames_that_change_their_size_are_refused_by_name(tmp_path):
    with pytest.raises(trajstore.SchemaError, match=r"/t are not all alike.*\[8, 12, 3\].*exclude"):
        imported(tmp_path, [ROS2.image(at(n), picture(n, 8 + n)) for n in range(2)])


def packets(encoder, count, b_frames, more=""):
    """The packets of a video with a keyframe every 10 frames, and its decoded frames."""
    context = av.CodecContext.create(encoder, "w")
    context.width, context.height, context.pix_fmt = 64, 64, "yuv420p"
    context.time_base = Fraction(1, 10)
    settings = f"keyint=10:min-keyint=10:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop=0{more}"
    context.options = {f"{encoder[3:]}-params": settings + ":log-level=0" * (encoder == "libx265")}
    encoded = []
    for number in range(count):
        frame = av.VideoFrame.from_ndarray(picture(4 * number, 64, 64))
        frame.pts = number
        encoded += context.encode(frame)
    encoded += context.encode(None)
    decoder = av.CodecContext.create("h264" if encoder == "libx264" else "hevc", "r")
    frames = [x for packet in [*encoded, None] for x in decoder.decode(packet)]
    return encoded, np.array([frame.to_ndarray(format="rgb24") for frame in frames])


@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(("encoder", "format"), [("libx264", "h264"), ("libx265", "h265")])
def test_video_gives_every_frame_from_its_first_keyframe(
    tmp_path, monkeypatch, encoder, format, b_frames, is_small
):
    if is_small:
        monkeypatch.setattr(containers, "BLOCK_BYTES", 1)
        monkeypatch.setattr(import_source, "PART_BYTES", 700)
    encoded, frames = packets(encoder, 57, b_frames)
    messages = [
        ("/t", at(n), ROS2.video(at(x.pts), bytes(x), format)) for n, x in enumerate(encoded)
    ]
    path = ROS2.write_mcap(tmp_path / "a.mcap", messages[3:], use_chunking=False)
    store = trajstore.import_dataset(path, tmp_path / "store")
    assert store[0]["time"].tolist() == [at(n) for n in range(10, 57)]
    np.testing.assert_array_equal(store[0]["t"], frames[10:])
    plan = store.metadata["import"]
    assert plan["left_out"] == {"7 of the messages of /t": "they precede any keyframe"}
    assert ("reordered" in " ".join(plan["decisions"])) == bool(b_frames)
    stored = b"".join(file.read_bytes() for file in (tmp_path / "store").rglob("*.zip"))
    assert (bytes(encoded[20]) in stored) == (not b_frames)


@pytest.mark.parametrize("b_frames", [0, 2])
def test_a_damaged_packet_is_refused_by_name(tmp_path, b_frames):
    given = [bytes(packet) for packet in packets("libx264", 25, b_frames)[0]]
    given[10] = given[10][:-12]
    with pytest.raises(trajstore.CorruptionError, match="video of 't' is damaged.*exclude"):
        imported(tmp_path, [ROS2.video(at(n), x) for n, x in enumerate(given)])


@pytest.mark.parametrize("more", ["", ":cabac=0:8x8dct=0", ":slices=2"])
@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("lost", [40, 44, 57])
def test_frames_that_need_a_lost_packet_are_left_out(tmp_path, monkeypatch, more, b_frames, lost):
    monkeypatch.setattr(containers, "BLOCK_BYTES", 1)
    monkeypatch.setattr(import_source, "PART_BYTES", 700)
    encoded, frames = packets("libx264", 90, b_frames, f":keyint=40:b-pyramid=none{more}")
    messages = [("/t", at(n), ROS2.video(at(x.pts), bytes(x))) for n, x in enumerate(encoded)]
    messages = [(topic, time, x) for topic, time, x in messages if time != at(lost)]
    path = ROS2.write_mcap(tmp_path / "a.mcap", messages, use_chunking=False)
    store = trajstore.import_dataset(path, tmp_path / "store")

    is_needed = not b_frames or lost != 57  # No other frame refers to that B-frame.
    kept = sorted(x.pts for x in encoded[:lost] + encoded[80 if is_needed else lost + 1 :])
    np.testing.assert_array_equal(store[0].signal("t").values, frames[kept])
    np.testing.assert_array_equal(store[0]["t"], frames[kept])
    why = "they depend on a packet that the recording lacks"
    left_out = {f"{79 - lost} of the messages of /t": why}
    assert store.metadata["import"]["left_out"] == (left_out if is_needed else {})


def test_frame_numbers_are_found_after_scaling_lists():
    def unit(head, *fields):
        """An integer field is an Exp-Golomb number, and text is bits."""
        coded = (
            x if type(x) is str else f"{x + 1:0{2 * (x + 1).bit_length() - 1}b}" for x in fields
        )
        return head + int("".join(coded).ljust(96, "1"), 2).to_bytes(12)

    short, whole = ("1", 3, 20), ("1", *[0] * 16)  # 8 + 2 - 10 is 0, which ends a list.
    sequence = unit(b"\x67\x64\0\x1f", 0, 1, 0, 0, "01", *short, *whole, "0" * 6, 2)
    losses = h264.LossDetector()
    slices = [unit(b"\x65", 0, 7, 0, "000000")]
    slices += [unit(b"\x41", 0, 5, 0, f"{number % 64:06b}") for number in [*range(1, 70), 71]]
    assert [losses.follows_loss(sequence, x) for x in slices] == [False] * 70 + [True]


def test_a_lost_packet_of_h265_is_refused(tmp_path):
    given = [bytes(packet) for packet in packets("libx265", 25, 0)[0]]
    messages = [("/t", at(n), ROS2.video(at(n), x, "h265")) for n, x in enumerate(given) if n != 14]
    path = ROS2.write_mcap(tmp_path / "a.mcap", messages)
    with pytest.raises(trajstore.Error, match="video of 't' is damaged|/t has 1 gap in its H.265"):
        trajstore.import_dataset(path, tmp_path / "store")


def test_parameter_sets_may_come_once_in_a_message_of_their_own(tmp_path):
    encoded, frames = packets("libx264", 25, 0)
    parts = [bytes(packet).partition(b"\0\0\1\x65") for packet in encoded]
    given = [parts[0][0], *(start + rest or before for before, start, rest in parts)]
    store = imported(tmp_path, [ROS2.compressed(at(n), x, "h264") for n, x in enumerate(given)])
    np.testing.assert_array_equal(store[0]["t"], frames)
    assert not store.metadata["import"]["left_out"]


def test_json_messages_become_their_fields(tmp_path):
    bodies = [
        {"at": {"x": 1, "y": 2, "z": 3}, "speed": 1, "seen": [{"id": 1}], "mode": "a"},
        {"at": {"x": 1.5, "y": 2, "z": 3}, "speed": 2.5, "seen": [{"id": 2}, {"id": 3}], "mode": 4},
        {"speed": None, "seen": []},
    ]
    file = file_of(picture(9), "png")
    frame = {"format": "png", "data": base64.b64encode(file).decode()}
    messages = [("/t", at(n), json.dumps(body).encode()) for n, body in enumerate(bodies)]
    messages += [("/t", at(4), b"{"), ("/eye", at(0), json.dumps(frame).encode())]
    channels = {
        "/t": ("State", "jsonschema", b"{}", "json"),
        "/eye": ("foxglove.CompressedImage", "jsonschema", b"{}", "json"),
    }
    [episode] = trajstore.stream(write_mcap(tmp_path / "a.mcap", channels, messages), clock="/t")
    assert episode.signal("t/at").values.tolist() == [[1, 2, 3], [1.5, 2, 3]]
    assert episode.signal("t/speed").values.tolist() == [1, 2.5]
    assert episode.signal("t/mode").values == ["a", 4]
    assert [x.tolist() for x in episode["t/seen/id"]] == [[1], [2, 3], []]
    np.testing.assert_array_equal(episode["eye"][2], picture(9))


def test_protobuf_messages_become_their_fields(tmp_path):
    files = descriptor_pb2.FileDescriptorSet()
    file = files.file.add(name="a.proto", package="foxglove", syntax="proto3")
    file.dependency.append("google/protobuf/timestamp.proto")
    timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    kinds = descriptor_pb2.FieldDescriptorProto
    stamp = {"name": "timestamp", "number": 1, "type_name": ".google.protobuf.Timestamp"}
    image, state = (file.message_type.add(name=x) for x in ("CompressedImage", "State"))
    image.field.add(**stamp)
    image.field.add(name="data", number=2, type=kinds.TYPE_BYTES)
    image.field.add(name="format", number=3, type=kinds.TYPE_STRING)
    state.field.add(**stamp)
    state.field.add(name="q", number=2, type=kinds.TYPE_FLOAT, label=kinds.LABEL_REPEATED)
    state.field.add(name="count", number=3, type=kinds.TYPE_UINT64)
    pool = descriptor_pool.DescriptorPool()
    for each in reversed(files.file):
        pool.Add(each)
    channels, messages = {}, []
    for topic, kind, fields in [
        (
            "/eye",
            "CompressedImage",
            lambda n: {"data": file_of(picture(n), "png"), "format": "png"},
        ),
        ("/state", "State", lambda n: {"q": [n, 0.5], "count": n * 2**62}),
    ]:
        channels[topic] = f"foxglove.{kind}", "protobuf", files.SerializeToString(), "protobuf"
        new = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"foxglove.{kind}"))
        for n in range(3):
            time = dict(zip(("seconds", "nanos"), divmod(at(n), 10**9), strict=True))
            messages.append(
                (topic, at(n) + MS, new(timestamp=time, **fields(n)).SerializeToString())
            )
    path = write_mcap(tmp_path / "a.mcap", channels, messages)
    [episode] = trajstore.import_dataset(path, tmp_path / "store")
    assert episode["time"].tolist() == [at(n) for n in range(3)]
    assert episode["eye"][:, 0, 0, 0].tolist() == [0, 1, 2]
    assert episode["state/count"].tolist() == [0, 2**62, 2**63]
    np.testing.assert_array_equal(
        episode["state/q"], np.float32([[n, 0.5] for n in range(3)]), strict=True
    )
