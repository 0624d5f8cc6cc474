"""A `map` that stopped goes on with `resume=True`, and otherwise begins anew."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import trajstore
from tests.episodes import episode, filled, inventory, wait_until
from trajstore._format import manifest

pytestmark = pytest.mark.usefixtures("no_sync")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.traj"


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_that_raised_opens_as_nothing_and_goes_on(path, out, tmp_path, workers):
    source, seen = filled(path, [3] * 9), tmp_path / "seen"

    def fails_until_it_can_write(stored):
        if stored.id == 5 or seen.exists():
            (seen / str(stored.id)).touch()
        return stored

    with pytest.raises(RuntimeError, match="FileNotFoundError on episode 5 of"):
        source.map(fails_until_it_can_write, out, workers=workers)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        trajstore.open(out)
    with pytest.raises(FileExistsError, match="another source"):
        source.filter(ids=range(1, 9)).map(dict, out, resume=True)
    source.append(episode(9, 3))
    seen.mkdir()
    assert inventory(source.map(fails_until_it_can_write, out, resume=True)) == inventory(source)
    assert sorted(os.listdir(seen)) == list("56789")


def test_a_new_run_begins_anew_with_its_own_columns(path, out, caplog):
    source = filled(path, [2] * 4)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        source.map(lambda x: {"old": [1 / (x.id - 2)]}, out)
    (out / "notes.txt").write_text("mine")
    mapped = source.map(lambda x: {"new": [x.id]}, out)
    assert [(x.id, x["new"][0]) for x in mapped] == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert "anew, without the 2 episodes of an earlier run" in caplog.text
    assert (len(os.listdir(out / "segments")), (out / "notes.txt").exists()) == (1, True)


def test_a_file_that_the_function_reads_may_change_between_runs(path, out, tmp_path):
    def read_file(stored):
        return {"x": np.loadtxt(tmp_path / f"{stored.id}.txt", ndmin=1)}

    source = filled(path, [1, 1])
    (tmp_path / "0.txt").write_text("1")
    with pytest.raises(trajstore.FunctionError, match="resume=True"):
        source.map(read_file, out)
    for name in ("0.txt", "1.txt"):
        (tmp_path / name).write_text("2")
    assert [x["x"][0] for x in source.map(read_file, out)] == [2, 2]


@pytest.mark.parametrize("resume", [False, True])
def test_a_finished_store_is_never_overwritten(path, out, resume):
    source = filled(path, [2, 3])
    before = inventory(source.map(lambda x: x, out, resume=resume))
    with pytest.raises(trajstore.StoreExistsError, match="never overwritten"):
        source.map(lambda x: {"other": [1]}, out, resume=resume)
    assert inventory(trajstore.open(out)) == before


@pytest.mark.parametrize("segment_bytes", [1 << 26, 2500])
def test_a_result_that_was_only_begun_is_not_kept(path, out, monkeypatch, segment_bytes):
    monkeypatch.setattr(manifest, "TARGET_BYTES", segment_bytes)

    def five_each(fails_at, stored):
        for number in range(5):
            if (stored.id, number) == fails_at:
                raise OSError
            yield {"x": [10 * stored.id + number]}

    source = filled(path, [1] * 3)
    with pytest.raises(trajstore.FunctionError):
        source.map(partial(five_each, (1, 4)), out)
    mapped = source.map(partial(five_each, None), out, resume=True)
    assert [x["x"][0] for x in mapped] == [10 * i + n for i in range(3) for n in range(5)]


SLOW = """
import os, pathlib, sys, time, trajstore
def fn(episode):
    if episode.id and not os.path.exists(f"{sys.argv[2]}.fast"):
        pathlib.Path(f"{sys.argv[2]}.{os.getpid()}.pid").touch()
        time.sleep(60)
    return episode
trajstore.open(sys.argv[1]).map(fn, sys.argv[2], workers=2, resume=True)
"""


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the workers in /proc")
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_run_leaves_no_worker_and_goes_on(path, out, tmp_path, how):
    source, command = filled(path, [2] * 4), [sys.executable, "-c", SLOW, path, out]
    with subprocess.Popen(command) as driver:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
        driver.send_signal(how)
    workers = [file.name.split(".")[-2] for file in tmp_path.glob("*.pid")]
    wait_until(lambda: not any(map(is_running, workers)))
    Path(f"{out}.fast").touch()
    assert b"keeps the 1 episode of" in subprocess.run(command, capture_output=True).stderr
    assert inventory(trajstore.open(out)) == inventory(source)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_functions_own_exception_is_the_cause(path, out, workers):
    with pytest.raises(trajstore.FunctionError) as caught:
        filled(path, [1] * 4).map(lambda x: {"x": [1 / (x.id - 2)]}, out, workers=workers)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
