import errno
import os
import subprocess
import sys
import tempfile
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import inventory, segment_files, stream, wait_until
from trajstore._format import manifest
from trajstore._storage.local import LocalStorage
from trajstore.torch import SliceDataset


def add(writer, x, done=False):
    writer.add({"x": x}, done=done, next={"x": np.add(x, 1)})


@given(st.data())
def test_any_stream_of_steps_falls_into_the_right_episodes(data):
    shape = data.draw(st.sampled_from([(), (1,), (3,), (2, 2)]))
    envs, clock = int(np.prod(shape)), 0
    has_text = data.draw(st.booleans())  # Without it, `add` takes its fast path.
    running, expected = [[] for _ in range(envs)], []

    def flags(length):
        bits = st.lists(st.booleans(), min_size=envs * length, max_size=envs * length)
        return np.reshape(data.draw(bits), (envs, length))

    def end(env, complete):
        expected.extend([(running[env], complete)] if running[env] else [])
        running[env] = []

    def write(length, axis):
        x = 10_000 * np.arange(envs)[:, None] + clock + np.arange(length)
        done, valid = flags(length) & flags(length), flags(length) | data.draw(st.booleans())
        jumps, seen = flags(length) & flags(length), -x
        for env, t in zip(*valid.nonzero(), strict=True):
            if jumps[env, t]:
                end(env, False)
            if running[env]:
                seen[env, t] = running[env][-1]
            running[env].append(x[env, t])
            if done[env, t]:
                end(env, True)
        arrays = [one.reshape(*shape, length) for one in (x, seen, done, valid)]
        x, seen, done, valid = (
            a[..., 0] if axis is None else np.moveaxis(a, -1, axis) for a in arrays
        )
        step = {"x": x, "seen": seen} | ({"text": x.astype(str).tolist()} if has_text else {})
        arguments = {"done": done, "next": {"seen": x}, "valid": None if valid.all() else valid}
        if axis is None:
            writer.add(step, **arguments)
        else:
            writer.extend(step, **arguments, time_axis=axis)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(manifest, "TARGET_BYTES", data.draw(st.sampled_from([300, 1 << 26]))),
    ):
        store = trajstore.open(folder, "x")
        with store.writer(shape or None, flush_seconds=None) as writer:
            calls = st.sampled_from(["add", "add", "extend", "extend", "flush", "reset"])
            for call in data.draw(st.lists(calls, max_size=12)):
                clock += 10
                if call == "add":
                    write(1, None)
                elif call == "extend":
                    write(data.draw(st.integers(1, 6)), data.draw(st.integers(0, len(shape))))
                elif call == "flush":
                    writer.flush()
                    held = [*running, *(values for values, _ in expected)]
                    assert trajstore.open(folder).num_steps == sum(map(len, held))
                else:
                    writer.reset((where := flags(1)).reshape(shape))
                    for env in where.nonzero()[0]:
                        end(env, False)
        for env in range(envs):
            end(env, False)
        assert sorted((list(one["x"]), one.complete) for one in store) == sorted(expected)
        for one in store:
            assert [*one["seen"], one.final["seen"]] == [-one["x"][0], *one["x"]]
            assert not has_text or one["text"] == list(map(str, one["x"]))


def frame(number):
    return np.full((8, 8, 3), number, np.uint8)


VALUES = {
    "floats with NaN": lambda n: np.array([np.nan, n]),
    "a scalar that becomes NaN": lambda n: np.nan if n == 3 else float(n),
    "bfloat16": lambda n: torch.full((2,), n, dtype=torch.bfloat16),
    "times": lambda n: np.array([n, "NaT"], "datetime64[s]"),
    "text": str,
    "json": lambda n: {"n": n},
    "list": lambda n: np.arange(n + 1),
    "png": frame,
}
ENCODINGS = {"json": "json", "list": "list", "png": trajstore.Png()}


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("kind", VALUES)
def test_a_next_that_the_following_step_does_not_repeat_ends_the_episode(path, kind, flushes):
    value, encodings = VALUES[kind], {"o/v": ENCODINGS[kind]} if kind in ENCODINGS else None
    store = trajstore.open(path, "x", encodings=encodings)
    with store.writer() as writer:
        for n in (0, 1, 2, 7, 8):
            step, following = ({"o": {"v": value(m), "same": 1.0}} for m in (n, n + 1))
            writer.add(step | {"n": n}, done=n == 8, next=following)
            if flushes:
                writer.flush()
    assert [(list(x["n"]), x.complete) for x in store] == [([0, 1, 2], False), ([7, 8], True)]
    for stored, n in zip(store, (3, 9), strict=True):
        found, given = stored.final["o"]["v"], value(n)
        np.testing.assert_equal(*(x.tolist() if kind == "bfloat16" else x for x in (found, given)))


def test_one_value_in_two_forms_ends_no_episode(path, tmp_path):
    source = trajstore.open(tmp_path / "source", "x", encodings={"camera": trajstore.Video()})
    source.append({"camera": [frame(40 * n) for n in range(4)], "x": [0.0, 0.0, 0.0, 0.0]})
    following = {"camera": source[0]["camera"][[1, 2, 3, 3]], "x": [-0.0] * 4}
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video()})
    with store.writer() as writer:
        writer.extend(source[0], done=[False] * 4, next=following)
    assert [stored.length for stored in store] == [4]


def test_three_environments_that_end_apart_never_mix(store):
    with store.writer(num_envs=3) as writer:
        for t in range(5):
            x = torch.tensor([100, 200, 300]) + t
            writer.add({"x": x}, done=torch.tensor([[t == 1], [t == 2], [t == 4]]))
    assert [(list(one["x"]), one.complete) for one in store] == [
        ([100, 101], True),
        ([200, 201, 202], True),
        ([300, 301, 302, 303, 304], True),
        ([102, 103, 104], False),
        ([203, 204], False),
    ]


def test_a_running_episode_is_sliceable_across_flushes(store):
    with store.writer() as writer:
        for t in range(6):
            add(writer, t)
            writer.flush()
        dataset = SliceDataset(store, 6, next="x", pad=(0, 3))
        assert (len(dataset), dataset[0]["next"]["x"].tolist()) == (1, [1, 2, 3, 4, 5, 6])
        add(writer, 6, done=True)
    assert len(dataset.refresh()) == 5


def test_inputs_are_copied(store):
    buffer, following = np.zeros((2, 2))
    with store.writer() as writer:
        for t in range(3):
            buffer[:] = t
            following[:] = t + 1
            writer.add({"x": buffer}, done=False, next={"x": following})
        buffer[:] = following[:] = -1
    assert (list(store[0]["x"][:, 0]), store[0].final["x"][0]) == ([0, 1, 2], 3)


@pytest.mark.parametrize("interruption", [RuntimeError, KeyboardInterrupt])
def test_leaving_by_an_exception_commits_what_was_added(store, path, interruption):
    def record():
        with store.writer() as writer:
            for tag in range(4):
                stream(writer, tag, 0, 5, done=tag < 3)
            raise interruption

    with pytest.raises(interruption):
        record()
    assert inventory(trajstore.open(path)) == [(tag, 0, 5, tag < 3) for tag in range(4)]
    assert not [thread for thread in threading.enumerate() if "trajstore" in thread.name]


def test_steps_are_committed_in_time_with_no_further_call(store, path):
    add(store.writer(flush_seconds=0.05), 0)
    wait_until(lambda: trajstore.open(path).num_steps == 1)


def test_a_program_that_forgets_to_close_loses_nothing(path):
    writer = "trajstore.open(sys.argv[1], 'a').writer(flush_seconds=None)"
    code = f"import sys, trajstore; {writer}.add(dict(x=1), done=False)"
    subprocess.run([sys.executable, "-c", code, path], check=True, timeout=60)
    assert trajstore.open(path).num_steps == 1


STEP = {"x": np.zeros((2, 3))}


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        ({"x": np.zeros((3, 3))}, {}, r"'x' must begin with the axes \(2,\).*\(3,\)"),
        ({"x": np.zeros((2, 4))}, {}, r"'x' has the shape \(3,\)"),
        (STEP | {"y": [1, 2]}, {}, "unexpected 'y'"),
        (STEP, {"done": None}, "done= is missing"),
        (STEP, {"done": False}, r"done= must have the shape \(2,\)"),
        (STEP, {"done": [0.5, 0]}, "done= must hold True or False"),
        (STEP, {"valid": [True] * 3}, "valid= must have the shape"),
        (STEP, {"next": None}, "next= must give.*missing 'x'"),
        (STEP, {"next": {"x": np.zeros(3)}}, "in next=, column 'x' must begin"),
    ],
)
def test_a_bad_step_is_refused_and_the_others_are_kept(store, step, change, message):
    good = {"done": [False, False], "next": STEP}
    with store.writer(2) as writer:
        writer.add(STEP, **good)
        with pytest.raises(trajstore.Error, match=message):
            writer.add(step, **good | change)
        writer.add(STEP, **good)
    assert list(store.episodes().length) == [2, 2]


def test_closing_a_store_closes_its_writers(store):
    writer = store.writer()
    add(writer, 0)
    store.close()
    assert store.num_steps == 1
    for call in (lambda: add(writer, 1), writer.flush):
        with pytest.raises(ValueError, match="writer is closed"):
            call()


def test_a_background_error_reaches_the_caller_and_loses_nothing(store, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    added = []

    def record():
        while True:
            add(writer, len(added))
            added.append(len(added))

    with store.writer(flush_seconds=0) as writer, monkeypatch.context() as patch:
        patch.setattr(LocalStorage, "put", full)
        with pytest.raises(trajstore.Error, match="No space left"):
            record()
        with pytest.raises(trajstore.Error, match="No space left"):
            writer.flush()
    assert list(store[0]["x"]) == added


def test_add_does_not_wait_for_the_disk_until_the_queue_is_full(store, monkeypatch):
    release, put, added = threading.Event(), LocalStorage.put, []
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1_000_000)
    monkeypatch.setattr(LocalStorage, "put", lambda *call: release.wait() and put(*call))

    def record():
        with store.writer() as writer:
            for t in range(100):
                writer.add({"camera": np.full(100_000, t, np.uint8)}, done=False)
                added.append(t)

    (thread := threading.Thread(target=record)).start()
    wait_until(lambda: len(added) >= 25)
    thread.join(0.3)
    stalled = len(added)
    release.set()
    thread.join()
    assert stalled <= 30
    assert list(store[0]["camera"][:, 0]) == list(range(100))


def test_an_episode_may_be_larger_than_memory(store, path, monkeypatch, no_sync):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 19)
    tracemalloc.start()
    with store.writer() as writer:
        for t in range(1500):
            writer.add({"x": np.full(5000, t, np.uint32)}, done=t == 1499)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 << 20 < store[0].length * 20_000 / 4
    assert list(store[0]["x"][:, 0]) == list(range(1500))
    assert len(segment_files(path)) > 30


def test_forking_while_a_writer_is_busy_is_safe(store):
    def child_cannot_write(_):
        with pytest.raises(ValueError, match="fork"):
            add(writer, -1)
        writer.close()

    with store.writer(flush_seconds=0) as writer:
        add(writer, 0)
        writer.flush()
        for t in range(1, 6):
            add(writer, t)
            options = {"multiprocessing_context": "fork", "worker_init_fn": child_cannot_write}
            [batch] = DataLoader(SliceDataset(store, 1), 9, num_workers=1, **options)
            assert batch["x"][:, 0].tolist() == batch["_start"].tolist()
    assert list(store[0]["x"]) == list(range(6))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_next_that_cuts_every_episode_is_told_of_once(store, caplog, dtype):
    with store.writer() as writer:
        for step in range(100):
            following = np.array((step + 1) / 7, dtype)
            writer.add({"x": step / 7}, done=False, next={"x": following})
            if step == 50:
                writer.flush()
    assert (
        caplog.text.count("'x' differs from the next=") == (len(store) > 1) == (dtype == "float32")
    )
