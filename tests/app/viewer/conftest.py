import threading
from contextlib import ExitStack

import pytest

pytest.importorskip("playwright")

from playwright.sync_api import expect

from tests.app.viewer.browser import LAPTOP, chromium, chromium_path
from trajstore._app.viewer_server import Server

expect.set_options(timeout=20_000)


@pytest.fixture
def serve():
    """A function that starts a viewer of a store, and returns its address."""
    with ExitStack() as stack:

        def serve(store, version=None):
            server = Server(store, version, "127.0.0.1", 0)
            thread = threading.Thread(target=server.run, daemon=True)
            thread.start()
            stack.callback(thread.join, 10)
            stack.callback(server.stop)
            return server.address

        yield serve


@pytest.fixture(scope="module")
def browser():
    if not chromium_path():
        pytest.skip("`chromium` is not on the PATH, and TRAJSTORE_CHROMIUM names none")
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, serve):
    """A browser page. The test fails if a script fails, an alert opens, or a request leaves."""
    page = browser.new_page(viewport=LAPTOP)
    faults = []

    def check_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    def check_message(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    page.on("request", check_request)
    page.on("console", check_message)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    yield page
    page.context.close()
    assert faults == []
