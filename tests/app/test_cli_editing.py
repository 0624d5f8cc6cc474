"""The commands that edit a store, and CSV files as spreadsheets save them."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trajstore
from tests.app import test_cli
from tests.episodes import assert_same, contents, filled, inventory, segment_files

run = test_cli.run

ROWS = [
    ["episode", "success", "score", "tries", "operator", "region", "note"],
    ["0", "TRUE", "0.5", "2", "007", "NA", "épaule; cassée, 腕"],
    ["2", "FALSE", "1", "", "12", "EU", 'said "no"\ntwice'],
]
ATTRS = [
    {"tag": 0, "success": True, "score": 0.5, "tries": 2, "operator": "007", "region": "NA"},
    {"tag": 1},
    {"tag": 2, "success": False, "score": 1.0, "operator": "12", "region": "EU"},
]
ATTRS[0]["note"], ATTRS[2]["note"] = ROWS[1][-1], ROWS[2][-1]


@pytest.fixture
def three(path):
    return filled(path, [3, 4, 5])


def saved(delimiter=",", decimal=".", end="\n"):
    cells = pd.DataFrame(ROWS).replace("0.5", f"0{decimal}5")
    return cells.to_csv(sep=delimiter, header=False, index=False).replace("\n", end)


def test_a_task_is_corrected(run, path, three):
    three.rename_columns({"note": "task"})
    run("set-task", path, "007", 0, 2)
    assert [x["task"][-1] for x in three.refresh()] == ["007", "é100003", "007"]


def test_versions_are_tagged_read_restored_and_freed(run, path, three):
    assert run("tag", path, "raw").split() == ["tag", "commit", "raw", "3"]
    assert ": 1 episode," in run("delete", path, 0, 2)
    commits = run("history", path, "--json")
    assert [(x["action"], x["episodes"], x["tags"]) for x in commits[3:6]] == [
        ("append", 3, ["raw"]),
        ("tag 'raw'", 3, []),
        ("delete", 1, []),
    ]
    assert run("history", path).splitlines()[4].split()[2:] == ["append", "3", "12", "raw"]

    run("compact", path)
    run("vacuum", path)
    info = run("info", path, "--json")
    on_disk = sum(file.stat().st_size for file in segment_files(path))
    assert (info["tags"], info["held_bytes"] + info["stored_bytes"]) == ({"raw": 3}, on_disk)
    assert info["held_bytes"] > 0
    assert "Only tags hold" in run("info", path)

    commits = run("history", path, "--json")
    assert f"commit {commits[-1]['number']}" in run("restore", path, "raw")
    assert run("tag", path, "--remove", "raw", "--json") == run("tag", path, "--json") == {}
    assert inventory(three.refresh()) == [(0, 0, 3, True), (1, 0, 4, True), (2, 0, 5, True)]


@pytest.mark.parametrize("at", ["raw", "3"])
def test_every_command_that_reads_takes_a_version(run, path, three, at):
    three.tag("raw")
    three.delete([2])
    three.drop_columns("action")
    assert run("info", path, "--at", at, "--json")["steps"] == 12
    assert len(run("episodes", path, "--at", at, "--json")) == 3
    assert run("stats", path, "--at", at, "--json")["action"]["max"] == 200_004
    assert run("history", path, "--at", at, "--json")[-1]["number"] == 3
    assert "3 episodes" in run("verify", path, "--at", at)
    assert "test-2.png" in run("show", path, 2, "--at", at)
    run("export", path, "steps.parquet", "--at", at)
    assert len(pd.read_parquet("steps.parquet").action) == 12
    run("copy", path, "old", "--at", at)
    assert len(inventory(trajstore.open("old"))) == 3


def test_a_tag_of_digits_is_never_taken_for_a_commit(run, path, three):
    three.tag("2026")
    three.tag("1")
    assert run("info", path, "--at", "2026", "--json")["episodes"] == 3
    assert "write 4 for the tag" in run("restore", path, "1", code=2)
    assert run("info", path, "--at", "01", "--json")["episodes"] == 1


def test_info_counts_added_columns_and_shows_metadata(run, path, three):
    three.add_columns(lambda episode: {"twice": 2 * episode["action"]})
    three.set_metadata({"robot": "腕\x1b[2J", "names": {"obs/state": ["x", "y", "z"]}})
    info = run("info", path, "--json")
    assert info["stored_bytes"] == sum(file.stat().st_size for file in segment_files(path))
    assert info["metadata"] == three.metadata
    assert 'names/obs/state  ["x", "y", "z"]' in run("info", path)
    assert "\x1b" not in run("info", path)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("delete test.traj 1 9", 3, "no episode 9"),
        ("tag test.traj --remove absent", 2, "no tag 'absent'"),
        ("tag test.traj new --remove old", 2, "either"),
        ("restore test.traj 99", 2, "at most 3"),
        ("vacuum test.traj --at 1", 2, "--at"),
        ("set-attrs test.traj absent.csv", 3, "could not read absent.csv"),
    ],
)
def test_a_refused_edit_changes_nothing(run, path, three, arguments, code, message):
    before = contents(path)
    assert message in run(*arguments.split(), code=code)
    assert contents(path) == before


@pytest.mark.parametrize(
    "data",
    [
        saved().encode(),
        saved(end="\r\n").encode("utf-8-sig"),
        saved(";", ",", "\r\n").encode("utf-8-sig"),
        saved(";", ",").replace("TRUE", "WAHR").replace("FALSE", "FALSCH").encode(),
        saved("\t", ",", "\r\n").encode(),
        saved(end="\r").encode(),
        f"sep=;\nLabels, May;;\n;;\n{saved(';').replace('episode', ' Episode')};;;\n\n".encode(),
    ],
    ids=["plain", "bom", "semicolons", "german", "tabs", "cr", "title-and-empty-rows"],
)
def test_each_way_of_saving_gives_the_same_attributes(run, path, three, data):
    Path("labels.csv").write_bytes(data)
    assert "operator   text" in run("set-attrs", path, "labels.csv")
    assert_same([dict(episode.attrs) for episode in three.refresh()], ATTRS)


def test_utf_16_is_read_once_it_is_named(run, path, three):
    Path("labels.csv").write_bytes(saved("\t", ",", "\r\n").encode("utf-16"))
    assert "--encoding" in run("set-attrs", path, "labels.csv", code=2)
    run("set-attrs", path, "labels.csv", "--encoding", "utf-16")
    assert_same([dict(episode.attrs) for episode in three.refresh()], ATTRS)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("episode,x\n0,1.234", "", 1.234),
        ("episode;x\n0;1.234", "--decimal ,", 1234),
        ("episode;x\n0;1,234", "--decimal ,", 1.234),
        ("episode;x;y\n0;1,234;0,5", "", 1.234),
        ("episode;x\n0;-1.234,5", "", -1234.5),
        ("episode;x\n0;1,5E-03", "", 0.0015),
        ("episode,x\n0,18446744073709551615\n1,0.5", "", 2**64 - 1),
        ("episode,x\n0,1.10\n1,NA", "--text x", "1.10"),
        ('episode, "x"\n0, "a, ""b"""', "", 'a, "b"'),
        ('episode|x\n0|5" wide', "", '5" wide'),
        ("episode,x\n0,2026-05-01", "", "2026-05-01"),
        ("episode,x\n0,café", "--encoding cp1252", "café"),
    ],
)
def test_a_cell_is_read_as_the_file_or_an_option_shows(run, path, three, text, options, expected):
    Path("labels.csv").write_text(text, "cp1252")
    run("set-attrs", path, "labels.csv", *options.split())
    assert_same(three.refresh()[0].attrs["x"], expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode;x\n0;2\n1;1,234", "line 3, column 'x': '1,234' may be 1234 or 1.234"),
        ("episode;x\n0;1.234", "--decimal"),
        ("episode,x\n0,0.5\n\n1,lost", "line 4, column 'x': 'lost' is no number"),
        ("episode,x\n0,TRUE\n1,yes", "'yes' is no flag"),
        ("episode,x\n0,0,5", "line 2: '5' stands in column 3"),
        ('episode,x\n0,"open\n1,b', "line 2: check the quotes"),
        ("episode,x\n0,a\n0,b", "is on line 2 already"),
        ("episode,x\n0,a\n9,b", "line 3, column 'episode': '9' is not the id"),
        ("episode,x\n0,a\n,b", "line 3, column 'episode': '' is not the id"),
        ("episode,x,x\n0,a,b", "two columns are 'x'"),
        ("episode,length\n0,99", "'length' is computed"),
        ("id,x\n0,a", "a column 'episode'"),
        ("episode,x\n", "no rows"),
        ("episode,x\n0,café", "--encoding"),
    ],
)
def test_an_unclear_file_is_refused_with_its_cause(run, path, three, text, message):
    before = contents(path)
    Path("labels.csv").write_text(text, "cp1252")
    assert message in run("set-attrs", path, "labels.csv", code=2)
    assert contents(path) == before


def test_the_table_of_episodes_comes_back_with_only_its_edits(run, store):
    for number in range(2):
        attrs = {"tasks": ["lift", "it"], "version": f"1.{number}0", "seed": 2**63 + number}
        attrs["note"] = ["line one\r\nline two", " indented "][number]
        store.append({"reward": np.ones(3)}, attrs=attrs)
    expected = [dict(episode.attrs) for episode in store]
    table = store.episodes()
    table.loc[1, "tasks"], expected[1]["tasks"] = '["push"]', ["push"]
    table.to_csv("labels.csv")
    run("set-attrs", store.path, "labels.csv")
    assert_same([deepcopy(episode.attrs) for episode in store.refresh()], expected)
    Path("labels.csv").write_text("episode,tasks\n0,push")
    assert "is not JSON" in run("set-attrs", store.path, "labels.csv", code=2)
