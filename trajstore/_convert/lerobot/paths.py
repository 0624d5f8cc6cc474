"""Where LeRobot's files lie, and how large they get."""

from fractions import Fraction
from pathlib import Path

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-000/file-000.parquet"
FILES_A_CHUNK = 1000
DATA_FILE_BYTES = 100 << 20
VIDEO_FILE_BYTES = 200 << 20


def address(number: int) -> dict[str, int]:
    """Of the file with that number."""
    return {"chunk_index": number // FILES_A_CHUNK, "file_index": number % FILES_A_CHUNK}


def new_file(root: Path, template: str, number: int, camera: str = "") -> Path:
    file = root / template.format(video_key=camera, **address(number))
    file.parent.mkdir(parents=True, exist_ok=True)
    return file


def as_number(rate: Fraction) -> float:
    """An int where it can be, as LeRobot's own tools expect."""
    return rate.numerator if rate.denominator == 1 else float(rate)
