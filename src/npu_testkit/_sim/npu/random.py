"""Seeding the device."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from npu_testkit._sim.npu.cards import DeviceLike, card_index
from npu_testkit._sim.rules import randomness

__all__ = [
    "_is_in_bad_fork",
    "default_generators",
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
    return randomness.default_generators()[card_index(device)]


def _is_in_bad_fork() -> bool:
    """torch.manual_seed asks this first. Host memory survives a fork."""
    return False


def manual_seed(seed: int) -> None:
    _generator().manual_seed(seed)


def manual_seed_all(seed: int) -> None:
    for generator in randomness.default_generators():
        generator.manual_seed(seed)


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    return _generator(device).get_state()  # type: ignore[no-any-return]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [generator.get_state() for generator in randomness.default_generators()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
