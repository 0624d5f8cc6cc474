"""Compressed, crash-safe storage for reinforcement-learning and robot-learning episodes.

    store = trajstore.open("pong.traj", "a")
    store.append({"observation": frames, "action": actions, "reward": rewards})

`trajstore.torch` reads batches from a store, and `trajstore.numpy` does so without torch.
`trajstore.compiled` is True if the gather that is written in C is in use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trajstore._api import import_dataset, merge, open, plan_import, remove
from trajstore._columns.encodings import Jpeg, Png, Video, ZstdDictionary
from trajstore._columns.schema import Column
from trajstore._columns.signals import Seconds, Signal
from trajstore._convert.import_plan import ImportPlan
from trajstore._convert.stream import Stream, stream
from trajstore._format.compiled import IN_USE as compiled
from trajstore._read.verify import Problem
from trajstore._train.n_step import NStep
from trajstore._train.relative import Relative
from trajstore._train.replay_priorities import Priorities
from trajstore._write.writer import Writer
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentError,
    ArgumentTypeError,
    ConflictError,
    CorruptionError,
    Error,
    FunctionError,
    MissingColumnError,
    MissingEpisodeError,
    MissingExtraError,
    MissingFileError,
    NotAllowedError,
    OutOfRangeError,
    SchemaError,
    StorageError,
    StoreExistsError,
    StoreNotFoundError,
    TooLargeError,
    UncertainCommitError,
    UnsupportedError,
    WorkerError,
)
from trajstore.store import Store, View

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Column",
    "ConflictError",
    "CorruptionError",
    "Episode",
    "Error",
    "FunctionError",
    "ImportPlan",
    "Jpeg",
    "MissingColumnError",
    "MissingEpisodeError",
    "MissingExtraError",
    "MissingFileError",
    "NStep",
    "NotAllowedError",
    "OutOfRangeError",
    "Png",
    "Priorities",
    "Problem",
    "Relative",
    "SchemaError",
    "Seconds",
    "Signal",
    "StorageError",
    "Store",
    "StoreExistsError",
    "StoreNotFoundError",
    "Stream",
    "TooLargeError",
    "UncertainCommitError",
    "UnsupportedError",
    "Video",
    "View",
    "WorkerError",
    "Writer",
    "ZstdDictionary",
    "compiled",
    "import_dataset",
    "merge",
    "open",
    "plan_import",
    "remove",
    "stream",
]

if TYPE_CHECKING:
    from trajstore import gym as gym
    from trajstore import lerobot as lerobot
    from trajstore import numpy as numpy
    from trajstore import sb3 as sb3
    from trajstore import torch as torch
    from trajstore import torchrl as torchrl
else:

    def __getattr__(name: str) -> object:
        """These modules import heavy libraries, so they load when they are first used."""
        if name in ("gym", "lerobot", "numpy", "sb3", "torch", "torchrl"):
            return import_module(f"trajstore.{name}")
        raise AttributeError(f"module 'trajstore' has no attribute {name!r}")
