"""The call that `@dual_execution` makes for real, once it has been checked."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from npu_testkit._base import walker
from npu_testkit._checks.function.engine import Checked
from npu_testkit._checks.function.options import FunctionOptions
from npu_testkit._checks.options import checking
from npu_testkit._compare.api import assert_passes
from npu_testkit._compare.result import Comparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import from_array, is_numeric_array, on_host, same_bits
from npu_testkit._execution.captured import holding
from npu_testkit._execution.case import Call
from npu_testkit._execution.copying import dress_like, substitute
from npu_testkit._execution.record import AFTER
from npu_testkit._execution.running import running_as
from npu_testkit._verdict.trial import judge_again


def call_on_device(call: Call, checked: Checked, options: FunctionOptions) -> Any:
    """Make the call for real, and hold it to the same truth: a function that keeps state may give another result.

    Tensors that are elsewhere are copied, gradients flow back to them, and they get the changes of their copies.
    """
    __tracebackhide__ = True
    reference = checked.reference
    changed, connected = {*reference.changed, *reference.case.scratch}, not reference.runs_own_backward
    earlier = {name: reference.case.inputs[name].detach().clone() for name in changed}
    device = backend().device
    away = [tensor for name, tensor in call.tensors.items() if name not in call.resident and tensor.device != device]
    parts = call.function, call.args, call.kwargs, [slot.get() for slot in call.captured]
    moved = {id(each): each.to(device) if connected else dress_like(each, each.detach().to(device)) for each in away}
    if away:
        parts = substitute(parts, moved)
    function, args, kwargs, held = parts
    with options.port(), running_as(on_device=True), holding(call.captured, held) if away else contextlib.nullcontext():
        result = function(*args, **kwargs)
    after = {
        AFTER.format(name): moved.get(id(call.tensors[name]), call.tensors[name])
        for name in changed & call.tensors.keys()
    }
    # What was assigned anew is not in the tensor that it replaced.
    found = walker.parts(result, "output") | {
        label: each for label, each in after.items() if label not in map(AFTER.format, reference.native.replaced)
    }
    values = {label: _as_tensor(found[label], like) for label, like in checked.values.items() if label in found}
    if not values.keys() >= reference.native.results.keys() or not all(
        same_bits(each, checked.values[label]) for label, each in values.items()
    ):
        reference.case = reference.case.with_values(earlier)
        with checking(options):
            leaves = judge_again(reference, values)
        notes = ("an earlier call with the same arguments passed, so the function keeps state or is not deterministic",)
        if not (comparison := Comparison(leaves, f"parity of {options.name}", notes)):
            assert_passes(comparison, options.msg)
    for name, tensor in call.tensors.items():
        if name in changed and id(tensor) in moved and not same_bits(tensor, moved[id(tensor)]):
            _write_back(tensor, moved[id(tensor)], connected=connected)
    return result


def _as_tensor(value: Any, like: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return on_host(value)
    return from_array(value) if is_numeric_array(value) else torch.tensor(value, dtype=like.dtype, device="cpu")


def _write_back(tensor: torch.Tensor, values: torch.Tensor, *, connected: bool) -> None:
    base = tensor if tensor._base is None else tensor._base
    tracked = connected and torch.is_grad_enabled() and not (base.is_leaf and base.requires_grad)
    with torch.inference_mode() if tensor.is_inference() else torch.set_grad_enabled(tracked):
        if tensor.shape != values.shape:  # an `out=` argument, or `t_()`
            tensor.data = torch.empty(values.shape, dtype=tensor.dtype, device=tensor.device)
        tensor.copy_(values.to(tensor.device))
