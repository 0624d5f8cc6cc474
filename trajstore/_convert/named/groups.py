"""Arrays whose names tell their episode, such as `run_3/actions`, `actions_3` or `actions/3`.

The rules are the same for HDF5's groups and for names with slashes, so both are seen as a tree.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

from trajstore._convert.named import spellings
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.reader import natural_key

_MOST_AGENTS = 32
_MAX_DEPTH = 4
_KEY = re.compile(r"((ep|episode|traj|trajectory|demo|run|rollout)[-_ ]?)?[0-9]+", re.I)
_NUMBERED = re.compile(r"(.*?)_([0-9]+)(?:_([0-9]+))?")

Member = Callable[[Any, str], Any]
"""Gives a node's child. A node that has `keys` is a group."""


class EpisodeGroups(NamedTuple):
    root: Any
    """The node below those that only wrap it."""
    episodes: dict[str, dict[str, tuple[Any, str]]]
    """For each episode its members, each as (parent, key). A whole group has the name ""."""
    others: dict[str, Any]
    """The arrays that belong to no episode."""
    may_be_agents: bool


def has_steps(names: Iterable[str]) -> bool:
    listed = list(names)
    return any(spellings.first_under(role, listed) for role in ("action", "observation"))


def find(root: Any, member: Member) -> EpisodeGroups:
    for _ in range(_MAX_DEPTH):
        only: Any = member(root, next(iter(root))) if len(root) == 1 else None
        if not _is_group(only) or has_steps(root) or (has_steps(only) and _is_episode(root)):
            break
        root = only
    if has_steps(root):
        episodes, others = _under_names(root, member, "")
        if has_steps(others):
            episodes = {}
    else:
        episodes, others = _in_groups(root, member)
    keys = sorted(episodes, key=natural_key)
    are_unnamed = all(
        key.startswith("agent") or (key.isdigit() and "" not in episodes[key]) for key in keys
    )
    may_be_agents = are_unnamed and 1 < len(keys) <= _MOST_AGENTS
    return EpisodeGroups(root, {key: episodes[key] for key in keys}, others, may_be_agents)


def _is_group(node: Any) -> bool:
    return hasattr(node, "keys")


def _is_episode(keys: Iterable[str]) -> bool:
    return all(map(_KEY.fullmatch, keys))


def _under_names(group: Any, member: Member, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `obs/0`, `obs/1`, `actions/0` and so on."""
    episodes: dict[str, Any] = defaultdict(dict)
    others = {}
    for name in group:
        node = member(group, name)
        if not _is_group(node):
            others[prefix + name] = node
        elif len(node) and _is_episode(node):
            for key in node:
                episodes[key][prefix + name] = node, key
        elif prefix.count("/") < _MAX_DEPTH:
            inner, inner_others = _under_names(node, member, f"{prefix}{name}/")
            others |= inner_others
            for key, members in inner.items():
                episodes[key] |= members
    return episodes if any(map(has_steps, episodes.values())) else {}, others


def _in_groups(root: Any, member: Member) -> tuple[dict[str, Any], dict[str, Any]]:
    """For `traj_3/actions`, or else `actions_3`."""
    layouts, others = {}, {}
    for key in root:
        if _is_group(node := member(root, key)):
            layouts[key] = tuple(node)
        else:
            others[key] = node
    if spellings.all_named("reward", others) or layouts.keys() == {"data", "meta"}:
        return {}, others
    # Groups that are all alike are episodes, even if their columns have no names that we know.
    are_alike = len(layouts) > 1 and len(set(layouts.values())) == 1
    if keys := [key for key, names in layouts.items() if are_alike or has_steps(names)]:
        keys += [key for key in layouts.keys() - keys if _is_episode([key])]
        return {key: {"": (root, key)} for key in keys}, others
    episodes: dict[str, Any] = defaultdict(dict)
    for name in list(others):
        if numbered := _NUMBERED.fullmatch(name):  # d3rlpy numbers a tuple's members after that.
            own, key, element = numbered.groups()
            episodes[key][f"{own}/{element}" if element else own] = root, name
            del others[name]
    return episodes if all(map(has_steps, episodes.values())) else {}, others


def arrays_of(
    members: Mapping[str, tuple[Any, str]], member: Member, under: Callable[[Any], dict[str, Any]]
) -> dict[str, Any]:
    """An episode's arrays by their own names. `under` gives all those under a group."""
    arrays: dict[str, Any] = {}
    for name, place in members.items():
        if _is_group(node := member(*place)):
            arrays |= {f"{name}/{path}".lstrip("/"): x for path, x in under(node).items()}
        else:
            arrays[name] = node
    return arrays


def unwrapped(arrays: dict[str, Any]) -> dict[str, Any]:
    """Without the groups `data` and `meta`, in which diffusion_policy keeps everything."""
    if {name.partition("/")[0] for name in arrays} != {"data", "meta"}:
        return arrays
    return {name.split("/", 1)[-1]: array for name, array in arrays.items()}


def with_groups(bundle: Bundle) -> Bundle:
    """Gives a bundle of named arrays its groups. It keeps its columns if those may be agents."""
    tree: dict[str, Any] = {}
    for name, value in (bundle.columns | bundle.attrs).items():
        node: Any = tree
        *path, key = name.split("/")
        for group in path:
            node = node.setdefault(group, {}) if _is_group(node) else None
        if not _is_group(node) or key in node:
            return bundle  # One name is both an array and a group.
        node[key] = value
    found = find(tree, getitem)

    def of(arrays: dict[str, Any]) -> Bundle:
        columns = {name: x for name, x in arrays.items() if isinstance(x, LazyRows)}
        return Bundle(columns, {name: x for name, x in arrays.items() if name not in columns})

    def episode(key: str) -> Bundle:
        own = of(arrays_of(found.episodes[key], getitem, _flattened))
        own.attrs = common | {"group": key} | own.attrs
        return own

    whole = of(unwrapped(_flattened(found.root)))
    bundle.columns, bundle.attrs = whole.columns, whole.attrs
    if found.episodes:
        common = {name: small_value(value) for name, value in found.others.items()}
        common = {name: value for name, value in common.items() if value is not None}
        bundle.groups = {key: partial(episode, key) for key in found.episodes}
        bundle.columns = bundle.columns if found.may_be_agents else {}
    return bundle


def small_value(value: Any) -> Any:
    """The value of an array that may be repeated in every episode's attributes, or else None."""
    if not isinstance(value, LazyRows):
        return value
    return value.whole() if value.is_small else None


def _flattened(group: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, node in group.items():
        found |= _flattened(node, f"{prefix}{key}/") if _is_group(node) else {prefix + key: node}
    return found
