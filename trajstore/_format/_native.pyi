from collections.abc import Callable
from typing import Any

from trajstore._arrays import Array, Floats, Ints

def use_zstd(*addresses: int) -> None:
    """Give the module the functions of libzstd, in the order of `Zstd` in `native/gather.h`."""

def dictionary(content: bytes, /) -> object | None:
    """A zstd dictionary, prepared for decoding. None if it is malformed."""

def shard(
    path: bytes,
    rows: int,
    chunk_rows: int,
    row_bytes: int,
    start: int,
    bounds: bytes,
    codec: int,
    dictionary: object | None,
    /,
) -> object | None:
    """Where the chunks of an array lie, for `gather`. None if it could not decode them.

    `codec` is a `NativeCodec`. Raw chunks have empty `bounds`, and follow on from `start`. Others
    have the offset at which each begins and the last ends, as uint32 or as int64.
    """

def gather(
    addresses: list[tuple[Ints, Ints]],
    outs: list[dict[str, Array]],
    names: list[str],
    shards: list[dict[int, Any]],
    fetch: Callable[[list[tuple[int, int, int, int]]], list[bytes]] | None,
    threads: int,
    is_main_thread: bool,
    /,
) -> list[str] | None:
    """Fill the columns `names` of each of `outs` from its (segment, row) addresses.

    Returns the names of the columns that it could not fill, or None if `shards` lacks one.

    Args:
        shards: For each name, by array: an object whose `native` is what `shard` gave, or None.
        fetch: Gives the bytes of each (column, array, offset, size). Without it, files are read.
    """

def take(
    rows: Ints,
    copies: list[tuple[Array, Array]],
    threads: int,
    out_rows: Ints = ...,
    out_count: int = ...,
    /,
) -> None:
    """For each (source, out), copy the `rows` of the source into the out.

    They fill it in order, unless `out_rows` says where each goes among its `out_count` rows.
    """

def latest(
    times: Array,
    spans: Ints,
    origins: Array,
    offsets: Array,
    max_age: Array,
    is_float: bool,
    values: Array | None,
    out: Array,
    present: Array,
    /,
) -> None:
    """As `Windows.copy_latest`, with `present` all False. Without `values`, `out` gets the rows."""

def set_leaves(levels: list[Floats], slots: Ints, weights: Floats, /) -> None:
    """As `SumTree.set`."""

def find_leaves(levels: list[Floats], slots: Ints, fractions: Floats, /) -> None:
    """As `SumTree.find`, into `slots`. It overwrites `fractions`."""

def read_ring(
    descriptor: int,
    ring_at: int,
    capacity: int,
    head: int,
    keys: Array,
    sets_at: Ints,
    rows: Ints,
    out: Array,
    row_bytes: int,
    found: Array,
    /,
) -> None:
    """As `Ring.read`, but into some `rows` of `out`. `found` gets a bool for each key."""
