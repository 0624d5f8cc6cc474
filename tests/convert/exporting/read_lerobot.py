"""Run by LeRobot's Python: `OUT STRIDE ROOT...` pickles what it reads from each dataset."""

import pickle
import sys

import torch
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.datasets.utils import dataset_to_policy_features


def plain(value, is_camera):
    if not torch.is_tensor(value):
        return value
    if is_camera and value.is_floating_point():
        value = (255 * value).round().to(torch.uint8)
    return (value.permute(1, 2, 0) if is_camera else value).numpy()


def read(root, stride):
    dataset = LeRobotDataset("test/export", root=root)
    meta = dataset.meta
    items = [dataset[row] for row in range(0, len(dataset), stride)]
    columns = {key: [plain(x[key], key in meta.camera_keys) for x in items] for key in items[0]}
    windows = {key: [-1 / meta.fps, 0] for key in ["action", *meta.camera_keys]}
    last = LeRobotDataset(
        "test/export", root=root, episodes=[meta.total_episodes - 1], delta_timestamps=windows
    )
    batch = next(iter(torch.utils.data.DataLoader(last, batch_size=2)))
    colour = {
        x: s for x, s in meta.stats.items() if x not in meta.camera_keys or len(s["mean"]) == 3
    }
    aggregate_stats([colour])  # It checks their shapes.
    return {
        "columns": columns,
        "info": meta.info,
        "stats": meta.stats,
        "episodes": meta.episodes.to_list(),
        "policy": {key: x.shape for key, x in dataset_to_policy_features(meta.features).items()},
        "padded": batch["action_is_pad"].tolist(),
    }


if __name__ == "__main__":
    out, stride, *roots = sys.argv[1:]
    with open(out, "wb") as file:
        pickle.dump([read(root, int(stride)) for root in roots], file)
