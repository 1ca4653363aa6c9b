"""Whether the device's values agree with the reference's, allowing for what rounding explains and for nothing else.

There are three steps, each dearer than the last, and each only for the values that missed the one before.
"""

from __future__ import annotations

import dataclasses

import torch

from npu_testkit._compare.api import evaluate
from npu_testkit._compare.result import LeafComparison
from npu_testkit._compare.standards.linear import Exact
from npu_testkit._verdict.kinks import shares_add_up
from npu_testkit._verdict.reference import Reference, Values, gradient_label
from npu_testkit._verdict.rounding_noise import typical_size

Leaves = dict[str, LeafComparison]

SIDES = ("device", "reference")
_ATTEMPTS = 4  # mirrored pairs of disturbed runs
_MOST_ATTEMPTS = 16
_SPREADS = 2.0  # how far beyond the disturbed runs an element may lie
_GROSS = 0.25  # a relative error that is no longer a small one
_NOISE_LIKE = 16  # times the disturbed runs' usual error: up to here, even a gross error of the CPU's is rounding
_MANY = 32


def _judge(
    label: str, actual: torch.Tensor, expected: torch.Tensor, reference: Reference, baseline: torch.Tensor | None = None
) -> LeafComparison:
    case = reference.case
    if case.free and expected.is_floating_point() and actual.shape == expected.shape:
        expected = torch.where(case.free(expected, actual), actual.to(expected.dtype), expected)
    if (floor := case.floors.get(label)) and actual.shape == expected.shape:
        expected = torch.where(
            (actual.to(expected.dtype) - expected).abs() <= floor, actual.to(expected.dtype), expected
        )
    return evaluate(actual, expected, standard=case.standard, baseline=baseline, path=label, names=SIDES).leaves[0]


def _missed(leaves: Leaves, actual: Values, reference: Reference) -> list[str]:
    failed = (label for label, leaf in leaves.items() if not leaf.passed)
    return [label for label in failed if actual[label].shape == reference.expected[label].shape]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.to(torch.complex128)) if tensor.is_complex() else tensor.double()


def _like(real: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(real.contiguous()) if expected.is_complex() else real


def _offset(values: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    return (values - centre).nan_to_num(0, 0, 0)


def by_standard(actual: Values, reference: Reference) -> Leaves:
    standard = reference.case.standard
    baseline = reference.baseline if standard and standard._needs_baseline else {}
    return {
        label: _judge(label, actual[label], expected, reference, baseline.get(label))
        for label, expected in reference.expected.items()
        if label in actual
    }


def by_baseline(leaves: Leaves, actual: Values, reference: Reference) -> Leaves:
    """Pass what agrees with the CPU at the device's precision, or errs by no more than a few times what that does."""
    leaves, standard = dict(leaves), reference.case.standard
    for label in [] if standard and standard._needs_baseline else _missed(leaves, actual, reference):
        expected, baseline = reference.expected[label], reference.baseline.get(label)
        if baseline is None:
            continue
        if (direct := _judge(label, actual[label], baseline, reference)).passed:
            leaves[label] = dataclasses.replace(direct, by_baseline=not isinstance(standard, Exact))
        elif _is_inexact(expected) and not isinstance(standard, Exact):
            centre = _real(expected)
            tamed = torch.where(_is_gross(_real(baseline) - centre, centre), centre, _real(baseline))
            leaves[label] = _judge(label, actual[label], expected, reference, _like(tamed, expected))
    return leaves


def _is_gross(errors: torch.Tensor, centre: torch.Tensor) -> torch.Tensor:
    """A step flipped, or the wide run means something else. Neither may excuse another error of that size."""
    return errors.abs() > _GROSS * (centre.abs() + typical_size(centre))


def by_spread(leaves: Leaves, actual: Values, reference: Reference, *, chooses_indices: bool) -> Leaves:
    """Pass what lies, element by element, within the reach of rounding, as disturbed runs of the reference show it."""
    gradients = {gradient_label(name) for name in reference.case.shared}
    excused, nudged = _by_reruns(leaves, actual, reference, gradients, chooses_indices)
    wanted = {label: value for label, value in reference.expected.items() if label in gradients}
    if nudged and all(leaf.passed for leaf in excused.values()) and not shares_add_up(actual, wanted, nudged):
        return _by_reruns(leaves, actual, reference, set(), chooses_indices)[0]
    return excused


def _by_reruns(
    leaves: Leaves, actual: Values, reference: Reference, kinked: set[str], chooses_indices: bool
) -> tuple[Leaves, list[Values]]:
    """Return the new verdicts, and the runs beside the input that were consulted for the labels in `kinked`."""
    leaves, consulted = dict(leaves), list[Values]()
    for attempts in range(1, _MOST_ATTEMPTS + 1):
        hopeless = False
        for label in _missed(leaves, actual, reference):
            if chooses_indices and actual[label].dtype == torch.int64:
                continue  # an index is judged by the value that it selects, not by how near it is to another index
            noisy = [run[label] for n in range(attempts) for run in reference.noisy(n) if label in run]
            nudged = [run for n in range(attempts if label in kinked else 0) for run in reference.nudged(n)]
            consulted = nudged or consulted
            leaf = _within_spread(
                label, actual[label], reference, noisy, [run[label] for run in nudged if label in run]
            )
            if leaf.passed:
                leaves[label] = leaf
                continue
            left = leaf.mismatched or 0
            hopeless |= left > max(_MANY, actual[label].numel() / 4)
            # Many flips take many runs to meet them all. That is worth it only if most are explained already.
            hopeless |= attempts >= _ATTEMPTS and not 0 < left < (leaves[label].mismatched or 0) / 4
        if hopeless:
            break
    return leaves, consulted


def _within_spread(
    label: str, actual: torch.Tensor, reference: Reference, noisy: list[torch.Tensor], nudged: list[torch.Tensor]
) -> LeafComparison:
    """Move each expected element towards the device's, as far as it can legitimately go, and compare what is left."""
    expected = reference.expected[label]
    baseline = reference.baseline.get(label, expected)
    if not _is_inexact(expected):
        runs = torch.stack([run.long() for run in (expected, baseline, *noisy)])
        reachable = (runs.amin(0) <= actual.long()) & (actual.long() <= runs.amax(0))
        return _judge(label, actual, torch.where(reachable, actual, expected), reference)
    got, centre = _real(actual), _real(expected)
    spread = torch.zeros_like(centre)
    for run in noisy:
        spread = spread.maximum(_offset(_real(run), centre).abs())
    low, high = -_SPREADS * spread, _SPREADS * spread
    for run in nudged:
        low, high = low.minimum(_offset(_real(run), centre)), high.maximum(_offset(_real(run), centre))
    target = centre + _offset(got, centre).clamp(low, high)
    for run in map(_real, (*noisy, baseline)):  # the same side of a step, or the same overflow
        nearer = ((got - run).abs() < (got - target).abs()) | (got == run) | (got.isnan() & run.isnan())
        target = torch.where(nearer | (run.isfinite() & got.isfinite() & ~target.isfinite()), run, target)
    # Where terms cancel to nothing, as in the gradient of a bias before a norm, the result is all noise.
    errors = _offset(_real(baseline), centre)
    errors[_is_gross(errors, centre) & (errors.abs() > _NOISE_LIKE * spread.median())] = 0
    if _is_gross(spread, centre).double().mean() > 0.5:
        errors = errors.abs().maximum(spread.median() / _SPREADS)
    return _judge(label, actual, _like(target, expected), reference, _like(target + errors, expected))
