import os
import runpy

import numpy as np
import pytest

import trajstore
from tests.convert.importing.sources import toy_rlds
from tests.episodes import code, filled, inventory, segment_files
from tests.test_docs import ROOT, run_examples
from tests.write.editing.stores import everything

pytestmark = pytest.mark.filterwarnings("ignore")  # Ray leaves files and processes open.


def test_ray_is_not_started_unasked(path, tmp_path):
    with pytest.raises(ValueError, match=r"ray.init\(\)"):
        filled(path, [2]).map(dict, tmp_path / "out", workers="ray")
    assert not (tmp_path / "out").exists()


def test_a_task_that_is_retried_doubles_nothing(cluster, path, tmp_path, monkeypatch):
    source, driver = filled(path, [3] * 70), os.getpid()

    def dies_once(episode):
        from trajstore._write import jobs

        jobs.SAVE_SECONDS *= os.getpid() == driver  # Each episode is written as soon as it is made.
        if episode.id == 9 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return episode

    store = source.map(dies_once, tmp_path / "out", workers="ray")
    assert (tmp_path / "died").exists()
    assert inventory(store) == inventory(source)
    assert len(segment_files(tmp_path / "out")) == len(store._selection.state.segments)


def test_absence_and_late_columns_pass_through_the_cluster(cluster, path, tmp_path):
    source = trajstore.open(path, "a", optional="wrist", signals={"force": None})
    force = trajstore.Signal([1, 2], [3, 4])
    source.extend([{"time": [0, 2], "wrist": [None, 5], "force": force}] * 4)

    def late(episode):
        return {**episode, "late": [7, None] if episode.id == 3 else None}

    store = source.map(late, tmp_path / "out", optional="late", workers="ray")
    assert everything(store.drop("late")) == everything(source)
    assert [x.present("late").tolist() for x in store][2:] == [[False, False], [True, False]]


def test_an_error_on_the_cluster_names_the_episode(cluster, path, tmp_path):
    with pytest.raises(trajstore.Error, match="ZeroDivisionError on episode 2"):
        filled(path, [2] * 4).map(
            lambda x: {"y": [1 / (x.id - 2)]}, tmp_path / "out", workers="ray"
        )


def test_tasks_import_straight_into_a_bucket(cluster, bucket, tmp_path):
    url, options = bucket
    store = trajstore.import_dataset(toy_rlds(tmp_path / "toy"), url, workers="ray", **options)
    assert [x["action"][-1] for x in store] == [4, 100_002, 200_003, 300_005, 400_006, 500_001]


def test_a_view_becomes_a_dataset(cluster, path):
    view = filled(path, [3, 4, 5]).filter(lambda episodes: episodes.length > 3)
    rows = view.to_ray().take_all()
    assert len(rows) == 9
    for row in rows:
        value = code(row["episode"], row["step"])
        assert (row["action"], row["note"]) == (value, f"é{value}")
        assert np.array_equal(row["obs/image"], np.full((12, 12), value))


def test_a_dataset_marks_or_fills_absent_values(cluster, path):
    store = trajstore.open(path, "a", optional=["x", "y"])
    store.append({"n": [0, 1], "x": [1, None], "y": [2, None]}, {"x": 3})
    rows = store.to_ray(fill={"y": "previous"}).take_all()
    labels = ["x", "_present/x", "next/x", "next/_present/x", "y"]
    assert [[row[x] for x in labels] for row in rows] == [[1, 1, 0, 0, 2], [0, 0, 3, 1, 2]]


def test_the_manuals_examples_run(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_examples(ROOT / "docs/ray.md")["scaled"]) == 20


def test_a_learner_follows_actors(cluster, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ray_actors.py"])
    runpy.run_path(f"{ROOT}/examples/ray_actors.py", run_name="__main__")
    assert "2 actors recorded" in capsys.readouterr().out
