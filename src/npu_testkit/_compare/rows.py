"""The scale of each row, or each column, of an array in which they differ.

A row is the last dimension, merged with those before it until it is long enough. A line is a row or a column.
"""

from __future__ import annotations

import math

import numpy as np

from npu_testkit._compare import arrays, scale
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import Values

_SHORTEST = 8  # the quartile of a shorter line of normal data is under half the true one too often
_READ = 32  # elements read of each line: one line of normal data in 5000 then gets under half its scale
_VOTERS = 128  # lines read to find the light ones: their share has a standard error of 0.04
_LIGHT = 0.4  # the quantile of the lines that stands for the light ones: two standard errors below a half
_FEWEST = 3  # two small lines are often one value and its negative, as in the gradient of a softmax
_UNEVEN = 2.0  # lines of one distribution differ by less than this factor, by the figure for _READ

_ROWS, _COLUMNS = 0, 1


class Scales:
    """The scale of each element of an array.

    Attributes:
        floor: No element has a smaller scale. Unless many lines are heavy, it is the array's typical magnitude.
        uneven: Whether heavy lines raised that magnitude, so that the floor is the scale of the light lines.
    """

    def __init__(self, array: Array, usual: scale.Usual | None = None) -> None:
        self._array, self._usual = array, usual or scale.usual_values(array)
        self.floor, self.uneven = self._usual.typical, False
        self._axes: list[int] = []
        shape = array.shape
        self._split = next((at for at in range(len(shape) - 1, 0, -1) if math.prod(shape[at:]) >= _SHORTEST), None)
        if self._split is None and len(shape) > 1:
            self._split = len(shape) - 1
        if self._split is None or not self._usual.positions.size:
            return
        self._counts = math.prod(shape[: self._split]), math.prod(shape[self._split :])
        self._axes = [axis for axis in (_ROWS, _COLUMNS) if self._counts[axis] > 1 and self._length(axis) >= _SHORTEST]
        light, axis = min(((self._light(axis), axis) for axis in self._axes), default=(math.inf, _ROWS))
        if light < self.floor:
            self.floor, self.uneven, self._axes = max(light, self._usual.low), True, [axis]

    def by_line(self) -> Values | None:
        """Return scales that broadcast to the array; None if the floor is the scale of every element."""
        found = [(self._lines(axis), axis) for axis in self._axes]
        scales, axis = max(found, key=lambda entry: entry[0].max(), default=(np.zeros(1), _ROWS))
        if scales.max() <= self.floor:
            return None
        before, after = self._array.shape[: self._split], self._array.shape[self._split :]
        return scales.reshape(before + (1,) * len(after) if axis == _ROWS else after)

    def _length(self, axis: int) -> int:
        return self._counts[1 - axis]

    def _light(self, axis: int) -> float:
        """Return the scale of the light lines; infinity if they do not stand apart. Lines of zeros do not count."""
        lines = np.sort(np.divmod(self._usual.positions, self._counts[_COLUMNS])[axis])
        if lines.size > _VOTERS:
            lines = lines[np.arange(_VOTERS) * lines.size // _VOTERS]
        quartiles = _upper_quartiles(self._read(axis, lines), _SHORTEST // 2)
        votes = np.sort(quartiles[quartiles > 0])
        if not votes.size:
            return math.inf
        lowest, light, high = (votes.item(int(share * votes.size)) for share in (_LIGHT / 4, _LIGHT, 1 - _LIGHT))
        if _UNEVEN * light >= self.floor or light < scale.NOISE * high:
            return math.inf
        # Lines that are small because their terms cancel, as behind a saturated softmax, are each small in their own
        # measure, and carry the errors of the large ones. Lines that are simply light are alike.
        alike = np.unique(lines[(quartiles >= lowest) & (quartiles <= _UNEVEN * light)])
        return light if _UNEVEN**2 * lowest >= light and alike.size >= _FEWEST else math.inf

    def _lines(self, axis: int) -> Values:
        scales = np.full(self._counts[axis], self.floor)
        for start in range(0, scales.size, arrays.CHUNK // _READ):
            part = scales[start : start + arrays.CHUNK // _READ]
            values = self._read(axis, np.arange(start, start + part.size))
            if self.uneven:
                np.clip(_upper_quartiles(values, 1), self.floor, self._usual.typical, out=part)
            # A line outgrows the whole array only if a quarter of it is large and positive and a quarter large and
            # negative. Such terms cancel, and leave their error in a small element. No mask or outlier looks like that.
            signed, quarter = np.sort(values.real), values.shape[1] // 4
            both_ways = np.minimum(signed[:, -1 - quarter], -signed[:, quarter])
            np.maximum(part, both_ways, out=part, where=both_ways > _UNEVEN * self.floor)
        return scales

    def _read(self, axis: int, lines: Values) -> Values:
        """Return a sample of each of these lines as a row, with zeros for masks, infinities and NaN."""
        steps = (self._counts[_COLUMNS], 1)
        positions = lines[:, None] * steps[axis] + arrays.spread(self._length(axis), _READ) * steps[1 - axis]
        values = scale.floats(self._array.take(positions.ravel())).reshape(positions.shape)
        values[~(np.abs(values) < self._usual.ceiling)] = 0
        return values


def _upper_quartiles(values: Values, fewest: int) -> Values:
    """Return the upper quartile of the non-zero magnitudes in each row; 0 where there are under `fewest`."""
    sizes = np.abs(values)
    sizes.sort()
    counts = (sizes > 0).sum(1)
    quartiles: Values = sizes[np.arange(len(sizes)), -1 - counts // 4]
    quartiles[counts < fewest] = 0
    return quartiles
