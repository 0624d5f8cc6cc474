"""Writes and reads a tensor column, as compressed chunks of a few rows each.

`gather` is the reference for the compiled gather, and reads whatever that cannot.
"""

from collections.abc import Sequence

import numpy as np

from trajstore._arrays import Array, Ints
from trajstore._checksums import crc32c
from trajstore._columns.codecs import DEFAULT, RAW, TASK_BYTES, Buffer, Codec, TensorCodec
from trajstore._columns.malformed import MalformedError
from trajstore._columns.schema import Column
from trajstore._format import shard
from trajstore._format.fetching import Fetcher
from trajstore._format.manifest import EncodedArray, Member
from trajstore._format.plan import Addresses, plan
from trajstore._format.shard import RESIDUE, Shard
from trajstore._system import in_parallel

_SMALL_CHUNK_BYTES = 8192

Span = tuple[Shard, list[int]]
"""Consecutive chunks of a shard: the offset at which each begins, and the last ends."""


def write(
    column: Column, parts: Sequence[Array], firsts: Ints, codec: Codec | None, exact: bool
) -> EncodedArray:
    rows = sum(map(len, parts))
    if not column._row_bytes:
        return EncodedArray(shard.tensor_json(column, rows, rows, RAW), 0)
    codec = codec if isinstance(codec, TensorCodec) else DEFAULT
    used, chunk_rows, chunks = codec.encode_array(parts, column._row_bytes, exact)
    return EncodedArray(
        zarr_json=shard.tensor_json(column, rows, chunk_rows, used),
        raw_bytes=rows * column._row_bytes,
        key="c/0" + "/0" * len(column.shape),
        data=shard.assemble(chunks),
        fields={"chunk_rows": chunk_rows, "codecs": used.chain},
        codec=used,
    )


def encoding_names(files: Fetcher, members: list[Member]) -> set[str]:
    chains = ("+".join(config["id"] for config in member.codecs) for member in members)
    return {chain or "none" for chain in chains}


def gather(files: Fetcher, wanted: Addresses, outs: Sequence[Array], threads: int) -> None:
    shards = files.shards(wanted.arrays[0])
    chunk_rows = np.array([owner.chunk_rows for owner in shards])
    planned = plan(wanted, chunk_rows, max(1, TASK_BYTES // files.column._row_bytes))
    spans, ranges = [], []
    for number, first_chunk, end_chunk in planned.spans:
        owner = shards[number]
        bounds = list(owner.bounds[first_chunk : end_chunk + 1])
        spans.append((owner, bounds))
        ranges.append((owner.file, bounds[0], bounds[-1] - bounds[0]))
    fetched = files.fetch(ranges)

    def fill(task: int) -> None:
        (start, first_span), (stop, end_span) = planned.tasks[task : task + 2]
        decoded = _decode_or_name_damage(
            files, spans[first_span:end_span], fetched[first_span:end_span]
        )
        for out_number, out in enumerate(outs):
            first_wanted = start + (out_number - start) % len(outs)
            places = planned.place[first_wanted : stop : len(outs)]
            row = first_wanted // len(outs)
            decoded.take(places, 0, out[row : row + len(places)], "clip")  # "raise" would copy.

    in_parallel(fill, range(len(planned.tasks) - 1), threads)


def _decode_or_name_damage(files: Fetcher, spans: list[Span], fetched: list[bytes]) -> Array:
    try:
        return _decode(files.column, spans, fetched)
    except MalformedError:
        for span, data in zip(spans, fetched, strict=True):
            with files.damage_in(span[0].file):  # One at a time, to find the file.
                _decode(files.column, [span], [data])
        raise


def _decode(column: Column, spans: list[Span], fetched: list[bytes]) -> Array:
    """The rows of `spans`, one after another. Chunks of one codec are decoded in one call."""
    groups: list[tuple[TensorCodec, list[Buffer], list[int]]] = []
    codec = None
    for (owner, bounds), data in zip(spans, fetched, strict=True):
        if owner.codec is not codec:
            codec = owner.codec
            encoded, sizes = list[Buffer](), list[int]()
            groups.append((codec, encoded, sizes))
        size = owner.chunk_rows * column._row_bytes
        start, base = 0, bounds[0]
        # Slicing bytes copies them, which for a small chunk is quicker than making a view.
        chunks = data if bounds[1] - base < _SMALL_CHUNK_BYTES else memoryview(data)
        for bound in bounds[1:]:
            stop = bound - base
            chunk = chunks[start:stop]
            if crc32c(chunk) != RESIDUE:
                raise MalformedError("a checksum does not match")
            encoded.append(chunk[:-4])
            sizes.append(size)
            start = stop
    parts = [codec.decode(encoded, sizes) for codec, encoded, sizes in groups]
    decoded = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return decoded.view(column._array_dtype).reshape(-1, *column.shape)
