"""Cameras

LeRobot writes the camera's frames at its defaults (AV1) and merges two copies, which gives 1,472
frames. trajstore imports that dataset, and `lerobot-lancedb` converts it for LeRobot's Lance
reader. All three read in LeRobot's environment, on the same cores.

Each of LeRobot's readers has `return_uint8=True`, and the best of its decoders and numbers of
workers. They keep no frames, so they are timed on 12 batches, with their workers started.
trajstore is timed on whole epochs, with a `cache_bytes` of 1 MiB and its `disk_cache` in the page
cache. CPU time includes the workers. "As fast" is against the faster of LeRobot's readers.

**The tables of 16x2 compare the order "blocks" with LeRobot's full shuffle.** There the episodes
are repeated until the default window cannot hold them. The row "PyAV alone" is the least that a
first epoch over this AV1 can cost.

An import decodes each frame once, to find damage, which is nearly all of its time. The frames for
the table of encodings have been through AV1 once, so they are smoother than a sensor's.
"""

import logging
import os
import statistics
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import trajstore
from benchmarks import data
from benchmarks.measure import (
    in_new_process,
    in_turns,
    megabytes,
    milliseconds,
    size_on_disk,
    table,
    timed,
    whole_pass,
)
from benchmarks.writing import afresh
from trajstore.torch import SliceDataset, SliceLoader

ROOT = Path(__file__).parents[1]
LEROBOT = ROOT / ".venv/lerobot"
ENCODINGS = {
    "Jpeg(90)": trajstore.Jpeg(90),
    "Video()": trajstore.Video(),
    'Video("av1")': trajstore.Video("av1"),
}
EPISODES, EPISODE_STEPS, CACHE_BYTES = 2000, 4, 32 << 20


def run(folder: Path) -> None:
    if not (source := data.camera_dataset()):
        print("\nThe camera benchmark is skipped: TRAJSTORE_CAMERA_DATASET names no dataset.")
        return
    logging.getLogger("trajstore").setLevel(logging.ERROR)  # Each import would list what it skips.
    against_lerobot(folder, source)
    frames = data.camera(source)[0]["camera"]
    imports(folder, source)
    encodings(folder, frames)
    epochs(folder, frames)


def against_lerobot(folder: Path, source: Path) -> None:
    if not (python := LEROBOT / "bin/python").exists():
        raise SystemExit("LeRobot's environment is missing. `make bench` makes it.")
    settings = {
        # A wheel may load the system's C++ library first, which can be too old for conda's torch.
        "LD_PRELOAD": str(LEROBOT / "lib/libstdc++.so.6"),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(folder / "huggingface"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "PYTHONWARNINGS": "ignore",
        "SVT_LOG": "1",
    }
    command = [python, "-m", "benchmarks.random_frames", folder, source.resolve()]
    subprocess.run(command, cwd=ROOT, env=os.environ | settings, check=True)


def imports(folder: Path, source: Path) -> None:
    kept = partial(trajstore.import_dataset, source, missing="skip")
    schema = kept(folder / "kept").schema
    cameras = [name for name, column in schema.items() if column.kind == "image"]
    as_jpeg = partial(kept, encodings=dict.fromkeys(cameras, trajstore.Jpeg(95)))
    as_jpeg(folder / "jpeg")
    seconds = in_turns({"kept": afresh(folder, kept), "jpeg": afresh(folder, as_jpeg)}, 3)
    # Not `meta`, which in a partial download describes episodes that are not there.
    original = size_on_disk(source / "data") + size_on_disk(source / "videos")
    rows = [["The source", f"{original / 1e6:.2f}", ""]]
    for name, title in {"kept": "Packets kept", "jpeg": "As `Jpeg(95)`"}.items():
        size = size_on_disk(folder / name)
        stored = f"{size / 1e6:.2f} ({size / original:.2f}x)"
        rows.append([title, stored, milliseconds(seconds[name])])
    table("Importing video", ["", "MB", "ms"], rows)


def encodings(folder: Path, frames: NDArray[np.uint8]) -> None:
    writing, sizes, decibels, readers = {}, {}, {}, {}
    for number, (name, encoding) in enumerate(ENCODINGS.items()):
        path = folder / f"encoded{number}"
        store = trajstore.open(path, "x", encodings={"camera": encoding}, cache_bytes=0)
        writing[name] = timed(partial(store.append, {"camera": frames})) / len(frames)
        sizes[name] = size_on_disk(path) / len(frames)
        decibels[name] = psnr(frames, store[0]["camera"])
        readers[name] = whole_pass(SliceLoader(SliceDataset(store, 1), 16, num_batches=40))
    reading = in_turns(readers, 3)
    rows = [
        [
            f"`{name}`",
            f"{sizes[name] / 1e3:.1f}",
            f"{sizes['Jpeg(90)'] / sizes[name]:.1f}x",
            f"{decibels[name]:.1f}",
            milliseconds(writing[name]),
            milliseconds(reading[name]),
        ]
        for name in ENCODINGS
    ]
    header = ["encoding", "KB a frame", "smaller", "PSNR, dB", "ms to write a frame", "16x1, ms"]
    table(f"Encoding {len(frames)} frames of {frames.shape[2]}x{frames.shape[1]}", header, rows)


def psnr(frames: NDArray[np.uint8], decoded: NDArray[np.uint8]) -> float:
    """Of the mean squared error over all frames, in RGB."""
    pairs = zip(frames, decoded, strict=True)
    error = statistics.fmean(np.square(a.astype(np.float32) - b).mean() for a, b in pairs)
    return float(10 * np.log10(255**2 / error))


def epochs(folder: Path, frames: NDArray[np.uint8]) -> None:
    clips = trajstore.open(folder / "clips", "x", encodings={"camera": trajstore.Video()})
    starts = range(0, len(frames) - EPISODE_STEPS, 5 * EPISODE_STEPS)
    clips.extend({"camera": frames[start : start + EPISODE_STEPS]} for start in starts)
    with trajstore.open(folder / "many", "x") as store:
        for number in range(EPISODES):  # Stored episodes keep their packets, so this is quick.
            store.append(clips[number % len(clips)])
    rows = in_new_process(measure_epochs, folder / "many")
    header = ["", "seconds", "most private MB", "most open files"]
    table(f"Epochs over {EPISODES:,} episodes of video", header, rows)


def measure_epochs(path: Path) -> list[list[Any]]:
    def usage() -> tuple[float, int]:
        return megabytes("RssAnon"), len(os.listdir("/proc/self/fd"))

    store = trajstore.open(path, cache_bytes=CACHE_BYTES)
    loader = SliceLoader(SliceDataset(store, 2, stride=EPISODE_STEPS), 16, order="shuffled")
    memory, files = usage()
    rows = [["Before", "", f"{memory:,.0f}", files]]
    for epoch in range(3):
        loader.set_epoch(epoch)
        samples: list[tuple[float, int]] = []
        seconds = timed(partial(samples.extend, (usage() for _ in loader)))
        memory, files = map(max, zip(*samples, strict=True))
        rows.append([f"Epoch {epoch + 1}", f"{seconds:.1f}", f"{memory:,.0f}", files])
    return rows
