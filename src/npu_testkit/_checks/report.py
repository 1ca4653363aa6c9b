"""What the reports of the checks with many steps have in common."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from typing_extensions import Self

from npu_testkit._base.current_run import DeviceInfo
from npu_testkit._compare.report import Report
from npu_testkit._compare.result import Comparison, LeafComparison, Weakness, jsonable
from npu_testkit._report.passes import allowance

_ALLOWANCES_LISTED = 50


@dataclass(kw_only=True, repr=False, eq=False)
class RunReport(Report):
    """A check fills it in as it goes.

    `_failure` is the first wrong value, and `_check` the name of the function that made the report.
    """

    _check: ClassVar[str]
    _device: DeviceInfo
    weaknesses: tuple[Weakness, ...] = ()
    _limit_used: float | None = None
    _allowances: tuple[dict[str, str], ...] = ()
    _failure: Comparison | None = field(default=None, compare=False)
    _weakened: set[object] = field(default_factory=set, compare=False)

    def __str__(self) -> str:
        return self._text(None)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._headline()}>"

    @abstractmethod
    def _headline(self) -> str: ...

    @abstractmethod
    def _text(self, around: int | None) -> str:
        """Return the report with the rows within `around` of the first divergence, or with all."""

    def _add(self, step: str, comparison: Comparison, key: object = None) -> None:
        if comparison.limit_used is not None:
            self._limit_used = max(self._limit_used or 0, comparison.limit_used)
        for leaf in comparison.leaves:
            if leaf.allowance:
                self._allow(allowance(f"{step}, {leaf.path}", dataclasses.asdict(leaf)))
            for kind, text in leaf.weaknesses:
                self._weaken(kind, f"{step}, {leaf.path}: {text}", key)

    def _allow(self, entry: dict[str, str]) -> None:
        if len(self._allowances) < _ALLOWANCES_LISTED:
            self._allowances += (entry,)

    def _weaken(self, kind: str, text: str, key: object = None) -> None:
        """Steps repeat weaknesses, so the first for each key is kept."""
        if (kind, key) not in self._weakened:
            self._weakened.add((kind, key))
            self.weaknesses += (Weakness(kind, text),)

    def _brief(self) -> str:
        return self._text(4)

    def _first_failure(self) -> Comparison | None:
        return self._failure

    def _failed(self, problems: Mapping[Weakness, str], advice: str) -> Self:
        leaves = tuple(LeafComparison("", False, text, weaknesses=(each,)) for each, text in problems.items())
        # In place, since the caller of a `with` block already holds the report.
        self._failure = Comparison(leaves, self._check, _advice=advice)
        return self

    def _but(self) -> str:
        """Return the end of the headline of a check that found no divergence."""
        return "" if self._failure is None else f", but {self._failure.leaves[0].problem}"

    def _warning(self) -> str:
        return f"{self._check} passed, but {'; '.join(weakness.text for weakness in self.weaknesses[:4])}"

    def _remarks(self, notes: tuple[str, ...]) -> list[str]:
        """Return the closing lines of the text."""
        remarks = (*notes, *(weakness.text for weakness in self.weaknesses))
        advice = [] if self._failure is None else self._failure._advice.splitlines()
        return [*(f"Note: {remark}" for remark in remarks), self._device.describe(), *advice]

    def _common_record(self, kind: str, text: str, **own: Any) -> dict[str, Any]:
        common = {
            "kind": kind,
            "title": self._check,
            "passed": self.passed,
            "text": text,
            "device": dataclasses.asdict(self._device),
            "limit_used": self._limit_used,
            "weaknesses": self.weaknesses,
            "allowances": self._allowances,
            "failure": None if self._failure is None else self._failure._record(),
        }
        return dict(jsonable(common | own))
