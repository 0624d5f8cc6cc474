"""Stores to export, in which each value tells its (episode, step)."""

import io
import json

import av
import numpy as np
from PIL import Image

import trajstore
from tests.columns.frames import drawn, number

CAMERA, KEY = "observation/images/top", "observation.images.top"


def frames(tag, length, height=64, width=96):
    tall = drawn(tag, range(length)).repeat(5, axis=1)[:, :height, :width]
    return tall // np.array([1, 1, 2], np.uint8)  # So that red and blue differ.


def steps(tag, length, camera=None):
    numbers = number(tag, range(length))
    return {
        CAMERA: frames(tag, length) if camera is None else camera,
        "observation/state": np.stack([numbers, -numbers], 1).astype(np.float32),
        "action": np.stack([numbers, numbers + 0.5, numbers * 0], 1).astype(np.float32),
        "reward": numbers.astype(np.float32),
        "task": [f"tâche {tag % 2}{'!' * (step > 10)}" for step in range(length)],
    }


def robot(path, encoding=None, lengths=(20, 13, 17), camera=frames):
    store = trajstore.open(path, "x", encodings={CAMERA: encoding} if encoding else None)
    store.extend(steps(tag, length, camera(tag, length)) for tag, length in enumerate(lengths))
    names = {"action": ["x", "y", "grip"]}
    store.set_metadata({"fps": 30, "robot_type": "arm", "names": names})
    return store


def edited(path):
    """Its episodes begin between keyframes, and one has another codec."""
    store = robot(path, trajstore.Video())
    trajstore.open(path, "a", encodings={CAMERA: trajstore.Video("av1")}).append(steps(3, 14))
    store.refresh().trim({0: (3, 18), 1: (9, 13), 3: (5, 14)})
    store.set_attrs(
        {
            tag: {"success": tag % 2 == 0, "scene": {"n": tag}, "seed": 2**63 + tag}
            for tag in range(4)
        }
    )
    store.add_columns(lambda episode: {"grid": episode["action"][:, None].repeat(2, 1)})
    return store


def of_codec(folder, encoder, **colours):
    """An import of a video that another program made."""
    robot(folder / "seed.traj", trajstore.Video(), [20]).to_lerobot(folder / "source")
    [file] = (folder / "source").rglob("*.mp4")
    with av.open(file, "w") as container:
        options = {"g": "6", "bf": "0", "x265-params": "bframes=0:log-level=none:pools=none"}
        stream = container.add_stream(encoder, 30, options, height=64, width=96)
        for key, value in colours.items():
            setattr(stream.codec_context, key, value)
        for frame in frames(0, 20):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode(None))
    source = trajstore.import_dataset(folder / "source", folder / "imported.traj")
    store = trajstore.open(folder / "twice.traj", "x")
    store.extend([source[0][2:15], source[0][8:]])
    return store


def with_palette(tag, length):
    files = [io.BytesIO() for _ in range(length)]
    for file, frame in zip(files, frames(tag, length), strict=True):
        Image.fromarray(frame).quantize(4).save(file, "PNG")
    return [file.getvalue() for file in files]


def joined(view, name):
    return np.concatenate([episode[name] for episode in view])


def features(root):
    return json.loads((root / "meta/info.json").read_text())["features"]


def packets(root):
    found = []
    for file in sorted(root.rglob("*.mp4")):
        with av.open(file) as container:
            found += [bytes(packet) for packet in container.demux() if packet.size]
    return found
