"""The compiled gather gives what the Python one does: the same rows, or the same error."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.episodes import assert_same, code, segment_files
from tests.test_docs import ROOT
from trajstore._format import compiled, segment, tensor_arrays
from trajstore.torch import SliceDataset, SliceLoader

pytestmark = [
    pytest.mark.skipif(not trajstore.compiled, reason="the compiled gather is not in use"),
    pytest.mark.usefixtures("no_sync"),
]

CODECS = {"raw": None, "zstd": numcodecs.Zstd(1)}


def in_python():
    return mock.patch.object(compiled, "IN_USE", False)


def compiled_alone():
    return mock.patch.object(tensor_arrays, "gather", side_effect=AssertionError)


def make(path, lengths, width):
    store = trajstore.open(path, "a", encodings=CODECS)
    for tag, length in enumerate(lengths):
        rows = code(tag, range(length + 1))[:, None] + np.arange(width) // 7
        columns = {"raw": rows, "zstd": rows.astype(np.float64), "flag": rows[:, 0] % 3 == 0}
        steps = {name: values[:-1] for name, values in columns.items()}
        store.append(steps, {name: values[-1] for name, values in columns.items()})
    return store


def outcome(path, **options):
    try:
        dataset = SliceDataset(trajstore.open(path, cache_bytes=0), **options)
        return SliceLoader(dataset, 40).sample()
    except trajstore.Error as error:
        return f"{type(error).__name__}: {error}"


@given(
    lengths=st.lists(st.integers(1, 300), min_size=1, max_size=4),
    width=st.sampled_from([1, 5, 60, 3000]),
    length=st.integers(1, 70),
    next=st.sampled_from([(), "zstd", ("raw", "zstd", "flag")]),
    offsets=st.none() | st.lists(st.integers(-40, 40), min_size=1, max_size=6),
    compacts=st.booleans(),
)
def test_both_gathers_give_the_same_batches(lengths, width, length, next, offsets, compacts):
    options = {"length": length, "next": next, "pad": (length - 1, length // 2)}
    options["offsets"] = offsets and {"zstd": offsets}
    with tempfile.TemporaryDirectory() as path:
        store = make(path, lengths, width)
        if compacts:
            store.compact()
        with in_python():
            expected = outcome(path, **options)
        with compiled_alone():
            assert_same(outcome(path, **options), expected)
    assert isinstance(expected, dict)


def test_both_gathers_name_the_same_damage(path):
    make(path, [40], 60)
    [file] = segment_files(path)
    sound, rng, errors = file.read_bytes(), np.random.default_rng(0), set()
    for at in rng.integers(len(sound), size=120).tolist():
        flipped = sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :]
        file.write_bytes(flipped if at % 4 else sound[:at])
        with in_python():
            expected = outcome(path, length=8, next="zstd")
        assert_same(outcome(path, length=8, next="zstd"), expected)
        errors |= {expected} if isinstance(expected, str) else set()
    assert len(errors) >= 3


@pytest.mark.parametrize(
    ("harm", "message"),
    [(lambda file: os.truncate(file, 900), "cut short"), (os.unlink, "missing")],
)
def test_a_file_may_be_harmed_under_a_reader(path, harm, message):
    make(path, [300], 600)
    loader = SliceLoader(SliceDataset(trajstore.open(path, cache_bytes=0), 16), 64)
    loader.sample()
    threading.Timer(0.05, harm, segment_files(path)).start()

    def read_on():
        for batch in loader:
            assert (batch["raw"][:, 0, 0] == batch["_start"]).all()

    with pytest.raises(trajstore.CorruptionError, match=message):
        read_on()


def test_files_that_are_not_in_memory_are_read(path):
    make(path, [200, 200, 200], 3000)
    loader = SliceLoader(SliceDataset(trajstore.open(path, cache_bytes=0), 3), 30)
    os.sync()
    for _ in range(3):
        for file in segment_files(path):
            with file.open("rb") as opened:
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with compiled_alone():
            batch = loader.sample()
        expected = code(batch["_episode"], batch["_start"])
        for name in CODECS:
            assert (batch[name][:, 0, -1].numpy() == expected + 2999 // 7).all()


def test_the_compiled_gather_decodes_what_was_fetched_from_a_server(path, web):
    make(path, [50, 70], 60)
    with compiled_alone():
        assert_same(outcome(f"{web.url}/{path.name}", length=9), outcome(path, length=9))


def test_other_codecs_are_left_to_python(path):
    make(path, [30], 5)
    store = trajstore.open(path, "a", encodings={"zstd": numcodecs.LZ4()})
    store.append(store[0])
    with mock.patch.object(tensor_arrays, "gather", wraps=tensor_arrays.gather) as in_use:
        batch = outcome(path, length=4)
    assert [call.args[0].name for call in in_use.call_args_list] == ["zstd"]
    assert (batch["zstd"] == batch["raw"]).all()


def test_reading_goes_on_when_the_shards_do_not_fit_their_cache(path, monkeypatch):
    make(path, [30] * 12, 5)
    expected = outcome(path, length=4)
    monkeypatch.setattr(segment, "_SHARD_BYTES", 8000)
    with compiled_alone():
        assert_same(outcome(path, length=4), expected)


@contextmanager
def busy(loader):
    """Keep another thread inside the gather for most of the time."""
    stop = threading.Event()

    def read():
        while not stop.is_set():
            loader.sample()

    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_child_that_is_forked_in_mid_gather_can_gather(path):
    store = make(path, [300], 3000)
    expected = store[0]["zstd"]
    with busy(SliceLoader(SliceDataset(trajstore.open(path, cache_bytes=0), 64), 16)):
        for _ in range(10):
            if not (child := os.fork()):
                os._exit(0 if np.array_equal(store[0]["zstd"], expected) else 1)
            assert os.waitpid(child, 0)[1] == 0


def test_ctrl_c_ends_a_long_gather_early(path):
    """The rows are read in order, so the last are still zero."""
    store = trajstore.open(path, "x", encodings={"x": numcodecs.Zstd(1)})
    store.append({"x": np.random.default_rng(0).integers(1, 9, (2000, 30_000), np.uint8)})
    source, state = store._source, store._selection.state
    rows = np.arange(2000)[None]
    outs = [{"x": np.zeros((2000, 30_000), np.uint8)} for _ in range(12)]
    addresses = [(np.array([list(state.segments)]), rows)] * len(outs)
    store[0].read(0, 1)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.01)
        with pytest.raises(KeyboardInterrupt):
            source.reader(state).read(state.schema, state.segments, addresses, outs, 1)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert outs[0]["x"][0].all()
    assert not outs[0]["x"][-1].any()


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="it needs gcc")
def test_the_sanitizers_find_nothing():
    command = [sys.executable, "-m", "tests.format.fuzz_compiled", "600", "0"]
    counts = subprocess.check_output(command, cwd=ROOT, text=True)
    assert all(kind in counts for kind in ("sound", "hostile, read", "hostile, refused"))


def test_without_a_compiler_the_package_builds_and_reads_in_python(tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "trajstore", tmp_path / "source/trajstore", ignore=ignored)
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    build = [sys.executable, "setup.py", "-q", "build", "--build-lib", tmp_path / "built"]
    subprocess.run(build, cwd=tmp_path / "source", env=os.environ | {"CC": "absent"}, check=True)
    make(tmp_path / "a.traj", [3], 1)
    program = "import trajstore as t; print(t.compiled, t.open('../a.traj')[0]['zstd'].ravel())"
    # Without `site`, an editable install cannot lend its own compiled module.
    libraries = {"PYTHONPATH": str(Path(np.__file__).parents[1])}
    run = [sys.executable, "-S", "-c", program]
    printed = subprocess.check_output(run, cwd=tmp_path / "built", env=libraries, text=True)
    assert printed == "False [0. 1. 2.]\n"


def test_a_batch_larger_than_the_cpus_caches_is_the_same(path):
    make(path, [100, 130], 1001)
    with in_python():
        expected = outcome(path, length=50, next="zstd", pad=(3, 3))
    with compiled_alone():
        assert_same(outcome(path, length=50, next="zstd", pad=(3, 3)), expected)
