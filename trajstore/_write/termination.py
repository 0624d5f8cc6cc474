"""Commits the steps of open writers when SIGTERM or SIGHUP is about to kill the process.

A handler from `signal.signal` is not enough. Only the main thread may set one, and it runs only
once that thread is back from C code, which a stuck collective or simulator may never be. So the
signal goes to `faulthandler`, whose handler is in C and writes to a pipe. A thread waits on that
pipe, has the writers commit, and then lets the signal kill. The Python handler only holds the main
thread still meanwhile.

A signal that the program handles or ignores, in Python or in C, is left alone.
"""

import _thread
import atexit
import ctypes
import faulthandler
import os
import signal
import threading
import time
import traceback
import weakref
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from trajstore._system import IS_WINDOWS, Lock, at_fork

_SIGNALS = () if IS_WINDOWS else (signal.SIGTERM, signal.SIGHUP)
_COMMIT_SECONDS = 20  # Slurm and Kubernetes send SIGKILL after 30.
_PAUSE_SECONDS = 2  # Then the main thread goes on, since it may hold a lock that a commit needs.

# Unlike the module `signal`, these know of handlers set in C, and work on any thread.
# None stands for the default action.
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Committer(Protocol):
    def commit_before_dying(self) -> None: ...


_lock = Lock()
_writers: weakref.WeakSet[_Committer] = weakref.WeakSet()
_pipes: dict[int, tuple[int, int]] = {}
"""By signal, the reading and writing ends of its pipe."""
_c_handlers: dict[int, set[int]] = {}
"""By signal, the addresses of the handlers in C that this module has set."""
_is_dying = False
_forking = threading.local()


def register(writer: _Committer) -> None:
    with _lock:
        _writers.add(writer)
        for number in _SIGNALS:
            if _get_c_handler(number) is None:
                _set_handlers(number)


def unregister(writer: _Committer) -> None:
    with _lock:
        _writers.discard(writer)
        if not _writers and _is_main_thread():
            _remove_handlers()


def wait_if_dying(seconds: float = float("inf")) -> None:
    """Stop this thread if the last commits have begun, since they may lack its latest step."""
    if _is_dying:
        deadline = time.monotonic() + seconds
        while _is_dying and time.monotonic() < deadline:
            time.sleep(0.01)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _set_handlers(number: int) -> None:
    if number not in _pipes:
        pipe = os.pipe()
        _thread.start_new_thread(_watch, (number, pipe[0]))
        _pipes[number] = pipe
    # `faulthandler` sets no handler if it thinks that it has one, which the program has removed.
    faulthandler.unregister(number)
    _set_c_handler(number, None)
    ours = _c_handlers[number] = set()
    if _is_main_thread():
        signal.signal(number, _pause_main_thread)
        ours.add(_get_c_handler(number))
    faulthandler.register(number, _pipes[number][1], all_threads=False, chain=_is_main_thread())
    ours.add(_get_c_handler(number))


def _remove_handlers() -> None:
    """Restore the default action, unless the program has set a handler since."""
    for number, ours in _c_handlers.items():
        if _get_c_handler(number) in ours:
            faulthandler.unregister(number)
            if signal.getsignal(number) is _pause_main_thread:
                signal.signal(number, signal.SIG_DFL)
    _c_handlers.clear()


def _pause_main_thread(number: int, _frame: object) -> None:
    global _is_dying
    if signal.getsignal(number) is not _pause_main_thread:
        return  # The program's own handler has called the one that it replaced.
    if number not in _pipes:  # This is a forked child, which has made no writer.
        _die(number)
        return
    _is_dying = True
    # Wake the watcher here too: if the program has saved and restored this handler, C's is gone.
    os.write(_pipes[number][1], b"\0")
    wait_if_dying(_PAUSE_SECONDS)


def _watch(number: int, pipe: int) -> None:
    global _is_dying
    while os.read(pipe, 1 << 16):
        _is_dying = True
        try:
            _commit_all()
        finally:
            _die(number)
            _is_dying = False  # The first process of a container survives the default action.


def _commit_all() -> None:
    """Each writer commits on a thread of its own, so that a disk that hangs stops no other."""
    finished: SimpleQueue[None] = SimpleQueue()
    deadline = time.monotonic() + _COMMIT_SECONDS

    def commit(writer: _Committer) -> None:
        try:
            writer.commit_before_dying()
        except Exception as error:
            traceback.print_exception(error)
        finally:
            finished.put(None)

    with _lock:
        writers = list(_writers)
    for writer in writers:
        _thread.start_new_thread(commit, (writer,))
    with suppress(Empty):
        for _ in writers:
            finished.get(timeout=max(0, deadline - time.monotonic()))


def _die(number: int) -> None:
    _set_c_handler(number, None)
    os.kill(os.getpid(), number)


def _block_signals() -> None:
    """Until a forked child has removed the handlers, its signals would go to the parent's pipe."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_pipes))


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _forget_parent() -> None:
    global _is_dying
    _is_dying = False
    _writers.clear()
    _remove_handlers()
    for reading, writing in _pipes.values():
        # The descriptor stays open, so that a late handler in C cannot write to another file.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), writing, inheritable=False)
        os.close(reading)
    _pipes.clear()
    _unblock_signals()


at_fork(before=_block_signals, after_in_parent=_unblock_signals, after_in_child=_forget_parent)
atexit.register(wait_if_dying)
