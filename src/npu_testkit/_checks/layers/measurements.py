"""How the device's values compare with the trace's, each by itself and from layer to layer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from npu_testkit._checks.layers.outcome import Problem
from npu_testkit._checks.layers.trace import Role, Source, Value
from npu_testkit._compare.result import LeafComparison
from npu_testkit._verdict import thresholds
from npu_testkit._verdict.contract import failure

_FEWEST_LAYERS = 4


@dataclass
class Measurement:
    """How the device's value compares with the reference's. Errors are relative RMS, and gains are factors less 1.

    `actual` holds the device's values only while they wait for their verdict.
    """

    value: Value
    error: float = 0.0
    drift: float | None = None
    leaf: LeafComparison | None = None
    gain: float = 0.0
    drift_gain: float = 0.0
    actual: Source | None = None

    @property
    def failure(self) -> LeafComparison | None:
        return None if self.leaf is None or self.leaf.passed else self.leaf


def growing_gains(measurements: list[Measurement], dtype: torch.dtype) -> Iterator[Problem]:
    """Find a gain that is within rounding in each layer, but has one sign in all, and so grows through the model.

    Yield the first layer of each such series. The run on the device's own values must show it: a norm ends it.
    """
    if any(measurement.failure for measurement in measurements):
        return
    rounding = max(thresholds.rounding(dtype), thresholds.rounding(torch.float16))  # as HF32 is
    # No layer passes a parameter's gradient on, and a value that has cancelled to noise has no gain.
    passed_on = (each for each in measurements if each.value.role is not Role.PARAMETER_GRADIENT)
    in_order = sorted((each for each in passed_on if each.error <= thresholds.GROSS), key=lambda each: each.value.order)
    for phase in ("forward", "backward"):
        layers: list[Measurement] = []
        for measurement in (each for each in in_order if each.value.role.phase == phase):
            layers += [measurement] * bool(measurement.gain)
            total, grown = sum(layer.gain for layer in layers), measurement.drift_gain
            limit = thresholds.GROWING_GAIN * rounding * math.sqrt(len(layers))
            if len(layers) >= _FEWEST_LAYERS and total * grown > 0 and min(abs(total), abs(grown)) > limit:
                first = next(layer for layer in layers if layer.gain * total > 0)
                text = (
                    f"it is {1 + first.gain:.4g} times the reference's, and later layers lean the same way: "
                    f"after {len(layers)} of them the values are {1 + grown:.4g} times the reference's"
                )
                yield Problem(first.value.producer, phase, first.value.order, failure((first.value.describe(), text)))
                break
