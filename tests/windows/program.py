"""What a user does on Windows. Its arguments are a folder with `made.traj`, and that one's URL."""

from tests.windows import imitation  # noqa: F401  # isort: skip

import importlib
import pkgutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import trajstore
from tests.episodes import assert_same, episode, filled, inventory, segment_files, stream
from trajstore.torch import SliceDataset, SliceLoader


def import_every_module():
    for module in pkgutil.walk_packages(trajstore.__path__, "trajstore."):
        # The others need libraries that would have to be loaded before the imitation.
        if module.name.startswith("trajstore._") and not module.name.endswith(
            ("__main__", "._native", ".hub")
        ):
            importlib.import_module(module.name)


def check_reading(folder, url):
    store, expected = trajstore.open(folder / "made.traj"), [(0, 0, 9, True), (1, 0, 7, True)]
    assert (inventory(store), store.verify()) == (expected, [])
    assert len(store.to_pandas()) == 16
    batch = SliceLoader(SliceDataset(store, 3), 4).sample()
    for _ in range(2):  # The second pass reads from the disk cache.
        remote = trajstore.open(url, disk_cache=folder / "cache")
        assert_same(SliceLoader(SliceDataset(remote, 3), 4).sample(), batch)


def check_writing(path):
    def append_some(tags):
        own = trajstore.open(path, "a")
        return [own.append(episode(tag, 3)) for tag in tags]

    store = filled(path, [3], capacity=1000)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append_some, [range(1, 5), range(5, 9), range(9, 13)]))
    with store.writer() as writer:
        stream(writer, 13, 0, 2)
        writer.flush()
        with pytest.raises(RuntimeError, match="being recorded"):  # Calls process_exists.
            store.drop_columns("note")
        stream(writer, 13, 2, 3, done=True)
    store.compact()
    reader = segment_files(path)[0].open("rb")
    threading.Timer(0.1, reader.close).start()
    store.vacuum()
    assert len(segment_files(path)) == 1
    assert sorted(inventory(trajstore.open(path))) == [(tag, 0, 3, True) for tag in range(14)]
    mapped = store.map(lambda x: x, f"{path}.mapped")
    assert inventory(mapped) == inventory(store)
    with pytest.raises(ValueError, match="Windows"):
        store.map(lambda x: x, f"{path}.forked", workers=2)
    trajstore.remove(mapped.path)


if __name__ == "__main__":
    check_reading(Path(sys.argv[1]), sys.argv[2])
    check_writing(Path(sys.argv[1], "written.traj"))
    import_every_module()
