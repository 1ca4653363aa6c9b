"""Where a function has no derivative, as ReLU at 0 or the maximum of equal values, any subgradient is right.

A gradient may lie between those just beside the input, where the outputs are the same. Tied inputs may share a gradient
in any way, but the shares must add up: none of it lost, and none counted twice.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import torch

from npu_testkit._execution.sampling import typical_size
from npu_testkit._verdict.inquiry import Inquiry, Results
from npu_testkit._verdict.measures import errors_of, finite, real
from npu_testkit._verdict.noise import Jitter
from npu_testkit._verdict.thresholds import JUMP, SHARES, SUBGRADIENT_STEP, rounding, shared_rounding
from npu_testkit._verdict.value import Miss

_MOST_PAIRS = 64  # of runs: by then each of 12 equal values has been the largest, but for one in 70,000


def apply(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    if not any(miss.value.is_gradient for miss in inquiry.misses.values()) or not inquiry.can_rerun():
        return
    passed: list[Hashable] = []
    while count == 1 or inquiry.beside_input:  # else the first pair of runs met no jump where the device is off
        for attempt in range(count // 2, count):
            runs = (_run_beside(inquiry, Jitter(f"subgradient {attempt}"), direction) for direction in (1, -1))
            inquiry.beside_input += [run for run in runs if run]
        passed = list(_explained(inquiry))
        left = (miss for key, miss in inquiry.misses.items() if key not in passed)
        if not 8 <= count < _MOST_PAIRS or not any(map(_is_mostly_explained, left)):
            break
        count *= 2
    yield from passed


def _is_mostly_explained(miss: Miss) -> bool:
    return bool(2 * (miss.unproved().abs() > miss.limit).sum() < (miss.errors.abs() > miss.limit).sum())


def _explained(inquiry: Inquiry) -> Iterator[Hashable]:
    jumps = {key: _jumps(inquiry, key) for key in {key for run in inquiry.beside_input for key in run}}
    misses = {key: miss for key, miss in inquiry.misses.items() if key in jumps}
    if not any((jumps[key].any(0) & (miss.errors.abs() > miss.limit)).any() for key, miss in misses.items()):
        inquiry.beside_input.clear()
        return
    for key, miss in misses.items():
        is_valid = _shares_add_up(inquiry, jumps, miss.value.group)
        miss.subgradient = finite(miss.errors).clamp(jumps[key].amin(0), jumps[key].amax(0)) * is_valid
        if miss.fits():
            yield key


def _run_beside(inquiry: Inquiry, jitter: Jitter, direction: int) -> Results | None:
    """Return the gradients that jump in a run beside the input; None if an output does."""

    def perturb(values: torch.Tensor, dtype: torch.dtype, differentiable: bool) -> torch.Tensor:
        if not (differentiable and rounding(dtype)):
            return values
        sizes = finite(torch.where(values == 0, typical_size(values) or 1.0, values.abs()))
        # Steps of many lengths, so that each of several equal values is the largest in some run.
        steps = sum(jitter.signs(values.shape) * 2.0**-bit for bit in range(8))
        return values + sizes * steps * (2 * SUBGRADIENT_STEP * direction)

    groups = {miss.value.group for miss in inquiry.misses.values() if miss.value.is_gradient}
    truths = {key: value.truth for key, value in inquiry.values.items() if value.group in groups}
    jumped = {
        key: moved
        for key, moved in (inquiry.run(inquiry.following(), perturb=perturb, wanted=truths) or {}).items()
        if (truth := truths[key]) is not None and _has_jumped(finite(errors_of(moved, truth)), truth).any()
    }
    return jumped if all(inquiry.values[key].is_gradient for key in jumped) else None


def _has_jumped(moves: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    return moves.abs() > JUMP * (real(truth).abs() + (typical_size(truth) or 1.0))


def _jumps(inquiry: Inquiry, key: Hashable) -> torch.Tensor:
    """Return, for each run, how far the gradient moved in the elements where it jumped in any."""
    truth = inquiry.values[key].truth
    assert truth is not None
    moves = torch.stack([finite(errors_of(run.get(key, truth), truth)) for run in (*inquiry.beside_input, {})])
    return moves * _has_jumped(moves, truth).any(0)


def _shares_add_up(inquiry: Inquiry, jumps: dict[Hashable, torch.Tensor], group: Hashable) -> bool:
    """Tell whether the device's gradients at the jumps have the truth's total, if every run agrees on that."""
    totals, error, squares, noise = torch.zeros((), device="cpu"), 0.0, 0.0, 0.0
    for key, moves in jumps.items():
        value, at_jump = inquiry.values[key], moves.any(0)
        if value.group == group and value.truth is not None:
            totals = totals + moves[:, at_jump].sum(1)
            errors = finite(errors_of(value.actual, value.truth))
            # An element that no run has reached yet may hold a share too.
            error += float(errors[at_jump | (at_jump.any() & (value.truth == 0))].sum())
            squares += float((finite(real(value.truth)) + moves)[:, at_jump].square().sum(1).max())
            noise = max(noise, shared_rounding(value.actual.dtype))
    return bool((totals.abs() > JUMP * squares**0.5).any()) or abs(error) <= SHARES * noise * squares**0.5
