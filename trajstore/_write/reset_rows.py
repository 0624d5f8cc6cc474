"""The rows that Gymnasium's vector environments spend on a reset, which are no steps.

After an episode ends, such an environment ignores one action. It answers with a reward of 0 and the
first observation of the next episode. So in a loop that adds every call, the row after a `done`
begins at the final value of the episode before it.

Arrays here are `[E, T, ...]`: E environments, T steps.
"""

from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal, Self

import numpy as np

from trajstore._arrays import Array, Bools
from trajstore._columns.schema import Schema
from trajstore._write.continuity import Columns, are_equal
from trajstore.errors import ArgumentError

Autoreset = Literal["next_step", "same_step", "disabled"] | Enum | None

_REWARD_NAMES = ("reward", "rewards", "rew")
_MIN_SUSPECTS = 5  # Among few states, one or two episodes may begin at a final value by chance.
_MAX_ENDS = 100  # Data that has shown nothing after this many episodes is taken as it is.


def autoreset_mode(autoreset: Any) -> str | None:
    """The argument `autoreset`, which may be one of Gymnasium's `AutoresetMode`, as text."""
    mode = autoreset.name.lower() if isinstance(autoreset, Enum) else autoreset
    if mode not in (None, "next_step", "same_step", "disabled"):
        raise ArgumentError(
            f"autoreset must be 'next_step', 'same_step' or 'disabled', not {autoreset!r}"
        )
    return mode


@dataclass(frozen=True)
class ResetRowCheck:
    """The evidence that a writer, which was told no `autoreset`, is being given reset rows.

    Under `NEXT_STEP`, every row after a `done` is a reset row. So one that is not ends the check.
    """

    is_vector: bool
    first: Columns = field(default_factory=dict)
    """Each environment's very first values, `[E, 1, ...]`."""
    ends: int = 0
    """How many rows have followed a `done`. Each of them could be a reset row."""
    suspects: int = 0
    """How many of those differ both from their own `next` and from the environment's `first`."""
    saw_zero_reward: bool = False
    """Whether any other row has had a reward of 0, or there is no column of rewards."""

    def after(
        self,
        schema: Schema,
        steps: Columns,
        following: Columns,
        valid: Bools,
        follows_done: Bools,
        may_be_reset: Bools,
    ) -> Self | None:
        """The check after one more block, or None once it is over. Raises for reset rows."""
        has_zero_reward = _has_zero_reward(steps)
        if has_zero_reward is not None:
            may_be_reset = may_be_reset & has_zero_reward
        if not following or (follows_done & ~may_be_reset).any():
            return None

        first = self.first or {name: steps[name][:, :1].copy() for name in following}
        suspects = self.suspects
        if follows_done.any():
            values = {name: steps[name][follows_done] for name in following}
            starts = {name: rows[follows_done.nonzero()[0], 0] for name, rows in first.items()}
            nexts = {name: rows[follows_done] for name, rows in following.items()}
            is_explained = are_equal(schema, values, starts) | are_equal(schema, values, nexts)
            suspects += int(np.count_nonzero(np.logical_not(is_explained)))

        saw_zero_reward = self.saw_zero_reward or (
            has_zero_reward is None or bool((has_zero_reward & valid & ~follows_done).any())
        )
        if saw_zero_reward and not self.is_vector:  # It may be one long run, cut into episodes.
            return None
        if suspects >= (_MIN_SUSPECTS if saw_zero_reward else 1):
            raise ArgumentError(self._refusal())
        ends = self.ends + int(follows_done.sum())
        if ends > _MAX_ENDS:
            return None
        return replace(
            self, first=first, ends=ends, suspects=suspects, saw_zero_reward=saw_zero_reward
        )

    def _refusal(self) -> str:
        earlier = f" Earlier rows of this kind were stored as steps: {self.ends}."
        return (
            "the row after each done begins at that episode's final value, like the row that a "
            "Gymnasium vector environment spends on a reset. Make the writer or buffer with "
            "autoreset='next_step' to leave such rows out, or with autoreset='disabled' if they "
            f"are real steps.{earlier if self.ends else ''}"
        )


def _has_zero_reward(steps: Columns) -> Bools | None:
    """For each row, whether its reward is 0. None if no column is named as a reward."""
    for name, rows in steps.items():
        if name.lower() in _REWARD_NAMES and rows.dtype.kind in "biuf":
            has_reward: Array = np.asarray(rows.any(axis=tuple(range(2, rows.ndim))))
            return ~has_reward
    return None
