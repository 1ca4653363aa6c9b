"""The rules of `assertRtolEqual` and `assertEqual`, which keep tolerances that were tuned with torch_npu.testing.

An element passes if it is within its bound in exact arithmetic, or in the narrow arithmetic that torch_npu.testing
uses. So finite floats that passed there pass here, unless one of them is grossly wrong.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes, elements, scale
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import DType, Values, widen
from npu_testkit._compare.message import numbers
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standard import Standard, Verdict, dtype_problem, is_all_zero, judge_integers, shape_problem
from npu_testkit._compare.standards import fast_path
from npu_testkit._compare.standards.tuned_bounds import EitherBound, SumBound

PREC, PREC16 = 1e-4, 1e-3  # the defaults of torch_npu.testing
# An outlier is gross at ten times p of the data's scale: but not below a bf16 step, and always if no bit is correct.
_GROSS = 0.01, 0.5
# Beside a side that is all zeros, this share of the absolute bound is noise: 2e-6 by default, 16 fp32 steps at 1.
_NOISE = 0.02
# Beside a few large values, this share of it is what rounding leaves of zeros: 2 fp32 steps at 1.
_RESIDUE = 0.0025


def _holds_integers(pair: Pair) -> bool:
    first, second = pair.actual, pair.expected
    typed = any(not (side.dtype.inexact or side.literal) for side in (first, second))
    return typed or not (first.dtype.inexact or second.dtype.inexact)


def _example(pair: Pair, first: Values, second: Values, chosen: Values) -> str:
    at = int(np.argmax(np.where(chosen, elements.distance(first, second), -1)))
    values = numbers(first[at : at + 1].tolist()[0], second[at : at + 1].tolist()[0])
    return f"{pair.names[0]} {values[0]}, {pair.names[1]} {values[1]}"


def _unequal_integers(pair: Pair, first: Values, second: Values, let_through: Values) -> Weakness:
    text = f"unequal integers are within the relative bound ({_example(pair, first, second, let_through)})"
    return Weakness("unequal_integers", text)


def _beyond_rounding(pair: Pair, first: Values, second: Values) -> str:
    """Return why some element that is off can be no outlier, or nothing."""
    if not (pair.actual.dtype.inexact or pair.expected.dtype.inexact):
        wraps = (elements.integer_distance(first, second) >= 2 ** (pair.dtype.bits - 1)).any()
        return f"a difference too large for {pair.dtype.name}" if wraps else ""
    first, second = widen(first), widen(second)
    if (np.isnan(first) | np.isnan(second)).any():
        return "a NaN on one side"
    saturated = np.zeros(first.shape, bool)
    for own, other, side in ((first, second, pair.expected), (second, first, pair.actual)):
        saturated |= (other.real * np.sign(own.real) == side.dtype.largest) & np.isinf(own) & side.dtype.inexact
    return "an infinity on one side" if ((np.isinf(first) | np.isinf(second)) & ~saturated).any() else ""


def _zeros_would_pass(pair: Pair, atol: float, allowed: int) -> bool:
    """Tell whether either side, taken as the reference, would accept zeros. Most calls put the reference first."""
    count = small = 0
    many = max(allowed, pair.size // fast_path.FEW)
    enough = min(max(2 * many, arrays.CHUNK // 8), arrays.CHUNK)  # the first run nearly always settles it
    for (values,) in arrays.chunks(pair.actual, any_order=True, limit=enough):
        sizes = np.abs(widen(values))
        count += values.size - int(np.count_nonzero(sizes <= atol))
        if count > many:
            return False
        small += int(np.count_nonzero(sizes > _RESIDUE * atol))
    if count > allowed:  # a few large values say nothing about the rest, unless that is zero
        return small > fast_path.FEW * count
    if pair.actual.literal and pair.expected.literal and np.array_equal(pair.actual.data, pair.expected.data):
        return False
    if not is_all_zero(pair.actual):
        return not (pair.expected.literal and is_all_zero(pair.expected))
    runs = arrays.chunks(pair.expected, any_order=True)
    return not pair.actual.literal and any((np.abs(widen(values)) > _NOISE * atol).any() for (values,) in runs)


@dataclass(frozen=True)
class RtolRule(Standard):
    """The rule of `assertRtolEqual`. Given `rtol` or `atol`, their sum is the bound and there are no outliers."""

    prec: float | None = None
    prec16: float | None = None
    convert: bool = False
    rtol: float | None = None
    atol: float | None = None

    def _adapt(self, pair: Pair) -> str:
        first, second = pair.actual, pair.expected
        if first.shape != second.shape:
            return shape_problem(pair)
        if self.convert or first.literal or second.literal or first.label == second.label:
            return ""
        return f"{dtype_problem(pair)} (auto_trans_dtype=True compares them anyway)"

    def _dtype(self, pair: Pair) -> DType:
        """Return the dtype whose tolerance and arithmetic apply. Floats may be rounded to it, never truncated."""
        first, second = pair.actual, pair.expected
        dtype = pair.dtype if first.literal or second.literal else second.dtype
        return dtypes.FLOAT64 if not dtype.inexact and (first.dtype.inexact or second.dtype.inexact) else dtype

    def _tolerance(self, dtype: DType) -> tuple[str, float, float]:
        """Return the keyword that applies, its value and its default."""
        if dtype.inexact and dtype.bits <= 16:
            return "prec16", PREC16 if self.prec16 is None else self.prec16, PREC16
        return "prec", PREC if self.prec is None else self.prec, PREC

    def _outliers(self, pair: Pair, dtype: DType, p: float) -> int:
        explicit = self.rtol is not None or self.atol is not None
        one_by_one = pair.actual.literal and pair.expected.literal
        if explicit or dtype.name == "bfloat16":
            return 0
        return pair.size if p >= 1 else 0 if one_by_one else math.floor(pair.size * p)

    def _judge(self, pair: Pair) -> Verdict:
        if pair.dtype.kind == "bool" or (pair.expected.dtype.kind == "bool" and not pair.expected.literal):
            return judge_integers(pair, 0)
        dtype = self._dtype(pair)
        keyword, p, default = self._tolerance(dtype)
        if self.rtol is not None or self.atol is not None:
            rtol, atol = (p if given is None else given for given in (self.rtol, self.atol))
            return _judge_sum(pair, SumBound(rtol, atol, None, "atol"))
        bound, allowed = EitherBound(p, dtype, keyword), self._outliers(pair, dtype, p)
        rule = f"absolute or relative error <= {keyword}={p:g}"
        rule += ", or one rounding step" if dtype.name == "bfloat16" else ""
        rule += f", except for {allowed} of the elements" if allowed else ""
        verdict = Verdict(True, rule, None, bound)
        if keyword == "prec16" and self.prec is not None and self.prec16 is None:
            verdict.notes = (f"prec={self.prec:g} was given, but prec16 is the one that applies to {dtype.name}",)
        self._count_outliers(pair, verdict, bound, allowed, default)
        return verdict

    _judge_integers = _judge

    def _count_outliers(self, pair: Pair, verdict: Verdict, bound: EitherBound, allowed: int, default: float) -> None:
        p, integers = bound.p, _holds_integers(pair)
        clearly = p if p < 1 else default
        one_step = bound.dtype.name == "bfloat16" or clearly >= bound.dtype.eps
        weaknesses: dict[str, Weakness] = {}
        count, typical, usual = 0, None, EitherBound(default, bound.dtype, "")
        for first, second in fast_path.unclear_elements(pair, clearly, 0 if integers else clearly, one_step=one_step):
            off = bound.shares(first, second) > 1
            errors = elements.distance(first, second)
            if integers and p < 1 and (let_through := (errors > p) & ~off).any():
                weaknesses["integers"] = _unequal_integers(pair, first, second, let_through)
            if off.any():
                count += int(off.sum())
                reason = _beyond_rounding(pair, first[off], second[off])
                if reason or count > allowed:
                    verdict.passed = False
                    verdict.notes += (f"{reason} is never allowed as an outlier",) if reason and allowed else ()
                    return
            if p >= 1:  # every element may be an outlier then
                off = errors > (p if p < math.inf else 0) if integers else usual.shares(first, second) > 1
            if off.any() and "outlier" not in weaknesses:
                typical = scale.typical_magnitude(pair.actual) if typical is None else typical
                sizes = np.maximum(np.maximum(elements.magnitude(first), elements.magnitude(second)), typical)
                share = f"{bound.keyword}={p:g} lets {allowed} of {pair.size} elements be off by any amount"
                saturated = np.isinf(widen(first)) | np.isinf(widen(second))
                if (gross := off & ~saturated & ((errors > np.clip(10 * p, *_GROSS) * sizes) | integers)).any():
                    text = f"an element is grossly wrong ({_example(pair, first, second, gross)}), though {share}"
                    weaknesses["outlier"] = Weakness("outlier", text)
                elif p >= 1 or (off & saturated).any():
                    text = f"{share}, and some are off ({_example(pair, first, second, off)})"
                    weaknesses["loose"] = Weakness("loose_tolerance", text)
        verdict.weaknesses = tuple(weaknesses.values())
        verdict.limit_used = count / allowed if count else None

    def _zeros_would_pass(self, pair: Pair) -> bool:
        if pair.dtype.kind == "bool":
            return False
        dtype = self._dtype(pair)
        p = self._tolerance(dtype)[1]
        return _zeros_would_pass(pair, p if self.atol is None else self.atol, self._outliers(pair, dtype, p) * (p < 1))


@dataclass(frozen=True)
class EqualRule(Standard):
    """The rule of `assertEqual`: every error is at most `prec`, plus `rtol` times the larger magnitude."""

    prec: float
    rtol: float = 0.0
    exact_dtype: bool = False
    _states_identity = True

    def _adapt(self, pair: Pair) -> str:
        first, second = pair.actual, pair.expected
        if first.shape != second.shape:
            plain = [arrays.is_number(source) or isinstance(source, np.bool_) for source in pair.sources]
            if all(isinstance(source, np.ndarray) for source in pair.sources):
                plain = [not side.shape for side in (first, second)]  # a 0-dim ndarray is a number too
            if _stands_for(first, second, plain[0]):
                pair.actual = first.reshaped(second.shape)
            elif _stands_for(second, first, plain[1]):
                pair.expected = second.reshaped(first.shape)
            else:
                return shape_problem(pair)
        if self.exact_dtype and first.label != second.label and not (first.literal or second.literal):
            return dtype_problem(pair)
        return ""

    def _judge(self, pair: Pair) -> Verdict:
        return _judge_sum(pair, SumBound(self.rtol, self.prec, self._narrow_type(pair), "prec"))

    _judge_integers = _judge

    @staticmethod
    def _narrow_type(pair: Pair) -> DType | None:
        """Return the float type in which torch_npu.testing subtracts: for two tensors, the first one's."""
        first, second = pair.actual, pair.expected
        if not (first.dtype.inexact and second.dtype.inexact) or pair.dtype.bits <= 8:
            return None
        if all(isinstance(source, torch.Tensor) for source in pair.sources):
            on_host = getattr(pair.sources[0], "is_cpu", True)
            return dtypes.FLOAT32 if on_host and first.dtype.bits == 16 else first.dtype
        if any(isinstance(source, torch.Tensor) for source in pair.sources):
            return None
        return pair.dtype if first.literal or second.literal or first.dtype == second.dtype else None

    def _zeros_would_pass(self, pair: Pair) -> bool:
        return _zeros_would_pass(pair, self.prec, 0)


def _stands_for(plain: Array, other: Array, is_number: bool) -> bool:
    """Tell whether Python numbers stand for an array that holds each of them in a row of its own."""
    rank = len(plain.shape)
    return (plain.literal or is_number) and other.shape == plain.shape + (1,) * max(len(other.shape) - rank, 0)


def _judge_sum(pair: Pair, bound: SumBound) -> Verdict:
    rule = f"error <= {bound.keyword}={bound.atol:g}" + (f" + {bound.rtol:g} * the larger value" if bound.rtol else "")
    verdict, integers = Verdict(True, rule, None, bound), _holds_integers(pair)
    for first, second in fast_path.unclear_elements(pair, bound.atol, 0 if integers else bound.rtol):
        if bound.shares(first, second).max() > 1:
            return Verdict(False, rule, None, bound)
        if integers and (let_through := elements.distance(first, second) > bound.atol).any():
            verdict.weaknesses = (_unequal_integers(pair, first, second, let_through),)
    return verdict
