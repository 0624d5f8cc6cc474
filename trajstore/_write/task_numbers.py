"""Keeps `task_index` and `subtask_index` in step with their texts, through edits and merges.

A task's text is in the column `task`. A subtask's is in the metadata's list `subtasks`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Column, Schema
from trajstore._read.selection import Selection, read_blocks, rows_per_block
from trajstore.episode import Episode
from trajstore.errors import SchemaError

TASK, TASK_INDEX, SUBTASK_INDEX = "task", "task_index", "subtask_index"

_TEXT_BYTES = 200  # About what a step's text takes in memory.


def has_numbered_tasks(schema: Schema) -> bool:
    return TASK in schema and kind_of(schema[TASK]).is_text and _is_index(schema.get(TASK_INDEX))


def _is_index(column: Column | None) -> bool:
    """Whether `column` has one integer a step."""
    if column is None or column.kind != "tensor" or column.shape not in ((), (1,)):
        return False
    return kind_of(column).numpy_dtype.kind in "iu"


def numbers_for(selection: Selection, texts: Iterable[str]) -> dict[str, int]:
    """A `task_index` for each of `texts`: the one that it has in `selection`, or else a new one."""
    first_steps = _first_steps(selection, TASK_INDEX)
    ids, steps = np.array(list(first_steps.values()), np.int64).T
    schema = {TASK: selection.schema[TASK]}
    known = selection.source.read_spans(selection.state, schema, ids, steps, steps + 1)[TASK]
    numbers, highest = dict(zip(known, first_steps, strict=True)), max(first_steps)
    for text in texts:
        if text not in numbers:
            numbers[text] = highest = highest + 1
    return numbers


def _first_steps(selection: Selection, name: str) -> dict[int, tuple[int, int]]:
    """For each number in a column, an episode and step that has it."""
    found: dict[int, tuple[int, int]] = {}
    column = selection.schema[name]
    for block in read_blocks(selection, {name: column}, rows_per_block(column._row_bytes)):
        numbers, rows = np.unique(block.columns[name], return_index=True)
        for number, row in zip(numbers.tolist(), rows.tolist(), strict=True):
            found.setdefault(number, (block.episode[row], block.step[row]))
    return found


@dataclass(frozen=True)
class Renumbering:
    """The numbers that the tasks and subtasks of some sources get in their merge."""

    tasks: Mapping[str, int]
    """By text. Empty if no `task_index` changes."""
    subtasks: Sequence[Mapping[int, int]]
    """For each source, the new `subtask_index` for each old one that changes."""
    metadata: Mapping[str, Any]
    """What takes the place of the sources' own metadata."""

    @classmethod
    def of(cls, sources: Sequence[Selection]) -> Self:
        return cls(_merged_tasks(sources), *_merged_subtasks(sources))

    def identity(self) -> list[Any]:
        """What must be the same for a merge to resume."""
        changes: list[Mapping[Any, int]] = [self.tasks, *self.subtasks]
        return [[list(numbers.items()) for numbers in changes]] if any(changes) else []

    def function_for(self, source: int) -> Callable[[Episode], Episode] | None:
        """What renumbers an episode of a source. None if it stays as it is."""
        subtasks = self.subtasks[source]
        return partial(_renumbered, self.tasks, subtasks) if self.tasks or subtasks else None


def _renumbered(tasks: Mapping[str, int], subtasks: Mapping[int, int], episode: Episode) -> Episode:
    columns, finals = dict(episode._items_to_store()), dict(episode._finals_to_store())

    def replace_numbers(name: str, numbers: list[int], final: int) -> None:
        old = episode[name]
        if max([*numbers, final]) > np.iinfo(old.dtype).max:
            raise SchemaError(f"the merged numbers of {name!r} do not fit its dtype {old.dtype}")
        columns[name] = np.array(numbers, old.dtype).reshape(old.shape)
        if name in finals:
            finals[name] = np.full(old.shape[1:], final, old.dtype)

    if tasks:
        numbers = [tasks[text] for text in episode[TASK]]
        last = tasks.get(episode.final[TASK], numbers[-1]) if TASK in finals else numbers[-1]
        replace_numbers(TASK_INDEX, numbers, last)
    if subtasks:
        old = episode[SUBTASK_INDEX].ravel().tolist()
        last = np.ravel(episode.final.get(SUBTASK_INDEX, old[-1])).item()
        replace_numbers(SUBTASK_INDEX, [subtasks.get(x, x) for x in old], subtasks.get(last, last))
    return Episode(columns, finals, episode.attrs, complete=episode.complete)


def _assign(wishes: Iterable[tuple[Hashable, int]]) -> dict[Any, int]:
    """A number of its own for each key: the first that it had, or a new one if that is taken."""
    numbers: dict[Hashable, int] = {}
    taken, highest = set(), -1
    for key, wish in wishes:
        if key not in numbers:
            numbers[key] = number = highest + 1 if wish in taken else wish
            taken.add(number)
            highest = max(highest, number)
    return numbers


def _merged_tasks(sources: Sequence[Selection]) -> dict[str, int]:
    if not sources or not has_numbered_tasks(sources[0].schema):
        return {}
    pairs = [pair for source in sources for pair in _texts_and_numbers(source)]
    numbers = _assign(pairs)
    return {} if all(numbers[text] == number for text, number in pairs) else numbers


def _texts_and_numbers(selection: Selection) -> list[tuple[str, int]]:
    """Each `task` and `task_index` that some step has, by number."""
    schema = {name: selection.schema[name] for name in (TASK, TASK_INDEX)}
    pairs: set[tuple[int, str]] = set()
    for block in read_blocks(selection, schema, rows_per_block(_TEXT_BYTES)):
        numbers = block.columns[TASK_INDEX].ravel().tolist()
        pairs.update(zip(numbers, block.columns[TASK], strict=True))
    return [(text, number) for number, text in sorted(pairs)]


def _merged_subtasks(sources: Sequence[Selection]) -> tuple[list[dict[int, int]], dict[str, Any]]:
    """The changes to each source's `subtask_index`, and the metadata with the merged texts."""
    lists = [_subtask_texts(source) for source in sources]
    if len(set(lists)) < 2 or not _is_index(sources[0].schema.get(SUBTASK_INDEX)):
        return [{} for _ in sources], {}
    # A subtask is known by its text. One without a text must not get another's, so it is known by
    # its list and number. A negative number stands for no subtask, and stays.
    keys: list[dict[int, Hashable]] = []
    for source, texts in zip(sources, lists, strict=True):
        used = sorted(number for number in _first_steps(source, SUBTASK_INDEX) if number >= 0)
        named = {number: text for number, text in enumerate(texts) if text is not None}
        keys.append({**named, **{x: (lists.index(texts), x) for x in used if x not in named}})
    wishes = [(key, number) for by_number in keys for number, key in by_number.items()]
    numbers = _assign(sorted(wishes, key=lambda wish: not isinstance(wish[0], str)))
    changes = [{old: numbers[key] for old, key in x.items() if numbers[key] != old} for x in keys]
    text_of = {number: key for key, number in numbers.items() if isinstance(key, str)}
    return changes, {"subtasks": list(map(text_of.get, range(max(text_of, default=-1) + 1)))}


def _subtask_texts(selection: Selection) -> tuple[str | None, ...]:
    listed = selection.state.settings.metadata.get("subtasks")
    is_list = isinstance(listed, list) and all(isinstance(text, str | None) for text in listed)
    return tuple(listed or ()) if is_list else ()
