"""Turns steps into durable segments, and those into an entry of the log."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import numpy as np
import pyarrow as pa

from trajstore._arrays import Bools, Floats, Ints
from trajstore._errors import SchemaError, storage_errors
from trajstore._log.entry import Entry
from trajstore._log.index import NO_PIECES
from trajstore._log.log import UncertainCommitError
from trajstore._log.state import State
from trajstore._log.table import Table
from trajstore._segment import codecs, segment
from trajstore._segment.codecs import Chain
from trajstore._segment.numeric import widen
from trajstore._segment.schema import Schema
from trajstore._segment.segment import Parts, Segment
from trajstore._store.encodings import Encodings
from trajstore._store.source import Source


@dataclass(frozen=True)
class Draft:
    """The pieces that will make one segment. Every array has one element a piece."""

    steps: Parts
    finals: Parts
    episode: Ints
    """The writer's own number for the episode. Ids are given in the order of these."""
    step: Ints
    length: Ints
    done: Bools
    attrs: Sequence[str | None]

    def pieces(self, schema: Schema) -> Table:
        """All the columns of the index but `segment`."""
        rows = self.length.cumsum() - self.length
        return Table(
            episode=self.episode,
            step=self.step,
            length=self.length,
            row=rows,
            slot=np.arange(len(rows)),
            done=self.done,
            reward=reward_sums(schema, self.steps, rows),
        )


def has_reward(schema: Schema) -> bool:
    column = schema.get("reward")
    is_real = column is not None and column.kind == "tensor" and "complex" not in str(column.dtype)
    return is_real and all(size == 1 for size in schema["reward"].shape)


def reward_sums(schema: Schema, steps: Parts, firsts: Ints) -> Floats:
    """The sum of the scalar `reward` column from each of the rows `firsts` to the next."""
    if not has_reward(schema):
        return np.zeros(len(firsts))
    rewards = np.concatenate(steps["reward"]).reshape(-1)
    rewards = widen(rewards) if schema["reward"].dtype == "bfloat16" else rewards
    with np.errstate(all="ignore"):
        return np.add.reduceat(rewards.astype(np.float64), firsts)


def commit_segments(
    source: Source,
    build: Callable[[], Sequence[tuple[Segment, bytes]]],
    propose: Callable[[State, list[Segment]], Entry | None],
    writer: str | None = None,
    uuid: str | None = None,
) -> bool:
    """Write the segments that `build` gives, and commit the entry that `propose` makes of them.

    If a vacuum comes in between, it may have taken them for orphans, so they are written again.
    """
    storage, log = source.storage, source.log
    written: list[Segment] = []
    began = 0
    is_condemned = True

    def guarded(state: State) -> Entry | None:
        nonlocal is_condemned
        is_condemned = state.vacuumed > began
        return None if is_condemned else propose(state, written)

    def discard() -> None:
        with suppress(OSError):  # A vacuum will find what stays.
            for one in written:
                storage.delete(one.file)

    with storage_errors(f"write to {storage.url}"):
        while is_condemned:
            written, began, is_condemned = [], log.state.number, False
            try:
                for one, data in build():
                    written.append(one)
                    storage.put(one.file, data)
                is_committed = log.commit(guarded, writer, uuid)
            except UncertainCommitError:
                raise
            except Exception:
                discard()
                raise
            if is_committed:
                return True
            discard()
    return False


def chains_for(source: Source, configs: Mapping[str, Any]) -> dict[str, Chain]:
    chains = {name: codecs.chain_for(config) for name, config in configs.items()}
    for name, chain in chains.items():
        codecs.check_allowed(name, chain, source.options.trusts)
    return chains


@dataclass
class StepCommit:
    """New steps on their way into a store. After an error, `run` can be called again."""

    source: Source
    schema: Schema
    encodings: Encodings
    drafts: Sequence[Draft]
    writer: str | None = None
    known: Mapping[int, int] = field(default_factory=dict)
    """The ids of the episodes that earlier commits began, by the writer's numbers."""
    running: Collection[int] = ()
    """The numbers of the episodes that later commits will go on with."""
    _uuid: str = field(default_factory=lambda: uuid4().hex)
    _ids: dict[int, int] = field(default_factory=dict)

    def run(self) -> dict[int, int]:
        """Returns the id of every episode involved, by its number."""
        commit_segments(self.source, self._build, self._propose, self.writer, self._uuid)
        return self._ids

    def _configs(self, state: State) -> dict[str, Any]:
        return {**state.settings.get("encodings", {}), **self.encodings.resolve(self.schema)}

    def _build(self) -> list[tuple[Segment, bytes]]:
        chains = chains_for(self.source, self._configs(self.source.log.state))
        return [
            segment.build(self.schema, chains, draft.steps, draft.finals, len(draft.length))
            for draft in self.drafts
        ]

    def _propose(self, state: State, segments: list[Segment]) -> Entry:
        if state.schema and self.drafts and state.schema != self.schema:
            theirs = {name: str(column) for name, column in state.schema.items()}
            raise SchemaError(f"another writer has meanwhile given the store the columns {theirs}")
        pieces = NO_PIECES
        for draft, one in zip(self.drafts, segments, strict=True):
            where = np.full(len(draft.length), one.id)
            pieces = pieces.extended(draft.pieces(self.schema).replace(segment=where))
        numbers, inverse = np.unique(pieces.episode, return_inverse=True)
        new = [number for number in numbers.tolist() if number not in self.known]
        self._ids = {
            **self.known,
            **{number: state.next_episode + i for i, number in enumerate(new)},
        }
        ids = np.array([self._ids[number] for number in numbers.tolist()], dtype=np.int64)
        pieces = pieces.replace(episode=ids[inverse])
        attrs = pa.array([text for draft in self.drafts for text in draft.attrs], pa.large_string())
        header: dict[str, Any] = {}
        if (configs := self._configs(state)) != state.settings.get("encodings", {}):
            header["settings"] = {**state.settings, "encodings": configs}
        schema = None if state.schema else self.schema
        return Entry(header, schema, tuple(segments), pieces, attrs)
