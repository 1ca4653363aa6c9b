"""One pass over a failing pair that gathers everything its report needs, in bounded memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.dtypes import Values, widen
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Bound

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_MAP_CEILING = 1e30
_LOWEST_BIN, _HIGHEST_BIN = -8, 16
_EXAMPLES = 1024
_RUN = arrays.CHUNK // 2  # its many fp64 temporaries would otherwise be mapped afresh for each chunk


@dataclass
class Survey:
    """Facts about the elements whose share of their allowance is above a threshold, called off below.

    Attributes:
        lowest: For each dimension, the lowest index at which an element is off; `highest` likewise.
        span: The first and last flat position that is off.
        examples: The flat positions of an even share of those that are off.
        nans: How many NaNs each side has where the other has none; `infinities` and `zeros` likewise.
    """

    pair: Pair
    count: int = 0
    worst: tuple[float, float] = (0.0, 0.0)
    worst_position: int = 0
    max_abs_error: float = 0.0
    max_rel_error: float = 0.0
    lowest: list[int] = field(default_factory=list)
    highest: list[int] = field(default_factory=list)
    span: tuple[int, int] = (0, 0)
    examples: Values = field(default_factory=lambda: np.empty(0, np.int64))
    nans: list[int] = field(default_factory=lambda: [0, 0])
    infinities: list[int] = field(default_factory=lambda: [0, 0])
    zeros: list[int] = field(default_factory=lambda: [0, 0])

    def __post_init__(self) -> None:
        shape = self.pair.actual.shape
        self.lowest, self.highest = list(shape), [-1] * len(shape)
        self._columns = shape[-1] if shape else 1
        self._rows = self.pair.size // self._columns
        self._grid = min(self._rows, _MAP_ROWS), min(self._columns, _MAP_COLUMNS)
        self._cell_counts = np.zeros(math.prod(self._grid), np.int64)
        self._cell_worst = np.zeros(math.prod(self._grid))
        self._bins = np.zeros(_HIGHEST_BIN - _LOWEST_BIN, np.int64)
        self._stride = 1

    @property
    def worst_share(self) -> float:
        return self.worst[0]

    @property
    def all_finite(self) -> bool:
        return not any(self.nans + self.infinities)

    def add(self, start: int, actual: Values, expected: Values, shares: Values, threshold: float) -> None:
        errors = elements.distance(actual, expected)
        self._note_errors(start, errors, expected, shares)
        off = np.flatnonzero(shares > threshold)
        if off.size:
            self._note_places(off + start, shares[off])
            self._note_values(widen(actual[off]), widen(expected[off]))
            self.count += off.size

    def _note_errors(self, start: int, errors: Values, expected: Values, shares: Values) -> None:
        at = int(shares.argmax())
        if shares[at] == np.inf:
            at = int(np.where(shares == np.inf, errors, -1).argmax())
        if (worst := (float(shares[at]), float(errors[at]))) > self.worst:
            self.worst, self.worst_position = worst, start + at
        errors[errors == np.inf] = 0
        self.max_abs_error = max(self.max_abs_error, float(errors.max()))
        sizes = elements.magnitude(expected)
        sizes[sizes == 0] = np.inf
        self.max_rel_error = max(self.max_rel_error, float((errors / sizes).max()))
        # The exponent bits of the float just below each share give its bin, upper edge included.
        exponents = ((shares.view(np.int64) - 1) >> 52) - (1023 + _LOWEST_BIN)
        self._bins += np.bincount(exponents.clip(0, self._bins.size - 1), minlength=self._bins.size)

    def _note_places(self, positions: Values, shares: Values) -> None:
        shape = self.pair.actual.shape
        self.span = self.span[0] if self.count else int(positions[0]), int(positions[-1])
        rest = positions
        for axis in reversed(range(len(shape))):
            outer = rest // shape[axis]
            index, rest = rest - outer * shape[axis], outer
            self.lowest[axis] = min(self.lowest[axis], int(index.min()))
            self.highest[axis] = max(self.highest[axis], int(index.max()))
        rows = positions // self._columns
        columns = positions - rows * self._columns
        cells = rows * self._grid[0] // self._rows * self._grid[1] + columns * self._grid[1] // self._columns
        self._cell_counts += np.bincount(cells, minlength=self._cell_counts.size)
        np.maximum.at(self._cell_worst, cells, shares)
        self.examples = np.concatenate([self.examples, positions[-self.count % self._stride :: self._stride]])
        while self.examples.size > _EXAMPLES:
            self.examples, self._stride = self.examples[::3], self._stride * 3

    def _note_values(self, *sides: Values) -> None:
        for place, (own, other) in enumerate((sides, sides[::-1])):
            self.zeros[place] += int(np.count_nonzero(own == 0))
            if not np.isfinite(own).all():
                self.nans[place] += int(np.count_nonzero(np.isnan(own) & ~np.isnan(other)))
                self.infinities[place] += int(np.count_nonzero(np.isinf(own) & ~np.isnan(other)))

    def error_map(self) -> dict[str, Any]:
        worst = [float(f"{share:.3g}") for share in np.minimum(self._cell_worst, _MAP_CEILING)]
        return {
            "rows": self._rows,
            "columns": self._columns,
            "off": self._cell_counts.reshape(self._grid).tolist(),
            "worst": np.reshape(worst, self._grid).tolist(),
        }

    def histogram(self) -> dict[str, Any]:
        return {"edges": [2.0**power for power in range(_LOWEST_BIN, _HIGHEST_BIN + 1)], "counts": self._bins.tolist()}


def survey(pair: Pair, bound: Bound, threshold: float = 1.0) -> Survey:
    found, start = Survey(pair), 0
    for sides in arrays.chunks(pair.actual, pair.expected, *([pair.baseline] if pair.baseline else []), limit=_RUN):
        wide = [widen(side) if side.dtype.kind in "fc" else side for side in sides]  # once, not in each step below
        found.add(start, wide[0], wide[1], bound.shares(*wide), threshold)
        start += sides[0].size
    return found


def largest_share(pair: Pair, bound: Bound) -> float:
    runs = arrays.chunks(pair.actual, pair.expected, any_order=True)
    return max(float(bound.shares(actual, expected).max()) for actual, expected in runs)
