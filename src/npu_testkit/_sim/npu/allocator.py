"""The caching allocator's own calls. The simulator has no such allocator: a storage's bytes come from the host's."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch

from npu_testkit._sim import machine, usage
from npu_testkit._sim.npu.cards import DeviceLike, card_index

__all__ = [
    "NPUPluggableAllocator",
    "_dump_snapshot",
    "_record_memory_history",
    "_snapshot",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "ipc_collect",
    "memory_snapshot",
    "set_per_process_memory_fraction",
]

_raw: dict[int, torch.Tensor] = {}
_fractions: dict[int, float] = {}


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: Any = None) -> int:
    block = torch.empty(size, dtype=torch.uint8, device=f"npu:{card_index(device)}")
    _raw[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x} is not from caching_allocator_alloc, or was freed")


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Keep the fraction. A simulated card never runs out of memory."""
    if not isinstance(fraction, float):
        raise TypeError(f"fraction must be a float, not {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction is {fraction}; valid values are from 0 to 1")
    _fractions[card_index(device)] = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return _fractions.get(card_index(device), 1.0)


def get_allocator_backend() -> str:
    return "native"


def host_empty_cache() -> None:
    """Pinned memory is never cached."""


def ipc_collect() -> None:
    """No memory is shared between processes."""


def memory_snapshot() -> list[dict[str, Any]]:
    """Return a segment of one block for each storage that is alive."""
    segments = []
    for held in usage.live():
        address, size = held.host.data_ptr(), held.host.nbytes()
        block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": []}
        sizes = dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size)
        segments.append({"device": held.card, "address": address, "stream": 0, "blocks": [block], **sizes})
    return segments


def _record_memory_history(enabled: Any = "all", *args: Any, device: DeviceLike = None, **options: Any) -> None:
    """No history is kept, so a snapshot's traces are empty."""
    card_index(device)


def _snapshot(device: DeviceLike = None) -> dict[str, Any]:
    card_index(device)
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(machine.count)], "simulated": True}


def _dump_snapshot(filename: str = "dump_snapshot.pickle") -> None:
    Path(filename).write_bytes(pickle.dumps(_snapshot()))


class NPUPluggableAllocator:
    """It can be named, in an annotation for example. Its native code would need Ascend's runtime."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        raise NotImplementedError(f"the simulator cannot use the allocator in {path_to_so_file}, which needs a card")


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    raise NotImplementedError("the simulator cannot change its allocator")
