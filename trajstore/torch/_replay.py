"""The replay buffer of `_batching`, with tensors and a way to a device."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from trajstore._train import replay
from trajstore.store import Store
from trajstore.torch._datasets import SliceDataset
from trajstore.torch._transfer import DeviceTransfer, with_device_arguments


class ReplayBuffer(replay.ReplayBuffer):
    __doc__ = with_device_arguments(replay.ReplayBuffer)
    _dataset_type = SliceDataset

    def __init__(
        self,
        store: Store,
        length: int = 1,
        *,
        next: str | Iterable[str] = (),
        offsets: Mapping[str, Iterable[int]] | None = None,
        pad: tuple[int, int] = (0, 0),
        stride: int = 1,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        num_envs: int | Sequence[int] | None = None,
        flush_seconds: float | None = 5,
        seed: int = 0,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        self._transfer = DeviceTransfer(device, pin_memory)
        super().__init__(
            store,
            length,
            next=next,
            offsets=offsets,
            pad=pad,
            stride=stride,
            transform=transform,
            num_envs=num_envs,
            flush_seconds=flush_seconds,
            seed=seed,
        )
