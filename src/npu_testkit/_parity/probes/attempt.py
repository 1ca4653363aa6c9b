"""Trying one variant, and telling a fault of the kernel from an input that proves nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch

from npu_testkit._base import operators
from npu_testkit._base.current_run import Finding
from npu_testkit._base.operands import tensors_in
from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison
from npu_testkit._compare.standards.linear import Exact
from npu_testkit._device.selection import backend
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.copying import is_dense
from npu_testkit._execution.interception import Interceptor, Proceed, Rule, base_name, family
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import NEVER_CAUGHT, Run, optional_run
from npu_testkit._execution.setting import NotApplicableError, Placed, Setting
from npu_testkit._parity.probes import locations
from npu_testkit._parity.probes.allocations import BUILT_IN, OutOfBoundsError
from npu_testkit._parity.probes.rehearsal import Hazard
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._sim.triton.switches import KernelFaultError
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.judge import CPU_IS_WRONG, ILL_CONDITIONED
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.thresholds import GROSS, rounding
from npu_testkit._verdict.trial import Outcome, try_on_device

_HALF = torch.finfo(torch.float16)
_PRODUCTS = {**operators.CONVOLUTIONS, **operators.MATRIX_PRODUCTS, **operators.FUSED_PRODUCTS}
_FLOOR = 2  # roundings
_VANISHED = 2.0**-16  # large values are at most 2^10 times the usual ones, so no mere scaling comes near this


def is_refusal(outcome: Outcome) -> bool:
    """Tell whether the kernel raised of its own accord."""
    return outcome.error is not None and not is_memory_fault(outcome)


def is_memory_fault(outcome: Outcome) -> bool:
    return isinstance(outcome.error, (KernelFaultError, OutOfBoundsError))


def reference_of(case: Case, setting: Setting | None = None, rules: Sequence[Rule] = ()) -> Reference:
    """Raises NotApplicableError if the reference, or a rule, refuses the input."""
    setting = setting or Setting()
    try:
        ruled = dataclasses.replace(setting, context=lambda: Interceptor(*rules)) if rules else setting
        reference = Reference(case, ruled)
    except (*NEVER_CAUGHT, NotApplicableError):
        raise
    except Exception as error:
        raise NotApplicableError(f"the reference refuses it with {type(error).__name__}") from error
    reference.setting = setting  # the rules are for the input, not for the judge's perturbed runs
    return reference


def reference_in_layout(variant: Variant) -> Reference:
    """Run the reference with the variant's layouts. The CPU has no formats, so those give contiguous tensors."""

    def contiguous(values: torch.Tensor, _device: torch.device) -> Placed:
        return Placed(values.clone(memory_format=torch.contiguous_format))

    placements = variant.setting.placements
    return reference_of(
        variant.case, Setting(placements=placements if variant.strided else dict.fromkeys(placements, contiguous))
    )


class Attempts:
    """Runs the variants of one check. `plain` is the outcome for the plain input, once it is known."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self.plain = Outcome(())
        self._latest: tuple[Case, Reference | NotApplicableError] | None = None

    def run(self, variant: Variant, hazard: Hazard | None = None) -> Outcome:
        """Raises NotApplicableError if the variant is to be skipped."""
        if variant.skipped or (hazard and not hazard.is_fault):
            raise NotApplicableError(variant.skipped or (hazard and hazard.text))
        if variant.trial:
            return variant.trial()
        reference, accepted = self._known(variant.case) or (self._reference_for(variant), None)
        if hazard:
            return Outcome((failure(("", hazard.text)),), error=KernelFaultError(hazard.text))
        with backend().collect_findings() as findings:
            outcome = self._judged(variant, reference, accepted)
        for finding in findings:
            if not finding.falls_back and (finding.operator, finding.limit) not in self._plain_limits:
                raise NotApplicableError(f"a card refuses {finding.operator} there: {finding.limit}")
        return outcome

    def _judged(self, variant: Variant, reference: Reference, accepted: Values | None) -> Outcome:
        setting = variant.setting
        outcome = try_on_device(
            reference, setting, aliasing=variant.aliasing, accepted=accepted, judge=not variant.bitwise
        )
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
            outcome = try_on_device(laid_out, setting, aliasing=variant.aliasing)
            if not outcome.passed and not outcome.error and not _agree(laid_out.expected, reference.expected):
                raise NotApplicableError("the reference itself gives other values in this layout")
        if outcome.passed:
            if any(weakness.kind == CPU_IS_WRONG for leaf in outcome.leaves for weakness in leaf.weaknesses):
                raise NotApplicableError("the same code fails on the CPU too, in the device's dtype")
        elif reason := self._excuse(variant, reference, outcome):
            raise NotApplicableError(reason)
        return outcome

    def _excuse(self, variant: Variant, reference: Reference, outcome: Outcome) -> str:
        """Return why a failure says nothing about the kernel, if it does not."""
        if all(leaf.passed or leaf.pattern == ILL_CONDITIONED for leaf in outcome.leaves):
            return "one rounding of these inputs changes the result grossly"
        if variant.case.extreme and variant.kind == "large" and self._is_negligible(reference, outcome):
            return "they make a result almost zero"
        if variant.control and not try_on_device(reference, Setting()).passed:
            return "these values fail in any layout: they are tied or degenerate"
        if variant.kind == "empty" and outcome.error and locations.is_from_a_stand_in(outcome.error):
            return "an operator of torch_npu takes no empty input on the simulator"
        if variant.exotic and outcome.error and (operator := _refusing_operator(reference, variant.setting)):
            return f"{operator} does not take it on this device"
        if (
            variant.exotic
            and outcome.record
            and any(each.device.type == "cpu" for each in outcome.record.tensors.values())
        ):
            return "a result follows it to the CPU"
        overflows = not outcome.error and backend().saturates() and _overflows(reference)
        if overflows and (variant.case.extreme or not _overflows(self._subject.reference)):
            return "it leaves the range of fp16, in which this chip saturates and multiplies"
        return ""

    def _is_negligible(self, reference: Reference, outcome: Outcome) -> bool:
        """Large inputs saturate softmax, tanh and the like. What is left is judged on the scale of ordinary results."""

        def is_negligible(label: str) -> bool:
            actual, plain = outcome.values.get(label), self._subject.reference.expected.get(label)
            if actual is None or plain is None or not actual.is_floating_point() or not plain.numel():
                return False
            error = (actual - reference.expected[label].double()).abs().max()
            if error <= _FLOOR * rounding(actual.dtype) * plain.double().abs().mean():
                return True
            return label in gradients and cancels and bool(actual.isfinite().all())

        def has_vanished(leaf: LeafComparison) -> bool:
            truth, plain = reference.expected[leaf.path], self._subject.reference.expected.get(leaf.path)
            return plain is not None and bool(truth.abs().double().median() < _VANISHED * plain.abs().double().median())

        missed = [leaf for leaf in outcome.leaves if not leaf.passed]
        if not all(leaf.size for leaf in missed):
            return False
        gradients = {
            leaf.path: leaf for leaf in missed if leaf.path in reference.expected.keys() - reference.native.results
        }
        # The backward pass then takes differences of nearly equal terms. What they feed only has to be finite.
        cancels = any(leaf.pattern == ILL_CONDITIONED or has_vanished(leaf) for leaf in gradients.values())
        return all(is_negligible(leaf.path) for leaf in missed)

    def _known(self, case: Case) -> tuple[Reference, Values] | None:
        """Return the reference and the device's accepted values for a case that has run before."""
        subject = self._subject
        if case is subject.case:
            return subject.reference, self.plain.values if self.plain.passed else {}
        if case in subject.known_cases and subject.compact:
            return subject.compact[0], subject.compact[1].values
        return None

    def _reference_for(self, variant: Variant) -> Reference:
        if self._latest is None or self._latest[0] is not variant.case:
            try:
                self._latest = variant.case, reference_of(variant.case, rules=variant.rules)
            except NotApplicableError as refusal:
                self._latest = variant.case, refusal
        if isinstance(self._latest[1], NotApplicableError):
            raise self._latest[1]
        return self._latest[1]

    @cached_property
    def _plain_limits(self) -> set[tuple[str, str]]:
        """The limits that the plain input breaks too. The user has been warned of those."""
        findings: list[Finding]
        with backend().collect_findings() as findings:
            try_on_device(self._subject.reference, Setting(), judge=False)
        return {(finding.operator, finding.limit) for finding in findings}


def _agree(first: Values, second: Values) -> bool:
    """Tell whether two runs of the reference differ by less than a gross error."""

    def is_near(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
        if ours.shape != theirs.shape or not ours.is_floating_point():
            return True
        error = (ours.double() - theirs.double()).nan_to_num(0, 0, 0).norm()
        return torch.equal(ours.isnan(), theirs.isnan()) and bool(
            error <= GROSS * theirs.double().nan_to_num(0, 0, 0).norm()
        )

    return all(is_near(value, second[label]) for label, value in first.items() if label in second)


def _watch(reference: Reference, setting: Setting, rule: Rule, *, on_device: bool) -> None:
    with optional_run(on_device=on_device):
        run = Run(reference.case, dataclasses.replace(setting, context=lambda: Interceptor(rule)), on_device=on_device)
        run.forward()
        run.backward(reference.upstream)


def _refusing_operator(reference: Reference, setting: Setting) -> str:
    """Return the name of the stock operator that raises in this run, if one does."""
    names = [""]

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names.append(base_name(operator) if operator.namespace in BUILT_IN else "")
        result = proceed(*args, **kwargs)
        names.pop()
        return result

    _watch(reference, setting, note, on_device=True)
    return names[-1]


def _overflows(reference: Reference) -> bool:
    """Tell whether an fp16 value of the reference, or a factor of a product, leaves the range of fp16."""
    found = False

    def note(operator: Any, proceed: Proceed, args: list[Any], kwargs: dict[str, Any]) -> Any:
        nonlocal found
        result = proceed(*args, **kwargs)
        factors = (
            args[at]
            for at in _PRODUCTS.get(family(operator), ())
            if torch.is_tensor(args[at]) and args[at].is_floating_point() and args[at].numel()
        )
        found |= any(
            not _HALF.tiny <= peak <= _HALF.max
            for each in factors
            if is_dense(each) and (peak := float(each.abs().max()))
        )
        halves = (each for each in tensors_in(result) if each.dtype == torch.float16 and is_dense(each))
        found |= (
            not operator.is_view
            and "empty" not in family(operator)
            and not all(each.isfinite().all() for each in halves)
        )
        return result

    _watch(reference, Setting(), note, on_device=False)
    if reference.has_native:
        return found
    return any(value.is_floating_point() and not value.half().isfinite().all() for value in reference.expected.values())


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
