"""Acting on the tensors that enter and leave a module, without changing what the model computes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import numpy as np
import torch

from npu_testkit._base import walker

GradientHandler = Callable[[torch.Tensor], torch.Tensor | None]


def is_ordinary(value: object) -> TypeGuard[torch.Tensor]:
    """Tell whether a value is a dense tensor whose memory can be read and written."""
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)


def find(value: object, path: str) -> dict[str, torch.Tensor]:
    """Return the ordinary tensors in nested containers by path. Other objects, such as caches, stay closed."""
    return {place: leaf for place, leaf in walker.leaves(value, path) if is_ordinary(leaf)}


def replace(value: Any, replacements: Mapping[int, torch.Tensor]) -> Any:
    """Put other tensors in place of those with these ids. Lists and dicts stay the same objects: models share them."""
    if isinstance(value, torch.Tensor):
        return replacements.get(id(value), value)
    held = walker.children(value) or {}
    changed = {key: new for key, old in held.items() if (new := replace(old, replacements)) is not old}
    if changed and isinstance(value, tuple):
        return getattr(type(value), "_make", type(value))(list((held | changed).values()))
    for key, new in changed.items():
        if hasattr(value, "__setitem__"):
            with contextlib.suppress(TypeError):  # a frozen mapping keeps its own
                value[key] = new
        elif walker.is_record(value):
            object.__setattr__(value, key, new)
    return value


def keep(values: torch.Tensor) -> torch.Tensor:
    """Return a copy of a CPU tensor that is to outlive the run.

    numpy allocates it. glibc cannot reuse a freed block for another of torch's aligned ones of the same size, so
    long-lived clones amid a run's temporaries leave holes that double the process's memory.
    """
    if not values.numel():
        return values.clone()
    memory = torch.from_numpy(np.empty(values.numel() * values.itemsize, np.uint8)).view(values.dtype)
    strides = values.stride() if values.is_contiguous() else torch.empty_like(values).stride()
    return memory.as_strided(values.shape, strides).copy_(values)


def gate(tensor: torch.Tensor, handler: GradientHandler) -> torch.Tensor:
    """Return an alias whose gradient passes through `handler` alone, apart from that of the tensor's other uses."""
    anchor = None if tensor.requires_grad else torch.zeros((), device=tensor.device, requires_grad=True)
    alias: torch.Tensor = _Gate.apply(tensor, handler, anchor)  # type: ignore[no-untyped-call]
    return alias


def adopt_history(tensor: torch.Tensor, alias: torch.Tensor) -> None:
    """Tell autograd that `tensor` now has the value of its alias, which a module has changed in place."""
    base = tensor if tensor._base is None else tensor._base
    if not (base.is_leaf and base.requires_grad):
        _Adopt.apply(tensor, alias)  # type: ignore[no-untyped-call]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, handler: GradientHandler, _anchor: torch.Tensor | None) -> torch.Tensor:
        ctx.handler = handler
        ctx.set_materialize_grads(False)
        # Not a view, which an in-place module would cut out of the graph; not a copy, which would hide its writes.
        return tensor.data

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        passed = None if gradients[0] is None else ctx.handler(gradients[0])
        return passed if ctx.needs_input_grad[0] else None, None, None


class _Adopt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, _alias: torch.Tensor) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.is_view = tensor._base is not None
        ctx.set_materialize_grads(False)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return torch.zeros_like(gradients[0]) if ctx.is_view and gradients[0] is not None else None, gradients[0]
