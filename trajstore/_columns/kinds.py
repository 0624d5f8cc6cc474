"""One class for each kind of column. A new kind is a subclass of `Kind`, and a line in `KINDS`."""

import json
import math
import pickle
import pickletools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from trajstore._arrays import Array
from trajstore._columns import images, numeric, stills
from trajstore._columns.cells import JsonTypeError, as_cells, map_cells, to_json
from trajstore._columns.codec_table import codec_of
from trajstore._columns.codecs import Codec, Config, ImageCodec
from trajstore._columns.malformed import MalformedError, malformed_on
from trajstore._columns.numeric import Numbers, as_numbers
from trajstore._columns.schema import TIME_DTYPES, Column, element_dtype
from trajstore._display import keyword, python_or_shell
from trajstore.errors import Error, NotAllowedError, SchemaError, UnsupportedError


class DamagedValueError(Exception):
    """A stored value cannot be decoded. The message is worded to follow the column's name."""


@contextmanager
def about_column(name: str) -> Iterator[None]:
    """Turn a kind's ValueError about users' values into a `SchemaError` that names the column."""
    try:
        yield
    except Error:
        raise
    except UnicodeError as error:
        raise SchemaError(f"column {name!r} has text that is not valid Unicode: {error}") from None
    except ValueError as error:
        raise SchemaError(f"column {name!r} {error}") from None


class Kind(ABC):
    """How a column's values are checked, converted and described.

    The stored form is one NumPy array, so that all columns slice, join and gather alike. `axes`
    counts the leading axes that are not part of a value: 1 for an episode's steps, 0 for a final
    value, 2 for a block of steps from many environments.

    A ValueError is worded to follow the column's name, which `about_column` adds.
    """

    layout: ClassVar[Literal["tensor", "image", "table"]]
    """The type of array that holds the column in a segment."""
    has_files = False
    """Whether the column is stored as encoded frames, which `View.encoded` gives as files."""
    is_chunked = False
    """Whether the column's rows lie in chunks that the compiled gather may be able to read."""
    holds_arrays = False
    """Whether users get a list with an array for each step."""
    runs_code = False
    """Whether loading a value can run code, so that its store must be trusted."""
    is_text = False
    """Whether each value is a str."""
    takes_gaps = False
    """Whether a value may be missing: None, or pandas' NA."""
    fits_arrow = True
    """Whether an Arrow table can hold the values."""
    cell_type = pa.large_binary()
    """The Arrow type of the cells in a table array."""
    blank: str | bytes = b""
    """The cell that a read gives for an absent value, where it gives no numbers."""

    def __init__(self, column: Column) -> None:
        self.column = column

    # Taking users' values.

    @classmethod
    @abstractmethod
    def infer(cls, value: Any, axes: int) -> Column:
        """The column of this kind for `value`."""

    @abstractmethod
    def store(self, value: Any, axes: int) -> Array:
        """The stored form of `value`, which may share its memory."""

    def check_usable(self, name: str, *, trusted: bool) -> None:  # noqa: B027
        """Raise if the values may not be converted to or from the stored form."""

    def check_codec(self, codec: Codec) -> None:
        """Raise a ValueError unless `codec` can hold the column."""
        raise ValueError(f"holds {self.column}, which takes no codec")

    def copy_pixels(self, stored: Array) -> Array:
        """`stored`, changed so that a shallow `copy()` of it shares no memory with the user."""
        return stored

    def encode_frames(self, stored: Array, config: Config | None) -> Array:
        """`stored` with any frames encoded as `config` says, so that its size can be measured."""
        return stored

    def with_originals(self, stored: Array, originals: Array) -> Array:
        """`stored`, with the encoded row from `originals` wherever that has the same value."""
        return stored

    # Giving values back.

    @abstractmethod
    def load(self, stored: Array) -> Any:
        """Rows that were read, as a user gets them: an array for numbers, or else nested lists."""

    def check_stored(self, stored: Array) -> None:  # noqa: B027
        """Raise unless the stored form, which may come from an import, is safe to decode."""

    def check_decodes(self, stored: Array) -> None:  # noqa: B027
        """Raise a `MalformedError` unless rows `[N]` of the stored form load. None of them runs."""

    def load_stored(self, stored: Array) -> Any:
        """Like `load`, for the stored form. The two differ for images, which a read decodes."""
        return self.load(stored)

    @abstractmethod
    def to_numpy(self, stored: Array) -> Array:
        """Rows that were read, in a dtype that other libraries know."""

    def to_pandas(self, stored: Array) -> Array:
        """The values for a DataFrame: `[N]`, or `[N, width]` if the column is spread."""
        return self.to_numpy(stored)

    @abstractmethod
    def to_arrow(self, stored: Array) -> list[Any]:
        """An Arrow array for each of the `labels`."""

    # Describing.

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return self.to_numpy(np.empty(0, self.column._array_dtype)).dtype

    @property
    def is_image(self) -> bool:
        """Whether the values are pictures, which tables and statistics skip unless named."""
        return self.has_files

    @property
    def is_real(self) -> bool:
        """Whether the values are real numbers of one shape, which can be summed and plotted."""
        return False

    @property
    def is_spread(self) -> bool:
        """Whether a table has a column for each element of a value."""
        return False

    @property
    def width(self) -> int:
        """The number of `labels`."""
        return 1

    def labels(self, name: str) -> list[str]:
        """The names of the column's columns in a table: `reward`, or `action[0]`, `action[1]`."""
        return [name]


_CHANGE_OF_KIND = (
    "and a store cannot change between tensors and images: make another with "
    "map(fn, dest, encodings=...)"
)


class ArrayKind(Kind):
    """A kind whose values are read as numbers of one shape."""

    def _cast_checked(self, numbers: Numbers, axes: int) -> Array:
        """`numbers` in the column's dtype. Raises unless they have its shape."""
        column, shape = self.column, numbers.array.shape
        if len(shape) < axes:
            raise ValueError(f"needs one value for each step, but has the shape {shape}")
        if shape[axes:] != column.shape:
            raise ValueError(f"has the shape {column.shape} at each step, not {shape[axes:]}")
        return numeric.cast(numbers, column.dtype or "")

    def load(self, stored: Array) -> Any:
        return numeric.to_user(stored, self.column.dtype)

    def to_numpy(self, stored: Array) -> Array:
        return numeric.to_numpy(stored, self.column.dtype)

    def to_pandas(self, stored: Array) -> Array:
        return np.fromiter(self.to_numpy(stored), object, len(stored))

    def to_arrow(self, stored: Array) -> list[Any]:
        return [nested_lists(self.to_numpy(stored))]

    @property
    def is_real(self) -> bool:
        return self.numpy_dtype.kind in "biuf"


def nested_lists(numbers: Array) -> Any:
    """An array `[N, ...]` as N of Arrow's fixed-size lists. Arrow has no complex numbers."""
    flat = np.ascontiguousarray(numbers).reshape(-1)
    if flat.dtype.kind == "c":
        array = pa.StructArray.from_arrays([flat.real.copy(), flat.imag.copy()], ["real", "imag"])
    else:
        array = pa.array(flat)
    for size in reversed(numbers.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


MAX_SPREAD = 128
"""A tensor of up to this many elements is spread in a table: it gets a column for each."""
MAX_MATRIX = 1024
"""A tensor of several axes and more elements than this is taken for an image."""

_NOT_NUMBERS = (
    "was given something other than numbers of one shape. Lengths that vary are declared with "
    "encodings={name: 'list'}"
)


class Tensor(ArrayKind):
    """Numbers of one shape at each step. The stored form is an array of them."""

    layout = "tensor"
    is_chunked = True

    @classmethod
    def infer(cls, value: Any, axes: int) -> Column:
        numbers = as_numbers(value)
        if numbers is None:
            raise ValueError(_NOT_NUMBERS)
        return Column._validated("tensor", numbers.dtype, numbers.array.shape[axes:], False)

    def store(self, value: Any, axes: int) -> Array:
        numbers = as_numbers(value)
        if numbers is None:
            raise ValueError(f"holds {self.column} at each step, but {_NOT_NUMBERS}")
        return self._cast_checked(numbers, axes)

    def check_codec(self, codec: Codec) -> None:
        if isinstance(codec, ImageCodec):
            raise ValueError(f"holds {self.column}, {_CHANGE_OF_KIND}")
        codec.check_column(self.column)

    def to_pandas(self, stored: Array) -> Array:
        if not self.is_spread:
            return super().to_pandas(stored)
        return self.to_numpy(stored).reshape(len(stored), self.width)

    def to_arrow(self, stored: Array) -> list[Any]:
        if not self.is_spread:
            return super().to_arrow(stored)
        return [nested_lists(element) for element in self.to_pandas(stored).T]

    @property
    def is_image(self) -> bool:
        shape = self.column.shape
        if len(shape) < 2 or 0 in shape:
            return False
        return self.column.dtype == "uint8" or math.prod(shape) > MAX_MATRIX

    @property
    def is_spread(self) -> bool:
        return math.prod(self.column.shape) <= MAX_SPREAD and not self.is_image

    @property
    def width(self) -> int:
        return math.prod(self.column.shape) if self.is_spread else 1

    def labels(self, name: str) -> list[str]:
        if not self.is_spread or not self.column.shape:
            return [name]
        positions = (",".join(map(str, index)) for index in np.ndindex(self.column.shape))
        return [f"{name}[{position}]" for position in positions]


_IMAGE_VALUES = "so it takes arrays of one shape, or files as bytes"


class Image(ArrayKind):
    """Frames that are kept as files or video. The stored form is the cells of `images`."""

    layout = "image"
    has_files = True

    @classmethod
    def infer(cls, value: Any, axes: int) -> Column:
        if numbers := as_numbers(value):
            return Column._validated("image", numbers.dtype, numbers.array.shape[axes:], False)
        first = next(as_cells(value, axes).flat, None)
        if not isinstance(first, bytes):
            raise ValueError(f"is declared an image, {_IMAGE_VALUES}")
        return stills.column_of(first)

    def store(self, value: Any, axes: int) -> Array:
        if numbers := as_numbers(value):
            return images.pixel_cells(self.column, self._cast_checked(numbers, axes))
        return map_cells(self._check_file, as_cells(value, axes))

    def _check_file(self, cell: Any) -> bytes:
        if not isinstance(cell, bytes):
            raise ValueError(f"holds {self.column}s, {_IMAGE_VALUES}")
        stills.check_file(self.column, cell)
        return bytes(cell)

    def check_codec(self, codec: Codec) -> None:
        if not isinstance(codec, ImageCodec):
            raise ValueError(f"holds {self.column}, {_CHANGE_OF_KIND}")
        codec.check_column(self.column)

    def copy_pixels(self, stored: Array) -> Array:
        return images.copy_pixels(stored)

    def encode_frames(self, stored: Array, config: Config | None) -> Array:
        try:
            return images.encode(self.column, codec_of(config), stored)
        except MalformedError as error:
            raise SchemaError(f"a column of {self.column}s cannot be encoded: {error}") from error

    def with_originals(self, stored: Array, originals: Array) -> Array:
        return images.with_originals(self.column, stored, originals)

    def check_stored(self, stored: Array) -> None:
        for cell in stored.flat:
            if type(cell) is bytes:
                stills.check_file(self.column, cell)

    def check_decodes(self, stored: Array) -> None:
        images.check_decodes(self.column, stored)

    def load_stored(self, stored: Array) -> Any:
        try:
            return images.decode_all(self.column, stored)
        except MalformedError as error:
            raise DamagedValueError(f"has a damaged frame: {error}") from error


_CELLS_AT_ONCE = 256  # Decoded values can take many times the memory of their cells.


class CellKind(Kind):
    """A kind whose stored form is an object array of str or bytes cells, one for each value."""

    layout = "table"
    name: str

    def encode(self, value: Any) -> str | bytes:
        raise NotImplementedError

    def decode(self, cells: Array) -> Array:
        """The values of `cells`. Raises a `MalformedError` if one holds none."""
        return cells

    def check_decodes(self, stored: Array) -> None:
        for first in range(0, len(stored), _CELLS_AT_ONCE):
            self.decode(stored[first : first + _CELLS_AT_ONCE])

    @classmethod
    def infer(cls, value: Any, axes: int) -> Column:
        return Column(cls.name)

    def store(self, value: Any, axes: int) -> Array:
        return map_cells(self.encode, as_cells(value, axes))

    def load(self, stored: Array) -> Any:
        return self.to_numpy(stored).tolist()

    def to_numpy(self, stored: Array) -> Array:
        try:
            return self.decode(stored)
        except MalformedError as error:
            raise DamagedValueError(f"holds a malformed value: {error}") from error

    def to_arrow(self, stored: Array) -> list[Any]:
        return [pa.array(stored.tolist(), self.cell_type)]


class Text(CellKind):
    name = "text"
    cell_type = pa.large_string()
    is_text = True
    blank = ""

    def encode(self, value: Any) -> str:
        if not isinstance(value, str):
            raise ValueError(f"holds text, but was given a value of type {type(value).__name__}")
        value.encode()  # Arrow cannot hold a lone surrogate.
        return str.__str__(value)


class Bytes(CellKind):
    name = "bytes"

    def encode(self, value: Any) -> bytes:
        if not isinstance(value, bytes):
            raise ValueError(f"holds bytes, but was given a value of type {type(value).__name__}")
        return bytes(value)


class Json(CellKind):
    name = "json"
    blank = "null"
    takes_gaps = True
    cell_type = pa.large_string()

    def encode(self, value: Any) -> str:
        try:
            return to_json(value)
        except JsonTypeError as error:
            raise ValueError(f"{error}. A column of any objects needs trusted=True") from None

    def decode(self, cells: Array) -> Array:
        with malformed_on(ValueError, RecursionError):
            return map_cells(json.loads, cells)


class List(CellKind):
    """Arrays whose first axis varies in length. A cell is an array's bytes."""

    holds_arrays = True

    @classmethod
    def infer(cls, value: Any, axes: int) -> Column:
        column = cls.column_of(as_cells(value, axes).ravel())
        if column is None:
            raise ValueError("is declared a list, but its values are not lists of numbers")
        return column

    @staticmethod
    def column_of(cells: Array) -> Column | None:
        """The column for `cells`, if they are numbers that differ only in their first axis."""
        lists = []
        for cell in cells:
            numbers = numeric.as_numbers(cell)
            if numbers is None or not numbers.array.ndim or numbers.dtype in TIME_DTYPES:
                return None
            lists.append(numbers)
        typed = [numbers for numbers in lists if len(numbers.array)]  # `[]` has no dtype.
        typed = typed or lists[:1]
        shapes = {numbers.array.shape[1:] for numbers in typed}
        if len(shapes) != 1 or 0 in next(iter(shapes)):
            return None
        return Column._validated("list", numeric.common_dtype(typed), shapes.pop(), False)

    def encode(self, value: Any) -> bytes:
        column, numbers = self.column, numeric.as_numbers(value)
        shape = numbers.array.shape if numbers else ()
        if not numbers or not shape or (shape[0] and shape[1:] != column.shape):
            given = f"the shape {shape}" if numbers else f"a value of type {type(value).__name__}"
            raise ValueError(f"holds lists of {column}, but was given {given}")
        return numeric.cast(numbers, column.dtype or "").tobytes()

    def decode(self, cells: Array) -> Array:
        return map_cells(lambda cell: numeric.to_user(self._items(cell), self.column.dtype), cells)

    def to_arrow(self, stored: Array) -> list[Any]:
        bounds = np.cumsum([0, *map(len, stored)])
        if not self._item_bytes or (bounds % self._item_bytes).any():
            raise DamagedValueError("holds a list that does not consist of whole items")
        items, offsets = self._items(b"".join(stored)), bounds // self._item_bytes
        nested = nested_lists(numeric.to_numpy(items, self.column.dtype))
        return [pa.LargeListArray.from_arrays(offsets, nested)]

    @cached_property
    def _item_bytes(self) -> int:
        return element_dtype(self.column.dtype).itemsize * math.prod(self.column.shape)

    def _items(self, data: bytes) -> Array:
        if not self._item_bytes or len(data) % self._item_bytes:
            raise MalformedError("a list does not consist of whole items")
        items = np.frombuffer(bytearray(data), element_dtype(self.column.dtype))
        return items.reshape(-1, *self.column.shape)


class Object(CellKind):
    """Any Python objects, pickled."""

    name = "object"
    blank = pickle.dumps(None)
    takes_gaps = True
    runs_code = True
    fits_arrow = False

    def encode(self, value: Any) -> bytes:
        try:
            return pickle.dumps(value, protocol=5)
        except Exception as error:
            raise ValueError(f"has a value that cannot be pickled: {error}") from error

    def decode(self, cells: Array) -> Array:
        try:
            return map_cells(pickle.loads, cells)
        except Exception:
            self.check_decodes(cells)
            raise  # The pickles are whole, so the error comes from the objects' own code.

    def check_decodes(self, stored: Array) -> None:
        """Goes through each pickle's instructions, without running them."""
        with malformed_on(ValueError):
            for cell in stored.flat:
                for _ in pickletools.genops(cell):
                    pass

    def check_usable(self, name: str, *, trusted: bool) -> None:
        if not trusted:
            raise NotAllowedError(
                f"column {name!r} holds pickled objects, which can run code. Open the store with "
                f"{keyword('trusted', True)} if you trust its author, or {_how_to_leave_out(name)}"
            )


class Unknown(CellKind):
    """A kind of a later release. Its cells can be moved, but not understood."""

    def check_usable(self, name: str, *, trusted: bool) -> None:
        raise UnsupportedError(
            f"column {name!r} is of the unknown kind {self.column.kind!r}: upgrade trajstore, or "
            f"{_how_to_leave_out(name)}"
        )


def _how_to_leave_out(name: str) -> str:
    return "leave it out with " + python_or_shell(f"drop({name!r})", "--columns")


KINDS: dict[str, type[Kind]] = {
    "tensor": Tensor,
    "image": Image,
    "list": List,
    "text": Text,
    "bytes": Bytes,
    "json": Json,
    "object": Object,
}


def kind_of(column: Column) -> Kind:
    return KINDS.get(column.kind, Unknown)(column)
