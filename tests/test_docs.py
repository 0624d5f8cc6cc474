"""Every Python example in the manual runs. Those of one page share their names."""

import json
import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pyarrow as pa
import pytest

from tests.convert.importing.sources import toy_lerobot, toy_rlds
from tests.episodes import filled
from tests.optional import needs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def run_examples(page):
    names = {}
    for example in EXAMPLE.findall(page.read_text()):
        exec(compile(example, str(page), "exec"), names)
    return names


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torchrl", "ignore::FutureWarning:torchrl")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text()) and page.name != "ray.md"],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAJSTORE_OPENX_ROOT", str(tmp_path))
    toy_rlds(tmp_path / "cmu_stretch/0.1.0")
    if page.name == "buckets.md":
        monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("moto"))
    if page.name == "preprocessing.md":
        toy_lerobot(tmp_path / "downloads/arm", "v3.0", [9, 12])
        toy_lerobot(tmp_path / "downloads/humanoid", "v2.1", [20])
    run_examples(page)
    assert list(tmp_path.glob("*.traj"))


def test_two_real_robots_are_learned_together(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("downloads").mkdir()
    Path("downloads/arm").symlink_to(samples / "lerobot/v30_rebot")
    Path("downloads/humanoid").symlink_to(samples / "lerobot/v21_unitree_g1")
    losses = run_examples(ROOT / "docs/preprocessing.md")["losses"]
    assert losses[-1] < losses[0] / 3


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                assert anchor in [
                    re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
                ]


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
