"""Turns whatever holds numbers into NumPy arrays, and between dtypes, never changing a value."""

import sys
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.cells import has_time_zone, integers_in
from trajstore._columns.schema import DTYPES, TIME_DTYPES, TIME_UNITS, element_dtype

HAS_ZONE = "has times with a time zone, which a column does not keep: convert them to plain UTC"


def _time_from_python(value: datetime | timedelta) -> Any:
    """`value` as a NumPy scalar, or None if it has a time zone or is out of range."""
    if getattr(value, "tzinfo", None) is not None:
        return None
    if hasattr(value, "asm8"):  # pandas' subclasses may have nanoseconds.
        return value.asm8
    if isinstance(value, datetime):
        return np.datetime64(value)
    microseconds = value // timedelta(microseconds=1)
    return np.timedelta64(microseconds, "us") if abs(microseconds) < 2**63 else None


def _storable_time_dtype(times: Array) -> str:
    """The dtype with the coarsest of `TIME_UNITS` that holds `times` exactly."""
    family = times.dtype.type.__name__
    has_unit = np.datetime_data(times.dtype)[0] != "generic" or np.isnat(times).all()
    for dtype in (f"{family}[{unit}]" for unit in TIME_UNITS):
        if has_unit and np.can_cast(times.dtype, dtype, "safe"):
            return dtype
    raise ValueError(
        f"has the dtype {times.dtype}, which cannot be stored: convert it to one of the units "
        f"{', '.join(TIME_UNITS)}"
    )


def _time_counts(times: Array, dtype: str) -> Array:
    """`times` as int64 counts of the unit of `dtype`, or a ValueError if one would change."""
    if times.dtype == dtype:
        return times.view(np.int64)
    try:
        converted = times.astype(dtype)
        changed = (converted.astype(times.dtype) != times) & ~np.isnat(times)
    except OverflowError:
        raise ValueError(f"holds {dtype}, which does not reach as far as these times") from None
    if changed.any():
        raise ValueError(
            f"holds {dtype}, which would change the value {times[changed][0]}: cast it yourself"
        )
    return converted.view(np.int64)


_MAX_NESTING = 32
_PYTHON_NUMBERS = {bool, int, float, complex}
_RANK = {"b": 0, "i": 0, "u": 0, "f": 1, "c": 2}
_NAMES = {np.dtype(name): name for name in DTYPES - {"bfloat16"}}  # `dtype.name` is slow.


class Numbers(NamedTuple):
    array: Array
    dtype: str
    """The dtype of the values. The array holds bfloat16 as uint16 bits, and times as int64."""


def as_numbers(value: Any, depth: int = 0) -> Numbers | None:
    """`value` as an array, if it is a rectangular block of numbers."""
    if type(value) is np.ndarray and (name := _NAMES.get(value.dtype)):
        return Numbers(value, name)
    # torch is slow to import, and is loaded already if `value` is a tensor.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.is_nested:
            return None
        dtype = str(value.dtype).removeprefix("torch.")
        if dtype not in DTYPES or value.layout != torch.strided or value.is_meta:
            raise ValueError(f"is a {value.layout} {dtype} tensor, which cannot be stored")
        if dtype == "bfloat16":
            return Numbers(value.detach().view(torch.int16).numpy(force=True).view("u2"), dtype)
        return Numbers(value.numpy(force=True), dtype)
    if isinstance(value, list | tuple | range):
        return _from_sequence(value, depth) if depth < _MAX_NESTING else None
    if type(value) in _PYTHON_NUMBERS or hasattr(value, "__array__"):
        return _from_array_like(value, depth)
    if isinstance(value, datetime | timedelta):
        return as_numbers(_time_from_python(value))
    return None


def _from_array_like(value: Any, depth: int) -> Numbers | None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise ValueError(
            "is a masked array: fill it, or declare the column with optional=[name]. In a Signal, "
            "leave the masked samples out"
        )
    array = np.asarray(value)
    if array.dtype.kind == "O" and array.ndim > 0:
        numbers = as_numbers(array.tolist(), depth + 1)
    else:
        numbers = _from_array(array)
    if numbers and type(value) not in _PYTHON_NUMBERS:
        _check_unchanged(value, numbers)
    return numbers


def _check_unchanged(container: Any, numbers: Numbers) -> None:
    """Raise if NumPy has dropped a time zone, or rounded an integer beside a gap or a float."""
    if numbers.dtype in TIME_DTYPES and has_time_zone(container):
        raise ValueError(HAS_ZONE)
    array, own_dtype = numbers.array, getattr(container, "dtype", None)
    if array.dtype.kind not in "fc" or (isinstance(own_dtype, np.dtype) and own_dtype.kind != "O"):
        return
    exact_below = 2 ** (np.finfo(array.dtype).nmant + 1)
    if not (abs(array.real) >= exact_below).any():
        return
    for integer in integers_in(container):
        if int(array.dtype.type(integer).real) != integer:
            raise ValueError(
                f"has integers beside gaps or floats, and {numbers.dtype} would change {integer}: "
                "fill the gaps, cast it yourself, or declare it with encodings={name: 'json'}"
            )


def _from_array(array: Array) -> Numbers | None:
    if array.dtype.kind in "OUST":
        return None
    if array.dtype.kind in "mM":
        name = _storable_time_dtype(array)
        return Numbers(_time_counts(array, name), name)
    name = array.dtype.name
    if name not in DTYPES:
        raise ValueError(f"has the dtype {array.dtype}, which cannot be stored: convert it first")
    return Numbers(array.view("u2") if name == "bfloat16" else array.astype(name, copy=False), name)


def _from_sequence(items: list[Any] | tuple[Any, ...] | range, depth: int) -> Numbers | None:
    types = set(map(type, items))
    if types <= _PYTHON_NUMBERS:
        array = np.array(items)
        if int in types and array.dtype.kind not in "iu":  # NumPy may have rounded a large int.
            if types == {int} and min(items) >= 0 and max(items) < 2**64:
                array = np.array(items, dtype=np.uint64)
            elif any(type(a) is int and a != b for a, b in zip(items, array.tolist(), strict=True)):
                return None
        return Numbers(array, _NAMES[array.dtype]) if array.dtype in _NAMES else None
    parts: list[Numbers] = []
    for item in items:
        part = as_numbers(item, depth + 1)
        if part is None or (parts and part.array.shape != parts[0].array.shape):
            return None
        parts.append(part)
    if len({_family(part.dtype) for part in parts}) > 1:
        return None
    dtype = common_dtype(parts)
    return Numbers(np.stack([cast(part, dtype) for part in parts]), dtype)


def _family(dtype: str) -> str:
    """Whether `dtype` is of numbers, timestamps or durations. No cast leaves its family."""
    return dtype.partition("[")[0] if dtype in TIME_DTYPES else "number"


def common_dtype(parts: list[Numbers]) -> str:
    """The dtype to which NumPy would promote `parts`."""
    names = {part.dtype for part in parts}
    if len(names) == 1:
        return names.pop()
    return np.result_type(*("float32" if name == "bfloat16" else name for name in names)).name


def cast(numbers: Numbers, dtype: str) -> Array:
    """`numbers` in `dtype`. Raises a ValueError that shows a value, if one would change."""
    if numbers.dtype == dtype:
        return numbers.array
    if _family(numbers.dtype) != _family(dtype):
        raise ValueError(f"holds {dtype}, but was given {numbers.dtype}: cast it yourself")
    if dtype in TIME_DTYPES:
        return _time_counts(numbers.array.view(numbers.dtype), dtype)
    source = _bfloat16_to_float32(numbers.array) if numbers.dtype == "bfloat16" else numbers.array
    if not source.size:
        return np.empty(source.shape, element_dtype(dtype))
    target = np.dtype("float32" if dtype == "bfloat16" else dtype)
    if _RANK[source.dtype.kind] > _RANK[target.kind]:
        raise ValueError(f"holds {dtype}, but was given {numbers.dtype}: cast it yourself")
    with np.errstate(all="ignore"):
        result = source.astype(target)
        if dtype == "bfloat16":
            bits = np.asarray(result.view("u4") >> 16).astype("u2")
            result = _bfloat16_to_float32(bits)
        round_trip = (result if source.dtype.kind == "c" else result.real).astype(source.dtype)
    changed = (round_trip != source) & ~((result != result) & (source != source))  # NaN stays NaN.
    changed |= (result.real < 0) != (source.real < 0)  # -1 would survive a trip through uint64.
    if source.dtype.kind in "iu" and target.kind in "fc":
        # Casts saturate on Arm, so an integer that was rounded up out of range survives the trip.
        changed |= result.real.astype(np.float64) >= float(np.iinfo(source.dtype).max + 1)
    if changed.any():
        raise ValueError(
            f"holds {dtype}, which would change the {numbers.dtype} value "
            f"{source[changed][0].item()!r}: cast it yourself"
        )
    return bits if dtype == "bfloat16" else result


def _bfloat16_to_float32(bits: Array) -> Array:
    """bfloat16 bits as float32, which holds them exactly."""
    return np.asarray(bits.astype("u4") << 16).view("f4")


def to_numpy(array: Array, dtype: str | None) -> Array:
    """A stored array of `dtype` as Arrow and pandas take it: bfloat16 becomes float32."""
    if dtype in TIME_DTYPES:
        return array.view(dtype)
    return _bfloat16_to_float32(array) if dtype == "bfloat16" else array


def to_user(array: Array, dtype: str | None) -> Any:
    """A stored array of `dtype` as a user gets it: in NumPy, or in torch if it is bfloat16."""
    if dtype != "bfloat16":
        return to_numpy(array, dtype)
    import torch

    return torch.from_numpy(array.view("i2")).view(torch.bfloat16)
