"""The loader of `_batching`, with a way to a device."""

import torch

from trajstore._train import loader
from trajstore._train.base import BatchDataset
from trajstore.errors import ArgumentTypeError
from trajstore.torch._datasets import SliceSampler
from trajstore.torch._framework import TORCH
from trajstore.torch._transfer import DeviceTransfer, with_device_arguments


class SliceLoader(loader.SliceLoader):
    __doc__ = with_device_arguments(loader.SliceLoader)

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int | None = None,
        *,
        order: str | None = None,
        seed: int | None = None,
        num_batches: int | None = None,
        follow: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        batch_steps: int | None = None,
        group_by_length: bool | None = None,
        sampler: SliceSampler | None = None,
        device: torch.device | str | int | None = None,
        pin_memory: bool | None = None,
    ) -> None:
        super().__init__(
            dataset,
            batch_size,
            order=order,
            seed=seed,
            num_batches=num_batches,
            follow=follow,
            rank=rank,
            world_size=world_size,
            batch_steps=batch_steps,
            group_by_length=group_by_length,
            sampler=sampler,
        )
        if dataset._framework is not TORCH:
            raise ArgumentTypeError(
                "this dataset is from trajstore.numpy, so it gives no tensors: take the dataset "
                "and the loader from the same module"
            )
        self._transfer = DeviceTransfer(device, pin_memory)
