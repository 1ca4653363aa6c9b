"""The call that `@dual_execution` makes for real, once it has been checked."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import Call
from npu_testkit._execution.copying import dress_like, substitute
from npu_testkit._execution.running import running_as


def call_on_device(call: Call, *, connected: bool, changed: Collection[str]) -> Any:
    """Make the call for real. Tensors that are elsewhere are copied; if `connected`, gradients flow back to them.

    Those named in `changed` are then given the values of their copies.
    """
    device = backend().device
    away = [tensor for name, tensor in call.tensors.items() if name not in call.resident and tensor.device != device]
    parts = call.function, call.args, call.kwargs, [slot.get() for slot in call.captured]
    moved = {id(each): each.to(device) if connected else dress_like(each, each.detach().to(device)) for each in away}
    if away:
        parts = substitute(parts, moved)
    function, args, kwargs, held = parts
    with running_as(on_device=True), holding(call.captured, held) if away else contextlib.nullcontext():
        result = function(*args, **kwargs)
    for name, tensor in call.tensors.items():
        if name in changed and id(tensor) in moved and not same_bits(tensor, moved[id(tensor)]):
            _write_back(tensor, moved[id(tensor)], connected=connected)
    return result


def _write_back(tensor: torch.Tensor, values: torch.Tensor, *, connected: bool) -> None:
    base = tensor if tensor._base is None else tensor._base
    tracked = connected and torch.is_grad_enabled() and not (base.is_leaf and base.requires_grad)
    with torch.inference_mode() if tensor.is_inference() else torch.set_grad_enabled(tracked):
        if tensor.shape != values.shape:  # an `out=` argument, or `t_()`
            tensor.data = torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device)
        tensor.copy_(values.to(tensor.device))
