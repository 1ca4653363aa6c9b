"""Deciding which of the device's values are wrong.

Most agree with the CPU's at the same precision, and are settled at once. The rest are suspects. They are kept, and get
the parity engine's second chance from further CPU runs, which a clean model mostly never needs.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass

import torch

from npu_testkit._compare.api import evaluate
from npu_testkit._compare.engine import Engine
from npu_testkit._compare.pairs import Pairing
from npu_testkit._compare.result import LeafComparison
from npu_testkit._compare.standard import Standard
from npu_testkit._compare.standards.baseline import MULTIPLE
from npu_testkit._compare.standards.linear import Default
from npu_testkit._execution.bits import same_bits
from npu_testkit._layers.boundaries import keep
from npu_testkit._layers.measures import LARGEST_FACTOR, has_common_factor, is_as_noisy_as, relative_error
from npu_testkit._layers.trace import Call, Role, Value

Key = tuple[Call, Role, str]

_NAMES = ("device", "reference")
_UNRELATED = 0.5  # two forward runs this far apart compute different things, such as masks of the dtype's minimum


@dataclass
class Measurement:
    """One of the reference's values, and how the device's compares. Errors are relative RMS."""

    value: Value
    error: float
    limit_used: float | None = 0.0
    drift: float | None = None
    failure: LeafComparison | None = None


@dataclass
class _Suspect:
    actual: torch.Tensor
    baseline: torch.Tensor | None = None


class Judge:
    """Collects the looks of each run.

    Args:
        standard: The user's rule, which gets no second chance unless it takes a baseline; None for the default.
        same_dtypes: Whether the two sides must agree on dtypes inside the model.
        same_effects: Whether they must change the same inputs in place.
    """

    def __init__(self, standard: Standard | None, *, same_dtypes: bool, same_effects: bool) -> None:
        self.measurements: dict[Key, Measurement] = {}
        self.suspects: dict[Key, _Suspect] = {}
        self._standard = standard
        self._quiet = Engine(standard or Default(), Pairing(_NAMES), explain=False)
        self._same_dtypes, self._same_effects = same_dtypes, same_effects
        self.uses_baseline = standard is None or standard._needs_baseline

    def look_at_device(self, value: Value, actual: torch.Tensor) -> None:
        if value.role is Role.CHANGED and not self._same_effects:
            return
        key, expected = _key(value), value.tensor
        measurement = self.measurements[key] = Measurement(value, 0.0)
        if actual is expected:
            return
        if problem := self._form_problem(value, actual):
            measurement.error, measurement.limit_used = math.inf, None
            measurement.failure = LeafComparison(value.describe(), False, problem)
            return
        if actual.is_floating_point() and actual.itemsize > expected.itemsize:
            actual = actual.to(expected.dtype)
        measurement.error = relative_error(actual, expected)[0]
        needs_more = self._standard is not None and self.uses_baseline
        if needs_more or not self._passes(measurement, actual, expected, None):
            self.suspects[key] = _Suspect(keep(actual))

    def look_at_baseline(self, value: Value, baseline: torch.Tensor) -> None:
        """Take a value of the CPU's run with operands rounded as on the device."""
        key = _key(value)
        if (suspect := self.suspects.get(key)) and baseline.shape == suspect.actual.shape:
            if self._standard is None and self._passes(self.measurements[key], suspect.actual, value.tensor, baseline):
                del self.suspects[key]
            else:
                suspect.baseline = keep(baseline)

    def look_at_wide(self, value: Value, wide: torch.Tensor) -> None:
        """Take a value of the CPU's run in higher precision."""
        key = _key(value)
        if (suspect := self.suspects.get(key)) is None or wide.shape != value.tensor.shape:
            return
        baseline = value.tensor if suspect.baseline is None else suspect.baseline
        apart = relative_error(value.tensor, wide)[0] if wide.is_floating_point() else 0.0
        if value.role.phase == "backward" or apart <= _UNRELATED:
            self._settle(key, wide, baseline)
        elif self._standard is None and self._passes(self.measurements[key], suspect.actual, wide, None):
            del self.suspects[key]  # it is the CPU that went wrong, by overflowing for one

    def look_at_drift(self, value: Value, actual: torch.Tensor) -> None:
        if (measurement := self.measurements.get(_key(value))) and actual.shape == value.tensor.shape:
            measurement.drift = 0.0 if actual is value.tensor else relative_error(actual, value.tensor)[0]

    def finish(self) -> None:
        """Settle the suspects that no run in higher precision has."""
        for key, suspect in list(self.suspects.items()):
            expected = self.measurements[key].value.tensor
            self._settle(key, expected, expected if suspect.baseline is None else suspect.baseline)

    def _settle(self, key: Key, expected: torch.Tensor, baseline: torch.Tensor) -> None:
        measurement, actual = self.measurements[key], self.suspects.pop(key).actual
        second = baseline.to(actual.dtype) if self.uses_baseline and actual.dtype.is_floating_point else None
        if self._passes(measurement, actual, expected, second):
            return
        actual, expected = _comparable(actual, expected)
        path = measurement.value.describe()
        (leaf,) = evaluate(actual, expected, standard=self._standard, baseline=second, path=path, names=_NAMES).leaves
        if leaf.passed:
            factor = 1 + relative_error(actual, expected)[1]
            problem = f"the device's values are {factor:.3f} times the reference's, which rounding does not explain"
            leaf = dataclasses.replace(leaf, passed=False, problem=problem, pattern="factor", limit_used=None)
        measurement.failure, measurement.limit_used = leaf, leaf.limit_used

    def _passes(
        self, measurement: Measurement, actual: torch.Tensor, expected: torch.Tensor, baseline: torch.Tensor | None
    ) -> bool:
        if baseline is not None and self._standard is None and same_bits(actual, baseline):
            measurement.limit_used = 1 / MULTIPLE
            return True
        actual, expected = _comparable(actual, expected)
        (leaf,) = self._quiet.run(actual, expected, baseline)
        measurement.limit_used = leaf.limit_used
        if self._standard is not None:
            return leaf.passed
        passed = leaf.passed
        if not passed and baseline is not None and is_as_noisy_as(actual, expected, baseline):
            passed, measurement.limit_used = True, None
        return passed and not (measurement.error > LARGEST_FACTOR and has_common_factor(actual, expected, baseline))

    def _form_problem(self, value: Value, actual: torch.Tensor) -> str:
        expected = value.tensor
        if actual.shape != expected.shape:
            return f"shapes differ: device {list(actual.shape)}, reference {list(expected.shape)}"
        is_result = value.call.parent is None and value.role is Role.OUTPUT
        # Inside a model, only a float's width matters: Ascend gives some indices as int32.
        matters = self._same_dtypes and (is_result or actual.is_floating_point())
        if actual.dtype != expected.dtype and (matters or actual.is_floating_point() != expected.is_floating_point()):
            return f"dtypes differ: device {actual.dtype}, reference {expected.dtype}"
        return ""


def _key(value: Value) -> Key:
    return value.call, value.role, value.path


def _comparable(actual: torch.Tensor, expected: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if actual.dtype == expected.dtype or actual.is_complex():
        return actual, expected
    if actual.is_floating_point():
        return actual, expected if expected.itemsize > actual.itemsize else expected.double()
    return actual.long(), expected.long()
