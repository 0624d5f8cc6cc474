import json

import av
import imagecodecs
import numpy as np
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.convert.importing import sources
from tests.episodes import assert_same

CAMERA = "observation/images/top"


@pytest.mark.parametrize(
    ("version", "codec"),
    [("v2.0", "mpeg4"), ("v2.1", "libx264"), ("v3.0", "libx264"), ("v3.0", "mpeg4")],
)
def test_each_episode_has_its_own_frames(tmp_path, imported, caplog, version, codec):
    lengths = [31, 1, 47, 2, 29, 61, 13, 7]
    source = sources.toy_lerobot(tmp_path / "toy", version, lengths, codec)
    store = imported(source)
    if codec == "mpeg4":  # x264 chooses for itself whether to reorder frames.
        assert "encoded once more" in caplog.text
    assert store.episodes().length.tolist() == lengths
    for episode in [*store, *trajstore.stream(source, shuffle=True)]:
        e, steps = episode.attrs["episode_index"], np.arange(episode.length)
        assert sources.frame_numbers(episode[CAMERA]) == (100 * e + steps).tolist()
        assert_same(episode["action"], 100 * e + steps)
        assert_same(episode["done"], steps == steps[-1])
        assert episode["observation"]["state"].tolist() == [[e + 0.5, t] for t in steps]
        assert (episode["task"][0], episode["reward"][0], episode.final) == (
            f"tâche {e % 2}",
            1,
            {},
        )
    assert [x.attrs["episode_index"] for x in trajstore.stream(source, split="val")] == [7]


@pytest.mark.parametrize("encoding", [None, trajstore.Png()])
def test_videos_can_be_kept_without_further_loss(tmp_path, imported, caplog, encoding):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [9])
    with av.open(str(next(source.rglob("*.mp4")))) as video:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode()])
    assert_same(imported(source, encodings={CAMERA: encoding})[0][CAMERA], frames)
    assert "once more" not in caplog.text


def test_a_missing_or_cut_video_is_named_with_the_ways_on(tmp_path, imported):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [4, 5, 6])
    video = next(source.rglob("episode_000001.mp4"))
    video.write_bytes(video.read_bytes()[:-300])
    with pytest.raises(trajstore.CorruptionError, match="000001.mp4.*columns=.*'skip'"):
        imported(source)
    sources.write_video(video, range(3))
    with pytest.raises(trajstore.CorruptionError, match="3 frames for 5 steps"):
        imported(source)
    video.unlink()
    with pytest.raises(FileNotFoundError, match=f"000001.mp4.*'skip'.*{CAMERA}.*columns="):
        imported(source)
    assert imported(source, missing="skip").episodes().length.tolist() == [4, 6]
    assert list(imported(source, columns=["observation.state"]).schema) == ["observation/state"]


def test_a_video_with_more_frames_than_steps_is_matched_by_time(tmp_path):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [4])
    sources.write_video(next(source.rglob("*.mp4")), range(6))
    file = next(source.rglob("episode_000000.parquet"))
    rows = pq.read_table(file).to_pylist()
    sources.write_table(
        file, [x | {"timestamp": t / 30} for x, t in zip(rows, [0, 1, 3, 5], strict=True)]
    )
    assert sources.frame_numbers(next(iter(trajstore.stream(source)))[CAMERA]) == [0, 1, 3, 5]


def test_images_in_the_table_pass_through_and_clashing_names_keep_their_dots(tmp_path, imported):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [2])
    file, png = (
        next(source.rglob("*.parquet")),
        bytes(imagecodecs.png_encode(np.eye(4, dtype="u1"))),
    )
    more = {"observation.image": {"bytes": png, "path": "x.png"}, "action.raw": [[1, 2], [3, 4]]}
    sources.write_table(file, [row | more for row in pq.read_table(file).to_pylist()])
    episode = imported(source).encoded()[0]
    assert (episode["observation/image"], episode["action.raw"].shape) == ([png, png], (2, 2, 2))


def test_text_files_as_windows_saves_them_read_the_same(tmp_path):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [2, 3])
    for file in (source / "meta").iterdir():
        file.write_text(file.read_text("utf-8") + "\n", "utf-8-sig", newline="\r\n")
    assert [x["task"][0] for x in trajstore.stream(source)] == ["tâche 0", "tâche 1"]


def test_a_template_stays_text(tmp_path):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [2])
    file = source / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"data_path": "{video_key.title}"}))
    with pytest.raises(FileNotFoundError, match=r"/\{video_key.title\} is missing"):
        trajstore.stream(source)


def test_a_dataset_on_a_web_server_reads_the_same(tmp_path, web):
    sources.toy_lerobot(tmp_path / "toy", "v3.0", [3, 4])
    episodes = trajstore.stream(f"{web.url}/toy")
    assert [sources.frame_numbers(x[CAMERA])[-1] for x in episodes] == [2, 103]


def test_real_recordings_match_their_tables(samples, imported):
    partial = imported(samples / "lerobot/v21_unitree_g1", missing="skip")
    assert partial.episodes().length.tolist() == [393, 343]
    assert partial[1].read(342, 343)["observation"]["images"]["cam_high"].shape == (1, 480, 640, 3)
    table = pq.read_table(samples / "lerobot/v30_rebot/data/chunk-000/file-000.parquet")
    [episode] = imported(samples / "lerobot/v30_rebot")
    assert episode["observation/state"].tolist() == table["observation.state"].to_pylist()


def test_depth_videos_keep_their_twelve_bits(tmp_path, imported):
    source = sources.toy_lerobot(tmp_path / "toy", "v2.1", [3])
    file = source / "meta/info.json"
    file.write_text(
        file.read_text().replace('"video",', '"video", "info": {"is_depth_map": true},')
    )
    depth = np.random.default_rng(0).integers(4096, size=(3, 32, 32), dtype=np.uint16)
    with av.open(str(next(source.rglob("*.mp4"))), "w", format="matroska") as video:
        stream = video.add_stream("ffv1", 30, width=32, height=32, pix_fmt="gray12le")
        for frame in depth:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray12le")))
        video.mux(stream.encode())
    assert_same(imported(source)[0][CAMERA], depth[..., None])
