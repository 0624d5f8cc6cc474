"""All that batching asks of an array library."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.schema import nest
from trajstore.errors import needs_extra


class Framework:
    """NumPy's answers. Another library gives its own in a subclass."""

    array_type: type[Any] = np.ndarray

    def from_numpy(self, array: Array) -> Any:
        """An array of the library's type, which shares the memory."""
        return array

    def as_bfloat16(self, bits: Any) -> Any:
        with needs_extra("bfloat16"):
            import ml_dtypes
        return bits.view(ml_dtypes.bfloat16)

    def concatenate(self, arrays: list[Any]) -> Any:
        return np.concatenate(arrays)

    def worker(self) -> tuple[int, int] | None:
        """In a loader's worker process: its number, and how many there are."""
        return None

    def group(self) -> tuple[int, int] | None:
        """In distributed training: this process's rank, and the world size."""
        return None

    def joined(
        self, parts: Sequence[Mapping[str, Any]], order: Ints | None = None
    ) -> dict[str, Any]:
        """One batch of the rows of `parts`, each flattened: end to end, or else in `order`."""
        return nest(
            {name: self.joined_leaf([part[name] for part in parts], order) for name in parts[0]}
        )

    def joined_leaf(self, pieces: list[Any], order: Ints | None = None) -> Any:
        if any(isinstance(piece, list) for piece in pieces):
            # In a stream, an attribute may be numbers in one buffer and a list in the next.
            rows = list(chain(*(x if isinstance(x, list) else x.tolist() for x in pieces)))
            return rows if order is None else [rows[row] for row in order]
        array = pieces[0] if len(pieces) == 1 else self.concatenate(pieces)
        return array if order is None else array[self.from_numpy(order)]
