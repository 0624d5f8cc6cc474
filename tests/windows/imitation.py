"""Makes this process lack what Python lacks on Windows, and handle files as Windows does.

Import it before trajstore. Other libraries are loaded first, since they choose by `sys.platform`.
"""

import errno
import importlib
import os
import sys
from types import SimpleNamespace

for library in ("aiohttp", "fsspec.implementations.http", "pandas", "torch", "tqdm.auto", "zarr"):
    importlib.import_module(library)

for module in ("fcntl", "resource", "pwd", "grp", "termios", "trajstore._format._native"):
    sys.modules[module] = None
_ABSENT = """fork register_at_fork pread pwrite preadv pwritev readv writev sysconf posix_fadvise
    sched_getaffinity memfd_create fdatasync statvfs getuid killpg O_DIRECTORY O_CLOEXEC"""
for name in _ABSENT.split():
    vars(os).pop(name, None)

os.O_BINARY = 1 << 30
_open, _link, _unlink = os.open, os.link, os.unlink


def _open_as_windows(path, flags, *arguments, **options):
    if os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)
    assert flags & os.O_BINARY, f"{path} was opened as text"
    return _open(path, flags & ~os.O_BINARY, *arguments, **options)


def _rename_as_windows(source, dest):
    """Fails if `dest` exists."""
    _link(source, dest)
    _unlink(source)


def _unlink_as_windows(path):
    """Fails while the file is open. Only this process's files are looked at."""
    descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
    if os.path.realpath(path) in map(os.path.realpath, descriptors):
        raise PermissionError(errno.EACCES, "The file is being used by another process", path)
    _unlink(path)


def _kill(pid, signal):
    raise AssertionError("on Windows, os.kill ends or interrupts the process")


os.open, os.rename, os.unlink = _open_as_windows, _rename_as_windows, _unlink_as_windows
os.kill = _kill
sys.modules["psutil"] = SimpleNamespace(
    pid_exists=lambda pid: os.path.exists(f"/proc/{pid}"),
    virtual_memory=lambda: SimpleNamespace(total=8 << 30),
)


class _OnWindows:
    """An import hook that sets `sys.platform` to "win32" only while `trajstore._system` loads."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "trajstore._system":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run, platform = spec.loader.exec_module, sys.platform

        def run_on_windows(module):
            sys.platform = "win32"
            run(module)
            sys.platform = platform

        spec.loader.exec_module = run_on_windows
        return spec


sys.meta_path.insert(0, _OnWindows)
