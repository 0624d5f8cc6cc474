"""Finds the codec for a stored configuration."""

from collections.abc import Callable, Iterable, Mapping

from trajstore._columns.codecs import (
    RAW,
    Chain,
    Codec,
    Config,
    NumcodecsChain,
    TensorCodec,
    ZstdCodec,
)
from trajstore._columns.dictionary import DictionaryCodec
from trajstore._columns.stills import JpegCodec, PngCodec
from trajstore._columns.video import VideoCodec

CODECS: dict[str, type[Codec]] = {
    codec.id: codec for codec in (ZstdCodec, DictionaryCodec, JpegCodec, PngCodec, VideoCodec)
}
"""By the "id" of a configuration. Any other id is looked up in numcodecs."""

FEATURES = frozenset(codec.feature for codec in CODECS.values() if codec.feature)
"""The format features of all codecs."""
LEARNING_FEATURES = frozenset(
    codec.feature for codec in CODECS.values() if getattr(codec, "attachment_key", None)
)
"""The features of the codecs that put excerpts of earlier data into each segment."""

Configs = Mapping[str, Config | None]
"""The configurations of some columns' codecs. None means no compression."""


def codec_of(config: Config | None) -> Codec:
    """A codec that encodes as `config` says, and has learned nothing yet."""
    return RAW if config is None else CODECS.get(config["id"], NumcodecsChain)(config)


def codec_of_chain(chain: Chain) -> TensorCodec:
    """The codec for a tensor array whose manifest gives `chain`. It still lacks any attachment."""
    if not chain:
        return RAW
    found = CODECS.get(chain[0]["id"]) if len(chain) == 1 else None
    if found and issubclass(found, TensorCodec):
        return found.from_chain(chain)
    return NumcodecsChain.from_chain(chain)


def codecs_for(
    configs: Configs,
    kept: dict[str, Codec],
    earlier: Callable[[str], Iterable[TensorCodec]] = lambda column: (),
) -> dict[str, Codec]:
    """The codec for each of `configs`, by column.

    Args:
        kept: The codecs from earlier calls. One whose configuration has not changed is used again,
            with what it has learned. New ones are added.
        earlier: Gives the codecs of a column's last segments, from which a new codec resumes.
    """
    codecs = {}
    for column, config in configs.items():
        codec = kept.get(column)
        if codec is None or codec.config != (config or {}):
            codec = codec_of(config)
            codec.resume(earlier(column))
            kept[column] = codec
        codecs[column] = codec
    return codecs


def features_of(configs: Configs) -> frozenset[str]:
    """The format features that a store with these codecs must declare."""
    return frozenset(codec.feature for codec in _classes_of(configs) if codec.feature)


def prefers_large_segments(configs: Configs) -> bool:
    return any(codec.prefers_large_segments for codec in _classes_of(configs))


def _classes_of(configs: Configs) -> list[type[Codec]]:
    return [CODECS.get(config["id"], NumcodecsChain) for config in configs.values() if config]
