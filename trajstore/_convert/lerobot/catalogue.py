"""Finds a LeRobot dataset's episodes and their rows. The data overrules the metadata.

Datasets that were merged, converted or edited by hand often contradict themselves:

- If a chunk or file index is out of date, the steps come from the file that has them.
- If the list and the data number the episodes differently, they are paired in order, provided that
  each pair has the same length.
- An episode that is listed but not in the data is missing, unless `total_episodes` agrees with the
  data. One in the data but not listed is taken if `total_episodes` counts it, or there is no list.
- An episode in two files is read from the file that the list names, or else refused.
- A wrong `length` is accepted if `frame_index` counts from 0 without a gap.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from trajstore._convert.json_fields import Fields
from trajstore._convert.lerobot import meta
from trajstore._convert.lerobot.data_files import DataFile, EpisodeRows
from trajstore._convert.lerobot.meta import Info
from trajstore._convert.named.tables import shards_in
from trajstore._convert.reader import files_in
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError

MAX_REMOTE_FILES = 64
"""With more remote files, they are scanned only if an episode is not where it is listed."""

_NO_ROW = Fields("", {})


@dataclass(frozen=True)
class EpisodeEntry:
    """An episode, its row in the list of episodes, and where its steps are.

    If `runs` is empty, the data was not scanned, and `file` is only what the metadata says.
    """

    number: int
    row: Fields
    file: Location
    runs: tuple[EpisodeRows, ...] = ()
    fault: str = ""
    """Why the episode's steps cannot be identified. Empty if they can."""
    is_left_out: bool = False
    """Whether it is a leftover that is not imported. A shared video may still hold its frames."""

    @property
    def is_listed(self) -> bool:
        return bool(self.row.values)

    @property
    def length(self) -> int:
        """The number of steps, or 0 if it is unknown."""
        return _length(self.runs) or self.row.count("length", 0)


def entries(info: Info) -> list[EpisodeEntry]:
    if info.version == 1:
        return _version_1_entries(info)
    rows = meta.read_episodes(info).items()
    listed = [EpisodeEntry(number, row, info.declared_file(number, row)) for number, row in rows]
    if info.version == 2:
        found = _match_by_file_name(info, listed)
    else:
        files = _data_files(info, listed)
        is_quick = info.location.is_local or len(files) <= MAX_REMOTE_FILES or not listed
        found = scan_data_files(info, listed) if is_quick else listed
    if not found and not meta.episodes_location(info).exists():
        raise MissingFileError(f"{meta.episodes_location(info)} is missing, and so is the data")
    _check_totals(info, [entry for entry in found if not entry.is_left_out])
    return found


def format_episodes(episodes: Iterable[EpisodeEntry]) -> str:
    numbers = [str(entry.number) for entry in episodes]
    more = f" and {len(numbers) - 5:,} more" if len(numbers) > 5 else ""
    return f"episode{'s' * (len(numbers) > 1)} {', '.join(numbers[:5])}{more}"


def scan_data_files(info: Info, listed: list[EpisodeEntry]) -> list[EpisodeEntry]:
    """The episodes of version 3, found from the column `episode_index` of every file."""
    runs, unread = list[EpisodeRows](), set[Location]()
    for file in _data_files(info, listed):
        try:
            with closing(DataFile(file)) as steps:
                runs += steps.runs()
        except (MissingFileError, CorruptionError):
            if not listed:
                raise
            unread.add(file)  # Reading its episodes will report it.
    found = [EpisodeEntry(x[0].episode, _NO_ROW, x[0].file, x) for x in _join_runs(runs)]
    located = _reconcile(info, listed, found, unread)
    is_all_there = info.fields.count("total_frames", 0) == _length(runs)
    return located if is_all_there else _mark_cut_off(located, runs)


def _mark_cut_off(episodes: list[EpisodeEntry], runs: list[EpisodeRows]) -> list[EpisodeEntry]:
    """Give a fault to each episode that ends early with its file, since a file may be missing."""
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


def _data_files(info: Info, listed: list[EpisodeEntry]) -> list[Location]:
    return list(info.present_files() or dict.fromkeys(entry.file for entry in listed))


def _match_by_file_name(info: Info, listed: list[EpisodeEntry]) -> list[EpisodeEntry]:
    """The episodes of version 2, where a file's name gives its episode's number."""
    found = [
        EpisodeEntry(number, _NO_ROW, file)
        for file, numbers in info.present_files().items()
        if (number := numbers.get("episode_index", numbers.get("file_index"))) is not None
    ]
    return _reconcile(info, listed, sorted(found, key=lambda entry: entry.number), set())


def _version_1_entries(info: Info) -> list[EpisodeEntry]:
    """The episodes of version 1: under `data/` on the Hub, and under `train/` when local."""
    files = files_in(info.location / "data", ".parquet") or shards_in(info.location / "train")
    if not files:
        raise MissingFileError(f"{info.location} has neither data/*.parquet nor train/state.json")
    runs = []
    for file in files:
        with closing(DataFile(file)) as steps:
            runs += steps.runs()
    # A shard that is absent can take the end of an episode with it, which no row would show.
    of, _, total = files[0].name.partition(".")[0].rpartition("-")
    if of.endswith("-of") and total.isdecimal() and int(total) != len(files):
        raise MissingFileError(
            f"{files[0].parent} has {len(files)} shards, but their names count {int(total)}: "
            "finish the download, or remove those of another upload"
        )
    return [EpisodeEntry(x[0].episode, _NO_ROW, x[0].file, x) for x in _join_runs(runs)]


def _join_runs(runs: list[EpisodeRows]) -> list[tuple[EpisodeRows, ...]]:
    """Group runs by episode, since an episode may continue in the next file."""
    episodes: list[tuple[EpisodeRows, ...]] = [(run,) for run in runs[:1]]
    for before, run in pairwise(runs):
        expected = None if before.first_frame is None else before.first_frame + len(before.rows)
        is_same = (run.episode, run.first_frame) == (before.episode, expected)
        episodes.append((*episodes.pop(), run) if is_same else (run,))
    return episodes


def _length(runs: Sequence[EpisodeRows]) -> int:
    return sum(len(run.rows) for run in runs)


def _reconcile(
    info: Info, listed: list[EpisodeEntry], found: list[EpisodeEntry], unread: set[Location]
) -> list[EpisodeEntry]:
    """Match the `listed` episodes with those `found` in the data, and note how they differ.

    Episodes listed in the `unread` files are left as they are.
    """
    source = meta.episodes_location(info)
    if _are_renumbered(listed, found):
        info.decisions.append(
            f"{source} numbers the episodes otherwise than the data does. Their lengths agree one "
            "by one, so they are paired in order, under the numbers of the data."
        )
        return [replace(real, row=entry.row) for entry, real in zip(listed, found, strict=True)]
    by_number = defaultdict(list)
    for entry in found:
        by_number[entry.number].append(entry)
    located = [
        entry if entry.file in unread else _locate(entry, by_number.get(entry.number, []))
        for entry in listed
    ]
    if moved := [new for old, new in zip(listed, located, strict=True) if old.file != new.file]:
        info.decisions.append(
            f"The metadata names the wrong file for {format_episodes(moved)}. The steps are taken "
            f"from where they are, such as {moved[0].file}."
        )

    # Where the list and the files disagree on which episodes there are, the total decides.
    total, known = info.fields.count("total_episodes", 0), {entry.number for entry in listed}
    absent = [entry for entry in located if entry.number not in by_number]
    count = len(located)
    if absent and not unread and 0 < total == count - len(absent):
        info.left_out[format_episodes(absent)] = (
            f"still listed in {source}, but neither in the data nor in 'total_episodes'"
        )
        located = [replace(x, is_left_out=x.number not in by_number) for x in located]
        count = total
    extra = [_locate(each[0], each) for number, each in by_number.items() if number not in known]
    if extra and (not listed or total == count + len(extra)):
        info.decisions.append(f"{source} lacks {format_episodes(extra)}, taken from the data.")
    elif extra:
        info.left_out[format_episodes(extra)] = (
            f"in {extra[0].file}, but neither in {source} nor in 'total_episodes'. To take "
            f"everything, set that to {count + len(extra)} in {info.file}"
        )
        extra = [replace(entry, is_left_out=True) for entry in extra]
    return sorted(located + extra, key=lambda entry: entry.number)


def _are_renumbered(listed: list[EpisodeEntry], found: list[EpisodeEntry]) -> bool:
    """Whether the list and the data differ only in their numbers, as after a delete or merge."""
    if len(listed) != len(found) or [x.number for x in listed] == sorted(x.number for x in found):
        return False
    pairs = zip(listed, found, strict=True)
    return all(entry.length == (real.length or _rows_in(real.file)) for entry, real in pairs)


def _rows_in(file: Location) -> int | None:
    with suppress(MissingFileError, CorruptionError), closing(DataFile(file)) as steps:
        return steps.count
    return None


def _locate(entry: EpisodeEntry, candidates: list[EpisodeEntry]) -> EpisodeEntry:
    """Pick a listed episode's data. Files left from an earlier upload can repeat its number."""
    if entry.is_listed and len(candidates) > 1:
        candidates = [x for x in candidates if x.file == entry.file] or candidates
        candidates = [x for x in candidates if x.length == entry.length] or candidates
    if len(candidates) > 1:
        files = " and in ".join(str(x.file) for x in candidates[:2])
        return replace(
            entry,
            file=candidates[0].file,
            fault=f"'episode_index' {entry.number} is in {files}, and nothing tells which counts",
        )
    if not candidates:
        return entry
    [real] = candidates
    if real.file != entry.file and real.runs and entry.length not in (0, real.length):
        return entry  # The candidate is a leftover, and the listed file is missing or damaged.
    return replace(real, row=entry.row)


def _check_totals(info: Info, found: list[EpisodeEntry]) -> None:
    totals = {"total_episodes": len(found)}
    if all(entry.length for entry in found):
        totals["total_frames"] = sum(entry.length for entry in found)
    for key, real in totals.items():
        if (declared := info.fields.count(key, real)) != real:
            info.decisions.append(f"{key!r} in {info.file} is {declared}, but there are {real}.")
    gaps = [after for before, after in pairwise(found) if after.number > before.number + 1]
    if gaps:
        info.decisions.append(
            f"The episodes' numbers have gaps, before {format_episodes(gaps)}. The attribute "
            "'episode_index' keeps them."
        )
