"""Checks the arguments of `map` and `copy`, and prepares the job that makes the new store."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from trajstore._arrays import integer
from trajstore._read.selection import Selection
from trajstore._read.source import Source
from trajstore._storage import Storage, storage_at
from trajstore._storage.location import PathLike
from trajstore._write import copying, jobs, mapping
from trajstore.errors import ArgumentTypeError


class NewStore(NamedTuple):
    """A job that has not begun, and where it will write."""

    storage: Storage
    job: Callable[[], Source]


def mapped(
    selection: Selection,
    fn: mapping.Function,
    target: jobs.Target,
    max_steps: int | None,
    optional: Any,
    signals: Any,
    resume: bool,
) -> NewStore:
    if not callable(fn):
        raise ArgumentTypeError(f"map takes a function of an episode, not {fn!r}")
    count = len(selection.episodes)
    if max_steps is not None:
        last = selection.ends.searchsorted(integer("max_steps", max_steps, 1))
        count = min(count, int(last) + 1)
    work = mapping.MapWork((selection,), fn, count)
    target = mapping.with_declarations(target, [selection], optional, signals)
    target = target._replace(metadata=selection.state.settings.metadata)
    return NewStore(target.storage, partial(mapping.map_episodes, work, target, bool(resume)))


def copy_of_view(selection: Selection, dest: PathLike, storage_options: Any) -> NewStore:
    selection = replace(selection, undecoded=frozenset())
    work = mapping.MapWork((selection,), None, len(selection.episodes))
    target = mapping.with_declarations(jobs.Target.of(dest, storage_options, None, 1), [selection])
    settings = selection.state.settings
    target = target._replace(copied_configs=settings.encodings, metadata=settings.metadata)
    return NewStore(target.storage, partial(jobs.run, work, target, selection.source.options))


def copy_of_store(selection: Selection, dest: PathLike, storage_options: Any) -> NewStore:
    storage = storage_at(dest, storage_options)
    job = partial(copying.copy_store, selection.source, selection.state, storage)
    return NewStore(storage, job)
