"""Import ROS bags, and learn the joints' next positions from a camera and their present ones."""

import argparse
import tempfile
from pathlib import Path

import torch
from torch import nn
from toy_bags import record

import trajstore
from trajstore.torch import Normalize, SliceDataset, SliceLoader

SIDE = 32
AHEAD = [0.1, 0.2, 0.3]
"""The policy predicts the joints' positions so many seconds from now."""


def train(store: trajstore.Store, updates: int = 200) -> None:
    torch.manual_seed(0)
    view = store.resized({"camera": (SIDE, SIDE)})
    offsets = {"joints": trajstore.Seconds([0, *AHEAD])}
    dataset = SliceDataset(view, 1, offsets=offsets, transform=Normalize(store.stats(["joints"])))
    count = store.schema["joints"].shape[0]
    channels = (*store.schema["camera"].shape, 1)[2]
    eye = nn.Sequential(nn.Conv2d(channels, 16, 4, stride=4), nn.ReLU(), nn.Flatten())
    head = nn.Sequential(
        nn.Linear(16 * 8 * 8 + count, 64), nn.ReLU(), nn.Linear(64, len(AHEAD) * count)
    )
    optimizer = torch.optim.Adam([*eye.parameters(), *head.parameters()], 2e-3)
    for update, batch in enumerate(SliceLoader(dataset, 32, num_batches=updates + 1)):
        frames = batch["camera"].reshape(-1, SIDE, SIDE, channels).permute(0, 3, 1, 2) / 255 - 0.5
        now, later = batch["joints"][:, 0].float(), batch["joints"][:, 1:].float()
        predicted = head(torch.cat([eye(frames), now], 1)).reshape(later.shape)
        # A sensor that has not started, or has stopped, is absent: learn only from what is there.
        present = batch["_present"]
        is_known = present["camera"] & present["joints"][:, :1] & present["joints"][:, 1:]
        loss = nn.functional.mse_loss(predicted[is_known], later[is_known])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if update % 25 == 0:
            print(f"update {update:3}  loss {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bags", nargs="?", help="a bag or a folder of them; by default, toy ones")
    parser.add_argument("--camera", default="/camera/image_raw", help="a topic of images")
    parser.add_argument("--joints", default="/joint_states", help="a topic of joint states")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = trajstore.import_dataset(
            args.bags or record(Path(folder, "bags")),
            Path(folder, "arm.traj"),
            clock=args.camera,
            rename={args.camera: "camera", f"{args.joints}/position": "joints"},
            columns=["camera", "joints"],
        )
        print(f"{store}\n\nLearning the next positions of {store.metadata['names']['joints']}:")
        train(store)


if __name__ == "__main__":
    main()
