"""The reader behind a `LeRobotDataset` whose root is a link. It gives the items of an export."""

import math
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

from trajstore._arrays import Array, Bools, Ints
from trajstore._columns.kinds import kind_of
from trajstore._convert.lerobot import features, language
from trajstore._convert.lerobot.link import (
    CLOCK_COLUMN,
    ID_COLUMN,
    MEMBER_COLUMN,
    START_COLUMN,
    LinkedSteps,
)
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
        is_joint = MEMBER_COLUMN in listed.column_names
        self._member_of = listed[MEMBER_COLUMN].to_numpy() if is_joint else np.zeros_like(ids)
        is_new = (np.diff(ids, prepend=-1) != 0) | (np.diff(self._member_of, prepend=-1) != 0)
        self._members: list[LinkedSteps] = []
        self._positions = np.empty_like(ids)
        """For each listed episode, its position in its member. Its repeats have the same."""
        for member in range(self._member_of[-1] + 1):
            is_own = self._member_of == member
            self._positions[is_own] = is_new[is_own].cumsum() - 1
            once = is_own & is_new
            spans = ids[once], starts[once], self._lengths[once]
            number = member if is_joint else None
            self._members.append(LinkedSteps(Path(meta.root), number, *spans, storage_options))
        self._resized = {key for member in self._members for key in member.resized}
        self._masks = self._padding_masks()
        self._clock_starts = listed[CLOCK_COLUMN].to_numpy()
        self._ends = self._lengths.cumsum()
        chosen = np.arange(len(ids)) if self.episodes is None else np.unique(self.episodes)
        _check_repeats_stay_together(is_new, chosen.astype(np.int64))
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

    def _padding_masks(self) -> dict[str, torch.Tensor]:
        """What each member has of each padded feature: `[members]`, or `[members, width]`."""
        masks = {}
        for key, feature in self._meta.features.items():
            columns = [member.columns.get(key) for member in self._members]
            mask = torch.tensor([column is not None for column in columns])
            if len(feature["shape"]) == 1 and feature["shape"][0] > 1:
                widths = [math.prod(column.shape) if column else 0 for column in columns]
                mask = torch.arange(feature["shape"][0]) < torch.tensor(widths)[:, None]
            if key not in features.OWN_COLUMNS and not mask.all():
                masks[key] = mask
        return masks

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
        members = torch.tensor(self._member_of[episodes])
        return batch | {f"{key}_padding_mask": mask[members] for key, mask in self._masks.items()}

    def _read_window(self, keys: list[str], episodes: Ints, steps: Ints) -> dict[str, Any]:
        """Some features at `steps` `[B, T]` of `episodes` `[B]`."""
        episode_of_step = np.repeat(episodes[:, None], steps.shape[1], axis=1)
        counters = features.counters(self._ends, episode_of_step, steps, self._meta.fps)
        found: dict[str, Any] = {
            key: torch.tensor(counters[key]) for key in keys if key in counters
        }
        others = [key for key in keys if key not in counters]
        if len(self._members) == 1:
            return found | self._read_member(self._members[0], others, episodes, steps)

        found |= {key: self._zeros(key, steps.shape) for key in others}
        for number in np.unique(self._member_of[episodes]):
            rows = np.flatnonzero(self._member_of[episodes] == number)
            own = self._read_member(self._members[number], others, episodes[rows], steps[rows])
            for key, values in own.items():
                if isinstance(values, list):
                    for row, window in zip(rows, values, strict=True):
                        found[key][row] = window
                elif key in self._masks and self._masks[key].ndim == 2:
                    vectors = values.reshape(*values.shape[:2], -1)
                    found[key][rows, :, : vectors.shape[2]] = vectors
                else:
                    found[key][rows] = values
        return found

    def _zeros(self, key: str, leading: tuple[int, ...]) -> Any:
        """A feature's values `[B, T, ...]` before the members have filled in what they have."""
        feature = self._meta.features[key]
        shape = tuple(feature["shape"])
        if feature["dtype"] in ("string", "language"):
            return [None] * leading[0]
        if feature["dtype"] in ("image", "video"):
            dtype = torch.uint8 if self._gives_uint8(key) else torch.float32
            return torch.zeros((*leading, shape[2], *shape[:2]), dtype=dtype)
        shape = () if shape == (1,) else shape
        return torch.from_numpy(np.zeros((*leading, *shape), _as_read(np.dtype(feature["dtype"]))))

    def _read_member(
        self, member: LinkedSteps, keys: list[str], episodes: Ints, steps: Ints
    ) -> dict[str, Any]:
        """`task_index` and the stored features among `keys`, for episodes of one member."""
        threads, positions = 1 if get_worker_info() else THREADS, self._positions[episodes]
        stored = [key for key in keys if key in member.columns]
        rows = member.read(stored, positions, steps, threads) if stored else {}
        found = {key: self._to_lerobot(member, key, x, episodes) for key, x in rows.items()}
        if "task_index" in keys and "task" not in member.columns:
            indices = self._first_tasks[episodes, None].repeat(steps.shape[1], axis=1)
            found["task_index"] = torch.tensor(indices)
        elif "task_index" in keys:
            texts = member.read(["task"], positions, steps, threads)["task"]
            indices = np.vectorize(self._task_indices.get, [np.int64])(texts)
            found["task_index"] = torch.tensor(indices)
        return found

    def _to_lerobot(self, member: LinkedSteps, key: str, stored: Array, episodes: Ints) -> Any:
        """A feature's stored values `[B, T, ...]`, in the type in which LeRobot gives them."""
        column = member.columns[key]
        if features.is_camera(column):
            return self._frames(
                member, key, stored if len(column.shape) == 3 else stored[..., None]
            )
        if features.is_language(key, column):
            return [self._annotations(key, *pair) for pair in zip(stored, episodes, strict=True)]
        if not column._is_array:
            return stored.tolist()
        numbers = kind_of(column).to_numpy(stored)
        numbers = numbers[..., 0] if column.shape == (1,) else numbers
        return torch.from_numpy(numbers.astype(_as_read(numbers.dtype), copy=False))

    def _annotations(self, key: str, texts: Array, episode: int) -> list[Any]:
        """Some steps of an episode's language annotations, decoded as `datasets` does."""
        clock_start = int(self._clock_starts[episode])
        structs = language.to_arrow(key, texts.tolist(), clock_start, self._meta.fps)
        decoder = feature_utils.get_hf_features_from_features({key: self._meta.features[key]})
        decoded: list[Any] = decoder.decode_column(structs.to_pylist(), key)
        return decoded

    def _frames(self, member: LinkedSteps, key: str, pixels: Array) -> torch.Tensor:
        """Frames `[B, T, H, W, C]` with their channels first."""
        if depth := member.depths.get(key):
            return torch.from_numpy(depth.distances(pixels).astype(np.float32)).movedim(-1, -3)
        frames = np.moveaxis(pixels, -1, -3)
        if self._gives_uint8(key):
            return torch.from_numpy(frames)
        # NumPy reorders, casts and scales in one pass, where torch takes two.
        return torch.from_numpy(np.divide(frames, 255, dtype=np.float32, order="C"))

    def _gives_uint8(self, key: str) -> bool:
        # An export's pictures are float32 regardless, which matters only to an image transform.
        is_video = self._meta.features[key]["dtype"] == "video"
        is_untouched = key in self._resized and self._image_transforms is None
        is_depth = any(key in member.depths for member in self._members)
        return self._return_uint8 and (is_video or is_untouched) and not is_depth


def _as_read(dtype: np.dtype[Any]) -> Any:
    """The dtype in which LeRobot gives numbers, since it makes its tensors of Python's."""
    return {"b": np.bool_, "f": np.float32}.get(dtype.kind, np.int64)


def _check_repeats_stay_together(is_new: Bools, chosen: Ints) -> None:
    """Raise if `chosen` has some copies of a repeated episode, but not all of them.

    `is_new` is false for each listed episode that repeats the one before it.
    """
    is_chosen = np.isin(np.arange(len(is_new)), chosen)
    parted = np.flatnonzero((is_chosen[1:] != is_chosen[:-1]) & ~is_new[1:])
    if len(parted):
        raise ArgumentError(
            f"this link repeats episodes to give them weight. Its episodes {parted[0]} and "
            f"{parted[0] + 1} are copies, so choose both or neither: a split between them would "
            "evaluate on training data. In place of eval_split, call view.split and make a link "
            "for each side"
        )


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
