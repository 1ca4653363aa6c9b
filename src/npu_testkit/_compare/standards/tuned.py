"""The rules of `assertRtolEqual` and `assertEqual`, which keep tolerances that were tuned with torch_npu.testing.

An element passes if it is within its bound in exact arithmetic, or in the narrow arithmetic that torch_npu.testing
uses. So finite floats that passed there pass here.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from npu_testkit._compare import arrays, dtypes, elements, scale
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.diagnose import survey
from npu_testkit._compare.dtypes import DType, Values, round_to, widen
from npu_testkit._compare.message import numbers, round_up
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standard import (
    Bound,
    Standard,
    Verdict,
    dtype_problem,
    is_all_zero,
    judge_integers,
    shape_problem,
)
from npu_testkit._compare.standards import fast_path

PREC, PREC16 = 1e-4, 1e-3  # these, and the guards against dividing by zero, are the figures of torch_npu.testing
_GUARD, _GUARD16 = 1e-9, 6e-8
# An outlier is gross at ten times p of the data's scale: but not below a bf16 step, and always if no bit is correct.
_GROSS = 0.01, 0.5
# Beside a side that is all zeros, this share of the absolute bound is noise: 2e-6 by default, 16 fp32 steps at 1.
_NOISE = 0.02


class _TunedBound(Bound):
    """A bound that is met in exact arithmetic or in the dtype's own."""

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        sizes = np.maximum(elements.magnitude(actual), elements.magnitude(expected))
        errors, limits = elements.distance(actual, expected), self.limits(sizes)
        shares = elements.share(errors, limits)
        if shares.max() > 1:
            over = np.flatnonzero((shares > 1) & (errors <= self.reach(limits, sizes)))
            shares[over[self.met_narrowly(widen(actual[over]), widen(expected[over]))]] = 1
        return shares

    def rough_limits(self, actual: Values, sizes: Values, *extras: Values) -> Values:
        return self.limits(np.maximum(np.abs(actual), sizes))

    def reach(self, limits: Values, sizes: Values) -> Values:
        # Narrow arithmetic rounds each side, their difference and the limit, by half a step each at most.
        reach: Values = 3 * limits + 4 * self._narrow_eps * sizes + 2 * _GUARD16
        return reach

    @property
    @abstractmethod
    def _narrow_eps(self) -> float:
        """The rounding step, at 1, of the arithmetic of torch_npu.testing."""

    @abstractmethod
    def limits(self, sizes: Values) -> Values:
        """Return the limit for the larger magnitude of each two elements."""

    @abstractmethod
    def met_narrowly(self, first: Values, second: Values) -> Values:
        """Tell which elements meet the bound in the arithmetic of torch_npu.testing."""


def _rounded_up(limit: float, dtype: DType) -> float:
    return min(max(limit, float(round_to(np.array([limit]), dtype)[0])), np.finfo(np.float64).max.item())


@dataclass(frozen=True)
class _EitherBound(_TunedBound):
    """Within p, absolutely or relatively."""

    p: float
    dtype: DType
    keyword: str

    @property
    def _guard(self) -> float:
        return _GUARD16 if self.dtype.name == "float16" else _GUARD

    def limits(self, sizes: Values) -> Values:
        limits: Values = self.p * (sizes + self._guard).clip(1, np.inf)  # faster than maximum() with a scalar
        return limits

    @property
    def _narrow_eps(self) -> float:
        return self.dtype.eps

    def met_narrowly(self, first: Values, second: Values) -> Values:
        dtype = self.dtype
        if dtype.kind != "float" or dtype.bits <= 8:
            return np.zeros(first.shape, bool)
        first, second = round_to(first, dtype), round_to(second, dtype)
        errors = np.abs(first - second)
        if dtype.name == "bfloat16":
            x, y = (torch.from_numpy(side.real.astype(np.float32)).bfloat16() for side in (first, second))
            met = (torch.isclose(x, y, self.p, self.p) | torch.isclose(y, x, self.p, self.p)).numpy()
            met &= first.imag == second.imag
            met |= errors <= dtypes.step_at(np.minimum(np.abs(first), np.abs(second)), dtype)
        else:
            errors, limit = round_to(errors, dtype), _rounded_up(self.p, dtype)
            guard = round_to(np.array([self._guard]), dtype)
            sizes = round_to(np.maximum(np.abs(first), np.abs(second)) + guard, dtype)
            met = (errors <= limit) | (round_to(errors / sizes, dtype) <= limit)
        return np.where(np.isfinite(errors), met, False)

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        needed = self.p * worst_share if self.p else survey.largest_share(pair, _EitherBound(1, dtypes.INT64, ""))
        return {self.keyword: round_up(needed)}


@dataclass(frozen=True)
class _SumBound(_TunedBound):
    """Within atol + rtol times the larger magnitude; `narrow` is a dtype to which both sides may be rounded first."""

    rtol: float
    atol: float
    narrow: DType | None
    keyword: str

    def limits(self, sizes: Values) -> Values:
        return self.atol + self.rtol * sizes

    @property
    def _narrow_eps(self) -> float:
        return self.narrow.eps if self.narrow else 0.0

    def met_narrowly(self, first: Values, second: Values) -> Values:
        if self.narrow is None:
            return np.zeros(first.shape, bool)
        errors = np.abs(round_to(round_to(first, self.narrow) - round_to(second, self.narrow), self.narrow))
        met: Values = errors <= _rounded_up(self.atol, self.narrow)
        return met

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        return {self.keyword: round_up(largest_error)}


def _holds_integers(pair: Pair) -> bool:
    first, second = pair.actual, pair.expected
    typed = any(not (side.dtype.inexact or side.literal) for side in (first, second))
    return typed or not (first.dtype.inexact or second.dtype.inexact)


def _example(pair: Pair, first: Values, second: Values, chosen: Values) -> str:
    at = int(np.argmax(np.where(chosen, elements.distance(first, second), -1)))
    values = numbers(first[at : at + 1].tolist()[0], second[at : at + 1].tolist()[0])
    return f"{pair.names[0]} {values[0]}, {pair.names[1]} {values[1]}"


def _unequal_integers(pair: Pair, first: Values, second: Values, let_through: Values) -> Weakness:
    text = f"unequal integers were allowed by the relative bound ({_example(pair, first, second, let_through)})"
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
    count = 0
    enough = min(max(2 * allowed, arrays.CHUNK // 8), arrays.CHUNK)  # the first run nearly always settles it
    for (values,) in arrays.chunks(pair.actual, any_order=True, limit=enough):
        count += values.size - int(np.count_nonzero(np.abs(widen(values)) <= atol))
        if count > allowed:
            return False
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
    _expects_numbers = False  # tests written for torch_npu.testing state with it that a result is NaN or infinite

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
            return _judge_sum(pair, _SumBound(rtol, atol, None, "atol"))
        bound, allowed = _EitherBound(p, dtype, keyword), self._outliers(pair, dtype, p)
        rule = f"absolute or relative error <= {keyword}={p:g}"
        rule += ", or one rounding step" if dtype.name == "bfloat16" else ""
        rule += f", but for {allowed} of the elements" if allowed else ""
        verdict = Verdict(True, rule, None, bound)
        if keyword == "prec16" and self.prec is not None and self.prec16 is None:
            verdict.notes = (f"prec={self.prec:g} was given, but prec16 is the one that applies to {dtype.name}",)
        self._count_outliers(pair, verdict, bound, allowed, default)
        return verdict

    _judge_integers = _judge

    def _count_outliers(self, pair: Pair, verdict: Verdict, bound: _EitherBound, allowed: int, default: float) -> None:
        p, integers = bound.p, _holds_integers(pair)
        clearly = p if p < 1 else default
        one_step = bound.dtype.name == "bfloat16" or clearly >= bound.dtype.eps
        weaknesses: dict[str, Weakness] = {}
        count, typical = 0, None
        for first, second in fast_path.unclear_elements(pair, clearly, 0 if integers else clearly, one_step=one_step):
            off = bound.shares(first, second) > 1
            errors = elements.distance(first, second)
            if p >= 1:
                usual = _EitherBound(default, bound.dtype, "")
                let_through = errors > p if integers else usual.shares(first, second) > 1
                if let_through.any():
                    text = f"{bound.keyword}={p:g} lets every element be wrong by any amount, and some are off"
                    text += f" ({_example(pair, first, second, let_through)})"
                    weaknesses["loose"] = Weakness("loose_tolerance", text)
            elif integers and (let_through := (errors > p) & ~off).any():
                weaknesses["integers"] = _unequal_integers(pair, first, second, let_through)
            if not off.any():
                continue
            first, second, errors = first[off], second[off], errors[off]
            count += first.size
            reason = _beyond_rounding(pair, first, second)
            if reason or count > allowed:
                verdict.passed = False
                verdict.notes += (f"{reason} is never allowed as an outlier",) if reason and allowed else ()
                return
            if p < 1 and "outlier" not in weaknesses:
                typical = scale.typical_magnitude(pair.actual) if typical is None else typical
                sizes = np.maximum(np.maximum(elements.magnitude(first), elements.magnitude(second)), typical)
                if (gross := (errors > np.clip(10 * p, *_GROSS) * sizes) | integers).any():
                    text = f"a grossly wrong element was allowed as an outlier ({_example(pair, first, second, gross)})"
                    text += f": {bound.keyword}={p:g} lets {allowed} of {pair.size} be off by any amount"
                    weaknesses["outlier"] = Weakness("outlier", text)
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
    _expects_numbers = False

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
        return _judge_sum(pair, _SumBound(self.rtol, self.prec, self._narrow_type(pair), "prec"))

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


def _judge_sum(pair: Pair, bound: _SumBound) -> Verdict:
    rule = f"error <= {bound.keyword}={bound.atol:g}" + (f" + {bound.rtol:g} * the larger value" if bound.rtol else "")
    verdict, integers = Verdict(True, rule, None, bound), _holds_integers(pair)
    for first, second in fast_path.unclear_elements(pair, bound.atol, 0 if integers else bound.rtol):
        if bound.shares(first, second).max() > 1:
            return Verdict(False, rule, None, bound)
        if integers and (let_through := elements.distance(first, second) > bound.atol).any():
            verdict.weaknesses = (_unequal_integers(pair, first, second, let_through),)
    return verdict
