"""Recording live

Four sensors are recorded in real time, on steps of 30 Hz and in episodes of 30 seconds: cameras at
15 and 30 Hz whose frames come late, joints at 200 Hz, and a force at 1 kHz that comes early. Each
sample carries its number, which is read back from the store. Background compaction begins after
eight minutes, and writes at most 64 MiB at a time.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import trajstore
from benchmarks import data
from benchmarks.measure import in_new_process, megabytes, milliseconds, size_on_disk, table, timed

SECONDS = int(os.environ.get("TRAJSTORE_RECORDING_SECONDS", 600))
RATE, EPISODE_STEPS = 30, 900
CAMERAS = {"wrist": 15, "front": 30}
RATES = CAMERAS | {"joints": 200, "force": 1000}
EPOCH, SECOND = 1_700_000_000 * 10**9, 10**9
DELAYS = {"wrist": 0.07, "front": 0.04, "joints": 0.002, "force": -0.003}
"""The seconds after its time at which a sample comes."""
BITS, SQUARE = 20, 32
"""Each frame shows its number along its top edge, as squares of black and white."""
PARTS = 5


class Recording(NamedTuple):
    adds: NDArray[np.float64]
    """The seconds of each `add`."""
    delays: NDArray[np.float64]
    """The seconds by which each step began late."""
    memory: NDArray[np.float64]
    """After each step, the private MB over those before the first."""
    close: float
    cores: float


def run(folder: Path) -> None:
    if not (source := data.camera_dataset()):
        print("\nThe live benchmark is skipped: TRAJSTORE_CAMERA_DATASET names no dataset.")
        return
    steps, path = RATE * SECONDS, folder / "live"
    recording = in_new_process(record, source, path, steps)
    total = sum(count_by(name, steps - 1) for name in RATES)
    in_place, misread = check(path)
    rows = [
        ["Samples lost or out of place", f"{total - in_place} of {total:,}"],
        ["Values that are not their step's latest sample", f"{misread} of {len(RATES) * steps:,}"],
        *cost_rows(recording, path),
    ]
    table(f"Four signals for {SECONDS} s", ["", "`Video()`"], rows)


def cost_rows(recording: Recording, path: Path) -> list[list[str]]:
    steps = len(recording.adds)
    seconds = steps / RATE
    times = " / ".join(map(milliseconds, np.quantile(recording.adds, [0.5, 0.99, 1])))
    peaks = ", ".join(f"{part.max():,.0f}" for part in np.array_split(recording.memory, PARTS))
    return [
        ["Steps that began a frame late", f"{(recording.delays > 1 / RATE).sum()} of {steps:,}"],
        ["`add`: median / p99 / longest, ms", times],
        [f"Most added private MB, in each {seconds / PARTS:g} s", peaks],
        ["`close`, ms", milliseconds(recording.close)],
        ["Cores in use", f"{recording.cores:.2f}"],
        ["MB on disk", f"{size_on_disk(path) / 1e6:,.1f}"],
    ]


def count_by(name: str, step: int) -> int:
    """How many of a sensor's samples have come by that step."""
    return max(0, int((step / RATE - DELAYS[name]) * RATES[name]) + 1) if step >= 0 else 0


def stamps(name: str, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    return EPOCH + numbers * SECOND // RATES[name]


def record(source: Path, path: Path, steps: int) -> Recording:
    columns = data.joined(data.camera(source))
    frames, actions = columns["camera"], columns["action"]
    encodings = dict.fromkeys(CAMERAS, trajstore.Video())
    writer = trajstore.open(path, "x", encodings=encodings, signals=dict.fromkeys(RATES)).writer()
    generator = np.random.default_rng(0)
    adds, delays, memory = np.zeros((3, steps))
    before, cpu, began = megabytes("RssAnon"), time.process_time(), time.perf_counter()
    for number in range(steps):
        step = {"time": EPOCH + number * SECOND // RATE, "action": actions[number % len(actions)]}
        for name in RATES:
            numbers = np.arange(count_by(name, number - 1), count_by(name, number))
            if name in CAMERAS:
                values = frames[numbers % len(frames)]
                for frame, frame_number in zip(values, numbers, strict=True):
                    draw_number(frame, frame_number)
            else:
                values = generator.normal(size=(len(numbers), 7)).astype(np.float32)
                values[:, 0] = numbers
            step[name] = trajstore.Signal(stamps(name, numbers), values)
        due = began + number / RATE
        time.sleep(max(0, due - time.perf_counter()))
        called = time.perf_counter()
        writer.add(step, done=(number + 1) % EPISODE_STEPS == 0)
        adds[number], delays[number] = time.perf_counter() - called, called - due
        memory[number] = megabytes("RssAnon") - before
    cores = (time.process_time() - cpu) / (time.perf_counter() - began)
    return Recording(adds, delays, memory, timed(writer.close), cores)


def draw_number(frame: NDArray[np.uint8], number: int) -> None:
    bits = (number >> np.arange(BITS)) & 1
    frame[:SQUARE, : BITS * SQUARE] = 255 * bits.repeat(SQUARE)[:, None]


def numbers_in(values: NDArray[np.generic]) -> NDArray[np.int64]:
    """The number that each sample shows."""
    if values.ndim == 2:
        return values[:, 0].astype(np.int64)
    return (values[:, 1, 1 : 4 * BITS : 4, 1] > 127) @ (1 << np.arange(BITS))


def check(path: Path) -> tuple[int, int]:
    """How many samples have their own number and time, and how many steps read a wrong one."""
    store = trajstore.open(path)
    height, width, _ = store.schema["front"].shape
    small = store.resized(dict.fromkeys(CAMERAS, (4 * height // SQUARE, 4 * width // SQUARE)))
    counts, in_place, misread = dict.fromkeys(RATES, 0), 0, 0
    for episode in small:
        for name in RATES:
            signal = episode.signal(name)
            numbers = counts[name] + np.arange(len(signal.times))
            counts[name] += len(numbers)
            is_right = numbers_in(signal.values) == numbers
            in_place += int((is_right & (signal.times == stamps(name, numbers))).sum())
            latest = np.append(-1, numbers)[signal.times.searchsorted(episode["time"], "right")]
            read = np.where(episode.present(name), numbers_in(episode[name]), -1)
            misread += int((read != latest).sum())
    return in_place, misread
