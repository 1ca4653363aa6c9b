"""All the limits of one operator on one chip, gathered from the tables and the survey, and the check of a call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from npu_testkit._base.chips import Chip
from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import memory, state
from npu_testkit._sim.limits import defects, reporting, survey, torch_operators, wheel
from npu_testkit._sim.limits.kinds import ALL_DTYPES, Condition, Limit, RefusedDtypes, applies, breaks, no_kernel_for

# These arguments choose elements, and say nothing of the dtype in which an operator computes.
_SELECTORS = frozenset({"condition", "index", "indices", "mask", "positions", "repeats"})


@dataclass(frozen=True)
class OperatorLimits:
    """What one operator cannot do on one chip.

    Attributes:
        name: The operator as findings and surveys name it.
        by_dtype: The limit that a call breaks by computing in a dtype. A missing kernel is listed under every dtype.
        lacking: The dtypes that count in any argument, because the chip cannot even convert them.
        promotes: The operator computes in the promoted dtype of its operands, and not in that of the first.
    """

    name: str
    chip: Chip
    by_dtype: Mapping[torch.dtype, Limit]
    lacking: frozenset[torch.dtype]
    highest_rank: int
    on_rank: Limit
    on_internal_format: Limit | None
    conditions: Sequence[Condition]
    promotes: bool

    def check(self, call: Mapping[str, Any], outs: Sequence[torch.Tensor] = ()) -> None:
        """Report the first limit that these arguments break, by name and in the schema's order."""
        if limit := self.broken_by(call, outs):
            reporting.report(self.name, limit, self.chip.name)

    def broken_by(self, call: Mapping[str, Any], outs: Sequence[torch.Tensor] = ()) -> Limit | None:
        tensors = [tensor for tensor in tensors_in(*call.values(), outs) if not tensor.is_cpu]
        internal = any(map(in_internal_format, tensors))
        older = internal or state.switches.jit_compile
        limits = [
            *(self.by_dtype.get(dtype) for dtype in self._dtypes(call)),
            *(self.by_dtype.get(tensor.dtype) for tensor in tensors if tensor.dtype in self.lacking),
            self.on_rank if any(tensor.dim() > self.highest_rank for tensor in tensors) else None,
            self.on_internal_format if internal else None,
            *(c.limit for c in self.conditions if (older or not c.on_internal_format) and breaks(c, call)),
        ]
        return max(filter(None, limits), key=lambda x: (x.raises, x.is_refusal, not x.falls_back), default=None)

    def _dtypes(self, call: Mapping[str, Any]) -> list[torch.dtype]:
        """Return the dtype in which the call computes, and that which it is asked to give."""
        operands = tensors_in(*(value for name, value in call.items() if name not in _SELECTORS))
        if self.promotes:
            operands = [tensor for tensor in operands if tensor.dim()] or operands
        dtypes = [tensor.dtype for tensor in operands[: None if self.promotes else 1]]
        if len(set(dtypes)) > 1 and all(dtype.itemsize > 1 or not dtype.is_floating_point for dtype in dtypes):
            dtypes = [functools.reduce(torch.promote_types, dtypes)]
        asked = [call["dtype"]] if isinstance(call.get("dtype"), torch.dtype) else []
        return [*dtypes, *asked] or [torch.get_default_dtype()]


def in_internal_format(tensor: torch.Tensor) -> bool:
    if tensor.is_cpu or tensor.layout is not torch.strided or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return torch._C._has_storage(tensor) and memory.memory_of(tensor.untyped_storage()).blocks is not None


def gather(
    name: str,
    overload: str,
    chip: Chip,
    *,
    lacking: Mapping[torch.dtype, Limit],
    dtypes: Sequence[RefusedDtypes],
    conditions: Sequence[Condition],
    promotes: bool = False,
) -> OperatorLimits:
    """Gather the limits of "aten::add" or "torch_npu.npu_swiglu", which torch_npu's kernel list calls `overload`.

    `lacking` has the dtypes that the chip lacks for this operator; `dtypes` and `conditions` are whole tables.
    """
    bare, label = name.removeprefix("aten::").removeprefix("torch_npu."), chip.family.label
    aclnn_only = not chip.family.internal_formats
    own = [condition for condition in (*conditions, *defects.WARNED_OF) if applies(condition, bare, label)]
    always = wheel.fall_back(overload) or wheel.missing_kernel(overload, aclnn_only)
    always = always or next((condition.limit for condition in own if not condition.broken_by), None)
    by_dtype = dict.fromkeys(ALL_DTYPES, always) if always else {}
    for entry in dtypes:
        if applies(entry, bare, label):
            by_dtype |= {dtype: no_kernel_for(dtype, entry.source, raises=entry.raises) for dtype in entry.dtypes}
    seen = wheel.by_dtype(overload).items()
    by_dtype |= {dtype: limit for dtype, limit in seen if limit.is_refusal or dtype not in by_dtype}
    by_dtype |= lacking
    if in_use := survey.in_use():
        _overrule(by_dtype, name, *in_use)
    return OperatorLimits(
        name,
        chip,
        by_dtype,
        frozenset(lacking),
        *torch_operators.highest_rank(bare),
        wheel.internal_format(overload, aclnn_only),
        [*(condition for condition in own if condition.broken_by), *wheel.under_jit(overload)],
        promotes,
    )


def _overrule(by_dtype: dict[torch.dtype, Limit], name: str, file: str, surveyed: survey.Survey) -> None:
    """What a card did counts for more than any table."""
    source = f"the survey {file} of {surveyed.describe()}"
    for dtype_name, result in surveyed.results.get(name, {}).items():
        dtype = getattr(torch, dtype_name)
        refusal = no_kernel_for(dtype, source, raises=True)
        if result.outcome == survey.RUNS:
            by_dtype.pop(dtype, None)
        elif result.outcome == survey.FALLS_BACK:
            by_dtype[dtype] = Limit(f"no kernel for {dtype_name}", source, "keep it out of the hot path", True)
        elif result.outcome == survey.CRASHED:
            by_dtype[dtype] = dataclasses.replace(refusal, text=f"it crashed or hung in {dtype_name}")
        else:
            by_dtype[dtype] = refusal
