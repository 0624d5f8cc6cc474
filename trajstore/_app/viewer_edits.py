"""The edits that the viewer offers, and how to undo each."""

import json
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import integer
from trajstore._format.header import MAX_NUMBER
from trajstore._format.state import State
from trajstore._write.edits import bring_back, check_not_recording, check_present, delete
from trajstore._write.transaction import Transaction
from trajstore.errors import ArgumentError, ConflictError, StorageError
from trajstore.store import Store

_MAX_UNDOS = 200


class Edit(NamedTuple):
    description: str
    episode: int | None
    undo: Callable[[], None]


class Editor:
    """Applies edits and keeps a stack of undos.

    An undo changes only what its edit did, so other programs may write in between.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._source = store._source
        self._source.options = replace(self._source.options, keeps_retired=True)
        self._edits: deque[Edit] = deque(maxlen=_MAX_UNDOS)

    @property
    def last_description(self) -> str | None:
        """The description of the edit that an undo would take back, if there is one."""
        return self._edits[-1].description if self._edits else None

    def apply(self, change: dict[str, Any]) -> dict[str, Any]:
        """Make the edit that `change["action"]` names. Returns a message and the episode's id."""
        actions = {"set": self._set, "trim": self._trim, "delete": self._delete, "tag": self._tag}
        action = str(change.get("action"))
        self._store.refresh()
        if action == "undo":
            return self._undo()
        if action not in actions:
            raise ArgumentError(f"there is no edit {action!r}")
        edit = actions[action](change)
        self._edits.append(edit)
        return {"message": edit.description, "episode": edit.episode}

    def _undo(self) -> dict[str, Any]:
        if not self._edits:
            raise ArgumentError("there is nothing to undo")
        # An undo that can never succeed is dropped, so that earlier edits can still be undone.
        edit = self._edits.pop()
        try:
            edit.undo()
        except StorageError:
            self._edits.append(edit)
            raise
        return {"message": f"Undone: {edit.description}", "episode": edit.episode}

    def _set(self, change: dict[str, Any]) -> Edit:
        """Set an attribute, parsed as JSON if possible and else as text. Empty text removes it."""
        episode = integer("episode", change.get("episode"))
        key = str(change.get("key", "")).strip()
        if not key:
            raise ArgumentError("an attribute needs a name")
        text = str(change.get("value", "")).strip()
        if text:
            new = {key: _parse_value(text)}
            description = f"Set {key} to {_json(new[key])} in episode {episode}"
        else:
            new = {}
            description = f"Removed {key} from episode {episode}"
        old = self._attribute(episode, key)
        self._change_attribute(episode, key, old, new)
        return Edit(description, episode, partial(self._change_attribute, episode, key, new, old))

    def _attribute(self, episode: int, key: str) -> dict[str, Any]:
        """`{key: value}`, or an empty dict if the episode lacks the attribute."""
        attrs = self._store[episode].attrs
        return {key: attrs[key]} if key in attrs else {}

    def _change_attribute(
        self, episode: int, key: str, old: dict[str, Any], new: dict[str, Any]
    ) -> None:
        if _json(self._attribute(episode, key)) != _json(old):
            raise ConflictError(f"another program has since changed {key} of episode {episode}")
        self._store.set_attrs({episode: new}, drop=() if new else key)

    def _trim(self, change: dict[str, Any]) -> Edit:
        episode = integer("episode", change.get("episode"))
        before, whole = self._source.log.state, self._steps(episode)
        self._store.trim({episode: (change.get("start"), change.get("stop"))})
        kept = self._steps(episode)
        if kept == whole:
            raise ArgumentError("there is nothing to cut off: move the cursor first")
        description = f"Trimmed episode {episode} to steps {kept[0]} to {kept[-1]}"
        return Edit(description, episode, partial(self._untrim, before, episode, kept))

    def _untrim(self, before: State, episode: int, kept: range) -> None:
        if self._steps(episode) != kept:
            raise ConflictError(f"another program has since trimmed episode {episode}")
        bring_back(self._source, before, episode)

    def _steps(self, episode: int) -> range:
        stored = self._store[episode]
        return range(stored.start, stored.start + stored.length)

    def _delete(self, change: dict[str, Any]) -> Edit:
        """Delete an episode. `Store.delete` is avoided: it may rewrite files that an undo needs."""
        episode = integer("episode", change.get("episode"), 0, MAX_NUMBER)
        ids, before = np.array([episode]), self._source.log.state
        check_present(before, ids)
        # A writer that is recording it would drop the later steps, which no undo restores.
        check_not_recording(before, "delete", ids)
        delete(Transaction(self._source), ids)
        undo = partial(bring_back, self._source, before, episode)
        return Edit(f"Deleted episode {episode}", episode, undo)

    def _tag(self, change: dict[str, Any]) -> Edit:
        name = str(change.get("name", "")).strip()
        self._store.tag(name)
        return Edit(f"Tagged this version as {name}", None, partial(self._store.untag, name))


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false"):  # Also Python's True, and a spreadsheet's TRUE.
        return text.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
