"""The steps that a writer holds in memory, and how they fall into pieces of episodes.

Arrays here are `[E, T, ...]`: E environments, T steps. Until the log gives it an id, an episode is
known by a number: `time * E + environment`, where `time` is the writer's clock when it could
begin. So numbers are unique, and rise in the order in which episodes begin.

A step's `next` is stored only as the value of the step after it, or as a final value. So where a
step differs from the `next` before it, the episode is *cut*: it ends incomplete, with that `next`
as its final value, and the step begins a new one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from trajstore._arrays import Array, Bools, Ints, run_lengths, run_starts
from trajstore._columns.cells import raw_bytes
from trajstore._columns.kinds import kind_of
from trajstore._columns.schema import Schema, nest
from trajstore._format import manifest
from trajstore._write.continuity import Columns, are_equal, previous_valid_rows
from trajstore._write.packing import SegmentRows
from trajstore._write.reset_rows import ResetRowCheck

_ARRAY_BYTES = 150  # The memory of an array object, without its values.

_RESET, _RUNNING, _DONE = range(3)  # What an environment's latest row, or a reset, has left it as.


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


class Follower(Protocol):
    """An immutable copy of a writer's uncommitted steps, from which a replay buffer draws."""

    def with_steps(
        self, steps: Columns, following: Columns, done: Bools, episode: Ints, cut: Ints | None
    ) -> Self:
        """`episode` has the number of each step's episode, or -1 for a step to skip.

        `cut` has the number of the episode that is cut before each step, or -1. None if none is.
        """

    def with_reset(self, envs: Ints, episode: Ints) -> Self:
        """The episodes with those numbers, in `envs`, end incomplete."""

    def without(self, committed: Self) -> Self:
        """Without the steps that the earlier follower `committed` had: the store has those now."""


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
    follower: Follower | None = None
    size: int = 0
    rows: int = 0
    _blocks: list[_AddedBlock] = field(default_factory=list)
    _count: int = 0
    """How many of `_blocks` belong to this buffer. The list is shared with its successor."""

    @classmethod
    def first(cls, shape: tuple[int, ...], mode: str | None, follower: Follower | None) -> Self:
        """The buffer of a new writer, for its `num_envs` and its mode of `autoreset`."""
        envs = math.prod(shape)
        check = None if mode else ResetRowCheck(is_vector=bool(shape))
        status = np.full(envs, _RESET, np.int8)
        return cls(np.arange(envs), status, mode == "next_step", check, follower=follower)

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

    def with_steps(
        self,
        schema: Schema,
        steps: Columns,
        following: Columns,
        done: Bools,
        valid: Bools | None = None,
    ) -> Self:
        """With a copy of `steps`. Of `following`, only the rows where a piece may end are kept."""
        is_valid = np.ones(done.shape, bool) if valid is None else valid
        done = done & is_valid
        before, status = previous_valid_rows(self.status, done + np.int8(_RUNNING), valid)
        expected, latest = {}, {}
        for name, rows in following.items():
            older = self.following.get(name, rows[:, 0])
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
        episode, cut, ends = numbers[:, 1:-1], None, []
        if has_done:
            finals = {name: rows[done] for name, rows in following.items()}
            ends.append(_EpisodeEnds(episode[done], True, finals))
        if has_cut:
            cut = np.where(is_cut, numbers[:, :-2], -1)
            finals = {name: rows[is_cut] for name, rows in expected.items()}
            ends.append(_EpisodeEnds(cut[is_cut], False, finals))
        episode = episode.copy() if is_step is None else np.where(is_step, episode, -1)

        block = _AddedBlock({name: rows.copy() for name, rows in steps.items()}, episode, ends, {})
        follower = self.follower and self.follower.with_steps(steps, following, done, episode, cut)
        return self._with(block, follower, numbers[:, -1], status, latest, check)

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
        follower = self.follower and self.follower.with_reset(envs, ends.episode)
        block = _AddedBlock({}, None, [ends], texts)
        return self._with(block, follower, current, status, self.following, self.check)

    def _with(
        self,
        block: _AddedBlock,
        follower: Follower | None,
        current: Ints,
        status: Array,
        following: Columns,
        check: ResetRowCheck | None,
    ) -> Self:
        arrays = [*block.steps.values(), *(x for end in block.ends for x in end.finals.values())]
        size = sum(map(raw_bytes, arrays)) + _ARRAY_BYTES * (len(arrays) + 3)
        ticks, rows = (
            (1, 0) if block.episode is None else (block.episode.shape[1], block.episode.size)
        )
        self._blocks[self._count :] = [block]
        return type(self)(
            current,
            status,
            self.skips_reset_rows,
            check,
            self.time + ticks,
            following,
            follower,
            self.size + size + 8 * rows + sum(map(len, block.attrs.values())),
            self.rows + rows,
            self._blocks,
            self._count + 1,
        )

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
        for name in next(block.steps for block in blocks if block.steps):
            rows = np.concatenate([block.steps[name] for block in blocks if block.steps], axis=1)
            steps[name] = [rows.reshape(len(episode), *rows.shape[2:])[kept]]
        episode = episode[kept]
        firsts = run_starts(episode)
        numbers = episode[firsts]

        # A reset before the very first step ended nothing, and has no final values to join.
        ends = [end for block in blocks for end in block.ends]
        ends = [end for end in ends if end.finals.keys() == self.following.keys()]
        ends.append(_EpisodeEnds(self.current, False, self.following))
        ended = np.concatenate([end.episode for end in ends])
        order = ended.argsort()
        at = order[ended[order].searchsorted(numbers)]
        finals = {}
        for name in self.following:
            finals[name] = [np.concatenate([end.finals[name] for end in ends])[at]]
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


_Tree = dict[str, Any]
"""By key: a group, or the dtype and shape that a value must have."""

_MOST_STEPS = 256
_SHARE_OF_SEGMENT = 64  # Records do not count towards fullness, so they may take only 1/64.
_NUMBERS = frozenset({np.ndarray, bool, int, float, *np.sctypeDict.values()})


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

    @classmethod
    def of(cls, schema: Schema, envs: tuple[int, ...]) -> Self | None:
        """None unless all columns are small tensors of NumPy's own dtypes."""
        if not all(
            kind_of(x).is_chunked and x.dtype == x._array_dtype.name for x in schema.values()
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

    def add_to(self, buffer: StepBuffer, records: Sequence[bytes]) -> StepBuffer:
        rows, at = np.frombuffer(b"".join(records), np.uint8).reshape(len(records), -1), 0

        def column(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
            """The next column of the records, `[E, T, ...]`."""
            nonlocal at
            layout = np.dtype((dtype, (self._envs, *shape)))
            values = np.ndarray(len(rows), layout, rows, at, rows.strides[:1])
            at += layout.itemsize
            return values.swapaxes(0, 1)

        def columns(tree: _Tree) -> Columns:
            schema = self._schema
            return {
                name: column(schema[name]._array_dtype, schema[name].shape) for name in _paths(tree)
            }

        steps, following = columns(self._step), columns(self._following)
        return buffer.with_steps(self._schema, steps, following, column(np.dtype(bool), ()))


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
