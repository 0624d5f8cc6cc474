"""Gives the episodes of every format the same column names, layout and kinds of values."""

import base64
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._columns import sparse, stills, values
from trajstore._columns.cells import MAX_JSON_DEPTH
from trajstore._columns.schema import Column, is_under
from trajstore._columns.validator import common_length
from trajstore._columns.values import StoredValues
from trajstore._convert import flat
from trajstore._convert.reader import Leaf, SourceRecord
from trajstore._display import format_names, keyword
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, SchemaError

FLAG_NAMES = {
    "terminated": "terminated terminations terminals terminal is_terminal terminateds "
    "termination is_terminated next.terminated",
    "truncated": "truncated truncations timeouts timeout truncateds truncation is_truncated trunc "
    "truncs time_outs time_out timed_out next.truncated",
    "done": "done dones is_done dones_float next.done",
}
"""What sources call the flags on an episode's last step, by their names in a store.

`terminated` marks a terminal state, and `truncated` a time limit. `done` marks either.
"""
_STANDARD = {
    "observation": "observations obs",
    "action": "actions",
    "reward": "rewards next.reward",
    **FLAG_NAMES,
}


def standard_names(names: Collection[str]) -> dict[str, str]:
    """The store's name for each of a source's columns. No two get the same name."""
    roots = {name.partition("/")[0] for name in names}
    renamed = {}
    for standard, others in _STANDARD.items():
        if standard not in roots and (found := [x for x in others.split() if x in roots]):
            renamed[found[0]] = standard
    result = {}
    for name in names:
        root, *keys = name.split("/")
        # A leading underscore is reserved, so it moves to the end.
        keys = [renamed.get(root, root), *keys]
        result[name] = "/".join(key.lstrip("_") + "_" if key[:1] == "_" else key for key in keys)
    if len(set(result.values())) < len(result):
        raise SchemaError("two of its columns differ only in where their underscores are")
    return result


def apply_renames(
    names: Collection[str], paths: Mapping[str, str], source: object
) -> dict[str, str]:
    """The new name of each column, given new names for some `paths`.

    Unless `source` is None, a path that matches no column is an error, which names `source`.
    """
    result = {name: name for name in names}
    for path in sorted(paths, key=len):
        under = [name for name in names if is_under(name, path)]
        if not under and source is not None:
            raise ArgumentError(
                f"{keyword('rename')} names {path!r}, but {source} has only {format_names(names)}"
            )
        result |= {name: paths[path] + name.removeprefix(path) for name in under}
    if twice := [name for name, count in Counter(result.values()).items() if count > 1]:
        raise ArgumentError(f"{keyword('rename')} would give two columns the name {twice[0]!r}")
    return result


def pair_with_next(leaves: dict[str, Leaf], following: Mapping[str, str]) -> dict[str, Leaf]:
    """Attach each column's next values to it. `following` maps "obs" to "next_obs", say."""
    paired = dict(leaves)
    for name, leaf in leaves.items():
        for end in range(len(name) + 1):  # Each beginning of the name may be one of the paths.
            if (other := following.get(name[:end])) is None:
                continue
            if (twin := other + name[end:]) in paired and twin != name:
                paired[name] = replace(leaf, load_next=paired.pop(twin).load, next_name=twin)
    return paired


def terminal_flag(leaves: Mapping[str, Leaf]) -> Leaf | None:
    """`done and not truncated`, if `leaves` have both of those and no `terminated`."""
    if "done" not in leaves or "truncated" not in leaves:
        return None
    if any(is_under(name, "terminated") for name in leaves):
        return None

    def load() -> Bools:
        done, truncated = (_flag_of_each_step(name, leaves[name]) for name in ("done", "truncated"))
        common_length({"done": done, "truncated": truncated})
        # One time limit may hold for several agents, so the steps' axis is lined up.
        is_terminal: Bools = (done.T & ~truncated.T).T
        return is_terminal

    return Leaf(load)


def _flag_of_each_step(name: str, leaf: Leaf) -> Bools:
    rows = leaf.load()
    rows = _normalize_outcome(name, rows[:-1] if leaf.has_final else rows)
    if not isinstance(rows, np.ndarray) or rows.dtype != bool:
        raise SchemaError(f"{name!r} has other values than 0 and 1, so it is no flag")
    return rows


def with_gaps(name: str, rows: Any, is_present: Bools) -> Any:
    """An optional column that has the first of `rows` at the steps that are present."""
    count = int(is_present.sum())
    if isinstance(rows, np.ndarray):
        masked = np.ma.masked_array(np.zeros((len(is_present), *rows.shape[1:]), rows.dtype), True)
        masked[is_present] = rows[:count]
        return masked
    if not isinstance(rows, StoredValues):
        rows = as_column(name, values.infer(name, rows, 1, None, trusted=False), rows)
    cells = sparse.of_present(rows.rows[:count], is_present)
    return StoredValues(replace(rows.column, optional=True), cells)


def with_presence(rows: Any) -> tuple[Array, Bools]:
    """The rows as an array, with zeros or blanks for the absent ones, and which are present."""
    if isinstance(rows, np.ma.MaskedArray):
        return rows.data, ~flat.any_in_row(np.ma.getmaskarray(rows))
    if isinstance(rows, StoredValues) and rows.column.optional:
        read = sparse.values_read(rows.column, rows.rows)
        return sparse.spread(rows.column, read, rows.present), rows.present
    array = rows.rows if isinstance(rows, StoredValues) else np.asarray(rows)
    return array, np.ones(len(array), bool)


def find_resets(rows: Any, following: Any) -> Bools:
    """For each step but the last, whether its next value differs from the following row."""
    (rows, is_present), (following, has_next) = with_presence(rows), with_presence(following)
    are_texts = {rows.dtype.kind, following.dtype.kind} in ({"S"}, {"U"}, {"U", "O"})
    is_reset = np.ones(max(len(rows) - 1, 0), dtype=bool)
    if rows.shape != following.shape or (rows.dtype != following.dtype and not are_texts):
        return is_reset
    size = flat.rows_in_block(rows[:1].nbytes)
    for start in range(0, len(is_reset), size):
        a, b = rows[1:][start : start + size], following[:-1][start : start + size]
        differs = a != b
        if rows.dtype.kind in "fc":
            differs &= ~(np.isnan(a) & np.isnan(b))
        is_reset[start : start + size] = differs.any(axis=tuple(range(1, differs.ndim)))
    is_reset |= is_present[1:] != has_next[:-1]
    return is_reset


def to_episodes(
    record: SourceRecord, loaded: dict[str, Any], following: dict[str, Any]
) -> Iterator[Episode]:
    """The episode of a record, cut into several where next values show a reset.

    Args:
        loaded: The rows of each column, or one text for all of them.
        following: The next values of the columns that have them.
    """
    columns, finals = {}, {}
    for name, rows in loaded.items():
        rows = _normalize_outcome(name, rows)
        if name in record.leaves and record.leaves[name].has_final:
            rows, finals[name] = rows[:-1], rows[-1]
        elif name in record.leaves and (load_final := record.leaves[name].load_final):
            finals[name] = _normalize_outcome(name, load_final())[0]
        columns[name] = rows
    texts = {name: rows for name, rows in columns.items() if isinstance(rows, str)}
    if len(texts) == len(columns):
        raise ArgumentError(
            f"the source has {format_names(texts)} once an episode, so it does not count the "
            "steps: take another column too"
        )
    length = common_length({name: rows for name, rows in columns.items() if name not in texts})
    columns |= {name: [text] * length for name, text in texts.items()}
    is_cut = np.zeros(length - 1, dtype=bool)
    for name, rows in following.items():
        common_length({name: columns[name], f"next {name}": rows})
        is_cut |= find_resets(columns[name], rows)
    attrs = to_json(record.attrs)
    for start, stop in pairwise([0, *(np.flatnonzero(is_cut) + 1).tolist(), length]):
        is_last = stop == length
        final = {name: finals[name] if is_last else columns[name][stop] for name in finals}
        final |= {name: rows[stop - 1] for name, rows in following.items()}
        steps = {name: rows[start:stop] for name, rows in columns.items()}
        yield Episode(steps, final, attrs, complete=record.complete and is_last)


def _normalize_outcome(name: str, rows: Any) -> Any:
    """Make a reward or flag a scalar, and a flag a bool, where that changes no value."""
    if name not in ("reward", *FLAG_NAMES) or not isinstance(rows, np.ndarray):
        return rows
    rows = rows[:, 0] if rows.shape[1:] == (1,) else rows
    return rows != 0 if name in FLAG_NAMES and ((rows == 0) | (rows == 1)).all() else rows


def to_json(value: Any, depth: int = 0) -> Any:
    """Convert metadata to JSON values. Bytes that are not UTF-8 become `{"base64": ...}`."""
    if depth > MAX_JSON_DEPTH:
        raise RecursionError
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, Mapping):
        return {str(key): to_json(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item, depth + 1) for item in value]
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")  # As h5py gives text that is not UTF-8.
    if isinstance(value, bytes):
        [text] = decode_texts([value])
        return text if isinstance(text, str) else {"base64": base64.b64encode(value).decode()}
    return value if isinstance(value, int | float | None) else str(value)


def decode_texts(cells: list[bytes]) -> list[str] | list[bytes]:
    """The cells as text if all are UTF-8, and otherwise unchanged."""
    try:
        return [cell.decode() for cell in cells]
    except UnicodeDecodeError:
        return cells


def as_column(name: str, column: Column, cells: Any) -> StoredValues:
    """Store cells as a given kind of column, so that no episode has its kind inferred."""
    return StoredValues(column, values.store(name, column, cells, 1, trusted=False))


def frames(
    name: str, files: list[bytes], column: Column | None = None, bgr: bool = False
) -> StoredValues:
    """An image column that keeps JPEG or PNG files. By default the first file gives its shape."""
    column = column or values.infer(name, files[:1], 1, "image", trusted=False)
    return as_column(name, replace(column, bgr=bgr and column.shape[2:] == (3,)), files)


def are_frames(cells: list[Any]) -> bool:
    return bool(cells) and isinstance(cells[0], bytes) and stills.is_file(cells[0])
