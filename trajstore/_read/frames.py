"""Decoded frames that know their origin, so that `map` can store their files without encoding."""

from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from trajstore._arrays import Array, Ints


class FrameOrigin(NamedTuple):
    episode: object
    """A token of the episode object that read the frames."""
    column: str
    steps: Ints
    """The step of each frame: `[N]`, or `[]` for a single frame."""


class TracedFrames(np.ndarray[Any, Any]):
    """An array of frames whose `origin` survives slicing along time, and no other operation.

    Arithmetic, other indexing and pickling give plain arrays. The pixels may have been changed in
    place, so compare them with the origin's files before reusing those.
    """

    origin: FrameOrigin | None = None
    """None in the arrays that NumPy derives by itself, as in `copy` and `reshape`."""

    def __getitem__(self, key: Any) -> Any:
        picked = np.asarray(self)[key]
        if self.origin is None:
            return picked
        steps = _steps_at(self.origin.steps, key)
        return picked if steps is None else trace(picked, self.origin._replace(steps=steps))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        # NumPy 1 passes no `return_scalar`, and has made a new result of this class already.
        result = array if array is self else np.asarray(array)
        return result if result.ndim else result[()]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def trace(frames: Array, origin: FrameOrigin) -> TracedFrames:
    """A view of `frames` that carries their `origin`."""
    traced = frames.view(TracedFrames)
    traced.origin = origin
    return traced


def _steps_at(steps: Ints, key: Any) -> Ints | None:
    """The steps of `frames[key]`, or None unless that is a view of whole frames along time."""
    indices = list(key) if isinstance(key, tuple) else [key]
    while indices and _takes_all(indices[-1]):
        indices.pop()
    match indices:
        case []:
            return steps
        case [None]:
            return steps[None]
        case [slice() | int() | np.integer() as index] if steps.ndim:
            return steps[index, ...]
    return None


def _takes_all(index: Any) -> bool:
    return index is Ellipsis or (isinstance(index, slice) and index == slice(None))
