"""What the reports of the checks with many steps have in common."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from typing_extensions import Self

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._compare.report import STRICT_PROBLEM, Report
from npu_testkit._compare.result import Comparison, LeafComparison


class RunReport(Report):
    """`_failure` is the first wrong value, and `_check` the name of the function that made the report."""

    _check: ClassVar[str]
    _device: DeviceInfo
    _failure: Comparison | None
    _limit_used: float | None

    def _first_failure(self) -> Comparison | None:
        return self._failure

    def _failed_as_weak(self) -> Self:
        leaf = LeafComparison("", False, f"{STRICT_PROBLEM}: {self.weaknesses[0].text}")
        # In place, since the caller of a `with` block already holds the report.
        object.__setattr__(self, "_failure", Comparison((leaf,), self._check))
        return self

    def _warning(self) -> str:
        return f"{self._check} passed, but {'; '.join(weakness.text for weakness in self.weaknesses[:4])}"

    def _remarks(self, notes: tuple[str, ...]) -> list[str]:
        """Return the closing lines of the text."""
        remarks = (*notes, *(weakness.text for weakness in self.weaknesses))
        return [*(f"Note: {remark}" for remark in remarks), self._device.describe()]

    def _common_record(self, kind: str, text: str) -> dict[str, Any]:
        return {
            "kind": kind,
            "title": self._check,
            "passed": self.passed,
            "text": text,
            "device": dataclasses.asdict(self._device),
            "limit_used": self._limit_used,
            "weaknesses": self.weaknesses,
            "failure": None if self._failure is None else self._failure._record(),
        }
