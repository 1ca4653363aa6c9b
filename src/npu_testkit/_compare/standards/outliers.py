"""Letting a share of the elements miss a bound."""

from __future__ import annotations

import math

import numpy as np

from npu_testkit._compare import arrays, elements, scale
from npu_testkit._compare.message import count_of
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standard import Bound, Verdict, allowed_count

_GROSS = 0.5  # an element that is off by half its size, or half the data's, has no correct bit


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
    """For a rule that puts no cap on its outliers, return a weakness if one is grossly wrong."""
    typical = max(scale.typical_magnitude(pair.expected), smallest_scale)
    for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
        errors = elements.distance(actual, expected, pair.dtype)
        gross = errors[errors > _GROSS * np.maximum(elements.magnitude(expected), typical)]
        if gross.size:
            return (Weakness("outlier", f"an outlier is grossly wrong: it is off by {gross.max():.3g}"),)
    return ()
