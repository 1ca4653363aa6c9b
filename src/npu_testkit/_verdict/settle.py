"""Settling what the mathematics leaves open: the index among equal values, and a value on the edge of a step.

The truth is computed again with the device's choices where they are proved, so all that follows is compared in full.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from npu_testkit._base.operators import EQUALITIES
from npu_testkit._execution.interception import Interceptor
from npu_testkit._execution.setting import Setting
from npu_testkit._verdict.choices import Choice, choosing
from npu_testkit._verdict.measures import errors_of, finite
from npu_testkit._verdict.perturbation import Jitter
from npu_testkit._verdict.thresholds import FLIP_REACH, rounding
from npu_testkit._verdict.truth import Truth

Moved = dict[Any, torch.Tensor | None]
Flips = tuple[torch.Tensor, torch.Tensor]


def choices_on_device(truth: Truth) -> list[Choice]:
    found: list[Choice] = []
    mode = Interceptor(choosing(found.append))
    return found if truth.subject.on_device(Setting(context=lambda: mode), truth.values) is not None else []


def ties(truth: Truth, on_device: list[Choice]) -> Moved:
    """Take the device's indices where each selects a value that equals the truth's, within the uncertainty of both."""
    returned = [value.actual for value in truth.values.values() if value.actual.dtype in (torch.int32, torch.int64)]
    candidates = [*returned, *(choice.decision for choice in on_device if choice.selection)]

    def decide(choice: Choice) -> torch.Tensor | None:
        if choice.selection is None:
            return None
        own, uncertainty = choice.selection.indices, truth.uncertainty(choice)
        fitting = (each.long().reshape(own.shape) for each in candidates if each.numel() == own.numel())
        return next((each for each in fitting if choice.selection.accepts(each, uncertainty)), None)

    return truth.steer(decide)


def edges(truth: Truth) -> dict[int, torch.Tensor]:
    """Return the uncertainty of each step's operand, by position. An exact operand has none, and cannot flip."""
    found = ((step.position, truth.uncertainty(step)) for step in truth.choices if not step.selection)
    return {position: uncertainty for position, uncertainty in found if uncertainty is not None}


def seen_steps(truth: Truth, on_device: list[Choice], uncertainties: Mapping[int, torch.Tensor]) -> Moved:
    """Where the device's own operand of a step can be seen, and is within the uncertainty, take it."""

    def decide(choice: Choice) -> torch.Tensor | None:
        own, uncertainty = choice.operand, uncertainties.get(choice.position)
        if uncertainty is None or uncertainty.shape != own.shape:
            return None
        operands = [other.operand.to(own.dtype) for other in on_device if other.is_like(choice)]
        near = [(operand - own).abs() <= uncertainty for operand in operands]
        best = max(range(len(near)), key=lambda index: int(near[index].sum()), default=None)
        return None if best is None or near[best].double().mean() <= 0.5 else operands[best].where(near[best], own)

    return truth.steer(decide)


def unseen_steps(
    truth: Truth, wanted: Collection[Any], uncertainties: Mapping[int, torch.Tensor], count: int
) -> dict[Any, Flips]:
    """Flip the other uncertain steps in further runs: all one way, then each a random way. Return their reach."""
    # Moving one side of an equality would lose the gradient of a maximum, which is no flip.
    unseen = {step.position for step in truth.choices if step.steered is None and step.name not in EQUALITIES}
    pushes = {position: uncertainty for position, uncertainty in uncertainties.items() if position in unseen}
    found: dict[Any, Flips] = {}
    for attempt in range(count * (count - 1)) if pushes else ():

        def push(choice: Choice, attempt: int = attempt) -> torch.Tensor | None:
            if (uncertainty := pushes.get(choice.position)) is None or uncertainty.shape != choice.operand.shape:
                return choice.steered
            signs = Jitter(f"flips {attempt // 2}").signs(uncertainty) if attempt > 1 else 1 - 2 * choice.side
            return torch.add(choice.operand, uncertainty * signs, alpha=(-1) ** attempt)

        for key, got in (truth.run(wanted, truth.following(push)) or {}).items():
            value = truth.values[key]
            low = high = finite(errors_of(got, value.against(value.truth)))
            if rounding(value.actual.dtype):
                high = FLIP_REACH * high.abs()
                low = -high
            least, most = found.get(key, (0 * low, 0 * low))
            found[key] = low.minimum(least), high.maximum(most)
    return found
