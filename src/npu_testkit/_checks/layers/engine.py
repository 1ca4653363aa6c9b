"""From a model and its reference to a report, and from the first wrong module to its first wrong operator."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from npu_testkit._base import settings
from npu_testkit._base.probe_settings import REPRODUCERS_VARIABLE
from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers.alone import Alone
from npu_testkit._checks.layers.cases import model_case, with_input_gradient
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.layers.runs import Check, LiveCheck
from npu_testkit._checks.layers.summary import summarise
from npu_testkit._checks.operators.watch import OperatorWatch
from npu_testkit._checks.recordings import fingerprint, reading
from npu_testkit._checks.recordings.comparing import RecordedCheck
from npu_testkit._checks.recordings.differences import differences
from npu_testkit._compare.api import is_strict
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Rules
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.randomness import preserved_random_state
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.setting import Context, Setting
from npu_testkit._storage.shards import Scratch

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Options:
    rules: Rules
    port: Context
    gradients: bool = True
    allow_cpu_fallback: bool = False
    shows_progress: bool = True


def against_model(model: nn.Module, arguments: Arguments, reference: nn.Module, options: Options) -> LayerReport:
    with _running(model, options) as (fields, progress):
        check = None
        if options.gradients and (tracked := with_input_gradient(arguments)):
            with optional_run():  # the model may not be able to differentiate its input
                check = LiveCheck(model_case(model, reference, *tracked, **fields), progress)
        return _report(check or LiveCheck(model_case(model, reference, *arguments, **fields), progress), options)


def against_recording(
    model: nn.Module, arguments: Arguments, path: Path, counterparts: Mapping[str, str], options: Options
) -> LayerReport:
    with reading.opened(path, model, counterparts, gradients=options.gradients) as recording:
        lacks_gradients = options.gradients and not recording.gradients
        options = dataclasses.replace(options, gradients=recording.gradients)
        with _running(model, options) as (fields, progress), contextlib.closing(Scratch()) as scratch:
            arguments = arguments if any(arguments) or not recording.start["inputs"] else recording.arguments()
            found = differences(fingerprint.take(model, *arguments, backend()), recording.start, counterparts)
            if recording.gradients and recording.input_gradient:
                arguments = with_input_gradient(arguments) or arguments
            case = model_case(model, model, *arguments, **fields)
            report = _report(RecordedCheck(case, recording, progress, scratch), options)
    notes = ("The recording has no gradients, so only the forward pass was compared",) * lacks_gradients
    return dataclasses.replace(report, differences=found, notes=(*report.notes, *notes))


@contextlib.contextmanager
def _running(model: nn.Module, options: Options) -> Iterator[tuple[dict[str, Any], Progress]]:
    """Yield the fields of a `Case`, and the progress bar."""
    progress = Progress("compare_layers", 4 * len(list(model.modules())), shown=options.shows_progress)
    with (
        preserved_random_state() as state,
        torch.inference_mode(False),
        torch.set_grad_enabled(options.gradients),
        contextlib.closing(progress),
    ):
        fields = {"rules": options.rules, "gradients": options.gradients, "port": options.port}
        yield {"random_state": state, "seed": settings.seed(), **fields}, progress


def _report(check: Check, options: Options) -> LayerReport:
    results = check.perform(allow_cpu_fallback=options.allow_cpu_fallback)
    report, wrong_call = summarise(results, cast(nn.Module, check.case.subject.function), strict=is_strict())
    if wrong_call is None or results.outcome.error or several_ranks():
        return report
    # The user's standard is for modules' values, and may name the model's outputs.
    watch, error = OperatorWatch(Rules(allowances=options.rules.allowances), check.progress.tick), None
    with optional_run(on_device=True):
        alone = Alone(check, results.outcome, wrong_call)
        backward = report.divergences[0].phase == "backward"
        setting = Setting(context=lambda: watch)
        error = alone.follow("", setting, lambda *_: None, on_device=True, backward=backward).error
    operators, notes = watch.report, []
    if operators.first_wrong is None:
        if operators.checked and not error and not operators.skipped:
            notes.append(
                f"The {operators.checked} operator call(s) in that module agree with the CPU, so its code, its weights "
                "or a kernel that torch does not dispatch makes the difference"
            )
        return dataclasses.replace(report, notes=(*notes, *report.notes))
    if folder := os.environ.get(REPRODUCERS_VARIABLE):
        notes.append(operators._write_reproducer(folder))
    return dataclasses.replace(
        report, operator=operators.first_wrong, _operators=operators, notes=(*notes, *report.notes)
    )
