"""Epochs over one camera's frames, through trajstore, `LeRobotDataset` and its Lance reader.

`cameras` runs this in LeRobot's environment, with a temporary folder and the camera's dataset.
"""

import hashlib
import logging
import math
import multiprocessing
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from lerobot_lancedb.convert import convert

import trajstore
import trajstore.lerobot
from benchmarks import data, lerobot_peer
from benchmarks.lerobot_peer import Reader
from benchmarks.measure import cpu_seconds, milliseconds, table, versions
from trajstore._system import THREADS
from trajstore._train.block_order import WINDOW_BYTES
from trajstore.torch import SliceDataset, SliceLoader

CAMERA = "observation/images/camera"
SIZE, REPEATS, ROUNDS = 16, 2, 3
TRIAL_BATCHES, PEER_BATCHES = 2 * THREADS, 6 * THREADS
WORKERS = (0, THREADS)
CACHE_BYTES = 1 << 20  # Enough for the states and actions, and for under 1% of the frames.
PATIENCE_SECONDS = 5  # A contender that has run for so long sits out the remaining rounds.


class Cost(NamedTuple):
    """Seconds a batch."""

    wall: float
    cpu: float


Contenders = dict[str, Callable[[], Cost]]


class Copies(NamedTuple):
    """The same episodes in each form."""

    lerobot: Path
    lance: Path
    av1: Path
    """A store with LeRobot's packets."""
    h264: Path
    """A store with `Video()`."""

    @classmethod
    def make(cls, folder: Path, source: Path) -> "Copies":
        name = hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]
        lerobot = data.FOLDER / f"lerobot-0.7-{name}"
        if not lerobot.exists():
            print("LeRobot is writing its dataset; later runs reuse it.", file=sys.stderr)
            lerobot_peer.write(lerobot, data.camera(source), REPEATS)
        copies = cls(lerobot, folder / "lance", folder / "av1", folder / "h264")
        with redirect_stdout(sys.stderr):
            convert(copies.lance, root=lerobot)
        trajstore.import_dataset(lerobot, copies.av1)
        trajstore.import_dataset(lerobot, copies.h264, encodings={CAMERA: trajstore.Video()})
        return copies


def run(folder: Path, source: Path) -> None:
    logging.getLogger("trajstore").setLevel(logging.ERROR)  # Each import would say what it took.
    multiprocessing.set_forkserver_preload(["benchmarks.random_frames"])
    packages = "lerobot", "lerobot-lancedb", "torch", "torchcodec", "av"
    print(f"\nLeRobot's environment has {versions(packages)}.", flush=True)
    copies = Copies.make(folder, source)
    for side in (None, 224):
        title = f"at {side}x{side}" if side else "at full size"
        (work := folder / title).mkdir()
        readers = best_readers(copies, side)
        compare(f"{SIZE}x1 {title}", peers(readers, 1), single_frames(copies, work, side))
        compare(f"{SIZE}x2 {title}", peers(readers, 2), pairs_of_frames(copies, work, side))


def compare(title: str, theirs: Contenders, ours: Contenders) -> None:
    """Each row is the median of its rounds. The ratios are to the faster peer."""
    contenders = theirs | ours
    results: dict[str, list[Cost]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    for _, name in product(range(ROUNDS), contenders):
        if spent[name] < PATIENCE_SECONDS:
            began = time.perf_counter()
            results[name].append(contenders[name]())
            spent[name] += time.perf_counter() - began
    costs = {name: Cost(*np.median(some, axis=0)) for name, some in results.items()}
    best = min(costs[name] for name in theirs)
    rows = [
        [name, *map(milliseconds, cost), f"{best.wall / cost.wall:.1f}x"]
        for name, cost in costs.items()
    ]
    table(title, ["", "ms a batch", "CPU ms", "as fast"], rows)


def cost_of(work: Callable[[], object], batches: float) -> Cost:
    wall, cpu = time.perf_counter(), cpu_seconds()
    work()
    return Cost((time.perf_counter() - wall) / batches, (cpu_seconds() - cpu) / batches)


def epoch(loader: Any) -> Cost:
    """From before the first batch to the last, so that nothing read ahead is left out."""
    return cost_of(partial(deque, loader, maxlen=0), len(loader))


def started(loader: Any) -> Callable[[], Cost]:
    """Measures the epochs after a first one, which starts the workers and fills the caches."""
    epoch(loader)
    return partial(epoch, loader)


def fastest(readers: Iterable[Reader]) -> Reader:
    def trial(reader: Reader) -> Cost:
        measure = started(reader.loader(SIZE, 1, TRIAL_BATCHES))
        return min(measure() for _ in range(ROUNDS))  # One stall must not decide it.

    return min(readers, key=trial)


def best_readers(copies: Copies, side: int | None) -> dict[str, Reader]:
    """LeRobot's two readers, each with the settings that win a short trial."""
    own = product(("torchcodec", "pyav"), WORKERS)
    return {
        "LeRobot": fastest(Reader(copies.lerobot, n, decoder, side) for decoder, n in own),
        "Its Lance reader": fastest(Reader(copies.lance, n, "torchcodec", side) for n in WORKERS),
    }


def peers(readers: dict[str, Reader], length: int) -> Contenders:
    """They keep no frames, so a short epoch costs what any other does."""
    return {
        f"{name}, {reader.decoder}, {reader.workers} workers": started(
            reader.loader(SIZE, length, PEER_BATCHES)
        )
        for name, reader in readers.items()
    }


def opened(path: Path, side: int | None, **options: Any) -> trajstore.View:
    store = trajstore.open(path, cache_bytes=CACHE_BYTES, **options)
    return store.resized({CAMERA: (side, side)}) if side else store


def shuffled(view: trajstore.View) -> SliceLoader:
    return SliceLoader(SliceDataset(view, 1), SIZE, order="shuffled")


def decoded_bytes(view: trajstore.View) -> int:
    return view.num_steps * math.prod(view.schema[CAMERA].shape)


def single_frames(copies: Copies, folder: Path, side: int | None) -> Contenders:
    def first_epoch() -> Cost:
        return epoch(shuffled(opened(copies.av1, side)))

    def filling_epoch() -> Cost:
        shutil.rmtree(folder / "new", ignore_errors=True)
        return epoch(shuffled(opened(copies.av1, side, disk_cache=folder / "new")))

    whole = opened(copies.av1, side, disk_cache=folder / "whole")
    half_bytes = decoded_bytes(whole) // 2
    half = opened(copies.av1, side, disk_cache=folder / "half", disk_cache_bytes=half_bytes)
    trajstore.lerobot.link(whole, folder / "link")
    contenders = {
        'First epoch, "shuffled"': first_epoch,
        "The same, filling a `disk_cache`": filling_epoch,
        "Later epochs, half of the frames in `disk_cache`": started(shuffled(half)),
        "Later epochs, all of them": started(shuffled(whole)),
    }
    for workers in WORKERS:
        loader = Reader(folder / "link", workers).loader(SIZE, 1)
        contenders[f"The same through a link, {workers} workers"] = started(loader)
    ready = [loader.dataset[0]] * len(loader.dataset)
    idle = lerobot_peer.shuffled(ready, SIZE, THREADS)
    return contenders | {f"`DataLoader` alone, {THREADS} workers, items in RAM": started(idle)}


def pairs_of_frames(copies: Copies, folder: Path, side: int | None) -> Contenders:
    def blocks(path: Path) -> Cost:
        return epoch(SliceLoader(SliceDataset(opened(path, side), 2), SIZE, order="blocks"))

    av1, h264 = (beyond_window(x, folder / x.name, side) for x in (copies.av1, copies.h264))
    return {
        'First epoch, "blocks"': partial(blocks, av1),
        "The same from `Video()`": partial(blocks, h264),
        "PyAV alone, each AV1 frame once, in order": partial(decoder_alone, copies.lerobot, side),
    }


def beyond_window(source: Path, dest: Path, side: int | None) -> Path:
    """Repeat the episodes, with their packets, until the window of "blocks" cannot hold them."""
    episodes = trajstore.open(source)
    with trajstore.open(dest, "x") as store:
        for _ in range(WINDOW_BYTES // decoded_bytes(opened(source, side)) + 1):
            store.extend(episodes)
    return dest


def decoder_alone(dataset: Path, side: int | None, frames: int = 256) -> Cost:
    """The least that a first epoch can cost: decoding and converting a new frame for each slice."""
    [video] = dataset.glob("videos/**/*.mp4")

    def decode(_: int) -> None:
        scaler = av.video.reformatter.VideoReformatter()
        with av.open(video) as container:
            container.streams.video[0].thread_count = 1
            for picture in islice(container.decode(video=0), frames):
                scaler.reformat(picture, side, side, "rgb24")

    with ThreadPoolExecutor(THREADS) as pool:
        return cost_of(lambda: list(pool.map(decode, range(THREADS))), THREADS * frames / SIZE)


if __name__ == "__main__":
    run(*map(Path, sys.argv[1:]))
