"""Accuracy rules that others have published. `npu_testkit.standards` gives each one's formula and source."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from npu_testkit._compare import arrays, dtypes, elements
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.message import count_of
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Bound, Standard, Verdict, allowed_count
from npu_testkit._compare.standards import fast_path
from npu_testkit._compare.standards.linear_bound import LinearBound
from npu_testkit._compare.standards.outliers import gross_outliers, judge_with_outliers

_Row = TypeVar("_Row")

# Every figure here is that of its source.
# Tables are keyed by mantissa bits: fp32, fp16, bf16, fp8 E4M3, fp8 E5M2; and by this for HiFloat32.
_HF32 = 11
_MERE_THRESHOLDS = {23: 2.0**-13, _HF32: 2.0**-11, 10: 2.0**-10, 7: 2.0**-7, 3: 2.0**-3, 2: 2.0**-2}
MIXED_REVISIONS = {  # rtol, atol, cap
    2: {
        23: (2.0**-10, 2.0**-16, 0.01),
        _HF32: (2.0**-9, 2.0**-10, 0.1),
        10: (2.0**-9, 2.0**-9, 0.1),
        7: (2.0**-6, 2.0**-6, 1.0),
        3: (2.0**-2, 2.0**-4, 1.0),
        2: (2.0**-1, 2.0**-3, 0.1),
    },
    3: {
        23: (2.0**-13, 2.0**-13, 0.01),
        _HF32: (2.0**-10, 2.0**-10, 0.1),
        10: (2.0**-10, 2.0**-10, 0.1),
        7: (2.0**-7, 2.0**-7, 0.1),
        3: (2.0**-3, 2.0**-3, 1.0),
        2: (2.0**-2, 2.0**-2, 1.0),
    },
}
LEVELS = {"L0": (10.0, 2.0, 2.0), "L1": (5.0, 1.5, 1.5), "L2": (2.0, 1.2, 1.2)}  # MARE, MERE, RMSE
_SMALL_VALUES = {23: (2.0**-14, 2.0**-30), 10: (2.0**-11, 2.0**-16), 7: (2.0**-8, 2.0**-16)}  # below, error above
_CANN_GUARD = 1e-7
_MIXED_OUTLIERS = 0.01
_MIXED_CAP_STEPS = 32
_THOUSANDTH = 1e-3


def _row(table: dict[int, _Row], dtype: DType, name: str, hf32: bool = False) -> _Row:
    bits = min(dtype.mantissa_bits, dtypes.FLOAT32.mantissa_bits)
    if bits not in table:
        raise ValueError(f"the {name} standard has no figures for {dtype.name}")
    return table[_HF32 if hf32 and dtype.bits >= 32 else bits]


def _errors(pair: Pair, side: Array) -> Iterator[tuple[Values, Values]]:
    """Yield one side's errors, and the magnitudes of the reference."""
    for values, expected in arrays.chunks(side, pair.expected, any_order=True):
        yield elements.distance(values, expected, pair.dtype), elements.magnitude(expected)


def _ratio(value: float, limit: float) -> float:
    if value == math.inf or (value and not limit):
        return math.inf
    return value / limit if value else 0.0


def _norm(sizes: Values, so_far: float) -> float:
    """Extend a Euclidean norm by more magnitudes, safe from overflow and underflow."""
    peak = float(sizes.max(initial=0))
    return math.hypot(so_far, peak * math.sqrt(np.square(sizes / peak).sum()) if 0 < peak < math.inf else peak)


@dataclass(frozen=True)
class _StepBound(Bound):
    steps: float
    dtype: DType

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        allowances = self.steps * dtypes.step_at(elements.magnitude(expected), self.dtype)
        return elements.share(elements.distance(actual, expected, self.dtype), allowances)


@dataclass(frozen=True)
class Ulp(Standard):
    steps: float
    outliers: float

    def _judge(self, pair: Pair) -> Verdict:
        rule = f"error <= {self.steps:g} ULP"
        rule += f", except for {100 * self.outliers:g}% of the elements" if self.outliers else ""
        return judge_with_outliers(pair, _StepBound(self.steps, pair.dtype), rule, self.outliers, math.inf)


@dataclass(frozen=True)
class RelativeRms(Standard):
    limit: float

    def _judge(self, pair: Pair) -> Verdict:
        error = reference = 0.0
        for errors, sizes in _errors(pair, pair.actual):
            error, reference = _norm(errors, error), _norm(sizes, reference)
        relative = _ratio(error, reference)
        rule = f"relative RMS error <= {self.limit:g}"
        problem = f"the relative RMS error is {relative:.3g}"
        return Verdict(relative <= self.limit, rule, _ratio(relative, self.limit), None, problem)


@dataclass(frozen=True)
class Cosine(Standard):
    minimum: float

    def _judge(self, pair: Pair) -> Verdict:
        rule = f"cosine similarity >= {self.minimum:.10g}"
        norms = [0.0, 0.0]
        for sides in self._finite_parts(pair):
            if sides is None:
                return Verdict(False, rule, math.inf, None, "an infinity or NaN is not matched")
            norms = [_norm(np.abs(values), norm) for norm, values in zip(norms, sides, strict=True)]
        if not all(norms):
            gap = 0.0 if norms[0] == norms[1] else math.inf
            return Verdict(not gap, rule, gap, None, "one side is all zeros")
        # 1 - cosine is half the squared distance between the unit vectors, which does not cancel near 1.
        apart = 0.0
        for first, second in filter(None, self._finite_parts(pair)):
            apart = _norm(np.abs(first / norms[0] - second / norms[1]), apart)
        gap = apart**2 / 2
        allowed = 1 - self.minimum + dtypes.FLOAT64.eps
        return Verdict(gap <= allowed, rule, gap / allowed, None, f"the cosine similarity is {1 - gap:.10g}")

    @staticmethod
    def _finite_parts(pair: Pair) -> Iterator[tuple[Values, Values] | None]:
        for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
            finite = np.isfinite(actual) & np.isfinite(dtypes.widen(expected))
            matched = not elements.distance(actual[~finite], expected[~finite], pair.dtype).any()
            yield (dtypes.widen(actual[finite]), dtypes.widen(expected[finite])) if matched else None


class ShareRule(Standard):
    """A rule that, among other things, lets only a share of the elements miss a linear bound."""

    @abstractmethod
    def _bound(self, pair: Pair) -> tuple[LinearBound, float]:
        """Return the bound, and the share."""

    def is_met(self, pair: Pair) -> bool:
        """Give the verdict alone, which for most failures is much faster."""
        bound, share = self._bound(pair)
        verdict = not bound.is_missed_by_more(pair, allowed_count(pair.size, share)) and self._judge(pair)
        return bool(verdict and verdict.passed and not verdict.weaknesses)


@dataclass(frozen=True)
class MereMare(ShareRule):
    threshold: float | None
    hf32: bool

    def _limit(self, pair: Pair) -> float:
        return self.threshold or _row(_MERE_THRESHOLDS, pair.dtype, "MERE/MARE", self.hf32)

    def _bound(self, pair: Pair) -> tuple[LinearBound, float]:
        return LinearBound(10 * self._limit(pair), 10 * self._limit(pair) * _CANN_GUARD, pair.dtype), 0.0

    def _judge(self, pair: Pair) -> Verdict:
        limit, (bound, _) = self._limit(pair), self._bound(pair)
        total = mare = 0.0
        for errors, sizes in _errors(pair, pair.actual):
            relative = errors / (sizes + _CANN_GUARD)
            total, mare = total + float(relative.sum()), max(mare, float(relative.max()))
        mere = total / pair.size
        rule = f"MERE < {limit:.3g} and MARE < {10 * limit:.3g}"
        used = max(mere / limit, mare / (10 * limit))
        return Verdict(used < 1, rule, used, bound, f"MERE is {mere:.3g} and MARE is {mare:.3g}")


@dataclass(frozen=True)
class MixedTolerance(ShareRule):
    revision: int
    hf32: bool

    def _figures(self, pair: Pair) -> tuple[float, float, float]:
        return _row(MIXED_REVISIONS[self.revision], pair.dtype, "mixed tolerance", self.hf32)

    def _bound(self, pair: Pair) -> tuple[LinearBound, float]:
        return LinearBound(*self._figures(pair)[:2], pair.dtype), _MIXED_OUTLIERS

    def _judge(self, pair: Pair) -> Verdict:
        rtol, atol, cap = self._figures(pair)
        off, worst, there = 0, 0.0, 0.0
        for actual, expected in fast_path.unclear_elements(pair, 0 if pair.measure else min(atol, cap), 0):
            errors, sizes = elements.distance(actual, expected, pair.dtype), elements.magnitude(expected)
            off += int(np.count_nonzero(errors > atol + rtol * sizes))
            if (peak := float(errors.max())) >= worst:
                smallest = float(sizes[errors == peak].min())  # a tie must not depend on the order of reading
                worst, there = peak, smallest if peak > worst else min(there, smallest)
        rounded = np.minimum(dtypes.round_to(np.array([there]), pair.dtype), pair.dtype.largest)
        cap = max(cap, _MIXED_CAP_STEPS * float(dtypes.step_at(rounded, pair.dtype)[0]))
        rule = f"error <= {rtol:.3g} * |{pair.names[1]}| + {atol:.3g} for 99% of the elements, and <= {cap:.3g} for all"
        used = max(off / pair.size / _MIXED_OUTLIERS, worst / cap)
        problem = count_of(off, pair.size) if worst <= cap else f"the largest error, {worst:.3g}, is over the cap"
        return Verdict(
            100 * off <= pair.size and worst <= cap, rule, used, LinearBound(rtol, atol, pair.dtype), problem
        )


@dataclass(frozen=True)
class DualThousandth(ShareRule):
    def _bound(self, pair: Pair) -> tuple[LinearBound, float]:
        reference = dtypes.FLOAT64 if pair.expected.dtype.bits == 64 else dtypes.FLOAT32
        guard = 2.0**-8 if pair.dtype.name == "bfloat16" else reference.eps
        below = math.nextafter(_THOUSANDTH, 0)
        return LinearBound(below, below * guard, pair.dtype), _THOUSANDTH

    def _judge(self, pair: Pair) -> Verdict:
        bound, share = self._bound(pair)
        return judge_with_outliers(pair, bound, "relative error < 0.001 for 99.9% of the elements", share, math.inf)


def _baseline_of(pair: Pair, name: str) -> Array:
    if pair.baseline is None:
        place = f" for {pair.path}" if pair.path else ""
        raise ValueError(
            f"standards.{name} needs baseline={place}: a trusted result at the precision of the actual one"
        )
    return pair.baseline


def _baseline_errors(pair: Pair, baseline: Array) -> Iterator[tuple[Values, Values]]:
    """Yield a baseline's errors. Where it is not finite it allows nothing."""
    for errors, sizes in _errors(pair, baseline):
        yield np.where(errors < np.inf, errors, 0), sizes


@dataclass(frozen=True)
class ThreeWay(Standard):
    level: str
    _needs_baseline = True

    def _judge(self, pair: Pair) -> Verdict:
        baseline = _baseline_of(pair, "three_way")
        small = _row(_SMALL_VALUES, pair.dtype, "three-way")
        own = self._metrics(_errors(pair, pair.actual), *small)
        others = self._metrics(_baseline_errors(pair, baseline), *small)
        others[-1] = max(others[-1], 1)
        names, limits = ("MARE", "MERE", "RMSE", "small-value errors"), (*LEVELS[self.level], 2.0)
        ratios = [_ratio(mine, theirs) for mine, theirs in zip(own, others, strict=True)]
        used = max(ratio / limit for ratio, limit in zip(ratios, limits, strict=True))
        rule = f"three-way {self.level}: " + ", ".join(f"{n} <= {v:g}x" for n, v in zip(names, limits, strict=True))
        problem = "against the baseline, " + ", ".join(f"{n} {v:.3g}x" for n, v in zip(names, ratios, strict=True))
        weaknesses = gross_outliers(pair, small[0]) if used <= 1 and own[-1] else ()
        return Verdict(used <= 1, rule, used, None, problem, weaknesses=weaknesses)

    @staticmethod
    def _metrics(runs: Iterator[tuple[Values, Values]], small_value: float, small_error: float) -> list[float]:
        """Return figures proportional to MARE, MERE and RMSE, and the count of errors among small values."""
        mare, total, small_count, norm = 0.0, 0.0, 0, 0.0
        for errors, sizes in runs:
            normal = (sizes >= small_value) | (errors == np.inf)
            relative = errors[normal] / (sizes[normal] + _CANN_GUARD)
            mare, total = max(mare, float(relative.max(initial=0))), total + float(relative.sum())
            norm = _norm(errors[normal], norm)
            small_count += int(np.count_nonzero(errors[~normal] > small_error))
        return [mare, total, norm, small_count]


@dataclass(frozen=True)
class NoWorseThanBaseline(Standard):
    times: float
    atol: float
    metric: str
    _needs_baseline = True

    def _judge(self, pair: Pair) -> Verdict:
        theirs = self._measure(_baseline_errors(pair, _baseline_of(pair, "no_worse_than_baseline")), pair.size)
        own, limit = self._measure(_errors(pair, pair.actual), pair.size), self.times * theirs + self.atol
        name = "largest" if self.metric == "max" else "RMS"
        rule = f"{name} error <= {self.times:g} * the baseline's + {self.atol:g}"
        bound = LinearBound(0, limit, pair.dtype) if self.metric == "max" else None
        problem = f"the {name} error is {own:.3g}, and the baseline's is {theirs:.3g}"
        return Verdict(own <= limit, rule, _ratio(own, limit), bound, problem)

    def _measure(self, runs: Iterator[tuple[Values, Values]], size: int) -> float:
        if self.metric == "max":
            return max(float(errors.max()) for errors, _ in runs)
        norm = 0.0
        for errors, _ in runs:
            norm = _norm(errors, norm)
        return norm / math.sqrt(size)
