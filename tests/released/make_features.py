"""How the stores in `features/` were written, and the values that they must give in every release.

There is one for each feature of the format. They are never written again.
"""

import sys
from pathlib import Path

import numpy as np

import trajstore
from tests.columns.frames import drawn
from trajstore._columns import dictionary

LENGTHS = [11, 4, 6]


def columns(tag, steps):
    codes = 1000 * tag + np.array(steps)
    return {"action": codes, "reward": codes / 4}


def texture(tag, steps):
    """Frames that share a background, which only a dictionary can store once."""
    background = (np.arange(4096) ** 3 // 7 % 251).astype(np.uint8)
    frames = np.tile(background, (len(steps), 1))
    frames[:, :2] = [(tag, step % 256) for step in steps]
    return frames


def filled(path, more=lambda tag, steps: {}, lengths=LENGTHS, **options):
    store = trajstore.open(path, "x", **options)
    for tag, length in enumerate(lengths):
        steps = columns(tag, range(length)) | more(tag, range(length))
        store.append(steps, {"action": 1000 * tag + length}, {"tag": tag})
    return store


def times(tag, steps):
    return {"time": np.datetime64("2026-01-01", "ms") + columns(tag, steps)["action"]}


def make_values(folder):
    store = filled(folder / "values.traj", lambda _, steps: {"task": ["lift"] * len(steps)})
    store.compact()
    store.set_values({1: {"task": "fold", "action": -1}})
    store.set_values({2: {"task": "push", "reward": np.arange(6.0)}})


def make_optional(folder):
    """`grip` comes at the odd steps of the second episode, and is whole in the third."""

    def grip(tag, steps):
        codes = columns(tag, steps)["action"]
        return {"grip": np.ma.masked_where((tag == 1) & (codes % 2 == 0), codes)} if tag else {}

    filled(folder / "optional.traj", grip, optional=["grip", "unseen"])


def sensors(tag, steps):
    """Steps of 10 ms, force every 4 ms, and a camera every 20 ms."""
    time = 10_000_000 * np.array(steps)
    force = np.arange(0, time[-1], 4_000_000)
    return {
        "time": time,
        "force": trajstore.Signal(force, 1000 * tag + force / 1e6),
        "camera": trajstore.Signal(time[::2], drawn(tag, steps[::2])),
    }


def make_signals(folder):
    options = {
        "signals": {"force": 0.001, "camera": None},
        "encodings": {"camera": trajstore.Video()},
    }
    filled(folder / "signals.traj", sensors, **options).trim({0: (3, 9)})


def make(folder):
    filled(folder / "time.traj", times)

    dictionary.LEAST_BYTES, dictionary.TRAINED_BYTES = 0, 8192
    encodings = {"frame": trajstore.ZstdDictionary()}
    path = folder / "zstd-dictionary.traj"
    filled(path, lambda *at: {"frame": texture(*at)}, [200], encodings=encodings)

    encodings = {"h264": trajstore.Video(), "av1": trajstore.Video("av1")}
    path = folder / "video.traj"
    filled(path, lambda *at: dict.fromkeys(encodings, drawn(*at)), encodings=encodings)

    filled(folder / "attrs.traj").set_attrs({1: {"success": True}}, drop="tag")
    filled(folder / "metadata.traj").set_metadata({"fps": 30, "names": {"action": ["grip"]}})
    filled(folder / "trim.traj").trim({0: (3, 9)})

    store = filled(folder / "columns.traj")
    store.add_columns(lambda episode: {"twice": 2 * episode["action"]})
    store.rename_columns({"action": "command"})
    store.drop_columns("reward")

    make_values(folder)
    make_optional(folder)
    make_signals(folder)

    store = filled(folder / "versions.traj")
    store.tag("all")
    store.delete(0)
    store.tag("fewer")
    store.restore("all")
    store.delete(1)
    store.vacuum()
    store._source.log.write_checkpoint(store._source.log.state)


if __name__ == "__main__":
    make(Path(sys.argv[1]))
