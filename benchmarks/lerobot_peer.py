"""LeRobot as a writer and a reader. This needs LeRobot's environment."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from torch.utils.data import DataLoader, RandomSampler
from torchvision.transforms.v2 import Resize

from benchmarks.data import Columns

NAME, FPS = "local/camera", 30
KEYS = {"camera": "observation.images.camera", "state": "observation.state", "action": "action"}


def write(root: Path, episodes: list[Columns], repeats: int) -> None:
    """Record the episodes at LeRobot's defaults, and merge `repeats` copies of them into `root`."""
    features: dict[str, dict[str, Any]] = {
        KEYS[name]: {"dtype": "float32", "shape": rows.shape[1:]}
        for name, rows in episodes[0].items()
    }
    features[KEYS["camera"]] |= {"dtype": "video", "names": ["height", "width", "channels"]}
    with tempfile.TemporaryDirectory(dir=root.parent) as folder:
        once, merged = Path(folder, "once"), Path(folder, "merged")
        dataset = LeRobotDataset.create(NAME, FPS, features, once, image_writer_threads=4)
        for episode in episodes:
            for step in range(len(episode["action"])):
                frame = {KEYS[name]: rows[step] for name, rows in episode.items()}
                dataset.add_frame(frame | {"task": "move"})
            dataset.save_episode()
        dataset.finalize()
        aggregate_datasets([NAME] * repeats, NAME, [once] * repeats, merged)
        merged.rename(root)


class Reader(NamedTuple):
    """`LeRobotDataset` in a `DataLoader`, set up as LeRobot's trainer does."""

    root: Path
    """A dataset of LeRobot's, one converted to Lance, or a link."""
    workers: int
    decoder: str | None = None
    side: int | None = None
    """The height and width to which LeRobot resizes the frames."""

    def loader(self, size: int, length: int, batches: int | None = None) -> DataLoader[Any]:
        """Shuffled batches of `size` items of `length` steps: `batches` of them, or an epoch."""
        times = [step / FPS for step in range(length)]
        items = LeRobotDataset(
            NAME,
            self.root,
            image_transforms=Resize((self.side, self.side)) if self.side else None,
            delta_timestamps=dict.fromkeys(KEYS.values(), times) if length > 1 else None,
            video_backend=self.decoder,
            return_uint8=True,
        )
        return shuffled(items, size, self.workers, batches)


def shuffled(items: Any, size: int, workers: int, batches: int | None = None) -> DataLoader[Any]:
    return DataLoader(
        items,
        size,
        sampler=RandomSampler(items, num_samples=batches and size * batches),
        num_workers=workers,
        persistent_workers=workers > 0,
        # As safe beside decoders and Lance as the trainer's "spawn", and quicker to start.
        multiprocessing_context="forkserver" if workers else None,
    )
