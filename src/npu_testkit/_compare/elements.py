"""Errors of single elements, in arithmetic wide enough to add no error of its own."""

from __future__ import annotations

import numpy as np

from npu_testkit._compare.dtypes import DType, Values, round_to, widen


def integer_distance(first: Values, second: Values) -> Values:
    """Return |first - second| without wrapping, and without going through floats."""
    if np.promote_types(first.dtype, second.dtype).kind not in "biu":
        distances: Values = np.abs(first.astype(object) - second.astype(object))
        return distances
    # The true distance fits 64 unsigned bits, so the wrap of the two casts cancels.
    return np.maximum(first, second).astype(np.uint64) - np.minimum(first, second).astype(np.uint64)


def distance(actual: Values, expected: Values, dtype: DType | None = None) -> Values:
    """Return |actual - expected|: 0 for NaN against NaN and for equal infinities, infinite for any other such pair.

    Given the dtype of `actual`, an expected value that overflows in it counts as that infinity.
    """
    if actual.dtype.kind not in "fc" and expected.dtype.kind not in "fc":
        return integer_distance(actual, expected).astype(np.float64)
    errors: Values = np.abs(widen(actual) - widen(expected)).astype(np.float64, copy=False)
    if errors.max(initial=0) < np.inf:
        return errors
    odd = np.flatnonzero(~np.isfinite(errors))
    first, second = widen(actual[odd]), widen(expected[odd])
    if dtype is not None and dtype.inexact:
        second = round_to(second, dtype)
    errors[odd] = np.where((first == second) | (np.isnan(first) & np.isnan(second)), 0, np.inf)
    return errors


def magnitude(values: Values) -> Values:
    """Return |values| as fp64, with 0 for what is not finite, so that an infinity buys no allowance."""
    sizes: Values = np.abs(widen(values)).astype(np.float64, copy=False)
    if not sizes.max(initial=0) < np.inf:
        sizes[~np.isfinite(sizes)] = 0
    return sizes


def share(errors: Values, allowances: Values | float) -> Values:
    """Return errors as shares of their allowances. No error is within even none; an infinite one is within no bound."""
    shares: Values = errors / allowances
    if np.isnan(shares.max(initial=0)):
        undefined = np.isnan(shares)
        shares[undefined] = errors[undefined]
    return shares
