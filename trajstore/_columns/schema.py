"""What a column is, and how columns are named."""

import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Self

import numpy as np

from trajstore._columns.cells import column_names
from trajstore._display import format_names
from trajstore.errors import ArgumentTypeError, MissingColumnError, SchemaError

MAX_COLUMNS = 10_000
MAX_DEPTH = 32
MAX_NAME_LENGTH = 1024
MAX_AXES = 16
MAX_ROW_BYTES = 1 << 30

DTYPES = frozenset(
    {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)
TIME_UNITS = ("s", "ms", "us", "ns")
TIME_DTYPES = frozenset(
    f"{family}[{unit}]" for family in ("datetime64", "timedelta64") for unit in TIME_UNITS
)
CLOCKS = TIME_DTYPES | {"int64", "float64"}
"""The dtypes that a signal's times may have. int64 is nanoseconds, and float64 seconds."""

PRESENT = "_present/"
"""Before an optional column's name, this names the bool column that says where it is present."""
SPARSE = np.dtype(
    [
        # The step owns `samples.values[first:end]`, which take about `size` bytes.
        ("samples", object),
        ("first", np.int32),
        ("end", np.int32),
        ("size", np.int64),
        # If it is `present`, it reads `read_from.values[read]`, whose time has these bits.
        ("present", bool),
        ("read", np.int32),
        ("read_from", object),
        ("read_time", np.int64),
    ],
    align=True,
)
"""One step of an optional column or a signal in the stored form, which `sparse.py` explains."""

# A batch has a few leaves for each column. These bounds only stop `flatten` from running on.
_MAX_LEAVES = 5 * MAX_COLUMNS
_MAX_KEYS = MAX_DEPTH * MAX_COLUMNS
_TOO_MANY = f"a store has 1 to {MAX_COLUMNS:,} columns, and this has many more"
_GROUP = object()
_CELLS = np.dtype(object, metadata={"cells": True})
"""The dtype of an output array that asks for an image column's cells, and not for its files."""


@dataclass(frozen=True)
class Column:
    """What one step of a column holds. `Store.schema` maps each name to one.

    A tensor may be given as NumPy, torch (on any device), pandas, polars, Arrow or lists. Its dtype
    is bool, any integer, float16 to float64, bfloat16, complex64, complex128 or a time. bfloat16 is
    read as a torch tensor, since NumPy lacks it.

    Times are `datetime64` or `timedelta64` in s, ms, us or ns, without a time zone. Python's and
    pandas' time objects are converted. Times have no statistics. In a training batch, a time is an
    int64 count of the column's unit, from 1970, and NaT is the lowest int64.

    If the first episode has integers with missing values, the column becomes floats with NaN. A
    column of integers, bools or text refuses missing values, unless it is optional. A Series of
    equally long vectors makes a tensor, and a NumPy object array of vectors makes a list. In a JSON
    value, tuples and arrays become lists. With `trusted=True`, values that JSON would alter make an
    "object" column, and so do time objects.

    A name has up to 1,024 characters and 32 levels. A tensor has up to 16 axes, and a JSON value up
    to 100 levels. Episode ids and step numbers go up to 2**48.
    """

    kind: str
    """One of "tensor", "image", "list", "text", "bytes", "json" and "object"."""
    dtype: str | None = None
    """The element type of a tensor, an image or a list."""
    shape: tuple[int, ...] = ()
    """The shape of a tensor or an image, or of one item of a list."""
    final: bool = False
    """Whether each episode also has the value that follows its last step."""
    bgr: bool = False
    """Whether an image's files have their channels reversed, as OpenCV's do. Reads undo that."""
    optional: bool = False
    """Whether a step may lack a value. This is true of every signal."""
    clock: str | None = None
    """For a signal, the dtype of its samples' times, which is that of the column `time`."""
    max_age: float | None = None
    """For a signal, the seconds for which a step may read a sample. None is for good."""

    def __str__(self) -> str:
        sizes = [str(size) for size in self.shape]
        if self.kind == "list":
            sizes.insert(0, "*")
        text = self.dtype or self.kind
        if sizes:
            text += f"[{', '.join(sizes)}]"
        if self.kind == "image":
            text += " image"
        if self.clock:
            return f"{text} signal"
        return f"optional {text}" if self.optional else text

    @cached_property
    def _required(self) -> "Column":
        """The column with a value at every step. It describes an optional column's samples."""
        return replace(self, optional=False, clock=None, max_age=None) if self.optional else self

    @property
    def _presence(self) -> "Column":
        """The column to ask a read for under the name with `PRESENT`."""
        return Column("tensor", "bool", final=self.final)

    @cached_property
    def _is_array(self) -> bool:
        """Whether the column is read as numbers, and not as an object array of str or bytes."""
        return self.kind in ("tensor", "image")

    @property
    def _as_files(self) -> "Column":
        """The column to ask a read for, to get an image column's frames as files."""
        is_image = self.kind == "image"
        return replace(self, kind="bytes", dtype=None, shape=(), bgr=False) if is_image else self

    @property
    def _as_stored(self) -> "Column":
        """The column to ask a read for, to get the stored form: a video's frames stay packets."""
        if self.optional:
            return Column("sparse", final=self.final)
        return Column("cells", final=self.final) if self.kind == "image" else self

    @cached_property
    def _array_dtype(self) -> np.dtype[Any]:
        if self._is_array:
            return element_dtype(self.dtype)
        return {"cells": _CELLS, "sparse": SPARSE}.get(self.kind, np.dtype(object))

    @cached_property
    def _array_shape(self) -> tuple[int, ...]:
        return self.shape if self._is_array else ()

    @cached_property
    def _row_bytes(self) -> int:
        return self._array_dtype.itemsize * math.prod(self._array_shape)

    @classmethod
    def _validated(
        cls, kind: str, dtype: str | None, shape: Iterable[int], final: bool, bgr: bool = False
    ) -> Self:
        """A new column. Raises a ValueError unless a store can hold its dtype and shape."""
        column = cls(kind, dtype, tuple(shape), final, bgr)
        dtypes = DTYPES | TIME_DTYPES if kind == "tensor" else DTYPES
        if kind in ("tensor", "image", "list") and dtype not in dtypes:
            raise ValueError(f"has the dtype {dtype}, which cannot be stored")
        if len(column.shape) > MAX_AXES or not all(type(n) is int and n >= 0 for n in column.shape):
            raise ValueError(f"has the shape {column.shape}; the limit is {MAX_AXES} axes")
        if column._row_bytes > MAX_ROW_BYTES:
            raise ValueError(f"has {column._row_bytes:,} bytes a step; the limit is 1 GiB")
        return column


Schema = Mapping[str, Column]


def presence_columns(schema: Schema) -> dict[str, Column]:
    """For each optional column, the bool column that a gather gives under `PRESENT`."""
    return {PRESENT + name: x._presence for name, x in schema.items() if x.optional}


def wants_cells(out: np.ndarray[Any, Any]) -> bool:
    """Whether the object array `out` was allocated for `_as_stored`, and not for `_as_files`."""
    return out.dtype.metadata is not None


def element_dtype(name: str | None) -> np.dtype[Any]:
    """The dtype in which values are stored: uint16 for bfloat16, and int64 for times."""
    if name in TIME_DTYPES:
        return np.dtype("int64")
    return np.dtype("uint16" if name == "bfloat16" else name)


def as_mapping(value: Any) -> Any:
    """A DataFrame or an Arrow table as a dict of its columns. Any other value as it is."""
    names = None if type(value) is dict else column_names(value)
    if names is None:
        return value
    if len(names) > MAX_COLUMNS:
        raise SchemaError(f"a store has 1 to {MAX_COLUMNS:,} columns, not {len(names):,}")
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise SchemaError(f"column {repeated[0]!r} is given twice")
    return {name: value[name] for name in names}


def flatten(tree: Any, whole: Container[str] = ()) -> dict[str, Any]:
    """The leaves of nested mappings by path. A path in `whole` is a leaf even if a mapping."""
    tree = as_mapping(tree)
    if not isinstance(tree, Mapping):
        raise ArgumentTypeError(f"expected a mapping of columns, not {type(tree).__name__}")
    leaves: dict[str, Any] = {}
    for count, (path, value) in enumerate(_walk(tree, whole, "")):
        if count > _MAX_KEYS or len(leaves) > _MAX_LEAVES:
            raise SchemaError(_TOO_MANY)
        if value is not _GROUP:
            if path in leaves:
                raise SchemaError(f"column {path!r} is given twice")
            leaves[path] = value
    return leaves


def _walk(
    group: Mapping[Any, Any], whole: Container[str], prefix: str
) -> Iterator[tuple[str, Any]]:
    """Every path below `group`, with its value or `_GROUP`."""
    for key, value in _items(group, prefix):
        if not isinstance(key, str):
            raise SchemaError(f"the key {key!r} under {prefix or '/'!r} is not a str")
        path = prefix + key
        if getattr(value, "_is_non_tensor", False):  # How a TensorDict holds text and objects.
            value = value.tolist()
        if isinstance(value, Mapping) and path not in whole:
            yield path, _GROUP
            yield from _walk(value, whole, f"{path}/")
        else:
            yield path, value


def _items(group: Mapping[Any, Any], prefix: str) -> list[tuple[Any, Any]]:
    if prefix.count("/") >= MAX_DEPTH:
        raise SchemaError(f"column {prefix[:80]!r} is nested more than {MAX_DEPTH} deep")
    # A lazy stack of TensorDicts hides the keys that only some have, and fails on unlike shapes.
    if getattr(group, "_has_exclusive_keys", False):
        raise SchemaError(f"the stacked TensorDicts at {prefix or '/'!r} do not have the same keys")
    try:
        items = getattr(group, "_items_to_store", group.items)()  # Lets an episode stay encoded.
        listed = list(islice(items, _MAX_LEAVES + 1))
    except RuntimeError as error:
        raise SchemaError(f"the values under {prefix or '/'!r} do not stack: {error}") from error
    if len(listed) > _MAX_LEAVES:
        raise SchemaError(_TOO_MANY)
    return listed


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        if "/" not in name:
            tree[name] = leaf
            continue
        *groups, key = name.split("/")
        branch = tree
        for group in groups:
            branch = branch.setdefault(group, {})
        branch[key] = leaf
    return tree


def ancestors(name: str) -> list[str]:
    """The paths that hold a column: "a" and "a/b" for "a/b/c"."""
    return [name[:end] for end, character in enumerate(name) if character == "/"]


def check_names(names: Collection[str]) -> None:
    """Raise a `SchemaError` unless `names` can be the columns of one store."""
    if not 0 < len(names) <= MAX_COLUMNS:
        raise SchemaError(f"a store has 1 to {MAX_COLUMNS:,} columns, not {len(names):,}")
    for name in names:
        keys = name.split("/")
        if len(name) > MAX_NAME_LENGTH or len(keys) > MAX_DEPTH:
            raise SchemaError(
                f"column {name[:80]!r} is past the limit of {MAX_NAME_LENGTH} characters "
                f"or {MAX_DEPTH} levels"
            )
        if not all(keys) or name.encode(errors="replace").decode() != name:
            raise SchemaError(f"column {name!r} has a key that is empty or not valid Unicode")
        if any(key.startswith("_") for key in keys):
            raise SchemaError(f"column {name!r} has a reserved name: no key may start with '_'")
        for group in ancestors(name):
            if group in names:
                raise SchemaError(f"{group!r} cannot both be a column and hold column {name!r}")


def is_under(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}/")


def expand(paths: str | Iterable[str], names: Collection[str]) -> list[str]:
    """The `names` that are in `paths` or under one of them, in the order of `paths`."""
    selected: dict[str, None] = {}
    for path in [paths] if isinstance(paths, str) else paths:
        if not isinstance(path, str):
            raise ArgumentTypeError(f"a column is named by a str such as 'a/b', not {path!r}")
        found = [path] if path in names else [name for name in names if is_under(name, path)]
        if not found:
            raise MissingColumnError(f"no column {path!r}; the columns are {format_names(names)}")
        selected |= dict.fromkeys(found)
    return list(selected)
