"""Keeping a stand-in one node in a graph of torch.compile, as a fused kernel is.

Traced, its body would put copies to the host into the graph, which a capture refuses.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch as modes, _pytree as pytree

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import queue, tracing
from npu_testkit._sim.limits import reporting
from npu_testkit._sim.npu import graphs
from npu_testkit._sim.operators.catalogue import Operator
from npu_testkit._sim.operators.support import not_modelled
from npu_testkit._sim.rules import randomness

_native: Any = torch._C
_gradient_library = torch.library.Library("npu_stand_in_gradients", "FRAGMENT")
Kernel = Callable[..., Any]


def _is_traced() -> bool:
    return any(mode.is_infra_mode() for mode in modes._get_current_dispatch_mode_stack())


def _from_zeros(operator: Operator, schema: torch.FunctionSchema, args: Any, kwargs: Any) -> Any:
    """Run a body that reads values. The shapes of a kernel's results depend on none, and on no mask."""
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    def concrete(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.zeros([*map(int, value.shape)], dtype=value.dtype, device="cpu")
        return int(value) if isinstance(value, torch.SymInt) else value

    masks = {each.name for each in schema.arguments if each.name.endswith("mask") and each.has_default_value()}
    args = [None if each.name in masks else value for each, value in zip(schema.arguments, args, strict=False)]
    kwargs = {name: value for name, value in kwargs.items() if name not in masks}
    device = max((each.device for each in tensors_in(args, kwargs)), key=lambda each: each.type != "cpu")
    with unset_fake_temporarily(), modes._disable_current_modes(), torch.random.fork_rng(device_type="npu"):
        args, kwargs = pytree.tree_map(concrete, (args, kwargs))
        result = operator.run(*args, **kwargs)
    leaves, structure = pytree.tree_flatten(result)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            where = "cpu" if place in operator.host_results else device
            leaves[place] = torch.empty(leaf.shape, dtype=leaf.dtype, device=where)
    return pytree.tree_unflatten(leaves, structure)


def _shapes(operator: Operator, overload: Any, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Be the fake kernel. The body is tried on the fake tensors first, since that leaves their sizes symbolic."""
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    if (mode := _native._get_dispatch_mode(_native._TorchDispatchModeKey.FAKE)) is None:  # plain meta tensors
        return kernel(*args, **kwargs)
    symbols = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    with reporting.collect_findings():  # the real call reports them
        with contextlib.suppress(Exception), symbols:  # an error of the user's comes again below
            result = kernel(*args, **kwargs)
            if not has_free_unbacked_symbols(tensors_in(result)):
                return result
        return _from_zeros(operator, overload._schema, args, kwargs)


def _floats(args: Any, kwargs: Any) -> list[Tensor]:
    return [each for each in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(each) and each.is_floating_point()]


def _with_floats(tensors: Any, args: Any, kwargs: Any) -> Any:
    rest = iter(tensors)
    return pytree.tree_map_only(Tensor, lambda each: next(rest) if each.is_floating_point() else each, (args, kwargs))


def _gradients(name: str, kernel: Kernel, upstream: list[Tensor], /, *args: Any, **kwargs: Any) -> list[Tensor]:
    """Run the body again, and differentiate it."""
    generators = randomness.live_generators()
    before = [generator.get_state() for generator in generators]
    recording = _native._SetExcludeDispatchKeyGuard(_native.DispatchKey.AutogradFunctionality, False)
    with torch.inference_mode(False), recording, torch.enable_grad(), modes._disable_current_modes():
        leaves = [each.detach().clone().requires_grad_() for each in _floats(args, kwargs)]
        args, kwargs = _with_floats(leaves, args, kwargs)
        pairs = [pair for pair in zip(_floats(kernel(*args, **kwargs), {}), upstream, strict=True) if pair[0].grad_fn]
        if not all(map(torch.equal, before, (generator.get_state() for generator in generators))):
            raise not_modelled(f"the gradient of {name} in a graph, when it draws random numbers")
        outputs, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(outputs, leaves, given, materialize_grads=True)
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


def _gradient_operator(overload: Any, kernel: Kernel) -> Any:
    """Define an operator that takes the gradients of the results, and then the same arguments."""
    name = re.sub(r"\W+", "_", overload.name())
    arguments = str(overload._schema).partition("(")[2].rpartition(") ->")[0]
    _gradient_library.define(f"{name}(Tensor[] upstream_gradients, {arguments}) -> Tensor[]")

    def run(*args: Any, **kwargs: Any) -> Any:
        return queue.submit(queue.Work(name, functools.partial(_gradients, overload.name(), kernel), args, kwargs))

    def shapes(upstream: list[Tensor], /, *args: Any, **kwargs: Any) -> list[Tensor]:
        return [each.new_empty(each.shape) for each in _floats(args, kwargs)]

    tracing.hide(run)
    _gradient_library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_gradient_library.ns}::{name}", shapes, lib=_gradient_library)
    return getattr(torch.ops.npu_stand_in_gradients, name).default


def _node(overload: Any, gradient_operator: Any, args: Any, kwargs: Any) -> Any:
    structures = []

    class Node(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *floats: Tensor) -> Any:
            context.save_for_backward(*floats)
            with _native._AutoDispatchBelowAutograd():
                leaves, structure = pytree.tree_flatten(overload(*args, **kwargs))
            structures.append(structure)
            context.are_floats = [torch.is_tensor(each) and each.is_floating_point() for each in leaves]
            return tuple(leaves)

        @staticmethod
        def backward(context: Any, *upstream: Tensor) -> Any:
            saved_args, saved_kwargs = _with_floats(context.saved_tensors, args, kwargs)
            given = [each for each, is_float in zip(upstream, context.are_floats, strict=True) if is_float]
            return tuple(gradient_operator(given, *saved_args, **saved_kwargs))

    return pytree.tree_unflatten(Node.apply(*_floats(args, kwargs)), structures[0])  # type: ignore[no-untyped-call]


def _through_its_twin(overload: Any, kernel: Kernel, args: Any, kwargs: Any) -> Any:
    """torch cannot keep an operator that returns its argument. Use the one that returns a new tensor, and copy."""
    name, namespace = overload._schema.name.partition("::")[2], getattr(torch.ops, overload.namespace)
    twin = getattr(namespace, name.removesuffix("_"), None)
    target = kwargs.get("out") if "out" in kwargs else args[0]
    if not (isinstance(target, Tensor) and hasattr(twin, "default")) or twin.default is overload:  # type: ignore[union-attr]
        return kernel(*args, **kwargs)
    options = {key: value for key, value in kwargs.items() if key != "out"}
    return target.copy_(twin.default(*args, **options))  # type: ignore[union-attr]


def register(library: torch.library.Library, name: str, operator: Operator, overload: Any, kernel: Kernel) -> None:
    """Make `kernel`, which runs above autograd, serve an overload."""
    schema = overload._schema
    returns_an_argument = any(each.alias_info for each in schema.returns)
    # A body that only rearranges its operands on the device is as good as a node.
    is_node = not (returns_an_argument or operator.on_device) and any("Tensor" in str(x.type) for x in schema.arguments)
    gradient_operator = functools.cache(functools.partial(_gradient_operator, overload, kernel))

    def above_autograd(*args: Any, **kwargs: Any) -> Any:
        # A replay must compute the gradient from its own inputs too, and not from those of the capture.
        is_captured = is_node and not queue.running.is_inside and graphs.is_current_stream_capturing()
        if operator.on_device or not (is_captured or (_native._len_torch_dispatch_stack() and _is_traced())):
            return kernel(*args, **kwargs)
        if not is_node:
            return _through_its_twin(overload, kernel, args, kwargs) if returns_an_argument else kernel(*args, **kwargs)
        if not schema.is_mutable and torch.is_grad_enabled() and any(x.requires_grad for x in tensors_in(args, kwargs)):
            return _node(overload, gradient_operator(), args, kwargs)
        with _native._AutoDispatchBelowAutograd():
            return overload(*args, **kwargs)

    tracing.hide(above_autograd)
    tracing.hide(kernel)
    library.impl(name, above_autograd, "Autograd" if is_node else "CompositeImplicitAutograd")
    if is_node:
        library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(overload, functools.partial(_shapes, operator, overload, kernel), lib=library)
