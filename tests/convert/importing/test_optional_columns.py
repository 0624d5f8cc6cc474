"""Importing sources whose episodes do not all have the same columns."""

import csv
import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import trajstore
from trajstore._app.cli import main

HAS_FORCE = [False, True, False, False, False, False, False, True]


def columns_of(number):
    steps = np.arange(4.0) + 10 * number
    force = {"force": -steps[:, None]} if HAS_FORCE[number] else {}
    return {"state": steps[:, None], **force}, steps[:, None]


def write(folder, format):
    folder.mkdir()
    for number in range(len(HAS_FORCE)):
        observed, action = columns_of(number)
        if format == "npz":
            observed = {f"observation/{name}": rows for name, rows in observed.items()}
            np.savez(folder / f"episode_{number}.npz", action=action, **observed)
            continue
        name = "all.hdf5" if format == "robomimic" else f"episode_{number}.hdf5"
        with h5py.File(folder / name, "a") as file:
            group = file.create_group(f"data/demo_{number}") if format == "robomimic" else file
            group["actions" if format == "robomimic" else "action"] = action
            for key, rows in observed.items():
                group[f"{'obs' if format == 'robomimic' else 'observations'}/{key}"] = rows
    return folder


def check(store, name="observation/force"):
    assert [bool(episode.present(name).all()) for episode in store] == HAS_FORCE
    assert store[7][name][:, 0].tolist() == [-70, -71, -72, -73]


@pytest.mark.parametrize("format", ["npz", "aloha", "robomimic"])
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"missing": "skip"}])
def test_columns_that_are_declared_optional_may_be_absent(tmp_path, format, options):
    source = write(tmp_path / "source", format)
    with pytest.raises(trajstore.Error, match="observation/force.*optional="):
        trajstore.import_dataset(source, tmp_path / "refused")
    plan = trajstore.plan_import(source, optional="observation/force")
    assert plan.columns["observation/force"]["holds"] == "optional float64[1]"
    check(
        trajstore.import_dataset(source, tmp_path / "a", optional=["observation/force"], **options)
    )


@pytest.mark.parametrize("format", ["npz", "aloha", "robomimic"])
def test_an_optional_column_may_be_chosen_renamed_or_excluded(tmp_path, format):
    source = write(tmp_path / "source", format)
    options = {"rename": {"observation/force": "force"}, "columns": ["action", "force"]}
    check(trajstore.import_dataset(source, tmp_path / "a", optional="force", **options), "force")
    name = "observation/force"
    assert name not in trajstore.plan_import(source, optional=name, exclude=name).columns


def test_the_command_line_takes_optional_columns(tmp_path):
    source = write(tmp_path / "source", "npz")
    main(["import", str(source), str(tmp_path / "a"), "--optional", "observation"])
    check(trajstore.open(tmp_path / "a"))


@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"missing": "skip"}])
def test_a_null_among_floats_is_absent_in_an_optional_column(tmp_path, options):
    force = pa.array([1, None, None, None, np.nan, 6], pa.float32())
    table = pa.table({"episode": [0, 1, 0, 1, 2, 2], "action": range(6), "force": force})
    pq.write_table(table, source := tmp_path / "log.parquet")

    store = trajstore.import_dataset(source, tmp_path / "a", optional="force", **options)
    assert str(store.schema["force"]) == "optional float32"
    present = [episode.present("force").tolist() for episode in store]
    assert present == [[True, False], [False, False], [True, True]]
    np.testing.assert_array_equal([x["force"] for x in store], [[1, 0], [0, 0], [np.nan, 6]])

    required = trajstore.import_dataset(source, tmp_path / "b", **options)
    np.testing.assert_array_equal(required[0]["force"], [1, np.nan])


def test_nulls_stay_at_their_steps_when_padding_is_left_out(tmp_path):
    lists = {"action": [[0, 1, 2], [3, 4, 5]], "mask": [[0, 1, 1], [1, 1, 1]]}
    table = pa.table(lists | {"force": [[0.0, None, 2.0], [3.0, 4.0, None]]})
    store = trajstore.import_dataset(table, tmp_path / "a", optional="force", episode_by="axis0")
    assert [x["action"][x.present("force")].tolist() for x in store] == [[2], [3, 4]]


@pytest.mark.parametrize("lacks_final", [False, True])
def test_absent_floats_come_back_from_an_export_to_parquet(tmp_path, lacks_final):
    store = trajstore.open(tmp_path / "a", "x", optional=["observation"])
    for final in ([7.0, 8.0], None if lacks_final else [9.0, 0.0]):
        steps = {"observation": [[1.0, 2.0], None, [5.0, 6.0]], "action": [0, 1, 2]}
        store.append(steps, final={"observation": final})
    store.to_parquet(source := tmp_path / "steps.parquet")

    back = trajstore.import_dataset(source, tmp_path / "b", optional="observation")
    for episode in back:
        assert episode.present("observation").tolist() == [True, False, True]
        assert episode["observation"].tolist() == [[1, 2], [0, 0], [5, 6]]


def test_a_null_final_value_is_absent(tmp_path):
    table = pa.table({"action": [[0, 1], [2, 3, 4]], "obs": [[0.0, 1, None], [2.0, None, 4, 5]]})
    store = trajstore.import_dataset(table, tmp_path / "a", optional="observation")
    assert [episode.final["observation"] for episode in store] == [None, 5]
    assert store[1].present("observation").tolist() == [True, False, True]


TABLES = ["parquet", "arrow", "pandas", "csv", "jsonl", "keyless.jsonl"]
CELLS = {
    "int64": [2**53 + 1, -2, 0],
    "small": [1, 2, 0],
    "float64": [0.5, 2.0, 0.0],
    "bool": [True, False, True],
    "text": ["up", "down", "NA"],
    "vector": [[1, 2], [3, 4], [0, 0]],
    "list": [[1], [2, 3], [4, 5, 6]],
    "json": [["a"], ["b", "c"], ["d"]],
}


def write_table(path, kind, columns):
    table, path = pa.table(columns), path.with_suffix(f".{kind}")
    rows = table.to_pylist()
    if kind == "pandas":
        return table.to_pandas(integer_object_nulls=True)
    if kind == "parquet":
        pq.write_table(table, path)
    elif kind == "arrow":
        with pa.ipc.new_file(path, table.schema) as file:
            file.write_table(table)
    elif kind == "csv":
        cells = [[json.dumps(x) if type(x) is list else x for x in row.values()] for row in rows]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(columns), *cells])
    else:
        rows = [{k: x for k, x in row.items() if x is not None or kind == "jsonl"} for row in rows]
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def cells_of(store, name):
    return [
        np.asarray(cell).tolist() if is_present else None
        for episode in store
        for cell, is_present in zip(episode[name], episode.present(name), strict=True)
    ]


@pytest.mark.parametrize("options", [{}, {"missing": "skip"}])
@pytest.mark.parametrize("kind", TABLES)
def test_a_missing_cell_is_absent_and_the_others_keep_their_type(tmp_path, kind, options):
    steps = {"episode": [0, 0, 1, 1, 2, 2, 3, 3], "action": range(8)}
    gaps = {name: [None, None, a, None, b, c, None, None] for name, (a, b, c) in CELLS.items()}
    source = write_table(tmp_path / "gaps", kind, steps | gaps)
    store = trajstore.import_dataset(source, tmp_path / "a", optional=list(CELLS), **options)
    assert {name: cells_of(store, name) for name in CELLS} == gaps

    source = write_table(tmp_path / "full", kind, {"episode": [0] * 3, "action": range(3)} | CELLS)
    full = trajstore.import_dataset(source, tmp_path / "b", optional=list(CELLS))
    assert dict(store.schema) == dict(full.schema)


@pytest.mark.parametrize("kind", [kind for kind in TABLES if kind != "pandas"])
def test_an_episode_s_file_may_have_no_value_in_a_column(tmp_path, kind):
    (source := tmp_path / "source").mkdir()
    gaps = {name: [None] * 3 + [a, None, b] + [None] * 3 for name, (a, b, _) in CELLS.items()}
    for at in range(3):
        cells = {name: x[3 * at : 3 * at + 3] for name, x in gaps.items()}
        write_table(source / f"episode_{at}", kind, {"action": [1, 2, 3]} | cells)
    store = trajstore.import_dataset(source, tmp_path / "a", optional=list(CELLS))
    assert {name: cells_of(store, name) for name in CELLS} == gaps
    assert str(store.schema["small"]) == "optional int64"


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_written_nan_is_a_value_and_required_columns_are_filled(tmp_path, kind):
    columns = {"x": [np.nan, None, 1.5], "count": [1, None, 3], "note": ["a", None, "b"]}
    source = write_table(tmp_path / "episode_0", kind, {"done": [0, 0, 1]} | columns)
    [episode] = trajstore.import_dataset(source, tmp_path / "a", optional="x")
    assert episode.present("x").tolist() == [True, False, True]
    np.testing.assert_array_equal(episode["count"], [1, np.nan, 3])
    assert episode["note"] == ["a", "" if kind == "csv" else None, "b"]


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize("cell", ["small", "text", "vector"])
def test_next_values_with_missing_cells_give_the_final_values(tmp_path, kind, cell):
    a, b, c = CELLS[cell]
    columns = {"episode": [0, 0, 0, 1, 1, 1], "action": range(6), "obs": [a, None, b, None, a, b]}
    source = write_table(tmp_path / "log", kind, columns | {"next_obs": [None, b, c, a, b, c]})
    store = trajstore.import_dataset(source, tmp_path / "a", optional="observation")
    assert cells_of(store, "observation") == columns["obs"]
    assert [np.asarray(x.final["observation"]).tolist() for x in store] == [c, c]


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_a_row_of_elements_that_are_all_missing_is_absent(tmp_path, kind):
    columns = {"done": [0, 0, 1], "x[0]": [1, None, 3], "x[1]": [2, None, 4]}
    source = write_table(tmp_path / "log", kind, columns)
    store = trajstore.import_dataset(source, tmp_path / "a", optional="x")
    assert cells_of(store, "x") == [[1, 2], None, [3, 4]]
    assert store.schema["x"].dtype == "int64"


def test_a_missing_item_in_an_episode_s_list_is_absent(tmp_path):
    columns = {"action": [[0, 1], [2, 3, 4]], "x": [[None, 1], [2, None, 3]]}
    source = write_table(tmp_path / "log", "jsonl", columns)
    store = trajstore.import_dataset(source, tmp_path / "a", optional="x")
    assert cells_of(store, "x") == [None, 1, 2, None, 3]
    assert str(store.schema["x"]) == "optional int64"


def test_missing_pictures_and_views_of_text_are_absent(tmp_path):
    Image.new("RGB", (4, 2), "red").save(file := tmp_path / "a.png")
    steps = {"episode": [0, 0, 1], "action": range(3)}
    picture = {"bytes": file.read_bytes(), "path": "a.png"}
    cells = {"camera": [None, picture, None], "note": pa.array([None, "a", None], "string_view")}
    table = pa.table(steps | cells)
    named = write_table(tmp_path / "log", "csv", steps | {"camera": [None, "a.png", None]})
    for name, source in (("named", named), ("held", table)):
        store = trajstore.import_dataset(source, tmp_path / name, optional=list(cells))
        assert cells_of(store, "camera") == [None, [[[255, 0, 0]] * 4] * 2, None]
    assert cells_of(store, "note") == [None, "a", None]


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_only_some_shards_may_have_missing_cells(tmp_path, kind):
    (source := tmp_path / "source").mkdir()
    for at, cells in enumerate(([1, None], [None, None], [2, 3])):
        write_table(source / f"part-{at}", kind, {"action": [1, 2], "done": [0, 1], "x": cells})
    store = trajstore.import_dataset(source, tmp_path / "a", optional="x")
    assert cells_of(store, "x") == [1, None, None, None, 2, 3]
    assert str(store.schema["x"]) == "optional int64"


@pytest.mark.parametrize("gap", [None, np.nan])
@pytest.mark.parametrize("at", [0, 1])
def test_a_data_frame_may_lack_some_of_its_images(tmp_path, gap, at):
    images = [np.full((2, 4, 3), step, np.uint8) for step in range(3)]
    expected = [image.tolist() for image in images]
    images[at], expected[at] = gap, None
    frame = pd.DataFrame({"done": [0, 0, 1], "action": range(3), "camera": images})
    with pytest.raises(trajstore.UnsupportedError, match="^some rows have no array in 'camera'"):
        trajstore.plan_import(frame)
    store = trajstore.import_dataset(frame, tmp_path / "a", optional="camera")
    assert cells_of(store, "camera") == expected
    assert store.schema["camera"].dtype == "uint8"


def test_a_copy_of_next_values_is_optional_with_its_column(tmp_path):
    store = trajstore.open(tmp_path / "a", "x", optional="force")
    store.append({"force": [1, None, 3], "action": range(3)}, final={"force": 4})
    store.to_parquet(source := tmp_path / "steps.parquet")
    back = trajstore.import_dataset(source, tmp_path / "b", optional="force")
    assert cells_of(back, "next/force") == [None, 3, 4]


def test_next_observations_that_stay_a_column_keep_their_gaps(tmp_path):
    columns = {"done": [0, 0, 1], "action": range(3), "obs": [1, None, 3], "next_obs": [7, 8, None]}
    store = trajstore.import_dataset(pa.table(columns), tmp_path / "a", optional="observation")
    assert cells_of(store, "next/observation") == [7, 8, None]


@pytest.mark.parametrize("actions", [[None, 1.0, 2.0], [0.0, 1.0, None]])
def test_an_optional_action_may_be_absent_at_every_episode_s_edge(tmp_path, actions):
    steps = {"episode": [0] * 3 + [1] * 3, "obs": range(6), "reward": [0.0, 0, 1] * 2}
    table = pa.table(steps | {"actions": actions * 2})
    store = trajstore.import_dataset(table, tmp_path / "a", optional="action")
    assert cells_of(store, "action") == actions * 2
    assert cells_of(store, "reward") == steps["reward"]


def test_an_optional_name_that_matches_no_column_is_not_passed_over():
    table = pa.table({"done": [0, 1], "action": [0, 1], "obs": [1, None]})
    with pytest.raises(trajstore.ArgumentError, match="where 'obs' is 'observation'"):
        trajstore.plan_import(table, optional="obs")
    plan = trajstore.plan_import(table, optional=["observation", "wrsit"])
    assert plan.decisions[1:] == ["No value was found for the optional 'wrsit'."]
