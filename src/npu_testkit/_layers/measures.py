"""Figures for how far two CPU tensors are apart, in memory that does not grow with them."""

from __future__ import annotations

import math

import numpy as np
import torch

from npu_testkit._execution.sampling import sample

LARGEST_FACTOR = 0.01
"""Rounding has no direction, so a common factor shows well below bf16's allowance for one element."""

_FEWEST = 16
_CHUNK = 1 << 16
_SAMPLE = 4096
_LARGE = 0.95
_PEAK_MULTIPLE = 4.0
_RMS_MULTIPLE = 2.0


def is_as_noisy_as(actual: torch.Tensor, expected: torch.Tensor, baseline: torch.Tensor) -> bool:
    """Tell whether the errors are like the baseline's, at their worst and overall, wherever they lie.

    Code of several operators, such as attention, has errors with a long tail, whose peaks fall on other elements
    in each implementation. Those of the largest values are weighed against their size, so that they excuse no others.
    """
    flat = [side.reshape(-1) for side in (actual, expected, baseline)]
    samples = [sample(side, _SAMPLE) for side in flat]
    sizes = samples[1][samples[0] != samples[2]].abs().double()  # which leaves out masks and zeros
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    if len(sizes) < _FEWEST or not actual.is_floating_point():
        return False
    typical = float(sizes.quantile(_LARGE))
    peaks, squares = np.zeros(2), np.zeros(2)
    with np.errstate(all="ignore"):
        for chunks in zip(*(side.split(_CHUNK) for side in flat), strict=True):
            ours, exact, theirs = (chunk.double().numpy() for chunk in chunks)
            both = np.stack([ours, theirs])
            errors = np.where(both == exact, 0, np.abs(both - exact) / np.maximum(np.abs(exact), typical))
            peaks, squares = np.maximum(peaks, errors.max(1)), squares + np.square(errors).sum(1)
    finite = np.isfinite(peaks).all()
    return bool(finite and peaks[0] <= _PEAK_MULTIPLE * peaks[1] and squares[0] <= _RMS_MULTIPLE**2 * squares[1])


def has_common_factor(actual: torch.Tensor, expected: torch.Tensor, baseline: torch.Tensor | None) -> bool:
    if actual.numel() < _FEWEST or actual.dtype != torch.bfloat16:
        return False
    error, factor = relative_error(actual, expected)
    explained = 0.0 if baseline is None else abs(relative_error(baseline, expected)[1])
    return abs(factor) > max(LARGEST_FACTOR + 2 * explained, 0.8 * error)


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Return |actual - expected| / |expected| over all elements, and the part of it that is a common factor."""
    flat = [torch.view_as_real(side) if side.is_complex() else side for side in (actual, expected)]
    precise = max(side.itemsize for side in flat) > 4 or not expected.is_floating_point()
    error = size = product = 0.0
    for first, second in zip(*(side.reshape(-1).split(_CHUNK) for side in flat), strict=False):
        sums = _sums(first, second, torch.float64 if precise else torch.float32)
        out_of_range = not (1e-20 < sums[1] < math.inf and math.isfinite(sums[0]))
        if out_of_range and (any(sums) or first.count_nonzero() or second.count_nonzero()):
            first, second = first.double(), second.double()
            agreed = (first == second) & second.isinf() | first.isnan() & second.isnan()
            sums = _sums(first.masked_fill(agreed, 0), second.masked_fill(agreed, 0), torch.float64)
        error, size, product = error + sums[0], size + sums[1], product + sums[2]
    if not error:
        return 0.0, 0.0
    if not (size and math.isfinite(error + size)):
        return math.inf, 0.0
    return math.sqrt(error / size), product / size


def _sums(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> tuple[float, float, float]:
    # numpy, since the run that is being looked at may be rounding the operands of torch's products
    reference = expected.to(dtype).numpy()
    with np.errstate(all="ignore"):
        difference = actual.to(dtype).numpy() - reference
        return float(difference @ difference), float(reference @ reference), float(difference @ reference)
