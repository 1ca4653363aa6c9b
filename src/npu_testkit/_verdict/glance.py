"""The cheap test of a result that is so near another that no run could show a fault."""

from __future__ import annotations

import math

import torch

from npu_testkit._compare.limits import typical_magnitude
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import thresholds
from npu_testkit._verdict.measures import as_rows
from npu_testkit._verdict.thresholds import GLANCE, SHORTEST_LINE, rounding

_SAMPLE = 2**12
_BLOCK = 2**16  # elements: a few such arrays stay in the processor's cache
_HEAVIEST = 2.0  # times the typical value: a heavier line may hold masks, which must lend nothing to the rest


def is_rounded(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """No result can be better. A sample nearly always says no, and one of zeros may hide an underflow."""
    got, wanted = sample(actual, 1024), sample(expected, 1024)
    if not same_bits(got, wanted.to(got.dtype), any_nan=True):
        return False
    is_same = same_bits(actual, expected.to(actual.dtype), any_nan=True)
    return is_same and bool((got != 0).any() or (actual != 0).any() or not (expected != 0).any())


def is_near(actual: torch.Tensor, expected: torch.Tensor, *, is_gradient: bool) -> bool:
    """Tell whether the errors are about one rounding, with no lean, in every row, column and range of sizes."""
    deviation = thresholds.DEVIATION * rounding(actual.dtype)
    if actual.is_complex():
        actual, expected = (torch.view_as_real(each).flatten(-min(each.dim() + 1, 2)) for each in (actual, expected))
    if not deviation or not (scale := typical_magnitude(expected)):
        return False
    form = torch.finfo(actual.dtype)
    least = form.tiny * form.eps / deviation / scale
    slack = thresholds.WIDE_SLACK if actual.itemsize > 2 else thresholds.SAVED if is_gradient else 1
    got, wanted = (sample(each, _SAMPLE).double() / scale for each in (actual, expected))
    return (
        least < 1
        and _is_even(got - wanted, wanted, deviation, least, slack)
        and _is_small(as_rows(actual), as_rows(expected), scale, deviation * slack, least)
    )


def _is_even(errors: torch.Tensor, wanted: torch.Tensor, deviation: float, least: float, slack: float) -> bool:
    """Small values may take errors from large neighbours, but only as many as cancel by chance."""
    sizes = wanted.abs()
    relative = (errors * wanted.sign().add(wanted == 0) / (sizes + least)).nan_to_num(0).clamp(-1 / 4, 1 / 4)
    leaning = (errors * wanted.sign() / (sizes.clamp(min=1 / 2) * deviation)).nan_to_num(0)
    lost = relative[(relative.abs() > 1 / 8) & (sizes > 0)].sign()  # as in a tail that is cut off
    if lost.sum().abs() > thresholds.REPEATED * math.sqrt(len(lost)):
        return False
    is_spread = relative.abs().mean() <= thresholds.SPREAD * deviation * slack**2
    return bool(is_spread and leaning.mean().abs() <= 1 / 2 + 2 / math.sqrt(len(errors)))


def _is_small(actual: torch.Tensor, expected: torch.Tensor, scale: float, deviation: float, least: float) -> bool:
    rows, columns = actual.shape
    at_once = max(_BLOCK // columns, 1)

    def squares(values: torch.Tensor) -> torch.Tensor:
        return values.to(torch.promote_types(values.dtype, torch.float32)).div(scale).float().square_()

    by_column = torch.full((), _HEAVIEST**2, device="cpu")
    if rows >= SHORTEST_LINE:
        by_column = squares(expected[:: rows // 64 | 1]).nan_to_num_(0, 0).mean(0).minimum(by_column)
    elif columns < SHORTEST_LINE:
        by_column = by_column * 0
    column_sums = torch.zeros(columns, device="cpu")
    for got, wanted in zip(actual.split(at_once), expected.split(at_once), strict=True):
        shares, sizes = squares(wanted - got), squares(wanted)
        if not math.isfinite(shares.sum() + sizes.sum()):
            agreed = (got == wanted) | (got.isnan() & wanted.isnan())
            shares, sizes = shares.masked_fill_(agreed, 0), sizes.masked_fill_(agreed, 0)
        neighbours = sizes.mean(1, True).minimum(by_column) if columns >= SHORTEST_LINE else by_column
        shares /= sizes.add_(neighbours).add_(max(least**2, 1e-30))
        line = GLANCE.line if columns >= thresholds.FEWEST else GLANCE.element
        if not (shares.max() <= (GLANCE.element * deviation) ** 2 and shares.mean(1).max() <= (line * deviation) ** 2):
            return False
        column_sums += shares.sum(0)
    line = GLANCE.line if rows >= thresholds.FEWEST else GLANCE.element
    means = column_sums / rows / deviation**2
    return bool(means.mean() <= GLANCE.whole**2 and means.max() <= line**2)
