"""Which devices an operator's arguments may be on."""

from __future__ import annotations

import torch

from npu_testkit._base.operands import tensors_in
from npu_testkit._sim import machine, memory, state
from npu_testkit._sim.limits import reporting, wheel
from npu_testkit._sim.limits.kinds import Limit
from npu_testkit._sim.signature import Arguments, Signature

_INDEXING = frozenset({"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"})
_HOST_BY_DESIGN = frozenset({"input_lengths", "target_lengths", "batch_sizes", "cpu_nested_shape_example"})


def runs_on_host(signature: Signature, arguments: Arguments) -> bool:
    """Tell whether only the indices of an assignment are on a card. torch_npu then moves them to the host."""
    is_assignment = signature.family in _INDEXING and "values" in arguments
    return is_assignment and arguments["self"].is_cpu and arguments["values"].is_cpu


def common_card(signature: Signature, arguments: Arguments) -> int | None:
    """Return the operands' card. Refuse a second one, and host tensors except as scalars and as indices."""
    cards = {tensor.get_device() for tensor in tensors_in(*map(arguments.get, signature.tensors))}
    if len(cards) < 2 and -1 not in cards:
        return cards.pop() if cards else None
    found: list[tuple[str, torch.device]] = []
    for name in signature.tensors:
        any_host_tensor = name in _HOST_BY_DESIGN or (name == "indices" and signature.family in _INDEXING)
        may_be_scalar = name not in signature.written and not wheel.lists("no_host_numbers", signature.operator.name())
        found += [
            (name, tensor.device)
            for tensor in tensors_in(arguments.get(name))
            if not (tensor.is_cpu and (any_host_tensor or (may_be_scalar and tensor.dim() == 0)))
        ]
    first = next((device for _, device in found if device.type == "npu"), None)
    for name, device in found:
        if device != first:
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{first or memory.DEVICES[machine.chosen.card]} and {device}! (argument {name!r} of {signature.name})"
            )
    return None if first is None else first.index


def card_of_result(arguments: Arguments, operands_card: int | None) -> int | None:
    """Return the card where the result belongs, or None for another device. Point a request for a card at the host."""
    device = arguments.get("device")
    if device is None:
        return machine.chosen.card if operands_card is None else operands_card
    if device.type != "npu":
        return None
    if arguments.get("pin_memory"):
        raise RuntimeError("Only dense CPU tensors can be pinned")
    arguments["device"] = memory.HOST
    return machine.card_of(device)


def refuse_channels_last(signature: Signature, arguments: Arguments) -> None:
    wanted = arguments.get("memory_format")
    if wanted not in (torch.channels_last, torch.channels_last_3d):
        return
    # torch's composite operators and backward formulas ask for the order that a permuted input already has.
    source = arguments.get("self")
    inherited = source is not None and torch._prims_common.suggest_memory_format(source) == wanted
    if inherited:
        return
    problem = f"{signature.name} was asked for {wanted}. Only contiguous_format or preserve_format is supported."
    if signature.name != "_to_copy" or not arguments.get("dtype") or arguments.get("device"):
        raise RuntimeError(problem)
    limit = Limit(problem.rstrip("."), "torch_npu's source", "leave memory_format out")
    reporting.report("aten::_to_copy", limit, state.chip.name)


def refuse_complex_under_jit(results: list[torch.Tensor]) -> None:
    if state.switches.jit_compile and any(result.is_complex() for result in results):
        raise RuntimeError("Current settings do not support Complex dtype. Please try again with jit_compile=False.")
