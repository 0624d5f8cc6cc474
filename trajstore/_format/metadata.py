"""What describes a whole store: JSON values, of which `names` labels the elements of columns."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from trajstore._columns.cells import to_json
from trajstore._columns.schema import Schema, expand, flatten
from trajstore.errors import ArgumentTypeError, SchemaError

MAX_BYTES = 4 << 20
PLAN = "import"
"""The key under which an imported store keeps the plan of its import."""

Metadata = Mapping[str, Any]


def apply_patch(old: Metadata, patch: Any, schema: Schema) -> dict[str, Any]:
    """`old` with a JSON merge patch: mappings are merged at every level, and None removes a key."""
    if not isinstance(patch, Mapping):
        raise ArgumentTypeError(f"metadata must be a mapping, not {type(patch).__name__}")
    try:
        plain = json.loads(to_json(patch))
    except ValueError as error:
        raise SchemaError(f"metadata {error}") from None
    if plain.get("names") is not None:
        plain["names"] = _checked_names(plain["names"], schema)
    new = _merge_patch(old, plain)
    if len(json.dumps(new)) > MAX_BYTES:
        raise SchemaError(f"metadata may take {MAX_BYTES >> 20} MiB as JSON, and this takes more")
    return new


def _merge_patch(old: Any, patch: Metadata) -> dict[str, Any]:
    new = dict(old) if isinstance(old, Mapping) else {}
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = _merge_patch(new.get(key), value) if isinstance(value, Mapping) else value
    return new


def _checked_names(given: Any, schema: Schema) -> dict[str, Any]:
    """The `names` by column path, checked against the schema if the store has one yet."""
    if not isinstance(given, Mapping):
        raise SchemaError("names must map columns to lists, as in {'action': ['x', 'y']}")
    by_column = flatten(given)
    for name, labels in by_column.items():
        if labels is None:
            continue
        if not _are_labels(labels):
            raise SchemaError(f"the names of {name!r} must be a list of texts that all differ")
        if schema and expand(name, schema) != [name]:
            raise SchemaError(f"names are for the elements of one column, but {name!r} is a group")
        if schema and not _labels_fit(labels, name, schema):
            raise SchemaError(f"column {name!r} holds {schema[name]}, not {len(labels)} elements")
    return by_column


def _are_labels(labels: Any) -> bool:
    are_texts = isinstance(labels, list) and all(isinstance(label, str) for label in labels)
    return are_texts and len(set(labels)) == len(labels)


def _labels_fit(labels: Any, name: str, schema: Schema) -> bool:
    is_tensor = name in schema and schema[name].kind == "tensor"
    return is_tensor and _are_labels(labels) and len(labels) == math.prod(schema[name].shape)


def element_names(metadata: Metadata, schema: Schema) -> dict[str, list[str]]:
    """The metadata's names for the elements of columns, where they fit `schema`."""
    names = metadata.get("names")
    listed = names.items() if isinstance(names, Mapping) else ()
    return {name: labels for name, labels in listed if _labels_fit(labels, name, schema)}


def check_element_order(
    sources: Iterable[tuple[str, Mapping[str, list[str]]]], advice: str
) -> None:
    """Raise if the sources have the elements of a column, such as joints, in different orders.

    Each source is its name for the message, and its `element_names`.
    """
    seen: dict[str, dict[tuple[str, ...], str]] = {}  # By column: each order, and its first source.
    for source, named in sources:
        for name, labels in named.items():
            if tuple(labels) in seen.setdefault(name, {}):
                continue
            for earlier, other in seen[name].items():
                if (label := _misplaced(labels, earlier)) is not None:
                    raise SchemaError(
                        f"{source} has {label!r} at {name}[{labels.index(label)}], and {other} "
                        f"at {name}[{earlier.index(label)}]: {advice}"
                    )
            seen[name][tuple(labels)] = source


def _misplaced(labels: Sequence[str], earlier: Sequence[str]) -> str | None:
    """A label that both have, at different positions. If widths differ, only the order counts."""
    shared = set(labels) & set(earlier)
    if len(labels) != len(earlier):
        labels, earlier = ([x for x in each if x in shared] for each in (labels, earlier))
    positions = {label: position for position, label in enumerate(earlier)}
    own = {label: position for position, label in enumerate(labels)}
    return next((x for x in labels if x in shared and own[x] != positions[x]), None)


def fit_to_schema(
    metadata: Metadata, schema: Schema, renamed: Mapping[str, str] = {}
) -> dict[str, Any]:
    """`metadata` with `names` and `depth` moved to the `renamed` columns, and cut to fit."""
    if isinstance(depth := metadata.get("depth"), Mapping):
        touched = {*renamed, *renamed.values()}
        kept = {name: x for name, x in depth.items() if name not in touched}
        moved = {new: depth[name] for name, new in renamed.items() if name in depth}
        metadata = {**metadata, "depth": kept | moved}
    if not schema or not isinstance(metadata.get("names"), Mapping):
        return dict(metadata)
    moved = {renamed.get(name, name): labels for name, labels in metadata["names"].items()}
    names = element_names({"names": moved}, schema)
    others = {key: value for key, value in metadata.items() if key != "names"}
    return others | {"names": names} if names else others


def without_plan(metadata: Metadata) -> dict[str, Any]:
    """`metadata` for an export or a merged store, of which an import's plan would be untrue."""
    return {key: value for key, value in metadata.items() if key != PLAN}


def common_metadata(each: list[Metadata]) -> tuple[dict[str, Any], list[str]]:
    """The metadata on which several stores do not differ, and the keys on which they do."""
    common, disputed = {}, []
    for key in dict.fromkeys(key for metadata in each for key in metadata):
        found = [metadata[key] for metadata in each if key in metadata]
        if all(isinstance(value, Mapping) for value in found):
            common[key], below = common_metadata(found)
            disputed += [f"{key}/{path}" for path in below]
        elif all(value == found[0] for value in found[1:]):
            common[key] = found[0]
        else:
            disputed.append(key)
    return common, disputed


def with_stride(values: Metadata, stride: int) -> dict[str, Any]:
    """Metadata or attributes whose `fps` is that of every n-th step. A `stride` of 0 removes it."""
    rate = values.get("fps")
    if stride == 1 or not isinstance(rate, int | float):
        return dict(values)
    if not stride:
        return {key: value for key, value in values.items() if key != "fps"}
    return {**values, "fps": rate / stride if rate % stride else rate // stride}
