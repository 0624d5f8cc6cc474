"""Makes a new store from a numbered series of items, as imports, `map` and `merge` do.

Each commit records how many items are done, so a job that stopped goes on from there. Tasks, in
this process or others, write segments; only the driver commits them, in order. A task that is run
twice therefore leaves some files that nobody names, and nothing else.
"""

import hashlib
import json
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, Protocol
from uuid import uuid4

from trajstore._columns.codec_table import codecs_for
from trajstore._columns.codecs import Codec, Config
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._columns.validation import Validator
from trajstore._display import progress_bar
from trajstore._format.entry import Entry
from trajstore._format.header import Header, JobProgress, Settings
from trajstore._format.log import Log
from trajstore._format.metadata import fitted
from trajstore._format.state import State
from trajstore._read.source import Options, Source
from trajstore._storage import Storage, storage_at
from trajstore._storage.location import PathLike
from trajstore._write.commit import commit
from trajstore._write.folder import erase, open_source
from trajstore._write.transaction import Batch, EncodedEpisode, Staged, prepare, store_codecs
from trajstore._write.upkeep import Upkeep, settle, vacuum
from trajstore._write.workers import Workers
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentTypeError,
    SchemaError,
    StoreExistsError,
    WorkerError,
    storage_errors,
)

SAVE_SECONDS = 30
"""The most work that one process keeps in memory before it writes a segment."""

_TASKS_PER_WORKER = 16
_MAX_TASK_ITEMS = 1000


class Item(NamedTuple):
    label: str
    """What errors call it."""
    episodes: Iterable[Episode]
    steps: range = range(0)
    """Those of the episode that it was made from. One that is as long keeps their numbers."""
    is_cut: bool = True
    """Whether those numbers, if they do not begin at 0, mean that its beginning is lost."""
    check: Callable[[Schema, int], None] | None = None
    """Gets the columns and the length of each episode, and may refuse them."""


class Work(Protocol):
    def identity(self, done: int) -> Any:
        """JSON values that are equal only if the first `done` items are the same."""

    @property
    def count(self) -> int: ...

    @property
    def reuses_buffers(self) -> bool:
        """Whether an episode's arrays may change once the next has been asked for."""

    def items(self, numbers: Iterable[int]) -> Iterator[Item]: ...


class Target(NamedTuple):
    """Where and how a job writes."""

    storage: Storage
    encodings: Encodings
    workers: Workers
    inherited: Mapping[str, Config | None] = {}
    """By column: the codecs of the store that is copied. They may change no value of the copy."""
    metadata: Mapping[str, Any] = {}

    @classmethod
    def of(cls, dest: PathLike, options: Any, encodings: Any, workers: Any) -> "Target":
        return cls(storage_at(dest, options), Encodings.parse(encodings), Workers(workers))

    def settings(self, schema: Schema) -> Settings:
        """Compaction takes the codecs from these."""
        return Settings(encodings=self.configs(schema), metadata=fitted(self.metadata, schema))

    def configs(self, schema: Schema) -> dict[str, Config | None]:
        if not schema:
            return {}
        inherited = {name: self.inherited[name] for name in schema if name in self.inherited}
        return inherited | self.encodings.resolve(schema)


class _Saved(NamedTuple):
    """Segments that hold all the episodes of some items."""

    items: range
    staged: Staged


@dataclass(frozen=True)
class _Task:
    work: Work
    target: Target
    options: Options
    schema: Schema
    codecs: dict[str, Codec]

    def __call__(self, numbers: range) -> list[_Saved]:
        results: list[_Saved] = []
        self.run(numbers, results.append, lambda: None)
        return results

    def run(
        self, numbers: range, deliver: Callable[[_Saved], Any], tick: Callable[[], Any]
    ) -> None:
        packer = _Packer(self, numbers.start, deliver)
        try:
            for item in self.work.items(numbers):
                packer.add(item)
                tick()
        except BaseException:
            with suppress(Exception):
                packer.save()
            raise
        packer.save()


class _Packer:
    def __init__(self, task: _Task, first: int, deliver: Callable[[_Saved], Any]) -> None:
        self._task, self._deliver = task, deliver
        self._validator = Validator(task.schema, task.target.encodings, task.options.trusted)
        self._batch, self._staged = Batch(), Staged(task.target.storage, task.options)
        self._deadline = time.monotonic() + SAVE_SECONDS
        # The items that are finished but not saved, and how many of the batch's episodes they own.
        self._items, self._owned = range(first, first), 0

    def add(self, item: Item) -> None:
        for episode in item.episodes:
            checked = self._checked(item, episode)
            if item.check:
                item.check(self._validator.schema, checked.length)
            if checked.length == len(item.steps):
                checked.start = item.steps.start
                checked.begins = checked.start > 0 and not item.is_cut
            if not self._batch.has_room(checked):
                self.save()
            if not self._batch.has_room(checked):  # One item may give more than fits in memory.
                self._stage(len(self._batch))
            self._batch.add(checked)
        self._items, self._owned = range(self._items.start, self._items.stop + 1), len(self._batch)
        if self._staged.segments or self._batch.is_overfull or time.monotonic() > self._deadline:
            self.save()

    def save(self) -> None:
        """Deliver the items that are finished. If that fails, a second call does nothing."""
        items, self._items = self._items, self._items[len(self._items) :]
        if items:
            self._stage(self._owned)
            staged, self._staged = (
                self._staged,
                Staged(self._task.target.storage, self._task.options),
            )
            self._deliver(_Saved(items, staged))
            self._deadline = time.monotonic() + SAVE_SECONDS

    def _stage(self, count: int) -> None:
        if drafts := self._batch.take(count):
            schema, target = self._validator.schema, self._task.target
            codecs = codecs_for(target.configs(schema), self._task.codecs)
            self._staged.write(drafts, schema, codecs, exact=bool(target.inherited))

    def _checked(self, item: Item, episode: Episode) -> EncodedEpisode:
        copy = self._task.work.reuses_buffers
        try:
            return prepare(self._validator, Settings(), episode, copy=copy)
        except (SchemaError, ArgumentTypeError) as error:
            refusal = type(error)(f"{item.label}: {error}")
            if not item.check:
                refusal.add_note(
                    "The first episode fixed the columns; trajstore.remove(dest) undoes that."
                )
            raise refusal from None


def run(work: Work, target: Target, trust: Options | None = None, function: str = "") -> Source:
    """Write the episodes of `work` to a new store, or go on with that.

    `trust` is what the caller has granted to all the sources. `function` is the fingerprint of the
    function that makes the episodes, if there is one.
    """
    store = fill(work, target, trust, function)
    log = store.source.log
    store.commit(lambda _: Entry(), None, target.settings(log.state.schema))
    vacuum(store.source)
    settle(store.source, len(log.state.index.episodes))
    return store.source


def fill(work: Work, target: Target, trust: Options | None, function: str) -> "Unfinished":
    """As `run`, but the store stays unfinished, so that a later call can add more items."""
    storage, encodings, workers = target.storage, target.encodings, target.workers
    trust, count = trust or Options(), workers.count()
    options = Options(trusted=trust.trusted, codecs=trust.codecs | encodings.ids)

    def identity(done: int) -> Any:
        return [work.identity(done), vars(encodings)]

    store = Unfinished(storage, options, identity, function)
    log, done = store.source.log, store.done
    if done > work.count:
        raise StoreExistsError(f"{storage.url} has more episodes already than are now asked for")
    upkeep = Upkeep(store.source, sweeps=False)  # Tasks' files look like orphans.

    def deliver(saved: _Saved) -> None:
        def entry(state: State) -> Entry:
            return saved.staged.entry(state, saved.staged.ids(state, {}), Header())

        settings = target.settings(saved.staged.schema or log.state.schema)
        store.commit(entry, saved.items.stop, settings)
        upkeep()

    def task() -> _Task:
        codecs = store_codecs(store.source, log.state.settings.encodings)
        return _Task(work, target, options, log.state.schema, codecs)

    with progress_bar(storage.url, work.count, "episodes", done) as bar:
        # The first episode fixes the schema, which all workers must share.
        while workers.are_many and done < work.count and not log.state.schema:
            task().run(range(done, done + 1), deliver, bar.update)
            done += 1
        if workers.are_many and done < work.count:
            shares = _shares(range(done, work.count), count)
            with closing(workers.map(task(), shares)) as results:
                for saved in chain.from_iterable(results):
                    _check_arrived(storage, saved)
                    deliver(saved)
                    bar.update(len(saved.items))
        else:
            task().run(range(done, work.count), deliver, bar.update)
    return store


def _shares(numbers: range, workers: int) -> list[range]:
    size = min(math.ceil(len(numbers) / (_TASKS_PER_WORKER * workers)), _MAX_TASK_ITEMS)
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _check_arrived(storage: Storage, saved: _Saved) -> None:
    try:
        storage.read_ranges([(segment.file, 0, 1) for segment in saved.staged.segments])
    except FileNotFoundError:
        raise WorkerError(
            f"a worker's files did not arrive in {storage.url}: all machines must share it"
        ) from None


logger = logging.getLogger("trajstore")


class Unfinished:
    """The store that a job is making. It refuses to open until it is finished."""

    def __init__(
        self, storage: Storage, options: Options, identity: Callable[[int], Any], function: str = ""
    ) -> None:
        """`function` is the fingerprint of the user's function, if the job has one."""
        self._identity, self._function = identity, function
        self._open(storage, options)
        state = self.source.log.state
        if (found := state.settings.unfinished) is None:
            raise StoreExistsError(
                f"there is a store at {storage.url} already, and it is never overwritten"
            )
        # With no episode there yet, there is nothing to be mixed up with.
        self.done: int = found.done if state.schema else 0
        if state.schema and not found.job.startswith(self._digest(self.done)):
            raise StoreExistsError(
                f"{storage.url} was begun from another source, or with other arguments: finish it "
                "with those, or delete it with trajstore.remove()"
            )
        if state.schema and found != self._progress(self.done):
            logger.warning(
                "Beginning %s anew: its %d episodes came from another function, or from one that "
                "cannot be told to be this one.",
                storage.url,
                len(state.index.episodes),
            )
            self.begin_anew()
        elif self.done:
            logger.warning(
                "Going on with %s, which keeps the %d episodes of an earlier run. To begin anew, "
                "delete it with trajstore.remove().",
                storage.url,
                len(state.index.episodes),
            )

    def _open(self, storage: Storage, options: Options) -> None:
        self.source, _ = open_source(storage, options, "x", Settings(unfinished=self._progress(0)))
        self._seen = self.source.log.state.settings.unfinished

    def begin_anew(self) -> None:
        # First disown it: if the erasing is cut short, no function may go on with what is left.
        disowned = JobProgress(self._digest(self.done) + uuid4().hex, self.done)
        self._commit(lambda _: Entry(), Settings(unfinished=disowned))
        storage, self.done = self.source.storage, 0
        erase(storage)
        with storage_errors(f"write to {storage.url}"):
            Log.create(storage, Settings(unfinished=self._progress(0)))
        self._open(storage, self.source.options)
        self._seen = self._progress(0)  # So a commit fails if another process was faster.

    def _digest(self, done: int) -> str:
        text = json.dumps(self._identity(done), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    def _progress(self, done: int) -> JobProgress:
        return JobProgress(self._digest(done) + self._function, done)

    def commit(self, entry: Callable[[State], Entry], done: int | None, settings: Settings) -> None:
        """Add to the store, and say that `done` items are in it. None finishes it."""
        if done is not None:
            settings = replace(settings, unfinished=self._progress(done))
        self._commit(entry, settings)

    def _commit(self, entry: Callable[[State], Entry], settings: Settings) -> None:
        def propose(state: State) -> Entry:
            if state.settings.unfinished != self._seen:
                raise StoreExistsError(f"another process is writing {self.source.storage.url} too")
            made = entry(state)
            return replace(made, header=replace(made.header, settings=settings))

        commit(self.source, propose)
        self._seen = settings.unfinished


def kept(storage: Storage) -> str | None:
    """What a job that was cut short has left at its destination."""
    with suppress(OSError):
        state = Log(storage).state
        count = len(state.index.episodes)
        if state.settings.unfinished is None:
            return f"{storage.url} is finished, with {count:,} episodes."
        return f"{storage.url} is unfinished, with {count:,} episodes: run the same call again."
    return None
