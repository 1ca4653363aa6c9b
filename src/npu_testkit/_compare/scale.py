"""The typical magnitude of an array, which neither a few huge values nor a mask can move."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from npu_testkit._compare import arrays
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import Values

QUARTILE = 0.75  # so up to three quarters of a result may cancel to rounding noise, and a quarter may be outliers
NOISE = 2.0**-16  # a value this far below another may be its fp32 rounding error: 128 steps, as in a sum of 16384 terms

_SAMPLE = 4096  # the quartile of so many normal values has a standard error of 1.4%
_ENOUGH = 64  # and that of so many 11%; with fewer in the sample, the array is searched

# Huge values are left out of the scale, whatever else they are.
_HUGE = 8192.0  # just under -1e4 in bf16, the smallest mask that models use; few real results reach it
_GAP = 32.0  # with no value in between: neighbours among the top quarter of smooth data lie far closer
_HANDFUL = 4  # in a short array, so many count as few though they are more than a quarter
_LEVELS = 3  # causal, padding and window masks may be added to each other

# A smaller mask is known by being one narrow band of values, far above the rest.
_SMALLEST_MASK = 8.0  # exp(-8) is 3e-4: anything smaller masks nothing, and is data such as a saturated tanh
_MASKED = 0.9  # a band that lies above this quantile raises the scale of normal data by a fifth at most
_BAND = 0.25  # wide enough for a mask that was added to scores, too narrow for twice that mask
_APART = 8.0  # smooth data fills such a band, with quartiles a sixth to a quarter of its level apart
_SCORES = 32.0  # even a single score is under this share of their spread in only 3% of draws


class Usual(NamedTuple):
    """The finite, non-zero values of an array that are no masks, from a sample.

    Attributes:
        typical: The upper quartile of their magnitudes; 0 if there are none.
        low: The lower quartile, below which the scale of no row falls.
        ceiling: The magnitude from which values are masks.
        positions: The flat positions of those in the sample.
    """

    typical: float
    low: float
    ceiling: float
    positions: Values


def typical_magnitude(array: Array) -> float:
    return usual_values(array).typical


def usual_values(array: Array) -> Usual:
    """Sample an array. It is read whole only if the sample holds too little to tell."""
    positions = arrays.spread(array.size, _SAMPLE)
    sample = floats(array.take(positions))
    found = _below(array, positions, sample, _huge_threshold(sample), _LEVELS)
    if not found.positions.size and sample.size and sample.all() and np.isfinite(sample).all():
        smallest = float(np.abs(sample).min())  # huge values are all that there is
        return Usual(smallest, smallest, math.inf, positions)
    return found


def floats(values: Values) -> Values:
    return values if values.dtype.kind in "fc" else values.astype(np.float64)


def lower_quantile(values: Values, share: float) -> float:
    rank = int(share * (values.size - 1))
    return float(np.partition(values, rank)[rank])


def _below(array: Array, positions: Values, sample: Values, ceiling: float, levels: int) -> Usual:
    """Describe the values below a ceiling, after lowering it past up to `levels` masks."""
    kept, values = _between(positions, sample, ceiling)
    if kept.size < _ENOUGH and array.size > _SAMPLE:
        kept, values = _search(array, ceiling)
        ceiling = min(ceiling, _huge_threshold(np.concatenate([values, np.zeros(4 * values.size)])))
        kept, values = _between(kept, values, ceiling)
    if not kept.size:
        return Usual(0.0, 0.0, ceiling, kept)
    sizes = np.abs(values)
    sizes.sort()
    level = sizes.item(int(_MASKED * (sizes.size - 1)))
    if levels and level >= _SMALLEST_MASK:
        bottom = (1 - _BAND) * level
        band = sizes[sizes.searchsorted(bottom) : sizes.searchsorted((1 + _BAND) * level)]
        lower, middle, upper = (band.item(at) for at in (band.size // 4, band.size // 2, (3 * band.size - 1) // 4))
        if band.size > 1 and _APART * (upper - lower) <= level:
            spread = 2 * min(middle - lower, upper - middle)  # of one mask, if the band holds two
            rest = _below(array, positions, sample, bottom, levels - 1)
            negative = (values.real[np.abs(values) >= bottom] < 0).mean() > 0.5
            # A mask varies only by the scores that it was added to, and by rounding. A band that varies more than the
            # rest is data, such as distances beside a diagonal of zeros. So is a positive one beside zeros or noise.
            least = max((spread - array.dtype.eps * level) / _SCORES, 0.0 if negative else NOISE * level)
            if least <= rest.typical <= level / _APART and (rest.positions.size or not sample.all()):
                return rest
    rank = int(QUARTILE * (sizes.size - 1))
    return Usual(sizes.item(rank), sizes.item(rank // 3), ceiling, kept)


def _between(positions: Values, values: Values, ceiling: float) -> tuple[Values, Values]:
    sizes = np.abs(values)
    if sizes.size and sizes.item(sizes.argmin()) > 0 and sizes.item(sizes.argmax()) < ceiling:
        return positions, values
    kept = (sizes > 0) & (sizes < ceiling)
    return positions[kept], values[kept]


def _huge_threshold(sample: Values) -> float:
    """Return the magnitude from which values are huge, far above the rest, and few or all alike."""
    sizes = np.abs(sample)
    if not sizes.size or sizes.item(sizes.argmax()) < _HUGE:
        return math.inf
    sizes[~np.isfinite(sizes)] = 0
    ladder = np.concatenate([[0.0], np.unique(sizes[sizes > 0])])
    for rung in np.flatnonzero((ladder[1:] >= _HUGE) & (ladder[1:] / _GAP >= ladder[:-1])):
        above = ladder[rung + 1 :]
        members = sample[sizes >= above[0]]
        negative_levels = (members.real < 0).all() and np.unique(np.frexp(above)[1]).size <= 2 * _LEVELS
        repeated = above.size <= _LEVELS and members.size > above.size
        few = members.size <= max((1 - QUARTILE) * sample.size, _HANDFUL) and members.size < sample.size
        if few or negative_levels or repeated:
            return float(above[0] / _GAP * 2)
    return math.inf


def _search(array: Array, ceiling: float) -> tuple[Values, Values]:
    """Read the whole array for non-zero magnitudes below a ceiling. Return an even share: positions and values."""
    positions, stride, seen, start = np.empty(0, np.int64), 1, 0, 0
    for (values,) in arrays.chunks(array):
        sizes = np.abs(floats(values))
        found = np.flatnonzero((sizes > 0) & (sizes < ceiling))
        if found.size:
            positions = np.concatenate([positions, found[-seen % stride :: stride] + start])
        seen, start = seen + found.size, start + values.size
        while positions.size > _SAMPLE:
            positions, stride = positions[::2], stride * 2
    return positions, floats(array.take(positions))
