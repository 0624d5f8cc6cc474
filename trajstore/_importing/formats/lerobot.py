"""LeRobot 2.0, 2.1 and 3.0: steps in Parquet files, and cameras as videos beside them."""

import io
import json
import logging
import re
from collections.abc import Collection
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from trajstore._arrays import Floats, Ints, run_starts
from trajstore._errors import UnsupportedError
from trajstore._importing import convention
from trajstore._importing.formats import arrow
from trajstore._importing.formats.video import Clip, Video
from trajstore._importing.reader import (
    Choices,
    Files,
    Leaf,
    Reader,
    Record,
    check_size,
    files_in,
    reading,
    visible,
)
from trajstore._storage.place import Place

Row = dict[str, Any]

_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2}d))?\}")
_FIRST_FILE = "meta/episodes/chunk-000/file-000.parquet"

logger = logging.getLogger("trajstore")


class LeRobot(Reader):
    takes = ("split",)

    def __init__(self, place: Place, choices: Choices) -> None:
        super().__init__(place, choices)
        with reading(file := place / "meta/info.json"):
            self._info = info = json.loads(file.read())
            version = str(info["codebase_version"])
            if not re.fullmatch(r"v?[23](\.\d+)?", version):
                raise UnsupportedError(
                    f"{file} is of LeRobot {version}; convert it to 2.0, 2.1 or 3.0 with LeRobot"
                )
            self._is_shared, self._fps = "3" in version[:2], float(info["fps"])
            self._cameras = {k: x for k, x in info["features"].items() if x["dtype"] == "video"}
            self._names = _nested(info["features"])
            self.videos = {self._names[key]: _is_depth(x) for key, x in self._cameras.items()}
            rows, self._tasks = self._tables() if self._is_shared else self._lines()
            self._episodes = sorted(rows, key=lambda row: row["episode_index"])
            if choices.split is not None:
                span = info["splits"][self.chosen_split(info.get("splits", {}))]
                chosen = range(*map(int, span.split(":")))
                self._episodes = [row for row in self._episodes if row["episode_index"] in chosen]
            elif len(rows) < info.get("total_episodes", 0):
                logger.warning(
                    "%s counts %d episodes, but only %d are listed beside it.",
                    *(file, info["total_episodes"], len(rows)),
                )
        self.count = len(self._episodes)

    def _lines(self) -> tuple[list[Row], dict[int, str]]:
        with reading(file := self.place / "meta/tasks.jsonl"):
            tasks = {x["task_index"]: x["task"] for x in _json_lines(file)} if file.exists() else {}
        with reading(file := self.place / "meta/episodes.jsonl"):
            return _json_lines(file), tasks

    def _tables(self) -> tuple[list[Row], dict[int, str]]:
        folder = self.place / "meta/episodes"
        files = [x for chunk in visible(folder) for x in files_in(folder / chunk, ".parquet")]
        rows = [row for file in files or [self.place / _FIRST_FILE] for row in _rows(file)]
        tasks = _rows(file) if (file := self.place / "meta/tasks.parquet").exists() else []
        return rows, {
            x["task_index"]: x["task" if "task" in x else "__index_level_0__"] for x in tasks
        }

    def _path(self, template: str, row: Row, prefix: str, camera: str = "") -> Place:
        """`str.format` would let a template reach into objects."""
        chunk = row["episode_index"] // self._info.get("chunks_size", 1000)
        fields = {"episode_index": row["episode_index"], "episode_chunk": chunk}
        fields |= {"chunk_index": row.get(f"{prefix}/chunk_index", chunk), "video_key": camera}
        fields |= {"file_index": row.get(f"{prefix}/file_index", row["episode_index"])}
        with reading(self.place / "meta/info.json"):
            return self.place / _FIELD.sub(
                lambda field: format(fields[field[1]], field[2] or ""), self._info[template]
            )

    def file(self, number: int) -> Place:
        return self._path("data_path", self._episodes[number], "data")

    def other_files(self, number: int) -> dict[str, Place]:
        row = self._episodes[number]
        return {
            self._names[k]: self._path("video_path", row, f"videos/{k}", k) for k in self._cameras
        }

    def parts(self) -> list[int]:
        paths = np.array([self.file(number).path for number in range(self.count)], dtype=object)
        return list(run_starts(paths).tolist())

    def record(self, number: int, files: Files) -> Record:
        row, file = self._episodes[number], self.file(number)
        steps = files.held("steps", file, partial(_Steps, file))
        span = steps.span(row["episode_index"]) if self._is_shared else range(steps.count)
        if not span or len(span) != row.get("length", len(span)):
            raise ValueError(f"it has {len(span)} of the episode's {row.get('length')} steps")
        keys = [key for key in steps.keys if key not in self._cameras and not key.startswith("__")]
        names = _nested([*keys, *self._cameras]) | self._names
        leaves = {names[key]: Leaf(partial(self._column, steps, key, span)) for key in keys}
        if self._tasks and "task_index" in leaves and "task" not in leaves:
            indices = leaves["task_index"].load
            leaves["task"] = Leaf(lambda: [self._tasks[i] for i in np.ravel(indices()).tolist()])

        def clip(key: str, place: Place) -> Clip:
            video = files.held(key, place, partial(Video, place, self.videos[names[key]]))
            times = np.arange(len(span)) / self._fps
            if "timestamp" in leaves:
                times = np.ravel(leaves["timestamp"].load()).astype(np.float64)
            extent = (row.get(f"videos/{key}/{end}_timestamp") for end in ("from", "to"))
            with reading(place):
                return Clip(video, _frame_numbers(video.times, times, self._fps, *extent))

        for key, place in zip(self._cameras, self.other_files(number).values(), strict=True):
            leaves[names[key]] = Leaf(partial(clip, key, place))
        attrs = {key: x for key, x in row.items() if "/" not in key and "dataset_" not in key}
        attrs.pop("length", None)
        return Record(leaves, attrs | {x: self._info.get(x) for x in ("fps", "robot_type")})

    def _column(self, steps: "_Steps", key: str, span: range) -> Any:
        array, feature = steps.read(key, span), self._info["features"].get(key, {})
        if pa.types.is_struct(array.type) and "bytes" in [field.name for field in array.type]:
            cells = array.to_pylist()
            files = [x["bytes"] or (self.place / x["path"]).read() for x in cells]
            return convention.frames(key, files)
        rows, shape = arrow.rows(key, array), tuple(feature.get("shape", ()))
        is_flat = isinstance(rows, np.ndarray) and rows.ndim == 2 and len(shape) > 1
        return rows.reshape(-1, *shape) if is_flat and rows.shape[1] == np.prod(shape) else rows


class _Steps:
    """An open Parquet file. It keeps the last row group read of each column."""

    def __init__(self, place: Place) -> None:
        import pyarrow.parquet

        self._place, self._file = place, place.open()
        try:
            self._parquet = pyarrow.parquet.ParquetFile(self._file, page_checksum_verification=True)
        except BaseException:
            self._file.close()
            raise
        metadata = self._parquet.metadata
        self._groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
        self._firsts = np.cumsum([0, *(group.num_rows for group in self._groups)])
        self.keys, self.count = self._parquet.schema_arrow.names, metadata.num_rows
        self._kept = Files()

    def close(self) -> None:
        self._file.close()

    def span(self, episode: int) -> range:
        def spans() -> dict[int, range]:
            owners = np.ravel(
                arrow.rows("episode_index", self.read("episode_index", range(self.count)))
            )
            starts = run_starts(owners).tolist()
            return dict(
                zip(
                    owners[starts].tolist(),
                    map(range, starts, [*starts[1:], self.count]),
                    strict=True,
                )
            )

        return self._kept.held("spans", None, spans).get(episode, range(0))

    def read(self, key: str, span: range) -> Any:
        first, last = self._firsts.searchsorted([span.start, span.stop - 1], "right") - 1
        parts = []
        for group in range(first, last + 1):
            column = self._kept.held(("column", key), group, partial(self._group, key, group))
            offset = int(self._firsts[group])
            parts += column[max(span.start - offset, 0) : span.stop - offset].chunks
        return pa.chunked_array(parts)

    def _group(self, key: str, group: int) -> Any:
        check_size(self._place, [self._groups[group].total_byte_size], "u1")
        return self._parquet.read_row_group(group, [key], use_threads=False)[key]


def _json_lines(file: Place) -> list[Row]:
    lines = file.read().decode("utf-8-sig").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def _rows(file: Place) -> list[Row]:
    import pyarrow.parquet

    with reading(file):
        parquet = pyarrow.parquet.ParquetFile(io.BytesIO(file.read()))
        keys = [key for key in parquet.schema_arrow.names if not key.startswith("stats/")]
        return list(parquet.read(keys, use_threads=False).to_pylist())


def _nested(keys: Collection[str]) -> dict[str, str]:
    """Dots under `observation` and `action` become levels, unless one would lie under a column."""
    names = {}
    for key in keys:
        parts = key.split(".")
        depth = len(parts) if parts[0] in ("observation", "action") else 1
        depth = next((n for n in range(1, depth) if ".".join(parts[:n]) in keys), depth)
        names[key] = "/".join([*parts[: depth - 1], ".".join(parts[depth - 1 :])])
    return names


def _is_depth(feature: Row) -> bool:
    details = feature | (feature.get("info") or {}) | (feature.get("video_info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _frame_numbers(
    frames: Floats, steps: Floats, fps: float, start: float | None, stop: float | None
) -> Ints:
    """The frame for each step, given the times of both and the episode's part of the video."""
    half = 0.5 / fps
    start, stop = start or 0.0, np.inf if stop is None else stop
    first, last = frames.searchsorted([start - half, stop - half]).tolist()
    if last - first == len(steps):  # Timestamps drift, and do not always begin at 0.
        return np.arange(first, last)
    numbers = frames.searchsorted(start + steps - half)
    is_near = np.abs(frames.take(numbers, mode="clip") - (start + steps)) <= half
    if not is_near.all() or numbers.max() >= last or (np.diff(numbers) < 0).any():
        raise ValueError(f"it has {last - first} frames for {len(steps)} steps, at other times")
    return numbers
