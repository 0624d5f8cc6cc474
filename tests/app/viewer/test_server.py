import json
import re
import signal
import subprocess
import sys
from urllib.parse import quote, urlsplit

import numpy as np
import pytest

import trajstore
from tests.app.viewer.stores import fetch
from tests.episodes import contents, filled

ROUTES = ["", "columns", "status", "plotly.js", "static/page.js", "episode/0/steps?step=0"]


def test_the_command_serves_on_loopback_until_it_is_interrupted(path):
    filled(path, [5])
    command = [sys.executable, "-m", "trajstore", "view", path, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = json.loads(process.stdout.readline())["address"]
            assert urlsplit(address).hostname == "127.0.0.1"
            assert "Read-only" in fetch(address)[1]
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_other_tokens_hosts_and_origins_are_refused(serve, path):
    address = serve(filled(path, [5]))
    before, url = contents(path), urlsplit(address)
    strangers = [{"Host": "other.example"}, {"Host": f"127.0.0.1.example:{url.port}"}]
    origins = ["http://other.example", "http://127.0.0.1", "null", "http://["]
    strangers += [{"Origin": origin} for origin in origins]
    wrong = [f"http://{url.netloc}/", f"{address[:-2]}/", f"{address[:-1]}x/"]
    requests = [(route, None) for route in ROUTES] + [("edit", {"action": "delete", "episode": 0})]
    for route, body in requests:
        for headers in strangers:
            assert fetch(address + route, body, **headers)[0] == 403
        for root in wrong:
            status, text = fetch(root + route, body)
            assert (status, url.path in text) == (403, False)
    assert contents(path) == before
    for route in ROUTES:
        assert fetch(address + route, Host=f"localhost:{url.port}")[0] == 200


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ("episode/9", 404),
        (f"episode/{10**30}", 404),
        ("episode/0/steps?step=5", 400),
        ("episode/0/steps", 400),
        ("episode/0/curves?column=note", 400),
        (f"episode/0/curves?column=action&start={10**30}", 200),
        ("?page=99&sort=nothing&flag=nothing&search=%22(%5B", 200),
    ],
)
def test_an_odd_address_gets_a_plain_answer(serve, path, route, status):
    assert fetch(serve(filled(path, [5])) + route)[0] == status


def test_searches_compare_numbers_flags_and_text(serve, store):
    tasks = ["Pick up", "put down", "pick (again)"]
    attrs = [{"task": tasks[n % 3], "score": n / 2} for n in range(45)]
    attrs[1] |= {"success": True, "mixed": [1]}
    attrs[2] |= {"success": False, "mixed": 7}
    store.extend(trajstore.Episode({"x": np.zeros(n + 1)}, attrs=x) for n, x in enumerate(attrs))
    address = serve(store)

    def found(search, more=""):
        status, text = fetch(f"{address}?search={quote(search)}{more}")
        assert status == 200
        return list(map(int, re.findall(r'href="[^"]*/episode/(\d+)', text)))

    assert found("", "&page=2") == [40, 41, 42, 43, 44]
    assert found('"pick up" length < 8') == [0, 3, 6]
    assert found('"(again)" id<=5') == [2, 5]
    assert found("success=true") == [1]
    assert found("success!=true id<3") == [0, 2]
    assert found('success="" id<4') == [0, 3]
    assert found("Score=2") == [4]
    assert found("mixed>3") == [2]
    assert found("id<4", "&sort=success&order=falling") == [1, 2, 0, 3]


def test_a_request_reads_only_what_it_shows(serve, path, ranges_read):
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (600, 64, 64, 3), np.uint8)
    trajstore.open(path, "x").append({"camera": frames, "action": random.random((600, 2))})
    address = serve(trajstore.open(path))
    limits = {"": 0, "episode/0": 0, "episode/0/curves?column=action": 0.02}
    limits |= {"episode/0/steps?step=9": 0.03, "episode/0/thumbnail": 0.03}
    for route, share in limits.items():
        ranges_read.clear()
        assert fetch(address + route)[0] == 200
        assert sum(size for *_, size in ranges_read) <= share * frames.nbytes


def test_the_column_task_is_listed_and_searched(serve, path):
    store = trajstore.open(path, "x")
    store.extend([{"action": [1, 2], "task": [task] * 2} for task in ("lift it", "push it")])
    store.set_values({0: {"task": "fold <it>"}})
    page = fetch(f"{serve(store)}?search=fold")[1]
    assert ("fold &lt;it&gt;" in page, "push it" in page) == (True, False)
