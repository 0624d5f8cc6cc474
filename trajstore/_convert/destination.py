"""Where every export writes, so that one that fails leaves nothing."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trajstore._storage.location import Location, PathLike
from trajstore.errors import StoreExistsError, UnsupportedError, storage_errors


@contextmanager
def new_path(dest: PathLike) -> Iterator[Path]:
    """A path to write to, which becomes `dest` once it is whole."""
    if not (place := Location.of(dest)).is_local:
        raise UnsupportedError(f"cannot export to {place}: export to a disk, and upload that")
    if place.exists():
        raise StoreExistsError(f"{place} exists already, and it is never overwritten")
    with storage_errors(f"export to {place}"):
        target = Path(place.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            Path(folder, target.name).rename(target)
