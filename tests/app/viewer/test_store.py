import re

import numpy as np
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_message, expect_rows, expect_step, with_faults
from tests.episodes import episode, filled, stream

MARKUP = "<img src=x onerror=alert(1)>\"'&{{7*7}}"


def search(page, text):
    page.fill("[name=search]", text)
    page.keyboard.press("Enter")


def test_episodes_are_flagged_searched_and_sorted(page, serve, path):
    page.goto(serve(with_faults(path)))
    expect(page.locator("#progress")).to_have_text("All episodes are checked.")
    expect(page.locator(".histogram .bars")).to_have_count(2)
    page.wait_for_function("() => document.querySelector('.thumbnail img').naturalWidth === 32")
    page.locator(".chip", has_text="frozen camera").click()
    expect_rows(page, [14])
    page.locator(".chip", has_text="Worth a look").click()
    expect_rows(page, range(10, 16))
    search(page, "RIGHT seed>11")
    expect_rows(page, [13, 15])
    page.locator("th a", has_text="seed").click()
    page.locator("th a", has_text="seed ↑").click()
    expect_rows(page, [15, 13])

    page.locator(".episodes tbody td.flags").first.click()
    expect(page.locator("header .flag")).to_have_text("idle beginning")
    expect_step(page, 0)
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("Episode 13")
    expect(page.locator("#next")).to_be_disabled()
    page.click("a.store")
    expect_rows(page, [15, 13])
    search(page, '"seed"==13 verdict!=bad and "righ"')
    expect_rows(page, [13])
    search(page, "sead=3")
    expect(page.locator(".empty")).to_contain_text("There is no 'sead'")


def test_new_episodes_and_steps_appear(page, serve, store, path):
    page.goto(serve(trajstore.open(path)))
    expect(page.get_by_text("This store has no episodes yet")).to_be_visible()
    store.append(episode(0, 5))
    expect_rows(page, [0])
    with store.writer() as writer:
        stream(writer, 1, 0, 4)
        writer.flush()
        expect_rows(page, [0, 1])
        page.locator(".episodes tbody a").last.click()
        expect(page.locator("header .badge")).to_have_text("incomplete")
        stream(writer, 1, 4, 9, done=True)
    expect(page.locator("#last")).to_have_text("8")
    expect(page.locator("header .badge")).to_have_count(0)
    page.keyboard.press("End")
    expect(page.locator("#texts dd")).to_have_text("é100008")
    store.delete(1)
    expect(page.get_by_text("The store has no episode 1.")).to_be_visible()


def test_names_and_attributes_stay_text(page, serve, store):
    for rank in (2, 1):
        columns = {MARKUP: np.ones((3, 2)), f"t{MARKUP}": [MARKUP] * 3}
        columns[f"c{MARKUP}#?%"] = np.zeros((3, 8, 8, 3), np.uint8)
        store.append(columns, attrs={MARKUP: MARKUP, "-rank": rank, "": rank})
    store.set_metadata({MARKUP: MARKUP, "names": {MARKUP: [MARKUP, "<b>y</b>"]}})
    store.tag("raw")
    page.goto(serve(store))
    expect_rows(page, [0, 1])
    page.click("summary")
    expect(page.locator("#columns td").first).to_have_text(MARKUP)
    expect(page.locator(".episodes td", has_text=MARKUP)).to_have_count(2)
    expect(page.locator("#summary dd", has_text=MARKUP)).to_have_count(1)
    assert page.locator("img[src=x]").count() == 0
    page.locator("th a", has_text="-rank").click()
    expect_rows(page, [1, 0])

    page.locator(".episodes tbody a").first.click()
    expect(page.locator(".legend span")).to_have_text([MARKUP, "<b>y</b>"])
    expect(page.locator("#texts dd")).to_have_text(MARKUP)
    expect(page.locator("figcaption")).to_have_text(f"c{MARKUP}#?%")
    page.fill("[name=key]", "note")
    page.fill("[name=value]", MARKUP)
    page.keyboard.press("Enter")
    expect_message(page, "Set note to")
    expect(page.locator("#attributes dd", has_text=MARKUP)).to_have_count(2)
    assert page.locator("img").count() == 0


def test_a_store_in_a_bucket_is_checked_when_asked(page, serve, moto, request):
    url = f"s3://bucket/{request.node.name}.traj"
    store = with_faults(url, storage_options={"endpoint_url": moto})
    page.goto(f"{serve(store)}?flag=flagged")
    expect_rows(page, [10])
    page.click("#check")
    expect_rows(page, range(10, 16))
    page.locator(".episodes tbody a").first.click()
    expect_step(page, 0)
    page.keyboard.press("b")
    expect_message(page, "bad")
    assert store.refresh()[10].attrs["verdict"] == "bad"


def test_a_version_shows_what_the_store_held(page, serve, path):
    store = filled(path, [5, 6, 7])
    store.tag("raw")
    store.delete(1)
    page.set_viewport_size({"width": 420, "height": 800})
    page.goto(serve(trajstore.open(path, at="raw"), "raw"))
    expect_rows(page, [0, 1, 2])
    expect(page.locator("header")).to_contain_text(re.compile("version raw"))
    assert page.evaluate("document.documentElement.scrollWidth") <= 420
