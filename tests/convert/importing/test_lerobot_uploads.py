"""LeRobot datasets whose metadata and data disagree."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.convert.importing import sources
from tests.convert.importing.sources import edit_json, edit_rows
from trajstore._convert.lerobot import catalogue

CAMERA, KEY = "observation/images/top", "observation.images.top"
FROM, TO, FILE = (f"videos/{KEY}/{x}" for x in ("from_timestamp", "to_timestamp", "file_index"))
LENGTHS = [5, 3, 4, 6, 2]
EVERY = list(range(5))
EPISODES = {"v2.1": "meta/episodes.jsonl", "v3.0": "meta/episodes/*/*.parquet"}


def taken(source, lengths=LENGTHS, **options):
    """The episodes' numbers, once each is seen to have its own steps, frames and task."""
    found = []
    for episode in trajstore.stream(source, **options):
        found.append(e := int(episode["action"][0]) // 100)
        assert episode["action"].tolist() == [100 * e + t for t in range(lengths[e])]
        if "exclude" not in options:
            assert sources.frame_numbers(episode[CAMERA]) == episode["action"].tolist()
        assert "tasks" not in episode.attrs
    return found


@pytest.fixture
def v2(tmp_path):
    return sources.toy_lerobot(tmp_path / "v2.1", "v2.1", LENGTHS)


@pytest.fixture
def v3(tmp_path):
    """Episodes 0 to 2 share the first files, and 3 and 4 the second."""
    return sources.toy_lerobot(tmp_path / "v3.0", "v3.0", LENGTHS, per_file=3)


@pytest.fixture(params=["v2", "v3"])
def toy(request):
    return request.getfixturevalue(request.param)


def edit_list(source, change):
    edit_rows(source, EPISODES[source.name], change)


def without(number):
    return lambda row: None if row["episode_index"] == number else row


def delete_steps(source, number):
    if source.name == "v3.0":
        edit_rows(source, "data/*/*.parquet", without(number))
    for file in list(source.rglob(f"episode_{number:06}.*")):
        file.unlink()


def planned(source):
    """All that the plan says is decided or left out."""
    plan = trajstore.plan_import(source)
    return "\n".join([*plan.decisions, *(f"{x}: {why}" for x, why in plan.left_out.items())])


def test_next_done_is_no_terminal_state_unless_renamed(toy):
    assert taken(toy) == EVERY
    episode = next(iter(trajstore.stream(toy)))
    assert (episode["done"].tolist(), "terminated" in episode) == ([0, 0, 0, 0, 1], False)
    episode = next(iter(trajstore.stream(toy, rename={"next.done": "terminated"})))
    assert episode["terminated"].tolist() == [0, 0, 0, 0, 1]


def frames_of(*episodes):
    return [100 * e + t for e in episodes for t in range(LENGTHS[e])]


SLIPS = {
    "two more after the first episode": [*frames_of(0), 9, 9, *frames_of(1, 2)],
    "one more at the start": [9, *frames_of(0, 1, 2)],
    "one more at the end": [*frames_of(0, 1, 2), 9],
    "one lost": [*frames_of(0)[1:], *frames_of(1, 2)],
}


@pytest.mark.parametrize("frames", SLIPS.values(), ids=SLIPS)
def test_a_video_that_does_not_add_up_gives_none_of_its_episodes(v3, web, imported, frames):
    sources.write_video(next(v3.rglob("file-000.mp4")), frames)
    for source in (v3, f"{web.url}/v3.0"):
        with pytest.raises(
            trajstore.CorruptionError, match=f"{len(frames)} frames.*come to 12.*exclude=.*'skip'"
        ):
            taken(source)
        assert taken(source, missing="skip") == [3, 4]
    assert [x.attrs["episode_index"] for x in imported(v3, missing="skip")] == [3, 4]
    assert taken(v3, exclude=CAMERA) == EVERY


def test_times_that_show_the_surplus_frames_settle_it(v3):
    sources.write_video(next(v3.rglob("file-000.mp4")), SLIPS["one more at the end"])
    with pytest.raises(trajstore.CorruptionError, match="last episode ends at 0.433 s"):
        taken(v3)
    edit_list(v3, lambda row: row | {TO: 0.433} if row["episode_index"] == 2 else row)
    assert taken(v3) == EVERY
    sources.write_video(next(v3.rglob("file-000.mp4")), SLIPS["two more after the first episode"])
    times = {1: {FROM: 7 / 30, TO: 10 / 30}, 2: {FROM: 10 / 30, TO: 14 / 30}}
    edit_list(v3, lambda row: row | times.get(row["episode_index"], {}))
    assert taken(v3) == EVERY


def test_a_frame_too_many_and_one_too_few_do_not_cancel(v3):
    frames = [*frames_of(0), 9, *frames_of(1), *frames_of(2)[:-1]]
    sources.write_video(next(v3.rglob("file-000.mp4")), frames)
    times = {0: {TO: 6 / 30}, 1: {FROM: 6 / 30, TO: 9 / 30}, 2: {FROM: 9 / 30}}
    edit_list(v3, lambda row: row | times.get(row["episode_index"], {}))
    assert taken(v3, missing="skip") == [0, 1, 3, 4]


@pytest.mark.parametrize("rate", [25, 60])
def test_a_video_with_a_frame_for_each_step_may_have_another_rate(v3, rate):
    sources.write_video(next(v3.rglob("file-000.mp4")), frames_of(0, 1, 2), rate=rate)
    assert taken(v3) == EVERY


def test_a_gap_in_the_times_of_the_frames_shows_which_episode_lost_one(v3):
    frames = frames_of(0, 1, 2)
    stamps = [at for at in range(12) if at != 6]
    sources.write_video(next(v3.rglob("file-000.mp4")), [frames[x] for x in stamps], stamps=stamps)
    assert taken(v3, missing="skip") == [0, 2, 3, 4]


def test_the_last_frame_is_taken_where_to_timestamp_is_its_time(v3):
    edit_list(v3, lambda row: row | {TO: row[TO] - 1 / 30})
    assert taken(v3) == EVERY
    assert planned(v3).count("to_timestamp") == 1
    next(v3.rglob("file-001.mp4")).unlink()
    assert taken(v3, missing="skip") == [0, 1, 2]


def test_a_lost_frame_is_not_taken_from_the_next_episode(v3):
    frames = [100 * e + t for e, length in enumerate([5, 2, 4]) for t in range(length)]
    sources.write_video(next(v3.rglob("file-000.mp4")), frames)
    times = {1: {TO: 7 / 30}, 2: {FROM: 7 / 30, TO: 11 / 30}}
    edit_list(v3, lambda row: row | times.get(row["episode_index"], {}))
    with pytest.raises(trajstore.CorruptionError, match="2 frames for 3 steps.*exclude=.*'skip'"):
        taken(v3)
    assert taken(v3, missing="skip") == [0, 2, 3, 4]
    assert taken(v3, exclude=CAMERA) == EVERY


@pytest.mark.parametrize("stale", [{"data/file_index": 0}, {"data/chunk_index": 7}])
def test_steps_are_found_in_the_file_that_has_them(v3, web, monkeypatch, stale):
    edit_list(v3, lambda row: row | stale if row["episode_index"] == 3 else row)
    assert taken(v3) == EVERY
    assert "wrong file for episode 3" in planned(v3)
    monkeypatch.setattr(catalogue, "MAX_REMOTE_FILES", 1)
    assert taken(f"{web.url}/v3.0") == EVERY


STALE_VIDEOS = {
    "all in the last file": lambda row: row | {FILE: 1},
    "in a file that is not there": lambda row: row | {FILE: row[FILE] + 2},
    "times that go on across files": lambda row: (
        row | {x: row[x] + row[FILE] * 12 / 30 for x in (FROM, TO)}
    ),
    "no times": lambda row: {key: x for key, x in row.items() if key not in (FROM, TO)},
}


@pytest.mark.parametrize("change", STALE_VIDEOS.values(), ids=STALE_VIDEOS)
def test_videos_that_hold_just_the_episodes_settle_where_each_is(v3, change):
    edit_list(v3, change)
    assert taken(v3) == EVERY
    assert f"wrong file or times of '{KEY}'" in planned(v3)


def test_episodes_that_claim_the_same_frames_are_refused(v3):
    edit_list(v3, lambda row: row | {FILE: 0} if row["episode_index"] == 3 else row)
    sources.write_video(next(v3.rglob("file-001.mp4")), [*range(300, 306), 400, 401, 0])
    with pytest.raises(trajstore.CorruptionError, match="file_index.*episode 3 has too.*'skip'"):
        taken(v3)
    assert taken(v3, missing="skip") == [2]
    assert taken(v3, exclude=CAMERA) == EVERY


def test_videos_in_another_order_are_read_as_declared(v3):
    order = [*range(100, 103), *range(5), *range(200, 204)]
    sources.write_video(next(v3.rglob("file-000.mp4")), order)
    times = {0: {FROM: 3 / 30, TO: 8 / 30}, 1: {FROM: 0.0, TO: 3 / 30}}
    edit_list(v3, lambda row: row | times.get(row["episode_index"], {}))
    assert taken(v3) == EVERY


def test_files_are_found_under_another_size_of_chunks(v2):
    edit_json(v2 / "meta/info.json", chunks_size=1000)
    assert taken(v2) == EVERY
    assert "wrong file for episodes 2, 3, 4" in planned(v2)


def test_files_of_an_earlier_upload_are_passed_over(v3):
    shutil.copy(v3 / "data/chunk-000/file-001.parquet", v3 / "data/chunk-000/file-002.parquet")
    edit_rows(v3, "data/*/file-002.parquet", lambda row: row | {"action": 0})
    assert taken(v3) == EVERY
    edit_list(v3, lambda row: row | {"data/file_index": 0})
    with pytest.raises(trajstore.CorruptionError, match="3 is in .*001.parquet and in .*002.parq"):
        taken(v3)
    assert taken(v3, missing="skip") == [0, 1, 2]


def test_gaps_in_the_numbers_are_kept_and_lose_nothing_of_a_split(toy):
    delete_steps(toy, 1)
    edit_list(toy, without(1))
    edit_json(toy / "meta/info.json", splits={"train": "0:4"})
    assert taken(toy) == taken(toy, split="train") == [0, 2, 3, 4]
    assert [x.attrs["episode_index"] for x in trajstore.stream(toy)] == [0, 2, 3, 4]
    assert "gaps, before episode 2" in planned(toy)
    assert f"'total_frames' in {toy}/meta/info.json is 20, but there are 17" in planned(toy)


def test_a_list_that_was_numbered_anew_is_paired_in_order(toy):
    delete_steps(toy, 1)
    edit_list(toy, without(1))
    edit_list(toy, lambda row: row | {"episode_index": max(row["episode_index"] - 1, 0)})
    assert taken(toy) == [0, 2, 3, 4]
    assert "paired in order" in planned(toy)


def test_the_total_tells_a_deleted_episode_from_a_lost_one(toy):
    delete_steps(toy, 1)
    with pytest.raises(trajstore.Error, match="(000001.parquet|'episode_index' 1).*'skip'"):
        taken(toy)
    assert taken(toy, missing="skip") == [0, 2, 3, 4]
    edit_json(toy / "meta/info.json", total_episodes=4)
    assert taken(toy) == [0, 2, 3, 4]
    assert "episode 1: still listed" in planned(toy)


def test_the_total_tells_whether_an_unlisted_episode_belongs(toy):
    edit_list(toy, without(4))
    edit_json(toy / "meta/info.json", total_episodes=4)
    assert taken(toy) == [0, 1, 2, 3]
    assert "episode 4: in " in planned(toy)
    assert "set that to 5" in planned(toy)
    edit_json(toy / "meta/info.json", total_episodes=5)
    assert taken(toy) == EVERY
    assert "lacks episode 4" in planned(toy)


def test_without_a_list_the_data_gives_the_episodes(toy):
    for file in toy.glob(EPISODES[toy.name]):
        file.unlink()
    assert taken(toy) == EVERY


def test_a_wrong_length_gives_way_only_to_steps_without_a_gap(toy):
    edit_list(toy, lambda row: row | {"length": row["length"] + 1})
    assert taken(toy) == EVERY
    assert planned(toy).count("'length' in") == 1
    edit_list(toy, lambda row: row | {"length": row["length"] - 1})
    edit_rows(toy, "data/*/*.parquet", lambda row: None if row["action"] == 202 else row)
    with pytest.raises(trajstore.CorruptionError, match="'length' in .* is 4, .* has 3 .*'skip'"):
        taken(toy)
    assert taken(toy, missing="skip") == [0, 1, 3, 4]


def test_an_episode_that_is_listed_twice_must_be_listed_alike(v2):
    file = v2 / "meta/episodes.jsonl"
    lines = file.read_text("utf-8").splitlines(keepends=True)
    file.write_text("".join([*lines, lines[1]]), "utf-8")
    assert taken(v2) == EVERY
    file.write_text("".join([*lines, lines[1].replace("3", "9")]), "utf-8")
    with pytest.raises(trajstore.CorruptionError, match="line 2 of .* and by line 6 of"):
        taken(v2)


def test_a_task_that_is_not_listed_comes_from_its_episode(v2):
    edit_rows(v2, "meta/tasks.jsonl", lambda row: None if row["task_index"] else row)
    assert [x["task"][0] for x in trajstore.stream(v2)][:2] == ["tâche 0", "tâche 1"]
    edit_list(v2, lambda row: {key: x for key, x in row.items() if key != "tasks"})
    with pytest.raises(trajstore.CorruptionError, match="jsonl has no 'task_index' 1.*='task'"):
        taken(v2)
    assert taken(v2, exclude="task") == EVERY
    (v2 / "meta/tasks.jsonl").write_text("")
    assert taken(v2) == EVERY
    assert "tasks.jsonl is missing or empty" in planned(v2)


def toy_v1(folder, suffix):
    """Its two shards part in the middle of episode 2."""
    rows = []
    for e, length in enumerate(LENGTHS):
        path = f"videos/{KEY}_episode_{e:06}.mp4"
        sources.write_video(folder / path, range(100 * e, 100 * e + length))
        for t in range(length):
            row = {KEY: {"path": path, "timestamp": t / 30}, "action": 100 * e + t}
            rows.append(row | {"episode_index": e, "frame_index": t, "next.done": t == length - 1})
    (folder / "meta_data").mkdir()
    (folder / "meta_data/info.json").write_text('{"fps": 30, "video": true}')
    names = [f"0000{n}-of-00002.{suffix}" for n in range(2)]
    for name, part in zip(names, (rows[:10], rows[10:]), strict=True):
        if suffix == "parquet":
            sources.write_table(folder / f"data/train-{name}", part)
            continue
        (folder / "train").mkdir(exist_ok=True)
        state = {"_data_files": [{"filename": f"data-{name}"} for name in names]}
        (folder / "train/state.json").write_text(json.dumps(state))
        table = pa.Table.from_pylist(part)
        with pa.ipc.new_stream(folder / f"train/data-{name}", table.schema) as stream:
            stream.write(table)
    return folder


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_version_1_is_read_from_the_hub_and_as_it_records(tmp_path, web, imported, suffix):
    source = toy_v1(tmp_path / "toy", suffix)
    assert taken(source) == taken(f"{web.url}/toy", split="train") == EVERY
    store = imported(source, workers=2)
    assert (store.episodes().length.tolist(), store.metadata["fps"]) == (LENGTHS, 30)
    next(source.rglob("*00001-of-00002*")).unlink()
    with pytest.raises(FileNotFoundError, match="00001-of-00002|1 shards, but their names count 2"):
        taken(source)


def test_an_episode_may_go_on_in_the_next_file(v3):
    first, second = sorted(v3.glob("data/*/*.parquet"))
    rows = [row for file in (first, second) for row in pq.read_table(file).to_pylist()]
    sources.write_table(first, rows[:10])
    sources.write_table(second, rows[10:])
    assert taken(v3) == EVERY
    second.unlink()
    assert taken(v3, missing="skip") == [0, 1]
