"""Seeding the device."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from npu_testkit._sim.npu.cards import DeviceLike, set_device
from npu_testkit._sim.rules.randomness import default_generator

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

default_generators = (default_generator,)


def _is_in_bad_fork() -> bool:
    """torch.manual_seed asks this first. Host memory survives a fork."""
    return False


def manual_seed(seed: int) -> None:
    default_generator.manual_seed(seed)


def seed() -> None:
    default_generator.seed()


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state(device: DeviceLike = "npu") -> torch.Tensor:
    set_device(device)
    return default_generator.get_state()  # type: ignore[no-any-return]


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "npu") -> None:
    set_device(device)
    default_generator.set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, new_state in enumerate(new_states):
        set_rng_state(new_state, index)
