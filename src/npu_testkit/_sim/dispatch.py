"""Registering the device's kernels with torch's dispatcher."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base import settings, user_code
from npu_testkit._sim import (
    capacity,
    copies,
    kernel,
    memory,
    nested,
    one_stream,
    queue,
    shortcut,
    sparse,
    state,
    tracing,
    usage,
)
from npu_testkit._sim.kernel import Body
from npu_testkit._sim.limits import guard, wheel
from npu_testkit._sim.limits.torch_operators import HIGHEST_RANK
from npu_testkit._sim.npu import streams
from npu_testkit._sim.ordering import races
from npu_testkit._sim.signature import Signature, find_operator, returns_view

DENSE = "PrivateUse1"
_COMPOSITE_KEYS = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# The composite kernels of these only edit metadata, or call other operators and must see the device's tensors.
_LEFT_TO_TORCH = frozenset(
    """_assert_tensor_metadata _has_same_storage_numel _new_zeros_with_same_feature_meta
    _pack_padded_sequence _pin_memory _reshape_copy _resize_output_ _unsafe_view as_strided_ copy dense_dim detach_
    is_coalesced is_pinned is_same_size lift sparse_dim squeeze_ t_ transpose_ unsafe_split unsafe_split_with_sizes
    unsqueeze_ convolution_overrideable convolution_backward_overrideable""".split()
)
_METADATA_ONLY = frozenset({"_reshape_alias", "is_set_to", "unfold", "view", "view_as_complex", "view_as_real"})
# Their composite kernels would refuse what Ascend accepts before any of ours saw it.
_CHECKED_BEFORE_DISPATCH = frozenset({"aten::one_hot"})

_libraries: dict[str, torch.library.Library] = {}
_entries: dict[str, Body] = {}


def library(namespace: str) -> torch.library.Library:
    """Return the library for a namespace's kernels, which last as long as it does."""
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    return _libraries[namespace]


def register(qualified_name: str, key: str, function: Body) -> None:
    tracing.hide(function)
    # Library.impl inspects the stack and the schema, which would take most of the start-up time.
    library(qualified_name.partition("::")[0]).m.impl(qualified_name, key, function, False)  # type: ignore[union-attr]


def _register_lazily(qualified_name: str, build: Callable[[Signature], Body]) -> None:
    """Register a kernel that is built on its first call: a process uses few of the two thousand."""

    def first_call(*args: Any, **kwargs: Any) -> Any:
        return _build(qualified_name, build)(*args, **kwargs)

    tracing.hide(first_call)
    # A partial can be given another function later, and calling through it costs no frame of Python's.
    _entries[qualified_name] = functools.partial(first_call)
    register(qualified_name, DENSE, _entries[qualified_name])


def _build(qualified_name: str, build: Callable[[Signature], Body]) -> Body:
    """Make the operator's entry: check the call against a card's limits, then submit it to the queue."""
    signature = Signature(find_operator(qualified_name))
    check, body = guard.check_for(signature), build(signature)
    only_allocates = not signature.moves_data and "empty" in signature.name
    makes_any_size = signature.moves_data and "size" in signature.names
    submit = one_stream.submit if build is kernel.for_cpu_operator or body in copies.KERNELS.values() else queue.submit

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return body(*args, **kwargs)
        except RuntimeError as error:  # the host may have refused a result for which the card has no room either
            if not isinstance(error, torch.OutOfMemoryError):
                capacity.require_room(signature.operator, args, kwargs)
            raise

    def general(*args: Any, **kwargs: Any) -> Any:
        if check:
            check(args, kwargs)
        if makes_any_size:
            capacity.require_room(signature.operator, args, kwargs)
        if signature.moves_data:
            result = submit(queue.operator_work(signature, run, args, kwargs))
        else:
            result = run(*args, **kwargs)
        if only_allocates and queue.is_dense(result) and result.device.type == "npu":
            held = memory.memory_of(result.untyped_storage())
            races.allocate_unwritten(held, usage.of_card[held.card].freed_at)
        if check and type(result) is torch.Tensor and result.dim() > HIGHEST_RANK:
            guard.check_result(signature, args, result)
        return result

    entry: Body = body if returns_view(signature.operator._schema) and not check else general
    if build is kernel.for_cpu_operator and shortcut.applies_to(signature):
        entry = shortcut.build(signature, kernel.by_ascend_s_rules(signature), check, general, run)
    elif qualified_name == "aten::_to_copy":
        entry = shortcut.build_copy(signature, check, general, run)
    elif qualified_name == "aten::_local_scalar_dense":
        entry = shortcut.build_item(signature, general)
    tracing.hide(entry)
    _entries[qualified_name].__setstate__((entry, (), {}, None))  # type: ignore[attr-defined]
    return entry


def register_host_body(qualified_name: str, body: Body) -> None:
    """Make a function on CPU tensors the device's kernel for an operator, in place of any that it has."""
    if qualified_name not in _entries:
        _register_lazily(qualified_name, kernel.for_cpu_operator)
    _build(qualified_name, functools.partial(kernel.for_host_body, body=body))


def _bare_name(qualified_name: str) -> str:
    return qualified_name.partition("::")[2].partition(".")[0]


def _operators_with(*keys: str) -> set[str]:
    found = (torch._C._dispatch_get_registrations_for_dispatch_key(key) for key in keys)
    return {name for names in found for name in names if name.startswith("aten::")}


def _returns_view(qualified_name: str) -> bool:
    name, _, overload = qualified_name.partition(".")
    return returns_view(torch._C._get_schema(name, overload))


def _redispatch(keys: torch._C.DispatchKeySet) -> Callable[[Signature], Body]:
    return lambda signature: functools.partial(signature.operator._handle.redispatch_boxed, keys)


@functools.cache
def _fallback_kernel(operator: torch._ops.OpOverload[..., Any]) -> tuple[Signature, Body]:
    name = operator.name()
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
        raise NotImplementedError(
            f"The operator '{name}' has no kernel on the simulated npu, and none on the CPU. "
            f"Give it one: decorate a function on CPU tensors with @npu_testkit.sim.stand_in({name!r})."
        )
    if settings.read("TORCH_NPU_FALLBACK_CPU_DISABLE") == "1":
        raise NotImplementedError(f"The operator '{name}' is not currently supported on the NPU backend.")
    signature = Signature(operator)
    return signature, kernel.for_host_body(signature, operator)


def _fall_back(operator: torch._ops.OpOverload[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an extension's CPU-only operator. Unless a check is watching for that, give the warning of torch_npu."""
    signature, run = _fallback_kernel(operator)
    if not any(listener(operator.name()) for listener in state.fallback_listeners):
        warnings.warn(
            f"CAUTION: The operator '{operator.name()}' is not currently supported on the NPU backend "
            "and will fall back to run on the CPU.",
            stacklevel=user_code.caller()[1],
        )
    queue.synchronize(f"{operator.name()}, which falls back to the CPU,", timeline := streams.timeline_of(None))
    result = queue.submit(queue.operator_work(signature, run, args, kwargs))
    queue.synchronize(operator.name(), timeline)
    return result


def install(bodies: dict[str, Body]) -> None:
    """Register a kernel for every operator that the CPU has, and the `bodies` of those that only Ascend has."""
    dense = _operators_with("CPU") | _CHECKED_BEFORE_DISPATCH
    composite = _operators_with(*_COMPOSITE_KEYS) - dense
    for name, special in copies.KERNELS.items():
        _register_lazily(name, lambda _, special=special: special)  # type: ignore[misc]
    for name, body in bodies.items():
        _register_lazily(f"aten::{name}", functools.partial(kernel.for_host_body, body=body))
    for name in sorted((dense | composite) - _entries.keys()):
        bare = _bare_name(name)
        if bare in _METADATA_ONLY:
            _register_lazily(name, _redispatch(memory.CPU_KEYS))
        elif wheel.lists("composed", name):
            continue  # as on a card, torch builds it from other operators
        elif name in dense or not (bare in _LEFT_TO_TORCH or bare.startswith("_foreach_") or _returns_view(name)):
            _register_lazily(name, kernel.for_cpu_operator)
    for key, host_key in sparse.HOST_KEY_OF.items():
        build = functools.partial(_sparse_kernel, host_key)
        for name in sorted(_operators_with(host_key) | {"aten::_to_copy"}):
            register(name, key, copies.KERNELS.get(name) or _built_on_first_call(name, build))
    for name in _operators_with(nested.HOST_KEY):
        register(name, nested.KEY, copies.KERNELS.get(name) or _built_on_first_call(name, _nested_kernel))
    for key in (DENSE, f"Autograd{DENSE}"):
        register("aten::_has_compatible_shallow_copy_type", key, copies.can_share_parameter)
    tracing.hide(_fall_back)
    library("_").fallback(_fall_back, DENSE)


def _sparse_kernel(host_key: str, signature: Signature) -> Body:
    if signature.name in sparse.STRUCTURAL:
        return sparse.on_requested_card(_redispatch(sparse.keys(host_key))(signature))
    if signature.name == "_sparse_mm_reduce_impl":
        return kernel.for_host_body(signature, sparse.reducing_product)
    return kernel.for_cpu_operator(signature)


def _nested_kernel(signature: Signature) -> Body:
    if signature.name in nested.STRUCTURAL or _returns_view(signature.operator.name()):
        return _redispatch(sparse.keys(nested.HOST_KEY))(signature)
    return kernel.for_cpu_operator(signature)


def _built_on_first_call(qualified_name: str, build: Callable[[Signature], Body]) -> Body:
    @functools.cache
    def built() -> Body:
        return build(Signature(find_operator(qualified_name)))

    return lambda *args, **kwargs: built()(*args, **kwargs)
