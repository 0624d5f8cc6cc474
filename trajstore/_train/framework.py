"""What batches need of an array library. These classes serve NumPy, and torch subclasses them."""

from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Floats
from trajstore._read.source import Allocate
from trajstore.errors import ArgumentTypeError, needs_extra


class Transfer:
    """Takes batches from the gather to the user's device. This class leaves them on the CPU.

    Only the thread that takes the batches may call it, since calls to a GPU from any other thread
    would abort that thread's capture of a CUDA graph.
    """

    pins_memory = False

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Allocate an array to gather into."""
        return np.empty(shape, dtype)

    def reserve(self) -> Allocate:
        """An `empty` for one batch, which another thread may call."""
        return np.empty

    def send(self, batch: Any) -> Any:
        """Begin the transfer. Pass the result to `receive`."""
        return batch

    def receive(self, sent: Any) -> Any:
        """The batch that was sent, safe to use on the calling thread."""
        return sent

    def wait(self) -> None:
        """Wait for the transfers that are under way."""


class LoaderWorker(NamedTuple):
    """A worker process of a loader."""

    number: int
    num_workers: int
    loader_seed: int
    """Drawn anew each time a loader starts workers, and the same in all of them."""


class Framework:
    """The operations that differ from one array library to another."""

    array_type: type[Any] = np.ndarray

    def from_numpy(self, array: Array) -> Any:
        """`array` as the library's type, without a copy."""
        return array

    def as_bfloat16(self, bits: Any) -> Any:
        """A bfloat16 view of a uint16 array."""
        with needs_extra("bfloat16"):
            import ml_dtypes
        return bits.view(ml_dtypes.bfloat16)

    def concatenate(self, arrays: list[Any]) -> Any:
        return np.concatenate(arrays)

    def cast(self, values: Any, dtype: Any) -> Any:
        return values.astype(dtype, copy=False)

    def operand_for(self, values: Any, operand: Floats) -> Any:
        """`operand` on the device of `values`, as float64 if they are, and else as float32."""
        return np.asarray(operand, np.float64 if values.dtype == np.float64 else np.float32)

    def worker(self) -> LoaderWorker | None:
        """The loader's worker that this process is, if it is one."""
        return None

    def process_group(self) -> tuple[int, int] | None:
        """In distributed training: this process's rank, and the world size."""
        return None

    def transfer(self, device: Any, pin_memory: bool | None) -> Transfer:
        """The transfer that a loader's `device` and `pin_memory` ask for."""
        if device is not None or pin_memory is not None:
            raise ArgumentTypeError(
                "device and pin_memory are for tensors: take the classes from trajstore.torch"
            )
        return Transfer()


NUMPY = Framework()


def dtype_name(values: Any) -> str:
    """The dtype of an array or a tensor, as in "float32": without the name of its library."""
    return str(values.dtype).rpartition(".")[2]
