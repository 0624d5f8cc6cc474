"""Writing

zarr-python's `append` syncs nothing. trajstore's waits for the disk, so its time drifts with the
disk's. `add` is timed until the last step is durable.
"""

import itertools
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import zstandard

import trajstore
from benchmarks import data
from benchmarks.data import Columns
from benchmarks.measure import (
    as_much,
    faster,
    in_new_process,
    in_turns,
    peak_rise,
    sustained,
    table,
    timed,
)

Row = list[str]


def run(folder: Path) -> None:
    atari, ant = data.atari(), data.ant()
    rows = [
        durable_appends(folder, "Atari", atari),
        durable_appends(folder, "Ant", ant[:200]),
        extend(folder, atari),
        few_environments(folder, data.joined(ant)),
        many_environments(folder, data.joined(ant)),
        sampling_after_appends(folder, data.joined(ant)),
        memory(folder),
    ]
    table("Writing", ["work", "trajstore", "compared with", "", "ratio"], rows)


def afresh(folder: Path, work: Callable[[Path], object]) -> Callable[[], float]:
    """Measures the seconds that `work` takes in an empty folder."""

    def measure() -> float:
        seconds = timed(partial(work, folder / "fresh"))
        shutil.rmtree(folder / "fresh")
        return seconds

    return measure


def durable_appends(folder: Path, name: str, episodes: list[Columns]) -> Row:
    from benchmarks import peers

    def ours(path: Path) -> None:
        store = trajstore.open(path, "x")
        for episode in episodes:
            store.append(episode)

    def zarr(path: Path) -> None:
        arrays = peers.zarr_group(episodes[0], path, 1024 if name == "Ant" else 128)
        for episode in episodes:
            for key, array in arrays.items():
                array.append(episode[key])

    a, b = in_turns({"ours": afresh(folder, ours), "zarr": afresh(folder, zarr)}, 5).values()
    each = [f"{1e3 * seconds / len(episodes):.1f} ms" for seconds in (a, b)]
    return [f"A durable `append`, {name}", each[0], "zarr-python", each[1], faster(b / a)]


def extend(folder: Path, episodes: list[Columns]) -> Row:
    from benchmarks import peers

    steps = peers.tensordict(data.joined(episodes))
    contenders = {
        "ours": afresh(folder, lambda path: trajstore.open(path, "x").extend(episodes)),
        "torchrl": afresh(
            folder, lambda path: peers.torchrl_buffer(path, len(steps)).extend(steps)
        ),
    }
    a, b = in_turns(contenders).values()
    return ["`extend`, all Atari", f"{a:.2f} s", "TorchRL memmap", f"{b:.2f} s", faster(b / a)]


def vector_steps(columns: Columns, envs: int) -> list[Columns]:
    """Steps of `envs` environments that each replay a stretch of the real episodes."""
    length = len(columns["reward"]) // envs
    blocks = {k: x[: envs * length].reshape(envs, length, *x.shape[1:]) for k, x in columns.items()}
    return [{name: block[:, t].copy() for name, block in blocks.items()} for t in range(length)]


def record(steps: list[Columns], count: int, path: Path) -> None:
    """Until the last step is durable."""
    # A replayed step's `next` is the following step, even after a done.
    with trajstore.open(path, "x").writer(len(steps[0]["reward"]), autoreset="disabled") as writer:
        for step, following in itertools.islice(itertools.pairwise(itertools.cycle(steps)), count):
            done = step["terminated"] | step["truncated"]
            writer.add(step, done=done, next={"observation": following["observation"]})


def few_environments(folder: Path, columns: Columns, count: int = 5000) -> Row:
    from benchmarks import peers

    steps = vector_steps(columns, 16)[:count]
    blocks = [peers.tensordict(step).unsqueeze(1) for step in steps]

    def torchrl(path: Path) -> None:
        buffer = peers.torchrl_buffer(path, 16 * count, ndim=2)
        for block in blocks:
            buffer.extend(block)

    contenders = {"ours": partial(record, steps, count), "torchrl": torchrl}
    a, b = in_turns({name: afresh(folder, work) for name, work in contenders.items()}, 5).values()
    each = [f"{1e6 * seconds / count:.0f} µs" for seconds in (a, b)]
    return ["`add`, 16 environments", each[0], "TorchRL memmap", each[1], faster(b / a)]


def many_environments(folder: Path, columns: Columns, repeats: int = 6) -> Row:
    steps = vector_steps(columns, 1024)
    count = repeats * len(steps)

    def compress() -> None:
        compressor = zstandard.ZstdCompressor(level=3)
        for rows in [*columns.values()] * repeats:
            compressor.compress(rows[: 1024 * len(steps)])

    ours = afresh(folder, partial(record, steps, count))
    a, b = in_turns({"ours": ours, "zstd": partial(timed, compress)}, 5).values()
    each = [f"{1e3 * seconds / count:.2f} ms" for seconds in (a, b)]
    return ["`add`, 1,024 environments", each[0], "zstd alone", each[1], as_much(a / b)]


def sampling_after_appends(folder: Path, columns: Columns) -> Row:
    from trajstore.torch import SliceDataset, SliceLoader

    episodes = [{k: x[t : t + 20] for k, x in columns.items()} for t in range(0, 200_000, 20)]
    singly, at_once = (trajstore.open(folder / name, "x") for name in ("singly", "at once"))
    for episode in episodes:
        singly.append(episode)
    at_once.extend(episodes)
    loaders = {one.path: SliceLoader(SliceDataset(one, 4), 256) for one in (singly, at_once)}
    a, b = in_turns({name: sustained(one.__iter__) for name, one in loaders.items()}).values()
    each = [f"{1e3 * seconds:.2f} ms" for seconds in (a, b)]
    return ["A batch after 10,000 appends", each[0], "One `extend`", each[1], as_much(a / b)]


def peak_megabytes(path: Path, count: int) -> float:
    steps = vector_steps(data.joined(data.ant()[:400]), 256)
    peak = peak_rise(partial(record, steps, count, path))
    shutil.rmtree(path)
    return peak


def memory(folder: Path, count: int = 8000) -> Row:
    peaks = [in_new_process(peak_megabytes, folder / "memory", n) for n in (10 * count, count)]
    a, b = (f"{peak:.0f} MB" for peak in peaks)
    return [
        "A writer's peak memory, 20 million steps",
        a,
        "2 million",
        b,
        as_much(peaks[0] / peaks[1]),
    ]
