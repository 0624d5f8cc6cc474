"""Every Python example in the manual runs. Those of one page share their names."""

import json
import os
import pickle
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jsonschema
import numpy as np
import pyarrow as pa
import pytest
import torch

import trajstore
from tests.convert.importing.sources import toy_rlds
from tests.episodes import filled
from tests.optional import needs
from trajstore._app.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
OWN_TESTS = {"ray.md", "robot-walk.md", "rl-walk.md"}


def run_examples(page):
    names = {}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), names)
    return names


def run_command(line):
    """Runs a shell line of a walk, but for those that install, wait for Ctrl-C, or lack LeRobot."""
    program, *arguments = shlex.split(line)
    if program == "trajstore" and arguments[0] == "view":
        assert len(trajstore.open(arguments[1]))
    elif program == "trajstore":
        assert main(arguments) == 0
    elif program == "python":
        subprocess.run([sys.executable, ROOT / arguments[0], *arguments[1:]], check=True)
    elif program == "lerobot-train":
        if trainer := shutil.which(program, path=Path(sys.executable).parent):
            offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path("hub").resolve())}
            subprocess.run([trainer, *arguments], env=os.environ | offline, check=True)
            assert list(Path("outputs").rglob("model.safetensors"))
    else:
        assert program == "pip"


def run_walk(page):
    """Runs a page's Python and its shell commands, in their order."""
    names = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            exec(compile(code, str(page), "exec"), names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line)
    return names


def toy_robot(folder, version, joints):
    """A LeRobot dataset of a robot whose joints walk at random."""
    walk = np.random.default_rng(0).normal(size=(81, joints)).cumsum(axis=0).astype(np.float32)
    names = [*(f"joint{number}.pos" for number in range(joints - 1)), "gripper.pos"]
    store = trajstore.open(f"{folder}.traj", "x")
    store.append({"observation/state": walk[:-1], "action": walk[1:], "task": ["wave"] * 80})
    store.set_metadata({"fps": 30, "names": {"observation/state": names, "action": names}})
    store.to_lerobot(folder, version=version)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torchrl", "ignore::FutureWarning:torchrl")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.name not in OWN_TESTS],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAJSTORE_OPENX_ROOT", str(tmp_path))
    toy_rlds(tmp_path / "cmu_stretch/0.1.0")
    if page.name == "buckets.md":
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("moto"))
    if page.name == "cotraining.md":
        toy_robot(tmp_path / "downloads/arm", "3.0", 7)
        toy_robot(tmp_path / "downloads/humanoid", "2.1", 26)
    if page.name == "bags.md":
        runpy.run_path(str(ROOT / "examples/toy_bags.py"))["record"](tmp_path / "recordings")
    run_examples(page)
    assert list(tmp_path.glob("*.traj"))


@needs("rosbags")
@pytest.mark.timeout(900)
def test_the_robots_walk_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_walk(ROOT / "docs/robot-walk.md")
    info = json.loads(Path("reach/meta/info.json").read_text())
    assert (info["total_episodes"], info["total_tasks"], info["fps"]) == (5, 1, 10)
    assert {"observation.images.top", "observation.state", "action"} <= info["features"].keys()


def test_the_learners_walk_runs_as_written(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    returns = run_walk(ROOT / "docs/rl-walk.md")["returns"]
    assert returns.max() > 2 * returns.iloc[0]


def test_two_real_robots_are_learned_together(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("downloads").mkdir()
    Path("downloads/arm").symlink_to(samples / "lerobot/v30_rebot")
    Path("downloads/humanoid").symlink_to(samples / "lerobot/v21_unitree_g1")
    losses = run_examples(ROOT / "docs/cotraining.md")["losses"]
    assert losses[-1] < losses[0] / 3


def test_the_openpi_recipe_gives_its_items_and_their_statistics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = run_examples(ROOT / "docs/openpi.md")["StoreDataset"]("arm.traj", 50)
    vars(dataset).update(pickle.loads(pickle.dumps(vars(dataset))))
    items = [dataset[index] for index in np.arange(len(dataset))]
    assert len(items) == 3 * 60
    assert (items[0]["prompt"], items[0]["image"].shape) == ("fold it", (48, 64, 3))
    assert (items[59]["actions"] == items[58]["actions"][1]).all()

    is_joint = np.arange(7) < 6
    chunks = [(x["actions"] - x["state"] * is_joint)[: 60 - i % 60] for i, x in enumerate(items)]
    values = {"state": [x["state"] for x in items], "actions": np.concatenate(chunks)}
    saved = json.loads(Path("assets/my_config/my_repo_id/norm_stats.json").read_text())
    assert saved["norm_stats"].keys() == values.keys()
    for key, found in saved["norm_stats"].items():
        rows = np.float64(values[key])
        expected = [rows.mean(axis=0), rows.std(axis=0), *np.quantile(rows, [0.01, 0.99], axis=0)]
        np.testing.assert_allclose([found[x] for x in ("mean", "std", "q01", "q99")], expected)


def test_the_readmes_links_lead_somewhere():
    """`mkdocs build --strict` checks those of the manual."""
    targets = re.findall(r"\]\((?!http)([^)]*)\)", (ROOT / "README.md").read_text())
    assert targets
    assert [target for target in targets if not (ROOT / target).exists()] == []


def test_no_page_tells_of_an_earlier_release():
    for page in PAGES:
        assert not re.search(r"(?<![\w.:])0\.[12]\.0\b|trajstore 0\.[12]\b", page.read_text()), page


def test_an_edited_stores_log_and_tags_follow_the_schemas(path):
    store = filled(path, [5, 6, 7])
    store.tag("raw")
    store.set_attrs({0: {"success": True}})
    store.trim({1: (2, 4)})
    store.add_columns(lambda episode: {"twice": 2 * episode["action"]})
    store.rename_columns({"obs": "observation"})
    store.set_metadata({"fps": 30, "names": {"observation/state": ["x", "y", "z"]}})
    store.tag("edited")
    store.compact()
    store.tag("compact")
    store.restore("edited")
    store.untag("raw")
    store._source.log.write_checkpoint(store._source.log.state)

    header, pieces = (
        json.loads((ROOT / f"schemas/{name}.json").read_text())
        for name in ("entry-header", "pieces")
    )
    always, optional = (
        [(field["name"], field["type"], field["nullable"]) for field in pieces[key]]
        for key in ("fields", "optional_fields")
    )
    validator, seen = jsonschema.Draft202012Validator(header), set()
    for file in [*path.glob("log/*.arrow"), *path.glob("tags/*")]:
        schema = pa.ipc.open_file(file).schema
        record = json.loads(schema.metadata[b"trajstore"])
        validator.validate(record)
        fields = [(field.name, str(field.type), field.nullable) for field in schema]
        assert fields in (always, always + optional)
        seen |= {*record, *record.get("checkpoint", ()), *schema.names}
    assert seen >= {"replaced", "reset", "tagged", "untagged", "tags", "pins", "begins"}


@needs("gymnasium")
def test_cartpole_is_learned_online():
    output = subprocess.check_output([sys.executable, ROOT / "examples/cartpole.py"], text=True)
    returns = [float(value) for value in re.findall(r"return (\S+)", output)]
    assert returns[0] < 40 < 150 <= returns[-1]


@needs("gymnasium", "ale_py")
def test_the_demo_learns():
    output = subprocess.check_output([sys.executable, ROOT / "examples/atari.py"], text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 4
    assert all(text in output for text in ("total_reward", "MB on disk", "slices a second"))
