"""The allowance for a result that misses its standard: being little worse than a baseline."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements, scale
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Bound, Verdict
from npu_testkit._compare.standards.linear import RMS_LIMIT

MULTIPLE = 4.0
_FREAK = 32.0  # a baseline error this many times the median is a freak, and excuses only its own element
_PEAK_TO_RMS = 4.0
_SAMPLE = 65536


@dataclass(frozen=True)
class _BaselineBound(Bound):
    """Errors are weighed against max(|expected|, typical), so those of huge values do not spread to the rest."""

    standard: Bound | None
    dtype: DType
    typical: float
    peak: float
    rms: float

    def shares(self, actual: Values, expected: Values, baseline: Values | None = None) -> Values:
        assert baseline is not None
        return self.shares_at(self.peak, 1, actual, expected, baseline)

    def shares_at(self, level: float, limit: float, actual: Values, expected: Values, baseline: Values) -> Values:
        """Return the smaller of each error's share of the baseline's, and of `limit` times the standard's allowance."""
        own = elements.distance(baseline, expected, self.dtype)
        own[own == np.inf] = 0
        allowances = MULTIPLE * np.maximum(own, level * np.maximum(elements.magnitude(expected), self.typical))
        shares = elements.share(elements.distance(actual, expected, self.dtype), allowances)
        if self.standard:
            shares = np.minimum(shares, self.standard.shares(actual, expected) / limit)
        # The same overflow or NaN as the baseline's is no worse than it.
        shares[(shares == np.inf) & (elements.distance(actual, baseline) == 0)] = 1 / MULTIPLE
        return shares


def _measure(pair: Pair, standard: Bound | None) -> _BaselineBound:
    assert pair.baseline
    typical = scale.typical_magnitude(pair.expected) or 1.0
    kept, stride, seen = np.empty(0), 1, 0
    for baseline, expected in arrays.chunks(pair.baseline, pair.expected, any_order=True):
        errors, sizes = elements.distance(baseline, expected, pair.dtype), elements.magnitude(expected)
        # Zeros on both sides, as after a ReLU, and masks say nothing of the noise in the rest.
        telling = (errors < np.inf) & ((errors > 0) | ((sizes > 0) & (sizes < _FREAK * typical)))
        noise = (errors / np.maximum(sizes, typical))[telling]
        kept = np.concatenate([kept, noise[-seen % stride :: stride]])
        seen += noise.size
        while kept.size > _SAMPLE:
            kept, stride = kept[::3], stride * 3
    if kept.size < 2:
        return _BaselineBound(standard, pair.dtype, typical, 0.0, 0.0)
    usual = kept[kept <= _FREAK * scale.lower_quantile(kept, 0.5)]
    peak = float(usual.max())
    rms = peak * math.sqrt(np.mean(np.square(usual / peak))) if peak else 0.0
    return _BaselineBound(standard, pair.dtype, typical, min(peak, _PEAK_TO_RMS * rms), rms)


def judge(pair: Pair, missed: Verdict) -> Verdict:
    """Judge a pair that missed its standard against the baseline's error, element by element and as a whole."""
    assert pair.baseline
    bound = _measure(pair, missed.bound)
    rule = f"{missed.rule}, or {MULTIPLE:g} times the baseline's error (typically {bound.rms * bound.typical:.2g})"
    largest = total = 0.0
    for sides in arrays.chunks(pair.actual, pair.expected, pair.baseline, any_order=True):
        largest = max(largest, float(bound.shares(*sides).max()))
        if largest > 1:
            return Verdict(False, rule, None, bound, "" if missed.bound else missed.problem)
        total += float(np.square(bound.shares_at(bound.rms, RMS_LIMIT, *sides)).sum())
    overall = math.sqrt(total / pair.size)
    if overall > 1:
        problem = f"the error as a whole is {overall:.3g} times what rounding or the baseline explains"
        return Verdict(False, rule, overall, bound, problem)
    return Verdict(True, rule, max(largest, overall), bound)
