"""What every check returns, and the one way in which each ends."""

from __future__ import annotations

import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

from typing_extensions import Self

from npu_testkit._base import allowing, current_run, settings, user_code
from npu_testkit._base.errors import MismatchError, WeakCheckWarning
from npu_testkit._report import page

if TYPE_CHECKING:
    from npu_testkit._compare.result import Comparison, Weakness

__unittest = True

R = TypeVar("R", bound="Report")

STRICT_PROBLEM = "the check is weak, and strict mode makes that a failure"

strict_test = ContextVar("strict_test", default=False)
"""Whether the running test belongs to a TestCase with `strict = True`."""


class Report(ABC):
    """The base of every check's outcome. It is true if the check passed, and `str()` gives it in words."""

    __module__ = "npu_testkit"

    if TYPE_CHECKING:

        @property
        def weaknesses(self) -> tuple[Weakness, ...]: ...

    @property
    def passed(self) -> bool:
        """Whether nothing is wrong."""
        return self._first_failure() is None

    def assert_passed(self, msg: str | None = None) -> None:
        """Raise `MismatchError` unless the check passed. Its `comparison` is that of the first wrong value."""
        __tracebackhide__ = True
        if (failure := self._first_failure()) is not None:
            raise MismatchError((f"{msg}\n" if msg else "") + self._brief(), failure)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a page that shows where the errors lie. It needs the `report` extra."""
        record = self._record()
        page.write(path, [{"test": "", "record": record}], devices=[] if "device" in record else None)

    def __bool__(self) -> bool:
        return self.passed

    def _brief(self) -> str:
        """Return as much of the text as a failure shows."""
        return str(self)

    @abstractmethod
    def _first_failure(self) -> Comparison | None: ...

    @abstractmethod
    def _failed(self, problems: Mapping[Weakness, str], advice: str) -> Self:
        """Return the report as a failure for these of its weaknesses, with `advice` as its last line."""

    @abstractmethod
    def _warning(self) -> str:
        """Return what to say of a pass that is weak."""

    @abstractmethod
    def _record(self) -> dict[str, Any]:
        """Return the report as strict JSON."""


def conclude(report: R, *, strict: bool | None = None, warns: bool = True) -> R:
    """Settle what the weaknesses of a pass mean, and tell the audit and the page. A failure is only returned.

    What was seen to be wrong, or was left out, fails unless it is allowed. The rest warns, or fails in strict mode.
    """
    if report.passed and report.weaknesses:
        is_strict, accepted = strict or strict_test.get() or settings.strict(), allowing.allowed()
        refused = [each for each in report.weaknesses if each.allowed_by and each.allowed_by not in accepted]
        weak = [each for each in report.weaknesses if is_strict and not each.allowed_by]
        if problems := {each: each.text for each in refused} | dict.fromkeys(weak, STRICT_PROBLEM):
            advice = allowing.advice([str(each.allowed_by) for each in refused]) if refused else ""
            report = report._failed(problems, advice)
    current_run.notify(report)
    if warns and report.passed and report.weaknesses:
        warnings.warn(report._warning(), WeakCheckWarning, stacklevel=user_code.caller()[1])
    return report
