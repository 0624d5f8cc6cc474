"""Video and dictionary columns under edits."""

import numpy as np
import pytest

import trajstore
from tests.columns import frames as video
from tests.columns.test_dictionary import ENCODINGS, append, frames
from tests.write.editing.stores import everything
from trajstore._columns import dictionary
from trajstore._format import manifest


def filmed(stored):
    """The frames of the episode with the next tag, as a new column."""
    steps = range(stored.start, stored.start + stored.length + 1)
    rows = video.drawn(stored.attrs["tag"] + 1, steps)
    return trajstore.Episode({"second": rows[:-1]}, {"second": rows[-1]})


def assert_filmed(store):
    for stored in store:
        numbers = stored["number"] + video.number(1, 0)
        assert video.read(stored["second"]).tolist() == numbers.tolist()
        assert video.read(stored.final["second"]) == numbers[-1] + 1


def test_a_trimmed_video_keeps_its_pixels(path):
    store = video.recorded(path, [30, 20])
    store.tag("whole")
    whole, pixels = everything(store), store[0]["camera"]
    store.trim({0: (11, 21), 1: (None, 8)})
    store.rename_columns({"camera": "wrist"})
    for step in (store.refresh, store.compact, store.vacuum):
        step()
        assert np.array_equal(store[0]["wrist"], pixels[11:21])
        assert np.array_equal(store[0].final["wrist"], pixels[21])
    part = store[store.append(store[0][2:5])]
    assert np.array_equal(part["wrist"], pixels[13:16])
    assert np.array_equal(part.final["wrist"], pixels[16])
    assert everything(trajstore.open(path, at="whole")) == whole
    assert store.verify() == []


@pytest.mark.parametrize("target_bytes", [manifest.TARGET_BYTES, 200], ids=["whole", "divided"])
def test_a_video_is_added_beside_dead_rows(path, monkeypatch, target_bytes):
    store = video.recorded(path, [30, 20, 9])
    store.compact()
    store.delete(1)
    store.trim({0: (11, 27)})
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "TARGET_BYTES", target_bytes)
        store.add_columns(filmed, {"second": trajstore.Video()})
    for step in (store.refresh, lambda: store.trim({0: (13, 22)}), store.compact):
        step()
        assert_filmed(trajstore.open(path))
        video.assert_own(store)
    assert store.verify() == []


def test_columns_with_dictionaries_are_trimmed_added_renamed_and_tagged(path, monkeypatch):
    monkeypatch.setattr(dictionary, "TRAINED_BYTES", 32 << 10)
    monkeypatch.setattr(dictionary, "LEAST_BYTES", 100_000)
    store = trajstore.open(path, "x", encodings=ENCODINGS)
    for tag in range(2):
        append(store, 0, tag, 300)
    store.tag("first")
    first = everything(store)
    store.trim({0: (7, 250)})
    store.add_columns(lambda x: {"inverse": ~x["frame"]}, {"inverse": trajstore.ZstdDictionary()})
    store.rename_columns({"frame": "inverse", "inverse": "frame"})
    store.append(store[1])
    for step in (store.refresh, store.compact, store.vacuum):
        step()
        for stored in trajstore.open(path):
            rows = frames(**stored.attrs, length=301)[stored.start :][: stored.length + 1]
            assert np.array_equal(stored["inverse"], rows[:-1])
            assert np.array_equal(stored["frame"], ~rows[:-1])
            assert np.array_equal(stored.final["inverse"], rows[-1])
    assert everything(trajstore.open(path, at="first")) == first
    assert store.verify() == []
