"""The Zarr group that diffusion_policy reads."""

from collections import Counter
from pathlib import Path
from typing import Any

from trajstore._columns.kinds import kind_of
from trajstore._convert.destination import new_path
from trajstore._display import format_names, progress_bar
from trajstore._read.selection import Selection, blocks, rows_per_block
from trajstore._storage.location import PathLike
from trajstore.errors import SchemaError, UnsupportedError

_CHUNK_BYTES = 2 << 20  # As diffusion_policy chooses.
_TEXT_BYTES = 64


def to_zarr(selection: Selection, dest: PathLike) -> None:
    import numcodecs
    import zarr

    schema = selection.schema
    kinds = {name: kind_of(column) for name, column in schema.items()}
    odd = [name for name, kind in kinds.items() if not kind.column._is_array and not kind.is_text]
    if odd:
        raise UnsupportedError(f"Zarr takes numbers and text, so leave out {format_names(odd)}")
    keys = {name: name.replace("/", "_").replace("\\", "_").lstrip(".") for name in schema}
    counts = Counter(keys.values())
    if twice := [name for name, key in keys.items() if counts[key] > 1 or not key]:
        raise SchemaError(
            f"in a flat group, the columns {format_names(twice)} have no name of their own"
        )
    compressor = numcodecs.Blosc("zstd", 5, numcodecs.Blosc.NOSHUFFLE)
    options: dict[str, Any] = {"compressors": compressor, "config": {"write_empty_chunks": True}}
    with (
        new_path(dest) as path,
        progress_bar(dest, selection.num_steps * len(schema), "rows") as bar,
    ):
        # After a failure zarr's other writes go on in the background, and would make the folder
        # anew. So it writes to memory, and this thread alone to the disk.
        written: dict[str, Any] = {}
        root = zarr.open_group(zarr.storage.MemoryStore(written), mode="w", zarr_format=2)
        root.create_group("meta").create_array("episode_ends", data=selection.ends, **options)
        data = root.create_group("data")
        for name, column in schema.items():
            row_bytes = max(1, column._row_bytes) if column._is_array else _TEXT_BYTES
            rows = max(1, min(_CHUNK_BYTES // row_bytes, selection.num_steps))
            array = data.create_array(
                keys[name],
                shape=(selection.num_steps, *column.shape),
                chunks=(rows, *(max(1, size) for size in column.shape)),
                dtype=str if kinds[name].is_text else kinds[name].numpy_dtype,
                **options,
            )
            # A block is whole chunks, so zarr never needs one that has left its memory.
            size = rows * max(1, rows_per_block(row_bytes) // rows)
            first = 0
            for _, steps, columns in blocks(selection, {name: column}, size):
                array[first : first + len(steps)] = kinds[name].to_numpy(columns[name])
                first += len(steps)
                _move_files(written, path)
                bar.update(len(steps))
        _move_files(written, path)


def _move_files(files: dict[str, Any], folder: Path) -> None:
    while files:
        key, buffer = files.popitem()
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(buffer.to_bytes())
