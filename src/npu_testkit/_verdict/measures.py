"""How far two CPU tensors are apart, element by element and as a whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from npu_testkit._compare.limits import default_limits, typical_magnitudes
from npu_testkit._compare.scale import QUARTILE
from npu_testkit._execution.bits import as_integers
from npu_testkit._verdict.thresholds import MASK, SHORTEST_LINE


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
    if math.isfinite((errors := got - wanted).sum()) or errors.isfinite().all():
        return errors
    same = (got == real(truth.to(actual.dtype))) | (got.isnan() & wanted.isnan())
    if actual.is_complex():  # which part of a NaN is one depends on the formula
        same |= (actual.isnan() & truth.isnan()).unsqueeze(-1)
    largest = torch.finfo(actual.dtype).max  # rounding may push a value just over it
    return (got.clamp(-largest, largest) - wanted).nan_to_num(math.inf, math.inf, -math.inf).masked_fill(same, 0)


def relative_errors(errors: torch.Tensor, signal: torch.Tensor, lightest: float = 1.0) -> tuple[float, float]:
    """Return the relative RMS error of the whole and of the worst row.

    No element weighs more than a typical one, and masks weigh nothing, so that neither hides the rest. A row may
    cancel, so it counts as at least `lightest` times a typical one.
    """
    signal = finite(signal).abs()
    scale = typical_magnitudes(signal if lightest < 1 else signal.flatten())  # else each row has its own
    sizes = signal + scale
    wrong = as_rows((errors / sizes).masked_fill_(is_exact := errors == 0, 0)).norm(dim=1)
    right = as_rows((signal / sizes).nan_to_num_(0, 0, 0).masked_fill_((signal > MASK * scale) & is_exact, 0)).norm(
        dim=1
    )
    if not (wrong.any() and right.any()):
        return (math.inf, math.inf) if wrong.any() else (0.0, 0.0)
    usual = right[right > 0]
    usual = usual.kthvalue(math.ceil(QUARTILE * len(usual))).values  # as for elements, since most rows may cancel
    return float(wrong.norm() / right.norm()), float((wrong / right.clamp(min=lightest * usual)).max())


def deviation(moves: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the RMS of each element over some runs; 0 if there are none."""
    squares = torch.as_tensor(sum(finite(move).square() for move in moves), dtype=torch.float64, device="cpu")
    return (squares / max(len(moves), 1)).sqrt()


def typical(values: torch.Tensor) -> torch.Tensor:
    """Return the scale that the default standard gives each element of `real(values)`."""
    return typical_magnitudes(values).unsqueeze(-1) if values.is_complex() else typical_magnitudes(values)


def pooled(sizes: torch.Tensor, usable: torch.Tensor) -> torch.Tensor:
    """Return the size that each element's row and column lead one to expect, in a line's own scale.

    Sizes are averaged as square roots, so that a large one does not spread. Zeros are padding, and say nothing.
    """
    roots = as_rows(sizes.sqrt().masked_fill_(~usable, 0))
    known = roots.sign().nan_to_num_(0)  # as floats, which torch sums much faster than bools
    whole = roots.sum() / known.sum().clamp(min=1)
    by_column, by_row = (
        roots.sum(axis, True) / known.sum(axis, True).clamp(min=1) if roots.shape[axis] >= SHORTEST_LINE else whole
        for axis in (0, 1)
    )
    expected = torch.mul(by_row / whole, by_column).nan_to_num_(0, 0, 0)
    return expected.square_().expand(roots.shape).reshape(sizes.shape)


def steps(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the distance between neighbours in `dtype`, at the magnitude of each value."""
    form = torch.finfo(values.dtype)
    exponent = (1 << form.bits - 1) - round(1 / form.eps)
    powers = (as_integers(values) & exponent).view(values.dtype)
    return powers.clamp(max(torch.finfo(dtype).tiny, form.tiny), form.max) * torch.finfo(dtype).eps
