"""What a link to several views lists and refuses. None of this needs LeRobot."""

import json

import numpy as np
import pandas as pd
import pytest

import trajstore
from trajstore._app.cli import main
from trajstore.lerobot import link


def make(path, lengths=(5, 7), width=2, centre=0, metadata=None, **more):
    store, generator = trajstore.open(path, "x"), np.random.default_rng(centre)
    for length in lengths:
        action = generator.normal(centre, 1 + centre, (length, width))
        others = {name: [value] * length for name, value in more.items()}
        store.append({"action": action, "task": [f"task {centre}"] * length, **others})
    store.set_metadata({"fps": 30} | (metadata or {}))
    return store


def listed(root):
    return pd.read_parquet(root / "meta/episodes/chunk-000/file-000.parquet")


@pytest.mark.parametrize("seed", range(6))
def test_shares_and_statistics_follow_the_weights(seed, tmp_path):
    generator = np.random.default_rng(seed)
    weights = generator.dirichlet([2, 2, 2])
    stores = [
        make(tmp_path / str(x), generator.integers(300, 900, generator.integers(1, 6)), 2 + x, x)
        for x in range(3)
    ]
    link(stores, tmp_path / "link", weights=weights, pad=True)
    episodes = listed(tmp_path / "link")
    frames = episodes.groupby("trajstore/member").length.sum()
    shares = (frames / frames.sum()).to_numpy()
    assert shares == pytest.approx(weights, rel=0.01)
    for member, own in episodes.groupby("trajstore/member"):
        counts = own["trajstore/episode"].value_counts()
        assert len(counts) == len(stores[member])
        assert counts.max() - counts.min() <= 1
    stats = json.loads((tmp_path / "link/meta/stats.json").read_text())["action"]
    actions = [np.concatenate([episode["action"] for episode in store]) for store in stores]
    for element in range(4):
        parts = [(x, s) for x, s in zip(actions, shares, strict=True) if element < x.shape[1]]
        values = np.concatenate([x[:, element] for x, _ in parts])
        masses = np.concatenate([np.full(len(x), share / len(x)) for x, share in parts])
        mean = np.average(values, weights=masses)
        assert stats["mean"][element] == pytest.approx(mean)
        deviation = np.average((values - mean) ** 2, weights=masses) ** 0.5
        assert stats["std"][element] == pytest.approx(deviation)
        assert stats["max"][element] == values.max()
        for label, fraction in {"q01": 0.01, "q50": 0.5, "q90": 0.9}.items():
            rank = np.average(values <= stats[label][element], weights=masses)
            assert rank == pytest.approx(fraction, abs=0.004)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"width": 3}, {}, r"'action' is float of the shape \[3\].*pad"),
        ({"grip": 1.0}, {}, "has 'grip', which .* lacks"),
        ({"note": "x"}, {"pad": True}, "has 'note', which .* lacks"),
        ({"metadata": {"fps": 10}}, {"fps": 30}, "30 steps a second and .* has 10"),
        ({"metadata": {"names": {"action": ["y", "x"]}}}, {}, r"'y' at action\[0\]"),
        ({}, {"weights": [1]}, "for each of the 2"),
        ({}, {"weights": [1, 0]}, "above 0"),
        ({}, {"weights": [1, 1e-12]}, "more than 2,000,000"),
    ],
)
def test_members_that_do_not_fit_are_named(other, options, message, tmp_path):
    first = make(tmp_path / "a", metadata={"names": {"action": ["x", "y"]}})
    with pytest.raises(trajstore.Error, match=message):
        link([first, make(tmp_path / "b", **other)], tmp_path / "link", **options)
    assert not (tmp_path / "link").exists()


def test_the_command_links_several_stores(tmp_path):
    make(tmp_path / "a", grip=1.0)
    make(tmp_path / "b", [4], width=3, centre=1, hand=2.0)
    paths = [str(tmp_path / name) for name in ("a", "b", "link")]
    assert main(["link", *paths, "--weights", "1", "1", "--pad", "--rename", "hand=grip"]) == 0
    assert listed(tmp_path / "link").length.tolist() == [5, 7, 4, 4, 4]
    stats = json.loads((tmp_path / "link/meta/stats.json").read_text())
    assert stats["grip"]["mean"] == [1.5]
