import io
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import trajstore
from tests.episodes import assert_holds, contents, episode, filled
from tests.read.test_damage import flip
from trajstore._format import entry, header, state
from trajstore._format.table import Table
from trajstore._storage.local import LocalStorage


def rewrite(file, change_header=lambda header: None, **columns):
    """Edit an entry as a stranger could, checksum and all."""
    table = pa.ipc.open_file(file.read_bytes()).read_all()
    header = json.loads(table.schema.metadata[b"trajstore"])
    change_header(header)
    for name, values in columns.items():
        table = table.set_column(table.schema.get_field_index(name), table.field(name), [values])
    table = table.replace_schema_metadata({"trajstore": json.dumps(header)})
    sink = io.BytesIO()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table)
    file.write_bytes(entry.seal(sink))


@pytest.fixture
def first_entry(path):
    filled(path, [3])
    return path / "log" / f"{1:020}.arrow"


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 2}, "version 2"), ({"features": ["warp"]}, "warp")]
)
def test_a_store_from_the_future_is_refused_by_name(path, first_entry, change, message):
    rewrite(first_entry, lambda header: header.update(change))
    with pytest.raises(trajstore.Error, match=f"{message}.*upgrade"):
        trajstore.open(path)


def test_an_unknown_kind_fails_its_column_alone(path, first_entry):
    rewrite(first_entry, lambda header: header["schema"][-1].update(kind="hologram"))
    stored = trajstore.open(path)[0]
    with pytest.raises(trajstore.Error, match=r"'note'.*hologram"):
        stored["note"]
    assert list(stored["action"]) == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "columns"),
    [
        (lambda header: header["segments"][0].update(name="../../../etc/passwd"), {}),
        (lambda header: header["segments"][0].update(rows=2**40), {}),
        (lambda header: header["segments"][0].update(manifest_size=2**40), {}),
        (lambda header: header["schema"][0].update(shape=[2**20, 2**20]), {}),
        (lambda header: header["schema"][0].update(dtype="object"), {}),
        (lambda header: header["schema"][0].update(shape=[4]), {}),
        (lambda header: header.update(parent="0" * 32), {}),
        (lambda header: header.update(removed=[2**63]), {}),
        (lambda header: header.update(trimmed=[[0, "1"]]), {}),
        (lambda header: header.update(settings={"capacity": 0}), {}),
        (lambda header: header.pop("schema"), {}),
        (lambda header: None, {"length": [4]}),
        (lambda header: None, {"row": [-1]}),
        (lambda header: None, {"slot": [1]}),
        (lambda header: None, {"segment": [1]}),
    ],
)
def test_what_a_stranger_declares_is_checked(path, first_entry, change, columns):
    rewrite(first_entry, change, **columns)
    with pytest.raises(trajstore.CorruptionError):
        trajstore.open(path)[0].read()


def test_opening_starts_from_a_checkpoint_and_survives_a_bad_one(path, monkeypatch):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 5)
    expected = filled(path, [2] * 22).episodes()
    names, read = [], LocalStorage.read
    monkeypatch.setattr(LocalStorage, "read", lambda s, name: names.append(name) or read(s, name))
    assert trajstore.open(path).episodes().equals(expected)
    assert len(names) < 10
    checkpoints = sorted((path / "log").glob("*.checkpoint.arrow"))
    assert len(checkpoints) == 2
    for checkpoint in reversed(checkpoints):
        flip(checkpoint, 100)
        store = trajstore.open(path)
        assert store.episodes().equals(expected)
        assert f"log/{checkpoint.name}" in [problem.file for problem in store.verify()]
        assert_holds(store[21], 21, 2)


def test_racing_handles_and_threads_lose_and_double_nothing(path):
    def record(writer):
        store = shared if writer % 2 else trajstore.open(path, "a")
        return {store.append(episode(tag, 3)): tag for tag in range(writer * 10, writer * 10 + 10)}

    shared = trajstore.open(path, "a")
    with ThreadPoolExecutor(4) as pool:
        tags = {key: tag for some in pool.map(record, range(4)) for key, tag in some.items()}
    assert sorted(tags) == list(shared.refresh().episode_ids) == list(range(40))
    for stored in shared:
        assert_holds(stored, tags[stored.id], 3)


def test_appending_to_a_table_copies_rarely_and_changes_no_snapshot():
    tables, copies = [Table(x=np.array([0]))], 0
    for value in range(1, 2000):
        tables.append(tables[-1].extended(Table(x=np.array([value]))))
        copies += tables[-1].overlap(tables[-2]) == (0, 0)
    branch = tables[1500].extended(Table(x=np.array([-1])))
    assert copies < 20
    assert list(branch.x[-2:]) == [1500, -1]
    assert all((table.x == np.arange(len(table))).all() for table in tables)
    assert len(pickle.dumps(tables[-1].window(1990))) < 500


def test_features_are_carried_into_later_entries_checkpoints_and_copies(
    path, first_entry, tmp_path, monkeypatch
):
    rewrite(first_entry, lambda header: header.update(features=["warp"]))
    with monkeypatch.context() as patch:
        patch.setattr(header, "KNOWN_FEATURES", frozenset({"warp"}))
        patch.setattr(state, "CHECKPOINT_EVERY", 2)
        filled(path, [1, 1, 1]).copy(tmp_path / "copy")
    assert list((path / "log").glob("*.checkpoint.arrow"))
    first_entry.unlink()
    for folder, mode in itertools.product([path, tmp_path / "copy"], "ra"):
        with pytest.raises(trajstore.Error, match=r"warp.*upgrade"):
            trajstore.open(folder, mode)


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.append(episode(1, 1)),
        lambda store: store.delete([0]),
        trajstore.Store.compact,
        trajstore.Store.vacuum,
    ],
)
def test_an_open_store_stops_writing_once_another_adds_an_unknown_feature(path, write):
    store = filled(path, [3])
    filled(path, [2])
    rewrite(path / "log" / f"{2:020}.arrow", lambda header: header.update(features=["warp"]))
    before = contents(path / "log")
    with pytest.raises(trajstore.Error, match=r"warp.*upgrade"):
        write(store)
    assert contents(path / "log") == before


def test_unknown_fields_are_no_damage_and_are_handed_on(path, first_entry, monkeypatch):
    def add_fields(header):
        header["segments"][0]["colour"] = "teal"
        header["settings"] = {"mood": "calm"}

    rewrite(first_entry, add_fields)
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    store = filled(path, [1, 1], capacity=99)
    assert_holds(store[0], 0, 3)
    assert store.verify() == []
    checkpoint = max((path / "log").glob("*.checkpoint.arrow")).read_bytes()
    assert b'"colour":"teal"' in checkpoint
    assert b'"mood":"calm"' in checkpoint
