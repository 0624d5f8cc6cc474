"""Ctrl-C may strike anywhere. It stays a `KeyboardInterrupt`, and says what was kept."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

Result = TypeVar("Result")


def run_with_note(
    action: Callable[[], Result], kept: Callable[[], str | None], *, errors_too: bool = True
) -> Result:
    """`action()`. If that is cut short, the exception gets the note that `kept` gives, if any.

    It is no context manager, since Ctrl-C can strike as one exits, when all is done. For the same
    reason, the caller must call nothing after it.
    """
    try:
        return action()
    except BaseException as error:
        is_wanted = errors_too or not isinstance(error, Exception)
        if is_wanted and (note := kept()):
            error.add_note(note)
        raise


@contextmanager
def reraising_interrupts() -> Iterator[None]:
    """For libraries whose cleanup fails after Ctrl-C, as `zipfile`'s does, and so hides it."""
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
