"""Hooks on the caller's tensors. Copies do not carry them: they may record gradients, or step an optimizer."""

from __future__ import annotations

from collections.abc import Mapping

import torch


def is_our_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).partition(".")[0] == "npu_testkit"


def _has_hooks(tensor: torch.Tensor) -> bool:
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return not all(is_our_hook(hook) for table in tables if table for hook in table.values())  # ours only observe


def unrun_hooks(tensors: Mapping[str, torch.Tensor]) -> str:
    """Return what to tell the user about the hooks on these tensors, if there are any."""
    hooked = [name for name, tensor in tensors.items() if tensor.requires_grad and _has_hooks(tensor)]
    if not hooked:
        return ""
    return (
        f"the gradient hooks on {', '.join(hooked[:4])} were not run, so what they do was not checked; "
        "register them inside the function or the module's forward"
    )
