import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import trajstore
from tests.episodes import assert_holds, assert_same, code, columns, episode, filled
from trajstore._columns.schema import flatten, nest
from trajstore._format import manifest, tensor_arrays
from trajstore.torch import SliceDataset


def expected_batch(lengths, addresses, length, offsets=None, next=()):
    """The formulas of the manual, one value at a time. An episode's tag is its id."""
    rows = {}
    for tag, start in addresses:
        total = lengths[tag]
        row = {"_episode": tag, "_start": start, "_length": total}
        row["_mask"] = [0 <= start + step < total for step in range(length)]
        for name in flatten(columns(0, [])):
            last = total if name.startswith("obs/") else total - 1
            times = start + np.array((offsets or {}).get(name, range(length)))
            row[name] = flatten(columns(tag, times.clip(0, last)))[name]
            if name in next:
                row[f"next/{name}"] = flatten(columns(tag, (times + 1).clip(0, last)))[name]
            if name in (offsets or {}):
                row[f"_masks/{name}"] = (times >= 0) & (times <= last)
        for name, value in row.items():
            rows.setdefault(name, []).append(value)
    return nest({k: v if k == "note" else torch.tensor(np.array(v)) for k, v in rows.items()})


@given(st.data())
def test_every_read_agrees_with_a_plain_list(data):
    draw = data.draw
    lengths = draw(st.lists(st.integers(1, 90), min_size=1, max_size=6))
    complete = [draw(st.booleans()) for _ in lengths]
    episodes = [episode(*one) for one in zip(range(9), lengths, complete, strict=False)]
    length, stride = draw(st.integers(1, max(lengths))), draw(st.integers(1, 4))
    before, after = (draw(st.integers(0, length - 1)) for _ in range(2))
    steps = st.lists(st.integers(-40, 40), min_size=1, max_size=5)
    offsets = draw(st.dictionaries(st.sampled_from(["obs/image", "action", "note"]), steps))
    following = draw(st.sets(st.sampled_from(["obs/image", "obs/state"])))
    addresses = [
        (tag, start)
        for tag, total in enumerate(lengths)
        for start in range(-before, total - length + after * complete[tag] + 1, stride)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(
            manifest, "TARGET_BYTES", draw(st.sampled_from([9_000, 60_000, 1 << 26]))
        ),
        mock.patch.object(tensor_arrays, "TASK_BYTES", draw(st.sampled_from([1, 50_000, 1 << 21]))),
    ):
        trajstore.open(folder, "x").extend(episodes)
        store = trajstore.open(folder, cache_bytes=draw(st.sampled_from([0, 20_000, 1 << 30])))
        for tag, total in enumerate(lengths):
            assert_holds(store[tag], tag, total)
            first, last = sorted(draw(st.integers(0, total)) for _ in range(2))
            assert_same(store[tag].read(first, last), columns(tag, range(first, last)))
        actions = np.concatenate([one["action"] for one in episodes])
        assert_same(store.to_pandas().action.to_numpy(), actions)
        assert_same(store.to_arrow().read_all()["action"].to_numpy(), actions)
        assert list(store.episodes().complete) == complete

        options = {"offsets": offsets, "next": following}
        dataset = SliceDataset(store, length, pad=(before, after), stride=stride, **options)
        assert len(dataset) == len(addresses)
        for _ in range(2):
            picks = draw(st.lists(st.integers(0, len(addresses) - 1), min_size=1, max_size=8))
            chosen = [addresses[pick] for pick in picks]
            expected = expected_batch(lengths, chosen, length, **options)
            assert_same(torch.utils.data.default_collate(dataset.__getitems__(picks)), expected)
            assert_same(dataset.read(*zip(*chosen, strict=True)), expected)


def test_the_last_step_is_drawn(path):
    dataset = SliceDataset(filled(path, [5]), 4)
    assert [one["action"].tolist() for one in dataset] == [[0, 1, 2, 3], [1, 2, 3, 4]]
    assert dataset[-1]["_start"] == 1


def test_short_episodes_are_counted_and_explained(path):
    store = filled(path, [2, 10])
    dataset = SliceDataset(store, 4)
    assert len(dataset) == 7
    assert "1 of them too short" in repr(dataset)
    with pytest.raises(ValueError, match=r"length 4.*longest.* 2 steps.*pad="):
        SliceDataset(store.filter(ids=[0]), 4)


def test_padding_repeats_the_ends_and_is_masked(path):
    slices = list(SliceDataset(filled(path, [5]), 4, pad=(1, 2)))
    assert len(slices) == 5
    assert (slices[0]["action"].tolist(), slices[4]["action"].tolist()) == (
        [0, 0, 1, 2],
        [3, 4, 4, 4],
    )
    assert (slices[0]["_mask"].tolist(), slices[4]["_mask"].tolist()) == (
        [0, 1, 1, 1],
        [1, 1, 0, 0],
    )


def test_stored_flags_are_never_rewritten(store):
    store.append({"truncated": [False, False, False], "terminated": [False, False, True]})
    batch = SliceDataset(store, 2).read([0, 0], [0, 1])
    assert (batch["truncated"].any(), batch["terminated"].tolist()) == (False, [[0, 0], [0, 1]])


def test_only_the_chunks_that_are_asked_for_are_read(path, ranges_read):
    store = trajstore.open(path, "x", cache_bytes=0)
    images = np.random.default_rng(0).integers(256, size=(60, 700, 700), dtype=np.uint8)
    store.append({"image": images, "action": np.arange(60)})
    SliceDataset(store, 50, offsets={"image": [0]})[3]
    assert 1 < sum(size for *_, size in ranges_read) / images[0].nbytes < 1.1
    ranges_read.clear()
    SliceDataset(store.select("action"), 50)[3]
    assert sum(size for *_, size in ranges_read) < 1000


def test_the_narrowest_columns_are_cached_within_the_budget(path, ranges_read):
    filled(path, [500, 500])
    store = trajstore.open(path, cache_bytes=100_000)
    SliceDataset(store, 500).read([0, 1], [0, 0])
    ranges_read.clear()
    SliceDataset(store.drop("obs/image", "note"), 4).read([0, 1], [5, 300])
    assert not ranges_read
    SliceDataset(store, 4).read([0, 1], [5, 300])
    assert ranges_read


def test_changing_a_batch_changes_nothing_else(path):
    dataset = SliceDataset(filled(path, [9]), 4, next="obs")
    first = dataset.read([0], [2])
    for name in ("action", "obs/state", "_episode", "_length"):
        flatten(first)[name].fill_(-1)
    expected = expected_batch([9], [(0, 2)], 4, next=["obs/state", "obs/image"])
    assert_same(first["next"], expected["next"])
    assert_same(dataset.read([0], [2]), expected)


@pytest.mark.parametrize("cache_bytes", [0, 8000, 1 << 30])
def test_refresh_follows_a_growing_store(path, cache_bytes):
    store = trajstore.open(path, "x", cache_bytes=cache_bytes)
    dataset = SliceDataset(store, 3, next="obs")
    for tag in range(25):
        store.append(episode(tag, 10))
        assert (len(dataset), len(dataset.refresh())) == (8 * tag, 8 * tag + 8)
        batch = dataset.read(range(tag + 1), [7] * (tag + 1))
        assert_same(batch["next"]["obs"]["state"][:, 2, 0], code(np.arange(tag + 1), 10) * 1.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length must be at least 1"),
        ({"length": 2.0}, "length must be an integer"),
        ({"pad": (0, 4)}, "each from 0 to 3"),
        ({"pad": 1}, r"\(before, after\)"),
        ({"stride": 0}, "stride"),
        ({"next": ["action"]}, "'action' was stored without final="),
        ({"next": ["nothing"]}, "no column 'nothing'"),
        ({"offsets": {"nothing": [0]}}, "no column 'nothing'"),
        ({"offsets": {"action": []}}, "at least one step"),
        ({"offsets": {"action": [0.5]}}, "integers"),
    ],
)
def test_bad_arguments_are_named(path, options, message):
    with pytest.raises(trajstore.Error, match=message):
        SliceDataset(filled(path, [5]), **{"length": 4} | options)


def test_bad_addresses_are_named(path):
    dataset = SliceDataset(filled(path, [5]), 2)
    assert dataset.read([0], [5])["obs"]["state"][0, 0, 0] == 5
    assert dataset.read([], [])["action"].shape == (0, 2)
    for ids, starts, message in [
        ([1], [0], "no episode 1"),
        ([0], [6], "misses"),
        ([0], [], "1 ep"),
    ]:
        with pytest.raises(trajstore.Error, match=message):
            dataset.read(ids, starts)
