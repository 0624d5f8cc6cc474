"""Ids and flags of less usual names, and flags that mean something else than their names say."""

import json

import numpy as np
import pytest

import trajstore
from tests.convert.importing.test_named import LENGTHS, check, each_episode, only, save, steps
from tests.convert.importing.test_unclear import readings

STEPS = steps()
IS_LIMIT = STEPS["dones"] & (STEPS["episode"] == 0)
IS_TERMINAL = STEPS["dones"] & ~IS_LIMIT


def json_lines(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def joined(store, name):
    return np.concatenate([episode[name] for episode in store]).tolist()


@pytest.mark.parametrize("name", ["trace_id", "threadId", "seed", "ticket"])
@pytest.mark.parametrize(
    "other", [{"timestamp": np.arange(12.0)}, {"episode": np.zeros(12, int)}], ids=str
)
def test_a_label_that_would_divide_an_episode_is_asked_about(tmp_path, imported, name, other):
    file = save(tmp_path / "a.csv", only(STEPS) | other | {name: STEPS["episode"] + 7})
    assert [lengths for _, lengths in readings(imported, file)][:2] == [LENGTHS, [12]]


def test_ids_whose_rows_are_mixed_are_asked_about(tmp_path, imported):
    columns = only(STEPS) | {"time": np.arange(12.0), "trace_id": np.tile([7, 9], 6)}
    found = readings(imported, save(tmp_path / "a.csv", columns))
    assert found[0] == ({"episode_by": "trace_id"}, [6, 6])


def test_a_seed_that_comes_again_in_another_episode_is_asked_about(tmp_path, imported):
    labels = {"episode": STEPS["episode"] // 2, "seed": STEPS["episode"] % 2}
    found = readings(imported, save(tmp_path / "a.csv", only(STEPS) | labels))
    assert [lengths for _, lengths in found] == [LENGTHS, [8, 4]]


def test_an_id_is_not_asked_about_where_a_counter_confirms_the_episodes(tmp_path, imported):
    columns = only(STEPS, "episode", "step") | {"goal_id": STEPS["step"] // 3}
    check(imported(save(tmp_path / "a.csv", columns)))


@pytest.mark.parametrize(
    "name", ["is_truncated", "trunc", "time_outs", "truncation", "TimeLimit.truncated"]
)
def test_time_limits_of_other_names_end_episodes(tmp_path, imported, name):
    columns = only(STEPS) | {"termination": IS_TERMINAL, name: IS_LIMIT}
    check(store := imported(save(tmp_path / "a.npz", columns)))
    assert joined(store, "terminated") == IS_TERMINAL.tolist()
    assert joined(store, "truncated") == IS_LIMIT.tolist()


@pytest.mark.parametrize("name", ["hit_time_limit", "game_over"])
def test_a_flag_of_an_unknown_name_is_asked_about(tmp_path, imported, name):
    file = save(tmp_path / "a.npz", only(STEPS) | {"terminated": IS_TERMINAL, name: IS_LIMIT})
    found = readings(imported, file)
    assert (found[0][1], found[-1][1]) == (LENGTHS, [8, 4])


@pytest.mark.parametrize("terminal", [STEPS["dones"], IS_TERMINAL])
def test_a_time_limit_in_info_is_no_terminal_state(tmp_path, imported, terminal):
    rows = [
        {"action": 1, "terminal": is_set, "info": {"TimeLimit.truncated": True} if is_limit else {}}
        for is_set, is_limit in zip(terminal.tolist(), IS_LIMIT, strict=True)
    ]
    store = imported(json_lines(tmp_path / "a.jsonl", rows))
    assert store.episodes().length.tolist() == LENGTHS
    assert joined(store, "terminated") == IS_TERMINAL.tolist()
    assert joined(store, "truncated") == IS_LIMIT.tolist()


def test_d4rl_may_set_both_flags(tmp_path, imported):
    columns = only(STEPS) | {"terminals": STEPS["dones"], "timeouts": IS_LIMIT}
    store = imported(save(tmp_path / "a.h5", columns))
    assert joined(store, "terminated") == STEPS["dones"].tolist()


@pytest.mark.parametrize("form", ["plain", "masks", "compact"])
def test_the_ends_of_ogbench_are_no_terminal_states(tmp_path, imported, form):
    lengths = LENGTHS if form == "masks" else [5] * 3
    is_last = steps(lengths)["dones"]
    columns = {
        "plain": {"terminals": is_last},
        "masks": {"terminals": is_last, "masks": 1.0 - IS_TERMINAL},
        "compact": {"terminals": is_last | np.roll(is_last, -1), "valids": 1.0 - is_last},
    }
    file = save(tmp_path / "a.npz", only(steps(lengths)) | columns[form])
    check(imported(file), lengths)
    assert "terminated" not in trajstore.plan_import(file).columns


def test_a_flag_may_say_yes_and_no_but_nothing_else(tmp_path, imported):
    file = save(tmp_path / "a.csv", only(STEPS) | {"done": np.where(STEPS["dones"], "Yes", "no")})
    for options in ({}, {"ends": "done"}):
        check(store := imported(file, **options))
        assert joined(store, "done") == STEPS["dones"].tolist()
    save(file, only(STEPS) | {"done": np.where(STEPS["dones"], "over", "running")})
    with pytest.raises(ValueError, match="other words than true and false"):
        imported(file, ends="done")


def test_the_dones_of_cleanrl_are_asked_about(tmp_path, imported):
    columns = only(STEPS, "rewards") | dict.fromkeys(["logprobs", "values"], np.ones(12))
    columns["obs"] = np.zeros((12, 4, 8, 8), np.uint8)
    columns["dones"] = np.append(False, STEPS["dones"][:-1])
    columns["rewards"] = np.ones(12)
    file = save(tmp_path / "a.npz", {name: rows[:, None] for name, rows in columns.items()})
    assert readings(imported, file)[0] == ({"rename": {"dones": "is_first"}}, LENGTHS)


def test_a_reset_is_no_final_observation(tmp_path, imported):
    columns = only(STEPS, "dones") | {"next_obs": np.roll(STEPS["obs"], -1, axis=0)}
    file = save(tmp_path / "a.npz", columns)
    check(imported(file), has_finals=False)
    assert "no final values" in str(trajstore.plan_import(file))


def test_a_buffer_of_one_environment_loses_that_axis(tmp_path, imported):
    columns = only(STEPS, "rewards", "dones", "next_obs")
    file = save(tmp_path / "a.npz", {name: rows[:, None] for name, rows in columns.items()})
    check(imported(file), has_finals=True)


def test_a_monitor_file_is_not_one_episode(tmp_path, imported):
    file = tmp_path / "0.monitor.csv"
    file.write_text('#{"t_start": 1.5}\nr,l,t\n10.0,10,0.1\n22.0,22,0.3\n14,14,0.5\n')
    assert readings(imported, file) == [({"ends": 1}, [1, 1, 1])]


def test_a_list_of_messages_is_an_episode(tmp_path, imported):
    asked = {"role": "user", "content": "hi"}
    called = {"role": "assistant", "content": None, "tool_calls": [{"name": "ls"}]}
    rows = [{"messages": [asked, called, asked][:n], "reward": 1.0} for n in (3, 2, 1)]
    store = imported(json_lines(tmp_path / "a.jsonl", rows))
    assert store.episodes().length.tolist() == [3, 2, 1]
    assert list(store[1]["role"]) == ["user", "assistant"]


def test_no_reading_gives_the_axes_two_meanings(tmp_path, imported):
    rows = [{"actions": [1] * 6, "rewards": [0.5] * 6, "dones": [False] * 6}] * 3
    with pytest.raises(ValueError, match="Pass ") as refusal:
        imported(json_lines(tmp_path / "a.jsonl", rows))
    assert ", and they are" not in str(refusal.value)


def test_a_file_without_the_final_observation_of_the_others_is_named(tmp_path, imported):
    for number, episode in enumerate(each_episode(STEPS)):
        if number < 2:
            episode["obs"] = np.concatenate([episode["obs"], episode["next_obs"][-1:]])
        save(tmp_path / f"ep_{number}.npz", only(episode))
    with pytest.raises(trajstore.CorruptionError, match=r"ep_2\.npz lacks the row for the final"):
        imported(tmp_path)


def test_a_time_limit_in_the_text_of_a_dict_is_no_terminal_state(tmp_path, imported):
    infos = [str({"TimeLimit.truncated": True} if is_limit else {}) for is_limit in IS_LIMIT]
    columns = only(STEPS) | {"terminal": STEPS["dones"], "info": np.array(infos)}
    store = imported(save(tmp_path / "a.csv", columns))
    assert joined(store, "terminated") == IS_TERMINAL.tolist()
    assert joined(store, "truncated") == IS_LIMIT.tolist()
