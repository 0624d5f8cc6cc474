"""Feeds the compiled gather sound and hostile shards, under the address and behaviour sanitizers.

    python -m tests.format.fuzz_compiled CASES SEED

Checksums are mended after the damage, as a hostile author would, so that it reaches the decoder.
"""

import importlib.util
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
from collections import Counter
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import zstandard

from trajstore._checksums import crc32c

SOURCES = Path(__file__).parents[2] / "trajstore/_format/native"
CODECS = ["raw", "zstd", "dictionary"]  # In the order of their ids.
EXTREMES = [-(2**63), -1, 0, 1, 2**22, 2**22 + 1, 2**30, 2**31, 2**32, 2**48, 2**63 - 1]


def run_sanitized(folder, *arguments):
    """Build the module, and run this file again with the sanitizers' library loaded first."""
    module = f"{folder}/_native.abi3.so"
    flags = ["-std=c11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    headers = f"-I{sysconfig.get_path('include')}"
    subprocess.run(["gcc", *flags, headers, *SOURCES.glob("*.c"), "-o", module], check=True)
    library = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    # Python itself frees little at its end, and its own allocator would hide an overrun.
    settings = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, __file__, *arguments, module]
    return subprocess.run(command, env=os.environ | settings).returncode


def load(path):
    from zstandard.backend_cffi import ffi, lib

    spec = importlib.util.spec_from_file_location("_native", path)
    native = importlib.util.module_from_spec(spec)
    names = "createDCtx freeDCtx createDDict freeDDict getFrameContentSize decompress_usingDDict"
    functions = (ffi.addressof(lib, f"ZSTD_{name}") for name in names.split())
    native.use_zstd(*(int(ffi.cast("size_t", function)) for function in functions))
    return native


def damaged(rng, data):
    at = rng.randrange(len(data) + 1)
    return data[:at] + rng.randbytes(rng.randrange(4)) + data[at + rng.choice([0, 1, 3, 999]) :]


def make_array(native, rng, path, row_bytes, is_hostile):
    """Write an array to the end of `path`. Returns its true rows, and its shard."""

    def strikes(chance):
        return is_hostile and rng.random() < chance

    rows, chunk_rows = rng.randint(1, 80), rng.randint(1, 12)
    count = -(-rows // chunk_rows)
    padded = np.frombuffer(rng.randbytes(count * chunk_rows * row_bytes), np.uint8) & 3
    frames = [chunk.tobytes() for chunk in padded.reshape(count, -1)]
    codec, dictionary = rng.choice(CODECS), None
    if codec != "raw":
        known = zstandard.ZstdCompressionDict(frames[0] * 2) if codec == "dictionary" else None
        if known:
            magic = zstandard.MAGIC_NUMBER.to_bytes(4, "little") if strikes(0.1) else b""
            dictionary = native.dictionary(magic + frames[0] * 2)
        frames = list(map(zstandard.ZstdCompressor(1, dict_data=known).compress, frames))
    frames = [damaged(rng, frame) if strikes(0.1) else frame for frame in frames]
    chunks = [frame + crc32c(frame).to_bytes(4, "little") for frame in frames]
    start = path.stat().st_size
    with path.open("ab") as file:
        file.write(damaged(rng, b"".join(chunks)) if strikes(0.2) else b"".join(chunks))

    width = rng.choice([4, 8])
    bounds = list(accumulate(map(len, chunks), initial=start))
    bounds = [rng.choice([*EXTREMES, bound + 1]) if strikes(0.02) else bound for bound in bounds]
    packed = b"" if codec == "raw" else np.array(bounds).astype(f"i{width}").tobytes()
    numbers = [rows, chunk_rows, row_bytes, start, CODECS.index(codec)]
    numbers = [rng.choice([*EXTREMES, n - 1, n + 1]) if strikes(0.03) else n for n in numbers]
    packed = damaged(rng, packed) if strikes(0.03) else packed
    shard = native.shard(bytes(path), *numbers[:4], packed, numbers[4], dictionary)
    return padded.reshape(-1, row_bytes)[:rows], SimpleNamespace(native=shard)


def check_take(native, rng):
    sources = [np.arange(50 * width).reshape(50, width) for width in (1, rng.choice([3, 5000]))]
    starts = [rng.choice(EXTREMES[1:-1] if rng.random() < 0.02 else range(48)) for _ in range(40)]
    rows = np.array(starts)[:, None] + np.arange(rng.randint(1, 4))
    outs = [np.empty((*rows.shape, source.shape[1]), np.int64) for source in sources]
    try:
        native.take(rows, list(zip(sources, outs, strict=True)), rng.randint(1, 4))
    except ValueError:
        assert rows.min() < 0 or rows.max() >= 50
    else:
        assert all(map(np.array_equal, outs, (source[rows] for source in sources)))


def check_latest(native, rng):
    def numbers(count, most):
        return [rng.choice(EXTREMES) if is_hostile else rng.randrange(most) for _ in range(count)]

    is_hostile, dtype = rng.random() < 0.3, rng.choice([np.int64, np.float64])
    times, origins, offsets, [max_age] = (
        np.array(numbers(count, 60), dtype) for count in (rng.randrange(80), 3, 9, 1)
    )
    times = times if is_hostile else np.sort(times)
    spans = np.array([[n, *sorted(rng.choices(range(len(times) + 1), k=2)), 5] for n in range(3)])
    if is_hostile:
        spans[rng.randrange(3), rng.randrange(4)] = rng.choice(EXTREMES)
    rows, present = np.zeros((3, 9), np.int64), np.zeros((3, 9), bool)
    width = rng.choice([1, 4, 7, 16, 24, 33])
    values = np.arange(len(times) + 5, dtype=np.uint8)[:, None].repeat(width, axis=1)
    out = np.ones((3, 9, width), np.uint8)
    search = times, spans, origins, offsets, max_age, dtype is np.float64
    try:
        native.latest(*search, None, rows, present)
        native.latest(*search, values, out, np.zeros_like(present))
        assert (out == rows[..., None]).all()
    except ValueError:
        assert is_hostile
    for window, first, end, shift in () if is_hostile else spans:
        for k, wanted in enumerate(origins[window] + offsets):
            found = first + times[first:end].searchsorted(wanted, "right") - 1
            is_read = found >= first and wanted - times[found] <= max_age
            assert (present[window, k], rows[window, k]) == (is_read, (found + shift) * is_read)


def run_case(native, rng, folder):
    check_take(native, rng)
    check_latest(native, rng)
    is_hostile, segments = rng.random() < 0.6, rng.randint(1, 3)
    paths = [folder / str(segment) for segment in range(segments)]
    for path in paths:
        path.write_bytes(b"")
    widths = [rng.choice([1, 3, 8, 100, 900, 9001]) for _ in range(rng.randint(1, 3))]
    columns = [
        [make_array(native, rng, paths[n // 2], width, is_hostile) for n in range(2 * segments)]
        for width in widths
    ]

    slices, length, addresses = rng.choice([1, 2, 5, 12, 12, 60]), rng.randint(1, 20), []
    for _ in range(rng.randint(1, 2)):
        segment = np.array([[rng.randrange(segments)] for _ in range(slices)])
        row = np.empty((slices, length), np.int64)
        for number, [key] in enumerate(segment):
            steps, finals = (min(len(arrays[2 * key + k][0]) for arrays in columns) for k in (0, 1))
            row[number] = (rng.randrange(-3, steps) + np.arange(length)).clip(0, steps - 1)
            if rng.random() < 0.3:
                row[number, -1] = ~rng.randrange(finals)
        if is_hostile and rng.random() < 0.1:
            rng.choice([segment, row])[0, 0] = rng.choice([*EXTREMES, 81])
        addresses.append((segment, row))

    def fetch(spans):
        files = [path.read_bytes() for path in paths]
        return [files[array // 2][offset : offset + size] for _, array, offset, size in spans]

    names = list(map(str, range(len(widths))))
    shapes = {name: (slices, length, width) for name, width in zip(names, widths, strict=True)}
    outs = [{name: np.empty(shape, np.uint8) for name, shape in shapes.items()} for _ in addresses]
    tables = [{array: shard for array, (_, shard) in enumerate(arrays)} for arrays in columns]
    fetcher, threads = rng.choice([None, fetch]), rng.randint(1, 4)
    try:
        left = native.gather(addresses, outs, names, tables, fetcher, threads, True)
    except ValueError:
        left = None
    if is_hostile:
        return "hostile, read" if left == [] else "hostile, refused"
    assert left == []
    for (segment, row), out in zip(addresses, outs, strict=True):
        for (number, step), wanted in np.ndenumerate(row):
            array, at = 2 * segment[number, 0] + (wanted < 0), max(wanted, ~wanted)
            for name, arrays in zip(names, columns, strict=True):
                assert out[name][number, step].tobytes() == arrays[array][0][at].tobytes()
    return "sound"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        cases, seed, *built = sys.argv[1:]
        if not built:
            sys.exit(run_sanitized(scratch, cases, seed))
        module, generator = load(*built), random.Random(int(seed))
        print(dict(Counter(run_case(module, generator, Path(scratch)) for _ in range(int(cases)))))
