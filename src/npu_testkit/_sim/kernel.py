"""The kernel behind nearly every operator: alias the arguments on the host, compute there, hand the results back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from npu_testkit._base.operands import map_tensors, tensors_in
from npu_testkit._sim import memory, state
from npu_testkit._sim.rules import formats, leniency, placement, precision, randomness, results
from npu_testkit._sim.signature import Arguments, Signature, Step
from npu_testkit._sim.transfer import Transfer

Body = Callable[..., Any]

_HOST_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def by_ascend_s_rules(signature: Signature) -> Step:
    """Return the operator's CPU kernel, with the steps around it in which a card differs."""
    step = _call(signature, signature.operator._op)
    if signature.name.endswith("batch_norm_backward"):
        step = _with_contiguous_vectors(step)
    step = precision.compute_halves_in_fp32(signature, step)
    step = precision.shorten_matrix_operands(signature, step)
    return results.as_allocated(signature, leniency.accept_what_ascend_accepts(signature, step))


def for_cpu_operator(signature: Signature) -> Body:
    """Return a device kernel that computes with the operator's CPU kernel."""
    return on_device(signature, by_ascend_s_rules(signature))


def for_host_body(signature: Signature, body: Body) -> Body:
    """Return a device kernel that computes with a Python function on CPU tensors."""
    step = _call(signature, body)
    step = precision.shorten_matrix_operands(signature, step)

    def run(arguments: Arguments) -> Any:
        written = tensors_in(*map(arguments.get, signature.written))

        def own(result: torch.Tensor) -> torch.Tensor:
            if any(result is tensor for tensor in written):
                return result
            # The body may return an input, or a tensor that it keeps.
            return precision.narrow(result.detach().clone(), result.dtype)

        return map_tensors(own, step(arguments))

    return on_device(signature, run)


def on_device(signature: Signature, step: Step) -> Body:
    own_formats = formats.of_older_kernel(signature)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(args, kwargs)
        arguments, transfer = dict(given), Transfer()
        card = None
        if not placement.runs_on_host(signature, given):
            card = placement.card_of_result(arguments, placement.common_card(signature, given))
        if card is not None:
            placement.refuse_channels_last(signature, given)
        for name in signature.tensors:
            if name in arguments:
                alias = transfer.write if name in signature.written else transfer.read
                arguments[name] = map_tensors(alias, arguments[name])
        inherits = card is not None and (transfer.met_internal_format or state.switches.jit_compile)
        format = formats.inherited(signature, given) if inherits else None
        try:
            with torch._C._ExcludeDispatchKeyGuard(_HOST_AUTOCAST):
                if signature.random and card is not None:
                    result = randomness.draw_on_card(card, signature, step, arguments)
                else:
                    result = step(arguments)
        finally:
            transfer.finish()
        if card is None:
            return result
        if inherits:
            placement.refuse_complex_under_jit(tensors_in(result))
        if format is not None and not signature.written and isinstance(result, torch.Tensor) and not result.is_sparse:
            return formats.adopt_inheriting(result, format, card)
        if own_formats and (chosen := own_formats(given)):
            return formats.adopt_each(result, chosen, card)
        return transfer.results_to_device(result, card)

    return kernel


def _call(signature: Signature, body: Body) -> Step:
    def run(arguments: Arguments) -> Any:
        if not signature.takes_numbers:
            # torch hands a Python kernel the number that it had wrapped in a tensor.
            numbers = [name for name in signature.tensors if isinstance(arguments.get(name), int | float | complex)]
            if numbers:
                arguments = arguments | {name: _as_scalar_tensor(arguments[name], arguments) for name in numbers}
        return signature.call(body, arguments)

    return run


def _with_contiguous_vectors(step: Step) -> Step:
    """The CPU's backward pass of batch norm reads freed memory if its statistics have gaps."""
    return lambda arguments: step(map_tensors(lambda each: each.contiguous() if each.dim() == 1 else each, arguments))


def _as_scalar_tensor(number: complex, arguments: Arguments) -> torch.Tensor:
    others = [tensor for tensor in tensors_in(*arguments.values()) if tensor.dtype != torch.bool]
    dtype = torch.result_type(others[0], number) if others else None
    return torch.tensor(number, dtype=dtype, device=memory.HOST)
