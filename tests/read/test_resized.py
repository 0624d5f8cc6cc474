import numpy as np
import pytest
from PIL import Image

import trajstore
from tests.columns.frames import assert_own, psnr, read, recorded, scene
from tests.episodes import assert_same
from trajstore import Jpeg, Png, Video
from trajstore.torch import SliceDataset

ENCODINGS = pytest.mark.parametrize("encoding", [Video(crf=10), Jpeg(98), Png()], ids=repr)


def holding(path, encoding, frames):
    store = trajstore.open(path, "x", encodings={"camera": encoding})
    store.append({"camera": frames})
    return store


@ENCODINGS
@pytest.mark.parametrize("shape", [(96, 128, 3), (75, 101, 3), (75, 101), (96, 128, 1)])
@pytest.mark.parametrize("size", [(24, 31), (100, 150)])
def test_frames_are_scaled_as_pillow_scales_them(path, encoding, shape, size):
    frames = scene(3, *shape[:2])
    frames = frames if shape[2:] == (3,) else frames[..., 0]
    expected = [Image.fromarray(x).resize(size[::-1], Image.Resampling.BILINEAR) for x in frames]
    view = holding(path, encoding, frames.reshape(3, *shape)).resized({"camera": size})
    assert view.schema["camera"].shape == view[0]["camera"].shape[1:] == (*size, *shape[2:])
    assert psnr(view[0]["camera"].squeeze(), np.stack(expected)) > 31


@ENCODINGS
def test_fine_stripes_blend_to_grey(path, encoding):
    stripes = np.broadcast_to(np.uint8([0, 255] * 105)[:, None], (2, 70, 210, 3))
    frames = holding(path, encoding, stripes).resized({"camera": (10, 30)})[0]["camera"]
    assert np.abs(frames[:, :, 1:-1] - 127.5).max() < 12


@pytest.mark.parametrize("dtype", ["uint16", "float32"])
def test_depth_is_never_blended(path, dtype):
    depth = np.random.default_rng(0).choice([0, 500, 9000], (2, 30, 60)).astype(dtype)
    view = holding(path, Png(), depth).resized({"camera": (10, 20)})
    assert_same(view[0]["camera"], depth[:, 1::3, 1::3])


@ENCODINGS
def test_batches_of_two_sizes_share_a_store_and_its_cache(path, encoding):
    store = recorded(path, [9, 20], encoding)
    for view, width in [(store, 96), (store.resized({"camera": (8, 72)}), 72)] * 3:
        batch = SliceDataset(view, 4, next=["camera"]).read([0, 1], [5, 6])
        assert batch["camera"].shape[3] == width
        assert read(batch["next"]["camera"]).tolist() == (batch["number"] + 1).tolist()


@ENCODINGS
def test_other_calls_take_the_frames_as_the_view_gives_them(path, tmp_path, encoding):
    view = recorded(path, [9, 3], encoding).resized({"camera": (8, 72)}).refresh()
    for made in (view.copy(tmp_path / "copy"), view.map(dict, tmp_path / "mapped")):
        assert_same(made[0]["camera"], view[0]["camera"])
    assert_own(trajstore.open(tmp_path / "copy"))
    assert view.to_pandas("camera").camera.iloc[0].shape == (8, 72, 3)
    assert view.stats("camera")["camera"]["mean"].size == 3
    view.to_parquet(tmp_path / "steps.parquet")


def test_what_cannot_be_resized_is_named(path):
    store = recorded(path, [2])
    with pytest.raises(ValueError, match="'number' is no image column"):
        store.resized({"number": (4, 4)})
    with pytest.raises(KeyError, match="'wrist'"):
        store.resized({"wrist": (4, 4)})
    for size in (224, (0, 4), (4, 4, 3), (4, 10**6)):
        with pytest.raises(ValueError, match="height, width"):
            store.resized({"camera": size})
    with pytest.raises(ValueError, match="resized"):
        store.resized({"camera": (4, 4)}).encoded()
