"""The lists beside `info.json`: of episodes, of tasks and of subtasks."""

import io
from typing import Any

from trajstore._convert.documents import Fields
from trajstore._convert.lerobot.info import Info
from trajstore._convert.reader import files_in, reading, visible
from trajstore._storage.location import Location
from trajstore.errors import CorruptionError

_FIRST_FILE = "chunk-000/file-000.parquet"
_PANDAS_INDEX = "__index_level_0__"


def episodes_place(info: Info) -> Location:
    return info.place / ("meta/episodes" if info.version == 3 else "meta/episodes.jsonl")


def episodes(info: Info) -> dict[int, Fields]:
    """By number, in order. If the list is missing, it has none."""
    place, listed = episodes_place(info), dict[int, Fields]()
    if info.version == 3:
        files = [x for chunk in visible(place) for x in files_in(place / chunk, ".parquet")]
        if not files and (place / _FIRST_FILE).exists():  # A web server may list nothing.
            files = [place / _FIRST_FILE]
        rows = [row for file in files for row in _rows(file)]
    else:
        rows = Fields.lines(place) if place.exists() else []
    for row in rows:
        earlier = listed.setdefault(number := row.count("episode_index"), row)
        if _described(earlier) != _described(row):
            raise CorruptionError(
                f"episode {number} is described differently by {earlier.where} and by "
                f"{row.where}: remove the one that is out of date"
            )
    return dict(sorted(listed.items()))


def _described(row: Fields) -> dict[str, Any]:
    return {key: x for key, x in row.values.items() if not key.startswith("meta/")}


def texts(info: Info, noun: str) -> tuple[Location, dict[int, Any]]:
    """The file of the tasks or the subtasks, and their texts by number."""
    suffixes = ("parquet", "jsonl") if info.version == 3 else ("jsonl", "parquet")
    files = [info.place / f"meta/{noun}s.{suffix}" for suffix in suffixes]
    if (file := next(filter(Location.exists, files), None)) is None:
        return files[0], {}
    found: dict[int, Any] = {}
    for row in Fields.lines(file) if file.name.endswith(".jsonl") else _rows(file):
        key = _PANDAS_INDEX if noun not in row and _PANDAS_INDEX in row else noun
        text, number = row.values[key] if key in row else row.text(key), row.count(f"{noun}_index")
        if found.setdefault(number, text) != text:
            raise CorruptionError(f"{row.where} gives {noun} {number} a second, different text")
    return file, found


def _rows(file: Location) -> list[Fields]:
    import pyarrow.parquet

    with reading(file):
        parquet = pyarrow.parquet.ParquetFile(io.BytesIO(file.read()))
        keys = [key for key in parquet.schema_arrow.names if not key.startswith("stats/")]
        rows = parquet.read(keys, use_threads=False).to_pylist()
    return [Fields(f"row {number} of {file}", row) for number, row in enumerate(rows)]
