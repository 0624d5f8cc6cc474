"""Batches of fixed-length slices for PyTorch."""

from trajstore.torch._dataset import SliceDataset
from trajstore.torch._loader import SliceLoader
from trajstore.torch._sampler import SliceSampler

__all__ = ["SliceDataset", "SliceLoader", "SliceSampler"]
