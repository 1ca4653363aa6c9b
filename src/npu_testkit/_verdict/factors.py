"""Rounding scatters results about the reference. It does not scale them all alike, so no allowance may excuse that."""

from __future__ import annotations

import math

import torch

from npu_testkit._compare.result import LeafComparison
from npu_testkit._execution.sampling import sample
from npu_testkit._verdict.agreement import Leaves
from npu_testkit._verdict.reference import Reference, Values
from npu_testkit._verdict.rounding_noise import NOISE

_FEWEST = 16
_SAMPLE = 2**14
_ROUNDINGS = 6  # a shared factor, such as a norm's scale, is itself rounded
_STANDARD_ERRORS = 6
_RERUNS = 2  # mirrored pairs
_BEYOND_RERUNS = 4


def _excess(values: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the signed relative errors of the larger half of the values."""
    got, wanted = (sample(each, _SAMPLE).double() for each in (values, expected))
    usable = wanted.isfinite() & got.isfinite() & (wanted != 0)
    got, wanted = got[usable], wanted[usable]
    return (got / wanted - 1)[wanted.abs() >= wanted.abs().median()]


def _common_excess(label: str, actual: torch.Tensor, reference: Reference) -> float:
    """Return the relative error that the values have in common, or 0 if chance or rounding can explain it."""
    expected = reference.expected[label]
    errors = _excess(actual, expected)
    if len(errors) < _FEWEST:
        return 0.0
    common = float(errors.median())  # unlike a slope, it is deaf to the few elements behind a flipped step
    standard_error = 2 * float((errors - common).abs().median()) / math.sqrt(len(errors))
    noise = max(NOISE[actual.dtype], NOISE[torch.float16])  # HF32 has the same
    if abs(common) <= max(_ROUNDINGS * noise, _STANDARD_ERRORS * standard_error):
        return 0.0
    # Errors need not be independent, so see also what common error correct runs have.
    runs = [reference.baseline, *reference.nudged(0), *(run for n in range(_RERUNS) for run in reference.noisy(n))]
    reach = max((abs(float(_excess(run[label], expected).median())) for run in runs if label in run), default=math.inf)
    return common if abs(common) > _BEYOND_RERUNS * reach else 0.0


def without_scaled(excused: Leaves, before: Leaves, actual: Values, reference: Reference) -> Leaves:
    """Take back the excuse of each value that is the reference's times a factor."""
    leaves = dict(excused)
    for label, leaf in () if reference.case.extreme or reference.case.standard is not None else excused.items():
        if not leaf.passed or label not in before or before[label].passed or actual[label].dtype not in NOISE:
            continue
        if common := _common_excess(label, actual[label], reference):
            problem = f"the device's values are {1 + common:.4g} times the reference's, which rounding does not explain"
            leaves[label] = LeafComparison(label, passed=False, problem=problem)
    return leaves
