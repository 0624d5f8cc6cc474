"""Buckets

Both servers run on loopback and share the cores with the loader. One delays each reply by 30 ms.
The other is SeaweedFS, read through s3fs with no delay. CPU time is the loader's alone.

`cache_bytes` is 32 MiB. `window_bytes` is 128 MiB for Ant, 256 MiB for Atari 16x64, and otherwise
the default. The episodes are repeated to about three windows or more. The cameras are the robot's
frames at 224x224 and their mirror images, as `Video()`. Each figure is one measurement of the cost
of a batch, after caches and queues have filled.
"""

import asyncio
import multiprocessing
import shutil
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
from aiohttp import web
from PIL import Image

import trajstore
from benchmarks import data
from benchmarks.measure import milliseconds, table
from tests.servers import KEY, SECRET, s3_server
from trajstore.torch import SliceDataset, SliceLoader

DELAY = 0.03
CACHE_BYTES = 32 << 20
SECONDS = 0.8
"""Each figure is timed for at least this long, after half as long to fill caches and queues."""
PLACES = {"disk": "Disk", "http": "30 ms server", "s3": "SeaweedFS"}


class Work(NamedTuple):
    title: str
    store: str
    size: int
    length: int
    window_bytes: int
    batches: Mapping[str, int]
    """The fewest to time in each order: several times those gathered ahead, or most of a window."""


WORKS = [
    Work("Ant 256x32", "ant", 256, 32, 128 << 20, {"shuffled": 10, "blocks": 800}),
    Work("Atari 16x64", "atari", 16, 64, 256 << 20, {"shuffled": 120, "blocks": 1200}),
    Work("Atari 256x5", "atari", 256, 5, 1 << 30, {"shuffled": 12, "blocks": 460}),
    Work("Cameras 32x2", "cameras", 32, 2, 1 << 30, {"shuffled": 36, "blocks": 80}),
]


class Cost(NamedTuple):
    """Of one batch."""

    seconds: float
    cpu_seconds: float
    requests: float


def run(folder: Path) -> None:
    names = write_stores(folder)
    with ExitStack() as stack:
        roots: dict[str, tuple[str, Any]] = {"disk": (str(folder), None)}
        roots["http"] = stack.enter_context(delayed_server(folder)), None
        if shutil.which("weed"):
            roots["s3"] = "s3://bucket", stack.enter_context(seaweedfs(folder, names))
        report([work for work in WORKS if work.store in names], roots)


def write_stores(folder: Path) -> list[str]:
    """Stores of about three times a window's size, or more. Returns their names."""
    trajstore.open(folder / "ant", "x").extend(data.ant() * 5)
    trajstore.open(folder / "atari", "x").extend(data.atari() * 8)
    if (source := data.camera_dataset()) is None:
        return ["ant", "atari"]
    episodes = []
    for episode in data.camera(source):
        frames = episode.pop("camera")
        left = np.stack([np.asarray(Image.fromarray(x).resize((224, 224))) for x in frames])
        episodes.append(episode | {"left": left, "right": left[:, :, ::-1]})
    encodings = {"left": trajstore.Video(), "right": trajstore.Video()}
    once = trajstore.open(folder / "once", "x", encodings=encodings)
    once.extend(episodes)
    trajstore.merge([once] * (12_000 // once.num_steps + 1), folder / "cameras")
    return ["ant", "atari", "cameras"]


def report(works: list[Work], roots: Mapping[str, tuple[str, Any]]) -> None:
    def rows(work: Work) -> Iterator[list[str]]:
        baseline = None
        for order in ("shuffled", "blocks"):
            for place, (root, options) in roots.items():
                if (order, place) == ("shuffled", "s3") and work.size > 32:
                    continue  # s3fs would take about a second for each batch.
                cost = measure(work, order, f"{root}/{work.store}", options)
                baseline = baseline or cost.seconds
                times = map(milliseconds, (cost.seconds, cost.cpu_seconds))
                requests = "" if place == "disk" else f"{cost.requests:.1f}"
                ratio = f"{cost.seconds / baseline:.2f}x"
                yield [work.title, order, PLACES[place], *times, requests, ratio]

    header = ["work", "order", "from", "ms", "CPU ms", "requests", "time against the first row"]
    table("Buckets", header, (row for work in works for row in rows(work)))


def measure(work: Work, order: str, url: str, options: Any) -> Cost:
    store = trajstore.open(url, cache_bytes=CACHE_BYTES, storage_options=options)
    window = {"window_bytes": work.window_bytes} if order == "blocks" else {}
    dataset = SliceDataset(store, work.length)
    loader = SliceLoader(dataset, work.size, order=order, num_batches=10**9, **window)
    least = work.batches[order]
    with counted_requests(store) as requests, closing(iter(loader)) as batches:  # type: ignore[type-var]
        consume(batches, least // 2, SECONDS / 2)
        before = np.array([time.perf_counter(), time.process_time(), len(requests)])
        count = consume(batches, least, SECONDS)
        after = np.array([time.perf_counter(), time.process_time(), len(requests)])
    return Cost(*(after - before) / count)


def consume(batches: Iterator[Any], least: int, seconds: float) -> int:
    """Take batches until both limits are passed. Returns how many."""
    count, end = 0, time.perf_counter() + seconds
    while count < least or time.perf_counter() < end:
        next(batches)
        count += 1
    return count


@contextmanager
def counted_requests(store: Any) -> Iterator[list[None]]:
    """A list that gains an item with each request for a range of the store's files."""
    requests: list[None] = []
    if not store._source.storage.is_remote:
        yield requests
        return
    fs = store._source.storage.location.fs
    cat_file = fs._cat_file

    def counted(*arguments: Any, **options: Any) -> Any:
        requests.append(None)
        return cat_file(*arguments, **options)

    with patch.object(fs, "_cat_file", counted):
        yield requests


@contextmanager
def delayed_server(folder: Path) -> Iterator[str]:
    """The URL of a server in another process, which holds back each reply for `DELAY`."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = multiprocessing.get_context("fork").Process(target=serve, args=(folder, listener))
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()
            server.join()


def serve(folder: Path, listener: socket.socket) -> None:
    """Replies are read on the event loop, since the server shares the cores with the loader."""

    async def reply(request: web.BaseRequest) -> web.Response:
        await asyncio.sleep(DELAY)
        path, wanted = folder / request.path.lstrip("/"), request.http_range
        if not path.is_file():
            return web.Response(status=404)
        with path.open("rb", buffering=0) as file:
            if wanted.start is None:
                return web.Response(body=file.read())
            file.seek(wanted.start)
            return web.Response(status=206, body=file.read(wanted.stop - wanted.start))

    async def serve_forever() -> None:
        handler = web.Server(reply, access_log=None)
        server = await asyncio.get_running_loop().create_server(handler, sock=listener, backlog=256)
        await server.serve_forever()

    asyncio.run(serve_forever())


@contextmanager
def seaweedfs(folder: Path, names: list[str]) -> Iterator[dict[str, str]]:
    """The storage options of a SeaweedFS server whose bucket has copies of the stores."""
    (folder / "seaweedfs").mkdir()
    with s3_server("seaweedfs", folder / "seaweedfs") as endpoint:
        options = {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}
        for name in names:
            trajstore.open(folder / name).copy(f"s3://bucket/{name}", storage_options=options)
        yield options
