"""Trying one variant, and telling a fault of the kernel from an input that proves nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from npu_testkit._base.current_run import Finding
from npu_testkit._base.errors import RaceError
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.scale import lower_quantile
from npu_testkit._compare.standards.linear import Exact
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Rule
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import Run, let_through, optional_run
from npu_testkit._execution.sampling import sample, typical_size
from npu_testkit._execution.setting import NotApplicableError, Placed, Setting
from npu_testkit._probes.allocations import Allocations, OutOfBoundsError
from npu_testkit._probes.embedding import guarded
from npu_testkit._probes.excuses import agree, excuse
from npu_testkit._probes.safety import refuse_overruns
from npu_testkit._probes.variant import Subject, Variant
from npu_testkit._sim.triton.switches import KernelFaultError
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.evidence import CPU_IS_WRONG
from npu_testkit._verdict.measures import finite, is_inexact, real, rms
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.thresholds import VANISHED
from npu_testkit._verdict.trial import Outcome, try_on_device


def is_refusal(outcome: Outcome) -> bool:
    """Tell whether the kernel raised of its own accord."""
    return outcome.error is not None and not is_memory_fault(outcome)


def is_memory_fault(outcome: Outcome) -> bool:
    return isinstance(outcome.error, (KernelFaultError, OutOfBoundsError, RaceError))


def reference_of(case: Case, setting: Setting | None = None, rules: Sequence[Rule] = ()) -> Reference:
    """Raises NotApplicableError if the reference, or a rule, refuses the input."""
    setting = setting or Setting()
    try:
        ruled = dataclasses.replace(setting, context=lambda: Interceptor(*rules)) if rules else setting
        reference = Reference(case, ruled)
    except NotApplicableError:
        raise
    except Exception as error:
        let_through(error)
        raise NotApplicableError(f"the reference refuses it with {type(error).__name__}") from error
    reference.setting = setting  # the rules are for the input, not for the judge's perturbed runs
    return reference


def reference_in_layout(variant: Variant) -> Reference:
    """Run the reference with the variant's layouts. The CPU has no formats, so those give contiguous tensors."""

    def contiguous(values: torch.Tensor, _device: torch.device) -> Placed:
        return Placed(values.clone(memory_format=torch.contiguous_format))

    own = variant.setting.placements
    return reference_of(variant.case, Setting(placements=dict.fromkeys(own, contiguous) if variant.in_format else own))


class Attempts:
    """Runs the variants of one check.

    Attributes:
        plain: The outcome for the plain input, once it is known.
        defects: The known defects of Huawei's Triton that variants have met, each with the first of them.
    """

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.plain = Outcome(())
        self.defects: dict[Finding, str] = {}
        self._latest: tuple[Case, Reference | NotApplicableError] | None = None

    def run(self, variant: Variant) -> Outcome:
        """Raises NotApplicableError if the variant is to be skipped."""
        if variant.skipped:
            raise NotApplicableError(variant.skipped)
        if variant.trial:
            return variant.trial()
        is_resized = self._is_resized(variant.case)
        reference, accepted = self._known(variant.case) or (self._reference_for(variant, is_resized), None)
        if variant.poison is None and is_resized and (text := _stray_write(variant, reference)):
            return Outcome((failure(("", text)),), error=KernelFaultError(text))
        with backend().collect_findings() as findings:
            outcome = self._judged(variant, reference, accepted)
        for finding in findings:
            if finding.is_refused and (finding.operator, finding.limit) not in self._plain_limits:
                raise NotApplicableError(f"a card refuses {finding.operator} there: {finding.limit}")
            if finding.deviates and finding.operator.startswith(("tl.", "triton.")):
                self.defects.setdefault(finding, variant.description)
        return outcome

    def _judged(self, variant: Variant, reference: Reference, accepted: Values | None) -> Outcome:
        setting, aliasing, judge = variant.setting, not variant.in_format, not variant.bitwise
        outcome = try_on_device(reference, setting, aliasing=aliasing, accepted=accepted, judge=judge)
        if variant.bitwise and outcome.values:
            return _compare_bits(outcome, self.plain, reference.native.undefined)
        if setting.placements and outcome.passed and outcome.record and not outcome.record.placed:
            raise NotApplicableError(outcome.record.not_placed)
        if is_memory_fault(outcome):
            return dataclasses.replace(outcome, leaves=(failure(("", str(outcome.error))),))
        if setting.placements and not outcome.passed:
            # The reference ran on the caller's own layouts. With others it may refuse, copy where it gave a view,
            # or read other cells of the storage.
            laid_out = reference_in_layout(variant)
            outcome = try_on_device(laid_out, setting, aliasing=aliasing)
            if not outcome.passed and not outcome.error and not agree(laid_out.expected, reference.expected):
                raise NotApplicableError("the reference itself gives other values in this layout")
        if (setting.calls_again or setting.retains_graph) and not outcome.passed:  # it may keep state on purpose
            outcome = try_on_device(reference_of(variant.case, setting), setting)
        if any(weakness.kind == CPU_IS_WRONG for leaf in outcome.leaves for weakness in leaf.weaknesses):
            raise NotApplicableError("the reference itself fails there, in the device's dtype")
        if not outcome.passed and (reason := excuse(self._subject, variant, reference, outcome)):
            raise NotApplicableError(reason)
        return outcome

    def changed_by_refusal(self, variant: Variant) -> str:
        """Return the name of an input, other than an output argument, that a forward pass changes before it raises."""
        with optional_run(on_device=True):
            run = Run(variant.case, variant.setting, on_device=True)
            with optional_run(on_device=True):
                run.forward()
                return ""
            return next((name for name in run.finish().after if self._subject.roles.get(name) != "output"), "")
        return ""

    def _known(self, case: Case) -> tuple[Reference, Values] | None:
        """Return the reference and the device's accepted values for a case that has run before."""
        subject = self._subject
        if case is subject.case:
            return subject.reference, self.plain.values if self.plain.passed else {}
        if vars(subject).get("compact") and subject.compact and case is subject.compact[0].case:
            return subject.compact[0], subject.compact[1].values
        return None

    def _is_resized(self, case: Case) -> bool:
        """With the shapes and indices of a case that has run, nothing new can be out of range."""
        return not self._known(case) and any(
            (own := self._subject.cheap_case.inputs.get(name)) is not tensor
            and (own is None or own.shape != tensor.shape or not tensor.is_floating_point())
            for name, tensor in case.inputs.items()
        )

    def _reference_for(self, variant: Variant, is_resized: bool) -> Reference:
        if self._latest is None or self._latest[0] is not variant.case:
            try:
                reference = reference_of(variant.case, rules=(*variant.rules, *[refuse_overruns] * is_resized))
                reference.usual = dict(_usual_sizes(reference.expected, self._subject.reference, variant))
                self._latest = variant.case, reference
            except NotApplicableError as refusal:
                self._latest = variant.case, refusal
        if isinstance(self._latest[1], NotApplicableError):
            raise self._latest[1]
        return self._latest[1]

    @cached_property
    def _plain_limits(self) -> set[tuple[str, str]]:
        """The limits that the plain input breaks too. The user has been warned of those."""
        with backend().collect_findings() as findings:
            try_on_device(self._subject.reference, Setting(), judge=False)
        return {(finding.operator, finding.limit) for finding in findings}


def _stray_write(variant: Variant, reference: Reference) -> str:
    """Run between guard bands, since a kernel that writes outside its tensors would corrupt this process."""
    case, own = variant.case, variant.setting.placements
    dense = (name for name in case.shared if is_dense(case.inputs[name]) and case.inputs[name].is_contiguous())
    bands = dict.fromkeys(set(dense) - case.subject.resident - own.keys(), guarded(finite=False, before=0))
    setting = Setting(placements={**bands, **own}, context=lambda: Allocations(None))
    with backend().collect_findings():
        outcome = try_on_device(reference, setting, judge=False)
    corrupted = (name for name in bands if outcome.record and not outcome.record.placed[name])
    text = next((f"the device wrote outside the view of {name}, past its end" for name in sorted(corrupted)), "")
    return str(outcome.error) if isinstance(outcome.error, OutOfBoundsError) else text


def _lower_quartile(sizes: torch.Tensor) -> float:
    return lower_quantile(sizes.flatten().numpy(), 1 / 4)  # torch's would sort


def _usual_sizes(truths: Values, plain: Reference, variant: Variant) -> Iterator[tuple[str, float]]:
    """Other values may make a result small while its terms are not, as in a saturated tanh or a loss over one class."""
    for label in truths.keys() & plain.expected.keys() if variant.kind != "tiny" else ():
        if is_inexact(plain.expected[label]) and truths[label].numel() and plain.expected[label].numel():
            now, before = (finite(real(sample(each[label], 4096))).abs() for each in (truths, plain.expected))
            # An output may hold masks, and most of a gradient may be zero.
            usual = typical_size(before) if label in plain.native.results else rms(before)
            if _lower_quartile(now) < VANISHED * _lower_quartile(before) or not truths[label].any():
                yield label, usual
            elif variant.kind in ("large", "signs"):
                yield label, min(usual, rms(now))


def _compare_bits(again: Outcome, first: Outcome, undefined: Values) -> Outcome:
    leaves = []
    for label, value in first.values.items():
        now = again.values.get(label, value)
        if label in undefined:
            now = torch.where(undefined[label], value, now)
        if not same_bits(now, value):
            names = "this run", "the first run"
            leaf = evaluate(now, value, standard=Exact(), path=label, names=names).leaves[0]
            problem = f"not deterministic: {leaf.problem or 'a zero or a NaN has other bits'} from one run to the next"
            leaves.append(failure((label, problem)) if leaf.passed else dataclasses.replace(leaf, problem=problem))
    contract = (leaf for leaf in again.leaves if not leaf.passed and leaf.size is None)
    return dataclasses.replace(again, leaves=(*leaves, *contract))
