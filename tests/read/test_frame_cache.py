"""Frames that are kept decoded, in memory and in `disk_cache`."""

import multiprocessing
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.columns.frames import drawn, episode, read, recorded
from tests.episodes import assert_same, segment_files
from trajstore import Jpeg, Png, Video
from trajstore._columns import images
from trajstore._format import compiled
from trajstore._read.memory_file import MemoryFile
from trajstore.torch import SliceDataset, SliceLoader

pytestmark = pytest.mark.usefixtures("no_sync")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's processes")

SIZE = (64, 96)
FRAME = 64 * 96 * 3
SMALL = 2 << 20  # Room for 112 frames.


@pytest.fixture
def decoded(monkeypatch):
    """A list that gets the size of each frame that this process decodes."""
    sizes, decode = [], images.decode

    def spy(column, cells, frames):
        sizes.extend(frame.shape[:2] for frame in frames)
        decode(column, cells, frames)

    monkeypatch.setattr(images, "decode", spy)
    return sizes


@pytest.fixture
def disk(tmp_path):
    return {"disk_cache": tmp_path / "cache", "cache_bytes": 0}


def epoch(store, size=SIZE, seed=0, order="shuffled"):
    """Read each step once, and check that it has its own frame."""
    dataset = SliceDataset(store.resized({"camera": size}), 1)
    for batch in SliceLoader(dataset, 8, order=order, seed=seed):
        assert read(batch["camera"]).tolist() == batch["number"].tolist()


def count(decoded, *args, **options):
    """The number of frames that an epoch decodes."""
    decoded.clear()
    epoch(*args, **options)
    return len(decoded)


@pytest.mark.parametrize("encoding", [Video(), Jpeg(), Png()], ids=repr)
@pytest.mark.parametrize("place", ["memory", "unshared memory", "disk", "disk without C"])
def test_kept_frames_have_the_same_pixels(path, encoding, place, disk, decoded, monkeypatch):
    if place == "unshared memory":
        monkeypatch.setattr(MemoryFile, "create", lambda size: None)
    if place == "disk without C":
        monkeypatch.setattr(compiled, "IN_USE", False)
    store = recorded(path, [9, 20], encoding, **(disk if "disk" in place else {}))
    plain = trajstore.open(path, cache_bytes=0)
    for size in [(16, 96), SIZE]:
        datasets = [
            SliceDataset(x.resized({"camera": size}), 4, next="camera") for x in (store, plain)
        ]
        for slices in [([0, 1], [5, 6]), ([1, 1, 0, 1], [8, 3, 1, 8])]:
            expected = datasets[1].read(*slices)
            assert_same(datasets[0].read(*slices), expected)
            decoded.clear()
            assert_same(datasets[0].read(*slices), expected)
            assert not decoded


def test_depth_is_kept_too(path, disk, decoded):
    depth = np.random.default_rng(0).integers(0, 60_000, (6, 30, 60)).astype(np.uint16)
    store = trajstore.open(path, "x", encodings={"depth": Png()}, **disk)
    store.append({"depth": depth})
    for _ in range(2):
        assert (SliceDataset(store, 6).read([0], [0])["depth"][0].numpy() == depth).all()
    assert len(decoded) == 6


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
def test_stores_sizes_and_later_runs_share_a_folder(tmp_path, disk, decoded, order):
    paths = [recorded(tmp_path / name, [length]).path for name, length in [("a", 20), ("b", 30)]]
    for expected in ([20, 20, 30, 30], [0, 0, 0, 0]):
        stores = [trajstore.open(path, **disk) for path in paths]
        sizes = [SIZE, (96, 64)]
        assert [count(decoded, x, size, order=order) for x in stores for size in sizes] == expected


@pytest.mark.parametrize("place", ["memory", "disk"])
def test_no_edit_leaves_a_stale_frame(path, tmp_path, disk, place):
    options = disk if place == "disk" else {}

    def check(store):
        view = store.refresh()
        [batch] = SliceLoader(SliceDataset(view, 1), 1000, order="sequential")
        assert_same(batch["camera"][:, 0].numpy(), np.concatenate([x["camera"] for x in view]))

    store = recorded(path, [12, 12], **options)
    store.tag("first")
    check(store)
    shutil.copytree(path, tmp_path / "copy")
    copy = trajstore.open(tmp_path / "copy", "a", **options)
    for number, edited in enumerate([store, copy]):
        edited.append(episode(5 + number, 12))
        check(edited)
    for edit in [
        lambda: store.set_values({0: {"camera": drawn(7, [3])[0]}}),
        lambda: store.add_columns(lambda _: episode(8, 12), {"camera": Png()}, replace=True),
        lambda: store.trim({1: (3, 10)}),
        store.compact,
        lambda: store.restore("first"),
    ]:
        edit()
        check(store)
    trajstore.remove(path)
    store = trajstore.open(path, "x", encodings={"camera": Video()}, **options)
    store.append(episode(9, 12))
    check(store)


def test_another_decoder_decodes_again(path, disk, decoded, monkeypatch):
    recorded(path, [10])
    assert [count(decoded, trajstore.open(path, **disk)) for _ in range(2)] == [10, 0]
    monkeypatch.setattr("av.library_versions", {"libswscale": (99, 0, 0)})
    monkeypatch.setattr(images, "decoder_versions", images.decoder_versions.__wrapped__)
    assert count(decoded, trajstore.open(path, **disk)) == 10


@pytest.mark.parametrize("damage", ["bits", "index", "header", "cut", "deleted"])
@pytest.mark.parametrize("in_c", [compiled.IN_USE, False])
def test_a_damaged_cache_only_misses_and_then_heals(path, disk, decoded, damage, in_c, monkeypatch):
    monkeypatch.setattr(compiled, "IN_USE", in_c)
    store = recorded(path, [40], **disk, disk_cache_bytes=SMALL)
    epoch(store)
    [file] = disk["disk_cache"].iterdir()
    data, noise = np.fromfile(file, np.uint8), np.random.default_rng(0).bytes(20_000)
    if damage == "bits":
        data[5000::30_011] ^= 1
    elif damage != "cut":
        start = 100 if damage == "index" else 9
        data[start : start + len(noise)] = list(noise)
    data[: len(data) // 2 if damage == "cut" else None].tofile(file)
    if damage == "deleted":
        shutil.rmtree(disk["disk_cache"])
    assert count(decoded, store) > 0
    assert count(decoded, store) == 0


@pytest.mark.parametrize("order", ["shuffled", "sequential"])
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_a_small_cache_gives_its_share(path, disk, decoded, place, order, monkeypatch):
    draws = np.random.default_rng(0)
    monkeypatch.setattr("secrets.randbelow", draws.integers)
    options = disk | {"disk_cache_bytes": SMALL} if place == "disk" else {"cache_bytes": SMALL}
    store = recorded(path, [112, 112], **options)
    counts = [count(decoded, store, seed=seed, order=order) for seed in range(4)]
    assert counts[0] == 224
    assert all(112 <= later < 145 for later in counts[1:])


def test_a_full_folder_is_hardly_written_but_yields_to_new_data(
    tmp_path, disk, decoded, monkeypatch
):
    monkeypatch.setattr("secrets.randbelow", np.random.default_rng(0).integers)
    options = disk | {"disk_cache_bytes": SMALL}
    old, new = (recorded(tmp_path / str(x), [x], **options) for x in (300, 100))
    epoch(old)
    [file] = disk["disk_cache"].iterdir()
    before = np.fromfile(file, np.uint8)
    epoch(old, seed=1)
    after = np.fromfile(file, np.uint8)
    assert (before != after[: len(before)]).mean() < 0.1
    assert [count(decoded, new), count(decoded, new)] == [100, 0]
    epoch(old)
    assert count(decoded, old, seed=1) < 220
    assert file.stat().st_size <= SMALL
    assert os.name != "posix" or file.stat().st_mode & 0o077 == 0


def test_a_lower_limit_shrinks_the_folder(path, disk):
    large = recorded(path, [200], **disk)
    epoch(large)
    trajstore.open(path, **disk, disk_cache_bytes=SMALL)
    epoch(large)
    assert sum(file.stat().st_size for file in disk["disk_cache"].iterdir()) <= SMALL


def test_memory_takes_what_the_folder_has_no_room_for(path, disk, decoded, monkeypatch):
    monkeypatch.setattr("secrets.randbelow", lambda _: 1)
    store = recorded(path, [200], **disk | {"disk_cache_bytes": SMALL, "cache_bytes": SMALL})
    assert [count(decoded, store), count(decoded, store)] == [200, 0]


def test_narrow_columns_come_first_in_memory(path, decoded, ranges_read):
    store = trajstore.open(path, "x", encodings={"camera": Png()}, cache_bytes=SMALL)
    store.append({**episode(0, 100), "joints": np.zeros((100, 10_000), np.uint8)})
    epoch(store)
    assert 100 - count(decoded, store, seed=1) <= (SMALL - 1_000_000) // FRAME
    ranges_read.clear()
    SliceDataset(store.select("joints"), 100).read([0], [0])
    assert not ranges_read


@on_linux
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_fill_one_cache_in_memory(path, start, decoded):
    store = recorded(path, [20, 20])
    dataset = SliceDataset(store.resized({"camera": SIZE}), 1)
    for batch in DataLoader(dataset, 4, num_workers=2, multiprocessing_context=start):
        assert read(batch["camera"]).tolist() == batch["number"].tolist()
    assert count(decoded, store) == 0


def train_for_ever(path, options, seed, epochs):
    while True:
        epoch(trajstore.open(path, **options), (64 + seed, 96), seed)
        seed += 1
        epochs.release()


@on_linux
def test_processes_that_overwrite_each_other_and_are_killed_do_no_harm(path, disk, decoded):
    options = disk | {"disk_cache_bytes": SMALL}
    store, context = recorded(path, [80], **options), multiprocessing.get_context("fork")
    epochs = context.Semaphore(0)
    others = [context.Process(target=train_for_ever, args=(path, options, 0, epochs)) for _ in "ab"]
    for other in others:
        other.start()
    try:
        for seed in range(6):
            assert epochs.acquire(timeout=60)
            epoch(store, (64 + seed // 2, 96))
    finally:
        for other in others:
            other.kill()
            other.join()
    assert [other.exitcode for other in others] == [-signal.SIGKILL] * 2
    assert [count(decoded, store, (60, 96)) for _ in range(2)] == [80, 0]


@on_linux
def test_training_goes_on_when_the_disk_is_full(path, disk, decoded):
    import resource

    store = recorded(path, [100], **disk, disk_cache_bytes=SMALL)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SMALL // 2, limits[1]))
    try:
        counts = [count(decoded, store), count(decoded, store)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert counts[0] == 100
    assert 40 < counts[1] < 60


def test_frames_do_not_push_a_remote_stores_files_out(path, disk, web, decoded):
    # The cache keeps some of each 64 frames. Of a remainder, it keeps more or fewer by chance.
    recorded(path, [3 * 64, 3 * 64])
    options = disk | {"disk_cache_bytes": SMALL}
    epoch(trajstore.open(f"{web.url}/{path.name}", **options))
    for file in segment_files(path):
        os.remove(file)
    assert 264 < count(decoded, trajstore.open(f"{web.url}/{path.name}", **options)) < 324


def test_a_cache_that_cannot_be_written_is_refused_at_once(path, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="keep a cache in"):
        trajstore.open(path, "x", disk_cache=tmp_path / "file" / "cache")
    assert not path.exists()


@on_linux
def test_a_symbolic_link_in_the_folder_is_not_followed(path, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "trajstore.cache").symlink_to(tmp_path / "notes")
    with pytest.raises(OSError, match="keep a cache in"):
        trajstore.open(path, "x", disk_cache=tmp_path)
    assert (tmp_path / "notes").read_text() == "mine"


def test_the_frames_of_a_buffer_that_turns_over_are_kept(path, decoded):
    store = recorded(path, [20, 20], capacity=40, cache_bytes=SMALL)
    later = []
    for tag in range(2, 22):
        store.append(episode(tag, 20))
        epoch(store.refresh())
        later.append(count(decoded, store.refresh()))
    assert later.count(0) >= 14
