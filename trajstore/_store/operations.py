"""Calls on whole stores."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from trajstore._errors import ArgumentTypeError, SchemaError
from trajstore._segment.schema import Schema, listing
from trajstore._storage import storage_at
from trajstore._storage.place import PathLike
from trajstore._store.store import Store, open
from trajstore._store.view import View
from trajstore._writing import copying, job
from trajstore._writing.mapping import Mapped


def merge(
    sources: Iterable[View | PathLike],
    dest: PathLike,
    *,
    encodings: Mapping[str, Any] | None = None,
    workers: int | Literal["ray"] = 1,
    storage_options: Mapping[str, Any] | None = None,
) -> Store:
    """A new store with the episodes of each store, view or path in turn, numbered from 0.

    They must have the same columns. The keywords are those of `View.map`.
    """
    if isinstance(sources, View | str) or not isinstance(sources, Iterable):
        raise ArgumentTypeError("merge takes a list of stores, views or paths")
    views = [
        x if isinstance(x, View) else open(x, storage_options=storage_options) for x in sources
    ]
    selections = tuple(view._selection for view in views if len(view))
    for other in selections[1:]:
        if names := _differences(selections[0].schema, other.schema):
            raise SchemaError(
                f"{selections[0].source.storage.url} and {other.source.storage.url} disagree on "
                f"the columns {listing(names)}: make them alike with select, drop or map"
            )
    work = Mapped(selections, None, sum(len(one.episodes) for one in selections))
    trusted = any(one.source.options.trusted for one in selections)
    return Store(
        job.run(work, job.Target.of(dest, storage_options, encodings, workers), trusted), None
    )


def _differences(first: Schema, second: Schema) -> list[str]:
    """Frames may be images in one and tensors in the other: nothing is lost either way."""
    described = [
        {n: (x._is_array or x.kind, x.dtype, x.shape, x.final) for n, x in schema.items()}
        for schema in (first, second)
    ]
    return sorted({name for name, _ in described[0].items() ^ described[1].items()})


def remove(path: PathLike, *, storage_options: Mapping[str, Any] | None = None) -> None:
    """Delete a store, finished or not. Anything else is refused, and other files in it stay."""
    copying.remove(storage_at(path, storage_options))
