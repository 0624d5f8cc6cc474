"""One Parquet file with a row a step."""

from dataclasses import replace

from trajstore._columns.kinds import kind_of
from trajstore._convert.destination import new_path
from trajstore._convert.losses import Notices
from trajstore._display import progress_bar
from trajstore._read import sizes, step_table
from trajstore._read.selection import Selection
from trajstore._storage.location import PathLike


def to_parquet(selection: Selection, dest: PathLike) -> None:
    import pyarrow.parquet

    columns = selection.schema.items()
    files = {name for name, column in columns if kind_of(column).has_files and not column.bgr}
    files.difference_update(selection.sizes)
    notices = Notices()
    notices.about(_videos(selection, files), "Videos were written as JPEG files, with some loss")
    selection = replace(selection, undecoded=selection.undecoded | files)
    batches = step_table.step_stream(selection, list(selection.schema))
    with (
        new_path(dest) as path,
        progress_bar(dest, selection.num_steps, "steps") as bar,
        pyarrow.parquet.ParquetWriter(path, batches.schema, compression="zstd") as writer,
    ):
        for batch in batches:
            writer.write_batch(batch)
            bar.update(batch.num_rows)
    notices.tell()


def _videos(selection: Selection, names: set[str]) -> list[str]:
    """Those of the image columns that hold any video."""
    if not names:
        return []
    found = sizes.sizes(selection)
    return sorted(name for name in names if set(found[name].encodings) - {"jpeg", "png"})
