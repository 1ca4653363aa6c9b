"""Telling a fault of the kernel from a variant whose failure proves nothing."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from npu_testkit._base import operators
from npu_testkit._base.operands import tensors_in
from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Proceed, Rule, base_name, family
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.setting import Setting
from npu_testkit._parity.probes import locations
from npu_testkit._parity.probes.allocations import BUILT_IN
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._verdict.judge import ILL_CONDITIONED
from npu_testkit._verdict.measures import errors_of, finite, is_inexact, real
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.thresholds import GROSS, rounding
from npu_testkit._verdict.trial import Outcome, try_on_device

_HALF = torch.finfo(torch.float16)
_PRODUCTS = {**operators.CONVOLUTIONS, **operators.MATRIX_PRODUCTS, **operators.FUSED_PRODUCTS}
_FLOOR = 2  # roundings
_VANISHED = 2.0**-16  # large values are at most 2^10 times the usual ones, so no mere scaling comes near this
_NEARBY = 0.97  # several steps of bf16, so that every rounding comes out anew; signs, zeros and ties stay


def excuse(subject: Subject, variant: Variant, reference: Reference, outcome: Outcome) -> str:
    """Return why a failure says nothing about the kernel, if it does not."""
    missed = [leaf for leaf in outcome.leaves if not leaf.passed]
    is_about_values = all(leaf.size and leaf.path in outcome.values for leaf in missed)
    if all(leaf.pattern == ILL_CONDITIONED for leaf in missed):
        return "one rounding of these inputs changes the result grossly"
    is_large = variant.case.extreme and variant.kind == "large"
    if is_about_values and _is_negligible(subject.reference, reference, outcome, missed, is_large=is_large):
        return "they make a result almost zero"
    if variant.control and not try_on_device(reference, Setting()).passed:
        return "these values fail in any layout: they are tied or degenerate"
    if variant.kind == "empty" and outcome.error and locations.is_from_a_stand_in(outcome.error):
        return "an operator of torch_npu takes no empty input on the simulator"
    if variant.exotic and outcome.error and (operator := _refusing_operator(reference, variant.setting)):
        return f"{operator} does not take it on this device"
    if variant.exotic and outcome.record and any(each.device.type == "cpu" for each in outcome.record.tensors.values()):
        return "a result follows it to the CPU"
    overflows = not outcome.error and backend().saturates() and _overflows(reference)
    if overflows and (variant.case.extreme or not _overflows(subject.reference)):
        return "it leaves the range of fp16, in which this chip saturates and multiplies"
    is_small = is_about_values and all(_is_small(outcome.values[m.path], reference.expected[m.path]) for m in missed)
    if is_small and _passes_nearby(subject, variant):
        return "its small error does not come back with slightly other values"
    return ""


def _is_negligible(
    plain: Reference, reference: Reference, outcome: Outcome, missed: list[LeafComparison], *, is_large: bool
) -> bool:
    """Judge a result that has lost its scale on that of the plain input's.

    It is lost if large inputs saturate softmax or tanh, or if the result is exactly zero, as a loss over one class is.
    """
    for leaf in missed:
        is_float = leaf.path in plain.expected and outcome.values[leaf.path].is_floating_point()
        if not is_float or (not is_large and reference.expected[leaf.path].any()):
            return False
    usual = {leaf.path: plain.expected[leaf.path].double().abs() for leaf in missed}
    gradients = {leaf.path: leaf for leaf in missed if leaf.path not in reference.native.results}
    # The backward pass then takes differences of nearly equal terms. What they feed only must not be grossly wrong.
    cancels = is_large and any(
        leaf.pattern == ILL_CONDITIONED
        or _lower_quartile(reference.expected[label]) < _VANISHED * _lower_quartile(usual[label])
        for label, leaf in gradients.items()
    )

    def is_negligible(leaf: LeafComparison) -> bool:
        actual, truth, scale = outcome.values[leaf.path], reference.expected[leaf.path], usual[leaf.path].mean()
        error = errors_of(actual, truth).abs().max()
        if leaf.path in gradients and cancels:
            return leaf.pattern == ILL_CONDITIONED or bool(error <= GROSS * scale) or _is_small(actual, truth)
        return bool(error <= _FLOOR * rounding(actual.dtype) * scale)

    return all(map(is_negligible, missed))


def _lower_quartile(values: torch.Tensor) -> float:
    return float(finite(sample(values, 4096).double()).abs().quantile(0.25))


def _is_small(actual: torch.Tensor, truth: torch.Tensor) -> bool:
    if not (is_inexact(actual) and is_inexact(truth) and actual.shape == truth.shape):
        return False
    return bool(errors_of(actual, truth).abs().max() <= GROSS * finite(real(truth)).abs().max())


def _passes_nearby(subject: Subject, variant: Variant) -> bool:
    """Among the results of so many variants, rounding takes one past its limit now and then. A fault repeats."""
    case = variant.case
    names = [name for name in subject.placeable if name not in subject.roles and rounding(case.inputs[name].dtype)]
    if case.is_recorded or not names:
        return False
    with optional_run(on_device=True):
        nearby = case.with_values({name: on_host(case.inputs[name]) * _NEARBY for name in names}, seed=case.seed + 1)
        again = try_on_device(Reference(nearby), variant.setting, aliasing=variant.aliasing)
        return again.passed and not any(leaf.weaknesses for leaf in again.leaves)
    return False


def _watch(reference: Reference, setting: Setting, rule: Rule, *, on_device: bool) -> None:
    with optional_run(on_device=on_device):
        run = Run(reference.case, dataclasses.replace(setting, context=lambda: Interceptor(rule)), on_device=on_device)
        run.forward()
        run.backward(reference.upstream)


class _StockFunctions(TorchFunctionMode):
    """Some of torch's functions refuse their arguments before they call any operator."""

    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Autograd's functions run the user's own code, and `torch.ops` has the user's operators.
        module = getattr(func, "__module__", None) or ""
        is_stock = module in ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
        self._names.append(func.__name__ if is_stock else "")
        result = func(*args, **kwargs or {})
        self._names.pop()
        return result


def _refusing_operator(reference: Reference, setting: Setting) -> str:
    """Return the name of the stock operator or function that raises in this run, if one does."""
    names: list[str] = []

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names.append(base_name(operator) if operator.namespace in BUILT_IN else "")
        result = proceed(*args, **kwargs)
        names.pop()
        return result

    with _StockFunctions(names):
        _watch(reference, setting, note, on_device=True)
    return next(filter(None, reversed(names)), "")


def _overflows(reference: Reference) -> bool:
    """Tell whether an fp16 value of the reference, or a factor of a product, leaves the range of fp16."""
    found = False

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal found
        result = proceed(*args, **kwargs)
        factors = (
            args[at]
            for at in _PRODUCTS.get(family(operator), ())
            if torch.is_tensor(args[at]) and args[at].is_floating_point() and args[at].numel()
        )
        found |= any(
            not _HALF.tiny <= peak <= _HALF.max
            for each in factors
            if is_dense(each) and (peak := float(each.abs().max()))
        )
        halves = (each for each in tensors_in(result) if each.dtype == torch.float16 and is_dense(each))
        found |= (
            not operator.is_view
            and "empty" not in family(operator)
            and not all(each.isfinite().all() for each in halves)
        )
        return result

    _watch(reference, Setting(), note, on_device=False)
    dtypes = (torch.float16,) if reference.has_native else (torch.float16, torch.float32, torch.float64)
    results = reference.native.values(reference.before).values()
    halves = (each for each in results if each.is_floating_point() and each.dtype in dtypes)
    return found or not all(each.half().isfinite().all() for each in halves)
