"""Train LeRobot's policies straight from a store.

    trajstore.lerobot.link(store, "picks")
    lerobot-train --dataset.root=picks --dataset.discover_packages_path=trajstore.lerobot ...

Importing this package teaches LeRobot to read links.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trajstore._convert.lerobot.joint_link import write_joint_link
from trajstore._convert.lerobot.link import STORAGE_FORMAT
from trajstore._read.gaps import Fill
from trajstore._storage.location import PathLike
from trajstore.errors import ArgumentTypeError
from trajstore.store import View

__all__ = ["link"]


def link(
    view: View | Sequence[View],
    dest: PathLike,
    *,
    weights: Sequence[float] | None = None,
    pad: bool = False,
    fps: float | None = None,
    fill: Fill = None,
) -> None:
    """Make a LeRobot dataset that has only `meta/`, and reads its steps from the store.

    The link gives the items that `view.to_lerobot(dest)` would give at this moment, with episodes
    numbered from 0. One type differs: with `return_uint8=True` and no image transform, resized
    frames are uint8, where an export's pictures are float32. For the statistics, linking reads all
    columns of numbers, and 256 frames of each camera.

    Appends, compaction, new or renamed columns, and edits of attributes or metadata leave the link
    as it is. Other edits make it raise once the old files are gone, unless a tag keeps them:
    deleting, evicting or trimming a linked episode, dropping or replacing a linked column, and
    `set_values` on a linked column in any episode. Corrected tasks do no harm if each linked
    episode has only one task.

    The link keeps `cache_bytes` and the disk cache's settings. Of `storage_options`, it keeps only
    S3's endpoint, the region, project, account name and anonymous access. `LeRobotDataset` takes
    credentials as `storage_options`. A column whose codec needs `trusted=True` is refused.

    Several views must agree in their rate, cameras' sizes, units of depth, text columns, subtasks
    and the positions of named joints. They may differ in precision, and mix video with pictures.
    Tasks are numbered anew, and attributes are not listed. Statistics weigh each view by its share,
    and leave padding out. Pooling them moves a quantile's rank by about 0.1% at most.

    Args:
        view: A store or a view, or a list of those to train on together.
        dest: A folder on a disk, where nothing is yet.
        weights: Each view's share of an epoch's frames. By default every frame counts once. The
            link repeats episodes, up to a list of 2,000,000, until each share is within 1% of its
            weight. LeRobot's `episodes` must choose all copies of an episode or none. A policy
            that drops the ends of episodes, as Diffusion does, shifts the shares.
        pad: Give zeros for the cameras, columns and ends of vectors that some views lack. Items
            then have `<feature>_padding_mask`, which is true for real values: by element for a
            vector, and else one bool. SmolVLA reads it for cameras.
        fps, fill: As for `View.to_lerobot`.
    """
    views: list[Any] = list(view) if isinstance(view, list | tuple) else [view]
    if not views or not all(isinstance(one, View) for one in views):
        raise ArgumentTypeError(
            f"link takes a store or a view, from trajstore.open, or a list of those; not {view!r}"
        )
    write_joint_link([one._selection for one in views], dest, weights, bool(pad), fps, fill)


with suppress(ImportError):  # Making a link needs no LeRobot.
    from lerobot.datasets.storage import register_dataset_reader

    register_dataset_reader(STORAGE_FORMAT, "trajstore.lerobot._link_reader")
