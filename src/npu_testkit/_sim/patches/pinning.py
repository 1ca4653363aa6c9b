"""Pinned host memory, for which a Python backend cannot register an allocator. It is ordinary memory with a mark."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._sim import tracing

_pinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


def mark(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout == torch.strided:
        _pinned.add(tensor.untyped_storage())
    return tensor


def _pin_memory(tensor: torch.Tensor, device: torch.device | None = None) -> torch.Tensor:
    return mark(tensor.clone())


def _is_pinned(tensor: torch.Tensor, device: torch.device | None = None) -> bool:
    return tensor.untyped_storage() in _pinned


def _allocating(original: Any) -> Callable[..., torch.Tensor]:
    def allocate(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.pop("pin_memory", None):
            return original(keys, *args, **kwargs)
        tensor = original(keys, *args, **kwargs)
        if tensor.device.type not in ("cpu", "meta"):
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return mark(tensor)

    return allocate


def install() -> None:
    library: Any = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    for name, kernel in (("aten::_pin_memory", _pin_memory), ("aten::is_pinned", _is_pinned)):
        tracing.hide(kernel)
        library.m.impl(name, "CPU", kernel, False)
    # Every factory allocates through one of these two.
    for name in ("aten::empty.memory_format", "aten::empty_strided"):
        allocate = _allocating(torch.library.get_kernel(name, "BackendSelect").call_boxed)
        tracing.hide(allocate)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.m.impl(name, "BackendSelect", allocate, True)
