"""Trying the variants, and closing in on the smallest shape that fails."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field

from npu_testkit._compare.api import evaluate
from npu_testkit._compare.standards.linear import Exact
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.case import Case
from npu_testkit._execution.record import Values
from npu_testkit._execution.running import NEVER_CAUGHT
from npu_testkit._execution.setting import NotApplicableError, Setting
from npu_testkit._parity.probes.resizing import resize
from npu_testkit._parity.probes.safety import RefuseHugeSizes, RefuseUnsafeShapes
from npu_testkit._parity.probes.selection import Selection
from npu_testkit._parity.probes.variant import Subject, Variant
from npu_testkit._verdict.contract import failure
from npu_testkit._verdict.judge import CPU_IS_WRONG, ILL_CONDITIONED
from npu_testkit._verdict.reference import Reference
from npu_testkit._verdict.trial import Outcome, try_on_device

_FAILURES_PER_PROBE = 3
_SHRINKING_ATTEMPTS = 24
_SMALLER = (1, 2, 3, 4, 8, 16, 17, 32, 33, 65, 129)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """A warning about an input that a probe made is not the user's concern, and must not turn into an error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@dataclass(frozen=True)
class Finding:
    probe: str
    variant: Variant
    outcome: Outcome


@dataclass
class Search:
    """The probing of one check.

    Attributes:
        plain: The outcome for the plain input, once it is known.
        passed: By probe, the variants that ran and passed.
        skipped: By probe and reason, the variants that did not run.
        cut_short: Some probe stopped early, after several failures.
    """

    subject: Subject
    selection: Selection
    plain: Outcome = field(default_factory=lambda: Outcome(()))
    findings: list[Finding] = field(default_factory=list)
    passed: dict[str, list[str]] = field(default_factory=dict)
    skipped: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    fallbacks: dict[str, None] = field(default_factory=dict)
    cut_short: bool = False
    _latest: tuple[Case, Reference | NotApplicableError] | None = None

    def run_first(self) -> None:
        if "memory" in self.selection.probes:
            for variant in self.selection.variants("memory", self.subject):
                if variant.first:
                    self._record("memory", variant)

    @_quietly()
    def run_rest(self) -> None:
        for probe in self.selection.probes:
            for variant in self.selection.variants(probe, self.subject):
                failed = [finding.variant for finding in self.findings if finding.probe == probe]
                if len(failed) >= _FAILURES_PER_PROBE:
                    self.cut_short = True
                    break
                if not variant.first and not any(_implies(known, variant) for known in failed):
                    self._record(probe, variant)

    def _record(self, probe: str, variant: Variant) -> None:
        try:
            outcome = self._try(variant)
        except NotApplicableError as reason:
            self.skipped.setdefault((probe, str(reason)), []).append(variant.description)
            return
        self.fallbacks.update(dict.fromkeys(outcome.fallbacks))
        if outcome.passed:
            self.passed.setdefault(probe, []).append(variant.description)
        else:
            self.findings.append(Finding(probe, variant, dataclasses.replace(outcome, record=None, values={})))

    def _try(self, variant: Variant) -> Outcome:
        if variant.skipped:
            raise NotApplicableError(variant.skipped)
        reference, accepted = self._known(variant.case) or (self._reference_for(variant.case), None)
        outcome = try_on_device(
            reference, variant.setting, aliasing=variant.aliasing, accepted=accepted, judge=not variant.bitwise
        )
        if variant.bitwise and outcome.values:
            return _compare_bits(outcome, self.plain)
        if variant.setting.placements and outcome.passed and outcome.record and not outcome.record.placed:
            raise NotApplicableError(outcome.record.not_placed)
        if variant.strided and not outcome.passed:
            # The reference ran on contiguous tensors. With this layout it may refuse, or copy where it gave a view.
            laid_out = _reference(variant.case, Setting(placements=variant.setting.placements))
            outcome = try_on_device(laid_out, variant.setting)
        if failures := [leaf for leaf in outcome.leaves if not leaf.passed]:
            if all(leaf.pattern == ILL_CONDITIONED for leaf in failures):
                raise NotApplicableError("one rounding of these inputs changes the result grossly")
        elif any(weakness.kind == CPU_IS_WRONG for leaf in outcome.leaves for weakness in leaf.weaknesses):
            raise NotApplicableError("the same code fails on the CPU too, in the device's dtype")
        if variant.control and not outcome.passed and not try_on_device(reference, Setting()).passed:
            raise NotApplicableError("these values fail in any layout: they are tied or degenerate")
        return outcome

    def _known(self, case: Case) -> tuple[Reference, Values] | None:
        """Return the reference and the device's accepted values for a case that has run before."""
        if case is self.subject.case:
            return self.subject.reference, self.plain.values if self.plain.passed else {}
        if (compact := self.subject.compact) and case is compact[0].case:
            return compact[0], compact[1].values
        return None

    def _reference_for(self, case: Case) -> Reference:
        if self._latest is None or self._latest[0] is not case:
            try:
                self._latest = case, _reference(case, _guarded(case))
            except NotApplicableError as refusal:
                self._latest = case, refusal
        if isinstance(self._latest[1], NotApplicableError):
            raise self._latest[1]
        return self._latest[1]

    @_quietly()
    def shrink(self, variant: Variant, outcome: Outcome) -> Case | None:
        """Return a smaller case that fails in the same way, if a bounded search finds one."""
        if variant.bitwise or variant.case.is_recorded:
            return None
        case, budget = variant.case, _SHRINKING_ATTEMPTS
        paths = {leaf.path for leaf in outcome.leaves if not leaf.passed}
        for dimension in self.subject.dimensions:
            for size in (size for size in _SMALLER if size < dimension.size_in(case)):
                if not budget:
                    break
                budget -= 1
                smaller = resize(case, {dimension: size})
                with contextlib.suppress(NotApplicableError, *NEVER_CAUGHT):
                    found = self._try(dataclasses.replace(variant, case=smaller))
                    if paths & {leaf.path for leaf in found.leaves if not leaf.passed}:
                        case = smaller
                        break
        return None if case is variant.case else case


def _implies(failed: Variant, variant: Variant) -> bool:
    """Tell whether a variant's failure would say nothing new: it is the same, or its inputs fail as they are."""
    is_bare = bool(failed.case.values) and not failed.setting.placements
    return failed.description == variant.description or (is_bare and failed.case is variant.case)


def _guarded(case: Case) -> Setting:
    if case.huge:
        return Setting(context=RefuseHugeSizes)
    has_empty_input = not all(tensor.numel() for tensor in case.values.values())
    return Setting(context=RefuseUnsafeShapes) if has_empty_input else Setting()


def _reference(case: Case, setting: Setting) -> Reference:
    try:
        return Reference(case, setting)
    except (*NEVER_CAUGHT, NotApplicableError):
        raise
    except Exception as error:
        raise NotApplicableError(f"the reference refuses it with {type(error).__name__}") from error


def _compare_bits(again: Outcome, first: Outcome) -> Outcome:
    leaves = []
    for label, value in first.values.items():
        if label in again.values and not same_bits(again.values[label], value):
            names = "this run", "the first run"
            leaf = evaluate(again.values[label], value, standard=Exact(), path=label, names=names).leaves[0]
            problem = f"not deterministic: {leaf.problem or 'a zero or a NaN has other bits'} from one run to the next"
            leaves.append(failure((label, problem)) if leaf.passed else dataclasses.replace(leaf, problem=problem))
    contract = (leaf for leaf in again.leaves if not leaf.passed and leaf.size is None)
    return dataclasses.replace(again, leaves=(*leaves, *contract))
