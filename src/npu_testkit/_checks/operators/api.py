"""`assert_operator_parity`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from npu_testkit._base.errors import MismatchError
from npu_testkit._base.progress import Progress
from npu_testkit._checks.operators.report import OperatorReport
from npu_testkit._checks.operators.watch import OperatorWatch
from npu_testkit._checks.options import read_options
from npu_testkit._compare.report import conclude
from npu_testkit._compare.result import Comparison
from npu_testkit._compare.standard import Standard
from npu_testkit._device.selection import backend
from npu_testkit._execution.interception import leaving_no_mode
from npu_testkit._reproducer.writer import in_new_folder
from npu_testkit._sim.triton import switches
from npu_testkit._verdict import contract

__unittest = True


@contextlib.contextmanager
def assert_operator_parity(
    *,
    standard: Standard | None = None,
    allowances: str | Iterable[str] = "all",
    allow_cpu_fallback: bool = False,
    seed: int | None = None,
) -> Iterator[OperatorReport]:
    """Rerun on the CPU, from the same inputs, every operator that the device runs inside a `with` block.

    The block's own results are those of the device, as without the check. Backward operators are checked too. A fused
    `torch_npu` operator counts as one, and its stand-in is its reference.

    Args:
        standard: A rule from `npu_testkit.standards`, in place of the default.
        allowances: The names of the allowances that may pass a value which misses the standard.
        allow_cpu_fallback: Accept operators that torch_npu hands to the CPU.
        seed: For the further draws of a random operator. The default is the `SEED` variable, or 666.

    Yields:
        The report, with `checked`, `skipped`, `first_wrong`, `save_reproducer` and `save_html`.

    Raises:
        MismatchError: On leaving the block, if an operator was wrong, was handed to the CPU or could not be checked,
            or if none ran on the device. It names the first and its line.
    """
    options = read_options(locals())
    __tracebackhide__ = True
    progress = Progress("operators checked", 0)
    watch = OperatorWatch(options.rules, options.seed, progress.tick)
    report = watch.report
    try:
        with (
            contextlib.closing(progress),
            leaving_no_mode(),
            backend().cpu_fallbacks() as fallbacks,
            watch,
            switches.watch() as launches,
        ):
            yield report
    except Exception:
        if report.passed:  # otherwise the wrong operator is the likely cause, and the error becomes its context
            raise
        _conclude(report)
    if fallbacks and report.passed and not allow_cpu_fallback:
        report._failure = Comparison((contract.failure(contract.fallback_problem(fallbacks)),), _notice=None)
    for kernel in sorted(launches.kernels):
        report._skip(kernel, "a Triton kernel has no reference here; give it one with assert_parity")
    for name, reason in report.skipped.items():
        report._weaken("left_out", f"{name} was not checked: {reason}", (name, reason))
    if not report.checked:
        report._weaken("left_out", f"no operator that can be checked ran on {backend().device}")
    _conclude(report)


def _conclude(report: OperatorReport) -> None:
    __tracebackhide__ = True
    if report.first_wrong:
        advice = "For a reproducer, call save_reproducer on this error or on the report"
        report._notes.append(in_new_folder(report.first_wrong.name, report.save_reproducer) or advice)
    try:
        conclude(report).assert_passed()
    except MismatchError as error:
        error._reproducer = report.save_reproducer
        raise
