"""The allowance for a result that misses its standard: being little worse than a baseline."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements, scale
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import DType, Values
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.rows import Scales
from npu_testkit._compare.standard import Bound, Verdict
from npu_testkit._compare.standards.linear import RMS_LIMIT

MULTIPLE = 4.0  # twice the factor that CANN's loosest level allows between two correct kernels, for small samples
_FREAK = 32.0  # a baseline error this many times the median is 21 deviations of normal noise: it is no rounding
_PEAK_TO_RMS = 4.0  # normal noise passes this in 1 element of 16000, so a higher peak says little of the others
_SAMPLE = 65536


@dataclass(frozen=True)
class _BaselineBound(Bound):
    """Errors are weighed against max(|expected|, scale), so those of huge values do not spread to the rest.

    The extra arrays are the baseline, the scales, and those of the standard's bound.
    """

    standard: Bound | None
    dtype: DType
    peak: float
    rms: float
    extras: tuple[Array, ...] = ()

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        return self.shares_at(self.peak, 1, actual, expected, *extras)

    def shares_at(self, level: float, limit: float, *sides: Values) -> Values:
        """Return the smaller of each error's share of the baseline's, and of `limit` times the standard's limit."""
        actual, expected, baseline, scales, *others = sides
        own = elements.distance(baseline, expected, self.dtype)
        own[own == np.inf] = 0
        limits = MULTIPLE * np.maximum(own, level * np.maximum(elements.magnitude(expected), scales))
        shares = elements.share(elements.distance(actual, expected, self.dtype), limits)
        if self.standard:
            shares = np.minimum(shares, self.standard.shares(actual, expected, *others) / limit)
        # The same overflow or NaN as the baseline's is no worse than it.
        shares[(shares == np.inf) & (elements.distance(actual, baseline) == 0)] = 1 / MULTIPLE
        return shares


def _measure(pair: Pair, standard: Bound | None, scales: Array) -> _BaselineBound:
    assert pair.baseline
    extras = pair.baseline, scales, *(standard.extras if standard else ())
    kept, stride, seen = np.empty(0), 1, 0
    for expected, baseline, typical in arrays.chunks(pair.expected, pair.baseline, scales, any_order=True):
        errors, sizes = elements.distance(baseline, expected, pair.dtype), elements.magnitude(expected)
        # Zeros on both sides, as after a ReLU, and masks say nothing of the noise in the rest.
        telling = (errors < np.inf) & ((errors > 0) | ((sizes > 0) & (sizes < _FREAK * typical)))
        noise = (errors / np.maximum(sizes, typical))[telling]
        kept = np.concatenate([kept, noise[-seen % stride :: stride]])
        seen += noise.size
        while kept.size > _SAMPLE:
            kept, stride = kept[::3], stride * 3
    if kept.size < 2:
        return _BaselineBound(standard, pair.dtype, 0.0, 0.0, extras)
    usual = kept[kept <= _FREAK * scale.lower_quantile(kept, 0.5)]
    peak = float(usual.max())
    rms = peak * math.sqrt(np.mean(np.square(usual / peak))) if peak else 0.0
    return _BaselineBound(standard, pair.dtype, min(peak, _PEAK_TO_RMS * rms), rms, extras)


def judge(pair: Pair, missed: Verdict) -> Verdict:
    """Judge a pair that missed its standard against the baseline's error, element by element and as a whole."""
    scales = Scales(pair.expected)
    typical, by_line = scales.floor or 1.0, scales.by_line()
    bound = _measure(pair, missed.bound, arrays.broadcast(typical if by_line is None else by_line, pair.expected.shape))
    rule = f"{missed.rule}, or {MULTIPLE:g} times the baseline's error (typically {bound.rms * typical:.2g})"
    largest = total = 0.0
    for sides in arrays.chunks(pair.actual, pair.expected, *bound.extras, any_order=True):
        largest = max(largest, float(bound.shares(*sides).max()))
        if largest > 1:
            return Verdict(False, rule, None, bound, "" if missed.bound else missed.problem)
        total += float(np.square(bound.shares_at(bound.rms, RMS_LIMIT, *sides)).sum())
    overall = math.sqrt(total / pair.size)
    if overall > 1:
        problem = f"the error as a whole is {overall:.3g} times what rounding or the baseline explains"
        return Verdict(False, rule, overall, bound, problem)
    return Verdict(True, rule, max(largest, overall), bound)
