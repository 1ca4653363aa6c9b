"""The runs behind one call of `compare_layers`. Their number does not depend on the model's depth."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import cast

import torch

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers import cases
from npu_testkit._checks.layers.boundaries import keep
from npu_testkit._checks.layers.measurements import Measurement, growing_gains
from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.recorder import Recorder
from npu_testkit._checks.layers.reruns import Reruns
from npu_testkit._checks.layers.trace import Key, Role, Trace, Value
from npu_testkit._compare.message import some
from npu_testkit._compare.result import Weakness
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import differs, on_host
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.precision import Dtypes, lacks_kernel, widenings
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.staying import with_less_moved
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._verdict import contract, evidence as judged, judge
from npu_testkit._verdict.distance import gain, relative_error
from npu_testkit._verdict.truth import find_truth
from npu_testkit._verdict.weak_checks import ran_same_operators


class Check(Reruns, ABC):
    """Holds the device to a trace. Subclasses say where the trace and the truth come from.

    Attributes:
        outcome: That of the device's checked run. `perform` sets it, and the attributes below.
        measurements: Of each value that is compared.
    """

    outcome: Outcome
    measurements: dict[Key, Measurement]
    notes: list[str]
    weaknesses: list[Weakness]
    same_operators = False
    _expected: Collection[str] | None = None  # the names that the reference should have; None for all

    @abstractmethod
    def _measure(self, value: Value, actual: torch.Tensor) -> None:
        """Add a value of the device's to `measurements`, if it is to be compared."""

    @abstractmethod
    def _settle(self) -> None:
        """Give its verdict to each measurement that waits for one."""

    @abstractmethod
    def _effect_problems(self, got: Record) -> Iterator[contract.Problem]: ...

    def perform(self, *, allow_cpu_fallback: bool) -> None:
        trace = self.trace
        self.case.rules.standard._check_paths(cases.require_results(trace, "compare_layers has nothing to compare"))
        fallbacks = self._check_device()
        if self.outcome.error and (less := with_less_moved(self.case)):
            first, self.case = (self.case, self.outcome, self.measurements), less
            fallbacks = self._check_device()
            if self.outcome.error:
                self.case, self.outcome, self.measurements = first
        case, outcome, measurements = self.case, self.outcome, list(self.measurements.values())
        self.notes = [*self._notes(), *outcome.notes()]
        if not outcome.error and (one_sided := outcome.turned_off ^ trace.turned_off):
            self.notes.append(
                f"Only one side has its dropout inside {some(sorted(one_sided))}, where no mask can be shared, so the "
                "module that uses it differs for that reason alone; try model.eval()"
            )
        self._settle()
        if not (outcome.problems or any(measurement.failure for measurement in measurements)):
            assert outcome.record is not None
            problems = [each for each in contract.device_problems(case, outcome.record) if each[0] in outcome.on_cpu]
            problems += self._effect_problems(outcome.record)
            if fallbacks and not allow_cpu_fallback:
                problems.append(contract.fallback_problem(sorted(set(fallbacks))))
            for path, text in problems:
                outcome.add(outcome.on_cpu.get(path, trace.root), "forward", 0, path or "the call", text)
        if outcome.altered and not several_ranks():
            with backend().collect_findings():
                self.follow("drift", Setting(), self._see_drift, on_device=True, forced=False)
        outcome.problems += growing_gains(measurements, self.dtype)
        for measurement in () if outcome.altered else measurements:  # a run on its own values would be the same
            measurement.drift = 0.0
        self.same_operators = isinstance(self, LiveCheck) and ran_same_operators(case)
        self.weaknesses = self._weaknesses()
        if lacking := [path for path in trace.extras if path in outcome.missing]:
            self.weaknesses.append(Weakness("left_out", f"only the reference returns {some(lacking)}"))

    @property
    def _has_native(self) -> bool:
        """The reference ran in the model's dtype."""
        return self.trace.dtype == self.dtype

    def _check_device(self) -> list[str]:
        """Return the operators that the device handed to the CPU."""
        self.measurements = {}
        with backend().cpu_fallbacks() as fallbacks:
            self.outcome = self.follow("device", Setting(), self._measure, on_device=True, read_back=True)
        if self.outcome.error:
            backend().require_alive(self.outcome.error)
        return fallbacks

    def _see_drift(self, value: Value, actual: torch.Tensor) -> None:
        if (measurement := self.measurements.get(value.key)) and actual.shape == value.source.shape:
            measurement.drift = 0.0 if actual is value.tensor else relative_error(actual, value.tensor)
            measurement.drift_gain = gain(actual, value.tensor) if measurement.drift else 0.0

    def _judged(
        self, value: Value, actual: torch.Tensor, truth: torch.Tensor | None, cpu: torch.Tensor | None
    ) -> judged.Value:
        # A standard for `output[0]` is meant for the model's.
        label = value.describe() if value.call.parent is None else f"{value.call.name}: {value.describe()}"
        before = self.trace.before(value)
        if value.role is Role.BUFFER:
            initial = self.case.inputs.get(f"buffer {join(value.call.name, value.path)}")
            before = None if initial is None or not differs(value.tensor, initial) else on_host(initial)
        return judged.Value(label, actual, truth, cpu, before, value.role.phase == "backward", value.producer)

    def _has_other_form(self, value: Value, actual: torch.Tensor, *, same_code: bool) -> bool:
        expected, is_float = value.source, actual.is_floating_point()
        # Inside a model, only a float's width matters: Ascend gives some indices as int32.
        is_result = value.call.parent is None and value.role is Role.OUTPUT
        matters = self._has_native and (is_result or (same_code and is_float))
        dtype = expected.dtype if matters or is_float != expected.dtype.is_floating_point else actual.dtype
        if problem := contract.form_problem(self.case, actual, expected.shape, dtype):
            leaf = contract.failure((value.describe(), problem))
            self.measurements[value.key] = Measurement(value, math.inf, leaf=leaf)
        return bool(problem)

    def _notes(self) -> list[str]:
        notes, trace = [], self.trace
        if trace.draws:
            notes.append("Both sides used the reference's dropout masks and random numbers, not the device's")
        if trace.turned_off:
            notes.append(f"Randomness inside {some(sorted(trace.turned_off))} was turned off on both sides")
        if self.case.gradients and not trace.of(trace.root, Role.UPSTREAM):
            notes.append("No output requires a gradient, so only the forward pass was compared")
        if backend().device.type != "cpu" and self.case.random_state.device_drew():
            notes.append(
                "The device drew random numbers that the reference could not share, so the module that drew them "
                "differs for that reason alone; try model.eval()"
            )
        return notes

    def _weaknesses(self) -> list[Weakness]:
        weaknesses, model = [], cast(torch.nn.Module, self.case.subject.function)
        trained = (name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad)
        expected = (name for name in trained if self._expected is None or name in self._expected)
        if unpaired := [name for name in expected if name not in self.names]:
            text = f"the reference has no parameter like {some(unpaired)}, so those gradients were not compared"
            weaknesses.append(Weakness("unpaired_parameters", text))
        if text := unrun_hooks(self.case.subject.tensors):
            weaknesses.append(Weakness("left_out", text))
        return weaknesses if self.case.gradients else []


class LiveCheck(Check):
    """The reference is a model on the CPU, whose run is made on construction. One more run gives all the truths."""

    def __init__(self, case: Case, progress: Progress) -> None:
        self._models = cast(torch.nn.Module, case.subject.function), cast(torch.nn.Module, case.reference.function)
        names, dtype = cases.common_names(*self._models), cases.dtype_of(case.subject)

        def record(dtypes: Dtypes) -> Trace:
            progress.start("reference")
            run = Run(case, Setting(dtypes), on_device=False)
            return Recorder(names, progress.tick, case.seed).run(run, dtypes.get(dtype, dtype))

        try:
            trace = record({})
        except RuntimeError as error:
            is_narrow = lacks_kernel(error) and dtype.itemsize == 2
            if (wide := find_truth(widenings(case.inputs.values())[:is_narrow], record)[0]) is None:
                raise
            trace = wide
        super().__init__(case, trace, names, progress)

    def _measure(self, value: Value, actual: torch.Tensor) -> None:
        is_compared = self.same_code or value.role is not Role.CHANGED
        if is_compared and not self._has_other_form(value, actual, same_code=self.same_code):
            error, kept = (
                (0.0, actual) if actual is value.tensor else (relative_error(actual, value.tensor), keep(actual))
            )
            self.measurements[value.key] = Measurement(value, error, actual=kept)

    def _settle(self) -> None:
        """As few values as possible are kept at once: a truth only if its value is in doubt."""
        waiting = {key: each for key, each in self.measurements.items() if each.actual is not None}
        doubts: dict[Key, judged.Value] = {}

        def see_truth(value: Value, truth: torch.Tensor) -> None:
            if (measurement := waiting.get(value.key)) and truth.shape == value.tensor.shape:
                whole = self._beside(measurement, truth)
                if measurement.error:  # what the CPU has too, or has alone, is the reference's own rounding
                    gains = [gain(whole.actual, expected) for expected in (truth, value.tensor)]
                    measurement.gain = min(gains, key=abs) if gains[0] * gains[1] > 0 else 0.0
                measurement.leaf = judge.look(whole, self.case.rules)
                if measurement.leaf is None:
                    doubts[value.key] = (
                        whole if truth is value.tensor else dataclasses.replace(whole, truth=keep(truth))
                    )

        def run_wider(dtypes: Dtypes) -> Outcome | None:
            found = self.follow("higher precision", Setting(dtypes), see_truth, on_device=False)
            if found.error:
                doubts.clear()
                for measurement in waiting.values():
                    measurement.leaf = None
            return None if found.error else found

        self.wide = find_truth(self.widenings, run_wider)[1]
        for key, measurement in waiting.items():
            if measurement.leaf is None and key not in doubts:  # no run in higher precision came by
                see_truth(measurement.value, measurement.value.tensor)
        # Ties and subgradients are judged over all that one call computed.
        calls = {value.group for value in doubts.values()}
        related = {key: self._beside(each, None) for key, each in waiting.items() if each.value.producer in calls}
        for measurement in waiting.values():
            measurement.actual = None
        for key, leaf in judge.judge(related | doubts, self, self.case.rules).items():
            waiting[key].leaf = dataclasses.replace(leaf, path=waiting[key].value.describe())

    def _beside(self, measurement: Measurement, truth: torch.Tensor | None) -> judged.Value:
        value, actual = measurement.value, measurement.actual
        assert isinstance(actual, torch.Tensor)
        return self._judged(value, actual, truth, value.tensor if self._has_native else None)

    def _effect_problems(self, got: Record) -> Iterator[contract.Problem]:
        """Hold the model as a whole to what `assert_parity` asks of a function."""
        yield from contract.effect_problems(self.case, got, self.trace.record, self.trace.record)
        if self._has_native:
            yield from contract.aliasing_problems(self.case, got, self.trace.record)

    def _notes(self) -> list[str]:
        notes = super()._notes()
        if unequal := cases.unequal_parameters(*self._models, self.names):
            notes.insert(0, f"These parameters have other values in the reference: {some(unequal)}")
        if not self._has_native:
            notes.append(f"The CPU cannot run this model in {self.dtype}, so the reference ran in float32")
        return notes
