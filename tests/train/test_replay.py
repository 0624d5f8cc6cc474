import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
from collections import Counter
from uuid import uuid4

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.columns.frames import drawn, read
from tests.episodes import assert_same, code, columns, wait_until
from tests.train.test_transfer import pretend  # noqa: F401
from trajstore.torch import ReplayBuffer, SliceDataset


class Envs:
    """Each episode has a tag of its own, which its values encode."""

    def __init__(self, count, plain=True):
        self.tags, self.steps, self.plain = np.arange(count), np.zeros(count, np.int64), plain

    def step(self, buffer, done, valid=None):
        step, following = (columns(self.tags, self.steps + later) for later in (0, 1))
        if self.plain:
            del step["note"]
        buffer.add(step, done=np.array(done), next={"obs": following["obs"]}, valid=valid)
        moved = np.ones(len(done), bool) if valid is None else np.array(valid)
        self.steps += moved
        self.begin(moved & done)

    def begin(self, where):
        self.tags = self.tags + len(self.tags) * where
        self.steps = self.steps * ~where


def addresses(batch):
    """The tag and start of each slice."""
    tags = batch["action"].numpy().max(axis=1) // 100_000
    return list(zip(tags.tolist(), batch["_start"].tolist(), strict=True))


flags = st.lists(st.sampled_from([False, False, False, True]), min_size=3, max_size=3)
moves = st.one_of(
    st.tuples(st.just("add"), flags, st.none()),
    st.tuples(st.just("add"), flags, st.none() | flags.map(lambda x: [not y for y in x])),
    st.tuples(st.sampled_from(["reset", "jump", "flush", "sample"]), flags, st.none()),
)


@given(
    script=st.lists(moves, min_size=10, max_size=60),
    length=st.integers(1, 4),
    pad=st.tuples(st.integers(0, 3), st.integers(0, 3)),
    stride=st.integers(1, 2),
    plain=st.booleans(),
    cache_bytes=st.sampled_from([0, 1 << 20]),
)
def test_it_draws_the_slices_that_a_dataset_has_after_a_flush(
    tmp_path, no_sync, script, length, pad, stride, plain, cache_bytes
):
    options = {"next": ["obs"], "offsets": {"obs/image": [-5, -1, 0]}, "stride": stride}
    options["pad"] = tuple(min(side, length - 1) for side in pad)
    store = trajstore.open(tmp_path / uuid4().hex, "x", cache_bytes=cache_bytes)
    envs = Envs(3, plain)
    buffer = ReplayBuffer(store, length, num_envs=3, flush_seconds=None, **options)
    for move, mask, valid in script:
        if move == "add":
            envs.step(buffer, mask, valid)
        elif move == "reset":
            buffer.reset(mask)
            envs.begin(np.array(mask))
        elif move == "jump":  # A reset of which the buffer is not told.
            envs.begin(np.array(mask))
        elif move == "flush":
            buffer.flush()
        elif len(buffer):
            buffer.sample(3)
    count = len(buffer)
    batch = buffer.sample(20 * count) if count else None
    buffer.close()
    assert len(buffer) == count
    if count:
        dataset = SliceDataset(store, length, **options)
        ids = {int(episode["action"][0]) // 100_000: episode.id for episode in store}
        tags, starts = zip(*addresses(batch), strict=True)
        expected = dataset.read([ids[tag] for tag in tags], starts)
        del batch["_key"]
        assert_same(batch, expected)
        assert len(set(addresses(batch))) == len(dataset) == count


def test_the_newest_step_has_the_chance_of_any_other_in_every_place_of_a_batch(store, no_sync):
    envs, newest, expected, places = Envs(1), 0, 0, Counter()
    with ReplayBuffer(store, num_envs=1, flush_seconds=None) as buffer:
        for step in range(1, 600):
            envs.step(buffer, [False])
            if step % 250 == 0:
                buffer.flush()
            starts = buffer.sample(128)["_start"].numpy()
            places.update(np.flatnonzero(starts == step - 1) // 64)
            newest, expected = newest + (starts == step - 1).sum(), expected + 128 / step
        counts = np.bincount(np.concatenate([buffer.sample(128)["_start"] for _ in range(500)]))
    assert newest == pytest.approx(expected, rel=0.12)
    assert places[0] == pytest.approx(places[1], rel=0.25)
    assert counts[500:].mean() == pytest.approx(counts[:500].mean(), rel=0.05)
    assert counts.min() > 60


def test_it_keeps_to_the_capacity_while_commits_go_on_beside_it(path, no_sync):
    envs, store = Envs(2), trajstore.open(path, "x", capacity=200)
    with ReplayBuffer(store, 2, next=["obs"], num_envs=2) as buffer:
        for step in range(1200):
            envs.step(buffer, [step % 17 == 16, False])
            if step:
                batch = buffer.sample(8)
                codes = batch["action"].numpy()
                assert (codes[:, 1] == codes[:, 0] + 1).all()
                assert (batch["next"]["obs"]["state"][..., 0].numpy() == codes + 1).all()
                assert len(buffer) <= 200
    assert 150 < len(buffer) <= 200


def test_a_block_in_which_environments_jump_gives_every_next_that_it_had(store):
    x = np.array([[0, 1, 10, 20, 21, 30], [100, 101, 102, 103, 110, 111]])
    with ReplayBuffer(store, next=["x"], num_envs=2, flush_seconds=None) as buffer:
        for block in (x, x + 1000):
            buffer.extend({"x": block}, done=block % 1000 == 21, next={"x": block + 1})
        for settle in (lambda: None, buffer.flush):
            settle()
            batch = buffer.sample(500)
            assert (batch["next"]["x"] == batch["x"] + 1).all()
            lengths = dict(zip(batch["x"][:, 0].tolist(), batch["_length"].tolist(), strict=True))
            assert [lengths[n + 1000] for n in x.ravel()] == [2, 2, 1, 2, 2, 1, 4, 4, 4, 4, 2, 2]
            assert [lengths[n] for n in x.ravel()] == [2, 2, 1, 2, 2, 1, 4, 4, 4, 4, 2, 2]


@pytest.mark.parametrize("ends", [True, False])
@pytest.mark.parametrize(
    ("options", "capacity"),
    [
        ({"offsets": {"x": [-(10**9), 0]}}, 500),
        ({"offsets": {"x": [-(10**9), 0]}}, None),
        ({"length": 10**6}, 500),
        ({"length": 10**6}, None),
        ({"length": 10**5, "pad": (0, 10**5 - 1), "offsets": {"x": [0]}}, 500),
        ({"encodings": {"x": trajstore.Png()}}, 500),
    ],
    ids=str,
)
def test_memory_stays_flat(path, no_sync, options, capacity, ends):
    options = dict(options)
    store = trajstore.open(path, "x", capacity=capacity, encodings=options.pop("encodings", None))
    block, done = {"x": np.zeros((100, 64, 128), np.uint8)}, (np.arange(100) == 99) & ends
    with ReplayBuffer(store, **options) as buffer:
        tracemalloc.start()
        for _ in range(30):  # 25 MB
            buffer.extend(block, done=done)
            buffer.flush()
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 10e6


@pytest.mark.parametrize("capacity", [None, 1500])
def test_a_far_offset_reads_from_the_store_what_memory_no_longer_has(path, no_sync, capacity):
    store, offsets = trajstore.open(path, "x", capacity=capacity), [-(10**6), -700, 0]
    with ReplayBuffer(store, offsets={"x": offsets}, flush_seconds=None) as buffer:
        for first in range(0, 3000, 50):
            buffer.flush()
            steps = np.arange(first, first + 50)
            buffer.extend({"x": steps[:, None].repeat(500, 1)}, done=np.zeros(50, bool))
        batch = buffer.sample(1000)
        wanted = batch["_start"].numpy()[:, None] + offsets
        assert wanted.max() >= 2950
        first = 3000 - (capacity or 3000)
        assert (batch["x"][..., 0].numpy() == wanted.clip(first)).all()
        assert (batch["_masks"]["x"].numpy() == (wanted >= first)).all()


def test_a_batch_is_never_changed_by_later_ones(store):
    envs, kept = Envs(1), []
    with ReplayBuffer(store, num_envs=1) as buffer:
        for _ in range(80):
            envs.step(buffer, [False])
            batch = buffer.sample(16)
            kept.append((batch["action"], batch["action"].clone()))
    for held, copy in kept:
        assert_same(held, copy)


def test_frames_of_a_video_are_drawn_before_and_after_their_commit(path):
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Video()})
    with ReplayBuffer(store, offsets={"camera": [-2, 0]}, flush_seconds=None) as buffer:
        for step in range(20):
            buffer.add({"camera": drawn(0, [step])[0]}, done=False)
            if step == 10:
                buffer.flush()
        batch = buffer.sample(100)
    starts = batch["_start"].numpy()
    assert read(batch["camera"]).tolist() == np.stack([(starts - 2).clip(0), starts], 1).tolist()


def test_a_kill_loses_only_the_latest_steps_and_the_buffer_resumes(path):
    program = """if True:
        import sys, time, trajstore, trajstore.numpy
        store = trajstore.open(sys.argv[1], "x")
        buffer = trajstore.numpy.ReplayBuffer(store, flush_seconds=0.05)
        for step in range(30):
            buffer.add({"action": step}, done=False)
        time.sleep(60)
    """
    with subprocess.Popen([sys.executable, "-c", program, path]) as process:
        wait_until(lambda: (path / "log/latest").exists() and trajstore.open(path).num_steps == 30)
        os.kill(process.pid, signal.SIGKILL)
    with ReplayBuffer(trajstore.open(path, "a"), 2) as buffer:
        for step in range(2):
            buffer.add({"action": code(1, step)}, done=False)
        assert len(buffer) == 30
        assert set(addresses(buffer.sample(1000))) == {(1, 0), *((0, step) for step in range(29))}


def test_misuse_is_named(store, path):
    with ReplayBuffer(store, 2, next=["action"]) as buffer:
        buffer.add({"action": 0}, done=False)
        with pytest.raises(ValueError, match="no slice of length 2 yet"):
            buffer.sample(1)
        buffer.add({"action": 1}, done=False)
        with pytest.raises(ValueError, match="next= needs"):
            buffer.sample(1)
        with pytest.raises(trajstore.SchemaError, match="'action'"):
            buffer.add({"action": 0.5}, done=False)
        with pytest.raises(ValueError, match="batch_size"):
            buffer.sample(0)
        with pytest.raises(TypeError, match="cannot be pickled: save"):
            pickle.dumps(buffer)
    with pytest.raises(PermissionError, match="read-only"):
        ReplayBuffer(trajstore.open(path))


@pytest.mark.usefixtures("pretend")
@pytest.mark.parametrize("options", [{"pin_memory": True}, {"device": "cuda"}], ids=str)
def test_batches_go_through_pinned_memory_and_stay_whole(store, no_sync, options):
    envs, held = Envs(2), []
    with ReplayBuffer(store, next=["obs"], num_envs=2, **options) as buffer:
        for step in range(40):
            envs.step(buffer, [step % 7 == 6, False])
            if step == 20:
                buffer.flush()
            held.append(buffer.sample(4))
    cuda = buffer._transfer._cuda
    buffer._transfer.wait()
    assert len(cuda.copies) == (40 if "device" in options else 0)
    for batch in held:
        assert "device" in options or batch["action"].data_ptr() in cuda.buffers
        assert (batch["action"][:, 0] % 100_000 == batch["_start"]).all()
        assert (batch["next"]["obs"]["state"][..., 0] == batch["action"] + 1).all()


def test_slices_that_come_between_draws_get_their_share(store, no_sync):
    """With `pad`, a step may bring several slices or none."""
    found = expected = 0
    with ReplayBuffer(store, 3, pad=(0, 2), flush_seconds=None) as buffer:
        for step in range(1500):
            buffer.add({"action": step}, done=step % 10 == 9)
            if step > 100:
                count = step + 1 - min(2, (step + 1) % 10)
                recent = count - (step - 6)
                found += int((buffer.sample(64)["action"][:, 0] >= step - 6).sum())
                expected += 64 * recent / count
    assert found == pytest.approx(expected, rel=0.1)


def test_it_goes_on_when_another_handle_deletes_its_steps(path):
    store = trajstore.open(path, "x", cache_bytes=0)
    for tag in (0, 1):
        store.append({"action": code(tag, np.arange(5))})
    buffer, other = ReplayBuffer(store), trajstore.open(path, "a")
    other.delete(0)
    other.vacuum()
    assert {tag for tag, _ in addresses(buffer.sample(100))} == {1}


def test_columns_that_are_renamed_under_it_are_named(store):
    buffer = ReplayBuffer(store, flush_seconds=None)
    buffer.add({"action": 0}, done=True)
    buffer.flush()
    store.rename_columns({"action": "move"})
    buffer.add({"action": 1}, done=True)
    with pytest.raises(trajstore.SchemaError, match="columns were changed"):
        buffer.sample(100)
    store.rename_columns({"move": "action"})
    buffer.close()
    assert set(buffer.sample(100)["action"].ravel().tolist()) == {0, 1}


def test_a_resumed_episode_holds_its_signals_samples(tmp_path):
    store = trajstore.open(tmp_path, "a", signals={"force": None})
    with ReplayBuffer(store) as buffer:
        buffer.add({"time": 0, "force": trajstore.Signal([0, 2], [7.0, 8.0])}, done=False)
        buffer.load_state_dict(buffer.state_dict())
        with pytest.raises(trajstore.SchemaError, match="backwards"):
            buffer.add({"time": -1}, done=False)
        for time in (1, 2):
            buffer.add({"time": time}, done=False)
        assert buffer.read([0, 1, 2])["force"][:, 0].tolist() == [7, 7, 8]
    assert store[0]["force"].tolist() == [7, 7, 8]
    assert store[0].signal("force").times.tolist() == [0, 2]


def test_a_column_that_the_store_has_yet_to_gain_is_absent_in_its_steps(tmp_path):
    with ReplayBuffer(trajstore.open(tmp_path, "a", optional=["grip"])) as buffer:
        buffer.add({"n": 0}, done=False)
        buffer.flush()
        buffer.add({"n": 1, "grip": 5.0}, done=False)
        for keys in ([0, 1], [0], [1]):
            batch = buffer.read(keys)
            assert batch["grip"][:, 0].tolist() == [5 * key for key in keys]
            assert batch["_present"]["grip"][:, 0].tolist() == keys


@pytest.mark.parametrize("next", [(), ["obs"]])
@pytest.mark.parametrize("length", [1, 3])
def test_batches_from_memory_equal_those_from_the_store(tmp_path, no_sync, length, next):
    runs = []
    for cache_bytes in (0, 1 << 20):
        store = trajstore.open(tmp_path / uuid4().hex, "x", capacity=20, cache_bytes=cache_bytes)
        envs, batches = Envs(2), []
        with ReplayBuffer(store, length, next=next, num_envs=2) as buffer:
            for step in range(30):
                envs.step(buffer, [step % 4 == 3, step % 13 == 12])
                if len(buffer):
                    batches += [buffer.sample(32), buffer.read([])]
            assert buffer._contents.values.keeps_all == bool(cache_bytes)
        runs.append(batches)
    for from_store, from_memory in zip(*runs, strict=True):
        assert list(from_memory) == list(from_store)
        assert_same(from_memory, from_store)
