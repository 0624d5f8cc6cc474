"""Compressed, crash-safe storage for reinforcement-learning and robot-learning episodes.

    store = trajstore.open("pong.traj", "a")
    store.append({"observation": frames, "action": actions, "reward": rewards})

`trajstore.torch` reads batches of slices from a store.
"""

from trajstore._errors import CorruptionError, Error, MissingEpisodeError, SchemaError
from trajstore._segment.schema import Column
from trajstore._store.episode import Episode
from trajstore._store.store import Store, open
from trajstore._store.verify import Problem
from trajstore._store.view import View

__all__ = [
    "Column",
    "CorruptionError",
    "Episode",
    "Error",
    "MissingEpisodeError",
    "Problem",
    "SchemaError",
    "Store",
    "View",
    "open",
]
