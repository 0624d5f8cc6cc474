"""Pads and reorders batches of whole episodes that have been read already."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trajstore._arrays import Ints, ranges
from trajstore._columns.schema import flatten, nest
from trajstore._train.framework import Framework


def may_have_steps(path: str) -> bool:
    """Of trajstore's own keys, only the mask has a value for each step."""
    return path == "_mask" or not path.startswith("_")


def leading_shape(leaf: Any) -> tuple[int, ...]:
    """The sizes of up to two axes of an array, or of nested lists."""
    if not isinstance(leaf, list):
        return tuple(getattr(leaf, "shape", ())[:2])
    return (len(leaf), len(leaf[0])) if leaf and isinstance(leaf[0], list) else (len(leaf),)


def padded(batch: dict[str, Any], length: int, framework: Framework) -> dict[str, Any]:
    """A padded batch as it was gathered, but with `length` steps."""
    if batch["_mask"].shape[1] == length:
        return batch
    leaves = flatten(batch)
    for path in filter(may_have_steps, leaves):
        leaves[path] = padded_leaf(path, leaves[path], length, framework)
    return nest(leaves)


def padded_leaf(path: str, leaf: Any, length: int, framework: Framework) -> Any:
    """`leaf`, `[B, T, ...]`, with its last step repeated. A mask is False there."""
    if isinstance(leaf, list):
        return [row + row[-1:] * (length - len(row)) for row in leaf]
    own_length = leaf.shape[1]
    longer = leaf[:, framework.from_numpy(np.minimum(np.arange(length), own_length - 1))]
    if path == "_mask":
        longer[:, own_length:] = False
    return longer


def has_packed_steps(path: str, parts: Sequence[Mapping[str, Any]]) -> bool:
    """Whether that leaf of some flattened, packed batches has a row for each step."""
    return may_have_steps(path) and all(
        leading_shape(part.get(path))[:1] == (int(part["_offsets"][-1]),) for part in parts
    )


def joined_packed(
    parts: Sequence[Mapping[str, Any]], order: Ints, framework: Framework
) -> dict[str, Any]:
    """As `Framework.joined`, for packed batches. `order` is that of their episodes."""
    lengths = np.concatenate([np.diff(np.asarray(part["_offsets"])) for part in parts])
    firsts = lengths.cumsum() - lengths
    step_order = ranges(firsts[order], lengths[order])
    leaves = {"_offsets": framework.from_numpy(np.append(0, lengths[order].cumsum()))}
    for path in parts[0]:
        if path != "_offsets":
            rows = step_order if has_packed_steps(path, parts) else order
            leaves[path] = framework.joined_leaf([part[path] for part in parts], rows)
    return nest({path: leaves[path] for path in parts[0]})
