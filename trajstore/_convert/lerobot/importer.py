"""A LeRobot dataset as records."""

import logging
import re
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import run_starts
from trajstore._convert import convention
from trajstore._convert.lerobot import cameras, catalogue, columns, lists, store_metadata
from trajstore._convert.lerobot.cameras import Shot
from trajstore._convert.lerobot.catalogue import Entry, numbers_of
from trajstore._convert.lerobot.info import Info
from trajstore._convert.lerobot.step_files import Run, Steps
from trajstore._convert.reader import Choices, Files, Leaf, Reader, Record
from trajstore._convert.video_files import Clip, VideoFile
from trajstore._display import keyword
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, MissingFileError, UnsupportedError

logger = logging.getLogger("trajstore")


class LeRobot(Reader):
    takes = ("split",)
    ends = "where 'episode_index' changes"

    def __init__(self, place: Location, choices: Choices) -> None:
        super().__init__(place, choices)
        self._info = info = Info(place)
        self._told: set[str] = set()
        self._tasks_file, self._tasks = lists.texts(info, "task")
        if not self._tasks and info.version > 1:
            logger.warning(
                "%s is missing or empty, so 'task_index' has no texts.", self._tasks_file
            )
        self._all = catalogue.entries(info)
        if info.version == 1:
            self._shots = self._shots_in_steps()
        else:
            self._shots = {key: cameras.shots(info, self._all, key) for key in info.cameras}
        if info.version == 2:
            self.ends = "where their files do"
        self._positions = self._chosen()
        self.count = len(self._positions)

        self._names = columns.nested([*info.features, *self._shots])
        self.videos = {self._names[key]: info.is_depth(key) for key in self._shots}
        standard = convention.standard_names(set(self._names.values()))
        stored = {
            key: name if name in choices.rename else standard[name]
            for key, name in self._names.items()
        }
        self.metadata = store_metadata.described(info, stored)
        self._warn_of_done()

    def _shots_in_steps(self) -> dict[str, list[Shot]]:
        """In version 1, a camera's column has the path of a video and a time in it."""
        shots: dict[str, list[Shot]] = {}
        with closing(Files()) as files:
            for entry in self._all:
                steps = files.held("steps", entry.file, partial(Steps, entry.file))
                for field in steps.schema:
                    if columns.has_fields(field.type, "path", "timestamp"):
                        first = pa.chunked_array(steps.chunks(field.name, entry.runs[0].rows[:1]))
                        file = self.place / first[0]["path"].as_py()
                        shots.setdefault(field.name, []).append(Shot(file))
        return shots

    def _chosen(self) -> list[int]:
        """The positions of the split's episodes."""
        everything = list(range(len(self._all)))
        if self.choices.split is None:
            return everything
        whole = {"train": f"0:{len(everything)}"} if self._info.version == 1 else {}
        splits, spans = self._info.fields.object("splits", whole), {}
        name = self.chosen_split(splits.values)
        for key in splits.values:
            if match := re.fullmatch(r"\s*([0-9]+)\s*:\s*([0-9]+)\s*", str(splits.values[key])):
                spans[key] = range(int(match[1]), int(match[2]))
        if name not in spans:
            raise splits.wrong(name, "a range of episodes, such as '0:50'")
        if list(spans.values()) == [range(len(everything))]:  # It counts, whatever the numbers.
            return everything
        if left := [x for x in self._all if not any(x.number in span for span in spans.values())]:
            logger.warning("No split in %s has %s.", self._info.file, numbers_of(left))
        return [at for at in everything if self._all[at].number in spans[name]]

    def _warn_of_done(self) -> None:
        keys = list(self._info.features)
        if self._all and (self.place.is_local or not keys):
            with (
                suppress(MissingFileError, CorruptionError),  # It is reported in its turn.
                closing(Steps(self._all[0].file)) as steps,
            ):
                keys = steps.schema.names
        is_terminated = convention.standard_names(keys).get("next.done") == "terminated"
        if is_terminated and "next.done" not in self.choices.rename:
            logger.warning(
                "LeRobot's 'next.done' is set at time limits too, and often on every last step. "
                "So as 'terminated' it does not mean a terminal state; %s can call it 'done'.",
                keyword("rename"),
            )

    def _tell(self, topic: str, notice: str) -> None:
        if topic not in self._told:
            self._told.add(topic)
            logger.warning("%s Other episodes like it are not named.", notice)

    def file(self, number: int) -> Location:
        return self._all[self._positions[number]].file

    def other_files(self, number: int) -> dict[str, Location]:
        at = self._positions[number]
        return {self._names[key]: shots[at].file for key, shots in self._shots.items()}

    def parts(self) -> list[int]:
        paths = np.array([self.file(number).path for number in range(self.count)], dtype=object)
        return list(run_starts(paths).tolist())

    def record(self, number: int, files: Files) -> Record:
        at = self._positions[number]
        entry = self._located(self._all[at], files)
        opened = [_opened(files, run.file, slot) for slot, run in enumerate(entry.runs)]

        def array(key: str) -> Any:
            parts = zip(opened, entry.runs, strict=True)
            return pa.chunked_array(
                [x for steps, run in parts for x in steps.chunks(key, run.rows)]
            )

        def column(key: str) -> Any:
            return columns.values(key, array(key), self._info.shapes.get(key, ()), self.place)

        present = opened[0].schema.names
        keys = [key for key in present if key not in self._shots and not key.startswith("__")]
        names = columns.nested([*keys, *self._shots]) | self._names
        leaves = {names[key]: Leaf(partial(column, key)) for key in keys}
        self._check_length(entry, leaves)
        if self._tasks and "task_index" in leaves and "task" not in leaves:
            leaves["task"] = Leaf(partial(self._task_texts, entry, leaves["task_index"]))

        def clip(key: str) -> Clip:
            shot, times = self._shots[key][at], np.arange(entry.length) / self._info.fps
            if shot.fault:
                raise CorruptionError(shot.fault)
            if self._info.version == 1:
                times = _times_in_video(key, array(key))
            elif "timestamp" in keys:
                times = np.ravel(column("timestamp")).astype(np.float64)
            video = files.held(
                key, shot.file, partial(VideoFile, shot.file, self.videos[names[key]])
            )
            return Clip(video, shot.frame_numbers(video.times, times, self._info.fps))

        leaves |= {names[key]: Leaf(partial(clip, key)) for key in self._shots}
        attrs = {k: x for k, x in entry.row.values.items() if "/" not in k and "dataset_" not in k}
        attrs.pop("length", None)
        attrs |= {"episode_index": entry.number, "fps": self._info.fps}
        return Record(leaves, attrs | {"robot_type": self._info.fields.values.get("robot_type")})

    def _located(self, entry: Entry, files: Files) -> Entry:
        """With its runs."""
        if not entry.runs and not entry.fault:
            try:
                entry = replace(entry, runs=self._runs(entry, _opened(files, entry.file)))
            except (MissingFileError, CorruptionError):
                other = self._surveyed.get(entry.number)
                if other is None or not (other.runs or other.fault):
                    raise
                entry = other
        if entry.fault:
            raise CorruptionError(entry.fault)
        return entry

    def _runs(self, entry: Entry, steps: Steps) -> tuple[Run, ...]:
        runs = [Run(entry.number, entry.file, range(steps.count), None)] * bool(steps.count)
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
    def _surveyed(self) -> dict[int, Entry]:
        """Of a dataset with too many remote files to look into them all beforehand."""
        if self._info.version != 3 or any(entry.runs for entry in self._all):
            return {}
        found = catalogue.surveyed(self._info, self._all)
        rows = {entry.number: entry.row for entry in self._all}
        return {entry.number: entry for entry in found if entry.row is rows.get(entry.number)}

    def _check_length(self, entry: Entry, leaves: dict[str, Leaf]) -> None:
        """Steps that count from 0 without a gap are an episode, whatever the list says."""
        if (declared := entry.row.count("length", entry.length)) == entry.length:
            return
        mismatch = (
            f"'length' in {entry.row.where} is {declared}, but {entry.file} has {entry.length} "
            "steps of the episode"
        )
        counter = np.ravel(leaves["frame_index"].load()) if "frame_index" in leaves else ()
        if not np.array_equal(counter, np.arange(entry.length)):
            raise CorruptionError(f"{mismatch}, and no 'frame_index' shows that they are all")
        self._tell("length", f"{mismatch}. Their 'frame_index' has no gap, so they are taken.")

    def _task_texts(self, entry: Entry, indices: Leaf) -> list[Any]:
        numbers = np.ravel(indices.load()).tolist()
        if not (unknown := set(numbers) - self._tasks.keys()):
            return [self._tasks[number] for number in numbers]
        lack = f"{self._tasks_file} has no 'task_index' {min(unknown)}"
        own = entry.row.values.get("tasks")
        if len(set(numbers)) > 1 or not isinstance(own, list) or len(own) != 1:
            raise CorruptionError(lack)
        self._tell(
            "task", f"{lack}, so episode {entry.number} has its task from {entry.row.where}."
        )
        return own * len(numbers)


def _opened(files: Files, file: Location, slot: int = 0) -> Steps:
    return files.held(("steps", slot), file, partial(Steps, file))


def _times_in_video(key: str, array: Any) -> Any:
    cells = array.combine_chunks()
    if len(cells.field("path").unique()) > 1:
        raise UnsupportedError(f"{key!r} names several videos within one episode")
    return cells.field("timestamp").to_numpy(zero_copy_only=False).astype(np.float64)
