from collections.abc import Callable
from typing import Any

from trajstore._arrays import Array, Ints

def use_zstd(*addresses: int) -> None:
    """Give it the functions of libzstd, in the order of `Zstd` in `native/gather.h`."""

def dictionary(content: bytes, /) -> object | None:
    """A zstd dictionary, digested. None if it is malformed."""

def shard(
    path: bytes,
    rows: int,
    chunk_rows: int,
    row_bytes: int,
    start: int,
    bounds: bytes,
    bound_bytes: int,
    dictionary: object | None,
    /,
) -> object | None:
    """Where the chunks of an array lie. None if they could not lie so.

    zstd chunks have `bounds`, integers of `bound_bytes` each. Raw ones follow on from `start`.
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

    Returns the names of those that it could not fill, or None if it lacks a shard.

    Args:
        shards: For each name, by array: an object whose `native` is what `shard` gave, or None.
        fetch: Gives the bytes of each (column, array, offset, size). Without it, files are read.
    """

def take(rows: Ints, copies: list[tuple[Array, Array]], threads: int, /) -> None:
    """For each (source, out), copy the `rows` of the one into the other."""
