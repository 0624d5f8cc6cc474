import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import trajstore
from tests.servers import WebServer
from trajstore._storage import place
from trajstore._storage.local import LocalStorage
from trajstore._writing import maintenance

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.traj"


@pytest.fixture
def store(path):
    return trajstore.open(path, "x")


@pytest.fixture
def ranges_read(monkeypatch):
    """Every (file, offset, size) that is read from a segment."""
    seen, read_ranges = [], LocalStorage.read_ranges

    def spy(self, ranges):
        seen.extend(ranges)
        return read_ranges(self, ranges)

    monkeypatch.setattr(LocalStorage, "read_ranges", spy)
    return seen


@pytest.fixture(autouse=True)
def _hasty_vacuum(monkeypatch):
    monkeypatch.setattr(maintenance, "SETTLE_SECONDS", 0)


@pytest.fixture
def no_sync(monkeypatch):
    """For tests of many commits that have nothing to do with power loss."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def samples():
    """Other people's datasets, which the repository does not hold."""
    if not (folder := os.environ.get("TRAJSTORE_SAMPLES")):
        pytest.skip("TRAJSTORE_SAMPLES names no folder of sample datasets")
    return Path(folder)


@pytest.fixture
def web(tmp_path, monkeypatch):
    """A server on loopback for the test's folder."""
    monkeypatch.setattr(place, "FIRST_PAUSE", 0.001)
    with WebServer(tmp_path) as server:
        yield server
