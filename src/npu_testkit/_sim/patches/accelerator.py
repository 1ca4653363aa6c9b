"""Answering torch.accelerator from torch.npu: a Python backend has no other way to be asked."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._sim.npu import cards, memory, streams

_ANSWERS = {
    "synchronizeDevice": cards.synchronize,
    "setDeviceIndex": cards.set_device,
    "getDeviceIndex": cards.current_device,
    "exchangeDevice": cards._exchange_device,
    "maybeExchangeDevice": cards._exchange_device,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "isAllocatorInitialized": cards.is_initialized,
    "emptyCache": memory.empty_cache,
    "getDeviceStats": memory.memory_stats_as_nested_dict,
    "getMemoryInfo": memory.mem_get_info,
    "resetPeakStats": memory.reset_peak_memory_stats,
    "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
    "emptyHostCache": lambda: None,
}


def _scatter(
    tensor: torch.Tensor, devices: list[int], sizes: list[int] | None, dim: int, streams: Any
) -> list[torch.Tensor]:
    """Once an accelerator exists nn.DataParallel uses it, through functions that torch has only for CUDA."""
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return [part.to(f"npu:{card}") for part, card in zip(parts, devices, strict=False)]


def _broadcast_coalesced(tensors: list[torch.Tensor], devices: list[int], buffer_size: int) -> list[list[torch.Tensor]]:
    return [[tensor.to(f"npu:{card}") for tensor in tensors] for card in devices]


def _gather(tensors: list[torch.Tensor], dim: int, destination: int) -> torch.Tensor:
    return torch.cat([tensor.to("cpu" if destination == -1 else f"npu:{destination}") for tensor in tensors], dim)


def install() -> None:
    vars(torch._C).update(_scatter=_scatter, _gather=_gather, _broadcast_coalesced=_broadcast_coalesced)
    for name, answer in _ANSWERS.items():
        setattr(torch._C, f"_accelerator_{name}", answer)
