"""One of two `torch.distributed` processes. Prints what it drew."""

import json
import os
import sys

import torch.distributed

import trajstore
from trajstore.torch import SliceDataset, SliceLoader

path, meeting, rank = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=int(rank), world_size=2)
dataset, drawn = SliceDataset(trajstore.open(path), 2), {}
for order, count in (("shuffled", None), ("random", 5)):
    loader, drawn[order] = SliceLoader(dataset, 2, order=order, num_batches=count), []
    for batch in loader:
        torch.distributed.barrier()  # It would hang if one rank had more batches.
        drawn[order].append(batch["action"][:, 0].tolist())
torch.distributed.destroy_process_group()
print(json.dumps(drawn | {"state": loader.state_dict()}))
