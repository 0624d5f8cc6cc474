"""A tree of sums, for drawing in proportion to weights that change."""

from itertools import pairwise

import numpy as np

from trajstore._arrays import Floats, Ints, run_starts

_FAN_BITS = 4
_FAN = 1 << _FAN_BITS  # NumPy's cost is per call, so a wide, shallow tree beats a binary one.
_TOP = 4096
_JUST_UNDER = 1 - 2**-52


class SumTree:
    """Sums are always recomputed from their children, so rounding errors never build up."""

    def __init__(self, weights: Floats, room: int) -> None:
        """`weights` are the first leaves, and zeros follow up to at least `room`."""
        depth = 0
        while room > _TOP << (_FAN_BITS * depth):
            depth += 1
        unit = _FAN**depth
        self.leaves = np.zeros(max(1, -(-room // unit)) * unit)
        self.leaves[: len(weights)] = weights
        self._levels = [self.leaves]
        for _ in range(depth):
            self._levels.append(_sums(self._levels[-1].reshape(-1, _FAN)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, slots: Ints, weights: Floats | float) -> None:
        self.leaves[slots] = weights
        for children, parents in pairwise(self._levels):
            slots = slots >> _FAN_BITS
            if len(slots) > _TOP:  # Whole ranges were set, so most parents repeat.
                slots = slots[run_starts(slots)]
            parents[slots] = _sums(children.reshape(-1, _FAN).take(slots, 0))

    def find(self, fractions: Floats) -> Ints:
        """The leaf at each fraction, from 0 to 1, of the total. It always has a positive weight.

        At each level we take the first child whose running sum exceeds what is left of the target.
        Rounding may leave more than the children hold, so the target is kept just under their sum.
        """
        sums = np.zeros(len(self._levels[-1]) + 1)
        self._levels[-1].cumsum(out=sums[1:])
        left = np.minimum(fractions, _JUST_UNDER) * sums[-1]
        slots: Ints = sums.searchsorted(left, "right") - 1
        left -= sums[slots]
        rows = np.arange(0, len(slots) * (_FAN + 1), _FAN + 1)
        sums = np.zeros((len(slots), _FAN + 1))
        for level in self._levels[-2::-1]:
            level.reshape(-1, _FAN).take(slots, 0).cumsum(1, out=sums[:, 1:])
            np.minimum(left, sums[:, -1] * _JUST_UNDER, out=left)
            child = (sums > left[:, None]).argmax(1) - 1
            left -= sums.take(rows + child)
            slots = (slots << _FAN_BITS) + child
        return slots


def _sums(rows: Floats) -> Floats:
    sums: Floats = np.einsum("ij->i", rows)  # Several times faster than `sum` on short rows.
    return sums
