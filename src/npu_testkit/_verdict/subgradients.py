"""Where a function has no derivative, as ReLU at 0 or the maximum of equal values, any subgradient is right.

A gradient may lie between those just beside the input, where the outputs are the same. Tied inputs may share a gradient
in any way, but the shares must add up: none of it lost, and none counted twice.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable
from typing import Any

import torch

from npu_testkit._execution.sampling import typical_size
from npu_testkit._verdict.measures import errors_of, finite, limits, real
from npu_testkit._verdict.perturbation import Jitter
from npu_testkit._verdict.subject import Results
from npu_testkit._verdict.thresholds import JUMP, SHARES, SUBGRADIENT_STEP, rounding
from npu_testkit._verdict.truth import Truth

_PAIRS = (1, 8, 16, 32, 64)  # of runs: by then each of 12 equal values has been the largest, but for one in 70,000


def subgradients(truth: Truth, wanted: Collection[Any]) -> dict[Any, torch.Tensor]:
    """Return what to add to each of these gradients of the truth, to come nearest to the device's."""
    values = {key: truth.values[key] for key in wanted}
    errors = {key: finite(errors_of(value.actual, value.against(value.truth))) for key, value in values.items()}
    allowed = {key: limits(value.against(value.truth), value.actual.dtype) for key, value in values.items()}

    def count_off(found: dict[Any, torch.Tensor]) -> int:
        return sum(int(((errors[key] - found.get(key, 0)).abs() > allowed[key]).sum()) for key in values)

    runs: list[Results] = []
    jumps: dict[Any, torch.Tensor] = {}
    found: dict[Any, torch.Tensor] = {}
    for first, count in zip((0, *_PAIRS), _PAIRS if count_off({}) else (), strict=False):
        beside = (_run_beside(truth, wanted, attempt, way) for attempt in range(first, count) for way in (1, -1))
        runs += filter(None, beside)
        moves = {key: _moves(truth, runs, key) for key in {key for run in runs for key in run}}
        jumps = {key: each * _has_jumped(each, truth.values[key].truth).any(0) for key, each in moves.items()}
        found = {key: errors[key].clamp(*moves[key].aminmax(dim=0)) for key in values.keys() & moves}
        meets_a_jump = any((jumps[key].any(0) & (errors[key].abs() > allowed[key])).any() for key in found)
        if not (meets_a_jump and count_off(found)) or (count > 1 and 2 * count_off(found) >= count_off({})):
            break
    return {key: each for key, each in found.items() if _shares_add_up(truth, jumps, values[key].group)}


def _run_beside(truth: Truth, wanted: Collection[Any], attempt: int, direction: int) -> Results | None:
    """Return the gradients that jump in a run beside the input; None if an output does."""

    def perturb(values: torch.Tensor, dtype: torch.dtype, differentiable: bool) -> torch.Tensor:
        if not (differentiable and rounding(dtype)):
            return values
        sizes = finite(torch.where(values == 0, typical_size(values) or 1.0, values.abs()))
        # Steps of many lengths, so that each of several equal values is the largest in some run.
        steps = Jitter(f"subgradient {attempt} {next(tensors)}").uniform(values.real) - 1 / 2
        return values + sizes * (steps * 8 + steps.sign() / 4) * (SUBGRADIENT_STEP * direction)

    tensors, groups = itertools.count(), {truth.values[key].group for key in wanted}
    truths = {key: value.truth for key, value in truth.values.items() if value.group in groups}
    jumped = {
        key: moved
        for key, moved in (truth.run(truths, truth.following(), perturb=perturb) or {}).items()
        if (expected := truths[key]) is not None and _has_jumped(finite(errors_of(moved, expected)), expected).any()
    }
    return jumped if all(truth.values[key].is_gradient for key in jumped) else None


def _has_jumped(moves: torch.Tensor, expected: torch.Tensor | None) -> torch.Tensor:
    assert expected is not None
    return moves.abs() > JUMP * (real(expected).abs() + (typical_size(expected) or 1.0))


def _moves(truth: Truth, runs: list[Results], key: Any) -> torch.Tensor:
    """Return, for each run, how far the gradient moved. A jump may be tiny, where the upstream gradient is."""
    expected = truth.values[key].truth
    assert expected is not None
    return torch.stack([finite(errors_of(run.get(key, expected), expected)) for run in (*runs, {})])


def _shares_add_up(truth: Truth, jumps: dict[Any, torch.Tensor], group: Hashable) -> bool:
    """Tell whether the device's gradients at the jumps have the truth's total, if every run agrees on that."""
    totals, error, squares, noise = torch.zeros((), device="cpu"), 0.0, 0.0, rounding(torch.float16)  # as HF32's
    for key, moves in jumps.items():
        value, at_jump = truth.values[key], moves.any(0)
        if value.group == group and value.truth is not None:
            totals = totals + moves[:, at_jump].sum(1)
            errors = finite(errors_of(value.actual, value.truth))
            # An element that no run has reached yet may hold a share too.
            error += float(errors[at_jump | (at_jump.any() & (real(value.truth) == 0))].sum())
            squares += float((finite(real(value.truth)) + moves)[:, at_jump].square().sum(1).max())
            noise = max(noise, rounding(value.actual.dtype))
    return bool((totals.abs() > JUMP * math.sqrt(squares)).any()) or abs(error) <= SHARES * noise * math.sqrt(squares)
