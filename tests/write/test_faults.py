"""Fail the Nth storage call for every N, and cut the power at every sync."""

import itertools
import os
import shutil
import stat
import threading
from contextlib import contextmanager, suppress

import pytest

import trajstore
from tests.episodes import episode, filled, inventory, segment_files, stream
from tests.write.editing.stores import added, everything
from trajstore._format import state
from trajstore._storage.local import LocalStorage

WRITES = ["put", "create", "replace", "sync", "delete"]
CALLS = ["read", "read_start", "read_ranges", "files", "modified", *WRITES]
BEFORE = [(1, 0, 3, True), (2, 0, 3, True), (3, 0, 3, True)]


def flush(store):
    writer = store.writer(flush_seconds=None)
    try:
        stream(writer, 4, 0, 2)
        with suppress(trajstore.Error):
            writer.flush()
    finally:
        writer.flush()  # Trying again must not add the steps twice.


# Each operation, and what the store holds after it.
OPERATIONS = {
    "append": (lambda store: store.append(episode(4, 2)), [*BEFORE, (4, 0, 2, True)]),
    "flush": (flush, [*BEFORE, (4, 0, 2, False)]),
    "evict": (lambda store: store.append(episode(4, 95)), [BEFORE[2], (4, 0, 95, True)]),
    "delete": (lambda store: store.delete([2]), [BEFORE[0], BEFORE[2]]),
    "compact": (trajstore.Store.compact, BEFORE),
    "vacuum": (trajstore.Store.vacuum, BEFORE),
}


@pytest.fixture
def template(path, monkeypatch):
    """A store with a retired file and an orphan, whose next commit checkpoints and prunes."""
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    filled(path, [3, 3, 3, 3], capacity=100).delete([0])
    (path / "segments" / f"{'0' * 32}.zarr.zip").write_bytes(b"half a segment")
    return path


def assert_recovers(path, allowed):
    store = trajstore.open(path, "a")
    assert inventory(store) in allowed
    assert store.verify() == []
    store.append(episode(9, 1))
    assert inventory(trajstore.open(path))[-1] == (9, 0, 1, True)


@contextmanager
def failing(nth, lasts, takes_effect, names=CALLS):
    """Yields the calls made."""
    calls = []

    def faulty(method):
        def call(*arguments):
            calls.append(method)
            if len(calls) == nth or (lasts and len(calls) > nth):
                if takes_effect and len(calls) == nth:
                    with suppress(OSError):
                        method(*arguments)
                raise OSError("injected fault")
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(LocalStorage, name, faulty(getattr(LocalStorage, name)))
        yield calls


@pytest.mark.parametrize("takes_effect", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("lasts", [False, True], ids=["once", "from then on"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_any_call_may_fail(template, tmp_path, no_sync, operation, lasts, takes_effect):
    act, after = OPERATIONS[operation]
    for nth in itertools.count(1):
        path = shutil.copytree(template, tmp_path / str(nth))
        store, allowed = trajstore.open(path, "a"), [after]
        with failing(nth, lasts, takes_effect) as calls:
            try:
                act(store)
            except trajstore.Error as error:
                allowed = [BEFORE, after] if "may or may not" in str(error) else [BEFORE]
                allowed = [BEFORE, after] if operation == "flush" else allowed
            join_writers()
        assert_recovers(path, allowed)
        if len(calls) < nth:
            break
    assert nth > 8


SAMPLES = trajstore.Signal([1, 2, 9], [4, 5, 6])


def force(stored):
    return {"force": trajstore.Signal([0, 1], [stored.id, 7])}


EDITS = {
    "set_attrs": lambda store: store.set_attrs({1: {"a": 1}, 2: {"a": 2}}),
    "set_metadata": lambda store: store.set_metadata({"fps": 30}),
    "trim": lambda store: store.trim({1: (1, 2), 2: (0, 2)}),
    "set_values": lambda store: store.set_values({1: {"extra": 5}, 2: {"reward": [1, 2, 4]}}),
    "add_columns": lambda store: store.add_columns(added("extra", 2), replace=True),
    "drop_columns": lambda store: store.drop_columns("extra"),
    "rename_columns": lambda store: store.rename_columns({"extra": "more"}),
    "add_signal": lambda store: store.add_columns(force, replace=True, signals={"force": None}),
    "set_absent": lambda store: store.set_values({1: {"wrist": None}, 2: {"force": SAMPLES}}),
    "tag": lambda store: store.tag("new"),
    "untag": lambda store: store.untag("old"),
    "restore": lambda store: store.restore("old"),
    "compact": trajstore.Store.compact,
}


@pytest.fixture
def edited(path, monkeypatch, no_sync):
    """A store with added columns, and a file that only a tag needs. It prunes its log."""
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    store = filled(path, [3, 3, 3], capacity=100)
    store.drop_columns("obs/image", "note", "action")
    store.tag("old")
    store.delete(0)
    store.add_columns(added("extra"))
    sensors = {"time": [0, 2, 4], "wrist": [1, None, 3], "force": trajstore.Signal([1, 3], [8, 9])}
    store.add_columns(lambda _: sensors, optional="wrist", signals={"force": None})
    return path


def versions(path):
    store = trajstore.open(path)
    return everything(store), {x: everything(trajstore.open(path, at=x)) for x in store.tags}


def assert_can_finish(path, edit, before, after):
    """The edit was made whole or not at all. Making it again leaves nothing behind."""
    store, found = trajstore.open(path, "a"), versions(path)
    assert found in (before, after)
    if found != after:
        EDITS[edit](store)
    store.vacuum()
    assert store.verify() == []
    assert found == after or versions(path) == after
    assert len(list(path.glob("tags/*"))) == len(after[1])
    return found


def outcomes(template, edit, tmp_path):
    path = shutil.copytree(template, tmp_path / "undisturbed")
    EDITS[edit](trajstore.open(path, "a"))
    return versions(template), versions(path)


@pytest.mark.parametrize("is_killed", [False, True], ids=["it fails", "it is the last"])
@pytest.mark.parametrize("edit", EDITS)
def test_any_call_of_an_edit_may_fail(edited, tmp_path, edit, is_killed):
    """Once every write fails, the files are as a kill would leave them."""
    before, after = outcomes(edited, edit, tmp_path)
    for nth in itertools.count(1):
        path = shutil.copytree(edited, tmp_path / str(nth))
        store, allowed = trajstore.open(path, "a"), [after]
        with failing(nth, is_killed, is_killed, WRITES if is_killed else CALLS) as calls:
            try:
                EDITS[edit](store)
            except trajstore.Error as error:
                allowed = [before, after] if "may or may not" in str(error) else [before]
        assert assert_can_finish(path, edit, before, after) in allowed
        if len(calls) < nth:
            break
    assert nth > 3


@pytest.mark.parametrize("is_killed", [False, True], ids=["it fails", "it is the last"])
def test_a_column_is_gained_with_its_episode_or_not_at_all(path, tmp_path, no_sync, is_killed):
    trajstore.open(path, "a", optional="wrist", signals={"force": None}).append({"time": [0]})
    gaining = {"time": [0, 2], "wrist": [None, 1], "force": SAMPLES}
    undisturbed = trajstore.open(shutil.copytree(path, tmp_path / "undisturbed"), "a")
    undisturbed.append(gaining)
    before, after = everything(trajstore.open(path)), everything(undisturbed)
    for nth in itertools.count(1):
        copy = shutil.copytree(path, tmp_path / str(nth))
        store = trajstore.open(copy, "a")
        faults = failing(nth, is_killed, is_killed, WRITES if is_killed else CALLS)
        with faults as calls, suppress(trajstore.Error):
            store.append(gaining)
        store = trajstore.open(copy, "a")
        if everything(store) == before:
            store.append(gaining)
        assert (everything(store), store.verify()) == (after, [])
        if len(calls) < nth:
            break
    assert nth > 2


def test_a_copy_of_tags_that_is_killed_at_any_call_can_be_made_again(edited, tmp_path):
    expected = versions(edited)
    for nth in itertools.count(1):
        store, dest = trajstore.open(edited), tmp_path / str(nth)
        with failing(nth, True, True, WRITES) as calls, suppress(trajstore.Error):
            store.copy(dest)
        with suppress(FileExistsError):  # It was finished.
            store.copy(dest)
        assert versions(dest) == expected
        if len(calls) < nth:
            break


def join_writers():
    for thread in threading.enumerate():
        if thread.name == "trajstore-writer":
            thread.join()


class PowerCuts:
    """Stands in for fsync, and keeps what the disk would hold if the power went at each one.

    A file has only the bytes that were synced. A folder has the names that were synced or, since
    a file system may write them early, the names that it has now.
    """

    def __init__(self, root):
        self.root, self.bytes, self.names, self.images, self.pins = root, {}, {}, [], []
        for path in root.rglob("*"):
            self.keep(path)

    def keep(self, path):
        if "scratch" in path.relative_to(self.root).parts or path == self.root:
            return  # The store needs nothing of that.
        if path.is_dir():
            self.names[path.name] = self.inodes(path)
        else:
            self.bytes[path.stat().st_ino] = path.read_bytes()

    def inodes(self, folder):
        files = list(folder.iterdir())
        self.pins += [os.open(file, os.O_RDONLY) for file in files]  # So no inode is used twice.
        return {file.name: file.stat().st_ino for file in files}

    def cut(self):
        now = {name: self.inodes(self.root / name) for name in self.names}
        return [
            {
                f"{folder}/{name}": self.bytes.get(inode, b"")
                for folder in now
                for name, inode in names[folder].items()
            }
            for log, others in itertools.product([self.names, now], repeat=2)
            for names in [others | {"log": log["log"]}]
        ]

    def fsync(self, descriptor):
        self.images += self.cut()
        synced, paths = os.fstat(descriptor), [self.root, *self.root.rglob("*")]
        [path, *_] = [x for x in paths if x.stat().st_ino == synced.st_ino]
        assert path.is_dir() == stat.S_ISDIR(synced.st_mode)
        self.keep(path)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_power_may_be_lost_at_any_moment(template, tmp_path, monkeypatch, operation):
    act, after = OPERATIONS[operation]
    disk = PowerCuts(template)
    monkeypatch.setattr(os, "fsync", disk.fsync)
    act(trajstore.open(template, "a"))
    join_writers()
    cases = [(image, [BEFORE, after]) for image in disk.images]
    cases += [(image, [after]) for image in disk.cut()]
    for descriptor in disk.pins:
        os.close(descriptor)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    assert len(cases) >= 12
    for number, (image, allowed) in enumerate(cases):
        assert_recovers(written(image, tmp_path / str(number)), allowed)


@pytest.mark.parametrize("edit", EDITS)
def test_power_may_be_lost_at_any_moment_of_an_edit(edited, tmp_path, edit):
    before, after = outcomes(edited, edit, tmp_path)
    disk = PowerCuts(edited)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", disk.fsync)
        EDITS[edit](trajstore.open(edited, "a"))
    last = disk.cut()
    for descriptor in disk.pins:
        os.close(descriptor)
    distinct = {frozenset(image.items()): image for image in [*disk.images, *last]}
    for number, image in enumerate(distinct.values()):
        found = assert_can_finish(written(image, tmp_path / str(number)), edit, before, after)
        assert found == after or image not in last


def written(image, path):
    for name, data in image.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def stall(monkeypatch, call, meanwhile, *, after):
    """Run `meanwhile` once, just before or after the next storage `call`."""
    method = getattr(LocalStorage, call)

    def stalled(*arguments):
        monkeypatch.setattr(LocalStorage, call, method)
        steps = [lambda: method(*arguments), meanwhile]
        for step in steps if after else reversed(steps):
            step()

    monkeypatch.setattr(LocalStorage, call, stalled)


@pytest.mark.parametrize(("call", "after"), [("put", True), ("create", False)])
def test_a_writer_stalled_across_a_vacuum_writes_its_segment_again(path, monkeypatch, call, after):
    store, other, seen = filled(path, [2]), trajstore.open(path, "a"), []
    stall(
        monkeypatch, call, lambda: [other.vacuum(), seen.extend(segment_files(path))], after=after
    )
    store.append(episode(1, 2))
    assert len(seen) == 1
    assert inventory(trajstore.open(path)) == [(0, 0, 2, True), (1, 0, 2, True)]


@pytest.mark.parametrize("after", [False, True], ids=["before its create", "after its create"])
def test_a_writer_stalled_across_log_pruning_commits_exactly_once(path, monkeypatch, after):
    monkeypatch.setattr(state, "CHECKPOINT_EVERY", 2)
    store, other, reader = (
        filled(path, [2], capacity=999),
        trajstore.open(path, "a"),
        trajstore.open(path),
    )

    def rush():
        for tag in range(2, 12):
            other.append(episode(tag, 1))
        assert not (path / "log" / f"{3:020}.arrow").exists()

    stall(monkeypatch, "create", rush, after=after)
    episode_id = store.append(episode(1, 2))
    assert (episode_id, store[episode_id].attrs) == (1 if after else 11, {"tag": 1})
    for handle in (store, reader.refresh(), trajstore.open(path)):
        assert sorted(found[0] for found in inventory(handle)) == list(range(12))
