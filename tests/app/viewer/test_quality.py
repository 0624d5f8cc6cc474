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
