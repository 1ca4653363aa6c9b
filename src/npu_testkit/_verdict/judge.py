"""The one judge of values, for `assert_parity`, the decorators and `compare_layers`."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch

from npu_testkit._base import current_run
from npu_testkit._compare.api import with_published_rules
from npu_testkit._compare.result import LeafComparison, Weakness
from npu_testkit._compare.standards.linear import Default, Exact
from npu_testkit._execution.case import Rules
from npu_testkit._verdict import measures
from npu_testkit._verdict.allowances import ALLOWANCES
from npu_testkit._verdict.inquiry import Inquiry, Runs, looks_scaled, needs_inquiry
from npu_testkit._verdict.noise import mean_squares
from npu_testkit._verdict.systematic import unanimous_factor
from npu_testkit._verdict.thresholds import HOPELESS
from npu_testkit._verdict.value import Miss, Value, first_look

K = TypeVar("K", bound=Hashable)

ILL_CONDITIONED = "ill_conditioned"
"""The pattern of a failure whose error is gross, but no larger than one rounding of the inputs would cause."""

CPU_IS_WRONG = "cpu_is_wrong"
"""The kind of weakness of a result that the same code gets grossly wrong on both sides."""

_PROOFS = ("ties", "flipped_steps", "subgradients")  # these show another result to be as right as the truth
_RUN_COUNTS = (1, 2, 4, 8)
_LARGE = 64  # elements: for fewer, a few runs may be far from the true noise


def look(value: Value, rules: Rules) -> LeafComparison:
    """Hold one value to its standard alone. Only a report needs to know by how much it passes."""
    standard = rules.standard._at(value.label)
    expected = value.cpu if standard._same_dtype and value.cpu is not None else value.truth
    leaf = first_look(value, expected, standard)
    return first_look(value, expected, standard, explain=True) if leaf.passed and current_run.observers else leaf


def judge(values: Mapping[K, Value], runs: Runs, rules: Rules) -> dict[K, LeafComparison]:
    """Give the verdict on each value that has a truth. Further runs are made only if one misses its standard."""
    leaves = {key: look(value, rules) for key, value in values.items() if value.truth is not None}
    if not any(needs_inquiry(values[key], leaf) for key, leaf in leaves.items()):
        return leaves
    # A standard of the CPU's own dtype has no use for the truth, and a wrong shape or dtype none for an allowance.
    apart = {key for key, value in values.items() if not _is_comparable(value, rules)}
    missed = [key for key, leaf in leaves.items() if not leaf.passed and key not in apart]
    inquiry = Inquiry({key: value for key, value in values.items() if key not in apart}, missed, runs, rules)
    given_up = _try_allowances(inquiry)
    for key, value in values.items():
        if miss := inquiry.misses.get(key) or given_up.get(key):
            leaves[key] = _unexplained(miss, inquiry)
        elif key not in apart and (scaled := _scaled_in_fp32_too(inquiry, key)):
            leaves[key] = scaled
        elif key in inquiry.allowed:
            leaves[key] = _allowed(value, inquiry.values[key], inquiry.allowed[key], rules)
        elif key in leaves and not leaves[key].passed:
            standard = rules.standard._at(value.label)
            expected = value.cpu if standard._same_dtype else inquiry.values.get(key, value).truth
            leaves[key] = first_look(value, value.truth if expected is None else expected, standard, explain=True)
        if key in leaves and leaves[key].passed and key not in apart and (text := _rests_on_a_wrong_run(inquiry, key)):
            leaves[key] = dataclasses.replace(leaves[key], weaknesses=(Weakness(CPU_IS_WRONG, text),))
    return leaves


def _rests_on_a_wrong_run(inquiry: Inquiry, key: Hashable) -> str:
    """Return why a pass says little, if it rests on a run of the CPU that the device's dtype has ruined."""
    value, standard = inquiry.values[key], inquiry.standard(key)
    if operator := inquiry.overflow_in_truth(key):
        return f"the reference overflows fp16 in {operator}, and has no run in higher precision to show the effect"
    if standard._needs_baseline and value.truth is not None and not value.is_gradient:
        miss = Miss(value, standard)
        if miss.is_gross(miss.errors):
            return f"it is {_how_far(miss, miss.errors)} from the truth, and passed only because the baseline is too"
    return ""


def _is_comparable(value: Value, rules: Rules) -> bool:
    standard, actual, truth = rules.standard._at(value.label), value.actual, value.truth
    if standard._same_dtype or (standard._needs_baseline and value.cpu is None) or not actual.numel():
        return False
    return truth is None or (actual.shape, measures.is_inexact(actual)) == (truth.shape, measures.is_inexact(truth))


def _try_allowances(inquiry: Inquiry) -> dict[Hashable, Miss]:
    """Go through the list with more and more runs, since most misses need one. Return those given up early."""
    given_up: dict[Hashable, Miss] = {}
    for count in _RUN_COUNTS:
        for name, allowance in ALLOWANCES.items():
            for key in list(allowance(inquiry, count)) if inquiry.misses and inquiry.allows(name) else ():
                del inquiry.misses[key]
                inquiry.allowed[key] = name
        for key, miss in list(inquiry.misses.items()):
            is_known = miss.perturbed and miss.errors.numel() >= _LARGE and not inquiry.beside_input
            if is_known and max(miss.excess(overall=True), miss.common_error()[0]) > HOPELESS:
                given_up[key] = inquiry.misses.pop(key)
    return {key: miss for key, miss in given_up.items() if key not in inquiry.allowed}


def _scaled_in_fp32_too(inquiry: Inquiry, key: Hashable) -> LeafComparison | None:
    """Too few values have no median. But a factor that the kernel has in fp32 too, beyond the noise, is no chance."""
    value, standard = inquiry.values[key], inquiry.standard(key)
    if inquiry.allowed.get(key) in _PROOFS:
        return None
    if not (isinstance(standard, Default) and inquiry.wide and looks_scaled(value) and key in inquiry.device_in_fp32):
        return None
    miss, precise, dtype = Miss(value, standard), inquiry.device_in_fp32[key], value.actual.dtype
    if unanimous_factor(precise, miss.truth, dtype) == 1 or not inquiry.can_rerun():
        return None
    moves = [miss.moved_by(run[key]) for run in inquiry.perturbed("inputs", 4) if key in run]
    if not moves or (factor := unanimous_factor(precise, miss.truth, dtype, mean_squares(moves).sqrt())) == 1:
        return None
    problem = f"the device's values are {factor:.4g} times the reference's, also when it is given fp32"
    return dataclasses.replace(first_look(value, miss.truth, standard, explain=True), passed=False, problem=problem)


def _passed(leaf: LeafComparison, **changes: object) -> LeafComparison:
    """Turn a failure into a pass that keeps its real error."""
    cleared = {"problem": "", "pattern": None, "reading": "", "notes": (), "_error_map": None, "_histogram": None}
    return dataclasses.replace(leaf, passed=True, **cleared | changes)  # type: ignore[arg-type]


def _allowed(first: Value, last: Value, name: str, rules: Rules) -> LeafComparison:
    standard = rules.standard._at(first.label)
    leaf = first_look(first, last.truth if first.truth is None else first.truth, standard, explain=True)
    if leaf.passed:  # it missed only a truth that followed the device's ties
        leaf = first_look(last, last.truth, standard, explain=True)
    weaknesses: tuple[Weakness, ...] = ()
    if name not in _PROOFS and not isinstance(standard, (Default, Exact)):
        text = "it misses the given standard, and passed only because the CPU at the device's precision does too"
        weaknesses = (Weakness("loose_tolerance", text),)
    return _passed(leaf, allowance=name, by_baseline=name in ("same_as_cpu", "hf32"), weaknesses=weaknesses)


def _how_far(miss: Miss, errors: torch.Tensor) -> str:
    share = miss.distance(errors)[0]
    return f"{share:.0%}" if share < 100 else "over 10,000%"


def _unexplained(miss: Miss, inquiry: Inquiry) -> LeafComparison:
    value = miss.value
    leaf = first_look(value, miss.truth, miss.standard, explain=True)
    excess, problem = miss.common_error()
    notes = [problem] if excess > 1 and problem != leaf.problem else []
    if inquiry.obstacle:
        notes.append(f"{inquiry.obstacle}; so the allowances that need further runs were not tried")
    if miss.matches_cpu or miss.within_noise:
        far = _how_far(miss, miss.errors)
        cpu_errors = None if value.cpu is None else measures.errors_of(value.against(value.cpu), miss.truth)
        if cpu_errors is not None and miss.is_gross(cpu_errors):
            text = (
                f"the device is {far} from the result in higher precision, and the CPU at the same dtype "
                f"{_how_far(miss, cpu_errors)} (relative RMS): this code does not work in {inquiry.dtype}"
            )
            if inquiry.runs.same_code:
                return _passed(
                    leaf, allowance="same_as_cpu", by_baseline=True, weaknesses=(Weakness(CPU_IS_WRONG, text),)
                )
            notes.append(f"{text}. To accept that, give standard=standards.same_dtype()")
        if miss.within_noise:
            text = f"one rounding moves this result as far as the device is from it ({far})"
            if miss.is_small or not inquiry.wide:
                return _passed(leaf, allowance="conditioning", weaknesses=(Weakness(ILL_CONDITIONED, text),))
            leaf, notes = dataclasses.replace(leaf, pattern=ILL_CONDITIONED, reading=""), [*notes, text]
    leaf = dataclasses.replace(leaf, passed=False, notes=(*leaf.notes, *notes))
    return with_published_rules(leaf, value.actual, miss.truth)
