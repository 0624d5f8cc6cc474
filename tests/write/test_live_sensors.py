"""Optional columns and signals through the step writer and the replay buffer."""

import time

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import trajstore
from tests.columns.test_signals import EPOCH, MS, latest
from tests.episodes import assert_same
from trajstore import Seconds, Signal
from trajstore._format import manifest
from trajstore._write import flusher, step_buffer
from trajstore.numpy import ReplayBuffer, SliceDataset

pytestmark = pytest.mark.usefixtures("no_sync")

ENDINGS = ["done", "reset", "close"]


def samples(*milliseconds):
    """Samples whose values are their times."""
    return Signal(EPOCH + MS * np.array(milliseconds, int), np.array(milliseconds, int))


def step(millisecond, *force, **columns):
    return {"time": EPOCH + MS * millisecond, "force": samples(*force), **columns}


def contents(episode):
    found = {"values": dict(episode), "present": episode.present("force")}
    return {**found, "samples": vars(episode.signal("force")), "final": dict(episode.final)}


def windows(store):
    dataset = SliceDataset(store, 1, offsets={"force": Seconds([-0.45, -0.15, -0.05, 0])})
    batch = dataset.read(np.zeros(store[0].length, int), np.arange(store[0].length))
    return {"values": batch["force"], "present": batch["_present"]["force"]}


@st.composite
def streams(draw, delays):
    """Times of steps and samples, in tenths of a second, and the step that brings each sample."""
    times = st.lists(st.integers(0, 40), min_size=1, max_size=20).map(sorted)
    steps, stamps = np.array(draw(times)), np.array(draw(times))
    late = np.array([draw(delays) for _ in stamps])
    calls = np.maximum(steps.searchsorted(stamps + late, "right") - 1, 0)
    return steps, stamps, np.maximum.accumulate(calls)


def feed(writer, stream, flushes, ending):
    steps, stamps, calls = stream
    for t, tenth in enumerate(steps):
        signal = Signal(EPOCH + 100 * MS * stamps[calls == t], np.flatnonzero(calls == t) + 1)
        following = {"time": EPOCH + 100 * MS * steps[min(t + 1, len(steps) - 1)]}
        done = ending == "done" and t == len(steps) - 1
        writer.add({"time": EPOCH + 100 * MS * tenth, "force": signal}, done=done, next=following)
        if t in flushes:
            writer.flush()
    if ending == "reset":
        writer.reset()
    writer.close()


@settings(max_examples=30, deadline=None, derandomize=True, phases=[Phase.generate])
@given(streams(st.integers(-15, 9)), st.sampled_from([None, 0, 0.3]), st.data())
def test_late_and_early_samples_give_what_append_gives(tmp_path_factory, stream, age, data):
    steps, stamps, calls = stream
    live, whole = (
        trajstore.open(tmp_path_factory.mktemp("s"), "a", signals={"force": age}) for _ in "ab"
    )
    # A flush changes nothing either, unless a sample for the steps before it is still to come.
    harmless = {t for t, tenth in enumerate(steps) if (stamps[calls > t] > tenth).all()}
    flushes = harmless & data.draw(st.sets(st.integers(0, len(steps))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "TARGET_BYTES", 6000)
        patch.setattr(step_buffer, "_MOST_HELD_SEGMENTS", 100)
        feed(live.writer(flush_seconds=None), stream, flushes, data.draw(st.sampled_from(ENDINGS)))
    times = EPOCH + 100 * MS * steps
    signal = Signal(EPOCH + 100 * MS * stamps, np.arange(len(stamps)) + 1)
    whole.append({"time": times, "force": signal}, {"time": times[-1]})
    for _ in range(2):
        assert_same(contents(live[0]), contents(whole[0]))
        assert_same(windows(live), windows(whole))
        assert not live.verify()
        live.compact()


@settings(max_examples=30, deadline=None, derandomize=True, phases=[Phase.generate])
@given(streams(st.integers(-30, 30)), st.sampled_from([None, 0]), st.sets(st.integers(0, 20)))
def test_no_sample_is_lost_however_late(tmp_path_factory, stream, age, flushes):
    store = trajstore.open(tmp_path_factory.mktemp("s"), "a", signals={"force": age})
    feed(store.writer(), stream, flushes, "close")
    for _ in range(2):
        assert store[0].signal("force").values.tolist() == list(range(1, len(stream[1]) + 1))
        assert not store.verify()
        store.compact()


def test_a_sample_after_a_flush_is_read_from_the_next_step_on(path):
    store = trajstore.open(path, "a", signals={"force": None})
    with store.writer() as writer:
        writer.add(step(10, 5), done=False)
        writer.flush()
        writer.add(step(20, 8, 25), done=False)
        writer.flush()
        assert store[0].signal("force").values.tolist() == [5, 8, 25]
    assert store[0]["force"].tolist() == [5, 8]


def test_steps_that_wait_for_samples_are_committed_when_none_come(path, monkeypatch):
    monkeypatch.setattr(flusher, "LATE_SECONDS", 0.05)
    store = trajstore.open(path, "a", signals={"force": None})
    with store.writer(flush_seconds=0) as writer:
        writer.add(step(10, 5, 15), done=False)
        while not len(store):
            time.sleep(0.01)
        assert store[0].signal("force").values.tolist() == [5, 15]


def test_refused_steps_change_nothing_and_each_episode_has_its_own_clock(path, monkeypatch):
    store = trajstore.open(path, "a", optional=["wrist"], signals={"force": None})
    backwards = {"time": EPOCH + MS * np.append(np.arange(20, 500), 0), "force": None}
    with store.writer() as writer:
        writer.add({"time": EPOCH + 10 * MS}, done=False)
        with pytest.raises(trajstore.SchemaError, match="'time' has times that run backwards"):
            writer.add(step(9, 9, wrist=1.5), done=False)
        writer.add(step(10, 10), done=False)
        for bad in (step(20, 9), step(20, 15, 14)):
            with pytest.raises(trajstore.SchemaError, match="'force' has times that run backwards"):
                writer.add(bad, done=False)
        monkeypatch.setattr(manifest, "TARGET_BYTES", 2000)
        with pytest.raises(trajstore.SchemaError, match="'time' has times that run backwards"):
            writer.extend(backwards, done=np.zeros(481, bool))
        writer.add(step(20, 15), done=True)
        writer.add(step(2, 1), done=False)
        writer.reset()
        writer.add(step(1), done=False)
    assert [episode["force"].tolist() for episode in store] == [[10, 10, 15], [1], [0]]
    assert "wrist" not in store.schema


def test_vector_blocks_keep_the_samples_of_skipped_steps(path, caplog):
    store = trajstore.open(path, "a", optional=["wrist"], signals={"force": None})
    block = {
        "time": EPOCH + MS * np.array([[10, 0, 30], [10, 1, 2]]),
        "force": [[samples(9), samples(19), None], [samples(8, 11), None, samples(2)]],
        "wrist": [[None, 7, 3], [4, None, 6]],
    }
    done, valid = [[0, 0, 0], [1, 0, 1]], [[1, 0, 1], [1, 1, 1]]
    with store.writer(2) as writer:
        writer.extend(block, done=done, valid=valid)
        skipped = {"time": [0, 0], "force": [samples(40), samples(1, 2)]}
        writer.add(skipped, done=[0, 0], valid=[0, 0])
        with pytest.raises(trajstore.SchemaError, match="one Signal for several episodes"):
            writer.extend(block | {"force": samples(50)}, done=done)
    assert [x.signal("force").values.tolist() for x in store] == [[9, 19, 40], [8, 11], [2]]
    assert [x["force"].tolist() for x in store] == [[9, 19], [8], [0, 2]]
    assert [x["wrist"].tolist() for x in store] == [[0, 3], [4], [0, 6]]
    assert "2 samples of 'force' came with skipped steps" in caplog.text


def test_one_signal_serves_a_block_and_buffers_are_copied(path):
    store = trajstore.open(path, "a", optional=["wrist"], signals={"force": None})
    signal, wrist = samples(1, 2, 15), np.ones((2, 3))
    with store.writer() as writer:
        block = {"time": EPOCH + MS * np.array([10, 20]), "force": signal, "wrist": wrist}
        writer.extend(block, done=[False, False])
        signal.times[:] = signal.values[:] = wrist[:] = 0
    assert store[0]["force"].tolist() == [2, 15]
    assert store[0]["wrist"].all()


@pytest.mark.parametrize("flushes", [False, True])
def test_a_column_is_gained_in_mid_episode_with_final_values_and_cuts(path, flushes):
    store = trajstore.open(path, "a", optional=["wrist"])
    wrists = [(None, None), (None, None), (3, 4), (4, None), (5, 6), (7, 8), (None, None)]
    with store.writer() as writer:
        for t, (wrist, following) in enumerate(wrists):
            given = {} if t < 2 else {"wrist": wrist}
            after = {} if t < 2 else {"wrist": following}
            writer.add({"x": t, **given}, done=False, next={"x": t + 1, **after})
            if flushes:
                writer.flush()
    assert [x["wrist"].tolist() for x in store] == [[0, 0, 3, 4, 5], [7], [0]]
    assert store[0].present("wrist").tolist() == [False, False, True, True, True]
    assert [x.final["wrist"] for x in store] == [6, 8, None]


def test_next_gives_a_signal_its_final_time_and_takes_no_samples(path):
    store = trajstore.open(path, "a", signals={"force": None})
    with store.writer() as writer:
        with pytest.raises(trajstore.SchemaError, match="next= takes no samples"):
            writer.add(step(10, 5), done=False, next=step(20, 15))
        with pytest.raises(trajstore.SchemaError, match="'time' is earlier"):
            writer.add(step(10, 5), done=False, next={"time": EPOCH})
        writer.add(step(10, 5, 15, 25), done=False, next={"time": EPOCH + 20 * MS})
        writer.add(step(3, 2), done=True, next={"time": EPOCH + 4 * MS})  # This cuts.
    assert [(x["force"].tolist(), x.final["force"]) for x in store] == [([5], 15), ([2], 2)]


def test_gymnasium_is_recorded_into_a_store_with_optional_columns(path):
    gymnasium = pytest.importorskip("gymnasium")
    from trajstore.gym import Record

    store = trajstore.open(path, "a", optional=["observation", "reward"], signals={"force": None})
    env = Record(gymnasium.make("CartPole-v1"), store)
    observations = [env.reset(seed=0)[0], *(env.step(t % 2)[0] for t in range(5))]
    env.close()
    [episode] = store
    assert np.array_equal([*episode["observation"], episode.final["observation"]], observations)


def test_eviction_keeps_the_value_that_is_held(path):
    store = trajstore.open(path, "a", capacity=10, signals={"force": None})
    with store.writer() as writer:
        for t in range(40):
            writer.add(step(10 * t + 10, *([1] if t == 0 else [])), done=False)
            if t % 4 == 3:
                writer.flush()
    assert store.num_steps <= 10
    assert set(store[0]["force"]) == {1}
    assert store[0].signal("force").values.tolist() == [1]


@pytest.mark.parametrize("encoding", [trajstore.Jpeg(), trajstore.Video()])
def test_a_held_frame_reads_the_same_across_commits(path, encoding):
    store = trajstore.open(path, "a", encodings={"camera": encoding}, signals={"camera": None})
    noise = np.random.default_rng(0).integers(30, size=(10, 32, 32, 3), dtype=np.uint8)
    frames, reused = noise + 20 * np.arange(10, dtype=np.uint8)[:, None, None, None], noise[:1] * 0
    with store.writer() as writer:
        for t in range(30):  # Each frame comes one step early, and three steps show it.
            reused[:] = frames[t // 3]
            camera = None if t % 3 else Signal([t + 1], reused)
            writer.add({"time": t, "camera": camera}, done=False, next={"time": t + 1})
            if t % 4 == 0:
                writer.flush()
    kept = store[0].signal("camera").values
    assert np.allclose(kept.mean(axis=(1, 2, 3)), frames.mean(axis=(1, 2, 3)), atol=4)
    for _ in range(2):
        assert_same(store[0]["camera"][1:], kept.repeat(3, axis=0)[:-1])
        assert_same(store[0].final["camera"], kept[-1])
        store.compact()


@pytest.mark.parametrize("offsets", [None, {"force": Seconds([-0.015, 0])}])
def test_a_replay_buffer_gives_values_and_presence_before_and_after_commits(path, offsets):
    store = trajstore.open(path, "a", optional=["wrist", "note"], signals={"force": 0.012})
    stamps = [t for t in range(7, 4000, 10) if t % 70 > 20]
    buffer = ReplayBuffer(store, next=["time"] if offsets else ["force"], offsets=offsets)
    for t in range(400):
        force = [x for x in stamps if 10 * t - 2 <= x < 10 * t + 8]
        extra = {"wrist": t, "note": str(t)} if t > 20 and t % 2 else {}
        following = {"time": EPOCH + MS * (10 * t + 10)}
        buffer.add(step(10 * t, *force, **extra), done=False, next=following)
        if t in (100, 350):
            buffer.flush()
        if t in (50, 120, 399):
            batch = buffer.sample(200)
            at, present = batch["_start"], batch["_present"]
            for k, shift in enumerate([-15, 0] if offsets else [0]):
                found = latest(stamps, 10 * at + shift, 12)
                assert_same(present["force"][:, k], found >= 0)
                assert_same(batch["force"][:, k], np.where(found >= 0, np.take(stamps, found), 0))
            if not offsets:
                assert_same(present["next"]["force"][:, 0], latest(stamps, 10 * at + 10, 12) >= 0)
            assert_same(present["wrist"][:, 0], (at > 20) & (at % 2 == 1))
            assert_same(batch["wrist"][:, 0], at * present["wrist"][:, 0])
            assert batch["note"] == [[str(x) if x else ""] for x in batch["wrist"][:, 0]]
    buffer.close()


def test_a_replay_buffer_counts_each_step_once_while_some_are_held_back(path):
    store = trajstore.open(path, "a", capacity=1000, signals={"force": None})
    with ReplayBuffer(store, flush_seconds=None) as buffer:
        for t in range(1, 300):
            buffer.add(step(100 * t, 100 * t - 101), done=t % 90 == 0)
            assert len(buffer) == t
        assert 0 < store.num_steps < 299
    assert store[0]["force"][:89].tolist() == list(range(99, 8900, 100))
