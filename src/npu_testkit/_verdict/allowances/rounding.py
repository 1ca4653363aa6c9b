"""The error is no larger than the truth's own movement under one rounding. None of these allows a gross error.

`conditioning` moves the inputs. That does not depend on how the reference is written, and covers long sums, terms that
cancel, and functions that magnify an error. It does not cover an error that stays when the kernel is given fp32.

`operator_rounding` also moves what the operators of the backward pass read, since every kernel keeps its activations
in the device's dtype in between. Attention loses most of its accuracy there. If both sides run the same code, it moves
what those of the forward pass read too, since the device then rounds at those very places.

`cancellation` is for a result that is zero whatever the inputs, such as the sum of a centred tensor. Moving the inputs
shows nothing then, so all operators are moved, and the truth must be zero to within its own precision.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator

import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._compare.standards.linear import Default, Exact
from npu_testkit._verdict import measures
from npu_testkit._verdict.inquiry import Inquiry, Source
from npu_testkit._verdict.noise import mean_squares
from npu_testkit._verdict.systematic import common_error
from npu_testkit._verdict.thresholds import ACCURATE_IN_FP32, CANCELLED, NOISE_PEAK, NOISE_RMS, rounding
from npu_testkit._verdict.value import Miss, first_look


def _is_open_to_noise(inquiry: Inquiry, key: Hashable) -> bool:
    """A standard that the user states, or a result that is wider than the inputs, asks for more than rounding gives.

    It is kept unless the CPU at the device's precision misses it too, or the wider result is right from fp32 inputs.
    """
    miss = inquiry.misses[key]
    standard, value = miss.standard, miss.value
    if not measures.is_inexact(miss.truth) or isinstance(standard, Exact) or standard._needs_baseline:
        return False
    is_wider = inquiry.dtype.itemsize == 2 < value.actual.itemsize and bool(inquiry.wide)
    if (isinstance(standard, Default) and not is_wider) or (value.cpu is not None and not _meets(miss, value.cpu)):
        return True
    return isinstance(standard, Default) and _is_right_in_fp32(inquiry, key)


def _noise(
    inquiry: Inquiry, keys: list[Hashable], source: Source, count: int
) -> Iterator[tuple[Hashable, list[torch.Tensor], torch.Tensor]]:
    if (keys := [key for key in keys if _is_open_to_noise(inquiry, key)]) and inquiry.can_rerun():
        runs = inquiry.perturbed(source, count)
        for key in keys:
            if (miss := inquiry.misses.get(key)) and (own := [run[key] for run in runs if key in run]):
                yield key, own, measures.deviation(mean_squares([miss.moved_by(run) for run in own]), miss.limit)


def _is_below(miss: Miss, noise: torch.Tensor, share: float) -> bool:
    return measures.rms(measures.finite(miss.signal)) <= share * measures.rms(noise)


def _within(inquiry: Inquiry, keys: list[Hashable], source: Source, count: int) -> Iterator[Hashable]:
    cancelled = CANCELLED[2 if inquiry.wide and inquiry.dtype.itemsize == 2 else 4]
    for key, runs, noise in _noise(inquiry, keys, source, count):
        miss = inquiry.misses[key]
        miss.perturbed, miss.noise = runs, noise
        miss.cancels = miss.value.is_gradient and _is_below(miss, noise, cancelled)
        if _stays_in_fp32(inquiry, key):
            miss.perturbed, miss.noise = [miss.truth], 0 * noise
        elif miss.fits():
            yield key


def _stays_in_fp32(inquiry: Inquiry, key: Hashable) -> bool:
    """Tell whether a common or an unusual error that noise could explain stays when the kernel is given fp32."""
    miss = inquiry.misses[key]
    actual = miss.value.actual
    if actual.dtype not in HALVES or not inquiry.wide or miss.excess() > 1 or miss.common_error()[0] > 1:
        return False
    is_common = not miss.cancels and common_error(actual, miss.truth + miss.subgradient)[0] > 1
    unusual = miss.unproved().abs() > miss.limit + NOISE_RMS * miss.noise
    if not (is_common or unusual.any()) or (precise := inquiry.device_in_fp32.get(key)) is None:
        return False
    if is_common and common_error(precise.to(actual.dtype), miss.truth + miss.subgradient)[0] > 1:
        return True
    errors = measures.errors_of(precise, miss.truth)
    is_accurate = (errors / miss.limit).abs().median() <= ACCURATE_IN_FP32  # else it rounds to 16 bits even then
    return bool(is_accurate and ((errors - miss.errors).abs() <= miss.limit)[unusual].any())


def of_inputs(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    return _within(inquiry, list(inquiry.misses) if inquiry.wide else [], "inputs", count)


def of_operators(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    gradients = [key for key, miss in inquiry.misses.items() if miss.value.is_gradient and inquiry.wide]
    passed = list(_within(inquiry, gradients, "backward", count))
    yield from passed
    rest = [key for key in inquiry.misses if key not in passed and (not inquiry.wide or _is_same_code(inquiry, key))]
    yield from _within(inquiry, rest, "operators", count)


def _is_same_code(inquiry: Inquiry, key: Hashable) -> bool:
    """One function may still take another path on the device. In 16 bits, its result from fp32 inputs tells."""
    return inquiry.runs.same_code and (inquiry.dtype.itemsize > 2 or _is_right_in_fp32(inquiry, key))


def _is_right_in_fp32(inquiry: Inquiry, key: Hashable) -> bool:
    miss, precise = inquiry.misses[key], inquiry.device_in_fp32.get(key)
    return precise is not None and _meets(miss, precise.to(miss.value.actual.dtype))


def _meets(miss: Miss, result: torch.Tensor) -> bool:
    return first_look(dataclasses.replace(miss.value, actual=result), miss.truth, miss.standard).passed


def of_cancelled_terms(inquiry: Inquiry, count: int) -> Iterator[Hashable]:
    # The truth's own error is the noise times the ratio of the two precisions.
    share = NOISE_PEAK * rounding(inquiry.wide.get(inquiry.dtype, torch.int8)) / rounding(inquiry.dtype)
    near_zero = [key for key, miss in inquiry.misses.items() if share and _is_below(miss, miss.errors, CANCELLED[4])]
    for key, runs, noise in _noise(inquiry, near_zero, "operators", count):
        miss = inquiry.misses[key]
        if miss.matches_cpu and _is_below(miss, noise, CANCELLED[4]):  # the terms cancel inside one operator
            noise = noise.maximum(measures.finite(miss.errors).abs())
        if _is_below(miss, noise, share):
            miss.perturbed, miss.noise, miss.cancels = runs, noise, True
            if miss.fits():
                yield key
