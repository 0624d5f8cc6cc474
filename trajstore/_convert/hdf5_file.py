"""A new HDF5 file that can be closed safely after a write has failed, or after Ctrl-C."""

import io
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trajstore.errors import needs_extra


@contextmanager
def new_hdf5(path: Path) -> Iterator[tuple[Any, Callable[[], None]]]:
    """Its root group, and a function that raises if either has happened."""
    with needs_extra("formats"):
        import h5py

    with _Patient(path, "w+") as file, _interrupts_to(file.interrupt):
        try:
            with h5py.File(file, "w") as root:
                yield root, file.check
        finally:
            file.check()


@contextmanager
def _interrupts_to(handler: Callable[..., None]) -> Iterator[None]:
    """h5py writes as it frees its objects, and there an exception is dropped, with the data."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


class _Patient(io.FileIO):
    """Keeps a failure for later. HDF5, if told of one, leaves objects that crash the process."""

    _failure: OSError | None = None
    _is_interrupted = False

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and self._failure is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failure = error.with_traceback(None)  # Its frames would hold HDF5's memory.
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def interrupt(self, *_: object) -> None:
        self._is_interrupted = True

    def check(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt
        if self._failure is not None:
            raise self._failure
