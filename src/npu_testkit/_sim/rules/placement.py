"""Which devices an operator's arguments may be on."""

from __future__ import annotations

import torch

from npu_testkit._sim import memory, state
from npu_testkit._sim.signature import Arguments, Signature
from npu_testkit._sim.transfer import tensors_in

_INDEXING = frozenset({"index", "index_put", "_index_put_impl", "_unsafe_index", "_unsafe_index_put"})
_HOST_BY_DESIGN = frozenset({"input_lengths", "target_lengths", "batch_sizes", "cpu_nested_shape_example"})


def require_card(device: torch.device) -> None:
    if device.index:
        raise RuntimeError(f"invalid device {device}: the simulator has one card, {memory.DEVICE}")


def require_one_device(signature: Signature, arguments: Arguments) -> None:
    """Refuse host tensors, except as scalars and as indices."""
    for name in signature.tensors:
        if name in _HOST_BY_DESIGN or (name == "indices" and signature.family in _INDEXING):
            continue
        for tensor in tensors_in(arguments.get(name)):
            is_scalar = tensor.is_cpu and tensor.dim() == 0 and name not in signature.written
            if tensor.device != memory.DEVICE and not is_scalar:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{memory.DEVICE} and {tensor.device}! (argument {name!r} of {signature.name})"
                )


def result_is_on_device(arguments: Arguments) -> bool:
    """Tell where the result belongs, and point a request for the device at the host."""
    device = arguments.get("device")
    if device is None:
        return True
    if device.type != memory.DEVICE.type:
        return False
    require_card(device)
    arguments["device"] = memory.HOST
    return True


def refuse_channels_last(signature: Signature, arguments: Arguments) -> None:
    wanted = arguments.get("memory_format")
    if wanted not in (torch.channels_last, torch.channels_last_3d):
        return
    # torch's composite operators and backward formulas ask for the order that a permuted input already has.
    source = arguments.get("self")
    inherited = source is not None and torch._prims_common.suggest_memory_format(source) == wanted
    if inherited or torch._C._current_graph_task_id() != -1:
        return
    problem = f"{signature.name} was asked for {wanted}. Only contiguous_format or preserve_format is supported."
    if signature.name == "_to_copy" and arguments.get("dtype") and not arguments.get("device"):
        state.warn_once(f"{problem} A card raises this; the simulator lets a change of dtype through.")
    else:
        raise RuntimeError(problem)


def refuse_complex_under_jit(results: list[torch.Tensor]) -> None:
    if state.switches.jit_compile and any(result.is_complex() for result in results):
        raise RuntimeError("Current settings do not support Complex dtype. Please try again with jit_compile=False.")
