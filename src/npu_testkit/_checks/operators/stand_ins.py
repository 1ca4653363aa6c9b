"""The stand-ins of fused `torch_npu` operators as their reference on the CPU, on a card as on the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from npu_testkit._checks.operators import inner_operators


def fused_name(function: Any) -> str | None:
    """Return "npu_rms_norm" for `torch.ops.npu.npu_rms_norm` or an overload of it; None for any other function."""
    packet = getattr(function, "overloadpacket", function)
    namespace, _, name = getattr(packet, "_qualified_op_name", "").partition("::")
    return name if namespace in ("npu", "atb") or namespace.startswith("npu_stand_in") else None


def cpu_reference(function: Any) -> Callable[..., Any] | None:
    """Return what computes a function on the CPU: itself, or its stand-in. None if it needs one and has none."""
    from npu_testkit._sim import stand_ins  # this starts no simulator
    from npu_testkit._sim.operators import aten

    if (name := fused_name(function)) is not None:
        return stand_ins.cpu_reference(name) or inner_operators.REFERENCES.get(name)
    is_atens = isinstance(function, torch._ops.OpOverload) and function.namespace == "aten"
    return aten.BODIES.get(function.name().removeprefix("aten::"), function) if is_atens else function


class StandIns(TorchFunctionMode):
    """Lets code that calls fused operators run on CPU tensors, with gradients."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (cpu_reference(func) or func)(*args, **(kwargs or {}))
