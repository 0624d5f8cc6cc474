"""What `info.json` declares: the version, the features, and how files are named."""

import re
from collections.abc import Mapping

from trajstore._convert.documents import Fields
from trajstore._convert.reader import visible
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError, UnsupportedError

_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]{0,2}d))?\}")
_NUMBERS = ("episode_index", "episode_chunk", "chunk_index", "file_index")


class Info:
    def __init__(self, place: Location) -> None:
        self.place, self.file = place, place / "meta/info.json"
        is_old = not self.file.exists() and (place / "meta_data/info.json").exists()
        if is_old:
            self.file = place / "meta_data/info.json"
        self.fields = fields = Fields.of(self.file)
        self.version = 1 if is_old else _major_version(fields)
        self.fps = fields.number("fps")
        if self.fps <= 0:
            raise fields.wrong("fps", "above 0")
        self.features = {} if is_old else fields.object("features").members()
        self.shapes = {key: tuple(x.integers("shape", [])) for key, x in self.features.items()}
        self.cameras = [key for key, x in self.features.items() if x.text("dtype") == "video"]
        self._chunk_size = fields.count("chunks_size", 1000)
        if not self._chunk_size:
            raise fields.wrong("chunks_size", "above 0")

    def details(self, key: str) -> Fields:
        """Of a camera. Versions differ in where they lie, and in whether they begin "video."."""
        if (feature := self.features.get(key)) is None:
            return Fields(str(self.file), {})
        parts = feature, feature.object("info", {}), feature.object("video_info", {})
        values = {k.removeprefix("video."): x for part in parts for k, x in part.values.items()}
        return Fields(feature.where, values, feature.prefix)

    def is_depth(self, key: str) -> bool:
        return self.details(key).flag("is_depth_map")

    def declared(self, episode: int, row: Fields, camera: str = "") -> Location:
        """The file of an episode's steps, or of one of its cameras, as the metadata has it."""
        prefix, chunk = f"videos/{camera}" if camera else "data", episode // self._chunk_size
        values: dict[str, int | str] = {
            "episode_index": episode,
            "episode_chunk": chunk,
            "chunk_index": row.count(f"{prefix}/chunk_index", chunk),
            "file_index": row.count(f"{prefix}/file_index", episode),
            "video_key": camera,
        }
        # `str.format` would let a template reach into objects.
        return self.place / _FIELD.sub(
            lambda field: format(values[field[1]], field[2] or ""), self._template(camera)
        )

    def present(self, camera: str = "") -> dict[Location, Mapping[str, int]]:
        """The files that fit the template, in order, with the numbers in their paths."""
        template = self._template(camera).replace("{video_key}", camera)
        found: dict[Location, Mapping[str, int]] = {self.place: {}}
        for part in template.split("/"):
            keys = [field[1] for field in _FIELD.finditer(part)]
            pattern = "([0-9]+)".join(map(re.escape, _FIELD.split(part)[::3]))
            found = {
                folder / name: {**numbers, **dict(zip(keys, map(int, match.groups()), strict=True))}
                for folder, numbers in found.items()
                for name in (visible(folder) if keys else [part])
                if (match := re.fullmatch(pattern, name))
            }
        return found

    def _template(self, camera: str) -> str:
        key = "video_path" if camera else "data_path"
        template = self.fields.text(key).replace("\\", "/")
        for name, spec in _FIELD.findall(template):
            if name not in _NUMBERS and (name, spec) != ("video_key", ""):
                raise CorruptionError(f"{key!r} in {self.file} has the unknown field {{{name}}}")
        return template


def _major_version(fields: Fields) -> int:
    key = "codebase_version"
    version = str(fields.values[key]) if key in fields else fields.text(key)
    if not (match := re.fullmatch(r"[vV]?([23])(\.\d+)*", version.strip())):
        raise UnsupportedError(
            f"{key!r} in {fields.where} is {version!r}. Versions 2 and 3 are read, and version 1 "
            "where its info.json lies in meta_data/"
        )
    return int(match[1])
