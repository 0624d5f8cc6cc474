"""Tells damage from other failures.

Only a `MalformedError` is reported as a damaged file. Anything else that goes wrong during a read,
such as a library of the wrong version or a lack of memory, comes out as it is. So each call of a
parser or a decoder lists the errors by which that one refuses its input.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from trajstore.errors import Error

JSON_ERRORS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
"""What JSON of the wrong structure raises in plain Python. Not for code that calls a library."""
ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError, EOFError, UnicodeError)
"""How Arrow refuses bytes that are in memory."""


class MalformedError(ValueError):
    """Stored bytes break the format. The caller that knows their file makes a `CorruptionError`."""


@contextmanager
def malformed_on(*refusals: type[Exception]) -> Iterator[None]:
    """Turn the errors by which a parser or a decoder refuses its input into a `MalformedError`."""
    try:
        yield
    except (Error, MalformedError):
        raise
    except refusals as error:
        raise MalformedError(str(error)) from error
