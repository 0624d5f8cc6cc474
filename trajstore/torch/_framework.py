"""What batching asks of an array library, as torch answers it."""

from typing import Any

import torch
from torch.utils.data import get_worker_info

from trajstore._arrays import Array
from trajstore._train.framework import Framework


class Torch(Framework):
    array_type = torch.Tensor

    def from_numpy(self, array: Array) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        owner: Any = getattr(array.base, "base", None)
        if type(owner) is not torch.Tensor:
            return tensor
        # Memory that torch gave, as pinned memory is, goes back under its own storage. Only by that
        # does torch know a part of it, and keep it from reuse while `.to(non_blocking=True)` runs.
        storage = owner.untyped_storage()
        offset = (tensor.data_ptr() - storage.data_ptr()) // array.itemsize if array.size else 0
        return tensor.set_(storage, offset, tensor.shape, tensor.stride())

    def concatenate(self, arrays: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(arrays)

    def as_bfloat16(self, bits: torch.Tensor) -> torch.Tensor:
        return bits.view(torch.bfloat16)

    def worker(self) -> tuple[int, int] | None:
        info = get_worker_info()
        return (info.id, info.num_workers) if info else None

    def group(self) -> tuple[int, int] | None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return None


TORCH = Torch()
