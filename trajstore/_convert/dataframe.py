"""A DataFrame as an Arrow table."""

from typing import Any

import numpy as np
import pyarrow as pa


def table(frame: Any) -> Any:
    """Its index counts as columns where it has names."""
    deep = [label for label, cells in frame.items() if len(cells) and _is_deep(cells.iloc[0])]
    shallow = frame.copy(deep=False)
    for label in deep:
        shallow[label] = 0
    found = pa.Table.from_pandas(shallow)
    for label in deep:
        position = found.column_names.index(str(label))
        found = found.set_column(position, str(label), _lists(frame[label]))
    return found


def _is_deep(cell: Any) -> bool:
    """Whether it is an array of several axes, such as an image, which Arrow does not convert."""
    is_array = hasattr(cell, "__array__") or hasattr(cell, "__array_interface__")
    return is_array and np.ndim(cell) > 1


def _lists(cells: Any) -> Any:
    """Arrays that may differ in the length of their first axis, as nested lists."""
    arrays = [np.asarray(cell) for cell in cells]
    joined = np.concatenate(arrays)
    items = pa.array(joined.ravel())
    for size in reversed(joined.shape[1:]):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), items)
