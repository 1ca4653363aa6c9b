"""The bound |actual - expected| <= atol + rtol * |expected|, on which several standards build."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.message import round_up
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import CLEARLY, Bound
from npu_testkit._compare.standards import fast_path

_RUN = 2 * arrays.CHUNK


@dataclass(frozen=True)
class LinearBound(Bound):
    """If there is an extra array, it holds the atol of each element, and `atol` is the largest of them."""

    rtol: float
    atol: float
    dtype: DType
    extras: tuple[Array, ...] = ()

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        limits = (extras[0] if extras else self.atol) + self.rtol * elements.magnitude(expected)
        return elements.share(elements.distance(actual, expected, self.dtype), limits)

    def rough_limits(self, actual: Values, sizes: Values, *extras: Values) -> Values:
        limits: Values = sizes * self.rtol
        limits += extras[0] if extras else self.atol
        return limits

    def is_missed_by_more(self, pair: Pair, allowed: int) -> bool:
        """Tell whether more than `allowed` elements are over this bound, reading no further than it takes."""
        for actual, expected in fast_path.unclear_elements(pair, self.atol, self.rtol):
            allowed -= int(np.count_nonzero(self.shares(actual, expected) > 1))
            if allowed < 0:
                return True
        return False

    def measure(self, pair: Pair, enough: float = 1.0) -> tuple[float, float]:
        """Return the largest share and the root mean square of all, stopping at a share above 1.

        If the pair need not be measured, and no share is above `enough`, both figures may be 0.
        """
        if not (pair.measure or self.extras):
            if (unclear := self.first_unclear(pair, enough)) is None:
                return 0.0, 0.0
            if self.shares(*unclear).max() > 1:
                return math.inf, math.inf
        largest = total = 0.0
        for sides in arrays.chunks(pair.actual, pair.expected, *self.extras, any_order=True, limit=_RUN):
            squares, peak = self._squared_shares(*sides)
            if peak > 1:
                return math.inf, math.inf
            largest = max(largest, peak)
            total += float(np.einsum("i->", squares))  # several times faster than sum()
        return math.sqrt(largest), math.sqrt(total / pair.size)

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        if worst_share == math.inf or self.rtol * worst_share >= 1 or self.extras:
            return {"rtol": 0, "atol": round_up(largest_error)}
        factor = max(worst_share, 1)
        return {"rtol": round_up(self.rtol * factor), "atol": round_up(self.atol * factor)}

    def first_unclear(self, pair: Pair, share: float) -> tuple[Values, Values] | None:
        """Return the first elements that the fast path cannot place within this share of their limits, if any."""
        rtol, atol = share * self.rtol, share * self.atol
        one_step = rtol >= self.dtype.eps and atol >= self.dtype.smallest_step
        return next(fast_path.unclear_elements(pair, atol, rtol, one_step=one_step), None)

    def _squared_shares(self, actual: Values, expected: Values, *extras: Values) -> tuple[Values, float]:
        """Return the squares of `shares` and their maximum, in the data's own precision where that is enough."""
        if not actual.dtype.kind == expected.dtype.kind == "f":
            squares = np.square(self.shares(actual, expected, *extras))
            return squares, float(squares.max())
        # Rounding the reference to fp32 then moves a share by 2^-24 / 2^-16 at most, far less than 1 - CLEARLY.
        may_round = self.rtol >= 2.0**-16 and (extras[0].min() if extras else self.atol) >= 2.0**-126
        reference = expected.astype(actual.dtype, copy=False) if may_round else expected
        squares = actual - reference
        squares /= self.rough_limits(actual, np.abs(reference), *extras)
        squares *= squares
        if (largest := squares.item(squares.argmax())) <= CLEARLY:
            return squares, largest
        unclear = np.flatnonzero(~(squares <= CLEARLY) & (actual != expected))
        exact = np.square(self.shares(*(side[unclear] for side in (actual, expected, *extras))))
        squares = np.fmin(squares, actual != expected)  # equal infinities gave NaN
        squares[unclear] = exact
        return squares, max(float(exact.max(initial=0)), float(squares.max()))
