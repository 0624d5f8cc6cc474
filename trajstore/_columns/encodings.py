"""The `encodings` argument: a codec or a kind for some columns; and `optional` and `signals`."""

import json
import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Self

from trajstore._arrays import integer
from trajstore._columns import images, video
from trajstore._columns.codec_table import codec_of
from trajstore._columns.codecs import Config
from trajstore._columns.dictionary import DictionaryCodec
from trajstore._columns.kinds import about_column, kind_of
from trajstore._columns.schema import Schema, ancestors, check_names, flatten, is_under
from trajstore._columns.stills import JpegCodec
from trajstore._columns.video import ENCODERS
from trajstore._display import format_names
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

_DECLARABLE = ("list", "text", "bytes", "json", "object")


@dataclass(frozen=True)
class Jpeg:
    """Keeps each frame as a JPEG file, which loses detail: uint8, with 1 or 3 channels last.

    A frame that is given as a JPEG file is stored unchanged, whatever the `quality`. A PNG file is
    converted. Only a given file's header is checked, until `Store.verify` or a read decodes it.

    Args:
        quality: From 1 to 100. Higher is better and larger.
    """

    quality: int = 90

    def __post_init__(self) -> None:
        if not 1 <= integer("quality", self.quality) <= 100:
            raise ArgumentError(f"quality must be from 1 to 100, not {self.quality}")

    @property
    def _config(self) -> Config:
        return {"id": JpegCodec.id, "quality": int(self.quality)}


@dataclass(frozen=True)
class Png:
    """Keeps each frame as a lossless PNG file: uint8 or uint16, with 1 to 4 channels last.

    It also takes float32 with one channel, which it packs as TFDS does. A frame that is given as a
    JPEG or PNG file is stored unchanged.
    """

    @property
    def _config(self) -> Config:
        return images.LOSSLESS


@dataclass(frozen=True)
class Video:
    """Keeps frames as video, which loses detail: uint8, with 1 or 3 channels last.

    A frame has up to 8,192 pixels a side. Frames that are given as JPEG or PNG files are converted.
    Video that comes from a store is moved as it is, so one column can hold several codecs. To
    encode it again, have `map` return `np.array(episode[name])`, and name it in `encodings`.

    The `video` extra installs PyAV, whose wheels include x264, which is under the GPL. Resized
    frames can differ slightly between PyAV's releases. Without the extra, you can read the store's
    other columns, and copy or compact it if no episode was cut.

    Args:
        codec: "h264", or "av1", which is smaller and much slower to encode.
        crf: Lower is better and larger: 0 to 51 for H.264, and 1 to 63 for AV1. Even at 0, colour
            is kept at half the resolution.
        keyframe_interval: The frames from one keyframe to the next, from 1 to 1,024. Higher gives
            smaller files and slower random reads.
    """

    codec: Literal["h264", "av1"] = "h264"
    crf: int = 23
    keyframe_interval: int = 8

    def __post_init__(self) -> None:
        if not isinstance(self.codec, str) or self.codec not in ENCODERS:
            raise ArgumentError(
                f"codec must be one of {format_names(ENCODERS)}, not {self.codec!r}"
            )
        crfs = ENCODERS[self.codec].crfs
        integer("crf", self.crf, crfs[0], crfs[-1])
        integer("keyframe_interval", self.keyframe_interval, 1, video.MAX_GROUP)

    @property
    def _config(self) -> Config:
        numbers = {"crf": int(self.crf), "keyframe_interval": int(self.keyframe_interval)}
        return {"id": video.VideoCodec.id, "codec": self.codec, **numbers}


@dataclass(frozen=True)
class ZstdDictionary:
    """Compresses a tensor column without loss, with a dictionary that is trained on the column.

    Frames that resemble one another, as a game's do, become smaller and faster to read.

    The dictionary is trained on the first file in which the column takes 256 KiB without one. It is
    trained again when its gain has halved, as when another game begins. Each file holds a copy, and
    a file that is too small to gain from that uses plain zstd.

    A dictionary holds excerpts of the frames. So once any step has been removed, `compact` and
    `copy` compress the whole column again. zarr can read the column wherever trajstore is
    installed, but tensorstore cannot.
    """

    @property
    def _config(self) -> Config:
        return {"id": DictionaryCodec.id}


@dataclass(frozen=True)
class Encodings:
    """The arguments `encodings`, `optional` and `signals`, parsed."""

    codecs: dict[str, Config | None]
    """Codecs' configurations, by column or by a path above columns. None means no compression."""
    kinds: dict[str, str]
    """Declared kinds, by column. They override what would be inferred from the values."""
    inherited: tuple[str, ...] = ()
    """The paths that another handle gave. They are not trusted, and need not name a column."""
    optional: tuple[str, ...] = ()
    """The paths at or under which columns may be absent."""
    signals: dict[str, float | None] = field(default_factory=dict)
    """The paths at or under which columns are signals, each with its `Column.max_age`."""

    @classmethod
    def parse(
        cls,
        encodings: Mapping[str, Any] | None,
        optional: str | Iterable[str] | None = None,
        signals: Mapping[str, Any] | None = None,
    ) -> Self:
        if not isinstance(encodings, Mapping | None):
            raise ArgumentTypeError(f"encodings must map columns to codecs, not be {encodings!r}")
        parsed = cls({}, {}, (), _parse_optional(optional), _parse_signals(signals))
        for path, encoding in flatten(encodings or {}).items():
            if encoding is None:
                parsed.codecs[path] = None
            elif isinstance(encoding, str) and encoding in _DECLARABLE:
                parsed.kinds[path] = encoding
            elif isinstance(encoding, Jpeg | Png | Video | ZstdDictionary):
                parsed.codecs[path] = encoding._config
            elif hasattr(encoding, "codec_id") and not isinstance(encoding, type):
                parsed.codecs[path] = json.loads(json.dumps(encoding.get_config(), default=str))
            else:
                raise ArgumentError(
                    f"the encoding of {path!r} must be Jpeg(), Png(), Video(), "
                    f"ZstdDictionary(), a numcodecs codec, None for no compression, or one of "
                    f"{format_names(_DECLARABLE)}; not {encoding!r}"
                )
        return parsed

    @property
    def ids(self) -> frozenset[str]:
        """The ids of the codecs that the user passed in, and so trusts."""
        own = (config for path, config in self.codecs.items() if path not in self.inherited)
        return frozenset(config["id"] for config in own if config)

    def record(self, schema: Schema) -> dict[str, Any]:
        """The JSON that the log keeps, for the columns that a store of `schema` may yet gain."""

        def pending(by_path: Mapping[str, Any]) -> dict[str, Any]:
            later = (path for path in by_path if not schema or self._is_pending(path, schema))
            return {path: by_path[path] for path in later}

        record = {
            "codecs": pending(self.codecs),
            "kinds": pending(self.kinds),
            "optional": dict.fromkeys(self.optional, True),
            "signals": self.signals,
        }
        return {key: by_path for key, by_path in record.items() if by_path}

    def over(self, record: Mapping[str, Any]) -> "Encodings":
        """These encodings, and those of an earlier `record` for the paths that these lack."""
        if not record:
            return self
        own = {*self.codecs, *self.kinds}
        codecs = {path: x for path, x in record.get("codecs", {}).items() if path not in own}
        kinds = {path: x for path, x in record.get("kinds", {}).items() if path not in own}
        kinds = {path: kind for path, kind in kinds.items() if kind in _DECLARABLE}
        optional = tuple(dict.fromkeys([*record.get("optional", ()), *self.optional]))
        signals = record.get("signals", {}) | self.signals
        inherited = (*self.inherited, *codecs, *kinds)
        return Encodings(codecs | self.codecs, kinds | self.kinds, inherited, optional, signals)

    def with_declarations(self, record: Mapping[str, Any], schema: Schema) -> "Encodings":
        """Add the optional columns and signals of another store, given its `record` and `schema`.

        These encodings win: they can give a signal other seconds, or make it an optional column.
        """
        plain = [name for name, column in schema.items() if not column.clock]
        signals = {
            path: seconds
            for path, seconds in record.get("signals", {}).items()
            if not any(is_under(name, path) for name in plain)
        }
        signals |= {name: column.max_age for name, column in schema.items() if column.clock}
        signals = {
            path: seconds
            for path, seconds in signals.items()
            if path not in self.optional and self.signal_path(path) is None
        }
        optional = [*record.get("optional", ()), *(x for x in plain if schema[x].optional)]
        return self.over({"optional": optional, "signals": signals})

    def is_optional(self, name: str) -> bool:
        """Whether a column was declared optional, or a signal."""
        return any(is_under(name, path) for path in (*self.optional, *self.signals))

    def signal_path(self, name: str) -> str | None:
        """The most specific path that declares the column a signal."""
        return _nearest_path(name, self.signals)

    def may_gain_under(self, path: str) -> bool:
        """Whether columns at or under `path` were declared optional, and may come later."""
        declared = (*self.optional, *self.signals)
        return self.is_optional(path) or any(is_under(name, path) for name in declared)

    def _is_pending(self, path: str, schema: Schema) -> bool:
        return path not in schema and self.may_gain_under(path)

    def apply_to(self, schema: Schema) -> Schema:
        """`schema` with its columns optional as declared. Raises if they are other signals."""
        for name, column in schema.items():
            path = self.signal_path(name)
            if path is not None and (not column.clock or column.max_age != self.signals[path]):
                actual = f"has {column.max_age} seconds" if column.clock else f"holds {column}"
                raise SchemaError(
                    f"signals gives {name!r} {self.signals[path]} seconds, but the stored column "
                    f"{actual}, which cannot change: make another store with map"
                )
        return {
            name: replace(column, optional=True) if self.is_optional(name) else column
            for name, column in schema.items()
        }

    def path_of(self, name: str) -> str | None:
        """The most specific path that gives the column a codec."""
        return _nearest_path(name, self.codecs)

    def rename(self, schema: Schema, names: Mapping[str, str]) -> "Encodings":
        """The encodings of the columns in `names`, under the new names that it maps them to."""
        paths = {name: self.path_of(name) for name in names if schema[name]._is_array}
        codecs = {name: self.codecs[path] for name, path in paths.items() if path is not None}
        fitting = {
            name: config
            for name, config in codecs.items()
            if images.is_codec(config) == kind_of(schema[name]).has_files
        }
        return Encodings(
            {names[name]: config for name, config in fitting.items()},
            {names[name]: kind for name, kind in self.kinds.items() if name in names},
        )

    def declared_kind(self, name: str) -> str | None:
        """The kind that was declared for a column, or that its codec implies."""
        is_image = images.is_codec(self.codecs.get(self.path_of(name) or ""))
        return self.kinds.get(name, "image" if is_image else None)

    def resolve(self, schema: Schema, stored: Container[str] = ()) -> dict[str, Config | None]:
        """The codecs by column. Raises if anything that was asked for does not fit `schema`.

        The `stored` columns have their codecs already, and inherit none.
        """
        for name, declared in self.kinds.items():
            if name not in schema and (name in self.inherited or self._is_pending(name, schema)):
                continue
            if name not in schema or schema[name].kind != declared:
                actual = f"holds {schema[name]}" if name in schema else "is not a column"
                raise SchemaError(f"encodings declares {name!r} as {declared!r}, but it {actual}")
        arrays = [name for name, column in schema.items() if column._is_array]
        array_paths = {path for name in arrays for path in (name, *ancestors(name))}
        for path in self.codecs:
            is_excused = path in self.inherited or self._is_pending(path, schema)
            if path not in array_paths and not is_excused:
                raise SchemaError(
                    f"encodings names {path!r}, but the columns that take a codec are "
                    f"{format_names(arrays)}"
                )
        codecs = {}
        for name in arrays:
            nearest = self.path_of(name)
            if nearest is None or (nearest in self.inherited and name in stored):
                continue
            kind, config = kind_of(schema[name]), self.codecs[nearest]
            # Images under a path keep their own encoding when its tensors get a codec.
            if nearest == name or not kind.has_files or images.is_codec(config):
                with about_column(name):
                    kind.check_codec(codec_of(config))
                codecs[name] = config
        return codecs


def moved_record(record: Mapping[str, Any], moves: Mapping[str, str | None]) -> dict[str, Any]:
    """An `Encodings.record` once each path in `moves` was renamed, or dropped if it has None."""

    def moved(path: str) -> str | None:
        nearest = _nearest_path(path, moves)
        if nearest is None:
            return path
        new = moves[nearest]
        return new and new + path.removeprefix(nearest)

    result = {}
    for key, by_path in record.items():
        # A path that moves takes the place of one that stays.
        paths = sorted(by_path, key=lambda path: moved(path) != path)
        result[key] = {new: by_path[path] for path in paths if (new := moved(path))}
    return {key: by_path for key, by_path in result.items() if by_path}


def _nearest_path(name: str, paths: Container[str]) -> str | None:
    """The most specific of `paths` that is `name`, or lies above it."""
    return next((path for path in (name, *reversed(ancestors(name))) if path in paths), None)


def _parse_optional(optional: str | Iterable[str] | None) -> tuple[str, ...]:
    is_listed = isinstance(optional, Iterable) and not isinstance(optional, str)
    paths: list[Any] = list(optional or ()) if is_listed or optional is None else [optional]
    if not all(isinstance(path, str) for path in paths):
        raise ArgumentTypeError(f"optional lists the names of columns, not {optional!r}")
    for path in paths:
        check_names([path])
    return tuple(sorted(set(paths)))


def _parse_signals(signals: Mapping[str, Any] | None) -> dict[str, float | None]:
    if not isinstance(signals, Mapping | None):
        raise ArgumentTypeError(
            f"signals maps each column to the seconds for which a sample is read, not {signals!r}"
        )
    parsed: dict[str, float | None] = {}
    for path, seconds in flatten(signals or {}).items():
        check_names([path])
        is_number = isinstance(seconds, Real) and not isinstance(seconds, bool)
        if seconds is not None and not (is_number and 0 <= seconds < math.inf):
            raise ArgumentError(
                f"signals must give {path!r} the seconds for which a sample is read, or None to "
                f"hold it for good; not {seconds!r}"
            )
        parsed[path] = None if seconds is None else float(seconds)
    return parsed
