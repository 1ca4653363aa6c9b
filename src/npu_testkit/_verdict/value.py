"""One result under judgement: the first look at it, and what the allowances have found once it missed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property

import torch

from npu_testkit._compare.engine import Engine
from npu_testkit._compare.pairs import Pairing
from npu_testkit._compare.result import LeafComparison
from npu_testkit._compare.standard import Standard
from npu_testkit._compare.standards.linear import RMS_LIMIT, Default
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import measures
from npu_testkit._verdict.measures import finite, real, rms
from npu_testkit._verdict.systematic import common_error, common_error_of_change
from npu_testkit._verdict.thresholds import CHANGE, FEWEST, LIGHTEST_ROW, NOISE_PEAK, NOISE_RMS, ROUNDING, rounding

_GLANCE = 1024
_SIDES = Pairing(("device", "reference"))


@dataclass(frozen=True, eq=False)
class Value:
    """One result of the device, with what it is held against. All are CPU tensors of one shape.

    Attributes:
        label: What messages call it.
        truth: The reference's result in higher precision. None lets the judge compute it, if it needs it.
        cpu: The reference's result at the device's dtype, if that is at hand.
        before: For a tensor that was changed in place, its values before the call.
        is_gradient: A backward pass computed it.
        group: The same for the gradients of one call, among which tied inputs share theirs.
        undefined: Tells, from the reference's values and the device's, which have no single right answer.
        mask: Further elements that have none.
    """

    label: str
    actual: torch.Tensor
    truth: torch.Tensor | None
    cpu: torch.Tensor | None = None
    before: torch.Tensor | None = None
    is_gradient: bool = False
    group: Hashable = None
    undefined: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    mask: torch.Tensor | None = None

    def against(self, expected: torch.Tensor | None) -> torch.Tensor:
        """Return a reference's result in a dtype that holds the device's, with what is undefined filled in."""
        assert expected is not None
        actual = self.actual
        if actual.dtype != expected.dtype and measures.is_inexact(actual) == measures.is_inexact(expected):
            widest = torch.complex128 if expected.is_complex() else torch.float64
            if expected.itemsize <= actual.itemsize or not measures.is_inexact(actual):
                expected = expected.to(widest if measures.is_inexact(actual) else actual.dtype)
        if self.undefined and actual.shape == expected.shape and expected.is_floating_point():
            expected = torch.where(self.undefined(expected, actual), actual.to(expected.dtype), expected)
        if self.mask is not None and actual.shape == expected.shape:
            expected = torch.where(self.mask, actual.to(expected.dtype), expected)
        return expected


def _is_rounded_truth(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    """No result can be better. A sample nearly always says no, and one of zeros may hide an underflow."""
    if actual.shape != expected.shape or actual.dtype not in ROUNDING or not expected.is_floating_point():
        return False
    got, wanted = sample(actual, _GLANCE), sample(expected, _GLANCE)
    return bool(got.any()) and same_bits(got, wanted.to(got.dtype)) and same_bits(actual, expected.to(got.dtype))


def first_look(
    value: Value, expected: torch.Tensor | None, standard: Standard, *, explain: bool = False
) -> LeafComparison:
    """Hold a value to its standard, with no allowance. Without `explain`, the leaf holds only the verdict."""
    actual, expected = value.actual, value.against(expected)
    if not explain and isinstance(standard, Default) and _is_rounded_truth(actual, expected):
        return LeafComparison(value.label, passed=True)
    engine = Engine(standard, _SIDES, measure=explain, explain=explain)
    (leaf,) = engine.run(actual, expected, value.cpu if standard._needs_baseline else None, value.label)
    if not (leaf.passed and isinstance(standard, Default) and rounding(actual.dtype) and actual.numel()):
        return leaf
    # For wider dtypes the standard itself is far below any common error.
    excess, problem = common_error(actual, expected) if actual.itemsize == 2 else (0.0, "")
    if excess <= 1 and value.before is not None and not same_bits(actual, expected.to(actual.dtype)):
        miss = Miss(dataclasses.replace(value, truth=expected), standard)
        problem = f"the change made in place is off by {(excess := miss.excess()):.3g} times what rounding explains"
        excess, problem = max((excess, problem), miss.common_error())
    return leaf if excess <= 1 else dataclasses.replace(leaf, passed=False, problem=problem, limit_used=excess)


class Miss:
    """A value that missed its standard. Allowances add what they find, and the judge then asks `fits`.

    Attributes:
        errors: The device's values less the truth, as `measures.real` gives them.
        subgradient: What to add to the truth to get another gradient that is as true.
        flips: The least and the most that flipped steps add to each element.
        noise: The standard deviation that rounding gives each element, and `perturbed` the runs that show it.
        cancels: The truth is zero within that noise, so no error is gross beside it.
        matches_cpu: The device agrees with the CPU at its dtype, however wrong that is.
        within_noise: Noise explains the error, however large that is.
    """

    def __init__(self, value: Value, standard: Standard) -> None:
        self.value, self.standard = value, standard
        self.truth = value.against(value.truth)
        self.errors = measures.errors_of(value.actual, self.truth)
        zero = torch.zeros((), dtype=torch.float64, device="cpu")
        self.subgradient, self.flips, self.noise = zero, (zero, zero), zero
        self.perturbed: list[torch.Tensor] = []
        self.cancels = self.matches_cpu = self.within_noise = False

    @cached_property
    def signal(self) -> torch.Tensor:
        """What the call computed: for a tensor that it changed in place, the change."""
        before, truth = self.value.before, real(self.truth)
        if before is None or before.shape != self.truth.shape:
            return truth
        return truth - finite(real(before.to(self.truth.dtype)))

    @cached_property
    def limit(self) -> torch.Tensor:
        """The default standard's limit on each element, and on its change."""
        limit = measures.limits(self.truth, self.value.actual.dtype)
        if self.value.before is None:
            return limit
        return limit.minimum(measures.limits(self.signal, self.value.actual.dtype.to_real()) + self._storing_error)

    @cached_property
    def _storing_error(self) -> torch.Tensor | float:
        dtype = self.value.actual.dtype
        if not measures.is_inexact(self.truth):
            return 0.0
        form, stored = torch.finfo(dtype), finite(real(self.truth))
        size = stored.abs().maximum(finite(stored - self.signal).abs())
        return (CHANGE * rounding(dtype) or form.eps) * (size + form.tiny)

    def moved_by(self, run: torch.Tensor) -> torch.Tensor:
        return finite(measures.errors_of(run, self.truth))

    def unproved(self) -> torch.Tensor:
        """Return the errors that are left once subgradients and flipped steps have explained theirs."""
        errors = self.errors - self.subgradient
        return errors - errors.clamp(*self.flips)

    def distance(self, errors: torch.Tensor) -> tuple[float, float]:
        """Return the relative error of the whole and of the worst row, beyond that of storing the result."""
        beyond = (errors.abs() - self._storing_error).clamp(min=0)
        if self.value.is_gradient:
            return measures.relative_errors(beyond, self.signal)
        shape = (-1, 1) if beyond.dim() == 1 else beyond.shape  # one value for each row of the input
        return measures.relative_errors(beyond.view(shape), self.signal.reshape(shape), LIGHTEST_ROW)

    def is_gross(self, errors: torch.Tensor) -> bool:
        return not self.cancels and measures.is_gross(*self.distance(errors))

    def excess(self, errors: torch.Tensor | None = None, *, overall: bool = False) -> float:
        """Return the error as a multiple of what the limit and the noise allow. `overall` ignores single elements."""
        sizes = (self.unproved() if errors is None else errors).abs()
        shares = sizes / (RMS_LIMIT * self.limit + NOISE_RMS * self.noise)
        if overall:  # a quarter of the elements must be far out
            return rms(shares.clamp(max=4))
        peak = float((sizes / (self.limit + NOISE_PEAK * self.noise)).max())
        return max(peak, rms(shares) if rounding(self.value.actual.dtype) else 0.0)

    def common_error(self) -> tuple[float, str]:
        if not isinstance(self.standard, Default) or self.cancels or not self.truth.is_floating_point():
            return 0.0, ""
        found = common_error(self.value.actual, real(self.truth) + self.subgradient, self.perturbed)
        if self.value.before is None:
            return found
        return max(found, common_error_of_change(self.unproved(), self.signal, self.truth, self.value.actual.dtype))

    def fits(self, errors: torch.Tensor | None = None, common_limit: float = 1.0) -> bool:
        """Tell whether what was found explains the errors. Noise never explains a gross one, or a common one."""
        unproved, actual = self.unproved(), self.value.actual
        errors = unproved if errors is None else errors
        if isinstance(self.standard, Default) and measures.is_inexact(actual):
            explained = self.excess(errors) <= 1
        else:
            explained = first_look(self.value, self._nearest_truth(errors), self.standard).passed
        if not explained or self.common_error()[0] > common_limit:
            return False
        self.within_noise = bool(self.noise.any())
        return not (measures.is_inexact(actual) and self.is_gross(unproved))

    def _nearest_truth(self, errors: torch.Tensor) -> torch.Tensor:
        actual = self.value.actual
        if not measures.is_inexact(actual):
            return torch.where(errors == 0, actual, self.truth)
        slack = NOISE_PEAK * self.noise
        moved = real(self.truth) + finite(self.errors - errors + errors.clamp(-slack, slack))
        return torch.view_as_complex(moved.contiguous()) if actual.is_complex() else moved

    @property
    def is_small(self) -> bool:
        return self.errors.numel() < FEWEST
