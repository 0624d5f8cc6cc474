"""Optional columns and signals, wherever values are shown or leave the store."""

import io
import json

import h5py
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import zarr
from PIL import Image

import trajstore
import trajstore.lerobot
from tests.rig import GAPS, STEPS, filled, make_rig
from trajstore._app.cli import main

ANY = ["previous", "next", "zeros"]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return make_rig(tmp_path_factory.mktemp("rig") / "store")


def presence(view, name):
    return np.concatenate([episode.present(name) for episode in view])


def test_tables_have_a_missing_value_at_each_gap(rig, tmp_path):
    names = list(rig.schema)
    rig.to_parquet(tmp_path / "t.parquet")
    tables = [rig.to_arrow(names).read_all(), pyarrow.parquet.read_table(tmp_path / "t.parquet")]
    frame = rig.to_pandas(names)
    for name in names:
        label = next(label for label in frame if label.partition("[")[0] == name)
        present = presence(rig, name).tolist()
        assert frame[label].notna().tolist() == present
        for table in tables:
            assert table[label].is_valid().to_pylist() == present
    exact = [2**60 + step if GAPS[step] else None for step in range(STEPS)]
    assert frame["count"].dtype == "Int64"
    assert frame["touch"].dtype == "boolean"
    assert [None if x is pd.NA else x for x in frame["count"][1]] == exact
    assert tables[1]["count"].to_pylist()[STEPS : 2 * STEPS] == exact
    assert tables[1]["skin"][STEPS + 1].as_py() == rig[1]["skin"][1].tolist()
    shown = Image.open(io.BytesIO(tables[1]["slow"][-1].as_py()))
    assert np.array_equal(shown, rig[2]["slow"][-1])


def test_encoded_and_resized_frames_keep_their_gaps(rig):
    for view in (rig.encoded(), rig.resized({"wrist": (8, 8)})):
        assert view.to_pandas("wrist").wrist.notna().tolist() == presence(rig, "wrist").tolist()


def test_statistics_are_of_the_values_that_steps_read(rig):
    found = rig.stats(["grip", "force", "wrist"])
    for name, axes in (("grip", 0), ("force", 0), ("wrist", (0, 1, 2))):
        values = np.concatenate([episode[name] for episode in rig])[presence(rig, name)]
        assert np.allclose(found[name]["mean"], values.mean(axes))
        assert np.allclose(found[name]["min"], values.min(axes))
        assert found[name]["absent"] == rig.num_steps - len(values)
    nothing = rig.filter(ids=[0]).stats("grip")["grip"]
    assert np.isnan([nothing[key] for key in ("mean", "std", "min", "q50")]).all()
    assert (nothing["absent"], nothing["nans"].sum()) == (STEPS, 0)


def test_a_gap_is_no_frozen_camera_idle_robot_or_jump(tmp_path):
    store = trajstore.open(tmp_path, "a", optional=["action", "camera"])
    rng, steps = np.random.default_rng(0), np.arange(100)
    for present in [steps >= 0] * 4 + [steps > 60, (steps < 20) | (steps > 70), steps < 0]:
        frames = rng.integers(256, size=(100, 8, 8, 3), dtype=np.uint8)
        columns = {"action": 50 + steps / 10, "camera": frames}
        store.append(
            {"step": steps}
            | {
                name: [x if is_there else None for x, is_there in zip(values, present, strict=True)]
                for name, values in columns.items()
            }
        )
    table = store.quality()
    assert not table.flagged.any()
    assert np.allclose(table.movement[:6], table.movement[0])
    assert table.loc[6, ["movement", "idle_steps", "frozen_share"]].isna().all()


@pytest.mark.parametrize(
    "export",
    [
        trajstore.View.to_zarr,
        trajstore.View.to_minari,
        trajstore.View.to_lerobot,
        trajstore.lerobot.link,
    ],
)
def test_a_format_without_nulls_refuses_a_gap_by_name(rig, tmp_path, export):
    view = rig.select("observation", "action", "reward", "grip").filter(ids=[1, 2])
    with pytest.raises(
        trajstore.ArgumentError, match="'grip' lacks a value at step 0 of episode 1"
    ):
        export(view, tmp_path / "out")
    with pytest.raises(trajstore.ArgumentError, match="episode 1, and has no previous one"):
        export(view, tmp_path / "out", fill="previous")
    with pytest.raises(trajstore.ArgumentError, match="not 'mean'"):
        export(view, tmp_path / "out", fill={"grip": "mean"})
    with pytest.raises(trajstore.MissingColumnError, match="no column 'grap'"):
        export(view, tmp_path / "out", fill={"grap": "zeros"})
    assert not list(tmp_path.iterdir())
    export(view.filter(ids=[2]), tmp_path / "out")


@pytest.mark.parametrize("rules", [ANY, ["zeros"], ["next", "zeros"]])
def test_exports_fill_gaps_as_told(rig, tmp_path, rules):
    view = rig.drop("points")
    view.to_zarr(tmp_path / "z", fill=rules)
    view.to_minari(tmp_path / "m-v0", fill=rules)
    view.to_parquet(tmp_path / "p", fill={"count": rules, "wrist": rules})
    data, table = (
        zarr.open_group(tmp_path / "z")["data"],
        pyarrow.parquet.read_table(tmp_path / "p"),
    )
    with h5py.File(tmp_path / "m-v0/data/main_data.hdf5") as file:
        for name in ("grip", "count", "wrist", "force", "slow", "fast"):
            expected = filled(view, name, rules)
            assert np.array_equal(data[name][:], expected)
            infos = [file[f"episode_{number}/infos/{name}"][:STEPS] for number in range(3)]
            assert np.array_equal(np.concatenate(infos), expected)
    assert data["note"][:].tolist() == filled(view, "note", rules).tolist()
    assert table["count"].to_pylist() == filled(view, "count", rules).tolist()
    pictures = [Image.open(io.BytesIO(file)) for file in table["wrist"].to_pylist()]
    assert np.array_equal(np.stack(pictures), filled(view, "wrist", rules))
    assert table["note"].null_count == (~presence(view, "note")).sum()


def test_an_absent_final_value_is_a_gap_too(tmp_path):
    store = trajstore.open(tmp_path / "s", "a", optional="x")
    store.append({"n": [0, 1], "x": [1, 2]}, {"x": 3})
    store.append({"n": [0, 1], "x": [4, 5]})
    with pytest.raises(trajstore.ArgumentError, match="final value, at step 2, of episode 1"):
        store.to_zarr(tmp_path / "z")
    store.to_zarr(tmp_path / "z", fill="previous")
    assert zarr.open_group(tmp_path / "z")["final/x"][:].tolist() == [3, 5]
    store.to_parquet(tmp_path / "p")
    assert pyarrow.parquet.read_table(tmp_path / "p")["next/x"].to_pylist() == [2, 3, 5, None]


@pytest.mark.parametrize("version", ["3.0", "2.1"])
def test_lerobot_gets_each_steps_value_and_statistics_without_the_fills(rig, tmp_path, version):
    view = rig.drop("points")
    view.to_lerobot(tmp_path / "out", version=version, fill=ANY)
    back = trajstore.import_dataset(tmp_path / "out", tmp_path / "back")
    for name in ("grip", "wrist", "force", "slow", "fast", "even"):
        values = np.concatenate([episode[name] for episode in back])
        assert np.array_equal(values, filled(view, name, ANY))
    assert [x.name for x in (tmp_path / "out/videos").rglob("even")] == ["even"]
    written, own = (
        json.loads((tmp_path / "out/meta/stats.json").read_text()),
        view.stats(["grip", "wrist"]),
    )
    assert np.allclose(written["grip"]["mean"], own["grip"]["mean"])
    assert np.allclose(np.ravel(written["wrist"]["min"]), own["wrist"]["min"] / 255)
    assert written["grip"]["count"] == [presence(view, "grip").sum()]


def test_the_command_line_shows_and_exports_gaps(rig, tmp_path, capsys):
    def run(command, *arguments, code=0):
        assert main([command, rig.path, *map(str, arguments)]) == code
        return "".join(capsys.readouterr())

    columns = json.loads(run("info", "--json"))["columns"]
    assert columns["grip"]["raw_bytes"] == presence(rig, "grip").sum() * 8
    samples = sum(len(episode.signal("force").times) for episode in rig)
    assert columns["force"]["raw_bytes"] == samples * (8 + 8)
    assert (columns["slow"]["encodings"], columns["wrist"]["encodings"]) == (["h264"], ["png"])
    assert "absent" in run("stats")
    for command in ("episodes", "verify", "history", "tag"):
        run(command)
    run("copy", tmp_path / "copy")
    run("show", "-o", tmp_path / "all.png")
    for episode in (0, 1):
        run("show", episode, "-o", tmp_path / f"{episode}.svg")
        run("show", episode, "-o", tmp_path / f"{episode}.mp4")
    assert "grip (absent at 12 of 12 steps)" in (tmp_path / "0.svg").read_text()

    export = "export", tmp_path / "out.zarr", "--columns", "grip", "count"
    assert "--fill grip=previous" in run(*export, code=2)
    run(*export, "--fill", "count=zeros", "--fill", ",".join(ANY))
    data = zarr.open_group(tmp_path / "out.zarr")["data"]
    assert np.array_equal(data["grip"][:], filled(rig, "grip", ANY))
    assert np.array_equal(data["count"][:], filled(rig, "count", ["zeros"]))
    run("link", tmp_path / "link", "--columns", "grip", "--fill", "zeros")


@pytest.mark.parametrize(
    ("episodes", "offered"),
    [
        ([[1.0, None, 2.0]], "previous"),
        ([[None, 1.0, 2.0]], "next"),
        ([[None, 1.0, None]], ["previous", "next"]),
        ([[1.0, None, 2.0], [None, None, None]], ["previous", "zeros"]),
    ],
)
def test_the_fill_that_an_error_offers_fills_every_gap(episodes, offered, path, tmp_path):
    store = trajstore.open(path, "x", optional=["force"])
    store.extend({"action": [0, 1, 2], "force": force} for force in episodes)
    with pytest.raises(trajstore.ArgumentError) as refusal:
        store.to_zarr(tmp_path / "out.zarr")
    assert f"fill={{'force': {offered!r}}}" in str(refusal.value)
    store.to_zarr(tmp_path / "out.zarr", fill={"force": offered})


def test_a_video_of_an_episode_has_no_black_frame_at_a_gap(rig, tmp_path):
    av = pytest.importorskip("av")
    assert main(["show", rig.path, "1", "-o", str(tmp_path / "v.mp4"), "--columns", "wrist"]) == 0
    with av.open(tmp_path / "v.mp4") as video:
        means = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode(video=0)]
    assert [mean < 200 for mean in means] == GAPS
