"""Holding the device to a recording, which is no more exact than the device.

A value that meets the standard against the recording passes. For one that misses, its module alone is run on the CPU
in higher precision. That is the device's own code, faults and all, so it counts as the truth only if the recorded
value passes against it too. Otherwise the recording is the truth.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers.alone import Alone
from npu_testkit._checks.layers.cases import model_case, with_input_gradient
from npu_testkit._checks.layers.engine import report_on, running
from npu_testkit._checks.layers.measurements import Measurement
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.replay import Force
from npu_testkit._checks.layers.report import LayerReport
from npu_testkit._checks.layers.runs import Check
from npu_testkit._checks.layers.trace import Call, Key, Role, Source, Value, load
from npu_testkit._checks.layers.walker import ModelRun
from npu_testkit._checks.options import Arguments, Options
from npu_testkit._checks.recordings import document, fingerprint
from npu_testkit._checks.recordings.differences import differences
from npu_testkit._checks.recordings.reading import Recording
from npu_testkit._checks.recordings.sharing import SharingRun
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case, Rules, with_patches
from npu_testkit._execution.copying import storage_key
from npu_testkit._execution.randomness import restore_host_streams
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import optional_run, running_as
from npu_testkit._execution.setting import Setting
from npu_testkit._storage import folders
from npu_testkit._storage.shards import Scratch
from npu_testkit._verdict import contract, evidence as judged, judge
from npu_testkit._verdict.distance import gain, relative_error
from npu_testkit._verdict.truth import find_truth

_WRONG_IN_A_ROW = 5  # with other weights every module is wrong, and each would get all the judge's further runs

_NOT_TRIED = "earlier modules are wrong, so no run in higher precision was made, and rounding may explain this"
_NO_RUN = "the module cannot be run by itself on the CPU, so the recording had to serve as the truth"
_OTHER_FUNCTION = (
    "the device agrees with this module's code on the CPU in higher precision, and the recording does not: "
    "the code or the weights differ, or the machine that recorded is the one that is wrong"
)


def against_recording(
    model: nn.Module, arguments: Arguments, path: Path, counterparts: Mapping[str, str], options: Options
) -> LayerReport:
    with folders.reading(path, document.KIND, document.FORMAT_VERSION) as folder:
        recording = Recording(path, folder, model, counterparts, gradients=options.gradients)
        lacks_gradients = options.gradients and not recording.gradients
        options = dataclasses.replace(options, gradients=recording.gradients)
        with running(model, options) as (fields, progress), contextlib.closing(Scratch()) as scratch:
            arguments = arguments if any(arguments) or not recording.start["inputs"] else recording.arguments()
            found = differences(fingerprint.take(model, *arguments, backend()), recording.start, counterparts)
            if recording.gradients and recording.input_gradient:
                arguments = with_input_gradient(arguments) or arguments
            case = model_case(model, model, *arguments, **fields)
            report = report_on(RecordedCheck(case, recording, progress, scratch), options)
    report.differences = found
    report.notes += ("The recording has no gradients, so only the forward pass was compared",) * lacks_gradients
    return report


class RecordedCheck(Check):
    """What must outlive a moment goes to `scratch`, so that the memory is that of a training step."""

    def __init__(self, case: Case, recording: Recording, progress: Progress, scratch: Scratch) -> None:
        super().__init__(case, recording.trace, recording.names, progress, scratch.add)
        self._recording, self._scratch = recording, scratch
        self._expected, self._undo = recording.expected, contextlib.ExitStack()

    def follow(self, *args: Any, **options: Any) -> Outcome:
        with self._undo:
            return super().follow(*args, **options)

    def _effect_problems(self, got: Record) -> Iterator[contract.Problem]:
        for name in got.after if self.trace.aliases is not None else ():  # older recordings do not tell
            if name.removeprefix("parameter ") not in self.trace.other_buffers:
                yield name, "the device changed (mutated) it in place, and the recorded run did not"
        for path, is_shared in (self.trace.aliases or {}).items():
            if path in got.tensors and bool(got.tensors[path].aliases) != is_shared:
                side = "recorded one" if is_shared else "device's"
                yield path, f"aliasing differs: only the {side} shares memory with an input"

    def _notes(self) -> list[str]:
        return [*self._recording.notes(), *super()._notes()]

    def _run(self, setting: Setting, *, on_device: bool) -> ModelRun:
        assert on_device

        def start() -> None:
            self.case.random_state.restore()
            restore_host_streams(self._recording.random_streams)

        @contextlib.contextmanager
        def context() -> Iterator[None]:
            with running_as(on_device=True), self.case.port():
                yield
            backend().synchronize()

        with self.case.port():  # it may patch the very objects that are copied
            call = dataclasses.replace(self.case.subject, captured=with_patches(self.case.subject))
            run = SharingRun(call, backend().device, start, context, self._undo)
        if any(each.device != backend().device for each in cast(nn.Module, self.case.subject.function).parameters()):
            backend().place_module(cast(nn.Module, run.function))
        return run

    def _forcing(self, setting: Setting) -> Force:
        force = super()._forcing(setting)
        shared = {storage_key(each) for each in self.case.subject.tensors.values() if isinstance(each, nn.Parameter)}

        def sparing(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            """A module may pass on a view of its parameter, which is the caller's own and must keep its values."""
            return on_host(tensor, copy=True) if storage_key(tensor) in shared else force(value, tensor)

        return sparing

    def _measure(self, value: Value, actual: torch.Tensor) -> None:
        # A port may work in place where the recorded code does not. If that does harm, it shows at the next use.
        if value.role is Role.CHANGED and value.call.parent and not self.trace.of(value.call, value.role):
            return
        measurement, recorded = self.measurements.setdefault(value.key, Measurement(value)), value.tensor
        if actual is recorded:
            return
        is_given = value.call.parent is None and value.role is Role.INPUT
        if self._recording.is_partial and value.producer.parent is None and not is_given:
            measurement.error = relative_error(actual, recorded) if actual.shape == recorded.shape else math.inf
        elif not self._has_other_form(value, actual, same_code=False):
            measurement.error, measurement.gain = relative_error(actual, recorded), gain(actual, recorded)
            whole = self._beside(value, actual, recorded, recorded)
            leaf = judge.look(whole, self.case.rules, trusted=True)
            if leaf and not self.case.rules.standard._at(whole.label)._needs_baseline:
                measurement.leaf = leaf
            else:
                measurement.actual = self._scratch.add(actual)

    def _settle(self) -> None:
        def turn(key: Key) -> tuple[bool, float]:
            return key[1].phase == "backward", self.measurements[key].value.order

        missed: dict[tuple[Call, bool], dict[Key, Source]] = defaultdict(dict)
        for key, each in self.measurements.items():
            if each.actual is not None:
                missed[each.value.producer, each.value.call.recomputed][key] = each.actual
        settled: dict[tuple[int, int], LeafComparison] = {}
        self.progress.start("modules that missed", len(missed))
        wrong: list[tuple[bool, float]] = []
        for (call, is_repeat), actuals in sorted(missed.items(), key=lambda item: min(map(turn, item[1]))):
            self.progress.tick()
            # A checkpoint computes its values twice, and the second time may stop halfway.
            twins = {key: (id(self.measurements[key].value.source), id(source)) for key, source in actuals.items()}
            leaves = {key: settled[twins[key]] for key in actuals if is_repeat and twins[key] in settled}
            if rest := {key: load(source) for key, source in actuals.items() if key not in leaves}:
                is_late = sum(earlier < min(map(turn, rest)) for earlier in wrong) >= _WRONG_IN_A_ROW
                leaves |= self._by_recording(rest, _NOT_TRIED) if is_late else self._by_truth(call, rest)
            for key, leaf in leaves.items():
                named = dataclasses.replace(leaf, path=self.measurements[key].value.describe())
                self.measurements[key].leaf = settled[twins[key]] = named
            failures = [turn(key) for key, leaf in leaves.items() if not leaf.passed]
            wrong = [*wrong, min(failures)] if failures else []
        # With all modules recorded, such a call is checked as part of its caller.
        for call in self.trace.calls.values() if self._recording.is_partial and not self.outcome.error else ():
            if call.parent is self.trace.root and call not in self.outcome.matched and not call.recomputed:
                text = "the device makes no such call with inputs of these shapes, so it could not be compared"
                self.outcome.add(call, "forward", call.key, "the call", text)

    def _by_truth(self, call: Call, actuals: dict[Key, torch.Tensor]) -> dict[Key, LeafComparison]:
        values = [self.measurements[key].value for key in actuals]
        alone, truths = None, {}
        with optional_run():
            alone = Alone(self, self.outcome, call, values)
            own = {key: value for value in values if (key := alone.key_of(value))}
            found, alone.wide = find_truth(alone.widenings, lambda dtypes: alone.on_cpu(Setting(dtypes), own) or None)
            truths = {key: truth for key, truth in (found or {}).items() if truth.shape == own[key].source.shape}
        if alone is None or not truths:
            return self._by_recording(actuals, _NO_RUN)

        def verdicts(sides: dict[Key, torch.Tensor], runs: Any, rules: Rules) -> dict[Key, LeafComparison]:
            given = {
                key: self._beside(own[key], side, truths[key], own[key].tensor if runs is alone else None)
                for key, side in sides.items()
            }
            return judge.judge(given, runs, rules)

        ours = {key: actuals[own[key].key] for key in truths}
        theirs = {key: _no_wider(own[key].tensor, ours[key].dtype) for key in truths}
        recording_rules = Rules(operand_bits=self._recording.operand_bits)
        checked = verdicts(theirs, _Elsewhere(alone), recording_rules)
        confirmed = {key: ours[key] for key, leaf in checked.items() if leaf.passed}
        # If the recording confirms the truth only weakly, other code might have passed too.
        leaves = {
            own[key].key: dataclasses.replace(leaf, weaknesses=leaf.weaknesses or checked[key].weaknesses)
            for key, leaf in verdicts(confirmed, alone, self.case.rules).items()
        }
        for key in truths.keys() - confirmed.keys():
            agrees = evaluate(ours[key], truths[key])
            leaves |= self._by_recording({own[key].key: ours[key]}, _OTHER_FUNCTION if agrees else "")
        return self._by_recording({key: each for key, each in actuals.items() if key not in leaves}, _NO_RUN) | leaves

    def _by_recording(self, actuals: dict[Key, torch.Tensor], note: str) -> dict[Key, LeafComparison]:
        leaves, rules = {}, dataclasses.replace(self.case.rules, allowances=frozenset())
        for key, actual in actuals.items():
            value = self.measurements[key].value
            whole = self._beside(value, actual, value.tensor, value.tensor)
            leaf = judge.judge({key: whole}, _Elsewhere(), rules)[key]
            leaves[key] = dataclasses.replace(leaf, notes=(*leaf.notes, note)) if note and not leaf.passed else leaf
        return leaves

    def _beside(
        self, value: Value, actual: torch.Tensor, truth: torch.Tensor, recorded: torch.Tensor | None
    ) -> judged.Value:
        """The recording plays the CPU's part for a standard that is stated against the reference at the same dtype."""
        whole = self._judged(value, actual, truth, None)
        standard = self.case.rules.standard._at(whole.label)
        return dataclasses.replace(whole, cpu=recorded) if standard._same_dtype or standard._needs_baseline else whole


def _no_wider(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A recording in fp32 agrees with a model in bf16 only as far as bf16 goes."""
    return values.to(dtype) if values.is_floating_point() and dtype.itemsize < values.itemsize else values


class _Elsewhere:
    """The judge's `Subject` for a recording, whose machine cannot be asked again. Without `alone` it has no runs."""

    draws = False

    def __init__(self, alone: Alone | None = None) -> None:
        self._alone, self.same_code = alone, bool(alone and alone.same_code)
        self.wide, self.dtypes = (alone.wide, alone.dtypes) if alone else ({}, set())

    def on_cpu(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return self._alone.on_cpu(setting, wanted) if self._alone else None

    def on_device(self, setting: Setting, wanted: Collection[Key]) -> None:
        return None
