"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import multiprocessing
import os
import platform
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.data import FOLDER

SUITES = [
    *("reading", "loading", "scale", "writing", "sampling", "cameras", "jobs", "editing"),
    *("blocks", "episodes", "replay", "viewer", "buckets", "cuda"),
]
LONG_SUITES = ["large", "recording"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        metavar="SUITE",
        help=f"of {SUITES}, by default all; or 'large', which needs 1.6 times the RAM on disk; "
        "or 'recording', which takes ten minutes",
    )
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - {*SUITES, *LONG_SUITES}:
        parser.error(f"unknown suites {sorted(unknown)}")
    versions = [
        f"{name} {version(name)}"
        for name in (
            "numpy",
            "torch",
            "torchrl",
            "zarr",
            "pylance",
            "tensorstore",
            "h5py",
            "minari",
            "granular",
            "array-record",
            "av",
            "stable-baselines3",
        )
    ]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(versions)}")
    multiprocessing.set_forkserver_preload(["benchmarks.readers"])
    FOLDER.mkdir(exist_ok=True)
    for suite in suites:
        # Not the system's temporary folder, which may be in RAM.
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            import_module(f"benchmarks.{suite}").run(Path(folder))
