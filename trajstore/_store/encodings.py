"""The `encodings` argument: a codec or a kind for some columns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from trajstore._errors import ArgumentError, ArgumentTypeError, SchemaError
from trajstore._segment.codecs import Config
from trajstore._segment.schema import Schema, flatten, is_under, listing

_DECLARABLE = ("list", "json", "object")


@dataclass(frozen=True)
class Encodings:
    codecs: dict[str, Config | None]
    """By path. None means no compression."""
    kinds: dict[str, str]
    """By column: what its values alone would not tell."""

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
            elif hasattr(encoding, "codec_id") and not isinstance(encoding, type):
                parsed.codecs[path] = json.loads(json.dumps(encoding.get_config(), default=str))
            else:
                raise ArgumentError(
                    f"the encoding of {path!r} must be a codec such as numcodecs.Blosc(), None for "
                    f"no compression, or one of {listing(_DECLARABLE)}; not {encoding!r}"
                )
        return parsed

    def resolve(self, schema: Schema) -> dict[str, Config | None]:
        """The codecs by column. Raises if anything that was asked for does not fit `schema`."""
        for name, kind in self.kinds.items():
            if name not in schema or schema[name].kind != kind:
                actual = f"holds {schema[name]}" if name in schema else "is not a column"
                raise SchemaError(f"encodings declares {name!r} as {kind!r}, but it {actual}")
        tensors = [name for name, column in schema.items() if column.kind == "tensor"]
        codecs: dict[str, Config | None] = {}
        for path in sorted(self.codecs, key=len):  # So that the most specific path wins.
            if not (names := [name for name in tensors if is_under(name, path)]):
                raise SchemaError(
                    f"encodings names {path!r}, but the columns that take a codec are "
                    f"{listing(tensors)}"
                )
            codecs |= dict.fromkeys(names, self.codecs[path])
        for name, config in codecs.items():
            # A filter reads a chunk's bytes as the dtype that it was made for, whatever they are.
            expected = (config or {}).get("dtype") or (config or {}).get("decode_dtype")
            if expected and np.dtype(expected) != schema[name]._stored_dtype:
                raise SchemaError(
                    f"the codec of column {name!r} is for {np.dtype(expected)}, but the column "
                    f"holds {schema[name].dtype}"
                )
        return codecs
