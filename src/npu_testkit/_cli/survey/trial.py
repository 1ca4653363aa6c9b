"""Trying one operator in one dtype on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from npu_testkit._cli.survey.cases import Case, Inputs
from npu_testkit._compare.api import compare
from npu_testkit._compare.standards.linear import Default
from npu_testkit._device.backend import Backend
from npu_testkit._sim import stand_ins
from npu_testkit._sim.limits import survey
from npu_testkit._sim.limits.reporting import collect_findings
from npu_testkit._sim.limits.survey import Result

_LONGEST_MESSAGE = 300


def _first_result(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Tensor:
    """The further results are indices and statistics, whose form differs between devices."""
    args, kwargs = (arguments[:-1], arguments[-1]) if isinstance(arguments[-1], dict) else (arguments, {})
    first: Tensor = pytree.tree_leaves(function(*args, **kwargs))[0]
    return first


def _widened(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def truth_of(case: Case, dtype: torch.dtype) -> Tensor | None:
    """Return the CPU's result in high precision, or None if the operator means nothing in that dtype."""
    is_fused = case.name.startswith("torch_npu.")
    reference = stand_ins.cpu_reference(case.name.removeprefix("torch_npu.")) if is_fused else case.operator()
    if reference is None or (is_fused and not dtype.is_floating_point):
        return None
    try:
        return _first_result(reference, pytree.tree_map_only(Tensor, _widened, case.arguments(Inputs(dtype))))
    except (RuntimeError, TypeError):
        return None


def rounding_steps(actual: Tensor, truth: Tensor) -> float | None:
    """Return the largest error in steps of the result's dtype, or None if it has no finite value.

    A step is taken at the element's own size, or at the root mean square of the truth if that is larger: where terms
    cancel, the element's own size says nothing about the rounding. For integers a step is 1.
    """
    if actual.shape != truth.shape:
        return None
    wide = torch.complex128 if actual.is_complex() or truth.is_complex() else torch.float64
    error, size = (actual.to(wide) - truth.to(wide)).abs(), truth.to(wide).abs()
    error = error.where((actual.to(wide) != truth.to(wide)) & ~(actual.isnan() & truth.isnan()), 0)
    if actual.is_floating_point() or actual.is_complex():
        info, size = torch.finfo(actual.dtype), size.nan_to_num(0, 0)
        error /= size.clamp(min=size.square().mean().sqrt()).clamp(min=info.tiny).log2().floor().exp2() * info.eps
    worst = float(error.max()) if error.numel() else 0.0
    return float(f"{worst:.3g}") if math.isfinite(worst) else None


def _short(text: str) -> str:
    """CANN gives the reason after several lines that are the same in every error."""
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    return next((line for line in lines if "not implemented for" in line), " ".join(lines))[:_LONGEST_MESSAGE]


def attempt(case: Case, dtype: torch.dtype, truth: Tensor, backend: Backend) -> Result:
    try:
        with collect_findings() as findings:
            arguments = pytree.tree_map_only(Tensor, lambda t: t.to(backend.device), case.arguments(Inputs(dtype)))
            with backend.cpu_fallbacks() as handed_over:
                result = _first_result(case.operator(), arguments)
                backend.synchronize()
        actual = result.cpu()
    except Exception as error:  # whatever the device raises is its refusal
        return Result(survey.REFUSED, message=_short(f"{type(error).__name__}: {error}"))
    if refusal := next((finding for finding in findings if finding.is_refused), None):
        return Result(survey.REFUSED, message=refusal.limit)
    outcome = survey.FALLS_BACK if handed_over or any(each.falls_back for each in findings) else survey.RUNS
    if not case.is_compared:
        return Result(outcome)
    leaf = compare(actual, truth, standard=Default()).leaves[0]
    return Result(outcome, rounding_steps(actual, truth), leaf.passed, _short(leaf.problem) or None)
