"""Showing a stand-in to a TorchDispatchMode as one operator, as a card shows a fused kernel.

A stand-in runs above autograd, which derives its gradient from the body, and so above the modes too. When a mode is
active, the call goes down to the mode first. The mode then calls the operator, and that call runs the body with the
dispatch keys of the first one, so autograd still records it. The body runs once.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as modes, _pytree as pytree

from npu_testkit._base.operands import tensors_in

_native: Any = torch._C
_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality


@dataclass
class _Call:
    """A call on its way through the modes."""

    overload: Any
    tensors: list[Tensor]
    keys: tuple[Any, Any]
    result: Any = None
    has_run: bool = False


class _Waiting(threading.local):
    call: _Call | None = None


_waiting = _Waiting()


class _Substitute(torch.autograd.Function):
    """Gives the values that a mode returned the gradient of the operator's own result."""

    @staticmethod
    def forward(context: Any, own: Tensor, returned: Tensor) -> Tensor:
        return returned.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _is_watched() -> bool:
    if not _native._len_torch_dispatch_stack() or _native._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD):
        return False
    # torch.compile's own modes have to trace the body.
    return not any(mode.is_infra_mode() for mode in modes._get_current_dispatch_mode_stack())


def _with_gradient_of(own: Any, returned: Any) -> Any:
    if own is returned or not (isinstance(own, Tensor) and own.requires_grad):
        return returned
    return _Substitute.apply(own, returned.detach())  # type: ignore[no-untyped-call]


def as_one_operator(overload: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Be the kernel of an overload, which `run` computes."""
    call = _waiting.call
    if _is_watched():
        return _through_modes(overload, run, args, kwargs)
    if call is None or call.has_run or call.overload is not overload:
        return run(*args, **kwargs)
    if [*map(id, call.tensors)] != [*map(id, tensors_in(args, kwargs))]:  # the mode has put in tensors of its own
        return run(*args, **kwargs)
    call.has_run = True
    with _native._ForceDispatchKeyGuard(*call.keys), modes._disable_current_modes():
        call.result = run(*args, **kwargs)
    return call.result


def _through_modes(overload: Any, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with modes._disable_current_modes():
        keys = _native._dispatch_tls_local_include_set(), _native._dispatch_tls_local_exclude_set()
    call = _Call(overload, tensors_in(args, kwargs), keys)
    outer, _waiting.call = _waiting.call, call
    try:
        with _native._AutoDispatchBelowAutograd():
            returned = overload(*args, **kwargs)
    finally:
        _waiting.call = outer
    if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)):
        return returned
    with modes._disable_current_modes():
        if not call.has_run and overload._schema.is_mutable:
            return returned
        own = call.result if call.has_run else run(*args, **kwargs)
        owns, returns = pytree.tree_leaves(own), pytree.tree_flatten(returned)
        return pytree.tree_unflatten([*map(_with_gradient_of, owns, returns[0])], returns[1])
