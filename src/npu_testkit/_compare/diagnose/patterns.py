"""Reading the errors of a failing pair for a pattern that points at the cause."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from npu_testkit._compare import arrays, dtypes, elements, scale
from npu_testkit._compare.diagnose.survey import Survey
from npu_testkit._compare.dtypes import Values, widen
from npu_testkit._compare.standard import is_all_zero

# These figures choose the wording of a failure, never a verdict.
_BLOCK = 16  # Ascend's cube and its storage formats work in blocks of 16
_FP16_LARGEST = 65504.0
_SAMPLE = 512
_NEARLY_ALL = 0.95  # a pattern may miss 1 wrong element in 20, which may have another cause
_MOST = 0.5  # an overflow also affects what is computed from it, so only half need sit at the largest value
_CONVINCING = 4  # fewer elements agree by chance
_CHANCE = 0.01  # a place is named if scattered errors would fall there in under 1 failure of 100
_FIT = 0.02  # a factor or an offset explains an error to within this share, which is about two digits
_SWAPPED = 0.1  # swapping dimensions must remove nine tenths of the usual error
# Rounding noise, in steps by mantissa bits: about a third of the bits may be lost in a long computation.
_NOISE_STEPS = {52: 2**20, 23: 2**8, 10: 16, 7: 4}
_NARROW_NOISE = 2.0**-8  # eight roundings to 11 bits

Reading = tuple[str, str]


def read(found: Survey) -> tuple[str | None, str]:
    """Return the name of the clearest pattern, and a sentence on what is wrong and where."""
    if not found.count:
        return None, ""
    actual, expected = (widen(side.take(found.places.examples)) for side in (found.pair.actual, found.pair.expected))
    what = next(_what(found, actual, expected), None)
    where = None if found.pair.support else next(_where(found), None)
    if what and what[0] == "noise" and where and found.count >= _CONVINCING:
        what = None
    elif what and what[0] in ("noise", "transposed"):
        where = None
    readings = [reading for reading in (what, where) if reading]
    if len(readings) == 2 and readings[0][0] not in ("nan", "saturated", "infinity"):
        readings.reverse()
    return readings[0][0] if readings else None, "; ".join(text for _, text in readings)


def _what(found: Survey, actual: Values, expected: Values) -> Iterator[Reading]:
    pair = found.pair
    if any(found.nans):
        sides = [f"{count} only in {name}" for name, count in zip(pair.names, found.nans, strict=True) if count]
        yield "nan", f"NaN on one side: {' and '.join(sides)}"
    for name, own, other in zip(pair.names, (actual, expected), (expected, actual), strict=True):
        if np.mean((np.abs(own) == _FP16_LARGEST) & (other.real / own.real > 1)) >= _MOST:
            yield "saturated", f"{name} is saturated at 65504, the largest float16, where the other side goes beyond"
    for name, count in zip(pair.names, found.infinities, strict=True):
        if count:
            yield "infinity", f"{name} has an infinity that the other side lacks ({count} in all): an overflow?"
    for name, side, count in zip(pair.names, (pair.actual, pair.expected), found.zeros, strict=True):
        if count == found.count and pair.size > 1:
            if is_all_zero(side):
                yield "zeros", f"{name} is all zeros"
            elif count > 1 and pair.dtype.kind != "bool":
                yield "zeros", f"{name} is zero wherever it is off"
    if pair.dtype.kind == "bool":
        return
    if found.count > 1 and not pair.support:
        yield from _transposed(found)
    if found.count > 1:
        yield from _factor_or_offset(found, actual, expected)
    if pair.dtype.inexact:
        yield from _noise(found, actual, expected)


def _factor_or_offset(found: Survey, actual: Values, expected: Values) -> Iterator[Reading]:
    first, second = found.pair.names
    rounding = 2 * min(found.pair.dtype.eps, 2**-5) * np.abs(actual)
    errors = actual - expected
    offset = np.sort(errors)[errors.size // 2]
    is_offset = np.mean(np.abs(errors - offset) <= _FIT / 2 * abs(offset) + rounding) >= _NEARLY_ALL
    is_offset &= abs(offset) > np.median(rounding) and np.mean((errors / offset).real > 0) >= _NEARLY_ALL
    ratios = np.sort((actual / expected)[expected != 0])
    if ratios.size and not (is_offset and np.unique(errors).size < np.unique(ratios).size):
        factor = ratios[ratios.size // 2]
        fits = np.abs(actual - factor * expected) <= _FIT * np.abs((factor - 1) * expected) + rounding
        if np.mean(fits) >= _NEARLY_ALL and np.mean(((ratios - 1) / (factor - 1)).real > 0) >= _NEARLY_ALL:
            digits = 3 + max(0, -math.floor(math.log10(abs(factor - 1))) - 1)
            yield "factor", f"a constant factor: {first} is {factor:.{digits}g} times {second} where it is off"
    if is_offset:
        yield "offset", f"a constant offset: {first} is {second} plus {offset:.3g} where it is off"


def _transposed(found: Survey) -> Iterator[Reading]:
    pair, shape = found.pair, found.pair.actual.shape
    positions = np.concatenate([arrays.spread(pair.size, _SAMPLE), found.places.examples[:_SAMPLE]])
    actual = pair.actual.take(positions)
    slack = _SWAPPED * np.median(elements.distance(actual, pair.expected.take(positions))[-min(found.count, _SAMPLE) :])
    wide_axes = [axis for axis, length in enumerate(shape) if length > 1]
    for one, other in itertools.combinations(wide_axes[-5:], 2):
        swapped = list(shape)
        swapped[one], swapped[other] = shape[other], shape[one]
        # Either side may be the other's transpose, read back in the original shape.
        for source, target in dict.fromkeys([(tuple(swapped), shape), (shape, tuple(swapped))]):
            index = list(np.unravel_index(positions, source))
            index[one], index[other] = index[other], index[one]
            if (elements.distance(actual, pair.expected.take(np.ravel_multi_index(index, target))) <= slack).all():
                yield "transposed", f"transposed: the values agree once dimensions {one} and {other} are swapped"


def _noise(found: Survey, actual: Values, expected: Values) -> Iterator[Reading]:
    pair = found.pair
    worst = [widen(side.take(np.array([found.worst_position]))) for side in (pair.actual, pair.expected)]
    actual, expected = np.concatenate([actual, worst[0]]), np.concatenate([expected, worst[1]])
    sizes = np.maximum(elements.magnitude(expected), scale.typical_magnitude(pair.expected))
    relative = float(elements.share(elements.distance(actual, expected), sizes).max())
    steps = relative / pair.dtype.eps
    if steps <= _NOISE_STEPS.get(pair.dtype.mantissa_bits, 1):
        yield "noise", f"plain rounding noise: at most {math.ceil(steps)} rounding steps at the data's scale"
    elif pair.dtype.eps == dtypes.FLOAT32.eps and relative <= _NARROW_NOISE and found.count >= _BLOCK:
        causes = "a constant such as eps, a step in float16, or HF32 (torch.npu.conv.allow_hf32, matmul.allow_hf32)"
        yield "noise", f"about 11 of the 24 bits are right; look for {causes}"


def _where(found: Survey) -> Iterator[Reading]:
    shape, size = found.pair.actual.shape, found.pair.size
    extents = list(enumerate(zip(shape, found.places.lowest, found.places.highest, strict=True)))
    for axis, (length, lowest, _) in reversed(extents):
        start = length - length % _BLOCK
        if 0 < start <= lowest and _is_no_accident(found, (length - start) / length):
            place = f"indices {start} to {length - 1} of dimension {axis}"
            yield "tail_block", f"only the last partial block of {_BLOCK} is off ({place})"
    start = size - size % _BLOCK
    if 0 < start <= found.places.first and _is_no_accident(found, (size - start) / size):
        yield "tail_block", f"only the last partial block of {_BLOCK} is off (the last {size - start} elements)"
    if found.count < 2 or len(shape) < 2:
        return
    fixed = [(axis, lowest) for axis, (length, lowest, highest) in extents if length > 1 and lowest == highest]
    if fixed and _is_no_accident(found, 1 / math.prod(shape[axis] for axis, _ in fixed), choices=True):
        places = " and ".join(f"{_axis_name(axis, len(shape))} {index} (dimension {axis})" for axis, index in fixed)
        yield "one_slice", f"only {places} is off"


def _is_no_accident(found: Survey, part: float, *, choices: bool = False) -> bool:
    """Tell whether scattered errors would rarely all fall in this part of the array, or in any one like it."""
    fills_it = found.count >= round(part * found.pair.size)
    return fills_it or part ** (found.count - choices) < _CHANCE


def _axis_name(axis: int, rank: int) -> str:
    if axis == 1 and rank > 2:
        return "channel" if rank > 3 else "channel or row"
    return {rank - 1: "column", rank - 2: "row"}.get(axis, "sample" if axis == 0 else "index")
