import json

import pytest
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_message, expect_rows, expect_step, fetch
from tests.episodes import contents, episode, filled, inventory, stream

WHOLE = [(0, 0, 20, True), (1, 0, 30, True), (2, 0, 40, True)]


@pytest.fixture
def other(path):
    """The store, opened as another program would open it."""
    return filled(path, [20, 30, 40])


@pytest.fixture
def address(other, path, serve):
    return serve(trajstore.open(path, "a"))


@pytest.fixture
def edit(address):
    def edit(action, status=200, **asked):
        got, text = fetch(f"{address}edit", {"action": action, **asked})
        assert got == status, text
        return json.loads(text)

    return edit


def press(page, key, message):
    page.keyboard.press(key)
    expect_message(page, message)


def test_attributes_are_set_by_one_key_and_undone(page, address, other):
    page.goto(f"{address}episode/0")
    expect_step(page, 0)
    press(page, "g", 'Set verdict to "good"')
    expect(page.locator("#good")).to_have_class("on")
    page.keyboard.press("a")
    page.keyboard.type("bad grip")
    page.keyboard.press("Tab")
    page.keyboard.type("0.5\n")
    expect_message(page, "Set bad grip to 0.5")
    page.keyboard.type("bn")  # Before the verdict is committed.
    expect(page.locator("h1")).to_have_text("Episode 1")
    expect_step(page, 0)
    page.keyboard.press("a")
    press(page, "Enter", "in episode 1")
    assert other.refresh()[0].attrs == {"tag": 0, "verdict": "bad", "bad grip": 0.5}
    assert other[1].attrs == {"tag": 1, "bad grip": 0.5}

    press(page, "z", "Undone: Set bad grip")
    press(page, "z", 'Undone: Set verdict to "bad"')
    expect(page.locator("h1")).to_have_text("Episode 0")
    expect_step(page, 0)
    page.keyboard.type("zz")
    expect(page.locator("#undo")).to_be_disabled()
    assert [stored.attrs for stored in other.refresh()] == [{"tag": tag} for tag in range(3)]


def test_no_key_is_lost_while_the_next_episode_comes(page, address, other):
    page.goto(f'{address}episode/0?search=verdict=""&sort=length&order=falling')
    expect_step(page, 0)
    page.keyboard.type("gpbpg")
    expect_message(page, "in episode 2")
    assert [stored.attrs["verdict"] for stored in other.refresh()] == ["good", "bad", "good"]
    expect(page.locator("#last")).to_have_text("39")
    page.go_back()
    expect(page.locator("h1")).to_have_text("Episode 1")


def test_truth_is_taken_as_python_writes_it(edit, other):
    edit("set", episode=0, key="success", value="False")
    assert other.refresh()[0].attrs["success"] is False


def test_trims_at_the_cursor_are_undone(page, address, other):
    page.goto(f"{address}episode/1?step=5")
    expect_step(page, 5)
    press(page, "[", "steps 5 to 29")
    page.keyboard.press("[")
    expect(page.locator("#failures")).to_contain_text("nothing to cut off")
    page.keyboard.press("Shift+ArrowRight")
    expect_step(page, 15)
    page.keyboard.press("]")
    page.locator("#remove-dialog .danger").click()
    expect_message(page, "steps 5 to 15")
    expect(page.locator("#last")).to_have_text("15")
    assert inventory(other.refresh())[1] == (1, 5, 16, True)
    press(page, "z", "Undone: Trimmed episode 1 to steps 5 to 15")
    press(page, "z", "Undone: Trimmed episode 1 to steps 5 to 29")
    page.keyboard.press("Home")
    expect_step(page, 0)
    expect(page.locator("#problem")).to_be_hidden()
    assert inventory(other.refresh()) == WHOLE


def test_deleting_asks_first_and_is_undone_as_tagging_is(page, address, other):
    page.goto(f"{address}episode/1")
    expect_step(page, 0)
    page.keyboard.press("x")
    page.locator("#remove-dialog").get_by_text("Cancel").click()
    press(page, "g", "good")
    assert len(other.refresh()) == 3
    page.keyboard.press("x")
    page.locator("#remove-dialog .danger").click()
    expect_message(page, "Deleted episode 1")
    page.click("a.store")
    expect_rows(page, [0, 2])
    page.wait_for_load_state()
    page.click("#tag")
    page.keyboard.type("kept\n")
    expect_message(page, "Tagged")
    assert len(trajstore.open(other.path, at="kept")) == 2

    press(page, "z", "Undone: Tagged")
    press(page, "z", "Undone: Deleted")
    expect_rows(page, [0, 1, 2])
    assert inventory(other.refresh()) == WHOLE
    assert (other.tags, other[1].attrs["verdict"]) == ({}, "good")
    assert other.verify() == []


def test_without_edit_nothing_is_written(page, serve, other, path):
    before = contents(path)
    address = serve(trajstore.open(path))
    page.goto(f"{address}episode/1?step=5")
    expect_step(page, 5)
    page.keyboard.type("gb[]xatz")
    page.keyboard.press("ArrowRight")
    expect_step(page, 6)
    for action in ("set", "trim", "delete", "tag", "undo"):
        asked = {"action": action, "episode": 1, "key": "a", "value": "1", "start": 2, "name": "a"}
        assert fetch(f"{address}edit", asked)[0] == 403
    assert contents(path) == before


def test_an_undo_keeps_what_another_writer_did_meanwhile(edit, other, path):
    with other.writer() as writer:
        stream(writer, 3, 0, 4)
        writer.flush()
        edit("delete", episode=0)
        edit("trim", episode=1, start=3, stop=9)
        edit("set", episode=2, key="verdict", value="bad")
        other.append(episode(4, 6))
        other.set_attrs({1: {"by": "other"}, 2: {"by": "other"}})
        stream(writer, 3, 4, 7)
        writer.flush()
        for _ in range(3):
            edit("undo")
        stream(writer, 3, 7, 10, done=True)
    for store in (other.refresh(), trajstore.open(path)):
        assert inventory(store) == [*WHOLE, (3, 0, 10, True), (4, 0, 6, True)]
        assert [store[x].attrs for x in (1, 2)] == [{"tag": x, "by": "other"} for x in (1, 2)]
        assert store.verify() == []


def test_an_undo_does_not_overwrite_a_later_change(edit, other):
    edit("set", episode=0, key="mine", value="1")
    edit("set", episode=0, key="verdict", value="bad")
    edit("trim", episode=1, start=3)
    other.set_attrs({0: {"verdict": "good"}})
    other.trim({1: (5, None)})
    assert "since trimmed" in edit("undo", 409)["error"]
    edit("skip")
    assert "since changed verdict" in edit("undo", 409)["error"]
    edit("skip")
    edit("undo")
    assert other.refresh()[0].attrs == {"tag": 0, "verdict": "good"}
    assert other[1].start == 5


def test_an_undo_outlasts_a_compaction_but_not_a_vacuum(edit, other):
    edit("delete", episode=0)
    edit("trim", episode=1, stop=4)
    other.compact()
    edit("undo")
    other.vacuum()
    assert "freed the files" in edit("undo", 409)["error"]
    assert inventory(other.refresh()) == WHOLE[1:]
    assert other.verify() == []


def test_a_running_episode_is_neither_trimmed_nor_deleted(edit, other):
    with other.writer() as writer:
        stream(writer, 3, 0, 4)
        writer.flush()
        edit("delete", 409, episode=3)
        edit("trim", 409, episode=3, start=1)
    assert inventory(other.refresh())[3] == (3, 0, 4, False)


def test_a_bad_edit_is_refused_and_changes_nothing(edit, other, path):
    before = contents(path)
    edit("burn", 400)
    edit("undo", 400)
    edit("set", 400, episode=0, key=" ", value="1")
    edit("set", 404, episode=9, key="a", value="1")
    edit("trim", 400, episode=0, start=20)
    edit("trim", 400, episode=0, start="2")
    edit("delete", 400, episode=10**30)
    edit("tag", 400, name="")
    assert contents(path) == before
