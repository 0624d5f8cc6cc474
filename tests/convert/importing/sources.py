"""Writes small datasets in which every value encodes its (episode, step)."""

import io
import json
import struct
import zlib

import av
import google_crc32c
import imagecodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.episodes import code

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"0" * 64)


def _varint(number):
    number, out = number % 2**64, bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _feature(values):
    if isinstance(values, list):
        return _field(1, b"".join(_field(1, value) for value in values))
    if values.dtype.kind == "f":
        return _field(2, _field(1, values.astype("<f4").tobytes()))
    numbers = values.ravel().tolist() if values.any() else []
    return _field(3, _field(1, b"".join(map(_varint, map(int, numbers))) or bytes(values.size)))


def masked(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(example):
    entries = (_field(1, key.encode()) + _field(2, _feature(x)) for key, x in example.items())
    payload = _field(1, b"".join(_field(1, entry) for entry in entries))
    length = struct.pack("<Q", len(payload))
    return length + masked(length) + payload + masked(payload)


def write_rlds(folder, features, shards):
    folder.mkdir(parents=True)
    split = {"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}
    info = {"name": "toy", "fileFormat": "tfrecord", "splits": [split]}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    (folder / "features.json").write_text(json.dumps(features))
    for number, shard in enumerate(shards):
        name = f"toy-train.tfrecord-{number:05}-of-{len(shards):05}"
        (folder / name).write_bytes(b"".join(map(record, shard)))
    return folder


def toy_rlds(folder, shards=((5, 3), (4,), (6, 7, 2))):
    """`shards` gives the length of each episode."""
    step = {
        "action": {"tensor": {"dtype": "int64", "shape": {}}},
        "image": {"image": {"dtype": "uint8", "shape": {"dimensions": ["4", "4", "3"]}}},
        "note": {"text": {}},
    }
    steps = {"sequence": {"feature": {"featuresDict": {"features": step}}, "length": "-1"}}
    features = {"steps": steps, "tag": {"tensor": {"dtype": "int64", "shape": {}}}}
    tags = iter(range(10**6))

    def example(length):
        codes = code(tag := next(tags), range(length))
        frames = [np.full((4, 4, 3), (tag, t, 0), np.uint8) for t in range(length)]
        return {
            "tag": np.array(tag),
            "steps/action": codes,
            "steps/image": [bytes(imagecodecs.png_encode(frame)) for frame in frames],
            "steps/note": [b"%d" % value for value in codes],
        }

    examples = [list(map(example, shard)) for shard in shards]
    return write_rlds(folder, {"featuresDict": {"features": features}}, examples)


def filled_in(node, key="", sequences=0):
    """For a schema of TFDS and two steps: each leaf's key, its stored values, and its values."""
    if "featuresDict" in node:
        for name, child in node["featuresDict"].get("features", {}).items():
            yield from filled_in(child, f"{key}/{name}".lstrip("/"), sequences)
    elif "sequence" in node:
        yield from filled_in(node["sequence"]["feature"], key, sequences + 1)
    elif "text" in node or node.get("tensor", {}).get("dtype") == "string":
        if sequences == 2:
            ragged = {
                "/ragged_flat_values": [b"a", b"b"],
                "/ragged_row_lengths_0": np.array([2, 0]),
            }
            yield key, ragged, [["a", "b"], []]
        else:
            yield key, {"": [b"a", b"b"][: 1 + sequences]}, ["a", "b"] if sequences else "a"
    else:
        spec = node.get("image") or node["tensor"]
        shape = [2] * sequences + list(map(int, spec["shape"].get("dimensions", [])))
        values = np.zeros(shape, spec["dtype"])
        values.reshape(-1)[-1] = 1
        stored = values
        if "image" in node:
            frames = values.view(np.uint8) if values.dtype == np.float32 else values
            stored = [bytes(imagecodecs.png_encode(frame, level=1)) for frame in frames]
        elif spec["encoding"] == "zlib":
            stored = [zlib.compress(row.tobytes()) for row in values]
        yield key, {"": stored}, values


def numbered_frame(number):
    """Twelve stripes that spell `number` in binary, which any codec keeps."""
    bits = (number >> np.arange(12)) & 1
    return np.broadcast_to((255 * bits).repeat(8).astype(np.uint8)[None, :, None], (32, 96, 3))


def frame_numbers(frames):
    return ((np.asarray(frames)[:, 16, 4::8, 0] > 127) << np.arange(12)).sum(1).tolist()


def write_video(file, numbers, codec="libx264", rate=30, stamps=None):
    file.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(file), "w") as container:
        stream = container.add_stream(
            codec, rate, options={"g": "12", "bf": "2"}, width=96, height=32, pix_fmt="yuv420p"
        )
        for at, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number).copy(), "rgb24")
            frame.pts = stamps[at] if stamps else None
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def set_rotation(file, degrees):
    """Give an mp4 file the flag that turns its frames anticlockwise, as a phone's has."""
    cos, sin = (round(f(np.radians(degrees))) << 16 for f in (np.cos, np.sin))
    matrix = np.array([cos, -sin, 0, sin, cos, 0, 0, 0, 1 << 30], ">i4").tobytes()
    data = file.read_bytes()
    at = data.index(b"tkhd") + 44
    file.write_bytes(data[:at] + matrix + data[at + len(matrix) :])


def add_zarr_array(group, name, values, **options):
    group.create_array(name, shape=values.shape, dtype=values.dtype, **options)[:] = values


def write_table(file, rows, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), file, **options)


def toy_lerobot(folder, version, lengths, codec="libx264", per_file=5):
    """Frame t of episode e shows the number `100 * e + t`."""
    camera, is_shared = "observation.images.top", version == "v3.0"
    chunk = "chunk-{chunk_index:03d}" if is_shared else "chunk-{episode_chunk:03d}"
    name = "file-{file_index:03d}" if is_shared else "episode_{episode_index:06d}"
    place = f"{{video_key}}/{chunk}" if is_shared else f"{chunk}/{{video_key}}"
    info = {"codebase_version": version, "fps": 30, "chunks_size": 2, "robot_type": "toy"}
    info |= {"total_episodes": len(lengths), "total_frames": sum(lengths)}
    info |= {
        "data_path": f"data/{chunk}/{name}.parquet",
        "video_path": f"videos/{place}/{name}.mp4",
    }
    info["splits"] = {"train": f"0:{len(lengths) - 1}", "val": f"{len(lengths) - 1}:{len(lengths)}"}
    info["features"] = {camera: {"dtype": "video", "shape": [3, 32, 96]}}
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info, indent=1))

    episodes, size = [], per_file if is_shared else 1
    for first in range(0, len(lengths), size):
        rows, where = [], {"chunk_index": 0, "file_index": first // size}
        for e, length in list(enumerate(lengths))[first : first + size]:
            episodes.append({"episode_index": e, "tasks": [f"tâche {e % 2}"], "length": length})
            times = {
                "from_timestamp": len(rows) / 30 - 1e-6,
                "to_timestamp": (len(rows) + length) / 30,
            }
            if is_shared:
                episodes[-1] |= {f"data/{key}": value for key, value in where.items()}
                episodes[-1] |= {f"videos/{camera}/{k}": x for k, x in (where | times).items()}
            for t in range(length):
                row = {
                    "observation.state": [e + 0.5, t],
                    "action": 100 * e + t,
                    "timestamp": t / 30,
                }
                row |= {"next.reward": 1.0, "next.done": t == length - 1}
                rows.append(row | {"frame_index": t, "episode_index": e, "task_index": e % 2})
        where |= {"episode_index": first, "episode_chunk": first // 2, "video_key": camera}
        write_table(folder / info["data_path"].format(**where), rows, row_group_size=50)
        write_video(folder / info["video_path"].format(**where), [x["action"] for x in rows], codec)
    if is_shared:
        write_table(folder / "meta/episodes/chunk-000/file-000.parquet", episodes[:1])
        write_table(folder / "meta/episodes/chunk-000/file-001.parquet", episodes[1:])
        tasks = [{"task_index": i, "__index_level_0__": f"tâche {i}"} for i in range(2)]
        write_table(folder / "meta/tasks.parquet", tasks)
    else:
        tasks = [{"task_index": i, "task": f"tâche {i}"} for i in range(2)]
        for name, lines in (("episodes", episodes), ("tasks", tasks)):
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            (folder / f"meta/{name}.jsonl").write_text(text, "utf-8")
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_rows(folder, pattern, change):
    """In Parquet or JSON Lines files. A row for which `change` gives None is removed."""
    for file in folder.glob(pattern):
        if file.suffix == ".parquet":
            write_table(file, list(filter(None, map(change, pq.read_table(file).to_pylist()))))
        else:
            rows = map(change, map(json.loads, file.read_text("utf-8").splitlines()))
            file.write_text("".join(json.dumps(row) + "\n" for row in rows if row))


def npy_header(shape, descr="<f4"):
    header = {"shape": shape, "descr": descr, "fortran_order": False}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()
