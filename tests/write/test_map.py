import os
import threading
import tracemalloc

import numcodecs
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from zarr.storage import ZipStore

import trajstore
from tests.columns.test_images import pictures, saved
from tests.episodes import (
    assert_same,
    code,
    contents,
    episode,
    filled,
    inventory,
    segment_files,
    stream,
)
from trajstore._columns import stills
from trajstore._format import manifest
from trajstore._write import compaction, jobs


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.traj"


@pytest.mark.parametrize("workers", [1, 2])
def test_none_one_or_several_come_out_in_order(path, out, workers):
    source = filled(path, [4] * 40)
    before = contents(path)

    def fn(stored):
        halves = [{"x": stored["action"][:2] * 2}, {"x": stored["action"][2:] * 2}]
        return [None, halves[0], halves, iter(halves)][stored.id % 4]

    store = source.map(fn, out, workers=workers)
    expected = [(tag, 2 * code(tag, t)) for tag in range(40) for t in (0, 2)[: tag % 4]]
    assert [(x.attrs["tag"], x["x"][0]) for x in store] == expected
    assert store.episode_ids.tolist() == list(range(len(expected)))
    assert contents(path) == before


def test_what_each_kind_of_result_keeps(path, tmp_path):
    source = trajstore.open(path, "x")
    source.append(episode(5, 3, complete=False))
    functions = {
        "mapping": lambda x: {"obs": x["obs"]},
        "union": lambda x: x | {"obs/image": x["action"]},
        "episode": lambda x: trajstore.Episode({"a": [1]}, {"a": 2}),
    }
    kept = {name: source.map(fn, tmp_path / name)[0] for name, fn in functions.items()}
    assert (kept["mapping"].attrs, kept["mapping"].complete) == ({"tag": 5}, False)
    assert_same(kept["mapping"].final, source[0].final)
    assert_same(kept["union"].final, {"obs": {"state": source[0].final["obs"]["state"]}})
    assert (kept["episode"].attrs, kept["episode"].complete, kept["episode"].final) == (
        {},
        True,
        {"a": 2},
    )


def test_max_steps_takes_whole_episodes(path, tmp_path):
    source = filled(path, [4, 4, 4])
    sizes = [len(source.map(dict, tmp_path / str(n), max_steps=n)) for n in (1, 4, 5, 99)]
    assert sizes == [1, 1, 2, 3]


@pytest.fixture
def cameras(path):
    files = [saved(frame, quality=50) for frame in pictures(7)]
    store = trajstore.open(path, "x", encodings={"camera": trajstore.Jpeg(), "touch": "list"})
    store.append({"camera": files[:6], "touch": [[1]] * 6}, {"camera": files[6]})
    return store, files


def test_untouched_frames_are_neither_decoded_nor_encoded(cameras, out, monkeypatch):
    store, files = cameras
    monkeypatch.setattr(stills, "_imagecodecs", None)
    mapped = store.map(lambda x: x | {"more": np.arange(6)}, out).encoded()[0]
    assert [*mapped["camera"], mapped.final["camera"]] == files


def test_frames_that_are_passed_on_keep_their_files(cameras, out):
    store, files = cameras

    def fn(stored):
        frames = stored["camera"]
        frames[4] = 0
        steps = {"top": frames[::2], "small": frames[::2, :8], "touch": stored["touch"][::2]}
        return trajstore.Episode(steps, {"top": stored.final["camera"]})

    mapped = store.map(fn, out, encodings={"top": trajstore.Jpeg(95)})
    assert mapped.encoded()[0]["top"][:2] == [files[0], files[2]]
    assert mapped.encoded()[0].final["top"] == files[6]
    assert (mapped[0]["top"][2].max(), mapped.schema["small"].kind) == (0, "tensor")


def test_a_column_that_is_passed_on_keeps_its_kind(cameras, out):
    assert cameras[0].map(lambda x: {"t": x["touch"]}, out).schema["t"].kind == "list"


def test_a_function_may_reuse_its_buffer(path, out):
    buffer = np.zeros(2, np.int64)
    mapped = filled(path, [2, 2]).map(lambda x: {"x": np.add(x["action"], 0, out=buffer)}, out)
    assert [x["x"][0] for x in mapped] == [0, 100_000]


def test_nothing_is_overwritten(path, tmp_path):
    source = filled(path, [3])
    before = contents(tmp_path)
    for dest in (path, tmp_path):
        for call in (
            source.copy,
            lambda x: source.map(dict, x),
            lambda x: trajstore.merge([source], x),
            source.to_zarr,
            source.to_parquet,
        ):
            with pytest.raises(FileExistsError):
                call(dest)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: x["action"], "episode 0 .*not a ndarray"),
        (lambda x: {"x": np.zeros((2, x.length))}, "episode 1 .*shape"),
        (lambda x: x["absent"], "episode 0 .*no column 'absent'"),
        (lambda x: os._exit(1) if x.id else x, "killed"),
    ],
)
def test_bad_results_name_their_episode(path, out, fn, message):
    with pytest.raises(trajstore.Error, match=message):
        filled(path, [3, 4]).map(fn, out, workers=2)


def test_memory_is_bounded_when_one_episode_gives_many(path, out, monkeypatch, no_sync):
    monkeypatch.setattr(manifest, "TARGET_BYTES", 1 << 20)
    source = filled(path, [2])
    tracemalloc.start()
    mapped = source.map(lambda _: ({"x": np.full((10, 10_000), i)} for i in range(200)), out)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert mapped[199]["x"][0, 0] == 199
    assert peak < 200 * 800_000 / 5


def test_merging_deleting_and_appending_equal_a_list(path, tmp_path):
    first, second = filled(path, [2, 3]), trajstore.open(tmp_path / "second", "x")
    second.extend([episode(7, 4), episode(8, 5, complete=False)])
    merged = trajstore.merge([first, second.path], tmp_path / "merged")
    trajstore.merge([merged, first.filter(ids=[1])], tmp_path / "again")
    store = trajstore.open(tmp_path / "again", "a")
    store.delete(2)
    store.append(episode(9, 1))
    assert [x[0] for x in inventory(store)] == [0, 1, 8, 1, 9]
    assert not store[3].complete
    with pytest.raises(trajstore.SchemaError, match="disagree on the columns 'note'"):
        trajstore.merge([first, second.drop("note")], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_a_copy_keeps_ids_and_settings(path, out, tmp_path):
    source = filled(path, [2, 3, 4, 5], capacity=100)
    source.delete([0, 3])
    assert inventory(source.copy(out)) == inventory(source)
    copy = trajstore.open(out, "a")
    assert (copy.append(episode(0, 1)), copy.episode_ids.tolist(), copy.capacity) == (
        4,
        [1, 2, 4],
        100,
    )
    assert source.filter(ids=[2]).copy(tmp_path / "part")[0].attrs == {"tag": 2}
    assert len(trajstore.open(tmp_path / "empty", "x").copy(tmp_path / "empty2")) == 0


def test_steps_keep_their_numbers_in_a_result_of_the_same_length(path, tmp_path, monkeypatch):
    source = trajstore.open(path, "x", capacity=12)
    with source.writer() as writer:
        stream(writer, 0, 0, 20, done=True)
    monkeypatch.setattr(manifest, "TARGET_BYTES", 5000)  # So that the episode is split.
    passed_on = [
        source.filter(ids=[0]).copy(tmp_path / "copy"),
        trajstore.merge([source], tmp_path / "merge"),
        source.map(lambda x: x | {"action": x["action"]}, tmp_path / "map"),
    ]
    for store in passed_on:
        assert inventory(store) == [(0, 8, 20, True)]
    assert source.map(lambda x: {"x": x["action"][::2]}, tmp_path / "half")[0].start == 0


def codecs_of(path, column):
    groups = (zarr.open_group(ZipStore(file, mode="r"), mode="r") for file in segment_files(path))
    return {
        group.attrs["trajstore"]["columns"][column]["steps"]["codecs"][0]["id"] for group in groups
    }


def test_a_job_that_compacts_on_its_way_keeps_its_codec(path, out, monkeypatch, no_sync):
    monkeypatch.setattr(jobs, "SAVE_SECONDS", -1)
    monkeypatch.setattr(compaction, "FAN_IN", 3)
    source = trajstore.open(path, "x")
    source.extend({"x": np.full((50, 8), tag)} for tag in range(7))
    source.map(dict, out, encodings={"x": numcodecs.Zlib()})
    assert (len(segment_files(out)) < 7, codecs_of(out, "x")) == (True, {"zlib"})


def test_a_copy_of_a_view_keeps_the_encodings_and_changes_no_value(path, out):
    frames, exact = pictures(4), np.linspace(0, 1, 4)
    columns = {"camera": frames, "x": exact, "y": np.zeros((4, 99)), "left out": exact}
    trajstore.open(path, "x", encodings={"camera": trajstore.Png()}).append(columns)
    encodings = {"camera": trajstore.Jpeg(40), "x": numcodecs.Quantize(1, "f8")}
    encodings |= {"y": numcodecs.Zlib(), "left out": None}
    source = trajstore.open(path, "a", encodings=encodings)
    source.append(columns)
    view = source.drop("left out")
    copy = view.copy(out)
    assert_same([x.read() for x in copy.encoded()], [x.read() for x in view.encoded()])
    copy = trajstore.open(out, "a", trusted=True)
    copy.append(view[0].read())
    assert_same(copy.encoded()[2].read(), view.encoded()[1].read())
    assert codecs_of(out, "y") == {"zlib"}


def test_a_store_is_copied_while_it_is_written(path, tmp_path, no_sync):
    source = filled(path, [3])
    stale = trajstore.open(path)
    writer = threading.Thread(target=lambda: [source.append(episode(t, 3)) for t in range(1, 150)])
    writer.start()
    copies = [trajstore.open(path).copy(tmp_path / str(number)) for number in range(8)]
    writer.join()
    for copy in [*copies, stale.copy(tmp_path / "stale")]:
        assert inventory(copy) == [(tag, 0, 3, True) for tag in range(len(copy))]
        assert len(copy)
        assert copy.verify() == []


def test_damage_is_not_copied(path, out):
    source = filled(path, [3])
    segment_files(path)[0].write_bytes(b"?")
    with pytest.raises(trajstore.CorruptionError, match="damaged"):
        source.copy(out)
    trajstore.remove(out)
    assert not out.exists()


def test_only_stores_are_removed(path, tmp_path):
    filled(path, [3])
    for name in ("notes.txt", "upload.tmp"):
        (path / "log" / name).write_text("mine")
    for other in (tmp_path, tmp_path / "absent", path / "log/notes.txt"):
        with pytest.raises(FileNotFoundError, match="not a store"):
            trajstore.remove(other)
    trajstore.remove(path)
    assert sorted(map(str, contents(path))) == ["log/notes.txt", "log/upload.tmp"]


def test_zarr_is_exported_as_diffusion_policy_reads_it(path, tmp_path):
    view = filled(path, [3, 4, 5]).filter(ids=[0, 2])
    view.to_zarr(tmp_path / "x.zarr")
    root = zarr.open_group(tmp_path / "x.zarr", mode="r", zarr_format=2)
    assert_same(root["meta/episode_ends"][:], np.array([3, 8]))
    assert sorted(root["data"].array_keys()) == [
        "action",
        "note",
        "obs_image",
        "obs_state",
        "reward",
    ]
    assert_same(root["data/obs_image"][3:], view[2]["obs/image"])
    back = trajstore.import_dataset(tmp_path / "x.zarr", tmp_path / "back")
    assert back[1]["note"] == view[2]["note"]


def test_an_export_writes_zeros_and_refuses_what_it_cannot_hold(store, tmp_path):
    store.append({"x": torch.zeros(3, dtype=torch.bfloat16), "info": [{}] * 3})
    with pytest.raises(ValueError, match="leave out 'info'"):
        store.to_zarr(tmp_path / "x.zarr")
    store.drop("info").to_zarr(tmp_path / "x.zarr")
    assert_same(next(iter(trajstore.stream(tmp_path / "x.zarr")))["x"], np.zeros(3, np.float32))


def test_parquet_has_every_column(cameras, tmp_path):
    store, files = cameras
    store.to_parquet(tmp_path / "x.parquet")
    expected = {"episode": [0] * 6, "step": list(range(6)), "camera": files[:6], "touch": [[1]] * 6}
    expected["next/camera"] = files[1:]
    assert pq.read_table(tmp_path / "x.parquet").to_pydict() == expected
