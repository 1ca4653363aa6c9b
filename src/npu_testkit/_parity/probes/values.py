"""Extreme values: finds overflow, saturation, unstable formulas, swallowed NaN and narrowed integers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._execution.bits import on_host
from npu_testkit._execution.case import Case
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._verdict.thresholds import ROUNDING

_OFFSETS = {"2^24": 2**24 + 1, "2^31": 2**31 + 1, "2^53": 2**53 + 1}
_ONE_BY_ONE = 4
_ROOMY = 64  # elements: with this many, the last is special too, since a kernel's tail is separate code


def free_of_nan(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """inf - inf and 0 * inf arise or not by the formula, so such a NaN has no one right answer."""
    return expected.isnan()


def _free_of_overflow(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    return expected.isnan() | (expected.isinf() & actual.isnan())


def _free_once_overflowed(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Where true results exceed the dtype, the order of a sum decides which others overflow on the way."""
    return ~actual.isfinite() & expected.to(actual.dtype).isinf().any()


_SPECIAL = {"NaN": (math.nan, None), "+inf": (math.inf, _free_of_overflow), "-inf": (-math.inf, _free_of_overflow)}


def _scaled(case: Case, names: list[str], fp16_peak: float, peak: float, **changes: Any) -> Case:
    """Return the case with each of these tensors scaled so that its largest magnitude is the peak."""
    values = {}
    for name in names:
        given = on_host(case.inputs[name])
        largest = float(given.abs().nan_to_num(0, 0, 0).max()) or 1.0
        factor = (fp16_peak if given.dtype == torch.float16 else peak) / largest
        values[name] = (given.double() * factor).to(given.dtype)
    return case.with_values(values, extreme=True, undefined=_free_once_overflowed, **changes)


def _with_special(tensor: torch.Tensor, special: float) -> torch.Tensor:
    values = on_host(tensor).clone(memory_format=torch.contiguous_format)
    flat = values.view(-1)
    flat[flat.numel() // 3] = special
    if flat.numel() >= _ROOMY:
        flat[-1] = special
    return values


def _floats(subject: Subject, names: list[str]) -> Iterator[Variant]:
    case = subject.cheap_case
    groups = {name: [name] for name in names} if len(names) <= _ONE_BY_ONE else {}
    together = {"every float argument": names} if len(names) > 1 else {}
    for target, members in {**groups, **together}.items():
        # exp overflows at 89, a square overflows fp16 at 256, and fp16 ends at 65504. Factors share the scale out.
        large = 2.0 ** (10 / min(len(members), 2))
        yield Variant(f"large values in {target}", _scaled(case, members, large, large))
        very_large = _scaled(case, members, 6e4, 2.0**20, gradients=False)
        yield Variant(f"very large values in {target}", very_large)
        yield Variant(f"tiny values in {target}", _scaled(case, members, 1 / large, large**-3))
    for label, (special, free) in _SPECIAL.items():
        for name in names:
            # Where a NaN spreads in a backward pass differs between correct formulas, so these run forward only.
            values = {name: _with_special(case.inputs[name], special)}
            yield Variant(f"{label} in {name}", case.with_values(values, gradients=False, undefined=free))


def _integers(case: Case, names: list[str]) -> Iterator[Variant]:
    for label, offset in _OFFSETS.items():
        for name in names:
            values = on_host(case.inputs[name])
            if int(values.max()) + offset <= torch.iinfo(values.dtype).max:
                yield Variant(f"integers past {label} in {name}", case.with_values({name: values + offset}, huge=True))


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.cheap_case
    names = [name for name in subject.arguments if name in case.shared]
    yield from _floats(subject, [name for name in names if case.inputs[name].dtype in ROUNDING])
    yield from _integers(case, [name for name in names if case.inputs[name].dtype in (torch.int32, torch.int64)])
