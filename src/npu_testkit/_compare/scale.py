"""The typical magnitude of an array, which neither a few huge values nor a mask can move."""

from __future__ import annotations

import math

import numpy as np

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import Values

_SAMPLE = 4096
_ENOUGH = 64
_HUGE = 8192.0  # the smallest mask in common use is -1e4
_GAP = 32.0
_MASK_LEVELS = 3  # masks that were added to each other
_FEW = 0.25
_HANDFUL = 4


def typical_magnitude(array: Array) -> float:
    """Return the upper quartile of the finite, non-zero magnitudes, leaving masks out; 0 if there are none.

    A large array is sampled, and read whole only if the sample holds too little to tell.
    """
    sample = array.take(arrays.spread(array.size, _SAMPLE))
    ceiling = _mask_threshold(sample)
    sizes = _between(elements.magnitude(sample), ceiling)
    if sizes.size < _ENOUGH and array.size > _SAMPLE:
        sizes = _search(array, ceiling)
        if ceiling == math.inf and sizes.size:
            sizes = _between(sizes, _mask_threshold(np.concatenate([sizes, np.zeros(4 * sizes.size)])))
    if not sizes.size:
        finite = elements.magnitude(sample)
        return float(finite.min(initial=math.inf)) if sample.size and (sample != 0).all() else 0.0
    return lower_quantile(sizes, 1 - _FEW)


def lower_quantile(values: Values, share: float) -> float:
    rank = int(share * (values.size - 1))
    return float(np.partition(values, rank)[rank])


def _between(sizes: Values, ceiling: float) -> Values:
    kept: Values = sizes[(sizes > 0) & (sizes < ceiling)]
    return kept


def _mask_threshold(sample: Values) -> float:
    """Return the magnitude from which values are masks: huge, far above the rest, and few or all alike."""
    sizes = elements.magnitude(sample)
    if sizes.max(initial=0) < _HUGE:
        return math.inf
    ladder = np.concatenate([[0.0], np.unique(sizes[sizes > 0])])
    for rung in np.flatnonzero((ladder[1:] >= _HUGE) & (ladder[1:] / _GAP >= ladder[:-1])):
        above = ladder[rung + 1 :]
        members = sample[sizes >= above[0]]
        negative_levels = (members.real < 0).all() and np.unique(np.frexp(above)[1]).size <= 2 * _MASK_LEVELS
        repeated = above.size <= _MASK_LEVELS and members.size > above.size
        few = members.size <= max(_FEW * sample.size, _HANDFUL) and members.size < sample.size
        if few or negative_levels or repeated:
            return float(above[0] / _GAP * 2)
    return math.inf


def _search(array: Array, ceiling: float) -> Values:
    """Read the whole array for non-zero magnitudes below a ceiling, keeping an even share of them."""
    kept, stride, seen = np.empty(0), 1, 0
    for (values,) in arrays.chunks(array, any_order=True):
        sizes = _between(np.abs(values), ceiling)
        kept = np.concatenate([kept, sizes[-seen % stride :: stride]])
        seen += sizes.size
        while kept.size > _SAMPLE:
            kept, stride = kept[::2], stride * 2
    return kept
