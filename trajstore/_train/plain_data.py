"""Turns arrays into data that `torch.load(weights_only=True)` takes, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_DTYPE = "_dtype"


def to_plain(value: Any) -> Any:
    """A copy of nested dicts and lists. Each array becomes a dict with its bytes, or its cells."""
    if isinstance(value, np.ndarray):
        is_cells = value.dtype == object or not value.size
        # The bytes become text, since torch 2.4 loads no `bytes` with `weights_only`.
        data = to_plain(list(value.flat)) if is_cells else value.tobytes().decode("latin-1")
        return {_DTYPE: value.dtype.str, "shape": list(value.shape), "data": data}
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return list(map(to_plain, value)) if isinstance(value, list) else value


def from_plain(value: Any) -> Any:
    """The inverse of `to_plain`. It shares no memory with `value`."""
    if not isinstance(value, Mapping):
        return list(map(from_plain, value)) if isinstance(value, list) else value
    if _DTYPE not in value:
        return {key: from_plain(item) for key, item in value.items()}
    data, dtype = value["data"], np.dtype(value[_DTYPE])
    if isinstance(data, list):
        return np.fromiter(from_plain(data), dtype, len(data)).reshape(value["shape"])
    return np.frombuffer(data.encode("latin-1"), dtype).reshape(value["shape"]).copy()
