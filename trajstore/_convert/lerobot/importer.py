"""Imports a LeRobot dataset of version 1, 2 or 3."""

import re
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_starts
from trajstore._convert import convention, flat
from trajstore._convert.lerobot import cameras, catalogue, data_files, meta
from trajstore._convert.lerobot.cameras import VideoSpan
from trajstore._convert.lerobot.catalogue import EpisodeEntry, format_episodes
from trajstore._convert.lerobot.data_files import DataFile, EpisodeRows
from trajstore._convert.lerobot.meta import Info
from trajstore._convert.reader import Choices, Leaf, OpenFiles, Reader, SourceRecord
from trajstore._convert.video_files import Clip, VideoFile, declared_extent
from trajstore._display import format_names
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError, UnsupportedError

_TASK_KEYS = ("tasks", "task")


class LeRobot(Reader):
    options = ("split",)
    has_odd_episodes = True
    ends = "where 'episode_index' changes"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        self._info = info = Info(location)
        self.decisions, self.left_out = info.decisions, info.left_out
        self._decided: set[str] = set()
        self._tasks_file, self._tasks = meta.read_texts(info, "task")
        if not self._tasks and info.version > 1:
            self.decisions.append(
                f"{self._tasks_file} is missing or empty, so 'task_index' has no texts."
            )
        self._entries = catalogue.entries(info)
        if info.version == 1:
            self._spans = self._spans_in_steps()
        else:
            self._spans = {key: cameras.spans(info, self._entries, key) for key in info.cameras}
        if info.version == 2:
            self.ends = "where their files do"
        self._positions = self._split_positions()
        self.count = len(self._positions)

        self._names = data_files.column_names([*info.features, *self._spans])
        if meta.is_done_terminal(info):
            self._names["next.done"] = "terminated"
        self.videos = {self._names[key]: info.is_depth(key) for key in self._spans}
        standard = convention.standard_names(set(self._names.values()))
        stored = {
            key: name if name in choices.rename else standard[name]
            for key, name in self._names.items()
        }
        self.metadata = meta.store_metadata(info, stored)
        self.left_out |= meta.unread_files(info)

    def _spans_in_steps(self) -> dict[str, list[VideoSpan]]:
        """The videos of version 1, where a camera's column holds a video's path and a time."""
        spans: dict[str, list[VideoSpan]] = {}
        with closing(OpenFiles()) as files:
            for entry in self._entries:
                steps = files.get("steps", entry.file, partial(DataFile, entry.file))
                for field in steps.schema:
                    if data_files.has_fields(field.type, "path", "timestamp"):
                        first = pa.chunked_array(steps.chunks(field.name, entry.runs[0].rows[:1]))
                        file = self.location / first[0]["path"].as_py()
                        spans.setdefault(field.name, []).append(VideoSpan(file))
        return spans

    def _split_positions(self) -> list[int]:
        """The positions of the split's episodes."""
        everything = [at for at, entry in enumerate(self._entries) if not entry.is_left_out]
        if self.choices.split is None:
            return everything
        whole = {"train": f"0:{len(everything)}"} if self._info.version == 1 else {}
        splits, ranges = self._info.fields.object("splits", whole), {}
        name = self.require_split(splits.values)
        for key in splits.values:
            if match := re.fullmatch(r"\s*([0-9]+)\s*:\s*([0-9]+)\s*", str(splits.values[key])):
                ranges[key] = range(int(match[1]), int(match[2]))
        if name not in ranges:
            raise splits.error(name, "a range of episodes, such as '0:50'")
        if list(ranges.values()) == [range(len(everything))]:  # One split has all, even with gaps.
            return everything
        numbers = {at: self._entries[at].number for at in everything}
        if left := [at for at, x in numbers.items() if not any(x in y for y in ranges.values())]:
            episodes = format_episodes(self._entries[at] for at in left)
            self.left_out[episodes] = f"in no split of {self._info.file}"
        return [at for at, number in numbers.items() if number in ranges[name]]

    def _decide_once(self, topic: str, sentence: str) -> None:
        """Note a decision that only an episode's steps show, for the first such episode."""
        if topic not in self._decided:
            self._decided.add(topic)
            self.decisions.append(f"{sentence} Other episodes like it are not named.")

    def file(self, number: int) -> Location:
        return self._entries[self._positions[number]].file

    def other_files(self, number: int) -> dict[str, Location]:
        at = self._positions[number]
        return {self._names[key]: spans[at].file for key, spans in self._spans.items()}

    def files_of(self, number: int) -> list[Location]:
        runs = self._entries[self._positions[number]].runs
        return [*super().files_of(number), *(run.file for run in runs)]

    def shared_files(self) -> list[Location]:
        return [self._info.file, self._tasks_file, meta.episodes_location(self._info)]

    def parts(self) -> list[int]:
        paths = np.array([self.file(number).path for number in range(self.count)], dtype=object)
        return list(run_starts(paths).tolist())

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        at = self._positions[number]
        entry = self._locate(self._entries[at], files)
        opened = [_open_data_file(files, run.file, slot) for slot, run in enumerate(entry.runs)]

        def array(key: str, start: int = 0, stop: int = entry.length) -> Any:
            chunks = []
            for steps, run in zip(opened, entry.runs, strict=True):
                chunks += steps.chunks(key, run.rows[max(start, 0) : max(stop, 0)])
                start, stop = start - len(run.rows), stop - len(run.rows)
            return pa.chunked_array(chunks)

        def column(key: str) -> Any:
            def read(start: int, stop: int) -> Any:
                return data_files.column_values(key, array(key, start, stop), self._info)

            size = flat.rows_in_block(array(key, 0, 1).nbytes)
            return flat.read_in_blocks(read, 0, entry.length, size)

        present = opened[0].schema.names
        keys = [key for key in present if key not in self._spans and not key.startswith("__")]
        names = data_files.column_names([*keys, *self._spans]) | self._names
        leaves = {names[key]: Leaf(partial(column, key)) for key in keys}
        self._check_length(entry, leaves)
        if "task" not in leaves:
            leaves |= self._task_column(entry, leaves.get("task_index"))

        def clip(key: str) -> Clip:
            span, times = self._spans[key][at], np.arange(entry.length) / self._info.fps
            if span.fault:
                raise CorruptionError(span.fault)
            if self._info.version == 1:
                times = _times_in_video(key, array(key))
            elif "timestamp" in keys:
                times = np.ravel(column("timestamp")).astype(np.float64)
            video = files.get(
                key, span.file, partial(VideoFile, span.file, self.videos[names[key]])
            )
            return Clip(video, span.frame_numbers(video, times, self._info.fps))

        def check_clip(key: str) -> None:
            """Look at the video's header, and at all its packets only if that leaves a doubt."""
            span = self._spans[key][at]
            if not span.fault:
                extent = files.get((key, "header"), span.file, partial(declared_extent, span.file))
                if span.is_plain(extent, entry.length, self._info.fps):
                    return
            clip(key)

        for key in self._spans:
            leaves[names[key]] = Leaf(partial(clip, key), check=partial(check_clip, key))
        attrs = {k: x for k, x in entry.row.values.items() if "/" not in k and "dataset_" not in k}
        for key in ("length", *(_TASK_KEYS if "task" in leaves else ())):
            attrs.pop(key, None)
        attrs |= {"episode_index": entry.number, "fps": self._info.fps}
        attrs |= {"robot_type": self._info.fields.values.get("robot_type")}
        origins = {names[key]: key for key in [*keys, *self._spans]}
        return SourceRecord(leaves, attrs, origins=origins)

    def _locate(self, entry: EpisodeEntry, files: OpenFiles) -> EpisodeEntry:
        """The entry with its `runs` filled in. Raises if its steps cannot be found."""
        if not entry.runs and not entry.fault:
            try:
                entry = replace(entry, runs=self._runs(entry, _open_data_file(files, entry.file)))
            except (MissingFileError, CorruptionError):
                other = self._scanned_entries.get(entry.number)
                if other is None or not (other.runs or other.fault):
                    raise
                entry = other
        if entry.fault:
            raise CorruptionError(entry.fault)
        return entry

    def _runs(self, entry: EpisodeEntry, steps: DataFile) -> tuple[EpisodeRows, ...]:
        runs = [EpisodeRows(entry.number, entry.file, range(steps.count), None)] * bool(steps.count)
        if self._info.version == 3:
            runs = [run for run in steps.runs() if run.episode == entry.number]
            runs = [run for run in runs if entry.length in (0, len(run.rows))]
        if len(runs) != 1:
            steps_of = f"the {entry.length} steps" if entry.length else "the steps"
            raise CorruptionError(
                f"{entry.file} lacks {steps_of} of 'episode_index' {entry.number}, which "
                f"{entry.row.where or 'its name'} puts there"
            )
        return tuple(runs)

    @cached_property
    def _scanned_entries(self) -> dict[int, EpisodeEntry]:
        """The episodes by number, from a late scan of a dataset with many remote files."""
        if self._info.version != 3 or any(entry.runs for entry in self._entries):
            return {}
        found = catalogue.scan_data_files(self._info, self._entries)
        rows = {entry.number: entry.row for entry in self._entries}
        return {entry.number: entry for entry in found if entry.row is rows.get(entry.number)}

    def _check_length(self, entry: EpisodeEntry, leaves: dict[str, Leaf]) -> None:
        """Raise if the listed length is wrong, unless `frame_index` shows that no step is lost."""
        if (declared := entry.row.count("length", entry.length)) == entry.length:
            return
        mismatch = (
            f"'length' in {entry.row.where} is {declared}, but {entry.file} has {entry.length} "
            "steps of the episode"
        )
        counter = np.ravel(leaves["frame_index"].load()) if "frame_index" in leaves else ()
        if not np.array_equal(counter, np.arange(entry.length)):
            raise CorruptionError(f"{mismatch}, and no 'frame_index' shows that they are all")
        self._decide_once(
            "length", f"{mismatch}. Their 'frame_index' has no gap, so they are taken."
        )

    def _task_column(self, entry: EpisodeEntry, indices: Leaf | None) -> dict[str, Leaf]:
        """The column `task`: by `task_index`, or else from the list of episodes, if that tells."""
        if self._tasks and indices is not None:
            texts = partial(self._task_texts, entry, indices)
            return {"task": Leaf(texts, check=texts)}
        if self._has_one_task_each:
            return {"task": Leaf(lambda: _listed_tasks(entry) * entry.length)}
        return {}

    @cached_property
    def _has_one_task_each(self) -> bool:
        return all(len(_listed_tasks(x)) == 1 for x in self._entries if not x.is_left_out)

    def _task_texts(self, entry: EpisodeEntry, indices: Leaf) -> list[Any]:
        numbers, own = np.ravel(indices.load()).tolist(), _listed_tasks(entry)
        if not (unknown := set(numbers) - self._tasks.keys()):
            texts = [self._tasks[number] for number in numbers]
            if unused := [task for task in own if task not in texts]:
                self._decide_once(
                    "unused task",
                    f"{entry.row.where} lists {format_names(unused)}, which is no step's task. "
                    "As in LeRobot, 'task_index' counts, so that text is left out.",
                )
            return texts
        lack = f"{self._tasks_file} has no 'task_index' {min(unknown)}"
        if len(set(numbers)) > 1 or len(own) != 1:
            raise CorruptionError(lack)
        self._decide_once(
            "task", f"{lack}, so episode {entry.number} has its task from {entry.row.where}."
        )
        return own * len(numbers)


def _listed_tasks(entry: EpisodeEntry) -> list[str]:
    """The tasks that the list of episodes gives. Some datasets give a single one as plain text."""
    given = [entry.row.values.get(key) for key in _TASK_KEYS]
    each = [task for x in given for task in (x if isinstance(x, list) else [x])]
    return list(dict.fromkeys(task for task in each if isinstance(task, str)))


def _open_data_file(files: OpenFiles, file: Location, slot: int = 0) -> DataFile:
    return files.get(("steps", slot), file, partial(DataFile, file))


def _times_in_video(key: str, array: Any) -> Any:
    cells = array.combine_chunks()
    if len(cells.field("path").unique()) > 1:
        raise UnsupportedError(f"{key!r} names several videos within one episode")
    return cells.field("timestamp").to_numpy(zero_copy_only=False).astype(np.float64)
