"""Ctrl-C at many points of every operation."""

import gc
import os
import re
import shutil
import sys
import threading
import traceback
from contextlib import suppress

import numpy as np
import pytest

import trajstore
from trajstore._format import manifest, state
from trajstore._write import compaction

POINTS = 24
BEFORE = [1, 2, 3]

pytestmark = [
    pytest.mark.usefixtures("no_sync"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),  # Ctrl-C just after `open`.
]


def episode(tag):
    return {"x": np.full((3, 100), tag)}


def tags(store):
    assert all((stored["x"] == stored["x"][0, 0]).all() for stored in store)
    return [int(stored["x"][0, 0]) for stored in store]


def interrupted(action, nth):
    """Raise at the nth point where a signal can: as a function begins, or as one in C returns.

    Returns how many points were passed, and the notes of the interrupt that came out, if one did.
    """
    passed, ignored, is_raised, process = 0, [], False, os.getpid()

    def profile(frame, event, _):
        nonlocal passed, is_raised
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__:
            passed += 1
            if passed >= nth and os.getpid() == process and not is_drawing(frame):
                is_raised = True
                raise KeyboardInterrupt  # This also ends the profiling.

    hook, sys.unraisablehook = sys.unraisablehook, lambda x: ignored.append(x.exc_type)
    gc.disable()  # Its finalizers would shift the points.
    try:
        try:
            sys.setprofile(profile)
            action()
        except KeyboardInterrupt as interrupt:
            return passed, " ".join(getattr(interrupt, "__notes__", []))
        finally:
            sys.setprofile(None)
        assert not is_raised or KeyboardInterrupt in ignored  # Python drops it in a finalizer.
        return passed, None
    finally:
        gc.collect(0)
        gc.enable()
        sys.unraisablehook = hook


def is_drawing(frame):
    """The progress bar has a lock of its own, which all tests share."""
    return any("tqdm" in caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))


def on_another_thread(action):
    """It hangs if this one still holds a lock."""
    results = []
    thread = threading.Thread(target=lambda: results.append(action()), daemon=True)
    thread.start()
    thread.join(30)
    assert results


def number_in(note, pattern):
    return int(found[1]) if (found := re.fullmatch(pattern, note)) else 0


# Each operation sets up, yields the call to interrupt, is sent the notes (None if the call
# returned), and yields the tags that the store must then hold.


def append(store, _):
    note = yield lambda: store.append(episode(4))
    assert note in (None, "", "The episode was appended, with the id 4.")
    yield BEFORE if note == "" else [*BEFORE, 4]


def extend(store, _):
    note = yield lambda: store.extend(map(episode, range(4, 9)))
    count = 5 if note is None else number_in(note, r"The first (\d) episodes were appended\.")
    yield [*BEFORE, *range(4, 4 + count)]


def add(store, _):
    with store.writer() as writer:
        note = yield lambda: writer.add({"x": np.full(100, 4)}, done=True)
    assert note in (None, "", "The step was added.")
    yield BEFORE if note == "" else [*BEFORE, 4]


def add_samples(_, dest):
    def step(t):
        return {"time": t, "wrist": t or None, "force": trajstore.Signal([t + 1], [t + 1])}

    rig = trajstore.open(dest, "x", optional="wrist", signals={"force": None})
    with rig.writer() as writer:
        writer.add(step(0), done=False)
        note = yield lambda: writer.add(step(1), done=False)
        assert note in (None, "", "The step was added.")
        if note == "":
            writer.add(step(1), done=False)
    assert rig[0]["wrist"].tolist() == rig[0]["force"].tolist() == [0, 1]
    assert rig[0].signal("force").values.tolist() == [1, 2]
    yield BEFORE


def add_block(store, _):
    block = {"x": np.arange(4, 14)[:, None].repeat(100, axis=1)}
    with store.writer() as writer:
        note = yield lambda: writer.extend(block, done=[True] * 10)
    count = 10 if note is None else number_in(note, r"The first (\d+) steps of the block were .*")
    yield [*BEFORE, *range(4, 4 + count)]


def flush(store, _):
    with store.writer() as writer:
        writer.add({"x": np.full(100, 4)}, done=False)
        yield writer.flush
        on_another_thread(writer.flush)
    yield [*BEFORE, 4]


def close(store, _):
    with store.writer() as writer:
        writer.add({"x": np.full(100, 4)}, done=False)
        if (yield writer.close) in (None, "Every step is committed."):
            assert tags(store) == [*BEFORE, 4]
    yield [*BEFORE, 4]


def delete(store, _):
    note = yield lambda: store.delete([1, 3])
    assert note in (None, "", "The episodes were deleted.")
    yield BEFORE if note == "" else [2]


def compact(store, _):
    yield store.compact
    yield BEFORE


def vacuum(store, _):
    yield store.vacuum
    yield BEFORE


def refresh(store, _):
    trajstore.open(store.path, "a").append(episode(4))
    yield store.refresh
    store.refresh()
    yield [*BEFORE, 4]


def job(run):
    def operation(store, dest):
        note = yield lambda: run(store, dest)
        if note is not None and "is finished" not in note:
            assert ("is unfinished" in note) == any(dest.glob("log/*.arrow"))
            run(store, dest)
        assert (tags(made := trajstore.open(dest)), made.verify()) == (BEFORE, [])
        yield BEFORE

    return operation


OPERATIONS = {
    **{x.__name__: x for x in (append, extend, add, add_samples, add_block, flush, close)},
    **{x.__name__: x for x in (delete, compact, vacuum, refresh)},
    "map": job(lambda store, dest: store.map(dict, dest)),
    "map on workers": job(lambda store, dest: store.map(dict, dest, workers=2)),
    "copy": job(trajstore.Store.copy),
}


@pytest.fixture
def template(path, monkeypatch):
    """A store with a retired file and an orphan, whose next commits checkpoint and compact."""
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    store = trajstore.open(path, "x")
    for tag in range(4):
        store.append(episode(tag))
    store.delete(0)
    (path / "segments" / f"{'0' * 32}.zarr.zip").write_bytes(b"half a segment")
    return path


@pytest.mark.parametrize("name", OPERATIONS)
def test_ctrl_c_tells_what_was_kept_and_harms_nothing(template, tmp_path, monkeypatch, name):
    monkeypatch.setattr(compaction, "FAN_IN", 4)
    if name in ("extend", "add_block", "map"):
        monkeypatch.setattr(manifest, "TARGET_BYTES", 7000)

    def trial(nth):
        path, dest = shutil.copytree(template, tmp_path / "store"), tmp_path / "dest"
        store = trajstore.open(path, "a")
        operation = OPERATIONS[name](store, dest)
        passed, note = interrupted(next(operation), nth)
        expected = operation.send(note)
        assert tags(store) == tags(trajstore.open(path)) == expected, (nth, note)
        on_another_thread(lambda: store.append(episode(99)))
        assert store.verify() == []
        shutil.rmtree(path)
        with suppress(FileNotFoundError):
            shutil.rmtree(dest)
        return passed

    trial(sys.maxsize)  # It imports and caches what the others would.
    total = trial(sys.maxsize)
    assert total > 10
    for nth in np.unique(np.linspace(1, total, POINTS, dtype=int)):
        trial(nth)


@pytest.mark.parametrize("call", ["link", "unlink"])
def test_ctrl_c_in_the_instant_of_the_commit_is_looked_into(store, monkeypatch, call):
    real = getattr(os, call)

    def then_interrupted(*arguments):
        monkeypatch.setattr(os, call, real)
        real(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(os, call, then_interrupted)
    with pytest.raises(KeyboardInterrupt, match="was appended, with the id 0"):
        store.append(episode(7))
    assert tags(store) == [7]
