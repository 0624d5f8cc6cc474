"""zstd with a dictionary: what the chunks of a column have in common is stored once.

Every segment that uses a dictionary holds a copy, so none can be lost while it is needed. The copy
is text in the array's `zarr.json`, where zarr's codec needs it, and the manifest points to it.
"""

import base64
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import zstandard

from trajstore._arrays import Array
from trajstore._format import compiled

CODEC = "trajstore.zstd_dictionary"
FEATURE = "zstd-dictionary"
LEVEL = 9
TRAINED_BYTES = 256 << 10
MAX_BYTES = 16 << 20
_EXCERPT_BYTES = 8192  # Long excerpts give long matches, which are also the fastest to decode.


class Dictionary:
    def __init__(self, text: str) -> None:
        self.text = text
        """Its content, compressed and in base64."""
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        frame = base64.b64decode(text, validate=True)
        if not 0 < zstandard.frame_content_size(frame) <= MAX_BYTES:
            raise ValueError("a dictionary declares an impossible size")
        self._content = zstandard.decompress(frame)

    def __reduce__(self) -> tuple[Any, ...]:
        return Dictionary, (self.text,)

    @classmethod
    def checked(cls, text: bytes, digest: str) -> Self:
        if hashlib.sha256(text).hexdigest() != digest:
            raise ValueError("the checksum of its dictionary does not match")
        return cls(text.decode())

    @classmethod
    def trained(cls, samples: Sequence[bytes]) -> Self | None:
        """None if there is too little to learn from."""
        try:
            # Fixed parameters, since searching for the best takes far longer and gains little.
            trained = zstandard.train_dictionary(
                TRAINED_BYTES, list(samples), k=_EXCERPT_BYTES, d=8, level=LEVEL
            )
        except zstandard.ZstdError:
            return None
        return cls(base64.b64encode(zstandard.compress(trained.as_bytes(), 19)).decode())

    @property
    def memory(self) -> int:
        return len(self.text) + 4 * len(self._content)

    @cached_property
    def native(self) -> object | None:
        return compiled._native.dictionary(self._content)

    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        compressor = zstandard.ZstdCompressor(dict_data=self._for_encoding, write_dict_id=False)
        return [compressor.compress(chunk.data) for chunk in chunks]

    def decode(self, frames: Sequence[bytes | memoryview]) -> list[bytes]:
        decompressor = zstandard.ZstdDecompressor(self._for_decoding)
        return [decompressor.decompress(frame, allow_extra_data=False) for frame in frames]

    @cached_property
    def _for_encoding(self) -> Any:
        digested = zstandard.ZstdCompressionDict(self._content)
        digested.precompute_compress(LEVEL)
        return digested

    @cached_property
    def _for_decoding(self) -> Any:
        digested = zstandard.ZstdCompressionDict(self._content)
        zstandard.ZstdDecompressor(digested)  # Digests it now, before threads share it.
        return digested


LEAST_BYTES = 256 << 10
"""An array that takes less without a dictionary is no place to learn one."""
_TRAINING_BYTES = 16 << 20
_JUDGED_CHUNKS = 64
_WORTHWHILE = 1.05
_MAX_PAUSE = 64


class Trained(NamedTuple):
    dictionary: Dictionary
    gain: float
    """How many times smaller it made the array that it was trained on."""


class Trainer:
    """Threads may share one. At worst both train."""

    def __init__(self, current: Trained | None) -> None:
        self._current = current
        # Data that no dictionary helps is tried ever more rarely, since training takes time.
        self._pause, self._waited = 0, 0

    def choose(self, chunks: Sequence[Array], plain_bytes: float) -> Trained | None:
        """For `chunks` that would take `plain_bytes` without one. It must pay for its own copy."""
        spacing = max(2, len(chunks) // _JUDGED_CHUNKS)
        judged = chunks[::spacing]

        def size_with(dictionary: Dictionary) -> float:
            return sum(map(len, dictionary.encode(judged))) * len(chunks) / len(judged)

        current = self._current
        size = size_with(current.dictionary) if current else plain_bytes
        has_faded = current is None or plain_bytes / size - 1 < (current.gain - 1) / 2
        if has_faded and plain_bytes >= LEAST_BYTES and self._is_due():
            unjudged = [chunk for number, chunk in enumerate(chunks) if number % spacing]
            new = _trained_on(unjudged)
            new_size = size if new is None else size_with(new)
            if new is not None and new_size * _WORTHWHILE < min(size, plain_bytes):
                current, size = Trained(new, plain_bytes / new_size), new_size
                self._current, self._pause = current, 0
            else:
                self._pause = min(2 * self._pause + 1, _MAX_PAUSE)
        if current is None or size + len(current.dictionary.text) >= plain_bytes:
            return None
        return current

    def _is_due(self) -> bool:
        self._waited = self._waited + 1 if self._waited < self._pause else 0
        return not self._waited


def _trained_on(chunks: Sequence[Array]) -> Dictionary | None:
    spacing = 1 + sum(chunk.nbytes for chunk in chunks) // _TRAINING_BYTES
    return Dictionary.trained([chunk.tobytes() for chunk in chunks[::spacing]])
