"""What every accuracy rule has in common."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from npu_testkit._compare import arrays, elements
from npu_testkit._compare.arrays import Array
from npu_testkit._compare.dtypes import Values
from npu_testkit._compare.message import differ
from npu_testkit._compare.pairs import Pair
from npu_testkit._compare.result import Weakness
from npu_testkit._compare.standards.fast_path import SmallPair

_TRIAL_SIZE = 256  # a sample that only saves time: if zeros pass on it, the whole array is tried

CLEARLY = 0.98
"""A share of a limit that fp32 arithmetic is trusted up to. Its error is at most 0.008, with a rounded reference."""


class Bound(ABC):
    """A limit on the error of each element of one pair."""

    extras: tuple[Array, ...] = ()
    """Arrays of the pair's shape that the limit depends on. The methods take their matching elements."""

    @abstractmethod
    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        """Return each element's error as a share of its limit: it is off above 1."""

    def rough_limits(self, actual: Values, sizes: Values, *extras: Values) -> Values | None:
        """Return the limits for finite floats, in the precision of `sizes`, which is |expected|; None if unable."""
        return None

    def reach(self, limits: Values, sizes: Values) -> Values:
        """Return the errors above which elements with those rough limits are certainly off."""
        return limits / CLEARLY

    def passing_tolerance(self, pair: Pair, worst_share: float, largest_error: float) -> dict[str, float] | None:
        """Return keyword arguments that would have passed every element."""
        return None


@dataclass(slots=True)
class Verdict:
    """What a standard makes of one pair.

    Attributes:
        limit_used: The share of the limit used; None if judging did not measure it.
        bound: The limit on single elements; None for a rule that has none.
        problem: What is wrong, if there is more to it than elements over the bound.
    """

    passed: bool
    rule: str
    limit_used: float | None = None
    bound: Bound | None = None
    problem: str = ""
    notes: tuple[str, ...] = ()
    weaknesses: tuple[Weakness, ...] = ()


class Standard(ABC):
    """An accuracy rule, made by a function of `npu_testkit.standards`. It is not meant to be subclassed."""

    __module__ = "npu_testkit.standards"
    _states_identity = False  # tests say with it that an operator has returned its very input, or its `out`
    _needs_baseline = False
    _same_dtype = False  # whether a parity check takes the CPU's run at the device's dtype as the truth

    @abstractmethod
    def _judge(self, pair: Pair) -> Verdict:
        """Judge floats of one shape."""

    def _at(self, path: str) -> Standard:
        """Return the standard for the value at a path, such as `[0]`, `output['logits']` or `gradient of x`."""
        return self

    def _check_paths(self, paths: Collection[str]) -> None:  # noqa: B027
        """Raise ValueError if this standard has an entry that matches none of the values that were compared."""

    def _with_default(self, default: Standard) -> Standard:
        """Return this standard, with the project's default for the values that it leaves to the default."""
        return self

    def _plainly_passes(self, small: SmallPair) -> bool:
        """Tell, at the least fixed cost, whether a pair passes and the check is not weak. False proves nothing."""
        return False

    def _judge_integers(self, pair: Pair) -> Verdict:
        return judge_integers(pair, 0)

    def _adapt(self, pair: Pair) -> str:
        """Return what keeps two arrays from being compared at all, or nothing."""
        first, second = pair.actual, pair.expected
        if first.shape != second.shape:
            return shape_problem(pair)
        if first.literal or second.literal or first.label == second.label or second.dtype.holds(first.dtype):
            return ""
        reason = f" (only {pair.names[1]} may be the wider float)" if first.dtype.holds(second.dtype) else ""
        return dtype_problem(pair) + reason

    def _zeros_would_pass(self, pair: Pair) -> bool:
        """Tell whether zeros would have passed for a non-zero reference. A sample nearly always says no."""
        judge = self._judge if pair.dtype.inexact else self._judge_integers
        positions = arrays.spread(pair.size, _TRIAL_SIZE)
        wanted, baseline = (
            side and Array(side.take(positions), side.dtype, decoded=True) for side in (pair.expected, pair.baseline)
        )
        assert wanted
        if not judge(Pair(_zeros(pair, wanted), wanted, baseline)).passed or is_all_zero(pair.expected):
            return False
        return judge(Pair(_zeros(pair, pair.expected), pair.expected, pair.baseline)).passed


Standards = Standard | Sequence[Any] | Mapping[Any, Any]
"""What `standard=` takes: one standard, or one for each output."""


def _zeros(pair: Pair, like: Array) -> Array:
    zero = np.float32(0) if pair.dtype.inexact else np.int8(0)
    return Array(np.broadcast_to(zero, like.shape), pair.dtype, decoded=True)


def is_all_zero(array: Array) -> bool:
    return not any(values.any() for (values,) in arrays.chunks(array, any_order=True))


def shape_problem(pair: Pair) -> str:
    first, second = pair.actual.shape, pair.expected.shape
    hint = " (transposed?)" if first == second[::-1] or first == (*second[:-2], *second[:-3:-1]) else ""
    return differ("shapes differ", pair.names, first, second) + hint


def dtype_problem(pair: Pair) -> str:
    return differ("dtypes differ", pair.names, pair.actual.label, pair.expected.label)


@dataclass(frozen=True)
class IntegerBound(Bound):
    off_by: int

    def shares(self, actual: Values, expected: Values, *extras: Values) -> Values:
        return elements.share(elements.distance(actual, expected), self.off_by)


def allowed_count(size: int, share: float) -> int:
    """Return how many elements a share of them is, rounded down. 0.29 of 100 is 29, though 0.29 * 100 < 29."""
    return math.floor(size * share * (1 + 1e-12))


def judge_integers(pair: Pair, off_by: int) -> Verdict:
    bound = IntegerBound(off_by)
    rule = f"integers may differ by {off_by}" if off_by else "integers and bools must be equal"
    used = 0.0
    for actual, expected in arrays.chunks(pair.actual, pair.expected, any_order=True):
        if actual.dtype != expected.dtype or not np.array_equal(actual, expected):
            used = max(used, float(bound.shares(actual, expected).max()))
            if used > 1:
                break
    return Verdict(used <= 1, rule, used, bound)


def tolerances(rtol: float | None, atol: float | None) -> tuple[float, float]:
    if rtol is None or atol is None:
        given, missing = ("atol", "rtol") if rtol is None else ("rtol", "atol")
        raise ValueError(f"{given} was given without {missing}; give both (either may be 0) or neither")
    return tolerance(rtol, "rtol"), tolerance(atol, "atol")


def tolerance(value: object, name: str, *, below: float = math.inf) -> float:
    """Return a user's tolerance as a float, or say what is wrong with it."""
    if type(value) is float and 0 <= value < below:
        return value
    if isinstance(value, (torch.Tensor, np.ndarray)) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {type(value).__name__} ({value!r})")
    if not 0 <= float(value) < below:
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be at least 0 and {upper}, not {value!r}")
    return float(value)
