import multiprocessing
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import s3fs
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import assert_same, episode, filled, inventory, stream
from tests.servers import SECRET, CloudMock
from trajstore._storage import location
from trajstore.torch import SliceDataset, SliceLoader, SliceSampler


@pytest.fixture(autouse=True)
def _hasty_retries(monkeypatch):
    monkeypatch.setattr(location, "FIRST_PAUSE", 0.001)


def check_whole_life_cycle(url, options):
    store = filled(url, [3, 5, 4], **options)
    with store.writer() as writer:
        stream(writer, 3, 0, 2)
        writer.flush()
        stream(writer, 3, 2, 6, done=True)
    store.set_values({3: {"note": "fold it"}})
    assert trajstore.open(url, **options)[3]["note"] == ["fold it"] * 6
    store.set_values({3: {"note": episode(3, 6)["note"]}})
    store.delete(1)
    store._source.storage.put(f"segments/{'0' * 32}.zarr.zip", b"an orphan")
    store.compact()
    store.vacuum()
    again = trajstore.open(url, **options)
    assert inventory(again) == [(0, 0, 3, True), (2, 0, 4, True), (3, 0, 6, True)]
    assert (again.verify(), len(store._source.storage.files("segments"))) == ([], 1)
    assert store._source.storage.modified("log/latest") > 1e9
    with pytest.raises(FileExistsError):
        trajstore.open(url, "x", **options)
    trajstore.remove(url, **options)
    with pytest.raises(FileNotFoundError, match="no store"):
        trajstore.open(url, **options)


def test_a_store_is_written_read_maintained_and_removed(bucket):
    check_whole_life_cycle(*bucket)


def test_a_store_is_written_read_maintained_and_removed_through_gcsfs(tmp_path):
    with CloudMock(tmp_path) as server:
        options = {"endpoint_url": server.url, "token": "anon"}
        check_whole_life_cycle("gs://bucket/x.traj", {"storage_options": options})


def test_a_range_past_the_end_of_an_object_is_empty(bucket):
    url, options = bucket
    filled(url, [2], **options)
    file = location.Location.of(url, options.get("storage_options")) / "log/latest"
    assert file.read_range(10_000, 10) == b""


def append_some(url, options, tags):
    store = trajstore.open(url, "a", **options)
    return [store.append(episode(tag, 3)) for tag in tags]


def test_racing_writers_lose_and_double_nothing(bucket):
    url, options = bucket
    with ThreadPoolExecutor(3) as pool:
        shares = [range(first, first + 3) for first in (0, 3, 6)]
        ids = [i for some in pool.map(lambda x: append_some(*bucket, x), shares) for i in some]
    store = trajstore.open(url, **options)
    assert [store[i].attrs["tag"] for i in ids] == list(range(9))
    assert len(inventory(store)) == 9


def test_a_commit_whose_reply_is_lost_counts_once(bucket, monkeypatch):
    url, options = bucket
    store, pipe = filled(url, [2], **options), location.Location.attempt

    def lossy(self, call, attempts=None):
        def lose(fs, address):
            call(fs, address)
            raise TimeoutError

        return pipe(self, lose if call.__name__ == "create" else call, attempts)

    monkeypatch.setattr(location.Location, "attempt", lossy)
    assert store.append(episode(1, 3)) == 1
    assert inventory(trajstore.open(url, **options)) == [(0, 0, 2, True), (1, 0, 3, True)]


def test_a_commit_that_arrives_after_its_error_finds_its_data(bucket, monkeypatch):
    url, options = bucket
    store, late = filled(url, [2], **options), []

    def delayed(self, name, data):
        late.append((name, data))
        raise TimeoutError

    with monkeypatch.context() as patch:
        patch.setattr(type(store._source.storage), "create", delayed)
        with pytest.raises(OSError, match="may or may not"):
            store.append(episode(1, 3))
    store._source.storage.create(*late[0])
    assert len(inventory(store.refresh())) == 2


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_loader_workers_read_a_bucket(bucket, start):
    url, options = bucket
    dataset = SliceDataset(filled(url, [9, 7], cache_bytes=0, **options), 3)
    expected = list(SliceLoader(dataset, 4, num_batches=3))
    sampler, context = SliceSampler(dataset, 4, num_batches=3), multiprocessing.get_context(start)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=1, multiprocessing_context=context
    )
    assert_same(list(loader), expected)


def test_stores_are_copied_and_mapped_to_and_from_a_bucket(bucket, path, tmp_path):
    url, options = bucket
    expected = inventory(local := filled(path, [3, 4, 5]))
    mapped = local.copy(url, **options).map(lambda x: x, f"{url}2", workers=2, **options)
    assert inventory(mapped.copy(tmp_path / "back")) == expected
    assert not any(SECRET.encode() in x.read_bytes() for x in tmp_path.rglob("*.*") if x.is_file())


def test_credentials_are_in_no_repr_or_error(bucket, monkeypatch):
    url, options = bucket
    store = filled(url, [2], **options)
    texts = [repr(store), store.path, repr(store._source.storage), repr(store[0])]

    def leak(*_, **__):
        raise RuntimeError(f"signed with {SECRET}")

    monkeypatch.setattr(store._source.storage.location.fs, "cat_file", leak)
    for call in (store.refresh, lambda: trajstore.open(url.replace("//", f"//me:{SECRET}@"))):
        with pytest.raises(trajstore.Error) as caught:
            call()
        texts += traceback.format_exception(caught.value)
    assert SECRET not in "".join(texts)


def test_a_server_that_ignores_conditions_is_refused(moto, monkeypatch):
    pipe = s3fs.S3FileSystem._pipe_file

    async def careless(self, path, data, mode=None):
        return await pipe(self, path, data)

    monkeypatch.setattr(s3fs.S3FileSystem, "_pipe_file", careless)
    options = {"endpoint_url": moto, "skip_instance_cache": True}
    with pytest.raises(ValueError, match="would not be safe"):
        trajstore.open("s3://bucket/careless", "x", storage_options=options)


def test_a_missing_bucket_is_named(moto):
    with pytest.raises(FileNotFoundError, match="bucket of s3://absent/x does not exist"):
        trajstore.open("s3://absent/x", "a", storage_options={"endpoint_url": moto})
