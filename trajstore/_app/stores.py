"""Opens the store that a command names, and summarises it."""

from argparse import Namespace
from typing import Any, Literal

import trajstore
from trajstore import Store
from trajstore._app.report import Report
from trajstore._display import format_bytes, truncate
from trajstore.errors import ArgumentError


def opened(args: Namespace, mode: Literal["r", "a"] = "r") -> Store:
    """Open the existing store that the arguments name, at the version of --at if there is one."""
    options = {"trusted": args.trusted, "storage_options": args.storage_options}
    store = trajstore.open(args.store, **options)  # Fails where "a" would create a store.
    if mode == "a":
        return trajstore.open(args.store, mode, **options)
    if args.at is None:
        return store
    return trajstore.open(args.store, at=version_named(store, args.at), **options)


def version_named(store: Store, text: str) -> str | int:
    """The tag or commit number that `text` means. In a shell, the tag "3" looks like a number."""
    if not text.isdecimal():
        return text
    number, tagged = int(text), store.tags.get(text)
    if tagged is None:
        return number
    if number != tagged and number <= commit_number(store):
        raise ArgumentError(
            f"{text} is both a tag and a commit's number: write {tagged} for the tag, which names "
            f"that commit, or 0{text} for commit {number}"
        )
    return text


def commit_number(store: Store) -> int:
    return store._selection.state.number


def summary(store: Store) -> dict[str, Any]:
    stored = sum(file.size for file in store._selection.state.files.values())
    return {
        "path": store.path,
        "episodes": len(store),
        "steps": store.num_steps,
        "stored_bytes": stored,
    }


def summary_line(store: Store) -> str:
    path, episodes, steps, stored = summary(store).values()
    counts = f"{episodes:,} episodes, {steps:,} steps"
    return f"{truncate(path, 1000)}: {counts}, {format_bytes(stored)} stored"


def summed_up(store: Store, remark: str = "", **details: Any) -> Report:
    """A report of the store's summary. `remark` is added to the text, and `details` to JSON."""
    return Report(summary(store) | details, lambda: summary_line(store) + remark)
