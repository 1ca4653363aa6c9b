"""Telling a fault of the kernel from a variant whose failure proves nothing."""

from __future__ import annotations

import math
import traceback
from typing import Any

import torch

from npu_testkit._base import operators, user_code
from npu_testkit._base.operands import tensors_in
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Proceed, base_name, family
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import optional_run, watch
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.staying import OpenCalls
from npu_testkit._probes.allocations import BUILT_IN
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._verdict.distance import relative_error
from npu_testkit._verdict.evidence import CPU_IS_WRONG, ILL_CONDITIONED
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.thresholds import GROSS, rounding
from npu_testkit._verdict.trial import Outcome, try_on_device

_STOCK_MODULES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn")
_IN_PLACE_OF_NAN = 0.3, 1000, -300
_HALF = torch.finfo(torch.float16)
_PRODUCTS = {**operators.CONVOLUTIONS, **operators.MATRIX_PRODUCTS, **operators.FUSED_PRODUCTS}


def excuse(subject: Subject, variant: Variant, reference: Reference, outcome: Outcome) -> str:
    """Return why a failure says nothing about the kernel, if it does not."""
    missed, record = [leaf for leaf in outcome.leaves if not leaf.passed], outcome.record
    is_about_values = all(leaf.size and leaf.path in outcome.values for leaf in missed)
    if all(leaf.pattern == ILL_CONDITIONED for leaf in missed):
        return "one rounding of these inputs changes the result grossly"
    if variant.case.is_same_code and all(leaf.pattern in (ILL_CONDITIONED, CPU_IS_WRONG) for leaf in missed):
        return "the same code fails on the CPU too, in the device's dtype"
    if variant.kind == "scalars" and outcome.error and subject.launches.kernels:
        return "a Triton kernel takes a tensor for a pointer, and says so"
    if variant.control and not try_on_device(reference, Setting()).passed:
        return "these values fail in any layout: they are tied or degenerate"
    if variant.kind == "empty" and outcome.error and _is_from_a_stand_in(outcome.error):
        return "an operator of torch_npu takes no empty input on the simulator"
    if variant.kind == "empty" and is_about_values and _is_never_written(variant.case, missed):
        return "the reference leaves its result uninitialised"
    if variant.kind == "nan" and is_about_values and _is_masked_out(reference, outcome, missed):
        return "the reference spreads the NaN to results that do not depend on that element"
    if variant.exotic and outcome.error and (operator := _refusing_operator(reference, variant.setting)):
        return f"{operator} does not take it on this device"
    is_on_host = record and any(each.device.type == "cpu" for each in record.tensors.values())
    if variant.exotic and record and is_on_host and agree(record.results, reference.expected):
        return "a result follows it to the CPU"
    ends = _ends_passed(reference) if not outcome.error and backend().saturates() else set()
    if ends and (variant.case.extreme or ends - _ends_passed(subject.reference)):
        return "it leaves the range of fp16, in which this chip saturates and multiplies"
    return ""


def agree(first: Values, second: Values) -> bool:
    """Tell whether two runs differ by less than a gross error."""
    pairs = ((ours, second[label]) for label, ours in first.items() if label in second and ours.is_floating_point())
    return all(relative_error(ours, theirs) <= GROSS for ours, theirs in pairs if ours.shape == theirs.shape)


def _is_from_a_stand_in(error: BaseException) -> bool:
    """Tell whether the simulator's version of one of torch_npu's operators raised it."""
    modules = (user_code.module_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith("npu_testkit._sim.operators.") for module in modules)


def _is_masked_out(reference: Reference, outcome: Outcome, missed: list[LeafComparison]) -> bool:
    """A formula may hide an element by adding -inf or multiplying by 0, where a fused kernel never reads it."""
    case = reference.case
    with optional_run():
        first, *others = (
            Reference(case.with_values({name: each.where(each == each, number) for name, each in case.values.items()}))
            for number in _IN_PLACE_OF_NAN
        )
        expected = {}
        for path in (leaf.path for leaf in missed):
            is_hidden = torch.stack([other.expected[path] == first.expected[path] for other in others]).all(0)
            is_hidden &= ~outcome.values[path].isnan()
            expected[path] = first.expected[path].where(is_hidden, reference.expected[path])
        return all(evaluate(outcome.values[path], each).passed for path, each in expected.items())
    return False


def _is_never_written(case: Case, missed: list[LeafComparison]) -> bool:
    """In deterministic mode, torch fills the memory that it allocates with NaN."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        with optional_run():
            results = Reference(case).expected
            return all(results[leaf.path].isnan().all() for leaf in missed)
    finally:
        torch._C._set_deterministic_algorithms(before[0], warn_only=before[1])
    return False


def _refusing_operator(reference: Reference, setting: Setting) -> str:
    """Return the name of the stock operator or function that raises in this run, if one does."""
    names: list[str] = []

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names.append(base_name(operator) if operator.namespace in BUILT_IN else "")
        result = proceed(*args, **kwargs)
        names.pop()
        return result

    with (calls := OpenCalls()):  # some functions refuse their arguments before they call any operator
        watch(reference.case, Interceptor(note), on_device=True, upstream=reference.upstream, setting=setting)
    stock = (each.__name__ for each in calls.functions if getattr(each, "__module__", None) in _STOCK_MODULES)
    return next(filter(None, reversed([*stock, *names])), "")


def _are_finite(tensors: list[torch.Tensor]) -> bool:
    return all(each.isfinite().all() for each in tensors if is_dense(each) and rounding(each.dtype))


def _ends_passed(reference: Reference) -> set[str]:
    """Return the ends of fp16's range, "lower" and "upper", that an fp16 value or a factor of a product goes beyond."""
    passed = {"lower": False, "upper": False}

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        was_finite = _are_finite(tensors_in(args)) and all(math.isfinite(x) for x in args if isinstance(x, float))
        result = proceed(*args, **kwargs)
        for factor in tensors_in([args[at] for at in _PRODUCTS.get(family(operator), ())]):
            if factor.is_floating_point() and factor.numel() and is_dense(factor):
                peak = float(factor.abs().max())
                passed["lower"] |= 0 < peak < _HALF.tiny
                passed["upper"] |= not peak <= _HALF.max
        if was_finite and not operator.is_view and "empty" not in family(operator):  # a mask of -inf is no overflow
            passed["upper"] |= not _are_finite([each for each in tensors_in(result) if each.dtype == torch.float16])
        return result

    watch(reference.case, Interceptor(note), on_device=False, upstream=reference.upstream)
    dtypes = (torch.float16,) if reference.has_native else (torch.float16, torch.float32, torch.float64)
    results = reference.native.values(reference.before).values()
    passed["upper"] |= not _are_finite([each.half() for each in results if each.dtype in dtypes])
    return {end for end, is_passed in passed.items() if is_passed}
