import numpy as np
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_rows, expect_step
from tests.episodes import episode, filled


def test_an_update_keeps_the_focus_the_selection_and_a_click(page, serve, path):
    store = filled(path, [5, 6, 7])
    page.goto(f"{serve(trajstore.open(path))}?order=falling")
    page.focus("#row-1 a")
    page.evaluate("getSelection().selectAllChildren(document.querySelector('#row-1 a'))")
    store.append(episode(3, 5))
    expect_rows(page, [3, 2, 1, 0])
    store.delete([2, 3])
    expect_rows(page, [1, 0])
    expect(page.locator("#row-1 a")).to_be_focused()
    assert page.evaluate("String(getSelection())") == "1"

    expect(page.locator("#histogram-length .bars")).to_have_count(1)
    page.hover("#row-0 a")
    page.mouse.down()
    store.append(episode(4, 5))
    for _ in range(3):
        page.wait_for_event("response", lambda response: response.url.endswith("/status"))
    page.mouse.up()
    expect(page.locator("h1")).to_have_text("Episode 0")


def test_columns_and_histograms_follow_the_store(page, serve, store, path):
    store.append({"action": np.arange(4.0), "reward": np.ones(4)})
    page.goto(serve(trajstore.open(path)))
    page.click("#column-names")
    expect(page.locator("#columns table")).to_contain_text("reward")
    expect(page.locator("#histogram-total_reward")).to_be_visible()
    store.drop_columns("reward")
    expect(page.locator("#columns")).not_to_contain_text("reward")
    expect(page.locator("#histogram-total_reward")).to_be_hidden()


def test_next_passes_over_a_deleted_episode(page, serve, path):
    store = filled(path, [5, 6, 7])
    page.goto(f"{serve(trajstore.open(path))}episode/0")
    expect_step(page, 0)
    store.delete(1)
    page.wait_for_selector("#facts[data-facts*='episode/2']", state="attached")
    page.keyboard.press("n")
    expect(page.locator("h1")).to_have_text("Episode 2")


def test_a_page_catches_up_after_a_network_cut(page, serve, path):
    filled(path, [200])
    page.goto(f"{serve(trajstore.open(path))}episode/0")
    expect_step(page, 0)
    page.context.set_offline(True)
    page.keyboard.press("End")
    expect(page.locator("#connection")).to_contain_text("does not answer")
    page.context.set_offline(False)
    expect_step(page, 199)
    expect(page.locator("#connection")).to_be_hidden()
    expect(page.locator("#problem")).to_be_hidden()


def test_a_new_store_and_a_restarted_viewer_are_no_damage(page, serve, path):
    filled(path, [200]).close()
    address = serve(trajstore.open(path))
    page.goto(f"{address}episode/0")
    expect(page.locator("#charts .main-svg").first).to_be_visible()
    trajstore.remove(path)
    filled(path, [7, 8])
    expect(page.locator("#connection")).to_contain_text("made anew")

    # A restarted viewer has another token, so it refuses the page's.
    def with_wrong_token(route):
        route.continue_(url=route.request.url.replace(address, f"{address[:-1]}x/"))

    page.route(f"{address}**", with_wrong_token)
    page.keyboard.press("End")
    expect(page.locator("#connection")).to_contain_text("was restarted")
    expect(page.locator("#problem")).to_be_hidden()
    page.unroute_all(behavior="wait")
    page.goto(address)
    expect(page.locator("h2")).to_have_text("That cannot be shown")
