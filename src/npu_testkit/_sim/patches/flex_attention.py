"""Letting flex_attention take device tensors, also under autocast, as torch_npu does when it is imported."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from npu_testkit._sim import imports

_AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


def _adapt(module: Any) -> None:
    for_other_devices, higher_order = module._validate_device, torch.ops.higher_order

    def validate_device(query: Tensor, key: Tensor, value: Tensor) -> None:
        if query.device.type != "npu":
            for_other_devices(query, key, value)
        elif not query.device == key.device == value.device:
            devices = f"{query.device}, {key.device} and {value.device}"
            raise ValueError(f"Expected query, key, and value to have the same device, but they are on {devices}")

    def under_autocast(operator: Any, cast_count: int) -> None:
        def kernel(*args: Any) -> Any:
            operands = (each.to(torch.get_autocast_dtype("npu")) for each in args[:cast_count])
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_AUTOCAST)):
                return operator(*operands, *args[cast_count:])

        if _AUTOCAST not in operator.py_kernels:  # newer releases of torch have their own
            operator.py_impl(_AUTOCAST)(kernel)

    module._validate_device = validate_device
    under_autocast(higher_order.flex_attention, 3)
    under_autocast(higher_order.flex_attention_backward, 0)


def install() -> None:
    imports.when_imported("torch.nn.attention.flex_attention", _adapt)
