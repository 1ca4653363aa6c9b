"""Where the wrong elements of a pair lie, gathered block by block."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from npu_testkit._compare.arrays import Shape
from npu_testkit._compare.dtypes import Values

_MAP_ROWS, _MAP_COLUMNS = 32, 64
_MAP_CEILING = 1e30
_EXAMPLES = 1024


class Places:
    """Where the elements lie that are off.

    Attributes:
        lowest: For each dimension, the lowest index at which an element is off; `highest` likewise.
        first: The first flat position that is off.
        examples: The flat positions of an even share of those that are off.
    """

    def __init__(self, shape: Shape) -> None:
        self.count = self.first = 0
        self.lowest, self.highest = list(shape), [-1] * len(shape)
        self.examples = np.empty(0, np.int64)
        self._shape, self._stride = shape, 1
        self._columns = shape[-1] if shape else 1
        self._rows = math.prod(shape) // self._columns
        grid = min(self._rows, _MAP_ROWS), min(self._columns, _MAP_COLUMNS)
        self._counts, self._worst = np.zeros(grid, np.int64), np.zeros(grid)
        lengths = self._rows, self._columns
        self._edges = [-(-np.arange(cells) * length // cells) for cells, length in zip(grid, lengths, strict=True)]

    def add(self, start: int, off: Values, shares: Values) -> None:
        """Note a flat block from `arrays.blocks`, in which something is off."""
        positions = np.flatnonzero(off)
        self.first = self.first if self.count else start + int(positions[0])
        self._note_extents(start + int(positions[0]), start + int(positions[-1]), off)
        self._note_cells(start, off, shares)
        self.examples = np.concatenate([self.examples, start + positions[-self.count % self._stride :: self._stride]])
        while self.examples.size > _EXAMPLES:
            self.examples, self._stride = self.examples[::3], self._stride * 3
        self.count += positions.size

    def error_map(self) -> dict[str, Any]:
        worst = np.minimum(self._worst, _MAP_CEILING)
        shown = np.zeros(worst.shape)
        shown[self._counts > 0] = [float(f"{share:.3g}") for share in worst[self._counts > 0].tolist()]
        return {"rows": self._rows, "columns": self._columns, "off": self._counts.tolist(), "worst": shown.tolist()}

    def _note_extents(self, first: int, last: int, off: Values) -> None:
        inner = 1
        for axis, length in reversed(list(enumerate(self._shape))):
            low, high = first // inner % length, last // inner % length
            spans_it = inner * length < off.size  # the block holds this dimension whole, more than once
            if spans_it and (self.lowest[axis], self.highest[axis]) != (0, length - 1):
                low, high = np.flatnonzero(off.reshape(-1, length, inner).any((0, 2)))[[0, -1]].tolist()
            self.lowest[axis], self.highest[axis] = min(self.lowest[axis], low), max(self.highest[axis], high)
            inner *= length

    def _note_cells(self, start: int, off: Values, shares: Values) -> None:
        width = min(self._columns, off.size)
        counts, worst = off.reshape(-1, width).view(np.uint8), shares.reshape(-1, width)
        row, column = divmod(start, self._columns)
        (rows, row_cuts), (columns, cuts) = self._cells(0, row, len(counts)), self._cells(1, column, width)
        # reduceat is slow across rows, and a block has few cells in that direction.
        for cell, (begin, end) in enumerate(itertools.pairwise([*row_cuts, len(counts)]), rows.start):
            own_counts, own_worst = counts[begin], worst[begin]
            if end - begin > 1:
                own_counts = counts[begin:end].sum(0, np.min_scalar_type(end - begin))
                own_worst = worst[begin:end].max(0)
            self._counts[cell, columns] += np.add.reduceat(own_counts, cuts, dtype=np.int32)
            self._worst[cell, columns] = np.maximum(self._worst[cell, columns], np.maximum.reduceat(own_worst, cuts))

    def _cells(self, axis: int, low: int, length: int) -> tuple[slice, Values]:
        """Return the cells that a stretch of an axis touches, and where in the stretch each begins."""
        begin, end = self._edges[axis].searchsorted([low, low + length - 1], "right")
        return slice(begin - 1, end), np.maximum(self._edges[axis][begin - 1 : end] - low, 0)
