import json
import re
import shlex
import subprocess
import sys

import av
import numpy as np
import pytest
from PIL import Image

import trajstore
from tests.convert.importing import sources
from tests.episodes import filled, inventory, segment_files
from tests.test_docs import ROOT
from trajstore._app.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        try:
            assert main(list(map(str, arguments))) == code
        except SystemExit as exit:
            assert exit.code == code  # noqa: PT017
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out or err

    return run


def test_info_episodes_and_stats_read_as_tables_and_as_json(run, path):
    store = filled(path, [3, 500])
    assert re.search(r"obs/image +int32\[12, 12\] +yes +zstd +291 kB", run("info", path))
    info = run("info", path, "--json")
    assert (info["steps"], info["columns"]["action"]["raw_bytes"]) == (503, 503 * 8)
    assert 0 < sum(x["stored_bytes"] for x in info["columns"].values()) < info["stored_bytes"]
    store.append(store[0] | {"reward": np.float32([np.nan] * 3)})
    assert run("episodes", path).splitlines()[1].split() == ["0", "3", "True", "0", "3", "0"]
    assert run("episodes", path, "--json")[2] == {
        "episode": 2,
        "length": 3,
        "start": 0,
        "complete": True,
        "total_reward": None,
        "tag": 0,
    }
    assert re.search(r"obs/state\[2\] .* 100500 +0\n", run("stats", path, "--columns", "obs/state"))
    assert run("stats", path, "--json")["reward"]["nans"] == 3


def test_users_text_cannot_steer_the_terminal(run, store):
    store.append(
        {"\x1b[2J$\\frac{$腕": [1e308, -1e308]}, attrs={"note": "a\nb\x1b[2J", "seed": 2**63 + 1}
    )
    for command in ("info", "episodes", "stats"):
        assert "\\x1b[2J" in run(command, store.path)
    assert run("episodes", store.path, "--json")[0]["seed"] == 2**63 + 1
    assert (
        run("show", store.path) + run("show", store.path, 0) == "Wrote test.png\nWrote test-0.png\n"
    )


@pytest.mark.parametrize(
    ("names", "id_label"),
    [
        (["_episode"], "episode"),
        (["episode"], "_episode"),
        (["_episode", "episode"], "__episode"),
        (["episode", "_episode", "__episode", "length", "attrs.length", "complete"], "___episode"),
    ],
)
def test_no_attribute_hides_the_id_or_another_value(run, store, names, id_label):
    store.append({"x": [1, 2]}, attrs={name: f"my {name}" for name in names})
    [record] = run("episodes", store.path, "--json")
    assert list(record) == run("episodes", store.path).splitlines()[0].split()
    assert (record.pop(id_label), record.pop("length"), record.pop("complete")) == (0, 2, True)
    assert record.pop("start") == 0
    assert list(record.values()) == [f"my {name}" for name in names]


def test_wide_and_combining_characters_keep_a_table_aligned(run, store):
    for task in ("積み木", "cafe\u0301", "🤖", "stack"):
        store.append({"x": [1]}, attrs={"課題": task, "回": 7})
    assert run("episodes", store.path).splitlines() == [
        "episode  length  complete  start  課題    回",
        "      0       1      True      0  積み木   7",
        "      1       1      True      0  cafe\u0301     7",
        "      2       1      True      0  🤖       7",
        "      3       1      True      0  stack    7",
    ]


def test_text_that_looks_like_a_number_is_printed_as_it_is(run, store):
    texts = ["007", "1e5", "1.50", "1,000", " 2", "nan", "\x01"]
    for text in texts:
        store.append({"x": [1]}, attrs={"code": text})
    header, *lines = run("episodes", store.path).splitlines()
    assert [line[header.index("code") :] for line in lines] == [*texts[:-1], "\\x01"]


def test_advice_names_options_in_a_shell_and_keywords_in_python(run, path):
    trajstore.open(path, "x", trusted=True).append({"thing": [{1}, {2}]})
    advice = run("export", path, "steps.parquet", code=3)
    assert "with --trusted if" in advice
    assert "with --columns" in advice
    with pytest.raises(PermissionError, match=r"with trusted=True if.*with drop\('thing'\)"):
        trajstore.open(path)[0]["thing"]


def test_two_new_names_for_one_column_are_refused(run):
    np.savez("steps.npz", joints=np.zeros(3), dones=[0, 0, 1])
    renames = "--rename", "joints=state", "joints=action"
    assert "'joints' two names" in run("import", "steps.npz", "out", *renames, code=2)


def test_an_importers_advice_is_worded_for_the_shell(run, tmp_path):
    (tmp_path / "unknown").mkdir()
    (tmp_path / "unknown/notes.txt").write_text("no dataset")
    assert "; --format tells" in run("import", "unknown", "out", code=3)
    with pytest.raises(trajstore.Error, match="; format= tells"):
        trajstore.import_dataset("unknown", "out")


@pytest.mark.parametrize("name", ["trusted=True", "columns=", "missing='skip'", "verify()"])
def test_users_text_in_an_error_is_left_as_it_is(run, path, name):
    trajstore.open(path, "x", trusted=True).append({name: [{1}, {2}]})
    assert f"column {name!r} holds" in run("export", path, "steps.parquet", code=3)
    assert f"no column {name + 's'!r}" in run("stats", path, "--columns", name + "s", code=3)
    assert name in run("info", name, code=3)


def test_an_empty_store_has_answers(run, store):
    assert "0 episodes" in run("info", store.path) + run("verify", store.path)
    assert run("episodes", store.path, "--json") == []
    assert "length" in run("episodes", store.path)
    assert "no episodes" in run("show", store.path, code=2)


def test_verify_names_the_episodes_and_the_rest_can_be_saved(run, path):
    filled(path, [3, 4, 5])
    segment_files(path)[1].write_bytes(b"")
    assert "Affected episodes: 1\n" in run("verify", path, code=1)
    assert run("verify", path, "--json", code=1)["episodes"] == [1]
    assert "damaged" in run("copy", path, "saved", code=1)
    assert "without 1 damaged episode\n" in run("copy", path, "saved", "--skip-damaged")
    assert [x[0] for x in inventory(trajstore.open("saved"))] == [0, 2]
    next(path.glob("log/*1.arrow")).write_bytes(b"")
    assert "does not open" in run("verify", path, "--json", code=1)["problems"][0]["message"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("", 2, "COMMAND"),
        ("show test.traj x", 2, "invalid int"),
        ("info test.traj --storage-options {secret", 2, "it is not JSON"),
        ("compact absent", 3, "no store at"),
        ("show test.traj 9", 3, "no episode 9"),
        ("show test.traj 99999999999999999999", 3, "no episode"),
        ("show test.traj 0 -o test.traj/log/latest/x.png", 3, "could not"),
        ("show test.traj -o x.mp4", 2, ".png"),
        ("show test.traj 0 -o x.mp4", 2, "no camera"),
        ("stats test.traj --columns x", 3, "no column 'x'"),
        ("export test.traj x.csv", 2, "--format"),
        ("import test.traj x", 2, "a store already"),
    ],
)
def test_an_error_is_one_line_and_makes_nothing(run, path, tmp_path, arguments, code, message):
    filled(path, [3])
    [line] = run(*arguments.split(), code=code).splitlines()
    assert message in line
    assert "secret" not in line
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["test-0.png", "mine.svg", "mine.mp4"])
def test_show_replaces_no_file(run, store, tmp_path, name):
    store.append({"camera": np.zeros((2, 16, 16, 3), np.uint8)})
    (tmp_path / name).write_text("precious")
    output = [] if name == "test-0.png" else ["-o", name]
    assert "exists already" in run("show", store.path, 0, *output, code=3)
    assert (tmp_path / name).read_text() == "precious"


def test_pictures_and_videos_show_the_episodes_frames(run, store):
    frames = np.stack([sources.numbered_frame(t) for t in range(41)])
    red = np.broadcast_to(np.uint8([255, 0, 0])[:, None, None], (41, 3, 33, 21))
    columns = {"camera": frames, "first": red, "depth": np.full((41, 40, 40), np.nan, np.float32)}
    store.append(
        columns | {"action": np.arange(41), "state": np.ones((41, 30)), "reward": np.ones(41)}
    )
    run("show", store.path, 0, "-o", "strip.png")
    assert (np.asarray(Image.open("strip.png").convert("RGB")) == (255, 0, 0)).all(-1).mean() > 0.05
    run("show", store.path, 0, "-o", "all.mkv")
    run("show", store.path, 0, "-o", "one.mp4", "--columns", "camera", "--fps", 10)
    with av.open("one.mp4") as video:
        assert video.streams.video[0].average_rate == 10
        shown = [frame.to_ndarray(width=96, height=32, format="rgb24") for frame in video.decode()]
    assert sources.frame_numbers(shown) == list(range(41))


def test_the_manuals_commands_run(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAJSTORE_OPENX_ROOT", str(tmp_path))
    sources.toy_rlds(tmp_path / "cmu_stretch/0.1.0")
    lines = re.findall(r"^trajstore (.*)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)
    assert len({line.split()[0] for line in lines}) == 18
    [labels] = re.findall(r"^```text\n(.*?)^```", (ROOT / "docs/cli.md").read_text(), re.M | re.S)
    (tmp_path / "labels.csv").write_text(labels)
    for line in lines:
        if line.startswith("view"):  # It serves until it is stopped, as in tests/app/viewer.
            continue
        if line.startswith("set-task"):  # Unlike the real dataset, the toy has no instructions.
            trajstore.open("stretch.traj", "a").add_columns(lambda x: {"task": [""] * x.length})
        assert run(*shlex.split(line, comments=True))


def test_a_commands_details_are_in_its_own_help_alone(capsys):
    for arguments, has_details in ((["--help"], False), (["set-attrs", "--help"], True)):
        with pytest.raises(SystemExit):
            main(arguments)
        assert ("\n- An empty cell.\n" in capsys.readouterr().out) == has_details


def test_the_command_starts_without_torch(path):
    filled(path, [3])
    command = [sys.executable, "-X", "importtime", "-m", "trajstore", "info", path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ": 1 episode, 3 steps," in result.stdout
    assert not re.search(r"\| +(torch|zarr|matplotlib|flask)$", result.stderr, re.MULTILINE)
