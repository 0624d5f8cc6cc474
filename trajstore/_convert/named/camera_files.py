"""Finds the pictures and videos that lie beside a source's tables or arrays, as its cameras.

A column may name JPEG or PNG files. A relative path begins at the table's folder or one above it.
Of an absolute path, the longest tail that exists there is taken. If the dataset has no pictures at
all, the names stay text.

A video belongs to a folder's only table, or to the episode whose name or number is in its path, as
`videos/front/ep_3.mp4` does to `ep_3.npz`. It must have one frame for each row.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import Ints
from trajstore._convert import convention
from trajstore._convert.csv_file import MISSING_WORDS
from trajstore._convert.named import axes, spellings
from trajstore._convert.named.bundle import Bundle, LazyRows
from trajstore._convert.named.evidence import step_column
from trajstore._convert.reader import MAX_BYTES, OpenFiles, list_names, read_errors
from trajstore._convert.video_files import Clip, VideoFile, declared_extent
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, Error, MissingFileError, SchemaError, UnsupportedError

_PICTURES = (".jpg", ".jpeg", ".png")
_OTHER_PICTURES = (".bmp", ".tif", ".tiff", ".webp", ".exr", ".ppm", ".pgm")
_VIDEOS = (".mp4", ".mov", ".mkv", ".webm", ".avi", ".m4v")
_VIDEO_FOLDERS = ("video", "videos")
_MAX_DEPTH = 4
_MAX_FOLDERS_BESIDE_FILE = 64
_PROBED_ROWS = 64
_EPISODE = re.compile(
    r"(?<![a-z])(?:ep|episode|traj|trajectory|demo|run|rollout)[-_ ]?([0-9]+)", re.I
)

Videos = dict[str, Location | None]
"""Each camera's video. None if it is missing."""


class _CameraVideo(NamedTuple):
    file: Location
    home: Location | None
    """The nearest folder above it that has tables or arrays."""


class Cameras:
    """The pictures and videos in a dataset's folder. No file outside that folder is ever opened.

    Args:
        source: The folder, or a file in it.
        suffixes: Those of the files that hold steps.
    """

    def __init__(self, source: Location, suffixes: tuple[str, ...]) -> None:
        is_folder = not source.name.lower().endswith(suffixes) or source.is_folder()
        self._root = source if is_folder else source.parent
        self._real_root = os.path.realpath(self._root.path) if source.is_local else ""
        self._suffixes = suffixes
        self._data_files: dict[Location, list[str]] = {}
        self._picture_folders: dict[Location, list[Location]] = {}
        """By the folder above them."""
        self._videos: list[_CameraVideo] = []
        self._taken: set[Location] = set()
        self._absent: dict[str, str] = {}
        self._by_episode: dict[tuple[Location, str], dict[str, Videos]] = {}
        self._list(is_folder)
        if not is_folder:
            others = {x.file for x in self._videos if not self._may_belong_to(x.file, source)}
            self._videos = [x for x in self._videos if x.file not in others]
            why = "it lies in another folder. To take it, import the folder that holds both"
            self._absent |= dict.fromkeys(sorted(map(self._shown, others)), why)

    def _may_belong_to(self, video: Location, file: Location) -> bool:
        """Other work may lie in the folders beside a file that is named by itself."""
        path = _stem(self._shown(video))
        is_near = video.parent == self._root or path.partition("/")[0].lower() in _VIDEO_FOLDERS
        is_of_episode = _EPISODE.search(path) and not _EPISODE.search(file.name)
        return bool(is_near or is_of_episode or _without_key(path, {_stem(file.name)})[0])

    def _list(self, is_folder: bool) -> None:
        """A file that is named by itself may lie in any folder, so little is searched around it."""
        level: list[tuple[Location, Location | None]] = [(self._root, None)]
        for _ in range(1 + (_MAX_DEPTH if is_folder else 2)):
            below = []
            for folder, above in level if is_folder else level[:_MAX_FOLDERS_BESIDE_FILE]:
                names = []
                with suppress(OSError):  # A folder that may not be listed is no part of the data.
                    names = list_names(folder)
                if data_files := [x for x in names if x.lower().endswith(self._suffixes)]:
                    self._data_files[folder] = data_files
                home = folder if data_files else above
                if any(name.lower().endswith(_PICTURES + _OTHER_PICTURES) for name in names):
                    self._picture_folders.setdefault(folder.parent, []).append(folder)
                for name in names:
                    if name.lower().endswith(_VIDEOS):
                        self._videos.append(_CameraVideo(folder / name, home))
                    elif not name.lower().endswith(_PICTURES + _OTHER_PICTURES + self._suffixes):
                        below.append((folder / name, home))
            level = [x for x in below if self._may_be_own_folder(x[0])]

    def _may_be_own_folder(self, folder: Location) -> bool:
        if not folder.is_local:  # To ask about each file would take a request.
            return "." not in folder.name or folder.parent.name in _VIDEO_FOLDERS
        return folder.is_folder() and self._is_inside(folder)

    def _is_inside(self, file: Location) -> bool:
        """A symbolic link may lead out of the dataset's folder."""
        if not file.is_local:
            return True
        real = os.path.realpath(file.path)
        # The Hub's cache keeps a dataset as links from `snapshots/<commit>` into `blobs`.
        cache, is_snapshot, _ = self._real_root.rpartition(f"{os.sep}snapshots{os.sep}")
        homes = [self._real_root, *([os.path.join(cache, "blobs")] if is_snapshot else [])]
        return any(os.path.commonpath([home, real]) == home for home in homes)

    @property
    def has_taken_any(self) -> bool:
        return bool(self._taken)

    def left_out(self) -> dict[str, str]:
        """The folders of pictures, and the videos, that no bundle so far has taken."""
        folders = [x for x in chain(*self._picture_folders.values()) if x not in self._taken]
        videos = [video.file for video in self._videos if video.file not in self._taken]
        reasons = dict.fromkeys(folders, "no column names its pictures as JPEG or PNG files")
        reasons |= dict.fromkeys(videos, "nothing shows which rows this video's frames belong to")
        return {
            self._shown(location): reason for location, reason in reasons.items()
        } | self._absent

    def _shown(self, location: Location) -> str:
        return location.path.removeprefix(f"{self._root.path}/")

    def add_to(self, bundle: Bundle, location: Location, has_lanes: bool) -> Bundle:
        """Give a bundle the cameras of the file or folder that it was opened from.

        Args:
            has_lanes: Whether episodes are said to lie along an axis. No video fits then.
        """
        files, close = OpenFiles(), bundle.close

        def close_all() -> None:
            files.close()
            close()

        bundle.close = close_all
        is_file = location.name.lower().endswith(self._suffixes)
        folder = location.parent if is_file else location
        if bundle.groups:
            is_alone = not is_file or len(self._data_files.get(folder, ())) == 1
            videos = self._matched(folder, bundle.groups if is_alone else (), by_numbers=False)
            self._taken.update(file for own in videos.values() for file in own.values() if file)
            bundle.groups = {
                key: partial(self._group, opened, folder, videos.get(key, {}), files)
                for key, opened in bundle.groups.items()
            }
        else:
            self._add(
                bundle, folder, {} if has_lanes else self._videos_of(location, is_file), files
            )
        return bundle

    def _group(self, opened: Any, folder: Location, videos: Videos, files: OpenFiles) -> Bundle:
        bundle: Bundle = opened()
        self._add(bundle, folder, videos, files)
        return bundle

    def _add(self, bundle: Bundle, folder: Location, videos: Videos, files: OpenFiles) -> None:
        bundle.columns = self._with_pictures(bundle.columns, folder)
        for name in (name for name, rows in bundle.columns.items() if rows.fetch):
            bundle.decisions.append(f"{name!r} takes the pictures that it names, as they are.")
        if videos and (count := _count_steps(bundle)):
            for name, frames in _video_frames(bundle.columns, count, videos).items():
                self._taken.update(file for file in frames.files if file)
                name = f"{name}_video" if name in bundle.columns else name
                rows = LazyRows.of(
                    f"{name!r} in {folder}", np.arange(len(frames.video), dtype=object)
                )
                rows.fetch = rows.check = partial(self._clip, frames, name, folder, files)
                bundle.columns[name] = rows
                bundle.decisions.append(f"{name!r} takes a video that has a frame for each row.")

    # Pictures

    def _with_pictures(self, columns: dict[str, LazyRows], folder: Location) -> dict[str, LazyRows]:
        return {name: self._as_pictures(name, rows, folder) for name, rows in columns.items()}

    def _as_pictures(self, name: str, rows: LazyRows, folder: Location) -> LazyRows:
        """A column of the names of pictures gets those pictures. Any other stays as it is."""
        if rows.dtype.kind not in "OSU" or rows.is_pickle or not len(rows):
            return rows
        if inner := rows.inner:
            return replace(rows, inner=lambda row: self._with_pictures(inner(row), folder))
        if len(rows.shape) > 1 or not _names_pictures(rows, folder):
            return rows
        below = self._picture_folders.get(folder, [])
        paths = _PicturePaths(self._root, folder, below, _texts(rows.whole()))
        if not paths.folders and not self._picture_folders:
            self._absent[f"the pictures of {name!r}"] = (
                f"none is in {self._root}; the names are kept"
            )
            return rows
        self._taken.update(paths.folders.values())
        return replace(
            rows,
            fetch=partial(self._pictures, name, rows.label, paths),
            check=partial(self._picture_files, rows.label, paths),
        )

    def _picture_files(self, label: str, paths: "_PicturePaths", cells: Any) -> list[Location]:
        files = []
        for cell in _texts(cells):
            if not cell:
                raise MissingFileError(f"{label} names no picture in some row")
            file = paths.file(cell)
            if file is None or not self._is_inside(file) or (file.is_local and not file.exists()):
                raise MissingFileError(f"{label} names {cell!r}, which is not in {self._root}")
            files.append(file)
        return files

    def _pictures(self, name: str, label: str, paths: "_PicturePaths", cells: Any) -> Any:
        pictures, size = [], 0
        for file in self._picture_files(label, paths, cells):
            with read_errors(file):
                pictures.append(file.read())
                if not convention.are_frames(pictures[-1:]):
                    raise ValueError("it is no JPEG or PNG file")
            if (size := size + len(pictures[-1])) > MAX_BYTES:
                raise UnsupportedError(f"{label} has over {MAX_BYTES >> 30} GiB for one episode")
        try:
            return convention.frames(name, pictures)
        except SchemaError as error:
            raise CorruptionError(f"the pictures that {label} names do not fit: {error}") from None

    # Videos

    def _videos_of(self, location: Location, is_file: bool) -> Videos:
        """Those of a file or a folder. It is compared with the others of its kind beside it."""
        parent = location.parent
        suffix = location.name[len(_stem(location.name)) :] if is_file else ""
        if not self._videos:
            return {}
        if (parent, suffix) not in self._by_episode:
            if is_file:
                keys = [_stem(x) for x in self._data_files.get(parent, ()) if x.endswith(suffix)]
            else:
                keys = [folder.name for folder in self._data_files if folder.parent == parent]
            if len(keys) == 1:
                found = {keys[0]: self._all_of(parent if is_file else location, keys[0])}
            else:
                found = self._matched(parent, keys, by_numbers=is_file)
            self._by_episode[parent, suffix] = found
        return self._by_episode[parent, suffix].get(location.name.removesuffix(suffix), {})

    def _all_of(self, folder: Location, key: str) -> Videos:
        """The videos of a folder that has only one table, or one set of arrays."""
        videos: Videos = {}
        for file, home in self._videos:
            if home in (folder, None):
                path = _stem(file.path.removeprefix(f"{(home or self._root).path}/"))
                name = _camera_name(_without_key(path, {key})[1])
                videos[path if name in videos else name] = file
        return videos

    def _matched(
        self, folder: Location, keys: Collection[str], by_numbers: bool
    ) -> dict[str, Videos]:
        """For each of a folder's episodes, the videos whose paths have its name or its numbers."""
        found: dict[str, dict[str, Location]] = {key: {} for key in keys}
        numbered = defaultdict(list)
        for key in keys if by_numbers else ():
            numbered[_numbers(key)].append(key)
        for file, home in self._videos if keys else ():
            is_below = file.path.startswith(f"{folder.path}/")
            if by_numbers and home not in (folder, None):
                continue
            if not is_below and home is not None:
                continue
            path = _stem(file.path.removeprefix(f"{(folder if is_below else self._root).path}/"))
            owner, rest = _without_key(path, found)
            if owner is None and _numbers(path) and len(numbered[_numbers(path)]) == 1:
                owner, rest = numbered[_numbers(path)][0], re.sub("[0-9]+", "", path)
            if owner is not None:
                found[owner].setdefault(_camera_name(_without_key(rest, {owner})[1]), file)
        names = dict.fromkeys(name for own in found.values() for name in own)
        are_numbered = len(names) > 1 and len(set(map(_without_numbers, names))) == 1
        if are_numbered and all(len(own) == 1 for own in found.values()):  # By their times, say.
            return {key: {"video": next(iter(own.values()))} for key, own in found.items()}
        return {key: {name: own.get(name) for name in names} for key, own in found.items()}

    def _clip(
        self, frames: "_Frames", name: str, folder: Location, files: OpenFiles, cells: Any
    ) -> Clip:
        rows = np.asarray(cells, np.int64)
        position = frames.video[rows[0]]
        file, numbers = frames.files[position], frames.number[rows]
        if file is None or not self._is_inside(file):
            raise MissingFileError(f"{folder} has no video {name!r} for this episode")
        has_two = (frames.video[rows] != position).any()
        if has_two or (frames.must_be_whole and len(rows) != frames.counts[position]):
            raise CorruptionError(f"{file} has not one frame for each of {len(rows):,} rows")
        if (np.diff(numbers) <= 0).any():
            raise UnsupportedError(f"the frames of {file} are not in the order of the steps")
        video = files.get(name, file, partial(VideoFile, file))
        if len(video.times) != frames.counts[position]:
            raise CorruptionError(
                f"{file} has {len(video.times):,} frames for {frames.counts[position]:,} rows, so "
                "nothing shows which frame belongs to which row"
            )
        return Clip(video, numbers)


class _PicturePaths:
    """Where the pictures that a column names are, in the dataset's folder."""

    def __init__(
        self, root: Location, folder: Location, picture_folders: list[Location], cells: list[str]
    ) -> None:
        self._bases = [folder]
        while self._bases[-1].path.startswith(f"{root.path}/"):
            self._bases.append(self._bases[-1].parent)
        named = defaultdict(list)
        for cell in filter(None, cells):
            written, _, name = cell.replace("\\", "/").rpartition("/")
            named[written].append(name)
        self.folders: dict[str, Location] = {}
        """The folder here, for each one that the column has."""
        for written, names in named.items():
            probed = [x for x in names[:: -(-len(names) // 8)] if x != ".."]
            found = _holding(self._candidates(written), probed)[:1]
            if not found and not written:  # A bare name, of a file in a folder such as `images`.
                found = _holding(picture_folders, probed)
            if len(found) == 1:
                self.folders[written] = found[0]
        # Two of the recorder's folders that end alike, such as `a/IMG` and `b/IMG`, may have files
        # of the same names. Nothing then tells whose files are here.
        owners: dict[tuple[Location, str], str] = {}
        for written, here in list(self.folders.items()):
            for name in named[written] if _is_absolute(written) else ():
                if (other := owners.setdefault((here, name), written)) != written:
                    self.folders.pop(written, None)
                    self.folders.pop(other, None)

    def _candidates(self, written: str) -> list[Location]:
        """The folders that a path may mean, the likeliest first."""
        parts = [part for part in written.split("/") if part not in ("", ".")]
        ups = next((at for at, part in enumerate(parts) if part != ".."), len(parts))
        if ".." in parts[ups:]:
            return []
        if ups:
            return [base / "/".join(parts[ups:]) for base in self._bases[ups : ups + 1]]
        if _is_absolute(written):
            tails = [parts[at:] for at in range(len(parts) + 1)]
        else:  # The path may begin above the dataset's folder, and then has that folder's name.
            tails = [
                parts,
                *(parts[at + 1 :] for at, x in enumerate(parts) if x == self._bases[-1].name),
            ]
        return [base / "/".join(tail) for tail in tails for base in self._bases]

    def file(self, cell: str) -> Location | None:
        written, _, name = cell.replace("\\", "/").rpartition("/")
        return self.folders[written] / name if written in self.folders and name != ".." else None


def _names_pictures(rows: LazyRows, folder: Location) -> bool:
    with suppress(Error), read_errors(folder):  # Reading the episode will report what is wrong.
        for count in (1, _PROBED_ROWS):  # A camera may start later than the first row.
            if first := next(filter(None, _texts(rows.read(0, min(len(rows), count)))), ""):
                return first.lower().endswith(_PICTURES) and "://" not in first
    return False


def _holding(folders: list[Location], names: list[str]) -> list[Location]:
    return [folder for folder in folders if any((folder / name).exists() for name in names)]


def _is_absolute(path: str) -> bool:
    return bool(re.match("[/~]|[a-zA-Z]:", path))


def _texts(cells: Any) -> list[str]:
    """The cells that are text, and an empty text for each other."""
    cells = cells.load("") if hasattr(cells, "column") and cells.column.kind == "json" else cells
    if not isinstance(cells, list | np.ndarray):
        return []
    texts = (cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells)
    stripped = (text.strip() if isinstance(text, str) else "" for text in texts)
    return ["" if text.lower() in MISSING_WORDS else text for text in stripped]


class _Frames(NamedTuple):
    """Which frame of which video belongs to each row."""

    files: list[Location | None]
    counts: Ints
    """The number of frames that each file must have."""
    video: Ints
    number: Ints
    must_be_whole: bool = False
    """Whether only the lengths show which video is an episode's, so that it must take all of it."""

    @classmethod
    def of(cls, files: list[Location | None], video: Ints) -> "_Frames":
        counts, number = np.bincount(video), np.empty_like(video)
        firsts = np.cumsum(counts) - counts
        number[video.argsort(kind="stable")] = np.arange(len(video)) - firsts.repeat(counts)
        return cls(files, counts, video, number)


def _video_frames(columns: dict[str, LazyRows], count: int, videos: Videos) -> dict[str, _Frames]:
    """A video has all the rows, or those of the episode whose number is in its name."""
    labels = [columns[x] for x in spellings.all_named("episode", columns) if columns[x].is_scalar]
    observation = spellings.first_under("observation", columns)
    observed = len(columns[observation]) if observation else count
    of_episodes: dict[str, dict[int, Location | None]] = defaultdict(dict)
    frames = {}
    for name, file in videos.items():
        if episode := _EPISODE.search(name):
            of_episodes[_camera_name(name.replace(episode[0], ""))][int(episode[1])] = file
        else:
            has_finals = observed > count and _declared_frames(file) == observed
            frames[name] = _Frames.of([file], np.zeros(observed if has_finals else count, np.int64))
    for name, files in of_episodes.items():
        if labels and len(labels[0]) == count:
            numbers, video = np.unique(np.ravel(labels[0].whole()), return_inverse=True)
            frames[name] = _Frames.of([files.get(number) for number in numbers.tolist()], video)
        else:
            in_order = [files[number] for number in sorted(files)]
            stops = np.cumsum(list(map(_declared_frames, in_order)))[:-1]
            video = stops.searchsorted(np.arange(count), "right")
            frames[name] = _Frames.of(in_order, video)._replace(must_be_whole=True)
    return frames


def _declared_frames(file: Location | None) -> int:
    with suppress(CorruptionError, MissingFileError):  # Reading the episode will report it.
        return declared_extent(file).frames if file else 0
    return 0


def _count_steps(bundle: Bundle) -> int:
    """The number of rows, or 0 if a row may be a whole episode."""
    if not bundle.columns or axes.list_of_steps(bundle) or axes.has_two_axes(bundle):
        return 0
    return len(step_column(bundle))


def _stem(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0] or name


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", name)))


def _without_numbers(name: str) -> str:
    return re.sub("[0-9]+", "", name)


def _without_key(path: str, keys: Collection[str]) -> tuple[str | None, str]:
    """The longest key with which a name in the path begins or ends, and the path without it."""
    names = path.split("/")
    for at, name in enumerate(names):
        cuts = [mark.start() for mark in re.finditer("[-_. ]", name)]
        splits = [(name, ""), *((name[:cut], name[cut:]) for cut in cuts)]
        # A number at the end, as in `camera_0`, need not be an episode's.
        splits += [(name[x + 1 :], name[:x]) for x in cuts if not name[x + 1 :].isdigit()]
        if fitting := [split for split in splits if split[0] in keys]:
            key, rest = max(fitting, key=lambda split: len(split[0]))
            return key, "/".join([*names[:at], rest, *names[at + 1 :]])
    return None, path


def _camera_name(path: str) -> str:
    names = (name.strip("-_. ") for name in path.split("/"))
    return "_".join(x for x in names if x and x.lower() not in _VIDEO_FOLDERS) or "video"
