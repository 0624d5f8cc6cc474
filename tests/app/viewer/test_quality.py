import numpy as np
import pandas as pd
import pytest

import trajstore
from tests.app.viewer.stores import FAULTS, demonstration, with_faults
from trajstore._read import quality


@pytest.mark.parametrize("encoding", [None, trajstore.Video()], ids=["tensor", "video"])
def test_each_planted_fault_raises_its_flag_alone(path, encoding):
    encodings = {"observation/camera": encoding} if encoding else None
    table = with_faults(path, encodings=encodings).quality()
    raised = {id: [flag for flag in FAULTS if row[flag]] for id, row in table.iterrows()}
    assert raised == dict(enumerate([[]] * 10 + [[fault] for fault in FAULTS]))
    assert table.index[table.flagged].tolist() == list(range(10, 16))


def test_clean_demonstrations_raise_no_flag(store):
    store.extend(map(demonstration, range(60)))
    table = store.quality()
    assert len(table) == 60
    assert not table.flagged.any()


def test_the_measures_are_what_they_are_called(store):
    action = np.r_[np.zeros(20), np.arange(1.0, 21)]
    action[30:] += 4
    reward = np.r_[np.nan, np.inf, np.zeros(38)]
    store.append({"action": action, "reward": reward})
    [row] = store.quality().itertuples()
    assert (row.length, row.idle_steps, row.nans) == (40, 20, 2)
    assert row.largest_jump == pytest.approx(5 / action.std(), rel=0.06)
    assert row.movement == row.action_change == pytest.approx(24 / 39 / action.std(), rel=0.06)
    assert np.isnan(row.frozen_share)


def test_the_size_of_blocks_changes_nothing(path, monkeypatch):
    store = with_faults(path)
    whole = store.quality()
    monkeypatch.setattr(quality, "rows_per_block", lambda row_bytes: 37)
    pd.testing.assert_frame_equal(store.quality(), whole)


def test_views_and_trims_are_measured_as_they_are(path):
    store = with_faults(path)
    store.trim({15: (40, None), 13: (31, None)})
    table = store.filter(ids=[13, 15]).quality()
    assert table.index.tolist() == [13, 15]
    assert not table.flagged.any()


def test_an_empty_store_has_no_rows_and_text_has_no_measures(store):
    assert store.quality().empty
    store.append({"note": ["one step"]})
    table = store.quality()
    assert table.movement.isna().all()
    assert table.flagged.tolist() == [False]


def test_a_black_camera_is_flagged_unless_most_episodes_have_it_so(store):
    rng = np.random.default_rng(0)
    black = np.zeros((30, 16, 16, 3), np.uint8)
    for id in range(6):
        moving = rng.integers(256, size=(30, 1, 1, 3), dtype=np.uint8) + black
        store.append({"front": black if id == 2 else moving, "spare": moving if id == 0 else black})
    table = store.quality()
    assert table.index[table.frozen_camera].tolist() == [2]
    assert "'spare' is all zeros" in " ".join(table.attrs["unchecked"])


@pytest.mark.parametrize("encoding", [None, trajstore.Video()], ids=["tensor", "video"])
def test_a_camera_is_flagged_from_a_quarter_on_wherever_it_freezes(path, encoding):
    store = trajstore.open(path, "x", encodings={"camera": encoding} if encoding else None)
    for first, count in [(35, 30), (41, 25), (0, 26), (75, 25), (41, 22)]:
        levels = np.arange(100) * 37 % 200
        levels[first : first + count] = levels[first]
        store.append({"camera": np.tile(levels.astype(np.uint8)[:, None, None, None], (32, 32, 3))})
    table = store.quality()
    assert table.frozen_share.tolist() == [0.3, 0.25, 0.26, 0.25, 0.22]
    assert table.frozen_camera.tolist() == [True] * 4 + [False]


@pytest.mark.parametrize(("black_from", "count"), [(0, 12), (10, 12), (10, 20)])
def test_a_camera_that_goes_black_in_most_episodes_is_flagged(store, black_from, count):
    for id in range(20):
        front = np.random.default_rng(id).integers(256, size=(30, 8, 8, 3), dtype=np.uint8)
        wrist = front.copy()
        wrist[black_from:] *= id >= count
        store.append({"front": front, "wrist": wrist})
    assert store.quality().frozen_camera.tolist() == [id < count for id in range(20)]


@pytest.mark.parametrize("extra", ["force", "clock", "clock in the state"])
def test_noise_and_clocks_hide_no_wait(store, extra):
    rng, steps = np.random.default_rng(0), np.arange(100)
    for id, wait in enumerate([0, 0, 0, 40, 100]):
        joints = np.sin(np.maximum(steps - wait, 0)[:, None] / 10 + np.arange(3))
        clock = 1.7e9 + 60 * id + steps / 30 + rng.normal(0, 0.002, 100)
        observation = {
            "force": {"state": joints, "force": rng.normal(0, 1, (100, 6))},
            "clock": {"state": joints, "seconds": steps / 30},
            "clock in the state": {"state": np.c_[joints, clock]},
        }
        store.append({"observation": observation[extra]})
    table = store.quality()
    assert table.idle_steps.tolist() == [1, 1, 1, 41, 100]
    assert table.index[table.idle_beginning].tolist() == [3]
    assert table.index[table.little_movement].tolist() == [4]
    store.mark_active()
    assert [int((~episode["is_active"]).sum()) for episode in store] == [0, 0, 0, 41, 100]


def test_a_store_of_noise_or_of_a_ramp_alone_does_not_wait(store):
    noise = np.random.default_rng(0).normal(size=(100, 4))
    store.append({"observation": {"noise": noise, "ramp": np.arange(100.0)}})
    for name in ("noise", "ramp"):
        assert store.select(f"observation/{name}").quality().idle_steps[0] < 5


def test_nan_is_found_in_depth_and_in_final_values(store):
    for id in range(3):
        depth, state = np.ones((50, 80, 80), np.float32), np.arange(51.0)
        depth[17, 3, 3] = np.nan if id == 1 else 1
        state[-1] = np.nan if id == 2 else 50
        store.append(trajstore.Episode({"depth": depth, "state": state[:-1]}, {"state": state[-1]}))
    assert store.quality().nans.tolist() == [0, 1, 1]


@pytest.mark.parametrize("is_column", [True, False])
def test_lengths_are_compared_within_a_task(store, is_column):
    for task, length in [("push", 20)] * 8 + [("fold", 200)] * 3 + [("fold", 20), ("wipe", 900)]:
        columns = {"action": np.arange(float(length))}
        if is_column:
            store.append(columns | {"task": [task] * length})
        else:
            store.append(trajstore.Episode(columns, attrs={"task": task}))
    table = store.quality()
    assert table.index[table.unusual_length].tolist() == [11]
    assert "The length of 1 of 13 episodes" in table.attrs["unchecked"][-1]


def test_an_optional_video_is_checked_as_a_required_one(tmp_path):
    options = {"encodings": {"observation/camera": trajstore.Video()}}
    required = with_faults(tmp_path / "required", **options)
    optional = with_faults(tmp_path / "optional", optional=["observation/camera"], **options)
    pd.testing.assert_frame_equal(optional.quality(), required.quality())


def test_black_stretches_add_up_and_a_freeze_counts_from_the_first_step(store):
    cameras = np.random.default_rng(0).integers(256, size=(4, 100, 16, 16, 3), dtype=np.uint8)
    stretches = np.r_[10:30, 50:70, 80:100]
    cameras[0, stretches] = 0
    cameras[1, :25] = cameras[1, 0]
    cameras[2, stretches] = cameras[2, [10, 50, 80]].repeat(20, axis=0)  # Three pauses.
    cameras[3, np.r_[0:10, 50:60]] = 0
    store.extend({"action": np.cos(np.arange(100) / 10), "camera": x} for x in cameras)
    table = store.quality()
    assert table.frozen_camera.tolist() == [True, True, False, False]
    assert table.frozen_share[1] == 0.25
