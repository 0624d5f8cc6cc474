"""`where` and `every` while the store changes, in workers, in streams and in saved states."""

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from trajstore import numpy as tn
from trajstore import torch as tt
from trajstore._read.source import Source
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError


def flags(episode, steps):
    return (steps + episode) % 7 < 3


def append(store, episode, length=20):
    steps = np.arange(length)
    store.append({"x": 1000 * episode + steps, "ok": flags(episode, steps)})


@pytest.fixture
def store(tmp_path):
    store = trajstore.open(tmp_path / "s", "x")
    for episode in range(3):
        append(store, episode)
    return store


def addresses(batches):
    pairs = (zip(x["_episode"].tolist(), x["_start"].tolist(), strict=True) for x in batches)
    return [pair for some in pairs for pair in some]


def starts(dataset, **options):
    return addresses(tn.SliceLoader(dataset, 64, order="sequential", **options))


def chosen(store, dataset_without_where):
    ok = {x.id: dict(enumerate(x["ok"], x.start)) for x in store}
    return [(x, t) for x, t in starts(dataset_without_where) if ok[x][max(t, min(ok[x]))]]


def drawn(dataset, sampler):
    return set(addresses(tn.SliceLoader(dataset, sampler=sampler)))


@pytest.mark.parametrize("seed", range(6))
def test_a_dataset_and_its_priorities_follow_appends_evictions_and_edits(tmp_path, seed):
    rng = np.random.default_rng(seed)
    store = trajstore.open(tmp_path / "s", "x", capacity=70)
    append(store, 0)
    options = {"every": 2, "pad": (seed % 2, 1), "stride": 1 + seed % 3}
    dataset = tn.SliceDataset(store.select("x"), 2, where="ok", **options)
    sampler = tn.PrioritizedSampler(dataset, 2000, num_batches=1, follow=True)
    for episode in range(1, 12):
        append(store, episode, int(rng.integers(12, 30)))
        if episode % 3 == 0:
            store.set_values({episode: {"ok": rng.random(store[episode].length) < 0.5}})
        if episode % 4 == 0:
            store.trim({episode - 1: (store[episode - 1].start + 1, None)})
        expected = chosen(store, tn.SliceDataset(store, 2, **options))
        assert drawn(dataset, sampler) == set(expected)
        assert starts(dataset) == expected


def test_a_running_episode_gives_a_slice_only_when_its_next_step_is_there(tmp_path):
    store = trajstore.open(tmp_path / "s", "x")
    dataset = tn.SliceDataset(store, 2, every=3, next="x", where="ok")
    with store.writer() as writer:
        for step in range(14):
            writer.add({"x": step, "ok": step % 4 != 1}, next={"x": step + 1}, done=step == 13)
            writer.flush()
            last = step - 5 if step < 13 else 10
            expected = [x for x in range(last + 1) if x % 4 != 1]
            assert len(dataset.refresh()) == len(expected)
            for batch in tn.SliceLoader(dataset, 64, order="sequential") if expected else ():
                assert batch["_start"].tolist() == expected
                assert (batch["next"]["x"] == np.minimum(batch["x"] + 3, 14)).all()


@pytest.fixture
def steps_read(monkeypatch):
    """The (episode, step) pairs that are gathered from now on."""
    found, gather = [], Source.gather

    def record(self, state, ids, steps, outs, **options):
        for some in steps:
            found.extend(
                zip(ids.repeat(some.shape[1]).tolist(), some.ravel().tolist(), strict=True)
            )
        gather(self, state, ids, steps, outs, **options)

    monkeypatch.setattr(Source, "gather", record)
    return found


def test_a_refresh_reads_the_column_of_new_steps_only(store, steps_read):
    dataset = tn.SliceDataset(store.filter(lambda table: table.index != 1), 2, where="ok")
    append(store, 3, 5)
    steps_read.clear()
    dataset.refresh()
    assert steps_read == [(3, step) for step in range(5)]


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
def test_only_the_used_steps_are_read(store, steps_read, order):
    list(tn.SliceLoader(tn.SliceDataset(store, 4, every=3, stride=3), 8, order=order))
    assert {step for _, step in steps_read} == set(range(0, 20, 3))


def test_priorities_stay_with_their_slices_when_the_column_changes(store):
    dataset = tn.SliceDataset(store.filter(ids=[0]), 1, where="ok")
    sampler = tn.PrioritizedSampler(dataset, 2000, num_batches=1)
    sampler.update([0, 0], [1, 3], [0, 5])  # Step 3 is left out, and stays so.
    assert {t for _, t in drawn(dataset, sampler)} == {0, 2, 7, 8, 9, 14, 15, 16}
    state = sampler.state_dict()
    store.set_values({0: {"ok": np.arange(20) < 5}})
    resumed = tn.PrioritizedSampler(dataset.refresh(), 2000, num_batches=1)
    resumed.load_state_dict(state)
    for one in (sampler, resumed):
        assert {t for _, t in drawn(dataset, one)} == {0, 2, 3, 4}


def test_a_saved_state_is_refused_by_other_slices(store):
    def loader(**options):
        return tn.SliceLoader(tn.SliceDataset(store, 2, **options), 4, order="shuffled")

    assert "Window(length=2, before=0, after=0, stride=1), " in loader().state_dict()["dataset"]
    first, resumed = loader(where="ok"), loader(where="ok")
    batches = iter(first)
    next(batches)
    state = first.state_dict()
    resumed.load_state_dict(state)
    assert addresses(resumed) == addresses(batches)
    for options in ({}, {"where": "ok", "every": 2}):
        with pytest.raises(ArgumentError, match="another dataset"):
            loader(**options).load_state_dict(state)
    store.set_values({0: {"ok": True}})
    with pytest.raises(ArgumentError, match="other values of 'ok'"):
        loader(where="ok").load_state_dict(state)


def test_workers_follow_a_change_of_the_column(store):
    dataset = tt.SliceDataset(store.select("x"), 2, every=2, where="ok")
    loader = DataLoader(dataset, batch_size=8, num_workers=1, persistent_workers=True)
    for _ in range(2):
        assert addresses(loader) == chosen(store, tn.SliceDataset(store, 2, every=2))
        store.set_values({1: {"ok": False}})
        dataset.refresh()


def test_a_stream_gives_the_slices_of_the_dataset(store, tmp_path):
    options = {"every": 2, "where": "ok", "pad": (1, 1), "offsets": {"x": [0, 2]}}
    store.to_zarr(tmp_path / "a")
    stream = tt.SliceStream(trajstore.stream(tmp_path / "a"), 3, 5, buffer_bytes=0, **options)
    [whole] = tn.SliceLoader(tn.SliceDataset(store, 3, **options), 99, order="sequential")
    assert [row for batch in stream for row in batch["x"].tolist()] == whole["x"].tolist()
    store.set_values({episode: {"ok": False} for episode in range(3)})
    store.to_zarr(tmp_path / "b")
    with pytest.raises(ArgumentError, match="'ok' is false at every start"):
        list(tt.SliceStream(trajstore.stream(tmp_path / "b"), 3, 5, where="ok"))


def test_an_optional_column_that_has_had_no_value_chooses_nothing(tmp_path):
    store = trajstore.open(tmp_path / "s", "x", optional=["ok"])
    store.append({"x": np.arange(4)})
    with pytest.raises(ArgumentError, match="'ok' is false at all 4 starts"):
        tn.SliceDataset(store, 1, where="ok")
    store.append({"x": np.arange(3), "ok": [None, True, False]})
    assert starts(tn.SliceDataset(store, 1, where="ok")) == [(1, 1)]


def test_a_renamed_view_gives_the_column_by_its_new_name_or_leaves_it_out(store):
    views = {"good": store.renamed({"ok": "good"}), "ok": store.select("x").renamed({"x": "y"})}
    datasets = [tn.SliceDataset(view, 2, where=name) for name, view in views.items()]
    append(store, 3)
    for dataset in datasets:
        assert starts(dataset.refresh()) == chosen(store, tn.SliceDataset(store, 2))


def test_slices_that_were_evicted_after_their_draw_are_replaced_by_chosen_ones(tmp_path):
    store = trajstore.open(tmp_path / "s", "x", capacity=40)
    append(store, 0)
    dataset = tt.SliceDataset(store, 2, every=2, where="ok")
    request = next(iter(tt.SliceSampler(dataset, 64, follow=True)))
    for episode in range(1, 4):
        append(store, episode)
    store.compact()
    store.vacuum()
    batch = dataset[request]
    assert batch["_episode"].min() > 0
    assert batch["ok"][:, 0].all()


def test_a_signal_chooses_the_steps_at_which_its_latest_sample_is_true(tmp_path):
    store = trajstore.open(tmp_path / "s", "x", signals={"ok": 0.25})
    ok = trajstore.Signal(times=[0.1, 0.6, 0.8], values=[True, False, True])
    store.append({"time": np.arange(10) / 10, "ok": ok})
    assert [t for _, t in starts(tn.SliceDataset(store, 1, where="ok"))] == [1, 2, 3, 8, 9]


@pytest.mark.parametrize("order", ["shuffled", "blocks"])
def test_frames_and_text_come_at_the_lower_rate(tmp_path, order):
    store = trajstore.open(tmp_path / "s", "x", encodings={"image": trajstore.Png()})
    frames = np.arange(20, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    store.append({"image": frames, "text": [str(step) for step in range(20)]})
    for batch in tn.SliceLoader(tn.SliceDataset(store, 3, every=4), 5, order=order):
        steps = batch["_start"][:, None] + [0, 4, 8]
        assert (batch["image"] == frames[steps]).all()
        assert batch["text"] == steps.astype(str).tolist()


def test_statistics_are_of_the_chosen_slices(store):
    dataset = tn.SliceDataset(store, 3, every=2, where="ok")
    [whole] = tn.SliceLoader(dataset, 99, order="sequential")
    assert np.allclose(dataset.stats("x", per_step=True)["x"]["mean"], whole["x"].mean(axis=0))


def test_next_by_seconds_is_one_used_step_later(tmp_path):
    store, steps = trajstore.open(tmp_path / "s", "x"), np.arange(10)
    store.append({"x": steps, "time": steps / 10}, final={"x": 10, "time": 1.0})
    offsets = {"x": trajstore.Seconds([-0.1, 0])}
    batch = tn.SliceDataset(store, 1, every=3, next="x", offsets=offsets).read([0], [2])
    assert (batch["x"].tolist(), batch["next"]["x"].tolist()) == ([[1, 2]], [[4, 5]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": "okay"}, MissingColumnError, "its bool columns are 'ok'"),
        ({"where": "x"}, ArgumentError, "one bool a step, not int64"),
        ({"where": len}, ArgumentTypeError, "name of a bool column"),
        ({"every": 0}, ArgumentError, "at least 1"),
        ({"every": 1.5}, ArgumentTypeError, "integer"),
        ({"every": 10}, ArgumentError, "which span 21 steps"),
    ],
)
def test_bad_arguments_name_their_cause(store, options, error, message):
    with pytest.raises(error, match=message):
        tn.SliceDataset(store, 3, **options)


def test_mark_active_leaves_out_the_waits_that_quality_finds(tmp_path):
    store = trajstore.open(tmp_path / "s", "x")
    for wait in (0, 3, 40, 100):
        action = np.sin(np.maximum(np.arange(100) - wait, 0) / 10)
        store.append({"action": action, "image": np.zeros((100, 8, 8, 3), np.uint8)})
    store.trim({2: (5, None)})
    before = store.quality()
    store.mark_active()
    assert [int((~x["is_active"]).sum()) for x in store] == [0, 0, before.idle_steps[2], 100]
    assert store.quality().equals(before)
    assert starts(tn.SliceDataset(store, 1, where="is_active"))[200] == (2, 41)
    with pytest.raises(trajstore.errors.SchemaError, match="replace=True"):
        store.mark_active()
    store.mark_active(replace=True)
