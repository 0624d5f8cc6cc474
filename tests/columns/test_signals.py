"""Sensors at their own rates: every sample is kept, and a step reads the latest."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trajstore
from tests.episodes import assert_same
from trajstore import Signal
from trajstore._format import manifest

EPOCH = 1_700_000_000_000_000_001  # No float64 holds these nanoseconds.
MS = 1_000_000


def latest(times, wanted, max_age=None):
    """The number of the sample that is read at each of the `wanted` times, or -1."""
    found = []
    for time in wanted:
        before = [n for n, sample in enumerate(times) if sample <= time]
        is_fresh = before and (max_age is None or time - times[before[-1]] <= max_age)
        found.append(before[-1] if is_fresh else -1)
    return np.array(found)


def assert_reads(episode, numbers):
    """The signal's values are the samples' numbers plus 1, so that an absent one is 0."""
    assert episode["force"].tolist() == (numbers + 1).tolist()
    assert episode.present("force").tolist() == (numbers >= 0).tolist()


rising = st.lists(st.integers(0, 60), max_size=25).map(sorted)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(rising.filter(len), rising.filter(len), st.sampled_from([None, 0, 3]), st.data())
def test_steps_read_the_latest_sample_through_splits_trims_and_compaction(
    tmp_path_factory, steps, samples, age, data
):
    times, sample_times = EPOCH + MS * np.array(steps), EPOCH + MS * np.array(samples)
    signal = Signal(sample_times, np.arange(len(samples)) + 1)
    max_age = age and age / 1000
    store = trajstore.open(tmp_path_factory.mktemp("s"), "a", signals={"force": max_age})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "MAX_ROWS", data.draw(st.sampled_from([3, 1000])))
        store.append({"time": times, "force": signal}, {"time": times[-1] + 2 * MS})
    expected = latest(samples, [*steps, steps[-1] + 2], age)
    for _ in range(2):
        assert_reads(store[0], expected[:-1])
        assert store[0].final["force"] == (expected[-1] + 1 or None)
        assert_same(vars(store[0].signal("force")), vars(signal))
        store.compact()

    start = data.draw(st.integers(0, len(steps) - 1))
    stop = data.draw(st.integers(start + 1, len(steps)))
    store.trim({0: (start, stop)})
    kept = store[0].signal("force")
    store.compact()
    store.append(store[0])
    for episode in store:
        assert_reads(episode, expected[start:stop])
        assert episode.final["force"] == (expected[stop] + 1 or None)
        assert_same(vars(episode.signal("force")), vars(kept))
    assert not store.verify()


@pytest.mark.parametrize("clock", ["int64", "datetime64[ns]", "timedelta64[ms]", "float64"])
def test_each_clock_gives_its_own_times_back(tmp_path, clock):
    def on_clock(milliseconds):
        scale = {"timedelta64[ms]": 1, "float64": 1 / 1024}.get(clock, MS)
        return (np.array(milliseconds) * scale).astype(clock)

    store = trajstore.open(tmp_path, "a", signals={"force": 0.003})
    store.append({"time": on_clock([0, 4, 8, 9]), "force": Signal(on_clock([1, 5]), [1, 2])})
    assert_reads(store[0], np.array([-1, 0, 1, -1]))
    assert_same(store[0].signal("force").times, on_clock([1, 5]))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": [0, 1], "force": Signal([5, 4], [1, 2])}, "'force' has times that run backwards"),
        ({"time": [1, 0], "force": Signal([0], [1])}, "'time' has times that run backwards"),
        ({"time": [0.0, 1], "force": Signal([np.nan], [1])}, "'force' has a sample without a time"),
        ({"time": [0, 1], "force": Signal([0.5], [1])}, "the same clock"),
        ({"time": [0.0, 1], "force": Signal([EPOCH], [1])}, "the same clock"),
        ({"time": [0.0, 1], "force": Signal([10**6], [1])}, "the same clock"),
        ({"time": [0, 1], "force": Signal([EPOCH], [1])}, "over a year from the step"),
        ({"time": [0, 1], "force": Signal([0, 1], [1.0, None])}, "'force' has None as a sample"),
        ({"time": np.zeros(2, "f4"), "force": Signal([0], [1])}, "'time' must hold int64"),
        ({"n": [0, 1], "force": Signal([0], [1])}, "need a column 'time'"),
        ({"time": [0, 1], "force": Signal([0, 1], [1])}, "2 times for 1 values"),
        ({"time": [0, 1], "force": [1, 2]}, "'force' is a signal, so it takes"),
        ({"time": [0, 1], "other": Signal([0], [1])}, "'other' was given a Signal"),
    ],
)
def test_bad_signals_are_refused_by_name(tmp_path, columns, message):
    store = trajstore.open(tmp_path, "a", signals={"force": None})
    with pytest.raises(trajstore.SchemaError, match=message):
        store.append(columns)
    assert len(store) == 0


def test_a_signal_does_not_follow_a_clock_that_was_changed(tmp_path):
    store = trajstore.open(tmp_path, "a", signals={"force": None})
    store.append({"time": [10, 20], "force": Signal([10, 15], [1, 2])})
    with pytest.raises(trajstore.SchemaError, match="'time' was changed, but the signal 'force'"):
        store.append(store[0] | {"time": [0, 10]})
    with pytest.raises(trajstore.SchemaError, match="has None seconds, which cannot change"):
        trajstore.open(tmp_path, "a", signals={"force": 1})


@pytest.mark.parametrize("encoding", [trajstore.Jpeg(), trajstore.Video()])
def test_a_slow_camera_is_stored_once_however_many_steps_show_it(tmp_path, encoding):
    frames = np.random.default_rng(0).integers(256, size=(30, 64, 64, 3), dtype=np.uint8)
    times = np.arange(60) * 33 * MS
    own = trajstore.open(tmp_path / "own", "a", encodings={"camera": encoding})
    own.append({"time": times[::2], "camera": frames})
    fast = trajstore.open(
        tmp_path / "fast", "a", encodings={"camera": encoding}, signals={"camera": 0.1}
    )
    fast.append({"time": times, "camera": Signal(times[::2], frames)})

    assert_same(fast[0]["camera"], own[0]["camera"].repeat(2, axis=0))
    assert_same(fast[0].signal("camera").values, own[0]["camera"])
    [own_size], [size] = (
        [file.stat().st_size for file in (tmp_path / name / "segments").iterdir()]
        for name in ("own", "fast")
    )
    assert size < own_size + 4000  # The frames' times, the index, and the other steps' times.
