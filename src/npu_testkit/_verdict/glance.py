"""The cheap test of a result that is so near another that no run could show a fault."""

from __future__ import annotations

import math

import numpy as np
import torch

from npu_testkit._compare.dtypes import Values
from npu_testkit._compare.limits import typical_magnitude
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import thresholds
from npu_testkit._verdict.measures import as_rows
from npu_testkit._verdict.thresholds import FEWEST, GLANCE, SHORTEST_LINE, rounding

_SAMPLE = 2**12
_BLOCK = 2**16  # elements: a few such arrays stay in the processor's cache
_COARSEST = 2.0**-7  # of the typical value: subnormal values whose steps are longer have fewer bits than bf16
_HEAVIEST = 2.0  # times the typical value: a heavier line may hold masks, which must lend nothing to the rest


def is_rounded(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """No result can be better. A sample nearly always says no, and one of zeros may hide an underflow."""
    pairs = [(sample(actual, 1024), sample(expected, 1024))] if actual.numel() > _SAMPLE else []
    pairs.append((actual, expected))
    is_same = all(same_bits(got, wanted.to(got.dtype), any_nan=True) for got, wanted in pairs)
    return is_same and (any((got != 0).any() for got, _ in pairs) or not (expected != 0).any())


def is_near(actual: torch.Tensor, expected: torch.Tensor, slack: float = 1.0) -> bool:
    """Tell whether the errors are about one rounding, with no lean, in every row, column and range of sizes."""
    deviation = thresholds.DEVIATION * rounding(actual.dtype)
    if actual.is_complex():
        actual, expected = (torch.view_as_real(each).flatten(-min(each.dim() + 1, 2)) for each in (actual, expected))
    if not deviation or not (scale := typical_magnitude(expected)):
        return False
    form = torch.finfo(actual.dtype)
    least = form.tiny * form.eps / deviation / scale
    slack = slack * (thresholds.WIDE_SLACK if actual.itemsize > 2 else 1)
    cancelling = min(thresholds.CANCELLING / deviation, 1) * (actual.itemsize > 2)
    got, wanted = (sample(each, _SAMPLE).double().numpy() / scale for each in (actual, expected))
    with np.errstate(all="ignore"):
        is_even = least * deviation < _COARSEST and _is_even(got - wanted, wanted, deviation, least + cancelling, slack)
        return is_even and _is_small(as_rows(actual), as_rows(expected), scale, deviation * slack, least)


def _is_even(errors: Values, wanted: Values, deviation: float, least: float, slack: float) -> bool:
    """Small values may take errors from large neighbours, but only as many as cancel by chance."""
    sizes, outwards = np.abs(wanted), errors * np.copysign(1, wanted)
    relative, leaning = outwards / (sizes + least), outwards / np.maximum(sizes, max(least, 1 / 2))
    spread, counts = np.minimum(np.abs(relative), 1 / 4), (sizes > 0) & ~np.isnan(leaning)
    lost = np.sign(relative[(spread > 1 / 8) & counts])  # as in a tail that is cut off
    return bool(
        spread[spread > 0].sum() <= thresholds.SPREAD * deviation * slack**2 * len(errors)
        and abs(lost.sum()) <= thresholds.REPEATED * math.sqrt(len(lost))
        and abs(leaning[counts].sum()) / deviation <= len(errors) / 2 + 2 * math.sqrt(len(errors))
    )


def _in_its_units(squares: Values, scale: float, dtype: torch.dtype) -> Values:
    """In fp32 a light line may be what is left of typical terms, unless it is in other units."""
    lost = np.minimum(squares * thresholds.UNITS_APART**2, (scale / 2) ** 2)
    return np.maximum(squares, lost) if dtype.itemsize > 2 else squares


def _is_small(actual: torch.Tensor, expected: torch.Tensor, scale: float, deviation: float, least: float) -> bool:
    """numpy costs less for each call than torch, and its `einsum` sums faster than its `sum`."""
    (rows, columns), form, dtype = actual.shape, actual.dtype, torch.promote_types(actual.dtype, torch.float32)
    if not 1e-6 < scale < 1e9:  # squares would leave the range of fp32
        actual, expected, scale = actual.to(dtype) / scale, expected / scale, 1
    floor, heaviest = max(least**2, 1e-24) * scale**2, (_HEAVIEST * scale) ** 2
    some = np.square(expected[:: rows // 64 | 1].to(dtype).numpy())
    by_column = np.full(1, heaviest * (columns >= SHORTEST_LINE), some.dtype)
    if rows >= SHORTEST_LINE:
        some[~np.isfinite(some)] = 0
        by_column = np.minimum(np.einsum("rc->c", some) / len(some), heaviest)
    in_row, in_column = ((deviation * (GLANCE.element if n < FEWEST else GLANCE.line)) ** 2 for n in (columns, rows))
    at_once, column_sums = max(_BLOCK // columns, 1), np.zeros(columns, some.dtype)
    by_column = _in_its_units(by_column + floor, scale, form)
    for start in range(0, rows, at_once):
        got, wanted = (each[start : start + at_once].to(dtype).numpy() for each in (actual, expected))
        shares, sizes = wanted - got, np.square(wanted)
        shares *= shares
        if not math.isfinite((row_sums := np.einsum("rc->r", sizes)).sum()):
            agreed = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            shares[np.isinf(sizes)] = math.nan
            shares[agreed] = sizes[agreed] = 0
            row_sums = np.einsum("rc->r", sizes)
        by_row = _in_its_units(row_sums[:, None] / columns + floor, scale, form)
        sizes += np.minimum(by_row, by_column) if columns >= SHORTEST_LINE else by_column
        shares /= sizes
        worst_row = np.einsum("rc->r", shares).max() / columns
        if not (shares.max() <= (GLANCE.element * deviation) ** 2 and worst_row <= in_row):
            return False
        column_sums += np.einsum("rc->c", shares)
    return bool(column_sums.mean() / rows <= (GLANCE.whole * deviation) ** 2 and column_sums.max() / rows <= in_column)
