"""Lets zarr read columns that have a `ZstdDictionary`. An entry point registers the codec."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import zstandard
from zarr.abc.codec import BytesBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer

from trajstore._columns.dictionary import DictionaryCodec


@dataclass(frozen=True)
class ZstdDictionaryCodec(BytesBytesCodec):
    dictionary: str

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["configuration"]["dictionary"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": DictionaryCodec.id, "configuration": {"dictionary": self.dictionary}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError  # That is how zarr is told that sizes vary.

    @cached_property
    def _codec(self) -> DictionaryCodec:
        return DictionaryCodec.from_text(self.dictionary)

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        chunk = chunk_data.to_bytes()
        decoded = self._codec.decode([chunk], [zstandard.frame_content_size(chunk)])
        return chunk_spec.prototype.buffer.from_bytes(decoded.tobytes())

    async def _encode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        [encoded] = self._codec.encode([chunk_data.as_numpy_array()])
        return chunk_spec.prototype.buffer.from_bytes(encoded)
