"""Opens an HDF5 file as a bundle, with a group for each episode if it is laid out so."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

from trajstore._convert import flat, hdf5
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.named.groups import (
    AS_EPISODES,
    EPISODE_KEY,
    agents_question,
    are_few_and_unnamed,
    grouped,
    has_steps,
)
from trajstore._convert.reader import Choices, natural_key, read_errors
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError

_BLOCK_BYTES = 1 << 20
_MAX_KEY_DEPTH = 4


def opened(location: Location, choices: Choices) -> Bundle:
    with ExitStack() as stack:
        root = stack.enter_context(hdf5.open_file(location))
        attrs = hdf5.attributes(root)
        while len(keys := list(root)) == 1 and _is_wrapper(hdf5.member(root, keys[0])):
            root = root[keys[0]]
            attrs |= hdf5.attributes(root)
        is_like_zarr = set(keys) == {"data", "meta"}  # As diffusion_policy has it.
        bundle = Bundle(attrs=dict(attrs))
        if has_steps(keys):
            bundle.groups = _groups_under_keys(location, root, choices, bundle.attrs)
        elif not (is_like_zarr and has_steps(root["data"])):
            bundle.groups = _groups(location, root, choices, bundle.attrs)
        if not bundle.groups:
            arrays = hdf5.arrays(root)
            if is_like_zarr:
                arrays = {name.split("/", 1)[-1]: array for name, array in arrays.items()}
            bundle = _arrays(arrays, attrs, choices)
        bundle.close = stack.pop_all().close
    return bundle


def described_in(file: Location) -> dict[str, Any]:
    with read_errors(file):
        described = json.loads(file.read())
    return described if isinstance(described, dict) else {file.name[:-5]: described}


def _groups_under_keys(
    location: Location, root: Any, choices: Choices, attrs: dict[str, Any]
) -> dict[str, Any]:
    """For `obs/0`, `obs/1`, `actions/0` and so on. `attrs` gets what is said of all episodes."""
    holders, others = _holders(root, "")
    if not has_steps(holders) or has_steps(others):
        return {}
    keys = sorted({key for holder in holders.values() for key in holder}, key=natural_key)

    def episode(key: str) -> Bundle:
        arrays: dict[str, Any] = {}
        for name, holder in holders.items():
            node = hdf5.member(holder, key)
            if hasattr(node, "keys"):
                arrays |= {f"{name}/{path}": array for path, array in hdf5.arrays(node).items()}
            else:
                arrays[name] = node
        return _arrays(arrays, attrs | {"group": key}, choices)

    if len(keys) > 1 and are_few_and_unnamed(keys) and choices.episode_by != AS_EPISODES:
        lengths = {frozenset(map(len, episode(key).columns.values())) for key in keys}
        if len(lengths) == 1:
            shared = {array.shape[0] for array in others.values() if array.shape}
            is_said = choices.ends is not None or choices.episode_by is not None
            if is_said or shared & lengths.pop():  # Agents may share a reward or a flag.
                return {}
            raise ArgumentError(agents_question(location))
    attrs |= hdf5.read_small(others)
    return {key: partial(episode, key) for key in keys}


def _holders(group: Any, prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """By their paths, the groups whose members are all numbered, and the arrays outside those."""
    holders, others = {}, {}
    for key in group:
        node = hdf5.member(group, key)
        if not hasattr(node, "keys"):
            others[prefix + key] = node
        elif len(node) and all(map(EPISODE_KEY.fullmatch, node)):
            holders[prefix + key] = node
        elif prefix.count("/") < _MAX_KEY_DEPTH:
            inner_holders, inner_others = _holders(node, f"{prefix}{key}/")
            holders |= inner_holders
            others |= inner_others
        else:
            others |= {f"{prefix}{key}/{path}": x for path, x in hdf5.arrays(node).items()}
    return holders, others


def _is_wrapper(node: Any) -> bool:
    """Whether it is a group that only gathers the episodes, and is not the only one itself."""
    return hasattr(node, "keys") and not has_steps(node) and node.name.count("/") < 4


def _groups(
    location: Location, root: Any, choices: Choices, attrs: dict[str, Any]
) -> dict[str, Any]:
    """`attrs` gets what the root says of all episodes."""
    nodes = {key: hdf5.member(root, key) for key in sorted(root, key=natural_key)}
    groups = [key for key, node in nodes.items() if hasattr(node, "keys")]
    episodes = [key for key in groups if has_steps(nodes[key])]
    layouts = {tuple(nodes[key]) for key in groups}
    if not episodes and len(groups) > 1 and len(layouts) == 1:
        episodes = groups  # Their columns have no names that we know, but they are all alike.
    numbered = grouped([key for key in nodes if key not in groups])
    taken = {*groups, *(name for members in numbered.values() for name in members.values())}
    attrs |= hdf5.read_small({key: node for key, node in nodes.items() if key not in taken})
    described = _described_beside(location)

    def in_group(key: str) -> Bundle:
        own = {"group": key} | hdf5.attributes(root[key]) | described.get(key, {})
        return _arrays(hdf5.arrays(root[key]), attrs | own, choices)

    def with_number(members: dict[str, str]) -> Bundle:
        return _arrays({own: root[name] for own, name in members.items()}, attrs, choices)

    if episodes:
        return {key: partial(in_group, key) for key in episodes}
    return {key: partial(with_number, members) for key, members in numbered.items()}


def _described_beside(location: Location) -> dict[str, dict[str, Any]]:
    """By group, what ManiSkill says of each episode in a JSON file of the same name."""
    file = location.parent / f"{location.name.rpartition('.')[0]}.json"
    described = described_in(file) if file.exists() else {}
    with read_errors(file):
        episodes = described.pop("episodes", [])
        listed = episodes if isinstance(episodes, list) else []
        numbered = [x for x in listed if isinstance(x, dict) and "episode_id" in x]
        return {f"traj_{episode['episode_id']}": described | episode for episode in numbered}


def _arrays(arrays: dict[str, Any], attrs: dict[str, Any], choices: Choices) -> Bundle:
    bundle = Bundle(attrs=dict(attrs))
    for name, array in arrays.items():
        if array.shape and array.dtype.names:
            bundle.add(name, f"{name!r} in {array.file.filename}", hdf5.read_all(array, choices))
        elif array.shape and not name.startswith("metadata/"):
            label = f"{name!r} in {array.file.filename}"
            bundle.columns[name] = LazyRows(
                label, array.shape, array.dtype, _reader(array, choices)
            )
        elif "/policy/" not in name:  # D4RL keeps the weights that made the data there.
            bundle.attrs |= hdf5.read_small({name.removeprefix("metadata/"): array})
    return bundle


def _reader(array: Any, choices: Choices) -> Any:
    chunked: list[flat.ChunkReader] = []

    def between(start: int, stop: int) -> Any:
        if not chunked:
            hdf5.check_written(array, choices)
            rows_in_block = _BLOCK_BYTES * len(array) // (array.nbytes or 1)
            rows = array.chunks[0] if array.chunks else rows_in_block
            chunked.append(flat.ChunkReader(array, max(rows, 1), array.__getitem__))
        return hdf5.convert_rows(chunked[0](start, stop) if start < stop else array[:0])

    return between
