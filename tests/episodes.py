"""Episodes in which every value encodes its (episode, step), so that a wrong row cannot pass."""

import time
from collections.abc import Mapping

import numpy as np
import torch

import trajstore


def code(tag, steps):
    return np.asarray(tag) * 100_000 + np.asarray(steps, dtype=np.int64)


def columns(tag, steps):
    """The values at `steps` of the episode `tag`."""
    codes = code(tag, steps)
    return {
        "obs": {
            "state": (codes[:, None] + np.arange(3) / 4).astype(np.float64),
            "image": np.broadcast_to(codes[:, None, None], (len(codes), 12, 12)).astype(np.int32),
        },
        "action": codes,
        "reward": (codes % 7).astype(np.float32),
        "note": [f"é{value}" for value in codes],
    }


def episode(tag, length, complete=True):
    last = columns(tag, [length])
    final = {"obs": {key: rows[0] for key, rows in last["obs"].items()}}
    return trajstore.Episode(columns(tag, range(length)), final, {"tag": tag}, complete=complete)


def filled(path, lengths, **options):
    store = trajstore.open(path, "a", **options)
    for tag, length in enumerate(lengths):
        store.append(episode(tag, length))
    return store


def assert_same(actual, expected):
    """Equal in structure, dtype, shape and bits."""
    if isinstance(expected, Mapping):
        assert set(actual) == set(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(actual, expected)
    elif isinstance(expected, np.ndarray | np.generic):
        actual = np.asarray(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        assert (type(actual), actual) == (type(expected), expected)


def assert_holds(stored, tag, stop, start=0):
    assert (stored.start, stored.length) == (start, stop - start)
    assert_same(stored.read(), columns(tag, range(start, stop)))
    assert_same(stored.final, episode(tag, stop).final)


def contents(path):
    return {file.relative_to(path): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def segment_files(path):
    return sorted((path / "segments").iterdir(), key=lambda file: file.stat().st_mtime_ns)


def stream(writer, tag, start, stop, done=False):
    """Give steps of the episode `tag` to a writer of one environment."""
    if start == 0:
        writer.reset(attrs={"tag": tag})
    steps = np.arange(start, stop)
    following = {"obs": columns(tag, steps + 1)["obs"]}
    writer.extend(columns(tag, steps), done=(steps == stop - 1) & done, next=following)


def inventory(store):
    """Each episode's (tag, start, stop, complete), once all its values are checked."""
    found = []
    for stored in store:
        tag, stop = stored.attrs["tag"], stored.start + stored.length
        assert_holds(stored, tag, stop, stored.start)
        found.append((tag, stored.start, stop, stored.complete))
    return found


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
