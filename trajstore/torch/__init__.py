"""Batches of fixed-length slices for PyTorch."""

from trajstore.torch._dataset import SliceDataset
from trajstore.torch._loader import SliceLoader
from trajstore.torch._mixture import Mixture
from trajstore.torch._normalize import Normalize
from trajstore.torch._prioritized import PrioritizedSampler
from trajstore.torch._sampler import SliceSampler
from trajstore.torch._stream import SliceStream

__all__ = [
    "Mixture",
    "Normalize",
    "PrioritizedSampler",
    "SliceDataset",
    "SliceLoader",
    "SliceSampler",
    "SliceStream",
]
