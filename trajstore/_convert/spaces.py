"""Gymnasium's spaces for a store's observations and actions, as Minari writes them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._arrays import Array
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema, nest
from trajstore._convert.losses import Notices

Space = dict[str, Any]

_ROOTS = ("observation", "action")


class Spaces:
    """A space is the metadata's if that fits the columns, or else all that their dtypes allow."""

    def __init__(self, schema: Schema, metadata: Mapping[str, Any]) -> None:
        self.paths: dict[str, str] = {}
        """Where in an episode's group each of their columns goes."""
        self._texts: dict[str, Space] = {}
        self._unbounded: list[str] = []
        self._unfit: list[str] = []
        self._spaces = {}
        for root in _ROOTS:
            key, tree = f"{root}_space", nest(schema)[root]
            space = _declared(metadata.get(key), tree)
            if space is None:
                (self._unfit if key in metadata else self._unbounded).append(key)
            self._spaces[key] = space or self._widest(root, tree)
            self._place(root, f"{root}s", self._spaces[key])

    def _widest(self, name: str, tree: Any) -> Space:
        if isinstance(tree, Column) and tree._is_array:
            return _box(tree)
        if isinstance(tree, Column):
            self._texts[name] = {"type": "Text", "min_length": 0, "max_length": 0, "charset": ""}
            return self._texts[name]
        members = {key: self._widest(f"{name}/{key}", below) for key, below in tree.items()}
        places = [str(place) for place in range(len(members))]
        if members.keys() == set(places):  # As a tuple is recorded.
            return {"type": "Tuple", "subspaces": [members[place] for place in places]}
        return {"type": "Dict", "subspaces": members}

    def _place(self, name: str, path: str, space: Space) -> None:
        if "subspaces" not in space:
            self.paths[name] = path
        prefix = "_index_" if space["type"] == "Tuple" else ""
        for key, member in _members(space).items():
            self._place(f"{name}/{key}", f"{path}/{prefix}{key}", member)

    def see(self, name: str, rows: Array) -> None:
        """Widen a space of texts to hold these."""
        if space := self._texts.get(name):
            space["max_length"] = max(space["max_length"], *map(len, rows))
            space["charset"] = "".join(sorted(set(space["charset"]).union(*rows)))

    def described(self, notices: Notices) -> dict[str, str]:
        unbounded = "so these spaces are as wide as their dtypes"
        notices.about(self._unbounded, f"The metadata gives no bounds, {unbounded}")
        notices.about(self._unfit, f"The metadata does not describe these columns, {unbounded}")
        return {key: json.dumps(space) for key, space in self._spaces.items()}


def _box(column: Column) -> Space:
    dtype = kind_of(column).numpy_dtype
    bounds: tuple[float, float] = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    if dtype.kind in "iu":
        bounds = np.iinfo(dtype).min, np.iinfo(dtype).max
    low, high = (np.full(column.shape, bound, dtype).tolist() for bound in bounds)
    shape = list(column.shape)
    return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low, "high": high}


def _members(space: Space) -> dict[str, Space]:
    members = space.get("subspaces", {})
    return members if isinstance(members, dict) else {str(i): x for i, x in enumerate(members)}


def _declared(given: Any, tree: Any) -> Space | None:
    """A space from the metadata, as JSON or parsed, if it has the keys and shapes of `tree`."""
    try:
        space: Space = json.loads(given) if isinstance(given, str) else given
        return space if _fits(space, tree) else None
    except (ValueError, TypeError, KeyError, AttributeError):
        return None


def _fits(space: Space, tree: Any) -> bool:
    if not isinstance(tree, Column):
        members = _members(space)
        is_alike = space["type"] in ("Dict", "Tuple") and members.keys() == tree.keys()
        return is_alike and all(_fits(members[key], tree[key]) for key in tree)
    if not tree._is_array:
        return space["type"] == "Text" and {"min_length", "max_length", "charset"} <= space.keys()
    dtype = kind_of(tree).numpy_dtype
    match space["type"]:
        case "Box":
            shapes = {tuple(space["shape"]), np.shape(space["low"]), np.shape(space["high"])}
            return shapes == {tree.shape} and np.dtype(space["dtype"]).kind == dtype.kind
        case "Discrete":
            return not tree.shape and dtype.kind in "iu" and {"n", "start"} <= space.keys()
        case "MultiDiscrete":
            return np.shape(space["nvec"]) == tree.shape and {"dtype", "start"} <= space.keys()
        case "MultiBinary":
            return tuple(np.ravel(space["n"])) == tree.shape
    return False
