"""Batches of slices and of whole episodes, for PyTorch.

With a `DataLoader`:

- Workers may start by fork, spawn or forkserver. The last two need a `transform` that pickles.
- torch may report a spawned worker as aborted if you leave a loop early. To end cleanly, give the
  sampler `num_batches`, and take them all.
- A `collate_fn` of your own gets the batch split into samples, so a transform must keep the batch's
  axis first. For `dataset[i]`, the transform gets a batch of one slice.
- With `batch_size=None`, torch turns tuples into lists and arrays into tensors, also in `object`
  columns.

About memory:

- A batch that cannot fit in the machine or its container raises `MemoryError` before it is
  allocated. The estimate is its columns, plus 170 bytes a slice and 50 a step. A mixture's batch
  counts twice.
- Text and other non-tensor columns, if the store has any, get a quarter of `cache_bytes`. Signals
  get a third, for the samples that `Seconds` reads, and each worker has its own copy of those.
- A worker caches its own tensors once it has followed the store to newer files.
- The positions of compressed chunks take up to 256 MiB on top of `cache_bytes`.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, Sampler, default_collate

from trajstore import numpy as _numpy
from trajstore._train.slices import Request
from trajstore.torch._dataloader import MapStyleDataset, WholeBatch, refuse_to_stack
from trajstore.torch._tensors import TORCH

__all__ = [
    "EpisodeDataset",
    "Mixture",
    "Normalize",
    "PrioritizedSampler",
    "ReplayBuffer",
    "SliceDataset",
    "SliceLoader",
    "SliceSampler",
    "SliceStream",
]

# Each class is that of `trajstore.numpy`, bound to tensors and to torch's own base classes.


class SliceDataset(_numpy.SliceDataset, MapStyleDataset):
    __doc__ = _numpy.SliceDataset.__doc__


class EpisodeDataset(_numpy.EpisodeDataset, MapStyleDataset):
    __doc__ = _numpy.EpisodeDataset.__doc__


class Mixture(_numpy.Mixture, MapStyleDataset):
    __doc__ = _numpy.Mixture.__doc__


class SliceSampler(_numpy.SliceSampler, Sampler[Request]):
    __doc__ = _numpy.SliceSampler.__doc__


class PrioritizedSampler(_numpy.PrioritizedSampler, SliceSampler):
    __doc__ = _numpy.PrioritizedSampler.__doc__


class SliceLoader(_numpy.SliceLoader):
    __doc__ = _numpy.SliceLoader.__doc__
    _framework = TORCH


class Normalize(_numpy.Normalize):
    __doc__ = _numpy.Normalize.__doc__
    _framework = TORCH


class ReplayBuffer(_numpy.ReplayBuffer):
    __doc__ = _numpy.ReplayBuffer.__doc__
    _dataset_type = SliceDataset


class SliceStream(_numpy.SliceStream, IterableDataset[Any]):
    __doc__ = _numpy.SliceStream.__doc__
    _dataset_type = SliceDataset

    def __iter__(self) -> Iterator[Any]:
        # A transform's batch has no type of ours, so look at the settings of the loader that asks.
        caller = sys._getframe(1).f_locals
        if caller.get("auto_collation") and caller.get("collate_fn") is default_collate:
            refuse_to_stack()
        return (WholeBatch(x) if type(x) is dict else x for x in super().__iter__())
