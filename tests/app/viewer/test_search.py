from urllib.parse import urlencode

import numpy as np
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_rows, with_faults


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
    expect(page.locator("#progress")).to_contain_text("frozen camera in 3 episodes")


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
