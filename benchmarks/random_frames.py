"""Random frames of one LeRobot dataset, through trajstore, `LeRobotDataset` and PyAV alone."""

import hashlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray

import trajstore
from benchmarks import data, floors
from benchmarks.data import Columns
from benchmarks.measure import as_much, faster, in_turns, milliseconds, sustained, table, whole_pass
from trajstore._system import THREADS
from trajstore.torch import SliceDataset, SliceLoader

ROOT = Path(__file__).parents[1]
PEER_PYTHON = ROOT / ".venv/lerobot/bin/python"
CAMERA = "observation/images/camera"
SIZE, BATCHES, ROUNDS = 16, 40, 3
PEER_SETTINGS = {
    f"{decoder}, {workers} workers": {"decoder": decoder, "workers": workers}
    for decoder, workers in product(("torchcodec", "pyav"), (0, THREADS))
}


def peer(*arguments: object, **pipes: Any) -> subprocess.Popen[str]:
    if not PEER_PYTHON.exists():
        raise SystemExit("LeRobot's environment is missing. `make .venv/lerobot` makes it.")
    command = [PEER_PYTHON, "-m", "benchmarks.lerobot_peer", *map(str, arguments)]
    settings = {
        "HF_HUB_OFFLINE": "1",
        "HF_DATASETS_CACHE": str(data.FOLDER / "lerobot-cache"),
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "PYTHONWARNINGS": "ignore",
        "SVT_LOG": "1",
    }
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, text=True, **pipes)


def lerobot_dataset(source: Path, episodes: list[Columns]) -> Path:
    """The episodes of `source`, as LeRobot writes them at its defaults. Later runs reuse them."""
    name = hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]
    if (path := data.FOLDER / f"lerobot-{name}").exists():
        return path
    print("LeRobot is writing its dataset; later runs reuse it.", flush=True)
    keys = {"camera": CAMERA.replace("/", "."), "state": "observation.state", "action": "action"}
    with tempfile.TemporaryDirectory(dir=data.FOLDER) as folder:
        files = [Path(folder, f"{number}.npz") for number in range(len(episodes))]
        for file, episode in zip(files, episodes, strict=True):
            np.savez(file, allow_pickle=False, **{keys[x]: rows for x, rows in episode.items()})
        if peer("write", Path(folder, "dataset"), *files).wait():
            raise SystemExit("LeRobot could not write its dataset.")
        return Path(folder, "dataset").rename(path)


def run(folder: Path, dataset: Path) -> None:
    path = trajstore.import_dataset(dataset, folder / "lerobot").path
    store = trajstore.open(path, cache_bytes=0)  # Or these few frames would be decoded only once.
    [video] = dataset.glob("videos/**/*.mp4")
    with peer("read", dataset, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(**request: Any) -> float:
            print(json.dumps(request), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        results = {}
        for side, length in product((None, 224), (1, 2)):
            view = store.resized({CAMERA: (side, side)}) if side else store
            work = partial(ask, size=SIZE, length=length, side=side)
            # A short trial is noisy, so its two fastest settings both go on to the rounds.
            ranked = sorted(PEER_SETTINGS, key=lambda x: work(batches=4, **PEER_SETTINGS[x]))
            finalists = {x: partial(work, batches=8, **PEER_SETTINGS[x]) for x in ranked[:2]}
            plain, floats = (SliceDataset(view, length, transform=x) for x in (None, as_float32))
            contenders = {
                "ours": whole_pass(SliceLoader(plain, SIZE, num_batches=BATCHES)),
                "floats": whole_pass(SliceLoader(floats, SIZE, num_batches=BATCHES)),
                "bare": sustained(partial(bare_batches, video, view, length), seconds=1),
            }
            title = f"{SIZE}x{length}" + (f", at {side}x{side}" if side else "")
            seconds = in_turns(contenders | finalists, ROUNDS)
            results[title] = min(finalists, key=seconds.__getitem__), seconds
    report(results)


def as_float32(batch: dict[str, Any]) -> dict[str, Any]:
    """The frames as LeRobot gives them: channels first, from 0 to 1."""
    images = batch["observation"]["images"]
    images["camera"] = images["camera"].movedim(-1, -3).float().div_(255)
    return batch


def report(results: dict[str, tuple[str, dict[str, float]]]) -> None:
    against_peer, against_decoder = [], []
    for title, (best, seconds) in results.items():
        ours, floats, bare, theirs = (seconds[x] for x in ("ours", "floats", "bare", best))
        against_peer.append(
            [
                title,
                milliseconds(ours),
                milliseconds(theirs),
                best,
                faster(theirs / ours),
                milliseconds(floats),
                faster(theirs / floats),
            ]
        )
        against_decoder.append(
            [title, milliseconds(ours), milliseconds(bare), as_much(ours / bare)]
        )
    header = ["", "trajstore", "LeRobot", "at its best", "ratio", "trajstore as float32", "ratio"]
    table("Random frames against `LeRobotDataset`, ms a batch", header, against_peer)
    header = ["", "trajstore", "the decoder alone", "ratio"]
    table("Random frames against the bare decoder, ms a batch", header, against_decoder)


def bare_batches(video: Path, view: trajstore.View, length: int) -> Iterator[None]:
    """The loader's own draws, decoded on all cores and no more."""
    firsts = np.append(0, view.episodes()["length"].cumsum())
    loader = SliceLoader(SliceDataset(view.select("action"), length), SIZE)
    draws = [firsts[x["_episode"].numpy()] + x["_start"].numpy() for x in islice(loader, BATCHES)]
    shape = (length, *view.schema[CAMERA].shape)
    idle = [BareDecoder(video, shape) for _ in range(THREADS)]

    first = SliceLoader(SliceDataset(view, length), SIZE).sample()
    ours = first["observation"]["images"]["camera"].numpy()
    theirs = idle[0].batch(firsts[first["_episode"].numpy()] + first["_start"].numpy())
    assert np.array_equal(ours, theirs), "The two do not give the same pixels."

    def decode(starts: NDArray[np.int64]) -> None:
        decoder = idle.pop()
        decoder.batch(starts)
        idle.append(decoder)

    return floors.on_all_cores(decode, draws)


class BareDecoder:
    """Holds a video's packets in RAM, and keeps one decoder and one scaler open."""

    def __init__(self, video: Path, shape: tuple[int, ...]) -> None:
        with av.open(video) as container:
            self.packets = [packet for packet in container.demux(video=0) if packet.size]
            source = container.streams.video[0].codec_context
            self.context = av.CodecContext.create(source.name, "r")
            self.context.extradata, self.context.thread_count = source.extradata, 1
        self.keyframes = np.flatnonzero([packet.is_keyframe for packet in self.packets])
        self.scaler, self.shape = av.video.reformatter.VideoReformatter(), shape

    def batch(self, starts: NDArray[np.int64]) -> NDArray[np.uint8]:
        length, height, width, _ = self.shape
        out = np.empty((len(starts), *self.shape), np.uint8)
        for frames, start in zip(out, starts, strict=True):
            keyframe = self.keyframes[self.keyframes.searchsorted(start, "right") - 1]
            packets = self.packets[keyframe : start + length]
            pictures = [picture for packet in packets for picture in self.context.decode(packet)]
            for frame, picture in zip(frames, pictures[-length:], strict=True):
                scaled = self.scaler.reformat(picture, width, height, "rgb24", threads=1)
                frame[...] = scaled.to_ndarray()
        return out
