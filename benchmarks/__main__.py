"""Runs the benchmarks and prints their tables as Markdown."""

import argparse
import os
import platform
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from benchmarks.data import FOLDER

SUITES = ["reading", "writing", "sampling", "cuda"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {SUITES}; by default all")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"unknown suites {sorted(unknown)}")
    versions = [f"{name} {version(name)}" for name in ("numpy", "torch", "torchrl", "zarr")]
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, {', '.join(versions)}")
    FOLDER.mkdir(exist_ok=True)
    for suite in suites:
        # Not the system's temporary folder, which may be in RAM.
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            import_module(f"benchmarks.{suite}").run(Path(folder))
