"""From a model and its reference to a report, and from the first wrong module to its first wrong operator."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers.alone import Alone
from npu_testkit._checks.layers.cases import model_case, with_input_gradient
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.layers.runs import Check, LiveCheck
from npu_testkit._checks.layers.summary import summarise
from npu_testkit._checks.operators.watch import OperatorWatch
from npu_testkit._checks.options import Arguments, Options, checking
from npu_testkit._execution.case import Rules
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.setting import Setting
from npu_testkit._reproducer.writer import in_new_folder


def against_model(
    model: nn.Module, arguments: Arguments, reference: nn.Module, options: Options, *, quiet: bool = False
) -> LayerReport:
    with running(model, options, quiet=quiet) as (fields, progress):
        check = None
        if options.gradients and (tracked := with_input_gradient(arguments)):
            with optional_run():  # the model may not be able to differentiate its input
                check = LiveCheck(model_case(model, reference, *tracked, **fields), progress)
        return report_on(check or LiveCheck(model_case(model, reference, *arguments, **fields), progress), options)


@contextlib.contextmanager
def running(model: nn.Module, options: Options, *, quiet: bool = False) -> Iterator[tuple[dict[str, Any], Progress]]:
    """Yield the fields of a `Case`, and the progress bar."""
    progress = Progress("compare_layers", 4 * len(list(model.modules())), shown=not quiet)
    with checking(options) as fields, contextlib.closing(progress):
        yield fields, progress


def report_on(check: Check, options: Options) -> LayerReport:
    check.perform(allow_cpu_fallback=options.allow_cpu_fallback)
    report, wrong_call = summarise(check)
    if wrong_call is None or check.outcome.error or several_ranks():
        return report
    # The user's standard is for modules' values, and may name the model's outputs.
    watch, error = OperatorWatch(Rules(allowances=options.rules.allowances), options.seed, check.progress.tick), None
    with optional_run(on_device=True):
        alone = Alone(check, check.outcome, wrong_call)
        backward = report.divergences[0].phase == "backward"
        setting = Setting(context=lambda: watch)
        error = alone.follow("", setting, lambda *_: None, on_device=True, backward=backward).error
    operators, note = watch.report, ""
    if operators.first_wrong:
        report.operator, report._reproducer = operators.first_wrong, operators._reproducer
        note = in_new_folder(report.operator.name, report.save_reproducer)
    elif operators.checked and not error and not operators.skipped:
        note = (
            f"The {operators.checked} operator call(s) in that module agree with the CPU, so its code, its weights "
            "or a kernel that torch does not dispatch makes the difference"
        )
    if note:
        report.notes = (note, *report.notes)
    return report
