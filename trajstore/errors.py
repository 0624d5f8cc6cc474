"""Every error is a `trajstore.Error` and also the builtin that fits it."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that trajstore raises."""


class SchemaError(Error, ValueError):
    """Data does not fit the store's columns, or cannot be stored without change."""


class CorruptionError(Error, OSError):
    """A file of the store is damaged, cut short or missing."""


class MissingEpisodeError(Error, KeyError):
    """An episode or its steps are not there: never written, filtered out, deleted or evicted."""

    __str__ = Exception.__str__  # KeyError would show the message in quotes.


class MissingColumnError(Error, KeyError):
    __str__ = Exception.__str__


class ArgumentError(Error, ValueError):
    pass


class ArgumentTypeError(Error, TypeError):
    pass


class OutOfRangeError(Error, IndexError):
    pass


class TooLargeError(Error, MemoryError):
    pass


class UnsupportedError(Error, ValueError):
    pass


class NotAllowedError(Error, PermissionError):
    pass


class StoreNotFoundError(Error, FileNotFoundError):
    pass


class StoreExistsError(Error, FileExistsError):
    pass


class MissingExtraError(Error, ImportError):
    pass


class MissingFileError(Error, FileNotFoundError):
    pass


class ConflictError(Error, RuntimeError):
    """An edit cannot be made because of what another writer is doing, or has just done."""


class WorkerError(Error, RuntimeError):
    pass


class FunctionError(Error, RuntimeError):
    pass


class StorageError(Error, OSError):
    pass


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
