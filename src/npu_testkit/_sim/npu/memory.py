"""Memory counters."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from npu_testkit._sim import machine, usage
from npu_testkit._sim.npu.cards import DeviceLike, _get_device_index, get_device_properties

__all__ = [
    "empty_cache",
    "max_memory_allocated",
    "max_memory_cached",
    "max_memory_reserved",
    "memory_allocated",
    "memory_cached",
    "memory_reserved",
    "memory_stats",
    "memory_stats_as_nested_dict",
    "memory_summary",
    "reset_accumulated_memory_stats",
    "reset_max_memory_allocated",
    "reset_max_memory_cached",
    "reset_peak_memory_stats",
]

_Result = TypeVar("_Result")


def _counters(device: DeviceLike) -> dict[str, usage.Counter]:
    card = usage.of_card[machine.require(_get_device_index(device, optional=True))]
    return {
        "active_bytes": card.allocated(),
        "allocated_bytes": card.allocated(),
        "allocation": card.blocks(),
        "reserved_bytes": card.reserved(),
    }


def memory_stats(device: DeviceLike = None) -> dict[str, int]:
    return collections.OrderedDict(
        (f"{kind}.all.{figure}", getattr(counter, figure))
        for kind, counter in _counters(device).items()
        for figure in ("allocated", "current", "freed", "peak")
    )


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, size in memory_stats(device).items():
        kind, pool, figure = name.split(".")
        nested.setdefault(kind, {}).setdefault(pool, {})[figure] = size
    return nested


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    return "\n".join(["Simulated npu memory", *(f"{name:32}{size:>16}" for name, size in memory_stats(device).items())])


def memory_allocated(device: DeviceLike = None) -> int:
    return _counters(device)["allocated_bytes"].current


def max_memory_allocated(device: DeviceLike = None) -> int:
    return _counters(device)["allocated_bytes"].peak


def memory_reserved(device: DeviceLike = None) -> int:
    return _counters(device)["reserved_bytes"].current


def max_memory_reserved(device: DeviceLike = None) -> int:
    return _counters(device)["reserved_bytes"].peak


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    for counter in _counters(device).values():
        counter.peak = counter.current


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    for counter in _counters(device).values():
        counter.allocated, counter.before_reset = 0, counter.current


def empty_cache() -> None:
    for card in usage.of_card:
        card.reserved().current = card.allocated().current


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    total = get_device_properties(device).total_memory
    return total - memory_reserved(device), total


def _older_name_of(function: Callable[[DeviceLike], _Result]) -> Callable[[DeviceLike], _Result]:
    def older(device: DeviceLike = None) -> _Result:
        warnings.warn(f"This name is deprecated; call torch.npu.{function.__name__}", DeprecationWarning, stacklevel=2)
        return function(device)

    return older


memory_cached, max_memory_cached = _older_name_of(memory_reserved), _older_name_of(max_memory_reserved)
reset_max_memory_allocated = reset_max_memory_cached = _older_name_of(reset_peak_memory_stats)
