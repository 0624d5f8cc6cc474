import json
from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_rows, fetch, with_faults
from trajstore._app import viewer_table


def search(page, address, text):
    page.goto(f"{address}?{urlencode({'search': text})}")


def test_a_search_lists_the_right_episodes_or_names_its_mistake(page, serve, store):
    for id, task in enumerate(["put carrot in sink", "put cup on carrot", "open/close"]):
        attrs = {"file": "/data/toy sink/a.npy", "tasks": [task, "rest"], "success": id == 1}
        attrs |= {"total_reward": "high", "movement": "fast", "task": "old"}
        store.append({"action": np.arange(5.0), "task": [task] * 5}, attrs=attrs)
    address = serve(store)
    for text, ids in {
        "sink": [0],
        '"put carrot"': [0],
        "file:sink and task:put": [0, 1],
        'tasks="Put cup on carrot"': [1],
        "tasks!=open/close attrs.movement=fast": [0, 1],
    }.items():
        search(page, address, text)
        expect_rows(page, ids)
    mistakes = 'sucess=""', "a or b", "length>", "id=>1", '"put', "'a b'", "task>1", "success=y"
    for text in (*mistakes, "task!=put carrot in sink"):
        search(page, address, text)
        expect(page.locator(".empty h2")).to_have_text("The search has a mistake")
    search(page, address, "task:sink")
    store.set_values({2: {"task": "wipe the sink"}})
    expect_rows(page, [0, 2])
    expect(page.locator("#progress")).to_contain_text("the “frozen camera” check of 3 episodes")


def test_measures_are_sorted_and_flags_are_counted_within_the_search(page, serve, path):
    store = with_faults(path)
    search(page, serve(store), "id>13")
    expect(page.locator("#flag-flagged b")).to_have_text("2")
    page.locator("th a", has_text="idle_steps").click()
    page.locator("th a", has_text="idle_steps ↑").click()
    expect_rows(page, [15, 14])


def test_the_tasks_of_real_episodes_are_found(page, serve, samples, path):
    trajstore.import_dataset(samples / "rlds/octo_bridge_debug", path)
    address = serve(trajstore.open(path))
    for text, count in {"sink": 11, '"put carrot"': 8, "file_path:sink": 25}.items():
        search(page, address, text)
        expect(page.locator(".episodes tbody tr")).to_have_count(count)


def matches(address, text):
    """The ids that a search finds, or its mistake."""
    reply = json.loads(fetch(f"{address}matches?{urlencode({'search': text})}")[1])
    return reply.get("episodes", reply.get("error"))


def test_values_match_as_the_table_shows_them(serve, store):
    notes = ["pick/place/stack", "runs/stack/7", "-pick", "≥5"]
    for id, success in enumerate([True, False, 1, 0]):
        attrs = {"lr": np.float32([0.1, 0.7, 0.10001, 1][id]), "success": success}
        attrs |= {"note": notes[id], "rates": [np.float32(id / 10)], "seed": 2**60 + id}
        store.append({"action": np.arange(3.0 + id)}, attrs=attrs | {"id": 3 - id, "episode": 9})
    address = serve(store)
    for text, ids in {
        "lr=0.1": [0],
        "lr!=0.1": [1, 2, 3],
        "lr>0.1 lr<0.7": [2],
        "lr>=0.7": [1, 3],
        "rates=0.1": [1],
        f"seed={2**60 + 1}": [1],
        "stack": [0],
        "success!=true": [1, 3],
        "success=0": [1, 3],
        "length≥5": [2, 3],
        "length ≤ 4 length≠3": [1],
        '"-pick" lr>-1': [2],
        '"≥5"': [3],
        "id=0": [3],
        "episode=0 attrs.episode=9": [0],
    }.items():
        assert matches(address, text) == ids, text
    assert "A minus sign excludes nothing" in matches(address, "-pick")
    assert "cannot be read" in matches(address, "≥5")


def test_any_task_of_an_episode_is_found(page, serve, path, monkeypatch):
    store = trajstore.open(path, "x", optional=["task"])
    for tasks in (["open", "pick cupp", "open"], ["open"] * 3, [None, None, "wipe"], [None] * 3):
        store.append({"action": np.arange(3.0), "task": tasks})
    address, read, read_tasks = serve(store), [], viewer_table._read_tasks

    def count_reads(selection, episodes):
        read.extend(episodes.id.tolist())
        return read_tasks(selection, episodes)

    monkeypatch.setattr(viewer_table, "_read_tasks", count_reads)
    search(page, address, "length>1")
    expect_rows(page, range(4))
    assert read == []
    search(page, address, "cupp")
    expect_rows(page, [0])
    expect(page.locator("#row-0")).to_contain_text("open; pick cupp")
    for text, ids in {'task="pick cupp"': [0], "task!=open": [2, 3], 'task=""': [3]}.items():
        assert matches(address, text) == ids, text
    store.append({"action": np.arange(3.0), "task": ["wipe", "wipe", "cupp"]})
    expect_rows(page, [0, 4])
    assert read.count(0) == 1
    store.trim({0: (2, None)})
    expect_rows(page, [4])
    store.set_values({1: {"task": ["open", "open", "cupp"]}})
    expect_rows(page, [1, 4])
