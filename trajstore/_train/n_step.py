"""`NStep`, and the arithmetic of n-step returns."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from trajstore._arrays import Array, Bools, Ints, integer
from trajstore._columns.schema import Schema
from trajstore._display import format_names
from trajstore._read.renaming import HIDDEN
from trajstore._read.selection import Selection
from trajstore._train.where import is_awaited
from trajstore.errors import ArgumentError, ArgumentTypeError, MissingColumnError

_MAX_STORED_STEPS = 1_000_000  # In one return.


@dataclass(frozen=True)
class NStep:
    """For `n_step=`: gives each step of a slice an n-step return, and moves `next` n steps on.

    The target of a step is `_return + _discount * value(next)`. Both are float32 `[B, length]`, and
    0 on padding. Near an episode's last step, they and `next` cover the fewer steps that are left.
    A return ends at the first terminated step. The slices are the same as without `n_step`.

    A column with `offsets` moves as a whole under `next`. With `every`, `n` and `discount` count
    the used steps, and each used step earns the rewards of the stored steps that it skips too.

    Args:
        n: The most steps in a return. `n * every` is at most 1,000,000.
        discount: From 0 to 1. `_discount` is `discount ** steps`, or 0 after a termination.
        reward: The column of rewards, which the view need not select. An absent one counts as 0.
        terminated: The column that is true where nothing follows a step, as opposed to a time
            limit. None says that no episode terminates.
    """

    n: int
    discount: float
    _: KW_ONLY
    reward: str = "reward"
    terminated: str | None = "terminated"

    def __post_init__(self) -> None:
        discount = self.discount
        if (
            not isinstance(discount, int | float | np.integer | np.floating)
            or not 0 <= discount <= 1
        ):
            raise ArgumentError(f"discount must be a number from 0 to 1, not {discount!r}")
        if not isinstance(self.reward, str) or not isinstance(self.terminated, str | None):
            raise ArgumentTypeError(f"reward and terminated must be names of columns: {self}")
        object.__setattr__(self, "n", integer("n", self.n, least=1, most=_MAX_STORED_STEPS))
        object.__setattr__(self, "discount", float(discount))


class Returns:
    """An `NStep` for one store's columns. With `every`, a step earns all the rewards it skips."""

    def __init__(self, n_step: NStep, selection: Selection, every: int) -> None:
        self.n, self._every = n_step.n, every
        self.ahead = np.arange(integer("n * every", self.n * every, most=_MAX_STORED_STEPS))
        """The stored steps whose rewards make up a return, counted from its own."""
        self._powers = n_step.discount ** np.arange(self.n + 1)
        self._weights = self._powers[self.ahead // every]
        self._reward = _find_scalars(selection, "reward", n_step.reward)
        self._terminated = _find_scalars(selection, "terminated", n_step.terminated)
        names = filter(None, (self._reward, self._terminated))
        self.columns: Schema = {name: selection.state.schema[name] for name in names}
        """The columns to read at `ahead`."""

    def steps_taken(self, left: Ints) -> Ints:
        """How many steps a return covers, if its episode has `left` stored steps from its own."""
        return np.minimum(left if self._every == 1 else -(-left // self._every), self.n)

    def compute(self, read: dict[str, Array], left: Ints, taken: Ints) -> dict[str, Array]:
        """The leaves, `[B, T]`, from `columns` at `ahead`, where an episode's last step repeats."""
        counts: Bools = self.ahead < left[:, :, None]
        discounts = self._powers[taken]
        if self._terminated and read[self._terminated].any():
            has_ended = np.logical_or.accumulate(read[self._terminated].reshape(counts.shape), 2)
            counts[:, :, 1:] &= ~has_ended[:, :, :-1]
            discounts[has_ended[:, :, -1]] = 0
        rewards = read[self._reward].reshape(counts.shape) if self._reward else 0
        returns = np.where(counts, rewards, 0) @ self._weights
        return {"_return": returns.astype(np.float32), "_discount": discounts.astype(np.float32)}


def _find_scalars(selection: Selection, keyword: str, name: str | None) -> str | None:
    """A column's name in the store. None if there is none, or it has yet to get a value."""
    if name is None or is_awaited(selection.state, name):
        return None
    found, schema = selection.find_column(name)[0], selection.state.schema
    if found not in schema:
        or_none = ", or None if no episode terminates" if keyword == "terminated" else ""
        raise MissingColumnError(
            f"n_step needs the column {name!r}, but the store has only "
            f"{format_names([x.lstrip(HIDDEN) for x in schema])}. Give NStep the right {keyword}="
            f"{or_none}"
        )
    column = schema[found]
    is_number = str(column.dtype).startswith(("bool", "int", "uint", "float"))
    if not (column._is_array and is_number and column.shape in ((), (1,))):
        raise ArgumentError(
            f"NStep's {keyword}={name!r} must have one bool, integer or float a step, not "
            f"{column.dtype} of shape {column.shape}. Make such a column with add_columns"
        )
    return found
