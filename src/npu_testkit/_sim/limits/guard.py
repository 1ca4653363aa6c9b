"""Checking each call of one of torch's operators against its limits. A call that is plainly within them pays little."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_testkit._base.chips import Chip
from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import memory, state, tracing
from npu_testkit._sim.limits import operator_limits, reporting, torch_operators
from npu_testkit._sim.limits.kinds import ALL_DTYPES, Condition
from npu_testkit._sim.limits.operator_limits import OperatorLimits, in_internal_format
from npu_testkit._sim.signature import Arguments, Signature, find_operator

Check = Callable[[tuple[Any, ...], Arguments], None]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def limits_of(signature: Signature, chip: Chip) -> OperatorLimits:
    computes = torch_operators.does_arithmetic(signature)
    may_lack = computes or signature.family in torch_operators.COPIES | torch_operators.NEED_A_KERNEL_PER_DTYPE
    return operator_limits.gather(
        f"{signature.operator.namespace}::{signature.family}",
        signature.operator.name(),
        chip,
        lacking=torch_operators.lacking_on(chip.family, raises=computes) if may_lack else {},
        dtypes=torch_operators.DTYPES,
        conditions=torch_operators.CONDITIONS,
        promotes=signature.pointwise or signature.family in ("cat", "stack"),
    )


class Plan:
    """What cannot break an operator's limits on `chip`. Until it is made for one, it has no limits.

    Attributes:
        safe_dtypes: None stands for a call with no `dtype=`.
        minds_formats: An operand in an internal format may break a limit.
        conditions: Those that any call may break.
    """

    limits: OperatorLimits

    def __init__(self) -> None:
        self.chip: Chip | None = None
        self.safe_dtypes, self.safe_rank, self.minds_formats = {None, *ALL_DTYPES}, sys.maxsize, False
        self.conditions: list[Condition] = []

    def make(self, signature: Signature, chip: Chip) -> None:
        limits = self.limits = limits_of(signature, chip)
        dtypes = {None, *(ALL_DTYPES - limits.by_dtype.keys())}
        if not signature.inputs and torch.float32 not in dtypes:
            dtypes.discard(None)
        self.safe_dtypes, self.safe_rank = dtypes, limits.highest_rank
        self.minds_formats = bool(limits.on_internal_format or limits.conditions)
        self.conditions = [condition for condition in limits.conditions if not condition.on_internal_format]
        self.chip = chip  # last, so that no other thread uses half a plan


def check_for(signature: Signature) -> Check | None:
    """Return what a device kernel calls first, with its own arguments; None for an operator that has no limits."""
    alias = next((result.alias_info for result in signature.operator._schema.returns), None)
    if signature.family in torch_operators.WITHOUT_KERNEL or (alias is not None and not alias.is_write):
        return None
    plan = Plan()

    def check_fully(args: tuple[Any, ...], kwargs: Arguments) -> None:
        if plan.chip is not state.chip:
            plan.make(signature, state.chip)
        call = signature.bind(args, kwargs)
        if signature.family in torch_operators.COPIES:
            _check_copy(plan.limits, call)
        else:
            outs = tensors_in(*(call.pop(name, None) for name in signature.outs))
            plan.limits.check(call, outs)

    def check(args: tuple[Any, ...], kwargs: Arguments) -> None:
        dtypes, rank, formats = plan.safe_dtypes, plan.safe_rank, plan.minds_formats
        if plan.chip is not state.chip or plan.conditions or kwargs.get("dtype") not in dtypes or signature.outs:
            return check_fully(args, kwargs)
        if formats and state.switches.jit_compile:
            return check_fully(args, kwargs)
        for value in args[0] if args and type(args[0]) is list else args:
            if isinstance(value, Tensor) and (
                value.dtype not in dtypes or value.dim() > rank or (formats and in_internal_format(value))
            ):
                return check_fully(args, kwargs)
        return None

    check.plan = plan  # type: ignore[attr-defined]  # the fast path makes the quick test itself
    return check


def check_result(signature: Signature, args: tuple[Any, ...], result: Tensor) -> None:
    """Call it for a result above the highest rank. If an operand is above it too, that has been reported."""
    limits = limits_of(signature, state.chip)
    if all(operand.dim() <= limits.highest_rank for operand in tensors_in(args)):
        reporting.report(limits.name, limits.on_rank, state.chip.name)


def _check_copy(limits: OperatorLimits, call: Arguments) -> None:
    """A copy to or from the host runs no kernel, and only a copy that converts depends on the dtypes."""
    tensors, device = tensors_in(*call.values()), call.get("device")
    if (device is not None and device.type == "cpu") or any(tensor.is_cpu for tensor in tensors):
        return
    dtype = call.get("dtype") or tensors[-1].dtype
    if dtype == tensors[0].dtype:
        limits = dataclasses.replace(limits, by_dtype={})
    limits.check({"self": tensors[0], "dtype": dtype})


def _as_allocated(result: Tensor) -> Tensor:
    """The parts may end in a view, where a card's one kernel writes a new tensor."""
    if result.layout is not torch.strided or result.is_nested or not torch._C._has_storage(result):
        return result
    result = result.contiguous()
    held = getattr(result.untyped_storage(), "_npu_memory", None)
    if held and not held.blocks and held.format != (label := memory.default_format(result.dim())):
        held.label = label
    return result


def _whole(qualified_name: str, hides_parts: bool) -> Callable[..., Any]:
    @functools.cache
    def built() -> tuple[Any, Any, bool]:
        signature = Signature(find_operator(qualified_name))
        return signature.operator._op_dk, check_for(signature), not signature.written

    def kernel(*args: Any, **kwargs: Any) -> Any:
        run, check, allocates = built()
        check(args, kwargs)
        if hides_parts:
            with reporting.collect_findings():
                result = run(_COMPOSITE, *args, **kwargs)
        else:
            result = run(_COMPOSITE, *args, **kwargs)
        return _as_allocated(result) if allocates and type(result) is Tensor else result

    return kernel


def _poisson_loss(input: Tensor, target: Tensor, log_input: bool, *options: Any) -> Tensor:
    """Where exp gives an integer, the CPU would refuse the later steps, which torch_npu hands to its kernels."""
    loss = functools.partial(torch.ops.aten.poisson_nll_loss.default._op_dk, _COMPOSITE)
    dtype = torch.result_type(input if input.is_floating_point() else input.exp(), target)
    if not log_input or dtype.is_floating_point:
        return loss(input, target, log_input, *options)  # type: ignore[no-any-return]
    return loss(input.float(), target.float(), log_input, *options).to(dtype)  # type: ignore[no-any-return]


def install() -> None:
    """Check the operators that torch takes apart before a kernel of the device sees them."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels = {name: _whole(f"aten::{name}", hides) for name, hides in torch_operators.WHOLE_ON_A_CARD.items()}
    for name, kernel in (kernels | {"poisson_nll_loss": _poisson_loss}).items():
        tracing.hide(kernel)
        for key in ("AutogradPrivateUse1", "PrivateUse1"):
            library.m.impl(f"aten::{name}", key, kernel, False)  # type: ignore[union-attr]
