"""`Seconds` in `offsets`: windows by time, checked against a plain search of the samples."""

import fsspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import trajstore
from trajstore import Seconds, Signal
from trajstore import numpy as tn
from trajstore import torch as tt
from trajstore._format import compiled, manifest

EPOCH = 1_700_000_000_000_000_001  # No float64 holds these nanoseconds.
MS = 1_000_000


def latest(times, values, wanted, max_age=None):
    """The value that is read at each of the `wanted` times, or 0. No value is 0."""
    times, values = np.append(-(2**62), times), np.append(0, values)
    at = times.searchsorted(wanted, "right") - 1
    return values[at] * (True if max_age is None else wanted - times[at] <= max_age)


def assert_reads(batch, name, expected):
    assert np.array_equal(batch[name], expected)
    assert np.array_equal(batch["_present"][name], expected > 0)


def uneven(rng, count, mean):
    """Rising milliseconds, with ties and long pauses."""
    gaps = rng.integers(0, 2 * mean + 1, count)
    return (gaps * np.where(rng.random(count) < 0.02, 40, 1)).cumsum()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32),
    st.sampled_from([None, 0, 3, 50]),
    st.sampled_from([0, 20_000, 1 << 24]),
    st.sampled_from([4, 1000]),
    st.booleans(),
    st.booleans(),
)
def test_windows_equal_a_search_of_the_kept_samples(
    tmp_path_factory, seed, age, cache_bytes, segment_rows, has_final, in_c
):
    rng = np.random.default_rng(seed)
    signals = {"force": age and age / 1000}
    store = trajstore.open(
        tmp_path_factory.mktemp("s"), "a", signals=signals, cache_bytes=cache_bytes
    )
    offsets = np.append(rng.integers(-60, 60, rng.choice([1, 200])), rng.choice([0, -1500, 1500]))
    models = []

    def check():
        seconds = dict.fromkeys(["force", "n"], Seconds(offsets / 1000))
        dataset = tn.SliceDataset(store, 2, offsets=seconds, pad=(1, 1), next=["force"] * has_final)
        for batch in [*tn.SliceLoader(dataset, 16, order="blocks"), dataset.read([], [])]:
            for row, (episode, start) in enumerate(
                zip(batch["_episode"], batch["_start"], strict=True)
            ):
                steps, first, stop, times, values = models[episode]
                last = stop - (not has_final)
                wanted = steps[np.clip(start, first, last)] + offsets
                force = latest(times, values, wanted, age)
                n = latest(steps[first : last + 1], np.arange(first, last + 1) + 1, wanted)
                for name, expected in (("force", force), ("n", n)):
                    assert batch[name][row].tolist() == expected.tolist()
                    assert batch["_present"][name][row].tolist() == (expected > 0).tolist()
                    is_inside = (steps[first] <= wanted) & (wanted <= steps[last])
                    assert batch["_masks"][name][row].tolist() == is_inside.tolist()
                if has_final:
                    force = latest(times, values, steps[start + 1] + offsets, age)
                    assert batch["next"]["force"][row].tolist() == force.tolist()
                    assert np.array_equal(batch["_present"]["next"]["force"][row], force > 0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manifest, "MAX_ROWS", segment_rows)
        patch.setattr(compiled, "IN_USE", in_c and compiled.IN_USE)
        for episode, count in enumerate([400, rng.choice([0, 3]), 900]):
            length = int(rng.integers(2, 14))
            steps, times = uneven(rng, length + 1, 60), uneven(rng, count, 1)
            values = 1000 * episode + 1 + np.arange(count)
            columns = {"time": EPOCH + MS * steps, "n": np.arange(length + 1) + 1}
            force = {"force": Signal(EPOCH + MS * times, values)} if count else {}
            final = {name: rows[-1] for name, rows in columns.items()} if has_final else None
            store.append({name: rows[:-1] for name, rows in columns.items()} | force, final)
            models.append((steps, 0, length, times, values))
        check()

        steps, _, length, times, values = models[2]
        first = int(rng.integers(length - 1))
        stop = int(rng.integers(first + 1, length + 1))
        store.trim({2: (first, stop)})
        owner = steps[:length].searchsorted(times).clip(max=length - 1)
        held = latest(times, values, steps[[first, stop][: 1 + has_final]], age)
        is_kept = ((first <= owner) & (owner < stop)) | np.isin(values, held)
        models[2] = steps, first, stop, times[is_kept], values[is_kept]
        check()
        patch.setattr(manifest, "MAX_ROWS", 1000)
        store.compact()
        check()


def rig(steps=20):
    """Steps of 10 ms, with a force every 3 ms whose value is its time in ms, plus 1."""
    samples = np.arange(0, 10 * steps, 3)
    return {
        "time": EPOCH + 10 * MS * np.arange(steps),
        "force": Signal(EPOCH + MS * samples, samples + 1),
    }


WINDOW = np.arange(-25, 1)


def forces(starts, oldest=0):
    samples = np.arange(oldest, 10_000, 3)
    return latest(samples, samples + 1, 10 * np.asarray(starts)[:, None] + WINDOW)


def test_workers_read_windows_without_the_clock_in_the_view(tmp_path):
    store = trajstore.open(tmp_path, "a", signals={"force": None})
    store.extend([rig(), rig()])
    dataset = tt.SliceDataset(store.select("force"), 1, offsets={"force": Seconds(WINDOW / 1000)})
    sampler = tt.SliceSampler(dataset, 8, order="blocks")
    for batch in DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=1):
        assert_reads(batch, "force", forces(batch["_start"]))


def test_a_snapshot_reads_windows_after_its_files_are_gone(tmp_path):
    store = trajstore.open(tmp_path, "a", signals={"force": None}, cache_bytes=0)
    store.append(rig())
    store.append(rig())
    dataset = tn.SliceDataset(store, 1, offsets={"force": Seconds(WINDOW / 1000)})
    store.compact()
    store.vacuum()
    assert_reads(dataset.read([0, 1], [1, 9]), "force", forces([1, 9]))


def test_float_seconds_meet_the_sample_that_they_name(tmp_path):
    store, times = trajstore.open(tmp_path, "a", signals={"force": None}), np.arange(50) / 10
    store.append({"time": times, "force": Signal(times, np.arange(50)), "n": np.arange(50)})
    seconds = dict.fromkeys(["force", "n"], Seconds(np.float32([-0.3, -0.1, 0, 0.2])))
    batch = tn.SliceDataset(store, 1, offsets=seconds).read([0] * 45, range(3, 48))
    for name in seconds:
        assert np.array_equal(batch[name], np.arange(3, 48)[:, None] + [-3, -1, 0, 2])
        assert batch["_masks"][name].all()


def camera_store(path, steps_per_frame, encoding, **options):
    frames = np.random.default_rng(0).integers(1, 255, (30, 32, 32, 3), np.uint8)
    times = 66 * MS * np.arange(30)
    signals, encodings = {"camera": None, "note": None}, {"camera": encoding}
    store = trajstore.open(path, "a", signals=signals, encodings=encodings, **options)
    clock = 66 * MS // steps_per_frame * np.arange(30 * steps_per_frame)
    notes = Signal(times, [str(n) for n in range(30)])
    store.append({"time": clock, "camera": Signal(times, frames), "note": notes})
    return store


@pytest.mark.parametrize("encoding", [trajstore.Png(), trajstore.Video()])
@pytest.mark.parametrize("cache_bytes", [0, 1 << 26])
def test_cameras_and_text_are_read_by_time(tmp_path, encoding, cache_bytes):
    store = camera_store(tmp_path, 2, encoding, cache_bytes=cache_bytes)
    seconds = dict.fromkeys(["camera", "note"], Seconds([-0.05, 0]))
    for view in (store, store, store.resized({"camera": (8, 8)})):
        frames = view[0]["camera"]
        batch = tn.SliceDataset(view, 1, offsets=seconds).read([0, 0], [0, 7])
        assert np.array_equal(batch["camera"], [[0 * frames[0], frames[0]], frames[[4, 6]]])
        assert batch["note"] == [["", "0"], ["2", "3"]]
        assert batch["_present"]["camera"].tolist() == [[False, True], [True, True]]


def test_a_frame_that_several_steps_show_is_cached_once(tmp_path):
    sizes = []
    for steps_per_frame in (1, 3):
        cache = tmp_path / f"cache{steps_per_frame}"
        store = camera_store(
            tmp_path / str(steps_per_frame), steps_per_frame, trajstore.Png(), disk_cache=cache
        )
        tn.EpisodeDataset(store).read([0])
        frame = store[0]["camera"][-1].tobytes()
        sizes.append(sum(x.read_bytes().count(frame) for x in cache.rglob("*") if x.is_file()))
    assert sizes == [1, 1]


def test_a_segment_may_hold_more_samples_than_steps_fit_in_one(tmp_path):
    count = manifest.MAX_ROWS + 1000
    store = trajstore.open(tmp_path, "a", signals={"bit": None}, cache_bytes=0)
    bits = Signal(np.arange(count), (np.arange(count) % 251).astype(np.uint8))
    store.append({"time": [count - 1], "bit": bits})
    batch = tn.SliceDataset(store, 1, offsets={"bit": Seconds([-1e-9, 0])}).read([0], [0])
    assert batch["bit"].tolist() == [bits.values[-2:].tolist()]


@pytest.mark.parametrize("offsets", [[], [np.nan], [1e9], [[0]], ["a"], 0.5, range(10**12)])
def test_bad_seconds_are_refused(offsets):
    with pytest.raises(trajstore.Error, match="Seconds takes"):
        Seconds(offsets)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({}, "need a column 'time'"), ({"time": [0.0, 2.0, 1.0]}, "run backwards")],
)
def test_seconds_need_a_clock_that_rises(tmp_path, columns, message):
    store = trajstore.open(tmp_path, "a")
    store.append({"n": range(3)} | columns)
    with pytest.raises(trajstore.Error, match=message):
        tn.SliceDataset(store, 1, offsets={"n": Seconds([0, 1, 2])}).read([0], [0])


def test_batches_from_a_url_have_windows_and_marks(tmp_path):
    trajstore.open(tmp_path, "a", signals={"force": None}).extend([rig(), rig()])
    fsspec.filesystem("memory").put(str(tmp_path), f"/{tmp_path.name}", recursive=True)
    store = trajstore.open(f"memory://{tmp_path.name}")
    windows = tn.SliceDataset(store, 1, offsets={"force": Seconds(WINDOW / 1000)})
    for batch in tn.SliceLoader(windows, 8, order="blocks"):
        assert_reads(batch, "force", forces(batch["_start"]))
    for batch in tn.SliceLoader(tn.SliceDataset(store, 1), 8, order="blocks"):
        assert_reads(batch, "force", forces(batch["_start"])[:, -1:])


@pytest.mark.parametrize("name", ["n", "force"])
def test_a_replay_buffer_reads_windows_across_its_commits(tmp_path, name):
    store = trajstore.open(tmp_path, "a", signals={"force": None} if name == "force" else None)
    samples, offsets = np.arange(0, 200, 3 if name == "force" else 10), np.arange(-45, 1)
    buffer = tn.ReplayBuffer(store, offsets={name: Seconds(offsets / 1000)}, flush_seconds=None)
    for step in range(20):
        new = samples[(10 * step - 10 < samples) & (samples <= 10 * step)]
        value = Signal(EPOCH + MS * new, new + 1) if name == "force" else new[0] + 1
        buffer.add({"time": EPOCH + 10 * MS * step, name: value}, done=step == 19)
        if step % 7 == 6:
            buffer.flush()
        if len(buffer):
            batch = buffer.sample(32)
            wanted = 10 * batch["_start"][:, None] + offsets
            assert_reads(batch, name, latest(samples, samples + 1, wanted))
    assert len(buffer) == 20
    buffer.close()
