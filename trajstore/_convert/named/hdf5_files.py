"""Opens an HDF5 file as a bundle, with a group for each episode if it is laid out so."""

import json
from contextlib import ExitStack
from functools import partial
from typing import Any

from trajstore._convert import flat, hdf5
from trajstore._convert.named import groups
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.reader import Choices, read_errors
from trajstore._storage.location import Location

_BLOCK_BYTES = 1 << 20


def opened(location: Location, choices: Choices) -> Bundle:
    def episode(key: str) -> Bundle:
        members = found.episodes[key]
        own = hdf5.attributes(found.root[key]) if "" in members else {}
        arrays = groups.arrays_of(members, hdf5.member, hdf5.arrays)
        return _arrays(arrays, common | {"group": key} | own | described.get(key, {}), choices)

    with ExitStack() as stack:
        root = stack.enter_context(hdf5.open_file(location))
        found = groups.find(root, hdf5.member)
        attrs = hdf5.attributes(root) | hdf5.attributes(found.root)
        bundle = Bundle(attrs=attrs)
        if found.may_be_agents or not found.episodes:
            bundle = _arrays(groups.unwrapped(hdf5.arrays(found.root)), attrs, choices)
        if found.episodes:
            common, described = attrs | hdf5.read_small(found.others), _described_beside(location)
            bundle.groups = {key: partial(episode, key) for key in found.episodes}
        bundle.close = stack.pop_all().close
    return bundle


def described_in(file: Location) -> dict[str, Any]:
    with read_errors(file):
        described = json.loads(file.read())
    return described if isinstance(described, dict) else {file.name[:-5]: described}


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
