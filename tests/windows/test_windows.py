"""Windows, as far as Linux can imitate it."""

import ntpath
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import trajstore
from tests.episodes import filled, inventory
from trajstore._storage import location


@pytest.mark.skipif(sys.platform != "linux", reason="the imitation needs /proc")
def test_stores_are_read_and_written_without_what_only_posix_has(tmp_path, web):
    filled(tmp_path / "made.traj", [9, 7])
    command = [sys.executable, "-m", "tests.windows.program", tmp_path, f"{web.url}/made.traj"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    written = trajstore.open(tmp_path / "written.traj")
    assert (len(inventory(written)), written.verify()) == (14, [])


@pytest.fixture
def windows_paths(monkeypatch):
    paths = SimpleNamespace(path=ntpath, sep="\\", fsdecode=os.fsdecode, PathLike=os.PathLike)
    monkeypatch.setattr(location, "os", paths)


@pytest.mark.parametrize(
    "text", [r"C:\data\x.traj", "C:/data/x.traj/", "C://data/x.traj", "file:///C:/data/x.traj"]
)
def test_a_drive_is_no_protocol(windows_paths, text):
    found = location.Location.of(text)
    assert (found.is_local, found.path, found.name) == (True, "C:/data/x.traj", "x.traj")
    assert found.parent.parent.path == "C:/"
    assert (found.parent.parent / "other").path == "C:/other"


def test_a_network_share_is_a_local_path(windows_paths):
    assert location.Location.of(r"\\server\share\x.traj").path == "//server/share/x.traj"


@pytest.mark.parametrize("name", [r"..\secret", r"videos\..\..\secret", r"\secret"])
def test_backslashes_do_not_lead_out_of_a_dataset(windows_paths, name):
    with pytest.raises(PermissionError, match="outside"):
        location.Location.of(r"C:\data") / name
