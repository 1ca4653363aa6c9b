"""The runs behind one call of `compare_layers`. Their number does not depend on the model's depth."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import torch

from npu_testkit._compare.result import Weakness
from npu_testkit._device.selection import backend
from npu_testkit._execution import tree
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.precision import Dtypes, lacks_kernel, widenings
from npu_testkit._execution.running import Run, optional_run
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._layers import cases
from npu_testkit._layers.boundaries import keep
from npu_testkit._layers.follower import Follower, Force, Look, Outcome, Problem
from npu_testkit._layers.measurements import Key, Measurement, Measurements
from npu_testkit._layers.progress import Progress
from npu_testkit._layers.recorder import Recorder
from npu_testkit._layers.trace import Role, Trace, Value
from npu_testkit._verdict import contract
from npu_testkit._verdict.weak_checks import ran_same_operators


@dataclass(frozen=True)
class Results:
    trace: Trace
    outcome: Outcome
    measurements: list[Measurement]
    notes: list[str]
    weaknesses: list[Weakness]
    same_operators: bool


class Runs:
    """Records the reference on construction. It also makes the judge's further runs, each forced to the trace."""

    draws = False  # all runs share them

    def __init__(self, case: Case) -> None:
        self._case = case
        self._model, self._reference = (cast(torch.nn.Module, call.function) for call in (case.subject, case.reference))
        self._dtype = cases.float_dtype(self._model, tree.tensors((case.subject.args, case.subject.kwargs)).values())
        self._names = cases.common_names(self._model, self._reference)
        self._progress = Progress(4 * len(list(self._model.modules())))
        self._widenings = widenings(case.inputs.values())
        self._lacking_kernel: Exception | None = None
        self.dtypes, self.same_code = {tensor.dtype for tensor in case.inputs.values()}, case.is_same_code
        self.wide: Dtypes = {}
        with contextlib.closing(self._progress):
            try:
                self._record({})
            except RuntimeError as error:
                if not (lacks_kernel(error) and self._dtype.itemsize == 2):
                    raise
                self._lacking_kernel = error
                with optional_run():
                    self._record(self._widenings[0])
                    return
                raise

    def _record(self, dtypes: Dtypes) -> None:
        self._progress.start("reference")
        recorder = Recorder(self._names, self._progress.tick)
        self._trace = recorder.run(Run(self._case, Setting(dtypes), on_device=False), self._dtype)
        self._turned_off = recorder.draws.turned_off

    def perform(self, *, allow_cpu_fallback: bool) -> Results:
        trace, case = self._trace, self._case
        results = [*trace.of(trace.root, Role.OUTPUT), *trace.extras]
        if not results:
            raise ValueError("compare_layers has nothing to compare: the model returned no tensor and no number")
        case.rules.standard._check_paths(results)
        with contextlib.closing(self._progress):
            seen, outcome, fallbacks = self._check_device()
            if outcome.error and (less := case.with_less_moved(outcome.error)):
                self._case = less
                if not (second := self._check_device())[1].error:
                    seen, outcome, fallbacks = second
                else:
                    self._case = case
            notes = [*self._notes(), *outcome.notes]
            self._find_truth(seen)
            seen.settle(self)
            measurements = list(seen.by_key.values())
            if not (outcome.problems or any(measurement.failure for measurement in measurements)):
                outcome.problems += self._contract_problems(outcome, [] if allow_cpu_fallback else fallbacks)
            if outcome.altered and not several_ranks():
                with backend().collect_findings():
                    self._follow("drift", Setting(), seen.see_drift, None, on_device=True)
            for measurement in () if outcome.altered else measurements:  # a run on its own values would be the same
                measurement.drift = 0.0
        return Results(trace, outcome, measurements, notes, self._weaknesses(), ran_same_operators(self._case))

    def on_cpu(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return self._rerun(setting, wanted, on_device=False)

    def on_device(self, setting: Setting, wanted: Collection[Key]) -> dict[Key, torch.Tensor] | None:
        return None if several_ranks() else self._rerun(setting, wanted, on_device=True)

    def _rerun(self, setting: Setting, wanted: Collection[Key], *, on_device: bool) -> dict[Key, torch.Tensor] | None:
        found: dict[Key, torch.Tensor] = {}

        def look(value: Value, values: torch.Tensor) -> None:
            if value.key in wanted:
                found[value.key] = keep(values)

        backward = any(role.phase == "backward" for _, role, _ in wanted)
        with optional_run(on_device=on_device):
            outcome = self._follow(
                "rounding", setting, look, self._forcing(setting), on_device=on_device, backward=backward
            )
            if outcome.error:
                raise outcome.error
            return found
        return None

    def _forcing(self, setting: Setting) -> Force:
        def force(value: Value, tensor: torch.Tensor) -> torch.Tensor:
            values = value.tensor
            if self._lacking_kernel and values.dtype == torch.float32:  # as the device is given them
                values = values.to(self._dtype)
            if setting.perturb and values.is_floating_point():
                return setting.perturb(values.to(tensor.dtype), values.dtype, tensor.requires_grad)
            return values

        return force

    def _follow(
        self, label: str, setting: Setting, look: Look, force: Force | None, *, on_device: bool, **options: bool
    ) -> Outcome:
        self._progress.start(label)
        shares = bool(self._trace.draws or self._turned_off)
        follower = Follower(self._trace, self._names, self._progress.tick, look, force=force, share_draws=shares)
        return follower.run(Run(self._case, setting, on_device=on_device), self._dtype, **options)

    def _check_device(self) -> tuple[Measurements, Outcome, list[str]]:
        seen = Measurements(self._case, self._trace, has_native=not self._lacking_kernel)
        with backend().cpu_fallbacks() as fallbacks:
            outcome = self._follow(
                "device", Setting(), seen.see_device, self._forcing(Setting()), on_device=True, read_back=True
            )
        if outcome.error:
            backend().require_alive(outcome.error)
        return seen, outcome, fallbacks

    def _find_truth(self, seen: Measurements) -> None:
        for dtypes in self._widenings:
            setting = Setting(dtypes)
            if not self._follow(
                "higher precision", setting, seen.see_truth, self._forcing(setting), on_device=False
            ).error:
                self.wide = dtypes
                return
            seen.forget_truth()

    def _contract_problems(self, outcome: Outcome, fallbacks: list[str]) -> list[Problem]:
        """Hold the model as a whole to what `assert_parity` asks of a function."""
        case, trace, got = self._case, self._trace, outcome.record
        assert got is not None
        problems = [problem for problem in contract.device_problems(case, got) if problem[0] in outcome.on_cpu]
        problems += contract.effect_problems(case, got, trace.record, trace.record)
        problems += () if self._lacking_kernel else contract.aliasing_problems(case, got, trace.record)
        problems += [contract.fallback_problem(sorted(set(fallbacks)))] if fallbacks else []
        return [
            Problem(outcome.on_cpu.get(path, trace.root), "forward", 0, path or "the call", text)
            for path, text in problems
        ]

    def _notes(self) -> list[str]:
        notes, trace = [], self._trace
        if unequal := cases.unequal_parameters(self._model, self._reference, self._names):
            notes.append(f"These parameters have other values in the reference: {cases.some(unequal)}")
        if trace.draws:
            notes.append("Both sides used the reference's dropout masks and random numbers, not the device's")
        if self._turned_off:
            notes.append(f"Randomness inside {cases.some(sorted(self._turned_off))} was turned off on both sides")
        if self._lacking_kernel:
            notes.append(f"The CPU cannot run this model in {self._dtype}, so the reference ran in float32")
        if self._case.gradients and not trace.of(trace.root, Role.UPSTREAM):
            notes.append("No output requires a gradient, so only the forward pass was compared")
        if backend().device.type != "cpu" and self._case.random_state.device_drew():
            notes.append(
                "The device drew random numbers that the reference could not share, so the module that drew them "
                "differs for that reason alone; try model.eval()"
            )
        return notes

    def _weaknesses(self) -> list[Weakness]:
        weaknesses, parameters = [], self._model.named_parameters(remove_duplicate=False)
        if unpaired := [name for name, parameter in parameters if name not in self._names and parameter.requires_grad]:
            text = f"the reference has no parameter like {cases.some(unpaired)}, so those gradients were not compared"
            weaknesses.append(Weakness("unpaired_parameters", text))
        if text := unrun_hooks(self._case.subject.tensors):
            weaknesses.append(Weakness("nothing_compared", text))
        return weaknesses if self._case.gradients else []
