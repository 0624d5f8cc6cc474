"""The plan of an import: what it says, and that the import follows it."""

import json

import h5py
import numpy as np
import pytest

import trajstore
from trajstore._app.cli import main


def demonstrations(file, each):
    """A robomimic file with these arrays for each episode."""
    with h5py.File(file, "w") as root:
        for number, arrays in enumerate(each):
            root.create_group(f"data/demo_{number}").update(arrays)
    return file


def demonstration(length=6, **more):
    seen = np.arange(length + 1.0)
    return {"actions": np.ones((length, 2)), "obs/x": seen[:-1], "next_obs/x": seen[1:]} | more


@pytest.fixture
def walk(tmp_path):
    step = np.arange(30)
    seen = step % 10
    arrays = {"obs": seen / 8, "next_obs": (seen + 1) / 8, "actions": step % 3, "noise": step * 1.5}
    np.savez(tmp_path / "walk.npz", **arrays, dones=step % 10 == 9, timeouts=step == 19)
    return tmp_path / "walk.npz"


def test_the_plan_tells_what_the_store_will_hold(walk, imported, caplog):
    plan = trajstore.plan_import(walk, exclude="noise")
    assert list(walk.parent.iterdir()) == [walk]
    assert plan.columns["observation"] == {
        "source": "obs, next_obs",
        "holds": "float64",
        "final": True,
    }
    assert (plan.episodes, plan.lengths) == (3, [10, 10, 10])
    assert plan.left_out["noise"] == "excluded"
    assert "dones" in plan.ends
    store = imported(walk, exclude="noise")
    assert {x: str(store.schema[x]) for x in store.schema} == {
        name: column["holds"] for name, column in plan.columns.items()
    }
    assert str(plan) in caplog.text
    assert store.metadata["import"]["source"] == "walk.npz"
    assert store.metadata["import"]["columns"] == plan.columns


def test_a_time_limit_is_not_a_terminal_state(walk, imported):
    store = imported(walk)
    assert [x["terminated"][-1] for x in store] == [True, False, True]
    assert [x["done"][-1] for x in store] == [True, True, True]
    assert "terminated" not in imported(walk, exclude="timeouts").schema
    assert "terminated" not in imported(walk, exclude="terminated").schema


@pytest.mark.parametrize(
    "names", [["done"], ["terminated"], ["terminated", "truncated"], ["done", "terminated"]]
)
def test_flags_come_back_from_lerobot_as_they_were(store, tmp_path, imported, names):
    flags = {name: np.array([False, at == 0]) for at, name in enumerate(names)}
    store.append({"action": [0.5, 1.5], **flags})
    store.to_lerobot(tmp_path / "out", fps=10)
    [back] = imported(tmp_path / "out")
    found = {x: back[x].tolist() for x in ("done", "terminated", "truncated") if x in back}
    assert found == {name: rows.tolist() for name, rows in flags.items()}


def test_a_dry_run_needs_no_destination_and_writes_nothing(walk, capsys):
    assert main(["import", str(walk), "--dry-run"]) == 0
    assert capsys.readouterr().out == f"{trajstore.plan_import(walk)}\n"
    assert main(["import", str(walk), "--json", "--dry-run", str(walk.parent / "a")]) == 0
    assert json.loads(capsys.readouterr().out)["lengths"] == [10, 10, 10]
    assert main(["import", str(walk)]) == 2
    assert list(walk.parent.iterdir()) == [walk]


def test_a_wide_source_with_odd_names_prints_briefly(tmp_path, imported):
    arrays = {f"joint{at}x": np.zeros(3, "f4" if at % 50 else "i4") for at in range(1000)}
    np.savez(tmp_path / "wide.npz", **{"a red\x1b[31m\nline": np.ones(3)}, **arrays)
    text = str(trajstore.plan_import(tmp_path / "wide.npz", ends=[]))
    assert "red\\x1b[31m\\nline" in text
    assert "1,001 in all" in text
    assert len(text.splitlines()) < 35
    kept = imported(tmp_path / "wide.npz", ends=[]).metadata["import"]
    assert len(json.dumps(kept)) < 10_000


def test_a_late_reset_shows_in_the_plan(tmp_path, imported):
    jump = demonstration(**{"next_obs/x": np.array([1.0, 2, 9, 4, 5, 6])})
    file = demonstrations(tmp_path / "a.hdf5", [demonstration()] * 20 + [jump])
    plan = trajstore.plan_import(file)
    assert "episodes 20 are cut there, first after step 2" in str(plan)
    store = imported(file)
    assert len(store) == plan.episodes == 22
    assert store[20].final["observation/x"] == 9


def test_next_values_that_go_astray_late_are_refused_with_advice(tmp_path, imported):
    astray = demonstration(**{"next_obs/x": np.full(6, -1.0)})
    file = demonstrations(tmp_path / "a.hdf5", [demonstration()] * 20 + [astray] * 2)
    with pytest.raises(trajstore.ArgumentError, match="exclude='next_obs/x'.*'next_obs/x': 'aft"):
        trajstore.plan_import(file)
    assert [x.final for x in imported(file, exclude="next_obs/x")] == [{}] * 22
    assert imported(file, rename={"next_obs/x": "after"})[21]["after"].tolist() == [-1] * 6


ODD = {
    "shape": demonstration(3, actions=np.ones((3, 5))),
    "extra column": demonstration(3, force=np.ones(3)),
    "short column": demonstration(3, actions=np.ones((2, 2))),
    "no final values": {"actions": np.ones((3, 2)), "obs/x": np.arange(3.0)},
}


@pytest.mark.parametrize("odd", ODD)
@pytest.mark.parametrize("at", [0, 2])
def test_an_episode_that_does_not_fit_is_skipped_and_named(tmp_path, imported, caplog, odd, at):
    each = [demonstration()] * 3
    file = demonstrations(tmp_path / "a.hdf5", [*each[:at], ODD[odd], *each[at:]])
    with pytest.raises(trajstore.Error, match="missing='skip'"):
        trajstore.plan_import(file)
    plan = trajstore.plan_import(file, missing="skip")
    assert (plan.episodes, plan.lengths) == (3, [6, 6, 6])
    assert f"episode {at}" in plan.left_out
    store = imported(file, missing="skip")
    assert store.episodes().length.tolist() == [6, 6, 6]
    assert f"Skipping episode {at}" in caplog.text
    assert [x.length for x in trajstore.stream(file, missing="skip")] == [6, 6, 6]


def test_whole_numbers_do_not_make_an_episode_with_fractions_odd(tmp_path, imported):
    whole, half = (demonstration(rewards=np.full(6, reward)) for reward in (1, 0.5))
    store = imported(demonstrations(tmp_path / "a.hdf5", [whole, whole, half]), missing="skip")
    assert [episode["reward"][0] for episode in store] == [1, 1, 0.5]


def test_the_kept_plan_names_no_folder_and_troubles_nothing(tmp_path, imported, caplog):
    files = [
        demonstrations(tmp_path / name, [demonstration(rewards=np.ones(6)), ODD["short column"]])
        for name in ("a.hdf5", "b.hdf5")
    ]
    stores = [imported(file, missing="skip") for file in files]
    assert tmp_path.name not in json.dumps(stores[0].metadata)
    caplog.clear()
    assert "import" not in trajstore.merge(stores, tmp_path / "both").metadata
    assert stores[0].map(lambda x: x, tmp_path / "mapped").metadata == stores[0].metadata
    stores[0].to_parquet(tmp_path / "a.parquet")
    stores[0].to_minari(tmp_path / "a-v0")
    assert "'import" not in caplog.text
    assert "import" not in json.loads((tmp_path / "a-v0/data/metadata.json").read_text())


def test_an_unknown_layout_points_to_the_manual(tmp_path):
    (tmp_path / "steps.bin").write_bytes(b"\0")
    with pytest.raises(trajstore.UnsupportedError, match="'Any other layout' in docs/importing.md"):
        trajstore.plan_import(tmp_path)


def episode_folders(root, names):
    for length, name in enumerate(names, 3):
        (root / name).mkdir()
        np.save(root / name / "actions.npy", np.arange(length) / 2)
        np.save(root / name / "dones.npy", np.arange(length) == length - 1)


def test_numbered_folders_are_episodes_whatever_their_prefixes(tmp_path):
    episode_folders(tmp_path, ["failure_1", "success_0", "success_2"])
    assert trajstore.plan_import(tmp_path).lengths == [3, 4, 5]


@pytest.mark.parametrize("names", [["test", "train"], ["hopper-v2", "walker-v2"]])
def test_other_folders_are_one_dataset_only_if_the_user_says_so(tmp_path, names):
    episode_folders(tmp_path, names)
    with pytest.raises(trajstore.ArgumentError, match="several datasets.*format='arrays'"):
        trajstore.plan_import(tmp_path)
    assert trajstore.plan_import(tmp_path, format="arrays").lengths == [3, 4]


def test_json_lines_are_found_under_the_suffix_json(tmp_path):
    lines = [json.dumps({"episode": at // 2, "action": at}) for at in range(4)]
    (tmp_path / "steps.json").write_text("\n".join(lines))
    (tmp_path / "config.json").write_text(json.dumps({"seed": 1}, indent=2))
    assert trajstore.plan_import(tmp_path).lengths == [2, 2]
    assert trajstore.plan_import(tmp_path / "steps.json").lengths == [2, 2]


def test_last_next_values_that_are_absent_give_no_final_values(tmp_path, imported):
    absent = demonstration(3, **{"next_obs/x": np.array([1, 2, np.nan])})
    store = imported(demonstrations(tmp_path / "a.hdf5", [absent] * 2))
    assert [(x.length, x.final) for x in store] == [(3, {})] * 2
    store = imported(demonstrations(tmp_path / "b.hdf5", [absent, demonstration(3)]))
    assert store[1].final["observation/x"] == 3
