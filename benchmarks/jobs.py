"""Jobs and servers

The server is on loopback, with 20 ms added to each request. Shard indexes and narrow columns are
cached.
"""

import asyncio
import multiprocessing
import socket
import statistics
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from aiohttp import web

import trajstore
from benchmarks import data
from benchmarks.measure import as_much, faster, in_turns, table, timed
from benchmarks.writing import afresh
from trajstore._storage.location import Location
from trajstore._storage.remote import RemoteStorage
from trajstore.torch import SliceDataset, SliceLoader

DELAY = 0.02


def run(folder: Path) -> None:
    store = trajstore.open(folder / "atari", "x")
    store.extend(data.atari() * 4)

    def mapped(workers: int, path: Path) -> None:
        store.map(busy, path, workers=workers)

    a, b = in_turns({str(n): afresh(folder, partial(mapped, n)) for n in (2, 1)}, 3).values()
    rows = [
        [
            "A CPU-bound `map` on two workers",
            f"{a:.1f} s",
            "On one",
            f"{b:.1f} s",
            faster(b / a),
        ]
    ]
    table(
        "Jobs and servers",
        ["work", "trajstore", "compared with", "", "ratio"],
        rows + remote(folder),
    )


def busy(episode: trajstore.Episode) -> Any:
    return {"sum": [sum(frame.tobytes()) for frame in episode["observation"]]}


def remote(folder: Path) -> list[list[str]]:
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        server = multiprocessing.get_context("fork").Process(target=serve, args=(folder, listener))
        server.start()
        try:
            store = trajstore.open(
                f"http://127.0.0.1:{listener.getsockname()[1]}/atari", cache_bytes=32 << 20
            )
            loader = SliceLoader(SliceDataset(store, 16), 64)
            for _ in range(10):
                loader.sample()
            seconds = statistics.median(timed(loader.sample) for _ in range(30))
            spy = partial(mock.patch.object, autospec=True)
            with (
                spy(RemoteStorage, "read_ranges", side_effect=RemoteStorage.read_ranges) as asked,
                spy(Location, "request_ranges", side_effect=Location.request_ranges) as sent,
            ):
                loader.sample()
        finally:
            server.kill()
    needed = sum(size for call in asked.call_args_list for _, _, size in set(call.args[1]))
    fetched = sum(size for call in sent.call_args_list for _, _, size in call.args[1])
    return [
        [
            "Atari 64x16 over HTTP",
            f"{1e3 * seconds:.0f} ms",
            "A round trip",
            "20 ms",
            as_much(seconds / DELAY),
        ],
        ["Its bytes", f"{fetched:,}", "Its chunks'", f"{needed:,}", as_much(fetched / needed)],
    ]


def serve(folder: Path, listener: socket.socket) -> None:
    @web.middleware
    async def delayed(request: web.Request, handler: Any) -> Any:
        await asyncio.sleep(DELAY)
        return await handler(request)

    application = web.Application(middlewares=[delayed])
    application.router.add_static("/", folder)
    web.run_app(application, sock=listener, print=None)
