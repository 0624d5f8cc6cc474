"""What reading would cost if only the copy, or only the decoder, were left."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import Any
from unittest import mock

import pyarrow as pa

from benchmarks.data import Columns
from benchmarks.readers import Read, Rows
from trajstore._columns.codecs import ZSTD
from trajstore._format import compiled
from trajstore._system import THREADS


def take(columns: Columns, draws: list[Rows]) -> Iterator[Columns]:
    """`np.take` from RAM, with the rows known beforehand."""
    for rows in cycle(draws):
        yield {name: values.take(rows, 0) for name, values in columns.items()}


def decoding(read: Read, draws: list[Rows]) -> dict[str, Callable[[], Iterator[None]]]:
    """Decoding the zstd chunks that each batch needs, from RAM and on all cores, and no more."""
    batches, zstd = [], pa.Codec("zstd")
    for rows in draws * 3:  # By the last round, the cache has the narrow columns.
        with (
            mock.patch.object(compiled, "IN_USE", False),
            mock.patch.object(ZSTD, "decode", wraps=ZSTD.decode) as decode,
        ):
            read(rows)
        calls = (call.args for call in decode.call_args_list)
        batches.append([(b"".join(frames), sum(sizes)) for frames, sizes in calls])

    def bare(tasks: list[tuple[bytes, int]]) -> None:
        for task in tasks:
            zstd.decompress(*task)

    last = batches[-len(draws) :]
    return {"bare decoding": partial(on_all_cores, bare, last)} if any(last) else {}


def on_all_cores(work: Callable[[Any], None], batches: list[Any]) -> Iterator[None]:
    with ThreadPoolExecutor(THREADS) as pool:
        ahead = []
        for batch in cycle(batches):
            ahead.append(pool.submit(work, batch))
            if len(ahead) > THREADS:
                yield ahead.pop(0).result()
