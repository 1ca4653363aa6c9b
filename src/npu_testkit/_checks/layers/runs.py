"""The runs behind one call of `compare_layers`. Their number does not depend on the model's depth."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import NamedTuple, cast

import torch

from npu_testkit._base.progress import Progress
from npu_testkit._checks.layers import cases
from npu_testkit._checks.layers.gains import growing_gains
from npu_testkit._checks.layers.measurements import Measurement, Measurements, Seen, see_drift
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.recorder import Recorder
from npu_testkit._checks.layers.reruns import Reruns
from npu_testkit._checks.layers.trace import Role, Trace
from npu_testkit._compare.message import some
from npu_testkit._compare.result import Weakness
from npu_testkit._device.selection import backend
from npu_testkit._execution.case import Case
from npu_testkit._execution.collectives import several_ranks
from npu_testkit._execution.precision import Dtypes, lacks_kernel, widenings
from npu_testkit._execution.record import Record
from npu_testkit._execution.running import Run
from npu_testkit._execution.setting import Setting
from npu_testkit._execution.staying import with_less_moved
from npu_testkit._execution.tensor_hooks import unrun_hooks
from npu_testkit._verdict import contract
from npu_testkit._verdict.truth import find_truth
from npu_testkit._verdict.weak_checks import ran_same_operators


class Results(NamedTuple):
    trace: Trace
    outcome: Outcome
    measurements: list[Measurement]
    notes: list[str]
    weaknesses: list[Weakness]
    same_operators: bool


class Check(Reruns, ABC):
    """Holds the device to a trace. Subclasses say where the trace and the truth come from."""

    _expected: Collection[str] | None = None  # the names that the reference should have; None for all

    @abstractmethod
    def _new_measurements(self) -> Seen: ...

    def perform(self, *, allow_cpu_fallback: bool) -> Results:
        trace, case = self.trace, self.case
        case.rules.standard._check_paths(cases.require_results(trace, "compare_layers has nothing to compare"))
        seen, outcome, fallbacks = self._check_device()
        if outcome.error and (less := with_less_moved(case)):
            self.case = less
            if not (second := self._check_device())[1].error:
                case, (seen, outcome, fallbacks) = less, second
            self.case = case
        notes = [*self._notes(), *outcome.notes()]
        if not outcome.error and (one_sided := outcome.turned_off ^ trace.turned_off):
            notes.append(
                f"Only one side has its dropout inside {some(sorted(one_sided))}, where no mask can be shared, so the "
                "module that uses it differs for that reason alone; try model.eval()"
            )
        seen.settle(outcome)
        measurements = list(seen.by_key.values())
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
                self.follow("drift", Setting(), functools.partial(see_drift, seen.by_key), on_device=True, forced=False)
        outcome.problems += growing_gains(measurements, self.dtype)
        for measurement in () if outcome.altered else measurements:  # a run on its own values would be the same
            measurement.drift = 0.0
        same_operators = isinstance(self, LiveCheck) and ran_same_operators(self.case)
        weaknesses = self._weaknesses()
        if lacking := [path for path in trace.extras if path in outcome.missing]:
            weaknesses.append(Weakness("left_out", f"only the reference returns {some(lacking)}"))
        return Results(trace, outcome, measurements, notes, weaknesses, same_operators)

    def _check_device(self) -> tuple[Seen, Outcome, list[str]]:
        seen = self._new_measurements()
        with backend().cpu_fallbacks() as fallbacks:
            outcome = self.follow("device", Setting(), seen.see_device, on_device=True, read_back=True)
        if outcome.error:
            backend().require_alive(outcome.error)
        return seen, outcome, fallbacks

    def _effect_problems(self, got: Record) -> Iterator[contract.Problem]:
        return iter(())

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
    """The reference is a model on the CPU, whose run is made on construction."""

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
        self._has_native = trace.dtype == dtype

    def _new_measurements(self) -> Measurements:
        return Measurements(self)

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
