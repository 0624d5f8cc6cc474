import os
import pickle
import subprocess
import sys

import pytest

import trajstore
from tests.episodes import assert_holds, contents, episode, filled, segment_files, stream
from trajstore._storage.local import LocalStorage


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


@pytest.mark.parametrize(
    "name", [".DS_Store", "segments/.nfs01", "log/Thumbs.db", "log/sync.tmp", "tags/.DS_Store"]
)
def test_what_other_programs_leave_does_not_block_the_path_of_a_removed_store(path, name):
    filled(path, [2, 2]).tag("first")
    (path / name).write_text("theirs")
    trajstore.remove(path)
    assert trajstore.open(path, "x").append({"other": [1]}) == 0
    assert (path / name).read_text() == "theirs"


def test_the_empty_folders_of_a_removed_store_do_not_block_its_path(path):
    for folder in ("log", "segments", "tags", f"scratch/{'a' * 32}/log"):
        (path / folder).mkdir(parents=True)
    assert trajstore.open(path, "x").append({"other": [1]}) == 0


@pytest.mark.parametrize("name", ["tags", "tags/notes.txt", "scratch/notes.txt"])
def test_a_user_s_file_with_the_name_of_a_store_s_folder_blocks_the_path(path, name):
    (path / name).parent.mkdir(parents=True)
    (path / name).write_text("theirs")
    with pytest.raises(FileExistsError, match=f"it holds '{name.split('/')[0]}'"):
        trajstore.open(path, "x")


def test_writing_to_a_store_that_was_moved_leaves_nothing_at_its_old_path(path, tmp_path):
    store = filled(path, [2, 2])
    writer = store.writer()
    stream(writer, 2, 0, 2)
    path.rename(tmp_path / "moved")
    calls = [lambda: store.append(episode(9, 2)), lambda: store.delete(0), store.vacuum]
    for call in [*calls, writer.flush]:
        with pytest.raises(trajstore.Error, match="no store at"):
            call()
        assert not path.exists()
    (tmp_path / "moved").rename(path)
    writer.close()
    assert_holds(store[2], 2, 2)


def test_a_store_that_took_the_place_of_another_gets_none_of_its_files(path):
    stale = filled(path, [2])
    trajstore.remove(path)
    filled(path, [3])
    before = contents(path)
    with pytest.raises(trajstore.CorruptionError, match="replaced"):
        stale.append(episode(1, 2))
    assert contents(path) == before


def test_a_refresh_reads_little_of_a_large_last_entry(store, path, monkeypatch):
    store.extend({"x": [tag]} for tag in range(2000))
    reader, sizes = trajstore.open(path), []

    def counted(method):
        return lambda *call: sizes.append(len(data := method(*call))) or data

    for name in ("read", "read_start"):
        monkeypatch.setattr(LocalStorage, name, counted(getattr(LocalStorage, name)))
    assert len(reader.refresh()) == 2000
    assert 0 < sum(sizes) <= 512


def test_a_refresh_over_the_web_fetches_little_and_caches_no_log_file(path, web, tmp_path):
    filled(path, [2])
    reader = trajstore.open(f"{web.url}/{path.name}", disk_cache=tmp_path / "cache")
    web.sent.clear()
    reader.refresh()
    assert [size for _, size in web.sent] == [512]
    trajstore.remove(path)
    filled(path, [3])
    with pytest.raises(trajstore.CorruptionError, match="replaced"):
        reader.refresh()


def test_texts_of_a_store_and_its_problems_cannot_steer_a_terminal(tmp_path):
    store = trajstore.open(tmp_path / "a\x1b[2J", "x")
    store.append({"b\x1b[31m\n\x9b": [1]})
    segment_files(tmp_path / "a\x1b[2J")[0].unlink()
    [problem] = store.verify()
    lines = [*repr(store).split("\n"), str(problem), repr(problem)]
    assert len(lines) == 4
    assert all(line.isprintable() and "\\x1b[" in line for line in lines)
