"""With JIT compilation on, moving a module to the device also recasts its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import nn

from npu_testkit._layout.ids import Format
from npu_testkit._sim import format_api, state


def _weight_format(module: nn.Module) -> Format | None:
    if isinstance(module, nn.Linear) and not state.switches.matmul_in_nd:
        return Format.FRACTAL_NZ
    if not state.switches.jit_compile:
        return None
    if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
        return Format.NC1HWC0
    if isinstance(module, nn.Conv2d) and module.groups == 1:
        return Format.FRACTAL_Z
    return Format.FRACTAL_Z_3D if isinstance(module, nn.Conv3d) else None


def _recast_weights(root: nn.Module) -> None:
    for module in root.modules():
        if (format := _weight_format(module)) is None:
            continue
        tensors = {**module._parameters, **module._buffers}
        for name in ("weight", "bias", "running_mean", "running_var") if format == Format.NC1HWC0 else ("weight",):
            tensor = tensors.get(name)
            if tensor is not None and not nn.parameter.is_lazy(tensor) and tensor.device.type == "npu":
                format_api.npu_format_cast_(tensor, format)


def _recasting(move: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    @functools.wraps(move)
    def moved(module: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        result = move(module, *args, **kwargs)
        if state.switches.jit_compile or not state.switches.matmul_in_nd:
            _recast_weights(module)
        return result

    return moved


def _cast_weight(self: nn.Module, device: torch.device | str | None) -> None:
    if "npu" in str(device):
        _recast_weights(self)


def _npu(self: nn.Module, device: int | None = None) -> nn.Module:
    """Unlike `cuda`, torch_npu's method takes only an index."""
    if not isinstance(device, SupportsIndex | None):
        raise TypeError(f"Module.npu takes a card's index, not {device!r}; use .to(device)")
    return self._apply(lambda tensor: tensor.npu(device))  # type: ignore[no-any-return]


def install() -> None:
    for name, method in {"cast_weight": _cast_weight, "to": _recasting(nn.Module.to), "npu": _recasting(_npu)}.items():
        setattr(nn.Module, name, method)
