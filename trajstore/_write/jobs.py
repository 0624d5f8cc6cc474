"""Makes a new store from a numbered series of items, as imports, `map` and `merge` do.

Each commit records how many items are done, so a job that stopped can resume there. Tasks, in this
process or in others, write segments; only the driver commits them, in order. A task that is run
twice therefore leaves some files that the log does not name, and does no other harm.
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

from trajstore._columns.codecs import Config
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._columns.validator import Validator
from trajstore._display import format_count, progress_bar
from trajstore._format.entry import Entry
from trajstore._format.header import Header, JobProgress, Settings
from trajstore._format.log import Log
from trajstore._format.metadata import fit_to_schema, with_stride
from trajstore._format.state import State
from trajstore._read.source import Options, Source
from trajstore._storage import Storage, storage_at
from trajstore._storage.location import PathLike
from trajstore._write import upkeep
from trajstore._write.folder import delete_files, open_source
from trajstore._write.packing import CheckedEpisode
from trajstore._write.transaction import NewSegments, Transaction
from trajstore._write.workers import Workers
from trajstore.episode import Episode
from trajstore.errors import (
    ArgumentTypeError,
    SchemaError,
    StoreExistsError,
    WorkerError,
    storage_errors,
    with_prefix,
)

SAVE_SECONDS = 30
"""A task writes a segment at least this often, which bounds the work that a kill loses."""
_TASKS_PER_WORKER = 16
_MAX_TASK_ITEMS = 1000

logger = logging.getLogger("trajstore")


class Item(NamedTuple):
    """One unit of a job: the episodes that come from one episode of the source."""

    label: str
    """What error messages call it."""
    episodes: Iterable[Episode]
    steps: range = range(0)
    """The source episode's steps. A result of the same length keeps their numbers."""
    start_was_evicted: bool = True
    """Whether steps that do not begin at 0 mean an evicted beginning, rather than a trimmed one."""
    check: Callable[[Schema, int], None] | None = None
    """Gets the columns and the length of each result, and raises to refuse them."""
    is_in_parts: bool = False
    """Whether the `episodes` are consecutive parts of one. It is committed whole, or not at all."""


class Work(Protocol):
    """The input of a job. It must pickle, if it is to run on Ray."""

    def identity(self, done: int) -> Any:
        """JSON values that are equal only if the first `done` items have the same source."""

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
    copied_configs: Mapping[str, Config | None] = {}
    """By column: the codecs of the store that is copied. They may change no value of the copy."""
    metadata: Mapping[str, Any] = {}

    @classmethod
    def of(cls, dest: PathLike, storage_options: Any, encodings: Any, workers: Any) -> "Target":
        return cls(storage_at(dest, storage_options), Encodings.parse(encodings), Workers(workers))

    def settings(self, schema: Schema) -> Settings:
        """The settings of the new store, once it has that schema."""
        copied = {name: config for name, config in self.copied_configs.items() if name in schema}
        asked = self.encodings.resolve(schema) if schema else {}
        return Settings(
            encodings=copied | asked,
            pending_encodings=self.encodings.record(schema) if schema else {},
            metadata=fit_to_schema(self.metadata, schema),
        )


class UnfinishedStore:
    """The store that a job is making. `trajstore.open` refuses it until it is finished.

    Args:
        identity: As `Work.identity`. Work is resumed only if this is what it was.
        resume: Keep the episodes that an earlier run has left. Otherwise they are deleted.
    """

    def __init__(
        self, storage: Storage, options: Options, identity: Callable[[int], Any], resume: bool
    ) -> None:
        self._identity = identity
        self.source, _ = open_source(storage, options, "x", Settings(unfinished=self._progress(0)))
        state = self.source.log.state
        found = state.settings.unfinished
        if found is None:
            raise StoreExistsError(
                f"there is a store at {storage.url} already, and it is never overwritten"
            )
        self._last_progress: JobProgress | None = found
        self.done = 0
        """How many items the store held when this run began."""
        if not state.schema:  # With no episode there yet, there is nothing to keep or to delete.
            return

        episodes = format_count(state.index.num_episodes, "episode")
        if not resume:
            message = "Beginning %s anew, without the %s of an earlier run."
            logger.warning(message, storage.url, episodes)
            self.begin_anew()
        elif found == self._progress(found.done):
            message = "Resuming %s, which keeps the %s of an earlier run."
            logger.warning(message, storage.url, episodes)
            self.done = found.done
        else:
            raise StoreExistsError(
                f"{storage.url} was begun from another source or with other arguments, or the "
                "source has changed since: delete it with trajstore.remove() to begin anew"
            )

    def begin_anew(self) -> None:
        # First mark the store as not resumable, in case its deletion stops half-way.
        self._commit(lambda _: Entry(), Settings(unfinished=JobProgress(uuid4().hex, 0)))
        storage, settings = self.source.storage, Settings(unfinished=self._progress(0))
        delete_files(storage)
        with storage_errors(f"write to {storage.url}"):
            Log.create(storage, settings)
        self.source, _ = open_source(storage, self.source.options, "x", settings)
        self._last_progress = settings.unfinished  # A commit fails if another process was faster.
        self.done = 0

    def commit(
        self, propose: Callable[[State], Entry], done: int | None, settings: Settings
    ) -> None:
        """Add to the store, and record that `done` items are in it. `done=None` finishes it."""
        if done is not None:
            settings = replace(settings, unfinished=self._progress(done))
        self._commit(propose, settings)

    def _commit(self, propose: Callable[[State], Entry], settings: Settings) -> None:
        def with_settings(state: State) -> Entry:
            if state.settings.unfinished != self._last_progress:
                raise StoreExistsError(f"another process is writing {self.source.storage.url} too")
            entry = propose(state)
            return replace(entry, header=replace(entry.header, settings=settings))

        Transaction(self.source).commit(with_settings)
        self._last_progress = settings.unfinished

    def _progress(self, done: int) -> JobProgress:
        text = json.dumps(self._identity(done), sort_keys=True)
        return JobProgress(hashlib.sha256(text.encode()).hexdigest(), done)


class _Result(NamedTuple):
    """The segments that hold all the episodes of some items."""

    items: range
    written: NewSegments
    strides: set[int]
    """The `_stride` of its episodes."""


@dataclass(frozen=True)
class _Task:
    """Turns a range of items into segments, in any process. It commits nothing."""

    work: Work
    target: Target
    dest: Source

    def __call__(self, numbers: range) -> list[_Result]:
        results: list[_Result] = []
        self.run(numbers, results.append, lambda: None)
        return results

    def run(
        self, numbers: range, deliver: Callable[[_Result], Any], on_item: Callable[[], Any]
    ) -> None:
        """Deliver a result for each segment's worth. If an item fails, those before it are kept."""
        schema, copied = self.dest.log.state.schema, self.target.copied_configs
        validator = Validator(schema, self.target.encodings, self.dest.options.trusted)
        transaction = Transaction(self.dest, validator, copied_configs=copied)
        # The items that are finished but not delivered, and how many episodes they have.
        finished, num_episodes = numbers[:0], 0
        strides: set[int] = set()
        deadline = time.monotonic() + SAVE_SECONDS

        def save() -> None:
            nonlocal transaction, finished, num_episodes, deadline
            if not finished:
                return
            full, items = transaction, finished
            full.rollback(num_episodes)
            finished, num_episodes = items[len(items) :], 0  # A save that fails is not repeated.
            transaction = Transaction(self.dest, validator, copied_configs=copied)
            deliver(_Result(items, full.spill(), set(strides)))
            deadline = time.monotonic() + SAVE_SECONDS

        try:
            for item in self.work.items(numbers):
                steps = 0
                for episode in item.episodes:
                    checked = self._check(transaction, item, episode)
                    begins_item = transaction.num_episodes == num_episodes
                    if item.is_in_parts and not begins_item:
                        checked.start, checked.attrs = steps, None
                        transaction.reopen_last()
                    steps += checked.length
                    if begins_item and not transaction.has_room(checked):
                        save()
                    if not transaction.has_room(checked):  # An item may outgrow the memory.
                        transaction.spill()
                    transaction.add(checked)
                    strides.add(episode._stride)
                    del episode, checked  # Or a saved episode would stay while the next is read.
                one_more = range(finished.start, finished.stop + 1)
                finished, num_episodes = one_more, transaction.num_episodes
                is_full = transaction.written.segments or transaction.is_overfull
                if is_full or time.monotonic() > deadline:
                    save()
                on_item()
                del item
        except BaseException:
            with suppress(Exception):
                save()
            raise
        save()

    def _check(self, transaction: Transaction, item: Item, episode: Episode) -> CheckedEpisode:
        try:
            checked = transaction.prepare(episode, copy=self.work.reuses_buffers)
        except (SchemaError, ArgumentTypeError) as error:
            refusal = with_prefix(item.label, error)
            refusal.add_note(
                "The first result fixed the columns, and which have final values. In a resumed "
                "run, it came from the earlier run."
            )
            raise refusal from None
        if item.check:
            item.check(transaction.validator.schema, checked.length)
        if checked.length == len(item.steps):
            checked.start = item.steps.start
            checked.begins = checked.start > 0 and not item.start_was_evicted
        return checked


def run(
    work: Work, target: Target, source_options: Options | None = None, *, resume: bool = True
) -> Source:
    """Write the episodes of `work` to a new store, and finish it.

    Args:
        source_options: The options with which the caller has opened all the sources.
        resume: Continue after the items that an earlier run of the same job has written.
    """
    store = write_items(work, target, source_options, resume=resume)
    log = store.source.log
    settings = log.state.settings if log.state.schema else target.settings({})
    store.commit(lambda _: Entry(), None, replace(settings, unfinished=None))
    upkeep.vacuum(store.source)
    upkeep.request_checkpoint(store.source, log.state.index.num_episodes)
    return store.source


def write_items(
    work: Work, target: Target, source_options: Options | None, *, resume: bool
) -> UnfinishedStore:
    """As `run`, but the store stays unfinished, so that a later call can add more items."""
    storage, workers, source_options = target.storage, target.workers, source_options or Options()
    num_workers = workers.count()
    options = Options(
        trusted=source_options.trusted, codecs=source_options.codecs | target.encodings.ids
    )

    def identity(done: int) -> Any:
        return [work.identity(done), vars(target.encodings)]

    store = UnfinishedStore(storage, options, identity, resume)
    log, done = store.source.log, store.done
    if done > work.count:
        raise StoreExistsError(f"{storage.url} has more episodes already than are now asked for")
    # Files that tasks have written and the driver has not yet committed look like orphans.
    tidy = upkeep.Upkeep(store.source, deletes_orphans=False)

    def commit(result: _Result) -> None:
        written = result.written

        def propose(state: State) -> Entry:
            return written.entry(state, written.assign_ids(state), Header())

        settings = target.settings(written.schema_after(log.state))
        # The store has a rate only if all its episodes have the same.
        each = [with_stride(settings.metadata, stride) for stride in result.strides]
        each += [dict(log.state.settings.metadata)] if log.state.schema else []
        if each and all(one.get("fps") == each[0].get("fps") for one in each):
            settings = replace(settings, metadata=each[0])
        elif each:
            settings = replace(settings, metadata=with_stride(settings.metadata, 0))
        store.commit(propose, result.items.stop, settings)
        tidy()

    task = _Task(work, target, store.source)
    with progress_bar(storage.url, work.count, "episodes", done) as bar:
        # The first episode fixes the schema, which all workers must share.
        while workers.are_many and done < work.count and not log.state.schema:
            task.run(range(done, done + 1), commit, bar.update)
            done += 1
        if workers.are_many and done < work.count:
            shares = _shares(range(done, work.count), num_workers)
            with closing(workers.map(task, shares)) as results:
                for result in chain.from_iterable(results):
                    _check_arrived(storage, result)
                    commit(result)
                    bar.update(len(result.items))
        else:
            task.run(range(done, work.count), commit, bar.update)
    return store


def _shares(numbers: range, workers: int) -> list[range]:
    size = min(math.ceil(len(numbers) / (_TASKS_PER_WORKER * workers)), _MAX_TASK_ITEMS)
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _check_arrived(storage: Storage, result: _Result) -> None:
    try:
        storage.read_ranges([(segment.file, 0, 1) for segment in result.written.segments])
    except FileNotFoundError:
        raise WorkerError(
            f"a worker's files did not arrive in {storage.url}: all machines must share it"
        ) from None


def describe_progress(storage: Storage, how_to_resume: str) -> str | None:
    """What a job that was cut short has left at its destination."""
    with suppress(OSError):
        state = Log(storage).state
        count = format_count(state.index.num_episodes, "episode")
        if state.settings.unfinished is None:
            return f"{storage.url} is finished, with {count}."
        return f"{storage.url} is unfinished, with {count}: {how_to_resume}."
    return None
