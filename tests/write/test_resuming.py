"""A `map` that stopped goes on with the same function, and begins anew with any other."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import trajstore
from tests.episodes import episode, filled, inventory, wait_until
from trajstore._write.fingerprint import fingerprint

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
        source.filter(ids=range(1, 9)).map(dict, out)
    source.append(episode(9, 3))
    seen.mkdir()
    assert inventory(source.map(fails_until_it_can_write, out)) == inventory(source)
    assert sorted(os.listdir(seen)) == list("56789")


def test_another_function_begins_anew_with_its_own_columns(path, out, caplog):
    source = filled(path, [2] * 4)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        source.map(lambda x: {"old": [1 / (x.id - 2)]}, out)
    (out / "notes.txt").write_text("mine")
    mapped = source.map(lambda x: {"new": [x.id]}, out)
    assert [(x.id, x["new"][0]) for x in mapped] == [(0, 0), (1, 1), (2, 2), (3, 3)]
    assert "anew: its 2 episodes came from another function" in caplog.text
    assert (len(os.listdir(out / "segments")), (out / "notes.txt").exists()) == (1, True)


SCRIPT = """
import dataclasses, enum, functools, logging, re, sys, types
import numpy as np
config = types.ModuleType("config")
config.RATE, config.UNUSED = {attribute}, object()
SCALE, NAMES, WEIGHTS = {constant}, {{"a", "b", "c", {member}}}, np.full(3, {array})
PATTERN, LOG, length = re.compile({pattern}), logging.getLogger("mine"), open(sys.executable, "rb")
length.close()

class Mode(enum.Enum):
    FAST = {enum}

@dataclasses.dataclass
class Model:
    gain: float = 1.0

    @property
    def bias(self):
        return {method}

@functools.cache
def helper(n):
    return helper(n - 1) if n else {helper}

def make(offset, model):
    def fn(episode, clip={default}, *, mode=Mode.FAST):
        LOG.debug(PATTERN, NAMES, np.add, episode.length)
        return [SCALE * x + offset for x in WEIGHTS], helper(2), model, config.RATE, {literal}
    return fn

fn = functools.partial(make({closure}, Model({instance})), mode={keyword})
"""
PARTS = ["attribute", "constant", "member", "array", "pattern", "enum", "method", "helper"]
PARTS += ["default", "literal", "closure", "instance", "keyword"]
SAME = dict.fromkeys(PARTS, "'1'")


def defined(**changes):
    exec(SCRIPT.format(**SAME | changes), namespace := {"__name__": "__notebook__"})
    return namespace["fn"]


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__notebook__", type(sys)("__notebook__"))


@pytest.mark.usefixtures("notebook")
@pytest.mark.parametrize("part", PARTS)
def test_a_function_is_all_that_it_reaches(part):
    assert fingerprint(defined()) == fingerprint(defined()) != fingerprint(defined(**{part: "'2'"}))


def test_a_function_is_the_same_in_another_process():
    code = (
        SCRIPT.format(**SAME)
        + "import trajstore; print(trajstore._write.fingerprint.fingerprint(fn))"
    )
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    }
    assert len(printed) == 1


def test_a_model_counts_by_its_weights():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    assert fingerprint(first) != fingerprint(second)
    second.load_state_dict(first.state_dict())
    assert fingerprint(first) == fingerprint(second)


def test_a_module_that_the_function_imports_counts_by_its_text(tmp_path, monkeypatch):
    def fn(_):
        import my_filters

        return my_filters.LIMIT

    prints = []
    for limit in (1, 1, 2):
        (tmp_path / "my_filters.py").write_text(f"LIMIT = {limit}")
        monkeypatch.syspath_prepend(tmp_path)
        prints.append(fingerprint(fn))
    assert prints[0] == prints[1] != prints[2]


def test_a_function_that_cannot_be_told_never_goes_on(path, out, tmp_path, caplog):
    def fn(lock, stored):
        return {"x": np.loadtxt(tmp_path / f"{stored.id}.txt", ndmin=1)}

    source, locked = filled(path, [1, 1]), partial(fn, threading.Lock())
    (tmp_path / "0.txt").write_text("1")
    with pytest.raises(RuntimeError):
        source.map(locked, out)
    for name in ("0.txt", "1.txt"):
        (tmp_path / name).write_text("2")
    assert [x["x"][0] for x in source.map(locked, out)] == [2, 2]
    assert "cannot be told" in caplog.text


SLOW = """
import os, pathlib, sys, time, trajstore
def fn(episode):
    if episode.id and not os.path.exists(f"{sys.argv[2]}.fast"):
        pathlib.Path(f"{sys.argv[2]}.{os.getpid()}.pid").touch()
        time.sleep(60)
    return episode
trajstore.open(sys.argv[1]).map(fn, sys.argv[2], workers=2)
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
    assert b"keeps the 1 episodes" in subprocess.run(command, capture_output=True).stderr
    assert inventory(trajstore.open(out)) == inventory(source)
