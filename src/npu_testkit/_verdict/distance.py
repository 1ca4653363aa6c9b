"""How far two CPU tensors are apart, in memory that does not grow with them."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from npu_testkit._execution.sampling import sample
from npu_testkit._verdict.measures import finite
from npu_testkit._verdict.objections import slope
from npu_testkit._verdict.thresholds import FEWEST

_CHUNK = 1 << 16


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return |actual - expected| / |expected| over all elements."""
    flat = [torch.view_as_real(side) if side.is_complex() else side for side in (actual, expected)]
    precise = max(side.itemsize for side in flat) > 4 or not expected.is_floating_point()
    error = size = 0.0
    for first, second in zip(*(side.reshape(-1).split(_CHUNK) for side in flat), strict=False):
        sums = _sums(first, second, torch.float64 if precise else torch.float32)
        out_of_range = not (1e-20 < sums[1] < math.inf and math.isfinite(sums[0]))
        if out_of_range and (any(sums) or first.count_nonzero() or second.count_nonzero()):
            first, second = first.double(), second.double()
            agreed = (first == second) & second.isinf() | first.isnan() & second.isnan()
            sums = _sums(first.masked_fill(agreed, 0), second.masked_fill(agreed, 0), torch.float64)
        error, size = error + sums[0], size + sums[1]
    if not error:
        return 0.0
    if not (size and math.isfinite(error + size)):
        return math.inf
    return math.sqrt(error / size)


def gain(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the factor by which `actual` is too large, less 1; or 0 if that may be chance."""
    if actual.numel() < FEWEST or not (actual.is_floating_point() and expected.is_floating_point()):
        return 0.0
    with _disable_current_modes():
        got, wanted = (finite(sample(each, _CHUNK // 16).double()) for each in (actual, expected))
        factor, chance = slope(got - wanted, wanted)
    return factor if abs(factor) > chance else 0.0


def _sums(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
    # numpy, since the run that is being looked at may be rounding the operands of torch's products
    reference = expected.to(dtype).numpy()
    with np.errstate(all="ignore"):
        difference = actual.to(dtype).numpy() - reference
        return float(difference @ difference), float(reference @ reference)
