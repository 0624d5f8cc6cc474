"""The `encodings` argument: a codec or a kind for some columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from trajstore._arrays import integer
from trajstore._columns import images, video
from trajstore._columns.codec_table import codec_of
from trajstore._columns.codecs import Config
from trajstore._columns.dictionary import DictionaryCodec
from trajstore._columns.kinds import about_column, kind_of
from trajstore._columns.schema import Schema, ancestors, flatten
from trajstore._columns.stills import JpegCodec
from trajstore._columns.video import ENCODERS
from trajstore._display import format_names
from trajstore.errors import ArgumentError, ArgumentTypeError, SchemaError

_DECLARABLE = ("list", "text", "bytes", "json", "object")


@dataclass(frozen=True)
class Jpeg:
    """Keeps each frame as a JPEG file, which loses detail: uint8, with 1 or 3 channels last.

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
    """Keeps each frame as a lossless PNG file: uint8 or uint16, with 1 to 4 channels last."""

    @property
    def _config(self) -> Config:
        return images.LOSSLESS


@dataclass(frozen=True)
class Video:
    """Keeps frames as video, which loses detail: uint8, with 1 or 3 channels last.

    Args:
        codec: "h264", or "av1", which is smaller and slower.
        crf: Lower is better and larger: 0 to 51 for H.264, and 1 to 63 for AV1.
        keyframe_interval: The most frames that are decoded to get one. Higher is smaller.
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
    """

    @property
    def _config(self) -> Config:
        return {"id": DictionaryCodec.id}


@dataclass(frozen=True)
class Encodings:
    """The `encodings` argument, parsed."""

    codecs: dict[str, Config | None]
    """Codecs' configurations, by column or by a path above columns. None means no compression."""
    kinds: dict[str, str]
    """Declared kinds, by column. They override what would be inferred from the values."""
    inherited: tuple[str, ...] = ()
    """The paths that another handle gave. They are not trusted, and need not name a column."""

    @classmethod
    def parse(cls, encodings: Mapping[str, Any] | None) -> Self:
        if not isinstance(encodings, Mapping | None):
            raise ArgumentTypeError(f"encodings must map columns to codecs, not be {encodings!r}")
        parsed = cls({}, {})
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

    def record(self) -> dict[str, Any]:
        """As the log keeps them for a store that has no columns yet."""
        return {"codecs": self.codecs, "kinds": self.kinds} if self.codecs or self.kinds else {}

    def over(self, record: Mapping[str, Any]) -> "Encodings":
        """These encodings, and those of an earlier `record` for the paths that these lack."""
        own = {*self.codecs, *self.kinds}
        codecs = {path: x for path, x in record.get("codecs", {}).items() if path not in own}
        kinds = {path: x for path, x in record.get("kinds", {}).items() if path not in own}
        kinds = {path: kind for path, kind in kinds.items() if kind in _DECLARABLE}
        return Encodings(codecs | self.codecs, kinds | self.kinds, (*codecs, *kinds))

    def path_of(self, name: str) -> str | None:
        """The most specific path that gives the column a codec."""
        paths = [name, *reversed(ancestors(name))]
        return next((path for path in paths if path in self.codecs), None)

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

    def resolve(self, schema: Schema) -> dict[str, Config | None]:
        """The codecs by column. Raises if anything that was asked for does not fit `schema`."""
        for name, declared in self.kinds.items():
            if name in self.inherited and name not in schema:
                continue
            if name not in schema or schema[name].kind != declared:
                actual = f"holds {schema[name]}" if name in schema else "is not a column"
                raise SchemaError(f"encodings declares {name!r} as {declared!r}, but it {actual}")
        arrays = [name for name, column in schema.items() if column._is_array]
        array_paths = {path for name in arrays for path in (name, *ancestors(name))}
        for path in self.codecs:
            if path not in array_paths and path not in self.inherited:
                raise SchemaError(
                    f"encodings names {path!r}, but the columns that take a codec are "
                    f"{format_names(arrays)}"
                )
        codecs = {}
        for name in arrays:
            nearest = self.path_of(name)
            if nearest is None:
                continue
            kind, config = kind_of(schema[name]), self.codecs[nearest]
            # Images under a path keep their own encoding when its tensors get a codec.
            if nearest == name or not kind.has_files or images.is_codec(config):
                with about_column(name):
                    kind.check_codec(codec_of(config))
                codecs[name] = config
        return codecs
