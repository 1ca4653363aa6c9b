"""What a run that follows a trace finds, besides values."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from npu_testkit._checks.layers.trace import Call, Phase, Role
from npu_testkit._compare.message import some
from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.record import Record


class Problem(NamedTuple):
    """Something wrong, and where it lies in the order of events."""

    call: Call
    phase: Phase
    order: float
    leaf: LeafComparison


@dataclass
class Outcome:
    """What a run found besides values.

    Attributes:
        matched: The reference's calls that this run made too.
        strays: The modules that only this run called, each with its caller.
        missing: The values that only the reference has.
        one_sided: The parameters that only one side uses.
        turned_off: The functions whose drawing this run turned off.
        altered: Whether any value differed from the reference's by so much as a bit.
        error: The exception in which the run ended.
        record: The forward pass of the model as a whole.
        on_cpu: By the path of each result that is on the CPU, the first call that returned it.
        outlines: Of each call's `args` and `kwargs`, under `Role.INPUT`, and of its result.
    """

    matched: dict[Call, None] = field(default_factory=dict)
    strays: list[tuple[Call, str]] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    missing: dict[str, None] = field(default_factory=dict)
    one_sided: list[str] = field(default_factory=list)
    turned_off: set[str] = field(default_factory=set)
    altered: bool = False
    error: Exception | None = None
    record: Record | None = None
    on_cpu: dict[str, Call] = field(default_factory=dict)
    outlines: dict[tuple[Call, Role], Any] = field(default_factory=dict)

    def add(self, call: Call, phase: Phase, order: float, quantity: str, text: str) -> None:
        self.problems.append(Problem(call, phase, order, LeafComparison(quantity, False, text)))

    def notes(self) -> list[str]:
        facts = ("Missing on the device", list(self.missing)), ("Parameters used on one side only", self.one_sided)
        return [f"{what}, and so not compared: {some(names)}" for what, names in facts if names]
