import json
from contextlib import contextmanager

import numpy as np
import pytest
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_message, expect_rows, expect_step, fetch

TASKS = [["reach"] * 10 + ["lift"] * 10, ["pour"] * 20, ["pour"] * 20]


def recorded(path, **options):
    store = trajstore.open(path, "x", **options)
    numbers = {"reach": 0, "lift": 1, "pour": 2}
    store.extend(
        trajstore.Episode(
            {"action": np.arange(20.0), "task": x, "task_index": np.array([numbers[y] for y in x])},
            attrs={"notes": ["a", "b"], "serial": "7", "score": 0.5, "seed": seed},
        )
        for seed, x in enumerate(TASKS)
    )
    return store


def everything(store):
    return [(x.id, list(x["task"]), x["task_index"].tolist(), x.attrs) for x in store.refresh()]


@pytest.fixture
def store(path):
    return recorded(path)


@pytest.fixture
def address(store, path, serve, page):
    """The viewer's address. `page` shows episode 0."""
    address = serve(trajstore.open(path, "a"))
    page.goto(f"{address}episode/0")
    expect_step(page, 0)
    return address


def test_typed_words_are_text_and_an_attribute_keeps_its_type(page, address, store):
    page.keyboard.type("anotes\n")
    expect(page.locator("[name=value]")).to_have_value('["a", "b"]')
    page.keyboard.type("first\n")
    expect_message(page, '["first"]')
    page.keyboard.type("agrab a box and lift it\n")
    expect_message(page, "grab a box")
    assert (len(store.refresh()), store.tags) == (3, {})
    for key, value, status in [("serial", "8", 200), ("score", "1", 200), ("seed", "x", 400)]:
        change = {"action": "set", "episode": 0, "key": key, "value": value}
        assert fetch(f"{address}edit", change)[0] == status
    assert fetch(f"{address}edit", change | {"value": ""})[0] == 400
    attrs = {"notes": ["grab a box and lift it"], "serial": "8", "score": 1.0, "seed": 0}
    assert json.dumps(dict(store.refresh()[0].attrs)) == json.dumps(attrs)
    page.click("#remove")
    expect_message(page, "Removed notes")
    assert "notes" not in store.refresh()[0].attrs


def test_a_sentence_after_x_changes_nothing(page, address, store):
    original, sentence = everything(store), "too bad, gripper slips\n"
    with late_reply(page, "/episode/1$"):
        page.keyboard.type(f"nx{sentence}")
    expect(page.locator("#remove-dialog")).to_be_visible()
    page.keyboard.type(sentence)
    page.click("#remove-dialog p")
    page.keyboard.type(sentence)
    expect(page.locator("#remove-dialog")).to_be_visible()
    page.keyboard.press("Escape")
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("Episode 2")
    assert (everything(store), store.tags) == (original, {})


def test_a_key_right_after_a_dialog_closes_is_not_lost(page, address):
    page.keyboard.press("x")
    expect(page.locator("#remove-dialog")).to_be_visible()
    page.evaluate("""() => {
        document.querySelector("#remove-dialog button").click();
        const key = new KeyboardEvent("keydown", {key: "g", bubbles: true});
        document.activeElement.dispatchEvent(key);
    }""")
    expect_message(page, "good")


def test_late_replies_move_no_edit_to_the_step_or_episode_before(page, address, store):
    held = []
    page.route(lambda url: "/steps?" in url, lambda route: held.append(route))
    page.locator("#cursor").fill("16")
    page.keyboard.press("]")
    expect_message(page, "steps 0 to 16")
    page.keyboard.type("nx")
    expect(page.locator("#remove-dialog h2")).to_have_text("Delete episode 1?")
    page.keyboard.press("Escape")
    expect(page.locator("#remove-dialog")).to_be_hidden()
    page.keyboard.press("]")
    expect(page.locator("#failures")).to_contain_text("nothing was cut")
    assert [x.length for x in store.refresh()] == [17, 20, 20]
    for route in held:
        route.abort()


def test_a_tab_undoes_only_its_own_edits_and_keeps_a_refused_undo(page, address, store):
    def in_another_tab(**change):
        assert fetch(f"{address}edit", {"tab": "other", **change})[0] == 200

    page.keyboard.type("gg")
    page.keyboard.press("b")
    expect_message(page, "bad")
    page.reload()
    expect(page.locator("#undo")).to_be_enabled()
    expect_step(page, 0)
    in_another_tab(action="set", episode=0, key="verdict", value="unsure")
    page.keyboard.type("zng")
    expect_message(page, "in episode 1")
    expect(page.locator("#failures")).to_contain_text("since changed verdict")
    in_another_tab(action="undo")
    in_another_tab(action="set", episode=2, key="verdict", value="bad")
    page.keyboard.type("zz")
    expect_message(page, 'Undone: Set verdict to "bad" in episode 0')
    assert [x.attrs.get("verdict") for x in store.refresh()] == ["good", None, "bad"]
    page.click("#dismiss")
    expect(page.locator("#failures")).to_be_hidden()


def curate_and_undo(page, address, store):
    original = everything(store)
    page.goto(f"{address}episode/0?step=15")
    expect_step(page, 15)
    page.keyboard.type("]e")
    expect(page.locator("[name=value]")).to_have_value("lift")
    page.keyboard.type("stack\n")
    expect_message(page, 'Set task to "stack"')
    expect(page.locator("#texts")).to_contain_text("stack")
    assert everything(store)[0][1:3] == (["reach"] * 10 + ["stack"] * 6, [0] * 10 + [3] * 6)

    page.goto(f"{address}?search=seed>0")
    for button, typed in [("#all-bad", "\n"), ("#all-task", "wipe\n")]:
        page.click(button)
        expect(page.locator("#set-dialog[open] h2")).to_have_text("Set in 2 episodes")
        page.keyboard.type(typed)
    expect_message(page, '"wipe" in 2 episodes')
    found = [(x["task"][0], x.attrs.get("verdict")) for x in store.refresh()]
    assert found == [("reach", None), ("wipe", "bad"), ("wipe", "bad")]
    page.click("#all-delete")
    page.click("#remove-dialog .danger")
    expect_message(page, "Deleted 2 episodes")
    assert len(store.refresh()) == 1

    page.keyboard.type("zzzzz")
    expect_message(page, "Undone: Trimmed")
    expect_rows(page, [1, 2])
    assert everything(store) == original
    assert store.verify() == []


def test_tasks_and_all_matches_are_edited_and_undone(page, address, store, path):
    original = everything(store)
    curate_and_undo(page, address, store)
    store.vacuum()
    assert everything(trajstore.open(path)) == original


def test_a_store_in_a_bucket_is_edited(page, serve, bucket):
    url, options = bucket
    store = recorded(url, **options)
    curate_and_undo(page, serve(trajstore.open(url, "a", **options)), store)


def test_a_search_that_was_only_typed_is_not_acted_on(page, address, store):
    original = everything(store)
    page.goto(address)
    page.fill("[name=search]", "reach")
    page.click("#all-bad")
    expect_message(page, "Press Enter in the search field")
    assert everything(store) == original


def test_a_never_opens_the_task_and_typed_text_stays_with_its_episode(page, address, store):
    page.keyboard.type("estack\n")
    expect_message(page, 'Set task to "stack"')
    page.keyboard.type("a")
    expect(page.locator("#attribute [name=key]")).to_have_value("")
    page.locator("#attribute [name=key]").blur()
    page.keyboard.type("eunsaved")
    page.click("#next")
    expect(page.locator("[name=value]")).to_have_value("pour")


def test_a_new_value_has_the_type_that_other_episodes_have(address, store):
    change = {"action": "set", "key": "success"}
    assert fetch(f"{address}edit", change | {"episode": 0, "value": "true"})[0] == 200
    assert fetch(f"{address}edit", change | {"episode": 2, "value": "flase"})[0] == 400
    assert "success" not in store.refresh()[2].attrs


def test_the_task_of_all_matches_wipes_no_other_task(page, address, store):
    original = everything(store)
    page.goto(address)
    for old, outcome in [("", "episode 0 has several tasks"), ("lif", 'has the task "lif"')]:
        page.click("#all-task")
        expect(page.locator("#set-dialog[open] h2")).to_have_text("Set in 3 episodes")
        page.keyboard.type("raise")
        page.fill("[name=old]", old)
        page.keyboard.press("Enter")
        expect(page.locator("#failures")).to_contain_text(outcome)
    assert everything(store) == original
    page.click("#all-task")
    page.fill("[name=old]", "lift")
    page.fill("[name=value]", "raise")
    page.keyboard.press("Enter")
    expect_message(page, 'Set task to "raise" in episode 0, where it was "lift"')
    assert [x[1] for x in everything(store)] == [["reach"] * 10 + ["raise"] * 10, *TASKS[1:]]


def test_gaps_and_the_final_task_change_only_if_they_are_replaced(serve, path):
    store = trajstore.open(path, "x", optional=["task"])
    store.append(trajstore.Episode({"n": np.arange(3), "task": ["a", None, "b"]}, {"task": "b"}))
    address = serve(trajstore.open(path, "a"))
    for old, tasks in [("a", ["A", "", "b", "b"]), ("b", ["A", "", "B", "B"]), ("", "A_BB")]:
        change = {"action": "set", "episode": 0, "key": "task", "value": old.upper() or "_"}
        assert fetch(f"{address}edit", change | {"old": old})[0] == 200
        assert [*store.refresh()[0]["task"], store[0].final["task"]] == list(tasks)
        assert store[0].present("task").tolist() == [True, old == "", True]


@contextmanager
def late_reply(page, pattern):
    """Holds back the next request for an address that matches, until the block ends.

    It wraps `fetch`, since a request that comes right after `page.route` can pass it by.
    """
    hold = """(pattern) => {
        const real = window.fetch;
        window.release = null;
        window.fetch = (address, options) => {
            if (!new RegExp(pattern).test(address)) return real(address, options);
            window.fetch = real;
            const released = new Promise((resolve) => (window.release = resolve));
            return released.then(() => real(address, options));
        };
    }"""
    page.evaluate(hold, pattern)
    yield
    while not page.evaluate("() => Boolean(window.release)"):
        page.wait_for_timeout(10)
    page.evaluate("() => window.release()")


@pytest.mark.parametrize(("keys", "name"), [("e", "task"), ("aserial\n", "serial")])
def test_text_that_is_typed_while_the_next_episode_comes_is_saved_whole(
    page, address, store, keys, name
):
    with late_reply(page, "/episode/1$"):
        page.keyboard.type(f"n{keys}")
        expect(page.locator("[name=value]")).to_have_value("")
        page.keyboard.type("pic")
    expect(page.locator("h1")).to_have_text("Episode 1")
    page.keyboard.type("k up\n")
    expect_message(page, f'Set {name} to "pick up" in episode 1')


@pytest.mark.parametrize("keys", ["e", "aseed\n"])
def test_no_value_is_carried_into_the_next_episode(page, address, store, keys):
    original = everything(store)
    page.keyboard.type(keys)
    page.keyboard.press("Escape")
    with late_reply(page, "/episode/1$"):
        page.keyboard.type(f"n{keys[0]}\n")
    expect(page.locator("#failures")).to_contain_text("nothing was saved")
    expect(page.locator("[name=value]")).to_have_value("pour" if keys == "e" else "1")
    assert everything(store) == original


def test_text_that_is_typed_while_the_matches_come_is_saved_whole(page, address):
    page.goto(f"{address}?search=seed>0")
    with late_reply(page, "/matches"):
        page.click("#all-task")
        page.keyboard.type("pick up the")
    expect(page.locator("#set-dialog h2")).to_have_text("Set in 2 episodes")
    page.keyboard.type(" cup\n")
    expect_message(page, '"pick up the cup" in 2 episodes')


def test_typed_text_outlasts_a_verdict(page, address):
    page.keyboard.type("eunsaved")
    page.click("#good")
    expect_message(page, "good")
    expect(page.locator("[name=value]")).to_have_value("unsaved")
