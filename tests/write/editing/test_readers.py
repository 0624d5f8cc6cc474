"""Snapshots and loaders beside edits."""

import pickle
from itertools import islice

import numpy as np
import pytest
from torch.utils.data import DataLoader

import trajstore
from tests.episodes import code, filled
from tests.write.editing.stores import ADDED, added, everything
from trajstore.torch import PrioritizedSampler, SliceDataset, SliceLoader, SliceSampler

EDITS = {
    "set_attrs": lambda store: store.set_attrs({0: {"a": 1}}),
    "trim": lambda store: store.trim({0: (2, 5), 2: (5, 9)}),
    "add": lambda store: store.add_columns(added()),
    "replace": lambda store: store.add_columns(added("action"), replace=True),
    "drop": lambda store: store.drop_columns("action"),
    "swap": lambda store: store.rename_columns({"action": "reward", "reward": "action"}),
    "restore": lambda store: store.restore(2),
}
caches = pytest.mark.parametrize("cache_bytes", [0, 1 << 20])


def offsets(batch, name="action"):
    """What the values of a column add to their codes."""
    steps = batch["_start"].numpy()[:, None] + np.arange(batch["_mask"].shape[1])
    codes = code(batch["_episode"].numpy()[:, None], steps)
    assert (batch["obs"]["state"][..., 0].numpy() == codes).all()
    return set((batch[name].numpy() - codes).ravel().tolist())


def addresses(batch):
    return set(zip(batch["_episode"].tolist(), batch["_start"].tolist(), strict=True))


@caches
@pytest.mark.parametrize("edit", EDITS)
def test_snapshots_and_loaders_keep_what_they_had(path, store, edit, cache_bytes):
    store = trajstore.open(path, "a", cache_bytes=cache_bytes)
    before, views = everything(store), [store.drop(), trajstore.open(path)]
    loaders = [SliceLoader(SliceDataset(view, 2, next="obs"), 500) for view in views]
    loops, every = list(map(iter, loaders)), addresses(loaders[0].sample(500))
    for step in (EDITS[edit], trajstore.Store.compact):
        step(store)
        for view, loop, loader in zip(views, loops, loaders, strict=True):
            assert everything(view) == everything(pickle.loads(pickle.dumps(view))) == before
            for batch in (next(loop), loader.sample(500)):
                assert (offsets(batch), addresses(batch)) == ({0}, every)
    assert everything(views[0].refresh()) == everything(store) != before
    for loop in loops:
        loop.close()


@pytest.mark.parametrize("edit", ["trim", "replace", "drop"])
def test_a_snapshot_whose_rows_were_moved_before_the_edit_keeps_them_too(path, store, edit):
    view, before = trajstore.open(path), everything(store)
    for step in (trajstore.Store.compact, EDITS[edit], trajstore.Store.compact):
        step(store)
    assert everything(view) == before


def test_a_snapshot_keeps_steps_that_went_came_back_moved_and_went_again(path, store):
    view, before = trajstore.open(path), everything(store)
    number = store.history().number.max()
    store.delete(0)
    store.restore(number)
    store.compact()
    store.delete(0)
    assert everything(view) == before


@pytest.mark.parametrize(("edit", "cause"), [("trim", "episodes 0"), ("replace", "'action'")])
def test_after_a_vacuum_a_snapshot_says_what_is_gone(path, store, edit, cause):
    store.add_columns(added("action", 2), replace=True)
    view = trajstore.open(path)
    for step in (EDITS[edit], trajstore.Store.compact, trajstore.Store.vacuum):
        step(store)
    with pytest.raises(trajstore.MissingEpisodeError, match=f"{cause}.*refresh"):
        view[0]["action"]
    assert view[1]["obs/state"][0, 0] == code(1, 0)


@caches
def test_a_refresh_never_gives_a_stale_value_under_a_name_used_again(path, store, cache_bytes):
    reader = trajstore.open(path, cache_bytes=cache_bytes)
    dataset = SliceDataset(reader.select("obs", "action"), 2)
    store.tag("first")
    steps = [
        (lambda: None, 0),
        (lambda: store.add_columns(added("action", 1), replace=True), 1),
        (lambda: (store.drop_columns("action"), store.add_columns(added("action", 2))), 2),
        (lambda: store.add_columns(added("other", 3)), 2),
        (lambda: store.rename_columns({"action": "other", "other": "action"}), 3),
        (lambda: store.restore("first"), 0),
        (lambda: (store.add_columns(added("action", 4), replace=True), store.compact()), 4),
    ]
    for step, times in steps:
        step()
        loader = SliceLoader(dataset.refresh(), 100)
        for _ in range(3):
            assert offsets(loader.sample(100)) == {times * ADDED}
        assert reader.refresh()[0]["action"][0] == times * ADDED


def test_text_under_a_name_used_again_is_not_stale(store):
    loader = SliceLoader(SliceDataset(store, 1), 20, follow=True)
    assert loader.sample(20)["note"][0][0].startswith("é")
    store.add_columns(lambda stored: {"note": ["new"] * stored.length}, replace=True)
    assert loader.sample(20)["note"] == [["new"]] * 20


def following(path, kind, cache_bytes, follow=True):
    dataset = SliceDataset(trajstore.open(path, cache_bytes=cache_bytes), 2, next="obs/state")
    if kind == "threads":
        return SliceLoader(dataset, 100, follow=follow)
    sampler = SliceSampler(dataset, 100, follow=follow)
    return DataLoader(dataset, sampler=sampler, batch_size=None, num_workers=2)


@caches
@pytest.mark.parametrize("kind", ["threads", "workers"])
def test_a_loader_that_follows_moves_on_by_whole_batches(path, store, kind, cache_bytes):
    loop = iter(following(path, kind, cache_bytes))
    assert offsets(next(loop)) == {0}
    for times in (1, 2):
        store.trim({2: (2 * times, 9)})
        store.add_columns(added("action", times), replace=True)
        store.rename_columns({"note" if times == 1 else "text1": f"text{times}"})
        store.compact()
        store.vacuum()
        batches = list(islice(loop, 12 if kind == "workers" else 100))
        found = [offsets(batch) for batch in batches]
        assert all(x in ({(times - 1) * ADDED}, {times * ADDED}) for x in found)
        assert (found[-1], f"text{times}" in batches[-1]) == ({times * ADDED}, True)
        assert min(start for key, start in addresses(batches[-1]) if key == 2) >= 2 * times


@caches
def test_workers_that_do_not_follow_keep_what_they_had(path, store, cache_bytes):
    loop = iter(following(path, "workers", cache_bytes, follow=False))
    for edit in ("replace", "trim", "swap"):
        assert offsets(next(loop)) == {0}
        EDITS[edit](store)
    store.compact()
    assert [offsets(batch) for batch in islice(loop, 10)] == [{0}] * 10


def test_a_view_of_a_column_that_is_gone_says_so_when_refreshed(store):
    chosen, others = store.select("action"), store.drop("action")
    store.drop_columns("action")
    assert list(others.refresh().schema) == list(store.schema)
    with pytest.raises(KeyError, match="action"):
        chosen.refresh()[0]


def prioritized(store, **options):
    dataset = SliceDataset(store, 2, **options)
    sampler = PrioritizedSampler(dataset, 1, follow=True)
    loader = SliceLoader(dataset, sampler=sampler)
    sampler.update(*zip(*addresses(loader.sample(2000)), strict=True), 0.0)
    return sampler, loader


@pytest.mark.parametrize("edit", EDITS)
def test_priorities_survive(store, edit):
    sampler, loader = prioritized(store)
    sampler.update([0, 1], [3, 4], [1.0, 1.0])
    for step in (EDITS[edit], trajstore.Store.compact):
        step(store)
        assert addresses(loader.sample(200)) == {(0, 3), (1, 4)}


def test_a_priority_moves_to_the_nearest_later_start_when_a_trim_shifts_the_stride(path):
    store = filled(path, [20, 20])
    sampler, loader = prioritized(store, stride=4)
    sampler.update([0, 0, 1], [0, 8, 8], 1.0)
    store.trim({0: (5, None)})
    assert addresses(loader.sample(200)) == {(0, 9), (1, 8)}
    sampler.update([0, 0, 0], [8, 9, 13], [1.0, 0, 1])
    assert addresses(loader.sample(200)) == {(0, 13), (1, 8)}


def test_slices_that_a_restore_brings_back_are_new_and_take_no_others_priority(path):
    store = filled(path, [6, 6])
    store.tag("whole")
    store.trim({1: (0, 1)})
    store.tag("too short")
    store.restore("whole")
    store.trim({1: (3, 6)})
    sampler, loader = prioritized(store)
    sampler.update([0], [1], 1.0)
    store.restore("too short")
    assert addresses(loader.sample(200)) == {(0, 1)}
    store.restore("whole")
    assert addresses(loader.sample(500)) == {(0, 1), *((1, start) for start in range(5))}
