"""The stand-ins of fused `torch_npu` operators as their reference on the CPU, on a card as on the simulator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode


def fused_name(function: Any) -> str | None:
    """Return "npu_rms_norm" for `torch.ops.npu.npu_rms_norm` or an overload of it; None for any other function."""
    packet = getattr(function, "overloadpacket", function)
    namespace, _, name = getattr(packet, "_qualified_op_name", "").partition("::")
    return name if namespace == "npu" or namespace.startswith("npu_stand_in") else None


def cpu_reference(function: Any) -> Callable[..., Any] | None:
    """Return what computes a function on the CPU: itself, or its stand-in. None if it needs one and has none."""
    if (name := fused_name(function)) is None:
        return function  # type: ignore[no-any-return]
    from npu_testkit._sim import stand_ins  # this starts no simulator

    return stand_ins.cpu_reference(name)


class StandIns(TorchFunctionMode):
    """Lets code that calls fused operators run on CPU tensors, with gradients."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (cpu_reference(func) or func)(*args, **(kwargs or {}))
