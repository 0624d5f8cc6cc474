"""What reading would cost if only the copy, or only the decoder, were left."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa

from benchmarks.data import Columns
from benchmarks.readers import Read, Rows
from trajstore._concurrency import THREADS
from trajstore._segment import codecs


def take(columns: Columns, draws: list[Rows]) -> Iterator[Columns]:
    """`np.take` from RAM, with the rows known beforehand."""
    for rows in cycle(draws):
        yield {name: values.take(rows, 0) for name, values in columns.items()}


def decoding(read: Read, draws: list[Rows], out: Any) -> dict[str, Callable[[], Iterator[None]]]:
    """Decoding the chunks that each batch needs, from RAM and on all cores.

    "bare decoding" discards the result. "decoding and copying" also fills an array like `out`.
    """
    batches, zstd = [], pa.Codec("zstd")
    for rows in draws:
        with mock.patch.object(codecs, "decode", wraps=codecs.decode) as decode:
            read(rows)
        calls = (call.args for call in decode.call_args_list)
        batches.append([(b"".join(frames), sum(sizes)) for chain, frames, sizes in calls if chain])

    def bare(tasks: list[tuple[bytes, int]]) -> None:
        for task in tasks:
            zstd.decompress(*task)

    def copying(tasks: list[tuple[bytes, int]]) -> None:
        batch, start = np.empty(out.nbytes, np.uint8), 0
        share = out.nbytes / sum(size for _, size in tasks)
        for data, size in tasks:
            part = np.frombuffer(zstd.decompress(data, size), np.uint8, int(min(share, 1) * size))
            batch[start : start + len(part)] = part
            start += len(part)

    works = {"bare decoding": bare, "decoding and copying": copying}
    return {name: partial(on_all_cores, work, batches) for name, work in works.items()}


def on_all_cores(work: Callable[[Any], None], batches: list[Any]) -> Iterator[None]:
    with ThreadPoolExecutor(THREADS) as pool:
        ahead = []
        for batch in cycle(batches):
            ahead.append(pool.submit(work, batch))
            if len(ahead) > THREADS:
                yield ahead.pop(0).result()
