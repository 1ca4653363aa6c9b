"""A right formula, written as several 16-bit operators, rounds where a fused reference does not.

Its errors may gather in a few elements: in a textbook softmax, in the gradient of each row's maximum. A tenth of the
elements may miss by up to 8 times, if the kernel is right when it is given fp32. No gross error is allowed.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

from npu_testkit._base.operands import HALVES
from npu_testkit._compare.standards.linear import Default
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict.inquiry import Inquiry
from npu_testkit._verdict.measures import errors_of
from npu_testkit._verdict.thresholds import COMMON_FACTOR, FEWEST, UNFUSED_EXCESS, UNFUSED_SHARE
from npu_testkit._verdict.value import Miss


def _fits_but_for_a_few(miss: Miss) -> bool:
    errors = miss.unproved().flatten()
    worst = (errors / miss.limit.flatten()).abs().topk(math.floor(UNFUSED_SHARE * len(errors))).indices
    softened = errors.index_copy(0, worst, errors[worst] / UNFUSED_EXCESS).view(miss.errors.shape)
    # Nearly equal results share their last rounding too.
    is_flat = len(sample(miss.value.actual, 4096).float().unique()) < FEWEST
    return miss.fits(softened, (COMMON_FACTOR + is_flat) / COMMON_FACTOR)


def apply(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    if count != 8 or not inquiry.wide:  # last, so that noise is named where it is enough
        return
    halves = {key: miss for key, miss in inquiry.misses.items() if miss.value.actual.dtype in HALVES}
    near = {
        key: miss for key, miss in halves.items() if isinstance(miss.standard, Default) and _fits_but_for_a_few(miss)
    }
    for key, miss in near.items():
        precise = inquiry.device_in_fp32.get(key)
        if precise is not None and (errors_of(precise, miss.truth).abs() <= miss.limit / UNFUSED_EXCESS).all():
            yield key
