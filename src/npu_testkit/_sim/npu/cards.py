"""Choosing and describing a card."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch

from npu_testkit._sim import machine, queue, state, usage
from npu_testkit._sim.ordering import timelines

__all__ = [
    "_get_device_index",
    "_lazy_call",
    "_lazy_init",
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_limit",
    "get_device_name",
    "get_device_properties",
    "get_soc_version",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
    "utilization",
]

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    major: None = None
    minor: None = None

    @property
    def multi_processor_count(self) -> int:
        return self.vector_core_num


def _get_device_index(device: object, optional: bool = False, allow_cpu: bool = False) -> int:
    """Return the index that an argument names, whether or not there is such a card."""
    if isinstance(device, int):
        return device
    if isinstance(device, _DeviceContext):
        return device.idx
    parsed = torch.device(device if isinstance(device, str | torch.device) else "npu")
    if parsed.type == "cpu" and allow_cpu:
        return -1
    if parsed.type != "npu":
        raise ValueError(f"Expected a npu device, but got: {device}")
    if parsed.index is None and not optional:
        raise ValueError(f"Expected a torch.device with a specified index or an integer, but got: {device}")
    return machine.chosen.card if parsed.index is None else parsed.index


def card_index(device: DeviceLike) -> int:
    """Return the card that an argument names. No index, or a negative one, means the current card."""
    index = _get_device_index(device, optional=True)
    return machine.chosen.card if index < 0 else machine.require(index)


def set_device(device: DeviceLike) -> None:
    machine.chosen.card = card_index(device)


def _exchange_device(device: int) -> int:
    """Choose a card and return the one chosen before. A negative index changes nothing."""
    if device < 0:
        return -1
    before = current_device()
    set_device(device)
    return before


def synchronize(device: DeviceLike = None) -> None:
    card = card_index(device)
    others = (each for each in timelines.busy() if each.card == card and not each.capture)
    queue.synchronize("torch.npu.synchronize()", timelines.chosen.timelines[card], timelines.defaults[card], *others)
    for wait in queue.waits:
        wait()


class device:
    def __init__(self, device: DeviceLike) -> None:
        self.idx = _get_device_index(device, optional=True)
        self.prev_idx = -1

    def __enter__(self) -> None:
        self.prev_idx = _exchange_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        _exchange_device(self.prev_idx)


_DeviceContext = device


class device_of(device):
    def __init__(self, obj: torch.Tensor) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else -1)


def init() -> None:
    """The card is up as soon as this module exists."""


_lazy_init = init


def _lazy_call(cb: Callable[[], object]) -> None:
    cb()


def is_available() -> bool:
    return True


is_initialized = is_available


def device_count() -> int:
    return machine.count


def current_device() -> int:
    return machine.chosen.card


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    if not 0 <= _get_device_index(device_name, optional=True) < machine.count:
        raise AssertionError("Invalid device id")  # torch_npu's choice of exception
    chip = state.chip
    return DeviceProperties(chip.name, usage.capacity, chip.cube_cores, chip.vector_cores)


def get_device_limit(device: int) -> dict[str, int]:
    if isinstance(device, bool) or not isinstance(device, int):
        raise TypeError(f"device must be an int, not {type(device).__name__}")
    properties = get_device_properties(device)
    return {"cube_core_num": properties.cube_core_num, "vector_core_num": properties.vector_core_num}


def utilization(device: DeviceLike = None) -> int:
    """A simulated card is idle whenever the host can ask."""
    get_device_properties(device)
    return 0


def get_device_name(device_name: DeviceLike = None) -> str:
    return get_device_properties(device_name).name


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    for each in (device_id, peer_device_id):
        get_device_properties(each)
    return card_index(device_id) != card_index(peer_device_id)


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    if given := re.fullmatch(r"(\d+)\.(\d+)", os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "")):
        return int(given[1]), int(given[2])
    warnings.warn("An NPU has no capability; set TORCH_NPU_DEVICE_CAPABILITY=major.minor to give it one.", stacklevel=2)
    return None


def get_soc_version() -> int:
    return state.chip.soc


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """torch_npu compares the chip's number with the 910B1's, so it says yes for the 310B, which has no bf16."""
    return state.chip.soc >= 220
