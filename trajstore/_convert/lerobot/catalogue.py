"""Which episodes there are, and where their steps lie. The data is believed before the lists."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from trajstore._convert.documents import Fields
from trajstore._convert.lerobot import lists
from trajstore._convert.lerobot.info import Info
from trajstore._convert.lerobot.step_files import Run, Steps
from trajstore._convert.named.tables import shards_in
from trajstore._convert.reader import files_in
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError

MAX_REMOTE_FILES = 64
"""More are looked into only once an episode is not where it is said to be."""

_NO_ROW = Fields("", {})

logger = logging.getLogger("trajstore")


@dataclass(frozen=True)
class Entry:
    """An episode. Without `runs`, only the metadata speaks for its `file`."""

    number: int
    row: Fields
    file: Location
    runs: tuple[Run, ...] = ()
    fault: str = ""
    """Why its steps cannot be told, if they cannot."""

    @property
    def is_listed(self) -> bool:
        return bool(self.row.values)

    @property
    def length(self) -> int:
        """0 if it is not known."""
        return _length(self.runs) or self.row.count("length", 0)


def entries(info: Info) -> list[Entry]:
    if info.version == 1:
        return _unlisted(info)
    rows = lists.episodes(info).items()
    listed = [Entry(number, row, info.declared(number, row)) for number, row in rows]
    if info.version == 2:
        found = _in_own_files(info, listed)
    else:
        files = _data_files(info, listed)
        is_quick = info.place.is_local or len(files) <= MAX_REMOTE_FILES or not listed
        found = surveyed(info, listed) if is_quick else listed
    if not found and not lists.episodes_place(info).exists():
        raise MissingFileError(f"{lists.episodes_place(info)} is missing, and so is the data")
    _check_totals(info, found)
    return found


def numbers_of(episodes: Iterable[Entry]) -> str:
    numbers = [str(entry.number) for entry in episodes]
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"episode{'s' * (len(numbers) > 1)} {', '.join(numbers[:5])}{more}"


def surveyed(info: Info, listed: list[Entry]) -> list[Entry]:
    """Version 3: the episodes as the column `episode_index` of every file shows them."""
    runs, unread = list[Run](), set[Location]()
    for file in _data_files(info, listed):
        try:
            with closing(Steps(file)) as steps:
                runs += steps.runs()
        except (MissingFileError, CorruptionError):
            if not listed:
                raise
            unread.add(file)  # It is reported in the turn of its episodes.
    found = [Entry(x[0].episode, _NO_ROW, x[0].file, x) for x in _joined(runs)]
    located = _reconciled(info, listed, found, unread)
    is_all_there = info.fields.count("total_frames", 0) == _length(runs)
    return located if is_all_there else _without_cut_ones(located, runs)


def _without_cut_ones(episodes: list[Entry], runs: list[Run]) -> list[Entry]:
    """One that is short at the end of a file may go on in a file that is missing."""
    located, lasts = list(episodes), set({run.file: run for run in runs}.values())
    for at, entry in enumerate(episodes):
        declared = entry.row.count("length", 0)
        is_followed = at + 1 < len(episodes) and episodes[at + 1].runs
        if entry.length < declared and entry.runs[-1] in lasts and not is_followed:
            fault = (
                f"{entry.runs[-1].file} ends after {entry.length} of the {declared} steps that "
                f"'length' in {entry.row.where} gives it, and no file has the rest"
            )
            located[at] = replace(entry, fault=fault)
    return located


def _data_files(info: Info, listed: list[Entry]) -> list[Location]:
    return list(info.present() or dict.fromkeys(entry.file for entry in listed))


def _in_own_files(info: Info, listed: list[Entry]) -> list[Entry]:
    """Version 2: a file's name tells its episode."""
    found = [
        Entry(number, _NO_ROW, file)
        for file, numbers in info.present().items()
        if (number := numbers.get("episode_index", numbers.get("file_index"))) is not None
    ]
    return _reconciled(info, listed, sorted(found, key=lambda entry: entry.number), set())


def _unlisted(info: Info) -> list[Entry]:
    """Version 1 has its steps under `data/` on the Hub, and under `train/` where it recorded."""
    files = files_in(info.place / "data", ".parquet") or shards_in(info.place / "train")
    if not files:
        raise MissingFileError(f"{info.place} has neither data/*.parquet nor train/state.json")
    runs = []
    for file in files:
        with closing(Steps(file)) as steps:
            runs += steps.runs()
    # A shard that is absent can take the end of an episode with it, which no row would show.
    of, _, total = files[0].name.partition(".")[0].rpartition("-")
    if of.endswith("-of") and total.isdecimal() and int(total) != len(files):
        raise MissingFileError(
            f"{files[0].parent} has {len(files)} shards, but their names count {int(total)}: "
            "finish the download, or remove those of another upload"
        )
    return [Entry(x[0].episode, _NO_ROW, x[0].file, x) for x in _joined(runs)]


def _joined(runs: list[Run]) -> list[tuple[Run, ...]]:
    """An episode may go on in the next file."""
    episodes: list[tuple[Run, ...]] = [(run,) for run in runs[:1]]
    for before, run in pairwise(runs):
        expected = None if before.first_frame is None else before.first_frame + len(before.rows)
        is_same = (run.episode, run.first_frame) == (before.episode, expected)
        episodes.append((*episodes.pop(), run) if is_same else (run,))
    return episodes


def _length(runs: Sequence[Run]) -> int:
    return sum(len(run.rows) for run in runs)


def _reconciled(
    info: Info, listed: list[Entry], found: list[Entry], unread: set[Location]
) -> list[Entry]:
    """What the `unread` files hold is not known."""
    source = lists.episodes_place(info)
    if _are_renumbered(listed, found):
        logger.warning(
            "%s numbers the episodes otherwise than the data does. Their lengths agree one by "
            "one, so they are paired in order, under the numbers of the data.",
            source,
        )
        return [replace(real, row=entry.row) for entry, real in zip(listed, found, strict=True)]
    by_number = defaultdict(list)
    for entry in found:
        by_number[entry.number].append(entry)
    located = [
        entry if entry.file in unread else _located(entry, by_number.get(entry.number, []))
        for entry in listed
    ]
    if moved := [new for old, new in zip(listed, located, strict=True) if old.file != new.file]:
        logger.warning(
            "The metadata of %s names the wrong file for %s. The steps are taken from where "
            "they are, such as %s.",
            *(info.place, numbers_of(moved), moved[0].file),
        )

    # Where the list and the files disagree on which episodes there are, the total decides.
    total, known = info.fields.count("total_episodes", 0), {entry.number for entry in listed}
    absent = [entry for entry in located if entry.number not in by_number]
    if absent and not unread and 0 < total == len(located) - len(absent):
        logger.warning(
            "%s still lists %s, which neither the data nor 'total_episodes' has.",
            *(source, numbers_of(absent)),
        )
        located = [entry for entry in located if entry.number in by_number]
    extra = [_located(each[0], each) for number, each in by_number.items() if number not in known]
    if extra and (not listed or total == len(located) + len(extra)):
        logger.warning("%s lacks %s, taken from the data.", source, numbers_of(extra))
        return sorted(located + extra, key=lambda entry: entry.number)
    if extra:
        logger.warning(
            "Leaving out %s, as in %s, which neither %s nor 'total_episodes' has. To take "
            "everything, set that to %d in %s.",
            *(numbers_of(extra), extra[0].file, source, len(located) + len(extra), info.file),
        )
    return located


def _are_renumbered(listed: list[Entry], found: list[Entry]) -> bool:
    """After episodes were deleted or merged, often only one of the two is numbered anew."""
    if len(listed) != len(found) or [x.number for x in listed] == sorted(x.number for x in found):
        return False
    pairs = zip(listed, found, strict=True)
    return all(entry.length == (real.length or _rows_in(real.file)) for entry, real in pairs)


def _rows_in(file: Location) -> int | None:
    with suppress(MissingFileError, CorruptionError), closing(Steps(file)) as steps:
        return steps.count
    return None


def _located(entry: Entry, candidates: list[Entry]) -> Entry:
    """An upload leaves the files of an earlier one in place, so a number can occur twice."""
    if entry.is_listed and len(candidates) > 1:
        candidates = [x for x in candidates if x.file == entry.file] or candidates
        candidates = [x for x in candidates if x.length == entry.length] or candidates
    if len(candidates) > 1:
        places = " and in ".join(str(x.file) for x in candidates[:2])
        return replace(
            entry,
            file=candidates[0].file,
            fault=f"'episode_index' {entry.number} is in {places}, and nothing tells which counts",
        )
    if not candidates:
        return entry
    [real] = candidates
    if real.file != entry.file and real.runs and entry.length not in (0, real.length):
        return entry  # It is of another upload, and the file that counts is missing or damaged.
    return replace(real, row=entry.row)


def _check_totals(info: Info, found: list[Entry]) -> None:
    totals = {"total_episodes": len(found)}
    if all(entry.length for entry in found):
        totals["total_frames"] = sum(entry.length for entry in found)
    for key, real in totals.items():
        if (declared := info.fields.count(key, real)) != real:
            logger.warning("%r in %s is %d, but there are %d.", key, info.file, declared, real)
    gaps = [after for before, after in pairwise(found) if after.number > before.number + 1]
    if gaps:
        logger.warning(
            "The numbers of %s have gaps, before %s. The attribute 'episode_index' keeps them.",
            *(info.place, numbers_of(gaps)),
        )
