"""Google Cloud Storage, through gcsfs with the defaults that users have."""

import time

import grpc
import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.convert.importing.sources import toy_rlds
from tests.episodes import assert_same, episode, filled, inventory
from tests.servers import CloudMock
from trajstore._format.log import LogFiles
from trajstore._storage.local import LocalStorage
from trajstore._storage.location import Location
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler

URL = "gs://bucket/test.traj"


@pytest.fixture
def google(tmp_path, monkeypatch):
    def no_channel(*_, **__):
        pytest.fail("gRPC was used, which does not survive a fork")

    for module in (grpc, grpc.aio):
        monkeypatch.setattr(module, "secure_channel", no_channel)
        monkeypatch.setattr(module, "insecure_channel", no_channel)
    with CloudMock(tmp_path) as server:
        server.options = {"storage_options": {"endpoint_url": server.url, "token": "anon"}}
        yield server


def test_workers_that_fork_after_the_parent_has_read_get_the_same_batches(path, google):
    filled(path, [9, 7])
    dataset = SliceDataset(trajstore.open(URL, cache_bytes=0, **google.options), 3)
    expected = list(SliceLoader(dataset, 4, num_batches=3))
    sampler = SliceSampler(dataset, 4, num_batches=3)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    assert_same(list(loader), expected)


def test_quick_commits_of_two_writers_write_no_name_twice_in_a_second(path, google):
    trajstore.open(path, "x")
    writers = [trajstore.open(URL, "a", **google.options) for _ in range(2)]
    for tag in range(10):
        writers[tag % 2].append(episode(tag, 2))
    assert google.throttled == []
    assert len(inventory(trajstore.open(URL, **google.options))) == 10
    time.sleep(2)
    writers[0].append(episode(10, 2))
    assert LogFiles(LocalStorage(str(path))).read_hint() == (11, 0)
    assert {x for name, x in google.cache_control.items() if "/log/" in name} == {"no-store"}


def test_a_reader_who_may_not_list_finds_a_log_that_quick_commits_pruned(path, google, no_sync):
    filled(path, [2] * 125, capacity=30)
    writer = trajstore.open(URL, "a", **google.options)
    for tag in range(125, 131):
        writer.append(episode(tag, 2))
    assert not (path / f"log/{0:020}.arrow").exists()
    assert LogFiles(LocalStorage(str(path))).read_hint()[1] > 125
    google.permissions = {"get"}
    assert inventory(trajstore.open(URL, **google.options)) == inventory(trajstore.open(path))


def test_a_403_is_a_refusal(path, google):
    filled(path, [3])
    google.permissions = {"get", "list"}
    with pytest.raises(PermissionError, match="storage.objects.create"):
        trajstore.open(URL, "a", **google.options).append(episode(1, 2))
    google.permissions = set()
    with pytest.raises(PermissionError, match="(?s)refused.*storage.objects.get"):
        trajstore.open(URL, **google.options)


def test_a_range_past_the_end_of_an_object_is_empty(tmp_path, google):
    (tmp_path / "short").write_bytes(b"12345")
    file = Location.of("gs://bucket/short", google.options["storage_options"])
    assert file.read_range(10, 10) == b""


def test_open_x_is_read_anonymously(tmp_path, google, monkeypatch):
    toy_rlds(tmp_path / "robotics/toy/0.1.0")
    monkeypatch.setattr("trajstore._convert.detect.OPENX_ROOT", "gs://bucket/robotics")
    monkeypatch.delenv("TRAJSTORE_OPENX_ROOT")
    episodes = trajstore.stream("openx:toy", storage_options={"endpoint_url": google.url})
    assert [x.length for x in episodes] == [5, 3, 4, 6, 7, 2]
