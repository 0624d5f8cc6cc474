"""Text for people: names and advice in messages, notebook tables, and progress bars."""

import shlex
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

_MAX_ROWS = 30
_MAX_CHARACTERS = 100
_WRITING_MARKS = "\u00ad\u200b\u200c\u200d\u200e\u200f"  # Word breaks, joiners, direction marks.

_is_shell = False


def truncate(value: object, most: int) -> str:
    """`value` as one line of at most `most` characters, with control characters escaped."""
    head = str(value)[: most + 1]
    text = "".join(letter if _is_writing(letter) else repr(letter)[1:-1] for letter in head)
    return text if len(text) <= most else text[: most - 1] + "…"


def _is_writing(letter: str) -> bool:
    """Whether `letter` belongs in ordinary text. `isprintable` knows only the ASCII space."""
    return letter.isprintable() or letter in _WRITING_MARKS or unicodedata.category(letter) == "Zs"


def format_float(value: float, separator: str = "") -> str:
    """Six significant digits or three decimals, whichever is more, so a Unix time can be read."""
    if 1000 <= abs(value) < 1e16:
        return f"{value:{separator}.3f}".rstrip("0").rstrip(".")
    return f"{value:.6g}"


def format_bytes(size: float | None) -> str:
    """A size to three significant digits, such as "1.25 MB". None gives an empty string."""
    if size is None:
        return ""
    rounded = int(float(f"{size:.3g}"))  # So that 999,600 bytes are 1 MB.
    power = min(len(str(rounded)) - 1, 14) // 3
    return f"{size / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def format_count(count: int, noun: str) -> str:
    """A number with its noun, such as "1 episode" or "1,200 steps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[object], most: int = 20) -> str:
    """Up to `most` names or ids, quoted and joined for an error message."""
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more or "none"


@contextmanager
def shell_advice() -> Iterator[None]:
    """Make messages name options in place of keywords, on every thread and in forked workers."""
    global _is_shell
    _is_shell = True
    try:
        yield
    finally:
        _is_shell = False


def python_or_shell(python: str, shell: str) -> str:
    """Choose the wording for a message: `shell` inside `shell_advice`, and else `python`."""
    return shell if _is_shell else python


def keyword(name: str, value: str | bool | None = None) -> str:
    """An argument for a message: `missing='skip'` in Python, or `--missing skip` in a shell."""
    python = f"{name}=" if value is None else f"{name}={value!r}"
    option = f"--{name.replace('_', '-')}"
    shell = f"{option} {shlex.quote(value)}" if isinstance(value, str) else option
    return python_or_shell(python, shell)


def progress_bar(name: object, total: int, unit: str, done: int = 0) -> Any:
    """A tqdm bar that appears after a second, labelled with the last part of the path `name`."""
    from tqdm.auto import tqdm

    label = str(name).rpartition("/")[2]
    return tqdm(desc=label, total=total, initial=done, unit=f" {unit}", delay=1)


def html_page(title: str, summary: str, *tables: str) -> str:
    return f"<div><b>{escape(title)}</b>: {escape(summary)}{''.join(tables)}</div>"


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    shown = list(rows)
    if not shown:
        return ""
    if len(shown) > _MAX_ROWS:
        shown[_MAX_ROWS:] = [[f"and {len(shown) - _MAX_ROWS:,} more"]]
    return (
        f"<table>{_html_row('th', header)}{''.join(_html_row('td', row) for row in shown)}</table>"
    )


def _html_row(tag: str, cells: Sequence[object]) -> str:
    texts = (escape(truncate(cell, _MAX_CHARACTERS)) for cell in cells)
    return f"<tr>{''.join(f'<{tag} align=left>{text}</{tag}>' for text in texts)}</tr>"
