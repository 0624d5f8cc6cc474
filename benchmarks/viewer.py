"""The viewer

The browser is Chromium at 1366x768, with a new server and an empty cache. A step has an 8x8 frame,
seven actions and a reward. "Table or frame" and "with charts" count from opening the address;
charts wait for plotly's script. Each request in the second table is the first of a new server.
The check for flags is not counted, since it begins after the first screen.
"""

import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.request import ProxyHandler, build_opener

import numpy as np

import trajstore
from benchmarks.measure import milliseconds, size_on_disk, table
from tests.app.viewer.browser import LAPTOP, chromium, chromium_path
from trajstore._app.viewer_server import Server
from trajstore._storage.local import LocalStorage

EPISODES, STEPS = 100_000, 1_000_000
ROUNDS = 3

# Each is true in the page once that much can be seen.
TABLE = "() => document.querySelector('.thumbnail img')?.naturalWidth"
HISTOGRAMS = "() => document.querySelectorAll('.histogram .bars').length === 2"
FRAME = "() => /\\d/.test(document.getElementById('step')?.textContent)"
CHARTS = "() => document.querySelectorAll('.scatterlayer:has(.trace)').length === 2"


def run(folder: Path) -> None:
    if not chromium_path():
        print("\nThe viewer's benchmark needs `chromium` on the PATH, or TRAJSTORE_CHROMIUM.")
        return
    many, long = folder / "many.traj", folder / "long.traj"
    write_many(many)
    trajstore.open(long, "x").append(steps(STEPS))
    screens = {
        f"{EPISODES:,} episodes": (many, "", TABLE, HISTOGRAMS),
        f"An episode of {STEPS:,} steps": (long, f"episode/0?step={STEPS // 2}", FRAME, CHARTS),
    }
    with chromium() as browser:
        rows = []
        for name, screen in screens.items():
            rounds = [first_screen(browser, *screen) for _ in range(ROUNDS)]
            medians = map(statistics.median, zip(*rounds, strict=True))
            rows.append([name, *(f"{seconds:.2f} s" for seconds in medians)])
    table("Viewer", ["first screen", "command starts", "table or frame", "with charts"], rows)

    of_many = {
        "The table": "",
        "Searched and sorted": "?search=bottle+score>0.5&sort=score",
        "A thumbnail": "episode/70000/thumbnail",
        "An episode's page": "episode/70000",
    }
    of_long = {
        "The long episode's page": "episode/0",
        "One step": "episode/0/steps?step=700000&column=action",
        "A chart of all steps": "episode/0/curves?column=action",
        "A chart of 2,000 steps": "episode/0/curves?column=action&start=5000&stop=7000",
    }
    rows = [*requests(many, of_many), *requests(long, of_long)]
    table("Requests", ["request", "time", "data read", "of the store", "sent"], rows)


def steps(count: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "camera": random.integers(0, 256, (count, 8, 8, 3), np.uint8),
        "action": random.standard_normal((count, 7), np.float32).cumsum(axis=0),
        "reward": random.random(count, np.float32),
    }


def write_many(path: Path) -> None:
    source = steps(EPISODES + 8)

    def episode(number: int) -> trajstore.Episode:
        rows = slice(number, number + 4 + number % 4)
        task = f"Pick up the {['bottle', 'cup', 'block'][number % 3]}"
        attrs = {"task": task, "success": number % 5 > 0, "score": number % 97 / 97}
        return trajstore.Episode({name: x[rows] for name, x in source.items()}, attrs=attrs)

    trajstore.open(path, "x").extend(map(episode, range(EPISODES)))


def first_screen(browser: Any, path: Path, route: str, *conditions: str) -> list[float]:
    """Seconds until a new process prints its address, and from then until each condition holds."""
    command = [sys.executable, "-m", "trajstore", "view", str(path), "--port", "0", "--json"]
    page = browser.new_page(viewport=LAPTOP)  # With an empty cache.
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = json.loads(process.stdout.readline())["address"]
            seconds = [time.perf_counter() - began]
            began = time.perf_counter()
            page.goto(address + route, wait_until="commit")
            for condition in conditions:
                page.wait_for_function(condition)
                seconds.append(time.perf_counter() - began)
        finally:
            page.context.close()
            process.kill()
    return seconds


def requests(path: Path, routes: dict[str, str]) -> Iterator[list[str]]:
    """Each is the first request of a new server, so nothing is cached."""
    opener, stored = build_opener(ProxyHandler({})), size_on_disk(path)
    for name, route in routes.items():
        with (
            mock.patch.object(LocalStorage, "folder", None),  # Or the compiled gather reads alone.
            mock.patch.object(
                LocalStorage, "read_ranges", autospec=True, side_effect=LocalStorage.read_ranges
            ) as reads,
        ):
            server = Server(trajstore.open(path), None, "127.0.0.1", 0)
            threading.Thread(target=server.run, daemon=True).start()
            reads.reset_mock()
            began = time.perf_counter()
            with opener.open(server.address + route) as reply:
                sent = len(reply.read())
            seconds = time.perf_counter() - began
            server.stop()
        read = sum(size for call in reads.call_args_list for *_, size in call.args[1])
        sizes = [f"{read / 1e3:,.0f} kB", f"{read / stored:.2%}", f"{sent / 1e3:,.1f} kB"]
        yield [name, f"{milliseconds(seconds)} ms", *sizes]
