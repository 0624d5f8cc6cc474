import re

import numpy as np
import pytest
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_step
from tests.columns.frames import drawn, number, read
from tests.episodes import segment_files
from tests.rig import STEPS, make_rig

# Records what is on the screen whenever the step's number changes.
RECORD = """() => {
  window.seen = [];
  const text = (selector) => document.querySelector(selector).textContent;
  const middleRow = (canvas) => [...canvas.getContext("2d").getImageData(0, 8, 96, 1).data];
  new MutationObserver(() => seen.push({
    step: Number(text("#step")),
    rows: [...document.querySelectorAll(".cameras canvas")].map(middleRow),
    note: text("#texts dd"),
    value: text(".legend b"),
  })).observe(document.getElementById("step"), { childList: true });
}"""


@pytest.fixture
def address(path, serve):
    encodings = {"front": trajstore.Video(), "side": trajstore.Jpeg()}
    store = trajstore.open(path, "x", encodings=encodings)
    for tag in range(3):
        frames, numbers = drawn(tag, range(200)), number(tag, range(200))
        cameras = {"front": frames, "side": frames, "grey": frames[..., 0]}
        cameras["depth"] = 500 + 9 * frames[..., 0].astype(np.uint16)
        store.append(cameras | {"action": numbers, "note": [f"at {x}" for x in numbers]})
    store.trim({1: (13, None)})
    store.set_metadata({"fps": 30})
    return serve(trajstore.open(path))


def open_episode(page, address, step):
    page.goto(address)
    expect_step(page, step)
    expect(page.locator(".legend b")).to_have_text(re.compile(r"\d"))
    page.evaluate(RECORD)


def steps_seen(page, tag):
    """The steps that were shown, after checking that each had its own frames, text and value."""
    seen = page.evaluate("seen.splice(0)")
    for screen in seen:
        own = int(number(tag, screen["step"]))
        assert read(np.reshape(screen["rows"], (4, 1, 96, 4))).tolist() == [own] * 4
        assert (screen["note"], screen["value"]) == (f"at {own}", str(own))
    return [screen["step"] for screen in seen]


def test_a_gap_is_shown_as_a_gap_and_a_signal_by_its_samples(page, path, serve):
    address = serve(make_rig(path))
    page.goto(f"{address}episode/1")
    expect_step(page, 0)
    page.get_by_label("force").check()
    absent = page.locator(".cameras .absent figcaption")
    force = page.locator(".chart", has_text="force").locator(".legend b")
    expect(absent).to_have_text(["fast", "wrist"])
    expect(page.locator("#texts dd").first).to_have_text("absent")
    expect(force).to_have_text("absent")
    page.locator("#forth").click()
    expect(absent).to_have_count(0)
    expect(force).to_have_text("5")
    expect(page.locator("#problem")).to_be_hidden()

    def curves(episode, column):
        return page.request.get(f"{address}episode/{episode}/curves?column={column}").json()

    assert curves(1, "grip")["lines"][0][:4] == [None, 22, 23, None]
    assert curves(0, "force")["lines"] == [[None] * STEPS]
    assert curves(2, "force")["steps"][:3] == [0, 0.25, 0.5]
    assert curves(2, "force")["lines"][0][:3] == [1, 2, 3]
    assert curves(1, "force")["lines"][0][7:15] == [12, None, 21, 22, 23, 24, None, 29]
    assert page.request.get(f"{address}episode/0/thumbnail").ok
    assert "h264" in page.request.get(f"{address}columns").text()


def test_all_on_the_screen_is_of_the_cursors_step(page, address):
    open_episode(page, f"{address}episode/1", 13)
    moves = [("ArrowRight", 14), ("Shift+ArrowRight", 24), ("ArrowLeft", 23), ("End", 199)]
    for key, step in [*moves, ("Home", 13)]:
        page.keyboard.press(key)
        expect_step(page, step)
    assert steps_seen(page, 1) == [14, 24, 23, 199, 13]

    box = page.locator("#cursor").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.9, box["y"] + 8, steps=15)
    page.mouse.move(box["x"] + box["width"] * 0.4, box["y"] + 8, steps=10)
    page.mouse.up()
    dropped = int(page.input_value("#cursor"))
    expect_step(page, dropped)
    assert 80 < dropped < 95
    assert len(set(steps_seen(page, 1))) > 2


def test_playing_shows_every_step_and_fewer_at_speed(page, address):
    open_episode(page, f"{address}episode/2?step=170", 170)
    page.keyboard.press("Space")
    expect_step(page, 199)
    expect(page.locator("#play")).to_contain_text("Play")
    assert steps_seen(page, 2) == list(range(170, 200))

    for key in ("+", "+", "+", "Space"):
        page.keyboard.press(key)
    page.wait_for_function("() => seen.at(-1)?.step === 199")
    assert steps_seen(page, 2) == [*range(0, 199, 8), 199]


def test_the_address_names_the_episode_and_step(page, address):
    open_episode(page, f"{address}episode/0?step=99", 99)
    page.keyboard.press("ArrowRight")
    expect(page).to_have_url(f"{address}episode/0?step=100")
    page.reload()
    expect_step(page, 100)
    expect(page.locator("#texts dd")).to_have_text("at 100")
    page.keyboard.press("n")
    expect(page).to_have_url(f"{address}episode/1?step=13")
    page.keyboard.press("p")
    expect(page).to_have_url(f"{address}episode/0?step=0")


def test_a_long_episode_is_thinned_until_one_zooms_in(page, serve, store):
    store.append({"action": np.arange(20_001)[:, None] * [1, -1], "extra": np.zeros(20_001)})
    store.set_metadata({"names": {"action": ["up", "down"]}})
    page.goto(f"{serve(store)}episode/0")
    expect(page.get_by_text("This store has no camera")).to_be_visible()
    page.locator(".chip", has_text="extra").click()
    expect(page.locator(".legend span")).to_have_text(["up", "down"])
    expect(page.locator(".chart h2")).to_contain_text("one step in 11")

    box = page.locator(".nsewdrag").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + 40
    page.mouse.click(x, y)
    expect(page.locator("#step")).not_to_have_text("0")
    step = int(page.inner_text("#step"))
    assert abs(step - 10_000) < 30
    expect(page.locator(".legend b")).to_have_text([str(step), str(-step)])

    page.wait_for_timeout(400)  # Or the next press would be a double click.
    page.mouse.down()
    page.mouse.move(x + 80, y, steps=4)
    page.mouse.up()
    expect(page.locator(".chart h2")).to_have_text("action")
    page.mouse.dblclick(x, y)
    expect(page.locator(".chart h2")).to_contain_text("one step in 11")


def test_a_damaged_episode_says_so_and_the_others_play(page, address, path):
    damaged = segment_files(path)[2]
    damaged.write_bytes(damaged.read_bytes()[:100])
    page.goto(address)
    expect(page.locator("tr:has(.damaged) a")).to_have_text(["2"])
    page.click("tr:has(.damaged) a")
    expect(page.locator("#problem")).to_contain_text(damaged.name)
    page.keyboard.press("p")
    expect(page.locator("#texts dd")).to_have_text("at 200013")
    expect(page.locator("#problem")).to_be_hidden()
