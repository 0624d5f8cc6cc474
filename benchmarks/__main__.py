"""Runs the benchmarks, and prints a page of Markdown: each suite's docstring, then its tables."""

import argparse
import multiprocessing
import os
import re
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.data import FOLDER
from benchmarks.measure import megabytes, versions

SUITES = [
    *("reading", "blocks", "cameras", "buckets", "replay", "sampling", "starts", "episodes"),
    *("signals", "chunks", "loading", "scale", "writing", "editing", "jobs", "viewer", "cuda"),
]
LONG_SUITES = ["large", "bags", "live"]
PACKAGES = [
    *("trajstore", "numpy", "torch", "av", "torchrl", "pylance", "zarr", "tensorstore", "h5py"),
    *("minari", "granular", "array-record", "stable-baselines3", "cpprb", "mcap", "rosbags"),
]


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = megabytes("MemTotal", "/proc/meminfo") / 1024
    return f"{os.cpu_count()} cores{f' ({model[1]})' if model else ''} and {memory:.0f} GiB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    listing = f"any of {', '.join(SUITES)} (the default); the long {', '.join(LONG_SUITES)}; or all"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=listing)
    names = parser.parse_args().suites or SUITES
    if names == ["all"]:
        names = SUITES + LONG_SUITES
    if unknown := set(names) - {*SUITES, *LONG_SUITES}:
        parser.error(f"unknown suites {sorted(unknown)}")

    print("# Figures\n")
    print("This page is the output of one run of [the benchmarks](benchmarks.md).\n")
    print(f"The machine has {machine()}, with {versions(PACKAGES)}.")
    multiprocessing.set_forkserver_preload(["benchmarks.readers"])
    FOLDER.mkdir(exist_ok=True)
    for name in names:
        suite = import_module(f"benchmarks.{name}")
        print(f"\n## {suite.__doc__.strip()}\n\n`make bench ONLY={name}`", flush=True)
        # Not the system's temporary folder, which may be in RAM.
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            suite.run(Path(folder))


if __name__ == "__main__":
    main()
