"""Rounding may put a value on the other side of a step: ReLU's at 0, a comparison, floor, or a cast to integers.

Only an element that is within its uncertainty of the step may flip, and an exact operand has none. Where the device's
own operand can be seen, the truth is computed again with it. Elsewhere the uncertain elements are flipped in further
runs, and a result may move as far as it does in those.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._base.operators import EQUALITIES
from npu_testkit._compare.standards.linear import Default
from npu_testkit._verdict import measures
from npu_testkit._verdict.choices import Choice
from npu_testkit._verdict.inquiry import Inquiry
from npu_testkit._verdict.noise import Jitter
from npu_testkit._verdict.systematic import is_scaled
from npu_testkit._verdict.thresholds import FLIP_REACH, rounding


def apply(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    # A standard that the user states, such as a share of integers that may be off, already says how many may flip.
    if not all(type(miss.standard) is Default or miss.matches_cpu for miss in inquiry.misses.values()):
        return
    if not inquiry.can_rerun():
        return
    steps = (choice for choice in inquiry.choices if not choice.selection)
    uncertainties = {
        step.position: uncertainty
        for step in steps
        if (uncertainty := inquiry.uncertainty(step, max(count, 2))) is not None
    }
    if uncertainties and _has_another_scale(inquiry):
        return
    if uncertainties and count in (1, 4):
        inquiry.steer(
            lambda choice: _device_operand(inquiry, choice, uncertainties.get(choice.position)), "flipped_steps"
        )
    # Moving one side of an equality would lose the gradient of a maximum, which is no flip.
    unseen = {step.position for step in inquiry.choices if step.steered is None and step.name not in EQUALITIES}
    uncertainties = {position: uncertainty for position, uncertainty in uncertainties.items() if position in unseen}
    for attempt in range(count // 2, count) if uncertainties and inquiry.misses else ():
        for direction in (1, -1):
            _flip(inquiry, uncertainties, Jitter(f"flips {attempt}") if attempt else None, direction)
        yield from (key for key, miss in inquiry.misses.items() if attempt == count - 1 and miss.fits())


def _has_another_scale(inquiry: Inquiry) -> bool:
    """A scale that is a little off only flips steps too. But it flips them one way, also when it is given fp32."""
    limit = rounding(inquiry.dtype)
    return inquiry.dtype in HALVES and any(
        is_scaled(miss.value.actual, miss.truth, limit)
        and key in inquiry.device_in_fp32
        and is_scaled(inquiry.device_in_fp32[key], miss.truth, limit)
        for key, miss in inquiry.misses.items()
        if not (miss.value.is_gradient or miss.truth.is_complex())
    )


def _device_operand(inquiry: Inquiry, choice: Choice, uncertainty: torch.Tensor | None) -> torch.Tensor | None:
    own = choice.operand
    if uncertainty is None or uncertainty.shape != own.shape:
        return None
    operands = [other.operand.to(own.dtype) for other in inquiry.device_choices if other.is_like(choice)]
    near = [(operand - own).abs() <= uncertainty for operand in operands]
    best = max(range(len(near)), key=lambda index: int(near[index].sum()), default=None)
    return None if best is None or near[best].double().mean() <= 0.5 else torch.where(near[best], operands[best], own)


def _flip(inquiry: Inquiry, uncertainties: dict[int, torch.Tensor], jitter: Jitter | None, direction: int) -> None:
    """Push all uncertain operands one way, or each a random way."""

    def push(choice: Choice) -> torch.Tensor | None:
        if (uncertainty := uncertainties.get(choice.position)) is None or uncertainty.shape != choice.operand.shape:
            return choice.steered
        signs = jitter.signs(uncertainty.shape) if jitter else 1 - 2 * choice.side
        return choice.operand + uncertainty * (signs * direction)

    results = inquiry.run(inquiry.following(push)) or {}
    for key, miss in inquiry.misses.items():
        if key in results:
            low = high = miss.moved_by(results[key])
            if measures.is_inexact(miss.truth):
                high = FLIP_REACH * high.abs()
                low = -high
            miss.flips = low.minimum(miss.flips[0]), high.maximum(miss.flips[1])
