"""Starts Chromium for the tests and the benchmark of the viewer."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

LAPTOP = {"width": 1366, "height": 768}
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def chromium_path():
    return os.environ.get("TRAJSTORE_CHROMIUM") or shutil.which("chromium")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path(), args=_OFFLINE)
