"""How far two CPU tensors are apart, element by element and as a whole."""

from __future__ import annotations

import math

import torch
from torch.nn import functional

from npu_testkit._compare.limits import default_limits, typical_magnitudes
from npu_testkit._compare.scale import QUARTILE
from npu_testkit._verdict.thresholds import GROSS, GROSS_IN_A_ROW, MASK

_NEIGHBOURS = 32


def is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def real(tensor: torch.Tensor) -> torch.Tensor:
    """Return the values as float64. Complex ones get a last axis for their two parts."""
    return torch.view_as_real(tensor.to(torch.complex128)) if tensor.is_complex() else tensor.double()


def finite(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0, 0, 0)


def as_rows(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(-1, values.shape[-1] if values.dim() else 1)


def rms(values: torch.Tensor) -> float:
    return float(values.norm()) / math.sqrt(values.numel())


def limits(truth: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the default standard's limit for each element of `real(truth)`."""
    limit = default_limits(truth, dtype)
    return torch.stack([limit, limit], -1) if truth.is_complex() else limit


def errors_of(actual: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Return `actual - truth`: 0 for the same NaN or overflow, and infinite for any other pair that is not finite."""
    if not is_inexact(truth):
        return (actual.long() - truth.long()).double()
    got, wanted = real(actual), real(truth)
    if (errors := got - wanted).isfinite().all():
        return errors
    same = (got == real(truth.to(actual.dtype))) | (got.isnan() & wanted.isnan())
    largest = torch.finfo(actual.dtype).max  # rounding may push a value just over it
    return (got.clamp(-largest, largest) - wanted).nan_to_num(math.inf, math.inf, -math.inf).masked_fill(same, 0)


def relative_errors(errors: torch.Tensor, signal: torch.Tensor, lightest: float = 1.0) -> tuple[float, float]:
    """Return the relative RMS error of the whole and of the worst row.

    No element weighs more than a typical one, and masks weigh nothing, so that neither hides the rest. A row may
    cancel, so it counts as at least `lightest` times a typical one.
    """
    signal = finite(signal).abs()
    typical = typical_magnitudes(signal if lightest < 1 else signal.flatten())  # else each row has its own
    sizes = signal + typical
    wrong = as_rows((errors / sizes).masked_fill(errors == 0, 0)).norm(dim=1)
    right = as_rows(finite(signal / sizes).masked_fill((signal > MASK * typical) & (errors == 0), 0)).norm(dim=1)
    if not (wrong.any() and right.any()):
        return (math.inf, math.inf) if wrong.any() else (0.0, 0.0)
    usual = right[right > 0]
    usual = usual.kthvalue(math.ceil(QUARTILE * len(usual))).values  # as for elements, since most rows may cancel
    return float(wrong.norm() / right.norm()), float((wrong / right.clamp(min=lightest * usual)).max())


def is_gross(whole: float, worst_row: float) -> bool:
    return whole > GROSS or worst_row > GROSS_IN_A_ROW


def deviation(mean_squares: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    """Estimate each element's standard deviation from a few runs, with help from its neighbours in row and column.

    Neighbours are compared in their own `unit`, and averaged as square roots, so that a large one does not spread.
    """
    roots = as_rows(finite(mean_squares.sqrt() / unit).sqrt())
    pooled = torch.maximum(_local_mean(roots), _local_mean(roots.T).T) / 0.822  # the mean root of |normal|
    return torch.maximum(roots, pooled).square().view(unit.shape) * unit


def _local_mean(rows: torch.Tensor) -> torch.Tensor:
    """Zeros are padding and masks, which say nothing about the rest."""
    length = rows.shape[1]
    size = min(length, _NEIGHBOURS)
    blocks = functional.pad(rows, (0, -length % size)).reshape(len(rows), -1, size)
    means = blocks.sum(2) / blocks.count_nonzero(2).clamp(min=1)
    return means.repeat_interleave(size, 1)[:, :length]
