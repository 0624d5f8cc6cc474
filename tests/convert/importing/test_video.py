import gc
import multiprocessing
from contextlib import closing
from itertools import product
from unittest import mock

import av
import numpy as np
import pytest

import trajstore
from tests.columns.frames import psnr, scene
from tests.convert.importing import sources
from tests.episodes import assert_same
from trajstore import Video
from trajstore._app.cli import main
from trajstore._convert.video_files import VideoFile
from trajstore._read.sizes import sizes
from trajstore._storage.location import Location
from trajstore._system import keeping_priority

CAMERA = "observation/images/top"
LENGTHS = [31, 1, 17, 2, 29]
PLAIN = {"g": "12", "bf": "0"}


def shown(frame):
    """A frame as RGB. PyAV before 17 heeds its matrix and range only if asked for another range."""
    ranges = {"src_color_range": frame.color_range, "dst_color_range": 2 - frame.color_range // 2}
    return frame.to_ndarray(format="rgb24", **ranges)


def source_with(folder, codec, options, **settings):
    """LeRobot 3.0, whose episodes begin between keyframes. Returns it, and its frames."""
    source = sources.toy_lerobot(folder, "v3.0", LENGTHS)
    frames = []
    for file in sorted(source.rglob("*.mp4")):
        with av.open(str(file)) as old:
            count = old.streams.video[0].frames
        # Run as root, SVT-AV1 gives its caller real-time priority.
        with keeping_priority(), av.open(str(file), "w") as new:
            settings = {"width": 96, "height": 64, "pix_fmt": "yuv420p"} | settings
            stream = new.add_stream(codec, 30, options=options, **settings)
            for pixels in scene(count, 64, 96):
                new.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            new.mux(stream.encode())
        with av.open(str(file)) as new:
            frames += map(shown, new.decode())
    return source, np.stack(frames)


def frames_in(episodes):
    return np.concatenate([episode[CAMERA] for episode in episodes])


@pytest.mark.parametrize(
    ("codec", "options", "settings"),
    [
        ("libx264", PLAIN, {}),
        ("libx264", {"g": "2"}, {}),  # The header allows B-frames, but there is no room for one.
        ("libx264", {"g": "2", "slices": "3"}, {}),
        ("libx264", PLAIN, {"color_range": 1, "colorspace": 1}),
        ("libx264", PLAIN, {"color_range": 2, "colorspace": 1}),
        ("libx264", PLAIN, {"pix_fmt": "yuv444p"}),
        ("libx265", {"x265-params": "keyint=12:bframes=0:log-level=none"}, {}),
        ("mpeg4", PLAIN, {}),
        ("mpeg4", PLAIN, {"color_range": 2, "colorspace": 1, "color_primaries": 1, "color_trc": 1}),
        ("libvpx-vp9", {"g": "12"}, {}),
        ("libsvtav1", {"g": "2"}, {}),
        ("libsvtav1", {"g": "16"}, {"pix_fmt": "yuv420p10le"}),
    ],
)
def test_packets_are_kept_and_give_the_sources_pixels(tmp_path, caplog, codec, options, settings):
    source, frames = source_with(tmp_path / "toy", codec, options, **settings)
    with mock.patch.object(VideoFile, "frames", side_effect=AssertionError("decoded")):
        store = trajstore.import_dataset(source, tmp_path / "store")
        assert_same(frames_in(trajstore.stream(source)), frames)
    assert_same(frames_in(store), frames)
    assert "once more" not in caplog.text
    store.to_lerobot(tmp_path / "export")
    assert any((tmp_path / "export").rglob("*.mp4"))
    assert_same(frames_in(trajstore.stream(tmp_path / "export")), frames)


@pytest.mark.parametrize(
    ("color_range", "colorspace", "expected"),
    [(1, 6, (165, 79, 21)), (1, 1, (173, 84, 18)), (2, 6, (159, 83, 33)), (2, 1, (166, 87, 29))],
    ids=["limited BT.601", "limited BT.709", "full BT.601", "full BT.709"],
)
def test_colours_follow_the_videos_matrix_and_range(tmp_path, color_range, colorspace, expected):
    """`expected` is what the standards' formulas give for Y = 100, U = 90 and V = 170."""
    source = sources.toy_lerobot(tmp_path / "toy", "v3.0", [1])
    planes = np.repeat(np.uint8([100, 90, 170]), [64 * 64, 32 * 32, 32 * 32]).reshape(96, 64)
    frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
    frame.color_range, frame.colorspace = color_range, colorspace
    with av.open(str(next(source.rglob("*.mp4"))), "w") as container:
        colours = {"color_range": color_range, "colorspace": colorspace}
        stream = container.add_stream("libx264", 30, {"qp": "0"}, width=64, height=64, **colours)
        container.mux(stream.encode(frame) + stream.encode())
    for name, encodings in {"packets": None, "decoded": {CAMERA: trajstore.Png()}}.items():
        store = trajstore.import_dataset(source, tmp_path / name, encodings=encodings)
        for view in (store, store.resized({CAMERA: (32, 32)})):
            assert np.abs(frames_in(view) - np.array(expected)).max() <= 3


@pytest.mark.parametrize(
    ("codec", "options", "cause"),
    [
        ("libx264", {"g": "12", "bf": "2"}, "reordered"),
        ("libx264", {"g": "250", "bf": "0", "sc_threshold": "0"}, "apart"),
        ("libx264", PLAIN | {"intra-refresh": "1"}, "each keyframe alone"),
        ("mpeg2video", PLAIN, "mpeg2video"),
    ],
)
def test_other_videos_keep_their_pixels_with_a_notice(tmp_path, caplog, codec, options, cause):
    source, frames = source_with(tmp_path / "toy", codec, options)
    store = trajstore.import_dataset(source, tmp_path / "store")
    assert_same(frames_in(store), frames)
    assert caplog.text.count("once more") == 1
    assert cause in caplog.text
    assert_same(frames_in(trajstore.stream(source)), frames)


def test_reordered_frames_are_found_although_their_times_hide_it(tmp_path):
    source, _ = source_with(tmp_path / "toy", "libx264", {"g": "12", "bf": "2", "b_strategy": "0"})
    [file] = source.rglob("*.mp4")
    file.write_bytes(file.read_bytes().replace(b"ctts", b"free"))  # The offsets of the times.
    with closing(VideoFile(Location.of(file))) as video:
        assert "reordered" in video.why_not_copyable


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_a_rotation_flag_turns_the_frames(tmp_path, caplog, degrees):
    source, frames = source_with(tmp_path / "toy", "libx264", PLAIN)
    sources.set_rotation(next(source.rglob("*.mp4")), degrees)
    upright = np.rot90(frames, degrees // 90, (1, 2))
    store = trajstore.import_dataset(source, tmp_path / "store")
    assert f"rotation flag turns them by {degrees} degrees" in caplog.text
    assert_same(frames_in(store), upright)
    assert_same(frames_in(trajstore.stream(source)), upright)
    small = trajstore.import_dataset(source, tmp_path / "small", encodings={CAMERA: Video(crf=12)})
    assert psnr(frames_in(small), upright) > 35
    for name, view in {"from-png": store, "from-video": small}.items():
        view.to_lerobot(tmp_path / name)
        assert_same(frames_in(trajstore.stream(tmp_path / name)), frames_in(view))


def test_a_forked_child_can_collect_what_an_import_left(tmp_path):
    source, _ = source_with(tmp_path / "toy", "libx264", {"g": "12", "bf": "2"})
    child = multiprocessing.get_context("fork").Process(target=gc.collect)
    gc.collect()
    gc.disable()
    try:
        frames_in(trajstore.stream(source))
        child.start()
    finally:
        gc.enable()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("streaming", [False, True])
def test_lerobots_own_h264_keeps_its_packets_both_ways(tmp_path, caplog, streaming):
    dataset_class = pytest.importorskip("lerobot.datasets.lerobot_dataset").LeRobotDataset
    from lerobot.configs import RGBEncoderConfig

    key, source = CAMERA.replace("/", "."), tmp_path / "recording"
    feature = {"dtype": "video", "shape": (64, 96, 3), "names": ["height", "width", "channels"]}
    options = {"rgb_encoder": RGBEncoderConfig(vcodec="h264"), "streaming_encoding": streaming}
    recording = dataset_class.create("local/toy", 30, {key: feature}, source, **options)
    for length in (7, 2, 12):
        for pixels in scene(length, 64, 96):
            recording.add_frame({key: pixels, "task": "look"})
        recording.save_episode()
    recording.finalize()

    store = trajstore.import_dataset(source, tmp_path / "store")
    assert sizes(store._selection)[CAMERA].encodings == ["h264"]
    store.to_lerobot(tmp_path / "export")
    assert packets_in(tmp_path / "export") == packets_in(source)
    for root, backend in product((source, tmp_path / "export"), ("pyav", "torchcodec")):
        dataset = dataset_class("local/toy", root, video_backend=backend, return_uint8=True)
        found = np.stack([dataset[step][key].permute(1, 2, 0) for step in range(len(dataset))])
        assert_same(found, frames_in(store))


def packets_in(folder):
    [file] = folder.rglob("*.mp4")
    with av.open(str(file)) as container:
        return [bytes(packet) for packet in container.demux() if packet.size]


def test_raw_frames_that_follow_an_import_lose_nothing(tmp_path):
    source, frames = source_with(tmp_path / "toy", "libx264", PLAIN)
    trajstore.import_dataset(source, tmp_path / "store", columns=[CAMERA])
    store = trajstore.open(tmp_path / "store", "a")
    assert_same(store[store.append({CAMERA: 255 - frames})][CAMERA], 255 - frames)


@pytest.mark.parametrize(
    ("flags", "name"),
    [([], "mpeg4"), (["--jpeg", CAMERA], "jpeg"), (["--video", CAMERA, "--crf", "12"], "h264")],
)
def test_the_command_line_chooses_the_encoding(tmp_path, flags, name):
    source, frames = source_with(tmp_path / "toy", "mpeg4", PLAIN)
    assert main(["import", str(source), str(tmp_path / "store"), *flags]) == 0
    store = trajstore.open(tmp_path / "store")
    assert sizes(store._selection)[CAMERA].encodings == [name]
    assert psnr(frames_in(store), frames) > 35


def test_a_real_recording_is_no_larger_and_has_the_same_pixels(samples, tmp_path):
    source = samples / "lerobot/v21_unitree_g1"
    store = trajstore.import_dataset(source, tmp_path / "store", missing="skip")
    name, videos = "observation/images/cam_high", sorted(source.rglob("*.mp4"))
    size = sum(video.stat().st_size for video in videos)
    assert sizes(store._selection)[name].stored_bytes < 1.01 * size
    with av.open(str(videos[1])) as video:
        last = list(video.decode())[-1].to_ndarray(format="rgb24")
    assert_same(store[1].read(342, 343, name)["observation"]["images"]["cam_high"][0], last)
