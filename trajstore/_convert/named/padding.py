"""Finds the rows of a run that are no steps, and only fill its arrays up."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import Bundle, LazyRows

_BLOCK_ROWS = 1024


def removed(run: Bundle, full: int) -> Bundle:
    """For one of the runs in arrays that have room for `full` steps."""
    return _only(run, full, *_real_rows(run, full))


def without_unused_room(run: Bundle, full: int) -> Bundle:
    """For a buffer that was saved before it was full."""
    stop = _blank_from(run, full)
    is_end = _ends(run, full)
    is_buffer = full - stop > 1 and is_end[:stop].any()
    return _only(run, full, 0, stop) if is_buffer else run


def _only(run: Bundle, full: int, start: int, stop: int) -> Bundle:
    removed_rows = full - (stop - start)
    if removed_rows <= 0:
        return run
    columns = dict(run.columns)
    for name, rows in run.columns.items():
        if len(rows) in (full, full + 1):
            shape = (len(rows) - removed_rows, *rows.shape[1:])
            between = partial(_counted_from, rows, start)
            columns[name] = replace(rows, shape=shape, between=between, _whole=None)
    return replace(run, columns=columns)


def _counted_from(rows: LazyRows, first: int, start: int, stop: int) -> Any:
    return rows.read(first + start, first + stop)


def _real_rows(run: Bundle, full: int) -> tuple[int, int]:
    """The start and stop: from a mask, a length, an end that filling follows, or blank rows."""
    is_end = _ends(run, full)
    masked = _masked_rows(run, full, is_end)
    if masked is not None:
        return masked
    for name in spellings.all_named("lengths", run.attrs):
        length = int(np.ravel(run.attrs[name])[0])
        blanks = _blank_until(run, full)
        return (blanks, full) if blanks == full - length else (0, length)
    after_end = int(is_end.argmax()) + 1
    if is_end[:-1].any() and _is_filling(run, full, after_end):
        return 0, after_end
    stop = _blank_from(run, full)
    if 0 < stop < full:
        return 0, stop
    # A single blank row at the start is rather that of a reset.
    start = _blank_until(run, full)
    if 1 < start < full:
        return start, full
    return 0, full


def _scalars(run: Bundle, full: int) -> dict[str, LazyRows]:
    return {name: x for name, x in run.columns.items() if len(x) == full and x.is_scalar}


def _ends(run: Bundle, full: int) -> Bools:
    scalars, is_end = _scalars(run, full), np.zeros(full, bool)
    for name in spellings.all_of(spellings.END_FLAGS, scalars):
        is_end |= scalars[name].flags(name)
    return is_end


def _masked_rows(run: Bundle, full: int, is_end: Bools) -> tuple[int, int] | None:
    scalars = _scalars(run, full)
    for name in spellings.all_named("mask", scalars):
        kept = np.flatnonzero(scalars[name].whole())
        if len(kept) in (0, full) or kept[-1] - kept[0] >= len(kept):
            continue
        start, stop = int(kept[0]), int(kept[-1]) + 1
        # Some call `1 - terminated` a mask, and that is 0 on a step which is real.
        ends_outside = is_end[stop : stop + 1].any() and not is_end[:stop].any()
        if not ends_outside and not is_end[:start].any():
            return start, stop
    return None


def _numbers(run: Bundle, full: int) -> dict[str, LazyRows]:
    numeric = {name: x for name, x in run.columns.items() if x.dtype.kind in "biuf"}
    return {name: x for name, x in numeric.items() if len(x) in (full, full + 1)}


def _is_filling(run: Bundle, full: int, start: int) -> bool:
    """Whether each column has one number from that row on, or repeats its last row."""
    numbers = _numbers(run, full)
    flags = spellings.all_of(spellings.END_FLAGS, numbers)
    # Where the numbers are whole and single, the first step of a new episode may look so too.
    may_be_step = start == full - 1 and not _has_vectors(numbers)
    for name in numbers.keys() - flags:
        rows = numbers[name]
        extra = len(rows) - full
        values = np.nan_to_num(rows.read(start + extra - 1, len(rows)))
        last, rest = values[0], values[1:]
        filler = 0 if may_be_step else rest.flat[0]
        if not (rest == filler).all() and not (rest == last).all():
            return False
    return True


def _has_vectors(numbers: dict[str, LazyRows]) -> bool:
    return any(rows.dtype.kind == "f" and not rows.is_scalar for rows in numbers.values())


def _are_blank(run: Bundle, full: int, start: int, stop: int) -> Bools:
    """Which of these rows have only zeros and NaN. Without vectors, a real step may have."""
    numbers = _numbers(run, full)
    is_blank = np.full(stop - start, _has_vectors(numbers))
    for rows in sorted(numbers.values(), key=lambda rows: rows.nbytes):
        if not is_blank.any():
            break
        extra = len(rows) - full
        values: Array = np.nan_to_num(rows.read(start + extra, stop + extra))
        is_blank &= ~values.reshape(stop - start, -1).any(axis=1)
    return is_blank


def _blank_from(run: Bundle, full: int) -> int:
    stop, size = full, 1
    while stop:
        start = max(stop - size, 0)
        filled = np.flatnonzero(~_are_blank(run, full, start, stop))
        if len(filled):
            return start + int(filled[-1]) + 1
        stop, size = start, min(2 * size, _BLOCK_ROWS)
    return 0


def _blank_until(run: Bundle, full: int) -> int:
    start = 0
    while start < full and _are_blank(run, full, start, start + 1)[0]:
        start += 1
    return start
