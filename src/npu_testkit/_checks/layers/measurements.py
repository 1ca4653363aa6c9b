"""Handing the values that crossed the module boundaries to the judge, with as few as possible kept at once."""

from __future__ import annotations

import dataclasses
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch

from npu_testkit._checks.layers.boundaries import keep
from npu_testkit._checks.layers.names import join
from npu_testkit._checks.layers.outcome import Outcome
from npu_testkit._checks.layers.reruns import Reruns
from npu_testkit._checks.layers.trace import Key, Role, Value
from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.bits import differs, on_host
from npu_testkit._execution.precision import Dtypes
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict import contract, evidence as judged, judge
from npu_testkit._verdict.distance import gain, relative_error
from npu_testkit._verdict.truth import find_truth


@dataclass
class Measurement:
    """How the device's value compares with the reference's. Errors are relative RMS, and gains are factors less 1."""

    value: Value
    error: float = 0.0
    drift: float | None = None
    leaf: LeafComparison | None = None
    gain: float = 0.0
    drift_gain: float = 0.0

    @property
    def failure(self) -> LeafComparison | None:
        return None if self.leaf is None or self.leaf.passed else self.leaf


def see_drift(measurements: dict[Key, Measurement], value: Value, actual: torch.Tensor) -> None:
    if (measurement := measurements.get(value.key)) and actual.shape == value.source.shape:
        measurement.drift = 0.0 if actual is value.tensor else relative_error(actual, value.tensor)
        measurement.drift_gain = gain(actual, value.tensor) if measurement.drift else 0.0


class Seen(ABC):
    """Is shown the device's values, and then gives each measurement its verdict."""

    def __init__(self, runs: Reruns) -> None:
        self.by_key: dict[Key, Measurement] = {}
        self._runs, self._rules, self._has_native = runs, runs.case.rules, runs.trace.dtype == runs.dtype

    @abstractmethod
    def see_device(self, value: Value, actual: torch.Tensor) -> None: ...

    @abstractmethod
    def settle(self, outcome: Outcome) -> None: ...

    def _whole(self, value: Value, actual: torch.Tensor, truth: torch.Tensor | None) -> judged.Value:
        # A standard for `output[0]` is meant for the model's.
        label = value.describe() if value.call.parent is None else f"{value.call.name}: {value.describe()}"
        before = self._runs.trace.before(value)
        if value.role is Role.BUFFER:
            initial = self._runs.case.inputs.get(f"buffer {join(value.call.name, value.path)}")
            before = None if initial is None or not differs(value.tensor, initial) else on_host(initial)
        return judged.Value(label, actual, truth, None, before, value.role.phase == "backward", value.producer)

    def _has_other_form(self, value: Value, actual: torch.Tensor, *, same_code: bool) -> bool:
        expected, is_float = value.source, actual.is_floating_point()
        # Inside a model, only a float's width matters: Ascend gives some indices as int32.
        is_result = value.call.parent is None and value.role is Role.OUTPUT
        matters = self._has_native and (is_result or (same_code and is_float))
        dtype = expected.dtype if matters or is_float != expected.dtype.is_floating_point else actual.dtype
        if problem := contract.form_problem(self._runs.case, actual, expected.shape, dtype):
            self.by_key[value.key] = Measurement(value, math.inf, leaf=contract.failure((value.describe(), problem)))
        return bool(problem)


class Measurements(Seen):
    """Judges against a model on the CPU. One more run of it gives the truth of all values."""

    def __init__(self, runs: Reruns) -> None:
        super().__init__(runs)
        self._actual: dict[Key, torch.Tensor] = {}
        self._open: dict[Key, judged.Value] = {}

    def see_device(self, value: Value, actual: torch.Tensor) -> None:
        is_compared = (same_code := self._runs.same_code) or value.role is not Role.CHANGED
        if is_compared and not self._has_other_form(value, actual, same_code=same_code):
            is_same = actual is value.tensor
            self.by_key[value.key] = Measurement(value, 0.0 if is_same else relative_error(actual, value.tensor))
            self._actual[value.key] = actual if is_same else keep(actual)

    def _see_truth(self, value: Value, truth: torch.Tensor) -> None:
        if value.key in self._actual and truth.shape == value.tensor.shape:
            whole = self._judged(value.key, truth)
            if self.by_key[value.key].error:  # what the CPU has too, or has alone, is the reference's own rounding
                gains = [gain(whole.actual, expected) for expected in (truth, value.tensor)]
                self.by_key[value.key].gain = min(gains, key=abs) if gains[0] * gains[1] > 0 else 0.0
            leaf = self.by_key[value.key].leaf = judge.look(whole, self._rules)
            if leaf is None:
                kept = truth if truth is value.tensor else keep(truth)
                self._open[value.key] = dataclasses.replace(whole, truth=kept)

    def _run_wider(self, dtypes: Dtypes) -> Outcome | None:
        found = self._runs.follow("higher precision", Setting(dtypes), self._see_truth, on_device=False)
        if found.error:
            self._open.clear()
            for key in self._actual:
                self.by_key[key].leaf = None
        return None if found.error else found

    def settle(self, outcome: Outcome) -> None:
        self._runs.wide = find_truth(self._runs.widenings, self._run_wider)[1]
        for key in self._actual:
            if self.by_key[key].leaf is None and key not in self._open:  # no run in higher precision came by
                self._see_truth(self.by_key[key].value, self.by_key[key].value.tensor)
        # Ties and subgradients are judged over all that one call computed.
        calls = {value.group for value in self._open.values()}
        related = {key: self._judged(key, None) for key in self._actual if self.by_key[key].value.producer in calls}
        self._actual.clear()
        for key, leaf in judge.judge(related | self._open, self._runs, self._rules).items():
            self.by_key[key].leaf = dataclasses.replace(leaf, path=self.by_key[key].value.describe())
        self._open.clear()

    def _judged(self, key: Key, truth: torch.Tensor | None) -> judged.Value:
        value = self.by_key[key].value
        whole = self._whole(value, self._actual[key], truth)
        return dataclasses.replace(whole, cpu=value.tensor) if self._has_native else whole
