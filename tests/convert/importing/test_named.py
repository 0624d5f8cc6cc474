"""Named arrays and tables. An observation is its (episode, step), so a wrong cut cannot pass."""

import ast
import json
import pickle
import re
import shlex
from itertools import product

import h5py
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from tensordict import TensorDict

import trajstore
from tests.episodes import assert_same
from trajstore._app.cli import main
from trajstore._convert import numpy_files

LENGTHS = [5, 3, 4]


def steps(lengths=LENGTHS, first=0):
    episode = np.repeat(np.arange(len(lengths)), lengths) + first
    step = np.concatenate([np.arange(length) for length in lengths])
    seen = np.stack([episode, step], axis=1).astype(np.float32)
    return {
        "episode": episode,
        "step": step,
        "obs": seen,
        "next_obs": seen + np.float32([0, 1]),
        "actions": (100 * episode + step + 1)[:, None],
        "rewards": step / 2,
        "dones": step == np.repeat(lengths, lengths) - 1,
    }


def only(columns, *names):
    return {name: columns[name] for name in ("obs", "actions", *names)}


def each_episode(columns):
    for episode in np.unique(columns["episode"]):
        yield {name: rows[columns["episode"] == episode] for name, rows in columns.items()}


def alternating(lengths_by_env):
    envs = [steps(lengths, 10 * env) for env, lengths in enumerate(lengths_by_env)]
    stacked = {name: np.stack([env[name] for env in envs], axis=1) for name in envs[0]}
    return {name: rows.reshape(-1, *rows.shape[2:]) for name, rows in stacked.items()}, stacked


def table(columns):
    return pa.table({name: rows.tolist() for name, rows in columns.items()})


def save(file, columns):
    if file.suffix == ".npz":
        np.savez_compressed(file, **columns)
    elif file.suffix == ".h5":
        with h5py.File(file, "w") as root:
            root.update(columns)
    elif file.suffix == ".pt":
        torch.save({name: torch.as_tensor(rows) for name, rows in columns.items()}, file)
    elif file.suffix == ".parquet":
        pyarrow.parquet.write_table(table(columns), file, row_group_size=4)
    elif file.suffix == ".arrow":
        pyarrow.feather.write_feather(table(columns), file)
    else:
        pd.DataFrame({name: rows.tolist() for name, rows in columns.items()}).to_csv(file)
    return file


def check(episodes, lengths=LENGTHS, has_finals=None):
    episodes = list(episodes)
    assert sorted(episode.length for episode in episodes) == sorted(lengths)
    for episode in episodes:
        seen, tag = episode["observation"], episode["observation"][0, 0]
        assert seen.tolist() == [[tag, step] for step in range(episode.length)]
        assert (episode["action"][:, 0] == 100 * seen[:, 0] + seen[:, 1] + 1).all()
        if has_finals is not None:
            finals = {name: value.tolist() for name, value in episode.final.items()}
            assert finals == ({"observation": [tag, episode.length]} if has_finals else {})


SUFFIXES = pytest.mark.parametrize("suffix", ["npz", "h5", "pt", "parquet", "arrow", "csv"])


@SUFFIXES
@pytest.mark.parametrize(
    ("column", "notice"),
    [
        ("episode", "where 'episode' changes"),
        ("step", "where 'step' begins again"),
        ("dones", "at each 'dones'"),
        ("next_obs", "where the next observation does not follow"),
    ],
)
def test_a_row_a_step_is_cut_by_any_one_sign(tmp_path, imported, caplog, suffix, column, notice):
    store = imported(save(tmp_path / f"a.{suffix}", only(steps(), column)))
    check(store, has_finals=column == "next_obs")
    assert store.episodes().complete.all()
    assert re.search(f"(?s): 3 episodes.*They end {notice}", caplog.text)


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_starts": steps()["step"] == 0},
        {"is_first": 1.0 * (steps()["step"] == 0)},
        {"episode_terminals": steps()["dones"], "terminals": np.zeros(12)},
        {"episode_lengths": LENGTHS},
        {"not_done": 1.0 - steps()["dones"]},
        {"done": np.where(steps()["dones"], 1, np.nan)},
        {"done": steps()["dones"].astype(str)},
        {"time": steps()["step"] / 50},
        {"indices": [5, 8]},
        {"episode_ends": [5, 8, 12]},
        {"episode_ends": [4, 7, 11]},
        {"episode_starts": [0, 5, 8]},
        {"traj_id": np.repeat(["z", "a", "m"], LENGTHS)},
    ],
    ids=str,
)
def test_boundaries_have_many_spellings(tmp_path, imported, marks):
    returns = {"episode_returns": [7.0, 8, 9], "seed": 4}
    store = imported(save(tmp_path / "a.npz", only(steps()) | marks | returns))
    check(store)
    assert store.episodes()[["episode_returns", "seed"]].values.tolist() == [[7, 4], [8, 4], [9, 4]]


def test_observations_may_have_a_row_more_for_each_episode(tmp_path, imported, caplog):
    seen = [np.concatenate([x["obs"], x["next_obs"][-1:]]) for x in each_episode(steps())]
    columns = {"obs": np.concatenate(seen), "acts": steps()["actions"], "indices": [5, 8]}
    file = save(tmp_path / "a.npz", columns | {"infos": np.array([{}] * 12)})
    check(imported(file), has_finals=True)
    assert "Left out infos" in caplog.text
    check(imported(file, exclude="infos"))


@pytest.mark.parametrize(
    ("name", "suffix"),
    [
        *product(["traj_{}/{}", "{1}_{0}"], ["h5", "npz"]),
        ("all/run {}/{}", "h5"),
        ("data/{}/{}", "h5"),
    ],
)
def test_a_group_an_episode_is_never_cut_at_a_success(tmp_path, imported, name, suffix):
    columns = {}
    for number, episode in zip((2, 10, 11), each_episode(steps()), strict=True):
        own = only(episode, "next_obs") | {"terminated": episode["step"] % 2 == 1}
        columns |= {name.format(number, key): rows for key, rows in own.items()}
    store = imported(save(tmp_path / f"a.{suffix}", columns))
    check(store, has_finals=True)
    assert store.episodes().length.tolist() == LENGTHS


@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet", "csv"])
@pytest.mark.parametrize("name", ["episode_{}.{}", "run{}/data.{}"])
def test_a_file_or_a_folder_an_episode(tmp_path, imported, suffix, name):
    for number, episode in enumerate(each_episode(steps())):
        (file := tmp_path / name.format(number, suffix)).parent.mkdir(exist_ok=True)
        save(file, only(episode) | {"done": episode["step"] > 1})
        if "/" in name:
            (file.parent / "meta.json").write_text(json.dumps({"seed": number}), "utf-8-sig")
    store = imported(tmp_path, workers=2)
    check(store)
    assert "/" not in name or store.episodes().seed.tolist() == [0, 1, 2]


def test_a_folder_of_arrays_and_a_folder_of_shards(tmp_path, imported):
    (tmp_path / "arrays").mkdir()
    (tmp_path / "shards").mkdir()
    for name, rows in only(steps(), "dones").items():
        np.save(tmp_path / f"arrays/{name}.npy", rows)
    for number, rows in enumerate([slice(7), slice(7, None)]):
        part = {name: values[rows] for name, values in only(steps(), "episode").items()}
        save(tmp_path / f"shards/part-{number}.parquet", part)
    check(imported(tmp_path / "arrays"))
    check(imported(tmp_path / "shards"))


def test_each_file_of_a_folder_may_hold_several_episodes(tmp_path, imported):
    for number in range(2):
        save(tmp_path / f"{number}.npz", only(steps(first=3 * number), "dones"))
    check(imported(tmp_path), LENGTHS * 2)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_row_an_episode(tmp_path, imported, is_nested):
    rows = [table(only(episode, "rewards")) for episode in each_episode(steps())]
    rows = [{"steps": x.to_pylist()} if is_nested else x.to_pydict() for x in rows]
    episodes = pa.Table.from_pylist([x | {"task": f"t{n}"} for n, x in enumerate(rows)])
    (tmp_path / "train").mkdir()
    shards = [{"filename": f"data-0000{number}-of-00002.arrow"} for number in range(2)]
    for shard, part in zip(shards, (episodes[:2], episodes[2:]), strict=True):
        with pa.ipc.new_stream(tmp_path / "train" / shard["filename"], part.schema) as stream:
            stream.write(part)
    (tmp_path / "train/state.json").write_text(json.dumps({"_data_files": shards}))
    (tmp_path / "train/dataset_info.json").write_text("{}")
    store = imported(tmp_path)
    check(store)
    assert [x["task"][0] for x in store] == ["t0", "t1", "t2"]


@pytest.mark.parametrize("mark", ["lengths", "mask", "dones"])
def test_padded_arrays_of_episodes_lose_their_padding(tmp_path, imported, mark):
    def padded(rows):
        return np.pad(rows, [(0, 5 - len(rows))] + [(0, 0)] * (rows.ndim - 1))

    episodes = [x | {"mask": x["step"] >= 0} for x in each_episode(steps())]
    columns = {name: np.stack([padded(x[name]) for x in episodes]) for name in episodes[0]}
    columns["lengths"] = np.array(LENGTHS)
    check(imported(save(tmp_path / "a.npz", only(columns, "rewards", mark))))


def test_arrays_of_steps_and_environments_are_told_from_those_of_episodes(tmp_path, imported):
    _, stacked = alternating([[5, 3, 4], [2, 10]])
    file = save(tmp_path / "a.npz", only(stacked, "rewards", "dones", "next_obs"))
    check(imported(file), [5, 3, 4, 2, 10], has_finals=True)


@pytest.mark.parametrize("signs", ["episode", "next_obs", "step", "env dones", "next_obs dones"])
def test_environments_that_alternate_are_pulled_apart(tmp_path, imported, signs):
    columns, _ = alternating([[9, 7, 8], [6, 18], [24]])
    columns["env"] = np.arange(72) % 3
    store = imported(save(tmp_path / "a.parquet", only(columns, *signs.split())))
    check(store, [9, 7, 8, 6, 18, 24])


@pytest.mark.parametrize("has_ids", [False, True])
def test_so_are_those_of_a_memmap(tmp_path, imported, has_ids):
    columns = {name: torch.as_tensor(x) for name, x in alternating([[6, 6], [12]])[0].items()}
    following = {"observation": columns["next_obs"], "done": columns["dones"]}
    root = {"observation": columns["obs"], "action": columns["actions"], "next": following}
    ids = {"collector": {"traj_ids": columns["episode"]}} if has_ids else {}
    TensorDict(root | ids, [24]).memmap(tmp_path)
    check(imported(tmp_path), [6, 6, 12], has_finals=True)


def test_a_shuffled_table_is_put_in_order_by_episode_and_step(imported):
    frame = table(only(steps(), "episode", "step")).to_pandas().sample(frac=1, random_state=0)
    for source in (frame, frame.set_index(["episode", "step"]), polars.from_pandas(frame)):
        store = imported(source)
        check(store)
        assert list(store.schema) == ["observation", "action"]
    check(pickle.loads(pickle.dumps(trajstore.stream(frame))))


def doubtful():
    """Files whose defaults would be wrong, and the lengths that their errors must lead to."""
    plain = steps()
    yield "label", only(plain) | {"run": plain["episode"]}, LENGTHS
    yield "flag", only(plain) | {"over": plain["dones"]}, LENGTHS
    yield "beginning", only(plain) | {"fresh": plain["step"] == 0}, LENGTHS
    yield "counter", only(plain) | {"tick": plain["step"]}, LENGTHS
    yield "lengths", only(plain) | {"sizes": np.array(LENGTHS)}, LENGTHS
    yield "count", only(steps([4] * 3)) | {"num_episodes": 3}, [4] * 3
    yield "jumps", only(steps([20] * 5)) | {"terminals": np.zeros(100)}, [20] * 5
    maze = steps([12, 12])
    yield "goal", only(maze) | {"terminals": maze["step"] > 3, "timeouts": maze["dones"]}, [12, 12]
    yield "vector", only(alternating([[5] * 4] * 3)[0], "dones"), [5] * 12
    yield "tail", only(plain) | {"game_over": plain["dones"] & (plain["episode"] < 2)}, LENGTHS
    yield "inverted", only(plain) | {"masks": 1.0 - plain["dones"]}, LENGTHS
    yield "joined", only(plain) | {"episode": plain["episode"] % 2}, LENGTHS
    uneven = [[9, 7, 8], [6, 18], [11, 13]]
    yield "uneven", only(alternating(uneven)[0], "dones"), [9, 7, 8, 6, 18, 11, 13]
    long = steps([20] * 3)
    late = (long["step"] == 0) & (long["episode"] > 0)
    yield "cleanrl", only(long) | {"dones": late}, [20] * 3
    longer = np.append(False, plain["dones"])
    yield "longer", only(plain) | {"dones": longer}, LENGTHS
    agents = alternating([[5, 4]] * 2)[0]
    shared = only(agents, "step") | {"episode": agents["episode"] % 10}
    yield "robots", shared | {"robot": agents["episode"] // 10}, [5, 4] * 2
    yield "agents", shared, [5, 4] * 2


@pytest.mark.parametrize(("columns", "lengths"), [pytest.param(*x, id=n) for n, *x in doubtful()])
def test_a_doubt_is_refused_and_its_advice_is_right(tmp_path, imported, capsys, columns, lengths):
    file = save(tmp_path / "a.npz", columns)
    with pytest.raises(ValueError, match="Pass ") as refusal:
        imported(file)
    name, value = re.search(r"Pass (\w+)=(.*?)(?: if |; or )", str(refusal.value)).groups()
    check(imported(file, **{name: ast.literal_eval(value)}), lengths)

    command = ["import", str(file), str(tmp_path / "store")]
    assert main(command) == 2
    options = re.search(r"Pass (--.*?)(?: if |; or )", capsys.readouterr().err)[1]
    assert main([*command, *shlex.split(options)]) == 0
    check(trajstore.open(tmp_path / "store"), lengths)


def stacked_episodes(mode, side):
    def padded(rows):
        room = (0, 7 - len(rows))
        widths = [room[::side]] + [(0, 0)] * (rows.ndim - 1)
        if mode == "edge":
            return np.pad(rows, widths, "edge")
        return np.pad(rows, widths, constant_values=0 if rows.dtype == bool else mode)

    episodes = [
        x | {"mask": x["step"] >= 0, "actions": 1.0 * x["actions"]} for x in each_episode(steps())
    ]
    names = ("obs", "actions", "rewards", "dones", "mask")
    return {name: np.stack([padded(x[name]) for x in episodes]) for name in names}


@pytest.mark.parametrize(
    ("mode", "side", "marks"),
    [
        ("edge", 1, ["dones"]),
        (-1, 1, ["dones"]),
        (np.nan, 1, []),
        (0, -1, ["mask"]),
    ],
)
def test_padding_of_any_kind_is_no_step(tmp_path, imported, mode, side, marks):
    columns = only(stacked_episodes(mode, side), "rewards", *marks)
    check(imported(save(tmp_path / "a.npz", columns), episode_by="axis0"))


@pytest.mark.parametrize("side", [1, -1])
def test_rows_of_zeros_are_padding_only_if_the_user_says_so(tmp_path, imported, side):
    file = save(tmp_path / "a.npz", only(stacked_episodes(0, side), "rewards"))
    with pytest.raises(ValueError, match="ends='zeros' if .*: 3 episodes of 5, 3, 4 steps"):
        imported(file, episode_by="axis0")
    check(imported(file, episode_by="axis0", ends="zeros"))
    assert imported(file, episode_by="axis0", ends=[]).episodes().length.tolist() == [7] * 3


def test_the_unused_room_of_a_buffer_is_asked_about(tmp_path, imported):
    columns = only(steps(), "dones", "next_obs")
    roomy = {name: np.concatenate([x, np.zeros_like(x)]) for name, x in columns.items()}
    with pytest.raises(ValueError, match="ends='zeros'"):
        imported(save(tmp_path / "a.npz", roomy))
    check(imported(tmp_path / "a.npz", ends="zeros"), has_finals=True)


@pytest.mark.parametrize(("dummy", "row"), [(np.nan, 0), (np.nan, None), (0, 0)])
def test_a_row_without_an_action_is_no_step(tmp_path, imported, dummy, row):
    logs = []
    for x in each_episode(steps()):
        at = len(x["obs"]) if row is None else row
        log = {name: np.insert(1.0 * x[name], at, dummy, 0) for name in ("actions", "rewards")}
        log["obs"] = np.concatenate([x["obs"], x["next_obs"][-1:]])
        log["step_type"] = np.array([0, *(1 + x["dones"])])
        logs.append(log)
    columns = {name: np.concatenate([log[name] for log in logs]) for name in logs[0]}
    store = imported(save(tmp_path / "a.h5", columns), exclude="step_type")
    check(store, has_finals=True)
    assert all((x["reward"] == x["observation"][:, 1] / 2).all() for x in store)


@pytest.mark.parametrize("sign", ["episode", "dones"])
def test_several_agents_are_not_taken_for_time(tmp_path, imported, sign):
    plain = steps([5, 6])
    agents = {x: np.stack([plain[x]] * 2, axis=1) for x in ("obs", "actions", "rewards")}
    store = imported(save(tmp_path / "a.npz", agents | {sign: plain[sign]}))
    assert [x["observation"].shape for x in store] == [(5, 2, 2), (6, 2, 2)]


def test_files_of_environments_are_pulled_apart(tmp_path, imported):
    _, stacked = alternating([[5, 3, 4], [2, 10]])
    for number in range(2):
        save(tmp_path / f"{number}.npz", only(stacked, "rewards", "dones", "next_obs"))
    check(imported(tmp_path), [5, 3, 4, 2, 10] * 2)


def test_logs_that_each_number_their_episodes_are_not_joined(tmp_path, imported):
    for seed in range(2):
        save(tmp_path / f"seed{seed}.csv", only(steps(), "episode"))
    check(imported(tmp_path), LENGTHS * 2)


@pytest.mark.parametrize("sign", ["episode", "dones"])
def test_an_episode_goes_on_in_the_next_shard(tmp_path, imported, sign):
    for number, rows in enumerate([slice(3), slice(3, None)]):
        part = {name: values[rows] for name, values in only(steps(), sign).items()}
        save(tmp_path / f"part-{number}.parquet", part)
    check(imported(tmp_path))


def test_other_ways_to_save_arrays(tmp_path, imported):
    tensors = [{n: torch.as_tensor(x) for n, x in only(e).items()} for e in each_episode(steps())]
    torch.save(tensors, tmp_path / "list.pt")
    torch.save({n: [x[n].bfloat16() for x in tensors] for n in tensors[0]}, tmp_path / "ragged.pt")
    columns = only(steps(), "dones")
    records = np.zeros(12, [(name, x.dtype, x.shape[1:]) for name, x in columns.items()])
    (tmp_path / "run").mkdir()
    for name, rows in columns.items():
        records[name] = rows
        np.save(tmp_path / f"run/hopper_0_{name}.npy", rows)
    np.save(tmp_path / "records.npy", records)
    save(tmp_path / "records.h5", {"log": records})
    save(tmp_path / "splits.h5", {f"train/{name}": x for name, x in columns.items()})
    printed = pd.DataFrame({name: list(rows) for name, rows in columns.items()})
    printed.to_csv(tmp_path / "printed.csv")
    for source in list(tmp_path.iterdir()):
        check(imported(source))


def test_files_that_are_said_to_be_episodes_keep_their_numbered_agents(tmp_path, imported):
    for number, episode in enumerate(each_episode(steps())):
        agents = {f"{name}_{n}": x for n in range(2) for name, x in only(episode).items()}
        save(tmp_path / f"{number}.npz", agents)
    assert imported(tmp_path, format="npz-plain").episodes().length.tolist() == LENGTHS


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0.5,1.5\n2.5,3.5\n", "names its columns$"),
        ("episode,x\n0,1\n,2\n1,3\n", "'episode' .* is empty in row 1"),
        ("x,y\n1,1\nlost,2\n3,3\n", "line 3, column 'x'.*Correct or empty it$"),
        ('x,y\n1,"a\nb"\nlost,c\n3,d\n', "line 4, column 'x'"),
        ("x\ty\n1,234\t1\n", "may be 1234 or 1.234: .* without thousands marks$"),
        ("x,y\n1,2\n".encode("utf-16").decode("latin-1"), "save it as CSV in UTF-8$"),
    ],
)
def test_a_faulty_csv_file_is_refused_for_its_fault(tmp_path, imported, text, cause):
    (tmp_path / "a.csv").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=cause):
        imported(tmp_path / "a.csv")


def test_one_episode_can_be_insisted_on(tmp_path, imported):
    file = save(tmp_path / "a.npz", only(steps()) | {"run": steps()["episode"]})
    assert imported(file, ends=[]).episodes().length.tolist() == [12]
    assert main(["import", str(file), str(tmp_path / "store"), "--ends", "none"]) == 0
    assert len(trajstore.open(tmp_path / "store")) == 1


def test_shuffled_transitions_are_not_taken_for_episodes(tmp_path, imported):
    order = np.random.default_rng(0).permutation(120)
    columns = {
        name: rows[order] for name, rows in only(steps([40] * 3), "next_obs", "dones").items()
    }
    file = save(tmp_path / "a.npz", columns)
    with pytest.raises(ValueError, match=r"shuffled.*\n.*ends=1 "):
        imported(file)
    store = imported(file, ends=1)
    assert_same(np.stack([x.final["observation"] for x in store]), columns["next_obs"])


def test_renaming_gives_a_column_its_meaning(tmp_path, imported):
    plain = steps()
    columns = {
        "s": plain["obs"],
        "u": plain["actions"],
        "s2": plain["next_obs"],
        "junk": plain["step"],
    }
    file = save(tmp_path / "a.h5", columns)
    rename = {"s": "observation", "u": "action", "s2": "next_observation"}
    store = imported(file, rename=rename, exclude=["junk"])
    check(store, has_finals=True)
    assert list(store.schema) == ["observation", "action"]
    for options in ({"rename": {"z": "a"}}, {"exclude": "z"}, {"episode_by": "z"}, {"ends": "z"}):
        with pytest.raises(ValueError, match="names 'z'"):
            imported(file, **{"rename": rename} | options)
    with pytest.raises(ValueError, match="two columns"):
        imported(file, rename={"s": "u"})


def test_a_column_that_is_left_out_still_tells_the_boundaries(tmp_path, imported):
    file = save(tmp_path / "a.npz", only(steps(), "dones"))
    for options in ({"exclude": "dones"}, {"columns": ["observation", "action"]}):
        check(store := imported(file, **options))
        assert list(store.schema) == ["observation", "action"]


def test_a_column_that_has_lost_rows_is_named(tmp_path, imported):
    file = save(tmp_path / "a.npz", only(steps(), "dones") | {"force": np.zeros(10)})
    with pytest.raises(trajstore.CorruptionError, match="10 rows.*12 steps.*exclude='force'"):
        imported(file)
    check(imported(file, exclude="force"))


def test_a_large_array_is_read_part_by_part(tmp_path, imported, monkeypatch):
    monkeypatch.setattr(numpy_files, "_WHOLE_BYTES", 0)
    monkeypatch.setattr(numpy_files.NpzFile, "array", None)
    check(imported(save(tmp_path / "a.npz", only(steps(), "dones", "next_obs"))), has_finals=True)


def test_our_own_tables_come_back(store, tmp_path, imported):
    store = trajstore.open(store.path, "a", encodings={"camera": trajstore.Png()})
    for episode in each_episode(steps()):
        pose = episode["obs"][:, :, None].repeat(3, axis=2)
        more = {"pose": pose, "camera": pose.astype(np.uint8), "note": ["é"] * len(pose)}
        store.append({"observation": episode["obs"], "action": episode["actions"], **more})
    store.set_metadata({"names": {"observation": ["tag", "time"]}})
    store.to_parquet(tmp_path / "a.parquet")
    back = imported(tmp_path / "a.parquet")
    assert (back.schema, back.metadata["names"]) == (store.schema, store.metadata["names"])
    assert_same([x.read() for x in back], [x.read() for x in store])
    check(imported(store.to_pandas()))


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";", "decimal": ","},
        {"sep": "\t"},
        {"encoding": "utf-8-sig", "lineterminator": "\r\n"},
        {"index": True},
        {"lineterminator": "\n,,,,\n\n", "quoting": 1, "index": False},
    ],
    ids=str,
)
def test_a_csv_file_reads_the_same_however_it_was_saved(tmp_path, imported, options):
    columns = {"episode": [0, 0, 1], "x": [0.125, np.nan, 1e-7], "code": ["007", "NA", "é, ü"]}
    frame = pd.DataFrame(columns | {"done": [False, True, True], "seed": [2**63 - 1, 0, -3]})
    frame.to_csv(tmp_path / "a.csv", **{"index": False} | options)
    found = imported(tmp_path / "a.csv").to_pandas().reset_index().drop(columns="step")
    pd.testing.assert_frame_equal(found, frame, check_exact=True)


@pytest.mark.parametrize("suffix", ["npz", "hdf5", "parquet", "arrow", "csv", "pt", "zip"])
def test_a_git_lfs_pointer_is_named(tmp_path, imported, suffix):
    file = tmp_path / f"a.{suffix}"
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(FileNotFoundError, match=f"a.{suffix} is a Git LFS pointer"):
        imported(file)


def test_published_files_import_with_the_defaults(samples, imported):
    store = imported(source := samples / "npz/stable_baselines_expert")
    assert store.episodes().length.tolist() == [200] * 100
    assert np.allclose(store.episodes().total_reward, store.episodes().episode_returns)

    store = imported(source := samples / "npz/imitation_rollouts")
    assert store.episodes().length.tolist() == [200] * 56
    with np.load(source / "final.npz") as arrays:
        assert_same(store[55]["observation"], arrays["obs"][-201:-1])
        assert_same(store[54].final["observation"], arrays["obs"][-202])

    store = imported(source := samples / "maniskill/pick_cube")
    assert store.episodes().length.tolist() == [11, 11, 18, 8, 9, 8, 6, 8, 8, 5]
    assert (store.episodes().elapsed_steps == store.episodes().length).all()
    with h5py.File(source / "trajectory.h5") as root:
        assert_same(store[9].final["observation"], root["traj_9/obs"][-1])
