"""`ZstdDictionary` saves space, is trained rarely, and is copied into each file that needs it."""

import json
import pickle
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import pytest

import trajstore
from tests.episodes import segment_files
from tests.format.test_compiled import compiled_alone
from tests.format.test_other_readers import validate
from trajstore._columns import dictionary
from trajstore._format import compiled
from trajstore.torch import SliceDataset, SliceLoader

ENCODINGS = {"frame": trajstore.ZstdDictionary()}


@pytest.fixture(autouse=True)
def _small_dictionaries(monkeypatch, no_sync):
    monkeypatch.setattr(dictionary, "TRAINED_BYTES", 32 << 10)
    monkeypatch.setattr(dictionary, "LEAST_BYTES", 100_000)


@pytest.fixture
def trainings():
    with mock.patch.object(dictionary, "train", wraps=dictionary.train) as spy:
        yield spy


def frames(game, tag, length=600):
    """Frames that each show one of a game's few backgrounds, and begin with their (tag, step)."""
    backgrounds = np.random.default_rng(game).integers(256, size=(5, 2048), dtype=np.uint8)
    rows = backgrounds[np.random.default_rng(tag).integers(5, size=length)]
    rows[:, :4].view(np.uint16)[:] = np.stack([np.full(length, tag), np.arange(length)], axis=1)
    return rows


def append(store, game, tag, length=600):
    rows = frames(game, tag, length + 1)
    store.append({"frame": rows[:-1]}, {"frame": rows[-1]}, {"game": game, "tag": tag})


def check(store):
    for stored in store:
        rows = frames(**stored.attrs, length=stored.length + 1)
        assert np.array_equal(stored["frame"], rows[:-1])
        assert np.array_equal(stored.final["frame"], rows[-1])
    assert len(store)
    assert store.verify() == []


def entries(path):
    manifests = (json.loads(zipfile.ZipFile(x).read("zarr.json")) for x in segment_files(path))
    return [x["attributes"]["trajstore"]["columns"]["frame"]["steps"] for x in manifests]


def digests(path):
    return [entry.get("dictionary", {}).get("sha256") for entry in entries(path)]


def test_a_dictionary_is_trained_once_and_again_only_when_it_stops_paying(
    path, tmp_path, trainings
):
    for tag, game in enumerate([0, 0, 0, 1, 1]):
        append(trajstore.open(path, "a", encodings=None if tag else ENCODINGS), game, tag)
    first, *_, last = digests(path)
    assert (digests(path), trainings.call_count) == ([first] * 3 + [last] * 2, 2)
    plain = trajstore.open(tmp_path / "plain", "x")
    plain.extend(trajstore.open(path))
    sizes = [sum(x.stat().st_size for x in segment_files(y)) for y in (path, tmp_path / "plain")]
    assert sizes[0] < sizes[1] / 2
    validate(path)


@pytest.mark.parametrize("is_compiled", [False, trajstore.compiled])
def test_a_column_reads_after_its_dictionarys_first_file_is_gone(path, monkeypatch, is_compiled):
    monkeypatch.setattr(compiled, "IN_USE", is_compiled)
    store = trajstore.open(path, "x", encodings=ENCODINGS)
    for tag, game in enumerate([0, 0, 1]):
        append(store, game, tag)
    store.delete([0])
    store.vacuum()
    check(pickle.loads(pickle.dumps(trajstore.open(path))))
    dataset = SliceDataset(trajstore.open(path, cache_bytes=0), 7, next="frame")
    batch = SliceLoader(dataset, 50).sample()
    stamps = batch["next"]["frame"].numpy()[:, 0, :4].view(np.uint16)
    assert np.array_equal(stamps.T, [batch["_episode"], batch["_start"] + 1])


@pytest.mark.skipif(not trajstore.compiled, reason="the compiled gather is not in use")
def test_the_compiled_gather_decodes_with_a_dictionary(path):
    append(trajstore.open(path, "x", encodings=ENCODINGS), 0, 0)
    assert all(digests(path))
    with compiled_alone():
        check(trajstore.open(path))


def test_small_appends_get_a_dictionary_as_they_are_merged(path):
    store = trajstore.open(path, "x", encodings=ENCODINGS)
    for tag in range(16):
        assert not tag or not any(digests(path))
        append(store, 0, tag, length=60)
    assert all(digests(path))
    check(store)


def test_data_that_no_dictionary_helps_goes_without_and_is_rarely_tried(path, trainings):
    store, rng = trajstore.open(path, "x", encodings=ENCODINGS), np.random.default_rng(0)
    for _ in range(12):
        store.append({"frame": rng.integers(256, size=(100, 2048), dtype=np.uint8)})
    assert not any(digests(path))
    assert trainings.call_count <= 4


@pytest.mark.parametrize("workers", [1, 2])
def test_jobs_writers_and_copies_use_a_dictionary(store, tmp_path, workers):
    for tag in range(4):
        append(store, 0, tag)
    mapped = store.map(lambda x: x, tmp_path / "mapped", encodings=ENCODINGS, workers=workers)
    for made in (mapped, mapped.copy(tmp_path / "a"), mapped.drop().copy(tmp_path / "b")):
        check(made)
        assert all(digests(tmp_path / made.path))
    recorded = trajstore.open(tmp_path / "recorded", "x", encodings=ENCODINGS)
    with recorded.writer() as writer:
        writer.extend({"frame": frames(0, 0)}, done=np.arange(600) == 599)
    assert np.array_equal(recorded[0]["frame"], frames(0, 0))
    assert all(digests(tmp_path / "recorded"))


def test_a_damaged_copy_is_named_and_does_not_stop_appends(path):
    store = trajstore.open(path, "x", encodings=ENCODINGS)
    for tag in range(2):
        append(store, 0, tag)
    file, at = segment_files(path)[1], entries(path)[1]["dictionary"]["offset"] + 99
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match=rf"{file.name}.*its dictionary"):
        trajstore.open(path)[1]["frame"]
    [problem] = trajstore.open(path).verify()
    assert (problem.file, problem.episodes) == (f"segments/{file.name}", (1,))
    store = trajstore.open(path, "a")
    append(store, 0, 2)
    assert np.array_equal(store[2]["frame"], frames(0, 2, 601)[:-1])


def test_zarr_finds_the_codec_by_itself(path):
    append(trajstore.open(path, "x", encodings=ENCODINGS), 0, 3)
    program = (
        "import sys, zarr; group = zarr.open_group(zarr.storage.ZipStore(sys.argv[1]), mode='r');"
        "sys.stdout.buffer.write(group['frame'][:].tobytes())"
    )
    read = subprocess.check_output([sys.executable, "-c", program, *segment_files(path)])
    assert all(digests(path))
    assert read == frames(0, 3, 601)[:-1].tobytes()


def test_a_dictionary_is_a_feature_and_only_for_tensors(path, tmp_path):
    append(trajstore.open(path, "x", encodings=ENCODINGS), 0, 0, length=3)
    assert b'"features":["zstd-dictionary"]' in max((path / "log").glob("*.arrow")).read_bytes()
    with pytest.raises(trajstore.SchemaError, match="frame"):
        trajstore.open(tmp_path / "text", "x", encodings=ENCODINGS).append({"frame": ["a"]})
