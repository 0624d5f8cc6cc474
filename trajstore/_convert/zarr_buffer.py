"""Imports and exports diffusion_policy's and UMI's replay buffer, which is a Zarr group."""

import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._arrays import Array, Floats, Ints
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import MAX_COLUMNS, MAX_DEPTH, Schema
from trajstore._convert import export, flat
from trajstore._convert.export import new_path
from trajstore._convert.json_fields import Fields
from trajstore._convert.reader import (
    Choices,
    EmptyEpisodeError,
    Leaf,
    OpenFiles,
    Reader,
    SourceRecord,
    check_not_pointer,
    check_size,
    files_in,
    list_names,
    read_errors,
)
from trajstore._convert.video_files import Clip, VideoFile, declared_extent
from trajstore._display import format_names, keyword, progress_bar
from trajstore._read.gaps import Fill
from trajstore._read.selection import Selection, read_block, rows_per_block
from trajstore._storage.location import Location, PathLike
from trajstore.errors import (
    CorruptionError,
    MissingFileError,
    SchemaError,
    UnsupportedError,
    needs_extra,
)

_ENDS = "meta/episode_ends"
_DOCUMENTS = (".zarray", ".zattrs", ".zgroup", ".zmetadata", "zarr.json")
_CODECS = {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd", "vlen-utf8"}
_CODECS |= {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
_CODECS |= {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
_CODECS |= {f"imagecodecs_{name}" for name in ("jpeg", "jpeg2k", "jpegxl", "png", "webp", "avif")}

_CHUNK_BYTES = 2 << 20  # As diffusion_policy chooses.
_TEXT_BYTES = 64


class ZarrBuffer(Reader):
    has_odd_episodes = True
    ends = "where 'meta/episode_ends' says"

    def __init__(self, location: Location, choices: Choices) -> None:
        super().__init__(location, choices)
        with closing(_ZarrGroup(location, choices)) as group:
            ends = group.array(_ENDS)
            check_size(location, ends.shape, ends.dtype)
            self._stops = np.append(0, ends[:]).astype(np.int64, casting="same_kind")
            if (np.diff(self._stops) < 0).any():
                raise CorruptionError(f"the numbers of {location / _ENDS} do not rise")
            self.count, self._names = len(self._stops) - 1, group.arrays("data")
            self._attrs = {}
            for name in group.arrays("meta"):
                array = group.array(f"meta/{name}")
                if f"meta/{name}" != _ENDS and array.shape[:1] == (self.count,):
                    check_size(location, array.shape, array.dtype)
                    self._attrs[name] = array[:]
                elif f"meta/{name}" != _ENDS:
                    self.left_out[f"meta/{name}"] = "it does not have a row for each episode"
            self._finals = [x for x in group.arrays("final") if x in self._names]
            # A recording that was cut off has steps after the last end.
            rows = min((group.rows(f"data/{name}") for name in self._names), default=0)
            # Another program may have added or dropped episodes, and left the final values.
            if any(group.rows(f"final/{name}") != self.count for name in self._finals) or (
                self._finals and rows > self._stops[-1]
            ):
                self.left_out["final/"] = "it does not have a row for each episode"
                self._finals = []
        self._finished = self.count
        if rows > self._stops[-1]:
            self.decisions.append(
                f"The {rows - self._stops[-1]:,} steps after the last end are an incomplete "
                "episode."
            )
            self._stops, self.count = np.append(self._stops, rows), self.count + 1
        self._folder, self._cameras = location.parent / "videos", {}
        if location.name == "replay_buffer.zarr" and "timestamp" in self._names:
            videos = [
                x for n in list_names(self._folder)[:1] for x in files_in(self._folder / n, ".mp4")
            ]
            self._cameras = {f"camera_{x.name.removesuffix('.mp4')}": x.name for x in videos}
            self.videos = dict.fromkeys(self._cameras, False)
        if self._cameras:
            self.decisions.append(
                "Each step gets the first frame from its own time on, as in diffusion_policy."
            )

    def other_files(self, number: int) -> dict[str, Location]:
        return {name: self._folder / f"{number}/{file}" for name, file in self._cameras.items()}

    def record(self, number: int, files: OpenFiles) -> SourceRecord:
        group = files.get("group", None, partial(_ZarrGroup, self.location, self.choices))
        start, stop = self._stops[number : number + 2].tolist()

        if start == stop:
            raise EmptyEpisodeError(f"{self.location / _ENDS} gives episode {number} no steps")

        def check_rows(path: str, stop: int) -> None:
            rows = files.get(("rows", path), None, partial(group.rows, path))
            if rows < stop:
                raise ValueError(f"{path!r} has {rows:,} rows, and episodes go on after")

        def read(path: str, start: int, stop: int) -> Any:
            array, rows = files.get(("array", path), None, partial(group.chunk_reader, path))
            check_rows(path, stop)
            check_size(
                f"{path!r} in {self.location}", (stop - start, *array.shape[1:]), array.dtype
            )
            values = rows(start, stop)
            return values.tolist() if values.dtype.kind in "OSTU" else values

        def load(name: str) -> Any:
            return read(f"data/{name}", start, stop)

        def clip(name: str, file: Location) -> Clip:
            video = files.get(("video", name), file, partial(VideoFile, file))
            with read_errors(file):
                return Clip(video, _frame_numbers(file, video.times, np.ravel(load("timestamp"))))

        def check_clip(name: str, file: Location) -> None:
            """Look at the video's header, and at all its packets only if that leaves a doubt."""
            frames, seconds = declared_extent(file)
            last = _step_times(np.ravel(load("timestamp")))[-1]
            if last * frames >= seconds * (frames - 1):
                clip(name, file)

        leaves = {
            name: Leaf(partial(load, name), check=partial(check_rows, f"data/{name}", stop))
            for name in self._names
        }
        for name in self._finals:
            load_final = partial(read, f"final/{name}", number, number + 1)
            leaves[name] = replace(leaves[name], load_final=load_final)
        for name, file in self.other_files(number).items():
            leaves[name] = Leaf(partial(clip, name, file), check=partial(check_clip, name, file))
        is_complete = number < self._finished
        attrs = {name: x[number] for name, x in self._attrs.items()} if is_complete else {}
        return SourceRecord(leaves, attrs, is_complete)


def _step_times(stamps: Floats) -> Floats:
    """The time in its video of each step. As in diffusion_policy, step k is k periods in."""
    period = float(np.median(np.diff(stamps))) if len(stamps) > 1 else 1.0
    return (np.arange(len(stamps)) - 1e-3) * period


def _frame_numbers(file: Location, frames: Floats, stamps: Floats) -> Ints:
    """The first frame from each step's time on, given the times of the frames."""
    numbers = frames.searchsorted(_step_times(stamps))
    if late := (numbers == len(frames)).sum():
        raise CorruptionError(
            f"{file} ends early, and has no frame for the last {late} of {len(stamps)} steps"
        )
    return numbers


class _ZarrGroup:
    """An open group, in a folder or a zip. Unlike in zarr, a missing chunk is an error."""

    def __init__(self, location: Location, choices: Choices) -> None:
        self._place, self._fills = location, choices.fills
        self._zip, self._root, self._folders = None, "", defaultdict[str, set[str]](set)
        with ExitStack() as stack:
            if location.name.endswith(".zip"):
                self._zip = stack.enter_context(
                    zipfile.ZipFile(stack.enter_context(location.open()))
                )
                self._index([x for x in self._zip.namelist() if not x.startswith("__MACOSX")])
            self.close = stack.pop_all().close

    def _index(self, names: list[str]) -> None:
        if not (roots := [name.partition(_ENDS)[0] for name in names if f"{_ENDS}/" in name]):
            raise UnsupportedError(
                f"{self._place} has no {_ENDS}: if it is of another format, unzip it"
            )
        self._root = min(roots, key=len)  # Zipping the folder puts its name in front.
        for name in names:
            keys = name.split("/")[: MAX_DEPTH + 4]
            for depth, key in enumerate(keys):
                self._folders["/".join(keys[:depth])].add(key)

    def _read(self, key: str) -> bytes | None:
        try:
            if self._zip is None:
                data = (self._place / key).read()
            else:
                check_size(self._place, [self._zip.getinfo(self._root + key).file_size], "u1")
                data = self._zip.read(self._root + key)
        except (FileNotFoundError, KeyError):
            if key.endswith(_DOCUMENTS) or self._fills:
                return None
            raise MissingFileError(
                f"{self._place / key} is missing. If the writer left out the chunks that hold "
                f"only the fill value, pass {keyword('missing', 'fill')}"
            ) from None
        check_not_pointer(self._place / key, data)
        return data

    def _document(self, key: str) -> Fields:
        """A JSON file of the group, with no fields if the file is absent."""
        return Fields.parse(str(self._place / key), (self._read(key) or b"{}").decode("utf-8-sig"))

    def arrays(self, root: str) -> list[str]:
        """The paths of the arrays under a group."""
        found, waiting = [], [root]
        for path in waiting:
            if path.count("/") > MAX_DEPTH or len(waiting) > MAX_COLUMNS:
                raise UnsupportedError(
                    f"{self._place} is past the limit of {MAX_DEPTH} levels or "
                    f"{MAX_COLUMNS:,} arrays"
                )
            node = self._document(f"{path}/zarr.json").values
            if node.get("node_type") == "array" or self._read(f"{path}/.zarray"):
                found.append(path.removeprefix(f"{root}/"))
                continue
            names = (
                sorted(self._folders[self._root + path])
                if self._zip
                else list_names(self._place / path)
            )
            if any(re.fullmatch(r"[0-9]+(\.[0-9]+)+|0", name) for name in names) and not (
                node or self._read(f"{path}/.zgroup")
            ):
                raise MissingFileError(f"{self._place / path}/.zarray is missing")
            waiting += [f"{path}/{x}" for x in names if x and x[0] != "." and x != "zarr.json"]
        return found

    def rows(self, path: str) -> int:
        spec = self._document(f"{path}/.zarray")
        spec = spec if spec.values else self._document(f"{path}/zarr.json")
        return spec.integers("shape")[0]

    def array(self, path: str) -> Any:
        import zarr

        spec = self._document(f"{path}/.zarray")
        codecs = spec.objects("filters") if "filters" in spec else []
        codecs += [spec.object("compressor")] if "compressor" in spec else []
        for key in ("shape", "chunks") if spec.values else ():
            spec.integers(key)  # For a malformed one, zarr would raise a TypeError.
        for name in (codec.text("id") for codec in codecs):
            if name not in _CODECS:
                raise UnsupportedError(
                    f"{self._place / path} uses the codec {name!r}, which is not known to be safe"
                )
            if name.startswith("imagecodecs_"):
                with needs_extra("images"):
                    import imagecodecs.numcodecs
                imagecodecs.numcodecs.register_codecs([name], verbose=False)
        store = zarr.storage.MemoryStore(_LazyFiles(self._read), read_only=True)
        array = zarr.open_array(store, path=path, mode="r")
        check_size(self._place / path, array.chunks, array.dtype)
        return array

    def chunk_reader(self, path: str) -> tuple[Any, flat.ChunkReader]:
        array = self.array(path)
        return array, flat.ChunkReader(array, array.chunks[0], array.__getitem__)


class _LazyFiles(dict[str, Any]):
    """A dict for zarr's `MemoryStore` that reads each file when it is asked for."""

    def __init__(self, read: Callable[[str], bytes | None]) -> None:
        self._read = read

    def __missing__(self, key: str) -> Any:
        from zarr.core.buffer import cpu

        if (data := self._read(key)) is None:
            raise KeyError(key)
        return cpu.Buffer.from_bytes(data)


def to_zarr(selection: Selection, dest: PathLike, fill: Fill) -> None:
    import numcodecs
    import zarr

    schema = selection.schema
    kinds = {name: kind_of(column) for name, column in schema.items()}
    odd = [name for name, kind in kinds.items() if not kind.column._is_array and not kind.is_text]
    if odd:
        raise UnsupportedError(f"Zarr takes numbers and text, so leave out {format_names(odd)}")
    keys = {name: name.replace("/", "_").replace("\\", "_").lstrip(".") for name in schema}
    counts = Counter(keys.values())
    if twice := [name for name, key in keys.items() if counts[key] > 1 or not key]:
        raise SchemaError(
            f"in a flat group, the columns {format_names(twice)} have no name of their own"
        )
    selection = export.fill_gaps(selection, fill)
    compressor = numcodecs.Zstd(5, checksum=True)
    options: dict[str, Any] = {"compressors": compressor, "config": {"write_empty_chunks": True}}
    # After a failure zarr's other writes go on in the background, and would make the folder
    # anew. So it writes to memory, and this thread alone to the disk.
    written: dict[str, Any] = {}
    root = zarr.open_group(zarr.storage.MemoryStore(written), mode="w", zarr_format=2)
    ends, meta = selection.ends, root.create_group("meta")
    meta.create_array("episode_ends", shape=ends.shape, dtype=ends.dtype, **options)[:] = ends
    root.create_group("data")

    def read_steps(one: Schema, first: int, size: int) -> dict[str, Array]:
        return read_block(selection, one, first, size).columns

    def read_finals(one: Schema, first: int, size: int) -> dict[str, Array]:
        return export.read_finals(selection, one, slice(first, first + size))

    finals = [name for name in schema if schema[name].final]
    arrays = [("data", name, selection.num_steps, read_steps) for name in schema]
    arrays += [("final", name, selection.num_episodes, read_finals) for name in finals]
    total = sum(count for _, _, count, _ in arrays)
    with new_path(dest) as path, progress_bar(dest, total, "rows") as bar:
        for group, name, count, read in arrays:
            column = schema[name]
            row_bytes = max(1, column._row_bytes) if column._is_array else _TEXT_BYTES
            rows = max(1, min(_CHUNK_BYTES // row_bytes, count))
            array = root.create_array(
                f"{group}/{keys[name]}",
                shape=(count, *column.shape),
                chunks=(rows, *(max(1, size) for size in column.shape)),
                dtype=str if kinds[name].is_text else kinds[name].numpy_dtype,
                fill_value=None,  # Every chunk is written. zarr 3.0 cannot save a timedelta here.
                **options,
            )
            # A block is whole chunks, so zarr never needs one that has left its memory.
            size = rows * max(1, rows_per_block(row_bytes) // rows)
            for first in range(0, count, size):
                block = kinds[name].to_numpy(read({name: column}, first, size)[name])
                array[first : first + len(block)] = block
                _move_files(written, path)
                bar.update(len(block))
        _move_files(written, path)
    notices = export.Notices()
    export.note_conversions(schema, notices)
    export.note_gaps(selection, notices)
    export.note_attributes(selection, "Zarr", notices)
    export.note_descriptions(selection, "Zarr", notices)
    notices.log()


def _move_files(files: dict[str, Any], folder: Path) -> None:
    while files:
        key, buffer = files.popitem()
        data = buffer.to_bytes()
        if key.endswith("/.zarray"):
            # diffusion_policy's numcodecs refuses this setting. zstd checks a chunk without it.
            described = json.loads(data)
            del described["compressor"]["checksum"]
            data = json.dumps(described).encode()
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(data)
