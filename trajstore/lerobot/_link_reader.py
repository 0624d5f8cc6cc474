"""The reader behind a `LeRobotDataset` whose root is a link. It gives the items of an export."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.datasets import feature_utils, utils, video_utils
from lerobot.datasets.dataset_reader import BaseDatasetReader
from torch.utils.data import get_worker_info

from trajstore._arrays import Array, Ints
from trajstore._columns.kinds import kind_of
from trajstore._convert.lerobot import features, language
from trajstore._convert.lerobot.link import CLOCK_COLUMN, ID_COLUMN, START_COLUMN, LinkedSteps
from trajstore._display import format_names
from trajstore._system import THREADS
from trajstore.errors import ArgumentError, OutOfRangeError


class LinkReader(BaseDatasetReader):  # type: ignore[misc]
    """LeRobot passes the arguments. Those that only its own formats need are ignored."""

    def __init__(
        self,
        meta: Any,
        episodes: Sequence[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[[Any], Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        storage_options: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        self._meta, self._return_uint8, self._depth_unit = meta, return_uint8, depth_output_unit
        self.set_image_transforms(image_transforms)
        self.episodes = utils.resolve_episode_indices(episodes, meta.total_episodes)

        listed = meta.episodes.data
        ids, starts, self._lengths = (
            listed[name].to_numpy() for name in (ID_COLUMN, START_COLUMN, "length")
        )
        self._steps = LinkedSteps(Path(meta.root), ids, starts, self._lengths, storage_options)
        self._clock_starts = listed[CLOCK_COLUMN].to_numpy()
        self._ends = self._lengths.cumsum()
        chosen = np.arange(len(ids)) if self.episodes is None else np.unique(self.episodes)
        self._rows = _ChosenRows(self._lengths, chosen.astype(np.int64))

        self._task_indices = {task: index for index, task in enumerate(meta.tasks.index)}
        self._tasks = list(self._task_indices)
        tasks = listed["tasks"].to_pylist()
        self._first_tasks = np.array([self._task_indices[own[0]] for own in tasks])

        self.delta_indices: dict[str, list[int]] = {}
        if delta_timestamps:
            feature_utils.check_delta_timestamps(delta_timestamps, meta.fps, tolerance_s)
            self.delta_indices = feature_utils.get_delta_indices(delta_timestamps, meta.fps)
        if unknown := [key for key in self.delta_indices if key not in meta.features]:
            raise ArgumentError(
                f"delta_timestamps names {format_names(unknown)}, but the link's features are "
                f"{format_names(meta.features)}"
            )

    @property
    def num_frames(self) -> int:
        return len(self._rows)

    @property
    def num_episodes(self) -> int:
        return len(self._lengths if self.episodes is None else self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        return None if self.episodes is None else self._rows

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        if not indices:
            return []
        episodes, steps = self._rows.locate(indices)
        batch = self._read_batch(episodes, steps)
        items = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        meta = self._meta
        cameras, depths = meta.camera_keys, meta.depth_keys
        depth_units = video_utils.image_depth_units(meta)
        for item in items:
            video_utils.apply_rgb_transforms(item, self._image_transforms, cameras, depths)
            video_utils.convert_image_depth_units(item, depth_units, self._depth_unit)
            item["task"] = self._tasks[int(item["task_index"])]
        return items

    def _read_batch(self, episodes: Ints, steps: Ints) -> dict[str, Any]:
        """Each feature for all items, with one gather for each distinct window."""
        by_window = defaultdict(list)
        for key in self._meta.features:
            by_window[tuple(self.delta_indices.get(key, [0]))].append(key)

        batch: dict[str, Any] = {}
        for offsets, keys in by_window.items():
            wanted = steps[:, None] + np.array(offsets, np.int64)
            inside = wanted.clip(0, self._lengths[episodes, None] - 1)
            for key, values in self._read_window(keys, episodes, inside).items():
                if key in self.delta_indices:
                    batch[f"{key}_is_pad"] = torch.from_numpy(wanted != inside)
                # LeRobot drops the time axis of a video's window of one frame.
                is_one_frame = len(offsets) == 1 and self._meta.features[key]["dtype"] == "video"
                has_time_axis = key in self.delta_indices and not is_one_frame
                batch[key] = values if has_time_axis else _without_time_axis(values)
        return batch

    def _read_window(self, keys: list[str], episodes: Ints, steps: Ints) -> dict[str, Any]:
        """Some features at `steps` `[B, T]` of `episodes` `[B]`."""
        threads = 1 if get_worker_info() else THREADS
        stored = [key for key in keys if key not in features.OWN_COLUMNS]
        rows = self._steps.read(stored, episodes, steps, threads) if stored else {}
        found = {key: self._to_lerobot(key, values, episodes) for key, values in rows.items()}

        episode_of_step = np.repeat(episodes[:, None], steps.shape[1], axis=1)
        counters = features.counters(self._ends, episode_of_step, steps, self._meta.fps)
        if "task_index" in keys and "task" not in self._steps.columns:
            counters["task_index"] = self._first_tasks[episode_of_step]
        elif "task_index" in keys:
            texts = self._steps.read(["task"], episodes, steps, threads)["task"]
            counters["task_index"] = np.vectorize(self._task_indices.get, [np.int64])(texts)
        return found | {key: torch.tensor(counters[key]) for key in keys if key in counters}

    def _to_lerobot(self, key: str, stored: Array, episodes: Ints) -> Any:
        """A feature's stored values `[B, T, ...]`, in the type in which LeRobot gives them."""
        column = self._steps.columns[key]
        if features.is_camera(column):
            return self._frames(key, stored if len(column.shape) == 3 else stored[..., None])
        if features.is_language(key, column):
            return [self._annotations(key, *pair) for pair in zip(stored, episodes, strict=True)]
        if not column._is_array:
            return stored.tolist()
        numbers = kind_of(column).to_numpy(stored)
        numbers = numbers[..., 0] if column.shape == (1,) else numbers
        # LeRobot makes its tensors of Python's numbers.
        dtype = {"b": np.bool_, "f": np.float32}.get(numbers.dtype.kind, np.int64)
        return torch.from_numpy(numbers.astype(dtype, copy=False))

    def _annotations(self, key: str, texts: Array, episode: int) -> list[Any]:
        """Some steps of an episode's language annotations, decoded as `datasets` does."""
        clock_start = int(self._clock_starts[episode])
        structs = language.to_arrow(key, texts.tolist(), clock_start, self._meta.fps)
        decoder = feature_utils.get_hf_features_from_features({key: self._meta.features[key]})
        decoded: list[Any] = decoder.decode_column(structs.to_pylist(), key)
        return decoded

    def _frames(self, key: str, pixels: Array) -> torch.Tensor:
        """Frames `[B, T, H, W, C]` with their channels first."""
        if depth := self._steps.depths.get(key):
            return torch.from_numpy(depth.distances(pixels).astype(np.float32)).movedim(-1, -3)
        frames = np.moveaxis(pixels, -1, -3)
        # An export's pictures are float32 regardless, which matters only to an image transform.
        is_video = self._meta.features[key]["dtype"] == "video"
        is_untouched = key in self._steps.resized and self._image_transforms is None
        if self._return_uint8 and (is_video or is_untouched):
            return torch.from_numpy(frames)
        # NumPy reorders, casts and scales in one pass, where torch takes two.
        return torch.from_numpy(np.divide(frames, 255, dtype=np.float32, order="C"))


def _without_time_axis(windows: Any) -> Any:
    """`[B, 1, ...]` as `[B, ...]`, from a tensor or from lists."""
    return windows[:, 0] if torch.is_tensor(windows) else [window[0] for window in windows]


class _ChosenRows(Mapping[int, int]):
    """The rows of the chosen episodes: maps each one's `index` to its position among them."""

    def __init__(self, lengths: Ints, chosen: Ints) -> None:
        self._chosen, self._lengths = chosen, lengths[chosen]
        self._first_indices = (lengths.cumsum() - lengths)[chosen]
        self._first_positions = self._lengths.cumsum() - self._lengths
        self._count = int(self._lengths.sum())

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        for first, length in zip(self._first_indices, self._lengths, strict=True):
            yield from range(first, first + length)

    def __getitem__(self, index: int) -> int:
        at = self._first_indices.searchsorted(index, "right") - 1
        if at < 0 or (step := index - self._first_indices[at]) >= self._lengths[at]:
            raise KeyError(index)
        return int(self._first_positions[at] + step)

    def locate(self, indices: Sequence[int]) -> tuple[Ints, Ints]:
        """The episode and the step at some positions. Negative ones count from the end."""
        positions = np.array([operator.index(index) for index in indices])
        if len(outside := positions[(positions < -self._count) | (positions >= self._count)]):
            raise OutOfRangeError(f"there is no item {outside[0]} among {self._count:,}")
        positions %= self._count
        at = self._first_positions.searchsorted(positions, "right") - 1
        return self._chosen[at], positions - self._first_positions[at]


def localize_root(repo_id: str | None, root: str | Path, *_: Any, **__: Any) -> Path:
    """LeRobot asks every reader about a root that is a URL."""
    raise FileNotFoundError("a link lies on a disk, even if its store is in a bucket")


DATASET_READER = LinkReader
