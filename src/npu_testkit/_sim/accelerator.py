"""Answering torch.accelerator from torch.npu: a Python backend has no other way to be asked."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._sim.npu import cards, memory, streams


def _nested_stats(index: int) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, size in memory.memory_stats(index).items():
        kind, pool, figure = name.split(".")
        nested.setdefault(kind, {}).setdefault(pool, {})[figure] = size
    return nested


_ANSWERS = {
    "synchronizeDevice": cards.synchronize,
    "setDeviceIndex": cards.set_device,
    "getStream": streams.current_stream,
    "setStream": streams.set_stream,
    "isAllocatorInitialized": cards.is_initialized,
    "emptyCache": memory.empty_cache,
    "getDeviceStats": _nested_stats,
    "getMemoryInfo": memory.mem_get_info,
    "resetPeakStats": memory.reset_peak_memory_stats,
    "resetAccumulatedStats": memory.reset_accumulated_memory_stats,
    "emptyHostCache": lambda: None,
}


def install() -> None:
    for name, answer in _ANSWERS.items():
        setattr(torch._C, f"_accelerator_{name}", answer)
