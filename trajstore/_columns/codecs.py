"""What a codec is, and the general-purpose codecs for tensors.

A new codec is a subclass of `TensorCodec` or `ImageCodec`, and a line in `codec_table.CODECS`.

A configuration is the JSON object by which a store's settings name a codec. A chain is the list of
configurations that a segment's manifest gives for a tensor array, in the order they were applied.
"""

import bz2
import json
import lzma
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import zstandard

from trajstore._arrays import Array
from trajstore._columns.malformed import ARROW_ERRORS, MalformedError, malformed_on
from trajstore._columns.schema import Column
from trajstore._display import keyword
from trajstore._system import in_parallel
from trajstore.errors import NotAllowedError, UnsupportedError

Config = dict[str, Any]
Chain = list[Config]
Buffer = bytes | memoryview

TASK_BYTES = 2 << 20
"""Raw bytes that a thread codes at once: enough to outweigh the GIL, few enough for a CPU cache."""

_MIN_CHUNK_BYTES, _MAX_CHUNK_BYTES = 3 << 10, 160 << 10


class Codec(ABC):
    """How one column is encoded.

    A codec may learn from what it encodes, so a handle keeps its codecs between commits. Codecs
    can be pickled, and threads may share one.
    """

    id: ClassVar[str]
    """The "id" of its configuration."""
    feature: ClassVar[str | None] = None
    """The format feature that a reader needs for it."""
    prefers_large_segments: ClassVar[bool] = False
    """Whether each segment has a fixed cost that makes even long episodes worth merging."""

    def __init__(self, config: Config) -> None:
        self.config = config

    def check_column(self, column: Column) -> None:  # noqa: B027
        """Raise a ValueError, worded to follow the column's name, unless this can hold `column`."""

    def check_allowed(self, name: str, trusts: Callable[[str], bool]) -> None:  # noqa: B027
        """Raise unless this is safe or `trusts` accepts its id. `name` is the column's name."""

    def resume(self, earlier: Iterable["TensorCodec"]) -> None:  # noqa: B027
        """Take over what was learned by the codecs of the column's last segments, newest first.

        `earlier` reads from the storage as it is iterated.
        """


class ImageCodec(Codec):
    """Encodes frames to cells, which `images` describes. A cell tells how it is decoded."""

    @abstractmethod
    def keeps(self, cell: Any) -> bool:
        """Whether `cell` is stored as it is, and not encoded again."""

    @abstractmethod
    def plan_runs(self, tasks: list[list[int]], firsts: Collection[int]) -> list[list[list[int]]]:
        """Divide the positions of frames into runs, one for each call of `encode`.

        A run is a list of groups of positions. A frame may refer only to others of its group.

        Args:
            tasks: The positions to encode, in lists that are best decoded together.
            firsts: Positions that must not refer to the frame before them.
        """

    @abstractmethod
    def encode(self, column: Column, groups: Iterable[Iterable[Array]]) -> list[Any]:
        """The cells for the frames of one run. Each frame is a flat uint8 array."""


class NativeCodec(IntEnum):
    """The codecs that the compiled gather decodes. `CodecId` in `gather.h` has the same numbers."""

    RAW = 0
    ZSTD = 1
    ZSTD_DICTIONARY = 2


class Attachment(NamedTuple):
    """Text that a codec needs to decode an array, and that each segment holds a copy of.

    The copy is in the array's `zarr.json`, where zarr needs it, and the manifest points to it.
    """

    text: str
    sha256: str
    fields: dict[str, Any]
    """What else the manifest records of it."""


class EncodedChunks(NamedTuple):
    codec: "TensorCodec"
    """The codec that decodes them, which need not be the one that was asked to encode them."""
    chunk_rows: int
    chunks: list[bytes]


class TensorCodec(Codec):
    """Compresses a tensor array in chunks of a few rows each."""

    native_id: ClassVar[NativeCodec | None] = None
    """How the compiled gather decodes it. None leaves it to the Python gather."""
    native_data = b""
    """What the compiled decoder is set up with."""
    attachment_key: ClassVar[str | None] = None
    """The key of its attachment in the manifest and in `zarr.json`, if it has one."""
    attachment: Attachment | None = None
    memory = 0
    """The bytes that it holds in memory, if they are many."""
    similar_rows: ClassVar[int] = 9
    """The rows that a chunk needs for most of them to have an earlier one to refer to."""

    @classmethod
    def from_chain(cls, chain: Chain) -> "TensorCodec":
        """The codec that decodes an array whose manifest gives `chain`."""
        return cls(chain[0])

    def with_attachment(self, attachment: Attachment) -> Self:
        """A codec like this one that decodes with `attachment`."""
        raise NotImplementedError

    @property
    def chain(self) -> Chain:
        return [self.config]

    def rows_per_chunk(self, row_bytes: int, rows: int) -> int:
        """The chunk length for an array: 768 rewards, 9 Atari frames, or one frame of a camera.

        A slice decodes about one chunk more than it needs, so chunks are as short as can be. But
        each has a fixed cost, and its first row has no earlier row to refer to.
        """
        similar = min(self.similar_rows, _MAX_CHUNK_BYTES // row_bytes)
        ideal = max(1, similar, _MIN_CHUNK_BYTES // row_bytes)
        return math.ceil(rows / math.ceil(rows / ideal))  # Evened out, so the last is nearly full.

    def split(self, parts: Sequence[Array], row_bytes: int) -> list[Array]:
        """The rows of `parts` as contiguous chunks of one length. Zeros fill up the last."""
        return list(_chunks_of(parts, self.rows_per_chunk(row_bytes, sum(map(len, parts)))))

    def encode_array(self, parts: Sequence[Array], row_bytes: int, exact: bool) -> EncodedChunks:
        """Encode the rows of `parts` as one array. If `exact`, no value may change."""
        return self.encode_on_threads(self.split(parts, row_bytes))

    def encode_on_threads(self, chunks: list[Array]) -> EncodedChunks:
        count = max(1, TASK_BYTES // chunks[0].nbytes)
        tasks = [chunks[start : start + count] for start in range(0, len(chunks), count)]
        encoded = [data for result in in_parallel(self.encode, tasks) for data in result]
        return EncodedChunks(self, len(chunks[0]), encoded)

    @abstractmethod
    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        """Compress each of the C-contiguous `chunks`."""

    @abstractmethod
    def decode(self, chunks: Sequence[Buffer], sizes: list[int]) -> Array:
        """Decode `chunks` into one uint8 array. Raises unless each has its size in `sizes`."""

    def zarr_codecs(self, itemsize: int) -> list[Config]:
        """The codecs by which Zarr v3 describes a chunk, up to its checksum."""
        settings = _settings_of(self.config)
        if self.attachment_key and self.attachment:
            settings[self.attachment_key] = self.attachment.text
        return [ZARR_BYTES, {"name": self.id, "configuration": settings}]


ZARR_BYTES: Config = {"name": "bytes", "configuration": {"endian": "little"}}


def _settings_of(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "id"}


def _chunks_of(parts: Sequence[Array], rows: int) -> Iterator[Array]:
    """Contiguous chunks of exactly `rows` rows. Only those that span two parts are copied."""
    begun: list[Array] = []  # The start of a chunk that still lacks `missing` rows.
    missing = 0
    for part in parts:
        if missing:
            begun.append(part[:missing])
            part, missing = part[missing:], max(0, missing - len(part))
            if missing:
                continue
            yield np.ascontiguousarray(np.concatenate(begun))
        whole = len(part) - len(part) % rows
        yield from np.ascontiguousarray(part[:whole]).reshape(-1, rows, *part.shape[1:])
        begun, missing = [part[whole:]], -len(part) % rows
    if missing:
        padding = np.zeros((missing, *begun[0].shape[1:]), begun[0].dtype)
        yield np.ascontiguousarray(np.concatenate([*begun, padding]))


def _join(decoded: Sequence[Buffer], sizes: list[int]) -> Array:
    if list(map(len, decoded)) != sizes:
        raise MalformedError("a chunk decodes to the wrong size")
    return np.frombuffer(b"".join(decoded), np.uint8)


def check_declared_sizes(chunks: Sequence[Buffer], sizes: list[int]) -> None:
    """Raise unless the headers of zstd `chunks` give `sizes`, which a decoder would allocate."""
    with malformed_on(zstandard.ZstdError):
        declared = list(map(zstandard.frame_content_size, chunks))
    if declared != sizes:
        raise MalformedError("a chunk declares the wrong size")


class RawCodec(TensorCodec):
    """No compression. Its configuration is stored as null, and its chain is empty."""

    native_id = NativeCodec.RAW

    @property
    def chain(self) -> Chain:
        return []

    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        return [chunk.tobytes() for chunk in chunks]

    def decode(self, chunks: Sequence[Buffer], sizes: list[int]) -> Array:
        return _join(chunks, sizes)

    def zarr_codecs(self, itemsize: int) -> list[Config]:
        return [ZARR_BYTES]


class ZstdCodec(TensorCodec):
    """zstd at a given level."""

    id = "zstd"
    native_id = NativeCodec.ZSTD
    _ARROW = pa.Codec("zstd")  # Decodes any number of joined chunks in one call, without the GIL.

    @classmethod
    def from_chain(cls, chain: Chain) -> TensorCodec:
        """A decoder ignores the level, so all arrays share one codec and are decoded together."""
        return ZSTD

    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        checksum = self.config.get("checksum", False)
        compressor = zstandard.ZstdCompressor(self.config["level"], write_checksum=checksum)
        return list(map(compressor.compress, chunks))  # type: ignore[arg-type]

    def decode(self, chunks: Sequence[Buffer], sizes: list[int]) -> Array:
        check_declared_sizes(chunks, sizes)
        with malformed_on(*ARROW_ERRORS):
            return np.frombuffer(self._ARROW.decompress(b"".join(chunks), sum(sizes)), np.uint8)


RAW = RawCodec({})
ZSTD = ZstdCodec({"id": "zstd", "level": 3, "checksum": False})
_FAST_ZSTD = ZstdCodec(ZSTD.config | {"level": -1})  # Skips Huffman coding, which decodes slowly.


class DefaultCodec(ZstdCodec):
    """For a tensor column that was given no codec. It chooses anew for each array.

    Of no compression and two levels of zstd, it takes the fastest to decode that is nearly as small
    as any on a sample of the chunks.
    """

    _TOLERANCE = 1.08
    _SAMPLED_CHUNKS = 8

    def encode_array(self, parts: Sequence[Array], row_bytes: int, exact: bool) -> EncodedChunks:
        chunks = self.split(parts, row_bytes)
        spacing = max(math.ceil(len(chunks) / self._SAMPLED_CHUNKS), min(len(chunks), 16))
        sample = chunks[(spacing - 1) // 2 :: spacing]
        trials = {codec: codec.encode(sample) for codec in (RAW, _FAST_ZSTD, ZSTD)}
        sizes = {codec: sum(map(len, encoded)) for codec, encoded in trials.items()}
        limit = self._TOLERANCE * min(sizes.values())
        best = next(codec for codec, size in sizes.items() if size <= limit)
        if len(sample) == len(chunks):
            return EncodedChunks(best, len(chunks[0]), trials[best])
        return best.encode_on_threads(chunks)


DEFAULT = DefaultCodec(ZSTD.config)

# Zarr places a filter before its `bytes` codec, a serializer instead of it, and others after it.
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize"}
_SERIALIZERS = {"pcodec", "zfpy"}
_LOSSY = {"astype", "bitround", "fixedscaleoffset", "quantize", "zfpy"}
"""The codecs that are meant to change values. Delta is not, though on floats it can."""

# The codecs whose output can be capped: streams stop at a size, and the others declare theirs.
_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_SIZE_FIELDS = {"blosc": slice(4, 8), "lz4": slice(0, 4)}
_NUMCODECS_ERRORS = (ValueError, RuntimeError, OSError, EOFError, zlib.error, lzma.LZMAError)
"""How the codecs of numcodecs refuse a chunk."""


class NumcodecsChain(TensorCodec):
    """Any codec of numcodecs. One that only rearranges values is followed by zstd."""

    def __init__(self, config: Config, chain: Chain | None = None) -> None:
        super().__init__(config)
        rearranges = config["id"] in _FILTERS | {"shuffle"}
        self._chain = chain or ([config, ZSTD.config] if rearranges else [config])

    @classmethod
    def from_chain(cls, chain: Chain) -> TensorCodec:
        steps = [ZSTD.config if step["id"] == ZSTD.id else step for step in chain]
        return _shared_chain(json.dumps(steps))

    @property
    def chain(self) -> Chain:
        return self._chain

    @property
    def is_safe(self) -> bool:
        """Whether it is lossless, runs no stored code, and decodes to a size that can be capped."""
        is_xz = self.config.get("format", lzma.FORMAT_XZ) == lzma.FORMAT_XZ
        can_be_capped = self.config["id"] in _STREAMS or self.config["id"] in _SIZE_FIELDS
        return len(self._chain) == 1 and is_xz and can_be_capped

    def check_column(self, column: Column) -> None:
        # A filter reads a chunk's bytes as the dtype that it was made for, whatever they are.
        expected = self.config.get("dtype") or self.config.get("decode_dtype")
        if expected and np.dtype(expected) != column._array_dtype:
            raise ValueError(f"holds {column.dtype}, but its codec is for {np.dtype(expected)}")

    def check_allowed(self, name: str, trusts: Callable[[str], bool]) -> None:
        if self.is_safe:
            return
        for step in self._chain:
            if step["id"] != ZSTD.id and not trusts(step["id"]):
                raise NotAllowedError(
                    f"column {name!r} uses the codec {step['id']!r}, which is not known to be "
                    f"safe. Open the store with {keyword('trusted', True)} if you trust its author"
                )
        try:
            for step in self._chain:
                _load_numcodec(step)
        except (ValueError, TypeError, ImportError) as error:
            raise UnsupportedError(
                f"column {name!r} uses a codec that numcodecs cannot load here: {error}"
            ) from error

    def encode_array(self, parts: Sequence[Array], row_bytes: int, exact: bool) -> EncodedChunks:
        """The default codec steps in if a value would change that is meant to stay."""
        chunks = self.split(parts, row_bytes)
        encoded = self.encode_on_threads(chunks)
        if self.is_safe:
            return encoded
        self.decode(encoded.chunks[:1], [chunks[0].nbytes])  # Never write what cannot be read.
        may_change = not exact and any(step["id"] in _LOSSY for step in self._chain)
        if may_change or all(map(self._decodes_to, encoded.chunks, chunks)):
            return encoded
        return DEFAULT.encode_array(parts, row_bytes, exact)

    def _decodes_to(self, data: bytes, chunk: Array) -> bool:
        return self.decode([data], [chunk.nbytes]).tobytes() == chunk.tobytes()

    def encode(self, chunks: Sequence[Array]) -> list[bytes]:
        encoded: Sequence[Any] = chunks
        for step in self._chain:
            if step["id"] == ZSTD.id:
                encoded = ZstdCodec(step).encode(encoded)
                continue
            if step["id"] == "blosc" and not step.get("blocksize"):
                # Blosc's own blocks are smaller than two frames, so it would not see them repeat.
                step = step | {"blocksize": chunks[0].nbytes}
            encoded = list(map(_load_numcodec(step).encode, encoded))
        return [data if type(data) is bytes else np.asarray(data).tobytes() for data in encoded]

    def decode(self, chunks: Sequence[Buffer], sizes: list[int]) -> Array:
        decoded: Sequence[Any] = chunks
        if self.is_safe:
            decode = _capped_decoder(self.config["id"])
            with malformed_on(*_NUMCODECS_ERRORS):
                decoded = list(map(decode, chunks, sizes))
        else:
            for codec in map(_load_numcodec, reversed(self._chain)):
                with malformed_on(*_NUMCODECS_ERRORS):
                    decoded = list(map(codec.decode, decoded))
        return _join([x.tobytes() if isinstance(x, np.ndarray) else x for x in decoded], sizes)

    def zarr_codecs(self, itemsize: int) -> list[Config]:
        codecs = [_zarr_codec(step, itemsize) for step in self._chain]
        ids = [step["id"] for step in self._chain]
        if _SERIALIZERS.isdisjoint(ids):
            codecs.insert(sum(name in _FILTERS for name in ids), ZARR_BYTES)
        return codecs


@lru_cache
def _shared_chain(text: str) -> NumcodecsChain:
    """One object for equal chains, so that the chunks of many arrays are decoded together."""
    chain = json.loads(text)
    return NumcodecsChain(chain[0], chain)


def _capped_decoder(name: str) -> Callable[[Buffer, int], Any]:
    """A function of (chunk, expected size) that never allocates much more than that size."""
    if name in _STREAMS:
        return lambda chunk, size: _STREAMS[name]().decompress(chunk, size + 1)
    codec = _load_numcodec({"id": name})

    def decode(chunk: Buffer, size: int) -> Any:
        is_cut = name == "blosc" and int.from_bytes(chunk[12:16], "little") != len(chunk)
        if is_cut or int.from_bytes(chunk[_SIZE_FIELDS[name]], "little") != size:
            raise MalformedError("a chunk declares the wrong size")
        return codec.decode(chunk)

    return decode


def _load_numcodec(config: Mapping[str, Any]) -> Any:
    import numcodecs

    return numcodecs.get_codec(config)


def _zarr_codec(config: Config, itemsize: int) -> Config:
    name, settings = config["id"], _settings_of(config)
    if name == "blosc":
        shuffles = ["noshuffle", "shuffle", "bitshuffle", "shuffle"]  # The last is for -1, "auto".
        settings |= {"shuffle": shuffles[settings["shuffle"]], "typesize": itemsize}
    is_in_zarr = name in ("zstd", "blosc", "gzip")
    return {"name": name if is_in_zarr else f"numcodecs.{name}", "configuration": settings}
