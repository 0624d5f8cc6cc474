"""Records steps as they come, from one environment or many."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import methodcaller
from typing import Any, Self

import numpy as np

from trajstore._arrays import Array, Bools, as_array, integer, integers
from trajstore._columns import signals, sparse
from trajstore._columns.cells import raw_bytes
from trajstore._columns.encodings import Encodings
from trajstore._columns.schema import Schema
from trajstore._columns.validator import Validator
from trajstore._columns.values import form_of
from trajstore._format import manifest
from trajstore._format.attributes import attrs_text
from trajstore._read.source import Source
from trajstore._write.flusher import KEEPS_ITS_STEPS, Flusher, PlanCommit
from trajstore._write.packing import check_trusted
from trajstore._write.reset_rows import Autoreset, autoreset_mode
from trajstore._write.step_buffer import StepBuffer, StepRecords
from trajstore.errors import ArgumentError, SchemaError, run_with_note

MAX_ENVS = 1 << 20


class Writer:
    """Cuts a stream of steps into episodes, and commits them in the background.

        with store.writer(num_envs=8) as writer:
            observation = envs.reset()
            while training:
                action = policy(observation)
                following, reward, done = envs.step(action)
                step = {"observation": observation, "action": action, "reward": reward}
                writer.add(step, done=done, next={"observation": following})
                observation = envs.reset_where(done)

    Inputs are copied. A call that is refused adds nothing, and the steps before it are kept.
    A writer belongs to the process that made it, and takes steps from one thread at a time.

    A commit begins after `flush_seconds`, or when 64 MiB are waiting. While it runs, `add` takes up
    to 96 MiB more and then waits, so no step is dropped. If a commit fails, as on a full disk,
    the next call raises the error. The writer keeps its steps, and the call after that tries again.

    Leaving the block commits every step, even on an exception, and so does the program's end. On
    SIGTERM or SIGHUP, the writer gets 20 seconds to commit, and then the signal kills the process.
    A signal that the program handles or ignores is left alone. If your handler calls the previous
    one, set it before you make a writer: trajstore's handler does nothing when called that way.

    If the store has signals, automatic commits hold back the last second of `time`, since samples
    for those steps may still come. No step is held for over `flush_seconds` or a second, whichever
    is longer. A sample that comes after its step's commit is read from the next step on.

    An episode counts as running until its writer closes, its process on this machine ends, or it
    has had no commit for an hour. If it is then evicted and the writer goes on, the rest of the
    episode gets a new id.
    """

    def __init__(
        self,
        source: Source,
        encodings: Encodings,
        upkeep: Callable[[], None],
        num_envs: int | Sequence[int] | None,
        flush_seconds: float | None,
        autoreset: Autoreset,
        plan_commit: PlanCommit | None = None,
        most_rows: float = math.inf,
    ) -> None:
        self._shape = env_shape(num_envs)
        self._envs = math.prod(self._shape)
        seconds = math.inf if flush_seconds is None else flush_seconds
        if not isinstance(seconds, int | float | np.number) or not seconds >= 0:
            raise ArgumentError(f"flush_seconds must be None or at least 0, not {flush_seconds!r}")
        self._source = source
        self._validator = Validator({}, encodings, source.options.trusted)
        self._autoreset = autoreset_mode(autoreset)
        buffer = StepBuffer.first(self._shape, self._autoreset, plan_commit is not None)
        self._flusher = Flusher(
            source, self._validator, upkeep, buffer, float(seconds), most_rows, plan_commit
        )
        self._has_signals: bool | None = None
        weakref.finalize(self, self._flusher.commit_soon)

    def add(
        self,
        step: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
    ) -> None:
        """Add one step of each environment. All arguments begin with the axes of `num_envs`.

        Args:
            step: Nested mappings or a TensorDict of the step's columns. An optional one may be None
                or left out. A signal takes a `Signal` of the samples that have come since the last
                call, whatever their times. With `num_envs`, give a `Signal` or None for each.
            done: Required: whether the episode ends with this step. It is not stored, and may have
                a last axis of 1.
            next: For the columns with final values, what followed the step, before any reset. If
                the following step has other values, this episode ends here, as incomplete.
            valid: False skips an environment's row, and its `done` and `next`. The row's samples go
                to the next real step. If none follows, they may be dropped with a warning.
        """
        flusher = self._flusher
        flusher.check_open()
        began = flusher.clock

        def add() -> None:
            if valid is not None or not flusher.add(step, next, done):
                self._write(step, done, next, valid, None)

        run_with_note(add, lambda: "The step was added." if flusher.clock > began else None)

    def extend(
        self,
        block: Mapping[str, Any],
        *,
        done: Any = None,
        next: Mapping[str, Any] | None = None,
        valid: Any = None,
        time_axis: int | None = None,
    ) -> None:
        """Add T steps of each environment.

        Args:
            block, done, next, valid: As `step` and the others in `add`, for T steps. Within
                one episode of one environment, a single `Signal` may serve the whole block.
            time_axis: Where that axis stands among those of `num_envs`: 0 for `[T, envs, ...]`.
                By default it follows them, as in `[envs, T, ...]`.
        """
        axes = len(self._shape)
        axis = axes if time_axis is None else integer("time_axis", time_axis)
        if not -axes - 1 <= axis <= axes:
            raise ArgumentError(f"with num_envs of shape {self._shape}, time_axis is 0 to {axes}")
        began = self._flusher.clock

        def note() -> str | None:
            added = self._flusher.clock - began
            return f"The first {added:,} steps of the block were added." if added else None

        run_with_note(lambda: self._write(block, done, next, valid, axis % (axes + 1)), note)

    def reset(
        self,
        where: Any = None,
        attrs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None = None,
    ) -> None:
        """Begin new episodes. Any that is running there is left incomplete.

        Args:
            where: A mask of the environments; by default all.
            attrs: The attributes of the new episodes: one mapping, or a list with one for each.
        """
        if where is not None and as_array(where).dtype != bool:
            raise ArgumentError("where must be a mask of True and False, not a list of indices")
        chosen = np.ones(self._shape) if where is None else _flags("where", where, self._shape)
        envs = np.flatnonzero(chosen)
        each: Sequence[Any] = attrs if isinstance(attrs, list | tuple) else [attrs] * len(envs)
        if len(each) != len(envs):
            raise ArgumentError(f"got {len(each)} attrs for {len(envs)} environments")
        texts = [None if given is None else attrs_text(given) for given in each]
        began = self._flusher.clock
        run_with_note(
            lambda: self._flusher.change(methodcaller("with_reset", envs, texts)),
            lambda: "The new episodes were begun." if self._flusher.clock > began else None,
        )

    def flush(self) -> None:
        """Return once every step so far is durable and can be sampled."""
        run_with_note(self._flusher.flush, lambda: KEEPS_ITS_STEPS, errors_too=False)

    def close(self) -> None:
        """Flush. The episodes that are still running stay incomplete."""
        run_with_note(self._flusher.close, self._closing_note, errors_too=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _closing_note(self) -> str:
        return "Every step is committed." if self._flusher.is_closed else KEEPS_ITS_STEPS

    def _write(self, given: Any, done: Any, next: Any, valid: Any, axis: int | None) -> None:
        """Check and add steps. `axis` is that of time, or None for a single step."""
        self._flusher.check_open()
        if done is None:
            raise ArgumentError("done= is missing: the writer needs it to tell where episodes end")
        lead = self._shape
        if axis is not None:
            shape = as_array(done).shape
            length = shape[axis] if len(shape) > axis else 1
            lead = (*lead[:axis], length, *lead[axis:])
        flags = {"done": _flags("done", done, lead)}
        if valid is not None:
            flags["valid"] = _flags("valid", valid, lead)
        if 0 in lead:
            return
        schema, steps, following = self._validate(given, {} if next is None else next, lead)
        check_trusted(schema, given)
        for name in (name for name, column in schema.items() if column.clock):
            steps[name] = self._signal_by_step(name, steps[name], flags["done"])
            if name in following and following.pop(name)["end"].any():
                raise SchemaError(
                    f"next= takes no samples: give those of {name!r} with a step. Its final value "
                    "is the sample at the final time"
                )
        for columns in (steps, following):
            for name, rows in columns.items():
                if not schema[name].clock:
                    columns[name] = form_of(schema[name]).copy_pixels(rows)

        def by_env(columns: dict[str, Array]) -> dict[str, Array]:
            """The columns as `[environments, steps, ...]`."""
            front = (self._envs, 1 if axis is None else lead[axis])
            shaped = {}
            for name, given in columns.items():
                rows = given if axis is None else np.moveaxis(given, axis, len(lead) - 1)
                shaped[name] = rows.reshape(front + rows.shape[len(lead) :])
            return shaped

        is_new = schema is not self._flusher.schema
        if is_new:
            self._flusher.use_records(None)
        if is_new or self._has_signals is None:
            self._has_signals = _may_have_signals(schema, self._validator.encodings)
        self._enqueue(schema, by_env(steps), by_env(following), by_env(flags))
        if is_new and not self._has_signals:  # Records are checked too late to refuse their times.
            self._flusher.use_records(StepRecords.of(schema, self._shape))

    def _validate(
        self, given: Any, next: Any, lead: tuple[int, ...]
    ) -> tuple[Schema, dict[str, Array], dict[str, Array]]:
        """Check steps against the columns so far. Those change only once steps are taken."""
        validator, log = self._validator, self._source.log
        known = validator.schema = self._flusher.schema or log.refresh().schema
        arguments = given, next, (len(lead), len(lead)), "next", lead
        checked = validator.validate(*arguments)
        if known and checked[0] is not known:  # Another handle may have gained the column first.
            optional = {name: x for name, x in log.refresh().schema.items() if x.optional}
            validator.schema = {**known, **optional, **known}
            return validator.validate(*arguments)
        return checked

    def _signal_by_step(self, name: str, cells: Array, done: Bools) -> Array:
        """A signal's cells, shaped as `done`. A single one goes with the block's first step."""
        if cells.shape == done.shape:
            return cells
        if self._envs > 1 or done.ravel()[:-1].any():
            raise SchemaError(
                f"column {name!r} has one Signal for several episodes: give a Signal or None for "
                f"each step, in lists of the shape {done.shape}"
            )
        return np.append(cells, sparse.absent(done.size - 1)).reshape(done.shape)

    def _enqueue(
        self,
        schema: Schema,
        steps: dict[str, Array],
        following: dict[str, Array],
        flags: dict[str, Array],
    ) -> None:
        """Add a checked block to the buffer, in parts if it is large beside a segment."""
        length = most = flags["done"].shape[1]
        options = {**flags, "has_signals": bool(self._has_signals)}
        if length > 1:
            size = sum(map(raw_bytes, [*steps.values(), *following.values()]))
            parts = max(
                2 * size / manifest.TARGET_BYTES, 8 * flags["done"].size / manifest.MAX_ROWS
            )
            most = max(1, int(length / parts))
        if most < length and self._has_signals:  # So that bad times refuse the block as a whole.
            self._flusher.dry_run(methodcaller("with_steps", schema, steps, following, **options))
        for start in range(0, length, most):
            part = [steps, following, flags]
            if most < length:
                part = [_between(columns, start, start + most) for columns in part]
            options |= part[2]
            self._flusher.change(methodcaller("with_steps", schema, part[0], part[1], **options))


def env_shape(num_envs: int | Sequence[int] | None) -> tuple[int, ...]:
    """The leading axes of a step, from the argument `num_envs`."""
    shape = () if num_envs is None else tuple(integers("num_envs", num_envs).tolist())
    if min(shape, default=1) < 1 or math.prod(shape) > MAX_ENVS:
        raise ArgumentError(f"num_envs must be from 1 to {MAX_ENVS:,}, not {num_envs}")
    return shape


def _may_have_signals(schema: Schema, encodings: Encodings) -> bool:
    """Whether steps with these columns have signals, or have a clock and may gain some."""
    if encodings.signals or any(column.clock for column in schema.values()):
        with suppress(ValueError):
            return bool(signals.clock_of(schema))
    return False


def _between(columns: dict[str, Array], start: int, stop: int) -> dict[str, Array]:
    return {name: rows[:, start:stop] for name, rows in columns.items()}


def _flags(name: str, given: Any, shape: tuple[int, ...]) -> Bools:
    """The argument `name` as bools of that shape. A last axis of 1, as TorchRL has, is dropped."""
    flags = as_array(given)
    if flags.shape not in (shape, (*shape, 1)):
        raise SchemaError(
            f"{name}= must have the shape {shape}, as num_envs says; not {flags.shape}"
        )
    if flags.dtype != bool and not np.isin(flags, (0, 1)).all():
        raise SchemaError(f"{name}= must hold True or False, not {flags.dtype} values like these")
    return flags.astype(bool, copy=False).reshape(shape)
