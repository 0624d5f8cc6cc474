"""Depth for LeRobot, whose pictures hold distances and whose videos hold 12-bit codes.

An import keeps the codes, and puts what they stand for in the metadata's `depth`. An export writes
pictures, so it turns codes into millimetres.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column
from trajstore.errors import SchemaError

_LEVELS = 1 << 12
_SCALE_KEYS = ("depth_min", "depth_max", "shift", "use_log")


def is_depth(column: Column) -> bool:
    """Whether a column is of images with one channel of uint16 or float32."""
    is_deep = column.dtype in ("uint16", "float32") and column.shape[2:] in ((), (1,))
    return kind_of(column).has_files and is_deep


def settings_by_column(metadata: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The metadata's `depth`, if it has the form that an import gives it."""
    found = metadata.get("depth")
    is_by_column = isinstance(found, dict) and all(isinstance(x, dict) for x in found.values())
    return dict(found or {}) if is_by_column else {}


@dataclass(frozen=True)
class Depth:
    """How a column of depth is given to LeRobot."""

    name: str
    unit: str | None
    millimetres: Array | None
    """The distance that each code stands for. None if the column holds distances itself."""

    @classmethod
    def of(cls, name: str, column: Column, metadata: Mapping[str, Any]) -> "Depth":
        settings = settings_by_column(metadata).get(name, {})
        if column.dtype == "uint16" and settings.keys() & set(_SCALE_KEYS):
            return cls(name, "mm", _millimetres(name, settings))
        return cls(name, settings.get("depth_unit"), None)

    @property
    def has_codes(self) -> bool:
        return self.millimetres is not None

    @property
    def info(self) -> dict[str, Any]:
        """The `info` of its entry in `meta/info.json`."""
        return {"is_depth_map": True} | ({"depth_unit": self.unit} if self.unit else {})

    def distances(self, frames: Array) -> Array:
        """The distances, in `unit`, of the column's pixels."""
        if self.millimetres is None:
            return frames
        if (highest := frames.max()) >= _LEVELS:
            raise SchemaError(
                f"the metadata's 'depth' says that {self.name!r} holds codes below {_LEVELS:,}, "
                f"but it has {highest:,}. If it holds distances, keep only its 'depth_unit' there"
            )
        distances: Array = self.millimetres[frames]
        return distances


def _millimetres(name: str, settings: dict[str, Any]) -> Array:
    """Each code's distance: in whole numbers, as LeRobot gives it, if they keep the codes apart."""
    nearest, farthest, shift, use_log = map(settings.get, _SCALE_KEYS)
    shift = shift if use_log else 0
    nearest, farthest, shift = (
        x if isinstance(x, int | float) else np.nan for x in (nearest, farthest, shift)
    )
    low, high = nearest + shift, farthest + shift
    if use_log is None or not low < high or (use_log and low <= 0):
        raise SchemaError(
            f"{name!r} holds codes of depth, so the metadata's 'depth' needs a range for it, with "
            f"{', '.join(_SCALE_KEYS)}. It has {settings}"
        )
    spread = np.geomspace if use_log else np.linspace
    exact: Array = 1000 * (spread(low, high, _LEVELS) - shift)
    whole: Array = exact.round()
    fits = whole[0] >= 0 and whole[-1] < 1 << 16 and np.diff(whole).all()
    return whole.astype(np.uint16) if fits else exact.astype(np.float32)
