"""Finds which frames of which video belong to each episode of a LeRobot dataset.

Two common mistakes in the metadata are corrected. A `to_timestamp` may be the time of the last
frame, and not the time after it. A video's file index or time may be out of date; the frames are
then taken in order, if there is one for each step and the videos end where episodes end.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from trajstore._arrays import Floats, Ints
from trajstore._convert import video_files
from trajstore._convert.lerobot import meta
from trajstore._convert.lerobot.catalogue import MAX_REMOTE_FILES, EpisodeEntry, format_episodes
from trajstore._convert.lerobot.meta import Info
from trajstore._convert.video_files import Extent, VideoFile
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, Error


@dataclass(frozen=True)
class VideoSpan:
    """An episode's part of a video: from `start` up to `stop`, in seconds."""

    file: Location
    start: float = 0.0
    stop: float = np.inf
    first: int | None = None
    """The number of the first frame, if frames were counted because the times are wrong."""
    fault: str = ""
    """Why the episode's frames cannot be identified. Empty if they can."""
    listed_frames: int | None = None
    """How many frames the list of episodes gives the whole video, if episodes share it."""

    def is_plain(self, extent: Extent, steps: int, fps: float) -> bool:
        """Whether a video of this length has just the listed frames, with one for each step."""
        if self.first is not None:
            return True
        if self.listed_frames is None:
            return extent.frames == steps
        has_one_each = np.round((self.stop - self.start) * fps) == steps
        return extent.frames == self.listed_frames and bool(has_one_each)

    def _check_total(self, extent: Extent, fps: float) -> None:
        """Raise unless the listed times account for a shared video of this length.

        A frame too many or too few moves all later ones, and the list does not show where it is.
        A video that lasts as long as listed shows that itself, in the times of its frames.
        """
        if self.listed_frames in (None, extent.frames, round(extent.seconds * fps)):
            return
        raise CorruptionError(
            f"{self.file} has {extent.frames} frames, but the times of its episodes come to "
            f"{self.listed_frames}. Nothing shows where they differ, so any of its episodes may be "
            "out of step. If you know, correct 'from_timestamp' and 'to_timestamp' in "
            f"meta/episodes, so that the video's last episode ends at {extent.frames / fps:.3f} s"
        )

    def frame_numbers(self, video: VideoFile, steps: Floats, fps: float) -> Ints:
        """The frame for each step, given the times of the steps."""
        self._check_total(video.extent, fps)
        frames, half = video.times, 0.5 / fps
        if self.listed_frames == len(frames) != round(video.extent.seconds * fps):
            frames = np.arange(len(frames)) / fps  # Its own rate, such as 29.97, would drift.
        first, last = frames.searchsorted([self.start - half, self.stop - half]).tolist()
        if self.first is not None:
            first, last = self.first, min(self.first + len(steps), len(frames))
        if last - first == len(steps):  # Timestamps drift, and do not always begin at 0.
            return np.arange(first, last)
        numbers = frames.searchsorted(self.start + steps - half)
        is_near = np.abs(frames.take(numbers, mode="clip") - (self.start + steps)) <= half
        if not is_near.all() or numbers.max() >= last or (np.diff(numbers) < 0).any():
            times = f" from {self.start:.3f} s to {self.stop:.3f} s" if self.stop < np.inf else ""
            raise CorruptionError(
                f"{self.file} has {last - first} frames for {len(steps)} steps{times}, and not "
                "one at each 'timestamp'"
            )
        return numbers


def spans(info: Info, entries: list[EpisodeEntry], camera: str) -> list[VideoSpan]:
    """Each episode's part of a camera's videos, with known mistakes in the metadata corrected."""
    declared = [
        VideoSpan(
            info.declared_file(entry.number, entry.row, camera),
            entry.row.number(f"videos/{camera}/from_timestamp", 0.0),
            entry.row.number(f"videos/{camera}/to_timestamp", np.inf),
        )
        for entry in entries
    ]
    if info.version == 2:
        return _match_by_file_name(info, entries, camera, declared)
    unlisted = f"{meta.episodes_location(info)} does not say where its frames of {camera!r} are"
    for at, entry in enumerate(entries):
        if not entry.is_listed:
            declared[at] = VideoSpan(entry.file, fault=unlisted)
    declared = _fix_inclusive_stops(info, entries, camera, declared)
    is_absent = info.location.is_local and not all(
        map(Location.exists, _positions_by_file(declared))
    )
    declared = _with_listed_frames(info, entries, declared)
    if _are_end_to_end(info, entries, declared) and not is_absent:
        return declared
    return _count_frames(info, entries, camera, declared) or _mark_overlaps(
        info, entries, camera, declared
    )


def _with_listed_frames(
    info: Info, entries: list[EpisodeEntry], declared: list[VideoSpan]
) -> list[VideoSpan]:
    """Tell each span of a shared video how many frames the list gives that video."""

    def stop(at: int) -> float:
        span = declared[at]
        return span.stop if span.stop < np.inf else span.start + entries[at].length / info.fps

    found = list(declared)
    for positions in _positions_by_file(declared).values():
        if len(positions) > 1 or _frames_between(info, 0, declared[positions[0]].start):
            frames = int(_frames_between(info, 0, max(map(stop, positions))))
            for at in positions:
                found[at] = replace(declared[at], listed_frames=frames)
    return found


def _positions_by_file(declared: list[VideoSpan]) -> dict[Location, list[int]]:
    """For each video, the positions of its spans in `declared`, sorted by start time."""
    files = defaultdict(list)
    for at in sorted(range(len(declared)), key=lambda at: declared[at].start):
        if not declared[at].fault:
            files[declared[at].file].append(at)
    return files


def _match_by_file_name(
    info: Info, entries: list[EpisodeEntry], camera: str, declared: list[VideoSpan]
) -> list[VideoSpan]:
    """Find videos of version 2 by the episode number in their names, in whatever chunk."""
    is_moved = any(entry.file != info.declared_file(entry.number, entry.row) for entry in entries)
    present = info.present_files(camera) if is_moved or info.location.is_local else {}
    by_number = defaultdict(list)
    for file, numbers in present.items():
        by_number[numbers.get("episode_index")].append(file)
    found, moved = [], []
    for entry, span in zip(entries, declared, strict=True):
        is_elsewhere = span.file not in present and len(by_number[entry.number]) == 1
        found.append(VideoSpan(by_number[entry.number][0]) if is_elsewhere else span)
        if is_elsewhere:
            moved.append(entry)
    if moved:
        info.decisions.append(
            f"The videos of {camera!r} are in other chunks than {info.file} says, for "
            f"{format_episodes(moved)}, and are taken from there."
        )
    return found


def _frames_between(info: Info, start: float, stop: float) -> float:
    return float(np.round((stop - start) * info.fps))


def _fix_inclusive_stops(
    info: Info, entries: list[EpisodeEntry], camera: str, declared: list[VideoSpan]
) -> list[VideoSpan]:
    """Add a frame to the spans whose `to_timestamp` is their last frame's start, not its end.

    A video that lost a frame looks the same, except that the next episode begins at that time.
    """
    pairs = zip(entries, declared, strict=True)
    is_short = [_frames_between(info, x.start, x.stop) == entry.length - 1 for entry, x in pairs]
    is_rule, found, changed = 2 * sum(is_short) > len(is_short), list(declared), []
    for positions in _positions_by_file(declared).values():
        starts = [*(declared[at].start for at in positions[1:]), np.inf]
        was_inclusive = False
        for at, following in zip(positions, starts, strict=True):
            room = _frames_between(info, declared[at].stop, following) if is_short[at] else 0
            was_inclusive = room == 1 or (room > 1 and (is_rule or was_inclusive))
            if was_inclusive:
                found[at] = replace(declared[at], stop=declared[at].stop + 1 / info.fps)
                changed.append(at)
    if changed:
        info.decisions.append(
            f"'videos/{camera}/to_timestamp' is the time of the last frame, and not of its end, "
            f"for {format_episodes(entries[at] for at in sorted(changed))}. That frame is "
            "taken too."
        )
    return found


def _are_end_to_end(info: Info, entries: list[EpisodeEntry], declared: list[VideoSpan]) -> bool:
    """Whether the times fill each video from its start, with a frame for each step."""
    for positions in _positions_by_file(declared).values():
        end = 0.0
        for at in positions:
            span = declared[at]
            is_whole = _frames_between(info, span.start, span.stop) in (entries[at].length, np.inf)
            if _frames_between(info, end, span.start) or not is_whole:
                return False
            end = span.start + entries[at].length / info.fps
    return not any(span.fault for span in declared)


def _count_frames(
    info: Info, entries: list[EpisodeEntry], camera: str, declared: list[VideoSpan]
) -> list[VideoSpan] | None:
    """Spans found by counting frames. None unless the videos hold exactly the episodes.

    LeRobot's tools for merging have written wrong files and times, but videos in the right order.
    """
    files, lengths = list(info.present_files(camera)), [entry.length for entry in entries]
    if not all(lengths) or (not info.location.is_local and len(files) > MAX_REMOTE_FILES):
        return None
    try:
        counts = {file: video_files.declared_extent(file).frames for file in files}
    except Error:
        return None  # Reading the episode will report it, if the camera is wanted.
    if _are_possible(info, entries, declared, counts):
        return None
    ends = list(accumulate(counts.values(), initial=0))
    if sum(lengths) != ends[-1]:  # The videos may hold the frames of leftovers, or not.
        lengths = [0 if entry.is_left_out else entry.length for entry in entries]
    firsts = list(accumulate(lengths, initial=0))
    if not files or ends[-1] != firsts[-1] or not set(ends) <= set(firsts):
        return None
    found = []
    for first, length in zip(firsts, lengths, strict=False):
        at = min(int(np.searchsorted(ends, first, "right")), len(files)) - 1
        start = first - ends[at]
        found.append(VideoSpan(files[at], start / info.fps, (start + length) / info.fps, start))
    wrong = [
        entry
        for entry, old, new in zip(entries, declared, found, strict=True)
        if not entry.is_left_out
        and (old.file != new.file or _frames_between(info, old.start, new.start))
    ]
    if wrong:
        info.decisions.append(
            f"{meta.episodes_location(info)} has the wrong file or times of {camera!r} for "
            f"{format_episodes(wrong)}. The videos have just a frame for each step, and end where "
            "episodes do, so their frames are taken in order."
        )
    return found


def _are_possible(
    info: Info, entries: list[EpisodeEntry], declared: list[VideoSpan], counts: dict[Location, int]
) -> bool:
    """Whether the listed times may be right, given the `counts` of frames, and so must be kept.

    They may then say that the videos have another order, or that one episode has a frame too
    many and another one too few. Taking the frames in order would slip in both cases.
    """
    if _overlaps(info, entries, declared):
        return False
    if any(sorted(positions) != positions for positions in _positions_by_file(declared).values()):
        return True
    return all(
        not span.fault
        and counts.get(span.file)
        == (span.listed_frames or _frames_between(info, span.start, span.stop))
        for span in declared
    )


def _overlaps(info: Info, entries: list[EpisodeEntry], declared: list[VideoSpan]) -> dict[int, int]:
    """For each span that shares frames with another, the position of the other."""

    def end(at: int) -> float:
        return min(declared[at].stop, declared[at].start + entries[at].length / info.fps)

    found: dict[int, int] = {}
    for every in _positions_by_file(declared).values():
        positions = [at for at in every if not entries[at].is_left_out] or every[:1]
        reaching = positions[0]
        for before, at in pairwise(positions):
            reaching = max(reaching, before, key=end)
            if _frames_between(info, declared[at].start, end(reaching)) > 0:
                found |= {at: reaching, reaching: at}
    return found


def _mark_overlaps(
    info: Info, entries: list[EpisodeEntry], camera: str, declared: list[VideoSpan]
) -> list[VideoSpan]:
    """The spans as declared, with a fault on those that claim the same frames."""
    found = list(declared)
    for at, other in _overlaps(info, entries, declared).items():
        fault = (
            f"'videos/{camera}/file_index' and 'from_timestamp' in {entries[at].row.where} give "
            f"it frames of {declared[at].file} that episode {entries[other].number} has too"
        )
        found[at] = replace(declared[at], fault=fault)
    return found
