"""Arrays and tables that can be read in two ways. An observation is its (episode, step)."""

import ast
import gzip
import json
import re

import gymnasium
import numpy as np
import pandas as pd
import pyarrow.csv
import pytest

import trajstore
from tests.convert.importing.test_named import (
    LENGTHS,
    alternating,
    check,
    doubtful,
    each_episode,
    only,
    save,
    steps,
    table,
)
from tests.episodes import assert_same


def advised(message):
    """The first keyword that an error or a notice names."""
    name, value = re.search(r"Pass (\w+)=(.*?)(?: if |; or )", str(message)).groups()
    return {name: ast.literal_eval(value)}


def readings(imported, source, **given):
    """Follows each line of a refusal's advice, and checks that it gives what the line says."""
    with pytest.raises(ValueError, match="Pass ") as refusal:
        imported(source, **given)
    found = []
    for words, count, shown in re.findall(
        r"Pass (.*?) if .*: (\d+) episodes? of ([\d, ]*\d)", str(refusal.value)
    ):
        call = ast.parse(f"f({words})", mode="eval").body
        options = {x.arg: ast.literal_eval(x.value) for x in call.keywords}
        lengths = [episode.length for episode in trajstore.stream(source, **given | options)]
        assert (len(lengths), ", ".join(map(str, lengths[:5]))) == (int(count), shown)
        found.append((options, lengths))
    return found


def after_advice(imported, source):
    with pytest.raises(ValueError, match="Pass ") as refusal:
        imported(source)
    return imported(source, **advised(refusal.value))


@pytest.mark.parametrize("suffix", ["npz", "h5", "pt"])
def test_axes_that_nothing_tells_apart_are_asked_for(tmp_path, imported, suffix):
    columns = only(alternating([[9]] * 3)[1], "rewards")
    file = save(tmp_path / f"a.{suffix}", columns)
    check(after_advice(imported, file), [9] * 3)
    [episode] = imported(file, ends=[])
    assert_same(episode["observation"], columns["obs"])


@pytest.mark.parametrize("suffix", ["npz", "h5", "pt"])
def test_the_second_axis_is_one_of_agents_only_if_a_flag_lacks_it(tmp_path, imported, suffix):
    stacked = alternating([LENGTHS] * 2)[1]
    columns = only(stacked, "rewards", "next_obs") | {"terminals": stacked["dones"]}
    check(imported(save(tmp_path / f"a.{suffix}", columns)), LENGTHS * 2)
    columns["terminals"] = stacked["dones"].all(axis=1)
    store = imported(save(tmp_path / f"b.{suffix}", columns))
    assert store.episodes().length.tolist() == LENGTHS
    assert_same(store[1]["observation"], stacked["obs"][5:8])


def test_numbered_arrays_of_one_length_are_asked_about(tmp_path, imported):
    agents = enumerate(each_episode(steps([4, 4])))
    columns = {f"{name}_{n}": rows for n, agent in agents for name, rows in only(agent).items()}
    file = save(tmp_path / "a.npz", columns)
    check(after_advice(imported, file), [4, 4])
    [episode] = imported(file, format="npz-plain")
    assert_same(episode.read(), columns)


@pytest.mark.parametrize("suffix", ["npz", "h5", "csv"])
def test_a_lone_file_needs_evidence_to_be_one_episode_and_one_of_many_does_not(
    tmp_path, imported, suffix
):
    for number, episode in enumerate(each_episode(steps([12] * 3))):
        file = save(
            tmp_path / f"{number}.{suffix}", only(episode) | {"phase": episode["step"] // 4}
        )
    check(imported(tmp_path), [12] * 3)
    assert readings(imported, file) == [({"ends": "phase"}, [4] * 3), ({"ends": []}, [12])]


@pytest.mark.parametrize("suffix", ["npz", "h5"])
def test_files_of_an_episode_each_get_the_usual_names(tmp_path, imported, suffix):
    for number, episode in enumerate(each_episode(steps())):
        columns = {"states": episode["obs"], "acts": episode["actions"]}
        save(tmp_path / f"{number}.{suffix}", columns)
    check(imported(tmp_path))


@pytest.mark.parametrize("beside", ["scores.csv", "metrics.jsonl", "../logs/scores.csv"])
def test_a_log_beside_npz_files_is_no_episode(tmp_path, imported, beside):
    for folder in ("data", "logs"):
        (tmp_path / folder).mkdir()
    for number, episode in enumerate(each_episode(steps())):
        save(tmp_path / f"data/{number}.npz", only(episode))
    (tmp_path / "data" / beside).write_text("a,b\n1,2\n")
    check(imported(tmp_path))


def d4rl(lengths):
    plain = steps(lengths)
    is_odd = plain["episode"] % 2 == 1
    flags = {"terminals": plain["dones"] & is_odd, "timeouts": plain["dones"] & ~is_odd}
    return plain, only(plain) | flags


def test_flags_that_disagree_are_asked_about(tmp_path, imported):
    plain, columns = d4rl([9, 8, 7])
    file = save(tmp_path / "a.h5", columns | {"dones": plain["dones"] | (plain["step"] == 4)})
    found = readings(imported, file)
    assert found[0] == ({"ends": ["terminals", "timeouts"]}, [9, 8, 7])
    assert ({"ends": "dones"}, [5, 4, 5, 3, 5, 2]) in found


def test_d3rlpy_cuts_only_at_its_episode_terminals(tmp_path, imported):
    plain = steps()
    flags = {"terminals": plain["step"] == 1, "episode_terminals": plain["dones"]}
    check(imported(save(tmp_path / "a.h5", only(plain) | flags)))


@pytest.mark.parametrize("sign", ["dones", "episode", "step"])
@pytest.mark.parametrize(("suffix", "singles"), [("npz", 3), ("csv", 3), ("npz", 33)])
def test_one_file_among_many_may_hold_several(tmp_path, imported, sign, suffix, singles):
    for number in range(singles):
        save(tmp_path / f"{number}.{suffix}", only(steps([6], first=number), sign))
    save(tmp_path / f"{singles}.{suffix}", only(steps(first=singles), sign))
    store = imported(tmp_path)
    check(store, [6] * singles + LENGTHS)
    assert store.episodes().complete.all()


def test_a_success_that_is_lost_again_is_asked_about(tmp_path, imported):
    for number, episode in enumerate(each_episode(steps([9] * 3))):
        is_success = np.isin(episode["step"], [2, 3, 8] if number == 1 else [8])
        save(tmp_path / f"{number}.npz", only(episode) | {"dones": is_success})
    assert ({"ends": []}, [9] * 3) in readings(imported, tmp_path)


@pytest.mark.parametrize("suffix", ["npz", "csv"])
@pytest.mark.parametrize("name", ["run", "zzz"])
def test_an_unknown_label_in_many_files_is_asked_for(tmp_path, imported, suffix, name):
    for number in range(2):
        plain = steps(first=3 * number)
        save(tmp_path / f"{number}.{suffix}", only(plain) | {name: plain["episode"] % 3})
    check(after_advice(imported, tmp_path), LENGTHS * 2)


def test_start_flags_may_have_more_rows_than_there_are_steps(tmp_path, imported):
    for last in (False, True):
        starts = {"episode_starts": np.append(steps()["step"] == 0, last)}
        check(imported(save(tmp_path / "a.npz", only(steps()) | starts)), has_finals=False)
    seen = np.concatenate([[*x["obs"], x["next_obs"][-1]] for x in each_episode(steps())])
    columns = {"obs": seen, "actions": steps()["actions"], "episode_starts": seen[:, 1] == 0}
    store = imported(save(tmp_path / "b.npz", columns), exclude="episode_starts")
    check(store, has_finals=True)


@pytest.mark.parametrize("sign", ["episode", "dones"])
def test_rows_that_share_a_step_are_an_episode_for_each_agent(imported, sign):
    agents = [steps([6, 4]), steps([3, 5], first=10), steps([6, 5], first=20)]
    frames = [table(only(x, "step", "dones", "episode")).to_pandas() for x in agents]
    frame = pd.concat(frames, keys=["a", "b", "c"], names=["agent", None]).reset_index("agent")
    frame["episode"] %= 10
    frame = frame.sort_values(["episode", "step"], kind="stable")
    store = imported(frame[["obs", "actions", "step", "agent", sign]])
    check(store, [6, 4, 3, 5, 6, 5])
    assert all(len(set(episode["agent"])) == 1 for episode in store)


def test_agents_that_take_turns_share_an_episode(imported):
    frame = table(only(steps(), "episode", "step")).to_pandas()
    check(imported(frame.assign(agent=frame["step"] % 2)))


def test_the_axes_of_a_lone_array_are_asked_for(tmp_path, imported):
    array = steps([6] * 3)["obs"].reshape(3, 6, 2)
    np.save(file := tmp_path / "states.npy", array)
    assert [lengths for _, lengths in readings(imported, file)] == [[6] * 3, [3] * 6, [3]]
    assert_same(np.stack([x["observation"] for x in imported(file, episode_by="axis0")]), array)
    assert_same(imported(file, ends=[])[0]["observation"], array)


def vector_log(name, mode):
    """What a loop logs, as `[calls, environments, ...]`, and the episodes that really were."""
    options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 15}
    envs = gymnasium.make_vec(name, 3, "sync", **options)
    envs.action_space.seed(0)
    obs, _ = envs.reset(seed=0)
    calls = []
    for _ in range(100):
        action = envs.action_space.sample()
        following, *outcome, _ = envs.step(action)
        calls.append((obs, action, following, *outcome))
        obs = following
    names = ("obs", "actions", "next_obs", "rewards", "terminated", "truncated")
    log = dict(zip(names, map(np.stack, zip(*calls, strict=True)), strict=True))
    episodes = []
    for env in range(3):
        start = 0
        for stop in np.flatnonzero(log["terminated"][:, env] | log["truncated"][:, env]) + 1:
            episodes.append({key: rows[start:stop, env] for key, rows in log.items()})
            start = stop + (mode == "NextStep")
    return log, episodes


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("is_flat", [False, True])
def test_the_call_that_resets_is_no_step(tmp_path, imported, name, mode, has_next, is_flat):
    log, expected = vector_log(name, mode)
    if not has_next:
        del log["next_obs"]
    if is_flat:
        log = {key: rows.reshape(-1, *rows.shape[2:]) for key, rows in log.items()}
    store = imported(save(tmp_path / "a.npz", log), episode_by=3 if is_flat else "axis1")
    found = [episode for episode in store if episode.complete]
    assert len(found) == len(expected)
    for episode, real in zip(found, expected, strict=True):
        assert_same(episode["observation"], real["obs"])
        assert_same(episode["action"], real["actions"])
        if has_next and mode == "SameStep":  # There, the next observation at an end is a reset.
            assert not episode.final
        elif has_next:
            assert_same(episode.final["observation"], real["next_obs"][-1])


def test_the_rows_of_resets_give_the_final_observations(tmp_path, imported):
    plain = steps([9, 7, 8])
    is_reset = plain["dones"]
    columns = only(plain) | {"rewards": 1.0 - is_reset, "terminated": np.roll(is_reset, -1)}
    check(imported(save(tmp_path / "a.npz", columns)), [8, 6, 7], has_finals=True)


@pytest.mark.parametrize("key", ["{}", "episode_{}"])
@pytest.mark.parametrize("lengths", [LENGTHS, [4] * 3])
def test_hdf5_with_an_array_an_episode_under_each_key(tmp_path, imported, key, lengths):
    columns = {}
    for number, episode in zip((2, 10, 11), each_episode(steps(lengths)), strict=True):
        own = only(episode, "next_obs")
        columns |= {f"{name}/{key.format(number)}": rows for name, rows in own.items()}
    file = save(tmp_path / "a.h5", columns)
    may_be_agents = key == "{}" and lengths != LENGTHS
    store = after_advice(imported, file) if may_be_agents else imported(file)
    check(store, lengths, has_finals=True)
    assert [episode["observation"][0, 0] for episode in store] == [0, 1, 2]
    if may_be_agents:
        [episode] = imported(file, ends=[])
        assert_same(episode["observation"]["10"], columns["obs/10"])


@pytest.mark.parametrize("suffix", ["csv.gz", "jsonl", "jsonl.gz"])
def test_packed_csv_and_json_lines(tmp_path, imported, suffix):
    frame = pd.DataFrame({name: rows.tolist() for name, rows in only(steps(), "dones").items()})
    file = tmp_path / f"a.{suffix}"
    frame.to_csv(file) if "csv" in suffix else frame.to_json(file, orient="records", lines=True)
    check(imported(file, workers=2))
    file.write_bytes(gzip.compress(b"{ 1")[:-4])
    with pytest.raises(trajstore.CorruptionError, match=file.name):
        imported(file)


def test_json_lines_may_have_an_episode_a_line(tmp_path, imported):
    rows = [table(only(episode, "rewards")).to_pydict() for episode in each_episode(steps())]
    pd.DataFrame(rows).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    check(imported(tmp_path))


def test_a_csv_file_is_parsed_once(tmp_path, imported, monkeypatch):
    calls, read = [], pyarrow.csv.read_csv
    monkeypatch.setattr(pyarrow.csv, "read_csv", lambda *x: calls.append(x[0].size()) or read(*x))
    file = save(tmp_path / "a.csv", only(steps([90, 80]), "dones", "next_obs"))
    check(imported(file), [90, 80], has_finals=True)
    assert calls.count(file.stat().st_size) == 1


@pytest.mark.parametrize(
    "text",
    [
        "A title\n\nepisode,x,note\n0,1,a b\n\n0,2,\n1,3,c\n",
        "Monday, robot A\nepisode,x,note\n0,1,a b\n0,2,,,\n1,3,c",
        "\r\nepisode,x,note\r0,1,a b\r0,2,\r1,3,c\r",
        "episode,x,note\n0,1,a b\n0,2\n1,3,c\n",
        'episode, x, note\n0, 1, "a b"\n0, 2, \n1, 3, "c"\n',
    ],
)
def test_uneven_csv_files_read_as_even_ones(tmp_path, imported, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    found = [(x["x"].tolist(), x["note"]) for x in imported(tmp_path / "a.csv")]
    assert found == [([1, 2], ["a b", ""]), ([3], ["c"])]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('x,y\n"1,234",0.5\n"2,500",1.5', [1234, 2500]),
        ("x\ty\n1,234\t0,5\n2,500\t1", [1.234, 2.5]),
        ("x;y\n1,234;1\n2,500;2", [1.234, 2.5]),
    ],
)
def test_other_numbers_show_what_a_comma_means(tmp_path, imported, text, expected):
    (tmp_path / "a.csv").write_text(text)
    assert imported(tmp_path / "a.csv", ends=[])[0]["x"].tolist() == expected


def test_a_stray_quote_swallows_no_rows(tmp_path, imported):
    (tmp_path / "a.csv").write_text('x,note\n1,"a\n2,b\n3,"c\n4,d\n')
    with pytest.raises(ValueError, match="line 2: check the quotes"):
        imported(tmp_path / "a.csv")


def test_a_dataframe_may_hold_images_and_times_with_a_zone(imported):
    images = np.arange(12 * 24, dtype=np.uint8).reshape(12, 2, 4, 3)
    times = pd.date_range("2024-03-31 00:30", periods=12, freq="h", tz="Europe/Berlin")
    frame = pd.DataFrame({name: list(rows) for name, rows in only(steps(), "episode").items()})
    store = imported(frame.assign(camera=list(images), when=times))
    check(store)
    assert_same(store[1]["camera"], images[5:8])
    assert (store[1]["when"] == times.tz_convert(None).to_numpy()[5:8]).all()
    assert store[1].attrs["when_time_zone"] == "Europe/Berlin"
    check(imported(pd.DataFrame([only(x, "rewards") for x in each_episode(steps())])))


def test_speeds_that_swing_are_not_taken_for_environments(tmp_path, imported):
    plain = steps([30, 30])
    position, speed = plain["episode"] / 5 + plain["step"] / 100, plain["step"] % 2
    columns = {"obs": np.stack([position, speed], axis=1), "terminals": plain["dones"]}
    store = imported(save(tmp_path / "a.h5", columns | {"actions": plain["actions"]}))
    assert_same(store[1]["observation"], columns["obs"][30:])


@pytest.mark.parametrize(("columns", "lengths"), [pytest.param(*x, id=n) for n, *x in doubtful()])
def test_every_reading_of_a_refusal_works(tmp_path, imported, columns, lengths):
    found = readings(imported, save(tmp_path / "a.npz", columns))
    assert sorted(lengths) in [sorted(x) for _, x in found]


def test_labels_and_a_counter_that_disagree_are_asked_about(tmp_path, imported):
    file = save(tmp_path / "a.npz", only(steps(), "step") | {"episode": np.arange(12) // 8})
    assert ({"ends": "step"}, LENGTHS) in readings(imported, file)


def test_episodes_that_begin_alike_can_be_cut_there(tmp_path, imported):
    file = save(tmp_path / "a.npz", only(steps()) | {"obs": steps()["obs"] * [0, 1]})
    assert readings(imported, file)[0] == ({"ends": "obs"}, LENGTHS)


def test_a_first_row_of_zeros_moves_the_actions_only_if_the_user_says_so(tmp_path, imported):
    plain = steps([6, 4, 5])
    late = np.where(plain["step"] == 0, 0.0, plain["actions"][:, 0] - 1)[:, None]
    columns = {"obs": plain["obs"], "action": late, "is_first": plain["step"] == 0}
    file = save(tmp_path / "a.h5", columns)
    (moved, lengths), (_, as_they_lie) = readings(imported, file)
    assert as_they_lie == [6, 4, 5]
    check(imported(file, exclude="is_first", **moved), lengths, has_finals=True)


def write_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize("sign", ["episode", "step", "dones"])
def test_a_list_of_steps_is_cut_by_what_it_states_at_any_depth(tmp_path, imported, sign):
    lines = []
    for plain in (steps(), steps([6], first=3)):
        records = table(only(plain, sign)).to_pylist()
        for record in records:
            record["info"] = {sign: record.pop(sign)}
        lines.append({"log": records})
    check(imported(write_lines(tmp_path / "a.jsonl", lines)), [*LENGTHS, 6])


@pytest.mark.parametrize("sign", ["step", "next_obs", "dones"])
def test_an_episode_goes_on_in_the_next_line(tmp_path, imported, sign):
    whole = table(only(steps(), "episode", sign))
    lines = [whole[:6].to_pydict(), whole[6:].to_pydict()]
    store = imported(write_lines(tmp_path / "a.jsonl", lines), episode_by="axis0")
    check(store, has_finals=sign == "next_obs")


def test_a_last_next_observation_of_null_gives_no_final_value(tmp_path, imported):
    rows = table(only(steps(), "next_obs", "dones")).to_pylist()
    rows = [row | {"next_obs": None} if row["dones"] else row for row in rows]
    check(imported(write_lines(tmp_path / "a.jsonl", rows)), has_finals=False)


@pytest.mark.parametrize("fault", ["cut", "short", "lacking", "wide"])
def test_an_odd_file_stops_an_import_before_it_writes_and_can_be_skipped(tmp_path, imported, fault):
    (source := tmp_path / "source").mkdir()
    for number, episode in enumerate(each_episode(steps([6] * 40))):
        columns = only(episode, "rewards")
        odd = {"short": columns | {"rewards": np.ones(4)}, "lacking": only(episode)}
        odd["wide"] = columns | {"obs": np.ones((6, 3))}
        save(source / f"{number}.npz", odd.get(fault, columns) if number == 35 else columns)
    if fault == "cut":
        (source / "35.npz").write_bytes(b"PK")
    with pytest.raises(trajstore.CorruptionError, match="35.npz.*missing='skip'"):
        trajstore.import_dataset(source, tmp_path / "store")
    assert not (tmp_path / "store").exists()
    check(imported(source, missing="skip"), [6] * 39)


def test_whole_numbers_in_the_first_file_leave_room_for_fractions(tmp_path, imported):
    for number, text in enumerate(["action,x\n1,0\n2,1\n", "action,x\n1,0.5\n2,1.5\n"]):
        (tmp_path / f"{number}.csv").write_text(text)
    assert [x["x"].tolist() for x in imported(tmp_path)] == [[0, 1], [0.5, 1.5]]


def test_next_observations_stay_a_column_if_only_some_ends_have_one(tmp_path, imported):
    rows = table(only(steps(), "next_obs", "dones")).to_pylist()
    rows[4]["next_obs"] = None
    check(store := imported(write_lines(tmp_path / "a.jsonl", rows)), has_finals=False)
    assert list(store[1]["next_obs"][-1]) == [1, 3]


def test_steps_whose_actions_vary_in_length_are_no_episodes(tmp_path, imported):
    rows = [{"obs": [0, t], "action": [1] * (2 + t % 3), "done": t in (2, 5)} for t in range(6)]
    assert imported(write_lines(tmp_path / "a.jsonl", rows)).episodes().length.tolist() == [3, 3]
