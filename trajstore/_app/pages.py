"""What each address gives."""

import json
import math
from collections.abc import Callable
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from flask import Blueprint, Response, render_template, request, send_file, url_for

from trajstore._app import viewer_steps
from trajstore._app.checking import Checker
from trajstore._app.filmstrip import telling_columns
from trajstore._app.listing import FLAGS, Listing
from trajstore._app.picture_frames import cameras
from trajstore._app.searching import Query
from trajstore._app.viewer_edits import Editor
from trajstore._display import format_bytes, truncate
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
)
from trajstore.store import Store, View

_PLOTLY = files("plotly") / "package_data/plotly.min.js"
_STATUSES = {MissingEpisodeError: 404, NotAllowedError: 403, ConflictError: 409, OSError: 500}
_LEAST_FPS, _MOST_FPS = 0.1, 10_000
_CELL_LENGTH = 70
_DAY = 24 * 3600


class Pages:
    def __init__(self, store: Store, version: str | None) -> None:
        self._store, self._version = store, version
        self._editor = Editor(store) if store._encodings is not None else None
        self._checker = Checker()
        self._listing = Listing(self._checker)
        self._changing = Lock()
        """Held to edit or refresh, or a slow refresh could put an older state back."""

    def blueprint(self) -> Blueprint:
        blueprint = Blueprint("pages", __name__)
        routes: dict[str, Callable[..., Any]] = {
            "/": self.store,
            "/columns": self.columns,
            "/status": self.status,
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
        blueprint.register_error_handler(Error, self._problem)
        blueprint.add_app_template_filter(_as_text, "text")
        blueprint.add_app_template_filter(_as_cell, "cell")
        blueprint.add_app_template_filter(format_bytes, "units")
        return blueprint

    def _view(self) -> View:
        """One state for the whole of a request."""
        return View(self._store._selection)

    def _newest(self) -> tuple[View, str]:
        """Also a stamp that changes whenever a page would.

        It is taken before the page is made, so news that comes meanwhile is not missed.
        """
        with self._changing:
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
        view, stamp = self._newest()
        query = Query.parse(request.args)
        # Before the flags, so that the page never calls an episode checked and lacks its flags.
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
        """It reads a little of every file, so the page asks for it only when it is opened."""
        view = self._view()
        return render_template("columns.html", schema=view.schema, sizes=sizes(view._selection))

    def status(self) -> dict[str, Any]:
        """Pages ask for it once they can be seen, so checking does not hold them up."""
        view, stamp = self._newest()
        self._checker.follow(view._selection)
        return {"stamp": stamp}

    def plotly(self) -> Response:
        return send_file(str(_PLOTLY), max_age=_DAY)

    def episode(self, episode_id: int) -> str:
        view, stamp = self._newest()
        query = Query.parse(request.args)
        if episode_id not in view:
            raise MissingEpisodeError(f"The store has no episode {episode_id}.")
        episode = view[episode_id]
        facts: dict[str, Any] = {
            "id": episode_id,
            "start": episode.start,
            "stop": episode.start + episode.length,
            "fps": _fps(view, episode),
            "columns": [[name, view._selection.state.key_of(name)] for name in view.schema],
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
            plottable=viewer_steps.plottable(view),
            plotted=telling_columns(view, cameras(view), are_named=False),
        )

    def thumbnail(self, episode_id: int) -> Response:
        kind, data = viewer_steps.thumbnail(self._view(), episode_id)
        # The page puts the episode's extent into the address, so that a trim gets a new one.
        return Response(data, mimetype=kind, headers={"Cache-Control": f"private, max-age={_DAY}"})

    def steps(self, episode_id: int) -> dict[str, Any]:
        wanted = request.args.getlist("step", type=int)
        columns = request.args.getlist("column")
        return {"steps": viewer_steps.shown(self._view(), episode_id, wanted, columns)}

    def curves(self, episode_id: int) -> dict[str, Any]:
        column = request.args.get("column", "")
        start = request.args.get("start", type=int)
        stop = request.args.get("stop", type=int)
        return viewer_steps.curves(self._view(), episode_id, column, start, stop)

    def check(self) -> dict[str, Any]:
        self._checker.follow(self._view()._selection, is_asked=True)
        return {}

    def edit(self) -> dict[str, Any]:
        if self._editor is None:
            raise NotAllowedError("this page only reads: start it with --edit")
        if not isinstance(asked := request.get_json(), dict):
            raise ArgumentError("an edit is a JSON object")
        with self._changing:
            return self._editor.apply(asked)

    def _problem(self, error: Error) -> tuple[Any, int]:
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 400)
        message = truncate(error, 2000)
        if request.endpoint not in ("pages.store", "pages.episode"):
            return {"error": message}, status
        is_damage = isinstance(error, CorruptionError)
        return self._render("problem.html", message=message, is_damage=is_damage), status


def _fps(view: View, episode: Episode) -> float | None:
    for rate in (episode.attrs.get("fps"), view.metadata.get("fps")):
        if isinstance(rate, int | float) and _LEAST_FPS <= rate <= _MOST_FPS:
            return rate
    return None


def _as_cell(value: Any) -> str:
    """Paths begin alike, so a long one keeps its end."""
    is_path = isinstance(value, str) and "/" in value and " " not in value
    if is_path and len(value) > _CELL_LENGTH:
        value = "…" + value[1 - _CELL_LENGTH :]
    return _as_text(value, _CELL_LENGTH)


def _as_text(value: Any, most: int = 200) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:,.6g}"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = "; ".join(value)
    if not isinstance(value, str):
        value = json.dumps(value, ensure_ascii=False)
    return truncate(value, most)
