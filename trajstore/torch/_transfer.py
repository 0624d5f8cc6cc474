"""Moves batches to a device, through pinned memory and a side stream if it is a CUDA one."""

import inspect
import math
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajstore._arrays import Array
from trajstore._system import Lock
from trajstore._train.loader import Transfer
from trajstore.errors import ArgumentError, UnsupportedError
from trajstore.torch._containers import map_named_tensors, map_tensors

MAX_IN_FLIGHT = 8
_NARROWER_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Cuda:
    """All that we ask of CUDA. Tests put a slow imitation in its place."""

    def __init__(self, device: torch.device | None) -> None:
        """Without a device it only pins, and selects no GPU, since that would make a context there.

        torch then pins through a context that the process has already, on any thread. If there is
        none, the first batch makes one on the caller's GPU, since it is gathered on that thread.
        """
        self._device = device
        if device is not None and device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream = None if device is None else torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _selected(self) -> AbstractContextManager[Any]:
        """A new thread begins on GPU 0, whichever its process uses."""
        return nullcontext() if self._device is None else torch.cuda.device(self._device)

    def pinned_bytes(self, size: int) -> Tensor:
        """torch hands it out again once nothing refers to it, and the copies from it have ended."""
        with self._selected():
            return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def pinned(self, tensor: Tensor) -> Tensor:
        with self._selected():
            return tensor.pin_memory() if tensor.is_cpu else tensor  # No copy if it is pinned.

    def copy(self, batch: Any) -> tuple[Any, Any]:
        """Begin copying on the side stream. Returns the copies, and an event for their end."""
        # Leaving a stream selects the GPU of the stream before it, which must not be GPU 0.
        with self._selected(), torch.cuda.stream(self._stream):
            copies = map_tensors(lambda x: x.to(self._device, non_blocking=True), batch)
            return copies, torch.cuda.current_stream(self._device).record_event()

    def hand_over(self, copies: Any, event: Any) -> None:
        """Make the caller's stream wait for the copies, and keep their memory until it is done."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)

        def recorded(tensor: Tensor) -> Tensor:
            tensor.record_stream(stream)
            return tensor

        map_tensors(recorded, copies)


class Sent(NamedTuple):
    batch: Any
    event: Any = None


class DeviceTransfer(Transfer):
    """Thread-safe.

    No buffer is ever refilled. Each batch gets its own, which goes back to torch when the last
    reference goes: the user's or, while a copy reads from it, ours.
    """

    def __init__(self, device: torch.device | str | int | None, pin_memory: bool | None) -> None:
        self._device = _checked(device)
        self._is_cuda = self._device is not None and self._device.type == "cuda"
        self.pins = torch.cuda.is_available() and (
            self._is_cuda if pin_memory is None else pin_memory
        )
        needs_cuda = self._is_cuda or self.pins
        self._cuda = Cuda(self._device if self._is_cuda else None) if needs_cuda else None
        self._in_flight: deque[Sent] = deque()
        self._lock = Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if self._cuda is None or not self.pins or dtype.hasobject or not size:
            return np.empty(shape, dtype)
        return self._cuda.pinned_bytes(size).numpy().view(dtype).reshape(shape)

    def send(self, batch: Any) -> Sent:
        if self._cuda is not None and self.pins:
            batch = map_tensors(self._cuda.pinned, batch)
        if self._cuda is None or not self._is_cuda:
            return Sent(batch if self._device is None else _moved(batch, self._device))
        with self._lock:
            copies, event = self._cuda.copy(batch)
            self._in_flight.append(Sent(batch, event))
            self.settle(MAX_IN_FLIGHT)
        return Sent(copies, event)

    def receive(self, sent: Sent) -> Any:
        """The batch, safe to use on the calling thread's stream."""
        if self._cuda is not None and sent.event is not None:
            self._cuda.hand_over(*sent)
        return sent.batch

    def settle(self, most: int = 0) -> None:
        """Let go of the buffers whose copies have ended, and wait until at most `most` are left."""
        with self._lock:
            flying = self._in_flight
            while flying and (len(flying) > most or flying[0].event.query()):
                flying[0].event.synchronize()
                flying.popleft()

    def __del__(self) -> None:
        if getattr(self, "_in_flight", None):
            self.settle()


def with_device_arguments(base: type) -> str:
    """The docstring of `base`, which ends in its `Args:`, with those of `DeviceTransfer` added."""
    return f"""{inspect.getdoc(base)}
    device: Where the tensors should be, by default the CPU. They keep their dtype, so frames
        travel as uint8, and "mps" refuses float64.
    pin_memory: Whether to gather into pinned memory. By default, yes if the device is a CUDA one.
        Without CUDA it does nothing.
""".replace("\n", "\n    ")


def _moved(batch: Any, device: torch.device) -> Any:
    def moved(path: str, tensor: Tensor) -> Tensor:
        if device.type == "mps" and tensor.dtype in _NARROWER_FOR_MPS:
            raise UnsupportedError(
                f"{path or 'the batch'!r} is {tensor.dtype}, which the device 'mps' cannot hold, "
                "and trajstore does not round unasked: give a transform= that casts it with "
                f".to({_NARROWER_FOR_MPS[tensor.dtype]}), or leave the column out with select()"
            )
        return tensor.to(device)

    return map_named_tensors(moved, batch)


def _checked(device: torch.device | str | int | None) -> torch.device | None:
    try:
        parsed = (
            torch.device("cuda", device)
            if isinstance(device, int)
            else torch.device(device or "cpu")
        )
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{device!r} is not a device: {error}") from None
    count = torch.cuda.device_count() if parsed.type == "cuda" and torch.cuda.is_available() else 0
    if parsed.type == "cuda" and (parsed.index or 0) >= count:
        raise ArgumentError(f"there is no device {parsed}: torch sees {count} CUDA devices")
    if parsed.type == "mps" and not torch.backends.mps.is_available():
        raise ArgumentError(f"there is no device {parsed}: torch sees no Apple GPU")
    return None if parsed.type == "cpu" else parsed
