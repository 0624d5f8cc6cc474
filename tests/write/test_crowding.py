"""A store with a capacity whose running episodes would fill it keeps the newest steps."""

import numpy as np
import pytest

import trajstore

pytestmark = pytest.mark.usefixtures("no_sync")

ENVS, WINDOW = 64, 30
ENDINGS = {
    "at random": lambda rng, ages: rng.random(ENVS) < 0.02,
    "soon or late": lambda rng, ages: (rng.random(ENVS) < 0.2) & (ages < 4) | (ages == 69),
    "all together": lambda rng, ages: ages == 49,
}


@pytest.mark.parametrize("flush_every", [3, 45])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_oldest_steps_go_and_the_endings_stay(path, ending, flush_every):
    store = trajstore.open(path, "x", capacity=ENVS * WINDOW)
    rng, ages, kept, due = np.random.default_rng(1), np.zeros(ENVS, int), 0, 0
    ends = []
    with store.writer(ENVS, flush_seconds=None) as writer:
        for time in range(270):
            done = ENDINGS[ending](rng, ages)
            writer.add({"time": np.full(ENVS, time), "done": done}, done=done)
            ages = np.where(done, 0, ages + 1)
            ends.append(done.sum())
            if time % flush_every == flush_every - 1 and time > WINDOW:
                writer.flush()
                steps = store.to_pandas()
                assert len(steps) == ENVS * WINDOW
                assert (steps.time > time - WINDOW).mean() > 0.9
                kept, due = kept + steps.done.sum(), due + sum(ends[-WINDOW:])
    assert kept == pytest.approx(due, rel=0.1)


def test_a_store_with_room_still_evicts_whole_episodes(path):
    store = trajstore.open(path, "x", capacity=500)
    with store.writer(4) as writer:
        for time in range(400):
            writer.add({"x": np.zeros(4)}, done=time % np.array([7, 11, 13, 17]) == 0)
            if time % 10 == 0:
                writer.flush()
    assert {stored.start for stored in store} == {0}
    assert 500 - 17 < store.num_steps <= 500


def test_two_writers_whose_episodes_end_together_keep_their_endings(path):
    store = trajstore.open(path, "x", capacity=2 * 100 * WINDOW)
    with store.writer(100, None) as first, store.writer(100, None) as second:
        for time in range(120):
            for writer in (first, second):
                done = np.full(100, time % 50 == 49)
                writer.add({"time": np.full(100, time), "done": done}, done=done)
                if time % 5 == 4:
                    writer.flush()
    steps = store.to_pandas()
    assert steps.done.sum() == 200
    assert steps.time.min() >= 120 - WINDOW - 5
