"""How the stores in `1/` were written, and the values that they must give in every release.

They are never written again. This only shows how they came about.
"""

import io
import sys
from fractions import Fraction

import numcodecs
import numpy as np
import torch
from PIL import Image

import trajstore
from trajstore._columns.schema import DTYPES
from trajstore._convert import convention
from trajstore._format import log, state

LISTED = [
    # id, tag, start, stop, complete
    (1, 1, 0, 150, True),
    (3, 3, 0, 2, False),
    (4, 4, 0, 5, True),
    (6, 6, 0, 2, False),
]
TRIMMED = [(0, 0, 3, 7, False)]


def picture(value):
    """One grey, which JPEG keeps exactly."""
    return np.full((8, 8, 3), value % 256, np.uint8)


def columns(tag, steps):
    codes = 1000 * tag + np.array(steps)
    numbers = {name: (codes % 100).astype(name) for name in sorted(DTYPES - {"bfloat16"})}
    colours = np.stack([picture(code) + np.uint8([0, 1, 2]) for code in codes])
    return {
        "dtypes": numbers | {"bfloat16": torch.tensor(codes % 100, dtype=torch.bfloat16)},
        "codecs": dict.fromkeys(
            ["zstd", "none", "blosc", "gzip", "delta"], codes[:, None].repeat(8, 1)
        ),
        "jpeg": np.stack(list(map(picture, codes))),
        "bgr": colours,
        "depth": np.broadcast_to(codes[:, None, None], (len(codes), 2, 3)).astype(np.uint16),
        "float depth": np.broadcast_to(codes[:, None, None] / 8, (len(codes), 2, 3)).astype(
            np.float32
        ),
        "reward": codes / 4,
        "empty": np.zeros((len(codes), 0, 2)),
        "..": {"zarr.json": codes, "é\\%": codes},
        "text": [f"é{code}" for code in codes],
        "bytes": [b"\xff%d" % code for code in codes],
        "list": [np.full((code % 3, 2), code, np.int32) for code in codes],
        "json": [{"code": [int(code), None]} for code in codes],
        "object": [Fraction(int(code), 7) for code in codes],
    }


def final(tag, step):
    following = columns(tag, [step])
    return {name: following[name][0] for name in ("jpeg", "reward", "text", "json")}


def attrs(tag):
    return {"tag": tag, "seed": 2**64 - 1, "nested": {"limit": [float("inf"), "é"]}}


def _with_files(steps):
    files = []
    for frame in steps["bgr"]:
        Image.fromarray(frame[..., ::-1]).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    return steps | {"bgr": convention.frames("bgr", files, bgr=True)}


def _episode(tag, length, complete=True):
    steps = _with_files(columns(tag, range(length)))
    return trajstore.Episode(steps, final(tag, length), attrs(tag), complete=complete)


def _record(writer, tag, steps, done):
    if steps[0] == 0:
        writer.reset(attrs=attrs(tag))
    following = {name: columns(tag, np.add(steps, 1))[name] for name in final(0, 0)}
    ends = np.equal(steps, steps[-1]) & done
    writer.extend(_with_files(columns(tag, steps)), done=ends, next=following)
    writer.flush()


def write(folder):
    """`whole` is a copy that was written on. `trimmed` has a capacity and a pruned log."""
    state.CHECKPOINT_EVERY, log.HISTORY = 3, 100
    encodings = {
        "jpeg": trajstore.Jpeg(100),
        "list": "list",
        "object": "object",
        "codecs/none": None,
    }
    encodings |= dict.fromkeys(["depth", "float depth"], trajstore.Png())
    encodings |= {"codecs/zstd": numcodecs.Zstd(5), "codecs/blosc": numcodecs.Blosc("lz4")}
    encodings |= {"codecs/gzip": numcodecs.GZip(), "codecs/delta": numcodecs.Delta("i8")}
    options = {"encodings": encodings, "trusted": True}

    first = trajstore.open(f"{folder}/first", "x", **options)
    first.extend([_episode(0, 1), _episode(1, LISTED[0][3]), _episode(2, 1)])
    first.delete([0, 2])
    first.compact()
    first.copy(f"{folder}/whole.traj")
    trajstore.remove(first.path)
    store = trajstore.open(f"{folder}/whole.traj", "a", **options)
    store.append(_episode(3, 2, complete=False))
    store._source.storage.put(f"segments/{'0' * 32}.zarr.zip", b"an orphan")
    store.vacuum()
    with store.writer() as writer:
        _record(writer, 4, [0, 1], False)
        store.append(_episode(5, 1))
        _record(writer, 4, [2, 3, 4], True)
        store.delete(5)
        _record(writer, 6, [0, 1], False)

    trimmed = trajstore.open(f"{folder}/trimmed.traj", "x", capacity=4, **options)
    trimmed._handle._upkeep = lambda: None
    with trimmed.writer() as writer:
        for steps in ([0], [1], [2, 3], [4], [5], [6]):
            _record(writer, 0, steps, False)
    trimmed.vacuum()


if __name__ == "__main__":
    write(sys.argv[1])
