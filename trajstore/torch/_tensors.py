"""How batches become tensors and reach a device: for CUDA, by pinned memory and a side stream."""

import math
import sys
from collections import UserDict, deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import fields, is_dataclass
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from trajstore._arrays import Array, Floats
from trajstore._read.source import Allocate
from trajstore._system import Lock
from trajstore._train.framework import Framework, LoaderWorker, Transfer
from trajstore.errors import ArgumentError, UnsupportedError

MAX_IN_FLIGHT = 8
_NARROWER_FOR_MPS = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class TorchFramework(Framework):
    """The operations of a `Framework`, on tensors."""

    array_type = torch.Tensor

    def from_numpy(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        owner: Any = getattr(array.base, "base", None)
        if type(owner) is not torch.Tensor:
            return tensor
        # The memory is torch's own, as pinned memory is, so give the tensor the original storage.
        # Only then does torch keep the memory from reuse while `.to(non_blocking=True)` reads it.
        storage = owner.untyped_storage()
        offset = (tensor.data_ptr() - storage.data_ptr()) // array.itemsize if array.size else 0
        return tensor.set_(storage, offset, tensor.shape, tensor.stride())

    def concatenate(self, arrays: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(arrays)

    def cast(self, values: Any, dtype: Any) -> Any:
        return values.to(dtype) if isinstance(values, Tensor) else super().cast(values, dtype)

    def operand_for(self, values: Any, operand: Floats) -> Any:
        if not isinstance(values, Tensor):
            return super().operand_for(values, operand)
        dtype = torch.float64 if values.dtype == torch.float64 else torch.float32
        return torch.as_tensor(operand, dtype=dtype, device=values.device)

    def as_bfloat16(self, bits: torch.Tensor) -> torch.Tensor:
        return bits.view(torch.bfloat16)

    def worker(self) -> LoaderWorker | None:
        info = get_worker_info()
        return LoaderWorker(info.id, info.num_workers, info.seed - info.id) if info else None

    def process_group(self) -> tuple[int, int] | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return None

    def transfer(self, device: Any, pin_memory: bool | None) -> Transfer:
        return DeviceTransfer(device, pin_memory)


TORCH = TorchFramework()


class Cuda:
    """All the calls to CUDA. Tests put a slow imitation in its place."""

    def __init__(self, device: torch.device | None) -> None:
        """With `device=None`, the object only pins memory.

        It then selects no GPU, since that would create a context there. torch pins through a
        context that the process has already, or else creates one on the caller's GPU.
        """
        self._device = device
        if device is not None and device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream = None if device is None else torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]

    def _select_device(self) -> AbstractContextManager[Any]:
        """Select our GPU, which need not be the calling thread's."""
        return nullcontext() if self._device is None else torch.cuda.device(self._device)

    def pinned_bytes(self, size: int) -> Tensor:
        """Allocate pinned memory. torch reuses it once it has no references and no copies run."""
        with self._select_device():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def pinned(self, tensor: Tensor) -> Tensor:
        with self._select_device():
            return tensor.pin_memory() if tensor.is_cpu else tensor  # No copy if it is pinned.

    def copy(self, batch: Any) -> tuple[Any, Any]:
        """Begin copying on the side stream. Returns the copies, and an event for their end."""
        # Leaving the stream selects the previous stream's GPU. Select ours first, or that is GPU 0.
        with self._select_device(), torch.cuda.stream(self._stream):
            copies = map_tensors(lambda x: x.to(self._device, non_blocking=True), batch)
            return copies, torch.cuda.current_stream(self._device).record_event()

    def hand_over(self, copies: Any, event: Any) -> None:
        """Make the caller's stream wait for the copies, and keep their memory until it is done."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(event)

        def record(tensor: Tensor) -> Tensor:
            tensor.record_stream(stream)
            return tensor

        map_tensors(record, copies)


class _SentBatch(NamedTuple):
    batch: Any
    event: Any = None


class DeviceTransfer(Transfer):
    """Moves batches to a torch device. It is thread-safe.

    No buffer is ever refilled. Each batch gets its own, which returns to torch when the user has
    dropped the batch and the copy from it has ended.
    """

    def __init__(self, device: torch.device | str | int | None, pin_memory: bool | None) -> None:
        self._device = _parse_device(device)
        self._is_cuda = self._device is not None and self._device.type == "cuda"
        wants_pinning = self._is_cuda if pin_memory is None else bool(pin_memory)
        # Even `is_available` starts CUDA's driver, which a forked child then cannot use.
        self.pins_memory = wants_pinning and torch.cuda.is_available()
        needs_cuda = self._is_cuda or self.pins_memory
        self._cuda = Cuda(self._device if self._is_cuda else None) if needs_cuda else None
        self._in_flight: deque[_SentBatch] = deque()
        self._lock = Lock()
        self._sizes: dict[int, int] = {}
        """For the n-th array of a batch, the most bytes that it has needed."""

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = _bytes_to_pin(shape, dtype)
        if self._cuda is None or not self.pins_memory or not size:
            return np.empty(shape, dtype)
        return self._cuda.pinned_bytes(size).numpy().view(dtype).reshape(shape)

    def reserve(self) -> Allocate:
        """Pin as much as earlier batches needed. An array that needs more is pinned by `send`."""
        cuda, sizes, positions = self._cuda, self._sizes, count()
        if cuda is None or not self.pins_memory:
            return np.empty
        reserved = {n: cuda.pinned_bytes(size).numpy() for n, size in sizes.copy().items()}

        def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
            position, size = next(positions), _bytes_to_pin(shape, dtype)
            if 0 < size <= len(reserved.get(position, ())):
                return reserved.pop(position)[:size].view(dtype).reshape(shape)
            if size > sizes.get(position, 0):
                sizes[position] = size
            return np.empty(shape, dtype)

        return empty

    def send(self, batch: Any) -> _SentBatch:
        if self._cuda is not None and self.pins_memory:
            batch = map_tensors(self._cuda.pinned, map_tensors(_dense, batch))
        if self._cuda is None or not self._is_cuda:
            return _SentBatch(batch if self._device is None else _move(batch, self._device))
        with self._lock:
            copies, event = self._cuda.copy(batch)
            self._in_flight.append(_SentBatch(batch, event))
            self.wait(MAX_IN_FLIGHT)
        return _SentBatch(copies, event)

    def receive(self, sent: _SentBatch) -> Any:
        """The batch, safe to use on the calling thread's stream."""
        if self._cuda is not None and sent.event is not None:
            self._cuda.hand_over(*sent)
        return sent.batch

    def wait(self, max_left: int = 0) -> None:
        """Release the buffers whose copies have ended, and wait until at most `max_left` remain."""
        with self._lock:
            in_flight = self._in_flight
            while in_flight and (len(in_flight) > max_left or in_flight[0].event.query()):
                in_flight[0].event.synchronize()
                in_flight.popleft()

    def __del__(self) -> None:
        if getattr(self, "_in_flight", None):
            self.wait()


def _bytes_to_pin(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    return 0 if dtype.hasobject else math.prod(shape) * dtype.itemsize


def _dense(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its elements overlap, as after `expand`, or have gaps between them.

    `pin_memory` copies into memory with the same strides, and fails if elements share a place.
    """
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor
    dense_strides = torch.empty_like(tensor, device="meta").stride()
    return tensor if tensor.stride() == dense_strides else tensor.clone()


def _move(batch: Any, device: torch.device) -> Any:
    def move(path: str, tensor: Tensor) -> Tensor:
        if device.type == "mps" and tensor.dtype in _NARROWER_FOR_MPS:
            raise UnsupportedError(
                f"{path or 'the batch'!r} is {tensor.dtype}, which the device 'mps' cannot hold, "
                "and trajstore does not round unasked: give a transform= that casts it with "
                f".to({_NARROWER_FOR_MPS[tensor.dtype]}), or leave the column out with select()"
            )
        return tensor.to(device)

    return map_named_tensors(move, batch)


def _parse_device(device: torch.device | str | int | None) -> torch.device | None:
    """Check a `device` argument. Returns None for the CPU."""
    try:
        if isinstance(device, int):
            parsed = torch.device("cuda", device)
        else:
            parsed = torch.device(device or "cpu")
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"{device!r} is not a device: {error}") from None
    gpus = torch.cuda.device_count() if parsed.type == "cuda" and torch.cuda.is_available() else 0
    if parsed.type == "cuda" and (parsed.index or 0) >= gpus:
        raise ArgumentError(f"there is no device {parsed}: torch sees {gpus} CUDA devices")
    if parsed.type == "mps" and not torch.backends.mps.is_available():
        raise ArgumentError(f"there is no device {parsed}: torch sees no Apple GPU")
    return None if parsed.type == "cpu" else parsed


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of `value`, which is whatever a transform returned, with each tensor replaced."""
    return map_named_tensors(lambda _, tensor: function(tensor), value)


def map_named_tensors(function: Callable[[str, Tensor], Tensor], value: Any, path: str = "") -> Any:
    """As `map_tensors`, with a `function` that gets each tensor's path too."""
    if isinstance(value, Tensor):
        return function(path, value)

    def map_item(key: Any, item: Any) -> Any:
        return map_named_tensors(function, item, f"{path}/{key}" if path else str(key))

    if isinstance(value, list | tuple):
        if all(map(str.__instancecheck__, value)):
            return value
        items = [map_item(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if _is_tensor_collection(value):
        return value.apply(map_item, named=True, device=None)
    if isinstance(value, Mapping):
        # The copy of any other mapping might share its contents with the original.
        result = copy(value) if isinstance(value, dict | UserDict) else {}
        for key, item in value.items():
            result[key] = map_item(key, item)
        return result
    return map_fields(map_item, value) if has_fields(value) else value


def has_fields(value: Any) -> bool:
    """Whether `value` is a namespace, or an instance of an ordinary dataclass."""
    if is_dataclass(value):
        return not isinstance(value, type) and not _is_tensor_collection(value)
    return isinstance(value, SimpleNamespace)


def map_fields(function: Callable[[str, Any], Any], value: Any) -> Any:
    """A copy of `value` with each field replaced. `__post_init__` does not run again."""
    declared = [field.name for field in fields(value)] if is_dataclass(value) else []
    result = copy(value)
    for name in dict.fromkeys([*declared, *getattr(value, "__dict__", ())]):
        if hasattr(value, name):
            item = function(name, getattr(value, name))
            object.__setattr__(result, name, item)  # `setattr` would fail on a frozen dataclass.
    return result


def _is_tensor_collection(value: Any) -> bool:
    """Whether `value` is a TensorDict or a tensorclass. It does not import their package."""
    package = sys.modules.get("tensordict")
    return package is not None and type(value) is not dict and package.is_tensor_collection(value)
