"""What is known about this run, for layers that may not import each other: its device, and who watches its checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["hardware", "simulated", "other"]
"""An Ascend card, the simulator, or another torch device."""


@dataclass(frozen=True)
class DeviceInfo:
    kind: DeviceKind
    device: str
    name: str
    reason: str

    def describe(self) -> str:
        if self.kind == "simulated":
            return f"SIMULATED {self.device} ({self.name}): computed on the CPU; says nothing about Ascend's kernels"
        if self.kind == "hardware":
            return f"Ascend hardware {self.device} ({self.name})"
        return f"{self.device} ({self.name}): not an Ascend device"


device_info: DeviceInfo | None = None
"""The device under test; None until it has started."""

announce_device = True
"""Whether starting the simulator says so on stderr. A runner that says it in its own output turns this off."""

observers: list[Callable[[object], None]] = []
"""Each is called with the Comparison or LayerReport behind every verdict given to a user, passing or failing."""


def notify(result: object) -> None:
    for observer in observers:
        observer(result)


def simulation_notice() -> str | None:
    """Return the line that every failure carries in a simulated run."""
    return device_info.describe() if device_info and device_info.kind == "simulated" else None
