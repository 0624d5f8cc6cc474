"""Exports as LeRobot itself reads them. `make test-lerobot` runs these."""

import numpy as np
import torch

import trajstore
from tests.convert.exporting.lerobot_items import assert_read, columns
from tests.convert.exporting.robots import (
    CAMERA,
    KEY,
    edited,
    frames,
    joined,
    of_codec,
    robot,
    with_palette,
)


def test_lerobot_reads_every_value(lerobot, tmp_path):
    store = edited(tmp_path / "edited.traj")
    odd = {"flag": "?", "half": "f2", "small": "u1", "wide": "f8", "count": "u2"}
    store.add_columns(lambda e: {x: np.arange(e.length).astype(dtype) for x, dtype in odd.items()})
    store.add_columns(lambda e: {"note": [f"é{x}" for x in e["reward"]], "one": e["action"][:, :1]})
    store.to_lerobot(tmp_path / "edited")
    dataset = lerobot(tmp_path / "edited")
    read = columns(dataset)
    assert_read(read, store, store.schema)
    assert read["index"] == list(range(store.num_steps))
    assert dataset.features["action"]["names"] == ["x", "y", "grip"]
    assert list(dataset.meta.episodes["success"]) == [True, False, True, False]

    windows = {key: [-1 / 30, 0] for key in ("action", KEY)}
    last = lerobot(tmp_path / "edited", episodes=[3], delta_timestamps=windows)
    batch = next(iter(torch.utils.data.DataLoader(last, batch_size=2)))
    assert batch["action_is_pad"].tolist() == [[True, False], [False, False]]

    stats = dataset.meta.stats
    actions, pixels = joined(store, "action").astype(float), joined(store, CAMERA) / 255
    for label in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(stats["action"][label], getattr(actions, label)(0))
        by_channel = getattr(pixels, label)((0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(stats[KEY][label], by_channel)
    np.testing.assert_allclose(stats["action"]["q90"], np.quantile(actions, 0.9, 0))


def test_lerobot_reads_every_kind_of_camera(lerobot, tmp_path):
    views = {
        "raw": robot(tmp_path / "raw.traj"),
        "jpeg": robot(tmp_path / "jpeg.traj", trajstore.Jpeg()),
        "palette": robot(tmp_path / "palette.traj", trajstore.Png(), camera=with_palette),
        "odd": robot(
            tmp_path / "odd.traj", trajstore.Video(), camera=lambda *x: frames(*x, 63, 95)
        ),
        "grey": robot(
            tmp_path / "grey.traj", trajstore.Video(), camera=lambda *x: frames(*x)[..., 0]
        ),
        "depth": robot(
            tmp_path / "depth.traj",
            trajstore.Png(),
            camera=lambda *x: frames(*x)[..., 0].astype(np.uint16) * 99,
        ),
    }
    for encoder, colours in [("mpeg4", {"colorspace": 1}), ("libx265", {}), ("libvpx-vp9", {})]:
        views[encoder] = of_codec(tmp_path / f"made-{encoder}", encoder, **colours)
    for name, view in views.items():
        view.to_lerobot(tmp_path / name, fps=29.97)
        assert_read(columns(lerobot(tmp_path / name)), view, [CAMERA, "action", "task"])


def test_lerobot_finds_the_frames_of_an_episode_of_an_hour(lerobot, path, tmp_path):
    store = robot(path, trajstore.Video(), [9, 1100, 9])
    store.to_lerobot(tmp_path / "out", fps=0.3)
    assert_read(columns(lerobot(tmp_path / "out"), stride=7), store, [CAMERA], stride=7)


def test_lerobot_reads_real_datasets_after_a_trim(lerobot, samples, tmp_path):
    for name in ("v21_unitree_g1", "v30_rebot"):
        trajstore.import_dataset(
            samples / "lerobot" / name, tmp_path / f"{name}.traj", missing="skip"
        )
        store = trajstore.open(tmp_path / f"{name}.traj", "a")
        store.trim({episode.id: (21, 60) for episode in store})
        store.to_lerobot(tmp_path / name)
        observed = [name for name in store.schema if name.startswith("observation")]
        assert_read(columns(lerobot(tmp_path / name)), store, [*observed, "action", "task"])
