"""A transform that normalises batches with a view's statistics."""

import json
import os
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from trajstore._arrays import Floats
from trajstore._columns.schema import PRESENT, as_mapping, flatten
from trajstore._display import format_names
from trajstore._read.selection import Selection
from trajstore._train.framework import NUMPY, dtype_name
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError, storage_errors

_BOUNDS = {"range": ("min", "max"), "quantile": ("q01", "q99")}
_EPS32, _EPS64 = 2.0**-23, 2.0**-52
# An element is nearly at rest if its quantiles give a scale under `_NOISE_SCALE`, and its minimum
# or maximum is over `_MAX_REACH` times that scale from the centre.
_NOISE_SCALE = 0.01
_MAX_REACH = 100


class _Scaling(NamedTuple):
    """How one column is normalised: to `(x - centre) / scale`."""

    centre: Floats
    scale: Floats
    integers: bool
    """Whether integers are normalised too. If not, the column may be a flag or a category."""

    def applies_to(self, dtype: str) -> bool:
        return self.integers or "float" in dtype or dtype == "uint8"


class Normalize:
    """Normalises the columns that `stats` has, under `next` too, to float32 or float64.

    It takes a step, an episode or a batch, with nested or flat keys, and returns the same keys. The
    result has the type of the input: NumPy arrays, JAX arrays (under `jit` too) or, with the class
    from `trajstore.torch`, tensors. Absent values stay zero, in an episode and wherever there is
    `_present`.

    Columns are found by name, and any other key is left unscaled. A mapping with none of the
    columns is refused, and so is one with `state` or `observation.state` in place of the column
    `observation/state`. A dataset also refuses a `Normalize` that knows a column only by its name
    from before `View.renamed`.

    `stats[column]["normalize"]` decides whether a column is normalised, and you may set it. It is
    true for floats, and for frames of uint8 or uint16. It is false for floats with names such as
    `reward`, `done`, `timestamp` or `frame_index`, unless `stats` was asked for them by name.
    Statistics without that key apply to floats and uint8.

    An element that varies only by rounding, up to about five times its dtype's `eps`, is centred
    but not scaled up. "quantile" also guards against a joint that is nearly always at rest. If
    `q01` and `q99` are under 0.02 apart, and an extreme would land beyond ±100, the farther extreme
    is put at -1 or 1. For a resting joint with more noise than that, use "range".

    Args:
        stats: What `view.stats` or `dataset.stats` returned, with arrays or lists as values.
        method: "standard" gives mean 0 and deviation 1. "range" maps the minimum and maximum to
            -1 and 1. "quantile" maps `q01` and `q99` to -1 and 1, without clipping.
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
        self._columns: dict[str, _Scaling] = {}
        self._unchanged: set[str] = set()
        for name, column_stats in stats.items():
            scaling = _scaling_from(name, column_stats, method)
            if column_stats.get("normalize", True):
                self._columns[name] = scaling
            else:
                self._unchanged.add(name)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        episode = batch if isinstance(batch, Episode) else None
        batch = as_mapping(batch) if episode is None else episode.read()
        if not isinstance(batch, Mapping):
            raise ArgumentTypeError(f"expected a mapping of columns, not {type(batch).__name__}")
        names: set[str] = set()
        if episode is None:
            presence = flatten({k: v for k, v in batch.items() if f"{k}/".startswith(PRESENT)})
        else:
            columns = flatten(batch).keys() & self._columns.keys()
            presence = {PRESENT + name: episode.present(name) for name in columns}
        result = self._normalize_group(batch, "", presence, names)
        expected = self._columns or self._unchanged
        if names.isdisjoint(expected) and not (names and names <= self._unchanged):
            raise MissingColumnError(
                f"there is nothing to normalise in {format_names(sorted(names))}: give the values "
                f"under the names of their columns, which are {format_names(sorted(expected))}"
            )
        self._check_not_misnamed(names)
        return result

    def _check_not_misnamed(self, names: set[str]) -> None:
        """Raise if a key such as `state` stands in place of the column `observation/state`."""
        for name in names - self._columns.keys() - self._unchanged:
            ending = "/" + name.replace(".", "/")
            for column in self._columns.keys() - names:
                if f"/{column}".endswith(ending):
                    raise MissingColumnError(
                        f"Normalize has no statistics of {name!r}, so it would stay unscaled: "
                        f"give it as {column!r}, or leave it out"
                    )

    def _normalize_group(
        self, group: Mapping[Any, Any], prefix: str, presence: Mapping[str, Any], names: set[str]
    ) -> dict[Any, Any]:
        """A copy of `group` with its columns normalised. Adds each leaf's name to `names`.

        `presence` has the leaves under `_present`, by their paths.
        """
        result = {}
        for key, values in group.items():
            if isinstance(values, Mapping):
                result[key] = self._normalize_group(values, f"{prefix}{key}/", presence, names)
                continue
            name = self._column_at(f"{prefix}{key}")
            names.add(name)
            if factors := self._factors(name, values):
                centre, scale = factors
                if (present := presence.get(f"{PRESENT}{prefix}{key}")) is not None:
                    centre = centre * self._aligned(name, present, values)
                values = (self._framework.cast(values, centre.dtype) - centre) / scale
            result[key] = values
        return result

    def _aligned(self, name: str, present: Any, values: Any) -> Any:
        """`present` as a factor that broadcasts to `values`."""
        shape = tuple(present.shape)
        if tuple(values.shape[: len(shape)]) != shape:
            raise ArgumentError(
                f"{name!r} has the shape {tuple(values.shape)}, but its '_present' has {shape}: "
                "reshape both alike, or normalise first"
            )
        if isinstance(present, np.ndarray):
            present = self._framework.operand_for(values, present)
        return present.reshape(shape + (1,) * (len(values.shape) - len(shape)))

    def _column_at(self, path: str) -> str:
        """The name of the column whose values lie at a path of a batch."""
        is_column = path in self._columns or path in self._unchanged
        return path if is_column else path.removeprefix("next/")

    def _check_renamed(self, selection: Selection) -> None:
        """Raise if a view's column would stay unscaled, since its statistics have an older name."""
        known, schema = {*self._columns, *self._unchanged}, selection.schema
        in_batch = {name: name for name in schema if name not in known}  # By each earlier name.
        while renaming := selection.renaming:
            in_batch = {old: in_batch[x] for old, x in renaming.names.items() if x in in_batch}
            for old, new in in_batch.items():
                if old in self._columns and old not in schema:
                    raise MissingColumnError(
                        f"Normalize has statistics of {old!r}, but the view has renamed that "
                        f"column to {new!r}: take the statistics from the renamed view"
                    )
            selection = renaming.before

    def inverse(self, column: str, values: Any) -> Any:
        """Normalised values, such as a policy's actions, in the column's own units.

        The values of a column that is not normalised come back as they are.

        Args:
            column: The name under which the statistics have it.
            values: Any array whose last axes are the column's.
        """
        name = self._column_at(column)
        if name not in self._columns and name not in self._unchanged:
            known = format_names([*self._columns, *sorted(self._unchanged)])
            raise MissingColumnError(f"no statistics of {column!r}, only {known}")
        if factors := self._factors(name, values):
            centre, scale = factors
            return self._framework.cast(values, centre.dtype) * scale + centre
        return values

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write each column's `centre` and `scale` as JSON. A value becomes `(x - centre) / scale`.

        The file is `{"normalize": {column: {"centre": ..., "scale": ...}}, "unchanged": [...]}`.

        Args:
            path: The file to write, such as one beside a checkpoint.
        """
        columns = {
            name: {"centre": centre.tolist(), "scale": scale.tolist(), "integers": integers}
            for name, (centre, scale, integers) in self._columns.items()
        }
        text = json.dumps({"normalize": columns, "unchanged": sorted(self._unchanged)}, indent=1)
        with storage_errors(f"write {path}"):
            Path(path).write_text(text + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote, in either framework. The results are the same, bit for bit.

        Args:
            path: The JSON file.
        """
        data = Path(path).read_bytes()
        normalize = cls({})
        try:
            saved = json.loads(data)
            for name, record in saved["normalize"].items():
                normalize._columns[name] = _parse_scaling(name, record)
            normalize._unchanged.update(saved.get("unchanged", ()))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ArgumentError(f"{path} is not what Normalize.save writes: {error!r}") from None
        return normalize

    def _factors(self, name: str, values: Any) -> list[Any]:
        """The centre and scale, in the result's dtype and on its device. Empty if `values` stay."""
        scaling, framework = self._columns.get(name), self._framework
        if scaling is None or not scaling.applies_to(_check_dtype(name, values)):
            return []
        _check_shape(name, scaling.centre.shape, tuple(values.shape))
        if not (isinstance(values.dtype, np.dtype) or isinstance(values, framework.array_type)):
            raise ArgumentTypeError(
                f"{name!r} is no NumPy or JAX array. For tensors, use trajstore.torch.Normalize"
            )
        return [framework.operand_for(values, x) for x in (scaling.centre, scaling.scale)]


def _scaling_from(name: str, column_stats: Mapping[str, Any], method: str) -> _Scaling:
    keys = _BOUNDS.get(method, ("mean", "std"))
    if not isinstance(column_stats, Mapping) or not column_stats.keys() >= set(keys):
        raise ArgumentError(f"the statistics of {name!r} must have {format_names(keys)}")
    first, second = (np.array(column_stats[key], np.float64) for key in keys)
    with np.errstate(all="ignore"):
        if method == "standard":
            centre, scale = first, second
        else:
            centre, scale = (first + second) / 2, (second - first) / 2
        centre = np.where(np.isfinite(centre), centre, 0)
        scale = np.where(np.isfinite(scale) & (scale > 0), scale, 1)
        if method == "quantile" and column_stats.keys() >= {"min", "max"}:
            scale = _widen_noise_scale(centre, scale, column_stats)
        rounding = _rounding_error(centre, scale, column_stats)
    scale = np.where(scale > rounding, scale, np.maximum(rounding, 1))
    # Only the statistics of a view say what kind of column they are of.
    return _Scaling(centre, scale, integers="normalize" in column_stats)


def _parse_scaling(name: str, record: Mapping[str, Any]) -> _Scaling:
    centre, scale = (np.array(record[key], np.float64) for key in ("centre", "scale"))
    if not (np.isfinite(centre) & np.isfinite(scale) & (scale > 0)).all():
        raise ValueError(f"{name} needs a finite centre and a scale above 0")
    return _Scaling(centre, scale, bool(record.get("integers")))


def _rounding_error(centre: Floats, scale: Floats, column_stats: Mapping[str, Any]) -> Floats:
    """For each element, the largest scale that rounding alone can explain."""
    eps = float(column_stats.get("eps", _EPS64))
    if not eps:  # Integers are exact.
        return np.zeros_like(centre)
    if not column_stats.keys() >= {"min", "max"}:
        return 5 * max(eps, _EPS32) * abs(centre)
    # A float64 column may hold values that were computed in float32. Its extremes show that.
    least, most = (np.array(column_stats[key], np.float64) for key in ("min", "max"))
    is_float32 = (least == least.astype(np.float32)) & (most == most.astype(np.float32))
    stored_eps = np.where(is_float32, max(eps, _EPS32), eps)
    computed_eps = np.minimum(stored_eps, _EPS32)  # Half floats are computed in float32.
    # What should be 0 has the error of the terms that cancelled. Those are taken to be as large as
    # the column's other elements, up to 1, so that a whole column in small units keeps its scale.
    terms = np.maximum(abs(centre), min(1, (abs(centre) + scale).max(initial=0)))
    error: Floats = stored_eps * abs(centre) + 4 * np.maximum(computed_eps * terms, _EPS64)
    return error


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


def _check_shape(name: str, expected: tuple[int, ...], given: tuple[int, ...]) -> None:
    """The statistics may broadcast to the values, but not the other way round."""
    pairs = zip_longest(reversed(expected), reversed(given), fillvalue=1)
    if any(size not in (1, actual) for size, actual in pairs):
        raise ArgumentError(
            f"the statistics of {name!r} have the shape {expected}, which does not fit {given}"
        )


def _check_dtype(name: str, values: Any) -> str:
    """The name of the dtype of `values`, which must be an array or a tensor."""
    if not hasattr(values, "dtype"):
        raise ArgumentTypeError(
            f"{name!r} must be a tensor or an array, not a {type(values).__name__}"
        )
    return dtype_name(values)
