"""Which frames of which video are an episode's."""

import logging
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from trajstore._arrays import Floats, Ints
from trajstore._convert import video_files
from trajstore._convert.lerobot import lists
from trajstore._convert.lerobot.catalogue import MAX_REMOTE_FILES, Entry, numbers_of
from trajstore._convert.lerobot.info import Info
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, Error

logger = logging.getLogger("trajstore")


@dataclass(frozen=True)
class Shot:
    """An episode's part of a video: from `start` up to `stop`, in seconds."""

    file: Location
    start: float = 0.0
    stop: float = np.inf
    first: int | None = None
    """The number of its first frame, where frames were counted because the times are wrong."""
    fault: str = ""
    """Why its frames cannot be told, if they cannot."""

    def frame_numbers(self, frames: Floats, steps: Floats, fps: float) -> Ints:
        """The frame for each step, given the times of both."""
        half = 0.5 / fps
        first, last = frames.searchsorted([self.start - half, self.stop - half]).tolist()
        if self.first is not None:
            first, last = self.first, min(self.first + len(steps), len(frames))
        if last - first == len(steps):  # Timestamps drift, and do not always begin at 0.
            return np.arange(first, last)
        numbers = frames.searchsorted(self.start + steps - half)
        is_near = np.abs(frames.take(numbers, mode="clip") - (self.start + steps)) <= half
        if not is_near.all() or numbers.max() >= last or (np.diff(numbers) < 0).any():
            span = f" from {self.start:.3f} s to {self.stop:.3f} s" * (self.stop < np.inf)
            raise CorruptionError(
                f"{self.file} has {last - first} frames for {len(steps)} steps{span}, and not "
                "one at each 'timestamp'"
            )
        return numbers


def shots(info: Info, entries: list[Entry], camera: str) -> list[Shot]:
    declared = [
        Shot(
            info.declared(entry.number, entry.row, camera),
            entry.row.number(f"videos/{camera}/from_timestamp", 0.0),
            entry.row.number(f"videos/{camera}/to_timestamp", np.inf),
        )
        for entry in entries
    ]
    if info.version == 2:
        return _in_own_files(info, entries, camera, declared)
    unlisted = f"{lists.episodes_place(info)} does not say where its frames of {camera!r} are"
    for at, entry in enumerate(entries):
        if not entry.is_listed:
            declared[at] = Shot(entry.file, fault=unlisted)
    declared = _exclusive(info, entries, camera, declared)
    is_absent = info.place.is_local and not all(map(Location.exists, _files(declared)))
    if _are_end_to_end(info, entries, declared) and not is_absent:
        return declared
    return _counted(info, entries, camera, declared) or _apart(info, entries, camera, declared)


def _files(declared: list[Shot]) -> dict[Location, list[int]]:
    """The positions of each video's shots, by their times."""
    files = defaultdict(list)
    for at in sorted(range(len(declared)), key=lambda at: declared[at].start):
        if not declared[at].fault:
            files[declared[at].file].append(at)
    return files


def _in_own_files(
    info: Info, entries: list[Entry], camera: str, declared: list[Shot]
) -> list[Shot]:
    """Version 2: a file's name tells its episode, in whatever chunk it lies."""
    is_moved = any(entry.file != info.declared(entry.number, entry.row) for entry in entries)
    present = info.present(camera) if is_moved or info.place.is_local else {}
    by_number = defaultdict(list)
    for file, numbers in present.items():
        by_number[numbers.get("episode_index")].append(file)
    found, moved = [], []
    for entry, shot in zip(entries, declared, strict=True):
        is_elsewhere = shot.file not in present and len(by_number[entry.number]) == 1
        found.append(Shot(by_number[entry.number][0]) if is_elsewhere else shot)
        moved += [entry] * is_elsewhere
    if moved:
        logger.warning(
            "The videos of %r are in other chunks than %s says, for %s, and are taken from there.",
            *(camera, info.file, numbers_of(moved)),
        )
    return found


def _frames(info: Info, start: float, stop: float) -> float:
    return float(np.round((stop - start) * info.fps))


def _exclusive(info: Info, entries: list[Entry], camera: str, declared: list[Shot]) -> list[Shot]:
    """Some writers give the time of the last frame for `to_timestamp`, and not of its end.

    A video that lost a frame looks the same, except that the next episode begins at that time.
    """
    pairs = zip(entries, declared, strict=True)
    is_short = [_frames(info, x.start, x.stop) == entry.length - 1 for entry, x in pairs]
    is_rule, found, changed = 2 * sum(is_short) > len(is_short), list(declared), []
    for positions in _files(declared).values():
        starts = [*(declared[at].start for at in positions[1:]), np.inf]
        was_inclusive = False
        for at, following in zip(positions, starts, strict=True):
            room = _frames(info, declared[at].stop, following) if is_short[at] else 0
            was_inclusive = room == 1 or (room > 1 and (is_rule or was_inclusive))
            if was_inclusive:
                found[at] = replace(declared[at], stop=declared[at].stop + 1 / info.fps)
                changed.append(at)
    if changed:
        logger.warning(
            "'videos/%s/to_timestamp' in %s is the time of the last frame, and not of its end, "
            "for %s. That frame is taken too.",
            *(
                camera,
                lists.episodes_place(info),
                numbers_of(entries[at] for at in sorted(changed)),
            ),
        )
    return found


def _are_end_to_end(info: Info, entries: list[Entry], declared: list[Shot]) -> bool:
    """Whether the times fill each video from its start, with a frame for each step."""
    for positions in _files(declared).values():
        end = 0.0
        for at in positions:
            shot = declared[at]
            is_whole = _frames(info, shot.start, shot.stop) in (entries[at].length, np.inf)
            if _frames(info, end, shot.start) or not is_whole:
                return False
            end = shot.start + entries[at].length / info.fps
    return not any(shot.fault for shot in declared)


def _counted(
    info: Info, entries: list[Entry], camera: str, declared: list[Shot]
) -> list[Shot] | None:
    """The shots as the videos show them, if those hold just the episodes, each in one piece.

    LeRobot's tools for merging have written wrong files and times, but videos in the right order.
    """
    files, lengths = list(info.present(camera)), [entry.length for entry in entries]
    if not all(lengths) or (not info.place.is_local and len(files) > MAX_REMOTE_FILES):
        return None
    is_in_order = all(sorted(positions) == positions for positions in _files(declared).values())
    if not is_in_order and not _overlaps(info, entries, declared):
        return None  # The times are possible, and say that the videos have another order.
    try:
        ends = list(accumulate(map(video_files.frame_count, files), initial=0))
    except Error:
        return None  # It is reported in its turn, if the camera is wanted.
    firsts = list(accumulate(lengths, initial=0))
    if ends[-1] != firsts[-1] or not set(ends) <= set(firsts):
        return None
    found = []
    for first, length in zip(firsts, lengths, strict=False):
        at = int(np.searchsorted(ends, first, "right")) - 1
        start = first - ends[at]
        found.append(Shot(files[at], start / info.fps, (start + length) / info.fps, start))
    wrong = [
        entry
        for entry, old, new in zip(entries, declared, found, strict=True)
        if old.file != new.file or _frames(info, old.start, new.start)
    ]
    if wrong:
        logger.warning(
            "%s has the wrong file or times of %r for %s. The videos have just a frame for each "
            "step, and end where episodes do, so their frames are taken in order.",
            *(lists.episodes_place(info), camera, numbers_of(wrong)),
        )
    return found


def _overlaps(info: Info, entries: list[Entry], declared: list[Shot]) -> dict[int, int]:
    """For each shot that shares frames with another, the position of that one."""

    def end(at: int) -> float:
        return min(declared[at].stop, declared[at].start + entries[at].length / info.fps)

    found: dict[int, int] = {}
    for positions in _files(declared).values():
        reaching = positions[0]
        for before, at in pairwise(positions):
            reaching = max(reaching, before, key=end)
            if _frames(info, declared[at].start, end(reaching)) > 0:
                found |= {at: reaching, reaching: at}
    return found


def _apart(info: Info, entries: list[Entry], camera: str, declared: list[Shot]) -> list[Shot]:
    """The shots as declared, but for those that claim the same frames."""
    found = list(declared)
    for at, other in _overlaps(info, entries, declared).items():
        fault = (
            f"'videos/{camera}/file_index' and 'from_timestamp' in {entries[at].row.where} give "
            f"it frames of {declared[at].file} that episode {entries[other].number} has too"
        )
        found[at] = replace(declared[at], fault=fault)
    return found
