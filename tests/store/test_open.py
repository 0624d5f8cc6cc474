import os
import pickle
import subprocess
import sys

import pytest

import trajstore
from tests.episodes import assert_holds, contents, episode, filled


@pytest.mark.parametrize("convert", [str, os.fspath, lambda path: path, lambda p: f"file://{p}"])
def test_episodes_survive_reopening(path, convert):
    filled(convert(path), [3, 1, 70])
    store = trajstore.open(convert(path))
    assert (len(store), store.num_steps, list(store.episode_ids)) == (3, 74, [0, 1, 2])
    for stored, length in zip(store, [3, 1, 70], strict=True):
        assert_holds(stored, stored.id, length)
        assert (stored.attrs, stored.complete) == ({"tag": stored.id}, True)


def test_an_empty_store_reads_as_empty(store):
    assert (len(store), store.num_steps, dict(store.schema), list(store)) == (0, 0, {}, [])
    assert store.episodes().empty
    assert store.to_pandas().empty
    assert store.to_arrow().read_all().num_rows == 0
    assert store.verify() == []


def test_reading_a_missing_store_creates_nothing(path):
    with pytest.raises(FileNotFoundError, match="no store at"):
        trajstore.open(path)
    assert not path.exists()


def test_x_refuses_an_existing_store(store, path):
    with pytest.raises(FileExistsError, match="already"):
        trajstore.open(path, "x")


@pytest.mark.parametrize("mode", ["r", "a", "x"])
@pytest.mark.parametrize("name", ["thesis.tex", "log/train.txt"])
def test_a_folder_that_is_not_a_store_is_left_alone(path, mode, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("precious")
    before = contents(path)
    with pytest.raises(trajstore.Error, match=f"not a store.*{name}"):
        trajstore.open(path, mode)
    assert contents(path) == before


def test_a_file_is_not_a_store(path):
    path.write_text("precious")
    with pytest.raises(trajstore.Error, match="not a store"):
        trajstore.open(path, "a")


def test_files_that_a_desktop_leaves_do_no_harm(path):
    path.mkdir()
    (path / ".DS_Store").touch()
    filled(path, [2])
    (path / "log" / "._00000000000000000002.arrow").touch()
    assert trajstore.open(path).verify() == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "w"}, "mode"),
        ({"mode": "a", "cache_bytes": -1}, "cache_bytes"),
        ({"mode": "a", "encodings": {"x": "zstd"}}, "numcodecs"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_created(path, options, message):
    with pytest.raises(ValueError, match=message):
        trajstore.open(path, **options)
    assert not path.exists()


def test_read_only_and_closed_stores_refuse_writes(path):
    with filled(path, [2]) as closed:
        pass
    for store in (trajstore.open(path), closed):
        with pytest.raises(PermissionError, match="read-only or closed"):
            store.append(episode(1, 2))
        assert_holds(store[0], 0, 2)


def test_others_commits_are_seen_after_refresh(store, path):
    reader = trajstore.open(path)
    store.append(episode(0, 4))
    assert (len(store), len(reader)) == (1, 0)
    assert_holds(reader.refresh()[0], 0, 4)


def test_a_relative_path_outlives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = filled("a [b]*?%20.traj", [2])
    monkeypatch.chdir("/")
    assert_holds(pickle.loads(pickle.dumps(store))[0], 0, 2)


def test_importing_loads_no_heavy_library():
    code = "import sys, trajstore; print({'torch', 'zarr', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
