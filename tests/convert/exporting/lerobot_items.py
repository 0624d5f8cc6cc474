"""A `LeRobotDataset`'s items as columns in the form of a store's.

As a script, `OUT ROOT...` pickles what the LeRobot of another environment reads from each dataset.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch


def columns(dataset, stride=1):
    items = [dataset[row] for row in range(0, len(dataset), stride)]
    return {key: [_plain(x[key], dataset.features.get(key, {})) for x in items] for key in items[0]}


def _plain(value, feature):
    if not torch.is_tensor(value):
        return value
    if feature.get("dtype") not in ("image", "video"):
        return value.numpy()
    if not feature.get("info", {}).get("is_depth_map"):
        value = (255 * value).round().to(torch.uint8)
    return value.permute(1, 2, 0).numpy()


def assert_read(read, view, names, stride=1):
    for name in names:
        ours = np.concatenate([episode[name] for episode in view])[::stride]
        theirs = read["next.reward" if name == "reward" else name.replace("/", ".")]
        np.testing.assert_array_equal(np.reshape(theirs, ours.shape), ours, f"{name} of {view}")


def _read_as_openpi_does(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("test/export", root=root)
    chunks = {"action": [step / dataset.fps for step in range(3)]}
    last = LeRobotDataset("test/export", root=root, delta_timestamps=chunks)[len(dataset) - 2]
    return {
        "columns": columns(dataset),
        "stats": dataset.meta.stats,
        "episodes": dataset.meta.episodes,
        "padded": last["action_is_pad"].tolist(),
    }


if __name__ == "__main__":
    out, *roots = sys.argv[1:]
    Path(out).write_bytes(pickle.dumps([_read_as_openpi_does(root) for root in roots]))
