"""Rules of the form |actual - expected| <= atol + rtol * |expected|: the default standard, and allclose."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements, scale
from npu_testkit._compare.dtypes import FP4, DType, Values, round_to, widen
from npu_testkit._compare.message import count_of, round_up
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standard import Bound, Standard, Verdict, allowed_count, is_all_zero, judge_integers
from npu_testkit._compare.standards import fast_path

_CLEARLY_WITHIN = 0.98  # closer to the limit than this, fp32 arithmetic is not trusted

# By mantissa bits: rtol, and atol as a share of the data's scale. 16-bit floats get two rounding steps. fp32 gets the
# error of 4096 additions in the worst order, since it accumulates in its own precision.
_DEFAULTS = {52: (2.0**-36, 2.0**-33), 23: (2.0**-16, 2.0**-13), 10: (2.0**-9, 2.0**-9), 7: (2.0**-6, 2.0**-6)}
_TORCH_DEFAULTS = {52: (1e-7, 1e-7), 23: (1.3e-6, 1e-5), 10: (1e-3, 1e-5), 7: (1.6e-2, 1e-5)}
RMS_LIMIT = 0.5
"""The limit on the root mean square of the elements' shares, which catches a small error in all of them."""


@dataclass(frozen=True)
class LinearBound(Bound):
    rtol: float
    atol: float
    dtype: DType

    def shares(self, actual: Values, expected: Values, baseline: Values | None = None) -> Values:
        allowances = self.atol + self.rtol * elements.magnitude(expected)
        return elements.share(elements.distance(actual, expected, self.dtype), allowances)

    @property
    def _hides_fp32_rounding(self) -> bool:
        """Whether rounding the reference to fp32 moves a share by less than 0.004."""
        return self.rtol >= 2.0**-16 and self.atol >= 2.0**-126

    def clears(self, pair: Pair, share: float = 1.0) -> bool:
        """Tell whether a cheap screen finds every element within this share of its allowance. False proves nothing."""
        rtol, atol = share * self.rtol, share * self.atol
        one_step = rtol >= self.dtype.eps and atol >= self.dtype.smallest_step
        return next(fast_path.suspects(pair, atol, rtol, one_step=one_step), None) is None

    def is_missed_by_more(self, pair: Pair, allowed: int) -> bool:
        """Tell whether more than `allowed` elements are over this bound, reading no further than it takes."""
        for actual, expected in fast_path.suspects(pair, self.atol, self.rtol):
            allowed -= int(np.count_nonzero(self.shares(actual, expected) > 1))
            if allowed < 0:
                return True
        return False

    def squared_shares(self, actual: Values, expected: Values) -> tuple[Values, float]:
        """Return the squares of `shares` and their maximum, in the data's own precision where that is enough."""
        if actual.dtype.kind == expected.dtype.kind == "f":
            reference = expected.astype(actual.dtype, copy=False) if self._hides_fp32_rounding else expected
            allowances = np.abs(reference)
            allowances *= self.rtol
            allowances += self.atol
            squares = actual - reference
            squares /= allowances
            squares *= squares
            if (largest := float(squares.max())) <= _CLEARLY_WITHIN:
                return squares, largest
        squares = np.square(self.shares(actual, expected))
        return squares, float(squares.max())

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        if worst_share == math.inf or self.rtol * worst_share >= 1:
            return {"rtol": 0, "atol": round_up(largest_error)}
        factor = max(worst_share, 1)
        return {"rtol": round_up(self.rtol * factor), "atol": round_up(self.atol * factor)}


def default_bound(dtype: DType, typical: float) -> LinearBound:
    if dtype.bits > 8:
        rtol, of_scale = _DEFAULTS[dtype.mantissa_bits]
        return LinearBound(rtol, of_scale * typical + 2 * dtype.smallest_step, dtype)
    if dtype is FP4:  # one step can double a value, so it gets only the error of rounding to nearest
        return LinearBound(0.2, dtype.smallest_step / 2, dtype)
    # Two steps of so coarse a type would let a value halve. Its sums are made in a wider one.
    return LinearBound(min(dtype.eps, 0.34), 2.0**-6 * typical + dtype.smallest_step, dtype)


@dataclass(frozen=True)
class Default(Standard):
    def _judge(self, pair: Pair) -> Verdict:
        typical = scale.typical_magnitude(pair.expected)
        bound = default_bound(pair.dtype, typical)
        rule = (
            f"error <= {bound.rtol:.2g} * |{pair.names[1]}| + {bound.atol:.2g} (default, for a scale of {typical:.3g})"
        )
        # Only at so small a scale can the allowance for subnormal values cover the data itself.
        if typical <= 2 * bound.atol and is_all_zero(pair.actual) and not is_all_zero(pair.expected):
            problem = f"{pair.names[0]} is all zeros, and {pair.names[1]} is not"
            return Verdict(False, rule, math.inf, LinearBound(0, 0, pair.dtype), problem)
        if not pair.measure and bound.clears(pair, RMS_LIMIT):
            return Verdict(True, rule, None, bound)
        largest = total = 0.0
        for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
            squares, peak = bound.squared_shares(actual, expected)
            if peak > 1:
                notes = () if typical else (f"{pair.names[1]} has no scale to follow: give atol and rtol, or baseline",)
                return Verdict(False, rule, None, bound, notes=notes)
            largest = max(largest, peak)
            total += float(np.einsum("i->", squares))  # several times faster than sum()
        overall = math.sqrt(total / pair.size) / RMS_LIMIT if pair.dtype.bits > 8 else 0.0
        if overall > 1:
            problem = f"the error as a whole is {overall:.3g} times what rounding explains"
            return Verdict(False, rule, overall, bound, problem)
        return Verdict(True, rule, max(math.sqrt(largest), overall), bound)

    def _zeros_would_pass(self, pair: Pair) -> bool:
        return False

    def __repr__(self) -> str:
        return "standards.default()"


@dataclass(frozen=True)
class AllClose(Standard):
    rtol: float | None
    atol: float | None
    outliers: float = 0.0
    outlier_atol: float = 0.0
    integer_atol: int = 0

    def _judge(self, pair: Pair) -> Verdict:
        rtol, atol = self.rtol, self.atol
        if rtol is None or atol is None:
            rtol, atol = _TORCH_DEFAULTS.get(pair.dtype.mantissa_bits, (0.0, 0.0))
        bound = LinearBound(rtol, atol, pair.dtype)
        rule = f"error <= {rtol:g} * |{pair.names[1]}| + {atol:g}"
        if self.outliers:
            rule += f", but for {100 * self.outliers:g}% of the elements, whose error is <= {self.outlier_atol:g}"
            return judge_with_outliers(pair, bound, rule, self.outliers, self.outlier_atol)
        if not pair.measure and bound.clears(pair):
            return Verdict(True, rule, None, bound)
        largest = 0.0
        for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
            largest = max(largest, bound.squared_shares(actual, expected)[1])
            if largest > 1:
                return Verdict(False, rule, None, bound)
        return Verdict(True, rule, math.sqrt(largest), bound)

    def _judge_integers(self, pair: Pair) -> Verdict:
        verdict = judge_integers(pair, self.integer_atol)
        verdict.notes = ("rtol and atol apply to floats only; see integer_atol of standards.allclose",)
        return verdict


def judge_with_outliers(pair: Pair, bound: Bound, rule: str, outliers: float, cap: float) -> Verdict:
    """Let a share of the elements miss a bound, each by a finite error of at most `cap`."""
    off, largest_share, largest_outlier = 0, 0.0, 0.0
    for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
        shares = bound.shares(actual, expected)
        over = shares > 1
        off += int(np.count_nonzero(over))
        largest_share = max(largest_share, float(shares.max()))
        errors = elements.distance(actual[over], expected[over], pair.dtype)
        largest_outlier = max(largest_outlier, float(errors.max(initial=0)))
    allowed = allowed_count(pair.size, outliers)
    if not off or not allowed:
        return Verdict(not off, rule, largest_share, bound)
    if off > allowed:
        return Verdict(False, rule, None, bound, f"{count_of(off, pair.size)}, and {allowed} may be")
    if largest_outlier > cap or largest_outlier == math.inf:
        return Verdict(False, rule, None, bound, f"{count_of(off, pair.size)}, by more than an outlier may be")
    weaknesses = gross_outliers(pair) if cap == math.inf else ()
    return Verdict(True, rule, max(off / allowed, largest_outlier / cap), bound, weaknesses=weaknesses)


def gross_outliers(pair: Pair, smallest_scale: float = 0.0) -> tuple[Weakness, ...]:
    """For a rule that puts no cap on its outliers, return a weakness if one is off by half the data's scale."""
    typical = max(scale.typical_magnitude(pair.expected), smallest_scale)
    for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
        errors = elements.distance(actual, expected, pair.dtype)
        gross = errors[2 * errors > np.maximum(elements.magnitude(expected), typical)]
        if gross.size:
            return (
                Weakness("outlier", f"a grossly wrong element, off by {gross.max():.3g}, was excused as an outlier"),
            )
    return ()


@dataclass(frozen=True)
class _ExactBound(Bound):
    dtype: DType

    def shares(self, actual: Values, expected: Values, baseline: Values | None = None) -> Values:
        rounded = round_to(widen(expected), self.dtype) if expected.dtype.kind in "fc" else expected
        errors = np.minimum(elements.distance(actual, rounded), elements.distance(actual, expected))
        return elements.share(errors, 0)


@dataclass(frozen=True)
class Exact(Standard):
    def _judge(self, pair: Pair) -> Verdict:
        bound = _ExactBound(pair.dtype)
        passed = all(
            (actual.dtype == expected.dtype and np.array_equal(actual, expected))
            or not bound.shares(actual, expected).any()
            for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True)
        )
        return Verdict(passed, "values must be equal", 0.0 if passed else None, bound)
