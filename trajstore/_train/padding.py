"""For `Mixture(pad=True)`: gives the members' parts of a batch the same keys, widths and dtypes.

What the members share is decided once, from a part of each, so it does not depend on which of them
have rows in a batch. A leaf that cannot be made alike is left as it is, for the mixture to refuse.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trajstore._columns.schema import PRESENT, ancestors, flatten
from trajstore._train.batch import Leaves, leading_axes
from trajstore._train.framework import Framework, dtype_name
from trajstore.errors import SchemaError

_MASKS, _ATTRS = "_masks/", "_attrs/"


class PartSize(NamedTuple):
    """The size of a member's part, before its transform."""

    slices: int
    steps: tuple[int, ...]
    """The axes that lead a column: `(slices, length)`, or `(total steps,)` if packed."""
    offset_counts: frozenset[int]
    """The lengths of the columns that have offsets."""

    @classmethod
    def of(cls, part: dict[str, Any]) -> "PartSize":
        steps = tuple(part["_mask"].shape) if "_mask" in part else (int(part["_offsets"][-1]),)
        counts = frozenset(mask.shape[1] for mask in flatten(part.get("_masks", {})).values())
        return cls(len(part["_episode"]), steps, counts)


class _LeafForm(NamedTuple):
    """The type of a leaf, whatever the size of its part."""

    axis_sizes: tuple[int, ...] | None
    """The sizes of the axes between the slices' and the cell's. None if they are the steps'."""
    cell: tuple[int, ...]
    """The shape of one value."""
    dtype: str | None
    """None for a list."""
    blank: Any = None
    """What a list holds for an absent value."""

    def leading(self, size: PartSize) -> tuple[int, ...]:
        return size.steps if self.axis_sizes is None else (size.slices, *self.axis_sizes)


class Padding:
    """The leaves that every part must have, given a transformed part of each member."""

    def __init__(
        self, parts: Mapping[int, Leaves], part_sizes: Mapping[int, PartSize], framework: Framework
    ) -> None:
        self._framework = framework
        self._forms: dict[str, _LeafForm] = {}
        paths = dict.fromkeys(chain(*parts.values()))
        _check_paths(list(parts.values()), paths)
        for path in paths:
            if path.startswith("_") and not path.startswith((_MASKS, _ATTRS)):
                continue
            forms = [_form_of(path, x[path], part_sizes[i]) for i, x in parts.items() if path in x]
            if len({x.axis_sizes for x in forms if x}) > 1 and not path.startswith(_MASKS):
                # In a leaf with one vector for each slice, a width may equal a number of steps.
                leaves = [part[path] for part in parts.values() if path in part]
                if all(getattr(leaf, "ndim", 0) == 2 for leaf in leaves):
                    forms = [_LeafForm((), tuple(x.shape[1:]), dtype_name(x)) for x in leaves]
            if (form := _common_form(forms)) is None:
                continue
            self._forms[path] = form
            if not path.startswith(_MASKS):
                # A vector is marked element by element, also where the widths happen to be equal.
                cell = form.cell if len(form.cell) == 1 else ()
                self._forms[PRESENT + path] = form._replace(cell=cell, dtype="bool")

    def __call__(self, part: Leaves, size: PartSize) -> Leaves:
        """`part`, with zeros for what it lacks, and with `_present` to mark them."""
        padded = dict(part)
        for path, form in self._forms.items():
            shape = form.leading(size) + form.cell
            if path.startswith(PRESENT):
                padded[path] = self._presence(part, path.removeprefix(PRESENT), shape)
            elif path in part:
                padded[path] = self._widened(part[path], form, shape)
            elif path.startswith(_MASKS) and path.removeprefix(_MASKS) in part and "_mask" in part:
                padded[path] = part["_mask"]  # Here the column has no offsets.
            elif form.dtype is None:
                padded[path] = _blanks(form.blank, shape)
            else:
                padded[path] = self._zeros(shape, form.dtype)
        return padded

    def _widened(self, leaf: Any, form: _LeafForm, shape: tuple[int, ...]) -> Any:
        if form.dtype is None or not isinstance(leaf, self._framework.array_type):
            return leaf
        own_shape, dtype = tuple(leaf.shape), dtype_name(leaf)
        fits = own_shape[:-1] == shape[:-1] and own_shape[-1:] <= shape[-1:]
        is_lossless = _common_dtype({dtype, form.dtype}) == form.dtype
        if (own_shape, dtype) == (shape, form.dtype) or not (fits and is_lossless):
            return leaf
        widened = self._zeros(shape, form.dtype)
        widened[..., : own_shape[-1]] = leaf
        return widened

    def _presence(self, part: Leaves, path: str, shape: tuple[int, ...]) -> Any:
        present = np.zeros(shape, bool)
        if path in part:
            own = np.asarray(part.get(PRESENT + path, True))
            width = leading_axes(part[path])[len(shape) - 1 :][:1] or shape[-1:]
            present[..., : width[0]] = own.reshape(own.shape + (1,) * (len(shape) - own.ndim))
        return self._framework.from_numpy(present)

    def _zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == "bfloat16":
            return self._framework.as_bfloat16(self._zeros(shape, "uint16"))
        return self._framework.from_numpy(np.zeros(shape, dtype))


def _check_paths(parts: Sequence[Leaves], paths: Mapping[str, None]) -> None:
    for path in paths:
        if clashes := [group for group in ancestors(path) if group in paths]:
            raise SchemaError(
                f"{clashes[0]!r} is a column in one member of the Mixture, but holds {path!r} in "
                "another: rename one of them"
            )
    for part in parts:
        for path in part:
            if path.startswith(PRESENT) and (name := path.removeprefix(PRESENT)) not in part:
                raise SchemaError(
                    f"the transform of a Mixture's member removed {name!r}, but kept {path!r}: "
                    "rename or drop both alike"
                )


def _form_of(path: str, leaf: Any, size: PartSize) -> _LeafForm | None:
    """None for a leaf that has no row for each slice or step."""
    shape, is_attribute = leading_axes(leaf), path.startswith(_ATTRS)
    if shape[: len(size.steps)] == size.steps and not is_attribute:
        axis_sizes, axes = None, len(size.steps)
    elif shape[:1] == (size.slices,):
        axes = 2 if size.offset_counts.intersection(shape[1:2]) and not is_attribute else 1
        axis_sizes = shape[1:axes]
    else:
        return None
    if not isinstance(leaf, list):
        return _LeafForm(axis_sizes, shape[axes:], dtype_name(leaf))
    value = leaf[0] if axes == 1 else leaf[0][0]
    has_empty_form = isinstance(value, str | bytes | list) or bool(leading_axes(value))
    return _LeafForm(axis_sizes, (), None, value[:0] if has_empty_form else None)


def _common_form(found: Sequence[_LeafForm | None]) -> _LeafForm | None:
    """The form that holds all of these without loss. Only vectors may differ in shape."""
    forms = [form for form in found if form]
    if len(forms) < len(found) or len({form.axis_sizes for form in forms}) > 1:
        return None
    cells, dtypes = {form.cell for form in forms}, {form.dtype for form in forms}
    if dtypes == {None}:
        return forms[0]
    if None in dtypes or (len(cells) > 1 and any(len(cell) != 1 for cell in cells)):
        return None
    dtype = _common_dtype(set(map(str, dtypes)))
    return None if dtype is None else forms[0]._replace(cell=max(cells), dtype=dtype)


def _common_dtype(dtypes: set[str]) -> str | None:
    """The narrowest dtype for floats of several sizes, or for integers. They do not mix."""
    if len(dtypes) == 1:
        return min(dtypes)
    numpy_dtypes = [np.dtype("float32" if name == "bfloat16" else name) for name in dtypes]
    kinds = {dtype.kind for dtype in numpy_dtypes}
    if kinds != {"f"} and not kinds <= {"i", "u"}:
        return None
    common = np.result_type(*numpy_dtypes)
    return common.name if common.kind in kinds else None  # No integer holds uint64 and int64.


def _blanks(blank: Any, shape: tuple[int, ...]) -> Any:
    return [_blanks(blank, shape[1:]) for _ in range(shape[0])] if shape else copy(blank)
