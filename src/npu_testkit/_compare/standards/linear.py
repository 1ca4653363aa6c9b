"""Rules of the form |actual - expected| <= atol + rtol * |expected|: the default standard, allclose and exact."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements, scale
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import FP4, DType, Values, round_to, widen
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.rows import Scales
from npu_testkit._compare.standard import Bound, Standard, Verdict, is_all_zero, judge_integers
from npu_testkit._compare.standards import fast_path
from npu_testkit._compare.standards.linear_bound import LinearBound
from npu_testkit._compare.standards.outliers import judge_with_outliers

# By mantissa bits: rtol, and atol as a share of the data's scale. 16-bit floats get two rounding steps. fp32 gets the
# error of 4096 additions in the worst order, since it accumulates in its own precision. fp64 gets 2^-20 of that.
_FIGURES = {52: (2.0**-36, 2.0**-33), 23: (2.0**-16, 2.0**-13), 10: (2.0**-9, 2.0**-9), 7: (2.0**-6, 2.0**-6)}
_TORCH_DEFAULTS = {52: (1e-7, 1e-7), 23: (1.3e-6, 1e-5), 10: (1e-3, 1e-5), 7: (1.6e-2, 1e-5)}

RMS_LIMIT = 0.5
"""The limit on the root mean square of the elements' shares: any one may be two steps off, but all only one."""


def figures(dtype: DType) -> tuple[float, float, float]:
    """Return rtol, atol as a share of the scale, and the atol that subnormal values need besides."""
    if dtype.bits > 8:
        return *_FIGURES[dtype.mantissa_bits], 2 * dtype.smallest_step
    if dtype is FP4:  # one step can double a value, so it gets only the error of rounding to nearest: 4 for 5
        return 0.2, 0.0, dtype.smallest_step / 2
    # Two steps of so coarse a type would let a value halve, so it gets one, and a third at most. It is summed in bf16.
    return min(dtype.eps, 0.34), _FIGURES[7][1], dtype.smallest_step


def default_bound(pair: Pair, typical: float, by_line: Values | None = None) -> LinearBound:
    rtol, of_scale, least = figures(pair.dtype)
    if by_line is None:
        return LinearBound(rtol, of_scale * typical + least, pair.dtype)
    atols = of_scale * by_line + least
    return LinearBound(rtol, float(atols.max()), pair.dtype, (arrays.broadcast(atols, pair.expected.shape),))


@dataclass(frozen=True)
class Default(Standard):
    def _judge(self, pair: Pair) -> Verdict:
        usual = scale.usual_values(pair.expected)
        if not pair.measure and pair.size <= fast_path.SMALL and _clears_at(pair, usual.low):
            return Verdict(True, "default")  # for a small array, reading the rows would cost more than the rest
        scales = Scales(pair.expected, usual)
        if not (scales.uneven and pair.measure):
            verdict = _judge_at(pair, scales.floor)  # a pass at the floor is one at any larger scale
            if verdict.passed:
                return verdict
        by_line = scales.by_line()
        return verdict if by_line is None and not scales.uneven else _judge_at(pair, scales.floor, by_line)

    def _plainly_passes(self, small: fast_path.SmallPair) -> bool:
        if not small.dtype.inexact:
            return small.is_within(0, 0)
        rtol, of_scale, _ = figures(small.dtype)
        lowest = scale.usual_values(Array(small.second, small.second_dtype, decoded=True)).low
        return small.is_within(RMS_LIMIT * of_scale * lowest, RMS_LIMIT * rtol)

    def _zeros_would_pass(self, pair: Pair) -> bool:
        return False

    def __repr__(self) -> str:
        return "standards.default()"


def _clears_at(pair: Pair, lowest: float) -> bool:
    return default_bound(pair, lowest).first_unclear(pair, RMS_LIMIT) is None and not is_all_zero(pair.actual)


def _judge_at(pair: Pair, floor: float, by_line: Values | None = None) -> Verdict:
    lowest = default_bound(pair, floor)
    bound = lowest if by_line is None else default_bound(pair, floor, by_line)
    atols, scales = f"{lowest.atol:.2g}", f"{floor:.3g}"
    if by_line is not None:
        atols += f" to {bound.atol:.2g}"
        scales += f" to {by_line.max():.3g}, by {'row' if by_line.shape[-1] == 1 else 'column'}"
    rule = f"error <= {bound.rtol:.2g} * |{pair.names[1]}| + {atols} (default, for a scale of {scales})"
    # Only at so small a scale can the limit for subnormal values cover the data itself.
    if floor <= 2 * lowest.atol and is_all_zero(pair.actual) and not is_all_zero(pair.expected):
        problem = f"{pair.names[0]} is all zeros, and {pair.names[1]} is not"
        return Verdict(False, rule, math.inf, LinearBound(0, 0, pair.dtype), problem)
    largest, overall = bound.measure(pair, RMS_LIMIT)
    if largest > 1:
        notes = () if floor else (f"{pair.names[1]} has no scale to follow: give atol and rtol, or baseline",)
        return Verdict(False, rule, None, bound, notes=notes)
    overall = overall / RMS_LIMIT if pair.dtype.bits > 8 else 0.0
    if overall > 1:
        problem = f"the error as a whole is {overall:.3g} times what rounding explains"
        return Verdict(False, rule, overall, bound, problem)
    return Verdict(True, rule, max(largest, overall) if pair.measure else None, bound)


@dataclass(frozen=True)
class AllClose(Standard):
    rtol: float | None
    atol: float | None
    outliers: float = 0.0
    outlier_atol: float = 0.0
    integer_atol: int = 0

    def _tolerances(self, dtype: DType) -> tuple[float, float]:
        if self.rtol is None or self.atol is None:
            return _TORCH_DEFAULTS.get(dtype.mantissa_bits, (0.0, 0.0))
        return self.rtol, self.atol

    def _plainly_passes(self, small: fast_path.SmallPair) -> bool:
        if self.outliers or not small.dtype.inexact:
            return False
        rtol, atol = self._tolerances(small.dtype)
        return rtol < 1 and small.is_within(atol, rtol) and fast_path.has_more_above(small.second, atol / (1 - rtol), 0)

    def _judge(self, pair: Pair) -> Verdict:
        rtol, atol = self._tolerances(pair.dtype)
        bound = LinearBound(rtol, atol, pair.dtype)
        rule = f"error <= {rtol:g} * |{pair.names[1]}| + {atol:g}"
        if self.outliers:
            rule += f", except for {100 * self.outliers:g}% of the elements, whose error is <= {self.outlier_atol:g}"
            return judge_with_outliers(pair, bound, rule, self.outliers, self.outlier_atol)
        largest, _ = bound.measure(pair)
        return Verdict(largest <= 1, rule, largest if pair.measure and largest <= 1 else None, bound)

    def _judge_integers(self, pair: Pair) -> Verdict:
        verdict = judge_integers(pair, self.integer_atol)
        verdict.notes = ("rtol and atol apply to floats only; see integer_atol of standards.allclose",)
        return verdict


@dataclass(frozen=True)
class _ExactBound(Bound):
    dtype: DType

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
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
