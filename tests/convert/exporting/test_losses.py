"""Every export keeps a value, names it as lost, or refuses; and damage to one is noticed."""

import errno
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import zarr

import trajstore
from tests.convert.exporting.robots import CAMERA, frames, joined
from tests.episodes import assert_same, code
from trajstore._read import selection
from trajstore._read.source import Source

FORMATS = ["parquet", "zarr", "lerobot", "minari"]


def export(view, form, dest):
    getattr(view, f"to_{form}")(dest, **{"fps": 10} if form == "lerobot" else {})
    return dest


def episode(tag, length, **keywords):
    values = code(tag, range(length + 1))
    columns = {"observation": values[:-1, None] + [0.0, 0.5], "action": values[:-1]}
    columns["reward"] = np.ones(length)
    return trajstore.Episode(columns, {"observation": values[-1] + np.array([0, 0.5])}, **keywords)


@pytest.fixture
def ray_blocks(monkeypatch):
    """Makes `to_ray` give the list of its blocks, without a cluster."""

    def numbers(count, override_num_blocks):
        def map_batches(read, batch_size):
            return [read({"id": [number]}) for number in range(count)]

        return SimpleNamespace(map_batches=map_batches)

    data = SimpleNamespace(range=numbers)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(data=data))
    monkeypatch.setitem(sys.modules, "ray.data", data)


@pytest.mark.parametrize("form", ["parquet", "zarr", "minari"])
def test_final_values_come_back(store, tmp_path, monkeypatch, form):
    monkeypatch.setattr(selection, "BLOCK_BYTES", 500)
    store.extend(episode(tag, length) for tag, length in enumerate([9, 1, 4, 7]))
    store.trim({3: (2, 5)})
    view = store.filter(ids=[0, 1, 3])
    back = trajstore.import_dataset(export(view, form, tmp_path / f"a.{form}"), tmp_path / "back")
    for ours, theirs in zip(view, back, strict=True):
        assert_same(theirs["observation"], ours["observation"])
        assert_same(theirs.final["observation"], ours.final["observation"])


@pytest.mark.parametrize("form", ["parquet", "zarr"])
def test_final_text_of_another_length_comes_back(store, tmp_path, form):
    store.append({"observation": ["a", "b"], "action": [1, 2]}, {"observation": "the end"})
    [back] = trajstore.stream(export(store, form, tmp_path / f"a.{form}"))
    assert (back["observation"], back.final["observation"]) == (["a", "b"], "the end")


def test_final_values_that_no_longer_fit_the_episodes_are_left_out(store, tmp_path, caplog):
    store.extend([episode(0, 3), episode(1, 3)])
    root = zarr.open_group(export(store, "zarr", tmp_path / "a.zarr"))
    root["meta/episode_ends"].resize((1,))
    assert [x.final for x in trajstore.stream(tmp_path / "a.zarr")] == [{}, {}]
    assert "Left out" in caplog.text


def test_next_values_take_no_columns_name(store, tmp_path, ray_blocks):
    store.append({"x": [1, 2], "next": {"x": [7, 7]}}, {"x": 3})
    table = pq.read_table(export(store, "parquet", tmp_path / "a.parquet")).to_pydict()
    [block] = store.to_ray()
    for columns in (table, block):
        assert (list(columns["next/x"]), list(columns["_next/x"])) == ([7, 7], [2, 3])


def test_parquet_keeps_a_videos_pixels(path, tmp_path):
    store, pixels = trajstore.open(path, "x", encodings={CAMERA: trajstore.Video()}), frames(0, 12)
    store.append({CAMERA: pixels[:-1], "action": np.arange(11)}, {CAMERA: pixels[-1]})
    back = trajstore.import_dataset(
        export(store, "parquet", tmp_path / "a.parquet"), tmp_path / "b"
    )
    assert_same(joined(back, CAMERA), joined(store, CAMERA))
    assert_same(back[0].final[CAMERA], store[0].final[CAMERA])


@pytest.mark.parametrize("form", [*FORMATS, "ray"])
def test_what_a_format_cannot_hold_is_named(path, tmp_path, caplog, ray_blocks, form):
    store = trajstore.open(path, "x", capacity=30)
    with store.writer() as writer:
        for step in range(50):
            half = torch.tensor(1, dtype=torch.bfloat16)
            row = {"observation": step, "action": 0, "reward": 1.0, "half": half}
            writer.add(row, done=False, next={"observation": step + 1})
            if step % 10 == 9:
                writer.flush()
    store.set_attrs({0: {"a/b": 1}})
    store.set_metadata({"licence": "MIT"})
    store.to_ray() if form == "ray" else export(store, form, tmp_path / "out")
    for words in ["lost beginnings of the episodes: 0", "float32: 'half'", "'a/b'"]:
        assert words in caplog.text
    if form != "minari":
        assert "incomplete the episodes: 0" in caplog.text
        assert "metadata: 'licence'" in caplog.text


def test_parquet_names_the_types_that_it_changes(store, tmp_path, caplog):
    columns = {"z": [1j], "when": np.array([5], "M8[s]"), "nothing": np.zeros((1, 0))}
    store.append(columns | {"info": [{"a": 1}]})
    store.to_parquet(tmp_path / "a.parquet")
    assert all(f": '{name}'." in caplog.text for name in store.schema)


def timed(store, *clocks, name="timestamp"):
    store.extend(episode(0, len(times)) | {name: times} for times in clocks)
    store.set_metadata({"fps": 30})
    return store


@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("timestamp", np.float32(np.arange(20) / 10)),
        ("timestamp", 1.7e9 + np.arange(20)[:, None] / 10),
        ("timestamp", np.array([0, 0.1])),
        ("time", np.arange(20) * 100_000_000),
        ("time", np.arange(20) * 100.0),
    ],
)
def test_a_rate_that_the_clock_contradicts_is_never_stated(store, tmp_path, caplog, name, times):
    timed(store, times, name=name).set_attrs({0: {"fps": 30}})
    for fps in (None, 30, 60):
        with pytest.raises(trajstore.ArgumentError, match=f"{name}' shows 10 in episode 0.*fps="):
            store.to_lerobot(tmp_path / "out", fps)
    store.to_lerobot(tmp_path / "out", 10)
    assert "fps" not in pq.read_table(tmp_path / "out/meta/episodes").column_names
    store.to_minari(tmp_path / "out-v0")
    back = trajstore.import_dataset(tmp_path / "out-v0", tmp_path / "back")
    assert "fps" not in {*back.metadata, *back[0].attrs}
    assert "contradict was left out: 30" in caplog.text


def test_one_episode_of_another_rate_is_enough(store, tmp_path):
    timed(store, np.arange(90) / 30, np.arange(20) / 25)
    with pytest.raises(trajstore.ArgumentError, match="25 in episode 1"):
        store.to_lerobot(tmp_path / "out")


def test_jitter_pauses_and_blank_clocks_contradict_no_rate(store, tmp_path):
    steady = np.arange(60) / 30
    jittery = steady + np.random.default_rng(0).uniform(0, 0.03, 60)
    timed(store, jittery, steady + 5 * (steady > 1), steady * 0, steady * np.nan, steady[:1])
    store.to_lerobot(tmp_path / "out")
    assert json.loads((tmp_path / "out/meta/info.json").read_text())["fps"] == 30


INTRUDERS = {
    "file": lambda dest: dest.write_text("mine"),
    "empty folder": Path.mkdir,
    "broken link": lambda dest: dest.symlink_to("nowhere"),
}


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("intruder", INTRUDERS)
@pytest.mark.parametrize("form", FORMATS)
def test_what_appears_at_the_destination_stays(
    store, tmp_path, monkeypatch, form, intruder, has_links
):
    store.append(episode(0, 3))
    dest, gather, found = tmp_path / "exports/out", Source.gather, []

    def gather_and_intrude(*arguments, **keywords):
        if dest.parent.exists() and not found:
            INTRUDERS[intruder](dest)
            found.append(dest.lstat())
        gather(*arguments, **keywords)

    def link(*_):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(Source, "gather", gather_and_intrude)
    if not has_links:
        monkeypatch.setattr(os, "link", link)
    for _ in range(2):
        with pytest.raises(trajstore.StoreExistsError):
            export(store, form, dest)
    assert [dest.lstat()] == found
    assert os.listdir(dest.parent) == ["out"]
    assert export(store, form, tmp_path / "other").stat().st_size


def place_of_actions(form, dest):
    """A file of an export, and an offset within the stored actions."""
    if form == "zarr":
        return dest / "data/action/0", 1000
    if form == "minari":
        with h5py.File(file := dest / "data/main_data.hdf5") as root:
            return file, root["episode_0/actions"].id.get_chunk_info(0).byte_offset + 1000
    file = dest if form == "parquet" else next((dest / "data").rglob("*.parquet"))
    metadata = pq.read_metadata(file)
    column = metadata.row_group(0).column(metadata.schema.names.index("action"))
    return file, column.dictionary_page_offset + 1000


@pytest.mark.parametrize("form", FORMATS)
def test_a_flipped_bit_in_an_export_stops_its_import(store, tmp_path, form):
    noise = np.random.default_rng(0).integers(-(2**63), 2**63, 500)
    store.append(episode(0, 500) | {"action": noise})
    file, offset = place_of_actions(form, dest := export(store, form, tmp_path / f"a.{form}"))
    data = bytearray(file.read_bytes())
    data[offset] ^= 1
    file.write_bytes(data)
    with pytest.raises(trajstore.CorruptionError, match=dest.name):
        trajstore.import_dataset(dest, tmp_path / "back")


def test_lerobots_lists_have_checksums_too(store, tmp_path):
    store.append(episode(0, 3, attrs={"task": "fold the towel"}))
    dest = export(store, "lerobot", tmp_path / "out")
    for file in (dest / "meta").rglob("*.parquet"):
        sound = file.read_bytes()
        file.write_bytes(sound.replace(b"fold the", b"hold the", 1))
        with pytest.raises(trajstore.CorruptionError, match=file.name):
            trajstore.stream(dest)
        file.write_bytes(sound)


def test_zarrs_compressor_has_no_setting_that_old_readers_refuse(store, tmp_path):
    store.append(episode(0, 3))
    for file in export(store, "zarr", tmp_path / "a.zarr").rglob(".zarray"):
        assert json.loads(file.read_text())["compressor"].keys() == {"id", "level"}
