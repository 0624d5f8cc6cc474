"""Which results of a `map` are image columns, and which keep their files."""

import pickle

import numpy as np
import pytest
import torch

import trajstore
from tests.columns.test_images import pictures, saved
from tests.episodes import assert_same

FILES = [saved(frame, quality=40) for frame in pictures(9, (16, 16, 3))]


@pytest.fixture
def source(path):
    store = trajstore.open(path, "x", encodings={"eye": trajstore.Jpeg()})
    store.append({"eye": FILES[:8]}, {"eye": FILES[8]})
    return store


@pytest.mark.parametrize(
    ("pick", "steps"),
    [
        (lambda episode: episode["eye"], range(8)),
        (lambda episode: episode["eye"][2:7][::-2], [6, 4, 2]),
        (lambda episode: episode["eye"][5:6], [5]),
        (lambda episode: episode.read(3, 7)["eye"][1:], [4, 5, 6]),
        (lambda episode: episode["eye"][::3, :, ...], [0, 3, 6]),
        (lambda episode: np.flip(episode["eye"], 0)[:2], [7, 6]),
        (lambda episode: episode.final["eye"][None], [8]),
    ],
)
def test_a_view_along_time_keeps_its_files(source, tmp_path, pick, steps):
    mapped = source.map(lambda episode: {"other": pick(episode)}, tmp_path / "out")
    assert mapped.encoded()[0]["other"] == [FILES[step] for step in steps]


def test_one_frame_of_the_steps_keeps_its_file_as_a_final_value(source, tmp_path):
    def shortened(episode):
        return trajstore.Episode({"eye": episode["eye"][:4]}, {"eye": episode["eye"][4]})

    mapped = source.map(shortened, tmp_path / "out").encoded()[0]
    assert [*mapped["eye"], mapped.final["eye"]] == FILES[:5]


@pytest.mark.parametrize(
    "change",
    [
        lambda frames: frames + 0,
        lambda frames: frames.copy(),
        lambda frames: frames[[1, 2]],
        lambda frames: frames[:, ::2],
        lambda frames: np.broadcast_to(frames[3], (2, 16, 16, 3)),
        lambda frames: torch.from_numpy(frames)[::3].numpy(),
        lambda frames: frames[..., ::-1],
        lambda frames: frames.swapaxes(1, 2),
        lambda frames: frames[0],
        lambda frames: frames.view(np.int8),
        lambda frames: frames.reshape(-1)[3:-765].reshape(7, 16, 16, 3),
    ],
)
def test_any_other_array_is_a_tensor_whatever_its_pixels(source, tmp_path, change):
    mapped = source.map(lambda episode: {"eye": change(episode["eye"])}, tmp_path / "out")
    assert mapped.schema["eye"].kind == "tensor"
    assert_same(mapped[0]["eye"], change(source[0]["eye"]))


@pytest.mark.parametrize("edited", [[3], list(range(8))])
@pytest.mark.parametrize("wrap", [dict, lambda episode: episode, lambda episode: episode | {}])
def test_frames_edited_in_place_stay_images_and_lose_nothing(source, tmp_path, edited, wrap):
    def censor(episode):
        episode["eye"][edited, :3] = 201
        return wrap(episode)

    mapped = source.map(censor, tmp_path / "out")
    assert_same(mapped[0]["eye"], censor(source[0])["eye"])
    files = mapped.encoded()[0]["eye"]
    assert [step for step in range(8) if files[step] != FILES[step]] == edited


def test_an_episode_that_was_read_and_pickled_keeps_its_files(source, tmp_path):
    episode = source[0]
    assert episode["eye"].shape[1:] == episode.final["eye"].shape
    copy = trajstore.open(tmp_path / "copy", "x")
    copy.append(pickle.loads(pickle.dumps(episode)))
    assert [*copy.encoded()[0]["eye"], copy.encoded()[0].final["eye"]] == FILES


def test_files_can_be_picked_by_a_mask(source, tmp_path):
    def odd(episode):
        return {"eye": [file for step, file in enumerate(episode["eye"]) if step % 2]}

    mapped = source.encoded().map(odd, tmp_path / "out", encodings={"eye": trajstore.Jpeg()})
    assert mapped.encoded()[0]["eye"] == FILES[1:8:2]


def test_frames_changed_in_place_by_any_route_lose_nothing(source, tmp_path):
    def change(episode):
        frames = episode["eye"][:4]
        frames[:1] += 1
        torch.from_numpy(frames)[2] = 7
        return {"other": frames}

    mapped = source.map(change, tmp_path / "out")
    assert_same(mapped[0]["other"], change(source[0])["other"])
    files = mapped.encoded()[0]["other"]
    assert [step for step in range(4) if files[step] == FILES[step]] == [1, 3]


def test_frames_of_another_episode_are_new_data(source, tmp_path):
    source.append({"eye": FILES[:2]}, {"eye": FILES[2]})
    mapped = source.map(lambda episode: {"eye": source[0]["eye"][4:]}, tmp_path / "out")
    assert mapped.schema["eye"].kind == "tensor"
    assert_same(mapped[1]["eye"], source[0]["eye"][4:])


def test_frames_in_a_map_behave_as_plain_arrays(source, tmp_path):
    def check(episode):
        frames = episode["eye"]
        derived = [frames // 2, frames.mean(0), frames[[0]], pickle.loads(pickle.dumps(frames))]
        assert {type(array) for array in derived} == {np.ndarray}
        assert type(frames.max()) is type(frames[0, 0, 0, 0]) is np.uint8
        assert repr(frames).startswith("array(")
        return episode

    source.map(check, tmp_path / "out")
