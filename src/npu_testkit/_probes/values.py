"""Other values: finds overflow, saturation, unstable formulas, wrong signs, swallowed NaN and narrowed integers."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import on_host, same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.setting import NotApplicableError
from npu_testkit._probes import indices, scalars
from npu_testkit._probes.attempt import reference_of
from npu_testkit._probes.safety import (
    refuse_crashing_on_nan,
    refuse_huge_sizes,
    refuse_leaving_the_domain,
    refuse_overruns,
    refuse_racing_writes,
)
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._verdict.thresholds import FEWEST, ROUNDING

_OFFSETS = {"2^24": 2**24 + 1, "2^31": 2**31 + 1, "2^53": 2**53 + 1}
_ONE_BY_ONE = 4
_ROOMY = 64  # elements: with this many, the last is special too, since a kernel's tail is separate code


def undefined_if_nan(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """inf - inf and 0 * inf arise or not by the formula, so such a NaN has no one right answer."""
    return expected.isnan()


def _undefined_by_overflow(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    return expected.isnan() | (expected.isinf() & actual.isnan())


def _undefined_once_overflowed(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Where true results exceed the dtype, the order of a sum decides which others overflow on the way."""
    return ~actual.isfinite() & expected.to(actual.dtype).isinf().any()


def _undefined_at_poles(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    return ~expected.isfinite()


def _undefined_beyond_the_truth(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """An overflow in higher precision is that of the reference's formula, such as log(1 + exp(x))."""
    return ~expected.isfinite() | _undefined_once_overflowed(expected, actual)


_SPECIAL = {
    "NaN": (math.nan, None),
    "+inf": (math.inf, _undefined_by_overflow),
    "-inf": (-math.inf, _undefined_by_overflow),
}


def _extreme(case: Case, values: dict[str, torch.Tensor], **changes: Any) -> Case:
    undefined = _undefined_once_overflowed if case.is_test else _undefined_beyond_the_truth  # a test has no wide run
    return case.with_values(values, extreme=True, undefined=undefined, **changes)


def _scaled(case: Case, names: list[str], fp16_peak: float, peak: float, **changes: Any) -> Case:
    """Return the case with each of these tensors scaled so that its largest magnitude is the peak."""
    values = {}
    for name in names:
        given = on_host(case.inputs[name])
        largest = float(given.abs().nan_to_num(0, 0, 0).max()) or 1.0
        factor = (fp16_peak if given.dtype == torch.float16 else peak) / largest
        values[name] = (given.double() * factor).to(given.dtype)
    return _extreme(case, values, **changes)


def _with_large_mean(case: Case, name: str) -> Case:
    """Rounding the input then loses a third of its bits, and a variance from the sum of squares two thirds."""
    given = on_host(case.inputs[name])
    spread = given.double().nan_to_num(0, 0, 0).std()
    shifted = (given.double() + spread / ROUNDING[given.dtype] ** (1 / 3)).to(given.dtype)
    return _extreme(case, {name: shifted}, gradients=False)


def _with_special(tensor: torch.Tensor, special: float) -> torch.Tensor:
    values = on_host(tensor).clone(memory_format=torch.contiguous_format)
    flat = values.view(-1)
    flat[flat.numel() // 3] = special
    if flat.numel() >= _ROOMY:
        flat[-1] = special
    return values


def _are_log_probabilities(values: torch.Tensor) -> bool:
    """Each row sums to 1, as far as bf16 can show it. Among a few values that may be chance."""
    return (
        values.numel() >= _ROOMY and bool((values.double().logsumexp(-1).abs() < 2**-6).all()) and values.shape[-1] > 1
    )


def _magnitudes(case: Case, names: list[str]) -> Iterator[Variant]:
    groups = {name: [name] for name in names} if len(names) <= _ONE_BY_ONE else {}
    together = {"every float argument": names} if len(names) > 1 else {}
    may_be_tiny = {name for name in names if not _are_log_probabilities(on_host(case.inputs[name]))}
    for target, members in {**groups, **together}.items():
        # exp overflows at 89, a square overflows fp16 at 256, and fp16 ends at 65504. Factors share the scale out.
        large = 2.0 ** (10 / min(len(members), 2))
        yield Variant("large", f"large values in {target}", _scaled(case, members, large, large))
        yield Variant("large", f"very large values in {target}", _scaled(case, members, 6e4, 2.0**20, gradients=False))
        small = [name for name in members if name in may_be_tiny]
        skipped = "" if small else "log-probabilities are never all tiny"
        yield Variant("tiny", f"tiny values in {target}", _scaled(case, small, 1 / large, large**-3), skipped=skipped)
    for name in names[:_ONE_BY_ONE]:
        if name in may_be_tiny and case.inputs[name].numel() >= FEWEST:
            yield Variant("large", f"a large mean in {name}", _with_large_mean(case, name))


def _specials(case: Case, names: list[str]) -> Iterator[Variant]:
    skipped = "this chip is in saturation mode, which has no NaN or infinity" if backend().saturates() else ""
    rules = (refuse_crashing_on_nan,)
    for label, (special, undefined) in _SPECIAL.items():
        for name in names:
            # Where a NaN spreads in a backward pass differs between correct formulas, so these run forward only.
            values = {name: _with_special(case.inputs[name], special)}
            changed = case.with_values(values, gradients=False, undefined=undefined)
            yield Variant(label.lstrip("+-").lower(), f"{label} in {name}", changed, rules=rules, skipped=skipped)


def _signs_and_zeros(case: Case, names: list[str]) -> Iterator[Variant]:
    """An input of one sign, or without zeros, leaves branches of a kernel untried."""
    for name in names:
        given = on_host(case.inputs[name])
        changes = []
        if given.dtype.is_signed and (given > 0).any():
            changes.append(("signs", f"signs flipped in {name}", -given))
            if (given <= 0).any():  # finds a maximum that starts from 0
                below_zero = -given.abs().clamp(min=given[given > 0].min())
                changes.append(("signs", f"only negative values in {name}", below_zero))
        if not indices.is_sorted(given):
            changes.append(("zeros", f"some zeros in {name}", _with_special(given, 0)))
        if given.dim() > 1:
            padded = given.clone(memory_format=torch.contiguous_format)
            padded.view(-1, given.shape[-1])[-1] = 0
            changes.append(("zeros", f"a row of zeros in {name}", padded))
        elif given.numel() > 1:
            changes.append(("zeros", f"only zeros in {name}", torch.zeros_like(given)))
        for kind, description, values in changes:
            is_sorted = kind == "signs" and given.numel() > 3 and indices.is_sorted(given)
            kept = values.sort().values if is_sorted else values
            changed = case.with_values({name: kept}, undefined=_undefined_at_poles)
            yield Variant(kind, description, changed, rules=(refuse_leaving_the_domain,))


def _integers(case: Case, names: list[str], pointers: list[str]) -> Iterator[Variant]:
    for label, offset in _OFFSETS.items():
        for name in names:
            values = on_host(case.inputs[name])
            if int(values.max()) + offset <= torch.iinfo(values.dtype).max:
                changed, description = case.with_values({name: values + offset}), f"integers past {label} in {name}"
                yield Variant("integers", description, changed, rules=(refuse_huge_sizes,), on_request=name in pointers)


def _padding(subject: Subject, case: Case, name: str) -> Iterator[Variant]:
    """A reference that indexes with -1 takes the last row. That is no padding, and a kernel need not do it."""
    given = on_host(case.inputs[name])
    if given.min() < 0 or (indices.is_sorted(given) and given.flatten()[0] == 0):
        return
    padded, skipped = case.with_values({name: _with_special(given, -1)}), ""
    try:
        expected = reference_of(padded, rules=(refuse_overruns,)).expected
        for length in (each for each in set(subject.float_lengths) if each >= given.max()):
            with contextlib.suppress(NotApplicableError):
                last = case.with_values({name: _with_special(given, length - 1)})
                wrapped = reference_of(last, rules=(refuse_overruns,)).expected
                if all(same_bits(value, wrapped.get(path, value)) for path, value in expected.items()):
                    skipped = "the reference counts -1 from the end"
    except NotApplicableError as reason:
        skipped = str(reason)
    yield Variant("padding", f"the padding id -1 in {name}", padded, rules=(refuse_racing_writes,), skipped=skipped)


def probe(subject: Subject) -> Iterator[Variant]:
    case = subject.cheap_case
    names = [name for name in subject.arguments if name in case.shared]
    floats = [name for name in names if case.inputs[name].dtype in ROUNDING]
    integers = [name for name in names if case.inputs[name].dtype in indices.INDEX_DTYPES]
    pointers = [name for name in integers if indices.may_point_into(on_host(case.inputs[name]), subject.float_lengths)]
    yield from _magnitudes(case, floats)
    yield from _specials(case, floats)
    # Integers beside floats are more often indices, counts or positions than data.
    data = floats or [x for x in names if x in integers or case.inputs[x].dtype in (torch.int8, torch.int16)]
    yield from _signs_and_zeros(case, data[:_ONE_BY_ONE])
    yield from _integers(case, integers, pointers)
    for name in pointers if subject.launches.kernels and not case.is_recorded else ():
        yield from _padding(subject, case, name)
    yield from scalars.variants(subject, case)
