"""Reads a bag, or a folder of bags, as an episode for each recording.

Every file is read twice. `scanning.py` first finds what each topic holds, and when; `timing.py`
then chooses the steps. That makes the plan. `parts.py` reads the messages again, as signals.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from trajstore._arrays import Ints
from trajstore._columns import sparse
from trajstore._columns.schema import ancestors, is_under
from trajstore._columns.signals import CLOCK_COLUMN
from trajstore._columns.values import StoredValues
from trajstore._convert import convention
from trajstore._convert.bags import timing
from trajstore._convert.bags.messages import join
from trajstore._convert.bags.parts import Parts, TopicColumn
from trajstore._convert.bags.recordings import Recording, list_files, scan_recordings
from trajstore._convert.bags.scanning import Scanner, path_of
from trajstore._convert.bags.sensors import max_age_for
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    WantedColumn,
)
from trajstore._display import format_names, keyword
from trajstore._storage.location import Location
from trajstore.errors import ArgumentError, MissingFileError, SchemaError

_RATE_TOLERANCE = 0.02
_LEAST_SILENCE = 1.0  # Seconds. Topics often begin and end that far apart.


class Bags(Reader):
    options = ("clock", "signals", "episode_by")
    has_topics = True
    ends = "where each recording does"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, _with_paths(choices))
        if choices.episode_by not in (None, "file"):
            raise ArgumentError(f"bags take only {keyword('episode_by', 'file')}")
        scanner = Scanner(lambda path: path == self.choices.clock or self._wants(path))
        self._recordings = self._scan(scanner)
        self._topics = scanner.topics
        if unknown := (choices.signals or {}).keys() - scanner.declared.keys():
            raise ArgumentError(
                f"{keyword('signals')} names {format_names(sorted(unknown))}, but the topics are "
                f"{format_names(scanner.declared.values())}"
            )
        readable = [recording for recording in self._recordings if not recording.error]
        found = [timing.take_times(recording) for recording in readable]
        self._uses_headers = self._believes_headers(readable, found)
        times = [{path: x.chosen(self._uses_headers) for path, x in each.items()} for each in found]
        times = [{path: x for path, x in each.items() if len(x)} for each in times]
        self._note_left_out(scanner, readable, found, times)
        stamped = {path for each in found for path, x in each.items() if x.stamps is not None}
        del found
        self._origins: dict[str, TopicColumn] = {}
        if any(times):
            self._choose_steps(readable, times, scanner.declared)
            taken = [x for x in zip(readable, times, strict=True) if not x[0].error]
            self._choose_columns(taken, stamped)
        for recording in readable:
            if not recording.error and not len(recording.steps):
                reasons = "".join(f". {what}: {why}" for what, why in self.left_out.items())
                message = f"{recording.location} has no message that can be taken{reasons}"
                recording.error = EmptyEpisodeError(message)

    def _wants(self, path: str) -> bool:
        """Whether the import may take a column of the topic at `path`."""
        choices = self.choices
        names = {path, *convention.standard_names([path]).values()}
        names |= set(convention.apply_renames([path], choices.rename, None).values())
        if any(is_under(name, excluded) for name in names for excluded in choices.exclude):
            return False
        names |= {new for old, new in choices.rename.items() if is_under(old, path)}
        pairs = [(name, chosen) for name in names for chosen in choices.columns]
        return not pairs or any(is_under(a, b) or is_under(b, a) for a, b in pairs)

    def _scan(self, scanner: Scanner) -> list[Recording]:
        """Sets `count`. A file after the last recording that is asked for counts as one."""
        if not (listed := list_files(self.location)):
            raise MissingFileError(f"{self.location} has no file that ends in .mcap, .bag or .db3")
        recordings, whole = [], 0
        for recording in scan_recordings(listed, scanner, self.choices.episode_by is None):
            recording.error = next((file.error for file in recording.files if file.error), None)
            if recording.error and not self.choices.skips:
                raise type(recording.error)(
                    f"{recording.error}. Fetch it again, or pass {keyword('missing', 'skip')} to "
                    "take any other recordings that are whole"
                )
            recordings.append(recording)
            if (whole := whole + (not recording.error)) == self.choices.max_episodes:
                break
        scanned = {file.container.location.path for x in recordings for file in x.files}
        self.count = len(recordings) + sum(x.files[0].path not in scanned for x in listed)
        if joined := [x.location.name for x in recordings if len(x.files) > 1]:
            self.decisions.append(
                f"These are each split over several files: {format_names(joined)}. "
                f"{keyword('episode_by', 'file')} keeps numbered files apart."
            )
        if cut := [x.location.name for x in recordings if not x.is_complete and not x.error]:
            self.decisions.append(f"These were cut off, and are incomplete: {format_names(cut)}.")
        return recordings

    def _believes_headers(
        self, recordings: list[Recording], found: list[dict[str, timing.TopicTimes]]
    ) -> bool:
        why, stamped, bare = None, set[str](), set[str]()
        for recording, times in zip(recordings, found, strict=True):
            if not why and (why := timing.why_not_headers(times, self._topics)):
                why += f" in {recording.location.name}" * (len(recordings) > 1)
            stamped |= {path for path, x in times.items() if x.stamps is not None}
            bare |= {path for path, x in times.items() if x.stamps is None}
        if not why and (mixed := stamped & bare):
            why = f"only some messages of {self._topics[min(mixed)].name} have a stamp"
        if why or not stamped:
            why = why or "no topic has a header"
            self.decisions.append(f"Times are those at which messages were logged, as {why}.")
            return False
        self.decisions.append(
            "Times are the header stamps. They rise, and all topics lag the log's time equally, to "
            "within a second." + " Topics without a header have the log's time." * bool(bare)
        )
        return True

    def _note_left_out(
        self,
        scanner: Scanner,
        recordings: list[Recording],
        found: list[dict[str, timing.TopicTimes]],
        times: list[dict[str, Ints]],
    ) -> None:
        files = [file for recording in recordings for file in recording.files]
        unusable = sum((file.unusable for file in files), Counter[tuple[str, str]]())
        for each in found:
            unusable += Counter({(x, "they precede any keyframe"): each[x].skipped for x in each})
        taken = {path for each in times for path in each}
        for path in scanner.declared:
            if not self._wants(path):
                self.left_out[path] = "not asked for"
            elif path not in taken:
                self.left_out[path] = "it has no messages"
        for path in dict.fromkeys(path for path, _ in unusable):
            counts = {why: count for (topic, why), count in unusable.items() if topic == path}
            reasons = "; or ".join(counts)
            if path in taken:
                some = f"{sum(counts.values()):,} of the messages of {scanner.declared[path]}"
                self.left_out[some] = reasons
            else:
                self.left_out[path] = reasons.replace("they", "its messages", 1)
        if any(file.container.has_attachments for file in files):
            self.left_out["the attachments"] = "they are not messages"

    def _choose_steps(
        self, recordings: list[Recording], times: list[dict[str, Ints]], names: Mapping[str, str]
    ) -> None:
        clock = self.choices.clock or timing.default_clock(times, self._topics)
        if isinstance(clock, str) and not any(clock in each for each in times):
            others = [name for path, name in names.items() if path != clock]
            why = self.left_out.get(clock, "there is no such topic")
            raise ArgumentError(
                f"{keyword('clock')} cannot be {clock!r}: {why}. The other topics are "
                f"{format_names(others)}"
            )
        for recording, each in zip(recordings, times, strict=True):
            if not isinstance(clock, str) and each:
                recording.steps = timing.steps_at_rate(each, clock, recording.location)
            elif clock in each:
                recording.steps = np.unique(each[str(clock)])
            elif each:
                recording.error = SchemaError(
                    f"it has no message of {names[str(clock)]}, which gives the steps: give "
                    f"{keyword('clock')} another topic, or a rate"
                )
        self._clock: str | float = clock
        if not isinstance(clock, str):
            self.decisions.insert(0, f"The steps are at {clock:g} Hz.")
            return
        kind = "camera with the most frames" if self._topics[clock].is_camera else "busiest topic"
        kind += " that all recordings have" * any(x.keys() != times[0].keys() for x in times)
        why = "" if self.choices.clock else f", the {kind}. {keyword('clock')} can choose otherwise"
        self.decisions.insert(0, f"There is a step at each time of {names[clock]}{why}.")
        self._note_silence(names[clock], zip(recordings, times, strict=True))

    def _note_silence(self, clock: str, pairs: Iterable[tuple[Recording, dict[str, Ints]]]) -> None:
        """Tell if the topic that gives the steps stops for long while the others go on."""
        stepped = [(x, times) for x, times in pairs if len(x.steps)]
        seconds, where = max(
            (timing.longest_silence(x.steps, times), x.location.name) for x, times in stepped
        )
        if seconds > max(max_age_for([x.steps for x, _ in stepped]), _LEAST_SILENCE):
            self.decisions.append(
                f"{clock} is silent for {seconds:,.1f} s of {where}, so that time has no steps. "
                f"A rate as {keyword('clock')} would cover it."
            )

    def _choose_columns(
        self, taken: list[tuple[Recording, dict[str, Ints]]], stamped: set[str]
    ) -> None:
        files = [[file.number for file in recording.files] for recording, _ in taken]
        origins: list[TopicColumn] = []
        rate = None if isinstance(self._clock, str) else self._clock
        for path, topic in sorted(self._topics.items()):
            if not (pairs := [(times[path], x.steps) for x, times in taken if path in times]):
                continue
            measured = timing.measure(pairs)
            if path == self._clock and measured["rate"] and timing.is_steady(measured):
                rate = measured["rate"]
                rate = round(rate) if abs(rate - round(rate)) <= _RATE_TOLERANCE * rate else rate
            if not self._wants(path):
                continue
            topic.check_gaps(measured["gaps"])
            topic.sensors = topic.reports.take_sensors(files, self._uses_headers)
            topic.decide(files, keeps_stamps=not self._uses_headers)
            if topic.sensors:
                measured |= timing.measure_sensors(topic.sensors, [x.steps for x, _ in taken])
            elif timing.is_sensor(topic, path in stamped, measured):
                measured["max_age"] = max_age_for([times for times, _ in pairs])
            max_ages, topic.sensors = topic.max_ages(), []
            if path in (asked := self.choices.signals or {}):
                max_ages, measured["max_age"] = {}, asked[path]
            if not topic.columns:
                self.left_out[path] = "all its fields are empty"
                continue
            clock = "header" if self._uses_headers and path in stamped else "log"
            about = {"type": topic.type, "recordings": len(pairs), "clock": clock}
            if len(topic.frame_ids) == 1:
                about["frame_id"] = min(topic.frame_ids)
            self.topics[topic.name] = about | measured
            self.decisions += topic.notes
            for key, column in topic.columns.items():
                max_age = max_ages.get(key, measured["max_age"])
                signal = replace(column, optional=True, clock="int64", max_age=max_age)
                origins.append(TopicColumn(path, key, signal))
        self._origins = dict(zip(_names_for(origins), origins, strict=True))
        names = {
            name: labels
            for name, origin in self._origins.items()
            if (labels := self._topics[origin.path].element_names.get(origin.key))
        }
        standard = convention.standard_names(self._origins)
        names = {name if self.choices.rename else standard[name]: x for name, x in names.items()}
        self.metadata = {"names": names} | ({"fps": rate} if rate else {})

    @property
    def count_read(self) -> int:
        return len(self._recordings)

    def file(self, number: int) -> Location:
        return self._recordings[number].location

    def files_of(self, number: int) -> list[Location]:
        return [file.container.location for file in self._recordings[number].files]

    def layout(self) -> Any:
        columns = {name: repr(origin) for name, origin in self._origins.items()}
        return [self._clock, self._uses_headers, columns, self.metadata["names"]]

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        recording = self._recordings[number]
        if recording.error:
            raise recording.error
        leaves = {CLOCK_COLUMN: Leaf(recording.steps.view, key=CLOCK_COLUMN)}
        origins = {CLOCK_COLUMN: "the clock"}
        for name, (path, key, column, _) in self._origins.items():
            nothing = np.broadcast_to(sparse.absent(1), len(recording.steps))
            leaves[name] = Leaf(partial(StoredValues, column, nothing), key=name)
            origins[name] = f"{self._topics[path].name} {key}".strip()
        attrs = {key: x for file in recording.files for key, x in file.container.attrs.items()}
        attrs["recording"] = self._name_of(recording)
        parts = partial(self._parts, recording)
        return SourceRecord(leaves, attrs, recording.is_complete, origins, parts=parts)

    def _name_of(self, recording: Recording) -> str:
        below = recording.location.path.removeprefix(self.location.path).strip("/")
        return below or recording.location.name

    def _parts(
        self, recording: Recording, wanted: Mapping[str, WantedColumn], part_bytes: float
    ) -> Iterator[dict[str, Any]]:
        origins = {
            name: self._origins[key]._replace(column=column, needs_codec=needs_codec)
            for name, (key, column, needs_codec) in wanted.items()
            if key != CLOCK_COLUMN
        }
        return iter(Parts(recording, self._topics, origins, self._uses_headers, part_bytes))


def _with_paths(choices: Choices) -> Choices:
    """`choices`, in which a topic may have been named with its leading slash."""
    return replace(
        choices,
        columns=tuple(map(path_of, choices.columns)),
        exclude=tuple(map(path_of, choices.exclude)),
        rename={path_of(old): new for old, new in choices.rename.items()},
        clock=path_of(choices.clock) if isinstance(choices.clock, str) else choices.clock,
    )


def _names_for(origins: list[TopicColumn]) -> list[str]:
    """A name for each column. None is `time`, the same as another, or under another."""
    paths = [path_of(join(origin.path, origin.key)) or "data" for origin in origins]
    paths = [x.replace(CLOCK_COLUMN, "time_", 1) if is_under(x, CLOCK_COLUMN) else x for x in paths]
    groups = {group for path in paths for group in ancestors(path)}
    names: dict[str, None] = {}
    for name, origin in zip(paths, origins, strict=True):
        if name in groups:
            name += "/image" if origin.column.kind == "image" else "/data"
        while name in names or name in groups:
            name += "_"
        names[name] = None
    return list(names)
