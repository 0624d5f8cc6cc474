"""Compression of a tensor column's chunks.

A chain is a list of numcodecs configurations, applied in order. The compiled gather decodes zstd
by itself. Without that, Arrow does, since it takes any number of joined chunks without the GIL.
"""

import bz2
import lzma
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import zstandard

from trajstore._arrays import Array
from trajstore._columns.dictionary import CODEC as DICTIONARY
from trajstore._columns.dictionary import Dictionary
from trajstore._display import keyword
from trajstore.errors import NotAllowedError, UnsupportedError

Config = dict[str, Any]
Chain = list[Config]
Buffer = bytes | memoryview

ZSTD: Config = {"id": "zstd", "level": 3, "checksum": False}
FAST_ZSTD: Config = ZSTD | {"level": -1}  # Skips the Huffman stage, which is slow to decode.

_ARROW_ZSTD = pa.Codec("zstd")
_STREAMS: dict[str, Callable[[], Any]] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_SIZE_FIELDS = {"blosc": slice(4, 8), "lz4": slice(0, 4)}

# Where Zarr places a numcodecs codec: before its `bytes` codec, instead of it, or else after it.
_FILTERS = {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize"}
_SERIALIZERS = {"pcodec", "zfpy"}
_LOSSY = {"astype", "bitround", "fixedscaleoffset", "quantize", "zfpy"}


def chain_for(config: Config | None) -> Chain:
    """A codec that only rearranges values is followed by one that shrinks them."""
    if config is None:
        return []
    return [config, ZSTD] if config["id"] in _FILTERS | {"shuffle"} else [config]


def is_lossy(chain: Chain) -> bool:
    """Whether a chain is meant to change values. Delta is not, though on floats it can."""
    return any(config["id"] in _LOSSY for config in chain)


def is_safe(chain: Chain) -> bool:
    """Whether a chain is lossless, runs no stored code, and decodes to a size that we can cap."""
    if len(chain) != 1:
        return not chain
    name = chain[0]["id"]
    is_xz = chain[0].get("format", lzma.FORMAT_XZ) == lzma.FORMAT_XZ
    return is_xz and (name in ("zstd", DICTIONARY) or name in _STREAMS or name in _SIZE_FIELDS)


def check_allowed(name: str, chain: Chain, trusts: Callable[[str], bool]) -> None:
    if not is_safe(chain):
        for codec in (config["id"] for config in chain):
            if codec != "zstd" and not trusts(codec):
                raise NotAllowedError(
                    f"column {name!r} uses the codec {codec!r}, which is not known to be safe. "
                    f"Open the store with {keyword('trusted', True)} if you trust its author"
                )
        try:
            list(map(_numcodec, chain))
        except (ValueError, TypeError, ImportError) as error:
            raise UnsupportedError(
                f"column {name!r} uses a codec that numcodecs cannot load here: {error}"
            ) from error


def encode(chain: Chain, chunks: Sequence[Array]) -> list[bytes]:
    """Compress C-contiguous chunks."""
    encoded: Sequence[Any] = chunks
    for config in chain:
        if config["id"] == "zstd":
            checksum = config.get("checksum", False)
            compress = zstandard.ZstdCompressor(config["level"], write_checksum=checksum).compress
        elif config["id"] == "blosc" and not config.get("blocksize"):
            # Blosc's own choice is smaller than two frames, so it would not see them repeat.
            compress = _numcodec(config | {"blocksize": chunks[0].nbytes}).encode
        else:
            compress = _numcodec(config).encode
        encoded = [compress(chunk) for chunk in encoded]
    return [data if type(data) is bytes else np.asarray(data).tobytes() for data in encoded]


def decode(
    chain: Chain, frames: Sequence[Buffer], sizes: list[int], dictionary: Dictionary | None = None
) -> Array:
    """The bytes of all `frames`, as uint8. Raises unless each decodes to its size in `sizes`."""
    if dictionary or (len(chain) == 1 and chain[0]["id"] == "zstd"):
        if list(map(zstandard.frame_content_size, frames)) != sizes:
            raise ValueError("a chunk declares the wrong size")
        if dictionary:
            return np.frombuffer(b"".join(dictionary.decode(frames)), np.uint8)
        return np.frombuffer(_ARROW_ZSTD.decompress(b"".join(frames), sum(sizes)), np.uint8)
    decoded: Sequence[Any] = frames
    if chain and is_safe(chain):
        decoded = list(map(_capped(chain[0]), frames, sizes))
    else:
        for config in reversed(chain):
            decoded = list(map(_numcodec(config).decode, decoded))
    if chain:
        decoded = [x.tobytes() if isinstance(x, np.ndarray) else x for x in decoded]
    if list(map(len, decoded)) != sizes:
        raise ValueError("a chunk decodes to the wrong size")
    return np.frombuffer(b"".join(decoded), np.uint8)


def _capped(config: Config) -> Callable[[Buffer, int], Any]:
    """A decoder that a small frame cannot make allocate much more than the size it is given."""
    name = config["id"]
    if name in _STREAMS:
        return lambda frame, size: _STREAMS[name]().decompress(frame, size + 1)
    codec = _numcodec({"id": name})

    def checked(frame: Buffer, size: int) -> Any:
        is_cut = name == "blosc" and int.from_bytes(frame[12:16], "little") != len(frame)
        if is_cut or int.from_bytes(frame[_SIZE_FIELDS[name]], "little") != size:
            raise ValueError("a chunk declares the wrong size")
        return codec.decode(frame)

    return checked


def _numcodec(config: Config) -> Any:
    import numcodecs

    return numcodecs.get_codec(config)


def zarr_codecs(chain: Chain, itemsize: int) -> list[Config]:
    """A chain as the inner codecs of a Zarr v3 shard."""
    before = [config for config in chain if config["id"] in _FILTERS | _SERIALIZERS]
    codecs = [_zarr_codec(config, itemsize) for config in chain]
    if not any(config["id"] in _SERIALIZERS for config in chain):
        codecs.insert(len(before), {"name": "bytes", "configuration": {"endian": "little"}})
    return [*codecs, {"name": "crc32c"}]


def _zarr_codec(config: Config, itemsize: int) -> Config:
    name, settings = config["id"], {key: value for key, value in config.items() if key != "id"}
    if name == "blosc":
        shuffles = ["noshuffle", "shuffle", "bitshuffle", "shuffle"]  # The last is for -1, "auto".
        settings |= {"shuffle": shuffles[settings["shuffle"]], "typesize": itemsize}
    has_own_name = name in ("zstd", "blosc", "gzip", DICTIONARY)
    return {"name": name if has_own_name else f"numcodecs.{name}", "configuration": settings}
