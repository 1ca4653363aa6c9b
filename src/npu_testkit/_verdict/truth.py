"""The truth: the reference in higher precision, kept the same function, and run again as the judge needs it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch

from npu_testkit._compare.standards.linear import Default
from npu_testkit._execution.bits import same_bits
from npu_testkit._execution.interception import Interceptor, Rule
from npu_testkit._execution.precision import Dtypes, autocast_dtype
from npu_testkit._execution.running import optional_run
from npu_testkit._execution.sampling import sample
from npu_testkit._execution.setting import Perturbation, Setting
from npu_testkit._verdict.choices import Choice, Decide, choosing
from npu_testkit._verdict.decide import hold
from npu_testkit._verdict.evidence import Value, Verdict
from npu_testkit._verdict.same_function import Casts, DtypeUse
from npu_testkit._verdict.subject import Results, Subject
from npu_testkit._verdict.thresholds import ROUNDING, rounding

T = TypeVar("T")

_SAMPLE = 2**13


def find_truth(conversions: Iterable[Dtypes], run: Callable[[Dtypes], T | None]) -> tuple[T | None, Dtypes]:
    """Return the first run in higher precision that the reference accepts, and its conversions."""
    for dtypes in conversions:
        with optional_run():
            if (found := run(dtypes)) is not None:
                return found, dtypes
    return None, {}


def is_suspect(value: Value, passing: Verdict) -> bool:
    """Tell whether the truth may have overflowed, or be another function than the reference at the device's dtype."""
    if value.truth is not None and value.truth.dtype == torch.float16:
        return True
    # A result with the CPU's bits that needed no allowance has shown that the CPU is near the truth.
    is_shown = value.has_cpus_bits and (value.cpu is value.actual or not passing.allowance)
    return not is_shown and _is_apart(value)


def _is_apart(value: Value) -> bool:
    if value.is_gradient or value.cpu is None or value.truth is None or value.cpu.shape != value.truth.shape:
        return False
    return not hold(Value("", sample(value.cpu, _SAMPLE), None), sample(value.truth, _SAMPLE), Default()).passed


class Truth:
    """The reference's further runs in one judgement.

    Attributes:
        values: Each with its truth as it now stands.
        wide: The conversions of its runs; empty if the reference has no run in higher precision.
        choices: The steps and selections in those runs.
        obstacle: Why further runs are impossible, once that is known.
    """

    def __init__(self, values: Mapping[Any, Value], subject: Subject) -> None:
        self.values, self.subject = dict(values), subject
        self.wide, self.obstacle = subject.wide, ""
        self.choices: list[Choice] = []
        self._rules: list[Rule] = []
        self._is_surveyed = False
        if self.wide and any(map(_is_apart, values.values())):
            self._keep_the_function()

    @cached_property
    def dtype(self) -> torch.dtype:
        """The coarsest dtype in which the device computes."""
        given = [dtype for dtype in (*self.subject.dtypes, autocast_dtype()) if dtype and rounding(dtype)]
        dtypes = given or [value.actual.dtype for value in self.values.values() if rounding(value.actual.dtype)]
        return max(dtypes, key=rounding, default=torch.float32).to_real()

    def run(
        self, wanted: Collection[Any], *rules: Rule, wide: bool = True, perturb: Perturbation | None = None
    ) -> Results | None:
        """Run the reference again, in higher precision or at the device's dtypes."""
        rules = (*rules, *self._rules) if wide else rules
        setting = Setting(self.wide if wide else {}, perturb=perturb)
        if rules:
            mode = Interceptor(*rules)
            setting = dataclasses.replace(setting, context=lambda: mode)
        results = self.subject.on_cpu(setting, wanted)
        return results and {key: got for key, got in results.items() if got.shape == self.values[key].actual.shape}

    def can_rerun(self) -> bool:
        """Make the first further run, which finds the choices and each truth that was left to the judge."""
        if not self._is_surveyed:
            self._is_surveyed = True
            is_same_run, casts = not self._rules, Casts(left_out=False)
            results = self._survey(lambda _: None, casts)
            self._require_repeat(results, {key: value.truth for key, value in self.values.items() if is_same_run})
            if results and not self.obstacle:
                self._set({key: got for key, got in results.items() if self._rules or self.values[key].truth is None})
                if casts.were_found and self.wide and self.dtype == torch.float32:
                    self._leave_casts_out()
        return not self.obstacle

    def steer(self, decide: Decide) -> dict[Any, torch.Tensor | None]:
        """Have the truth decide as `decide` says from now on. Return the truths that this moved, as they were."""
        decisions = ((choice, decide(choice)) for choice in self.choices)
        if not any(new is not None and not torch.equal(new, choice.decision) for choice, new in decisions):
            return {}
        results = self._survey(decide) or {}
        before = {key: self.values[key].truth for key in results}
        moved = {key: old for key, old in before.items() if old is None or not same_bits(results[key], old)}
        self._set({key: results[key] for key in moved})
        return moved

    def following(self, decide: Decide = lambda choice: choice.steered) -> Rule:
        """Return a rule for one run that is told, for each choice, what `decide` makes of the truth's."""
        return choosing(lambda own: decide(known) if (known := self.known(own)) else None)

    def known(self, own: Choice) -> Choice | None:
        """Return the truth's counterpart of a choice in another run."""
        known = self.choices[own.position] if own.position < len(self.choices) else None
        return known if known and known.is_like(own) and known.operand.shape == own.operand.shape else None

    def uncertainty(self, choice: Choice) -> torch.Tensor | None:
        """Return how far rounding may have moved an operand on the device; None if it is exact."""
        if choice.operand.dtype not in ROUNDING or not (known := self.known(choice)):
            return None
        # A value that needs no more bits than the device has was not rounded there. fp32 may be the storage itself.
        narrow = [dtype for dtype in self.subject.dtypes if self.wide.get(dtype) == choice.operand.dtype]
        stored = choice.operand.to(max(narrow, key=rounding, default=torch.float16)).to(choice.operand.dtype)
        if self.wide and same_bits(stored, choice.operand, any_nan=True):
            return None
        return known.uncertainty(self.dtype)

    def overflow(self, key: Any) -> str:
        """Return the operator in which the reference overflows, if it has no run in higher precision to show that."""
        truth = self.values[key].truth
        is_narrow = truth is not None and truth.dtype == torch.float16
        return self._dtype_use.overflow if is_narrow and self._dtype_use else ""

    def _set(self, results: Results) -> None:
        self.values |= {key: dataclasses.replace(self.values[key], truth=truth) for key, truth in results.items()}

    def _survey(self, decide: Decide, *rules: Rule) -> Results | None:
        found: list[Choice] = []

        def note(choice: Choice) -> torch.Tensor | None:
            if known := self.known(choice):
                choice.steered, choice.moves = known.steered, known.moves
            decision = decide(choice)
            choice.steered = choice.steered if decision is None else decision
            found.append(choice)
            return choice.steered

        results = self.run(self.values, choosing(note), *rules)
        self.choices = self.choices if results is None else found
        return results

    def _require_repeat(self, again: Results | None, first: Mapping[Any, torch.Tensor | None]) -> None:
        """If the reference keeps state, its drift would pass for rounding."""
        if again is None:
            self.obstacle = "the reference, like any golden or recording, cannot be run with its operators watched"
        for key, got in (again or {}).items():
            value, earlier = self.values[key], first.get(key)
            if earlier is None or value.is_gradient or same_bits(got, earlier):
                continue
            if not hold(Value("", got.to(value.actual.dtype), None), earlier, Default()).passed:
                self.obstacle = "the reference gives other results on every call: it keeps state, or draws at random"

    @cached_property
    def _dtype_use(self) -> DtypeUse | None:
        use = DtypeUse(self.wide)
        first = {key: each.cpu for key, each in self.values.items() if each.cpu is not None and not each.is_gradient}
        self._require_repeat(self.run(first, use.observe, wide=False) if first else {}, first)
        return None if self.obstacle else use

    def _keep_the_function(self) -> None:
        if (use := self._dtype_use) and (self.subject.draws or use.is_essential):
            self.wide = {}
            self._set(self.run(self.values, wide=False) or {})
        elif use:
            self._rules.append(use.restore)
            self.can_rerun()

    def _leave_casts_out(self) -> None:
        """After `.float()` the truth would err as much as the CPU does in fp32. Some code cannot run without it."""
        if (use := self._dtype_use) and not (self.subject.draws or use.is_essential):
            rules = Casts(left_out=True), use.restore
            if results := self._survey(lambda _: None, *rules):
                self._rules += rules
                self._set(results)
