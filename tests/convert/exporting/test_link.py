"""Making links, which needs no LeRobot. `test_link_reader.py` reads them."""

import json

import numcodecs
import numpy as np
import pyarrow.parquet as pq
import pytest

import trajstore
from tests.convert.exporting.robots import CAMERA, KEY, edited, features, robot, steps
from tests.servers import KEY as ACCESS_KEY
from tests.servers import SECRET
from trajstore._app.cli import main
from trajstore.lerobot import link


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def record(root):
    return json.loads((root / "meta/trajstore.json").read_text())


def test_a_link_is_the_meta_of_an_export_and_leaves_the_store_alone(path, tmp_path):
    view = edited(path).filter(ids=[0, 1, 3]).drop("reward")
    before = contents(path)
    link(view, tmp_path / "link")
    view.to_lerobot(tmp_path / "export")

    assert contents(path) == before
    assert [entry.name for entry in (tmp_path / "link").iterdir()] == ["meta"]
    ours, theirs = tmp_path / "link/meta", tmp_path / "export/meta"
    for name in ("stats.json", "tasks.parquet"):
        assert (ours / name).read_bytes() == (theirs / name).read_bytes()
    assert features(tmp_path / "link") == features(tmp_path / "export")
    listed = pq.read_table(ours / "episodes").to_pydict()
    assert (listed["trajstore/episode"], listed["trajstore/start"]) == ([0, 1, 3], [3, 9, 5])


def test_a_link_holds_the_endpoint_and_no_credential(bucket, tmp_path):
    url, keywords = bucket
    store = trajstore.open(url, "x", **keywords, disk_cache=tmp_path / "cache", cache_bytes=1234)
    store.append(steps(0, 5))
    link(store, tmp_path / "link", fps=30)

    written = b"".join(contents(tmp_path / "link").values())
    assert SECRET.encode() not in written
    assert ACCESS_KEY not in json.dumps(record(tmp_path / "link")["storage_options"])
    endpoint = keywords["storage_options"]["endpoint_url"]
    assert record(tmp_path / "link")["storage_options"] == {"endpoint_url": endpoint}
    assert record(tmp_path / "link")["disk_cache"] == str(tmp_path / "cache")
    assert record(tmp_path / "link")["cache_bytes"] == 1234


def test_a_link_holds_no_token_of_a_web_server(web, path, tmp_path):
    robot(path)
    url = f"{web.url}/{path.name}".replace("://", "://user:password123@")
    store = trajstore.open(f"{url}?token=query123", storage_options={"headers": {"X": "header123"}})
    link(store, tmp_path / "link")
    assert "123" not in json.dumps(record(tmp_path / "link")["storage_options"])
    assert record(tmp_path / "link")["url"] == f"{web.url}/{path.name}"


def test_what_cannot_be_linked_is_refused_and_leaves_nothing(path, tmp_path):
    store = trajstore.open(path, "x", encodings={"action": numcodecs.JSON()}, trusted=True)
    store.append({"action": np.zeros((3, 2))})
    with pytest.raises(trajstore.NotAllowedError, match="action"):
        link(store, tmp_path / "link", fps=30)
    with pytest.raises(trajstore.ArgumentError, match="fps"):
        link(store, tmp_path / "link")
    with pytest.raises(trajstore.ArgumentTypeError, match="store or a view"):
        link(path, tmp_path / "link")
    assert not (tmp_path / "link").exists()
    with pytest.raises(trajstore.StoreExistsError):
        link(robot(tmp_path / "robot.traj"), path)


def test_the_command_links_some_columns_at_another_size(path, tmp_path, capsys):
    robot(path, trajstore.Video())
    dest = tmp_path / "my link"
    arguments = ["--columns", CAMERA, "action", "task", "--size", "32", "48"]
    assert main(["link", str(path), str(dest), *arguments]) == 0
    assert f"'--dataset.root={dest}'" in capsys.readouterr().out
    assert features(dest)[KEY]["shape"] == [32, 48, 3]
    assert "observation.state" not in features(dest)
