"""The datasets and samplers of `_batching`, with tensors and as a `DataLoader` expects them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Sampler

from trajstore._arrays import integer, integers
from trajstore._train import dataset, episode_dataset, mixture, prioritized, sampler, slice_stream
from trajstore._train.base import BatchDataset, Request
from trajstore.errors import ArgumentError, ArgumentTypeError
from trajstore.torch._collate import EpisodeSamples, Samples, WholeBatch
from trajstore.torch._framework import TORCH


class _MapStyle(BatchDataset, Dataset[Any]):
    _framework = TORCH

    def __getitem__(self, index: int | Request) -> Any:
        """One slice or episode, without a batch axis; or the batch for what a sampler yielded."""
        if isinstance(index, Request):
            return self._batch(index)
        return self._samples([integer("the index of a slice", index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        """The slices of one batch of a `DataLoader`, gathered together."""
        if isinstance(indices, Request) or (len(indices) and isinstance(indices[0], Request)):
            raise ArgumentError(
                "this sampler draws whole batches, so pass it as "
                "DataLoader(dataset, sampler=sampler, batch_size=None)"
            )
        if type(self).__getitem__ is not _MapStyle.__getitem__:  # A subclass has its own say.
            return [self[index] for index in indices]
        samples = self._samples(indices)
        return samples if isinstance(samples.batch, Mapping) else list(samples)

    def _samples(self, indices: Sequence[int]) -> Samples:
        population, batch = self._snapshot.population, self._numbered(indices)
        if population.whole is None:
            return Samples(batch, len(indices))
        is_packed = population.whole.is_packed
        if type(batch) is dict:
            lengths = population.lengths(integers("indices", indices) % (population.count or 1))
            return EpisodeSamples(batch, lengths, is_packed)
        if is_packed:
            raise ArgumentTypeError(
                "to be indexed, packed episodes need a transform that returns a dict. Any other "
                "works with a SliceLoader or a SliceSampler"
            )
        return Samples(batch, len(indices))


class SliceDataset(dataset.SliceDataset, _MapStyle):
    __doc__ = dataset.SliceDataset.__doc__


class EpisodeDataset(episode_dataset.EpisodeDataset, _MapStyle):
    __doc__ = episode_dataset.EpisodeDataset.__doc__


class Mixture(mixture.Mixture, _MapStyle):
    __doc__ = mixture.Mixture.__doc__


class SliceSampler(sampler.SliceSampler, Sampler[Request]):
    __doc__ = sampler.SliceSampler.__doc__


class PrioritizedSampler(prioritized.PrioritizedSampler, SliceSampler):
    __doc__ = prioritized.PrioritizedSampler.__doc__


class SliceStream(slice_stream.SliceStream, IterableDataset[Any]):
    __doc__ = slice_stream.SliceStream.__doc__
    _dataset_type = SliceDataset

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            yield WholeBatch(batch) if type(batch) is dict else batch
