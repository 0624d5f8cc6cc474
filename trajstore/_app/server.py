"""Serves the pages, to those who have the token and come by an address of this machine."""

import ipaddress
import logging
import secrets
import socket
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from trajstore.errors import needs_extra, storage_errors
from trajstore.store import Store

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_EVERYWHERE = ("0.0.0.0", "::")
_THREADS = 8
_MAX_REQUEST_BYTES = 1 << 20
_HEADERS = {
    # The charts set styles on their own elements.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Server:
    def __init__(self, store: Store, version: str | None, host: str, port: int) -> None:
        """A store that is open to append can be edited. `version` names an earlier one."""
        with needs_extra("view"):
            import flask
            from waitress.server import create_server

            from trajstore._app.pages import Pages

        token = secrets.token_urlsafe(18)
        self._host = host
        self._prefix = f"/{token}/".encode()
        pages = Pages(store, version)
        app = flask.Flask(__name__, static_url_path=f"/{token}/static")
        app.register_blueprint(pages.blueprint(), url_prefix=f"/{token}")
        app.before_request(lambda: self._refusal(flask.request))
        app.after_request(_with_headers)
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # Thumbnails come in bursts.
        with storage_errors(f"listen on {host}:{port}"):
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family)
        self._sockets: dict[int, Any] = {}
        self._server: Any = create_server(
            app,
            map=self._sockets,
            sockets=[listener],
            threads=_THREADS,
            max_request_body_size=_MAX_REQUEST_BYTES,
        )
        shown = f"[{host}]" if ":" in host else host
        if host in _EVERYWHERE:
            shown = socket.gethostname()
        self.address = f"http://{shown}:{listener.getsockname()[1]}/{token}/"

    def run(self) -> None:
        """Until Ctrl-C, or `stop`."""
        self._server.run()

    def stop(self) -> None:
        """From another thread. The sockets are closed in the thread that watches them."""
        from waitress.wasyncore import close_all

        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(partial(close_all, self._sockets))

    def _refusal(self, request: Any) -> tuple[str, int, dict[str, str]] | None:
        origin = request.headers.get("Origin", f"http://{request.host}")
        path = f"{request.path}/".encode()[: len(self._prefix)]
        if not self._is_ours(request.host) or origin.partition("://")[2] != request.host:
            reason = "This page is not served to other hosts or origins."
        elif not secrets.compare_digest(path, self._prefix):
            reason = "Open the whole address that `trajstore view` printed. It holds a token."
        else:
            return None
        return reason, 403, {"Content-Type": "text/plain"}

    def _is_ours(self, host: str) -> bool:
        """Another site can make its name lead here, but it cannot use ours. Ports may differ."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in (*_LOOPBACK, self._host.lower()):
                return True
            if self._host in _EVERYWHERE:
                return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        return False


def _with_headers(response: Any) -> Any:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
