"""The exceptions. Each is a `trajstore.Error`, and also the builtin that fits it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "ConflictError",
    "CorruptionError",
    "Error",
    "FunctionError",
    "MissingColumnError",
    "MissingEpisodeError",
    "MissingExtraError",
    "MissingFileError",
    "NotAllowedError",
    "OutOfRangeError",
    "SchemaError",
    "StorageError",
    "StoreExistsError",
    "StoreNotFoundError",
    "TooLargeError",
    "UncertainCommitError",
    "UnsupportedError",
    "WorkerError",
]

Result = TypeVar("Result")
AnyError = TypeVar("AnyError", bound=Exception)


class Error(Exception):
    """The base of every error that trajstore raises.

    Each error is also the built-in exception that fits it. For example, `SchemaError` is a
    `ValueError`, `MissingEpisodeError` a `KeyError`, and `StorageError` an `OSError` with its
    `errno`. If a call kept part of its work, a note in `__notes__` says which part. Ctrl-C stays a
    `KeyboardInterrupt` and gets the same notes, and the store and its writers stay usable.
    """


class SchemaError(Error, ValueError):
    """Data does not fit the store's columns, or cannot be stored without change."""


class CorruptionError(Error, OSError):
    """A file is damaged, cut short or missing.

    If it is one of a store's files, `file` is its path or URL. Otherwise that is None.
    """

    def __init__(self, *args: object, file: str | None = None) -> None:
        super().__init__(*args)
        self.file = file


class MissingEpisodeError(Error, KeyError):
    """An episode or its steps are not there: never written, filtered out, deleted or evicted."""

    __str__ = Exception.__str__  # KeyError would show the message in quotes.


class MissingColumnError(Error, KeyError):
    """No column, final value or attribute has that name."""

    __str__ = Exception.__str__


class ArgumentError(Error, ValueError):
    """An argument has a value that the call cannot take."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type."""


class OutOfRangeError(Error, IndexError):
    """A step or an index lies outside the episode or the dataset."""


class TooLargeError(Error, MemoryError):
    """The result would not fit in memory, so the work was not begun."""


class UnsupportedError(Error, ValueError):
    """The data uses a format, a version or a feature that trajstore cannot read or write."""


class NotAllowedError(Error, PermissionError):
    """The store is read-only, closed or not trusted; or the storage has denied access."""


class StoreNotFoundError(Error, FileNotFoundError):
    """There is no finished store at that path."""


class StoreExistsError(Error, FileExistsError):
    """The destination holds something already, and is never overwritten."""


class MissingExtraError(Error, ImportError):
    """The call needs a package that is not installed. The message names the extra that has it."""


class MissingFileError(Error, FileNotFoundError):
    """A file of an import's source is absent, or those of an untagged version have been deleted."""


class ConflictError(Error, RuntimeError):
    """An edit cannot be made because of what another writer is doing, or has just done."""


class WorkerError(Error, RuntimeError):
    """A worker process or a Ray task was lost."""


class FunctionError(Error, RuntimeError):
    """The function given to `map` or `add_columns` raised an exception that is not trajstore's.

    That exception is in `__cause__`. If it comes from Ray or cannot be pickled, its traceback is.
    """


class StorageError(Error, OSError):
    """The disk or the server failed."""


class UncertainCommitError(StorageError):
    """The storage failed during a commit, which may or may not have been made.

    Call `refresh()` and look before you append the episode again. A writer does so by itself.
    """


@contextmanager
def storage_errors(action: str) -> Iterator[None]:
    """Report a failure of the file system as ours, saying which `action` it stopped."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = NotAllowedError if isinstance(error, PermissionError) else StorageError
        message = f"could not {action}: {error.strerror or error}"
        raise (kind(error.errno, message) if error.errno else kind(message)) from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Report a failed import with the command that fixes it."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(
            f"{error}. In trajstore's folder, run: pip install '.[{extra}]'"
        ) from error


def run_with_note(
    action: Callable[[], Result], note: Callable[[], str | None], *, errors_too: bool = True
) -> Result:
    """`action()`. If Ctrl-C or an error stops it, the exception gets `note()`: what was kept.

    This is no context manager, since Ctrl-C can strike as one exits, after the work is done. For
    the same reason, the caller must call nothing after this.
    """
    try:
        return action()
    except BaseException as error:
        needs_note = errors_too or not isinstance(error, Exception)
        if needs_note and (text := note()):
            error.add_note(text)
        raise


@contextmanager
def reraising_interrupts() -> Iterator[None]:
    """Raise a `KeyboardInterrupt` that is hidden by a library's failing cleanup, as zipfile's."""
    handled = sys.exception()  # The caller may be dealing with an earlier Ctrl-C.
    try:
        yield
    except Exception as error:
        hidden = error.__context__
        while hidden is not None and hidden is not handled:
            if isinstance(hidden, KeyboardInterrupt):
                raise hidden from None
            hidden = hidden.__context__
        raise


def with_prefix(label: str, error: AnyError) -> AnyError:
    """A copy of `error` whose message begins with `label`, such as the episode that it is about."""
    prefixed = type(error)(f"{label}: {error}")
    vars(prefixed).update(vars(error))
    return prefixed
