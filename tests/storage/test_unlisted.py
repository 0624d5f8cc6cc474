"""Public buckets that may not be listed, and so answer 403 for a file that they lack."""

import pytest

import trajstore
from tests.episodes import episode, filled, inventory, segment_files
from tests.servers import UnlistedBucket


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bucket/test.traj"


@pytest.fixture
def server(tmp_path):
    with UnlistedBucket(tmp_path) as server:
        yield server


@pytest.fixture(params=["s3", "http"])
def open_remote(request, server):
    url, options = "s3://bucket/test.traj", {"s3": {"endpoint_url": server.url, "anon": True}}
    url = url if request.param == "s3" else f"{server.url}/bucket/test.traj"
    return lambda: trajstore.open(url, storage_options=options)


def test_a_store_is_read_and_followed(path, open_remote):
    local = trajstore.open(path, "x")
    assert len(remote := open_remote()) == 0
    local.extend([episode(0, 3), episode(1, 4)])
    assert inventory(remote.refresh()) == inventory(open_remote()) == inventory(local)
    assert remote.verify() == []


def test_a_reader_goes_on_after_its_files_were_compacted_away(path, open_remote):
    local, remote = filled(path, [3, 4]), open_remote()
    local.compact()
    local.vacuum()
    assert len(segment_files(path)) == 1
    assert inventory(remote) == inventory(local)


def test_a_missing_file_is_damage(path, open_remote):
    filled(path, [3])
    segment_files(path)[0].unlink()
    with pytest.raises(trajstore.CorruptionError, match="missing"):
        open_remote()[0].read()


def test_access_that_ends_is_a_refusal_and_not_the_end_of_the_log(path, server, open_remote):
    filled(path, [3])
    remote, server.is_open = open_remote(), False
    for call in (remote.refresh, remote[0].read, open_remote):
        with pytest.raises(PermissionError, match="refused"):
            call()


def test_an_absent_store_cannot_be_told_from_a_closed_one(open_remote):
    with pytest.raises(PermissionError, match="also says so of an absent store"):
        open_remote()


def test_writing_needs_listings(path, server):
    filled(path, [3])
    options = {"endpoint_url": server.url, "anon": True}
    with pytest.raises(PermissionError, match="refused"):
        trajstore.open("s3://bucket/test.traj", "a", storage_options=options)
