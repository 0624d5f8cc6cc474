"""Signals

A force of six float32 has 1 kHz with jitter, and the steps have 30 Hz. The plain tensor holds each
step's window ready, so a cached window is one copy. A signal's window takes a search and a copy
for each sample.
"""

from pathlib import Path

import numpy as np

import trajstore
from benchmarks.measure import as_much, compared, milliseconds, size_on_disk, table
from trajstore import Seconds, Signal
from trajstore.numpy import SliceDataset, SliceLoader

BATCH, WINDOW = 256, 500
EPISODES, STEPS = 40, 600
EPOCH, MS, STEP = 1_700_000_000 * 10**9, 10**6, 10**9 // 30


def run(folder: Path) -> None:
    windows(folder)
    slow_camera(folder)


def write_forces(folder: Path) -> None:
    """A force of 6 floats at 1 kHz with jitter, on steps of 30 Hz; and each step's window of it."""
    generator = np.random.default_rng(0)
    signal = trajstore.open(folder / "signal", "x", signals={"force": 0.005})
    plain = trajstore.open(folder / "plain", "x")
    steps, count = EPOCH + WINDOW * MS + STEP * np.arange(STEPS), WINDOW + STEPS * STEP // MS
    for _ in range(EPISODES):
        times = EPOCH + MS * np.arange(count) + generator.integers(-MS // 20, MS // 20, count)
        values = generator.normal(size=(count, 6)).cumsum(axis=0).astype(np.float32)
        signal.append({"time": steps, "force": Signal(times, values)})
        wanted = steps[:, None] + MS * np.arange(1 - WINDOW, 1)
        plain.append({"time": steps, "force": values[times.searchsorted(wanted, "right") - 1]})


def windows(folder: Path) -> None:
    write_forces(folder)
    offsets = {"force": Seconds(np.arange(1 - WINDOW, 1) / 1000)}
    rows = []
    for label, cache_bytes in (("cached", 1 << 30), ("`cache_bytes=0`", 0)):
        signal, plain = (
            trajstore.open(folder / name, cache_bytes=cache_bytes).select("force")
            for name in ("signal", "plain")
        )
        datasets = SliceDataset(signal, 1, offsets=offsets), SliceDataset(plain, 1)
        for starts in range(STEPS // 6):  # This also fills the caches.
            ids = np.arange(BATCH) % EPISODES
            first, second = (x.read(ids, starts * 6 + ids % 6)["force"] for x in datasets)
            assert np.array_equal(first, second[:, 0])
        loaders = {str(n): SliceLoader(x, BATCH).__iter__ for n, x in enumerate(datasets)}
        ours, theirs = compared(loaders)
        rows.append([label, milliseconds(ours), milliseconds(theirs), as_much(ours / theirs)])
    sizes = [size_on_disk(folder / name) / 1e6 for name in ("signal", "plain")]
    rows.append(["MB on disk", *(f"{size:,.0f}" for size in sizes), as_much(sizes[0] / sizes[1])])
    title = f"{BATCH} windows of {WINDOW} samples, in ms"
    table(title, ["", "a signal with `Seconds`", "a plain tensor", "ratio"], rows)


def slow_camera(folder: Path) -> None:
    scene = np.random.default_rng(0).integers(0, 256, (28, 80, 3), np.uint8)
    scene = scene.repeat(8, axis=0).repeat(8, axis=1)
    frames = np.stack([scene[:, shift : shift + 224] for shift in range(300)])
    clock = EPOCH + STEP * np.arange(2 * len(frames))
    episodes = {
        "signal": {"time": clock, "camera": Signal(clock[::2], frames)},
        "plain": {"time": clock[::2], "camera": frames},
    }
    rows = []
    for codec in (trajstore.Jpeg(), trajstore.Video()):
        name, sizes = type(codec).__name__, []
        for form, episode in episodes.items():
            path, signals = folder / f"{name}-{form}", {"camera": 0.1} if form == "signal" else None
            trajstore.open(path, "x", signals=signals, encodings={"camera": codec}).append(episode)
            sizes.append(size_on_disk(path))
        rows.append(
            [f"`{name}()`", *(f"{x / 1e3:,.0f}" for x in sizes), as_much(sizes[0] / sizes[1])]
        )
    table(
        "A 15 Hz camera, in kB", ["", "a signal on 30 Hz steps", "at its own rate", "ratio"], rows
    )
