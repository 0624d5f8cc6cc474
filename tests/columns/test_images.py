import io

import numpy as np
import pytest
import zarr
from PIL import Image

import trajstore
from tests.episodes import assert_same, segment_files
from trajstore._convert import convention
from trajstore.torch import SliceDataset, SliceLoader


def pictures(count, shape=(24, 32, 3), dtype=np.uint8):
    """Smooth, and each of another brightness."""
    ramp = np.indices(shape).sum(0)
    frames = ramp + 8 * np.arange(count).reshape(-1, *[1] * len(shape))
    return (frames * (257 if dtype == np.uint16 else 1)).astype(dtype)


def saved(frame, format="JPEG", **options):
    Image.fromarray(frame).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def loaded(file):
    return np.asarray(Image.open(io.BytesIO(file)))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize(
    "shape", [(5, 7), (5, 7, 1), (5, 7, 2), (5, 7, 3), (5, 7, 4), (1, 1, 3), (4, 3)]
)
def test_png_loses_nothing(path, shape, dtype):
    frames = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=(4, *shape), dtype=dtype)
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Png()})
    store.append({"camera": frames[:-1]}, {"camera": frames[-1]})
    episode = trajstore.open(path)[0]
    assert_same(episode["camera"], frames[:-1])
    assert_same(episode.final["camera"], frames[-1])


@pytest.mark.parametrize("shape", [(24, 32), (24, 32, 1), (24, 32, 3)])
def test_jpeg_is_close_and_what_another_decoder_sees(path, shape):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg(95)})
    store.append({"camera": (frames := pictures(5, shape))})
    assert np.abs(store[0]["camera"].astype(int) - frames).max() <= 3
    files = store.encoded()[0]["camera"]
    assert_same(store[0]["camera"], np.stack(list(map(loaded, files))).reshape(frames.shape))


def test_the_quality_is_kept_with_the_store(path):
    frames = np.random.default_rng(0).integers(256, size=(1, 32, 32, 3), dtype=np.uint8)
    trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg(20)}).append({"camera": frames})
    trajstore.open(path, "a").append({"camera": frames})
    trajstore.open(path, "a", encodings={"camera": trajstore.Jpeg(90)}).append({"camera": frames})
    first, second, third = (x["camera"][0] for x in trajstore.open(path).encoded("camera"))
    assert first == second
    assert len(third) > 1.5 * len(first)


def test_files_are_kept_as_they_are_through_writers_copies_and_compaction(path, tmp_path):
    files = [saved(frame, quality=60, progressive=True) for frame in pictures(7)]
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg(90)})
    store.append({"camera": files[:6]}, {"camera": files[6]})
    with store.writer() as writer:
        for t in range(6):
            writer.add({"camera": files[t]}, done=t == 5, next={"camera": files[t + 1]})
            writer.flush()
    store.compact()
    copy = trajstore.open(tmp_path / "copy", "x")
    copy.extend(store)
    for episode in [*store.encoded(), *copy.encoded()]:
        assert [*episode["camera"], episode.final["camera"]] == files


@pytest.mark.parametrize("cache_bytes", [0, 1 << 20])
def test_frames_slice_pad_and_offset_as_any_column(path, cache_bytes):
    store = trajstore.open(path, "x", encodings={"png": trajstore.Png()}, cache_bytes=cache_bytes)
    with store.writer() as writer:
        frames = pictures(10)
        for t in range(9):
            step, following = ({"png": frames[i], "raw": frames[i]} for i in (t, t + 1))
            writer.add(step, done=t in (2, 8), next=following)
    for offsets in ({}, dict.fromkeys(["png", "raw"], (-2, 0, 5))):
        dataset = SliceDataset(store, 3, pad=(2, 2), next=["png", "raw"], offsets=offsets)
        batch = SliceLoader(dataset, 32).sample()
        assert_same(batch["png"], batch["raw"])
        assert_same(batch["next"]["png"], batch["next"]["raw"])
    batch = SliceLoader(SliceDataset(store.encoded("png"), 2), 4).sample()
    assert_same(loaded(batch["png"][3][1]), batch["raw"][3, 1].numpy())


def test_stock_zarr_sees_the_files(path):
    pytest.importorskip("zarr", "3.1")
    files = [saved(frame, "PNG") for frame in pictures(3)]
    trajstore.open(path, "x", encodings={"camera": trajstore.Png()}).append({"camera": files})
    with zarr.storage.ZipStore(segment_files(path)[0], mode="r") as zipped:
        assert zarr.open_group(zipped, mode="r")["camera"][:].tolist() == files


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((2, 8, 8, 3), np.float32), "float32"),
        (np.zeros((2, 8, 8), np.uint16), "uint16"),
        (np.zeros((2, 3, 8, 8), np.uint8), "height, width, channels"),
        (np.zeros((2, 8, 8, 4), np.uint8), "1 or 3"),
        ([b"GIF89a"], "neither a JPEG nor a PNG"),
        ([saved(pictures(1)[0])[:-20]], "cut short"),
        ([saved(pictures(1)[0]), saved(pictures(1, (8, 8, 3))[0])], r"uint8\[8, 8, 3\]"),
    ],
)
def test_what_jpeg_cannot_hold_is_refused(path, frames, message):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg()})
    with pytest.raises(trajstore.SchemaError, match=f"'camera'.*{message}"):
        store.append({"camera": frames})
    assert not store.refresh().schema


def test_files_with_red_and_blue_swapped_are_given_in_their_true_colours(store):
    frames = pictures(3) * np.uint8([1, 0, 0])
    files = [saved(frame[..., ::-1]) for frame in frames]
    store.append({"camera": convention.frames("camera", files, bgr=True)})  # As ALOHA's import.
    pixels = store[0]["camera"]
    assert pixels[..., 0].mean() > 20 > pixels[..., 2].mean()
    batch = SliceDataset(store.encoded(), 3).read([0], [0])
    for given in (store.encoded()[0]["camera"], batch["camera"][0]):
        assert_same(np.stack(list(map(loaded, given))), pixels)


def test_a_flipped_bit_in_a_frame_is_found(path):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg()})
    store.append({"camera": pictures(3)})
    [file], frame = segment_files(path), store.encoded()[0]["camera"][1]
    data = bytearray(file.read_bytes())
    data[data.index(frame) + len(frame) - 9] ^= 1
    file.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match="camera"):
        store[0]["camera"]
    assert store.verify()[0].episodes == (0,)
