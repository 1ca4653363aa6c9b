"""Among equal values, sort, top-k and max may pick any index, and rounding may make near values equal.

The device's indices are accepted if each selects a value that equals the truth's, within the uncertainty of both.
The truth is then computed again with them, so all that follows, gradients included, is still compared in full.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import torch

from npu_testkit._verdict.choices import Choice
from npu_testkit._verdict.inquiry import Inquiry


def apply(inquiry: Inquiry, count: int) -> Iterable[Hashable]:
    if count not in (1, 4) or not inquiry.can_rerun() or not any(choice.selection for choice in inquiry.choices):
        return ()
    returned = [value.actual for value in inquiry.values.values() if value.actual.dtype in (torch.int32, torch.int64)]
    candidates = [*returned, *(choice.decision for choice in inquiry.device_choices if choice.selection)]

    def decide(choice: Choice) -> torch.Tensor | None:
        if choice.selection is None:
            return None
        own, uncertainty = choice.selection.indices, inquiry.uncertainty(choice, 2 * count)
        fitting = (each.long().reshape(own.shape) for each in candidates if each.numel() == own.numel())
        return next((each for each in fitting if choice.selection.accepts(each, uncertainty)), None)

    inquiry.steer(decide, "ties")
    return ()
