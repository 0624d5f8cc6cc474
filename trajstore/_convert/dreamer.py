"""One `.npz` file an episode, as Dreamer and DrQ write them; and DreamerV3's chunks."""

import re
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from trajstore._arrays import Array
from trajstore._convert import flat
from trajstore._convert.numpy_files import NpzFile
from trajstore._convert.reader import Choices, Leaf, OpenFiles, Reader, SourceRecord, files_in
from trajstore._display import format_count
from trajstore._storage.location import Location
from trajstore.errors import MissingFileError

_DREAMER = re.compile(r"[0-9]{8}T[0-9]{6}(-[0-9a-f]{32}-|_[0-9]+_)[0-9]+\.npz")
_CHUNK = re.compile(r"[0-9]{8}T[0-9]{6}\w*-(\w+)-(\w+)-([0-9]+)\.npz")
_EXORL = re.compile(r"episode_[0-9]+_([0-9]+)\.npz")
_OUTCOMES = ("reward", "discount", "is_terminal")
_DECISIONS = ("action", "logprob")


class _FileRows(NamedTuple):
    file: Location
    start: int = 0
    stop: int | None = None


class Dreamer(Reader):
    """Reads episodes whose actions and rewards lie beside the observation that they led to."""

    ends = "with each file, or at `is_first` in chunks"
    shifts_chunks: ClassVar[bool] = False
    """Whether actions lie late in DreamerV3's chunks too."""

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        if not (files := files_in(location, ".npz")):
            raise MissingFileError(f"{location} has no .npz file")
        self._are_chunks = all(_CHUNK.fullmatch(file.name) for file in files)
        found = _chain_chunks(files) if self._are_chunks else [[_FileRows(x)] for x in files]
        self._episodes = [x for x in found if len(x) > 1 or x[0].stop != x[0].start + 1]
        self.count = len(self._episodes)
        if lone := len(found) - self.count:
            self.left_out[format_count(lone, "episode")] = "they have an observation, but no step"
        moved = "Rewards" if self._are_chunks and not self.shifts_chunks else "Actions and rewards"
        self.decisions.append(
            f"{moved} move back a row, since Dreamer and DrQ log them a row late."
        )

    def file(self, number: int) -> Location:
        return self._episodes[number][0].file

    def files_of(self, number: int) -> list[Location]:
        return [span.file for span in self._episodes[number]]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        spans = self._episodes[number]

        def archive(span: _FileRows) -> NpzFile:
            return files.get("npz", span.file, partial(NpzFile, span.file))

        def load(name: str) -> Any:
            parts = [archive(span).array(name)[span.start : span.stop] for span in spans]
            rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
            return rows.tolist() if rows.dtype.kind in "SU" else rows

        shapes = archive(spans[0]).shapes
        attrs: dict[str, Any] = {"file": spans[0].file.name}
        attrs |= {name: archive(spans[0]).array(name) for name in shapes if not shapes[name]}
        loads = {name: partial(load, name) for name in shapes if shapes[name]}
        # DreamerV3 alone keeps an action beside the observation at which it was taken.
        early = _DECISIONS if self._are_chunks and not self.shifts_chunks else ()
        late = _OUTCOMES if early else _OUTCOMES + _DECISIONS
        leaves = {name: Leaf(rows, has_final=True) for name, rows in loads.items()}
        for names, rows in ((late, slice(1, None)), (early, slice(-1))):
            leaves |= {n: Leaf(partial(_load_rows, loads[n], rows)) for n in names if n in loads}
        complete = "is_last" not in loads or bool(loads["is_last"]()[-1].any())
        if "is_first" in loads and not loads["is_first"]()[0].any():
            attrs["lacks_beginning"] = True
        return SourceRecord(leaves | _end_flags(leaves, complete), attrs, complete)


class AlwaysLate(Dreamer):
    """The format "npz-dreamer", in which actions lie one row late in chunks too."""

    shifts_chunks = True


def _load_rows(load: Callable[[], Any], rows: slice) -> Any:
    return load()[rows]


def _end_flags(leaves: dict[str, Leaf], complete: bool) -> dict[str, Leaf]:
    """The columns `terminated` and `truncated`, from `is_terminal` or a last discount of 0."""
    if "terminated" in leaves or not leaves.keys() & {"is_terminal", "discount"}:
        return {}

    def ending(is_terminal: bool) -> Array:
        if "is_terminal" in leaves:
            terminal = flat.any_in_row(leaves["is_terminal"].load())
        else:
            terminal = ~flat.any_in_row(leaves["discount"].load())
        rows = np.zeros(len(terminal), dtype=bool)
        rows[-1:] = complete & (terminal[-1:] == is_terminal)
        return rows

    derived = {"terminated": Leaf(partial(ending, True))} if "is_terminal" not in leaves else {}
    return derived | {"truncated": leaves.get("truncated", Leaf(partial(ending, False)))}


def has_late_actions(file: Location) -> bool:
    """Whether a file is named as those of Dreamer, DrQ or ExORL are, whose actions lie late."""
    if _DREAMER.fullmatch(file.name) or _CHUNK.fullmatch(file.name):
        return True
    if not (named := _EXORL.fullmatch(file.name)):
        return False
    with closing(NpzFile(file)) as archive:  # The name counts the steps, one less than the rows.
        rows = {archive.shapes.get(name, ())[:1] for name in ("action", "reward", "discount")}
    return rows == {(int(named[1]) + 1,)}


def _chain_chunks(files: list[Location]) -> list[list[_FileRows]]:
    """The rows of each episode in DreamerV3's chunks. A chunk's name gives the next chunk."""
    chunks: dict[str, tuple[Location, str, int]] = {}
    for file in files:
        own, successor, rows = _CHUNK.findall(file.name)[0]
        if own not in chunks or chunks[own][2] < int(rows):  # A chunk is saved again as it grows.
            chunks[own] = file, successor, int(rows)
    successors = {successor for _, successor, _ in chunks.values()}
    episodes: list[list[_FileRows]] = []
    for own in sorted(chunks, key=successors.__contains__):
        is_running = False
        while own in chunks:
            file, own, rows = chunks.pop(own)
            with closing(NpzFile(file)) as archive:
                is_first = flat.any_in_row(archive.array("is_first")[:rows])
            for start, stop in pairwise(
                sorted({0, *np.flatnonzero(is_first).tolist(), len(is_first)})
            ):
                if is_first[start] or not is_running:
                    episodes.append([])
                episodes[-1].append(_FileRows(file, start, stop))
                is_running = True
    return episodes
