"""Exports as LeRobot itself reads them. `make test-lerobot` runs these."""

import numpy as np

import trajstore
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


def assert_read(read, view, names, stride=1):
    for name in names:
        ours = joined(view, name)[::stride]
        theirs = read["columns"]["next.reward" if name == "reward" else name.replace("/", ".")]
        np.testing.assert_array_equal(np.reshape(theirs, ours.shape), ours, f"{name} of {view}")


def test_lerobot_reads_every_value(lerobot, tmp_path):
    store = edited(tmp_path / "edited.traj")
    odd = {"flag": "?", "half": "f2", "small": "u1", "wide": "f8", "count": "u2"}
    store.add_columns(lambda e: {x: np.arange(e.length).astype(dtype) for x, dtype in odd.items()})
    store.add_columns(lambda e: {"note": [f"é{x}" for x in e["reward"]], "one": e["action"][:, :1]})
    store.to_lerobot(tmp_path / "edited")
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
            camera=lambda *x: frames(*x)[..., 0] * np.uint16(99),
        ),
    }
    for encoder, colours in [("mpeg4", {"colorspace": 1}), ("libx265", {}), ("libvpx-vp9", {})]:
        views[encoder] = of_codec(tmp_path / f"made-{encoder}", encoder, **colours)
    for name, view in views.items():
        view.to_lerobot(tmp_path / name, fps=29.97)

    read, *others = lerobot(tmp_path / "edited", *(tmp_path / name for name in views))
    assert_read(read, store, store.schema)
    for other, view in zip(others, views.values(), strict=True):
        assert_read(other, view, [CAMERA, "action", "task"])
    assert read["columns"]["index"] == list(range(store.num_steps))
    assert read["info"]["features"]["action"]["names"] == ["x", "y", "grip"]
    assert read["policy"] == {KEY: (3, 64, 96), "observation.state": (2,), "action": (3,)}
    assert read["padded"] == [[True, False], [False, False]]
    assert [row["success"] for row in read["episodes"]] == [True, False, True, False]
    actions, pixels = joined(store, "action").astype(float), joined(store, CAMERA) / 255
    for label in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(read["stats"]["action"][label], getattr(actions, label)(0))
        by_channel = getattr(pixels, label)((0, 1, 2)).reshape(3, 1, 1)
        np.testing.assert_allclose(read["stats"][KEY][label], by_channel)
    np.testing.assert_allclose(read["stats"]["action"]["q90"], np.quantile(actions, 0.9, 0))


def test_lerobot_finds_the_frames_of_an_episode_of_an_hour(lerobot, path, tmp_path):
    store = robot(path, trajstore.Video(), [9, 1100, 9])
    store.to_lerobot(tmp_path / "out", fps=0.3)
    [read] = lerobot(tmp_path / "out", stride=7)
    assert_read(read, store, [CAMERA], stride=7)


def test_lerobot_reads_real_datasets_after_a_trim(lerobot, samples, tmp_path):
    stores = {}
    for name in ("v21_unitree_g1", "v30_rebot"):
        trajstore.import_dataset(
            samples / "lerobot" / name, tmp_path / f"{name}.traj", missing="skip"
        )
        stores[tmp_path / name] = store = trajstore.open(tmp_path / f"{name}.traj", "a")
        store.trim({episode.id: (21, 60) for episode in store})
        store.to_lerobot(tmp_path / name)
    for read, store in zip(lerobot(*stores), stores.values(), strict=True):
        observed = [name for name in store.schema if name.startswith("observation")]
        assert_read(read, store, [*observed, "action", "task"])
