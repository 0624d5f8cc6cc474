"""A progress bar, for work that takes more than a second."""

from typing import Any


def progress(name: object, total: int, unit: str, done: int = 0) -> Any:
    from tqdm.auto import tqdm

    label = str(name).rpartition("/")[2]
    return tqdm(desc=label, total=total, initial=done, unit=f" {unit}", delay=1)
