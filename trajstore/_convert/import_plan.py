"""What an import will do, as text for people and as JSON for scripts and the store's metadata."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from trajstore._display import format_count, format_names, truncate

_SHOWN_ROWS = 24
_SHOWN_ITEMS = 8
_SHOWN_NAME = 48
_SHOWN_SENTENCE = 400
_KEPT_ITEMS = 64
_INNER_FOLDER = re.compile(r"(?<=-v[0-9])/data$|/[0-9]+\.[0-9]+\.[0-9]+$")


@dataclass(frozen=True, repr=False)
class ImportPlan:
    """What an import will do with a source, from `plan_import`. Print it to see all in brief."""

    source: str
    """The path or URL of the dataset that was found, without credentials."""
    format: str
    """Its format, as the keyword `format` takes it."""
    episodes: int
    """How many episodes the store will have, unless further ones prove to be empty or damaged."""
    lengths: list[int]
    """The numbers of steps in the first episodes."""
    ends: str
    """Where episodes end, and what shows that."""
    columns: dict[str, dict[str, Any]]
    """By name in the store: the `source` of each column, what it `holds`, and whether it has a
    `final` value."""
    attributes: list[str]
    """The attributes of the first episode."""
    left_out: dict[str, str]
    """Each array, file or episode that is not taken, and why."""
    decisions: list[str]
    """A sentence on each thing that is done to the rows, with its evidence."""
    topics: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For bags, by topic: its `type`; how many `messages` and `recordings` have it; its `clock`,
    "header" or "log"; its `rate` in Hz; its number of `gaps`; and in seconds its `longest_gap`, the
    `greatest_age` of its latest sample at a step, and the `max_age` past which it is absent.
    A gap is an interval of over 1.5 periods. A `frame_id` that never changes is here, and is no
    column."""

    def __repr__(self) -> str:
        """The plan in a few lines. Control characters in the source's names are escaped."""
        lengths = [f"{length:,}" for length in self.lengths]
        lengths += ["..."] * (self.episodes > len(lengths))
        count = format_count(self.episodes, "episode")
        sentences = [f"Lengths: {', '.join(lengths)}", f"They end {self.ends}."]
        if self.attributes:
            sentences.append(f"Attributes: {format_names(self.attributes, _SHOWN_ITEMS)}")
        lines = [f"{truncate(self.source, 1000)} ({self.format}): {count}", *self._table()]
        lines += self._topic_table()
        lines += [truncate(text, _SHOWN_SENTENCE) for text in sentences]
        return "\n".join(lines + findings(self.decisions, self.left_out))

    def _table(self) -> list[str]:
        """A line for each column. Of very many, a run of one type takes two lines."""
        rows = [
            (x["source"], name, x["holds"] + (", with a final value" if x["final"] else ""))
            for name, x in self.columns.items()
        ]
        if len(rows) > _SHOWN_ROWS:
            runs = [list(run) for _, run in groupby(rows, key=lambda row: row[2])]
            rows = []
            for run in runs:
                more = ("...", f"{len(run) - 1:,} more", run[0][2])
                rows += [run[0], more] if len(run) > _SHOWN_ITEMS else run
        cells = [("in the source", "in the store", "holds"), *rows[:_SHOWN_ROWS]]
        more_lines = [f"  and more, {len(self.columns):,} in all"] * (len(rows) > _SHOWN_ROWS)
        return _aligned(cells) + more_lines

    def _topic_table(self) -> list[str]:
        if not self.topics:
            return []
        cells = [("topic", "messages", "rate", "gaps", "clock", "greatest age", "absent after")]
        cells += [
            (
                name,
                f"{x['messages']:,}",
                "" if x["rate"] is None else f"{x['rate']:,.1f} Hz",
                f"{x['gaps']:,}" + f", up to {x['longest_gap']:,.3f} s" * bool(x["gaps"]),
                x["clock"],
                f"{x['greatest_age']:,.3f} s",
                "never" if x["max_age"] is None else f"{x['max_age']:g} s",
            )
            for name, x in self.topics.items()
        ]
        return ["", *_aligned(cells), ""]

    def _for_metadata(self) -> dict[str, Any]:
        """The plan as a store keeps it: small, and without the folders above the source."""
        # A folder such as `data` or `1.0.0` says little without the dataset's name above it.
        parent = os.path.dirname(_INNER_FOLDER.sub("", self.source)).rstrip("/")
        folders = re.compile(rf"(?<!\w){re.escape(parent)}(/|(?!\w))")

        def shorten(value: Any) -> Any:
            if isinstance(value, dict):
                kept = {shorten(key): shorten(value[key]) for key in list(value)[:_KEPT_ITEMS]}
                more = len(value) - _KEPT_ITEMS
                return kept | {"...": f"and {more:,} more"} if more > 0 else kept
            if isinstance(value, list):
                return _first(map(shorten, value), _KEPT_ITEMS)
            if isinstance(value, str):
                return truncate(folders.sub("", value) if parent else value, _SHOWN_SENTENCE)
            return value

        kept: dict[str, Any] = shorten(asdict(self))
        return kept


def _aligned(cells: Iterable[tuple[str, ...]]) -> list[str]:
    """The lines of a table."""
    shown = [[truncate(cell, _SHOWN_NAME) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown]


def findings(decisions: list[str], left_out: Mapping[str, str]) -> list[str]:
    """A few lines on what is done to a source's rows, and on what is left out."""
    by_reason: dict[str, list[str]] = {}
    for what, why in left_out.items():  # Reasons that differ only in their numbers share a line.
        by_reason.setdefault(re.sub("[0-9]+", "", why), []).append(what)
    reasons = []
    for names in by_reason.values():
        shown = _first((truncate(name, _SHOWN_SENTENCE // 2) for name in names), _SHOWN_ITEMS)
        why = truncate(left_out[names[0]], _SHOWN_SENTENCE)
        are_alike = all(left_out[name] == left_out[names[0]] for name in names)
        reasons.append(f"Left out {', '.join(shown)}: {why}{'' if are_alike else ', and so on'}")
    sentences = [truncate(text, _SHOWN_SENTENCE) for text in decisions]
    lines = _first(sentences, 2 * _SHOWN_ITEMS, "decisions")
    return lines + _first(reasons, _SHOWN_ITEMS, "reasons to leave something out")


def _first(items: Iterable[Any], most: int, what: str = "") -> list[Any]:
    """At most `most` of the items, and then a text that counts the others."""
    listed = list(items)
    if len(listed) <= most:
        return listed
    return [*listed[:most], f"and {len(listed) - most:,} more {what}".rstrip()]
