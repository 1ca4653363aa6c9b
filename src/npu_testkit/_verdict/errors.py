"""The errors of one result, beside the noise of each element. All here is derived from the evidence alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import torch

from npu_testkit._base.operands import HALVES
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict import measures, objections, thresholds
from npu_testkit._verdict.evidence import Evidence, Noise
from npu_testkit._verdict.measures import errors_of, finite, real, rms
from npu_testkit._verdict.objections import Objection
from npu_testkit._verdict.thresholds import DEVIATION, LASTING, MEASURED, Limits, rounding

_SAMPLE = 2**13
_RMS_OF_NORMAL = 1.48  # times the square of the mean root of the magnitudes


class Errors:
    """Tensors are float64, as `measures.real` gives them.

    Attributes:
        expected: The truth in its own dtype, and `truth` the same as such a tensor, without infinities.
        unproved: The errors that are left once subgradients and flipped steps have explained theirs.
    """

    def __init__(self, evidence: Evidence) -> None:
        value = evidence.value
        self._evidence, self._value = evidence, value
        self._runs = evidence.noise or Noise(value.actual.dtype)
        self._dtype = value.actual.dtype.to_real() if value.actual.is_complex() else value.actual.dtype
        self._is_narrow = min(self._runs.dtype.itemsize, self._dtype.itemsize) == 2
        self._noises: dict[bool, torch.Tensor] = {}
        self.expected = value.against(value.truth)
        self.truth, self.all = finite(real(self.expected)), errors_of(value.actual, self.expected)
        self.unproved = self.all if evidence.subgradient is None else self.all - evidence.subgradient
        if evidence.flips is not None:
            self.unproved = self.unproved - self.unproved.clamp(*evidence.flips)

    def nearest_truth(self) -> torch.Tensor:
        """Return the truth, moved towards the device's result by what is proved."""
        if not rounding(self._dtype):
            return torch.where(self.unproved == 0, self._value.actual.to(self.expected.dtype), self.expected)
        moved = real(self.expected) + finite(self.all - self.unproved)
        return torch.view_as_complex(moved.contiguous()) if self.expected.is_complex() else moved

    def objection(self, *, operators: bool = True) -> Objection:
        """Return the strongest reason why rounding did not cause the errors, with or without that of operators."""
        found = [*(lasting := [Objection(), *self._in_fp32()]), *self._flipped()]
        if self._dtype in HALVES:
            found.insert(0, objections.directed_rounding(self.all, self.truth, self._dtype))
        if rounding(self._dtype):
            found += self._beyond(self.noise(operators=operators))
        else:
            found.append(Objection(math.inf if self.unproved.any() else 0.0))
        worst = max(found)
        text = next((each.text for each in found if each.excess > 1 and each.text), "")
        if text and max(lasting).excess <= 1 and rounding(self._dtype) and self._vanishes_in_fp32.all():
            text += "; the kernel is right when it is given fp32, so it loses precision in 16 bits"
        return worst._replace(text=text)

    def noise(self, *, operators: bool = True) -> torch.Tensor:
        """Return the standard deviation that rounding gives each element."""
        if operators not in self._noises:
            self._noises[operators] = self._noise(operators)
        return self._noises[operators]

    def _noise(self, operators: bool) -> torch.Tensor:
        if not self._runs.inputs:
            noise = measures.limits(self.expected, self._value.actual.dtype) / 2 / MEASURED.whole
        else:
            noise = self._from_inputs.hypot(self._stored)
            noise = noise.maximum(self._from_operators) if operators else noise
        if self._change is not None:
            # Adding a small change is exact but for the stores, whatever an operator of that dtype may lose.
            stores = math.sqrt(thresholds.STORES / 12) * measures.steps(self._sizes, self._dtype)
            stores = stores.maximum(DEVIATION * rounding(self._dtype) * self._sizes)  # a norm may look like an update
            share = thresholds.CHANGE * self._around(self._change.abs()) / self._sizes
            noise = noise.minimum(stores.hypot(noise * share.nan_to_num(1)))
        return noise

    def pooled(self, noise: torch.Tensor) -> torch.Tensor:
        """Return the noise for judging single elements: a few runs may miss much of one element's own."""
        return self._around(noise).maximum(noise)

    def distance(self, errors: torch.Tensor) -> tuple[float, float]:
        """Return the relative error of the whole and of the worst row, beyond that of storing the result."""
        stores = thresholds.STORES * measures.steps(self._sizes, self._dtype)
        beyond = errors.abs().sub_(stores).clamp_(min=0)
        signal = self.truth if self._change is None else self._change.abs().minimum(self.truth.abs())
        signal = signal.abs().clamp(min=self._value.usual)
        if self._value.is_gradient:  # rows that hold only noise must not set the scale
            return measures.relative_errors(beyond, signal.masked_fill(self._is_zero & (signal > 0), rms(signal)))
        shape = (-1, 1) if beyond.dim() == 1 else beyond.shape  # one value for each row of the input
        return measures.relative_errors(beyond.view(shape), signal.reshape(shape), thresholds.LIGHTEST_ROW)

    def is_gross(self, errors: torch.Tensor) -> bool:
        is_open = measures.is_inexact(self.expected) and not (self._cancels and errors.isfinite().all())
        whole, worst_row = self.distance(errors) if is_open else (0, 0)
        return whole > thresholds.GROSS or worst_row > thresholds.GROSS_IN_A_ROW

    @property
    def is_as_if_narrow(self) -> bool:
        """The result errs as if it were stored in the inputs' dtype, and fp32 inputs do not cure that."""
        is_coarse = rms(self.unproved / self.pooled(self._stored_narrow)) > thresholds.AS_IF_NARROW
        return is_coarse and not self._vanishes_in_fp32.all()

    @cached_property
    def _change(self) -> torch.Tensor | None:
        before = self._value.before
        if before is None or before.shape != self.expected.shape:
            return None
        return finite(real(self.expected) - finite(real(before.to(self.expected.dtype))))

    @cached_property
    def _sizes(self) -> torch.Tensor:
        before = self.truth if self._change is None else self.truth - self._change
        sizes = self.truth.abs().maximum(before.abs())
        return sizes.norm(dim=-1, keepdim=True).expand(sizes.shape) if self.expected.is_complex() else sizes

    @cached_property
    def _typical(self) -> torch.Tensor:
        return measures.typical(self.expected)

    @cached_property
    def _is_no_mask(self) -> torch.Tensor:
        return self._sizes <= thresholds.MASK * self._typical

    def _around(self, sizes: torch.Tensor) -> torch.Tensor:
        return measures.pooled(sizes, self._is_no_mask)

    def _limits(self, limits: Limits) -> Limits:
        return limits._replace(line=math.inf, element=math.inf) if self._evidence.is_sample else limits

    def _usual(self, noise: torch.Tensor) -> float:
        return rms(noise * self._is_no_mask)

    @cached_property
    def _cancelling(self) -> torch.Tensor:
        """What arithmetic in fp32, or wider, loses of terms that cancel."""
        around = self._around(self._sizes) * thresholds.UNITS_APART
        scale = torch.where(around > 0, around.minimum(self._typical), self._typical)
        if self._value.is_gradient:  # whole rows of it cancel
            columns = measures.as_rows(self._sizes).square().mean(0).sqrt().view(self._sizes.shape[-1:])
            scale = scale.maximum(thresholds.TERMS * columns)
        terms = thresholds.WIDE_TERMS if self._value.is_gradient or self.truth.any() else 1
        return scale.clamp(min=terms * self._value.usual) * min(thresholds.CANCELLING, rounding(self._dtype) or 1)

    @cached_property
    def _stored(self) -> torch.Tensor:
        """The rounding of the result itself."""
        form = torch.finfo(self._dtype)
        least = max(form.tiny * form.eps / 2, 1e-150)
        sizes = self._sizes.clamp(min=thresholds.TERMS * self._value.usual)
        return (DEVIATION * rounding(self._dtype) * sizes).hypot(self._cancelling) + least

    @property
    def _stored_narrow(self) -> torch.Tensor:
        return self._stored.maximum(DEVIATION * rounding(self._runs.dtype) * self._sizes)

    @cached_property
    def _from_inputs(self) -> torch.Tensor:
        return measures.deviation(self._runs.inputs).hypot(measures.deviation(self._runs.tables))

    @cached_property
    def _as_written(self) -> torch.Tensor:
        """The noise of the reference's operators. Rounding at random has twice the variance of rounding to nearest."""
        return (measures.deviation(self._runs.operators) / math.sqrt(2)).expand(self.truth.shape)

    @cached_property
    def _cancels(self) -> bool:
        """The result is zero whatever the inputs, to within the truth's own precision."""
        if not (self._runs.inputs or self._runs.tables or self._runs.operators):
            return False
        size, noise = self._runs.dtype.itemsize, self._as_written
        has_wider = size < self._value.truth.dtype.to_real().itemsize  # type: ignore[union-attr]
        if self._value.is_gradient:  # behind a norm it nearly cancels, and fp32 may keep no digit of what is left
            share = thresholds.CANCELLED[size] if has_wider and size == 2 else MEASURED.whole
            of_sums = min(rms(noise), thresholds.OPERATOR_NOISE["wide"] * rms(self._from_inputs))
            allowed = 0 if self._is_narrow else MEASURED.whole * thresholds.WIDE_SLACK * of_sums
            return rms(self.truth) < max(share * rms(noise.maximum(self._from_inputs)), allowed / thresholds.GROSS)
        share = thresholds.CANCELLED[size] if has_wider else MEASURED.whole
        return max(rms(self.truth), rms(self._from_inputs.expand(noise.shape))) < share * rms(noise)

    @cached_property
    def _is_zero(self) -> torch.Tensor:
        """In a row that cancels, the truth holds only its own errors, and any move of the inputs draws them anew."""
        if not (self._runs.inputs or self._runs.tables):
            return self.truth == 0
        moves = self._around(self._from_inputs.expand(self.truth.shape))
        return (self.truth == 0) | (moves > thresholds.GROSS * self._around(self._sizes))

    @cached_property
    def _from_operators(self) -> torch.Tensor:
        """As much of the operators' noise as does not depend on how the reference is written."""
        if self._cancels or self._evidence.same_code:  # the device rounds at those very places
            return self._as_written
        noise, is_gradient = self.pooled(self._from_inputs.hypot(self._stored)), self._value.is_gradient
        if is_gradient:  # whole rows of a gradient cancel
            noise = noise.clamp(min=rms(noise))
        most = thresholds.OPERATOR_NOISE["narrow" if self._is_narrow and not is_gradient else "wide"]
        return self._as_written.maximum(self._inside_operators).minimum(noise * most)

    @property
    def _inside_operators(self) -> torch.Tensor:
        """No run can move the fp32 inside an operator, such as a resize's coordinates. The CPU's result shows it."""
        cpu = None if self._is_narrow else self._evidence.cpu_runs.get("same_as_cpu")
        if cpu is None:
            return torch.zeros_like(self.truth)
        return finite(errors_of(self._value.against(cpu), self.expected)).abs() / thresholds.WIDE_SLACK

    def _beyond(self, noise: torch.Tensor) -> Iterator[Objection]:
        errors, pooled, runs = self.unproved, self.pooled(noise), self._runs
        slack = 1 if self._is_narrow else thresholds.WIDE_SLACK
        allowed = thresholds.COMMON_FACTOR * slack * max(rounding(self._dtype), rounding(runs.dtype))
        if self._change is not None:
            yield from self._of_the_change(self._change)
            stores = max(thresholds.STORES * torch.finfo(self._dtype).eps / 2, rounding(self._dtype))
            allowed = max(stores, allowed * float(finite(self._change.abs() / self._sizes).median()))
        if not self._cancels:
            usable = self.truth * (self._sizes <= thresholds.MASK * self._typical)
            moves = runs.inputs + runs.tables + runs.operators * (self._evidence.same_code or not self._is_narrow)
            if (shortened := self._evidence.cpu_runs.get("hf32")) is not None:  # a few weights may decide the factor
                moves += (errors_of(self._value.against(shortened), self.expected),)
            factor, objection = objections.common_factor(errors, usable, moves, pooled, allowed)
            yield objection
            errors = errors - usable * min(max(factor, -allowed), allowed) if abs(factor) > allowed / 4 else errors
        sizes, vanishes = errors.abs() / slack, self._vanishes_in_fp32
        # A kernel may reach by cancelling what is exactly zero in the reference, as in a row of a gradient.
        may_cancel = self._is_zero & (vanishes | self._value.is_gradient | (not self._is_narrow))
        noise, pooled = (torch.where(may_cancel, each.clamp(min=self._usual(pooled)), each) for each in (noise, pooled))
        shares = sizes / pooled
        softened = (shares / thresholds.UNFUSED).maximum(shares.clamp(max=thresholds.FAR))
        kinds = [[move / pooled for move in moves] for moves in (runs.inputs, runs.operators)]
        yield objections.too_large(
            torch.where(vanishes, softened, shares).square(), self._limits(MEASURED), kinds=kinds
        )
        yield objections.too_many((sizes > thresholds.FAR * noise) & ~vanishes, thresholds.FAR_SHARE)
        if self._is_narrow and not (self._value.is_gradient or self._evidence.same_code or self._cancels):
            yield from self._less_exact(errors.masked_fill(may_cancel, 0))

    def _less_exact(self, errors: torch.Tensor) -> Iterator[Objection]:
        """The inputs are exact. A kernel that rounds where the result is sensitive loses what the reference keeps."""
        runs = self._evidence.cpu_runs.values()
        if runs and self._runs.inputs and errors.numel() >= thresholds.FEWEST and not self._value.usual:
            own = measures.deviation([errors_of(self._value.against(run), self.expected) for run in runs])
            unit = self.pooled(self._stored_narrow.hypot(measures.deviation(self._runs.tables)))
            shares = errors.abs() / unit.maximum(self._around(own) * _RMS_OF_NORMAL)
            times = rms(shares.clamp(max=thresholds.MASK))
            text = f"the error is {times:.3g} times that of the reference in the same dtype"
            yield Objection(times / thresholds.LESS_EXACT, text)

    def _of_the_change(self, change: torch.Tensor) -> Iterator[Objection]:
        """A change of about a step is rounded away, or doubled, by its size: so the truth is rounded too."""
        truth, change = sample(self.truth, _SAMPLE), sample(change, _SAMPLE)
        errors = sample(self.unproved, _SAMPLE) + finite(truth - truth.to(self._dtype))
        large = change.abs() > thresholds.CHANGE / 2 * measures.steps(truth, self._dtype)
        coarsest = max(rounding(self._dtype), rounding(self._runs.dtype), rounding(torch.float16))  # as HF32 is
        yield objections.scaled_change(errors[large], change[large], truth[large], thresholds.CHANGE * coarsest)
        yield objections.scaled_change(errors, change, truth, thresholds.LOST_CHANGE)

    @cached_property
    def _unflipped(self) -> torch.Tensor:
        unflipped = self._evidence.unflipped
        return self.expected if unflipped is None else self._value.against(unflipped)

    @cached_property
    def _errors_in_fp32(self) -> torch.Tensor | None:
        """None if the kernel takes no fp32, or computes something else then."""
        if (in_fp32 := self._evidence.in_fp32) is None:
            return None
        errors, own = (errors_of(each, self._unflipped) for each in (in_fp32.result, self._value.actual))
        errors = errors.masked_fill(own == 0, 0) if self._value.mask is not None or self._value.undefined else errors
        unit = self.pooled(self.noise()) if rounding(self._dtype) else 1
        apart, off = (rms((each / unit).nan_to_num(0).clamp(-1e6, 1e6)) for each in (errors - own, own))
        if apart > math.sqrt(2) * off + (1 if rounding(self._dtype) else 0):
            return None
        subgradient = self._evidence.subgradient
        return errors if subgradient is None else errors - subgradient

    @cached_property
    def _units_in_fp32(self) -> tuple[torch.Tensor, torch.Tensor]:
        """One rounding of the result, or of its change: among its neighbours, and by itself."""
        if not rounding(self._dtype):
            step = measures.steps(self._sizes, self._dtype) if self._dtype.is_floating_point else 1 + 0 * self._sizes
            return step / 2 / LASTING.element, step / 2 / LASTING.element
        signal, noise = self._sizes if self._change is None else self._change.abs(), self.noise()
        rounded = DEVIATION * rounding(self._dtype) * signal.hypot(self._around(signal) * _RMS_OF_NORMAL)
        rounded = rounded * torch.where(measures.deviation(self._runs.tables) > 0, thresholds.TABLE, 1)
        # The truth, and the kernel in fp32, have this noise of their own.
        finer = thresholds.CHANGE * rounding(torch.float32) / rounding(self._runs.dtype)
        own = self.pooled(finer * self._from_inputs.hypot(self._as_written) + measures.deviation(self._runs.tables))
        own = own + thresholds.FAR * self._cancelling + rounding(torch.float32) * self._sizes + 1e-150
        # Parts of a gradient cancel, as behind a saturated softmax. The truth's error there moves with the inputs.
        most = thresholds.TERMS * thresholds.VANISHED * self._typical * self._value.is_gradient
        moves = (2 * self._from_inputs).where(~self._is_zero, math.inf)
        alone = rounded.minimum(noise) + own + moves.minimum(most)
        return rounded.minimum(self.pooled(noise)) + own + self.pooled(moves.minimum(most)), alone

    @cached_property
    def _vanishes_in_fp32(self) -> torch.Tensor:
        errors = self._errors_in_fp32
        return self.truth.isnan() if errors is None else errors.abs() <= LASTING.element * self._units_in_fp32[0]

    @property
    def needs_nearby_run(self) -> bool:
        """The errors in fp32 are a fault, unless a run from other inputs shows that they do not come back."""
        return max(self._in_fp32(), default=Objection()).excess > 1

    def _in_fp32(self) -> Iterator[Objection]:
        errors, in_fp32 = self._errors_in_fp32, self._evidence.in_fp32
        if errors is not None and in_fp32:
            again = errors if in_fp32.nearby_errors is None else in_fp32.nearby_errors
            for excess, text in self._lasting(errors, again):
                yield Objection(excess, f"{text}, also when the kernel is given fp32")

    def _lasting(self, first: torch.Tensor, second: torch.Tensor) -> Iterator[Objection]:
        """A kernel may round to 16 bits whatever it is given. Only the errors that two runs share are its formula's."""
        unit, own_unit = self._units_in_fp32
        one, other = ((each / unit).nan_to_num(0).clamp(-1e9, 1e9) for each in (first, second))
        # Errors that differ by less than half are the same one, a little further along.
        apart = ((one - other).abs() - one.abs().minimum(other.abs()) / 2).clamp(min=0)
        chance = thresholds.STANDARD_ERRORS * float(apart.square().norm()) / 2
        yield objections.too_large(one * other, self._limits(LASTING), chance=chance)
        is_far, is_same = first.abs() > LASTING.element * own_unit, apart == 0
        if 2 * (is_far & is_same).sum() > is_far.sum():
            yield objections.too_many(is_far & is_same, thresholds.LASTING_SHARE)
        yield objections.one_sided([each * (each.abs() > LASTING.element) for each in (one, other)], self.truth)

    def _flipped(self) -> Iterator[Objection]:
        """Without a run in fp32, the flips themselves must tell. In fp32 only values right on an edge flip."""
        evidence = self._evidence
        has_flips = evidence.flips is not None or evidence.unflipped is not None
        if has_flips and self._runs.dtype.itemsize == 2 and self._errors_in_fp32 is None:
            errors = errors_of(self._value.actual, self._unflipped)
            noise = self.pooled(self.noise()) if rounding(self._dtype) else 0
            is_flip = errors.abs() > thresholds.FAR * noise
            # Equal values flip alike, as those do that lie exactly halfway, so each counts once.
            flips = torch.stack([errors[is_flip].sign(), finite(real(self._unflipped))[is_flip]]).unique(dim=1)
            yield objections.one_sided([flips[0]], flips[1])
