"""The caching allocator's own calls. The simulator has no such allocator: a storage's bytes come from the host's."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

import torch

from npu_testkit._sim import machine, usage
from npu_testkit._sim.npu.cards import DeviceLike, _get_device_index
from npu_testkit._sim.npu.streams import Stream

__all__ = [
    "NPUPluggableAllocator",
    "caching_allocator_alloc",
    "caching_allocator_delete",
    "change_current_allocator",
    "get_allocator_backend",
    "get_per_process_memory_fraction",
    "host_empty_cache",
    "memory_snapshot",
    "set_per_process_memory_fraction",
]

_raw: dict[int, torch.Tensor] = {}


def _card(device: DeviceLike) -> int:
    """Unlike the counters, these calls do not take "npu" without an index."""
    return machine.require(_get_device_index(device, optional=device is None))


def caching_allocator_alloc(size: int, device: DeviceLike = None, stream: Stream | int | None = None) -> int:
    if not isinstance(stream, Stream | int | None):
        raise TypeError(f"stream must be a torch.npu.Stream or its address, not {type(stream).__name__}")
    block = torch.empty(size, dtype=torch.uint8, device=f"npu:{_card(device)}")
    _raw[block.data_ptr()] = block
    return block.data_ptr()


def caching_allocator_delete(mem_ptr: int) -> None:
    if _raw.pop(mem_ptr, None) is None and mem_ptr:
        raise RuntimeError(f"invalid device pointer: {mem_ptr:#x} is not from caching_allocator_alloc, or was freed")


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    if not isinstance(fraction, float):
        raise TypeError(f"fraction must be a float, not {type(fraction).__name__}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction is {fraction}; valid values are from 0 to 1")
    usage.of_card[_card(device)].set_fraction(fraction)


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    return usage.of_card[_card(device)].fraction


def get_allocator_backend() -> str:
    return "native"


def host_empty_cache() -> None:
    """Pinned memory is never cached."""


def ipc_collect() -> None:
    """No memory is shared between processes."""


def memory_snapshot(mempool_id: tuple[int, int] | None = None) -> list[dict[str, Any]]:
    """Return a segment of one block for each storage that is alive. No storage is in a graph's pool."""
    segments = []
    for held in usage.live() if mempool_id is None or not any(mempool_id) else ():
        address, size = held.host.data_ptr(), held.host.nbytes()
        block = {"address": address, "size": size, "requested_size": size, "state": "active_allocated", "frames": []}
        sizes = dict.fromkeys(("total_size", "allocated_size", "active_size", "requested_size"), size)
        segments.append({"device": held.card, "address": address, "stream": 0, "blocks": [block], **sizes})
    return segments


def _record_memory_history(enabled: str | None = "all", *args: Any, **kwargs: Any) -> None:
    """No history is kept, so a snapshot's traces are empty."""
    _check_history_options(enabled, *args, **kwargs)


def _check_history_options(
    enabled: object, context: object = "all", stacks: object = "all", max_entries: int = 0, device: object = None
) -> None:
    for name, value, valid in (
        ("enabled", enabled, (None, "state", "all")),
        ("context", context, (None, "state", "alloc", "all")),
        ("stacks", stacks, ("python", "all")),
    ):
        if value not in valid:
            error = RuntimeError if isinstance(value, str) else TypeError
            raise error(f"{name} is {value!r}; valid values are {', '.join(map(repr, valid))}")


def _snapshot(device: DeviceLike = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
    return {"segments": memory_snapshot(), "device_traces": [[] for _ in range(machine.count)], "simulated": True}


def _dump_snapshot(filename: str = "dump_snapshot.pickle", augment_with_fx_traces: bool = False) -> None:
    Path(filename).write_bytes(pickle.dumps(_snapshot()))


class NPUPluggableAllocator:
    """It can be named, in an annotation for example. Its native code would need Ascend's runtime."""

    def __init__(self, path_to_so_file: str, alloc_fn_name: str, free_fn_name: str) -> None:
        raise NotImplementedError(f"the simulator cannot use the allocator in {path_to_so_file}, which needs a card")


def change_current_allocator(allocator: NPUPluggableAllocator) -> None:
    raise NotImplementedError("the simulator cannot change its allocator")
