"""The only place where a value passes. It runs nothing, and changes nothing."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from npu_testkit._compare.engine import Engine
from npu_testkit._compare.pairs import Pairing
from npu_testkit._compare.result import LeafComparison, Weakness
from npu_testkit._compare.standard import Standard
from npu_testkit._compare.standards.linear import Default, Exact
from npu_testkit._execution.case import Rules
from npu_testkit._verdict import distributions, glance, measures, thresholds
from npu_testkit._verdict.errors import Errors
from npu_testkit._verdict.evidence import CPU_IS_WRONG, ILL_CONDITIONED, PROOFS, Evidence, Value, Verdict

_SIDES = Pairing(("device", "reference"))
_FAILED = Verdict(False)


def hold(
    value: Value, expected: torch.Tensor | None, standard: Standard, *, explain: bool = False, locate: bool = False
) -> LeafComparison:
    """Hold a value to a standard alone. Without `explain`, the leaf holds only the outcome."""
    engine = Engine(standard, _SIDES, measure=explain, explain=explain, locate=locate)
    baseline = value.cpu if standard._needs_baseline else None
    return engine.run(value.actual, value.against(expected), baseline, value.label)[0]


def stated_against(value: Value, standard: Standard) -> torch.Tensor | None:
    return value.cpu if standard._same_dtype and value.cpu is not None else value.truth


def is_comparable(value: Value, standard: Standard) -> bool:
    """A standard of the CPU's own dtype has no use for the truth, and a wrong shape or dtype none for further runs."""
    actual, truth = value.actual, value.truth
    if standard._same_dtype or (standard._needs_baseline and value.cpu is None) or not actual.numel():
        return False
    return truth is None or (actual.shape, measures.is_inexact(actual)) == (truth.shape, measures.is_inexact(truth))


def is_default(value: Value, standard: Standard) -> bool:
    """`standards.integers` states a rule for integers, and leaves floats to the default."""
    return isinstance(standard, Default) and (type(standard) is Default or measures.is_inexact(value.actual))


def decide(evidence: Evidence, rules: Rules) -> Verdict:
    """Without the noise, only what is beyond doubt passes. So more evidence may turn a failure into a pass."""
    value = evidence.value
    standard = rules.standard._at(value.label)
    if not is_comparable(value, standard):
        leaf = hold(value, stated_against(value, standard), standard)
        return Verdict(leaf.passed, weaknesses=leaf.weaknesses)
    verdict = _by_values(evidence, standard, rules)
    if not verdict.passed:
        return verdict
    if value.is_cpus_own and verdict.allowance in (None, "same_as_cpu"):
        differs = not hold(value, value.cpu, standard).passed
        if differs and not rules.allows("same_as_cpu"):
            return Verdict(False, problem="it misses the standard against the test's own run on the CPU")
        verdict = dataclasses.replace(verdict, allowance="same_as_cpu" if differs else None)
    weaknesses = verdict.weaknesses
    if not (verdict.allowance or is_default(value, standard)):  # the standard may have let a gross outlier pass
        weaknesses += hold(value, value.truth, standard).weaknesses
    if evidence.overflow:
        text = f"the reference overflows fp16 in {evidence.overflow}, and has no run in higher precision to show it"
        weaknesses += (Weakness(CPU_IS_WRONG, text),)
    elif standard._needs_baseline and not value.is_gradient and (errors := Errors(evidence)).is_gross(errors.all):
        text = f"it is {_how_far(errors, errors.all)} from the truth, though the baseline is too"
        weaknesses += (Weakness(CPU_IS_WRONG, text),)
    if verdict.allowance not in (None, *PROOFS) and not (is_default(value, standard) or isinstance(standard, Exact)):
        text = "it misses the given standard, though the CPU at the device's precision does too"
        weaknesses += (Weakness("outlier", text),)
    return dataclasses.replace(verdict, weaknesses=weaknesses)


def decide_draws(on_device: Sequence[torch.Tensor], on_cpu: Sequence[torch.Tensor]) -> Verdict:
    """Decide on a random result, from repeated draws. A single one of the device passes only if it looks ordinary."""
    ours, theirs = (distributions.summaries(draws, on_cpu[0]) for draws in (on_device, on_cpu[1:]))
    tolerance = thresholds.CHANGE * max(thresholds.rounding(on_device[0].dtype), thresholds.rounding(torch.float16))
    if len(ours) == 1:
        low, high = theirs.aminmax(dim=0)
        passed = bool(((ours - (low + high) / 2).abs() <= 2 * (high - low) + tolerance).all())
    else:
        passed = all(distributions.distance(a, b, tolerance) <= 1 for a, b in zip(ours.T, theirs.T, strict=True))
    problem = f"its random values follow another distribution than the CPU's, in {len(ours)} draw(s)"
    return Verdict(passed, problem="" if passed else problem)


def _agrees(value: Value, expected: torch.Tensor | None, standard: Standard, *, only_rounded: bool = False) -> bool:
    """For the default that means about one rounding, which is far less than the standard itself allows."""
    if not is_default(value, standard):
        return hold(value, expected, standard).passed
    actual, wanted, slack = value.actual, value.against(expected), thresholds.SAVED if value.is_gradient else 1
    if (is_rounded := glance.is_rounded(actual, wanted)) or only_rounded or value.before is not None:
        return is_rounded
    cpu = value.cpu if expected is value.truth and actual.dtype == torch.float32 else None
    return glance.is_near(actual, wanted, slack) or (
        cpu is not None
        and glance.is_near(actual, wanted, slack * thresholds.HARD)
        and not glance.is_near(value.against(cpu).to(actual.dtype), wanted, slack / 2)
    )


def _by_values(evidence: Evidence, standard: Standard, rules: Rules) -> Verdict:
    value = evidence.value
    # At the device's dtype the comparison is of bits, and so the cheapest.
    by_noise = is_default(value, standard)
    is_cpus = by_noise and value.has_cpus_bits
    # Flipped steps may each be on an edge, and yet all fall on one side.
    if evidence.unflipped is None and _agrees(value, value.truth, standard, only_rounded=is_cpus):
        return Verdict(True, evidence.steered_by)
    twins = (name for name, run in evidence.cpu_runs.items() if is_cpus or _agrees(value, run, standard))
    twin = None if standard._needs_baseline else next(twins, None)
    if twin and hold(value, value.truth, standard).passed:
        return Verdict(True, evidence.steered_by)
    is_allowed = twin and (rules.allows(twin) or (twin == "same_as_cpu" and value.is_cpus_own))
    if is_allowed and not (errors := Errors(evidence)).is_gross(errors.unproved):
        return Verdict(True, twin)
    if evidence.noise is None:
        return _FAILED
    # Judging takes some 20 copies in float64. A sample can spare a large value that, but never pass it.
    if by_noise and not twin and thresholds.rounding(value.actual.dtype) and (sample := evidence.sample()):
        excess, problem = Errors(sample).objection()
        if excess > thresholds.CLEAR_IN_A_SAMPLE:
            return Verdict(False, problem=problem and f"in a sample, {problem}", excess=excess, is_of_sample=True)
    # A standard that the user states, such as a share of integers that may be off, already says how many may flip.
    errors = Errors(evidence if twin or by_noise else dataclasses.replace(evidence, flips=None))
    verdict = (_by_noise if by_noise else _by_standard)(errors, evidence, standard, rules)
    if (twin or verdict.allowance in ("conditioning", "operator_rounding")) and errors.is_gross(errors.unproved):
        return _gross(errors, evidence, twin if is_allowed else None, verdict)
    return verdict


def _by_proofs(errors: Errors, evidence: Evidence, standard: Standard) -> Verdict | None:
    value, proof = evidence.value, evidence.steered_by
    if hold(value, value.truth, standard).passed:
        return Verdict(True, proof)
    if evidence.subgradient is not None and evidence.subgradient.any():
        proof = "subgradients"
    elif evidence.flips is not None:
        proof = "flipped_steps"
    return Verdict(True, proof) if proof and hold(value, errors.nearest_truth(), standard).passed else None


def _by_noise(errors: Errors, evidence: Evidence, standard: Standard, rules: Rules) -> Verdict:
    assert evidence.noise
    is_coarse = measures.is_inexact(errors.expected) and not thresholds.rounding(evidence.value.actual.dtype)
    if is_coarse and not evidence.noise.inputs:  # fp8, and no run to show which steps are on an edge
        return _by_proofs(errors, evidence, standard) or _FAILED
    excess, problem = errors.objection()
    if excess > 1:
        return Verdict(False, problem=problem, excess=excess)
    if verdict := _by_proofs(errors, evidence, standard):
        return verdict
    value = evidence.value
    is_wider = evidence.noise.dtype.itemsize == 2 < value.actual.itemsize
    # A result that is wider than the inputs is held to its own dtype, as far as nothing shows that it is rounded.
    is_precise = is_wider and not _cpu_misses(evidence, standard)
    if not evidence.noise.inputs or (is_precise and evidence.in_fp32 is None):
        return _FAILED
    if is_precise and not value.is_gradient and errors.is_as_if_narrow:
        return Verdict(False, problem="it is only as exact as a 16-bit value, also when the kernel is given fp32")
    if rules.allows("conditioning") and errors.objection(operators=False).excess <= 1:
        return Verdict(True, "conditioning")
    return Verdict(True, "operator_rounding") if rules.allows("operator_rounding") and not is_precise else _FAILED


def _by_standard(errors: Errors, evidence: Evidence, standard: Standard, rules: Rules) -> Verdict:
    """A standard that the user states asks for more than rounding gives. It is kept unless the CPU misses it too."""
    value = evidence.value
    if verdict := _by_proofs(errors, evidence, standard):
        return verdict
    is_open = thresholds.rounding(value.actual.dtype) and not (isinstance(standard, Exact) or standard._needs_baseline)
    if is_open and evidence.noise and evidence.noise.inputs and _cpu_misses(evidence, standard):
        for name, operators in (("conditioning", False), ("operator_rounding", True)):
            if rules.allows(name) and errors.objection(operators=operators).excess <= 1:
                return Verdict(True, name)
    return _FAILED


def _cpu_misses(evidence: Evidence, standard: Standard) -> bool:
    runs = (dataclasses.replace(evidence.value, actual=run) for run in evidence.cpu_runs.values())
    return not all(hold(run, run.truth, standard).passed for run in runs)


def _gross(errors: Errors, evidence: Evidence, twin: str | None, by_noise: Verdict) -> Verdict:
    """A gross error passes only where these inputs cannot tell right from wrong, and then as a weak check."""
    far, noise = _how_far(errors, errors.all), evidence.noise
    assert noise
    if by_noise.passed and by_noise.allowance in (None, *PROOFS):
        return by_noise
    if noise.inputs and not noise.operators:  # those runs may yet show that the result cancels
        return _FAILED
    if by_noise.passed and errors.objection(operators=False).excess <= 1:
        text = f"one rounding of the inputs moves this result as far as the device is from it ({far})"
        if (twin and evidence.same_code) or errors.all.numel() < thresholds.FEWEST:
            return Verdict(True, twin or by_noise.allowance, weaknesses=(Weakness(ILL_CONDITIONED, text),))
        return Verdict(False, problem=text, pattern=ILL_CONDITIONED)
    if not twin:
        text = f"it is {far} off (relative RMS), which the rounding of the reference's operators does not excuse"
        return Verdict(False, problem=text, pattern=ILL_CONDITIONED) if by_noise.passed else by_noise
    cpu = _how_far(errors, measures.errors_of(evidence.value.against(evidence.cpu_runs[twin]), errors.expected))
    text = (
        f"the device is {far} from the result in higher precision, and the CPU at the same dtype {cpu} (relative RMS): "
        f"this code does not work in {noise.dtype}. To accept that, give standard=standards.same_dtype()"
    )
    return Verdict(False, problem=text, pattern=CPU_IS_WRONG)


def _how_far(errors: Errors, differences: torch.Tensor) -> str:
    share = errors.distance(differences)[0]
    return f"{share:.0%}" if share < 100 else "over 10,000%"
