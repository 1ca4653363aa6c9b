"""Gathering evidence on the values of one call, the cheapest first, until `decide` passes them or nothing is left."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any, TypeVar

import torch

from npu_testkit._base import current_run
from npu_testkit._compare.api import with_published_rules
from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.case import Rules
from npu_testkit._verdict import noise, settle
from npu_testkit._verdict.choices import Choice
from npu_testkit._verdict.decide import decide, hold, is_comparable, is_default, stated_against
from npu_testkit._verdict.errors import Errors
from npu_testkit._verdict.evidence import Evidence, InFp32, Noise, Value, Verdict
from npu_testkit._verdict.subgradients import subgradients
from npu_testkit._verdict.subject import Subject
from npu_testkit._verdict.thresholds import HOPELESS, RUN_COUNTS
from npu_testkit._verdict.truth import Truth, is_suspect

K = TypeVar("K", bound=Hashable)


def look(value: Value, rules: Rules, *, trusted: bool = False) -> LeafComparison | None:
    """Return the leaf of a value that passes beyond doubt, with no further run; None for any other.

    A `trusted` truth needs no test of whether it is the same function as the reference at the device's dtype.
    """
    if value.truth is None or not (verdict := decide(Evidence(value), rules)).passed:
        return None
    return _leaf(value, value, verdict, rules) if trusted or not is_suspect(value, verdict) else None


def judge(values: Mapping[K, Value], subject: Subject, rules: Rules) -> dict[K, LeafComparison]:
    """Give the verdict on each value that has a truth, or gets one. Further runs are made only where there is doubt."""
    leaves = {key: look(value, rules) for key, value in values.items() if value.truth is not None}
    if doubts := [key for key, leaf in leaves.items() if leaf is None]:
        inquiry = _Inquiry(values, doubts, subject, rules)
        for key, verdict in inquiry.verdicts.items():
            leaves[key] = _leaf(values[key], inquiry.evidence[key].value, verdict, rules, inquiry.truth.obstacle)
    return {key: leaf for key in values if (leaf := leaves.get(key))}


class _Inquiry:
    """Holds the evidence and the verdict of each value that was in doubt, or whose truth has moved since."""

    def __init__(self, values: Mapping[Any, Value], doubts: list[Any], subject: Subject, rules: Rules) -> None:
        values = {**values, **{key: noise.among_gradients(values[key], values.values()) for key in doubts}}
        comparable = {key: each for key, each in values.items() if is_comparable(each, rules.standard._at(each.label))}
        self.truth, self._rules = Truth(comparable, subject), rules
        self.evidence = {key: Evidence(values[key], same_code=subject.same_code) for key in doubts}
        self.verdicts: dict[Any, Verdict] = {}
        for key, value in self.truth.values.items():
            if key in doubts or (values[key].truth is not None and value is not values[key]):
                self._note(key, value=value, overflow=self.truth.overflow(key))
        self._decide()
        for _ in self._gather() if self._open else ():
            self._decide()
            if not self._open:
                break

    @property
    def _open(self) -> list[Any]:
        return [key for key, verdict in self.verdicts.items() if not verdict.passed and key in self.truth.values]

    def _note(self, key: Any, **found: Any) -> None:
        known = self.evidence.get(key) or Evidence(self.truth.values[key], same_code=self.truth.subject.same_code)
        self.evidence[key] = dataclasses.replace(known, **found)
        self.verdicts.pop(key, None)

    def _decide(self) -> None:
        self.verdicts |= {key: decide(it, self._rules) for key, it in self.evidence.items() if key not in self.verdicts}

    def _gather(self) -> Iterator[None]:
        """Add evidence on the values that are still open, and stop after each kind."""
        truth, rules = self.truth, self._rules
        if lacking := [key for key in self._open if truth.values[key].cpu is None]:
            for key, cpu in (truth.run(lacking, wide=False) or {}).items():
                truth.values[key] = dataclasses.replace(truth.values[key], cpu=cpu)
                self._note(key, value=truth.values[key])
            yield
        for key, shortened in noise.with_shortened_operands(truth, self._open, rules).items():
            self._note(key, shortened=shortened)
        yield
        for count in RUN_COUNTS:
            yield from self._measure(count)
            if truth.obstacle:
                return
            selects = any(choice.selection for choice in truth.choices)
            if rules.allows("ties") and selects:
                yield from self._follow(settle.ties(truth, self._device_choices), "ties", count)
            if (edges := settle.edges(truth)) and rules.allows("flipped_steps"):
                values = (truth.values[key] for key in self._open)
                if all(is_default(each, rules.standard._at(each.label)) for each in values):
                    moved = settle.seen_steps(truth, self._device_choices, edges)
                    yield from self._follow(moved, "flipped_steps", count)
                for key, flips in settle.unseen_steps(truth, self._open, edges, count).items():
                    self._note(key, flips=flips)
                yield
            gradients = [key for key in self._open if truth.values[key].is_gradient]
            if rules.allows("subgradients") and gradients and truth.wide:
                for key, subgradient in subgradients(truth, gradients).items():
                    self._note(key, subgradient=subgradient)
                yield
            if not (selects or edges) and all(self.verdicts[key].excess > HOPELESS for key in self._open):
                return

    def _measure(self, count: int) -> Iterator[None]:
        for source in ("inputs", "tables", "operators"):
            truth, keys = self.truth, self._open
            known = {key: self.evidence[key].noise or Noise(truth.dtype) for key in keys}
            for key, measured in noise.measure(truth, known, source, count, self._rules).items():
                value = noise.among_gradients(truth.values[key], truth.values.values(), measured.inputs)
                self._note(key, noise=measured, value=value)
            for key in () if truth.obstacle else self._in_fp32.keys() & keys:
                self._note(key, in_fp32=InFp32(self._in_fp32[key]))
            yield
            for key in self._open:
                decisive = (self.verdicts[key].is_of_sample and self.evidence[key].sample()) or self.evidence[key]
                if decisive.in_fp32 and Errors(decisive).needs_nearby_run:
                    nearby = self._nearby_errors.get(key, torch.zeros((), device="cpu"))
                    self._note(key, in_fp32=InFp32(self._in_fp32[key], nearby))
            yield

    def _follow(self, before: Mapping[Any, torch.Tensor | None], proof: str, count: int) -> Iterator[None]:
        """Judge afresh each value whose truth has moved, also one that had passed."""
        for key, truth in before.items():
            earlier = self.evidence[key].unflipped if key in self.evidence else None
            unflipped = None if proof == "ties" else truth if earlier is None else earlier
            self._note(key, value=self.truth.values[key], steered_by=proof, unflipped=unflipped)
            self._note(key, noise=None, flips=None, subgradient=None)
        if before:
            yield
            yield from self._measure(count)

    @cached_property
    def _device_choices(self) -> list[Choice]:
        return settle.choices_on_device(self.truth)

    @cached_property
    def _in_fp32(self) -> Mapping[Any, Any]:
        return noise.in_fp32(self.truth, self.truth.values)

    @cached_property
    def _nearby_errors(self) -> Mapping[Any, Any]:
        return noise.nearby_errors(self.truth, self._in_fp32)


def _leaf(first: Value, last: Value, verdict: Verdict, rules: Rules, obstacle: str = "") -> LeafComparison:
    """Word a verdict. A pass keeps its real error, which only a report needs to know."""
    if verdict.passed and not (verdict.allowance or current_run.observers):
        return LeafComparison(first.label, True, weaknesses=verdict.weaknesses)
    standard = rules.standard._at(first.label)
    expected = stated_against(last, standard)
    was_steered = verdict.passed and verdict.allowance and first.truth is not None
    shown = first.cpu if first.is_cpus_own and verdict.passed else first.truth if was_steered else expected
    leaf = hold(last, shown, standard, explain=True, locate=not verdict.passed)
    if verdict.passed:
        allowance = None if leaf.passed else verdict.allowance
        cleared = {"problem": "", "pattern": None, "reading": "", "notes": (), "_error_map": None, "_histogram": None}
        return dataclasses.replace(leaf, passed=True, allowance=allowance, weaknesses=verdict.weaknesses, **cleared)  # type: ignore[arg-type]
    notes = [] if leaf.passed or not verdict.problem else [verdict.problem]
    if obstacle:
        notes.append(f"{obstacle}; so the allowances that need further runs were not tried")
    if leaf.passed:
        problem = verdict.problem or "it differs from the reference by more than rounding explains"
        leaf = dataclasses.replace(leaf, passed=False, problem=problem, limit_used=verdict.excess or None)
    if verdict.pattern:
        leaf = dataclasses.replace(leaf, pattern=verdict.pattern, reading="")
    leaf = dataclasses.replace(leaf, notes=(*leaf.notes, *notes))
    return with_published_rules(leaf, last.actual, last.against(expected))
