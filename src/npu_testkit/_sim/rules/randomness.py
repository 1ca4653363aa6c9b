"""Each card's own random stream."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from npu_testkit._sim import machine, memory
from npu_testkit._sim.signature import Arguments, Signature, Step

# On a card the same seed gives other numbers than on the CPU, so it must here too.
_SEED_MASK = 0x5DEECE66D
_SEED_RANGE = 2**64
HostGenerator: Any = torch.Generator
# The dispatcher hands a kernel a new Python object for the same generator.
_device_generators: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


class DeviceGenerator(HostGenerator):  # type: ignore[misc]
    """A host generator that stands for one on the device."""

    def __new__(cls, card: int = 0) -> Any:
        return super().__new__(cls)

    def __init__(self, card: int = 0) -> None:
        self._card = card
        _device_generators[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return memory.DEVICES[self._card]

    def manual_seed(self, seed: int) -> DeviceGenerator:
        super().manual_seed(int(seed) % _SEED_RANGE ^ _SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return int(super().initial_seed() ^ _SEED_MASK)

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def clone_state(self) -> DeviceGenerator:
        clone = DeviceGenerator(self._card)
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (self._card,), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)


_first_seed = torch.initial_seed()
_defaults: list[DeviceGenerator] = []


def default_generators() -> list[DeviceGenerator]:
    """Return each card's own generator."""
    _defaults.extend(DeviceGenerator(card).manual_seed(_first_seed) for card in range(len(_defaults), machine.count))
    return _defaults[: machine.count]


def live_generators() -> list[DeviceGenerator]:
    default_generators()
    return list(_device_generators.values())


def draw_on_card(card: int, signature: Signature, step: Step, arguments: Arguments) -> Any:
    """Run a random operator with the generator that it was given, or else with the card's."""
    given, default = arguments.get("generator"), default_generators()[card]
    if given is not None and given._cdata not in _device_generators:
        raise RuntimeError(f"Expected a 'npu' device type for generator but found '{given.device.type}'")
    if "generator" in signature.names:
        return step(arguments | {"generator": given or default})
    host_state = torch.get_rng_state()
    torch.set_rng_state(default.get_state())
    try:
        return step(arguments)
    finally:
        default.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)
