"""What a check of operators found."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._checks.report import RunReport
from npu_testkit._compare.result import Comparison, Weakness, jsonable
from npu_testkit._report import passes
from npu_testkit._reproducer.writer import Reproducer

NO_REFERENCE = "the CPU has no kernel or stand-in that takes these arguments"
NOT_DENSE = "an argument is sparse, nested or quantized"

_CALLS_DRAWN = 2000
_ALLOWANCES_LISTED = 50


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
    """

    __module__ = "npu_testkit"
    _check = "assert_operator_parity"

    def __init__(self, device: DeviceInfo) -> None:
        self.checked = 0
        self.first_wrong: WrongOperator | None = None
        self._weaknesses: tuple[Weakness, ...] = ()
        self._device = device
        self._rows: dict[str, _Row] = {}
        self._calls: list[dict[str, Any]] = []
        self._calls_per_point = 1
        self._limit_used: float | None = None
        self._allowances: list[dict[str, str]] = []
        self._failure: Comparison | None = None
        self._reproducer: Reproducer | None = None
        self._notes: list[str] = []

    @property
    def weaknesses(self) -> tuple[Weakness, ...]:
        """The reasons why a pass is a weak check."""
        return self._weaknesses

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

    def __str__(self) -> str:
        lines = [f"assert_operator_parity: {self.checked} operator call(s) checked"]
        if self.first_wrong:
            lines += self.first_wrong._lines()
        if self._failure is not None:
            lines.append(textwrap.indent(str(self._failure), "  "))
        return "\n".join([*lines, *self._notes, *self._remarks(())])

    def _skip(self, name: str, reason: str) -> None:
        self._rows.setdefault(name, _Row(name)).skipped = reason

    def _weaken(self, kind: str, text: str) -> None:
        self._weaknesses = tuple(dict.fromkeys((*self.weaknesses, Weakness(kind, text))))

    def _add(self, name: str, phase: str, error: float, comparison: Comparison) -> None:
        row = self._rows.setdefault(name, _Row(name))
        row.checked, row.error, row.passed = row.checked + 1, max(row.error or 0, error), comparison.passed
        self.checked += 1
        if comparison.limit_used is not None:
            self._limit_used = max(self._limit_used or 0, comparison.limit_used)
        for weakness in comparison.weaknesses:
            if not any(known.kind == weakness.kind and known.text.startswith(f"{name}:") for known in self.weaknesses):
                self._weaken(weakness.kind, f"{name}: {weakness.text}")
        if len(self._allowances) < _ALLOWANCES_LISTED and any(leaf.allowance for leaf in comparison.leaves):
            found = passes.allowances(comparison._record())
            self._allowances += [value | {"where": f"{name}, {value['where']}"} for value in found]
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

    def _fail(self, wrong: WrongOperator, failure: Comparison, reproducer: Reproducer) -> None:
        self.first_wrong, self._failure, self._reproducer = wrong, failure, reproducer

    def _write_reproducer(self, parent: str | None) -> str:
        """Write it into a new folder under `parent`, or under the temporary folder. Return a line that says so."""
        assert self.first_wrong is not None
        try:
            if parent:
                Path(parent).mkdir(parents=True, exist_ok=True)
            return (
                f"Reproducer: {self.save_reproducer(tempfile.mkdtemp(prefix=f'{self.first_wrong.name}-', dir=parent))}"
            )
        except (ImportError, OSError, TypeError, ValueError) as error:  # the finding matters more than its script
            return f"No reproducer was written: {error}"

    def _record(self) -> dict[str, Any]:
        own = {
            "allowances": self._allowances,
            "operators": map(dataclasses.asdict, self._rows.values()),
            "calls": self._calls,
            "same_operators": self._device.kind == "simulated" and all(n.startswith("aten.") for n in self._rows),
        }
        record: dict[str, Any] = jsonable(self._common_record("operators", str(self)) | own)
        return record
