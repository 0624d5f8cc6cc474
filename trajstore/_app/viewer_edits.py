"""The edits that the viewer offers, and how to undo each."""

import json
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trajstore._arrays import integer, run_starts
from trajstore._columns.kinds import kind_of
from trajstore._format.attributes import parse_attrs
from trajstore._format.header import MAX_NUMBER
from trajstore._format.state import State
from trajstore._write import edits
from trajstore._write.task_numbers import TASK
from trajstore._write.transaction import Transaction
from trajstore.episode import Episode
from trajstore.errors import ArgumentError, ConflictError, CorruptionError, Error, with_prefix
from trajstore.store import Store

_MAX_UNDOS = 200
_NEARBY_EPISODES = 1000  # On each side.
_TYPE_NAMES = {bool: "true or false", int: "a number", float: "a number", list: "a JSON list"}

_Attribute = dict[int, dict[str, Any]]
"""By episode id, `{key: value}`, or an empty dict if the episode lacks the attribute."""


class Edit(NamedTuple):
    description: str
    episodes: list[int]
    undo: Callable[[], None]


class Editor:
    """Applies edits and keeps a stack of undos for each browser tab.

    An undo changes only what its edit did, so other tabs and programs may write in between.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._source = store._source
        self._source.options = replace(self._source.options, keeps_retired=True)
        self._by_tab: dict[str, deque[Edit]] = defaultdict(lambda: deque(maxlen=_MAX_UNDOS))

    def texts_to_edit(self, episode: Episode) -> list[tuple[str, str]]:
        """Each attribute as a user would type it."""
        return [(key, x if isinstance(x, str) else _json(x)) for key, x in episode.attrs.items()]

    def tasks_to_edit(self, episode: Episode) -> list[tuple[int, str]]:
        """The first step and the text of each run of one task. An absent task is empty text."""
        if self._has_task_column():
            with suppress(CorruptionError):  # The player names the damage.
                tasks = episode[TASK]
                return [(episode.start + at, tasks[at]) for at in run_starts(tasks).tolist()]
        return []

    def apply(self, change: dict[str, Any]) -> dict[str, Any]:
        """Make the edit that `change["action"]` names.

        Returns a message, the id if one episode has changed, and what the tab would undo next.
        """
        actions = {
            "set": self._set,
            "remove": self._remove,
            "trim": self._trim,
            "delete": self._delete,
            "tag": self._tag,
        }
        action, done = str(change.get("action")), self._by_tab[str(change.get("tab"))]
        self._store.refresh()
        if action in actions:
            done.append(actions[action](change))
            message, episodes = done[-1].description, done[-1].episodes
        elif action not in ("undo", "skip"):
            raise ArgumentError(f"there is no edit {action!r}")
        elif not done:
            raise ArgumentError("this tab has nothing to undo")
        elif action == "skip":
            message, episodes = f"Left as it is: {done.pop().description}", []
        else:
            try:
                done[-1].undo()
            except Error as error:
                raise with_prefix("Z tries again, and Shift+Z skips this undo", error) from None
            undone = done.pop()
            message, episodes = f"Undone: {undone.description}", undone.episodes
        return {
            "message": message,
            "episode": episodes[0] if len(episodes) == 1 else None,
            "undo": done[-1].description if done else None,
        }

    def _episodes(self, change: dict[str, Any]) -> list[int]:
        """The ids that a change names: a list of `episodes`, or one `episode`."""
        given = change.get("episodes", [change.get("episode")])
        if not isinstance(given, list) or not given:
            raise ArgumentError("an edit needs a list of at least one episode")
        episodes = sorted({integer("episode", episode, 0, MAX_NUMBER) for episode in given})
        edits.check_present(self._source.log.state, np.array(episodes))
        return episodes

    def _has_task_column(self) -> bool:
        column = self._store.schema.get(TASK)
        return column is not None and kind_of(column).is_text

    def _set(self, change: dict[str, Any]) -> Edit:
        episodes, key = self._episodes(change), _key(change)
        text = str(change.get("value", "")).strip()
        if not text:
            raise ArgumentError(f"{key} needs a value. To remove an attribute, click Remove")
        if key == TASK and self._has_task_column():
            return self._set_task(episodes, text, change.get("old"))
        old = self._attribute(episodes, key)
        usual = None if all(old.values()) else self._value_nearby(episodes[0], key)
        new = {x: {key: _parse_like(old[x].get(key, usual), key, text)} for x in episodes}
        self._change_attribute(key, old, new)
        description = f"Set {key} to {_json(new[episodes[0]][key])} in {_named(episodes)}"
        return Edit(description, episodes, partial(self._change_attribute, key, new, old))

    def _value_nearby(self, episode: int, key: str) -> Any:
        """The attribute's value in the nearest episode that has it, or None. It gives the type."""
        state = self._source.log.state
        ids = state.index.episodes.id
        at = int(ids.searchsorted(episode))
        ids = ids[max(at - _NEARBY_EPISODES, 0) : at + _NEARBY_EPISODES]
        texts = dict(zip(ids.tolist(), state.attrs.texts(ids), strict=True))
        nearest_first = sorted(texts, key=lambda other: abs(other - episode))
        values = (parse_attrs(x, texts[x] or "{}").get(key) for x in nearest_first)
        return next((value for value in values if value is not None), None)

    def _set_task(self, episodes: list[int], text: str, old: str | None) -> Edit:
        """Replace the task `old` where the episodes have it. None means each one's only task."""
        before = self._source.log.state
        values = {x: new for x in episodes if (new := _with_task(self._store[x], text, old))}
        if not values:
            raise ConflictError(f"no step of {_named(episodes)} has the task {_json(old)}")
        self._store.set_values(values)
        undo = partial(edits.undo_set_values, self._source, before, self._store._selection.state)
        changed, replaced = list(values), f", where it was {_json(old)}" if old else ""
        return Edit(f"Set task to {_json(text)} in {_named(changed)}{replaced}", changed, undo)

    def _remove(self, change: dict[str, Any]) -> Edit:
        episodes, key = self._episodes(change), _key(change)
        old = self._attribute(episodes, key)
        if not any(old.values()):
            raise ArgumentError(f"there is no attribute {key} in {_named(episodes)}")
        new: _Attribute = {episode: {} for episode in episodes}
        self._change_attribute(key, old, new)
        undo = partial(self._change_attribute, key, new, old)
        return Edit(f"Removed {key} from {_named(episodes)}", episodes, undo)

    def _attribute(self, episodes: list[int], key: str) -> _Attribute:
        state = self._source.log.state
        edits.check_present(state, np.array(episodes))
        attrs = ((x, parse_attrs(x, state.attrs.text(x))) for x in episodes)
        return {episode: {key: own[key]} if key in own else {} for episode, own in attrs}

    def _change_attribute(self, key: str, old: _Attribute, new: _Attribute) -> None:
        for episode, now in self._attribute(list(old), key).items():
            if _json(now) != _json(old[episode]):
                raise ConflictError(
                    f"another tab or program has since changed {key} of episode {episode}"
                )
        self._store.set_attrs(new, drop=() if all(new.values()) else key)

    def _trim(self, change: dict[str, Any]) -> Edit:
        episode = integer("episode", change.get("episode"))
        before, whole = self._source.log.state, self._steps(episode)
        self._store.trim({episode: (change.get("start"), change.get("stop"))})
        kept = self._steps(episode)
        if kept == whole:
            raise ArgumentError("there is nothing to cut off: move the cursor first")
        description = f"Trimmed episode {episode} to steps {kept[0]} to {kept[-1]}"
        return Edit(description, [episode], partial(self._untrim, before, episode, kept))

    def _untrim(self, before: State, episode: int, kept: range) -> None:
        if self._steps(episode) != kept:
            raise ConflictError(f"another tab or program has since trimmed episode {episode}")
        edits.undo_trim_or_delete(self._source, before, np.array([episode]))

    def _steps(self, episode: int) -> range:
        stored = self._store[episode]
        return range(stored.start, stored.start + stored.length)

    def _delete(self, change: dict[str, Any]) -> Edit:
        """Delete episodes. `Store.delete` is avoided: it may rewrite files that an undo needs."""
        episodes = self._episodes(change)
        ids, before = np.array(episodes), self._source.log.state
        # A writer that is recording one would drop the later steps, which no undo restores.
        edits.check_not_recording(before, "delete", ids)
        edits.delete(Transaction(self._source), ids)
        undo = partial(edits.undo_trim_or_delete, self._source, before, ids)
        return Edit(f"Deleted {_named(episodes)}", episodes, undo)

    def _tag(self, change: dict[str, Any]) -> Edit:
        name = str(change.get("name", "")).strip()
        self._store.tag(name)
        return Edit(f"Tagged this version as {name}", [], partial(self._store.untag, name))


def _with_task(episode: Episode, text: str, old: str | None) -> Any:
    """What `set_values` takes to put `text` in place of `old`. None if no step has that task."""
    tasks = set(episode[TASK])  # An absent task reads as empty text.
    if old is None:
        if len(tasks - {""}) > 1:
            raise ArgumentError(
                f"episode {episode.id} has several tasks. Press E at a step that has the one to "
                'replace, or name that one in "Set task…"'
            )
        return {TASK: text}
    if old not in tasks:
        return None

    def replaced(task: str | None) -> str | None:
        return text if (task or "") == old else task

    final = {TASK: replaced(episode.final[TASK])} if TASK in episode.final else {}
    steps = np.where(episode.present(TASK), episode[TASK], np.array(None))
    return Episode({TASK: list(map(replaced, steps))}, final)


def _key(change: dict[str, Any]) -> str:
    if key := str(change.get("key", "")).strip():
        return TASK if key.lower() == TASK else key
    raise ArgumentError("an attribute needs a name")


def _named(episodes: list[int]) -> str:
    return f"episode {episodes[0]}" if len(episodes) == 1 else f"{len(episodes):,} episodes"


def _parse_like(old: Any, key: str, text: str) -> Any:
    """`text` as a value of the type of `old`. Without an old value, it is JSON or else text."""
    if isinstance(old, str):
        return text
    value = _parse_value(text)
    if old is None or type(value) is type(old):
        return value
    if {type(old), type(value)} == {int, float}:
        return float(value) if abs(value) < 2**53 else value
    is_list_of_texts = isinstance(old, list) and all(isinstance(item, str) for item in old)
    if is_list_of_texts and not text.startswith("["):
        return [value if isinstance(value, str) else text]
    raise ArgumentError(
        f"{key} is {_TYPE_NAMES.get(type(old), 'a JSON object')}, and {text!r} is not. "
        "To change its type, remove it first, from every episode"
    )


def _parse_value(text: str) -> Any:
    if text.lower() in ("true", "false"):  # Also Python's True, and a spreadsheet's TRUE.
        return text.lower() == "true"
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)
