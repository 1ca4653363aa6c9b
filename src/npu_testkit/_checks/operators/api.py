"""`assert_operator_parity`."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator

from npu_testkit._base import current_run
from npu_testkit._base.errors import MismatchError, WeakCheckWarning
from npu_testkit._base.probe_settings import REPRODUCERS_VARIABLE
from npu_testkit._base.progress import Progress
from npu_testkit._checks.operators.report import RANDOM, OperatorReport
from npu_testkit._checks.operators.watch import OperatorWatch
from npu_testkit._compare.api import STRICT_PROBLEM, choose_standard, is_strict
from npu_testkit._compare.result import Comparison, LeafComparison
from npu_testkit._compare.standard import Standard
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Rules
from npu_testkit._execution.interception import leaving_no_mode
from npu_testkit._verdict.allowances import choose_allowances

__unittest = True


@contextlib.contextmanager
def assert_operator_parity(
    *, standard: Standard | None = None, allowances: str | Iterable[str] = "all"
) -> Iterator[OperatorReport]:
    """Rerun on the CPU, from the same inputs, every operator that the device runs inside a `with` block.

    The block's own results are those of the device, as without the check. Backward operators are checked too. A fused
    `torch_npu` operator counts as one, and its stand-in is its reference.

    Args:
        standard: A rule from `npu_testkit.standards`, in place of the default.
        allowances: The names of the allowances that may pass a value which misses the standard.

    Yields:
        The report, with `checked`, `skipped`, `first_wrong`, `save_reproducer` and `save_html`.

    Raises:
        MismatchError: On leaving the block, if an operator was wrong. It names the first, its line and a reproducer.

    Warns:
        WeakCheckWarning: No operator ran on the device, or one had no reference, or was handed to the CPU.
    """
    __tracebackhide__ = True
    rules, progress = Rules(choose_standard(standard), choose_allowances(allowances)), Progress("operators checked", 0)
    watch = OperatorWatch(rules, progress.tick)
    report = watch.report
    try:
        with contextlib.closing(progress), leaving_no_mode(), backend().cpu_fallbacks() as fallbacks, watch:
            yield report
    except Exception:
        if report.passed:  # otherwise the wrong operator is the likely cause, and the error becomes its context
            raise
        _conclude(report)
    if fallbacks:
        report._weaken(
            "cpu_fallback", f"the device handed {', '.join(fallbacks)} to the CPU, to be compared with itself"
        )
    for name, reason in report.skipped.items():
        if reason != RANDOM:
            report._weaken("nothing_compared", f"{name} was not checked: {reason}")
    if not report.checked:
        report._weaken("nothing_compared", f"no operator that can be checked ran on {backend().device}")
    _conclude(report)


def _conclude(report: OperatorReport) -> None:
    __tracebackhide__ = True
    if report.first_wrong:
        report._notes.append(report._write_reproducer(os.environ.get(REPRODUCERS_VARIABLE)))
    elif report.weaknesses and is_strict():
        report._failure = Comparison((LeafComparison("", False, STRICT_PROBLEM),), _notice=None)
    current_run.notify(report)
    if report._failure is not None:
        raise MismatchError(str(report), report._failure)
    if report.weaknesses:
        text = "; ".join(weakness.text for weakness in report.weaknesses)
        warnings.warn(f"assert_operator_parity passed, but {text}", WeakCheckWarning, stacklevel=4)
