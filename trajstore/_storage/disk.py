"""The calls on local files that differ between POSIX systems and Windows."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from trajstore._system import IS_WINDOWS

if not IS_WINDOWS:
    import fcntl

Result = TypeVar("Result")

# Without this flag, Windows rewrites line ends and stops reading at the byte 0x1A.
_BINARY = getattr(os, "O_BINARY", 0)
_NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
_BUSY_PAUSES = (0.001, 0.01, 0.05, 0.2, 0.5) if IS_WINDOWS else ()


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    return _retry_while_busy(lambda: os.open(path, flags | _BINARY, mode))


def unlink(path: str) -> None:
    """Remove a file, if it is there."""
    with suppress(FileNotFoundError):
        _retry_while_busy(lambda: os.unlink(path))


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    """Read at an offset. No other thread may be using the descriptor."""
    if not IS_WINDOWS:
        return os.pread(descriptor, size, offset)
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


@contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Keep others who opened the file waiting, where the system can. A kill frees the lock."""
    if IS_WINDOWS:
        yield
        return
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):  # Closing would not do: a fork may share the file.
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def publish(temporary: str, path: str) -> None:
    """Atomically give a file the name `path`, or raise `FileExistsError`.

    The name `temporary` may remain, and the caller removes it.
    """
    if IS_WINDOWS:  # Renaming on Windows never overwrites, so no lock is needed.
        _retry_while_busy(lambda: os.rename(temporary, path))
        return
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        _rename_if_absent(temporary, path)


def _rename_if_absent(temporary: str, path: str) -> None:
    """Rename under a file lock, for file systems without hard links, such as exFAT.

    The kernel releases the lock if the process is killed.
    """
    with open(f"{os.path.dirname(path)}/lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if os.path.exists(path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
            os.rename(temporary, path)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do: a fork may share the file.


def sync(descriptor: int) -> None:
    os.fsync(descriptor)
    # On macOS, fsync stops at the drive's own cache.
    if not IS_WINDOWS and hasattr(fcntl, "F_FULLFSYNC"):
        with suppress(OSError):  # Network volumes have no such cache to flush.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(path: str) -> None:
    if IS_WINDOWS:  # Windows cannot open a folder with `os.open`.
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


def _retry_while_busy(call: Callable[[], Result]) -> Result:
    """Call again while Windows refuses a file that another process is using."""
    for pause in _BUSY_PAUSES:
        with suppress(PermissionError):
            return call()
        time.sleep(pause)
    return call()
