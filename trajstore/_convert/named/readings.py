"""Writes the error for a source whose episode boundaries are ambiguous.

A `Reading` is one interpretation of the source, with the keywords of `import_dataset` that select
it. Code that cannot decide raises `Unclear` with some readings. `refusal` tries each on the source,
and lists those that work, with the episode lengths that they give.
"""

import shlex
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from trajstore._arrays import Ints
from trajstore._convert.reader import Choices
from trajstore._display import format_count, python_or_shell
from trajstore.errors import ArgumentError, Error

AXES = {"axis0": 0, "axis1": 1}
"""The values of `episode_by` that say along which axis the episodes or environments lie."""
GROUPS = "group"
"""The value of `episode_by` that says that numbered arrays are episodes, and not agents."""
ZEROS = "zeros"
"""The word in `ends` that says that rows of zeros around the steps are padding."""
AUTORESET = "autoreset"
"""The word in `ends` that says that the row after each end is a reset."""
LATE_ACTION = "previous_action"
"""The name in `rename` that says that an action led to the observation beside it."""

_MAX_QUESTIONS = 3
_MAX_READINGS = 12
_SHOWN_LENGTHS = 5


class Reading(NamedTuple):
    options: dict[str, Any]
    """Keywords of `import_dataset`."""
    meaning: str
    """When the reading is right, in words that complete "Pass ... if"."""


class Unclear(ArgumentError):
    """The evidence is missing or conflicts. `readings` are worth trying, the likeliest first."""

    def __init__(self, cause: str, readings: Iterable[Reading]) -> None:
        super().__init__(cause)
        self.readings = list(readings)


def ends_at(ends: Iterable[str | int], meaning: str) -> Reading:
    return Reading({"ends": tuple(ends)}, meaning)


def refusal(
    unclear: Unclear, choices: Choices, lengths_under: Callable[[Choices], Ints]
) -> ArgumentError:
    """`lengths_under` plans the source with other choices, and gives its episodes' lengths."""

    def lines(readings: list[Reading], answers: int) -> Iterator[str]:
        unique = {repr(reading.options): reading for reading in reversed(readings)}
        for reading in [x for x in readings if x is unique[repr(x.options)]][:_MAX_READINGS]:
            try:
                lengths = lengths_under(replace(choices, **reading.options))
            except Unclear as further:
                if answers < _MAX_QUESTIONS:
                    both = [_both(reading, x) for x in further.readings if _agree(reading, x)]
                    yield from lines(both, answers + 1)
            except Error:
                continue  # The reading does not fit.
            else:
                yield f"  Pass {_keywords(reading)} if {reading.meaning}: {_episodes(lengths)}."

    given = Reading({"ends": choices.ends, "rename": choices.rename}, "")
    listed = lines([_both(given, reading) for reading in unclear.readings], 1)
    otherwise = "For any other layout, give its episodes to store.extend()"
    return ArgumentError("\n".join([f"{unclear}.", *listed, otherwise]))


def _agree(first: Reading, second: Reading) -> bool:
    return "episode_by" not in first.options.keys() & second.options.keys()


def _both(first: Reading, second: Reading) -> Reading:
    """A reading that answers two questions."""
    options = {key: value for key, value in first.options.items() if value} | second.options
    if first.options.get("ends") and "ends" in second.options:
        options["ends"] = tuple(dict.fromkeys(first.options["ends"] + second.options["ends"]))
    if "rename" in second.options:
        options["rename"] = {**first.options.get("rename", {}), **second.options["rename"]}
    return Reading(options, ", and ".join(filter(None, [first.meaning, second.meaning])))


def _keywords(reading: Reading) -> str:
    python, shell = [], []
    for name, value in reading.options.items():
        words = [value]
        if name == "ends":
            words, value = list(value) or ["none"], value[0] if len(value) == 1 else list(value)
        elif name == "rename":
            words = [f"{old}={new}" for old, new in value.items()]
        python.append(f"{name}={value!r}")
        shell += [f"--{name.replace('_', '-')}", *map(str, words)]
    return python_or_shell(", ".join(python), shlex.join(shell))


def _episodes(lengths: Ints) -> str:
    shown = ", ".join(map(str, lengths[:_SHOWN_LENGTHS]))
    more = ", ..." if len(lengths) > _SHOWN_LENGTHS else ""
    return f"{format_count(len(lengths), 'episode')} of {shown}{more} steps"
