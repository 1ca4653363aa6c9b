"""Seeding the device."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from npu_testkit._sim.npu.cards import DeviceLike, _get_device_index
from npu_testkit._sim.rules import randomness

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]

default_generators = tuple(randomness.default_generators())


def _generator(device: DeviceLike = None) -> randomness.DeviceGenerator:
    return randomness.default_generators()[_get_device_index(device, optional=True)]


def _is_in_bad_fork() -> bool:
    """torch.manual_seed asks this first. Host memory survives a fork."""
    return False


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    for generator in randomness.default_generators():
        generator.manual_seed(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    _generator(device).set_state(new_state)


def _get_rng_state_offset(device: DeviceLike = "npu") -> int:
    return _generator(device).get_offset()


def _set_rng_state_offset(offset: int, device: DeviceLike = "npu") -> None:
    _generator(device).set_offset(offset)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in randomness.default_generators()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
