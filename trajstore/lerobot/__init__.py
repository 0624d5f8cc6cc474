"""Train LeRobot's policies straight from a store.

    trajstore.lerobot.link(store, "picks")
    lerobot-train --dataset.root=picks --dataset.discover_packages_path=trajstore.lerobot ...

Importing this package teaches LeRobot to read links.
"""

from contextlib import suppress

from trajstore._convert.lerobot.link import STORAGE_FORMAT, write_link
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentTypeError
from trajstore.store import View

__all__ = ["link"]


def link(view: View, dest: PathLike, *, fps: float | None = None) -> None:
    """Make a LeRobot dataset that has only `meta/`, and reads its steps from the store.

    It gives the items that `view.to_lerobot(dest)` would give now, whatever happens to the store
    later. If an edit takes those away it raises, so tag the store to keep them.

    Args:
        view: A store or a view. Its cache settings carry over, and its credentials do not.
        dest: A folder on a disk, where nothing is yet.
        fps: As for `View.to_lerobot`.
    """
    if not isinstance(view, View):
        raise ArgumentTypeError(f"link takes a store or a view, from trajstore.open, not {view!r}")
    write_link(view._selection, dest, fps)


with suppress(ImportError):  # Making a link needs no LeRobot.
    from lerobot.datasets.storage import register_dataset_reader

    register_dataset_reader(STORAGE_FORMAT, "trajstore.lerobot._link_reader")
