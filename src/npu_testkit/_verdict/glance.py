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
    got, wanted = sample(actual, 1024), sample(expected, 1024)
    if not same_bits(got, wanted.to(got.dtype), any_nan=True):
        return False
    is_same = same_bits(actual, expected.to(actual.dtype), any_nan=True)
    return is_same and bool((got != 0).any() or (actual != 0).any() or not (expected != 0).any())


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
    relative = np.nan_to_num(outwards / (sizes + least)).clip(-1 / 4, 1 / 4)
    leaning = np.nansum(outwards * (sizes > 0) / (sizes.clip(min=max(least, 1 / 2)) * deviation)) / len(errors)
    lost = np.sign(relative[(np.abs(relative) > 1 / 8) & (sizes > 0)])  # as in a tail that is cut off
    is_spread = np.abs(relative).mean() <= thresholds.SPREAD * deviation * slack**2
    is_lost = abs(lost.sum()) > thresholds.REPEATED * math.sqrt(len(lost))
    return bool(is_spread and not is_lost and abs(leaning) <= 1 / 2 + 2 / math.sqrt(len(errors)))


def _in_its_units(squares: torch.Tensor, scale: float, dtype: torch.dtype) -> torch.Tensor:
    """In fp32 a light line may be what is left of typical terms, unless it is in other units."""
    lost = (squares * thresholds.UNITS_APART**2).clamp(max=(scale / 2) ** 2)
    return squares.maximum(lost) if dtype.itemsize > 2 else squares


def _is_small(actual: torch.Tensor, expected: torch.Tensor, scale: float, deviation: float, least: float) -> bool:
    (rows, columns), form, dtype = actual.shape, actual.dtype, torch.promote_types(actual.dtype, torch.float32)
    if not 1e-6 < scale < 1e9:  # squares would leave the range of fp32
        actual, expected, scale = actual.to(dtype) / scale, expected / scale, 1
    floor, heaviest = max(least**2, 1e-24) * scale**2, (_HEAVIEST * scale) ** 2
    by_column = torch.full((), heaviest * (columns >= SHORTEST_LINE), dtype=dtype, device="cpu")
    if rows >= SHORTEST_LINE:
        by_column = expected[:: rows // 64 | 1].to(dtype).square().nan_to_num_(0, 0).mean(0).clamp(max=heaviest)
    in_row, in_column = ((deviation * (GLANCE.element if n < FEWEST else GLANCE.line)) ** 2 for n in (columns, rows))
    at_once, column_sums = max(_BLOCK // columns, 1), torch.zeros(columns, device="cpu")
    by_column = _in_its_units(by_column + floor, scale, form)
    for got, wanted in zip(actual.split(at_once), (part.to(dtype) for part in expected.split(at_once)), strict=True):
        shares, sizes = (wanted - got).square_(), wanted.square()
        if not math.isfinite((by_row := sizes.mean(1, True)).sum()):
            agreed = (got == wanted) | (got.isnan() & wanted.isnan())
            shares = shares.masked_fill_(sizes.isinf(), math.nan).masked_fill_(agreed, 0)
            by_row = sizes.masked_fill_(agreed, 0).mean(1, True)
        by_row = _in_its_units(by_row + floor, scale, form)
        shares /= sizes.add_(by_row.minimum(by_column) if columns >= SHORTEST_LINE else by_column)
        if not (float(shares.amax()) <= (GLANCE.element * deviation) ** 2 and float(shares.mean(1).amax()) <= in_row):
            return False
        column_sums += shares.sum(0)
    means = column_sums / rows
    return float(means.mean()) <= (GLANCE.whole * deviation) ** 2 and float(means.max()) <= in_column
