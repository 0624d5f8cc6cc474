from unittest import mock

import av
import numpy as np
import pytest

import trajstore
from tests.columns.frames import psnr, scene
from tests.convert.importing import sources
from tests.episodes import assert_same
from trajstore._app.cli import main
from trajstore._convert.video_files import VideoFile
from trajstore._read.sizes import sizes

CAMERA = "observation/images/top"
LENGTHS = [31, 1, 17, 2, 29]
PLAIN = {"g": "12", "bf": "0"}


def source_with(folder, codec, options, **settings):
    """LeRobot 3.0, whose episodes begin between keyframes. Returns it, and its frames."""
    source = sources.toy_lerobot(folder, "v3.0", LENGTHS)
    frames = []
    for file in sorted(source.rglob("*.mp4")):
        with av.open(str(file)) as old:
            count = old.streams.video[0].frames
        with av.open(str(file), "w") as new:
            settings = {"width": 96, "height": 64, "pix_fmt": "yuv420p"} | settings
            stream = new.add_stream(codec, 30, options=options, **settings)
            for pixels in scene(count, 64, 96):
                new.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            new.mux(stream.encode())
        with av.open(str(file)) as new:
            frames += [frame.to_ndarray(format="rgb24") for frame in new.decode()]
    return source, np.stack(frames)


def frames_in(episodes):
    return np.concatenate([episode[CAMERA] for episode in episodes])


@pytest.mark.parametrize(
    ("codec", "options", "settings"),
    [
        ("libx264", PLAIN, {}),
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
