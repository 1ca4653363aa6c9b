"""Handing the values that crossed the module boundaries to the judge, with as few as possible kept at once."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from npu_testkit._checks.layers.boundaries import keep
from npu_testkit._checks.layers.trace import Key, Role, Trace, Value
from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.case import Case
from npu_testkit._verdict import contract, judge
from npu_testkit._verdict import evidence as judged
from npu_testkit._verdict.distance import gain, relative_error
from npu_testkit._verdict.subject import Subject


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


def judged_value(
    value: Value,
    actual: torch.Tensor,
    truth: torch.Tensor | None,
    cpu: torch.Tensor | None,
    before: torch.Tensor | None,
) -> judged.Value:
    # A standard for `output[0]` is meant for the model's.
    label = value.describe() if value.call.parent is None else f"{value.call.name}: {value.describe()}"
    return judged.Value(label, actual, truth, cpu, before, value.role.phase == "backward", value.producer)


def see_drift(measurements: dict[Key, Measurement], value: Value, actual: torch.Tensor) -> None:
    if (measurement := measurements.get(value.key)) and actual.shape == value.source.shape:
        measurement.drift = 0.0 if actual is value.tensor else relative_error(actual, value.tensor)
        measurement.drift_gain = gain(actual, value.tensor) if measurement.drift else 0.0


class Measurements:
    """Is shown the device's values, then the truth's, and then gives the verdicts.

    Args:
        has_native: The trace is at the device's dtypes.
    """

    def __init__(self, case: Case, trace: Trace, *, has_native: bool) -> None:
        self.by_key: dict[Key, Measurement] = {}
        self._case, self._trace, self._has_native = case, trace, has_native
        self._actual: dict[Key, torch.Tensor] = {}
        self._open: dict[Key, judged.Value] = {}

    def see_device(self, value: Value, actual: torch.Tensor) -> None:
        if value.role is Role.CHANGED and not self._case.is_same_code:
            return
        measurement = self.by_key[value.key] = Measurement(value)
        if problem := self._form_problem(value, actual):
            measurement.error, measurement.leaf = math.inf, contract.failure((value.describe(), problem))
        elif actual is value.tensor:
            self._actual[value.key] = actual
        else:
            measurement.error, self._actual[value.key] = relative_error(actual, value.tensor), keep(actual)

    def see_truth(self, value: Value, truth: torch.Tensor) -> None:
        if value.key in self._actual and truth.shape == value.tensor.shape:
            whole = self._judged(value.key, truth)
            if self.by_key[value.key].error:  # what the CPU has too, or has alone, is the reference's own rounding
                gains = [gain(whole.actual, expected) for expected in (truth, value.tensor)]
                self.by_key[value.key].gain = min(gains, key=abs) if gains[0] * gains[1] > 0 else 0.0
            leaf = self.by_key[value.key].leaf = judge.look(whole, self._case.rules)
            if leaf is None:
                self._open[value.key] = dataclasses.replace(
                    whole, truth=truth if truth is value.tensor else keep(truth)
                )

    def forget_truth(self) -> None:
        self._open.clear()
        for key in self._actual:
            self.by_key[key].leaf = None

    def settle(self, runs: Subject) -> None:
        for key in self._actual:
            if (
                measurement := self.by_key[key]
            ).leaf is None and key not in self._open:  # no run in higher precision came by
                self.see_truth(measurement.value, measurement.value.tensor)
        # Ties and subgradients are judged over all that one call computed.
        calls = {value.group for value in self._open.values()}
        related = {key: self._judged(key, None) for key in self._actual if self.by_key[key].value.producer in calls}
        self._actual.clear()
        for key, leaf in judge.judge(related | self._open, runs, self._case.rules).items():
            self.by_key[key].leaf = dataclasses.replace(leaf, path=self.by_key[key].value.describe())
        self._open.clear()

    def _judged(self, key: Key, truth: torch.Tensor | None) -> judged.Value:
        value = self.by_key[key].value
        cpu = value.tensor if self._has_native else None
        return judged_value(value, self._actual[key], truth, cpu, self._before(value))

    def _before(self, value: Value) -> torch.Tensor | None:
        name = f"buffer {value.call.name}.{value.path}".replace(" .", " ")
        was_changed = value.role is Role.BUFFER and name in self._trace.record.after
        return self._case.inputs[name].detach().cpu() if was_changed else self._trace.before(value)

    def _form_problem(self, value: Value, actual: torch.Tensor) -> str:
        expected = value.tensor
        # Inside a model, only a float's width matters: Ascend gives some indices as int32.
        is_result = value.call.parent is None and value.role is Role.OUTPUT
        matters = self._has_native and (is_result or (self._case.is_same_code and actual.is_floating_point()))
        dtype = (
            expected.dtype if matters or actual.is_floating_point() != expected.is_floating_point() else actual.dtype
        )
        return contract.form_problem(self._case, actual, expected.shape, dtype)
