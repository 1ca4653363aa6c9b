"""Extreme values: finds overflow, saturation, unstable formulas, swallowed NaN and narrowed integers."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch

from npu_testkit._parity.bits import on_host
from npu_testkit._parity.case import Case
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._parity.rounding_noise import NOISE, typical_size

# The largest magnitude after scaling. exp overflows at 89, squares overflow fp16 at 256, and fp16 ends at 65504.
_PEAKS = {"large values": (2.0**10, 2.0**10), "very large values": (6e4, 2.0**20), "tiny values": (2.0**-10, 2.0**-30)}
_OFFSETS = {"2^24": 2**24 + 1, "2^31": 2**31 + 1, "2^53": 2**53 + 1}
_ONE_BY_ONE = 4
_FLOOR = 8  # roundings
_ROOMY = 64  # elements: with this many, the last is special too, since a kernel's tail is separate code


def _free_of_nan(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """inf - inf and 0 * inf arise or not by the formula, so a NaN from an infinity has no one right answer."""
    return expected.isnan()


def _free_of_overflow(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    return expected.isnan() | (expected.isinf() & actual.isnan())


_SPECIAL = {"NaN": (math.nan, None), "+inf": (math.inf, _free_of_overflow), "-inf": (-math.inf, _free_of_nan)}


def _scaled(tensor: torch.Tensor, peaks: tuple[float, float]) -> torch.Tensor:
    values = on_host(tensor).to(torch.promote_types(tensor.dtype, torch.float32))
    largest = float(values.abs().nan_to_num(0, 0, 0).max()) or 1.0
    return (values / largest * peaks[tensor.dtype != torch.float16]).to(tensor.dtype)


def _with_special(tensor: torch.Tensor, special: float) -> torch.Tensor:
    values = on_host(tensor).clone(memory_format=torch.contiguous_format)
    flat = values.view(-1)
    flat[flat.numel() // 3] = special
    if flat.numel() >= _ROOMY:
        flat[-1] = special
    return values


def _floors(subject: Subject, names: list[str]) -> dict[str, float]:
    """Large inputs saturate softmax, tanh and the like. What is left is judged on the scale of the ordinary results."""
    noise = max(NOISE[subject.case.inputs[name].dtype] for name in names)
    results = subject.reference.expected.items()
    return {label: _FLOOR * noise * typical_size(value) for label, value in results if value.is_floating_point()}


def _floats(subject: Subject, names: list[str]) -> Iterator[Variant]:
    case = subject.cheap_case
    groups = {name: [name] for name in names} if len(names) <= _ONE_BY_ONE else {}
    together = {"every float argument": names} if len(names) > 1 else {}
    for label, peaks in _PEAKS.items():
        for target, members in {**groups, **together}.items():
            values = {name: _scaled(case.inputs[name], peaks) for name in members}
            floors = _floors(subject, members) if peaks[0] > 1 else {}
            yield Variant(f"{label} in {target}", case.with_values(values, extreme=True, floors=floors))
    for label, (special, free) in _SPECIAL.items():
        for name in names:
            # Where a NaN spreads in a backward pass differs between correct formulas, so these run forward only.
            values = {name: _with_special(case.inputs[name], special)}
            yield Variant(f"{label} in {name}", case.with_values(values, gradients=False, free=free))


def _integers(case: Case, names: list[str]) -> Iterator[Variant]:
    for label, offset in _OFFSETS.items():
        for name in names:
            values = on_host(case.inputs[name])
            if int(values.max()) + offset <= torch.iinfo(values.dtype).max:
                yield Variant(f"integers past {label} in {name}", case.with_values({name: values + offset}, huge=True))


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.cheap_case
    names = [name for name in subject.arguments if name in case.shared]
    yield from _floats(subject, [name for name in names if case.inputs[name].dtype in NOISE])
    yield from _integers(case, [name for name in names if case.inputs[name].dtype in (torch.int32, torch.int64)])
