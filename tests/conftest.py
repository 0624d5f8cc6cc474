import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

import trajstore
from tests.servers import KEY, SECRET, WebServer, s3_server
from trajstore._storage import location
from trajstore._storage.local import LocalStorage
from trajstore._write import upkeep

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell ignores Ctrl-C in a job that it puts in the background, and Python then does too.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Whatever a test forgets, no client looks beyond this machine.
os.environ |= {
    "TRAJSTORE_OPENX_ROOT": os.devnull,
    "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
    "AWS_ACCESS_KEY_ID": KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:1",
    "NO_GCE_CHECK": "true",  # Or gcsfs may ask the metadata server which machine it is on.
    "HF_ENDPOINT": "http://127.0.0.1:1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback.
}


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
    monkeypatch.setattr(LocalStorage, "folder", None)  # Or the compiled gather would read alone.
    return seen


@pytest.fixture(autouse=True)
def _hasty_vacuum(monkeypatch):
    monkeypatch.setattr(upkeep, "SETTLE_SECONDS", 0)


@pytest.fixture(autouse=True)
def _default_start_method():
    """Importing TorchRL chooses spawn for the whole process, and so for every other test."""
    multiprocessing.set_start_method(None, force=True)


@pytest.fixture(autouse=True)
def _own_hub_cache(tmp_path_factory, monkeypatch):
    """A store on the Hub is cached by default, and that must not be in the user's home."""
    folder = str(tmp_path_factory.getbasetemp() / "hub-cache")
    monkeypatch.setenv("HF_ASSETS_CACHE", folder)
    if constants := sys.modules.get("huggingface_hub.constants"):
        monkeypatch.setattr(constants, "HF_ASSETS_CACHE", folder)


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
    monkeypatch.setattr(location, "FIRST_PAUSE", 0.001)
    with WebServer(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def moto(tmp_path_factory):
    with s3_server("moto", tmp_path_factory.mktemp("moto")) as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    with s3_server("seaweedfs", tmp_path_factory.mktemp("seaweedfs")) as endpoint:
        yield endpoint


@pytest.fixture(params=["moto", "seaweedfs"])
def bucket(request):
    """A URL that holds nothing yet, and the keywords that reach it."""
    options = {"endpoint_url": request.getfixturevalue(request.param), "key": KEY, "secret": SECRET}
    return f"s3://bucket/{uuid4().hex}/a b.traj", {"storage_options": options}


@pytest.fixture(scope="module")
def cluster():
    import ray

    # Even with the dashboard and statistics off, that process would ask which cloud it is in.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 << 20)
    yield ray
    ray.shutdown()
