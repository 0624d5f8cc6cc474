"""Stores to edit, functions that add columns, and a way to compare all that a store holds."""

import numpy as np

import trajstore
from tests.episodes import code, columns, filled, stream
from trajstore._columns.schema import flatten
from trajstore._storage.local import LocalStorage

ADDED = 10**9


def steps_of(stored):
    return np.arange(stored.start, stored.start + stored.length)


def added(name="value", times=1):
    """A function that gives the codes plus `times * ADDED`, with a final value."""

    def compute(stored):
        steps = np.arange(stored.start, stored.start + stored.length + 1)
        rows = code(stored.attrs["tag"], steps) + times * ADDED
        return trajstore.Episode({name: rows[:-1]}, {name: rows[-1]})

    return compute


def assert_added(view, name="value", times=1):
    assert len(view)
    for stored in view:
        expected = code(stored.attrs["tag"], steps_of(stored)) + times * ADDED
        assert stored[name].tolist() == expected.tolist()
        assert stored.final[name] == expected[-1] + 1


def assert_totals(view):
    rewards = [columns(stored.attrs["tag"], steps_of(stored))["reward"] for stored in view]
    assert view.episodes().total_reward.tolist() == [rows.sum() for rows in rewards]


def pieced(path, **options):
    """Two episodes of one piece, then one of three pieces, then one that is incomplete."""
    store = filled(path, [6, 9], **options)
    with store.writer() as writer:
        for start in (0, 4, 8):
            stream(writer, 2, start, start + 4, done=start == 8)
            writer.flush()
        stream(writer, 3, 0, 5)
    return store


def everything(view):
    """All that a reader can see, as values that are equal only if their bits are."""
    table = view.episodes()
    signals = [name for name, column in view.schema.items() if column.clock]
    episodes = {
        stored.id: {
            "extent": (stored.start, stored.length, stored.complete),
            "attrs": stored.attrs,
            "steps": _bits(stored.read()),
            "final": _bits(stored.final),
            "present": _bits({name: stored.present(name) for name in view.schema}),
            "samples": _bits({x: vars(stored.signal(x)) for x in signals}),
        }
        for stored in view
    }
    totals = table["total_reward"].tolist() if "total_reward" in table else None
    return list(view.schema.items()), view.metadata, episodes, totals


def _bits(tree):
    leaves = flatten(tree).items()
    return {name: x.tobytes() if hasattr(x, "tobytes") else x for name, x in leaves}


def data_files(path):
    return {file.name: file.read_bytes() for file in (path / "segments").iterdir()}


def data_bytes(path):
    return sum(map(len, data_files(path).values()))


def before_commit(monkeypatch, path, meanwhile, times=1):
    """Run `meanwhile` just before an entry is created in the log of the store at `path`."""
    create, left, is_busy = LocalStorage.create, times, False

    def overtaken(self, name, data):
        nonlocal left, is_busy
        if self.url == str(path) and left and not is_busy:
            left, is_busy = left - 1, True
            meanwhile()
            is_busy = False
        create(self, name, data)

    monkeypatch.setattr(LocalStorage, "create", overtaken)
