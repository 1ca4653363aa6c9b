"""A model and its arguments as a case for the engine, and what two implementations have in common."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any, cast

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from npu_testkit._base import walker
from npu_testkit._checks.layers.trace import Role, Trace
from npu_testkit._execution.case import Call, Case, align, describe_call
from npu_testkit._execution.copying import substitute
from npu_testkit._execution.graph import alias


def require_results(trace: Trace, complaint: str) -> list[str]:
    """Return the paths of what the model returned."""
    if not (paths := [*trace.of(trace.root, Role.OUTPUT), *trace.extras]):
        raise ValueError(f"{complaint}: the model returned no tensor and no number")
    return paths


def dtype_of(call: Call) -> torch.dtype:
    return float_dtype(cast(nn.Module, call.function), walker.tensors((call.args, call.kwargs)).values())


def float_dtype(model: nn.Module, arguments: Iterable[torch.Tensor]) -> torch.dtype:
    """Return the dtype of most of the parameters, or else of the arguments."""
    for tensors in (model.parameters(), arguments):
        sizes: Counter[torch.dtype] = Counter()
        for tensor in tensors:
            if tensor.is_floating_point():
                sizes[tensor.dtype] += tensor.numel()
        if sizes:
            return sizes.most_common(1)[0][0]
    return torch.get_default_dtype()


def with_input_gradient(arguments: Any) -> Any | None:
    """Return the arguments with the first float one requiring grad, so that the first layer's backward runs whole."""
    tensors = walker.tensors(arguments).values()
    first = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if first is None or any(tensor.requires_grad for tensor in tensors):
        return None
    values = first.detach().clone() if first.is_inference() else first
    return substitute(arguments, {id(first): alias(values, values.detach().requires_grad_())})


def model_case(
    model: nn.Module, reference: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **fields: Any
) -> Case:
    subject = describe_call(model, args, kwargs)
    arguments = list(walker.tensors((args, kwargs)).values())
    if all(tensor.is_cpu for tensor in arguments):
        on_host = [value.batch_sizes for value in (*args, *kwargs.values()) if isinstance(value, PackedSequence)]
    else:  # the caller has placed them, and left such things as the lengths of sequences on the CPU
        on_host = [tensor for tensor in arguments if tensor.is_cpu and not tensor.is_floating_point()]
    staying = {name for name, tensor in subject.tensors.items() if any(tensor is other for other in on_host)}
    subject = dataclasses.replace(subject, resident=subject.resident | staying)
    other = align(subject if reference is model else describe_call(reference, args, kwargs), subject)
    ours, theirs = float_dtype(model, arguments), float_dtype(reference, arguments)
    recast = {
        name: tensor.detach().to("cpu", ours)
        for name, tensor in other.tensors.items()
        if name not in subject.tensors and tensor.dtype == theirs != ours
    }
    return Case(subject, other, values=recast, **fields)


def common_names(model: nn.Module, reference: nn.Module) -> set[str]:
    """Return the names of the modules and parameters that both have."""
    modules = {name for name, _ in model.named_modules()} & {name for name, _ in reference.named_modules()}
    own, others = (dict(each.named_parameters(remove_duplicate=False)) for each in (model, reference))
    forms = ({(name, p.shape, p.requires_grad) for name, p in each.items()} for each in (own, others))
    return modules | {name for name, *_ in set.intersection(*forms)}


def unequal_parameters(model: nn.Module, reference: nn.Module, names: Collection[str]) -> list[str]:
    others = dict(reference.named_parameters(remove_duplicate=False))
    return [
        name
        for name, own in model.named_parameters(remove_duplicate=False)
        if name in names and own is not others[name] and not torch.equal(own.cpu(), others[name].to("cpu", own.dtype))
    ]
