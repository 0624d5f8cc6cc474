"""The steps at which a column is absent, and what an export reads in their place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns import images, sparse
from trajstore._columns.schema import PRESENT, Column, expand, flatten, presence_columns
from trajstore._display import format_names, python_or_shell
from trajstore._format.state import State
from trajstore._read.source import Source
from trajstore.errors import ArgumentError

Fill = str | Sequence[str] | Mapping[str, Any] | None
"""An export's `fill`: a rule, rules to try in turn, or either of those by column."""

RULES = ("previous", "next", "zeros")


def rules_by_column(fill: Fill, names: Collection[str]) -> dict[str, list[str]]:
    """The rules of each of the columns `names` that `fill` covers. The most specific path wins."""
    if fill is None:
        return {}
    if not isinstance(fill, Mapping):
        return dict.fromkeys(names, _checked_rules(fill))
    by_path = flatten(fill)
    found: dict[str, list[str]] = {}
    for path in sorted(by_path, key=len):
        found |= dict.fromkeys(expand(path, names), _checked_rules(by_path[path]))
    return found


def _checked_rules(given: Any) -> list[str]:
    rules = list(given) if isinstance(given, list | tuple) else [given]
    if not rules or not all(isinstance(rule, str) and rule in RULES for rule in rules):
        raise ArgumentError(f"a fill is one or more of {format_names(RULES)}; not {given!r}")
    return rules


class Spans(NamedTuple):
    """Steps `starts[i]` to `stops[i]` of each episode `ids[i]`. The ids rise."""

    ids: Ints
    starts: Ints
    stops: Ints


def read_presence(source: Source, state: State, name: str, spans: Spans) -> Bools:
    """Which steps of the `spans`, laid end to end, have a value of an optional column."""
    schema = presence_columns({name: state.schema[name]})
    return source.read_spans(state, schema, *spans)[PRESENT + name]


@dataclass(frozen=True, eq=False)
class Gaps:
    """A column's runs of absent steps. A *row* counts steps with the episodes laid end to end."""

    rules: list[str]
    num_steps: int
    """How many steps are absent."""
    _ids: Ints
    _origins: Ints
    """For each of `_ids`, the row of its step 0."""
    _firsts: Ints
    _lasts: Ints
    _substitutes: Ints
    """For each run, the row to read instead. For zeros that is one of the run's own."""

    @classmethod
    def find(
        cls, source: Source, state: State, name: str, spans: Spans, rules: list[str]
    ) -> "Gaps":
        """Read where a column is absent. Raises at the first gap that no rule fills."""
        ids, starts, stops = spans
        is_absent = ~read_presence(source, state, name, spans)
        ends = (stops - starts).cumsum()
        origins = ends - stops
        continues = np.append(is_absent[1:] & is_absent[:-1], False)
        continues[ends - 1] = False
        firsts = np.flatnonzero(is_absent & ~np.roll(continues, 1))
        lasts = np.flatnonzero(is_absent & ~continues)

        at = ends.searchsorted(firsts, "right")
        candidates = {
            "previous": np.where(firsts > (origins + starts)[at], firsts - 1, -1),
            "next": np.where(lasts + 1 < ends[at], lasts + 1, -1),
            "zeros": firsts,
        }
        substitutes = np.full(len(firsts), -1)
        for rule in rules:
            substitutes = np.where(substitutes < 0, candidates[rule], substitutes)
        if (is_unfilled := substitutes < 0).any():
            run = int(is_unfilled.argmax())
            step = int(firsts[run] - origins[at[run]])
            enough = rules + _rules_that_fill(is_unfilled, candidates)
            raise _gap_error(state, name, int(ids[at[run]]), step, rules, enough)
        return cls(rules, int(is_absent.sum()), ids, origins, firsts, lasts, substitutes)

    def steps_to_read(self, ids: Ints, steps: Ints) -> Ints:
        """The steps `[B, T]` of the episodes `ids`, with each absent one's substitute."""
        if not self.num_steps:
            return steps
        origins = self._origins[self._ids.searchsorted(ids), None]
        rows = origins + steps
        run = self._firsts.searchsorted(rows, "right") - 1
        is_absent = (run >= 0) & (rows <= self._lasts[run])
        return np.where(is_absent, self._substitutes[run] - origins, steps)


def _rules_that_fill(is_unfilled: Bools, candidates: Mapping[str, Ints]) -> list[str]:
    """The rules that together fill all the gaps that are left, so that an error can offer them."""
    found = []
    for rule in RULES:
        if (is_unfilled & (candidates[rule] >= 0)).any():
            found.append(rule)
            is_unfilled = is_unfilled & (candidates[rule] < 0)
    return found


def _gap_error(
    state: State, name: str, episode: int, step: int, rules: list[str], enough: list[str]
) -> ArgumentError:
    episodes = state.index.episodes
    is_final = step == episodes.stop[episodes.id.searchsorted(episode)]
    where = f"its final value, at step {step}," if is_final else f"a value at step {step}"
    problem = f"column {name!r} lacks {where} of episode {episode}"
    if rules:
        problem += f", and has no {' or '.join(rules)} one there. Add a rule for such steps"
    else:
        problem += ", and the format has no missing values. Say how to fill gaps"
    example = python_or_shell(
        f"fill={{{name!r}: {enough if enough[1:] else enough[0]!r}}}",
        f"--fill {name}={','.join(enough)}",
    )
    return ArgumentError(
        f"{problem}, as in {example}; the rules are {format_names(RULES)}. Or leave out the "
        "column or the episode"
    )


def frame_cells(column: Column, cells: Array) -> Array:
    """The file or video frame that each `SPARSE` cell reads, or else a black PNG."""
    plain, present = column._required, cells["present"]
    frames = np.empty(cells.shape, object)
    frames[present] = sparse.values_read(column, cells)
    if not present.all():
        black = np.zeros((1, *plain.shape), plain._array_dtype)
        frames[~present] = images.encode(plain, None, images.pixel_cells(plain, black))
    return frames
