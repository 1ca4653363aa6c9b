"""One pass over a failing pair that gathers everything its report needs, in bounded memory."""

from __future__ import annotations

import bisect
import math
from typing import Any

import numpy as np

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.diagnose.places import Places
from npu_testkit._compare.dtypes import Values, widen
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import CLEARLY, Bound

_EDGES = [2.0**power for power in range(-8, 17)]  # of the histogram; its end bins hold all that lies beyond
_EDGE_EXPONENTS: list[float] = [round(math.log2(edge)) + 127 for edge in _EDGES]  # as fp32 stores them
_RUN = 3 * arrays.CHUNK  # each run costs some fifty calls, and this keeps their temporaries under 6 MiB
_JUST_OVER = float(np.nextafter(np.float32(1), np.float32(2)))


class Survey:
    """Facts about the elements whose share of their limit is above a threshold, called off below.

    Attributes:
        nans: How many NaNs each side has where the other has none; `infinities` and `zeros` likewise.
    """

    def __init__(self, pair: Pair, bound: Bound, threshold: float = 1.0) -> None:
        self.pair, self.places = pair, Places(pair.actual.shape)
        self.worst_share, self.worst_position, self.max_abs_error, self.max_rel_error = 0.0, 0, 0.0, 0.0
        self.nans, self.infinities, self.zeros = [0, 0], [0, 0], [0, 0]
        self._bound, self._threshold, self._worst_error = bound, threshold, 0.0
        self._worst: list[Values] = []
        self._above = [0] * (len(_EDGES) - 2)  # how many shares lie above each inner edge
        start = 0
        if pair.size > _RUN:
            np.empty(32 * _RUN, np.uint8)  # once it has freed so much, glibc keeps the pages of each run's temporaries
        for sides in arrays.block_chunks(pair.actual, pair.expected, *bound.extras, limit=_RUN):
            self._add(start, sides)
            start += sides[0].size
        if self._worst:
            self.worst_share = bound.shares(*self._worst).item()

    @property
    def count(self) -> int:
        return self.places.count

    @property
    def all_finite(self) -> bool:
        return not any(self.nans + self.infinities)

    def histogram(self) -> dict[str, Any]:
        return {"edges": list(_EDGES), "counts": (-np.diff([self.pair.size, *self._above, 0])).tolist()}

    def _add(self, start: int, sides: list[Values]) -> None:
        rough = self._rough(sides)
        errors, sizes, shares, at = rough or self._exact(sides)
        if shares.item(at) >= self.worst_share:
            one = [side[at : at + 1] for side in sides]
            worst = shares.item(at), elements.distance(one[0], one[1]).item()
            if worst > (self.worst_share, self._worst_error):
                (self.worst_share, self._worst_error), self.worst_position, self._worst = worst, start + at, one
        self._note_errors(sides, errors, sizes)
        self._note_shares(shares, shares.item(at))
        if shares.item(at) > self._threshold and (off := shares > self._threshold).any():
            self.places.add(start, off, shares)
            self._note_values(sides, off, finite=bool(rough))

    def _rough(self, sides: list[Values]) -> tuple[Values, Values, Values, int] | None:
        """Return the same as `_exact` in the data's own precision, exactly only near the limit; None if not finite."""
        actual, expected, *extras = sides
        if not actual.dtype.kind == expected.dtype.kind == "f":
            return None
        sizes = np.abs(expected)
        if (limits := self._bound.rough_limits(actual, sizes, *extras)) is None:
            return None
        errors = actual - expected
        shares = np.abs(errors, out=errors) / limits
        at = int(shares.argmax())
        if not (shares.item(at) < math.inf and limits.item(limits.argmin()) >= np.finfo(limits.dtype).tiny):
            return None
        if shares.item(at) > CLEARLY:
            near = np.flatnonzero((shares > CLEARLY) & (errors <= self._bound.reach(limits, sizes)))
            if near.size:
                exact = self._bound.shares(*(side[near] for side in sides))
                shares[near] = np.where(exact > 1, np.maximum(exact, _JUST_OVER), exact)
                at = int(shares.argmax())
        return errors, sizes, shares, at

    def _exact(self, sides: list[Values]) -> tuple[Values, Values, Values, int]:
        """Return the finite errors, the magnitudes of the second side, the shares, and the place of the worst."""
        wide = [widen(side) if side.dtype.kind in "fc" else side for side in sides]  # once, not in each step below
        errors, shares = elements.distance(wide[0], wide[1]), self._bound.shares(*wide)
        at = int(shares.argmax())
        if shares[at] == np.inf:
            at = int(np.where(shares == np.inf, errors, -1).argmax())
        errors[errors == np.inf] = 0
        return errors, elements.magnitude(wide[1]), shares, at

    def _note_errors(self, sides: list[Values], errors: Values, sizes: Values) -> None:
        if errors.item(at := int(errors.argmax())) > self.max_abs_error:
            exact = elements.distance(sides[0][at : at + 1], sides[1][at : at + 1]).item()
            self.max_abs_error = max(self.max_abs_error, exact)
        ratios = errors / sizes
        if not (ratio := ratios.item(ratios.argmax())) < math.inf:  # a zero, or an overflow
            ratio = float(np.fmax.reduce(widen(errors) * (sizes > 0) / sizes, initial=0))
        self.max_rel_error = max(self.max_rel_error, ratio)

    def _note_shares(self, shares: Values, largest: float) -> None:
        """The edges are powers of two, so one byte for each share, its exponent rounded up, is enough to compare."""
        if shares.dtype == np.float32 and largest > 1:
            shares, edges = ((shares.view(np.int32) + (2**23 - 1)) >> 23).astype(np.uint8), _EDGE_EXPONENTS
        else:
            edges = _EDGES
        for place in range(1, min(bisect.bisect_left(_EDGES, largest), len(_EDGES) - 1)):
            self._above[place - 1] += int(np.count_nonzero(shares > edges[place]))

    def _note_values(self, sides: list[Values], off: Values, *, finite: bool) -> None:
        for place in (0, 1):
            own, other = sides[place], sides[1 - place]
            self.zeros[place] += int(np.count_nonzero((own == 0) & off))
            if not finite and own.dtype.kind in "fc" and not np.isfinite(own).all():
                alone = off & (other == other)
                self.nans[place] += int(np.count_nonzero(np.isnan(own) & alone))
                self.infinities[place] += int(np.count_nonzero(np.isinf(own) & alone))


def largest_share(pair: Pair, bound: Bound) -> float:
    runs = arrays.chunks(pair.actual, pair.expected, *bound.extras, any_order=True)
    return max(float(bound.shares(*sides).max()) for sides in runs)
