"""Which chunks a read needs, and how threads share them. Pure arithmetic, with no loop."""

from typing import NamedTuple

import numpy as np

from trajstore._arrays import Ints, run_lengths, run_starts


class Plan(NamedTuple):
    """Each task decodes some chunks side by side and takes a stretch of the wanted rows from them.

    Neighbouring chunks of one task make a range, which is read from the file in one go.
    """

    array: Ints
    chunk: Ints
    """With `array`, each chunk to decode: task by task, in file order, and once in a task."""
    place: Ints
    """For each wanted row, where it stands among the decoded rows of its task."""
    ranges: Ints
    """The first chunk of each range."""
    tasks: list[list[int]]
    """The first wanted row, chunk and range of each task, and then where the last one ends."""


def plan(array: Ints, row: Ints, chunk_rows: Ints, task_rows: int) -> Plan:
    """Plan to read each `row` of its `array`, whose chunks have `chunk_rows`. All are `[N]`."""
    chunk, within = np.divmod(row, chunk_rows)

    # A visit is a run of wanted rows from one chunk. Tasks take equal shares of the visits.
    visits = run_starts(array, chunk)
    rows = chunk_rows[visits]
    task = (rows.cumsum() - rows) // task_rows
    task_visits = run_starts(task)

    # Sorting within each task brings the visits to one chunk together, and its neighbours after.
    order = np.lexsort((chunk[visits], array[visits], task))
    array, chunk, rows = array[visits[order]], chunk[visits[order]], rows[order]
    distinct = run_starts(task, array, chunk)
    array, chunk, rows, task = array[distinct], chunk[distinct], rows[distinct], task[distinct]
    task_chunks = run_starts(task)
    ranges = run_starts(task, array, chunk - np.arange(len(chunk)))

    bases = rows.cumsum() - rows
    bases -= bases[task_chunks].repeat(run_lengths(task_chunks, len(bases)))
    visit_bases = np.empty_like(visits)
    visit_bases[order] = bases.repeat(run_lengths(distinct, len(visits)))
    place = within + visit_bases.repeat(run_lengths(visits, len(row)))

    firsts = np.array([visits[task_visits], task_chunks, ranges.searchsorted(task_chunks)])
    tasks = [*firsts.T.tolist(), [len(row), len(chunk), len(ranges)]]
    return Plan(array, chunk, place, ranges, tasks)
