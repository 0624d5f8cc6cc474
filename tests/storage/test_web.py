import os
import time
import traceback
from email.utils import formatdate
from itertools import cycle, repeat

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import assert_same, episode, filled, inventory, segment_files
from trajstore._storage import location
from trajstore._storage.remote import _merge_ranges
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler

FRAME = 84 * 84


@pytest.fixture
def noise(path):
    """Frames that do not compress, so that their stored size is known."""
    frames = np.random.default_rng(0).integers(256, size=(8, 500, 84, 84), dtype=np.uint8)
    store = trajstore.open(path, "x")
    store.extend({"frame": rows, "step": np.arange(500)} for rows in frames)
    return store


def take_reply_sizes(web):
    """The sizes of the replies for segments since the last call."""
    sizes, web.sent = [size for path, size in web.sent if "segments" in path], []
    return sizes


def test_a_pruned_log_is_found_without_listings_and_followed(path, web, no_sync):
    local, other = filled(path, [2], capacity=30), trajstore.open(path, "a")
    for tag in range(1, 220):
        local.append(episode(tag, 2))
    other.append(episode(220, 2))
    assert not (path / f"log/{0:020}.arrow").exists()
    remote = trajstore.open(f"{web.url}/{path.name}")
    local.append(episode(221, 2))
    assert inventory(remote.refresh()) == inventory(local)
    assert remote.verify() == []


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize("has_cache", [True, False])
def test_faults_never_give_wrong_data(path, tmp_path, web, honours_ranges, has_cache):
    expected = inventory(filled(path, [30, 2, 400]))
    web.honours_ranges, web.faults = (
        honours_ranges,
        cycle([503, None, "short", None, None, "cut", None, None, None]),
    )
    cache = tmp_path / "cache" if has_cache else None
    assert inventory(trajstore.open(f"{web.url}/{path.name}", disk_cache=cache)) == expected


def test_a_lasting_fault_is_an_error_and_not_an_absence(path, web):
    filled(path, [3])
    store = trajstore.open(
        f"{web.url}/{path.name}?token=open-sesame".replace("//", "//me:hunter2@")
    )
    web.faults = repeat(503)
    for call in (store.refresh, store[0].read):
        with pytest.raises(OSError, match="could not reach.*503") as caught:
            call()
        text = repr(store) + "".join(traceback.format_exception(caught.value))
        assert "hunter2" not in text
        assert "open-sesame" not in text


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize("compresses", ["if allowed", "always"])
def test_a_server_that_compresses_gives_the_same_data(path, web, compresses, honours_ranges):
    expected = inventory(filled(path, [30, 2, 400]))
    web.compresses, web.honours_ranges = compresses, honours_ranges
    options = {"headers": {"X-Own": "kept"}}
    assert inventory(trajstore.open(f"{web.url}/{path.name}", storage_options=options)) == expected


def test_a_server_that_may_compress_still_sends_only_the_ranges(noise, web):
    web.compresses = "if allowed"
    SliceLoader(SliceDataset(trajstore.open(f"{web.url}/test.traj"), 4), 8).sample()
    assert sum(take_reply_sizes(web)) < 1.5 * 8 * 2 * 13 * FRAME


@pytest.mark.parametrize("as_date", [False, True])
def test_a_pause_that_the_server_asks_for_is_made(path, web, monkeypatch, as_date):
    expected, pauses = inventory(filled(path, [3])), []
    monkeypatch.setattr(location, "time", type("Clock", (), {"sleep": pauses.append}))
    web.faults = iter([429])
    web.retry_after = formatdate(time.time() + 120, usegmt=True) if as_date else 120
    assert inventory(trajstore.open(f"{web.url}/{path.name}")) == expected
    assert pauses == [pytest.approx(120, abs=20)]
    web.faults, web.retry_after = repeat(429), 86_400
    with pytest.raises(OSError, match="429.*pause of 86,400 seconds"):
        trajstore.open(f"{web.url}/{path.name}")
    assert len(pauses) == 1


def test_missing_and_cut_files_are_damage(path, web):
    filled(path, [3, 3])
    first, second = segment_files(path)
    first.unlink()
    second.write_bytes(second.read_bytes()[:100])
    for stored, message in zip(
        trajstore.open(f"{web.url}/{path.name}"), ["missing", "cut short"], strict=True
    ):
        with pytest.raises(trajstore.CorruptionError, match=message):
            stored.read()
    with pytest.raises(FileNotFoundError, match="no store"):
        trajstore.open(f"{web.url}/absent")


@pytest.mark.parametrize(("honours_ranges", "requests"), [(True, 3), (False, 1)])
def test_an_open_file_seeks_and_buffers_its_requests(tmp_path, web, honours_ranges, requests):
    data = np.random.default_rng(0).bytes(2_000_000)
    (tmp_path / "data.bin").write_bytes(data)
    web.honours_ranges, web.faults = honours_ranges, iter([503])
    with location.Location.of(f"{web.url}/data.bin?token=open-sesame").open() as file:
        assert "open-sesame" not in repr(file)
        assert file.read(10) + file.read(10) == data[:20]
        file.seek(-5, os.SEEK_END)
        assert (file.read(10), file.read(10)) == (data[-5:], b"")
        file.seek(1_000_000)
        assert file.read() == data[1_000_000:]
    assert len(web.sent) == requests


def test_training_starts_with_no_download(noise, web):
    remote = trajstore.open(f"{web.url}/test.traj")
    batch = SliceLoader(SliceDataset(remote, 4), 8).sample()
    assert_same(batch, SliceLoader(SliceDataset(noise, 4), 8).sample())
    assert sum(take_reply_sizes(web)) < 1.5 * 8 * 2 * 13 * FRAME


def test_a_batchs_requests_are_under_way_together(noise, web, monkeypatch):
    loader = SliceLoader(SliceDataset(trajstore.open(f"{web.url}/test.traj", cache_bytes=0), 2), 16)
    loader.sample()
    waiting, most, sleep = [], [], time.sleep

    def wait(_):
        waiting.append(None)
        sleep(0.3)
        most.append(len(waiting))
        waiting.pop()

    monkeypatch.setattr("tests.servers.time", type("Clock", (), {"sleep": wait}))
    loader.sample()
    assert max(most) > 8


def test_a_column_that_is_read_often_is_fetched_once_and_kept(noise, web):
    loader = SliceLoader(SliceDataset(trajstore.open(f"{web.url}/test.traj"), 2), 512)
    for _ in range(5):
        loader.sample()
    take_reply_sizes(web)
    loader.sample()
    assert not take_reply_sizes(web)


@pytest.mark.parametrize("limit", [4 << 20, 64 << 20])
def test_a_disk_cache_serves_later_epochs_within_its_limit(noise, web, tmp_path, limit):
    def epoch():
        options = {"disk_cache": tmp_path / "cache", "disk_cache_bytes": limit}
        store = trajstore.open(f"{web.url}/test.traj", **options)
        assert_same([x.read() for x in store], [x.read() for x in noise])
        return sum(take_reply_sizes(web))

    assert epoch() > 4000 * FRAME
    assert (epoch() == 0) == (limit > 4000 * FRAME)
    [file] = (tmp_path / "cache").iterdir()
    assert file.stat().st_size <= limit
    data = np.fromfile(file, np.uint8)
    data[::100_003] ^= 1
    data.tofile(file)
    assert epoch() > 0


def test_workers_fill_one_cache_from_a_server_at_once(path, web, no_sync):
    local = filled(path, [9] * 12)
    dataset = SliceDataset(trajstore.open(f"{web.url}/test.traj"), 3)
    web.delay, sampler = 0.02, SliceSampler(dataset, 64, num_batches=4)
    batches = list(DataLoader(dataset, None, sampler=sampler, num_workers=2))
    assert_same(batches, list(SliceLoader(SliceDataset(local, 3), 64, num_batches=4)))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 999), st.integers(1, 99))))
def test_merged_requests_cover_their_ranges_with_little_more(ranges):
    requests, owners = _merge_ranges(ranges, whole=False)
    for (name, offset, size), owner in zip(ranges, owners, strict=True):
        file, start, length = requests[owner]
        assert file == name
        assert start <= offset <= start + length - size
    assert sum(x[2] for x in requests) <= 1.25 * sum(x[2] for x in ranges)
    assert len(_merge_ranges([("a", 0, 5), ("a", 5, 5), ("a", 11, 5), ("a", 99, 5)], False)[0]) == 2
