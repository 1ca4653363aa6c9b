"""From two structures and a standard to the outcome for each leaf."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from npu_testkit._base import settings, source, user_code
from npu_testkit._compare import arrays, scale
from npu_testkit._compare.diagnose import patterns, published_rules, survey
from npu_testkit._compare.message import count_of, round_up
from npu_testkit._compare.pairs import Pair, Pairing
from npu_testkit._compare.result import LeafComparison, Number, Weakness
from npu_testkit._compare.standard import Standard, Verdict
from npu_testkit._compare.standards import baseline, linear, parsing


@dataclasses.dataclass(frozen=True)
class Engine:
    """Judges structures.

    Attributes:
        audit: Whether the verdict goes to a user. Then a weak check is looked for, a standard for an output that does
            not exist is an error, and a failure says which other rules to try.
        measure: Whether to find the share of the limit that a pass used, even at the cost of another pass.
        explain: Whether to survey a failure.
        locate: Whether to find the worst element of a pass, for a caller that fails it on other grounds.
    """

    standard: Standard
    pairing: Pairing
    audit: bool = False
    measure: bool = True
    explain: bool = True
    locate: bool = False

    def run(self, first: object, second: object, baseline: object = None, path: str = "") -> tuple[LeafComparison, ...]:
        with np.errstate(all="ignore"):
            found = self.pairing.walk(first, second, baseline, path)
            leaves = tuple(self._judge(item) if isinstance(item, Pair) else item for item in found)
        # Where the structures differ, the failure says more than that an entry has no output.
        if self.audit and all(leaf.passed or leaf.rule for leaf in leaves):
            self.standard._check_paths([leaf.path for leaf in leaves])
        is_empty = leaves and all(leaf.passed and (leaf.size == 0 or first is second is None) for leaf in leaves)
        if self.audit and is_empty and not self.standard._states_identity:
            weakness = Weakness("nothing_compared", "both are empty or None, so no number was compared")
            return (dataclasses.replace(leaves[0], weaknesses=(weakness,)), *leaves[1:])
        return leaves

    def _judge(self, pair: Pair) -> LeafComparison:
        pair.measure = self.measure
        standard = self.standard._at(pair.path)
        problem = standard._adapt(pair)
        facts: dict[str, Any] = {
            "shape": pair.support.shape if pair.support else pair.actual.shape,
            "dtypes": (pair.actual.label, pair.expected.label),
            "size": pair.size,
            "names": pair.names,
        }
        if problem or not pair.size:
            return LeafComparison(pair.path, not problem, problem, **facts)
        verdict = standard._judge(pair) if pair.dtype.inexact else standard._judge_integers(pair)
        if not verdict.passed and pair.baseline and pair.dtype.inexact and not standard._needs_baseline:
            verdict = baseline.judge(pair, verdict)
            facts["allowance"] = "baseline" if verdict.passed else None
        if verdict.passed and self.locate:
            leaf = LeafComparison(pair.path, True, rule=verdict.rule, **facts, **_explanation(pair, verdict))
            return dataclasses.replace(leaf, problem="", pattern=None, reading="")
        if not verdict.passed:
            explanation = _explanation(pair, verdict) if self.explain else {}
            facts["_missed_default"] = missed_default = pair.dtype.inexact and isinstance(standard, linear.Default)
            notes = verdict.notes + (published_rules.note(pair) if missed_default else ()) if self.audit else ()
            if parsing.is_project_default(standard):
                notes += (f"this rule is the project's default, from npu_standard or {settings.STANDARD_VARIABLE}",)
            return LeafComparison(pair.path, False, rule=verdict.rule, notes=notes, **facts, **explanation)
        used = verdict.limit_used
        if used is None and self.measure and verdict.bound:
            used = survey.largest_share(pair, verdict.bound)
        weaknesses = verdict.weaknesses + (_weaknesses(pair, standard) if self.audit else ())
        return LeafComparison(pair.path, True, rule=verdict.rule, limit_used=used, weaknesses=weaknesses, **facts)


def _weaknesses(pair: Pair, standard: Standard) -> tuple[Weakness, ...]:
    if arrays.same_memory(*pair.sources):
        text = f"a value is compared with itself: {' and '.join(pair.names)} are the same memory"
        is_stated = standard._states_identity and not getattr(pair.sources[0], "is_cpu", True)
        is_slip = not is_stated or source.repeats_an_argument(user_code.caller()[0])
        return (Weakness("self_comparison" if is_slip else "nothing_compared", text),)
    if _holds_no_number(pair):
        return (Weakness("nothing_compared", "every value is NaN or infinite, so no number was compared"),)
    if standard._zeros_would_pass(pair):
        text = "all zeros would have passed too: the tolerance is too wide for values this small or this sparse"
        return (Weakness("zeros_would_pass", text),)
    return ()


def _holds_no_number(pair: Pair) -> bool:
    """Tell whether a pair that passed is all NaN and infinities. A Python number states that on purpose."""
    if not pair.dtype.inexact or pair.actual.literal or pair.expected.literal or pair.support:
        return False
    return not any(np.isfinite(values).any() for (values,) in arrays.chunks(pair.actual, any_order=True))


def _explanation(pair: Pair, verdict: Verdict) -> dict[str, Any]:
    bound = verdict.bound or linear.default_bound(pair, scale.typical_magnitude(pair.expected))
    found = survey.Survey(pair, bound)
    mismatched = found.count if verdict.bound else None
    if not found.count:  # the whole is off though no element is: read the larger errors
        found = survey.Survey(pair, bound, found.worst_share / 4)
    pattern, reading = patterns.read(found)
    passing = None
    if found.all_finite and pair.dtype.inexact:
        passing = {"rtol": 0, "atol": round_up(found.max_abs_error)}
    if found.all_finite:
        passing = bound.passing_tolerance(pair, found.worst_share, found.max_abs_error) or passing
    return {
        "problem": verdict.problem or count_of(found.count, pair.size),
        "mismatched": mismatched,
        "worst_index": pair.index_of(found.worst_position),
        "worst_actual": _value_at(pair.actual, found.worst_position),
        "worst_expected": _value_at(pair.expected, found.worst_position),
        "limit_used": verdict.limit_used if verdict.problem and verdict.limit_used else found.worst_share,
        "max_abs_error": found.max_abs_error,
        "max_rel_error": found.max_rel_error,
        "passing_tolerance": passing,
        "pattern": pattern,
        "reading": reading,
        "_error_map": found.places.error_map(),
        "_histogram": found.histogram(),
    }


def _value_at(array: arrays.Array, position: int) -> Number:
    value: Number = array.take(np.array([position])).tolist()[0]
    return value
