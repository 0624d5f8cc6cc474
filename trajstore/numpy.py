"""The batches of `trajstore.torch` as NumPy arrays, for JAX and others. It imports no torch.

The same seed gives the same batches. There is no `device`, `pin_memory` or `dataset[i]`. With
several processes, pass `rank` and `world_size` yourself. A bfloat16 column has JAX's dtype,
`ml_dtypes.bfloat16`, which needs the extra `bfloat16`.
"""

from trajstore._train.datasets import EpisodeDataset, SliceDataset
from trajstore._train.loader import SliceLoader
from trajstore._train.mixture import Mixture
from trajstore._train.normalize import Normalize
from trajstore._train.priorities import PrioritizedSampler
from trajstore._train.replay import ReplayBuffer
from trajstore._train.sampler import SliceSampler
from trajstore._train.slice_stream import SliceStream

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
