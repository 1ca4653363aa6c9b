"""The device's own random stream."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from npu_testkit._sim import memory
from npu_testkit._sim.rules import placement
from npu_testkit._sim.signature import Arguments, Signature, Step

# On a card the same seed gives other numbers than on the CPU, so it must here too.
_SEED_MASK = 0x5DEECE66D
_SEED_RANGE = 2**64
_HostGenerator: Any = torch.Generator
# The dispatcher hands a kernel a new Python object for the same generator.
_device_generators: weakref.WeakValueDictionary[int, DeviceGenerator] = weakref.WeakValueDictionary()


class DeviceGenerator(_HostGenerator):  # type: ignore[misc]
    """A host generator that stands for one on the device."""

    def __init__(self) -> None:
        _device_generators[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return memory.DEVICE

    def manual_seed(self, seed: int) -> DeviceGenerator:
        super().manual_seed(int(seed) % _SEED_RANGE ^ _SEED_MASK)
        return self

    def initial_seed(self) -> int:
        return int(super().initial_seed() ^ _SEED_MASK)

    def seed(self) -> int:
        super().seed()
        return self.initial_seed()

    def clone_state(self) -> DeviceGenerator:
        clone = DeviceGenerator()
        clone.set_state(self.get_state())
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceGenerator, (), self.get_state()

    def __setstate__(self, state: torch.Tensor) -> None:
        self.set_state(state)


class _AnyGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _HostGenerator) if cls is Generator else type.__instancecheck__(cls, instance)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, _HostGenerator) if cls is Generator else type.__subclasscheck__(cls, other)


class Generator(_HostGenerator, metaclass=_AnyGenerator):  # type: ignore[misc]
    """Takes the place of torch.Generator, which cannot ask a Python backend for a generator."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == memory.DEVICE.type:
            placement.require_card(torch.device(device))
            return DeviceGenerator().manual_seed(_HostGenerator().initial_seed())
        return _HostGenerator(device) if cls is Generator else super().__new__(cls, device)


default_generator = DeviceGenerator().manual_seed(torch.initial_seed())


def draw_from_device_stream(signature: Signature, step: Step) -> Step:
    if not signature.random:
        return step

    def run(arguments: Arguments) -> Any:
        given = arguments.get("generator")
        if given is not None and given._cdata not in _device_generators:
            raise RuntimeError(f"Expected a 'npu' device type for generator but found '{given.device.type}'")
        if "generator" in signature.names:
            return step(arguments | {"generator": given or default_generator})
        host_state = torch.get_rng_state()
        torch.set_rng_state(default_generator.get_state())
        try:
            return step(arguments)
        finally:
            default_generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)

    return run
