"""Timing in turns, and reporting as Markdown."""

import multiprocessing
import os
import platform
import re
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROUNDS = 7
_PATIENCE_SECONDS = 2.5


def in_turns(
    contenders: Mapping[str, Callable[[], float]], rounds: int = ROUNDS, hasty: bool = False
) -> dict[str, float]:
    """The median of each contender's measurements. Taking turns spreads noise over all of them.

    If `hasty`, those that take seconds for a batch get fewer rounds.
    """
    results: dict[str, list[float]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)
    for _ in range(rounds):
        for name, measure in contenders.items():
            if spent[name] < _PATIENCE_SECONDS:
                began = time.perf_counter()
                results[name].append(measure())
                spent[name] += time.perf_counter() - began if hasty else 0
    return {name: statistics.median(some) for name, some in results.items()}


def sustained(
    batches: Callable[[], Iterable[Any]],
    seconds: float = 0.5,
    clock: Callable[[], float] = time.perf_counter,
) -> Callable[[], float]:
    """Measures `clock` for each batch, once the first few have filled caches and queues."""

    def measure() -> float:
        iterator: Iterator[Any] = iter(batches())
        warm = time.perf_counter() + seconds / 4
        while time.perf_counter() < warm:
            next(iterator)
        count, end, began = 0, time.perf_counter() + seconds, clock()
        while time.perf_counter() < end:
            next(iterator)
            count += 1
        return (clock() - began) / count

    return measure


def whole_pass(loader: Any) -> Callable[[], float]:
    """Measures a batch's share of a pass, first to last, so that nothing read ahead is left out.

    Slow batches come in bursts, of which the window of `sustained` would cut a random part.
    """
    return lambda: timed(lambda: deque(loader, maxlen=0)) / len(loader)


def compared(contenders: Mapping[str, Callable[[], Iterable[Any]]]) -> list[float]:
    """The sustained seconds a batch of each."""
    return list(in_turns({name: sustained(one) for name, one in contenders.items()}).values())


def in_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(work, *arguments).result()


def megabytes(field: str, file: str = "/proc/self/status") -> float:
    """A figure of Linux's about a process's memory."""
    return int(re.findall(rf"^{field}:\s*(\d+)", Path(file).read_text(), re.MULTILINE)[0]) / 1024


def peak_rise(work: Callable[[], object]) -> float:
    """The megabytes by which `work` raises the resident memory, mapped files included."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = megabytes("VmRSS")
    work()
    return megabytes("VmHWM") - before


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cpu_seconds() -> float:
    """The CPU time so far of this process and of the workers that it has now."""
    ticks = 0
    for worker in multiprocessing.active_children():
        fields = Path(f"/proc/{worker.pid}/stat").read_text().rpartition(")")[2].split()
        ticks += int(fields[11]) + int(fields[12])  # In user mode, and in the kernel.
    return time.process_time() + ticks / os.sysconf("SC_CLK_TCK")


def size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def faster(ratio: float) -> str:
    return f"{ratio:.2f}x as fast"


def as_much(ratio: float) -> str:
    """Of time, bytes or memory."""
    return f"{ratio:.2f}x as much"


def one_by_one(call: Callable[[], object]) -> Callable[[], float]:
    """Measures the median single call, with nothing done ahead of it."""

    def measure() -> float:
        seconds, end = [timed(call)], time.perf_counter() + 0.25
        while time.perf_counter() < end:
            seconds.append(timed(call))
        return statistics.median(seconds)

    return measure


def versions(packages: Iterable[str]) -> str:
    installed = ", ".join(f"{name} {version(name)}" for name in packages)
    return f"Python {platform.python_version()}, {installed}"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
