"""Lets zarr read columns that have a `ZstdDictionary`. It finds this through an entry point."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from zarr.abc.codec import BytesBytesCodec
from zarr.core.array_spec import ArraySpec
from zarr.core.buffer import Buffer

from trajstore._columns.dictionary import CODEC, Dictionary


@dataclass(frozen=True)
class ZstdDictionaryCodec(BytesBytesCodec):
    dictionary: str

    is_fixed_size = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(data["configuration"]["dictionary"])

    def to_dict(self) -> dict[str, Any]:
        return {"name": CODEC, "configuration": {"dictionary": self.dictionary}}

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: ArraySpec) -> int:
        raise NotImplementedError  # That is how zarr is told that sizes vary.

    @cached_property
    def _parsed(self) -> Dictionary:
        return Dictionary(self.dictionary)

    async def _decode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        [decoded] = self._parsed.decode([chunk_data.to_bytes()])
        return chunk_spec.prototype.buffer.from_bytes(decoded)

    async def _encode_single(self, chunk_data: Buffer, chunk_spec: ArraySpec) -> Buffer:
        [encoded] = self._parsed.encode([chunk_data.as_numpy_array()])
        return chunk_spec.prototype.buffer.from_bytes(encoded)
