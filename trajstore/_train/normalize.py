"""A transform that normalises batches with a view's statistics."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from trajstore._arrays import Floats
from trajstore._columns.schema import flatten, nest
from trajstore._display import format_names
from trajstore._train.framework import NUMPY, dtype_name
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError, storage_errors

_BOUNDS = {"range": ("min", "max"), "quantile": ("q01", "q99")}
_MIN_SCALE = 1e-30
# An element is nearly at rest if its quantiles give a scale under `_NOISE_SCALE`, and its minimum
# or maximum is over `_MAX_REACH` times that scale from the centre.
_NOISE_SCALE = 0.01
_MAX_REACH = 100


class Normalize:
    """Normalises the columns that `stats` has, under `next` too, to float32 or float64.

    Flags and integers stay as they are, except uint8 frames. An element that does not vary is
    only centred, so the result is finite. The result has the type of the input: NumPy arrays, JAX
    arrays (under `jit` too) or, with the class from `trajstore.torch`, tensors.

    Args:
        stats: What `view.stats(columns)` returned, with arrays or lists as values.
        method: "standard" gives mean 0 and deviation 1. "range" maps the minimum and maximum to
            -1 and 1, and "quantile" does that to `q01` and `q99`, without clipping. An element that
            is nearly always at rest, but is far away at times, is scaled by its extremes.
    """

    _framework = NUMPY

    def __init__(
        self,
        stats: Mapping[str, Mapping[str, Any]],
        method: Literal["standard", "range", "quantile"] = "standard",
    ) -> None:
        if method != "standard" and method not in _BOUNDS:
            raise ArgumentError(
                f"method must be one of {format_names(['standard', *_BOUNDS])}, not {method!r}"
            )
        keys = _BOUNDS.get(method, ("mean", "std"))
        self._columns: dict[str, tuple[Floats, Floats]] = {}
        for name, column_stats in stats.items():
            if not isinstance(column_stats, Mapping) or not column_stats.keys() >= set(keys):
                raise ArgumentError(f"the statistics of {name!r} must have {format_names(keys)}")
            first, second = (np.array(column_stats[key], np.float64) for key in keys)
            with np.errstate(all="ignore"):
                if method == "standard":
                    centre, scale = first, second
                else:
                    centre, scale = (first + second) / 2, (second - first) / 2
                centre = np.where(np.isfinite(centre), centre, 0)
                scale = np.where(np.isfinite(scale) & (scale > _MIN_SCALE), scale, 1)
                if method == "quantile" and column_stats.keys() >= {"min", "max"}:
                    scale = _widen_noise_scale(centre, scale, column_stats)
            self._columns[name] = centre, scale

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        leaves = flatten(batch.read() if isinstance(batch, Episode) else batch)
        batch_axes = 1 if "_offsets" in leaves else 2
        for path, values in leaves.items():
            name = path if path in self._columns else path.removeprefix("next/")
            if name not in self._columns:
                continue
            dtype = _check_dtype(path, values)
            if "float" in dtype or (dtype == "uint8" and values.ndim > batch_axes + 1):
                self._check_shape(name, values)
                centre, scale = self._factors(name, values)
                leaves[path] = (self._framework.cast(values, centre.dtype) - centre) / scale
        return nest(leaves)

    def inverse(self, column: str, values: Any) -> Any:
        """Normalised values, such as a policy's actions, in the column's own units.

        Args:
            column: The name under which the statistics have it.
            values: Any array whose last axes are the column's.
        """
        if column not in self._columns:
            raise MissingColumnError(
                f"no statistics of {column!r}, only {format_names(self._columns)}"
            )
        if "float" not in _check_dtype(column, values):  # Flags and integers were not normalised.
            return values
        self._check_shape(column, values)
        centre, scale = self._factors(column, values)
        return values * scale + centre

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each column's `centre` and `scale` as JSON. A value becomes `(x - centre) / scale`.

        Args:
            path: The file to write, such as one beside a checkpoint.
        """
        columns = {
            name: {"centre": centre.tolist(), "scale": scale.tolist()}
            for name, (centre, scale) in self._columns.items()
        }
        text = json.dumps({"normalize": columns}, indent=1)
        with storage_errors(f"write {path}"):
            Path(path).write_text(text + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, in either framework. The results are the same, bit for bit.

        Args:
            path: The JSON file.
        """
        data = Path(path).read_bytes()
        try:
            columns = json.loads(data)["normalize"].items()
            factors = {name: _parse_factors(name, saved) for name, saved in columns}
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ArgumentError(f"{path} is not what Normalize.save writes: {error!r}") from None
        normalize = cls({})
        normalize._columns = factors
        return normalize

    def _check_shape(self, name: str, values: Any) -> None:
        """The statistics may broadcast to the values, but not the other way round."""
        expected, given = self._columns[name][0].shape, tuple(values.shape)
        pairs = zip(reversed(expected), reversed(given), strict=False)
        if any(size not in (1, actual) for size, actual in pairs):
            raise ArgumentError(
                f"the statistics of {name!r} have the shape {expected}, which does not fit {given}"
            )

    def _factors(self, name: str, values: Any) -> list[Any]:
        """A column's centre and scale, in the dtype and on the device of the result."""
        framework = self._framework
        if not (isinstance(values.dtype, np.dtype) or isinstance(values, framework.array_type)):
            raise ArgumentTypeError(
                f"{name!r} is no NumPy or JAX array. For tensors, use trajstore.torch.Normalize"
            )
        return [framework.operand_for(values, factor) for factor in self._columns[name]]


def _parse_factors(name: str, saved: Mapping[str, Any]) -> tuple[Floats, Floats]:
    centre, scale = (np.array(saved[key], np.float64) for key in ("centre", "scale"))
    if not (np.isfinite(centre) & np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"{name} needs a finite centre and a scale above 0")
    return centre, scale


def _widen_noise_scale(centre: Floats, scale: Floats, column_stats: Mapping[str, Any]) -> Floats:
    """`scale`, with the distance to the farther extreme for elements that are nearly at rest.

    The quantiles of a joint that hardly ever moves measure only its sensor's noise. By ratios
    alone, such a joint looks like an ordinary element with one wild value, which quantiles are
    meant to ignore. So the scale must also be small in the column's own units.
    """
    least, most = (np.array(column_stats[key], np.float64) for key in ("min", "max"))
    reach = np.maximum(most - centre, centre - least)
    is_noise = (scale < _NOISE_SCALE) & (reach > _MAX_REACH * scale) & np.isfinite(reach)
    return np.where(is_noise, reach, scale)


def _check_dtype(name: str, values: Any) -> str:
    """The name of the dtype of `values`, which must be an array or a tensor."""
    if not hasattr(values, "dtype"):
        raise ArgumentTypeError(
            f"{name!r} must be a tensor or an array, not a {type(values).__name__}"
        )
    return dtype_name(values)
