"""What reads a store's metadata: the names of elements, and the frame rate."""

from pathlib import Path

import av
import numpy as np
import pandas as pd
import pytest

from tests.app import test_cli
from tests.episodes import code, filled
from trajstore.torch import Normalize

run = test_cli.run

NAMES = ["x", "_y", "$grip$"]


@pytest.fixture
def named(path):
    store = filled(path, [3, 4])
    store.set_metadata({"names": {"obs/state": NAMES, "action": ["speed"]}})
    return store


def test_tables_label_elements_by_their_names(named, tmp_path):
    view = named.select("obs/state", "action")
    view.to_parquet(tmp_path / "steps.parquet")
    steps = np.concatenate([code(0, range(3)), code(1, range(4))])
    parquet = pd.read_parquet(tmp_path / "steps.parquet").filter(regex="^(?!next/)")
    for table in (view.to_pandas(), view.to_arrow().read_pandas(), parquet):
        assert list(table)[-4:] == [*(f"obs/state[{name}]" for name in NAMES), "action"]
        assert list(table["obs/state[$grip$]"]) == list(steps + 0.5)


def test_a_matrix_is_named_row_by_row_and_a_long_vector_stays_whole(store):
    store.append({"pose": np.arange(4).reshape(1, 2, 2), "long": np.zeros((1, 200))})
    store.set_metadata({"names": {"pose": list("abcd"), "long": list(map(str, range(200)))}})
    assert list(store.to_pandas()) == ["pose[a]", "pose[b]", "pose[c]", "pose[d]", "long"]
    assert store.to_pandas()["pose[c]"].item() == 2


def test_statistics_have_the_names_and_still_normalise(named, run):
    stats = named.stats()
    assert stats["obs/state"]["names"] == NAMES
    assert "names" not in stats["reward"]
    batch = {"obs": {"state": np.concatenate([episode["obs/state"] for episode in named])}}
    for found in (stats, run("stats", named.path, "--json")):
        assert np.allclose(Normalize(found)(batch)["obs"]["state"].std(axis=0), 1)
    labels = [line.split()[0] for line in run("stats", named.path).splitlines()]
    assert {"obs/state[$grip$]", "action"} <= set(labels)


def test_pictures_name_their_lines_and_rows(named, run):
    joints = [f"joint{number}" for number in range(12)]
    named.add_columns(lambda episode: {"joints": np.ones((episode.length, 12))})
    named.set_metadata({"names": {"joints": joints}})
    run("show", named.path, 1, "-o", "strip.svg")
    picture = Path("strip.svg").read_text()  # Each text stands in a comment beside its outline.
    assert all(f" {name} -->" in picture for name in [*NAMES, *joints])


@pytest.mark.parametrize(("attrs", "expected"), [({}, 12), ({"fps": 5}, 5)])
def test_a_video_takes_the_episodes_rate_or_else_the_stores(store, run, attrs, expected):
    store.append({"camera": np.zeros((6, 32, 32, 3), np.uint8)}, attrs=attrs)
    store.set_metadata({"fps": 12})
    run("show", store.path, 0, "-o", "one.mp4")
    with av.open("one.mp4") as video:
        assert video.streams.video[0].average_rate == expected
