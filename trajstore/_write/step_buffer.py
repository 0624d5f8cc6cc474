"""The steps that a writer holds in memory, and how they fall into pieces of episodes.

Arrays here are `[E, T, ...]`: E environments, T steps. Until the log gives it an id, an episode is
known by a number: `time * E + environment`, where `time` is the writer's clock when it could
begin. So numbers are unique, and rise in the order in which episodes begin.

A step's `next` is stored only as the value of the step after it, or as a final value. So where a
step differs from the `next` before it, the episode is *cut*: it ends incomplete, with that `next`
as its final value, and the step begins a new one.
"""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from trajstore._arrays import Array, Bools, Ints, run_lengths, run_starts
from trajstore._columns import sparse
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, nest
from trajstore._columns.signals import CLOCK_COLUMN, ticks
from trajstore._format import manifest
from trajstore._write.arrivals import Alignment, Arrival, LastTimes, copy_arrivals
from trajstore._write.continuity import Columns, are_equal, previous_valid_rows
from trajstore._write.packing import SegmentRows
from trajstore._write.reset_rows import ResetRowCheck
from trajstore.errors import SchemaError

LATE_SECONDS = 1.0
"""How long after its time a sample may come, and still be read by the steps that it is for."""
_MOST_HELD_SEGMENTS = 4  # The steps that wait for late samples take at most this much memory.
_ARRAY_BYTES = 150  # The memory of an array object, without its values.

_RESET, _RUNNING, _DONE = range(3)  # An environment's status after its latest row or reset.


class _EpisodeEnds(NamedTuple):
    """Episodes that end within a block, with their final values. Each array is `[N, ...]`."""

    episode: Ints
    done: bool
    finals: Columns


class _AddedBlock(NamedTuple):
    """What one call has added: some steps, or a reset."""

    steps: Columns
    episode: Ints | None
    """The number of each step's episode, or -1 for a step to skip. None if there are no steps."""
    ends: list[_EpisodeEnds]
    attrs: Mapping[int, str]
    arrivals: Sequence[Arrival] = ()
    after: "StepBuffer | None" = None
    """With signals, the buffer as this block left it, but empty. A commit can then end here."""
    size: int = 0
    added: float = 0
    """When it was added, by `time.monotonic`."""


class ReplayBlock(NamedTuple):
    """Steps, `[E, T, ...]`, as a replay buffer gets them: with their signals already aligned."""

    time: int
    """The writer's clock before the block."""
    steps: Columns
    following: Columns
    done: Bools
    episode: Ints
    """The number of each step's episode, or -1 for a step to skip."""


@dataclass(slots=True)
class StepBuffer:
    """Uncommitted steps. Each change gives a new buffer, so Ctrl-C cannot leave half of one."""

    current: Ints
    """The number of each environment's episode."""
    status: Array
    """For each environment, as int8: `_RESET`, `_RUNNING` or `_DONE`."""
    skips_reset_rows: bool
    check: ResetRowCheck | None
    time: int = 0
    following: Columns = field(default_factory=dict)
    """What followed each environment's latest step."""
    replay_blocks: tuple[ReplayBlock, ...] | None = None
    """The blocks that a replay buffer has yet to take. None for any other writer."""
    schema: Schema = field(default_factory=dict)
    """The columns so far. An earlier block may lack optional ones."""
    last_times: LastTimes | None = None
    """None unless the steps have, or may gain, signals."""
    replay_alignment: Alignment = field(default_factory=Alignment)
    """Aligns the signals of `replay_blocks`, since a replay buffer needs them before the commit."""
    size: int = 0
    rows: int = 0
    _blocks: list[_AddedBlock] = field(default_factory=list)
    _count: int = 0
    """How many of `_blocks` belong to this buffer. The list is shared with its successor."""

    @classmethod
    def first(cls, shape: tuple[int, ...], mode: str | None, for_replay: bool) -> Self:
        """The buffer of a new writer, for its `num_envs` and its mode of `autoreset`."""
        envs = math.prod(shape)
        check = None if mode else ResetRowCheck(is_vector=bool(shape))
        status = np.full(envs, _RESET, np.int8)
        return cls(
            np.arange(envs),
            status,
            mode == "next_step",
            check,
            replay_blocks=() if for_replay else None,
        )

    @property
    def has_done(self) -> bool:
        """Whether the latest row of any environment was done."""
        return _DONE in self.status.tobytes()

    @property
    def fullness(self) -> float:
        """1 when a commit is due. Below 4, the rows are sure to fit one segment."""
        return max(self.size / manifest.TARGET_BYTES, 4 * self.rows / manifest.MAX_ROWS)

    def __bool__(self) -> bool:
        return self._count > 0

    def emptied(self) -> Self:
        return replace(self, size=0, rows=0, _blocks=[], _count=0)

    def split(self, added_after: float) -> "tuple[StepBuffer | None, StepBuffer]":
        """The part to commit, if any, and the rest, whose steps wait for samples that are late.

        The first part gets all the samples. Only blocks `added_after` that time are held back.
        They do not count towards the fullness of the rest.
        """
        blocks = self._blocks[: self._count]
        count = self._count if self.last_times is None else self._count_ready(added_after)
        if count == self._count:
            return self, self.emptied()
        last, held = blocks[count - 1], blocks[count:]
        if not count or last.after is None:
            return None, replace(self, size=0, rows=0)
        arrivals = [arrival for block in held for arrival in block.arrivals]
        ready = [*blocks[:count], _AddedBlock({}, None, [], {}, arrivals)]
        held = [block._replace(arrivals=()) for block in held]
        first = replace(last.after, schema=self.schema, _blocks=ready, _count=len(ready))
        return first, replace(self.emptied(), _blocks=held, _count=len(held))

    def _count_ready(self, added_after: float) -> int:
        """How many blocks come before the first with a step that may yet get a sample."""
        late = ticks(LATE_SECONDS, str(self.schema[CLOCK_COLUMN].dtype))
        last_times, envs = self.last_times or {}, range(len(self.current))
        newest = np.array([last_times.get((env, CLOCK_COLUMN), (0, 0))[1] for env in envs])
        count, size, rows = self._count, 0, 0
        for position in reversed(range(self._count)):
            block = self._blocks[position]
            size += block.size
            rows += 0 if block.episode is None else block.episode.size
            is_full = size > _MOST_HELD_SEGMENTS * manifest.TARGET_BYTES
            if is_full or 2 * rows > manifest.MAX_ROWS or block.added <= added_after:
                break
            if block.episode is not None:
                is_recent = block.steps[CLOCK_COLUMN] >= newest[:, None] - late
                if (is_recent & (block.episode == self.current[:, None])).any():
                    count = position
        return count

    @property
    def first_added(self) -> float:
        """With signals, when the oldest block was added."""
        return self._blocks[0].added

    def episodes(self) -> set[int]:
        """The numbers of the episodes that have steps here."""
        numbered = (x.episode for x in self._blocks[: self._count] if x.episode is not None)
        return {number for episode in numbered for number in np.unique(episode).tolist()}

    def arrivals(self) -> list[Arrival]:
        return [arrival for block in self._blocks[: self._count] for arrival in block.arrivals]

    def with_steps(
        self,
        schema: Schema,
        steps: Columns,
        following: Columns,
        done: Bools,
        valid: Bools | None = None,
        has_signals: bool = False,
    ) -> Self:
        """With a copy of `steps`. Of `following`, only the rows where a piece may end are kept.

        `has_signals` is also true of steps that may gain some. No signal is among `following`.
        """
        is_valid = np.ones(done.shape, bool) if valid is None else valid
        done = done & is_valid
        before, status = previous_valid_rows(self.status, done + np.int8(_RUNNING), valid)
        expected, latest = {}, {}
        for name, rows in following.items():
            older = self.following.get(name)
            if older is None:
                older = sparse.absent(len(rows)) if schema[name].optional else rows[:, 0]
            expected[name], latest[name] = previous_valid_rows(older, rows, valid)
        continues = are_equal(schema, expected, steps)
        is_cut = (before == _RUNNING) & is_valid & ~continues

        check, is_step = self.check, valid
        if check or self.skips_reset_rows:
            follows_done = (before == _DONE) & is_valid
            may_be_reset = follows_done & continues & ~done
            if check:
                check = check.after(schema, steps, following, is_valid, follows_done, may_be_reset)
            else:
                is_step = is_valid & ~may_be_reset

        has_done, has_cut = np.count_nonzero(done), np.count_nonzero(is_cut)
        numbers = self.current[:, None].repeat(done.shape[1] + 2, axis=1)
        if has_done or has_cut:
            numbers = self._episode_numbers(is_cut, done)
        episode, ends = numbers[:, 1:-1], []
        if has_done:
            finals = {name: rows[done] for name, rows in following.items()}
            ends.append(_EpisodeEnds(episode[done], True, finals))
        if has_cut:
            finals = {name: rows[is_cut] for name, rows in expected.items()}
            ends.append(_EpisodeEnds(numbers[:, :-2][is_cut], False, finals))
        episode = episode.copy() if is_step is None else np.where(is_step, episode, -1)

        copies = {name: rows.copy() for name, rows in steps.items() if not schema[name].clock}
        block = _AddedBlock(copies, episode, ends, {})
        last_times, alignment = self.last_times, self.replay_alignment
        if has_signals:
            _check_final_times(steps, following, episode >= 0)
            arrivals, last_times = copy_arrivals(
                schema, steps, numbers[:, 1:-1], episode, last_times or {}
            )
            block = block._replace(arrivals=arrivals)
            if self.replay_blocks is not None:
                alignment = alignment.since(self.current).with_arrivals(schema, arrivals)
                steps, following, alignment = alignment.of_block(schema, steps, following, episode)
        if (replay_blocks := self.replay_blocks) is not None:
            following = {name: rows.copy() for name, rows in following.items()}
            replay_blocks += (ReplayBlock(self.time, steps | copies, following, done, episode),)
        return self._with(
            block,
            current=numbers[:, -1],
            status=status,
            check=check,
            following=latest,
            replay_blocks=replay_blocks,
            schema=schema,
            last_times=last_times,
            replay_alignment=alignment,
        )

    def _episode_numbers(self, is_cut: Bools, done: Bools) -> Ints:
        """`[E, T + 2]`: the episode before the block, at each of its steps, and after it."""
        envs, length = done.shape
        begins = np.zeros((envs, length + 2), bool)
        begins[:, 1:-1] = is_cut
        begins[:, 2:] |= done
        # Where an episode begins there is a higher number, which then holds until the next.
        begun = (self.time + np.arange(-1, length + 1)) * envs + np.arange(envs)[:, None]
        return np.maximum.accumulate(np.where(begins, begun, self.current[:, None]), axis=1)

    def with_reset(self, envs: Ints, attrs: list[str | None]) -> Self:
        """End the episodes of `envs` as incomplete. Their next ones get `attrs`."""
        finals = {name: rows[envs] for name, rows in self.following.items()}
        ends = _EpisodeEnds(self.current[envs], False, finals)
        current, status = self.current.copy(), self.status.copy()
        current[envs], status[envs] = (self.time + 1) * len(current) + envs, _RESET
        numbered = zip(current[envs].tolist(), attrs, strict=True)
        texts = {number: text for number, text in numbered if text}
        block = _AddedBlock({}, None, [ends], texts)
        return self._with(block, current=current, status=status)

    def _with(self, block: _AddedBlock, **changes: Any) -> Self:
        arrays = [*block.steps.values(), *(x for end in block.ends for x in end.finals.values())]
        arrays += [arrival.samples.values for arrival in block.arrivals]
        length, rows = (
            (1, 0) if block.episode is None else (block.episode.shape[1], block.episode.size)
        )
        size = sum(map(raw_bytes, arrays)) + _ARRAY_BYTES * (len(arrays) + 3)
        size += 8 * rows + sum(map(len, block.attrs.values()))
        buffer = replace(self, time=self.time + length, **changes)
        if buffer.last_times is not None:
            after = replace(
                buffer.emptied(), last_times={}, replay_alignment=Alignment(), replay_blocks=None
            )
            block = block._replace(after=after, size=size, added=time.monotonic())
        self._blocks[self._count :] = [block]
        buffer.size += size
        buffer.rows += rows
        buffer._count += 1
        return buffer

    def release(self) -> None:
        """Free the steps, once `segment_rows` has copied them."""
        self._blocks.clear()

    def attrs(self) -> dict[int, str]:
        blocks = self._blocks[: self._count]
        return {number: text for block in blocks for number, text in block.attrs.items()}

    def segment_rows(
        self, written: Mapping[int, int], attrs: Mapping[int, str]
    ) -> SegmentRows | None:
        """One piece for each episode. `written` has the steps committed so far, by its number."""
        blocks = self._blocks[: self._count]
        numbered = [block.episode for block in blocks if block.episode is not None]
        if not numbered:
            return None
        episode = np.concatenate(numbered, axis=1).ravel()
        is_valid = episode >= 0
        if not is_valid.any():
            return None
        kept = slice(None) if is_valid.all() else is_valid
        steps = {}
        for name in (name for name, column in self.schema.items() if not column.clock):
            parts = [_rows(x.steps, name, x.episode) for x in blocks if x.episode is not None]
            rows = np.concatenate(parts, axis=1)
            steps[name] = [rows.reshape(len(episode), *rows.shape[2:])[kept]]
        episode = episode[kept]
        firsts = run_starts(episode)
        numbers = episode[firsts]

        # A reset before the very first step ended nothing, and has no final values to join.
        ends = [end for block in blocks for end in block.ends]
        required = {name for name, x in self.schema.items() if x.final and not x.optional}
        ends = [end for end in ends if end.finals.keys() >= required]
        ends.append(_EpisodeEnds(self.current, False, self.following))
        ended = np.concatenate([end.episode for end in ends])
        order = ended.argsort()
        at = order[ended[order].searchsorted(numbers)]
        finals = {}
        for name in (name for name, x in self.schema.items() if x.final and not x.clock):
            parts = [_rows(end.finals, name, end.episode) for end in ends]
            finals[name] = [np.concatenate(parts)[at]]
        done = np.repeat([end.done for end in ends], [len(end.episode) for end in ends])[at]
        return SegmentRows(
            steps=steps,
            finals=finals,
            episode=numbers,
            step=np.array([written.get(number, 0) for number in numbers.tolist()]),
            length=run_lengths(firsts, len(episode)),
            done=done,
            attrs=list(map(attrs.get, numbers.tolist())),
        )


def _rows(columns: Columns, name: str, episode: Ints) -> Array:
    """A column's rows, shaped as `episode`. They are absent if it was gained after them."""
    return columns[name] if name in columns else sparse.absent(episode.shape)


def _check_final_times(steps: Columns, following: Columns, is_step: Bools) -> None:
    if CLOCK_COLUMN in following:
        is_in_order = following[CLOCK_COLUMN] >= steps[CLOCK_COLUMN]
        if not is_in_order[is_step].all():
            raise SchemaError(f"in next=, {CLOCK_COLUMN!r} is earlier than that of the step")


_Tree = dict[str, Any]
"""By key: a group, or the dtype and shape that a value must have."""

_MOST_STEPS = 256
_SHARE_OF_SEGMENT = 64  # Records do not count towards fullness, so they may take only 1/64.
_NUMBERS = frozenset({np.ndarray, bool, int, float, *np.sctypeDict.values()})


class _Field(NamedTuple):
    """One column of a record, with the values of all environments."""

    name: str
    layout: np.dtype[Any]
    bytes: slice


class StepRecords:
    """Single steps as bytes, which become a block of the buffer once many have gathered.

    Checking a step and finding its episode costs as much for one as for hundreds. So a step that
    has exactly the store's dtypes and shapes is only copied, and all other work is done a block at
    a time. A record holds a step's columns, the values that follow it, and `done`.
    """

    def __init__(self, schema: Schema, envs: tuple[int, ...]) -> None:
        forms = {name: (x._array_dtype, (*envs, *x.shape)) for name, x in schema.items()}
        self._step = nest(forms)
        self._following = nest({name: forms[name] for name in schema if schema[name].final})
        self._done = np.dtype(bool), envs
        self._schema, self._envs = schema, int(np.prod(envs))
        size = self._envs * sum(x._row_bytes * (1 + x.final) for x in schema.values())
        most_bytes = manifest.TARGET_BYTES // _SHARE_OF_SEGMENT
        self.block_size = min(_MOST_STEPS, most_bytes // (size + self._envs))
        """How many records make a block."""
        names = [*_paths(self._step), *_paths(self._following)]
        self._num_columns, self._fields = len(schema), []
        at = 0
        for name in names:
            layout = np.dtype((schema[name]._array_dtype, (self._envs, *schema[name].shape)))
            self._fields.append(_Field(name, layout, slice(at, at + layout.itemsize)))
            at += layout.itemsize
        own = {field.name: field.bytes for field in self._fields[: len(schema)]}
        self._links = [(x.name, x.bytes, own[x.name]) for x in self._fields[len(schema) :]]
        """For each column with final values: where a record has its `next`, and its step."""

    @classmethod
    def of(cls, schema: Schema, envs: tuple[int, ...]) -> Self | None:
        """None unless all columns are small, required tensors of NumPy's own dtypes."""
        if not all(
            kind_of(x).is_chunked and x.dtype == x._array_dtype.name and not x.optional
            for x in schema.values()
        ):
            return None
        records = cls(schema, envs)
        return records if records.block_size > 1 else None

    def encode(self, step: Any, following: Any, done: Any) -> bytes | None:
        """The record of one step, or None if some value needs a check or a cast."""
        parts: list[bytes] = []
        given = {"step": step, "following": {} if following is None else following, "done": done}
        forms = {"step": self._step, "following": self._following, "done": self._done}
        return b"".join(parts) if _collect(given, forms, parts) else None

    def has_done(self, record: bytes) -> bool:
        """Whether any environment is done in that record."""
        return True in record[-self._envs :]

    def continue_episodes(self, buffer: StepBuffer, records: Sequence[bytes], skip: int) -> bool:
        """Whether the `records` after the first `skip` surely neither begin nor end an episode.

        That is so if none is done, and each has the very bytes of the `next` before it.
        """
        for at in range(skip, len(records)):
            record = records[at]
            if self.has_done(record) or not (at or (buffer.status == _RUNNING).all()):
                return False
            for name, following, own in self._links:
                expected = records[at - 1][following] if at else buffer.following[name].tobytes()
                if record[own] != expected:
                    return False
        return True

    def split(self, record: bytes) -> tuple[Columns, Columns]:
        """The columns of a record's step, and those that follow it, each `[E, ...]`."""
        arrays = [(x.name, np.ndarray((), x.layout, record, x.bytes.start)) for x in self._fields]
        return dict(arrays[: self._num_columns]), dict(arrays[self._num_columns :])

    def add_to(self, buffer: StepBuffer, records: Sequence[bytes]) -> StepBuffer:
        rows = np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1)
        arrays = [
            (name, np.ndarray(len(rows), layout, rows, at.start, rows.strides[:1]).swapaxes(0, 1))
            for name, layout, at in self._fields
        ]
        steps, following = dict(arrays[: self._num_columns]), dict(arrays[self._num_columns :])
        return buffer.with_steps(self._schema, steps, following, rows[:, -self._envs :].T > 0)


def _collect(given: Any, forms: _Tree, parts: list[bytes]) -> bool:
    """Add the bytes of each value to `parts`. False if one has another dtype or shape."""
    if type(given) is not dict or len(given) != len(forms):
        return False
    for key, form in forms.items():
        value = given.get(key)
        if type(form) is dict:
            if not _collect(value, form, parts):
                return False
            continue
        if type(value) not in _NUMBERS:
            return False
        array = np.asarray(value)
        if array.dtype != form[0] or array.shape != form[1]:
            return False
        parts.append(array.tobytes())
    return True


def _paths(tree: _Tree, prefix: str = "") -> list[str]:
    """The paths of the columns, in the order in which `_collect` meets them."""
    paths = []
    for key, form in tree.items():
        paths += _paths(form, f"{prefix}{key}/") if type(form) is dict else [prefix + key]
    return paths
