"""The Hugging Face Hub, through its own client."""

import os
import time
import traceback

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.convert.importing.sources import toy_rlds
from tests.episodes import assert_same, episode, filled, inventory, segment_files
from tests.servers import CloudMock
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler

URL = "hf://datasets/a/b/test.traj"

pytestmark = pytest.mark.skipif(
    os.environ.get("HF_HUB_OFFLINE") == "1", reason="offline, the client refuses even a mock"
)


@pytest.fixture
def hub(tmp_path):
    with CloudMock(tmp_path) as server:
        yield server


def open_on_hub(hub, url=URL, mode="r", token=False, **options):
    return trajstore.open(
        url, mode, storage_options={"endpoint": hub.url, "token": token}, **options
    )


def segment_requests(hub):
    requests, hub.hub_requests = [x for x in hub.hub_requests if "/segments/" in x], []
    return requests


def noise(path, files, steps):
    store, random = trajstore.open(path, "x"), np.random.default_rng(0)
    for _ in range(files):
        frames = random.integers(256, size=(steps, 64, 64), dtype=np.uint8)
        store.append({"frame": frames, "step": np.arange(steps)})
    return store


def test_a_store_is_read_and_not_written(path, hub):
    expected = inventory(filled(path, [3, 5]))
    assert inventory(open_on_hub(hub)) == expected
    assert open_on_hub(hub).verify() == []
    with pytest.raises(PermissionError, match="can only be read"):
        open_on_hub(hub, mode="a")
    with pytest.raises(FileNotFoundError, match="no store"):
        open_on_hub(hub, f"{URL}2")


def test_what_is_pushed_later_is_seen(path, hub, no_sync):
    local, early = filled(path, [3]), open_on_hub(hub)
    inventory(early)
    for tag in range(1, 12):  # The hint grows by a digit.
        local.append(episode(tag, 2))
    local.compact()
    assert inventory(early.refresh()) == inventory(open_on_hub(hub)) == inventory(local)
    assert early.verify() == []


def test_training_asks_once_for_each_file_and_later_runs_for_none(path, hub):
    local = noise(path, files=4, steps=300)
    expected = list(SliceLoader(SliceDataset(local, 4), 32, num_batches=5))
    for requests in (4, 0):
        dataset = SliceDataset(open_on_hub(hub, cache_bytes=0), 4)
        assert_same(list(SliceLoader(dataset, 32, num_batches=5)), expected)
        assert len(segment_requests(hub)) == requests


def test_data_beyond_the_cache_is_not_downloaded_again_and_again(path, tmp_path, hub, no_sync):
    local = noise(path, files=24, steps=100)
    options = {"disk_cache": tmp_path / "cache", "disk_cache_bytes": 2 << 20, "cache_bytes": 0}
    batches = SliceLoader(SliceDataset(open_on_hub(hub, **options), 2), 16, num_batches=6)
    assert_same(list(batches), list(SliceLoader(SliceDataset(local, 2), 16, num_batches=6)))
    whole = [name for name in hub.downloads if "/segments/" in name]
    assert 0 < len(whole) == len(set(whole)) < 24


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_read_a_store(path, hub, start):
    expected = list(SliceLoader(SliceDataset(filled(path, [9, 7]), 3), 4, num_batches=3))
    dataset = SliceDataset(open_on_hub(hub, cache_bytes=0), 3)
    sampler = SliceSampler(dataset, 4, num_batches=3)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=1, multiprocessing_context=start
    )
    assert_same(list(loader), expected)


def test_the_end_of_a_rate_limits_window_is_waited_for(path, hub, caplog):
    expected = inventory(filled(path, [3]))
    for read in (
        lambda: open_on_hub(hub),
        open_on_hub(hub).refresh,
    ):  # The API's limit, and the files'.
        hub.limited_until, hub.hub_requests = time.monotonic() + 1, []
        assert inventory(read()) == expected
        assert hub.hub_requests[0] == hub.hub_requests[1] != hub.hub_requests[2]
    assert "waiting 1 s" in caplog.text


@pytest.mark.parametrize("access", ["gated", "private"])
@pytest.mark.parametrize("token", [False, "hf_of_a_stranger"])
def test_a_closed_repository_is_named_as_such_and_opens_with_a_token(path, hub, access, token):
    expected, hub.access = inventory(filled(path, [3])), access
    with pytest.raises(PermissionError, match=f"{access}.*HF_TOKEN") as caught:
        open_on_hub(hub, token=token)
    assert "a_stranger" not in "".join(traceback.format_exception(caught.value))
    assert inventory(open_on_hub(hub, token=hub.TOKEN)) == expected


def test_an_unknown_revision_is_named(path, hub):
    expected = inventory(filled(path, [3]))
    assert inventory(open_on_hub(hub, URL.replace("a/b", "a/b@main"))) == expected
    with pytest.raises(OSError, match="a/b@old.* has no such revision"):
        open_on_hub(hub, URL.replace("a/b", "a/b@old"))


def test_missing_and_cut_files_are_damage(path, hub):
    filled(path, [3, 3])
    first, second = segment_files(path)
    first.unlink()
    second.write_bytes(second.read_bytes()[:100])
    for stored, message in zip(open_on_hub(hub), ["missing", "cut short"], strict=True):
        with pytest.raises(trajstore.CorruptionError, match=message):
            stored.read()


def test_a_file_that_is_pushed_again_whole_replaces_the_cut_one_in_the_cache(path, hub):
    expected = inventory(filled(path, [3]))
    [file] = segment_files(path)
    file.write_bytes((data := file.read_bytes())[:100])
    with pytest.raises(trajstore.CorruptionError, match="cut short"):
        inventory(open_on_hub(hub))
    file.write_bytes(data)
    assert inventory(open_on_hub(hub)) == expected


def test_other_formats_are_streamed_from_the_hub(tmp_path, hub):
    toy_rlds(tmp_path / "toy")
    options = {"endpoint": hub.url, "token": False}
    episodes = trajstore.stream("hf://datasets/a/b/toy", storage_options=options)
    assert [x.length for x in episodes] == [5, 3, 4, 6, 7, 2]
    hub.access = "gated"
    with pytest.raises(PermissionError, match="gated"):
        list(trajstore.stream("hf://datasets/a/b/toy", storage_options=options))
