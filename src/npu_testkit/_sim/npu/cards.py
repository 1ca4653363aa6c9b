"""Choosing and describing the card."""

from __future__ import annotations

import contextlib
import os
import warnings
from dataclasses import dataclass

import torch

from npu_testkit._sim import memory, state
from npu_testkit._sim.rules import placement

__all__ = [
    "can_device_access_peer",
    "current_device",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "init",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "set_device",
    "synchronize",
]

DeviceLike = torch.device | str | int | None


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


def card_index(device: DeviceLike) -> int:
    if device is None or isinstance(device, int):
        return device or 0
    parsed = torch.device(device)
    if parsed.type != memory.DEVICE.type:
        raise ValueError(f"Expected a npu device, but got: {device}")
    return parsed.index or 0


def set_device(device: DeviceLike) -> None:
    placement.require_card(torch.device(memory.DEVICE.type, max(card_index(device), 0)))


def synchronize(device: DeviceLike = None) -> None:
    """Every operator has finished by the time it returns."""
    set_device(device)


class device(contextlib.nullcontext[None]):
    def __init__(self, device: DeviceLike) -> None:
        set_device(device)
        super().__init__()


class device_of(device):
    def __init__(self, obj: torch.Tensor) -> None:
        super().__init__(obj.device if obj.device.type == memory.DEVICE.type else -1)


def init() -> None:
    """The card is up as soon as this module exists."""


def is_available() -> bool:
    return True


is_initialized = is_available


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def get_device_properties(device_name: DeviceLike = None) -> DeviceProperties:
    if card_index(device_name) != 0:
        raise AssertionError("Invalid device id")  # torch_npu's choice of exception
    return DeviceProperties(state.chip.name, state.chip.family.memory_gib << 30)


def get_device_name(device_name: DeviceLike = None) -> str:
    return get_device_properties(device_name).name


def can_device_access_peer(device_id: DeviceLike, peer_device_id: DeviceLike) -> bool:
    return get_device_properties(device_id) != get_device_properties(peer_device_id)


def get_device_capability(device: DeviceLike = None) -> tuple[int, int] | None:
    major, _, minor = os.environ.get("TORCH_NPU_DEVICE_CAPABILITY", "").strip().partition(".")
    if major.isdigit() and minor.isdigit():
        return int(major), int(minor)
    warnings.warn("An NPU has no capability; set TORCH_NPU_DEVICE_CAPABILITY=major.minor to give it one.", stacklevel=2)
    return None


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return state.chip.family.bf16
