"""A torch.Generator that also knows "npu": torch's own cannot ask a Python backend for a generator."""

from __future__ import annotations

from typing import Any

import torch

from npu_testkit._sim.rules.randomness import DeviceGenerator, HostGenerator


class _AnyGenerator(type(HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, HostGenerator) if cls is Generator else type.__instancecheck__(cls, instance)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, HostGenerator) if cls is Generator else type.__subclasscheck__(cls, other)


class Generator(HostGenerator, metaclass=_AnyGenerator):  # type: ignore[misc]
    def __new__(cls, device: Any = "cpu") -> Any:
        if torch.device(device).type == "npu":
            return DeviceGenerator(torch.device(device))
        return HostGenerator(device) if cls is Generator else super().__new__(cls, device)


def install() -> None:
    torch.Generator = Generator  # type: ignore[misc]
