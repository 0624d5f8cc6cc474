"""Pictures and videos that lie beside a table or a file of arrays."""

import h5py
import numpy as np
import pandas as pd
import PIL.Image
import pytest

import trajstore
from tests.convert.importing.sources import frame_numbers, numbered_frame, write_video

EPISODES = [[0, 1, 2], [3, 4, 5, 6]]


def write_pictures(folder, numbers=range(7)):
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        PIL.Image.fromarray(numbered_frame(number)).save(folder / f"{number}.png")


def write_log(file, path=None, order=range(7)):
    file.parent.mkdir(parents=True, exist_ok=True)
    log = pd.DataFrame({"episode": [int(n > 2) for n in order], "action": list(order)})
    if path:
        log["front"] = [path.format(number) for number in order]
    log.to_csv(file, index=False)


def write_steps(file, numbers):
    file.parent.mkdir(parents=True, exist_ok=True)
    arrays = {"action": np.array(numbers) + 1, "dones": np.array(numbers) == numbers[-1]}
    if file.suffix == ".csv":
        pd.DataFrame(arrays).to_csv(file, index=False)
    elif file.suffix == ".npz":
        np.savez(file, **arrays)
    else:
        with h5py.File(file, "w") as root:
            root.update(arrays | {"observations/joints": np.array(numbers, float)})


def film(file, numbers):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_video(file, numbers)


def shown(store, camera="front"):
    return [list(frame_numbers(episode[camera])) for episode in store]


@pytest.mark.parametrize(
    ("table", "path"),
    [
        ("log.csv", "IMG/{}.png"),
        ("log.csv", " .\\IMG\\{}.png"),
        ("log.csv", "{}.png"),
        ("log.csv", "C:\\Users\\me\\Desktop\\IMG\\{}.png"),
        ("log.csv", "/home/me/run 3/IMG/{}.png"),
        ("log.csv", "data/drive/IMG/{}.png"),
        ("logs/log.csv", "IMG/{}.png"),
        ("logs/log.csv", "../IMG/{}.png"),
    ],
)
def test_pictures_that_a_column_names(tmp_path, imported, table, path):
    write_pictures(tmp_path / "drive/IMG")
    write_log(tmp_path / "drive" / table, path, order=[0, 3, 1, 4, 2, 5, 6])
    assert shown(imported(tmp_path / "drive")) == EPISODES


@pytest.mark.parametrize("path", ["../private/{}.png", "HERE/private/{}.png", "link/{}.png"])
def test_no_picture_outside_the_folder_is_read(tmp_path, imported, path):
    write_pictures(tmp_path / "private")
    write_pictures(tmp_path / "drive/other")
    (tmp_path / "drive/link").symlink_to(tmp_path / "private")
    write_log(tmp_path / "drive/log.csv", path.replace("HERE", str(tmp_path)))
    with pytest.raises(trajstore.MissingFileError, match=r"0\.png', which is not in"):
        imported(tmp_path / "drive")


def test_a_missing_picture_is_named_and_can_be_left_out(tmp_path, imported):
    write_pictures(tmp_path / "IMG", range(1, 7))
    write_log(tmp_path / "log.csv", "IMG/{}.png")
    with pytest.raises(trajstore.MissingFileError, match=r"IMG/0\.png"):
        imported(tmp_path)
    assert shown(imported(tmp_path, missing="skip")) == EPISODES[1:]
    for options in ({"exclude": "front"}, {"columns": "action"}):
        assert [x["action"].tolist() for x in imported(tmp_path, **options)] == EPISODES


@pytest.mark.parametrize("suffix", ["csv", "npz", "h5"])
@pytest.mark.parametrize(
    ("steps", "video"),
    [
        ("ep_{}/steps", "ep_{}/front"),
        ("ep_{}/steps", "ep_{}/videos/front"),
        ("ep_{}/steps", "videos/ep_{}_front"),
        ("ep_{}", "ep_{}_front"),
        ("data/ep_{}", "videos/front/ep_{}"),
        ("steps_{}", "front_{}"),
    ],
)
def test_a_video_for_each_episode(tmp_path, imported, suffix, steps, video):
    for number, rows in zip((1, 10), EPISODES, strict=True):
        write_steps(tmp_path / f"{steps.format(number)}.{suffix}", rows)
        film(tmp_path / f"{video.format(number)}.mp4", rows)
    assert shown(imported(tmp_path)) == EPISODES


@pytest.mark.parametrize(
    "videos", [{"front": range(7)}, {"front/episode_0": range(3), "front/episode_1": range(3, 7)}]
)
def test_videos_of_a_table_with_several_episodes(tmp_path, imported, videos):
    write_log(tmp_path / "log.csv")
    for name, numbers in videos.items():
        film(tmp_path / f"{name}.mp4", numbers)
    assert shown(imported(tmp_path / "log.csv", workers=2)) == EPISODES


def test_videos_of_episodes_that_only_a_flag_ends(tmp_path, imported):
    (tmp_path / "log.csv").write_text("action,done\n" + "1,0\n1,0\n1,1\n1,0\n1,0\n1,0\n1,1\n")
    for number, rows in enumerate(EPISODES):
        film(tmp_path / f"videos/episode_{number}.mp4", rows)
    assert shown(imported(tmp_path), "video") == EPISODES
    for number, rows in enumerate(reversed(EPISODES)):
        film(tmp_path / f"videos/episode_{number}.mp4", rows)
    with pytest.raises(trajstore.CorruptionError, match="one frame for each of 3 rows"):
        imported(tmp_path)


@pytest.mark.parametrize("lost", ["IMG/7.png", "ep_7.mp4"])
def test_a_late_gap_is_found_before_anything_is_written(tmp_path, imported, lost):
    write_pictures(tmp_path / "IMG", range(8))
    for number in range(8):
        (tmp_path / f"ep_{number}.csv").write_text("action,front\n" + f"1,IMG/{number}.png\n" * 2)
        film(tmp_path / f"ep_{number}.mp4", [number] * 2)
    (tmp_path / lost).unlink()
    with pytest.raises(trajstore.MissingFileError, match="episode 7"):
        trajstore.plan_import(tmp_path)
    assert len(imported(tmp_path, max_episodes=7)) == 7


def test_a_video_is_not_paired_with_rows_that_are_episodes(tmp_path):
    np.savez(tmp_path / "a.npz", actions=np.ones((2, 9)), obs=np.ones((2, 10, 3)))
    film(tmp_path / "front.mp4", range(2))
    assert "front.mp4" in trajstore.plan_import(tmp_path, episode_by="axis0").left_out


def test_the_plan_names_the_cameras_that_are_left_out(tmp_path):
    for number, rows in enumerate(EPISODES):
        write_steps(tmp_path / f"ep_{number}.csv", rows)
    write_pictures(tmp_path / "depth")
    film(tmp_path / "teaser.mp4", range(9))
    assert {"depth", "teaser.mp4"} <= trajstore.plan_import(tmp_path).left_out.keys()


@pytest.mark.parametrize(
    ("frames", "cause"),
    [(0, "no video 'front'"), (2, "2 frames for 3 rows"), (4, "4 frames for 3")],
)
def test_a_video_that_does_not_fit_is_refused(tmp_path, imported, frames, cause):
    for number, rows in enumerate(EPISODES):
        write_steps(tmp_path / f"ep_{number}/steps.csv", rows)
    film(tmp_path / "ep_1/front.mp4", EPISODES[1])
    if frames:
        film(tmp_path / "ep_0/front.mp4", range(frames))
    with pytest.raises(trajstore.Error, match=f"{cause}.*exclude="):
        imported(tmp_path)
    assert shown(imported(tmp_path, missing="skip")) == EPISODES[1:]
    assert imported(tmp_path, exclude="front").episodes().length.tolist() == [3, 4]


@pytest.mark.parametrize(
    ("video", "columns"),
    [("other work/eval_1.mp4", []), ("videos/front.mp4", ["front"]), ("run1/front.mp4", ["front"])],
)
def test_a_file_named_alone_takes_no_video_of_other_work(tmp_path, path, video, columns):
    write_steps(tmp_path / "data/run1.npz", EPISODES[1])
    film(tmp_path / "data" / video, EPISODES[1])
    store = trajstore.import_dataset(tmp_path / "data/run1.npz", path)
    assert [name for name, column in store.schema.items() if column.kind == "image"] == columns
