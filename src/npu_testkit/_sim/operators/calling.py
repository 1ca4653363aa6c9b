"""Running a stand-in's body for a call with device tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import queue
from npu_testkit._sim.limits import reporting, stand_in_guard
from npu_testkit._sim.operators import catalogue, schemas, visibility
from npu_testkit._sim.operators.catalogue import Operator
from npu_testkit._sim.operators.support import as_bytes, is_on
from npu_testkit._sim.rules import precision
from npu_testkit._sim.transfer import Transfer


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


def _named(
    operator: Operator, names: Collection[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, list[Tensor]]:
    """Return the tensors that were passed for some parameters."""
    if not names:
        return {}
    positional = [name for name, p in operator.parameters.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    passed = dict(zip(positional, args, strict=False), **kwargs)
    return {name: tensors_in(passed.get(name)) for name in names}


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


def _require_on_host(operator: Operator, arguments: Mapping[str, list[Tensor]]) -> None:
    # The 310P's kernel for paged attention reads the lengths from the card.
    if operator.name == "_npu_paged_attention" and is_on("310P"):
        return
    for name, tensors in arguments.items():
        if any(tensor.device.type == "npu" for tensor in tensors):
            raise RuntimeError(f"{name} of torch_npu.{operator.name} must be on the CPU, but is on the npu")


def _saturated(tensor: Tensor) -> Tensor:
    return precision.narrow(tensor, torch.float16) if tensor.dtype == torch.float16 and tensor.is_cpu else tensor


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _was_changed(host: Tensor, version: int, original: Tensor) -> bool:
    # The version counter alone would miss writes through numpy or `.data`, and inference tensors have none.
    if _version(host) != version:
        return True
    return not host.is_meta and not torch.equal(as_bytes(host), as_bytes(original.detach().cpu()))


def _written(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(_named(operator, [*(operator.mutates or ()), *["out"] * operator.has_out], args, kwargs))


def _crossed(tensor: Tensor, device: torch.device | str, *, copy: bool = False) -> Tensor:
    moved = tensor.to(device, copy=copy)
    if moved.grad_fn is not None:
        moved.grad_fn.metadata[queue.OF_A_STAND_IN] = True  # type: ignore[index]
    return moved


def _run_on_host(operator: Operator, device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    originals = {id(tensor): tensor for tensor in tensors_in(args, kwargs)}
    written, transfer = {*map(id, _written(operator, args, kwargs))}, Transfer()
    place, recording = "meta" if device.type == "meta" else "cpu", torch.is_grad_enabled()
    # A built-in body writes only what it says, so it can work on the card's own bytes. A cache may be gigabytes.
    in_place = operator.mutates is not None and all(
        queue.is_dense(each) and not (each.is_meta or (recording and each.requires_grad)) for each in originals.values()
    )
    if in_place:
        hosts = {key: (transfer.write if key in written else transfer.read)(x) for key, x in originals.items()}
        changing = {hosts[key].untyped_storage() for key in written}
        hosts |= {key: x.clone() for key, x in hosts.items() if key not in written and x.untyped_storage() in changing}
    else:
        hosts = {key: _crossed(tensor, place, copy=True) for key, tensor in originals.items()}
    for host in (each for each in hosts.values() if each.grad_fn):  # a kernel allocates its gradients
        host.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    versions = {key: _version(host) for key, host in hosts.items()}
    host_args, host_kwargs = pytree.tree_map_only(Tensor, lambda tensor: hosts[id(tensor)], (args, kwargs))
    with contextlib.nullcontext() if torch.get_default_device().type == place else torch.device(place):
        result = operator.run(*host_args, **host_kwargs)
    stand_in_guard.check_results(operator.name, tensors_in(result))

    if operator.mutates is None:
        written = {key for key, host in hosts.items() if _was_changed(host, versions[key], originals[key])}
    for key in written:
        if not in_place:
            originals[key].copy_(_saturated(hosts[key]))
        elif (saturated := _saturated(hosts[key])) is not hosts[key]:
            hosts[key].copy_(saturated)
    if in_place:
        transfer.finish()
        torch.autograd.graph.increment_version([originals[key] for key in written])
    returned = {id(hosts[key]): originals[key] for key in written}

    def to_device(tensor: Tensor) -> Tensor:
        return returned[id(tensor)] if id(tensor) in returned else _crossed(_saturated(tensor).contiguous(), device)

    if operator.host_results:
        return tuple(
            value if place in operator.host_results else to_device(value) for place, value in enumerate(result)
        )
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
    tensors = tensors_in((args, kwargs))
    on_host = _named(operator, operator.host_arguments, args, kwargs)
    _require_on_host(operator, on_host)
    exempt = {id(tensor) for tensor in tensors_in(on_host)}
    device = _common_device(operator.name, [tensor for tensor in tensors if id(tensor) not in exempt])
    if device.type != "meta":
        built_in = catalogue.built_in().get(operator.name)  # a card's limits hold for whatever body stands in
        stand_in_guard.check(operator.name, built_in.parameters if built_in else None, args, kwargs)

    recording, versions = torch.is_grad_enabled(), [*map(_version, tensors)]
    with torch.set_grad_enabled(recording and operator.differentiable), torch._C._DisableAutocast():
        if operator.on_device:
            with reporting.collect_findings():  # on a card this is one kernel, without the limits of its parts
                result = operator.run(*args, **kwargs)
        else:
            run = functools.partial(_run_on_host, operator, device)
            if device.type == "meta" or any(map(torch._subclasses.fake_tensor.is_fake, tensors)):
                result = run(*args, **kwargs)
            else:
                names = [] if operator.mutates is None else list(operator.parameters.parameters)
                result = queue.submit(
                    queue.Work(operator.name, run, args, kwargs, _written(operator, args, kwargs), names)
                )
    if recording and not operator.differentiable and any(tensor.requires_grad for tensor in tensors):
        result = _block_gradients(operator.name, result, tensors, versions)
    return result


def kernel_for(operator: Operator, overload: Any, fill_defaults: bool) -> Callable[..., Any]:
    """Return the kernel of one overload. With `fill_defaults`, the body gets every argument of the schema."""
    run: Callable[..., Any] = functools.partial(call, operator)
    arguments = overload._schema.arguments
    if fill_defaults:
        run = schemas.with_defaults(run, arguments)
    required = {argument.name for argument in arguments if isinstance(argument.type, torch.TensorType)}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # torch lets None through for a tensor.
        for name, value in (*zip((argument.name for argument in arguments), args, strict=False), *kwargs.items()):
            if value is None and name in required:
                raise RuntimeError(f"torch_npu.{operator.name} needs a tensor for {name!r}, but got None")
        return visibility.as_one_operator(overload, run, args, kwargs)

    return kernel
