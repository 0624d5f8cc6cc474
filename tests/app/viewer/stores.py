"""Demonstrations that are clean or have one planted fault, and ways to read the page."""

import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
from playwright.sync_api import expect

import trajstore
from tests.columns.frames import scene

FAULTS = [
    "unusual_length",
    "little_movement",
    "action_jump",
    "has_nan",
    "frozen_camera",
    "idle_beginning",
]


def demonstration(seed, fault=None):
    random = np.random.default_rng(seed)
    length = 25 if fault == "unusual_length" else int(random.integers(90, 110))
    time = np.arange(length)
    if fault == "idle_beginning":
        time = np.maximum(time - 40, 0)
    joints = np.sin(time[:, None] / 20 + random.uniform(0, 6, 4))
    if fault == "little_movement":
        joints = joints[0] + (joints - joints[0]) * np.minimum(1, 3 / (time[:, None] + 1)) / 2
    joints += random.normal(0, 0.0005, joints.shape)
    gripper = time[:, None] > 50
    action = np.hstack([joints, gripper * (fault != "little_movement")])
    camera = scene(length, 32, 32)[time]
    if fault == "action_jump":
        action[60, 1] += 1.5
    if fault == "has_nan":
        joints[30, 2] = np.nan
    if fault == "frozen_camera":
        camera[50:] = camera[50]
    columns = {"observation": {"state": joints, "camera": camera}, "action": action}
    attrs = {"operator": ["left", "right"][seed % 2], "seed": seed}
    return trajstore.Episode(columns | {"reward": np.full(length, seed / 100)}, attrs=attrs)


def with_faults(path, **options):
    """Episodes 0 to 9 are clean, and each of those after them has the next of `FAULTS`."""
    store = trajstore.open(path, "x", **options)
    store.extend(demonstration(seed, fault) for seed, fault in enumerate([None] * 10 + FAULTS))
    return store


def fetch(address, body=None, **headers):
    """The status and text of a reply. With a body, the request is a POST of JSON."""
    url = urlsplit(address)
    connection = HTTPConnection(url.netloc, timeout=30)
    try:
        if body is None:
            connection.request("GET", f"{url.path}?{url.query}", headers=headers)
        else:
            headers = {"Content-Type": "application/json"} | headers
            connection.request("POST", url.path, json.dumps(body), headers)
        reply = connection.getresponse()
        return reply.status, reply.read().decode(errors="replace")
    finally:
        connection.close()


def expect_rows(page, ids):
    expect(page.locator(".episodes tbody a")).to_have_text(list(map(str, ids)))


def expect_step(page, step):
    expect(page.locator("#step")).to_have_text(str(step))


def expect_message(page, text):
    expect(page.locator("#message")).to_contain_text(text)
