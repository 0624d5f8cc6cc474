"""Finds a source's data files, and opens a file or a folder as a `Bundle` of columns.

NumPy's and torch's files are read here. tables.py and hdf5_files.py read the others.
"""

import gzip
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from os.path import commonprefix
from typing import Any

import numpy as np

from trajstore._columns.schema import flatten
from trajstore._convert import hdf5
from trajstore._convert.named import groups, hdf5_files, json_rows, tables
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.named.camera_files import Cameras
from trajstore._convert.numpy_files import NpzFile, load_npy
from trajstore._convert.reader import Choices, files_in, list_names, read_errors
from trajstore._storage.location import Location
from trajstore.errors import UnsupportedError

TORCH_SUFFIXES = (".pt", ".pth")
SUFFIXES = (".npz", ".npy", *hdf5.SUFFIXES, *tables.SUFFIXES, *TORCH_SUFFIXES)

_PROBED_BYTES = 16 << 20


def data_files(location: Location) -> list[Location]:
    """The files of arrays or tables at a location. `.json` counts only where there is no other."""
    files = files_in(location, *SUFFIXES)
    plain = [] if files else files_in(location, *tables.PLAIN_JSON)
    if not plain or plain == [location]:
        return files or plain
    # Files whose names differ only in numbers are alike, though some may have only one row.
    series = defaultdict(list)
    for file in plain:
        series[re.sub("[0-9]+", "0", file.name)].append(file)
    return [file for alike in series.values() if any(map(_has_rows, alike[:2])) for file in alike]


def episode_folders(location: Location) -> list[Location]:
    """The subfolders, except those such as `videos`, which have neither a number nor steps."""
    folders = [location / name for name in list_names(location) if (location / name).is_folder()]
    return [x for x in folders if re.search("[0-9]", x.name) or data_files(x)]


def cameras_of(source: Location, first: Location) -> Cameras:
    """Those in the `source` that the user named, whose steps are in files like those at `first`."""
    names = [file.name.lower() for file in data_files(first)]
    known = SUFFIXES + tables.PLAIN_JSON
    return Cameras(source, tuple(x for x in known if any(name.endswith(x) for name in names)))


def _has_rows(file: Location) -> bool:
    with read_errors(file), file.open() as stream:
        unpacked = gzip.GzipFile(fileobj=stream) if file.name.lower().endswith(".gz") else stream
        return bool(json_rows.ROWS.match(unpacked.read(_PROBED_BYTES)))


def opened(
    location: Location, choices: Choices, parsed: tables.Parsed, array_name: str | None = None
) -> Bundle:
    """The array in a `.npy` file is named after the file, unless it is given a name."""
    with read_errors(location):
        name = location.name.lower()
        if location.is_folder():
            shards = tables.shards_in(location)
            return tables.opened(shards, parsed) if shards else _folder(location, choices, parsed)
        if name.endswith(tables.SUFFIXES + tables.PLAIN_JSON):
            return tables.opened([location], parsed)
        if name.endswith(TORCH_SUFFIXES):
            return _torch(location)
        if name.endswith(".npy"):
            bundle = Bundle()
            bundle.add(array_name or location.name[:-4], str(location), load_npy(location))
            return bundle
        return _npz(location) if name.endswith(".npz") else hdf5_files.opened(location, choices)


def _folder(location: Location, choices: Choices, parsed: tables.Parsed) -> Bundle:
    """Its files hold different columns of the same steps, and its JSON files describe them."""
    joined = Bundle()
    with ExitStack() as stack:
        files = data_files(location)
        for file in files:
            part = opened(file, choices, parsed)
            stack.callback(part.close)
            if part.groups or part.columns.keys() & joined.columns.keys():
                raise UnsupportedError(
                    f"{location} has several files of the same columns: name one"
                )
            for rows in part.columns.values():
                rows.between = read_errors(file)(rows.between)
            joined.columns |= part.columns
            joined.attrs |= part.attrs
        for file in files_in(location, ".json"):
            if file in files:
                continue
            if (start := json_rows.ROWS.match(file.read())) and b"[" not in start[2][:1]:
                joined.left_out[str(file)] = f"it is JSON Lines, of another kind than {files[0]}"
            else:
                joined.attrs |= hdf5_files.described_in(file)
        joined.close = stack.pop_all().close
    joined.columns = _without_prefix(joined.columns)
    return joined


def _without_prefix(columns: dict[str, LazyRows]) -> dict[str, LazyRows]:
    """Files such as `hopper_state.npy` and `hopper_action.npy` all begin with the run's name."""
    shared = commonprefix(list(columns))  # noqa: RUF071 (These are names, and no paths.)
    prefix = shared[: shared.rfind("_") + 1]
    shortened = {name.removeprefix(prefix): rows for name, rows in columns.items()}
    return shortened if groups.has_steps(shortened) else columns


def _npz(location: Location) -> Bundle:
    archive = NpzFile(location)
    bundle = Bundle(close=archive.close)
    for name, shape in archive.shapes.items():
        if shape:
            label, dtype = f"{name!r} in {location}", archive.dtypes[name]
            rows = partial(archive.rows, name)
            bundle.columns[name] = LazyRows(label, shape, dtype, rows, is_pickle=dtype.hasobject)
        else:
            bundle.attrs[name] = archive.array(name)
    return groups.with_groups(bundle)


def _torch(location: Location) -> Bundle:
    import pickle

    import torch

    with location.open() as file:
        try:
            saved = torch.load(file, "cpu", weights_only=True)
        except (pickle.UnpicklingError, EOFError):
            saved = None
    if isinstance(saved, list | tuple) and all(isinstance(x, Mapping) for x in saved):
        saved = {f"episode_{number}": episode for number, episode in enumerate(saved)}
    if not isinstance(saved, Mapping):
        raise UnsupportedError(
            f"{location} is a pickle of more than named tensors, which can run code. If you trust "
            "it, load it yourself and give its episodes to store.extend()"
        )
    named = flatten({str(key): value for key, value in saved.items()})
    are_episodes = any(map(_is_ragged, named.values()))
    bundle = Bundle()
    for name, value in named.items():
        if are_episodes and isinstance(value, list):
            for number, part in enumerate(value):
                bundle.add(f"{number}/{name}", f"{name!r} in {location}", _as_array(part))
        else:
            bundle.add(name, f"{name!r} in {location}", _as_array(value))
    return groups.with_groups(bundle)


def _is_ragged(value: Any) -> bool:
    """Whether it is a list of tensors that have different lengths."""
    return isinstance(value, list) and len({getattr(x, "shape", ())[:1] for x in value}) > 1


def _as_array(value: Any) -> Any:
    import torch

    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    # NumPy has no bfloat16, and float32 holds each of its values.
    return (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
