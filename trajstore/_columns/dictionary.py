"""zstd with a dictionary: what the chunks of a column have in common is stored once.

Every segment that uses a dictionary holds a copy, so none can be lost while it is needed.
"""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import zstandard

from trajstore._arrays import Array
from trajstore._columns.codecs import (
    DEFAULT,
    Attachment,
    Buffer,
    Config,
    EncodedChunks,
    NativeCodec,
    TensorCodec,
    check_declared_sizes,
)
from trajstore._columns.malformed import JSON_ERRORS, MalformedError, malformed_on

TRAINED_BYTES = 256 << 10
"""The size of a new dictionary."""
LEAST_BYTES = 256 << 10
"""No dictionary is trained on an array that compresses to less than this without one."""

_LEVEL = 9
_MAX_BYTES = 16 << 20  # Of a stored dictionary.
_EXCERPT_BYTES = 8192  # Long excerpts give long matches, which are also the fastest to decode.
_TRAINING_BYTES = 16 << 20
_HELD_OUT_CHUNKS = 64
_MIN_GAIN = 1.05
_MAX_BACKOFF = 64


class DictionaryCodec(TensorCodec):
    """Trains a dictionary, and trains another when the data has drifted away from it.

    The object that a handle keeps has no dictionary of its own. It hands each array to `_current`,
    which has one that never changes. Threads may share it; at worst both train.
    """

    id = "trajstore.zstd_dictionary"
    feature = "zstd-dictionary"
    prefers_large_segments = True  # Each holds a copy of the dictionary.
    native_id = NativeCodec.ZSTD_DICTIONARY
    attachment_key = "dictionary"
    similar_rows = 4  # The first rows of a chunk can refer to the dictionary.

    def __init__(self, config: Config, attachment: Attachment | None = None) -> None:
        super().__init__(config)
        self._current: DictionaryCodec | None = None
        # Training takes time, so after each failure it is skipped for twice as many arrays.
        self._backoff = self._skipped = 0
        if attachment:
            with malformed_on(*JSON_ERRORS):
                compressed = base64.b64decode(attachment.text, validate=True)
                self._gain = float(attachment.fields["gain"])
                """How many times smaller the dictionary made the array that it was trained on."""
            with malformed_on(zstandard.ZstdError):
                if not 0 < zstandard.frame_content_size(compressed) <= _MAX_BYTES:
                    raise MalformedError("a dictionary declares an impossible size")
                self.native_data = zstandard.decompress(compressed)
            self.attachment = attachment
            self.memory = len(attachment.text) + 4 * len(self.native_data)

    def __reduce__(self) -> tuple[Any, ...]:
        """zstd's prepared dictionaries cannot be pickled."""
        return DictionaryCodec, (self.config, self.attachment), {"_current": self._current}

    @classmethod
    def from_text(cls, text: str, gain: float = 1.0) -> Self:
        """The codec for a dictionary in its stored form: compressed, and then in base64."""
        sha256 = hashlib.sha256(text.encode()).hexdigest()
        return cls({"id": cls.id}, Attachment(text, sha256, {"gain": round(gain, 3)}))

    def with_attachment(self, attachment: Attachment) -> Self:
        return type(self)(self.config, attachment)

    def resume(self, earlier: Iterable[TensorCodec]) -> None:
        self._current = next((x for x in earlier if isinstance(x, DictionaryCodec)), None)

    def encode_array(self, parts: Sequence[Array], row_bytes: int, exact: bool) -> EncodedChunks:
        """The default codec steps in unless a dictionary saves more than its own copy takes."""
        plain = DEFAULT.encode_array(parts, row_bytes, exact)
        plain_bytes = sum(map(len, plain.chunks))
        chunks = self.split(parts, row_bytes)
        codec, size = self._best_for(chunks, plain_bytes)
        if codec and codec.attachment and size + len(codec.attachment.text) < plain_bytes:
            return codec.encode_on_threads(chunks)
        return plain

    def _best_for(
        self, chunks: list[Array], plain_bytes: int
    ) -> tuple["DictionaryCodec | None", float]:
        """The current dictionary's codec or a better one, and what `chunks` would take with it."""
        spacing = max(2, len(chunks) // _HELD_OUT_CHUNKS)
        held_out = chunks[::spacing]

        def estimate_size(codec: DictionaryCodec) -> float:
            return sum(map(len, codec.encode(held_out))) * len(chunks) / len(held_out)

        current = self._current
        size = estimate_size(current) if current else plain_bytes
        has_lost_half_its_gain = not current or plain_bytes / size - 1 < (current._gain - 1) / 2
        if not has_lost_half_its_gain or plain_bytes < LEAST_BYTES or self._skips_training():
            return current, size
        text = train([chunk for number, chunk in enumerate(chunks) if number % spacing])
        new_size = estimate_size(self.from_text(text)) if text else size
        if text and new_size * _MIN_GAIN < min(size, plain_bytes):
            self._current = current = self.from_text(text, plain_bytes / new_size)
            self._backoff = 0
            return current, new_size
        self._backoff = min(2 * self._backoff + 1, _MAX_BACKOFF)
        return current, size

    def _skips_training(self) -> bool:
        self._skipped = self._skipped + 1 if self._skipped < self._backoff else 0
        return self._skipped > 0

    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        compressor = zstandard.ZstdCompressor(dict_data=self._for_encoding, write_dict_id=False)
        return [compressor.compress(chunk.data) for chunk in chunks]

    def decode(self, chunks: Sequence[Buffer], sizes: list[int]) -> Array:
        check_declared_sizes(chunks, sizes)
        with malformed_on(zstandard.ZstdError):
            decompressor = zstandard.ZstdDecompressor(self._for_decoding)
            decoded = [decompressor.decompress(chunk, allow_extra_data=False) for chunk in chunks]
        return np.frombuffer(b"".join(decoded), np.uint8)

    @cached_property
    def _for_encoding(self) -> Any:
        prepared = zstandard.ZstdCompressionDict(self.native_data)
        prepared.precompute_compress(_LEVEL)
        return prepared

    @cached_property
    def _for_decoding(self) -> Any:
        prepared = zstandard.ZstdCompressionDict(self.native_data)
        zstandard.ZstdDecompressor(prepared)  # Prepares it now, before threads share it.
        return prepared


def train(chunks: Sequence[Array]) -> str | None:
    """A dictionary for `chunks`, in its stored form. None if there is too little to learn from."""
    spacing = 1 + sum(chunk.nbytes for chunk in chunks) // _TRAINING_BYTES
    samples: list[Any] = [chunk.tobytes() for chunk in chunks[::spacing]]
    try:
        # Fixed parameters, since searching for the best takes far longer and gains little.
        trained = zstandard.train_dictionary(
            TRAINED_BYTES, samples, k=_EXCERPT_BYTES, d=8, level=_LEVEL
        )
    except zstandard.ZstdError:
        return None
    return base64.b64encode(zstandard.compress(trained.as_bytes(), 19)).decode()
