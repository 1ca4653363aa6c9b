"""The rule for quantised results: a few integers may be a little off."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.message import count_of
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import IntegerBound, Standard, Verdict, allowed_count, judge_integers
from npu_testkit._compare.standards.fast_path import SmallPair
from npu_testkit._compare.standards.linear import Default


@dataclass(frozen=True, repr=False)
class Integers(Default):
    off_by: int
    share: float

    def _judge_integers(self, pair: Pair) -> Verdict:
        if pair.dtype.kind == "bool":
            return judge_integers(pair, 0)
        rule = f"integers may differ by {self.off_by}, in {100 * self.share:g}% of the elements"
        unequal, largest = 0, 0.0
        for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
            distances = elements.distance(actual, expected)
            unequal, largest = unequal + int(np.count_nonzero(distances)), max(largest, float(distances.max()))
            if largest > self.off_by:
                return Verdict(False, rule, None, IntegerBound(self.off_by))
        allowed = allowed_count(pair.size, self.share)
        used = unequal / allowed if allowed else None if unequal else 0.0
        problem = f"{count_of(unequal, pair.size)}, and {allowed} may be"
        return Verdict(unequal <= allowed, rule, used, IntegerBound(0), problem)

    def _plainly_passes(self, small: SmallPair) -> bool:
        return small.dtype.inexact and super()._plainly_passes(small)

    def _zeros_would_pass(self, pair: Pair) -> bool:
        return not pair.dtype.inexact and Standard._zeros_would_pass(self, pair)

    def _with_default(self, default: Standard) -> Standard:
        return self if isinstance(default, Default) else _IntegersBeside(self, default)

    def __repr__(self) -> str:
        return f"standards.integers(off_by={self.off_by}, share={self.share:g})"


@dataclass(frozen=True)
class _IntegersBeside(Standard):
    """That rule in a project whose floats have a default of their own."""

    integers: Integers
    floats: Standard

    def __post_init__(self) -> None:
        floats = self.floats._at("")
        vars(self).update(_needs_baseline=floats._needs_baseline, _same_dtype=floats._same_dtype)

    def _judge(self, pair: Pair) -> Verdict:
        return self.floats._judge(pair)

    def _judge_integers(self, pair: Pair) -> Verdict:
        return self.integers._judge_integers(pair)
