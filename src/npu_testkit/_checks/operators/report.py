"""What a check of operators found."""

from __future__ import annotations

import dataclasses
import os
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._checks.report import RunReport
from npu_testkit._compare.result import Comparison
from npu_testkit._reproducer.writer import Reproducer

NO_REFERENCE = "the CPU has no kernel or stand-in that takes these arguments"
COLLECTIVE = "a collective cannot be run again on the CPU"
NOT_DENSE = "an argument is sparse, nested or quantized"

_CALLS_DRAWN = 2000


@dataclass(frozen=True)
class WrongOperator:
    """An operator whose result on the device is wrong for the inputs that it was given.

    Attributes:
        name: Such as "aten.add.Tensor" or "torch_npu.npu_rms_norm".
        phase: "forward" or "backward".
        location: The file and line that called it; for torch's own derivatives, that of the forward operator.
        source: The text of that line.
        call: The operator with its arguments: the dtype, shape and layout of each tensor.
        detail: What is wrong with the result.
    """

    name: str
    phase: Literal["forward", "backward"]
    location: str | None
    source: str
    call: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}, {self.phase}" + (f", at {self.location}" if self.location else "")

    def _lines(self) -> list[str]:
        return [f"First wrong operator: {self}", *(f"  {line}" for line in (self.source, self.call) if line)]


@dataclass
class _Row:
    name: str
    checked: int = 0
    error: float | None = None
    passed: bool = True
    skipped: str = ""


class OperatorReport(RunReport):
    """What `assert_operator_parity` yields. It is filled in as the block runs.

    Attributes:
        checked: How many operator calls were judged.
        first_wrong: The first wrong call, at which checking stopped; else None.
        weaknesses: The reasons why a pass is a weak check.
    """

    __module__ = "npu_testkit"
    _check = "assert_operator_parity"

    def __init__(self, device: DeviceInfo) -> None:
        super().__init__(_device=device)
        self.checked = 0
        self.first_wrong: WrongOperator | None = None
        self._rows: dict[str, _Row] = {}
        self._calls: list[dict[str, Any]] = []
        self._calls_per_point = 1
        self._reproducer: Reproducer | None = None
        self._notes: list[str] = []

    @property
    def skipped(self) -> dict[str, str]:
        """For each operator of which some call was not checked, the reason."""
        return {row.name: row.skipped for row in self._rows.values() if row.skipped}

    def save_reproducer(self, folder: str | os.PathLike[str]) -> Path:
        """Write a script that shows the fault with torch alone, and return its path. It needs the `golden` extra.

        Raises:
            ValueError: No operator is wrong.
        """
        if self._reproducer is None:
            raise ValueError("There is nothing to reproduce: no operator is wrong")
        return self._reproducer.save(folder)

    def _headline(self) -> str:
        return f"{self.checked} operator call(s) checked"

    def _text(self, around: int | None) -> str:
        lines = [f"assert_operator_parity: {self._headline()}"]
        if self.first_wrong:
            lines += self.first_wrong._lines()
        if self._failure is not None:
            lines.append(textwrap.indent(str(Comparison(self._failure.leaves, _notice=None)), "  "))
        return "\n".join([*lines, *self._notes, *self._remarks(())])

    def _skip(self, name: str, reason: str) -> None:
        self._rows.setdefault(name, _Row(name)).skipped = reason

    def _add_call(self, name: str, phase: str, error: float, comparison: Comparison) -> None:
        row = self._rows.setdefault(name, _Row(name))
        row.checked, row.error, row.passed = row.checked + 1, max(row.error or 0, error), comparison.passed
        self.checked += 1
        self._add(name, comparison, name)
        self._draw({"number": self.checked, "phase": phase, "error": error, "passed": comparison.passed})

    def _draw(self, call: dict[str, Any]) -> None:
        """Keep a bounded number of calls for the picture: of each stretch of them, the worst."""

        def worst(calls: list[dict[str, Any]]) -> dict[str, Any]:
            return max(calls, key=lambda call: (not call["passed"], call["error"]))

        if (self.checked - 1) % self._calls_per_point:
            self._calls[-1] = worst([self._calls[-1], call])
            return
        if len(self._calls) == _CALLS_DRAWN:
            self._calls = [worst(self._calls[start : start + 2]) for start in range(0, _CALLS_DRAWN, 2)]
            self._calls_per_point *= 2
        self._calls.append(call)

    def _record(self) -> dict[str, Any]:
        is_stock = self._device.kind == "simulated" and all(name.startswith("aten.") for name in self._rows)
        rows = map(dataclasses.asdict, self._rows.values())
        return self._common_record("operators", str(self), operators=rows, calls=self._calls, same_operators=is_stock)
