"""The bounds of `assertRtolEqual` and `assertEqual`, which may be met in exact or in narrow arithmetic."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch

from npu_testkit._compare import dtypes, elements
from npu_testkit._compare.diagnose import survey
from npu_testkit._compare.dtypes import DType, Values, round_to, widen
from npu_testkit._compare.message import round_up
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.standard import Bound

_GUARD, _GUARD16 = 1e-9, 6e-8  # what torch_npu.testing adds to a magnitude before it divides by it


class _TunedBound(Bound):
    """A bound that is met in exact arithmetic or in the dtype's own."""

    dtype: DType | None  # that of the arithmetic of torch_npu.testing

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
        eps = self.dtype.eps if self.dtype else 0.0
        reach: Values = (2.2 * eps) * sizes
        reach += (2.2 if eps >= 2**-7 else 1.1) * limits  # for bf16, torch_npu.testing adds its two bounds
        reach += 2 * _GUARD16
        return reach

    @abstractmethod
    def limits(self, sizes: Values) -> Values:
        """Return the limit for the larger magnitude of each two elements."""

    @abstractmethod
    def met_narrowly(self, first: Values, second: Values) -> Values:
        """Tell which elements meet the bound in the arithmetic of torch_npu.testing."""


def _rounded_up(limit: float, dtype: DType) -> float:
    return min(max(limit, float(round_to(np.array([limit]), dtype)[0])), np.finfo(np.float64).max.item())


@dataclass(frozen=True)
class EitherBound(_TunedBound):
    """Within p, absolutely or relatively."""

    p: float
    dtype: DType
    keyword: str

    @property
    def _guard(self) -> float:
        return _GUARD16 if self.dtype.name == "float16" else _GUARD

    def limits(self, sizes: Values) -> Values:
        limits: Values = sizes + self._guard
        limits.clip(1, np.inf, out=limits)  # faster than maximum() with a scalar
        limits *= self.p
        return limits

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
        needed = self.p * worst_share if self.p else survey.largest_share(pair, EitherBound(1, dtypes.INT64, ""))
        return {self.keyword: round_up(needed)}


@dataclass(frozen=True)
class SumBound(_TunedBound):
    """Within atol + rtol times the larger magnitude; both sides may be rounded to `dtype` first."""

    rtol: float
    atol: float
    dtype: DType | None
    keyword: str

    def limits(self, sizes: Values) -> Values:
        return self.atol + self.rtol * sizes

    def met_narrowly(self, first: Values, second: Values) -> Values:
        if self.dtype is None:
            return np.zeros(first.shape, bool)
        errors = np.abs(round_to(round_to(first, self.dtype) - round_to(second, self.dtype), self.dtype))
        met: Values = errors <= _rounded_up(self.atol, self.dtype)
        return met

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        return {self.keyword: round_up(largest_error)}
