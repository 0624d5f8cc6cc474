import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import imagecodecs
import jsonschema
import numpy as np
import pyarrow.parquet
import pytest
import zarr
from google_crc32c import value as crc32c
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from tests.columns.frames import assert_own, drawn, episode, number, psnr, read, recorded, scene
from tests.episodes import assert_same, segment_files
from trajstore import Video
from trajstore._columns import video
from trajstore._format import manifest
from trajstore.torch import SliceDataset, SliceLoader


def never_encoding():
    return mock.patch.object(
        video.VideoCodec, "encode", side_effect=AssertionError("encoded again")
    )


def frames_in(view):
    return [{"steps": stored["camera"], "final": stored.final["camera"]} for stored in view]


def member(file):
    manifest = json.loads(zipfile.ZipFile(file).read("zarr.json"))["attributes"]["trajstore"]
    return manifest, manifest["columns"]["camera"]["steps"]


@pytest.fixture(scope="module", params=[Video(), Video("av1", 30, 5)], ids=["h264", "av1"])
def shared(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "video.traj"
    recorded(path, [1, 7, 8, 9, 70], request.param)
    return trajstore.open(path, cache_bytes=0)


@given(length=st.integers(1, 12), offset=st.integers(-20, 20), seed=st.integers(0, 9))
def test_every_frame_of_every_slice_is_its_own(shared, length, offset, seed):
    options = {"next": ["camera"], "pad": (length - 1, length - 1)}
    offsets = np.array([offset, 0, 9]) if offset % 2 else np.arange(length)
    dataset = SliceDataset(shared, length, offsets={"camera": offsets}, **options)
    batch = SliceLoader(dataset, 6, seed=seed).sample()
    ids, starts, stops = (batch[key].numpy()[:, None] for key in ("_episode", "_start", "_length"))
    for frames, steps in ((batch, offsets), (batch["next"], offsets + 1)):
        expected = number(ids, np.clip(starts + steps, 0, stops))
        assert read(frames["camera"]).tolist() == expected.tolist()


def test_a_frame_has_the_same_pixels_however_it_is_reached(shared):
    whole = shared[4]["camera"]
    for step in (69, 0, 8, 7, 33):
        assert_same(shared[4].read(step, step + 1)["camera"][0], whole[step])
    cached = SliceDataset(trajstore.open(shared.path), 3)
    for _ in range(3):
        assert_same(cached.read([4], [14])["camera"][0].numpy(), whole[14:17])


def test_a_video_is_an_image_column_that_gives_files_without_loss(shared, tmp_path, caplog):
    assert shared.schema["camera"] == trajstore.Column("image", "uint8", (16, 96, 3), final=True)
    view = shared.encoded()
    shared.to_parquet(tmp_path / "steps.parquet")
    assert "loss" not in caplog.text
    exported = pyarrow.parquet.read_table(tmp_path / "steps.parquet")["camera"].to_pylist()
    batch = SliceDataset(view, 7).read([1], [0])
    for files in (view[1]["camera"], exported[1:8], batch["camera"][0]):
        assert_same(np.stack(list(map(imagecodecs.png_decode, files))), shared[1]["camera"])
    assert_same(imagecodecs.png_decode(view[1].final["camera"]), shared[1].final["camera"])


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_a_video_after_the_parent_has(shared, start):
    dataset = SliceDataset(shared, 3)
    dataset.read([4], [3])
    for batch in DataLoader(dataset, 16, num_workers=2, multiprocessing_context=start):
        assert read(batch["camera"]).tolist() == batch["number"].tolist()


def test_a_group_is_decoded_once_for_a_batch(path):
    dataset = SliceDataset(recorded(path, [40], cache_bytes=0), 2, next=["camera"])
    real = video._Decoder.pictures
    with mock.patch.object(video._Decoder, "pictures", autospec=True, side_effect=real) as spy:
        dataset.read([0, 0, 0, 0], [9, 11, 9, 24])
    assert sorted(len(call.args[1]) for call in spy.call_args_list) == [3, 6]


def test_few_decoders_are_kept(tmp_path):
    for width in range(2, 4 * video.MAX_IDLE, 2):
        store = trajstore.open(tmp_path / str(width), "x", encodings={"camera": Video()})
        store[store.append({"camera": scene(1, 8, width)})].read()
    assert len(video._idle) == video.MAX_IDLE


@pytest.mark.parametrize("codec", ["h264", "av1"])
@pytest.mark.parametrize("shape", [(48, 64, 3), (33, 47, 3), (35, 41), (20, 30, 1), (1, 1, 3)])
def test_odd_sizes_and_grey_frames_keep_their_colours(path, codec, shape):
    frames = scene(10, *shape[:2])
    frames = frames if shape[2:] == (3,) else frames[..., 0].reshape(10, *shape)
    store = trajstore.open(path, "x", encodings={"camera": Video(codec, crf=15)})
    found = store[store.append({"camera": frames})]["camera"]
    assert found.shape == frames.shape
    assert psnr(found, frames) > 35


@pytest.mark.parametrize("shape", [(16, 16), (15, 17, 1)])
def test_grey_levels_stay_as_they_are(path, shape):
    levels = np.arange(256, dtype=np.uint8)
    frames = np.stack([np.full(shape, level) for level in levels])
    store = trajstore.open(path, "x", encodings={"camera": Video(crf=0)})
    store.append({"camera": frames})
    for view in (store, store.resized({"camera": (8, 8)})):
        found = view[0]["camera"].reshape(256, -1).astype(int)
        assert np.abs(found - levels[:, None]).max() <= 1  # Video has 220 levels.
        assert found[[0, 10, 128, 245, 255], 0].tolist() == [0, 10, 128, 245, 255]


def test_a_writer_keeps_environments_apart_through_eviction_and_compaction(path, no_sync):
    store = trajstore.open(path, "x", encodings={"camera": Video()}, capacity=60)
    with store.writer(2) as writer:
        for step in range(75):
            steps = {"camera": drawn([0, 1], step), "number": number([0, 1], step)}
            following = {"camera": drawn([0, 1], step + 1)}
            writer.add(steps, done=[step == 40, False], next=following)
            if step % 11 == 10:
                writer.flush()
    assert any(stored.start % 11 % 8 for stored in store)
    assert_own(store)
    before = frames_in(store)
    with never_encoding():
        store.compact()
    assert_same(frames_in(store), before)
    assert store.verify() == []


def test_the_last_frame_of_an_hour_is_its_own(path, monkeypatch):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 20)
    length = 30 * 3600
    store = trajstore.open(path, "x", encodings={"camera": Video(keyframe_interval=300)})
    store.append({"camera": drawn(0, range(length))[:, :2, :, 0]})
    assert len(segment_files(path)) > 1
    for start in (0, 54_321, length - 5):
        frames = store[0].read(start, start + 5)["camera"]
        assert read(frames[..., None].repeat(3, -1)).tolist() == [*range(start, start + 5)]


def test_copies_merges_and_maps_keep_the_packets(shared, tmp_path):
    with never_encoding():
        appended = trajstore.open(tmp_path / "appended", "x", encodings={"camera": Video(crf=40)})
        appended.extend(pickle.loads(pickle.dumps(stored | {})) for stored in shared)
        made = [
            appended,
            shared.copy(tmp_path / "copy"),
            shared.select("camera").copy(tmp_path / "part"),
            trajstore.merge([shared], tmp_path / "merged", workers=2),
            shared.map(lambda stored: stored | {"more": stored["number"]}, tmp_path / "mapped"),
        ]
    for store in made:
        assert_same(frames_in(store), frames_in(shared))
        assert all("video" in member(file)[1] for file in segment_files(Path(store.path)))


def test_a_map_keeps_the_packets_of_frames_that_it_picks_or_leaves_unedited(shared, tmp_path):
    def edit(stored):
        frames = stored["camera"]
        frames[11] = 77
        return {"camera": frames[65:2:-3]}

    with never_encoding():
        mapped = shared.filter(ids=[4]).map(edit, tmp_path / "mapped")
    assert_same(mapped[0]["camera"], edit(shared[4])["camera"])
    [file] = segment_files(tmp_path / "mapped")
    assert file.read_bytes().count(b"\x89PNG") == 1


@pytest.mark.parametrize(
    ("old", "new"), [(trajstore.Jpeg(), Video()), (Video(), trajstore.Jpeg()), (Video(), None)]
)
def test_a_map_changes_the_encoding_that_it_is_asked_to(path, tmp_path, old, new):
    store = recorded(path, [20], old)
    mapped = store.map(lambda stored: stored, tmp_path / "mapped", encodings={"camera": new})
    assert_own(mapped)
    [file] = segment_files(tmp_path / "mapped")
    assert ("video" in member(file)[1]) == isinstance(new, Video)


def test_compaction_joins_files_and_video_and_changes_neither(path):
    recorded(path, [5], trajstore.Jpeg())
    store = trajstore.open(path, "a", encodings={"camera": Video()})
    store.append(episode(1, 12))
    before, files = frames_in(store), store.encoded()[0]["camera"]
    store.compact()
    assert len(segment_files(path)) == 1
    assert_same(frames_in(store), before)
    assert store.encoded()[0]["camera"] == files


@pytest.mark.parametrize("has_checksum", [False, True])
def test_a_damaged_packet_names_its_episode(path, has_checksum):
    store = trajstore.open(path, "x", encodings={"camera": Video()}, cache_bytes=0)
    noise = np.random.default_rng(0).integers(255, size=(2, 8, 64, 64, 3), dtype=np.uint8)
    store.extend({"camera": frames} for frames in noise)
    [file] = segment_files(path)
    state = store._selection.state
    files = store._source.reader(state).fetcher("camera", state.schema["camera"], state.segments)
    [shard] = files.shards([2 * next(iter(state.segments))])
    data, (start, stop) = bytearray(file.read_bytes()), shard.bounds[10:12]
    data[start + 50 : stop - 4] = bytes(stop - start - 54)
    if has_checksum:  # As if the source of an import had been damaged.
        data[stop - 4 : stop] = crc32c(bytes(data[start : stop - 4])).to_bytes(4, "little")
    file.write_bytes(data)
    for reading in (
        lambda: store[1].read(5, 6),
        lambda: SliceDataset(store, 2).read([0, 1], [1, 4]),
    ):
        with pytest.raises(trajstore.CorruptionError, match=f"episode 1: .*camera.*{file.name}"):
            reading()
    assert len(store[1].read(0, 2)["camera"]) == 2
    assert len(store[0]["camera"]) == 8
    assert [problem.episodes for problem in store.verify()] == [(1,)]


def test_without_the_extra_the_other_columns_read(shared, tmp_path):
    program = """if True:
        import sys; sys.modules["av"] = None
        import trajstore
        store = trajstore.open(sys.argv[1])
        assert len(store[4]["number"]) == 70
        store.filter(ids=[4]).copy(sys.argv[2])
        try:
            store[4]["camera"]
        except ImportError:
            store.verify()
    """
    command = [sys.executable, "-c", program, shared.path, tmp_path / "copy"]
    error = subprocess.run(command, capture_output=True, text=True).stderr
    assert error.strip().endswith("pip install '.[video]'")
    assert_own(trajstore.open(tmp_path / "copy"))


def test_video_works_in_a_bucket(bucket):
    url, options = bucket
    store = recorded(url, [9, 20], **options)
    store.compact()
    assert_own(trajstore.open(url, **options))


def test_the_format_names_video_as_a_feature(shared, tmp_path):
    copy = shared.map(lambda stored: stored, tmp_path / "copy")
    assert copy._selection.state.features == {"video"}
    [file] = segment_files(tmp_path / "copy")
    schema = json.loads((Path(__file__).parents[2] / "schemas/manifest.json").read_text())
    jsonschema.validate(member(file)[0], schema)
    group = zarr.open_group(zarr.storage.ZipStore(file, mode="r"), mode="r")
    assert (group["number"].shape, group["camera"].shape) == ((95,), (95, 0))


@pytest.mark.parametrize(
    "settings",
    [{"codec": "vp9"}, {"crf": 52}, {"codec": "av1", "crf": 0}, {"keyframe_interval": 0}],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValueError, match=[*settings][-1]):
        Video(**settings)


@pytest.mark.parametrize("frames", [np.zeros((2, 8, 8), "u2"), np.zeros((2, 8, 8, 4), "u1")])
def test_depth_is_never_made_lossy(path, frames):
    store = trajstore.open(path, "x", encodings={"depth": Video()})
    with pytest.raises(trajstore.SchemaError, match="'depth'.*Png"):
        store.append({"depth": frames})


def test_encoding_av1_leaves_the_threads_priority_alone(path):
    before = os.sched_getscheduler(0)
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video("av1")})
    store.append({"camera": np.zeros((3, 64, 64, 3), np.uint8)})
    assert os.sched_getscheduler(0) == before == os.SCHED_OTHER
