"""Array types, checks of integer arguments, and index arithmetic that NumPy lacks."""

from collections.abc import Iterator, Set
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trajstore._system import memory_limits
from trajstore.errors import ArgumentError, ArgumentTypeError, OutOfRangeError

Array = NDArray[Any]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]

MAX_INTEGERS = 100_000_000


def as_array(values: Any) -> Array:
    """A sequence, set, iterator, array or tensor (on any device) as a NumPy array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return np.asarray(values.float() if "bfloat16" in str(values.dtype) else values)
    return np.asarray(list(values) if isinstance(values, Set | Iterator) else values)


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    """The argument `name` as an int. Takes NumPy and torch scalars, but no bool or float."""
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise ArgumentTypeError(f"{name} must be an integer, not {value!r}")
    if least is not None and number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    if most is not None and int(number) > most:
        raise ArgumentError(f"{name} must be at most {most:,}, not {int(number):,}")
    return int(number)


def integers(name: str, values: Any, most: int = MAX_INTEGERS) -> Ints:
    """The argument `name` as int64 `[N]`, with at most `most` values."""
    if isinstance(values, Set | Iterator):
        values = list(islice(values, most + 1))  # An iterator may be endless.
    if isinstance(values, range):
        _check_count(name, len(values[: most + 1]), most)  # The full length may overflow.
    array = np.atleast_1d(as_array(values))
    _check_count(name, len(array), most)
    if array.dtype.kind in "fO" and array.ndim == 1 and _are_integers(values):
        # NumPy falls back on floats or objects for integers that fit none of its integer types.
        array = np.array([int(value) for value in np.array(values, object, ndmin=1)], object)
    elif array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ArgumentTypeError(
            f"{name} must be a flat list of integers, not {array.dtype} of shape {array.shape}"
        )
    if array.size and array.dtype.kind in "uO":
        for extreme in (int(array.min()), int(array.max())):
            if not -(2**63) <= extreme < 2**63:
                raise OutOfRangeError(f"{name} must fit in int64, which {extreme:,} does not")
    return array.astype(np.int64, copy=False)


def _check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise ArgumentError(f"{name} may have at most {most:,} values")


def _are_integers(values: Any) -> bool:
    items = values if isinstance(values, list | tuple | range) else [values]
    return all(isinstance(item, Integral) and not isinstance(item, bool) for item in items)


def memory_limit() -> int:
    """The bytes of memory that the process may use, given the machine, container and `ulimit`."""
    return min(memory_limits())


def run_starts(*keys: Array) -> Ints:
    """The positions at which any of `keys`, each `[N]`, differs from the position before."""
    differs = np.ones(len(keys[0]), dtype=bool)
    np.not_equal(keys[0][1:], keys[0][:-1], out=differs[1:])
    for key in keys[1:]:
        differs[1:] |= key[1:] != key[:-1]
    return differs.nonzero()[0]


def run_lengths(starts: Ints, total: int) -> Ints:
    """The lengths of the runs that begin at `starts` and together hold `total` positions."""
    lengths = np.empty_like(starts)
    lengths[:-1], lengths[-1:] = starts[1:], total
    return lengths - starts


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    shifts: Ints = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return shifts + np.arange(len(shifts))


def find(keys: Ints, wanted: Ints) -> tuple[Ints, Bools]:
    """Where each of `wanted` stands in the sorted `keys`, and whether it is there at all."""
    at = keys.searchsorted(wanted)
    found = keys.take(at, mode="clip") == wanted if len(keys) else np.zeros(at.shape, dtype=bool)
    return at, found


def hash64(values: Array) -> Array:
    """The SplitMix64 hash of each 64-bit integer. It is the same on every machine and release."""
    bits: Array = values.view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> shift
        bits *= np.uint64(factor)
    bits ^= bits >> 31
    return bits


def whole_number(name: str, value: Any, least: int) -> int:
    """As `integer`, but a whole float is taken too, since large counts are often written as 1e6."""
    is_whole = isinstance(value, float) and value.is_integer()
    return integer(name, int(value) if is_whole else value, least)
