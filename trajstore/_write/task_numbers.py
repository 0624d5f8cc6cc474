"""Keeps `task_index` and `subtask_index` in step with their texts, through edits and merges.

A task's text is in the column `task`. A subtask's is in the metadata's list `subtasks`.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import PRESENT, Column, Schema, presence_columns
from trajstore._read.selection import Selection, read_blocks, rows_per_block
from trajstore.episode import Episode
from trajstore.errors import SchemaError

TASK, TASK_INDEX, SUBTASK_INDEX = "task", "task_index", "subtask_index"

_TEXT_BYTES = 200  # About what a step's text takes in memory.


def has_numbered_tasks(schema: Schema) -> bool:
    has_texts = TASK in schema and kind_of(schema[TASK]).is_text and not schema[TASK].clock
    return has_texts and _is_index(schema.get(TASK_INDEX))


def _is_index(column: Column | None) -> bool:
    """Whether `column` has one integer a step."""
    if column is None or column.kind != "tensor" or column.shape not in ((), (1,)) or column.clock:
        return False
    return kind_of(column).numpy_dtype.kind in "iu"


def numbers_for(selection: Selection, texts: Iterable[str]) -> dict[str, int]:
    """A `task_index` for each of `texts`: the one that it has in `selection`, or else a new one."""
    first_steps = _first_steps(selection, TASK_INDEX)
    ids, steps = np.array(list(first_steps.values()), np.int64).reshape(-1, 2).T
    schema = {TASK: selection.schema[TASK]}
    known = selection.source.read_spans(selection.state, schema, ids, steps, steps + 1)[TASK]
    numbers, highest = dict(zip(known, first_steps, strict=True)), max(first_steps, default=-1)
    for text in texts:
        if text not in numbers:
            numbers[text] = highest = highest + 1
    return numbers


def _first_steps(selection: Selection, name: str) -> dict[int, tuple[int, int]]:
    """For each number in a column, an episode and step that has it."""
    found: dict[int, tuple[int, int]] = {}
    column = selection.schema[name]
    schema = {name: column} | presence_columns({name: column})
    for block in read_blocks(selection, schema, rows_per_block(column._row_bytes)):
        present = _present_rows(block.columns, name)
        numbers, firsts = np.unique(block.columns[name][present], return_index=True)
        for number, row in zip(numbers.tolist(), present[firsts].tolist(), strict=True):
            found.setdefault(number, (block.episode[row], block.step[row]))
    return found


def _present_rows(columns: Mapping[str, Array], *names: str) -> Ints:
    """The rows of a block in which all the columns `names` have a value."""
    present = np.ones(len(columns[names[0]]), bool)
    for name in names:
        present &= columns.get(PRESENT + name, True)
    return np.flatnonzero(present)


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
        if episode._schema[name].optional:
            present = episode.present(name)
            columns[name] = [
                x if is_there else None for x, is_there in zip(columns[name], present, strict=True)
            ]
        if name in finals and episode.final[name] is not None:
            finals[name] = np.full(old.shape[1:], final, old.dtype)

    if tasks and has_numbered_tasks(episode._schema):
        old = episode[TASK_INDEX].ravel().tolist()
        steps = zip(episode[TASK], episode.present(TASK), old, strict=True)
        numbers = [tasks.get(text, x) if has_text else x for text, has_text, x in steps]
        last = tasks.get(episode.final[TASK], numbers[-1]) if TASK in finals else numbers[-1]
        replace_numbers(TASK_INDEX, numbers, last)
    if subtasks and SUBTASK_INDEX in episode:
        old = episode[SUBTASK_INDEX].ravel().tolist()
        final = episode.final.get(SUBTASK_INDEX)
        last = old[-1] if final is None else np.ravel(final).item()
        replace_numbers(SUBTASK_INDEX, [subtasks.get(x, x) for x in old], subtasks.get(last, last))
    return Episode(columns, finals, episode.attrs, complete=episode.complete)


def _unique_numbers(old_numbers: Iterable[tuple[Hashable, int]]) -> dict[Any, int]:
    """A number of its own for each key: the first that it had, or a new one if that is taken."""
    numbers: dict[Hashable, int] = {}
    taken, highest = set(), -1
    for key, old in old_numbers:
        if key not in numbers:
            numbers[key] = number = highest + 1 if old in taken else old
            taken.add(number)
            highest = max(highest, number)
    return numbers


def _merged_tasks(sources: Sequence[Selection]) -> dict[str, int]:
    numbered = [source for source in sources if has_numbered_tasks(source.schema)]
    pairs = [pair for source in numbered for pair in _texts_and_numbers(source)]
    numbers = _unique_numbers(pairs)
    return {} if all(numbers[text] == number for text, number in pairs) else numbers


def _texts_and_numbers(selection: Selection) -> list[tuple[str, int]]:
    """Each `task` and `task_index` that some step has, by number."""
    schema = {name: selection.schema[name] for name in (TASK, TASK_INDEX)}
    pairs: set[tuple[int, str]] = set()
    schema |= presence_columns(schema)
    for block in read_blocks(selection, schema, rows_per_block(_TEXT_BYTES)):
        present = _present_rows(block.columns, TASK, TASK_INDEX)
        numbers = block.columns[TASK_INDEX][present].ravel().tolist()
        pairs.update(zip(numbers, block.columns[TASK][present], strict=True))
    return [(text, number) for number, text in sorted(pairs)]


def _merged_subtasks(sources: Sequence[Selection]) -> tuple[list[dict[int, int]], dict[str, Any]]:
    """The changes to each source's `subtask_index`, and the metadata with the merged texts."""
    lists = [_subtask_texts(source) for source in sources]
    has_index = [_is_index(source.schema.get(SUBTASK_INDEX)) for source in sources]
    if len(set(lists)) < 2 or not any(has_index):
        return [{} for _ in sources], {}
    # A subtask is known by its text. One without a text must not get another's, so it is known by
    # its list and number. A negative number stands for no subtask, and stays.
    keys: list[dict[int, Hashable]] = []
    for source, texts, is_numbered in zip(sources, lists, has_index, strict=True):
        first_steps = _first_steps(source, SUBTASK_INDEX) if is_numbered else {}
        used = sorted(number for number in first_steps if number >= 0)
        named = {number: text for number, text in enumerate(texts) if text is not None}
        keys.append({**named, **{x: (lists.index(texts), x) for x in used if x not in named}})
    old_numbers = [(key, number) for by_number in keys for number, key in by_number.items()]
    numbers = _unique_numbers(sorted(old_numbers, key=lambda old: not isinstance(old[0], str)))
    changes = [{old: numbers[key] for old, key in x.items() if numbers[key] != old} for x in keys]
    text_of = {number: key for key, number in numbers.items() if isinstance(key, str)}
    return changes, {"subtasks": list(map(text_of.get, range(max(text_of, default=-1) + 1)))}


def _subtask_texts(selection: Selection) -> tuple[str | None, ...]:
    listed = selection.state.settings.metadata.get("subtasks")
    is_list = isinstance(listed, list) and all(isinstance(text, str | None) for text in listed)
    return tuple(listed or ()) if is_list else ()
