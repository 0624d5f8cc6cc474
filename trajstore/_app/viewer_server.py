"""The viewer's web server and its routes. Importing this module needs the `view` extra."""

import ipaddress
import json
import logging
import math
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.resources import files
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from flask import Blueprint, Flask, Response, render_template, request, send_file, url_for
from waitress.server import create_server
from waitress.wasyncore import close_all

from trajstore._app import viewer_steps
from trajstore._app.pictures import cameras, columns_to_plot
from trajstore._app.viewer_edits import Editor
from trajstore._app.viewer_search import Query
from trajstore._app.viewer_table import FLAGS, Checker, Listing
from trajstore._display import format_bytes, format_count, format_float, truncate
from trajstore._format.log import Log
from trajstore._format.manifest import file_key
from trajstore._read.sizes import sizes
from trajstore._system import Lock
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentError,
    ConflictError,
    CorruptionError,
    Error,
    MissingEpisodeError,
    NotAllowedError,
    StorageError,
    StoreNotFoundError,
    storage_errors,
)
from trajstore.store import Store, View

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_ALL_INTERFACES = ("0.0.0.0", "::")
_THREADS = 8
_MAX_REQUEST_BYTES = 32 << 20  # An edit may list millions of ids.
_HEADERS = {
    # The charts set styles on their own elements.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; "
    "style-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'self'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_PLOTLY = files("plotly") / "package_data/plotly.min.js"
_STATUSES = {
    MissingEpisodeError: 404,
    NotAllowedError: 403,
    ConflictError: 409,
    StoreNotFoundError: 503,  # After a 503, a page waits and tries again.
    StorageError: 503,
    OSError: 500,
}
_MIN_FPS, _MAX_FPS = 0.1, 10_000
_CELL_LENGTH = 70
_BREAKS_TO_SPACES = str.maketrans("\t\n\r", "   ")
_DAY_SECONDS = 24 * 3600


class Server:
    """Serves a store only to requests that have the token and name this machine as their host.

    A store that is open to append can be edited. `version` labels an earlier version on the page.
    """

    def __init__(self, store: Store, version: str | None, host: str, port: int) -> None:
        token = secrets.token_urlsafe(18)
        self._host = host
        self._prefix = f"/{token}/".encode()
        pages = Pages(store, version)
        app = Flask(__name__, static_url_path=f"/{token}/static")
        app.register_blueprint(pages.blueprint(), url_prefix=f"/{token}")
        app.before_request(self._check_access)
        app.after_request(_add_headers)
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
        url_host = f"[{host}]" if ":" in host else host
        if host in _ALL_INTERFACES:
            url_host = socket.gethostname()
        self.address = f"http://{url_host}:{listener.getsockname()[1]}/{token}/"

    def run(self) -> None:
        """Serve until Ctrl-C, or until `stop` is called."""
        self._server.run()

    def stop(self) -> None:
        """Stop from another thread. The sockets are closed by the thread that runs the server."""
        self._server.task_dispatcher.shutdown()
        self._server.trigger.pull_trigger(partial(close_all, self._sockets))

    def _check_access(self) -> tuple[str, int, dict[str, str]] | None:
        """A 403 reply for the current request, or None if it may be served."""
        origin = request.headers.get("Origin", f"http://{request.host}")
        path = f"{request.path}/".encode()[: len(self._prefix)]
        if not self._is_own_host(request.host) or origin.partition("://")[2] != request.host:
            reason = "This page is not served to other hosts or origins."
        elif not secrets.compare_digest(path, self._prefix):
            reason = "Open the whole address that `trajstore view` printed. It holds a token."
        else:
            return None
        return reason, 403, {"Content-Type": "text/plain"}

    def _is_own_host(self, host: str) -> bool:
        """Whether a `Host` header names this machine, which guards against DNS rebinding.

        The port is ignored, since it may have been forwarded.
        """
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in (*_LOOPBACK, self._host.lower()):
                return True
            if self._host in _ALL_INTERFACES:
                return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        return False


def _add_headers(response: Any) -> Any:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response


class Pages:
    """The handler of each route."""

    def __init__(self, store: Store, version: str | None) -> None:
        self._store, self._version = store, version
        self._editor = Editor(store) if store._handle.encodings is not None else None
        self._checker = Checker()
        self._listing = Listing(self._checker)
        self._store_lock = Lock()
        """Held to edit or refresh, or a slow refresh could put an older state back."""

    def blueprint(self) -> Blueprint:
        blueprint = Blueprint("pages", __name__)
        routes: dict[str, Callable[..., Any]] = {
            "/": self.store,
            "/columns": self.columns,
            "/status": self.status,
            "/matches": self.matches,
            "/plotly.js": self.plotly,
            "/episode/<int:episode_id>": self.episode,
            "/episode/<int:episode_id>/thumbnail": self.thumbnail,
            "/episode/<int:episode_id>/steps": self.steps,
            "/episode/<int:episode_id>/curves": self.curves,
        }
        for rule, function in routes.items():
            blueprint.get(rule)(function)
        blueprint.post("/check")(self.check)
        blueprint.post("/edit")(self.edit)
        blueprint.register_error_handler(Error, self._error_reply)
        blueprint.add_app_template_filter(_as_text, "text")
        blueprint.add_app_template_filter(_as_cell, "cell")
        blueprint.add_app_template_filter(format_bytes, "units")
        blueprint.add_app_template_filter(format_count, "counted")
        return blueprint

    def _view(self) -> View:
        """A snapshot of the store, so that a whole request sees one state."""
        return View(self._store._selection)

    def _refresh(self) -> tuple[View, str]:
        """A snapshot of the newest state, and a stamp that changes whenever a page would.

        The stamp is taken before a page is rendered, so a change in between is not missed.
        """
        with self._store_lock:
            selection = self._store.refresh()._selection
        return View(selection), f"{selection.state.number}-{self._checker.revision}"

    def _render(self, template: str, **values: Any) -> str:
        return render_template(
            template,
            name=PurePath(self._store.path).name,
            path=self._store.path,
            version=self._version,
            editor=self._editor,
            known_flags=FLAGS,
            **values,
        )

    def store(self) -> str:
        view, stamp = self._refresh()
        query = Query.parse(request.args)
        # Read before the flags, so that an episode that counts as checked has its flags.
        progress = self._checker.progress(view._selection)
        return self._render(
            "store.html",
            view=view,
            stamp=stamp,
            query=query,
            page=self._listing.page(view._selection, query),
            progress=progress,
            stored=sum(file.size for file in view._selection.state.files.values()),
            tags=self._store.tags,
            has_cameras=bool(cameras(view)),
        )

    def columns(self) -> str:
        """The columns' sizes. This reads a little of every file, so it is loaded on demand."""
        view = self._view()
        return render_template("columns.html", schema=view.schema, sizes=sizes(view._selection))

    def status(self) -> dict[str, Any]:
        """The current stamp, which pages poll once they are drawn. Polling starts the check."""
        view, stamp = self._refresh()
        self._checker.check(view._selection)
        return {"stamp": stamp}

    def plotly(self) -> Response:
        return send_file(str(_PLOTLY), max_age=_DAY_SECONDS)

    def episode(self, episode_id: int) -> str:
        view, stamp = self._refresh()
        query = Query.parse(request.args)
        if episode_id not in view:
            raise MissingEpisodeError(f"The store has no episode {episode_id}.")
        episode = view[episode_id]
        keys = {name: view._selection.state.key_of(name) for name in view.schema}
        facts: dict[str, Any] = {
            "id": episode_id,
            "start": episode.start,
            "stop": episode.start + episode.length,
            "removed": view._selection.state.next_episode - len(view),
            "fps": _fps(view, episode),
            "columns": [[name, file_key(key)] for name, key in keys.items()],
            "revisions": list(keys.values()),
        }
        for side, other in self._listing.neighbours(view._selection, query, episode_id).items():
            facts[side] = url_for(".episode", episode_id=other, **query.args())
        return self._render(
            "episode.html",
            stamp=stamp,
            episode=episode,
            facts=facts,
            query=query,
            cameras=cameras(view)[: viewer_steps.MAX_CAMERAS],
            flags=self._listing.flags_of(view._selection, episode_id),
            plottable=viewer_steps.plottable_columns(view),
            plotted=columns_to_plot(view, are_named=False),
        )

    def thumbnail(self, episode_id: int) -> Response:
        mimetype, data = viewer_steps.thumbnail(self._view(), episode_id)
        # The page puts the episode's extent into the address, so that a trim gets a new one.
        return Response(
            data, mimetype=mimetype, headers={"Cache-Control": f"private, max-age={_DAY_SECONDS}"}
        )

    def steps(self, episode_id: int) -> dict[str, Any]:
        wanted = request.args.getlist("step", type=int)
        columns = request.args.getlist("column")
        return {"steps": viewer_steps.read_steps(self._view(), episode_id, wanted, columns)}

    def curves(self, episode_id: int) -> dict[str, Any]:
        column = request.args.get("column", "")
        start = request.args.get("start", type=int)
        stop = request.args.get("stop", type=int)
        return viewer_steps.curves(self._view(), episode_id, column, start, stop)

    def check(self) -> dict[str, Any]:
        self._checker.check(self._view()._selection, is_requested=True)
        return {}

    def matches(self) -> dict[str, Any]:
        """The ids of all the episodes of a search, for an edit of them."""
        view, _ = self._refresh()
        return {"episodes": self._listing.matching_ids(view._selection, Query.parse(request.args))}

    def edit(self) -> dict[str, Any]:
        if self._editor is None:
            raise NotAllowedError("this page only reads: start it with --edit")
        change = request.get_json()
        if not isinstance(change, dict):
            raise ArgumentError("an edit is a JSON object")
        with self._store_lock:
            return self._editor.apply(change)

    def _error_reply(self, error: Error) -> tuple[Any, int]:
        """An error page for a request for a page, and JSON for any other."""
        if isinstance(error, CorruptionError) and self._is_store_replaced():
            error = StoreNotFoundError(
                f"{self._store.path} was removed or made anew: start `trajstore view` again"
            )
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
        message = truncate(error, 2000)
        if request.endpoint not in ("pages.store", "pages.episode"):
            return {"error": message}, status
        is_damage = isinstance(error, CorruptionError)
        return self._render("problem.html", message=message, is_damage=is_damage), status

    def _is_store_replaced(self) -> bool:
        """Whether the path no longer holds the store that was opened."""
        selection = self._store._selection
        try:
            return Log(selection.source.storage).state.store != selection.state.store
        except OSError as error:
            return isinstance(error, StoreNotFoundError)


def _fps(view: View, episode: Episode) -> float | None:
    for rate in (episode.attrs.get("fps"), view.metadata.get("fps")):
        if isinstance(rate, int | float) and _MIN_FPS <= rate <= _MAX_FPS:
            return rate
    return None


def _as_cell(value: Any) -> str:
    """A value for a table's cell. A long path keeps its end, since paths often begin alike."""
    is_path = isinstance(value, str) and "/" in value and " " not in value
    if is_path and len(value) > _CELL_LENGTH:
        value = "…" + value[1 - _CELL_LENGTH :]
    return _as_text(value, _CELL_LENGTH)


def _as_text(value: Any, most: int = 200) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return format_float(value, ",")
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "; ".join(value)
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return truncate(value.translate(_BREAKS_TO_SPACES), most)
