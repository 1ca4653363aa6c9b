"""The device meets the standard against the CPU's run at the same precision.

Both then round alike, as the reference is written. The CPU's error sets no limit: it is the device that must be close
to the CPU, and neither may be grossly wrong. `hf32` is the same, with the operands of convolutions and matrix products
shortened as the device now shortens them. It also adds that error to the perturbed runs of later allowances.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

import torch

from npu_testkit._execution.sampling import sample
from npu_testkit._layout.rounding import round_mantissa
from npu_testkit._verdict.inquiry import Inquiry, Results
from npu_testkit._verdict.measures import finite
from npu_testkit._verdict.noise import shortened_operands
from npu_testkit._verdict.thresholds import shared_rounding
from npu_testkit._verdict.value import Miss, first_look

_HALF = torch.finfo(torch.float16)


def _is_unbiased(actual: torch.Tensor, cpu: torch.Tensor) -> bool:
    """Tell whether the two have no common factor between them, not even half a rounding."""
    got, theirs = (sample(each, 4096).double() for each in (actual, cpu))
    factor = finite(got / theirs - 1)[theirs != 0].median().nan_to_num()
    return bool(factor.abs() <= shared_rounding(actual.dtype) / 2)


def matches(miss: Miss, cpu: torch.Tensor) -> bool:
    miss.value = dataclasses.replace(miss.value, cpu=cpu)
    if miss.standard._needs_baseline or not first_look(miss.value, cpu, miss.standard).passed:
        return False
    # Else two common errors within the limit, the CPU's and the device's from it, would add up to one beyond it.
    if miss.common_error()[0] > 1 and not _is_unbiased(miss.value.actual, cpu):
        return False
    miss.matches_cpu = True
    return not miss.is_gross(miss.unproved())


def _matching(inquiry: Inquiry, results: Results) -> Iterator[Hashable]:
    return (key for key, miss in inquiry.misses.items() if key in results and matches(miss, results[key]))


def as_it_is(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    known = {key: miss.value.cpu for key, miss in inquiry.misses.items() if miss.value.cpu is not None}
    if len(known) < len(inquiry.misses) and count == 1:
        known = {**(inquiry.run(wide=False) or {}), **known}
    return _matching(inquiry, known)


def with_hf32(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    if count == 1 and (bits := inquiry.operand_bits):

        def shorten(operand: torch.Tensor, kept: int) -> torch.Tensor:
            if bits.by_fp16 and kept == bits.matmul:
                return operand.clamp(_HALF.min, _HALF.max).half().to(operand.dtype)
            return round_mantissa(operand, kept)

        rule = shortened_operands(bits, shorten, torch.float32)
        yield from _matching(inquiry, inquiry.run(rule, wide=False) or {})
