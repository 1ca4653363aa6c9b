"""What is known about this run, for layers that may not import each other: its device, and who watches its checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

DeviceKind = Literal["hardware", "no card", "simulated", "other"]
"""An Ascend card, the real torch_npu without one, the simulator, or another torch device."""


@dataclass(frozen=True)
class DeviceInfo:
    kind: DeviceKind
    device: str
    name: str
    reason: str

    @property
    def is_torch_npu(self) -> bool:
        """The vendor's own package runs."""
        return self.kind in ("hardware", "no card")

    @property
    def imitates_a_card(self) -> bool:
        return self.kind in ("simulated", "no card")

    def describe(self) -> str:
        if self.kind == "no card":
            return f"NO CARD: {self.device} ({self.name}) is torch_npu without a driver; says nothing about its kernels"
        if self.kind == "simulated":
            return f"SIMULATED {self.device} ({self.name}): computed on the CPU; says nothing about Ascend's kernels"
        if self.kind == "hardware":
            return f"Ascend hardware {self.device} ({self.name})"
        return f"{self.device} ({self.name}): not an Ascend device"


device_info: DeviceInfo | None = None
"""The device under test; None until it has started."""

device_requests = 0
"""How often the device has been asked for. The pytest plugin tells from it which tests used the device."""

announce_device = True
"""Whether starting the simulator says so on stderr. A runner that says it in its own output turns this off."""

observers: list[Callable[[object], None]] = []
"""Each is called with the Comparison or LayerReport behind every verdict given to a user, passing or failing."""


def notify(result: object) -> None:
    for observer in observers:
        observer(result)


def simulation_notice() -> str | None:
    """Return the line that every failure carries in a run that only imitates a card."""
    return device_info.describe() if device_info and device_info.imitates_a_card else None


@dataclass(frozen=True)
class Finding:
    """A call on the simulator that a card refuses, hands to the CPU, or computes with a known defect."""

    operator: str
    limit: str
    source: str
    advice: str
    location: str
    falls_back: bool = False
    outcome: str = "is refused"  # what a card does, and whether `allow` has accepted that
    deviates: bool = False

    @property
    def is_refused(self) -> bool:
        """A card refuses the call, or may."""
        return not (self.falls_back or self.deviates)


findings: list[Finding] = []
"""Every distinct finding of this process, in order."""

lists_refusals = False
"""A script is run for its whole list of findings, so a call that breaks a limit of the tables goes ahead."""

has_hidden_a_refusal = False
"""Such a call has gone ahead, so the script must not end as a success."""

tallies: dict[str, set[str]] = {}
"""What the closing line counts: by a phrase such as "Triton kernels interpreted", the names of the things counted."""

MASKS, FALSE_MASKS = "Triton masks", "Triton masks that were false"
"""Two tallies of kernels' lines. Only their difference is shown."""


def report_finding(finding: Finding) -> None:
    if finding not in findings:
        findings.append(finding)


def tally(what: str, key: str) -> None:
    tallies.setdefault(what, set()).add(key)
