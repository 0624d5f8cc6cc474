"""Frames that were cut away do not survive as the packets that lead up to a kept frame."""

from pathlib import Path

import numpy as np
import pytest

import trajstore
from tests.columns.frames import scene
from tests.episodes import assert_same, contents
from trajstore._format import manifest

FRAMES = scene(41, 48, 64)
ENCODINGS = {"camera": trajstore.Video()}


def packets(store, episode_id):
    """The packet of each of an episode's steps."""
    cells = store[episode_id]._original_columns(["camera"])["camera"].rows
    return [cell.group.packets[cell.number] for cell in cells]


def surviving(secrets, store):
    data = b"".join(contents(Path(store.path)).values())
    return [step for step, packet in enumerate(secrets) if packet in data]


def pixels(stored):
    return {"steps": stored["camera"], "final": stored.final["camera"]}


def compacted(store, _):
    store.compact()
    store.vacuum()
    return store


def appended(store, dest):
    other = trajstore.open(dest, "x", encodings=ENCODINGS)
    other.extend(store)
    return other


REWRITES = {
    "compact": compacted,
    "copy": lambda store, dest: store.copy(dest),
    "view": lambda store, dest: store.select("camera").copy(dest),
    "merge": lambda store, dest: trajstore.merge([store], dest),
    "map": lambda store, dest: store.map(lambda stored: stored | {}, dest, encodings=ENCODINGS),
    "append": appended,
}


@pytest.fixture
def store(path):
    store = trajstore.open(path, "x", encodings=ENCODINGS)
    store.append({"camera": FRAMES[:-1]}, {"camera": FRAMES[-1]})
    return store


@pytest.mark.parametrize("span", [(11, 27), (10, 13), (16, 20)])
@pytest.mark.parametrize("rewrite", REWRITES)
def test_no_trimmed_frame_is_written_again_and_no_pixel_changes(store, tmp_path, rewrite, span):
    secrets = packets(store, 0)
    store.trim({0: span})
    before = pixels(store[0])
    made = REWRITES[rewrite](store, tmp_path / "made")
    assert_same(pixels(made[0]), before)
    next_keyframe = -(-span[0] // 8) * 8
    assert surviving(secrets, made) == [*range(next_keyframe, span[1] + 1)]
    again = appended(made, tmp_path / "again")
    assert_same(pixels(again[0]), before)
    assert made.verify() == again.verify() == []


@pytest.mark.parametrize("rewrite", ["compact", "copy", "view"])
def test_a_deleted_episode_is_not_kept_for_the_next_one(store, tmp_path, monkeypatch, rewrite):
    secrets = packets(store, 0)[:12]
    halves = store.map(lambda stored: [stored[:12], stored[12:]], tmp_path / "halves")
    shared = trajstore.open(tmp_path / "shared", "x")
    for half in halves:
        shared.append(half)
    before = pixels(shared[1])
    assert surviving(secrets, shared) == [*range(12)]
    shared.delete(0)  # The other file has no dead row.
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1)  # Nor is it small.
    made = REWRITES[rewrite](shared, tmp_path / "made")
    assert surviving(secrets, made) == []
    assert_same(pixels(made[made.episode_ids[0]]), before)


def test_a_compacted_cut_exports_to_lerobot_without_loss(store, tmp_path):
    store.trim({0: (11, 27)})
    before = store[0]["camera"]
    compacted(store, None).to_lerobot(tmp_path / "out", fps=10)
    [back] = trajstore.import_dataset(tmp_path / "out", tmp_path / "back")
    [camera] = [name for name in back._schema if name.endswith("camera")]
    assert np.array_equal(back[camera], before)
