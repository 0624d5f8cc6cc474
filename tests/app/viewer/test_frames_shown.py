"""The greys of depth and masks, and what damage leaves of an episode's page."""

import numpy as np
import pytest
from playwright.sync_api import expect

import trajstore
from tests.app.viewer.stores import expect_step
from tests.columns.frames import drawn
from tests.episodes import segment_files
from trajstore._app import viewer_steps

ROW = """() => {
  const canvas = document.querySelector("canvas");
  return [...canvas.getContext("2d").getImageData(0, 0, 80, 1).data].filter((_, i) => i % 4 == 0);
}"""


def greys(page, address, step):
    page.goto(f"{address}episode/0?step={step}")
    expect_step(page, step)
    page.wait_for_function("() => document.querySelector('canvas').width == 80")
    return page.evaluate(ROW)


def test_a_grasp_at_the_end_is_seen_and_holes_are_black(page, serve, store):
    depth = np.tile(np.arange(1000, 1800, 10, dtype=np.uint16), (100, 80, 1))
    depth[90:] -= 900
    depth[..., :2] = 0, 65535
    store.append({"depth": depth})
    row = greys(page, serve(store), 95)
    assert row[:2] == [0, 0]
    assert 0 < row[2] < row[20] < row[79] < 255


@pytest.mark.parametrize("dtype", [np.uint8, bool, np.int32])
def test_a_mask_is_black_and_white(page, serve, store, dtype):
    mask = np.zeros((20, 80, 80), dtype)
    mask[..., 40:] = 1
    store.append({"mask": mask})
    assert greys(page, serve(store), 3) == [0] * 40 + [255] * 40


def test_a_damaged_frame_leaves_its_neighbours(path):
    with trajstore.open(path, "x", encodings={"camera": trajstore.Png()}) as store:
        store.append({"camera": drawn(0, range(8)), "action": np.arange(8.0)})
        frame = bytes(store.encoded()[0]["camera"][3])
    [file] = segment_files(path)
    data = bytearray(file.read_bytes())
    data[data.index(frame) + len(frame) // 2] ^= 1
    file.write_bytes(data)
    steps = viewer_steps.read_steps(trajstore.open(path), 0, list(range(8)), ["action"])
    assert [x["step"] for x in steps if x["frames"][0][1] is None] == [3]
    assert [x["step"] for x in steps if x["problems"]] == [3]


def test_a_damaged_file_leaves_the_rest_of_its_episode(page, serve, path):
    with trajstore.open(path, "x") as store, store.writer() as writer:
        for step in range(60):
            writer.add(
                {"depth": np.full((80, 80), 1.0 + step), "action": float(step)}, done=step == 59
            )
            if step % 20 == 19:
                writer.flush()
    damaged = segment_files(path)[1]
    damaged.write_bytes(damaged.read_bytes()[:100])
    store = trajstore.open(path)
    [line] = viewer_steps.curves(store, 0, "action", None, None)["lines"]
    assert line == [*range(20), *[None] * 20, *range(40, 60)]
    assert greys(page, serve(store), 59) == [255] * 80
    expect(page.locator(".legend b")).to_have_text("59")
    expect(page.locator("#problem")).to_contain_text(damaged.name)


def test_the_table_says_which_camera_is_left_out(page, serve, store):
    store.append({"front": drawn(1, range(8)), "spare": drawn(0, range(8)) * 0})
    page.goto(serve(store))
    expect(page.locator("#unchecked-notes")).to_contain_text("'spare' is all zeros")
