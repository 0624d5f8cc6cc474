"""Editing

The stores hold Ant episodes. The first five edits write no data file, which the run checks.
`add_columns` reads episode by episode, so it reads a chunk that two episodes share twice. The
store that is opened has 100,000 episodes, each edited once.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import trajstore
from benchmarks import data
from benchmarks.measure import (
    as_much,
    in_turns,
    milliseconds,
    size_on_disk,
    sustained,
    table,
    timed,
)
from trajstore import Store
from trajstore._read.sizes import sizes
from trajstore._storage.local import LocalStorage
from trajstore.torch import SliceDataset, SliceLoader

EDITS = 100_000
GROWTH = 16

Row = list[str]


def run(folder: Path) -> None:
    ant = data.ant()
    rows = [
        *small_edits(folder, ant),
        *added_columns(folder, ant),
        *batches(folder, ant),
        *openings(folder),
    ]
    table("Editing", ["work", "trajstore", "compared with", "", "ratio"], rows)


def written(path: Path, episodes: Any) -> Store:
    store = trajstore.open(path, "x")
    store.extend(episodes)
    return store


def in_time(work: str, seconds: float, other: str, other_seconds: float) -> Row:
    times = [f"{milliseconds(one)} ms" for one in (seconds, other_seconds)]
    return [work, times[0], other, times[1], as_much(seconds / other_seconds)]


def in_bytes(work: str, size: int, other: str, other_size: int) -> Row:
    return [
        work,
        f"{size / 1e6:.2f} MB",
        other,
        f"{other_size / 1e6:.2f} MB",
        as_much(size / other_size),
    ]


def small_edits(folder: Path, ant: list[data.Columns]) -> Iterator[Row]:
    """Each round changes something else, since an edit that changes nothing commits nothing."""
    edits: dict[str, Callable[[Store, int], None]] = {
        "set_attrs": lambda store, turn: store.set_attrs({turn: {"success": True}}),
        "trim": lambda store, turn: store.trim({turn: (2, 8)}),
        "rename_columns": lambda store, turn: store.rename_columns({f"spare{turn}": f"old{turn}"}),
        "drop_columns": lambda store, turn: store.drop_columns(f"old{turn}"),
        "tag": lambda store, turn: store.tag(f"v{turn}"),
    }
    rounds = 15
    some = [x | {f"spare{n}": x["terminated"] for n in range(rounds)} for x in ant[: len(ant) // 8]]
    stores = {
        "large": written(folder / "large", some * GROWTH),
        "small": written(folder / "small", some),
    }
    files = sorted(folder.glob("*/segments/*"))

    def next_edit(edit: Callable[[Store, int], None], store: Store) -> Callable[[], float]:
        turns = count()
        return lambda: timed(partial(edit, store, next(turns)))

    for name, edit in edits.items():
        contenders = {size: next_edit(edit, store) for size, store in stores.items()}
        large, small = in_turns(contenders, rounds).values()
        work = f"`{name}` among {len(stores['large']):,} episodes"
        yield in_time(work, large, f"Among {len(some):,}", small)
    if sorted(folder.glob("*/segments/*")) != files:
        raise AssertionError("an edit wrote or deleted a data file")


def added_columns(folder: Path, ant: list[data.Columns]) -> Iterator[Row]:
    store = written(folder / "growing", ant)
    weights = np.random.default_rng(0).standard_normal((8, 32), np.float32)
    original = {f"segments/{file.name}" for file in (folder / "growing/segments").iterdir()}
    before = size_on_disk(folder / "growing")
    with (
        mock.patch.object(LocalStorage, "folder", None),  # Or the compiled gather would read alone.
        mock.patch.object(
            LocalStorage, "read_ranges", autospec=True, side_effect=LocalStorage.read_ranges
        ) as reads,
    ):
        store.add_columns(lambda episode: {"embedding": episode["action"] @ weights})
    ranges = [one for call in reads.call_args_list for one in call.args[1]]
    read = sum(size for file, _, size in ranges if file in original)
    asked = sizes(store._selection)["action"].stored_bytes
    yield in_bytes("Read by `add_columns`", read, "The column that `fn` asks for", asked)

    embedded = size_on_disk(folder / "growing")
    store.add_columns(lambda episode: {"return": episode["reward"][::-1].cumsum()[::-1]})
    growth = {32: embedded - before, 1: size_on_disk(folder / "growing") - embedded}
    for floats, size in growth.items():
        raw = 4 * floats * store.num_steps
        yield in_bytes(f"Growth by a column of {floats} float32", size, "Its raw size", raw)


def batches(folder: Path, ant: list[data.Columns]) -> Iterator[Row]:
    def column(number: int, episode: Any) -> dict[str, Any]:
        return {f"added{number}": episode["action"] * np.float32(number + 2)}

    edited = written(folder / "edited", ant)
    for number in range(10):
        edited.add_columns(partial(column, number))
    written(folder / "whole", (episode.read() for episode in edited))

    def loader(name: str, length: int, cache_bytes: int) -> Callable[[], SliceLoader]:
        store = trajstore.open(folder / name, cache_bytes=cache_bytes)
        return partial(SliceLoader, SliceDataset(store, length), 256)

    for length, cache_bytes, how in [
        (32, 0, "from the files"),
        (4, 0, "from the files"),
        (32, 1 << 30, "kept decoded"),
    ]:
        loaders = {name: loader(name, length, cache_bytes) for name in ("edited", "whole")}
        added, whole = in_turns({name: sustained(x, 0.25) for name, x in loaders.items()}).values()
        work = f"Ant 256x{length} after ten added columns, {how}"
        yield in_time(work, added, "Written with them", whole)


def openings(folder: Path) -> Iterator[Row]:
    def labels(number: int) -> dict[str, Any]:
        return {"success": number % 3 == 0, "score": number / 7}

    def opening(work: str, store: Store) -> Row:
        paths = {"edited": store.path, "unedited": unedited.path}
        contenders = {name: partial(timed, partial(trajstore.open, x)) for name, x in paths.items()}
        after, before = in_turns(contenders, 25).values()
        return in_time(work, after, "Before them", before)

    steps = {"reward": np.zeros(4, np.float32)}
    episodes = (trajstore.Episode(steps, attrs=labels(number)) for number in range(EDITS))
    unedited = written(folder / "unedited", episodes)
    for calls in (1, 1000):
        store = trajstore.open(unedited.copy(folder / f"labelled-{calls}").path, "a")
        for ids in np.array_split(np.arange(EDITS), calls):
            store.set_attrs({number: labels(number + 1) for number in ids.tolist()})
        yield opening(f"Opening after {EDITS:,} attribute edits, {EDITS // calls:,} a call", store)
    turns = count()

    def edit_until_checkpoint() -> int:
        edits = 0
        while not edits or store._selection.state.replay_cost:
            store.set_attrs({0: labels(next(turns))})
            edits += 1
        return edits

    edit_until_checkpoint()
    for _ in range(edit_until_checkpoint() - 1):
        store.set_attrs({0: labels(next(turns))})
    yield opening("The same, with single edits up to just before a checkpoint", store)
