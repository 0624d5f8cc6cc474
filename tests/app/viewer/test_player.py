import re

import numpy as np
import pytest
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_step
from tests.columns.frames import scene

JOINTS = ["shoulder", "elbow", "wrist"]


@pytest.fixture
def arm(store, serve):
    """The address of two episodes. The state lists the action's joints in another order."""
    for episode in range(2):
        action = np.arange(200)[:, None] + [1000, 2000, 3000] + 10_000 * episode
        store.append({"action": action, "state": action[:, ::-1] + 0.5})
    store.set_metadata({"fps": 20, "names": {"action": JOINTS, "state": JOINTS[::-1]}})
    return serve(store)


def open_charts(page, address, count):
    page.goto(address)
    expect(page.locator(".chart .cursor:visible")).to_have_count(count)


def stop_clock(page):
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)


def run_due_timers_until(page, step):
    """Waits for a step without moving the clock. A slow reply sets its timer late."""
    for _ in range(1000):
        page.clock.run_for(0)
        if page.inner_text("#step") == str(step):
            return
    expect_step(page, step)


def test_each_speed_plays_at_its_rate(page, arm):
    page.clock.install()
    open_charts(page, f"{arm}episode/0", 2)
    stop_clock(page)
    strides = {0.1: 1, 0.25: 1, 0.5: 1, 1: 1, 2: 2, 4: 3, 8: 6, 16: 11}
    expect(page.locator("#speed option")).to_have_text([f"{speed}×" for speed in strides])  # noqa: RUF001
    for speed, stride in strides.items():
        page.select_option("#speed", str(speed))
        page.keyboard.press("Home")
        expect_step(page, 0)
        page.keyboard.press("Space")
        now = 0
        for step in range(stride, 4 * stride, stride):
            due = round(1000 * step / (20 * speed))
            page.clock.run_for(due - 3 - now)
            run_due_timers_until(page, step - stride)
            page.clock.run_for(6)
            run_due_timers_until(page, step)
            now = due + 3


def test_the_address_follows_playback(page, arm):
    page.clock.install()
    open_charts(page, f"{arm}episode/0", 2)
    stop_clock(page)
    page.keyboard.press("Space")
    for step in range(1, 10):
        page.clock.run_for(50)
        run_due_timers_until(page, step)
    expect(page).to_have_url(re.compile(r"step=[67]$"))


def test_one_click_overlays_a_joint_and_the_next_episode_keeps_it(page, arm):
    open_charts(page, f"{arm}episode/0?step=7", 2)
    page.locator("#charts .legend button", has_text="elbow").first.click(modifiers=["Shift"])
    page.locator("#charts .legend button", has_text="shoulder").first.click()
    comparison = page.locator("#comparison")
    expect(comparison.locator(".legend span")).to_have_text(["action shoulder", "state shoulder"])
    expect(comparison.locator(".legend b")).to_have_text(["1007", "1007.5"])
    expect(comparison.locator(".js-line")).to_have_count(2)
    page.keyboard.press("n")
    expect(comparison.locator(".legend b")).to_have_text(["11000", "11000.5"])
    expect(page.locator(".legend .off span")).to_have_text(["elbow"])
    page.reload()
    expect(comparison.locator(".legend b")).to_have_text(["11000", "11000.5"])
    comparison.get_by_text("Close").click()
    expect(comparison).to_be_empty()


def test_zooming_out_leaves_the_player_where_it_was(page, arm):
    open_charts(page, f"{arm}episode/0?step=7", 2)
    first_tick = page.locator(".xtick").first
    box = page.locator(".nsewdrag").first.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + 40
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 80, y, steps=4)
    page.mouse.up()
    expect(first_tick).not_to_have_text("0")
    page.mouse.dblclick(x, y)
    expect(first_tick).to_have_text("0")
    page.keyboard.press("ArrowRight")
    expect_step(page, 8)


def test_space_presses_what_the_keyboard_has_focused(page, arm):
    open_charts(page, f"{arm}episode/0", 2)
    page.focus("#forth")
    for step in (1, 2):
        page.keyboard.press("Space")
        expect_step(page, step)
        expect(page.locator("#play")).to_contain_text("Play")
    page.locator(".chip", has_text="state").click()
    page.keyboard.press("Space")
    expect(page).to_have_url(re.compile(r"step=\d\d"))
    expect(page.locator(".chart")).to_have_count(1)


def test_numbers_axes_and_texts_can_be_read(page, store, serve):
    task = "箱を\u3000取る\u00a0می\u200cشود " + "and lift it " * 300 + "\nto the end"
    state = -1_700_000_000.125 - np.arange(3)
    columns = {"action": np.array([12348, 12349, 12348], "f4"), "state": state, "task": [task] * 3}
    store.append(trajstore.Episode(columns, attrs={"goal": task, "began": 1_700_000_000.5}))
    open_charts(page, f"{serve(store)}episode/0", 2)
    expect(page.locator(".legend b")).to_have_text(["12348", "-1700000000.125"])
    assert page.locator("#texts dd").text_content() == task
    assert task.replace("\n", " ") in page.locator("#attributes").text_content()
    expect(page.locator("#attributes")).to_contain_text("1,700,000,000.5")
    for chart in page.locator(".chart").all():
        expect(chart.locator(".xtick")).to_have_text(["0", "1", "2"])
        labels = chart.locator(".ytick text")
        assert len(set(labels.all_text_contents())) == labels.count() > 1
        assert min(label.bounding_box()["x"] for label in labels.all()) >= chart.bounding_box()["x"]
        cursor, area = (chart.locator(part).bounding_box() for part in (".cursor", ".nsewdrag"))
        assert cursor["x"] == pytest.approx(area["x"], abs=1)


@pytest.mark.parametrize("count", [1, 8, 12])
def test_the_controls_stay_on_the_screen_below_the_cameras(page, store, serve, count):
    cameras = {f"observation.images.camera_{k}": scene(3, 96, 96) for k in range(count)}
    store.append(cameras | {"task": ["lift it " * 300] * 3})
    page.goto(f"{serve(store)}episode/0")
    expect_step(page, 0)
    for part in ("#play", "#delete", "#attribute", ".cameras"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
