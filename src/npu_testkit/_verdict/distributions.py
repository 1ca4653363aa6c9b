"""Telling whether two sets of random numbers follow one distribution."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import measures, thresholds

_SAMPLE = 2**14


def distance(first: torch.Tensor, second: torch.Tensor, tolerance: float) -> float:
    """Return the Kolmogorov-Smirnov distance as a multiple of its limit. Values within `tolerance` count as equal."""
    ours, theirs = (measures.finite(sample(measures.real(each), _SAMPLE)).sort().values for each in (first, second))
    gaps = (
        torch.arange(1, len(low) + 1, device="cpu") / len(low)
        - torch.searchsorted(high, low + tolerance, right=True) / len(high)
        for low, high in ((ours, theirs), (theirs, ours))
    )
    limit = thresholds.KOLMOGOROV * math.sqrt(1 / len(ours) + 1 / len(theirs))
    return max(float(gap.max()) for gap in gaps) / limit


def are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    """For two draws of a sampler, whose elements are independent. Devices differ in how they round a draw."""
    if not first.numel():
        return True
    size = float(measures.finite(sample(measures.real(second), _SAMPLE)).abs().max())
    rounding = max(thresholds.rounding(each.dtype) for each in (first, second))
    return distance(first, second, thresholds.CHANGE * size * rounding) <= 1


def summaries(draws: Sequence[torch.Tensor], pattern: torch.Tensor) -> torch.Tensor:
    """Return a few means of each draw, in units of `pattern`, which is another draw of the reference.

    Whole draws are compared by these, since the elements of one may share a mask or a scale.
    """
    shown = measures.finite(sample(measures.real(pattern), _SAMPLE))
    scale, signs = measures.rms(shown) or 1.0, (shown - shown.median()).sign()
    values = torch.stack([sample(measures.real(each), _SAMPLE) for each in draws]) / scale
    numbers = measures.finite(values)
    parts = numbers, numbers.abs(), numbers * signs, (values == 0).double(), (~values.isfinite()).double()
    return torch.stack([*(part.mean(1) for part in parts), numbers.square().mean(1).sqrt()], 1)
