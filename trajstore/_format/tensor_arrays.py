"""Writes and reads a tensor column, as compressed chunks of a few rows each.

The reading here is the reference for the compiled gather, and reads whatever that cannot.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain as join
from typing import NamedTuple

import numpy as np
from google_crc32c import value as crc32c

from trajstore._arrays import Array
from trajstore._columns import codecs, dictionary
from trajstore._columns.codecs import Buffer, Chain
from trajstore._columns.dictionary import Dictionary, Trained, Trainer
from trajstore._columns.schema import Column
from trajstore._format.fetching import Fetcher
from trajstore._format.plan import Addresses, plan
from trajstore._format.shard import RESIDUE, Shard
from trajstore._system import in_parallel

TASK_BYTES = 2 << 20
"""Raw bytes that a thread codes at once: enough to outweigh the GIL, few enough for a CPU cache."""

_LEAST_CHUNK_BYTES, _MOST_CHUNK_BYTES = 3 << 10, 160 << 10
_TOLERANCE = 1.08
_SAMPLED_CHUNKS = 8

Compression = Chain | Trainer | None
"""The codecs that were asked for, what gives a dictionary, or None for the default."""


class Encoded(NamedTuple):
    chunk_rows: int
    chain: Chain
    frames: list[bytes]
    trained: Trained | None = None


def rows_per_chunk(row_bytes: int, rows: int, *, has_dictionary: bool = False) -> int:
    """768 rewards, 9 Ant states or Atari frames, 5 rendered frames, or one of a camera.

    A slice decodes about one chunk more than it needs, so chunks are as short as can be. But each
    has a fixed cost, and its first row has no earlier one to refer to, unless in a dictionary.
    """
    similar = min(4 if has_dictionary else 9, _MOST_CHUNK_BYTES // row_bytes)
    ideal = max(1, similar, _LEAST_CHUNK_BYTES // row_bytes)
    return math.ceil(rows / math.ceil(rows / ideal))  # Evened out, so the last is nearly full.


def encode(parts: Sequence[Array], row_bytes: int, chain: Compression, exact: bool) -> Encoded:
    """The chunks for the rows of `parts`. Without a `chain`, zstd is used where that pays."""
    chunk_rows = rows_per_chunk(row_bytes, sum(map(len, parts)))
    chunks = list(_chunks(parts, chunk_rows))
    if isinstance(chain, list):
        frames = _in_tasks(partial(codecs.encode, chain), chunks)
        if _reads_back(chain, frames, chunks, exact):
            return Encoded(chunk_rows, chain, frames)

    spacing = max(math.ceil(len(chunks) / _SAMPLED_CHUNKS), min(len(chunks), 16))
    sample = chunks[(spacing - 1) // 2 :: spacing]
    default, frames = _default_chain(sample)
    if len(sample) < len(chunks):
        frames = _in_tasks(partial(codecs.encode, default), chunks)
    plain = Encoded(chunk_rows, default, frames)
    return _with_dictionary(parts, row_bytes, chain, plain) if isinstance(chain, Trainer) else plain


def _with_dictionary(
    parts: Sequence[Array], row_bytes: int, trainer: Trainer, plain: Encoded
) -> Encoded:
    chunk_rows = rows_per_chunk(row_bytes, sum(map(len, parts)), has_dictionary=True)
    chunks = list(_chunks(parts, chunk_rows))
    trained = trainer.choose(chunks, sum(map(len, plain.frames)))
    if trained is None:
        return plain
    frames = _in_tasks(trained.dictionary.encode, chunks)
    return Encoded(chunk_rows, [{"id": dictionary.CODEC}], frames, trained)


def _in_tasks(compress: Callable[[list[Array]], list[bytes]], chunks: list[Array]) -> list[bytes]:
    count = max(1, TASK_BYTES // chunks[0].nbytes)
    tasks = [chunks[start : start + count] for start in range(0, len(chunks), count)]
    return list(join(*in_parallel(compress, tasks)))


def _reads_back(chain: Chain, frames: list[bytes], chunks: list[Array], exact: bool) -> bool:
    """Whether no value has changed, unless the chain is meant to do that and not `exact`."""
    if codecs.is_safe(chain):
        return True
    codecs.decode(chain, frames[:1], [chunks[0].nbytes])  # Never write what cannot be read.
    if codecs.is_lossy(chain) and not exact:
        return True
    return all(
        codecs.decode(chain, [frame], [chunk.nbytes]).tobytes() == chunk.tobytes()
        for frame, chunk in zip(frames, chunks, strict=True)
    )


def _default_chain(sample: list[Array]) -> tuple[Chain, list[bytes]]:
    """The fastest to decode that is nearly as small as any, and the sample encoded with it."""
    chains: list[Chain] = [[], [codecs.FAST_ZSTD], [codecs.ZSTD]]
    trials = [(chain, codecs.encode(chain, sample)) for chain in chains]
    limit = _TOLERANCE * min(sum(map(len, frames)) for _, frames in trials)
    return next(trial for trial in trials if sum(map(len, trial[1])) <= limit)


def _chunks(parts: Sequence[Array], rows: int) -> Iterator[Array]:
    """Contiguous chunks of exactly `rows` rows. Only those that span two parts are copied."""
    held: list[Array] = []
    missing = 0
    for part in parts:
        if missing:
            held.append(part[:missing])
            part, missing = part[missing:], max(0, missing - len(part))
            if missing:
                continue
            yield np.ascontiguousarray(np.concatenate(held))
        whole = len(part) - len(part) % rows
        yield from np.ascontiguousarray(part[:whole]).reshape(-1, rows, *part.shape[1:])
        held, missing = [part[whole:]], -len(part) % rows
    if missing:
        padding = np.zeros((missing, *held[0].shape[1:]), held[0].dtype)
        yield np.ascontiguousarray(np.concatenate([*held, padding]))


_SMALL_CHUNK = 8192

Span = tuple[Shard, list[int]]
"""Neighbouring chunks, by their bounds."""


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
        decoded = _decode_or_blame(files, spans[first_span:end_span], fetched[first_span:end_span])
        for out_number, out in enumerate(outs):
            first_wanted = start + (out_number - start) % len(outs)
            places = planned.place[first_wanted : stop : len(outs)]
            row = first_wanted // len(outs)
            decoded.take(places, 0, out[row : row + len(places)], "clip")  # "raise" would buffer.

    in_parallel(fill, range(len(planned.tasks) - 1), threads)


def _decode_or_blame(files: Fetcher, spans: list[Span], fetched: list[bytes]) -> Array:
    try:
        return _decode(files.column, spans, fetched)
    except Exception:
        for span, data in zip(spans, fetched, strict=True):
            with files.damage_in(span[0].file):  # One at a time, to find the file.
                _decode(files.column, [span], [data])
        raise


def _decode(column: Column, spans: list[Span], fetched: list[bytes]) -> Array:
    """The rows of `spans`, one after another. Chunks of one chain are decoded in one call."""
    groups: list[tuple[Chain, list[Buffer], list[int], Dictionary | None]] = []
    chain = dictionary = None
    for (owner, bounds), data in zip(spans, fetched, strict=True):
        if owner.chain != chain or owner.dictionary is not dictionary:
            chain, dictionary = owner.chain, owner.dictionary
            frames, sizes = list[Buffer](), list[int]()
            groups.append((chain, frames, sizes, dictionary))
        size = owner.chunk_rows * column._row_bytes
        start, base = 0, bounds[0]
        # Slicing bytes copies them, which for a small chunk is quicker than making a view.
        chunks = data if bounds[1] - base < _SMALL_CHUNK else memoryview(data)
        for bound in bounds[1:]:
            stop = bound - base
            chunk = chunks[start:stop]
            if crc32c(chunk) != RESIDUE:
                raise ValueError("a checksum does not match")
            frames.append(chunk[:-4])
            sizes.append(size)
            start = stop
    parts = [codecs.decode(*group) for group in groups]
    decoded = parts[0] if len(parts) == 1 else np.concatenate(parts)
    return decoded.view(column._array_dtype).reshape(-1, *column.shape)
