"""Running a stand-in's body for a call with device tensors."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from npu_testkit._sim import state
from npu_testkit._sim.operators.catalogue import Operator
from npu_testkit._sim.operators.support import as_bytes, not_modelled, write_out
from npu_testkit._sim.rules import precision


class _NoDerivative(torch.autograd.Function):
    """Ties a result to the inputs that need a gradient, so that asking for one is an error and not a silent None."""

    @staticmethod
    def forward(context: Any, name: str, in_place: bool, result: Tensor, *inputs: Tensor) -> Tensor:
        context.operator = name
        if not in_place:
            return result.clone()
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError(f"derivative for npu::{context.operator} is not implemented, on a card or in the simulator")


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _named(operator: Operator, names: Iterable[str] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> set[int]:
    """Return the ids of the tensors that were passed for some parameters."""
    if not names:
        return set()
    arguments = inspect.signature(operator.body).bind(*args, **kwargs).arguments
    return {id(tensor) for tensor in _tensors([arguments.get(name) for name in names])}


def _common_device(name: str, tensors: list[Tensor]) -> torch.device:
    device = next((tensor.device for tensor in tensors if tensor.device.type == "npu"), None)
    if device is None:
        if tensors and all(tensor.is_meta for tensor in tensors):
            return tensors[0].device
        if tensors:
            raise RuntimeError(f"Expected NPU tensor, but torch_npu.{name} got one on {tensors[0].device}")
        return torch.device("npu")
    for tensor in tensors:
        if tensor.device != device and not (tensor.is_cpu and tensor.dim() == 0):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {tensor.device}! (in torch_npu.{name})"
            )
    return device


def _require_dtypes(name: str, tensors: Iterable[Tensor]) -> None:
    family = state.chip.family
    for dtype in {tensor.dtype for tensor in tensors}:
        is_fp8 = dtype.is_floating_point and dtype.itemsize == 1
        if (dtype == torch.bfloat16 and not family.bf16) or (is_fp8 and not family.fp8):
            raise RuntimeError(f"torch_npu.{name} is not implemented for {dtype} on the simulated {state.chip.name}")


def _saturated(tensor: Tensor) -> Tensor:
    return precision.narrow(tensor, torch.float16) if tensor.dtype == torch.float16 and tensor.is_cpu else tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _was_changed(host: Tensor, version: int, original: Tensor) -> bool:
    # The version counter alone would miss writes through numpy or `.data`, and inference tensors have none.
    if _version(host) != version:
        return True
    return not host.is_meta and not torch.equal(as_bytes(host), as_bytes(original.detach().cpu()))


def _run_on_host(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], device: torch.device
) -> Any:
    _require_dtypes(operator.name, tensors)
    originals = {id(tensor): tensor for tensor in tensors}
    place = "meta" if device.type == "meta" else "cpu"
    hosts = {key: tensor.to(place, copy=True) for key, tensor in originals.items()}
    versions = {key: _version(host) for key, host in hosts.items()}
    host_args, host_kwargs = pytree.tree_map_only(Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    with contextlib.nullcontext() if torch.get_default_device().type == place else torch.device(place):
        result = operator.body(*host_args, **host_kwargs)
    _require_dtypes(operator.name, _tensors(result))

    if operator.mutates is None:
        changed = {key for key, host in hosts.items() if _was_changed(host, versions[key], originals[key])}
    else:
        changed = _named(operator, operator.mutates, args, kwargs)
    returned = {id(hosts[key]): originals[key].copy_(_saturated(hosts[key])) for key in changed}

    def to_device(tensor: Tensor) -> Tensor:
        return returned[id(tensor)] if id(tensor) in returned else _saturated(tensor).contiguous().to(device)

    return pytree.tree_map_only(Tensor, to_device, result)


def _block_gradients(name: str, result: Any, inputs: list[Tensor], versions: list[int]) -> Any:
    """Make a backward pass raise if it reaches a result, or an input that was overwritten."""
    for tensor, version in zip(inputs, versions, strict=True):
        if tensor.grad_fn is not None and _version(tensor) != version:
            _NoDerivative.apply(name, True, tensor)  # type: ignore[no-untyped-call]

    def tie(tensor: Tensor) -> Any:
        is_input = any(tensor is other for other in inputs)
        if not tensor.is_floating_point() or (is_input and not (tensor.is_leaf and tensor.requires_grad)):
            return tensor
        return _NoDerivative.apply(name, False, tensor, *inputs)  # type: ignore[no-untyped-call]

    return pytree.tree_map_only(Tensor, tie, result)


def call(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    """Call an operator as `torch_npu` would."""
    for option in kwargs:  # torch passes a keyword only if it differs from its default
        if option in operator.unmodelled:
            raise not_modelled(f"the option {option} of {operator.name}")
    tensors = _tensors((args, kwargs))
    exempt = _named(operator, operator.host_arguments, args, kwargs)
    device = _common_device(operator.name, [tensor for tensor in tensors if id(tensor) not in exempt])
    out = kwargs.pop("out", None) if operator.has_out else None

    recording, versions = torch.is_grad_enabled(), [*map(_version, tensors)]
    with torch.set_grad_enabled(recording and operator.differentiable), torch._C._DisableAutocast():
        if operator.on_device:
            result = operator.body(*args, **kwargs)
        else:
            result = _run_on_host(operator, args, kwargs, tensors, device)
    if recording and not operator.differentiable and any(tensor.requires_grad for tensor in tensors):
        result = _block_gradients(operator.name, result, tensors, versions)
    return result if out is None else write_out(out, result)
